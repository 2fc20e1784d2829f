"""Reading and writing JSON, XML, YAML and text files. No entity is expanded and no code is run."""

import json
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import yaml
from defusedxml import DefusedXmlException, ElementTree

from deixis.core.errors import DatasetError, translate_errors
from deixis.core.sample import SourceId

IGNORE_FILE = ".deixisignore"  # excludes its directory from the enclosing dataset
TASK_FILE = ".deixistask"  # marks the variant of a dataset for the task that names its directory
JOURNAL_FILE = ".deixis-journal"  # marks the output directory of `label`

# The exceptions that a record with an unexpected structure causes.
MALFORMED_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,40}encoding\s*=\s*["']([\w.-]+)""")


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse JSON in UTF-8, -16 or -32, with or without a byte-order mark."""
    with translate_read_errors(path):
        return json.loads(path.read_bytes(), object_hook=object_hook)


def write_json(path: Path, value: Any) -> None:
    """Write JSON. An iterator, as `value` or as one of its fields, is streamed as a list."""
    write_chunks(path, chain(_iter_json_chunks(value), "\n"))


def _iter_json_chunks(value: Any) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        yield from ("," * bool(index) + serialize_json(item) for index, item in enumerate(value))
        yield "]"
    elif isinstance(value, dict) and any(isinstance(x, Iterator) for x in value.values()):
        for index, (key, field) in enumerate(value.items()):
            yield ("," if index else "{") + serialize_json(key) + ":"
            yield from _iter_json_chunks(field)
        yield "}"
    else:
        yield serialize_json(value)


def serialize_json(value: Any) -> str:
    # Escaped to ASCII, since most readers open these files in the system's encoding.
    return json.dumps(value, separators=(",", ":"))


def write_text(path: Path, text: str) -> None:
    write_chunks(path, [text])


def write_chunks(path: Path, pieces: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each non-blank line."""
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
        return [(number, text) for number, line in enumerate(file, 1) if (text := line.strip())]


def read_xml(path: Path) -> Element:
    """Parse XML in its declared encoding; expat alone supports no multi-byte one but UTF."""
    with translate_read_errors(path):
        data = path.read_bytes()
        declared = _XML_ENCODING.match(data)
        encoding = declared[1].decode() if declared else json.detect_encoding(data)
        return ElementTree.fromstring(data.decode(encoding).lstrip())


def read_yaml(path: Path) -> Any:
    """Parse YAML with all scalars as strings, so that classes named `no` or `007` are kept."""
    with translate_read_errors(path):
        return yaml.load(path.read_bytes(), yaml.BaseLoader)


def translate_read_errors(path: Path) -> AbstractContextManager[None]:
    """Re-raise I/O and parse errors as an UnreadableFile that names `path` and the cause."""
    context = f"Cannot read {path}"

    def create_error(message: str) -> UnreadableFileError:
        return UnreadableFileError(path, message.removeprefix(f"{context}: "))

    errors = ParseError, yaml.YAMLError, RecursionError, *MALFORMED_DATA_ERRORS
    return translate_errors(create_error, context, *errors, describe=describe_read_error)


class UnreadableFileError(DatasetError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.cause}"


def describe_read_error(error: Exception) -> str:
    match error:
        case OSError():
            return error.strerror or str(error)
        case UnicodeError() | yaml.reader.ReaderError():
            return "it is not UTF-8 text; save it as UTF-8"
        case json.JSONDecodeError():
            return f"it is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
        case DefusedXmlException():
            return "it declares XML entities, which are never expanded"
        case ParseError():
            return f"it is not valid XML ({error})"
        case yaml.YAMLError():
            return f"it is not valid YAML ({' '.join(str(error).split())})"
        case RecursionError():
            return "it is nested too deeply"
        case KeyError():
            return f"the field {error} is missing"
        case IndexError():
            return "a list has too few items"
        case ValueError() | LookupError():
            return str(error)[:300]
    if "NoneType" in str(error):
        return "a required field is null"
    return f"a field has the wrong type ({error})"


def parse_source_id(value: object) -> SourceId:
    """Normalize an id for comparison: 12, 12.0 and "12" all become 12."""
    if isinstance(value, int):
        return value
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*-?[0-9]{1,40}\s*", value) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"an id must be an integer or a string, got {reprlib.repr(value)}")


def normalize_class_name(value: object) -> str:
    """Strip a class name and normalize it to NFC. Raise ValueError if it is empty."""
    name = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if not name:
        raise ValueError("it has no class name")
    return name


def parse_flag(value: object) -> bool:
    return value.strip().lower() in ("1", "true", "yes") if isinstance(value, str) else bool(value)


def normalize_file_name(name: str) -> str:
    """Return the key by which Windows and macOS compare file names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def list_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the non-hidden entries sorted by name, or none if `directory` is unreadable."""
    try:
        with os.scandir(directory) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except (OSError, ValueError):
        return []
    return sorted(visible, key=lambda entry: entry.name)


def list_files(directory: Path, *extensions: str) -> list[Path]:
    entries = (
        entry for entry in list_directory(directory) if entry.name.lower().endswith(extensions)
    )
    return [directory / entry.name for entry in entries if not entry.is_dir()]


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` that exists in `directory`, ignoring case."""
    present = {normalize_file_name(entry.name): entry.name for entry in list_directory(directory)}
    return next(
        (directory / present[key] for key in map(normalize_file_name, names) if key in present),
        None,
    )


def walk_files(directory: Path, depth: int = 6) -> Iterator[Path]:
    """Yield the non-hidden files below `directory`. Each linked directory is visited once."""
    visited, pending = set(), [(directory, 0)]
    while pending:
        current, level = pending.pop()
        if (real := current.resolve()) in visited or (level and (current / IGNORE_FILE).exists()):
            continue
        visited.add(real)
        entries = list_directory(current)
        yield from (current / entry.name for entry in entries if entry.is_file())
        if level < depth:
            pending += [
                (current / entry.name, level + 1) for entry in entries[::-1] if entry.is_dir()
            ]


def find_json_keys(text: str) -> set[str]:
    """Return the object keys, at any depth, in a fragment of JSON."""
    return set(re.findall(r'"(\w{1,40})"\s*:', text))


def read_head_and_tail(file: Path, size: int = 2**16) -> str:
    """Return the ASCII characters of the first and last `size` bytes, for format detection."""
    try:
        with file.open("rb") as stream:
            head = stream.read(size)
            stream.seek(max(len(head), stream.seek(0, os.SEEK_END) - size))
            return (head + stream.read()).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""
