"""What is to be scored: one split of a dataset, for one task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from deixis.core.errors import DatasetError, TaskError
from deixis.core.sample import Category, Sample
from deixis.datasets import Dataset, Task
from deixis.datasets.dataset import GENERATED_FORMAT

CLASS_TASKS = ("detect", "segment", "panoptic")
TASKS: tuple[Task, ...] = get_args(Task)
_MAX_PROBLEMS_LISTED = 5


@dataclass(frozen=True, slots=True)
class EvaluationJob:
    dataset: Dataset
    task: Task
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)  # what a reader of the metrics should know

    @property
    def categories(self) -> list[Category]:
        return self.dataset.categories

    @property
    def has_masks(self) -> bool:
        return _has_masks(self.dataset)

    @property
    def has_native_ids(self) -> bool:
        """Other formats' images and classes are numbered as they are read."""
        return self.dataset.format in ("coco", "lvis", "panoptic", "mdetr", GENERATED_FORMAT)

    def count_objects(self, column_name: str, value: bool = True) -> int:
        """The objects that have `value` in the boolean column `column_name`."""
        columns = (sample.detections.columns.get(column_name) for sample in self.samples)
        return sum(int(np.count_nonzero(x == value)) for x in columns if x is not None)

    def __str__(self) -> str:
        splits = ", ".join(self.dataset.splits)
        return f"{self.dataset.path} (split {splits})" if splits else str(self.dataset.path)


def create_job(dataset: Dataset, task: str, notes: Sequence[str] = ()) -> EvaluationJob:
    """Check that the dataset can score `task`, and select the samples that do."""
    if task not in TASKS:
        raise TaskError(f"task must be one of {', '.join(TASKS)}, got {task!r}.")
    job = EvaluationJob(dataset, task, [], list(notes))
    if not (supported_tasks := list_supported_tasks(dataset)):
        raise DatasetError(f"{job} has no labelled objects or answers to score against.")
    if task not in supported_tasks:
        raise TaskError(
            f"{job} has no labels for the task {task}. It can score: {', '.join(supported_tasks)}."
        )
    if task in CLASS_TASKS:
        # COCO breaks ties between equal scores by image id.
        samples = sorted(dataset, key=lambda x: (isinstance(x.image_id, str), x.image_id))
        job.samples.extend(samples if task == "panoptic" else map(_remove_stuff, samples))
    elif task == "ask":
        job.samples.extend(_select_questions(dataset, job.notes))
    else:
        job.samples.extend(x for x in dataset if task == "refer" or len(x.detections))
    job.notes.extend(_collect_warnings(job))
    return job


def list_supported_tasks(dataset: Dataset) -> list[str]:
    has_boxes = any(len(sample.detections) for sample in dataset)
    has_classes = has_boxes and dataset.task in CLASS_TASKS
    is_supported = {
        "detect": has_classes,
        "segment": has_classes and _has_masks(dataset),
        "panoptic": has_classes and dataset.task == "panoptic",
        "ground": has_boxes and not has_classes,
        "refer": dataset.task == "refer" and len(dataset) > 0,
        "ask": any(sample.answer is not None for sample in dataset),
    }
    return [task for task in is_supported if is_supported[task]]


def format_names(names: list[str], max_count: int = 12) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix


def _has_masks(dataset: Dataset) -> bool:
    objects = (sample.detections for sample in dataset)
    return any(x.regions and np.any(x.columns.get("has_mask", True)) for x in objects)


def _remove_stuff(sample: Sample) -> Sample:
    is_thing = sample.detections.columns.get("is_thing")
    return sample if is_thing is None else replace(sample, detections=sample.detections[is_thing])


def _select_questions(dataset: Dataset, notes: list[str]) -> list[Sample]:
    answered = [sample for sample in dataset if sample.answer is not None]
    if skipped_count := len(dataset) - len(answered):
        notes.append(f"Questions skipped because the dataset has no answer: {skipped_count:,}.")
    balanced = [sample for sample in answered if sample.is_balanced is not False]
    if not balanced:
        notes.append("No question is balanced, so this accuracy is not comparable with GQA's.")
    elif skipped_count := len(answered) - len(balanced):
        notes.append(f"Questions skipped because GQA counts balanced ones only: {skipped_count:,}.")
    return balanced or answered


def _collect_warnings(job: EvaluationJob) -> list[str]:
    problems = sorted(job.dataset.problems, key=lambda problem: not problem.is_error)
    notes = [
        f"Dataset {'error' if problem.is_error else 'warning'} in {problem}"
        for problem in problems[:_MAX_PROBLEMS_LISTED]
    ]
    if len(problems) > _MAX_PROBLEMS_LISTED:
        notes.append(f"The dataset has {len(problems):,} problems. `deixis check` lists them.")
    if count := job.count_objects("difficult"):
        notes.append(f"Objects marked difficult, and so ignored as in Pascal VOC: {count:,}.")
    if job.task in ("segment", "refer") and job.has_masks:
        count = job.count_objects("has_mask", False)
        count += sum(len(x.detections) for x in job.samples if x.detections.regions is None)
        if count:
            notes.append(f"Objects without a mask, which the mask metrics ignore: {count:,}.")
    return notes
