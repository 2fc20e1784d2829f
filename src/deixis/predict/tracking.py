"""Track ids that link detections across frames."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import count

import numpy as np
from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import DeixisError
from deixis.media.images import ImageLike, read_image
from deixis.metrics.overlap import Floats, compute_box_iou

_VELOCITY_WINDOW = 0.2  # seconds: the time constant of the velocity's moving average
_MIN_RELABEL_IOU = 0.5
_MAX_RELABEL_DIFFERENCE = 20  # mean absolute difference of two 8×8 crops, of 255


@dataclass(slots=True)
class _Track:
    id: int
    label: str
    box: Floats  # [4], as fractions of the image, so that tracks survive a change of resolution
    time: float  # of the last detection
    velocity: Floats | None = None  # [2]: of the center, per second

    def predict_box(self, time: float) -> Floats:
        if self.velocity is None:
            return self.box
        return self.box + np.tile(self.velocity, 2) * (time - self.time)

    def add_detection(self, label: str, box: Floats, time: float) -> None:
        elapsed = time - self.time
        velocity = (box - self.box).reshape(2, 2).mean(axis=0) / elapsed
        if self.velocity is not None:
            velocity += (self.velocity - velocity) * math.exp(-elapsed / _VELOCITY_WINDOW)
        self.label, self.box, self.time, self.velocity = label, box, time, velocity


class Tracker:
    """Assigns track ids by motion and label. It adds, removes and changes no box.

    Tracks move at constant velocity. They are assigned to detections by the Hungarian method on the
    IoU of boxes enlarged by `buffer_ratio` on each side, which must reach `min_iou`. An undetected
    object keeps its id for `max_lost_seconds`. `frame_rate` applies to updates without a `time`.
    """

    def __init__(
        self,
        frame_rate: float = 25,
        *,
        max_lost_seconds: float = 2,
        min_iou: float = 0.1,
        buffer_ratio: float = 0.5,
    ) -> None:
        for name, value, is_valid, valid_range in (
            ("frame_rate", frame_rate, frame_rate > 0, "> 0"),
            ("max_lost_seconds", max_lost_seconds, max_lost_seconds >= 0, ">= 0"),
            ("min_iou", min_iou, 0 < min_iou <= 1, "in (0, 1]"),
            ("buffer_ratio", buffer_ratio, buffer_ratio >= 0, ">= 0"),
        ):
            if not is_valid:
                raise DeixisError(f"{name} must be {valid_range}, got {value!r}")
        self.frame_rate, self.max_lost_seconds = frame_rate, max_lost_seconds
        self.min_iou, self.buffer_ratio = min_iou, buffer_ratio
        # Imported here: it is too slow for `import deixis`, or for a live source's first frame.
        self._solve_assignment = import_module("scipy.optimize").linear_sum_assignment
        self._ids = count(1)
        self._tracks: list[_Track] = []
        self._time: float | None = None
        self._image: Image.Image | None = None

    def update(
        self, detections: Detections, time: float | None = None, image: ImageLike | None = None
    ) -> Detections:
        """The next frame's `detections`, with the column `track_id`.

        `time` is in seconds. With `image`, a track may change its label if its pixels stay similar:
        that distinguishes a changed prediction from another object after a scene cut.
        """
        if not isinstance(detections, Detections):
            raise DeixisError(f"detections must be Detections, got {type(detections).__name__}")
        previous_time = -math.inf if self._time is None else self._time
        if time is None:
            time = 0 if self._time is None else self._time + 1 / self.frame_rate
        if not previous_time < time < math.inf:
            raise DeixisError(f"time must be finite and > {previous_time}, got {time!r}")
        frame_image = None if image is None else read_image(image)
        self._tracks = [
            track
            for track in self._tracks
            if track.time == previous_time or time - track.time <= self.max_lost_seconds
        ]
        boxes = detections.boxes / np.tile(np.maximum(detections.image_size, 1), 2)  # [N, 4]
        labels = [str(label) for label in detections.labels]
        matches = self._match_tracks(boxes, labels, time, frame_image)
        for row, (label, box) in enumerate(zip(labels, boxes, strict=True)):
            if row in matches:
                matches[row].add_detection(label, box, time)
            else:
                matches[row] = _Track(next(self._ids), label, box, time)
                self._tracks.append(matches[row])
        self._time, self._image = time, frame_image
        track_ids = np.array([matches[row].id for row in range(len(boxes))], np.int64)
        return replace(detections, columns=detections.columns | {"track_id": track_ids})

    def _match_tracks(
        self, boxes: Floats, labels: list[str], time: float, image: Image.Image | None
    ) -> dict[int, _Track]:
        """Tracks by the index of their detection."""
        if not (self._tracks and labels):
            return {}
        predicted = np.array([track.predict_box(time) for track in self._tracks])  # [T, 4]
        iou = compute_box_iou(self._enlarge_boxes(predicted), self._enlarge_boxes(boxes))  # [T, N]
        is_allowed = np.array([track.label for track in self._tracks])[:, None] == np.array(labels)
        if image and self._image:
            is_visible = np.array([track.time == self._time for track in self._tracks])
            is_candidate = ~is_allowed & is_visible[:, None] & (iou >= _MIN_RELABEL_IOU)
            for index, row in np.argwhere(is_candidate):
                previous_crop = _sample_crop(self._image, self._tracks[index].box)
                difference = np.abs(previous_crop - _sample_crop(image, boxes[row])).mean()
                is_allowed[index, row] = difference <= _MAX_RELABEL_DIFFERENCE
            iou[is_candidate] *= 0.5  # a track with the same label takes precedence
        scores = np.where(is_allowed & (iou >= self.min_iou), iou, 0)
        pairs = zip(*self._solve_assignment(scores, maximize=True), strict=True)
        return {int(row): self._tracks[index] for index, row in pairs if scores[index, row]}

    def _enlarge_boxes(self, boxes: Floats) -> Floats:
        margins = np.maximum((boxes[:, 2:] - boxes[:, :2]) * self.buffer_ratio, 1e-4)
        return boxes + np.hstack([-margins, margins])


def _sample_crop(image: Image.Image, box: Floats) -> Floats:
    x1, y1, x2, y2 = (np.sort(box.clip(0, 1).reshape(2, 2), axis=0) * image.size).ravel().tolist()
    return np.asarray(image.resize((8, 8), Image.Resampling.BOX, (x1, y1, x2, y2)), np.float64)
