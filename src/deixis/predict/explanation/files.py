"""Saving an explanation. It replaces an earlier one of the same name, and no other file."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deixis.core.atomic_write import write_atomically
from deixis.core.errors import DeixisError, translate_errors

if TYPE_CHECKING:
    from deixis.predict.explanation.result import Explanation

FORMAT = 1
SIGNATURE = '<meta name="generator" content="deixis explain">'
_FORMAT_KEY = "deixis_explanation_format"


def resolve_output_paths(path: Path, source: str | None) -> tuple[Path, Path]:
    """The report and array paths for an .html path or a directory. Raises if one is in use."""
    if path.suffix.lower() not in (".html", ".htm"):
        path = path / f"{Path(source).name if source else 'image'}.explained.html"
    arrays_path = path.with_suffix(".npz")
    for target, is_managed in ((path, _is_report), (arrays_path, _is_arrays)):
        with translate_errors(DeixisError, f"Cannot write {target}"):
            if target.exists() and not (target.is_file() and is_managed(target)):
                raise DeixisError(f"{target} would be overwritten. Choose another name.")
    return path, arrays_path


def save_explanation(explanation: Explanation, path: Path) -> tuple[Path, Path]:
    report_path, arrays_path = resolve_output_paths(path, explanation.detections.source)
    with (
        translate_errors(DeixisError, f"Cannot write {report_path}"),
        write_atomically(report_path) as temporary_report,
        write_atomically(arrays_path) as temporary_arrays,
    ):
        temporary_report.write_bytes(explanation.html().encode())
        np.savez_compressed(temporary_arrays, **_collect_arrays(explanation))
    return report_path, arrays_path


def _collect_arrays(explanation: Explanation) -> dict[str, Any]:
    """Every field under a name such as trace0/points. None needs pickle."""
    decodings = list(dict.fromkeys(trace.decoding for trace in explanation.traces))
    values: dict[str, Any] = {
        _FORMAT_KEY: FORMAT,
        "model": Path(explanation.model).name,
        "image_size": explanation.detections.image_size,
        "detections": len(explanation.detections),
    }
    for index, trace in enumerate(explanation.traces):
        fields = vars(trace) | {"decoding": decodings.index(trace.decoding)}
        values |= {f"trace{index}/{name}": x for name, x in fields.items()}
    for index, decoding in enumerate(decodings):
        fields = vars(decoding) | {"steps": None, "tokens": decoding.tokens or None}
        values |= {f"decoding{index}/{name}": x for name, x in fields.items()}
    return {name: np.asarray(x) for name, x in values.items() if x is not None}


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(1024)


def _is_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_FORMAT_KEY}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False
