"""Scoring a model as `detect` will use it, and choosing its thresholds on the same images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from deixis.checkpoints.checkpoint import ModelMetadata
from deixis.core.detections import Detections
from deixis.core.errors import DatasetError, PromptError, TrainingError
from deixis.core.prompt import get_label_key
from deixis.core.sample import Category, Sample
from deixis.datasets import Dataset
from deixis.metrics.average_precision import compute_coco_ap, compute_lvis_ap
from deixis.metrics.matching import Matcher
from deixis.metrics.overlap import MIN_IOU, to_rle_masks
from deixis.metrics.results import Scores, create_row_names
from deixis.predict.model import Model
from deixis.training.data.sources import TrainingData
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.job import CLASS_TASKS, create_job
from deixis.workflows.evaluation.run import evaluate

MIN_THRESHOLD_MATCHES = 10  # detected objects; fewer would fit a threshold to noise
_CLASS_METRICS = ("AP", "AP50", "AP75", "precision", "recall", "F1")
_TEXT_METRICS = {
    "ground": ("recall@1",),
    "refer": ("precision@1", "mask_IoU"),
    "ask": ("accuracy",),
}
_MAX_PHRASE_SAMPLES = 200
_MIN_SCORE = 0.001
_SMALL_IMAGE_SIZE, _SMALL_IMAGE_BATCH_SIZE = 560, 4  # a batch shares a CPU pass's fixed cost

Metrics = dict[str, float]


@dataclass(frozen=True)
class Validation:
    score: float  # selects the best model
    figures: Metrics
    threshold: float | None  # None if there is too little evidence to fit one
    classes: dict[str, Metrics] = field(default_factory=dict)


def check_metric(metric: str | None, data: TrainingData, has_masks: bool) -> None:
    available = {
        x: 0 for one in data.validation for x in _TEXT_METRICS.get(one.task, _CLASS_METRICS)
    }
    if not has_masks:
        available.pop("mask_IoU", None)
    if metric and metric not in available:
        raise TrainingError(f"metric must be one of {', '.join(available)} here, got {metric!r}.")


def apply_threshold(
    card: ModelMetadata, data: TrainingData, threshold: float | None
) -> ModelMetadata:
    """Kept classes retain their thresholds, since the validation labels say nothing about them."""
    if threshold is None:
        return card
    labelled = {*card.labels, *card.classes.values()} - data.kept_classes
    if not (data.kept_classes and labelled):
        return replace(card, threshold=threshold)
    return replace(card, thresholds=card.thresholds | dict.fromkeys(sorted(labelled), threshold))


def validate_model(model: Model, data: TrainingData, metric: str | None = None) -> Validation:
    card = model.checkpoint.card
    results = {x: _ClassResults(model, x) for x in data.validation if x.task in CLASS_TASKS}
    fitted = [
        results[x].fit_threshold() if x in results else _fit_phrase_threshold(model, x)
        for x in data.validation
        if data.held_out  # scores on training images are too high
    ]
    thresholds = [threshold for threshold in fitted if threshold is not None]
    threshold = float(f"{fmean(thresholds):.3g}") if thresholds else None
    card = apply_threshold(card, data, threshold)

    figures: Metrics = {}
    classes: dict[str, Metrics] = {}
    scores = []
    for number, dataset in enumerate(data.validation, 1):
        prefix = f"{number} " if len(data.validation) > 1 else ""
        if dataset in results:
            rows = results[dataset].score_classes(card)
            classes |= {prefix + name: row for name, row in rows.items()}
            prefix += "mask " if results[dataset].uses_masks else ""
            name = metric if metric in _CLASS_METRICS else "AP"
            metrics, score = _summarize_classes(rows, data, name)
        else:
            values = evaluate(dataset, model, include_training_images=True).figures
            names = _TEXT_METRICS[dataset.task]
            available = {name: x for name, x in values.items() if x is not None}
            metrics = {x: available[x] for x in names if x in available} or dict(
                [*available.items()][:1]
            )
            score = metrics.get(metric or "", next(iter(metrics.values())))
        figures |= {prefix + name: value for name, value in metrics.items()}
        scores.append(score)
    if data.retention and any(len(sample.detections) for sample in data.retention):
        name = metric if metric in _CLASS_METRICS else "AP"
        reusable = [x for x in results.values() if data.kept_classes <= x.prompted_names][:1]
        rows = _ClassResults(model, data.retention, *reusable).score_classes(card)
        figures[f"retained {name}"] = fmean(row[name] for row in rows.values())
        scores = [fmean(scores), figures[f"retained {name}"]]
    return Validation(fmean(scores), figures, threshold, classes)


def _summarize_classes(
    rows: dict[str, Metrics], data: TrainingData, metric: str
) -> tuple[Metrics, float]:
    """The means over classes, and the score. New classes count as much as all old ones."""
    names = dict.fromkeys(("AP", "AP50", "precision", "recall", metric))
    means = {name: fmean(row[name] for row in rows.values()) for name in names}
    new_keys = set(map(get_label_key, data.new_classes))
    new = [row[metric] for name, row in rows.items() if get_label_key(name) in new_keys]
    old = [row[metric] for name, row in rows.items() if get_label_key(name) not in new_keys]
    if not (new and old):
        return means, means[metric]
    groups = {f"new {metric}": fmean(new), f"old {metric}": fmean(old)}
    return means | groups, fmean(groups.values())


class _ClassResults:
    """`detect` on one dataset: the default prompt, and each box under its best label only."""

    def __init__(self, model: Model, dataset: Dataset, earlier: "_ClassResults | None" = None):
        self.uses_masks = "segment" in model.tasks and any(x.detections.regions for x in dataset)
        job = create_job(dataset, "segment" if self.uses_masks else "detect")
        self._samples, self._categories = job.samples, job.categories
        names = ClassNames(job, {})
        prompt = dict(model.checkpoint.card.labels)
        keys = set(map(get_label_key, prompt))
        for label, text in names.create_prompts().items():  # classes that only validation has
            if get_label_key(name := self._categories[label].name) not in keys:
                prompt[name] = text
        self.prompted_names: set[str] = set(model.classes.values() if model.classes else prompt)
        is_small = model.device.type == "cpu" and model.size <= _SMALL_IMAGE_SIZE
        self.detections: dict[object, Detections] = earlier.detections if earlier else {}
        pending = [x for x in job.samples if x.image_key not in self.detections]
        results = model.detect_each(
            [sample.require_image() for sample in pending],
            None if model.classes else prompt,
            _MIN_SCORE,
            masks=self.uses_masks,
            batch_size=_SMALL_IMAGE_BATCH_SIZE if is_small else None,
        )
        for sample, result in zip(pending, results, strict=True):
            if message := sample.describe_size_mismatch(result.image_size):
                raise DatasetError(message)
            regions = result.regions and list(to_rle_masks(result))  # run lengths take less memory
            self.detections[sample.image_key] = replace(result, regions=regions)
        label_ids = {name: x for name in self.prompted_names if (x := names.find(name)) is not None}
        self._predictions = []
        for result in (self.detections[sample.image_key] for sample in job.samples):
            ids = np.array([label_ids.get(name, -1) for name in result.labels], np.int64)
            self._predictions.append(replace(result, label_ids=ids)[ids >= 0])
        compute_ap = compute_lvis_ap if dataset.is_federated else compute_coco_ap
        self._scores = compute_ap(
            job.samples, self._predictions, job.categories, masks=self.uses_masks
        )

    def fit_threshold(self) -> float | None:
        return _get_supported_threshold(self._scores)

    def score_classes(self, card: ModelMetadata) -> dict[str, Metrics]:
        """Each class's AP, and its precision and recall at the thresholds of `card`."""
        reported = []
        for prediction in self._predictions:
            thresholds = [card.thresholds.get(name, card.threshold) for name in prediction.labels]
            assert prediction.scores is not None
            reported.append(prediction[prediction.scores >= np.array(thresholds, np.float32)])
        matcher = Matcher.from_detections(
            [x.detections for x in self._samples], reported, self.uses_masks
        )
        ground_truth, labels = matcher.ground_truth, matcher.predicted.label
        (matches,) = matcher.match_pairs(
            matcher.same_label, ground_truth.ignored, np.array([MIN_IOU])
        )
        is_hit = np.append(~ground_truth.ignored, False)[matches]
        object_counts, hit_counts, error_counts = (
            np.bincount(x, minlength=len(self._categories))
            for x in (
                ground_truth.label[~ground_truth.ignored],
                labels[is_hit],
                labels[matches < 0],
            )
        )
        rows = {}
        for label, name in enumerate(create_row_names(self._categories, object_counts > 0)):
            if count := int(object_counts[label]):
                hits, errors = int(hit_counts[label]), int(error_counts[label])
                rows[name] = {x: self._scores.rows[name][x] or 0.0 for x in _CLASS_METRICS[:3]} | {
                    "precision": hits / max(1, hits + errors),
                    "recall": hits / count,
                    "F1": 2 * hits / (hits + errors + count),
                    "count": count,
                }
        return rows


