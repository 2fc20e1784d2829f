"""What `label` needs of each format to extend a dataset that its user may have edited.

Existing entries are never parsed into samples and written again: that would lose unknown fields.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import tostring

from deixis.core.sample import Category
from deixis.datasets.files import (
    normalize_class_name,
    normalize_file_name,
    parse_source_id,
    read_json,
    read_lines,
    read_xml,
    read_yaml,
    translate_read_errors,
    write_json,
    write_text,
)
from deixis.datasets.formats.yolo_layout import parse_names
from deixis.datasets.image_search import split_extension
from deixis.datasets.parsing.classes import category_from_coco, read_categories

type Classes = dict[int, Category]  # by the number that a label file stores, or else by position


class LabelFormat:
    """A format has either one index file for all images, or one label file for each image."""

    index_name: str | None = None
    entry_point = ""  # what `open_dataset` should read, so that it ignores the user's backups
    required_name: str | None = None  # new labels cannot be added without this file
    declares_classes = True  # otherwise a class is renamed in the label files alone

    def get_key(self, image_name: str) -> str:
        """Equal for two image files that cannot both have labels."""
        return normalize_file_name(image_name)

    def get_label_file(self, image_name: str) -> str:
        assert self.index_name
        return self.index_name

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        """The declared classes, or `defaults` if the file that declares them is missing."""
        raise NotImplementedError

    def read_label_keys(self, directory: Path) -> set[str]:
        """The keys of all images that have labels, whether or not their files exist."""
        names = (name.replace("\\", "/") for name, _ in self._read_entries(directory))
        return {self.get_key("images/" + name.removeprefix("images/")) for name in names}

    def read_last_ids(self, directory: Path) -> tuple[int, int]:
        """The largest image id and annotation id."""
        return _find_largest_id(image_id for _, image_id in self._read_entries(directory)), 0

    def merge_index(self, existing: Path, staged: Path, last_annotation_id: int) -> None:
        """Rewrite `staged`, which has only new entries, with those of `existing` before them."""
        raise NotImplementedError

    def merge_config(self, existing: Path, staged: Path) -> bool:
        """Rewrite `staged` as `existing` with what new labels need. False if they need nothing."""
        return False

    def _read_entries(self, directory: Path) -> list[tuple[str, Any]]:
        if not (self.index_name and (path := directory / self.index_name).exists()):
            return []
        with translate_read_errors(path):
            return [(str(name), image_id) for name, image_id in self._iter_entries(path)]

    def _iter_entries(self, path: Path) -> Iterator[tuple[Any, Any]]:
        """Each image's file name and id."""
        raise NotImplementedError


class Coco(LabelFormat):
    index_name = entry_point = required_name = "annotations.json"

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        if not (path := directory / self.index_name).exists():
            return defaults
        with translate_read_errors(path):
            return dict(enumerate(map(category_from_coco, read_json(path)["categories"])))

    def read_last_ids(self, directory: Path) -> tuple[int, int]:
        if not (path := directory / self.index_name).exists():
            return 0, 0
        with translate_read_errors(path):
            document = read_json(path)
            annotations = document.get("annotations") or []
            # An annotation whose image entry was deleted must not become a new image's.
            image_ids = [entry.get("image_id") for entry in annotations]
            image_ids += [entry.get("id") for entry in document["images"]]
            return _find_largest_id(image_ids), _find_largest_id(x.get("id") for x in annotations)

    def merge_index(self, existing: Path, staged: Path, last_annotation_id: int) -> None:
        document, additions = read_json(existing), read_json(staged)
        for annotation in additions["annotations"]:
            annotation["id"] += last_annotation_id
        for key in ("images", "annotations"):
            document[key] = (document.get(key) or []) + additions[key]
        _write_json_like(existing, staged, document)

    def _iter_entries(self, path: Path) -> Iterator[tuple[Any, Any]]:
        return ((entry.get("file_name"), entry.get("id")) for entry in read_json(path)["images"])


