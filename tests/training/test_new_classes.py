"""Adding a class to a model, and what validation reports about old and new classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import deixis
from deixis.core.masks import Rle
from deixis.core.sample import Category
from deixis.training.data import gather
from deixis.training.loop.validation import validate_model
from deixis.training.recipe import Recipe
from tests import tiny
from tests.training import small

BUNDLED = "grounding-dino-scenes"


def make_cone_dataset(count=4, name="cone"):
    """Scenes in which only the cones are labelled."""
    dataset = deixis.open_dataset(f"scenes:detect?count={count}&seed=1&cone=true")
    samples = []
    for sample in dataset:
        cones = sample.detections[[label == "cone" for label in sample.detections.labels]]
        cones = replace(cones, label_ids=cones.label_ids * 0, labels=[name] * len(cones))
        samples.append(replace(sample, detections=cones))
    return replace(dataset, categories=[Category(0, name)], samples=samples)


@pytest.mark.parametrize("model", [BUNDLED, "mdetr-scenes", "detr", "dino"])
def test_distillation_loss_is_zero_until_the_weights_change(model, tmp_path):
    if model in tiny.ARCHITECTURES:
        tiny.model(model).save(model := tmp_path)
    settings = {"keep_classes": True, "tuning": "full", "rate": 1e-3, "size": 96}
    trainer, sampler, _ = small.assemble_trainer([make_cone_dataset()], model, **settings)
    batches = next(
        x for step in range(9) if (x := sampler[step].batches)[0].targets.distilled is not None
    )
    before, after = (trainer.run_step(batches, step, 0.5) for step in range(2))
    for term in ("distillation_class", "distillation_box"):
        assert before.get(term, 0) == pytest.approx(0, abs=1e-3)
        assert after[term] > abs(before.get(term, 0))


def test_classes_of_other_datasets_are_negatives_only_for_labelled_objects():
    datasets = [make_cone_dataset(), small.make_scenes(seed=2)]
    settings = small.make_settings("grounding-dino", batch_size=8)
    _, sampler, _ = small.assemble_trainer(datasets, "grounding-dino", **settings)
    targets = sampler[0].batches[0].targets
    assert targets.distilled is None
    assert targets.competing.any()
    assert not (targets.competing & targets.known).any()
    queries = torch.stack([targets.known, torch.zeros_like(targets.known)], 1)  # matched, unmatched
    supervised = targets.get_supervised_outputs(queries)
    rows = targets.known.any(1)
    assert torch.equal(supervised[rows, 0], (targets.known | targets.competing)[rows])
    assert torch.equal(supervised[:, 1], targets.known)


@pytest.mark.parametrize("keep_classes", [None, False])
def test_text_model_keeps_its_labels_by_default(keep_classes, tmp_path):
    settings = {"steps": 1, "batch_size": 1, "keep_classes": keep_classes}
    run = deixis.train(make_cone_dataset(), BUNDLED, tmp_path, **settings)
    old_labels = deixis.load(BUNDLED).labels if keep_classes is None else []
    assert deixis.load(run.last_model).labels == [*old_labels, "cone"]
    first = run.progress.validations[0]
    assert first["figures"].get("retained AP", 1) == pytest.approx(1, abs=0.05)
    assert ("retained AP" in first["figures"]) == (keep_classes is None)


def test_validation_uses_the_default_prompt_and_saved_thresholds():
    model, scenes = deixis.load(BUNDLED), deixis.open_dataset("scenes:detect?count=4&cone=true")
    data = gather([scenes.materialize_samples()], [], Recipe(), {}, print)
    labels = {name: name for name in scenes.class_names}
    card = replace(model.checkpoint.card, labels=labels, thresholds={"red cube": 1.0})
    model = deixis.Model(replace(model.checkpoint, card=card), model.device, model.precision)
    result = validate_model(model, replace(data, new_classes=frozenset({"cone"})))
    for name, row in result.classes.items():
        count = sum(model.detect(sample.image).labels.count(name) for sample in scenes)
        assert round(row["recall"] * row["count"]) == round(row["precision"] * count)
    assert result.figures["new AP"] < 0.3 < 0.8 < result.figures["old AP"]
    assert result.score == pytest.approx((result.figures["new AP"] + result.figures["old AP"]) / 2)
    assert result.threshold is None


@pytest.mark.parametrize("name", ["detr", "dino"])
def test_closed_set_model_gains_a_class_with_old_logits_unchanged(name, tmp_path):
    base = tiny.model(name)
    base.save(tmp_path / "base")
    settings = {"keep_classes": True, "precision": "float32", "steps": 1}
    run = deixis.train(make_cone_dataset(), tmp_path / "base", tmp_path / "run", **settings)
    model, count = (
        deixis.load(run.model, precision="float32"),
        base.checkpoint.architecture.class_count,
    )
    assert model.classes == base.classes | {count: "cone"}
    assert (model.size, model.threshold) == (base.size, base.threshold)
    pixels = torch.randn(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    before, after = (x.checkpoint.network()(pixels).last for x in (base, model))
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(after.logits[..., :count], before.logits[..., :count])
    mean_logits = before.logits[..., list(base.classes)].mean(-1)
    assert not torch.allclose(after.logits[..., count], mean_logits, atol=1e-3)


def test_continued_run_inherits_prompts_unless_aliased(tmp_path):
    dataset, model = make_cone_dataset(name="metal"), BUNDLED
    for index, (aliases, expected) in enumerate(
        [({"metal": "cone"}, "cone"), ({}, "cone"), ({"metal": "cube"}, "cube")]
    ):
        settings = {"steps": 1, "batch_size": 1, "keep_classes": False, "aliases": aliases}
        model = deixis.train(dataset, model, tmp_path / str(index), **settings).model
        assert deixis.load(model).checkpoint.card.labels == {"metal": expected}


def test_validation_ignores_objects_without_a_mask():
    model, scenes = deixis.load("mdetr-scenes"), small.make_scenes(count=2)
    objects = scenes[0].detections
    box_masks = [Rle.encode(np.ones_like(x.decode())) for x in objects.regions]
    columns = objects.columns | {"has_mask": ~objects.columns["has_mask"]}
    unmasked = replace(scenes[0], detections=replace(objects, regions=box_masks, columns=columns))
    data = gather(
        [replace(scenes, task="detect", samples=[unmasked, scenes[1]])], [], Recipe(), {}, print
    )
    result = validate_model(model, data)
    assert sum(row["count"] for row in result.classes.values()) == len(scenes[1].detections)
