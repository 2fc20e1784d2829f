"""`-` as an argument. Standard input is copied to a file, because readers need to seek."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deixis.core.errors import DeixisError

STANDARD_INPUT = "-"

# The name of the copy, for each parameter that accepts standard input.
_FILE_NAMES = {"sources": "stdin", "image": "stdin", "labels": "stdin.txt", "predictions": "stdin"}
_copy_path: ContextVar[str | None] = ContextVar("copy_path", default=None)


def get_source_name(path: str | None) -> str | None:
    """The name that results give to `path`: `-` for the copy of standard input."""
    return STANDARD_INPUT if path and path == _copy_path.get() else path


@contextmanager
def redirect_standard_input(ctx: Any) -> Iterator[None]:
    """Replace `-` in `ctx.params` by the copy's path, or by the paths that it lists."""
    values = {name: ctx.params.get(name) or () for name in _FILE_NAMES}
    lists = {name: [x] if isinstance(x, str) else list(map(str, x)) for name, x in values.items()}
    names = [name for name, items in lists.items() for item in items if item == STANDARD_INPUT]
    if not names:
        yield
        return
    if len(names) > 1:
        ctx.fail(f"Standard input can be read once, but '-' was given {len(names)} times.")
    name = names[0]
    with TemporaryDirectory(prefix="deixis-") as directory:
        path = Path(directory, _FILE_NAMES[name])
        _copy_standard_input(path)
        replacements = _expand_sources(path) if name == "sources" else [str(path)]
        if ctx.command.name == "label" and name == "sources" and replacements == [str(path)]:
            ctx.fail("label takes a list of paths on standard input, got an image or a video.")
        index = lists[name].index(STANDARD_INPUT)
        lists[name][index : index + 1] = replacements
        ctx.params[name] = str(path) if isinstance(values[name], str) else lists[name]
        token = _copy_path.set(str(path))
        try:
            yield
        finally:
            _copy_path.reset(token)


def _copy_standard_input(path: Path) -> None:
    if sys.stdin is None or sys.stdin.isatty():
        raise DeixisError("'-' reads standard input, which must be a pipe or a file.")
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    if not path.stat().st_size:
        raise DeixisError("Standard input is empty.")


def _expand_sources(path: Path) -> list[str]:
    """`path` itself if it is an image or a video; else its lines, each a source."""
    from deixis.media.video.containers import identify_container, read_header

    header = read_header(path)
    if identify_container(header) or b"\0" in header:
        return [str(path)]
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        sources = [line.removesuffix("\n") for line in lines if line.strip()]
    if not sources or any("\0" in source for source in sources):
        raise DeixisError("Standard input must be an image, a video, or one path on each line.")
    return sources
