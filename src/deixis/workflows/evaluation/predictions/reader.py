"""Predictions from a file, one for each sample of a job."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from deixis.core.detections import Detections
from deixis.core.errors import DatasetError
from deixis.core.masks import Rle, convert_to_rle
from deixis.core.prompt import casefold_label
from deixis.core.sample import Sample
from deixis.datasets import Dataset, parse_source_id
from deixis.datasets.formats.panoptic import Segment
from deixis.metrics.overlap import compute_mask_areas, to_rle_masks
from deixis.metrics.referring import ReferringPrediction
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob
from deixis.workflows.evaluation.predictions.class_matching import check_class_ids, match_classes
from deixis.workflows.evaluation.predictions.fields import create_detections
from deixis.workflows.evaluation.predictions.file import (
    Entry,
    PredictionsFile,
    find_field,
    parse_text,
)
from deixis.workflows.evaluation.predictions.image_matching import match_images


def infer_task(file: PredictionsFile, dataset: Dataset) -> str:
    if dataset.task == "panoptic":
        return "detect" if file.has_boxes and not file.has_masks else "panoptic"
    if dataset.task in CLASS_TASKS:
        return "segment" if file.has_masks and not file.has_boxes else "detect"
    return dataset.task


def read_predictions(
    file: PredictionsFile,
    job: EvaluationJob,
    names: ClassNames | None,
    id_offset: int | None,
    masks: bool,
) -> list[Any]:
    """One prediction for each sample, in the form that the task's metric takes."""
    if names is not None:
        return _read_detections(file, job, names, id_offset)
    if job.task == "refer":
        return _read_referrals(file, job, masks)
    return _read_grounded_boxes(file, job) if job.task == "ground" else _read_answers(file, job)


def _read_detections(
    file: PredictionsFile, job: EvaluationJob, names: ClassNames, id_offset: int | None
) -> list[Detections]:
    """From COCO results, which have one entry a box, or from one entry an image."""
    samples = match_images(file, job)
    items: Sequence[Entry] = file.entries
    entry_indices: Sequence[int] = range(len(items))
    if file.is_panoptic or "detections" in (file.entries or [{}])[0]:
        entries = _assign_entries(file, job, samples)
        lists = (
            _read_panoptic_segments(file)
            if file.is_panoptic
            else file.read_field("detections", _parse_items)
        )
        items, entry_indices, sample_indices = _flatten_items(lists, entries)
    else:
        sample_indices = np.array([batch[0] if batch else -1 for batch in samples], dtype=np.int64)
        _report_uncovered_images(job, sample_indices)
    class_match = match_classes(file, job, names, items, entry_indices, id_offset)
    label_ids = class_match.label_ids
    is_used = (sample_indices >= 0) & (label_ids >= 0)
    if not is_used.all():
        items, entry_indices = (
            list(compress(items, is_used)),
            list(compress(entry_indices, is_used)),
        )
        sample_indices, label_ids = sample_indices[is_used], label_ids[is_used]
    if not items:
        job.notes.append("The file has no predictions for these images and classes.")
    elif "score" not in items[0] and job.task != "panoptic":
        job.notes.append("The predictions have no scores, so they rank in the order of the images.")
    labels = np.array(job.dataset.class_names, dtype=object)[label_ids].tolist()
    masks = job.task != "detect"
    detections = create_detections(
        file, job.samples, items, entry_indices, sample_indices, label_ids, labels, masks
    )
    if class_match.is_by_id:
        check_class_ids(file, job, class_match, detections)
    if job.task == "panoptic":
        _reject_overlaps(file, job, detections)
    return detections


