"""Label lists as users type and save them: strings, text files, tables, JSON and YAML."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deixis.core.errors import PromptError

LABEL_FILE_SUFFIXES = (".txt", ".json", ".names", ".labels", ".csv", ".tsv", ".yaml", ".yml")
_MAX_FILE_BYTES = 20_000_000
_MAX_YAML_CHARACTERS = 1_000_000  # the parser is pure Python

_SEPARATOR = re.compile(r"[,;，、；。\t\r\n|]|(?<=\s)[./](?=\s|$)")
_PERIOD = re.compile(r"\.(?=\s|$)")
_ABBREVIATION = re.compile(
    r"(?:^|[\s.])(?:st|ste|mt|mrs?|ms|dr|prof|jr|sr|no|vs|approx|incl|inc|ltd|co|dept|spp?|var"
    r"|in|ft|oz|fl|lbs?|sq|qt|pt)$|(?:^\s*|\.)[^\W\d]$|\s(?-i:[A-Z])$|^\s*\d+$",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|“([^”]*)”)\s*(?:[,;]|$)""")
_CONJUNCTION = re.compile(r"(?:^|\s)(?:and|or|&)\s(?=\S)")
_ARTICLE = re.compile(r"(?:an?|the)\s", re.IGNORECASE)
_BULLET = re.compile(r"^[-*•]\s+")
_INDEX = re.compile(r"(\d{1,9})(\s*[:),;\t]\s*|\.\s+|\s+)(\S.*)")
_COMMENT = re.compile(r"^(?:#(?!\d)|//).*|\s#\s.*")
_NAME_COLUMNS = ("name", "displayname", "classname", "labelname", "label", "class", "category")
_MAX_HEADER_ROWS = 10
_NAME_KEYS = ("names", "categories", "classes", "labels", "id2label")


def split_labels(text: str) -> list[str]:
    """Split a typed list. A period inside a word or after an abbreviation separates nothing."""
    text = text.strip()
    if (items := _parse_quoted_items(text.removeprefix("[").removesuffix("]"))) is not None:
        return items
    lines = _strip_list_markers([line.strip() for line in text.splitlines() if line.strip()])
    labels = [piece.strip() for piece in _SEPARATOR.split("\n".join(lines)) if piece.strip()]
    if len(labels) == 1 and re.fullmatch(r"(?:\w\w[^.]*(?<!\s)\.(?![\s\d]))+|(?:\w\. ?){3,}", text):
        return [piece.strip() for piece in text.split(".") if piece.strip()]  # "cat.dog."
    labels = [label for piece in labels for label in _split_at_periods(piece)]
    if len(lines) == 1 and labels:
        labels[-1:] = _split_at_conjunctions(labels[-1], ends_list=len(labels) > 1)
    return labels


def _parse_quoted_items(text: str) -> list[str] | None:
    """None unless all of `text` is a list of quoted strings."""
    items, offset = [], 0
    while match := _QUOTED.match(text, offset):
        items.append("".join(filter(None, match.groups())))
        offset = match.end()
    return items if items and not text[offset:].strip() else None


def _split_at_periods(text: str) -> list[str]:
    labels, start = [], 0
    for period in _PERIOD.finditer(text):
        end = period.start()
        if not _ABBREVIATION.search(text[max(start, end - 20) : end]):
            labels.append(text[start:end])
            start = period.end()
    return [label.strip() for label in (*labels, text[start:]) if label.strip()]


def _split_at_conjunctions(text: str, ends_list: bool) -> list[str]:
    """Split "a cat and a dog" and "cat, dog and bird", but not "black and white cat"."""
    first, *rest = (part.strip() for part in _CONJUNCTION.split(text))
    if not rest:
        return [text]
    if not first:
        return [_CONJUNCTION.sub("", text, 1)] if ends_list else [text]
    word_counts = {len(part.split()) for part in (first, *rest)}
    is_parallel = len(word_counts) == 1 and (ends_list or word_counts != {1})
    return [first, *rest] if is_parallel or all(map(_ARTICLE.match, rest)) else [text]


