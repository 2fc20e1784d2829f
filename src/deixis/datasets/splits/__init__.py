"""Dataset splits: their names, the assignment of images to them, and a run's saved split."""

from deixis.datasets.splits.assignment import SplitAssignment, assign_splits, split_samples
from deixis.datasets.splits.grouping import SplitItem, compute_image_digest, group_items
from deixis.datasets.splits.names import (
    find_directory_split,
    find_split_lists,
    get_split_sort_key,
    match_split,
    parse_exact_split_name,
    parse_split_name,
    resolve_trainval,
)
from deixis.datasets.splits.saved import SavedSplit

__all__ = [
    "SavedSplit",
    "SplitAssignment",
    "SplitItem",
    "assign_splits",
    "compute_image_digest",
    "find_directory_split",
    "find_split_lists",
    "get_split_sort_key",
    "group_items",
    "match_split",
    "parse_exact_split_name",
    "parse_split_name",
    "resolve_trainval",
    "split_samples",
]
