"""The options of `detect` as one validated, immutable and picklable value. It imports no torch."""

import os
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self, TypedDict

from deixis.core.errors import DeixisError
from deixis.core.prompt import Labels, LabelThresholds, Prompt, Threshold, parse_threshold

if TYPE_CHECKING:
    from deixis.predict.segmentation.segmenter import Segmenter

type SegmenterLike = str | os.PathLike[str] | Segmenter

SIZES = range(16, 4097)
MIN_TILE_SIZE = 32
DEFAULT_OVERLAP = 0.25


class PostprocessOptions(TypedDict, total=False):
    """The keywords that `detect`, `detect_each`, `detect_video` and `label` share."""

    distractors: Labels | None
    nms: float | None
    nms_per_label: bool
    drop_groups: bool
    tile: int | None
    overlap: float
    segmenter: SegmenterLike | None


@dataclass(frozen=True)
class DetectOptions:
    """None selects the model's default. `parse` accepts every form that `Model.detect` does."""

    labels: Prompt | None = None
    threshold: float | LabelThresholds | None = None
    size: int | None = None  # the short side of the network's input
    masks: bool | None = None
    panoptic: bool = False
    ranked: bool = False  # no threshold: the published evaluation protocol
    distractors: Prompt | None = None  # phrases that compete for objects and are not reported
    nms: float | None = None  # the IoU threshold of non-maximum suppression
    nms_per_label: bool = False
    drop_groups: bool = False  # drop a box that encloses a group with the same label
    tile: int | None = None  # the tile size in pixels; True selects `size`
    overlap: float = DEFAULT_OVERLAP  # the minimum overlap of adjacent tiles, as a fraction
    segmenter: SegmenterLike | None = None  # gives the masks, instead of the model's mask head

    @classmethod
    def parse(
        cls,
        labels: Labels | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        distractors: Labels | None = None,
        **options: Any,
    ) -> Self:
        """Files are read here, so the result is valid on any machine."""
        names = [field.name for field in fields(cls)]
        for name in options.keys() - names:
            (nearest,) = get_close_matches(name, names, 1, cutoff=0)
            raise DeixisError(f"Unknown option {name!r}. Did you mean {nearest!r}?")
        return cls(
            None if labels is None else Prompt.parse(labels),
            parse_threshold(threshold),
            size,
            distractors=Prompt.parse(distractors) if distractors else None,
            **options,
        )

    def __post_init__(self) -> None:
        nms, tile, overlap = self.nms, self.tile, self.overlap
        check_size(self.size, 0)
        if nms is not None and (nms is True or not (isinstance(nms, Real) and 0 < nms <= 1)):
            raise DeixisError(f"nms must be an IoU in (0, 1], such as 0.7, got {nms!r}.")
        if self.nms_per_label and nms is None:
            raise DeixisError("nms_per_label needs nms, an IoU such as 0.7.")
        if not isinstance(tile, bool | None) and not (
            isinstance(tile, Integral) and tile >= MIN_TILE_SIZE
        ):
            raise DeixisError(f"tile must be at least {MIN_TILE_SIZE} pixels, got {tile!r}.")
        if not (isinstance(overlap, Real) and 0.05 <= overlap <= 0.75):
            raise DeixisError(f"overlap must be a fraction in [0.05, 0.75], got {overlap!r}.")
        check_segmenter(self.segmenter, self.masks)
        if self.segmenter and self.panoptic:
            raise DeixisError("segmenter and panoptic cannot be combined: its masks may overlap.")
        if tile and self.panoptic:
            raise DeixisError("tile and panoptic cannot be combined: segments cannot be tiled.")


def check_segmenter(segmenter: SegmenterLike | None, masks: bool | None) -> None:
    if segmenter is None:
        return
    if not isinstance(segmenter, str | os.PathLike) and not hasattr(segmenter, "segment"):
        raise DeixisError(f"segmenter must be a name, a path or a Segmenter, got {segmenter!r}.")
    if masks is False:
        raise DeixisError("segmenter gives masks, so it cannot be combined with masks=False.")


def check_size(size: int | None, default: int) -> int:
    if size is not None and not (isinstance(size, Integral) and size in SIZES):
        raise DeixisError(
            f"size must be a short side of {SIZES[0]} to {SIZES[-1]} pixels, got {size!r}."
        )
    return default if size is None else int(size)