def _read_grounded_boxes(file: PredictionsFile, job: EvaluationJob) -> list[Detections]:
    lists = file.read_field("detections", _parse_items)
    items, entry_indices, sample_indices = _flatten_items(lists, _match_entries_by_text(file, job))
    pairs = [(item, job.samples[index]) for item, index in zip(items, sample_indices, strict=True)]
    phrases = file.convert_items(
        lambda batch: [_match_phrases(*pair) for pair in batch], pairs, entry_indices
    )
    if items and not any(phrases):
        raise file.create_error('no "label" or "spans" in it names a phrase of the dataset')
    if unmatched := phrases.count([]):
        job.notes.append(f"Boxes skipped because their phrase is not labelled: {unmatched:,}.")
    rows = [row for row, phrase_indices in enumerate(phrases) for _ in phrase_indices]
    label_ids = list(chain.from_iterable(phrases))
    labels = [pairs[row][1].phrases[i].text for row, i in zip(rows, label_ids, strict=True)]
    items, entry_indices = [items[row] for row in rows], [entry_indices[row] for row in rows]
    ids = sample_indices[rows], np.array(label_ids, dtype=np.int64)
    return create_detections(file, job.samples, items, entry_indices, *ids, labels, masks=False)


def _read_referrals(
    file: PredictionsFile, job: EvaluationJob, masks: bool
) -> list[ReferringPrediction | None]:
    entries = _match_entries_by_text(file, job)

    def collect_detections(lists: list[list[Entry]]) -> list[Detections]:
        items, entry_indices, sample_indices = _flatten_items(lists, entries)
        labels = [job.samples[index].caption or "" for index in sample_indices]
        label_ids = np.zeros_like(sample_indices)
        return create_detections(
            file, job.samples, items, entry_indices, sample_indices, label_ids, labels, masks
        )

    reported = collect_detections(file.read_field("detections", _parse_items))
    candidates = file.convert_items(lambda batch: list(map(_parse_candidates, batch)))
    return [
        None
        if entry is None
        else ReferringPrediction(best if len(best) else detections, detections)
        for entry, best, detections in zip(
            entries, collect_detections(candidates), reported, strict=True
        )
    ]


def _read_answers(file: PredictionsFile, job: EvaluationJob) -> list[str | None]:
    answers = file.read_field(find_field(file.entries[:1], "prediction") or "answer", parse_text)
    if id_field := find_field(file.entries[:1], "question_id", "questionId", "question_index"):
        by_id = defaultdict(list)
        for index, sample in enumerate(job.samples):
            by_id[sample.question_id].append(index)
        samples = [by_id[key] for key in file.read_field(id_field, parse_source_id)]
        entries = _assign_entries(file, job, samples)
    else:
        entries = _match_entries_by_text(file, job)
    return [None if entry is None else answers[entry] for entry in entries]


def _match_entries_by_text(file: PredictionsFile, job: EvaluationJob) -> list[int | None]:
    texts = file.read_field(
        find_field(file.entries[:1], "question", "text") or "caption", parse_text
    )
    captions = [_normalize_text(sample.caption or "") for sample in job.samples]
    samples = [
        [index for index in batch if captions[index] == words]
        for batch, words in zip(match_images(file, job), map(_normalize_text, texts), strict=True)
    ]
    return _assign_entries(file, job, samples)


def _normalize_text(caption: str) -> str:
    return casefold_label(re.sub("[_-]", " ", caption)).rstrip(" .?")


def _assign_entries(
    file: PredictionsFile, job: EvaluationJob, samples: list[list[int]]
) -> list[int | None]:
    """A text that a dataset repeats for one image has one entry, or one for each time."""
    entries_by_samples: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for entry, batch in enumerate(samples):
        entries_by_samples[tuple(batch)].append(entry)
    unmatched = entries_by_samples.pop((), [])
    if unmatched and not entries_by_samples:
        raise DatasetError(f"No entry of {file.name} belongs to {job}. Check it and --split.")
    assigned: list[int | None] = [None] * len(job.samples)
    for sample_group, entries in entries_by_samples.items():
        if len(entries) != len(sample_group):
            if other := [e for e in entries if file.entries[e] != file.entries[entries[0]]]:
                name = job.samples[sample_group[0]].name
                raise file.create_error(
                    f"entries {entries[0] + 1} and {other[0] + 1} differ about {name}"
                )
            entries = entries[:1] * len(sample_group)
        for index, entry in zip(sample_group, entries, strict=True):
            _check_size(file, entry, job.samples[index])
            assigned[index] = entry
    if unmatched and job.samples[0].caption is not None:
        job.notes.append(f"Entries skipped because they match no sample: {len(unmatched):,}.")
    if missing := assigned.count(None):
        job.notes.append(
            f"The file has no entry for {missing:,} of the {len(assigned):,} samples, such as "
            f"{job.samples[assigned.index(None)].name}. They count as missed."
        )
    return assigned


