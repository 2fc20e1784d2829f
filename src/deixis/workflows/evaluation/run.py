"""`evaluate`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Unpack

from deixis.core.arguments import diagnose_arguments
from deixis.core.detections import Detections
from deixis.core.errors import DeixisError
from deixis.core.prompt import Labels, Threshold
from deixis.datasets import Dataset
from deixis.datasets.loader import resolve_dataset, resolve_task_directory
from deixis.metrics.answers import compute_answer_accuracy
from deixis.metrics.average_precision import compute_coco_ap, compute_lvis_ap
from deixis.metrics.grounding import compute_grounding_recall
from deixis.metrics.panoptic import compute_panoptic_quality
from deixis.metrics.referring import compute_referring_accuracy
from deixis.metrics.results import Scores
from deixis.predict.options import DetectOptions, PostprocessOptions
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.comparison import compare_evaluations
from deixis.workflows.evaluation.inference import (
    InferenceSettings,
    list_changed_options,
    start_inference,
)
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob, create_job
from deixis.workflows.evaluation.output import require_output_directory
from deixis.workflows.evaluation.predictions import reader
from deixis.workflows.evaluation.predictions.file import PredictionsFile
from deixis.workflows.evaluation.predictions.writer import convert_detections
from deixis.workflows.evaluation.result import Evaluation
from deixis.workflows.evaluation.sample_selection import select_samples

if TYPE_CHECKING:
    from deixis.predict.model import Model

PathLike = str | os.PathLike[str]
Predictions = PathLike | Iterable[Detections] | Mapping[PathLike, Detections]


@diagnose_arguments
def evaluate(
    dataset: PathLike | Dataset,
    model: PathLike | Model | Sequence[PathLike | Model] | None = None,
    *,
    predictions: Predictions | Sequence[Predictions] | None = None,
    task: str | None = None,
    split: str | None = None,
    include_training_images: bool = False,
    images: PathLike | None = None,
    format: str | None = None,
    aliases: Mapping[str, str] | None = None,
    class_id_offset: int | None = None,
    max_detections: int | None = None,
    labels: Labels | None = None,
    phrases: Mapping[str, Labels] | None = None,
    threshold: Threshold = None,
    ranked: bool | None = None,
    size: int | None = None,
    masks: bool | None = None,
    panoptic: bool = False,
    batch_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    architecture: str | None = None,
    compile: bool = False,
    runtime: str | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
    **postprocess_options: Unpack[PostprocessOptions],
) -> Any:
    """Score a model or its predictions on a dataset. Returns an `Evaluation`.

    A list of several models, or of several sets of predictions, returns a `Comparison`.
    `predictions` is a file, or `Detections`: one for each sample, or a mapping from image names.

    `task` defaults to the dataset's; `split`, `images` and `format` are those of `open_dataset`.
    Without `split`, a trained model is scored on the images that its run held out.
    `aliases` maps the dataset's class names to the model's, or to better prompts.
    `class_id_offset` is subtracted from each predicted `category_id`.
    `max_detections` sets the protocol's cap on ranked boxes.

    `labels` to `batch_size` and `postprocess_options` are those of `Model.detect_each`, and
    `phrases` gives a label further phrases. `ranked` defaults to True, the published protocol,
    unless `threshold` or `drop_groups` is set. `device` to `runtime` are those of `load`.
    `output` is a new directory for the report. `on_progress` receives (samples done, total).
    """
    if not isinstance(dataset, str | os.PathLike | Dataset):
        raise DeixisError(
            f"dataset must be a path or a Dataset, got {type(dataset).__name__}. For some of its "
            "samples, pass dataclasses.replace(dataset, samples=dataset[:5])."
        )
    if (model is None) == (predictions is None):
        raise DeixisError("Give either a model (-m) or predictions (--predictions).")
    if max_detections is not None and not (isinstance(max_detections, int) and max_detections > 0):
        raise DeixisError(f"max_detections must be an integer >= 1, got {max_detections!r}.")
    if ranked and threshold is not None:
        raise DeixisError("ranked applies no threshold, so the two cannot be combined.")
    if masks is None and postprocess_options.get("segmenter"):
        masks = True
    if ranked is None:  # among unthresholded boxes, drop_groups would take objects for groups
        ranked = threshold is None and not postprocess_options.get("drop_groups")
    options = DetectOptions.parse(
        labels, threshold, size, masks=masks, ranked=ranked, **postprocess_options
    )
    models = [] if model is None else list(model) if isinstance(model, list | tuple) else [model]
    if not models and model is not None:
        raise DeixisError("model must be a model or a list of models, got an empty list.")
    if output is not None:
        require_output_directory(Path(output), overwrite)  # before hours of work, not after
    if panoptic and task not in (None, "panoptic"):
        raise DeixisError(f"panoptic selects the task panoptic, but task is {task!r}.")
    task = "panoptic" if panoptic else task
    dataset = resolve_dataset(
        resolve_task_directory(dataset, task), images, split, format
    ).materialize_samples()
    if masks is not None and task is None and dataset.task in CLASS_TASKS:
        task = "segment" if masks else "detect"
    dataset, notes = select_samples(dataset, models, split, include_training_images)

    results: list[Evaluation] = []
    if predictions is not None:
        changed = set(list_changed_options(options)) - {"size", "masks", "ranked"}
        if changed or phrases:
            raise DeixisError(f"{min(changed or ['phrases'])} requires a model, not predictions.")
        for number, source in enumerate(_list_prediction_sources(predictions), 1):
            file = _open_predictions(source, number, dataset)
            job = create_job(dataset, task or reader.infer_task(file, dataset), notes)
            names = ClassNames(job, aliases or {}) if job.task in CLASS_TASKS else None
            has_masks = masks is not False and file.has_masks and job.has_masks
            predicted = reader.read_predictions(file, job, names, class_id_offset, has_masks)
            name, task = file.name, job.task
            del file  # the parsed JSON is many times larger than the arrays
            scores = _compute_scores(job, predicted, has_masks, max_detections)
            results.append(Evaluation(job, name, predicted, scores))
    settings = InferenceSettings(options, aliases or {}, phrases or {}, batch_size)
    for index, source in enumerate(models):
        if isinstance(source, str | os.PathLike):
            create_job(dataset, task or dataset.task)  # fail before a download
            from deixis.predict.loading import load_detector

            source = load_detector(
                source, device, precision, architecture, compile=compile, runtime=runtime
            )
        job = create_job(dataset, task or _infer_task(source, dataset), notes)
        inference, predicted = start_inference(source, job, settings), []
        for prediction in inference.results:
            predicted.append(prediction)
            if on_progress:
                count = len(job.samples)
                on_progress(index * count + len(predicted), len(models) * count)
        scores = _compute_scores(job, predicted, inference.has_masks, max_detections)
        scores = _apply_model_labels(scores, inference.model_labels)
        results.append(Evaluation(job, source.name, predicted, scores))
        task = job.task
        del inference  # it references the model, which must be freed before the next one loads
    result = results[0] if len(results) == 1 else compare_evaluations(results)
    if output is not None:
        result.save(output, overwrite)
    return result


def _list_prediction_sources(predictions: Any) -> list[Any]:
    """One source is a path, a mapping or a sequence of `Detections`. Others list several."""
    if isinstance(predictions, Detections):
        return [[predictions]]
    if not isinstance(predictions, Iterable) or isinstance(predictions, str | bytes | Mapping):
        return [predictions]
    items = list(predictions)
    return [items] if not items or isinstance(items[0], Detections) else items


def _open_predictions(source: object, number: int, dataset: Dataset) -> PredictionsFile:
    if isinstance(source, str | os.PathLike):
        return PredictionsFile.read(Path(source).expanduser())
    return PredictionsFile(f"predictions {number}", convert_detections(source, dataset))


def _infer_task(model: Model, dataset: Dataset) -> str:
    if dataset.task not in CLASS_TASKS:
        return dataset.task
    return "panoptic" if dataset.task == "panoptic" and "panoptic" in model.tasks else "detect"


def _compute_scores(
    job: EvaluationJob, predictions: list[Any], has_masks: bool, max_detections: int | None
) -> Scores:
    match job.task:
        case "ask":
            return compute_answer_accuracy(job.samples, predictions)
        case "refer":
            return compute_referring_accuracy(job.samples, predictions, masks=has_masks)
        case "ground":
            return compute_grounding_recall(job.samples, predictions)
        case "panoptic":
            return compute_panoptic_quality(job.samples, predictions, job.categories)
    compute_ap = compute_lvis_ap if job.dataset.is_federated else compute_coco_ap
    masks = job.task == "segment"
    return compute_ap(
        job.samples, predictions, job.categories, masks=masks, max_detections=max_detections
    )


def _apply_model_labels(scores: Scores, model_labels: dict[str, str] | None) -> Scores:
    """Key thresholds by the labels that `detect` takes, and add the mean of the matched classes."""
    if model_labels is None:
        return scores
    thresholds = {model_labels[k]: x for k, x in scores.thresholds.items() if k in model_labels}
    metrics = dict(scores.figures)
    if not scores.rows.keys() <= model_labels.keys():
        primary = next(iter(metrics))
        values = [row[primary] or 0 for name, row in scores.rows.items() if name in model_labels]
        metrics[f"matched_{primary}"] = fmean(values) if values else None
    return replace(scores, figures=metrics, thresholds=thresholds)
