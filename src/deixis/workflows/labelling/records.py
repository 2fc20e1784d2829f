"""The values that pass between the journal and the process that runs the model."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from deixis.core.detections import Detections
from deixis.core.masks import Rle, convert_to_rle
from deixis.datasets.files import serialize_json

NO_FRAME = -1  # the frame index of a still image


class Task(NamedTuple):
    """A source file to label."""

    source_id: int
    path: str
    start_frame: int  # a video's first frame that is not labelled yet


class JournalEntry(NamedTuple):
    """A labelled image or frame, or the end of a source file, or both."""

    source_id: int
    progress: float  # the finished fraction of the file; 1 only at its end
    frame: int = NO_FRAME
    uncertainty: float = 0
    labels: str | None = None  # `ImageLabels.to_json()`
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ImageLabels:
    """The model's output for one image. `label_ids` index the job's class names."""

    detections: Detections
    below_threshold: Detections  # shown on the review page only

    def to_json(self) -> str:
        return serialize_json(
            {
                "size": self.detections.image_size,
                "found": _encode_detections(self.detections),
                "near_misses": _encode_detections(self.below_threshold),
            }
        )

    @classmethod
    def from_json(cls, text: str, class_names: list[str]) -> Self:
        stored = json.loads(text)
        size, parts = tuple(stored["size"]), (stored["found"], stored["near_misses"])
        return cls(*(_decode_detections(part, size, class_names) for part in parts))


def _encode_detections(detections: Detections) -> dict[str, Any]:
    assert detections.scores is not None
    values = {
        "boxes": detections.boxes.astype(np.float64).round(2).ravel().tolist(),
        "classes": detections.label_ids.tolist(),
        "scores": detections.scores.astype(np.float64).round(5).tolist(),
    }
    if detections.regions is not None:
        values["masks"] = [convert_to_rle(region).to_coco() for region in detections.regions]
    if "track_id" in detections.columns:
        values["tracks"] = detections.columns["track_id"].tolist()
    return values


def _decode_detections(
    values: dict[str, Any], size: tuple[int, int], class_names: list[str]
) -> Detections:
    return Detections(
        boxes=np.array(values["boxes"], np.float32).reshape(-1, 4),
        labels=[class_names[index] for index in values["classes"]],
        label_ids=np.array(values["classes"], np.int64),
        image_size=size,
        scores=np.array(values["scores"], np.float32),
        regions=[Rle.from_coco(mask) for mask in values["masks"]] if "masks" in values else None,
        columns={"track_id": np.array(values["tracks"], np.int64)} if "tracks" in values else {},
    )
