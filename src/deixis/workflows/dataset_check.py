"""`deixis.check`: a dataset's statistics and problems."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deixis.core.arguments import diagnose_arguments
from deixis.core.errors import DeixisError
from deixis.core.sample import Sample
from deixis.datasets import Dataset, Problem
from deixis.datasets.loader import make_absolute_path, resolve_dataset
from deixis.media.images import read_image
from deixis.workflows.contact_sheet import render_contact_sheet, resolve_sheet_path, save_sheet

_NO_SPLIT = "all"
_BATCH_SIZE = 256  # images submitted at once, which bounds the latency of Ctrl-C


@dataclass(frozen=True, slots=True)
class Check:
    dataset: Dataset
    totals: dict[str, dict[str, int]]  # by split: images, samples, objects, empty
    counts: dict[str, dict[str, int]]  # by class (or type of phrase or question), then by split
    problems: list[Problem]  # errors first
    sheet: Path | None

    @property
    def ok(self) -> bool:
        """Whether no problem is an error."""
        return not any(problem.is_error for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        problems = [
            {"file": str(problem.file), "cause": problem.cause, "is_error": problem.is_error}
            for problem in self.problems
        ]
        return {
            "format": self.dataset.format,
            "task": self.dataset.task,
            "totals": self.totals,
            "counts": self.counts,
            "problems": problems,
            "sheet": self.sheet and str(self.sheet),
        }


@diagnose_arguments
def check(
    dataset: Dataset | str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    format: str | None = None,
    sheet: str | os.PathLike[str] | None = None,
    quick: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Check:
    """Count a dataset and list its problems; draw a contact sheet into the file `sheet`.

    Unless `quick`, every image is decoded and compared with the others. `images`, `split` and
    `format` are those of `open_dataset`.
    """
    target = None if sheet is None else resolve_sheet_path(make_absolute_path(sheet))
    dataset = resolve_dataset(dataset, images, split, format).materialize_samples()
    problems = [*dataset.problems, *_find_duplicate_boxes(dataset), *_find_class_problems(dataset)]
    problems += _find_image_problems(dataset, quick, on_progress)
    problems.sort(key=lambda problem: not problem.is_error)
    if target and (sheet_image := render_contact_sheet(dataset)):
        save_sheet(sheet_image, target)
    else:
        target = None
    return Check(dataset, _compute_totals(dataset), _count_classes(dataset), problems, target)


def _get_split_name(sample: Sample, has_splits: bool) -> str:
    return sample.split or ("no split" if has_splits else _NO_SPLIT)


def _compute_totals(dataset: Dataset) -> dict[str, dict[str, int]]:
    groups, has_splits = defaultdict(list), bool(dataset.splits)
    for sample in dataset:
        groups[_get_split_name(sample, has_splits)].append(sample)
    return {
        split: {
            "images": len({sample.image_key for sample in samples}),
            "samples": len(samples),
            "objects": sum(len(sample.detections) for sample in samples),
            "empty": sum(not len(sample.detections) for sample in samples),
        }
        for split, samples in groups.items()
    }


def _count_classes(dataset: Dataset) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(
        Counter, {n: Counter() for n in dataset.class_names}
    )
    has_splits = bool(dataset.splits)
    for sample in dataset:
        names = sample.detections.labels
        if sample.caption is not None:
            names = [name for phrase in sample.phrases for name in phrase.types]
            names += [sample.question_type] if sample.question_type else []
        for name in names:
            counts[name][_get_split_name(sample, has_splits)] += 1
    return {name: dict(by_split) for name, by_split in counts.items()}


def _get_problem_path(sample: Sample, dataset: Dataset) -> Path:
    return sample.image if isinstance(sample.image, Path) else dataset.path


def _find_duplicate_boxes(dataset: Dataset) -> Iterator[Problem]:
    for sample in dataset:
        detections = sample.detections
        boxes = zip(
            detections.label_ids.tolist(), map(tuple, detections.boxes.tolist()), strict=True
        )
        if duplicate_count := len(detections) - len(set(boxes)):
            cause = f"{duplicate_count} of the boxes of {sample.name} repeat another exactly"
            yield Problem(_get_problem_path(sample, dataset), cause, False, sample.split)


def _find_class_problems(dataset: Dataset) -> Iterator[Problem]:
    spellings = defaultdict(set)
    for name in dataset.class_names:
        spellings[" ".join(name.casefold().replace("_", " ").split())].add(name)
    for names in spellings.values():
        if len(names) > 1:
            cause = f"{' and '.join(map(repr, sorted(names)))} are separate classes"
            yield Problem(dataset.path, cause, is_error=False)
    if "train" in dataset.splits and dataset.categories:
        all_labels = {label for sample in dataset for label in sample.detections.labels}
        training_labels = {
            label for s in dataset if s.split == "train" for label in s.detections.labels
        }
        for name in sorted(all_labels - training_labels):
            yield Problem(dataset.path, f"{name!r} has no objects in train", is_error=False)


def _find_image_problems(
    dataset: Dataset, quick: bool, on_progress: Callable[[int, int], None] | None
) -> Iterator[Problem]:
    """Images that cannot be decoded, and those in several records or splits."""
    by_image = defaultdict(list)
    for sample in dataset:
        if isinstance(sample.image, Path | bytes):
            by_image[sample.image].append(sample)
    for samples in by_image.values():
        record_counts = Counter(sample.split for sample in samples if sample.caption is None)
        for split in (split for split, count in record_counts.items() if count > 1):
            cause = f"{record_counts[split]} records use this image, each with its own boxes"
            yield Problem(_get_problem_path(samples[0], dataset), cause, False, split)
    reported_causes = {problem.cause for problem in dataset.problems}
    identify_image = _decode_and_hash if not quick else lambda image: image
    images = list(by_image)
    by_content: dict[object, list[Sample]] = defaultdict(list)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(images), _BATCH_SIZE):
            batch = images[start : start + _BATCH_SIZE]
            for image, result in zip(batch, pool.map(identify_image, batch), strict=True):
                first = by_image[image][0]
                if not isinstance(result, DeixisError):
                    by_content[result] += by_image[image]
                elif str(result) not in reported_causes:
                    yield Problem(_get_problem_path(first, dataset), str(result), True, first.split)
            if on_progress:
                on_progress(start + len(batch), len(images))
    for samples in by_content.values():
        sample_by_split = {sample.split: sample for sample in samples if sample.split}
        # Language benchmarks share their images among variants, which are read as splits.
        if len(sample_by_split) > 1 and ("train" in sample_by_split or samples[0].caption is None):
            locations = " and ".join(
                f"{split} ({sample.name})" for split, sample in sample_by_split.items()
            )
            yield Problem(
                _get_problem_path(samples[0], dataset), f"the same image is in {locations}", False
            )


def _decode_and_hash(image: Path | bytes) -> bytes | DeixisError:
    """The file's digest, or the error from decoding it."""
    try:
        read_image(image)
    except DeixisError as error:
        return error
    return hashlib.sha256(image if isinstance(image, bytes) else image.read_bytes()).digest()
