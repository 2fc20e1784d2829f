"""The entries of a predictions file, with errors traced to the entry that causes them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

from deixis.core.errors import DatasetError
from deixis.datasets.files import (
    MALFORMED_DATA_ERRORS,
    describe_read_error,
    parse_source_id,
    translate_read_errors,
)

Entry = dict[str, Any]

BOX_FIELDS = ("bbox", "box")  # COCO's x, y, width, height; ours with corners
MASK_FIELDS = ("segmentation", "mask")

_NEXT_VALUE = re.compile(r"\S")


@dataclass(frozen=True, eq=False)
class PredictionsFile:
    """A JSON list of objects, one object a line, or a COCO file's annotations."""

    name: str  # the path, or a name for predictions that were passed in memory
    entries: list[Entry]

    @classmethod
    def read(cls, path: Path) -> Self:
        entries: list[Entry] = []
        with translate_read_errors(path):
            data = path.read_bytes()
            for value in _iter_json_values(data.decode(json.detect_encoding(data))):
                if isinstance(value, dict):
                    value = _extract_annotations(value) if "annotations" in value else [value]
                if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
                    raise ValueError("expected a JSON list of objects, or one object a line")
                entries += value
        return cls(str(path), entries)

    @cached_property
    def is_panoptic(self) -> bool:
        """COCO's panoptic form, with a PNG for each image."""
        return any("segments_info" in entry for entry in self.entries[:1])

    @cached_property
    def has_boxes(self) -> bool:
        return find_field(self._items, *BOX_FIELDS) is not None

    @cached_property
    def has_masks(self) -> bool:
        return self.is_panoptic or find_field(self._items, *MASK_FIELDS) is not None

    @cached_property
    def _items(self) -> list[Entry]:
        """Every predicted object, whether entries are objects or images."""
        if not self.entries or "detections" not in self.entries[0]:
            return self.entries
        lists = (entry.get("detections") or [entry.get("best")] for entry in self.entries)
        return [x for items in lists if isinstance(items, list) for x in items if type(x) is dict]

    def convert_items[Value](
        self,
        convert: Callable[[Sequence[Any]], Value],
        items: Sequence[Any] | None = None,
        entry_indices: Sequence[int] | None = None,
    ) -> Value:
        """Convert all entries, or `items` that lie within those at `entry_indices`, in one call."""
        items = self.entries if items is None else items
        entry_indices = range(len(items)) if entry_indices is None else entry_indices
        try:
            return convert(items)
        except MALFORMED_DATA_ERRORS as error:
            batch_error = error
        while len(items) > 1:  # bisect until one invalid item is left
            middle = len(items) // 2
            try:
                convert(items[:middle])
                items, entry_indices = items[middle:], entry_indices[middle:]
            except MALFORMED_DATA_ERRORS:
                items, entry_indices = items[:middle], entry_indices[:middle]
        try:
            convert(items)
        except MALFORMED_DATA_ERRORS as error:
            number = (entry_indices or [0])[0] + 1
            raise self.create_error(f"in entry {number:,}, {describe_read_error(error)}") from error
        raise self.create_error(describe_read_error(batch_error)) from batch_error

    def read_field[Value](self, name: str, convert: Callable[[Any], Value]) -> list[Value]:
        return self.convert_items(lambda entries: [convert(entry[name]) for entry in entries])

    def create_error(self, cause: str) -> DatasetError:
        return DatasetError(f"Cannot read {self.name}: {cause}")


def find_field(items: Sequence[Entry], *names: str) -> str | None:
    """The first of `names` that has a value, in the first item that has one for any of them."""
    candidates = filterfalse(set(names).isdisjoint, items)  # skips most items at C speed
    return next((name for x in candidates for name in names if x.get(name) not in (None, [])), None)


def parse_text(value: object) -> str:
    """A string, or a number or boolean that stands for one."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected a string, got {value!r:.80}")
    return str(value)


def _iter_json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while start := _NEXT_VALUE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _extract_annotations(document: Entry) -> Any:
    """A whole COCO file has its own numbering, so its images and classes are matched by name."""
    annotations = document["annotations"]
    for table, id_field, source_field, target_field in (
        ("images", "image_id", "file_name", "image"),
        ("categories", "category_id", "name", "label"),
    ):
        names = {parse_source_id(row["id"]): row[source_field] for row in document.get(table) or []}
        for entry in annotations if names else []:
            if id_field in entry:
                if (number := parse_source_id(entry[id_field])) not in names:
                    raise ValueError(f"the {id_field} {number!r} is not among its {table}")
                entry[target_field] = names[number]
    return annotations
