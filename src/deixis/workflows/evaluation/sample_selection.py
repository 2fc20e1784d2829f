"""Which samples to score: a validation split, without the images that a model was trained on."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deixis.core.errors import DatasetError, DeixisError
from deixis.datasets import Dataset
from deixis.datasets.splits import SavedSplit
from deixis.workflows.evaluation.job import list_supported_tasks

_RUN_FILE = "run.json"


def select_samples(
    dataset: Dataset, models: Sequence[object], split: str | None, include_training_images: bool
) -> tuple[Dataset, list[str]]:
    """The samples to score, and notes on the choice. A `split` has been applied to `dataset`."""
    saved_split, runs_without_split = _read_saved_splits(models)
    is_filtered = saved_split is not None and not split and not include_training_images
    if saved_split and is_filtered and "val" not in dataset.splits:
        roles = saved_split.find_splits(dataset.samples, dataset.path)
        held_out = _filter_samples(dataset, [role == "val" for role in roles])
        if "train" in roles and list_supported_tasks(held_out):
            return held_out, [
                f"Scored only the samples that training held out: {len(held_out):,} of "
                f"{len(dataset):,}. --include-training-images ignores the run's saved split."
            ]
    dataset = dataset if split else _select_default_split(dataset)
    notes = []
    if runs_without_split and all(name.startswith("train") for name in dataset.splits):
        notes.append(
            f"The run of {runs_without_split[0]} saved no split. If it was trained on this "
            "dataset, these scores include training images and are too high."
        )
    roles = saved_split.find_splits(dataset.samples, dataset.path) if saved_split else []
    if "train" not in roles:
        return dataset, notes
    counts = f"{roles.count('train'):,} of {len(dataset):,}"
    unseen = _filter_samples(dataset, [role != "train" for role in roles])
    if is_filtered and list_supported_tasks(unseen):
        return unseen, [*notes, f"Samples skipped because they show training images: {counts}."]
    return dataset, [*notes, f"These scores are too high: {counts} samples show training images."]


def _select_default_split(dataset: Dataset) -> Dataset:
    """The validation split, else the only one that is not for training, else the only one."""
    splits = dataset.splits
    if len(splits) < 2 and (not splits or all(sample.split for sample in dataset)):
        return dataset
    held_out = [name for name in splits if not name.startswith("train")]
    if "val" not in splits and len(held_out) > 1:
        raise DatasetError(f"Choose one split of {dataset.path} with --split: {', '.join(splits)}.")
    return dataset.subset("val" if "val" in splits else (held_out or splits)[0])


def _read_saved_splits(models: Sequence[object]) -> tuple[SavedSplit | None, list[str]]:
    """The union of the models' splits, and the models whose run predates `split.json`."""
    union, runs_without_split = SavedSplit(), []
    for model in models:
        name = _get_model_name(model)
        # A loaded model keeps its split, wherever its directory is now.
        if data := getattr(getattr(model, "checkpoint", None), "split_json", None):
            union.merge_split(SavedSplit.parse(data, name) or SavedSplit())
            continue
        path = Path(name).expanduser().absolute()
        if not name or not os.path.exists(path):  # noqa: PTH110  # Path raises on long names
            continue
        directory = (path if path.is_dir() else path.parent).resolve()
        is_in_run = any((x / _RUN_FILE).is_file() for x in (directory, directory.parent))
        saved = SavedSplit.read(directory) or (is_in_run and SavedSplit.read(directory.parent))
        if saved:
            union.merge_split(saved)
        elif is_in_run:
            runs_without_split.append(name)
    return (None if union == SavedSplit() else union), runs_without_split


def _get_model_name(model: object) -> str:
    name = (
        os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name", None)
    )
    if not isinstance(name, str):
        raise DeixisError(
            f"model must be a name, a path or a Model, got {type(model).__name__}. "
            "Pass Detections as predictions=."
        )
    return name


def _filter_samples(dataset: Dataset, keep_mask: list[bool]) -> Dataset:
    samples = [sample for sample, keep in zip(dataset, keep_mask, strict=True) if keep]
    return replace(dataset, samples=samples)
