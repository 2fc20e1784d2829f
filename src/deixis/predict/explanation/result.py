"""What `Model.explain` returns. Boxes and points are in pixels of the EXIF-oriented image."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

    from deixis.core.detections import Detections

type Floats = NDArray[np.float32]


class Step(NamedTuple):
    """The tensor shapes of a module's inputs, by argument, and of its outputs."""

    title: str
    module: str
    inputs: dict[str, list[tuple[int, ...]]]
    outputs: list[tuple[int, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Decoding:
    """One pass of the decoder, for all Q queries. What a model lacks is None or empty."""

    boxes: Floats  # [D, Q, 4], after each of D layers
    scores: Floats  # [Q]: each query's best label at the end
    token_scores: Floats  # [Q, K]: the last layer's probabilities
    columns: list[str]  # [K]: tokens or classes, then any "no object"
    tokens: list[str]  # [T]: the prompt as the network read it
    levels: NDArray[np.int64]  # [L, 2]: height and width of each feature map
    anchors: Floats | None  # [Q, 4]: the boxes that enter the first layer, best first
    anchor_scores: Floats | None  # [Q]: what query selection ranked them by
    anchor_levels: NDArray[np.int64] | None  # [Q]: the level of the token that proposed each
    steps: list[Step]

    def __repr__(self) -> str:
        layers, queries, _ = self.boxes.shape
        return f"Decoding: {queries} queries through {layers} layers"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One query through D decoder layers of H heads. Each head's weights add up to one."""

    label: str
    label_id: int
    query: int
    boxes: Floats  # [D, 4]
    scores: Floats  # [D], for this label
    query_attention: Floats  # [D, H, Q]; MDETR's question queries follow the Q
    word_attention: Floats | None  # [D, H, T]; in MDETR, words and image share one softmax
    image_attention: Floats | None  # [D, H, h, w]: DETR and MDETR
    points: Floats | None  # [D, H, L, P, 2]: DINO and Grounding DINO
    point_weights: Floats | None  # [D, H, L, P]
    decoding: Decoding

    def __repr__(self) -> str:
        scores = " ".join(f"{score:.2f}" for score in self.scores)
        return f"Trace({self.label!r}, query {self.query}, scores by layer {scores})"


@dataclass(frozen=True, eq=False)
class Explanation:
    """`traces[i]` explains `detections[i]`. With no detection, one trace follows the best query."""

    model: str
    detections: Detections
    traces: list[Trace]
    image: Image.Image = field(repr=False)  # as resized for the network

    def html(self) -> str:
        """The report: one page that needs no other file."""
        from deixis.predict.explanation.report import render_report

        return render_report(self)

    def save(self, path: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Write the report to an .html file, or into a directory, with the arrays beside it."""
        from deixis.predict.explanation.files import save_explanation

        return save_explanation(self, Path(path).expanduser())

    def _repr_html_(self) -> str:
        from deixis.media.notebook import wrap_in_iframe

        return wrap_in_iframe(self.html(), "Inside the decoder")
