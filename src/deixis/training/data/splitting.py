"""Select the training and validation samples, so that no image is on both sides."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from deixis.core.errors import DatasetError
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.datasets.splits import SplitItem, group_items, parse_split_name, split_samples
from deixis.training.recipe import Recipe

WarningCallback = Callable[[str], object]

SURVEY_SIZE = 512  # samples that represent a generated dataset, which may have millions
_VALIDATION_FRACTION = 0.15
_MIN_IMAGES_TO_SPLIT = 8


@dataclass(frozen=True)
class Subset:
    dataset: Dataset
    rows: Sequence[int]

    @cached_property
    def survey(self) -> list[Sample]:
        """All samples, or the first `SURVEY_SIZE` of a generated dataset."""
        rows = self.rows[:SURVEY_SIZE] if self.dataset.is_generated else self.rows
        return [self.dataset[row] for row in rows]

    @cached_property
    def has_targets(self) -> bool:
        return any(len(x.detections) or x.answer is not None for x in self.survey)


def split_datasets(
    datasets: Sequence[Dataset],
    validation_datasets: Sequence[Dataset],
    recipe: Recipe,
    warn: WarningCallback,
    run_format: int,
) -> tuple[list[Subset], list[Subset]]:
    """Return one training subset for each dataset, and the validation subsets, if any."""
    training = [Subset(dataset, select_training_rows(dataset, warn)) for dataset in datasets]

    def remove_overlap(subset: Subset) -> Subset:
        # A run of format 1 resumes with the split that it started with.
        return subset if run_format == 1 else _remove_training_images(subset, training, warn)

    validation = []
    for dataset in validation_datasets:
        subset = Subset(dataset, _select_rows(dataset, "val") or range(len(dataset)))
        if not subset.has_targets:
            raise DatasetError(
                f"The validation dataset {dataset.path} has no labelled objects or answers."
            )
        validation.append(remove_overlap(subset))
    if validation := [subset for subset in validation if subset.has_targets]:
        return training, validation

    for index, dataset in enumerate(datasets):
        rows = _select_rows(dataset, "val") if len(dataset.splits) > 1 else []
        provided = remove_overlap(Subset(dataset, rows))
        if provided.has_targets and 2 * len(provided.rows) >= len(rows):
            validation.append(provided)
            continue
        pool = Subset(dataset, sorted({*training[index].rows, *rows})) if rows else training[index]
        training[index] = pool
        if not pool.has_targets:  # background images
            continue
        training[index], held_out = _hold_out_images(pool, recipe, warn, run_format)
        for other_index, other in enumerate(training if run_format > 1 else []):
            if other_index != index and other.dataset.is_generated:
                held_out = _remove_training_images(held_out, [other], warn)
            elif other_index != index:
                training[other_index] = _remove_related_images(other, [held_out])
        validation.append(held_out)
    return training, [subset for subset in validation if subset.has_targets]


def _select_rows(dataset: Dataset, *split_kinds: str | None) -> list[int]:
    if dataset.is_generated:
        return []
    kinds = {
        name: "val" if parse_split_name(name) == "minival" else parse_split_name(name)
        for name in dataset.splits
    }
    return [
        row
        for row, sample in enumerate(dataset)
        if kinds.get(sample.split or "") in split_kinds and sample.image is not None
    ]


def select_training_rows(dataset: Dataset, warn: WarningCallback) -> Sequence[int]:
    if dataset.is_generated:
        return range(len(dataset))
    present_rows = [row for row, sample in enumerate(dataset) if sample.image is not None]
    if not present_rows:
        dataset[0].require_image()
    if missing_count := len(dataset) - len(present_rows):
        warn(f"Samples of {dataset.path} skipped because the image is missing: {missing_count:,}.")
    rows = _select_rows(dataset, "train", "trainval", None)
    if not rows and len(dataset.splits) == 1:
        rows = _select_rows(dataset, "val")
    if not rows:
        raise DatasetError(
            f"{dataset.path} has no training split. To train on another, name it with --split: "
            f"{', '.join(dataset.splits)}."
        )
    return rows


def _remove_related_images(subset: Subset, others: Sequence[Subset]) -> Subset:
    """Drop the samples whose image, a duplicate of it, or a frame of its video is in `others`."""
    if not subset.rows:
        return subset
    other_images = {x.image_key: x for other in others for x in other.survey}
    images = {x.image_key: x for x in subset.survey if x.image_key not in other_images}
    samples = [*other_images.values(), *images.values()]
    unrelated_keys = {
        samples[index].image_key
        for group in group_items([SplitItem(x.name, x.image) for x in samples])
        if min(group) >= len(other_images)
        for index in group
    }
    keep_mask = [sample.image_key in unrelated_keys for sample in subset.survey]
    if all(keep_mask):
        return subset
    return replace(
        subset, rows=[x for x, keep in zip(subset.rows, keep_mask, strict=False) if keep]
    )


def _remove_training_images(
    subset: Subset, training: Sequence[Subset], warn: WarningCallback
) -> Subset:
    remaining = _remove_related_images(subset, training)
    if removed_count := len(subset.survey) - len(remaining.survey):
        warn(
            f"{removed_count:,} of {len(subset.survey):,} validation samples of "
            f"{subset.dataset.path} are training images, duplicates of them or frames of the same "
            "video. They are not used for validation."
        )
    return remaining


def _hold_out_images(
    pool: Subset, recipe: Recipe, warn: WarningCallback, run_format: int
) -> tuple[Subset, Subset]:
    dataset, rows = pool.dataset, pool.rows
    image_count = len(rows) if dataset.is_generated else len({x.name for x in pool.survey})
    if image_count < _MIN_IMAGES_TO_SPLIT:
        return pool, Subset(dataset, [])
    count = min(max(2, round(_VALIDATION_FRACTION * image_count)), recipe.max_validation_samples)
    if dataset.is_generated:
        training, held_out = Subset(dataset, rows[:-count]), Subset(dataset, rows[-count:])
    else:
        if run_format == 1:
            splits = _split_by_name_hash(pool.survey, count, recipe.seed)
        else:
            ratios = {"train": image_count - count, "val": count}
            splits, warnings = split_samples(pool.survey, ratios, seed=recipe.seed)
            for warning in warnings:
                warn(warning)
        training, held_out = (
            Subset(dataset, [row for row, x in zip(rows, splits, strict=True) if x == split])
            for split in ("train", "val")
        )
        count = len({sample.name for sample in held_out.survey})
    warn(f"{dataset.path}: {count:,} of {image_count:,} images are held out for validation.")
    return training, held_out


def _split_by_name_hash(samples: Sequence[Sample], count: int, seed: int) -> list[str]:
    """The split of run format 1, which stored only its seed."""
    ranks = {x.name: hashlib.sha256(ascii((seed, x.name)).encode()).digest() for x in samples}
    held_out = set(sorted(ranks, key=ranks.__getitem__)[:count])
    return ["val" if sample.name in held_out else "train" for sample in samples]
