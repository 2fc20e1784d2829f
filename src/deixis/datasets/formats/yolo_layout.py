"""The class names of a YOLO dataset, and the images of each split."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from deixis.core.errors import DatasetError
from deixis.datasets.files import (
    find_child,
    list_directory,
    list_files,
    normalize_class_name,
    read_head_and_tail,
    read_lines,
    read_yaml,
    translate_read_errors,
    walk_files,
)
from deixis.datasets.image_search import find_sibling_directory, split_extension
from deixis.datasets.parsing.records import AnnotationSource, ParsedAnnotations
from deixis.datasets.splits import find_split_lists, parse_exact_split_name

_ROW = re.compile(r"\s*+(#.*+\s++)*+\d++(\.0*+)?([ \t,;]++-?[\d.]++(,\d++)??([eE][-+]?\d++)?){4}")
_NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels", "labels.txt")
_SETTINGS = {"path", "names", "nc", "download", "kpt_shape", "flip_idx", "roboflow", "channels"}
_MAX_UNNAMED_CLASSES = 100_000

type _Locations = dict[str, list[Path | str]]  # by split; a path that is not found stays a string


@dataclass(slots=True)
class Layout:
    base_directory: Path
    names: dict[int, str] = field(default_factory=dict)
    blank_lines: dict[int, Path] = field(default_factory=dict)  # class number -> names file
    images: list[tuple[str | None, Path]] = field(default_factory=list)  # with their splits
    keypoint_columns: int | None = None  # None without a data.yaml


def is_config(file: Path) -> bool:
    text = read_head_and_tail(file)
    if file.suffix.lower() == ".data":
        return bool(re.search(r"(?m)^[ \t]*(names|classes)[ \t]*=", text))
    keys = set(re.findall(r"\b(names|nc|train|val)['\"]?[ \t]*:", text))
    return "names" in keys or ("nc" in keys and len(keys) > 1)


def list_label_files(directory: Path) -> list[Path]:
    return [file for file in list_files(directory, ".txt") if is_label_file(file)]


def is_label_file(file: Path) -> bool:
    """`test.txt` is a list of images, unless it contains the boxes of `test.jpg`."""
    return is_label_name(file) or has_label_rows(file)


def is_label_name(file: Path) -> bool:
    name = file.name.lower()
    is_reserved = name in _NAME_FILES or name.startswith(("readme.", "license."))
    return not is_reserved and name[:-4] not in ("train", "val", "valid", "test", "trainval")


def has_label_rows(file: Path) -> bool:
    return bool(_ROW.match(read_head_and_tail(file, 400)))


def find_layout(source: AnnotationSource, parsed: ParsedAnnotations) -> Layout:
    config_file = source.files[0]
    if config_file.suffix.lower() != ".txt":
        layout, entries = _read_config(config_file)
    else:
        layout = _merge_names(source)
        entries = _find_split_lists(source.root) if source.is_directory else {}
    for number, file in list(layout.blank_lines.items())[:1]:
        cause = f"line {number + 1} is blank; it counts as class {number}, which has no name"
        parsed.report_problem(file, cause, is_error=False)
    split_by_paths: dict[tuple[Path, ...], str] = {}
    for split, locations in entries.items():
        for missing in (location for location in locations if isinstance(location, str)):
            if split != "test":  # Roboflow lists one even if there is none
                parsed.report_problem(config_file, f"the {split} images, {missing}, were not found")
        paths = tuple(location for location in locations if isinstance(location, Path))
        first_split = split_by_paths.setdefault(paths, split) if paths else split
        if first_split != split and any(map(_find_split_directory, paths)):
            cause = f"{split} has the same images as {first_split}; they are read once"
            parsed.report_problem(config_file, cause, is_error=False)
    splits = {split: paths for paths, split in split_by_paths.items()}
    splits |= _find_unlisted_splits(splits)
    is_unsplit = list(splits) == ["train"] and not any(map(_find_split_directory, splits["train"]))
    for split, paths in splits.items():
        images = (image for path in paths for image in _iter_images(path, layout.base_directory))
        layout.images += [(None if is_unsplit else split, image) for image in dict.fromkeys(images)]
    return layout


def _read_config(file: Path) -> tuple[Layout, _Locations]:
    """Return the layout without its images, and the locations of each split."""
    with translate_read_errors(file):
        is_darknet = file.suffix.lower() == ".data"
        if is_darknet:
            pairs = (line.partition("=") for _, line in read_lines(file))
            config: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs}
        else:
            config = read_yaml(file)
        layout = _read_config_names(config, file.parent)
        if not is_darknet:
            layout.keypoint_columns = math.prod(map(int, config.get("kpt_shape") or [0]))
        base = _resolve_path(config["path"], [file.parent]) if config.get("path") else None
        bases = list(dict.fromkeys(filter(None, [base, file.parent])))
        entries = {}
        for key, value in config.items():
            values = [value] if isinstance(value, str) else value
            if key in _SETTINGS or value in ("", "null", "~") or not isinstance(values, list):
                continue
            if parse_exact_split_name(key) or value == f"{key}/images":
                entries[parse_exact_split_name(key) or key] = [
                    _resolve_path(v, bases) or v for v in values
                ]
        return layout, entries or _find_split_lists(file.parent)


def _read_config_names(config: dict[str, Any], directory: Path) -> Layout:
    value, count = config.get("names"), config.get("nc", "")
    if value and isinstance(value, str):  # Darknet names a file
        file = _resolve_path(value, [directory]) or next(
            iter(list_files(directory, ".names")), None
        )
        if file is None:
            raise ValueError(f"its list of class names, {value}, was not found")
        layout = _read_names(file, directory)
    elif value:
        layout = Layout(directory, parse_names(value))
    else:
        layout = _find_names_file(directory) or Layout(directory)
    if not count.isdecimal():
        return layout
    if not layout.names and int(count) <= _MAX_UNNAMED_CLASSES:
        layout.names = {number: str(number) for number in range(int(count))}
    if int(count) != len(layout.names) + len(layout.blank_lines):
        raise ValueError(f"`nc` is {count}, but the number of `names` is {len(layout.names)}")
    return layout


def _find_split_lists(directory: Path) -> _Locations:
    lists = find_split_lists(directory).items()
    return {split: [file] for split, file in lists if not has_label_rows(file)}


def parse_names(value: Any) -> dict[int, str]:
    """Parse the `names` of a data.yaml: a list, or a mapping from class numbers."""
    pairs = value.items() if isinstance(value, dict) else enumerate(value or [])
    names = {int(number): name for number, name in pairs}
    if not all(isinstance(name, str) for name in names.values()):
        raise ValueError("`names` must be a list of class names, or a map from numbers to them")
    return {number: normalize_class_name(name) for number, name in names.items()}


def _read_names(file: Path, directory: Path) -> Layout:
    """A class number is a line index, so a blank line has one too."""
    names = {number - 1: normalize_class_name(line) for number, line in read_lines(file)}
    blank_lines = {number: file for number in range(max(names, default=0)) if number not in names}
    return Layout(directory, names, blank_lines)


def _find_names_file(directory: Path) -> Layout | None:
    for file in (find_child(directory, *_NAME_FILES), *list_files(directory, ".names")):
        if file and not has_label_rows(file):
            return _read_names(file, directory)
    return None


def _merge_names(source: AnnotationSource) -> Layout:
    """LabelImg saves a class list in each directory, and numbers each from 0."""
    directories = dict.fromkeys(file.parent for file in source.files)
    layout, *others = (_find_nearest_names(directory, source.root) for directory in directories)
    for other in others:
        layout.blank_lines |= other.blank_lines
        for number, name in other.names.items():
            if layout.names.setdefault(number, name) != name:
                raise DatasetError(
                    f"Class {number} is {name!r} in {other.base_directory} but "
                    f"{layout.names[number]!r} in another directory of {source.root}. "
                    "Pass one of the directories."
                )
    return layout


def _find_nearest_names(directory: Path, root: Path) -> Layout:
    """Find the class names of bare label files, above `root` if it is a part of a dataset."""
    for current in (directory, *directory.parents):
        configs = [
            file for file in list_files(current, ".yaml", ".yml", ".data") if is_config(file)
        ]
        if layout := _read_config(configs[0])[0] if configs else _find_names_file(current):
            return layout
        is_part = parse_exact_split_name(current.name) or re.match(
            "labels|obj", current.name, re.IGNORECASE
        )
        if not is_part and not current.parent.is_relative_to(root):
            break
    return Layout(root)


def _resolve_path(text: str, bases: list[Path]) -> Path | None:
    """Resolve a path in a config file, which may be from another machine or working directory."""
    path = Path(text.strip().replace("\\", "/"))
    parts = [part for part in path.parts if part not in ("..", path.anchor)]
    # Roboflow's `../train/images` is inside the dataset directory.
    roboflow = (
        [Path(*parts)]
        if path.parts[:1] == ("..",) and any(map(parse_exact_split_name, parts))
        else []
    )
    suffixes = []
    for count, part in enumerate(parts[:-1][:32], 1):
        if parse_exact_split_name(part):
            break
        suffixes.append(Path(*parts[count:]))
    candidates = (base / suffix for suffix in (*roboflow, path, *suffixes) for base in bases)
    for candidate in (Path(os.path.normpath(candidate)) for candidate in candidates):
        if candidate.exists():
            return candidate
        if other_case := find_child(candidate.parent, candidate.name):
            return other_case
        # If only the labels exist, the images may still be passed with --images.
        labels = find_sibling_directory(candidate, ("images",), "labels")
        if labels and labels.is_dir():
            return candidate
    return None


def _find_split_directory(path: Path) -> Path | None:
    parts = (part for part in (path, path.parent) if parse_exact_split_name(part.name))
    return None if path.is_file() else next(parts, None)


def _find_unlisted_splits(splits: dict[str, tuple[Path, ...]]) -> dict[str, tuple[Path, ...]]:
    """Find labelled split directories beside the listed ones; old Roboflow exports omit `test`."""
    listed = {path for paths in splits.values() for path in paths}
    unlisted: dict[str, tuple[Path, ...]] = {}
    for path in sorted(listed):
        if part := _find_split_directory(path):
            for entry in list_directory(part.parent):
                split, other = (
                    parse_exact_split_name(entry.name),
                    Path(entry.path) / path.relative_to(part),
                )
                labels = find_sibling_directory(other, ("images",), "labels")
                if split and split not in splits and other not in listed and labels:
                    unlisted |= {split: (other,)} if labels.is_dir() else {}
    return unlisted


def _iter_images(path: Path, base_directory: Path) -> Iterator[Path]:
    """Yield the images of one location: an image, a list file or a directory."""
    if split_extension(path.name)[1] and not path.is_dir():
        yield path
    elif path.is_file():
        bases = [path.parent, base_directory]
        resolve = cache(lambda text: _resolve_path(text, bases) or path.parent / text)
        for _, line in read_lines(path):
            directory, _, name = line.replace("\\", "/").rpartition("/")
            yield resolve(directory) / name
    elif images := [file for file in walk_files(path) if split_extension(file.name)[1]]:
        yield from images
    elif labels := find_sibling_directory(path, ("images",), "labels"):
        yield from (path / file.stem for file in list_label_files(labels))
