"""The same weights and batch give transformers' losses and gradients."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

import deixis
from deixis.networks.traits import FAMILIES
from deixis.predict.model import Model
from deixis.training.data.batches import Batch
from deixis.training.data.targets import Targets, count_targets
from deixis.training.losses.matching import match_queries
from deixis.training.losses.objective import Objective, Predictions, compute_total_loss
from deixis.training.model.training_module import TrainingModule
from deixis.training.recipe import Recipe
from tests import tiny
from tests.workflows.export.test_hub_export import create_random_model

CPU = torch.device("cpu")
LABELS = torch.tensor([[0, 1, 1], [1, 0, 0]])
VALID = torch.tensor([[True, True, True], [True, True, False]])


def last_layers(terms):
    return compute_total_loss({name: values[-1] for name, values in terms.items()})


def run_ours(checkpoint, positive_map, tokens=None):
    """Every term, the gradients of the last layer's, and the same batch for transformers."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, 96, 128, 3), generator=generator, dtype=torch.uint8)
    boxes = torch.rand(2, 3, 4, generator=generator) * 0.4 + 0.2
    padding = torch.zeros(2, 96, 128, dtype=torch.bool)
    padding[1, :, 96:] = True
    known = torch.ones(2, positive_map.shape[1], dtype=torch.bool)
    targets = Targets(boxes, VALID, positive_map[LABELS] & VALID[..., None], known, known[:, 0])
    names = [name for name, x in checkpoint.network().named_parameters() if x.requires_grad]
    trained = {name: checkpoint.tensors[name].clone() for name in names}
    module = TrainingModule(checkpoint, trained, Recipe(), CPU, torch.float32)
    batch = Batch(pixels, padding, tokens, targets, None)
    terms = module(batch, count_targets(targets, checkpoint.architecture.queries))
    last_layers(terms).backward()
    card = checkpoint.card
    normalised = (pixels / 255 - torch.tensor(card.mean)) / torch.tensor(card.std)
    inputs = {
        "pixel_values": (normalised * ~padding[..., None]).permute(0, 3, 1, 2),
        "pixel_mask": (~padding).long(),
        "labels": [
            {"class_labels": LABELS[i, VALID[i]], "boxes": boxes[i, VALID[i]]} for i in range(2)
        ],
    }
    return terms, {name: x.grad for name, x in module.trained.items()}, inputs, targets


def in_transformers(checkpoint, directory, **config):
    deixis.export(Model(checkpoint, CPU, "float32"), directory, format="hub")
    kind = hf.AutoModelForObjectDetection
    kind = hf.AutoModelForZeroShotObjectDetection if checkpoint.architecture.text else kind
    return kind.from_pretrained(directory, **config).eval()


def test_detr_gradients(tmp_path):
    checkpoint = create_random_model(tiny.ARCHITECTURES["detr"]).checkpoint
    terms, gradients, inputs, _ = run_ours(checkpoint, torch.eye(5, dtype=torch.bool))
    # With auxiliary losses, transformers feeds each layer's normalised output to the next, which
    # is not DETR's function. The official vectors check those terms.
    theirs = in_transformers(checkpoint, tmp_path / "weights", auxiliary_loss=False)
    loss = theirs.requires_grad_()(**inputs).loss
    assert last_layers(terms).item() == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()

    # Saved as if they were weights, our gradients take transformers' names.
    frozen = {name: torch.full_like(x, 7) for name, x in checkpoint.tensors.items()}
    renamed = in_transformers(replace(checkpoint, tensors=frozen | gradients), tmp_path / "ours")
    ours = {name: x for name, x in renamed.named_parameters() if not (x == 7).all()}
    assert len(ours) == len(gradients)
    for name, weight in theirs.named_parameters():
        if name in ours:
            torch.testing.assert_close(ours[name].data, weight.grad, rtol=1e-3, atol=1e-4, msg=name)


def test_grounding_dino_losses(tmp_path):
    checkpoint = create_random_model(tiny.ARCHITECTURES["grounding-dino"]).checkpoint
    checkpoint.tensors["decoder.norm.weight"].mul_(0.2)  # keeps the scores off 0 and 1
    (chunk,) = Model(checkpoint, CPU, "float32")._engine.tokenizing.encode_chunks(
        ["cat", "red car"]
    )
    one = chunk.tokens
    tokens = replace(
        one, **{x: getattr(one, x).repeat(2, 1) for x in ("ids", "positions", "blocks")}
    )
    terms, _, inputs, targets = run_ours(checkpoint, chunk.members.T, tokens)
    # Its default class cost is 1, where the paper's is 2.
    theirs = in_transformers(checkpoint, tmp_path / "weights", auxiliary_loss=True, class_cost=2.0)
    found = theirs(**inputs, input_ids=tokens.ids, attention_mask=tokens.ids > 0)
    # Its encoder loss scores the decoder's learned content, and not the selected tokens. Given
    # those same logits, the encoder's terms agree too.
    logits = found.encoder_logits[None, ..., : tokens.ids.shape[1]]
    proposals, objective = (
        Predictions(logits, found.encoder_pred_boxes[None]),
        Objective(FAMILIES["grounding-dino"]),
    )
    matches = match_queries(objective.compute_costs(proposals, targets), targets.valid)
    first = objective.compute_detection_losses(
        proposals, targets, matches, count_targets(targets, 12)
    )
    for ours, name in (("class", "ce"), ("l1", "bbox"), ("giou", "giou")):
        expected = [found.loss_dict[f"loss_{name}{suffix}"].item() for suffix in ("_enc", "_0", "")]
        assert [*first[ours].tolist(), *terms[ours][1:].tolist()] == pytest.approx(
            expected, rel=1e-3
        ), name