class LabelStudio(LabelFormat):
    index_name = entry_point = required_name = "tasks.json"
    _CONFIG_NAME = "label_config.xml"

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        if not (path := directory / self._CONFIG_NAME).exists():
            return defaults
        with translate_read_errors(path):
            names = dict.fromkeys(
                normalize_class_name(x.get("value")) for x in read_xml(path).iter("Label")
            )
        return {index: Category(index + 1, name) for index, name in enumerate(names)}

    def merge_index(self, existing: Path, staged: Path, last_annotation_id: int) -> None:
        _write_json_like(existing, staged, read_json(existing) + read_json(staged))

    def merge_config(self, existing: Path, staged: Path) -> bool:
        """The first mask needs a tool that the config lacks."""
        if existing.name != self._CONFIG_NAME:
            return False
        tags = {element.tag for element in read_xml(existing).iter()}
        tools = b"".join(tostring(tool) for tool in read_xml(staged) if tool.tag not in tags)
        head, end_tag, tail = existing.read_bytes().rpartition(b"</View>")
        staged.write_bytes(head + tools + end_tag + tail)
        return bool(tools and end_tag)

    def _iter_entries(self, path: Path) -> Iterator[tuple[Any, Any]]:
        for task in read_json(path):
            url = str(task.get("data", task).get("image"))
            yield unquote(url.rpartition("?d=")[2]), task.get("id")


class Odvg(LabelFormat):
    index_name = entry_point = required_name = "annotations.jsonl"

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        """The numbers that instances use take precedence over the label map, as in the reader."""
        names = {number: category.name for number, category in defaults.items()}
        if (path := directory / "label_map.json").exists():
            with translate_read_errors(path):
                names = {
                    int(number): normalize_class_name(x) for number, x in read_json(path).items()
                }
        used: dict[int, str] = {}
        if (path := directory / self.index_name).exists():
            with translate_read_errors(path):
                for _, line in read_lines(path):
                    for entry in json.loads(line).get("detection", {}).get("instances", []):
                        if "label" in entry and entry.get("category"):
                            used.setdefault(
                                int(entry["label"]), normalize_class_name(entry["category"])
                            )
        used_names = set(used.values())
        names = {number: name for number, name in names.items() if name not in used_names} | used
        return {number: Category(number, names[number]) for number in sorted(names)}

    def merge_index(self, existing: Path, staged: Path, last_annotation_id: int) -> None:
        append_lines(existing, staged, staged.read_bytes())

    def _iter_entries(self, path: Path) -> Iterator[tuple[Any, Any]]:
        entries = (json.loads(line) for _, line in read_lines(path))
        return ((entry.get("filename"), entry.get("image_id")) for entry in entries)


class FilePerImageFormat(LabelFormat):
    image_directory: str
    label_directory: str
    label_suffix: str

    def get_key(self, image_name: str) -> str:
        return normalize_file_name(split_extension(image_name)[0])

    def get_label_file(self, image_name: str) -> str:
        stem = split_extension(image_name.partition("/")[2])[0]
        return f"{self.label_directory}/{stem}{self.label_suffix}"

    def read_label_keys(self, directory: Path) -> set[str]:
        paths = (directory / self.label_directory).glob(
            "*" + self.label_suffix, case_sensitive=False
        )
        return {normalize_file_name(f"{self.image_directory}/{path.stem}") for path in paths}


class Yolo(FilePerImageFormat):
    image_directory, label_directory, label_suffix = "images", "labels", ".txt"
    entry_point = required_name = "data.yaml"

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        if not (path := directory / self.entry_point).exists():
            return defaults
        with translate_read_errors(path):
            names = parse_names(read_yaml(path)["names"])
        return {number: Category(number, names[number]) for number in sorted(names)}


class Voc(FilePerImageFormat):
    image_directory, label_directory, label_suffix = "JPEGImages", "Annotations", ".xml"
    declares_classes = False

    def read_classes(self, directory: Path, defaults: Classes) -> Classes:
        return dict(enumerate(read_categories(directory))) or defaults


LABEL_FORMATS: dict[str, LabelFormat] = {
    "coco": Coco(),
    "yolo": Yolo(),
    "voc": Voc(),
    "label-studio": LabelStudio(),
    "odvg": Odvg(),
}


def append_lines(existing: Path, staged: Path, lines: bytes) -> None:
    """Write the bytes of `existing` and then `lines` to `staged`."""
    content = existing.read_bytes()
    staged.write_bytes(content + b"\n" * (content[-1:] not in (b"", b"\n")) + lines)


def _write_json_like(existing: Path, staged: Path, document: object) -> None:
    """Keep the indentation of a file that the user has formatted for editing."""
    with existing.open("rb") as file:
        match = re.search(rb"\n([ \t]+)", file.read(256))
    if match:
        write_text(staged, json.dumps(document, indent=match[1].decode()) + "\n")
    else:
        write_json(staged, document)


def _find_largest_id(values: Iterable[object]) -> int:
    largest = 0
    for value in values:
        with suppress(ValueError):
            if isinstance(number := parse_source_id(value), int):
                largest = max(largest, number)
    return largest
