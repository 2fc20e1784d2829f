"""The output directory of an evaluation or a comparison."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from deixis.core.atomic_write import is_empty_directory, require_owned_directory, stage_directory
from deixis.core.errors import DeixisError

REPORT, THRESHOLDS = "report.html", "thresholds.json"
METRICS, PREDICTIONS = "metrics.json", "predictions.json"
MODEL_DIRECTORY = "model-{}"  # of a comparison, numbered from 1


def require_output_directory(directory: Path, overwrite: bool) -> None:
    """Reject a directory in which saving would fail, or replace or mix with other files."""
    nearest = next(x for x in (directory, *directory.absolute().parents) if os.path.lexists(x))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK)):
        raise DeixisError(f"Cannot write into {directory}: {nearest} is not a writable directory.")
    require_owned_directory(directory, is_managed=_is_evaluation_directory)
    if not overwrite and not is_empty_directory(directory):
        raise DeixisError(
            f"{directory} contains an evaluation. Choose another directory, or add --overwrite."
        )


@contextmanager
def stage_output(directory: Path, overwrite: bool, sources: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory whose files replace an earlier evaluation on success."""
    require_output_directory(directory, overwrite)
    obsolete_names = [THRESHOLDS, PREDICTIONS, *(x.name for x in directory.glob("model-*"))]
    is_managed = _is_evaluation_directory if overwrite else None
    with stage_directory(
        directory, is_managed=is_managed, obsolete_names=obsolete_names
    ) as staging:
        yield staging
        # A scored file may have more than was scored, and may be the only copy.
        for source in (Path(name).resolve() for name in sources if os.path.isfile(name)):  # noqa: PTH113
            if source.is_relative_to(directory.resolve()):
                if len(sources) > 1 or source.parent != directory.resolve():
                    raise DeixisError(f"Writing into {directory} would replace the input {source}.")
                (staging / source.name).write_bytes(source.read_bytes())


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_indented_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def _is_evaluation_directory(directory: Path) -> bool:
    paths = {path.name: path for path in directory.glob("[!.]*")}
    return {METRICS, REPORT} <= paths.keys() and all(
        re.fullmatch(MODEL_DIRECTORY.format(r"\d+"), name) and _is_evaluation_directory(path)
        for name, path in paths.items()
        if name not in (METRICS, REPORT, THRESHOLDS, PREDICTIONS)
    )
