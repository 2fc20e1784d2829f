"""Matches and every term, against what the official code computed."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from deixis.networks.traits import FAMILIES
from deixis.predict.preprocessing.tokenization import PromptTokenizer
from deixis.training.data.targets import Targets, count_targets
from deixis.training.losses.matching import gather_matched, match_queries
from deixis.training.losses.objective import Objective, Predictions, compute_total_loss
from deixis.training.model.denoising import build_denoising_mask, count_groups
from tests import tiny
from tests.conformance.files import CASES

DIRECTORY = CASES / "losses"
NAMES = {
    "class": "ce",
    "l1": "bbox",
    "giou": "giou",
    "alignment": "contrastive_align",
    "mask_focal": "mask",
    "mask_dice": "dice",
}


def read_case(family, batch):
    about = json.loads((DIRECTORY / f"{family}.json").read_text())
    arrays = np.load(DIRECTORY / f"{family}-{batch}.npz")
    case = about["batches"][f"{family}-{batch}.npz"] | about["tolerance"]
    return case, {name: torch.from_numpy(x) for name, x in arrays.items()}


def build_targets(arrays):
    images, _, outputs = arrays["pred_logits"].shape

    def list_arrays(name):
        return [arrays[f"target_{image}_{name}"] for image in range(images)]

    def pad_rows(rows, fill=0):
        filler = rows[0].new_full((1, *rows[0].shape[1:]), fill)  # at least one slot
        return pad_sequence([*rows, filler], True, fill)[:-1]

    if "target_0_labels" in arrays:
        positive_map = [
            labels[:, None] == torch.arange(outputs) for labels in list_arrays("labels")
        ]
    else:
        positive_map = [shares > 0 for shares in list_arrays("positive_map")]
    valid = pad_rows([torch.ones(len(x), dtype=torch.bool) for x in positive_map])
    masks = None
    if "pred_masks" in arrays:
        height, width = (max(x.shape[axis] for x in list_arrays("masks")) for axis in (1, 2))
        grown = [
            F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in list_arrays("masks")
        ]
        masks = pad_rows(grown).to(torch.uint8) * 255
    known = torch.ones(images, outputs, dtype=torch.bool)
    boxes = pad_rows(list_arrays("boxes"), 0.5)
    return Targets(boxes, valid, pad_rows(positive_map), known, known[:, 0], None, masks, valid)


def build_predictions(arrays, prefixes):
    def stack_arrays(name):
        return torch.stack([arrays[p + name] for p in prefixes]) if name in arrays else None

    return Predictions(
        stack_arrays("pred_logits"),
        stack_arrays("pred_boxes"),
        aligned=stack_arrays("proj_queries"),
        aligned_tokens=arrays.get("proj_tokens"),
    )


@pytest.mark.parametrize("batch", ["mixed", "empty"])
@pytest.mark.parametrize("family", ["detr", "dino", "mdetr"])
def test_matches_and_loss_terms_equal_reference(family, batch):
    case, arrays = read_case(family, batch)
    sets = {"interm_": "_interm"} if family == "dino" else {}
    sets |= {"aux_0_": "_0", "": ""}
    objective, targets = Objective(FAMILIES[family]), build_targets(arrays)
    predicted, counts = build_predictions(arrays, sets), count_targets(targets, 16)

    matches = match_queries(objective.compute_costs(predicted, targets), targets.valid)
    for prefix, own in zip(sets, matches, strict=True):
        for image, queries in enumerate(own):
            pairs = {(query, row) for row, query in enumerate(queries.tolist()) if query >= 0}
            assert pairs == set(map(tuple, arrays[f"{prefix}match_{image}"].T.tolist()))

    terms = objective.compute_detection_losses(predicted, targets, matches, counts)
    if case.get("dn_queries"):
        terms |= objective.compute_denoising_losses(
            build_predictions(arrays, ["dn_aux_0_", "dn_"]), targets, counts
        )
    if targets.masks is not None:
        logits = arrays["pred_masks"]
        matched_logits = gather_matched(logits.flatten(2)[None], matches[-1:])[0].unflatten(
            2, logits.shape[2:]
        )
        terms |= objective.compute_mask_losses(matched_logits, targets, matches[-1], counts)
    actual = {name: 0 for name in case["losses"] if "_dn" in name}  # as with no objects
    for name, values in terms.items():
        plain = name.removeprefix("denoising_")
        for suffix, value in zip(reversed(sets.values()), values.flip(0).tolist(), strict=False):
            actual[f"loss_{NAMES[plain]}{'_dn' * (plain != name)}{suffix}"] = value
    tolerance = {"rel": case["relative"], "abs": case["absolute"]}
    assert actual == pytest.approx(case["losses"], **tolerance)
    assert compute_total_loss(terms).item() == pytest.approx(case["weighted_total"], **tolerance)


def test_denoising_groups_and_attention_mask_equal_reference():
    case, arrays = read_case("dino", "mixed")
    slots = max(case["targets_per_image"])
    assert count_groups(slots, 100) == case["dn_groups"]
    allowed = build_denoising_mask(case["dn_queries"], slots, 16, torch.device("cpu"))
    assert torch.equal(~allowed, arrays["dn_attention_blocked"])


def test_spans_become_the_official_tokens():
    case, arrays = read_case("mdetr", "mixed")
    checkpoint = tiny.checkpoint("mdetr-masks")
    text = checkpoint.architecture.text
    tokenizing = PromptTokenizer(checkpoint.tokenizer, text, 256, torch.device("cpu"))
    for image in (0, 2):
        positive_map = tokenizing.encode_caption(case["captions"][image]).build_positive_map(
            case["character_spans"][image]
        )
        expected = arrays[f"target_{image}_positive_map"] > 0
        assert torch.equal(F.pad(positive_map.T, (0, 256 - len(positive_map))), expected)
