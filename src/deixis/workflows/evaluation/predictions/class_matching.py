"""Finding the dataset's class for each prediction: by name where it has one, else by id."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deixis.core.detections import Detections
from deixis.core.errors import DatasetError
from deixis.core.sample import SourceId
from deixis.datasets import parse_source_id
from deixis.metrics.overlap import MIN_IOU, Indices, compute_box_iou
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.job import EvaluationJob, format_names
from deixis.workflows.evaluation.predictions.file import (
    Entry,
    PredictionsFile,
    find_field,
    parse_text,
)

_NAME_FIELDS = ("label", "category_name", "class_name", "name")
_MAX_IMAGES_CHECKED = 500
_MIN_OVERLAPS = 10  # for the claim that ids are permuted

ClassKey = tuple[str | None, SourceId | None]  # a prediction's class name and category_id


@dataclass(frozen=True)
class ClassMatch:
    label_ids: Indices  # for each item, an index into the dataset's classes, or -1
    is_by_id: bool  # the ids were taken as the dataset's, with nothing to confirm that
    may_count_from_one: bool  # they are equally valid as Ultralytics writes them


def match_classes(
    file: PredictionsFile,
    job: EvaluationJob,
    names: ClassNames,
    items: Sequence[Entry],
    entry_indices: Sequence[int],
    id_offset: int | None,
) -> ClassMatch:
    name_field = find_field(items, *_NAME_FIELDS)
    required_field = "label" if "detections" in (file.entries or [{}])[0] else "category_id"

    def read_key(item: Entry) -> ClassKey:
        name, class_id = item.get(name_field or ""), item.get("category_id")
        if name is None and class_id is None:
            raise KeyError(required_field)
        if class_id is not None and not isinstance(name, str):  # a numeric label is no name
            return None, parse_source_id(class_id)
        return parse_text(name), None if class_id is None else parse_source_id(class_id)

    index_by_key: dict[ClassKey, int] = {}

    def read_key_indices(batch: Sequence[Entry]) -> Indices:
        indices = (index_by_key.setdefault(key, len(index_by_key)) for key in map(read_key, batch))
        return np.fromiter(indices, dtype=np.int64, count=len(batch))

    key_indices = file.convert_items(read_key_indices, items, entry_indices)
    counts = dict(zip(index_by_key, np.bincount(key_indices).tolist(), strict=True))
    by_id = {category.id: label for label, category in enumerate(job.categories)}
    ids = {class_id for name, class_id in counts if name is None}
    is_by_id = bool(ids) and id_offset is None
    # Ultralytics writes category_id = class index + 1 for every dataset but COCO.
    may_count_from_one = (
        is_by_id
        and job.dataset.format == "yolo"
        and all(isinstance(x, int) and x - 1 in by_id for x in ids)
    )
    if may_count_from_one and not ids <= by_id.keys():
        id_offset, may_count_from_one = 1, False
        job.notes.append("category_id is read as counting from 1, as Ultralytics writes it.")

    def find_class(name: str | None, class_id: SourceId | None) -> int | None:
        label = by_id.get(class_id - (id_offset or 0) if isinstance(class_id, int) else class_id)  # type: ignore[arg-type]
        if name is None or (label is not None and names.is_named(label, name)):
            return label  # the id tells apart classes that have one name
        return names.find_unique_class(name)

    labels = {key: find_class(*key) for key in counts}
    if unknown := [key for key, label in labels.items() if label is None]:
        is_id = unknown[0][0] is None
        field = "category_id" if is_id else "label"
        listed = format_names(
            list(dict.fromkeys(str(x[x[0] is None]) for x in unknown)), max_count=5
        )
        are_indices = is_id and id_offset is None and ids <= set(range(len(by_id) + 1))
        if are_indices or len(unknown) == len(labels):
            classes = format_names([f"{c.id}: {c.name}" for c in job.categories], max_count=5)
            fix = "Use its ids or --class-id-offset" if is_id else "Pair names with --alias"
            raise DatasetError(
                f"{file.name} uses a {field} that the dataset lacks ({listed}). "
                f"Its classes are {classes}. {fix}."
            )
        skipped_count = sum(counts[key] for key in unknown)
        job.notes.append(
            f"Predictions skipped for a {field} not scored: {skipped_count:,} ({listed})."
        )
    label_ids = np.array([-1 if x is None else x for x in labels.values()], dtype=np.int64)
    return ClassMatch(label_ids[key_indices], is_by_id, may_count_from_one)


def check_class_ids(
    file: PredictionsFile, job: EvaluationJob, match: ClassMatch, predictions: list[Detections]
) -> None:
    """Another numbering would pass for a bad model, so compare ids with the objects below them."""
    overlaps: defaultdict[int, Counter[int]] = defaultdict(Counter)  # predicted -> labelled class
    step = len(predictions) // _MAX_IMAGES_CHECKED + 1
    for sample, predicted in zip(job.samples[::step], predictions[::step], strict=True):
        objects = sample.detections
        if len(objects) and len(predicted):
            iou = compute_box_iou(predicted.boxes[: min(len(objects), 100)], objects.boxes)
            for row in np.flatnonzero(iou.max(axis=1) >= MIN_IOU).tolist():
                overlaps[predicted.label_ids[row]][objects.label_ids[iou[row].argmax()]] += 1
    agreeing_count = sum(counts[label] for label, counts in overlaps.items())
    shifted_count = sum(counts[label - 1] for label, counts in overlaps.items())
    if match.may_count_from_one and shifted_count > agreeing_count:
        raise DatasetError(
            f"The category_id in {file.name} is ambiguous: YOLO labels count classes from 0, but "
            "these boxes fit counting from 1, as Ultralytics writes predictions. Add "
            "--class-id-offset 1, or --class-id-offset 0 to score the ids as they are."
        )
    best_count = sum(max(counts.values()) for counts in overlaps.values())
    if best_count >= _MIN_OVERLAPS and agreeing_count < best_count / 2:
        message = (
            f"The category_id in {file.name} seems to follow another numbering: most boxes lie on "
            'objects of another class. Add a "label" with the class name to each prediction.'
        )
        if not job.has_native_ids:
            raise DatasetError(f"{message} --class-id-offset 0 scores the ids as they are.")
        job.notes.append(message)
