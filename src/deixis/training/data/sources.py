"""A run's training and validation data, and the classes that its datasets have in common."""

import hashlib
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from deixis.core.errors import DatasetError, ImageError, PromptError
from deixis.core.prompt import get_label_key
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.datasets.loader import resolve_dataset
from deixis.media.images import read_image
from deixis.training.data.splitting import SURVEY_SIZE, Subset, WarningCallback, split_datasets
from deixis.training.recipe import RUN_FORMAT, Recipe
from deixis.workflows.evaluation.class_names import ClassNames
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob, format_names

PathLike = str | os.PathLike[str]
Datasets = PathLike | Dataset | Sequence[PathLike | Dataset]

_MAX_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class TrainingSource(Subset):
    """One dataset's training samples."""

    classes: dict[int, int] = field(default_factory=dict)  # the dataset's label id -> the run's
    distilled_labels: Set[int] = frozenset()  # the run's labels that the base model supervises

    @cached_property
    def has_boxes(self) -> bool:
        """Whether boxes are targets. A background image has the target "no boxes"."""
        return not self.has_captions or any(len(sample.detections) for sample in self.survey)

    @property
    def has_captions(self) -> bool:
        return self.dataset.task not in CLASS_TASKS


@dataclass(frozen=True)
class TrainingData:
    sources: list[TrainingSource]
    validation: list[Dataset]
    classes: dict[str, str]  # name -> prompt, in the order of the run's label ids
    stuff: frozenset[str] = frozenset()
    aliased: frozenset[str] = frozenset()  # classes whose prompt the user set
    held_out: Sequence[Subset] = ()  # all of it, where `validation` may be a sample; or nothing
    # Of the base model's classes, those that no dataset labels and that the run preserves.
    kept_classes: frozenset[str] = frozenset()
    new_classes: frozenset[str] = frozenset()  # those that the base model's class list lacks
    # Validation images whose targets are the base model's detections of `kept_classes`.
    retention: Dataset | None = None

    def __len__(self) -> int:
        return sum(len(source.rows) for source in self.sources)

    def locate_sample(self, index: int) -> tuple[TrainingSource, int]:
        """The source and the row of a sample, counted over all sources."""
        for source in self.sources:
            if index < len(source.rows):
                break
            index -= len(source.rows)
        return source, source.rows[index]

    def survey(self) -> Iterator[Sample]:
        return (sample for source in self.sources for sample in source.survey)

    def compute_fingerprint(self) -> str:
        """Depends on the labels, and not on the location of the files."""
        digest = hashlib.sha256(repr((len(self), self.classes)).encode())
        for sample in (*self.survey(), *(x for dataset in self.validation for x in dataset)):
            objects = sample.detections
            fields = (sample.name, objects.labels, objects.caption, sample.answer)
            digest.update(repr(fields).encode() + objects.boxes.tobytes())
        return digest.hexdigest()[:16]


def open_datasets(
    sources: Datasets,
    images: PathLike | None,
    split: str | None,
    format: str | None,
    warn: WarningCallback,
) -> list[Dataset]:
    """A `split` that the user names is training data, whatever it is called."""
    sources = [sources] if isinstance(sources, str | os.PathLike | Dataset) else sources
    datasets = [resolve_dataset(source, images, split, format) for source in sources]
    for dataset in datasets:
        _report_problems(dataset, warn)
    if split is None:
        return datasets
    return [replace(x, samples=[replace(sample, split=None) for sample in x]) for x in datasets]


def gather(
    datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset],
    recipe: Recipe,
    aliases: Mapping[str, str],
    warn: WarningCallback,
    run_format: int = RUN_FORMAT,
) -> TrainingData:
    """Split the datasets and merge their classes."""
    training, held_out = split_datasets(datasets, validation_datasets, recipe, warn, run_format)
    data = merge_subsets(training, recipe, aliases, warn)
    validation = [x for x in (held_out or training) if x.has_targets]
    if run_format == 1 and not validation_datasets:  # it validated every dataset, in order
        by_dataset = {subset.dataset: subset for subset in held_out}
        validation = [by_dataset.get(subset.dataset, subset) for subset in training]
    if not held_out:
        warn(
            "There are too few distinct images to hold some out. Validation uses the training "
            "images, so its scores say nothing about new images."
        )
    validation_sets = [_create_validation_set(subset, recipe, warn) for subset in validation]
    return replace(data, validation=validation_sets, held_out=held_out)