def _get_supported_threshold(scores: Scores) -> float | None:
    """The threshold with the best F1, if enough objects were detected to locate it."""
    match_count = sum((row["count"] or 0) * (row["recall"] or 0) for row in scores.rows.values())
    return scores.threshold if round(match_count) >= MIN_THRESHOLD_MATCHES else None


def _fit_phrase_threshold(model: Model, dataset: Dataset) -> float | None:
    """As for classes, with a sample's phrases as its classes."""
    samples: list[Sample] = []
    predictions = []
    candidates: Sequence[Sample] = [] if dataset.task == "ask" else dataset.samples
    for sample in (x for x in candidates[:_MAX_PHRASE_SAMPLES] if x.phrases):
        image, text = sample.require_image(), sample.caption or ""
        with suppress(PromptError):  # a word that is not in the vocabulary
            if dataset.task == "refer":
                predictions.append(model.refer(image, text, _MIN_SCORE, masks=False))
            else:
                phrases = [list(phrase.spans) for phrase in sample.phrases]
                predictions.append(model.ground(image, text, phrases, _MIN_SCORE, masks=False))
            samples.append(sample)
    if not any(len(sample.detections) for sample in samples):
        return None
    categories = [Category(x, str(x)) for x in range(max(len(x.phrases) for x in samples))]
    return _get_supported_threshold(compute_coco_ap(samples, predictions, categories))
