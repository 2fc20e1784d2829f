from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.core.detections import Detections
from deixis.core.errors import DatasetError
from deixis.core.masks import Rle
from deixis.core.sample import Category, Sample
from deixis.datasets import Dataset
from deixis.datasets.operations import merge_datasets, rename_classes, select_classes, split_dataset

class_names = st.sampled_from("abcde")


def create_dataset(classes, labels_by_image, seed=0, format="coco", regions=None, **fields):
    """Category ids are 10, 20, ... Each (seed, index) has a distinct image."""
    samples = []
    for index, labels in enumerate(labels_by_image):
        boxes = np.float32([[row, 0, row + 2, 2] for row in range(len(labels))]).reshape(-1, 4)
        label_ids = np.array([classes.index(label) for label in labels], np.int64)
        detections = Detections(boxes, list(labels), label_ids, (16, 16), regions=regions)
        pixels = np.random.default_rng([seed, index]).integers(256, size=(16, 16, 3), dtype="u1")
        samples.append(Sample(pixels, detections, f"{chr(97 + index)}.png", index, **fields))
    categories = [Category(10 * number, name) for number, name in enumerate(classes, 1)]
    return Dataset(Path("dataset"), format, "detect", categories, samples, [])


def list_labels(dataset):
    for sample in dataset:
        detections = sample.detections
        assert [dataset.class_names[i] for i in detections.label_ids] == list(detections.labels)
    return ["".join(sample.detections.labels) for sample in dataset]


@given(
    st.lists(st.lists(class_names, max_size=5).map("".join), max_size=4),
    st.dictionaries(class_names, st.sampled_from("abcxy")),
    st.lists(class_names, min_size=1, unique=True),
)
def test_class_operations_match_string_operations(labels, new_names, selected):
    dataset = create_dataset("abcde", labels)
    renamed = rename_classes(dataset, new_names)
    assert list_labels(renamed) == [text.translate(str.maketrans(new_names)) for text in labels]
    assert sorted(renamed.class_names) == sorted({new_names.get(x, x) for x in "abcde"})
    assert {x for x in dataset.categories if x.name not in new_names} <= set(renamed.categories)
    subset = select_classes(dataset, selected)
    assert list_labels(subset) == ["".join(x for x in text if x in selected) for text in labels]
    assert subset.class_names == selected and set(subset.categories) <= set(dataset.categories)
    assert list_labels(dataset) == labels


def test_merged_federated_class_is_verified_only_if_all_members_are():
    dataset = create_dataset("abcdef", ["a"], format="lvis", absent=frozenset({2, 3, 4}))
    [sample] = rename_classes(dataset, {"b": "a", "d": "c", "f": "e"})
    assert (sample.incomplete, sample.absent) == ({0}, {1})


def test_merge_datasets_matches_classes_by_name():
    first = create_dataset("ab", ["ab", "b"], split="val")
    merged = merge_datasets([first, create_dataset("cb", ["bc"], seed=1)])
    assert merged.categories == [Category(10, "a"), Category(20, "b"), Category(21, "c")]
    assert list_labels(merged) == ["ab", "b", "bc"]
    assert [(x.image_id, x.name, x.split) for x in merged] == [
        (0, "a.png", "val"),
        (1, "b.png", "val"),
        (2, "2/a.png", "train"),
    ]
    assert "lacks the classes 'c'" in merged.problems[0].cause
    with pytest.raises(DatasetError, match="same task"):
        merge_datasets([first, Dataset(Path("refer"), "odvg", "refer", [], [], [])])


def test_merge_datasets_combines_objects_of_a_shared_image():
    mask = Rle.encode(np.eye(16, dtype=bool))
    masked = create_dataset("ac", ["ac"], regions=[mask, mask])
    merged = merge_datasets([create_dataset("ab", ["ab"]), masked])
    assert list_labels(merged) == ["abc"]
    assert merged[0].detections.columns["has_mask"].tolist() == [False, False, True]
    assert merged[0].detections.masks.sum(axis=(1, 2)).tolist() == [4, 4, 16]


def test_split_dataset_is_seeded_and_preserves_unnamed_splits():
    test_split = create_dataset("a", ["a"] * 3, seed=1, split="test")
    dataset = merge_datasets([create_dataset("a", ["a"] * 20), test_split])
    first, repeated, reseeded = (
        [sample.split for sample in split_dataset(dataset, {"train": 3, "valid": 1}, seed=seed)]
        for seed in (0, 0, 1)
    )
    assert Counter(first[:20]) == {"train": 15, "val": 5} and first[20:] == ["test"] * 3
    assert first == repeated != reseeded