def merge_subsets(
    subsets: Sequence[Subset], recipe: Recipe, aliases: Mapping[str, str], warn: WarningCallback
) -> TrainingData:
    """Training data without validation. Datasets share a class by its name."""
    if not any(subset.has_targets for subset in subsets):
        paths = ", ".join(str(subset.dataset.path) for subset in subsets)
        raise DatasetError(f"There are no labelled objects or answers to train on in {paths}.")
    sources = [
        TrainingSource(x.dataset, _select_shots(x, recipe, warn) if recipe.shots else x.rows)
        for x in subsets
    ]
    classes: dict[str, str] = {}
    label_ids: dict[str, int] = {}
    stuff, trained_names = set(), set()
    for source in (source for source in sources if not source.has_captions):
        dataset = source.dataset
        keys = set(map(get_label_key, dataset.class_names))
        local_aliases = {name: x for name, x in aliases.items() if get_label_key(name) in keys}
        names = ClassNames(EvaluationJob(dataset, dataset.task, source.survey), local_aliases)
        prompts, earlier_names = (
            names.create_prompts(),
            {get_label_key(name): name for name in classes},
        )
        used_labels = {i for x in source.survey for i in x.detections.label_ids.tolist()}
        for label, category in enumerate(dataset.categories):
            if names.find(category.name) != label and label not in used_labels:
                continue  # a placeholder
            name = category.name
            name = name if name in classes else earlier_names.get(get_label_key(name), name)
            classes.setdefault(name, prompts.get(label, name))
            source.classes[label] = label_ids.setdefault(name, len(label_ids))
            if category.is_thing is False:
                stuff.add(name)
            if label in used_labels or dataset.is_generated:
                trained_names.add(name)
    for source in sources:
        if not (source.has_captions or source.has_targets or source.classes):
            source.classes.update(enumerate(label_ids.values()))  # background for every class
    class_keys = {get_label_key(name) for source in sources for name in source.dataset.class_names}
    if unknown := [name for name in aliases if get_label_key(name) not in class_keys]:
        raise PromptError(f"No dataset has the class {unknown[0]!r}.")
    if untrained := [name for name in classes if name not in trained_names]:
        warn(f"Classes without a training object: {format_names(untrained)}.")
    alias_keys = set(map(get_label_key, aliases))
    aliased = frozenset(name for name in classes if get_label_key(name) in alias_keys)
    return TrainingData(sources, [], classes, frozenset(stuff), aliased)


def _report_problems(dataset: Dataset, warn: WarningCallback) -> None:
    problems = sorted(dataset.problems, key=lambda problem: not problem.is_error)
    for problem in problems[:_MAX_PROBLEMS_SHOWN]:
        warn(str(problem))
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        warn(f"{dataset.path} has {len(problems):,} such problems. `deixis check` lists them.")


def _create_validation_set(subset: Subset, recipe: Recipe, warn: WarningCallback) -> Dataset:
    dataset, rows = subset.dataset, subset.rows
    if len(rows) > recipe.max_validation_samples:
        rows = sorted(random.Random(recipe.seed).sample(rows, recipe.max_validation_samples))
        if not Subset(dataset, rows).has_targets:  # mostly background images
            rows[0] = next(row for row in subset.rows if Subset(dataset, [row]).has_targets)
    samples = []
    for sample in (dataset[row] for row in rows):
        try:  # now, and not after hours of training
            read_image(sample.require_image())
        except ImageError as error:
            warn(f"{error} It is excluded from validation.")
        else:
            samples.append(replace(sample, split="val"))
    dataset = replace(dataset, samples=samples, problems=[])
    if not Subset(dataset, range(len(samples))).has_targets:
        raise DatasetError(
            f"No readable validation image of {dataset.path} has a labelled object or an answer. "
            "Name other images with --validation."
        )
    return dataset


def _select_shots(subset: Subset, recipe: Recipe, warn: WarningCallback) -> Sequence[int]:
    """Add images until each class has `shots` objects. An image keeps all of its labels."""
    dataset, shots = subset.dataset, recipe.shots or 0
    if dataset.task not in CLASS_TASKS:
        raise DatasetError(
            f"shots counts objects of each class, and {dataset.path} has no classes."
        )
    if not subset.has_targets:
        return subset.rows
    rows = subset.rows[: SURVEY_SIZE * shots] if dataset.is_generated else subset.rows
    order = random.Random(recipe.seed).sample(rows, len(rows))
    objects = {row: Counter(dataset[row].detections.label_ids.tolist()) for row in order}
    rows_by_label: dict[int, list[int]] = {}
    for row, labels in objects.items():
        for label in labels:
            rows_by_label.setdefault(label, []).append(row)
    selected: set[int] = set()
    object_counts: Counter[int] = Counter()
    for label in sorted(rows_by_label, key=lambda x: len(rows_by_label[x])):  # the rarest first
        for row in rows_by_label[label]:
            if object_counts[label] < shots and row not in selected:
                selected.add(row)
                object_counts.update(objects[row])
    low, high = min(object_counts.values()), max(object_counts.values())
    warn(f"Few-shot training on {len(selected):,} images, with {low} to {high} objects a class.")
    return sorted(selected)
