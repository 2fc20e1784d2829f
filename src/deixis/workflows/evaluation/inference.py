"""Predictions from a model, through the same methods that users call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from deixis.checkpoints.catalogue import DEFAULT_OPEN_VOCABULARY
from deixis.core.detections import Detections
from deixis.core.errors import DatasetError, DeixisError, PromptError, TaskError
from deixis.core.prompt import Labels, Prompt
from deixis.core.sample import Sample
from deixis.metrics.grounding import RECALL_AT
from deixis.metrics.overlap import to_rle_masks
from deixis.metrics.referring import ReferringPrediction, has_several_targets
from deixis.predict.options import DetectOptions
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob, format_names

if TYPE_CHECKING:
    from deixis.predict.model import Model

# At these short sides, much of a CPU's forward pass is a fixed cost, which a batch amortizes.
_SMALL_SIZES, _SMALL_BATCH_SIZE = range(561), 4
_SENTENCE_OPTIONS = ("size", "threshold", "masks", "ranked", "segmenter")


@dataclass(frozen=True)
class InferenceSettings:
    options: DetectOptions
    aliases: Mapping[str, str]
    phrases: Mapping[str, Labels]  # further phrases, by label
    batch_size: int | None


@dataclass(frozen=True)
class Inference:
    results: Iterator[Any]  # lazy; one for each sample, in the form that the task's metric takes
    has_masks: bool
    model_labels: dict[str, str] | None = None  # class name -> label, where the two can differ


def start_inference(model: Model, job: EvaluationJob, settings: InferenceSettings) -> Inference:
    model.require_task("detect" if job.task == "segment" else job.task)  # a segmenter can add masks
    for sample in job.samples:
        sample.require_image()
    if job.task in CLASS_TASKS:
        return _start_detection(model, job, settings)
    options = settings.options
    unsupported = [name for name in list_changed_options(options) if name not in _SENTENCE_OPTIONS]
    if unsupported or settings.phrases:
        name = (unsupported or ["phrases"])[0]
        raise DeixisError(f"{name} applies to datasets with classes, not to the task {job.task}.")
    masks = "segment" in model.tasks if options.masks is None else options.masks
    masks = masks and job.has_masks
    options = replace(options, segmenter=options.segmenter if masks else None)
    if job.task == "refer":
        predict_sample = _create_referrer(model, job, replace(options, masks=masks))
    elif job.task == "ground":
        predict_sample = _create_grounder(model, options)
    else:

        def predict_sample(sample: Sample) -> Any:
            return model.ask(sample.require_image(), sample.caption or "", size=options.size).text

    return Inference(_predict_sentences(job, predict_sample), masks)


def list_changed_options(options: DetectOptions) -> list[str]:
    defaults = vars(DetectOptions())
    return [name for name, value in vars(options).items() if value != defaults[name]]


def _start_detection(model: Model, job: EvaluationJob, settings: InferenceSettings) -> Inference:
    options, class_names = settings.options, job.dataset.class_names
    names, prompt = ClassNames(job, settings.aliases), options.labels
    if prompt or model.classes:
        labels = names.match_model_labels(
            prompt.names if prompt else (model.classes or {}).values()
        )
        if not prompt and (options.distractors or settings.phrases) and labels:
            prompt = Prompt.parse(list(labels.values()))
        model_labels = {class_names[index]: label for index, label in labels.items()}
    else:
        phrases = names.create_prompts()
        labels, model_labels = {index: class_names[index] for index in phrases}, None
        prompt = Prompt.parse({labels[index]: phrase for index, phrase in phrases.items()})
    _report_unmatched_classes(job, "labels" if options.labels else model.name, names, labels)
    for name, further_phrases in settings.phrases.items():
        assert prompt is not None
        index = names.find(name)
        if name not in prompt.names and index not in labels:
            raise PromptError(f"phrases has {name!r}, which is not among the labels or classes.")
        prompt = prompt.with_phrases(labels.get(index, name), further_phrases)  # type: ignore[arg-type]
    is_panoptic, masks = job.task == "panoptic", job.task == "segment"
    is_ranked = options.ranked and not is_panoptic
    if not is_ranked and not is_panoptic:
        job.notes.append("Only detections above the threshold are scored, which lowers AP.")
    options = replace(options, labels=prompt, masks=masks, panoptic=is_panoptic, ranked=is_ranked)
    is_small = model.device.type == "cpu" and (options.size or model.size) in _SMALL_SIZES
    results = model.detect_each(
        [sample.require_image() for sample in job.samples],
        batch_size=settings.batch_size or (_SMALL_BATCH_SIZE if is_small else None),
        **vars(options),
    )
    indices = {label: index for index, label in labels.items()}

    def map_to_classes(sample: Sample, detections: Detections) -> Detections:
        ids = np.array([indices.get(label, -1) for label in detections.labels], dtype=np.int64)
        detections = replace(detections, label_ids=ids, labels=[class_names[x] for x in ids])
        return _compact_detections(sample, detections[ids >= 0])

    return Inference(map(map_to_classes, job.samples, results), masks, model_labels)


def _report_unmatched_classes(
    job: EvaluationJob, source: str, names: ClassNames, labels: Mapping[int, str]
) -> None:
    unmatched, in_use = names.list_unmatched_names(labels), names.list_unmatched_names([])
    if unmatched == in_use:
        raise TaskError(
            f"None of the dataset's classes has a match in {source}: {format_names(unmatched)}. "
            "Use an "
            f"open-vocabulary model such as {DEFAULT_OPEN_VOCABULARY}, or pair names with --alias."
        )
    if unmatched:
        job.notes.append(
            f"{len(unmatched):,} of the {len(in_use):,} classes have no match in {source} and "
            f"score 0: {format_names(unmatched, max_count=100)}. --alias pairs names."
        )


def _predict_sentences(
    job: EvaluationJob, predict_sample: Callable[[Sample], Any]
) -> Iterator[Any]:
    """A text that the model cannot read gives None, which every metric counts as wrong."""
    errors = []
    for sample in job.samples:
        try:
            yield predict_sample(sample)
        except PromptError as error:
            errors.append(f"In the text for {sample.name}: {error}")
            yield sample.detections[:0] if job.task == "ground" else None
    if len(errors) == len(job.samples):
        raise PromptError(errors[0])
    if errors:
        job.notes.append(
            f"Texts that the model cannot read count as wrong: {len(errors):,}. {errors[0]}"
        )


def _create_grounder(model: Model, options: DetectOptions) -> Callable[[Sample], Any]:
    def ground_sample(sample: Sample) -> Detections:
        phrases = [list(phrase.spans) for phrase in sample.phrases]
        detections = model.ground(
            sample.require_image(),
            sample.caption or "",
            phrases,
            options.threshold,
            options.size,
            masks=False,
            ranked=options.ranked,
        )
        rows = [np.flatnonzero(detections.label_ids == index) for index in range(len(phrases))]
        top_rows = np.sort(np.concatenate([x[: max(RECALL_AT)] for x in rows]))
        return _compact_detections(sample, detections[top_rows])

    return ground_sample


def _create_referrer(
    model: Model, job: EvaluationJob, options: DetectOptions
) -> Callable[[Sample], Any]:
    threshold = options.threshold
    if not isinstance(threshold, float | None):
        raise DeixisError(
            "threshold must be one number for the task refer, got one for each label."
        )
    is_multi_target = has_several_targets(job.samples)
    has_negatives = not all(len(sample.detections) for sample in job.samples)
    keywords: dict[str, Any] = {"size": options.size, "masks": options.masks}
    if options.segmenter:
        keywords["segmenter"] = options.segmenter

    def refer_sample(sample: Sample) -> ReferringPrediction:
        image, text = sample.require_image(), sample.caption or ""
        ranked = reported = model.refer(image, text, threshold, ranked=options.ranked, **keywords)
        if is_multi_target:
            reported = model.ground(image, text, [[(0, len(text))]], threshold, **keywords)
        elif options.ranked:  # ranking scores are not on the threshold's scale
            reported = model.refer(image, text, **keywords) if has_negatives else ranked[:1]
        return ReferringPrediction(
            _compact_detections(sample, ranked), _compact_detections(sample, reported)
        )

    return refer_sample


def _compact_detections(sample: Sample, detections: Detections) -> Detections:
    """Run-length encode the masks, so that a whole dataset's results fit in memory."""
    if message := sample.describe_size_mismatch(detections.image_size):
        raise DatasetError(message)
    if detections.regions is None:
        return detections
    return replace(detections, regions=list(to_rle_masks(detections)))
