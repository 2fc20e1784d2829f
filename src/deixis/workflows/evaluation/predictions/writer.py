"""Predictions as the entries that `reader` takes, so that they can be scored again."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deixis.core.detections import Detections
from deixis.core.errors import DeixisError
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.metrics.overlap import to_rle_masks, to_xywh
from deixis.metrics.referring import ReferringPrediction
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob
from deixis.workflows.evaluation.predictions.file import Entry


def create_entries(job: EvaluationJob, predictions: Sequence[Any]) -> Iterator[Entry]:
    for sample, predicted in zip(job.samples, predictions, strict=True):
        if job.task in CLASS_TASKS:
            yield from _create_coco_results(job, sample, predicted)
            continue
        entry: Entry = {"image": sample.name, "caption": sample.caption}
        if isinstance(predicted, ReferringPrediction):
            entry["detections"] = _create_items(predicted.reported)
            candidates = _create_items(predicted.ranked)
            entry |= {"best": next(iter(candidates), None), "alternatives": candidates[1:]}
        elif isinstance(predicted, Detections):
            entry["detections"] = _create_items(predicted)
            for item, label in zip(entry["detections"], predicted.label_ids, strict=True):
                item |= {"label": sample.phrases[label].text, "spans": sample.phrases[label].spans}
        else:
            entry = {"image": sample.name, "question": sample.caption, "answer": predicted}
        if predicted is not None:
            yield entry


def convert_detections(results: object, dataset: Dataset) -> list[Entry]:
    """A result belongs to its key in a mapping, else to its `source`, else to its position."""
    if not isinstance(results, Iterable) or isinstance(results, bytes):
        raise DeixisError(
            f"predictions must be a path or Detections, got {type(results).__name__}."
        )
    is_mapping = isinstance(results, Mapping)
    pairs = list(results.items() if isinstance(results, Mapping) else enumerate(results))
    entries = []
    for key, detections in pairs:
        if not isinstance(detections, Detections):
            type_name = type(detections).__name__
            raise DeixisError(f"predictions[{key!r}] must be Detections, got {type_name}.")
        image, caption = key if is_mapping else detections.source, detections.caption
        if image is None:
            if len(pairs) != len(dataset):
                raise DeixisError(
                    "Detections without a source are matched to samples by position: expected "
                    f"{len(dataset):,}, got {len(pairs):,}. Pass a mapping from image names."
                )
            sample = dataset[key]
            image = sample.image if isinstance(sample.image, Path) else sample.name
            caption = caption or sample.caption
        items = _create_items(detections)
        for row, item in enumerate(items):
            item["label"] = detections.labels[row]
            item["spans"] = detections.spans[row] if detections.spans else None
        width, height = detections.image_size
        image = os.fspath(image) if isinstance(image, os.PathLike) else image
        entry = {"image": image, "width": width, "height": height, "caption": caption}
        entries.append(entry | {"detections": items})
    return entries


def _create_coco_results(
    job: EvaluationJob, sample: Sample, detections: Detections
) -> Iterator[Entry]:
    boxes, labels = to_xywh(detections).tolist(), detections.label_ids.tolist()
    for item, label, box in zip(_create_items(detections), labels, boxes, strict=True):
        category = job.categories[label]
        entry = {"image_id": sample.image_id, "category_id": category.id, "label": category.name}
        if not job.has_native_ids:
            entry["file_name"] = sample.name
        # pycocotools would take a mask's size class from its box, were both given.
        shape = {"segmentation": item["mask"]} if "mask" in item else {"bbox": box}
        yield entry | shape | {"score": item["score"]}


def _create_items(detections: Detections) -> list[Entry]:
    scores = [1.0] * len(detections) if detections.scores is None else detections.scores.tolist()
    boxes = detections.boxes.tolist()
    items = [{"score": score, "box": box} for score, box in zip(scores, boxes, strict=True)]
    for item, mask in zip(items, to_rle_masks(detections), strict=False):
        item["mask"] = mask.to_coco()
    return items
