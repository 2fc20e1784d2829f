"""Running the model over files. It does not use the journal, so it runs on any machine."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.core.prompt import LabelThresholds, Prompt, casefold_label
from deixis.core.sample import Category
from deixis.media.video import Video, is_video
from deixis.predict.model import Model
from deixis.predict.options import DetectOptions
from deixis.predict.pipeline import ViewDetections
from deixis.predict.video import detect_frame_views
from deixis.workflows.labelling.records import ImageLabels, JournalEntry, Task

_UNCERTAIN_ODDS_RATIO = 2  # a score is uncertain within this factor of its threshold's odds
_MIN_BOX_SIDE = 0.1  # pixels; a box that was clipped to less has no size once it is written
_SAMPLED_WEIGHT_COUNT = 256  # at each end of each tensor


class Labeller:
    def __init__(self, model: Model, options: DetectOptions, stride: int) -> None:
        self._model, self.stride = model, stride
        pipeline = model.create_pipeline(options)
        prompt, thresholds = pipeline.search.prompt, pipeline.search.thresholds
        self._pipeline_settings = pipeline.get_settings()
        self._thresholds = np.array(thresholds, np.float32)
        self.options = set_thresholds(options, prompt.names, thresholds)
        floors = [x / (x + _UNCERTAIN_ODDS_RATIO * (1 - x)) for x in thresholds]
        pipeline = model.create_pipeline(set_thresholds(options, prompt.names, floors))
        self._pipeline = replace(pipeline, reads_ahead=True)
        self.categories, self._class_indices = _create_categories(
            model, prompt, uses_model_classes=options.labels is None
        )

    def get_settings(self) -> dict[str, Any]:
        """What must not change between the runs of one job."""
        model = {"model": _compute_fingerprint(self._model), "precision": self._model.precision}
        return model | self._pipeline_settings | {"stride": self.stride}

    def label_files(self, tasks: Iterable[Task]) -> Iterator[JournalEntry]:
        for are_videos, group in groupby(tasks, lambda task: is_video(task.path)):
            if are_videos:
                yield from (entry for task in group for entry in self._label_video(task))
            else:
                yield from self._label_images(group)

    def _label_images(self, tasks: Iterable[Task]) -> Iterator[JournalEntry]:
        pending_ids: deque[int] = deque()
        failures: list[JournalEntry] = []

        def iter_paths() -> Iterator[str]:
            for task in tasks:
                pending_ids.append(task.source_id)
                yield task.path

        def record_failure(error: ImageError) -> None:
            failures.append(JournalEntry(pending_ids.popleft(), 1, error=str(error)))

        for views in self._pipeline.detect_views(iter_paths(), record_failure):
            yield from failures
            failures.clear()
            yield self._create_entry(pending_ids.popleft(), 1, views)
        yield from failures

    def _label_video(self, task: Task) -> Iterator[JournalEntry]:
        try:
            video = Video(task.path, self.stride)
            for frame, views in detect_frame_views(self._pipeline, video, task.start_frame):
                progress = min(video.get_progress(frame.time), 0.999)
                entry = self._create_entry(task.source_id, progress, views)
                yield entry._replace(frame=frame.index)
        except ImageError as error:
            yield JournalEntry(task.source_id, 1, error=str(error))
        else:
            yield JournalEntry(task.source_id, 1)

    def _create_entry(self, source_id: int, progress: float, views: ViewDetections) -> JournalEntry:
        """Boxes below the threshold are merged and suppressed separately, to change no label."""
        passing = replace(views, found=[x[self._compute_keep_mask(x)] for x in views.found])
        detections = self._pipeline.postprocess_views(passing)
        candidates = self._pipeline.postprocess_views(replace(views, image=None))
        below_threshold = replace(candidates, regions=None)[~self._compute_keep_mask(candidates)]
        parts = (detections, below_threshold)
        return JournalEntry(
            source_id,
            progress,
            uncertainty=round(sum(map(self._compute_uncertainty, parts)), 4),
            labels=ImageLabels(*map(self._to_class_indices, parts)).to_json(),
        )

    def _compute_keep_mask(self, detections: Detections) -> np.ndarray:
        return np.asarray(detections.scores) >= self._thresholds[detections.label_ids]

    def _compute_uncertainty(self, detections: Detections) -> float:
        """A box adds 1 at its threshold, and less the further its odds are from there."""
        pair = np.array([detections.scores, self._thresholds[detections.label_ids]], np.float64)
        pair = pair.clip(1e-6, 1 - 1e-6)
        logits, threshold_logits = np.log(pair / (1 - pair))
        distances = abs(logits - threshold_logits) / np.log(_UNCERTAIN_ODDS_RATIO)
        return float((1 - distances).clip(0).sum())

    def _to_class_indices(self, detections: Detections) -> Detections:
        indices, boxes = self._class_indices[detections.label_ids], detections.boxes
        has_size = (boxes[:, 2:] - boxes[:, :2] >= _MIN_BOX_SIDE).all(axis=1)
        return replace(detections, label_ids=indices)[has_size & (indices >= 0)]


def set_thresholds(
    options: DetectOptions, names: Iterable[str], thresholds: Iterable[float]
) -> DetectOptions:
    return replace(options, threshold=LabelThresholds(tuple(zip(names, thresholds, strict=True))))


def _create_categories(
    model: Model, prompt: Prompt, uses_model_classes: bool
) -> tuple[list[Category], np.ndarray]:
    """The dataset's classes, and each label's index among them. A repeated label counts once."""
    model_classes = model.classes or {}
    if model_classes and uses_model_classes:
        indices = np.full(len(prompt.names), -1)
        indices[sorted(model_classes)] = range(len(model_classes))
        return [Category(*pair) for pair in sorted(model_classes.items())], indices
    index_by_name: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    label_indices, exact_names = [], set(model_classes.values())
    for name, text in zip(prompt.names, prompt.texts, strict=True):
        key = (casefold_label(name), text if text in exact_names else casefold_label(text))
        first_spelling = spellings.setdefault(key, name)
        label_indices.append(index_by_name.setdefault(first_spelling, len(index_by_name)))
    categories = [Category(index + 1, name) for name, index in index_by_name.items()]
    return categories, np.array(label_indices)


def _compute_fingerprint(model: Model) -> str:
    """Identifies a model by its weights, since its directory can be moved or trained again."""
    if graph_digest := getattr(model, "digest", None):  # an export has graphs and no tensors
        return str(graph_digest)[:16]
    digest = hashlib.sha256()
    for _, tensor in sorted(model.checkpoint.tensors.items()):
        values = tensor.flatten()
        for part in values[:_SAMPLED_WEIGHT_COUNT], values[-_SAMPLED_WEIGHT_COUNT:]:
            digest.update(part.float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:16]
