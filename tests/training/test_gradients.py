"""Where gradients go, and what must not change them."""

from dataclasses import replace

import pytest
import torch

from deixis.core.boxes import compute_iou_and_giou
from deixis.networks.families import build_network
from deixis.training.optim.muon import Muon
from tests import tiny
from tests.training import small


@pytest.mark.parametrize("looks_twice", [True, False])
def test_look_forward_twice_gradient_reaches_only_previous_layer(looks_twice):
    without = () if looks_twice else ("look_forward_twice",)
    architecture = tiny.ARCHITECTURES["dino"]
    architecture = replace(architecture, decoder_layers=3, shared_heads=False, without=without)
    torch.manual_seed(0)
    network = build_network(architecture)
    network(torch.randn(1, 3, 96, 96)).last.boxes.sum().backward()
    heads = [network.query_selection.box_head, *network.decoder.box_heads]
    reached = [head[-1].weight.grad is not None for head in heads]
    assert reached == [False, False, looks_twice, True]


@pytest.mark.parametrize("family", ["dino", "grounding-dino"])
def test_denoising_queries_do_not_affect_other_queries(family):
    trainer, sampler, _ = small.assemble_trainer(
        [small.make_scenes()], family, **small.make_settings(family)
    )
    (batch,) = sampler[0].batches
    with_noise = trainer.module.compute_outputs(batch)
    without = trainer.module.compute_outputs(replace(batch, noise=None))
    assert with_noise.denoised.logits.shape[2] == batch.noise.anchors.shape[1] > 0
    torch.testing.assert_close(with_noise.predicted.logits, without.predicted.logits)


def test_denoising_positives_have_higher_iou_than_negatives():
    settings = small.make_settings("dino", denoising=400, box_noise=0.4, augmentation="none")
    (batch,) = small.assemble_trainer([small.make_scenes()], "dino", **settings)[1][0].batches
    targets, slots = batch.targets, batch.targets.valid.shape[1]
    positive_map, anchors = (x.unflatten(1, (-1, 2, slots)) for x in vars(batch.noise).values())
    iou = compute_iou_and_giou(anchors, targets.boxes[:, None, None])[0].permute(0, 3, 1, 2)[
        targets.valid
    ]
    assert iou[..., 0].min() >= 0.36 - 1e-4  # each edge moves by less than a fifth of the side
    assert iou[..., 0].mean() > iou[..., 1].mean() + 0.2
    kept = (
        (positive_map == targets.positive_map[:, None, None])
        .all(-1)
        .permute(0, 3, 1, 2)[targets.valid]
    )
    assert kept.float().mean().item() == pytest.approx(0.75 + 0.25 / 24, abs=0.03)


@pytest.mark.parametrize("change", [{"accumulation": 2}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("family", ["detr", "grounding-dino"])
def test_accumulation_and_checkpointing_preserve_gradients(family, change):
    results = []
    for own in ({}, change):
        settings = small.make_settings(family, denoising=0, **own)
        trainer, sampler, _ = small.assemble_trainer(
            [small.remove_labels(small.make_scenes(), {1})], family, **settings
        )
        trainer.compute_gradients(sampler[0].batches)
        results.append(small.get_gradients(trainer))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "settings", "tolerance"),
    [
        (torch.float32, {"recompute": True}, 1e-4),
        (torch.float32, {"tuning": "prompt"}, 1e-4),
        (torch.bfloat16, {"frozen_stages": 0}, 2e-2),
    ],
    ids=str,
)
def test_recomputed_ffn_gradients_match_autograd(dtype, settings, tolerance, tmp_path, monkeypatch):
    tiny.model("grounding-dino").save(tmp_path)
    monkeypatch.setattr("deixis.backends.torch.ops._MIN_RECOMPUTED_ELEMENTS", 0)
    results = []
    for _ in range(2):
        trainer, sampler, _ = small.assemble_trainer(
            [small.make_scenes()], tmp_path, dtype, size=64, **settings
        )
        trainer.compute_gradients(sampler[0].batches)
        results.append(torch.cat([x.flatten() for x in small.get_gradients(trainer).values()]))
        monkeypatch.setattr("deixis.networks.base.Network.configure_training", lambda *_: None)
    assert (results[0] - results[1]).norm() <= tolerance * results[1].norm() > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["detr-dc5-panoptic", "mm-grounding-dino", "mdetr-masks"])
def test_16_bit_loss_and_gradients_match_float32(name, dtype, tmp_path):
    tiny.model(name).save(tmp_path)
    losses, gradients = [], []
    for precision in (torch.float32, dtype):
        scenes = [small.make_scenes(count=2)]
        trainer, sampler, _ = small.assemble_trainer(scenes, tmp_path, precision, size=64)
        before = torch.cat([x.detach().flatten() for x in trainer.module.parameters()])
        losses.append(trainer.run_step(sampler[0].batches, 0, 0.5)["loss"])
        after = torch.cat([x.detach().flatten() for x in trainer.module.parameters()])
        gradients.append(torch.cat([x.grad.flatten() for x in trainer.module.parameters()]))
        assert after.dtype == torch.float32
        assert (after - before) @ gradients[0] < 0  # the update descends the float32 gradient
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.9


@pytest.mark.parametrize("setting", ["dropout", "drop_path"])
def test_regularisers_are_random_by_step_and_repeatable(setting, tmp_path):
    tiny.model("grounding-dino").save(tmp_path)
    settings = {setting: 0.4, "size": 64, "rate": 1e-30, "recompute": True}
    trainer, sampler, _ = small.assemble_trainer([small.make_scenes()], tmp_path, **settings)
    first, second, again = (trainer.run_step(sampler[0].batches, x, 0.5)["loss"] for x in (0, 1, 0))
    assert first == again != second


def test_muon_matches_torch():
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in ((24, 40), (24, 40), (48, 16))]
    reference = [torch.nn.Parameter(x.detach().clone()) for x in weights]
    optimizers = (
        Muon([{"params": weights, "lr": 0.1, "weight_decay": 0.1}], torch.float32),
        torch.optim.Muon(reference, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for a, b in zip(weights, reference, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weights, reference, rtol=0, atol=0.005)  # torch's is in bfloat16
