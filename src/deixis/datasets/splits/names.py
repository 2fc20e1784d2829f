"""The names of splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from deixis.datasets.files import list_files

_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(train_?val|train(?:ing)?|miniv(?:al)?|val(?:id(?:ation)?)?"
    r"|test(?:ing|[-_]?dev|[ab])?)(?![a-z])"
)
_ORDER = ("train", "val", "test")


def parse_split_name(text: str) -> str | None:
    """The split that a file or directory name contains: "val" for `instances_val2017`."""
    matches = _SPLIT_PATTERN.findall(text.lower())
    if not matches:
        return None
    word = re.sub("[-_]", "", matches[-1])
    return {"testa": "testA", "testb": "testB"}.get(word) or _SYNONYMS.get(word, word)


def parse_exact_split_name(name: str) -> str | None:
    """The split, if `name` is only that (`valid`, `train2017`) and not `my_test_data`."""
    return (
        parse_split_name(name)
        if _SPLIT_PATTERN.fullmatch(name.lower().rstrip("0123456789_-"))
        else None
    )


def find_directory_split(directory: Path, root: Path) -> str | None:
    """The innermost split directory from `root`, inclusive, down to `directory`."""
    parts = (
        directory.relative_to(root).parts
        if directory.is_relative_to(root)
        else directory.parts[-2:]
    )
    return next(filter(None, map(parse_exact_split_name, [*reversed(parts), root.name])), None)


def match_split(requested: str, names: Sequence[str]) -> str | None:
    """The one of `names` that the user means: "valid" is "val", and may be "refcocog_val"."""
    normalized = parse_exact_split_name(requested)
    exact = [
        name for name in names if name.casefold() == requested.casefold() or name == normalized
    ]
    partial = [name for name in names if normalized and parse_split_name(name) == normalized]
    return exact[0] if exact else partial[0] if len(partial) == 1 else None


def resolve_trainval[Part](parts: dict[str, Part]) -> dict[str, Part]:
    """`trainval` repeats two other splits, or else it is the training split."""
    if "trainval" not in parts:
        return parts
    rest = {name: part for name, part in parts.items() if name != "trainval"}
    return rest if "train" in rest else {"train": parts["trainval"], **rest}


def find_split_lists(directory: Path) -> dict[str, Path]:
    """Files such as `train.txt`, by split."""
    files = [file for file in list_files(directory, ".txt") if parse_exact_split_name(file.stem)]
    return resolve_trainval({parse_exact_split_name(file.stem) or "": file for file in files})


def get_split_sort_key(name: str | None) -> tuple[int, str]:
    return _ORDER.index(name) if name in _ORDER else len(_ORDER), name or ""
