from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import DetrImageProcessorPil

from deixis.predict.postprocessing.segments import decode_instance_masks, decode_panoptic_segments
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from tests import tiny

PHOTO = tiny.photo(144, 96)


def compute_raw_masks(model):
    out = model.raw(normalize_pixels([preprocess_image(PHOTO, 96)], model.checkpoint.card))
    order = torch.tensor(out.logits[0]).softmax(-1)[:, :-1].amax(1).argsort(descending=True)
    return F.interpolate(torch.tensor(out.masks)[:, order], (96, 144), mode="bilinear")[0]


def test_masks_are_computed_for_kept_queries_only():
    model, seen = tiny.model("detr-dc5-panoptic"), []
    threshold = float(model.detect(PHOTO, threshold=0, masks=False).scores[2])
    head = model._engine.network.mask_head
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1])):
        detections = model.detect(PHOTO, threshold=threshold)
        assert model.detect(PHOTO, threshold=1).masks.shape == (0, 96, 144)
    assert seen == [3]
    assert np.mean(detections.masks != (compute_raw_masks(model)[:3] > 0).numpy()) < 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_instance_masks_are_the_enlarged_logits_above_zero(seed):
    random = np.random.default_rng(seed)
    (h, w), (height, width) = random.integers(1, 14, 2), random.integers(1, 90, 2).tolist()
    logits = torch.tensor(random.normal(random.normal(), 1, (3, h, w)), dtype=torch.float32)
    logits[1] = logits[1].relu()  # whole stretches of exact zeros
    enlarged = F.interpolate(logits[None].double(), (height, width), mode="bilinear")[0].numpy()
    masks = np.stack([x.decode() for x in decode_instance_masks(logits, (width, height))])
    is_clear = (np.abs(enlarged) > 1e-5) | (
        F.max_pool2d(torch.tensor(enlarged).abs(), 3, 1, 1).numpy() == 0
    )
    np.testing.assert_array_equal(masks[is_clear], enlarged[is_clear] > 0)


def test_panoptic_segments_partition_the_image():
    model = tiny.model("detr-dc5-panoptic")
    detections = model.detect(PHOTO, threshold=0, panoptic=True)
    assert (detections.masks.sum(0) == 1).all() and detections.masks.sum((1, 2)).min() > 4
    assert detections.columns["is_thing"].tolist() == [
        x in ("cat", "dog") for x in detections.labels
    ]
    assert detections.labels.count("sky") <= 1 and detections.labels.count("grass") <= 1
    for mask, (x1, y1, x2, y2) in zip(detections.masks, detections.boxes.astype(int), strict=True):
        assert mask[y1:y2, x1:x2].sum() == mask.sum() and mask[y1].any() and mask[:, x2 - 1].any()
    only = model.detect(PHOTO, detections.labels[:1], 0, panoptic=True)
    np.testing.assert_array_equal(
        only.masks, detections.masks[np.equal(detections.labels, detections.labels[0])]
    )
    assert len(model.detect(PHOTO, threshold=1, panoptic=True)) == 0


def decode_with_both_libraries(masks, classes, stuff):
    """Our segments and transformers', each as a set of (class, pixels)."""
    size = masks.shape[1:]
    logits = F.one_hot(torch.tensor(classes), 9) * 20.0
    (theirs,) = DetrImageProcessorPil().post_process_panoptic_segmentation(
        SimpleNamespace(logits=logits[None], pred_masks=masks[None]),
        threshold=0.85,
        label_ids_to_fuse=set(stuff),
        target_sizes=[size],
    )
    groups = [classes.index(c) if c in stuff else i for i, c in enumerate(classes)]
    ours = decode_panoptic_segments(masks, groups, size[::-1], size[::-1])
    return (
        {(classes[i], tuple(np.flatnonzero(mask.decode()))) for i, mask in ours.items()},
        {
            (x["label_id"], tuple(np.flatnonzero(theirs["segmentation"] == x["id"])))
            for x in theirs["segments_info"]
        },
    )


@pytest.mark.parametrize("seed", range(5))
def test_panoptic_agrees_with_transformers_where_masks_are_clear(seed):
    random = torch.Generator().manual_seed(seed)
    fields = F.interpolate(torch.randn(1, 6, 5, 5, generator=random), (40, 60), mode="bicubic")[0]
    masks = torch.where(fields == fields.amax(0), 5.0, -5.0)
    ours, theirs = decode_with_both_libraries(masks, [0, 0, 1, 7, 2, 7], stuff=[7])
    assert ours == theirs and len(ours) == 5


def test_panoptic_keeps_occluded_object():
    """transformers drops a query that wins under 80% of its own mask, and leaves a hole."""
    masks = torch.full((2, 10, 10), -5.0)
    masks[0], masks[1, :5] = 2, 5
    ours, theirs = decode_with_both_libraries(masks, [0, 1], stuff=[])
    assert ours - theirs == {(0, tuple(range(50, 100)))} and theirs < ours


def test_panoptic_reassigns_four_pixel_segments():
    masks = torch.full((3, 10, 10), -5.0)
    masks[0], masks[1, 0, :4], masks[2, 9, :5] = 2, 5, 5
    ours, theirs = decode_with_both_libraries(masks, [0, 1, 2], stuff=[])
    assert {label: len(pixels) for label, pixels in ours} == {0: 95, 2: 5}
    assert {label: len(pixels) for label, pixels in theirs} == {0: 91, 1: 4, 2: 5}
