import io
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from deixis import open_dataset
from deixis.core.errors import DatasetError
from deixis.datasets.splits import SavedSplit, SplitItem, assign_splits, group_items, split_samples
from deixis.media.provenance import VIDEO_FRAME_TAG, save_tagged_image


def create_pixels(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return np.asarray(Image.fromarray(noise).resize((160, 120), Image.Resampling.BICUBIC))


def encode_jpeg(pixels, size, quality):
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize(size).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def create_random_items(seed):
    generator = random.Random(seed)
    return [
        SplitItem(
            f"photo-{seed}-{index}x.jpg",
            classes=frozenset(generator.sample(range(12), generator.choice([0, 0, 1, 1, 2]))),
            video=generator.choice([None, None, generator.randrange(6)]),
        )
        for index in range(generator.randrange(1, 80))
    ]


def collect_classes(items, splits, name):
    pairs = zip(items, splits, strict=True)
    return {label for item, split in pairs if split == name for label in item.classes}


@pytest.mark.parametrize("seed", range(60))
def test_assignment_keeps_videos_together_and_classes_in_training(seed):
    items = create_random_items(seed)
    ratios = {"train": 7, "val": 2, "test": 1}
    splits, warnings = assign_splits(items, ratios, seed=seed, cut_videos=False)
    for video in range(6):
        assert len({s for s, item in zip(splits, items, strict=True) if item.video == video}) <= 1
    all_classes = set().union(*(item.classes for item in items))
    assert collect_classes(items, splits, "train") == all_classes
    for name in ("val", "test"):
        if name not in splits:
            assert any(f"The {name} split is empty" in warning for warning in warnings)
        elif all_classes:
            assert collect_classes(items, splits, name)
    assert assign_splits(items[::-1], ratios, seed=seed, cut_videos=False)[0] == splits[::-1]


def test_assignment_follows_ratios_and_depends_on_seed():
    items = [SplitItem(f"{index}.jpg", classes=frozenset([index % 5])) for index in range(200)]
    splits, warnings = assign_splits(items, {"train": 80, "val": 15, "test": 5})
    assert [splits.count(name) for name in ("train", "val", "test")] == [160, 30, 10]
    assert collect_classes(items, splits, "test") == set(range(5)) and not warnings
    assert assign_splits(items, seed=1).splits != assign_splits(items, seed=2).splits


def test_earlier_assignments_stay_fixed_as_images_are_added():
    items = []
    for index in range(60):
        items.append(SplitItem(f"{index}.jpg", classes=frozenset([index % 3])))
        splits = assign_splits(items).splits
        assert splits[:-1] == [item.split for item in items[:-1]]
        items[-1] = replace(items[-1], split=splits[-1])
    assert splits.count("val") == 9


def test_background_only_input_is_split_by_ratio():
    assert assign_splits([SplitItem(f"{n}.jpg") for n in range(20)]).splits.count("val") == 3
    assert assign_splits([SplitItem("only.jpg")]).splits == ["train"]


def test_single_video_holds_out_last_frames_with_warning():
    items = [SplitItem(f"clip_{index:06}.jpg", classes=frozenset([0])) for index in range(20)]
    splits, warnings = assign_splits(items)
    assert splits == ["train"] * 17 + ["val"] * 3 and "too few videos" in warnings[0]


def test_grouping_finds_copies_and_frames_but_not_numbered_photos():
    items = [SplitItem(f"IMG_{index:06}.png", create_pixels(index)) for index in range(10)]
    items += [
        SplitItem("copy.png", create_pixels(0)),
        SplitItem("small.jpg", encode_jpeg(create_pixels(1), (120, 90), 85)),
        *(SplitItem(f"walk{n}.png", np.roll(create_pixels(20), 2 * n, 1)) for n in range(3)),
        *(SplitItem(f"train/a_MOV-{n}_jpg.rf.{n}f.jpg", create_pixels(30 + n)) for n in range(2)),
        *(SplitItem(f"b_jpg.rf.{n}f.jpg", create_pixels(40 + n)) for n in range(2)),
    ]
    groups = [group for group in group_items(items) if len(group) > 1]
    assert groups == [[0, 10], [1, 11], [12, 13, 14], [15, 16], [17, 18]]


def test_tagged_frames_are_grouped_however_they_differ(tmp_path):
    paths = [tmp_path / f"clip_{index:06}.jpg" for index in range(3)]
    for index, path in enumerate(paths):
        save_tagged_image(Image.fromarray(create_pixels(index)), path, VIDEO_FRAME_TAG)
    assert group_items([SplitItem(path.name, path) for path in paths]) == [[0, 1, 2]]


def test_captions_of_one_image_stay_together():
    sample = open_dataset("scenes:refer?count=1")[0]
    samples = [
        replace(sample, name=f"{n % 10}.png", image=create_pixels(n % 10)) for n in range(30)
    ]
    splits = split_samples(samples).splits
    assert splits == splits[:10] * 3 and splits.count("val") == 6


@pytest.mark.parametrize("ratios", [{}, {"train": 0}, {"train": 2, "val": -1}, {"val": np.nan}])
def test_invalid_ratios_raise_error(ratios):
    with pytest.raises(DatasetError, match="split ratios must be >= 0"):
        assign_splits([], ratios)


def test_saved_split_recognizes_renamed_images(tmp_path):
    samples = list(open_dataset("scenes:detect?count=3"))
    saved = SavedSplit()
    saved.add_samples("train", samples[:1])
    saved.add_samples("val", samples[:2])
    saved.add_generated("scenes:detect?seed=4&count=90", 2)
    saved.write(tmp_path)
    assert samples[0].name not in (tmp_path / "split.json").read_text()
    renamed = [replace(sample, name=f"new{index}.png") for index, sample in enumerate(samples)]
    saved = SavedSplit.read(tmp_path)
    assert saved.find_splits(renamed) == ["train", "val", None]
    assert saved.find_splits(renamed, "scenes:detect?count=3&seed=4") == ["train", "train", None]