def _strip_list_markers(lines: list[str]) -> list[str]:
    """Remove bullets or ascending indices, if every line has them."""
    if all(map(_BULLET.match, lines)):
        return [_BULLET.sub("", line) for line in lines]
    matches = [match for line in lines if (match := _INDEX.fullmatch(line))]
    indices, names = [int(match[1]) for match in matches], [match[3] for match in matches]
    if len(matches) < max(2, len(lines)) or indices != sorted(set(indices)):
        return lines
    if indices[0] == 0 or all(match[2].strip(" ") for match in matches):
        return names
    if indices == list(range(1, len(lines) + 1)) and len(set(names)) == len(names):
        raise PromptError(
            f"In {lines[0]!r}, the number can be an index or a part of the label. "
            'Write "1: name" for an index, or give the labels as a JSON list.'
        )
    return lines  # such as "1 euro" and "2 euro"


def read_label_file(path: Path) -> Any:
    """A list of labels, or a mapping from names to phrases."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _extract_labels(read_json(path))
    text = _read_text(path)
    try:
        if suffix in (".yaml", ".yml") or re.search(r"^names *:|\A\s*\{", text, re.MULTILINE):
            labels = _extract_labels(_parse_yaml(text), requires_key=True)
        else:
            labels = _parse_lines(text, is_table=suffix in (".csv", ".tsv"))
    except (PromptError, csv.Error) as error:
        raise PromptError(f"Cannot read labels from {path}: {error}") from error
    if not labels:
        raise PromptError(f"{path} contains no labels.")
    return labels


def _parse_lines(text: str, is_table: bool) -> list[str]:
    lines = [_COMMENT.sub("", line.strip()).strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",;\t ")]
    if (column := _read_name_column(lines, is_table)) is not None:
        return column
    if len(lines) < 2 or _parse_quoted_items("".join(lines).strip("[]")):
        return split_labels("\n".join(lines))
    if is_table:
        lines = [line.rstrip(",;") for line in lines]
    lines = _strip_list_markers(lines)
    if any(line.endswith((",", ";")) for line in lines):  # one list, wrapped over several lines
        return split_labels("\n".join(lines))
    labels = []
    for line in lines:
        label, *rest = _parse_quoted_items(line) or re.split(r"[,;\t]", line)
        if rest or re.search(r"[{}]$", label):
            raise PromptError(
                f"the line {line[:80]!r} can be one label or several. Write one label on each "
                "line, in double quotes if it contains a separator."
            )
        labels.append(label)
    return labels


def _read_name_column(lines: list[str], is_table: bool) -> list[str] | None:
    """The cells below a header such as "name", which may follow title rows. Else None."""
    delimiter = max(",;\t", key="".join(lines[:_MAX_HEADER_ROWS]).count)
    rows = list(csv.reader((f"{x}\n" for x in lines), delimiter=delimiter, skipinitialspace=True))
    for index, row in enumerate(rows[:_MAX_HEADER_ROWS]):
        header, body = [re.sub(r"[\W_]", "", cell.lower()) for cell in row], rows[index + 1 :]
        columns = [header.index(name) for name in _NAME_COLUMNS if name in header]
        is_header = (is_table and index == 0) or (len(row) > 1 and all(row) and bool(body))
        if columns and is_header and all(len(cells) == len(row) for cells in body):
            return [cells[columns[0]].strip() for cells in body]
    return None


def _extract_labels(value: Any, requires_key: bool = False) -> Any:
    """Class names from a YOLO data.yaml, a COCO file or an id2label table. Else `value` itself."""
    if isinstance(value, Mapping):
        for key in _NAME_KEYS:
            if isinstance(value.get(key), list | Mapping):
                return _extract_labels(value[key])
        if requires_key and value.keys() & {"train", "val", "nc"}:
            raise PromptError("the dataset description has no `names` list.")
        if value and all(str(key).isdecimal() for key in value):
            return [value[key] for key in sorted(value, key=int)]
        if value and all(type(index) is int for index in value.values()):
            return sorted(value, key=value.__getitem__)
    if isinstance(value, list) and all(isinstance(x, Mapping) and "name" in x for x in value):
        return [item["name"] for item in value]
    return value


def _parse_yaml(text: str) -> Any:
    import yaml

    if len(text) > _MAX_YAML_CHARACTERS:
        raise PromptError(f"the YAML exceeds the limit of {_MAX_YAML_CHARACTERS:,} characters.")
    try:
        return yaml.load(text, yaml.BaseLoader)  # every scalar stays a string, even `no` and `1`
    except (yaml.YAMLError, RecursionError) as error:
        raise PromptError(f"invalid YAML: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{path} is not valid JSON: {error}") from error


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise PromptError(f"{path} is larger than the limit of {_MAX_FILE_BYTES:,} bytes.")
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise PromptError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise PromptError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text
