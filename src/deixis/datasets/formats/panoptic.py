"""COCO panoptic masks: one PNG per image, whose colors are segment ids."""

import io
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deixis.core.errors import DatasetError, translate_errors
from deixis.datasets.files import find_child
from deixis.datasets.parsing.records import ParsedAnnotations


@dataclass(frozen=True, slots=True)
class Segment:
    """A `Region` that reads its PNG when it is decoded."""

    file: Path
    id: int
    size: tuple[int, int] | None

    def decode(self) -> NDArray[np.bool_]:
        ids = _read_segment_ids(self.file, self.file.stat().st_mtime_ns)
        if self.size not in (None, ids.shape[::-1]):
            raise DatasetError(f"{self.file} is {ids.shape[::-1]}, but its image is {self.size}")
        return ids == self.id


class SegmentLocator:
    """Locates the PNGs of a JSON file in the nearby directory that has the same stem."""

    def __init__(self, file: Path, parsed: ParsedAnnotations) -> None:
        self._file, self._parsed = file, parsed
        named = find_child(file.parent, file.stem) or find_child(file.parent.parent, file.stem)
        self._directory = named or file.with_suffix("")
        self._find = cache(self._find_png)

    def get_region(
        self, name: str, segment_id: int, size: tuple[int, int] | None
    ) -> Segment | None:
        file = self._find(name)
        return Segment(file, segment_id, size) if file else None

    def _find_png(self, name: str) -> Path | None:
        if (file := self._directory / name).is_file():
            return file
        self._parsed.report_problem(
            self._file, f"the masks {file} were not found; only boxes are used"
        )
        return None


@lru_cache(maxsize=2)  # the segments of an image are decoded one after another
def _read_segment_ids(file: Path, mtime_ns: int) -> NDArray[np.int32]:
    # The values are ids, so no color profile or orientation may be applied to them.
    errors = ValueError, SyntaxError, Image.DecompressionBombError
    with (
        translate_errors(DatasetError, f"Cannot read {file}", *errors),
        # From memory: reading a file allocates whatever length a corrupt chunk header states.
        Image.open(io.BytesIO(file.read_bytes()), formats=["PNG"]) as image,
    ):
        colors = np.asarray(image.convert("RGB"), np.int32)
    return colors[..., 0] | colors[..., 1] << 8 | colors[..., 2] << 16
