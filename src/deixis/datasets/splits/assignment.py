"""The one function that assigns images to splits, for `train`, `label` and `convert`."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deixis.core.errors import DatasetError
from deixis.core.sample import Sample
from deixis.datasets.splits.grouping import SplitItem, find_related_items, merge_groups

DEFAULT_RATIOS = {"train": 0.85, "val": 0.15}
_MIN_GROUPS_TO_STRATIFY = 3  # a rarer class is held out only by chance


class SplitAssignment(NamedTuple):
    splits: list[str]  # one name for each input, in input order
    warnings: list[str]


@dataclass(eq=False, slots=True)
class _Group:
    indices: list[int]
    classes: frozenset[Hashable]
    split: str | None


def assign_splits(
    items: Sequence[SplitItem],
    ratios: Mapping[str, float] = DEFAULT_RATIOS,
    *,
    seed: int = 0,
    cut_videos: bool = True,
) -> SplitAssignment:
    """Assign each image to a split, in time linear in their number, apart from one sort.

    These rules take precedence over `ratios`, in this order:

    1. An item that has a `split` keeps it.
    2. Duplicates and the frames of one video stay in one split.
    3. Every class keeps an image in the training split: "train", or else the first of `ratios`.
    4. Every other split has objects, unless the whole input has none.

    If rule 2 leaves nothing to hold out, `cut_videos` holds out the end of each video. A split
    that cannot meet rule 4 stays empty. Both cases give a warning.
    """
    total = sum(ratios.values())
    if not 0 < total < math.inf or min(ratios.values()) < 0:
        raise DatasetError(f"split ratios must be >= 0 with a positive sum, got {dict(ratios)}")
    fractions = {name: ratio / total for name, ratio in ratios.items() if ratio}
    training = "train" if "train" in fractions else next(iter(fractions))
    del fractions[training]
    duplicates, videos = find_related_items(items)
    splits = _assign_groups(items, duplicates + videos, training, fractions, seed)
    warnings = []
    if cut_videos and videos and not fractions.keys() <= set(splits):
        segments, beginnings = [], []
        for frames in videos:
            end = len(frames)
            for fraction in fractions.values():
                start = max(1, end - max(1, round(fraction * len(frames))))
                segments.append(frames[start:end])
                end = start
            beginnings.append(frames[:end])
        related = duplicates + segments + beginnings
        cut = _assign_groups(items, related, training, fractions, seed, [x[0] for x in beginnings])
        if len(set(cut)) > len(set(splits)):
            splits = cut
            warnings.append(
                "The images are frames of too few videos to hold out a whole one, so the last "
                "frames are held out. They resemble the training frames: scores will be too high."
            )
    warnings += [
        f"The {name} split is empty: no image can be held out without separating duplicates or "
        "video frames, or removing a class from training."
        for name in fractions
        if name not in splits
    ]
    return SplitAssignment(splits, warnings)


def split_samples(
    samples: Iterable[Sample], ratios: Mapping[str, float] = DEFAULT_RATIOS, *, seed: int = 0
) -> SplitAssignment:
    """`assign_splits` for samples, ignoring their `split`. An image's captions stay together."""
    items: dict[Hashable, SplitItem] = {}
    keys = []
    for sample in samples:
        keys.append(key := sample.image_key)
        classes = frozenset[Hashable](sample.detections.label_ids.tolist())
        if sample.caption is not None:  # phrases are no classes, so all targets count as one
            classes = frozenset([None] if classes or sample.answer is not None else [])
        if key in items:
            classes |= items[key].classes
        items[key] = SplitItem(sample.name, sample.image, classes)
    splits, warnings = assign_splits(list(items.values()), ratios, seed=seed)
    split_by_key = dict(zip(items, splits, strict=True))
    return SplitAssignment([split_by_key[key] for key in keys], warnings)


def _assign_groups(
    items: Sequence[SplitItem],
    related: list[list[int]],
    training: str,
    fractions: Mapping[str, float],
    seed: int,
    training_indices: Iterable[int] = (),
) -> list[str]:
    def compute_rank(group: _Group) -> bytes:
        name = min(items[index].name for index in group.indices)
        return hashlib.sha256(ascii((seed, name)).encode()).digest()

    groups, reserved = [], set(training_indices)
    for indices in merge_groups(len(items), related):
        fixed = {items[index].split for index in indices} - {None}
        is_training = training in fixed or not reserved.isdisjoint(indices)
        classes = frozenset[Hashable]().union(*(items[index].classes for index in indices))
        split = training if is_training else min(fixed, key=str, default=None)
        groups.append(_Group(indices, classes, split))
    groups.sort(key=compute_rank)
    training_counts = Counter(
        label for group in groups if group.split in (None, training) for label in group.classes
    )
    for name, fraction in fractions.items():
        _hold_out_groups(groups, training_counts, name, max(1, round(fraction * len(items))))
    split_by_index = {index: group.split or training for group in groups for index in group.indices}
    return [item.split or split_by_index[index] for index, item in enumerate(items)]


def _hold_out_groups(
    groups: list[_Group], training_counts: Counter[Hashable], split: str, target_size: int
) -> None:
    """Move unassigned groups to `split`. `training_counts` has the groups left for each class."""
    members = [group for group in groups if group.split == split]
    size = sum(len(group.indices) for group in members)
    covered = {label for group in members for label in group.classes}
    candidates = [group for group in groups if group.split is None]
    free_count = len(candidates)

    def is_available(group: _Group) -> bool:
        if not training_counts:  # background images only
            return group.split is None and (free_count > 1 or len(candidates) < len(groups))
        return group.split is None and all(training_counts[label] > 1 for label in group.classes)

    def is_within_target(group: _Group) -> bool:
        return len(group.indices) < 2 * (target_size - size) and is_available(group)

    def hold_out(group: _Group | None) -> None:
        nonlocal size, free_count
        if group is not None:
            group.split = split
            size, free_count = size + len(group.indices), free_count - 1
            covered.update(group.classes)
            training_counts.subtract(group.classes)

    groups_by_class = defaultdict(list)
    for group in candidates:
        for label in group.classes:
            groups_by_class[label].append(group)
    for label in sorted(groups_by_class, key=lambda x: (training_counts[x], str(x))):
        if label not in covered and training_counts[label] >= _MIN_GROUPS_TO_STRATIFY:
            hold_out(next(filter(is_within_target, groups_by_class[label]), None))
    if not covered and (training_counts or not size):
        eligible = (x for x in candidates if (x.classes or not training_counts) and is_available(x))
        hold_out(min(eligible, key=lambda x: abs(len(x.indices) - target_size), default=None))
    if covered or not training_counts:
        for group in filter(is_within_target, candidates):
            hold_out(group)
