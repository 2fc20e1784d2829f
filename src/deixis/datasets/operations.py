"""Operations that return a new dataset: select, rename and merge classes; merge; split.

Warnings are appended to the result's `problems`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import count

import numpy as np

from deixis.core.arguments import diagnose_arguments
from deixis.core.detections import Detections
from deixis.core.errors import DatasetError
from deixis.core.masks import Polygons, Region
from deixis.core.sample import Category, Sample
from deixis.datasets.dataset import Dataset, Problem
from deixis.datasets.files import normalize_class_name
from deixis.datasets.splits import compute_image_digest, parse_exact_split_name, split_samples
from deixis.datasets.write_context import get_flag_column

_CLASS_TASKS = {"detect", "segment", "panoptic"}


@diagnose_arguments
def select_classes(dataset: Dataset, names: Iterable[str]) -> Dataset:
    """Only the classes `names`, in that order and with their ids. Every image is retained."""
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not names:
        raise DatasetError("classes must contain at least one name, got none")
    indices = [index for group in _find_classes(dataset, names) for index in group]
    categories = [dataset.categories[index] for index in indices]
    return _map_classes(dataset, categories, {old: new for new, old in enumerate(indices)})


@diagnose_arguments
def rename_classes(dataset: Dataset, new_names: Mapping[str, str]) -> Dataset:
    """Rename by `{old: new}`, all at once. Classes that end with one name are merged.

    A merged class has the id of the member that already had the name, else of its first member.
    """
    names = dataset.class_names
    for indices, name in zip(_find_classes(dataset, new_names), new_names.values(), strict=True):
        if not (isinstance(name, str) and name.strip()):
            raise DatasetError(f"a new class name must be a non-empty string, got {name!r}")
        for index in indices:
            names[index] = normalize_class_name(name)
    owners: dict[str, int] = {}
    for index in sorted(range(len(names)), key=lambda i: names[i] != dataset.categories[i].name):
        owners.setdefault(names[index], index)
    categories = [replace(dataset.categories[i], name=names[i]) for i in sorted(owners.values())]
    new_indices = {category.name: index for index, category in enumerate(categories)}
    return _map_classes(dataset, categories, dict(enumerate(map(new_indices.__getitem__, names))))


@diagnose_arguments
def merge_datasets(datasets: Iterable[Dataset]) -> Dataset:
    """One dataset, whose classes are matched by name. Ids are retained unless they collide.

    An image that several class datasets contain appears once, with all its objects.
    """
    datasets = [dataset.materialize_samples() for dataset in datasets]
    if len(datasets) == 1:
        return datasets[0]
    tasks = {dataset.task for dataset in datasets}
    if not tasks or (len(tasks) > 1 and not tasks <= _CLASS_TASKS):
        raise DatasetError(f"datasets must be one or more of the same task, got {sorted(tasks)}")
    categories = _merge_categories(datasets)
    indices = {category.name: index for index, category in enumerate(categories)}
    is_federated = any(dataset.is_federated for dataset in datasets)
    has_splits = any(dataset.splits for dataset in datasets)
    problems = [problem for dataset in datasets for problem in dataset.problems]
    sample_groups = []
    for dataset in datasets:
        mapping = {old: indices[name] for old, name in enumerate(dataset.class_names)}
        samples = list(_map_classes(dataset, categories, mapping) if categories else dataset)
        causes = []
        if is_federated and not dataset.is_federated:  # its own classes are labelled exhaustively
            declared = frozenset(mapping.values())
            samples = [
                replace(x, absent=declared - {*x.detections.label_ids.tolist()}) for x in samples
            ]
        elif not is_federated and (missing := sorted(indices.keys() - set(dataset.class_names))):
            listed = ", ".join(map(repr, missing[:5])) + ", ..." * (len(missing) > 5)
            causes.append(f"it lacks the classes {listed}, so such objects in it are unlabelled")
        if has_splits and any(sample.split is None for sample in samples):
            samples = [replace(sample, split=sample.split or "train") for sample in samples]
            causes.append("its images without a split were added to train")
        problems += [Problem(dataset.path, cause, is_error=False) for cause in causes]
        sample_groups.append(samples)
    format = "lvis" if is_federated else "+".join(dict.fromkeys(x.format for x in datasets))
    task = tasks.pop() if len(tasks) == 1 else "detect"
    samples = _merge_samples(sample_groups)
    return Dataset(datasets[0].path, format, task, categories, samples, problems)


@diagnose_arguments
def split_dataset(dataset: Dataset, ratios: Mapping[str, float], *, seed: int = 0) -> Dataset:
    """Divide the images by `ratios`, such as `{"train": 0.8, "val": 0.2}`.

    Duplicates and the frames of a video stay in one split. An existing split that `ratios` does not
    name, such as `test`, is unchanged.
    """
    if not isinstance(ratios, Mapping):
        raise DatasetError(f"ratios must map split names to numbers, got {ratios!r}")
    ratios = {parse_exact_split_name(name) or name: ratio for name, ratio in ratios.items()}
    dataset = dataset.materialize_samples()
    pool = [sample for sample in dataset if sample.split is None or sample.split in ratios]
    if not pool:
        raise DatasetError(f"ratios must name one of the splits {dataset.splits}, got {[*ratios]}")
    splits, warnings = split_samples(pool, ratios, seed=seed)
    split_by_sample = dict(zip(pool, splits, strict=True))
    samples = [replace(x, split=split_by_sample.get(x, x.split)) for x in dataset]
    problems = [*dataset.problems, *(Problem(dataset.path, text, False) for text in warnings)]
    return Dataset(
        dataset.path, dataset.format, dataset.task, dataset.categories, samples, problems
    )


def _find_classes(dataset: Dataset, names: Iterable[str]) -> list[list[int]]:
    """The category indices of each name."""
    if dataset.task not in _CLASS_TASKS:
        raise DatasetError(f"{dataset.path} has captions and no classes (task {dataset.task}).")
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(dataset.class_names):
        indices.setdefault(name, []).append(index)
    names = [normalize_class_name(name) if str(name).strip() else name for name in names]
    for name in names:
        if name not in indices:
            closest = ", ".join(map(repr, get_close_matches(name, list(indices), 5, cutoff=0)))
            raise DatasetError(f"{dataset.path} has no class {name!r}. The closest: {closest}.")
    return [indices[name] for name in names]


def _map_classes(dataset: Dataset, categories: list[Category], mapping: dict[int, int]) -> Dataset:
    """`mapping` gives new category indices by old ones. Objects of other classes are removed."""
    lookup = np.array([mapping.get(old, -1) for old in range(len(dataset.categories))], np.int64)
    member_counts = Counter(mapping.values())

    def map_sample(sample: Sample) -> Sample:
        retained = sample.detections[np.flatnonzero(lookup[sample.detections.label_ids] >= 0)]
        label_ids = lookup[retained.label_ids]
        labels = [categories[index].name for index in label_ids]
        # A merged class is absent, or exhaustively labelled, only if each of its members is.
        absent = Counter(mapping[old] for old in sample.absent if old in mapping)
        verified = absent + Counter(lookup[np.unique(retained.label_ids)].tolist())
        incomplete = {mapping[old] for old in sample.incomplete if old in mapping}
        if dataset.is_federated:
            incomplete |= {i for i in label_ids.tolist() if verified[i] < member_counts[i]}
        return replace(
            sample,
            detections=replace(retained, label_ids=label_ids, labels=labels),
            absent=frozenset(index for index in absent if absent[index] == member_counts[index]),
            incomplete=frozenset(incomplete),
        )

    samples = list(map(map_sample, dataset.materialize_samples()))
    return Dataset(
        dataset.path, dataset.format, dataset.task, categories, samples, dataset.problems
    )


def _merge_categories(datasets: Sequence[Dataset]) -> list[Category]:
    by_name: dict[str, Category] = {}
    used_ids: set[object] = set()
    for category in (category for dataset in datasets for category in dataset.categories):
        if category.name not in by_name:
            if category.id in used_ids:
                max_id = max((key for key in used_ids if isinstance(key, int)), default=0)
                category = replace(category, id=max_id + 1)
            by_name[category.name] = category
            used_ids.add(category.id)
    return list(by_name.values())


def _merge_samples(sample_groups: list[list[Sample]]) -> list[Sample]:
    """Concatenates the groups. Colliding image ids and names of later groups are replaced."""
    all_ids = (sample.image_id for group in sample_groups for sample in group)
    free_ids = count(1 + max((key for key in all_ids if isinstance(key, int)), default=0))
    merged: list[Sample] = []
    index_by_digest: dict[str | None, int] = {}
    for number, samples in enumerate(sample_groups, 1):
        used_ids, used_names = {x.image_id for x in merged}, {x.name for x in merged}
        colliding_ids = dict.fromkeys(x.image_id for x in samples if x.image_id in used_ids)
        new_ids = dict(zip(colliding_ids, free_ids, strict=False))
        new_digests = {}
        for sample in samples:
            digest = compute_image_digest(sample.image) if sample.caption is None else None
            if digest and digest in index_by_digest:
                index = index_by_digest[digest]
                merged[index] = _combine_samples(merged[index], sample)
                continue
            new_digests[digest] = len(merged)
            name = f"{number}/{sample.name}" if sample.name in used_names else sample.name
            image_id = new_ids.get(sample.image_id, sample.image_id)
            merged.append(replace(sample, name=name, image_id=image_id))
        index_by_digest |= new_digests
    return merged


def _combine_samples(first: Sample, second: Sample) -> Sample:
    """`first`, with the objects of `second` that it lacks."""

    def get_keys(detections: Detections) -> Iterable[tuple[object, ...]]:
        return map(tuple, np.column_stack([detections.label_ids, detections.boxes.round(1)]))

    existing_keys = set(get_keys(first.detections))
    rows = np.flatnonzero([key not in existing_keys for key in get_keys(second.detections)])
    parts = first.detections, second.detections[rows]
    templates = (parts[0].columns | parts[1].columns).items()
    has_masks = any(part.regions for part in parts)

    def fill_missing_fields(part: Detections) -> Detections:
        zeros = {name: np.zeros_like(x, shape=(len(part), *x.shape[1:])) for name, x in templates}
        columns, regions = zeros | part.columns, None
        if has_masks:
            columns["has_mask"] = get_flag_column(part, "has_mask", bool(part.regions))
            regions = part.regions or _convert_boxes(part)
        size = first.detections.image_size
        return replace(part, image_size=size, scores=None, regions=regions, columns=columns)

    detections = Detections.concatenate(map(fill_missing_fields, parts))
    absent = (first.absent | second.absent) - {*detections.label_ids.tolist()}
    incomplete = first.incomplete | second.incomplete
    return replace(first, detections=detections, absent=absent, incomplete=incomplete)


def _convert_boxes(detections: Detections) -> list[Region]:
    width, height = detections.image_size
    corners = detections.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].clip(0, max(width, height))
    return [Polygons(height, width, [points.astype(np.float64)]) for points in corners]
