"""The input of the format writers, and counters of what a format cannot store."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Detections
from deixis.core.masks import Region
from deixis.core.sample import Category, Sample


@dataclass(frozen=True, slots=True)
class WriteContext:
    """One split to write into one directory. Each sample's `name` is its file in the output.

    Writers may iterate over `samples` several times, and retain none of them.
    """

    folder: Path
    samples: Iterable[Sample]
    categories: list[Category]
    split: str | None  # None if it is the only one
    task: str
    is_federated: bool
    losses: Counter[str]  # shared by all splits
    description: str | None = None  # the provenance of the labels

    def remove_crowds(self, detections: Detections) -> Detections:
        crowd = get_flag_column(detections, "crowd")
        self.losses["crowd regions were left out"] += int(crowd.sum())
        return detections[~crowd] if crowd.any() else detections

    def record_changed_box(self, box: Any, points: NDArray[Any]) -> None:
        """For formats that store a mask in place of its box."""
        extent = np.concatenate([points.min(axis=0), points.max(axis=0)])
        is_changed = np.abs(extent - box).max() > 1
        self.losses["boxes differ from their mask's extent, which replaces them"] += bool(
            is_changed
        )


@dataclass(frozen=True, slots=True)
class Row:
    """One object, in plain Python values."""

    label: str
    label_id: int
    box: list[float]  # x1, y1, x2, y2
    mask: Region | None
    crowd: bool
    difficult: bool
    area: float | None
    score: float | None
    spans: list[tuple[int, int]]
    track_id: int | None
    referred: bool | None  # among the mentions of a referring expression


def iter_rows(detections: Detections) -> Iterator[Row]:
    nones = [None] * len(detections)
    has_mask = get_flag_column(detections, "has_mask", True)
    masks = [
        r if is_mask else None
        for r, is_mask in zip(detections.regions or nones, has_mask, strict=True)
    ]
    return map(
        Row,
        detections.labels,
        detections.label_ids.tolist(),
        detections.boxes.astype(np.float64).round(3).tolist(),  # 473.07, not 473.07000732
        masks,
        get_flag_column(detections, "crowd").tolist(),
        get_flag_column(detections, "difficult").tolist(),
        detections.columns["area"].tolist() if "area" in detections.columns else nones,
        nones
        if detections.scores is None
        else detections.scores.astype(np.float64).round(5).tolist(),
        detections.spans or [[] for _ in nones],
        detections.columns["track_id"].tolist() if "track_id" in detections.columns else nones,
        detections.columns["referred"].tolist() if "referred" in detections.columns else nones,
    )


def get_flag_column(detections: Detections, name: str, default: bool = False) -> NDArray[np.bool_]:
    return np.asarray(detections.columns.get(name, np.full(len(detections), default)), bool)


def count_masks(detections: Detections) -> int:
    return int(get_flag_column(detections, "has_mask", True).sum()) if detections.regions else 0


def sanitize_xml_text(text: str) -> str:
    """`text` without the control characters that XML cannot represent."""
    return "".join(char if char >= " " and char not in "\ufffe\uffff" else " " for char in text)