def _report_uncovered_images(job: EvaluationJob, sample_indices: np.ndarray) -> None:
    """COCO results cannot tell an image without detections from one that was never processed."""
    covered = set(sample_indices.tolist())
    labelled = [index for index, sample in enumerate(job.samples) if len(sample.detections)]
    if covered and 2 * (count := len(set(labelled) - covered)) > len(labelled):
        job.notes.append(
            f"The file has no prediction for {count:,} of the {len(labelled):,} images with "
            "objects. They count as missed."
        )


def _parse_candidates(entry: Entry) -> list[Entry]:
    if not entry.get("best"):
        return []
    return _parse_items([entry["best"]]) + _parse_items(entry.get("alternatives") or [])


def _check_size(file: PredictionsFile, entry: int, sample: Sample) -> None:
    declared = tuple(str(file.entries[entry].get(side)) for side in ("width", "height"))
    size = sample.detections.image_size
    if all(size) and all(map(str.isdecimal, declared)) and declared != tuple(map(str, size)):
        sizes = "{}×{}, but in the dataset it is {}×{}".format(*declared, *size)
        raise file.create_error(f"in entry {entry + 1:,}, {sample.name} is {sizes}")


def _parse_items(value: Any) -> list[Entry]:
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise ValueError(f"expected a list of objects, got {value!r:.80}")
    return value


def _flatten_items(
    lists: list[list[Entry]], entries: list[int | None]
) -> tuple[list[Entry], list[int], np.ndarray]:
    """Each sample's items concatenated, with the entry and the sample that each belongs to."""
    is_used = [(index, entry) for index, entry in enumerate(entries) if entry is not None]
    items = [item for _, entry in is_used for item in lists[entry]]
    counts = [len(lists[entry]) for _, entry in is_used]
    sample_indices, entry_indices = (
        np.array(is_used, dtype=np.int64).reshape(-1, 2).repeat(counts, axis=0).T
    )
    return items, entry_indices.tolist(), sample_indices


def _match_phrases(item: Entry, sample: Sample) -> list[int]:
    """The phrases whose spans the item's touch; without spans, those with its label's words."""
    if not item.get("spans"):
        words = _normalize_text(parse_text(item["label"]))
        return [
            i for i, phrase in enumerate(sample.phrases) if _normalize_text(phrase.text) == words
        ]
    spans = [(int(start), int(end)) for start, end in item["spans"]]
    exact = [i for i, phrase in enumerate(sample.phrases) if set(phrase.spans) == set(spans)]
    return exact or [
        index
        for index, phrase in enumerate(sample.phrases)
        if any(a < end and start < b for a, b in spans for start, end in phrase.spans)
    ]


def _read_panoptic_segments(file: PredictionsFile) -> list[list[Entry]]:
    """`results.json` keeps its PNGs in the directory `results`."""

    def read_segments(entry: Entry) -> list[Entry]:
        png, infos = Path(file.name).with_suffix("") / entry["file_name"], entry["segments_info"]
        if not png.is_file():
            raise ValueError(f"the masks {png} were not found")
        return [
            info | {"mask": convert_to_rle(Segment(png, int(info["id"]), None))} for info in infos
        ]

    return file.convert_items(lambda entries: list(map(read_segments, entries)))


def _reject_overlaps(
    file: PredictionsFile, job: EvaluationJob, detections: list[Detections]
) -> None:
    for sample, segments in zip(job.samples, detections, strict=True):
        masks, (width, height) = to_rle_masks(segments), segments.image_size
        if Rle.union(masks, height, width).area != compute_mask_areas(masks).sum():
            raise file.create_error(
                f"its masks overlap in {sample.name}, which panoptic segments may not. "
                "--task segment scores such masks"
            )
