"""The merged category list of all annotation files of a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from deixis.core.sample import Category, SourceId
from deixis.datasets.dataset import Problem
from deixis.datasets.files import (
    normalize_class_name,
    parse_flag,
    parse_source_id,
    read_json,
    translate_read_errors,
    write_json,
)
from deixis.datasets.parsing.records import AnnotationSource, ParsedAnnotations

# Written beside formats that have no category ids, so that conversion preserves them.
_CLASS_FILE = "deixis-classes.json"


class CategoryIndex:
    """Declared categories keep their order and ids; undeclared names follow alphabetically."""

    def __init__(self, parts: list[tuple[AnnotationSource, ParsedAnnotations]]) -> None:
        self.all: list[Category] = []
        self.problems: list[Problem] = []
        self._indices: dict[Category | str, int] = {}
        self._by_id: dict[SourceId, int] = {}
        self._next_id = 1
        for source, parsed in parts:
            self._add_declared(source, parsed.categories)
        names = {name for _, parsed in parts for name in parsed.get_class_names()}
        for name in sorted(names - self._indices.keys()):
            self._append_category(Category(self._next_id, name))
        self.ids_by_split = {
            source.split: self._assign_ids(parsed.categories)
            for source, parsed in parts
            if source.split
            and any(self.all[self._indices[c]].id != c.id for c in parsed.categories)
        }
        self.has_stuff = any(category.is_thing is False for category in self.all)

    def get_index(self, label: Category | str) -> int:
        return self._indices[label]

    def _assign_ids(self, declared: list[Category]) -> list[SourceId]:
        """Return each category's id in one file, or else an id that the file does not use."""
        ids = {self._indices[category]: category.id for category in declared}
        used = {category.id for category in declared}
        unused = (key for key in count(self._next_id) if key not in used)
        return [
            ids[index] if index in ids else next(unused) if category.id in used else category.id
            for index, category in enumerate(self.all)
        ]

    def _add_declared(self, source: AnnotationSource, categories: list[Category]) -> None:
        """Match categories across files by name, since each file may assign its own ids."""
        previous_count = len(self.all)
        renumbered = []
        for category in categories:
            index = self._by_id.get(category.id)
            if index is None or self.all[index].name != category.name:
                index = self._indices.get(category.name, previous_count)
                if index >= previous_count:
                    is_id_used = category.id in self._by_id
                    index = self._append_category(
                        replace(category, id=self._next_id) if is_id_used else category
                    )
            self._indices[category] = index
            if self.all[index].id != category.id:
                renumbered.append(f"{category.name!r} is now {self.all[index].id}")
        if renumbered:
            cause = f"its class ids differ from another file's: {', '.join(renumbered[:5])}"
            self.problems.append(Problem(source.files[0], cause, False, source.split))

    def _append_category(self, category: Category) -> int:
        self._indices[category.name] = self._by_id[category.id] = len(self.all)
        if isinstance(category.id, int):
            self._next_id = max(self._next_id, category.id + 1)
        self.all.append(category)
        return len(self.all) - 1


def write_categories(directory: Path, categories: Sequence[Category]) -> None:
    write_json(directory / _CLASS_FILE, [category_to_coco(category) for category in categories])


def read_categories(*directories: Path) -> list[Category]:
    """Return what `write_categories` wrote in the first of `directories` that has the file."""
    for file in (directory / _CLASS_FILE for directory in directories):
        if file.is_file():
            with translate_read_errors(file):
                return [category_from_coco(entry) for entry in read_json(file)]
    return []


def has_category_file(*directories: Path) -> bool:
    """Whether deixis wrote the annotations, which are then in EXIF-oriented pixels."""
    return any((directory / _CLASS_FILE).is_file() for directory in directories)


def get_numbered_categories(names: dict[int, str], directory: Path) -> dict[int, Category]:
    """Map class numbers to categories, with their original ids if those were stored."""
    stored = dict(enumerate(read_categories(directory)))
    if {number: category.name for number, category in stored.items()} == names:
        return stored
    return {number: Category(number, names[number]) for number in sorted(names)}


def category_from_coco(entry: dict[str, Any]) -> Category:
    is_thing = entry.get("isthing")
    return Category(
        parse_source_id(entry["id"]),
        normalize_class_name(entry["name"]),
        str(entry.get("supercategory") or "") or None,
        str(entry.get("frequency") or "") or None,
        None if is_thing is None else parse_flag(is_thing),
    )


def category_to_coco(category: Category) -> dict[str, Any]:
    entry = {
        "id": category.id,
        "name": category.name,
        "supercategory": category.supercategory,
        "frequency": category.frequency,
        "isthing": None if category.is_thing is None else int(category.is_thing),
    }
    return {key: value for key, value in entry.items() if value is not None}
