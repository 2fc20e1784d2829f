"""Full-size networks with synthetic weights, against what the reference code computed."""

import shutil
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deixis
from tests.conformance import files


@pytest.fixture(scope="module", params=["cpu"] + ["cuda"] * torch.cuda.is_available())
def device(request):
    return request.param


def split_caption(description):
    return [label.strip() for label in description["caption"].split(".")[:-1]]


def add_verbatim_labels(checkpoint, description):
    """The reference read the caption's articles, which `detect` keeps only in trained prompts."""
    labels = {label: label for label in split_caption(description)}
    return replace(checkpoint, card=replace(checkpoint.card, labels=labels))


@pytest.fixture(scope="module", params=files.NAMES)
def case(request, device, tmp_path_factory):
    name, directory = request.param, tmp_path_factory.mktemp("case")
    description = files.read_description(name)
    model = deixis.load(files.write_checkpoint(name, directory), device=device, precision="float32")
    if model.checkpoint.architecture.family == "grounding-dino":
        checkpoint = add_verbatim_labels(model.checkpoint, description)
        model = deixis.Model(checkpoint, model.device, model.precision)
    expected = dict(np.load(files.CASES / name / "expected.npz"))

    def assert_close(key, actual):
        assert actual.shape == expected[key].shape, key
        np.testing.assert_allclose(
            actual, expected[key], rtol=0, atol=description["tolerance"][key], err_msg=key
        )

    yield SimpleNamespace(
        name=name,
        description=description,
        model=model,
        expected=expected,
        assert_close=assert_close,
        image=files.CASES / name / "input.png",
        size=description["input"]["height"],
    )
    shutil.rmtree(directory)


def test_raw_outputs(case):
    raw = case.model.raw(files.read_pixels(case.name), case.description.get("caption"))
    is_dino = case.description["family"] == "dino"
    outputs = {
        "pred_logits": lambda: raw.logits[0, :: 4 if is_dino else 1],
        "pred_logits_max": lambda: raw.logits[0].max(1),
        "pred_boxes": lambda: raw.boxes[0],
        "anchor_boxes": lambda: raw.anchors[0, ::9],
        "aux_boxes": lambda: raw.layer_boxes[0, :-1, ::9],
        "encoder_logits": lambda: raw.selection_logits[0, ::90],
        "pred_masks": lambda: raw.masks[0, ::33, ::2, ::2],
        "pred_masks_mean": lambda: raw.masks[0].mean((1, 2)),
        "proj_queries": lambda: raw.aligned_queries[0],
        "proj_tokens": lambda: raw.aligned_tokens[0],
    }
    for head, logits in raw.answers.items():
        outputs["pred_answer_" + head.replace("count", "reg")] = lambda logits=logits: logits[0]
    for key in case.description["tolerance"].keys() - {"stages", "post_scores"}:
        case.assert_close(key, outputs[key]())

    expected = case.expected
    if "input_ids" in expected:
        np.testing.assert_array_equal(raw.token_ids, expected["input_ids"])
    if "pred_masks_shape" in expected:
        assert list(raw.masks.shape[1:]) == expected["pred_masks_shape"].tolist()
    if "topk_indices" in expected:
        is_invalid = (raw.anchors[0] == 1).all(1)
        selected = np.where(is_invalid, -1, raw.selected_tokens[0])
        np.testing.assert_array_equal(selected, expected["topk_indices"])


def to_pixel_corners(boxes, size):
    centres, sides = boxes[:, :2], boxes[:, 2:]
    return np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, 1) * (size * 2)


def test_scores_from_image_file(case):
    """End to end: reading, normalizing, prompting and scoring."""
    model, expected, family = case.model, case.expected, case.description["family"]
    if family in ("detr", "dino"):
        detections = model.detect(case.image, size=case.size, ranked=True, masks=False)
        scores = np.sort(expected["post_scores"])[::-1]
    elif family == "mdetr":
        detections = model.ground(
            case.image, case.description["caption"], None, 0, case.size, masks=False
        )
        scores = np.sort(expected["post_scores"])[::-1]
    else:
        labels = split_caption(case.description)
        detections = model.detect(case.image, labels, 0, case.size)
        separators = [
            i for i, token in enumerate(case.description["tokens"]) if token in ("[CLS]", ".")
        ]
        probability = 1 / (1 + np.exp(-expected["pred_logits"]))
        means = np.stack(
            [probability[:, a + 1 : b].mean(1) for a, b in pairwise(separators)], axis=1
        )
        scores = np.sort(means.max(1))[::-1]
        assert detections.labels[0] == labels[means.max(0).argmax()]
    np.testing.assert_allclose(detections.scores, scores, rtol=0, atol=2e-4)
    distances = np.abs(
        detections.boxes[:, None] - to_pixel_corners(expected["pred_boxes"], detections.image_size)
    )
    assert distances.max(2).min(1).max() < 1.5e-4 * max(detections.image_size)
