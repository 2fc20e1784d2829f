"""Prompts, crops and the enlargement of masks."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import deixis
from deixis.core.errors import ImageError, PromptError
from deixis.predict.segmentation.geometry import Crop, select_crop, upscale_to_rle

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8))
RED, GREY = (200, 30, 30), (170, 180, 190)


def compute_iou(a, b):
    return (a & b).sum() / (a | b).sum()


@given(st.integers(0, 99), st.integers(1, 70), st.integers(1, 70), st.floats(-2, 2))
def test_run_lengths_equal_bilinear_interpolation(seed, width, height, mean):
    logits = np.random.default_rng(seed).normal(mean, 1, (12, 9)).astype(np.float32)
    left, top = seed % 3, seed % 2 * 5
    crop, size = Crop(left, top, left + width, top + height), (width + 2, height + top)
    expected = np.full(size[::-1], -1, np.float32)
    expected[top:, left : crop.right] = F.interpolate(
        torch.from_numpy(logits)[None, None], (height, width), mode="bilinear"
    )[0, 0].numpy()
    is_certain = abs(expected) > 1e-4
    actual = upscale_to_rle(logits, crop, size).decode()
    assert np.array_equal(actual[is_certain], expected[is_certain] > 0)


@given(st.integers(0, 9999))
def test_crop_contains_its_box(seed):
    generator = np.random.default_rng(seed)
    size = generator.integers(500, 12000, 2)
    extent = np.minimum(2 ** generator.uniform(0, 13, 2), size)
    start = generator.uniform(0, size - extent)
    crop = np.array(select_crop(np.r_[start, start + extent], tuple(size.tolist())))
    assert (crop[:2] >= 0).all() and (crop[2:] <= size).all()
    assert (crop[:2] <= start).all() and (crop[2:] >= start + extent).all()


@pytest.mark.parametrize("count", [0, 1, 19])
def test_one_mask_for_each_box_in_order(tiny_segmenter, count):
    boxes = np.array([[i, 2 * i, 50 + 3 * i, 60] for i in range(count)])
    detections = tiny_segmenter.segment(IMAGE, boxes=boxes)
    assert detections.masks.shape == (count, 90, 120)
    assert np.array_equal(detections.boxes, boxes.reshape(-1, 4))
    for index in range(count)[-2:]:
        alone = tiny_segmenter.segment(IMAGE, boxes=boxes[index])
        assert (alone.masks[0] != detections.masks[index]).mean() < 0.002


def test_300_masks_on_24_megapixels_stay_compressed(tiny_segmenter, encoded_crops):
    image, boxes = Image.new("RGB", (6000, 4000)), [[i, i, 5000, 3500] for i in range(300)]
    encoded = tiny_segmenter.encode(image)
    tiny_segmenter.segment(encoded, boxes=boxes[:1])
    tracemalloc.start()
    detections = tiny_segmenter.segment(encoded, boxes=boxes)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(detections.regions) == 300 and detections.regions[-1].decode().shape == (4000, 6000)
    assert peak_bytes < 300e6  # the decoded masks have 7.2e9 bytes


def test_reversed_corners_are_ordered(tiny_segmenter):
    detections = tiny_segmenter.segment(IMAGE, [[10, 20, 80, 70], [80, 70, 10, 20]])
    assert detections.boxes.tolist() == [[10, 20, 80, 70]] * 2
    assert np.array_equal(*detections.masks)


def test_clicks_give_one_mask_and_reuse_the_encoding(tiny_segmenter, encoded_crops):
    encoded, points = tiny_segmenter.encode(IMAGE), [(10 + 5 * i, 40) for i in range(10)]
    for count in range(1, 11):
        assert len(tiny_segmenter.segment(encoded, points=points[:count])) == 1
    with_box = tiny_segmenter.segment(encoded, [5, 5, 90, 80], points[:1], [(100, 10)])
    assert len(with_box) == 1 and len(encoded_crops) == 1
    assert not np.array_equal(with_box.masks, tiny_segmenter.segment(encoded, [5, 5, 90, 80]).masks)


def test_one_click_takes_the_best_candidate(tiny_segmenter):
    candidates = tiny_segmenter.propose_masks(IMAGE, [(30, 40), (90, 10)])
    assert candidates.scores.shape == (2, 3) and len(candidates.to_detections()) == 6
    expected = candidates.to_rle(1, candidates.scores[1].argmax()).decode()
    assert (tiny_segmenter.segment(IMAGE, points=(90, 10)).masks[0] != expected).mean() < 0.002


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "requires boxes or points"),
        ({"boxes": [[1, 2, 3]]}, r"boxes must have shape \[N, 4\], got \[1, 3\]"),
        ({"boxes": [[1, 2, 3, np.nan]]}, "boxes must be finite"),
        ({"boxes": "cat"}, "boxes must be numbers"),
        ({"points": [(130, 5)]}, r"120×90 image, got \(130, 5\)"),
        ({"points": [(1, 5)], "boxes": [[0, 0, 9, 9]] * 2}, "got 2 boxes"),
        ({"points": [], "negative_points": [(1, 5)]}, "requires points or a box"),
    ],
)
def test_invalid_prompts_are_rejected(tiny_segmenter, prompt, message):
    with pytest.raises(PromptError, match=message):
        tiny_segmenter.segment(IMAGE, **prompt)


def test_results_of_another_image_or_segmenter_are_rejected(tiny_segmenter, tiny_sam_directory):
    with pytest.raises(PromptError, match=r"size \(120, 90\)"):
        tiny_segmenter.segment(IMAGE.resize((9, 9)), tiny_segmenter.segment(IMAGE, [0, 0, 5, 5]))
    with pytest.raises(ImageError, match="another segmenter"):
        deixis.load(tiny_sam_directory).segment(tiny_segmenter.encode(IMAGE), [0, 0, 5, 5])


@pytest.fixture(scope="module")
def segmenter():
    return deixis.load("sam2.1-tiny")


def draw_object(size, shape, box, **options):
    """An image with one red shape, and the shape's mask."""
    mask = Image.new("1", size)
    getattr(ImageDraw.Draw(mask), shape)(box, fill=1, **options)
    image = Image.new("RGB", size, GREY)
    image.paste(RED, mask=mask)
    return image, np.array(mask), mask.getbbox()


@pytest.mark.network
@pytest.mark.parametrize(
    ("size", "shape", "box", "options", "min_iou"),
    [
        ((6000, 4000), "ellipse", (4100, 1300, 4119, 1319), {}, 0.85),
        ((6000, 4000), "line", (1000, 2000, 3000, 2100), {"width": 14}, 0.75),
        ((9000, 900), "ellipse", (7000, 300, 7400, 600), {}, 0.97),
    ],
    ids=["20-pixel object", "cable", "panorama"],
)
def test_mask_lies_on_the_object(segmenter, encoded_crops, size, shape, box, options, min_iou):
    image, expected, tight_box = draw_object(size, shape, box, **options)
    assert compute_iou(segmenter.segment(image, tight_box).masks[0], expected) > min_iou
    assert len(encoded_crops) == 1 and encoded_crops[0].size != size


@pytest.mark.network
def test_exif_orientation_is_applied(segmenter, tmp_path):
    image, expected, box = draw_object((300, 500), "ellipse", (30, 300, 150, 460))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert compute_iou(segmenter.segment(tmp_path / "a.jpg", box).masks[0], expected) > 0.97
