"""Starting points, ways to tune, and what they save."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

import deixis
from deixis.checkpoints import pretrained_components as parts
from deixis.checkpoints.download import override_hub_settings
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.sample import Category
from deixis.predict.model import Model
from deixis.training.loop import best_checkpoint
from deixis.training.recipe import list_presets, read_recipe
from tests import tiny
from tests.training import small


def fine_tune(name, directory, dataset=None, ranking=(0, 1), **settings):
    """Random weights score by chance, so `ranking` says which validation is the best."""
    tiny.model(name).save(directory / "base")
    settings = {"steps": 2, "size": 64, "validations": 1, "precision": "float32"} | settings
    validate, scores = best_checkpoint.validate_model, iter(ranking)
    with mock.patch.object(
        best_checkpoint, "validate_model", lambda *x: replace(validate(*x), score=next(scores))
    ):
        return deixis.train(
            dataset or small.make_scenes(), directory / "base", directory / "run", **settings
        )


def list_changed_tensors(name, run):
    before, after = tiny.checkpoint(name).tensors, small.read_weights(run.model)
    return {key for key in after if key not in before or not torch.equal(before[key], after[key])}


def get_file_size(directory):
    return (directory / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("tuning", "stages"), [("full", set("123")), ("frozen", set())])
def test_tuning_selects_backbone_stages(tuning, stages, tmp_path):
    names = list_changed_tensors("dino", fine_tune("dino", tmp_path, tuning=tuning))
    assert {name.split(".")[2] for name in names if name.startswith("backbone")} == stages
    assert "encoder.0.attention.value.weight" in names


@pytest.mark.parametrize(
    ("name", "tuning"),
    [("detr", "lora"), ("grounding-dino", "lora"), ("grounding-dino", "prompt")],
)
def test_an_adapter_is_small_and_merges_to_the_model(name, tuning, tmp_path):
    run = fine_tune(name, tmp_path / "here", tuning=tuning, lora_rank=2, steps=4)
    assert list_changed_tensors(name, run) == {"text_encoder.words"} or tuning == "lora"
    assert any("encoder" in key for key in list_changed_tensors(name, run))
    directory = shutil.move(tmp_path / "here", tmp_path / "there")
    small.assert_equal_weights(
        small.read_weights(directory / "base"), tiny.checkpoint(name).tensors
    )
    assert get_file_size(directory / "run/adapter") < get_file_size(directory / "base") / 5
    deixis.load(directory / "run/adapter").save(tmp_path / "merged")
    small.assert_equal_weights(
        *map(small.read_weights, (tmp_path / "merged", directory / "run/model"))
    )


def test_starting_weights_that_score_better_are_kept(tmp_path, caplog):
    run = fine_tune("grounding-dino", tmp_path, ranking=(1, 0))
    assert not list_changed_tensors("grounding-dino", run)
    assert "did not beat the starting weights" in caplog.text


def test_adapter_rejects_other_base(tmp_path):
    fine_tune("detr", tmp_path, tuning="lora")
    deixis.load(tmp_path / "run/model").save(tmp_path / "base")
    with pytest.raises(deixis.DeixisError, match="trained on other weights"):
        deixis.load(tmp_path / "run/adapter")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(deixis.DeixisError, match="base model of the adapter"):
        deixis.load(tmp_path / "run/adapter")


@pytest.mark.parametrize(("name", "head"), [("detr", "class_head"), ("dino", "class_heads.0")])
def test_class_weights_carry_over_by_name(name, head, tmp_path):
    tiny.model(name).save(tmp_path)
    dataset = small.make_scenes()
    dataset.categories[:2] = Category(0, "Grass"), Category(1, "cat")
    checkpoint = small.assemble_trainer([dataset], tmp_path)[2]
    old, new = (x.tensors[f"{head}.weight"] for x in (tiny.checkpoint(name), checkpoint))
    assert torch.equal(new[:2], old[[3, 0]])
    assert len(new) == 24 + (name == "detr")
    assert torch.equal(new[-1], old[-1]) == (name == "detr")  # "no object"


def test_a_fitted_head_starts_with_a_lower_loss(tmp_path):
    first = [
        fine_tune("detr", tmp_path / str(fitted), fitted_head=fitted).progress.losses[0]["class"]
        for fitted in (False, True)
    ]
    assert first[1] < 0.8 * first[0]


def test_saved_model_stores_labels_size_and_threshold(tmp_path):
    run = fine_tune("grounding-dino", tmp_path, aliases={"red cube": "crimson block"})
    model = deixis.load(run.model, precision="float32")
    assert (model.labels, model.size) == (small.make_scenes().class_names, 64)
    assert model.checkpoint.card.labels["red cube"] == "crimson block"
    assert model.threshold == (run.progress.best["threshold"] or 0.3)
    assert set(model.detect(tiny.PHOTO, threshold=0).labels) <= set(model.labels)
    options = {"ranked": False, "threshold": 0.001, "include_training_images": True}
    evaluation = deixis.evaluate(small.make_scenes(), model, **options)
    assert evaluation["AP"] == pytest.approx(run.figures["AP"])


def test_new_answers_get_new_heads(tmp_path):
    dataset = small.make_scenes("ask")
    dataset.samples[:2] = (replace(x, answer=f"Zebra {x.image_id}") for x in dataset.samples[:2])
    model = deixis.load(fine_tune("mdetr-clevr", tmp_path, dataset).model)
    words = [word for head in model.checkpoint.card.answers.values() for word in head]
    assert {x.answer.lower() for x in dataset} <= set(words)
    assert model.ask(tiny.PHOTO, "what is it?").text in words


@pytest.mark.parametrize("source", ["resnet18", "microsoft/resnet-50"])
@pytest.mark.network
def test_imagenet_backbones_load_all_tensors(source):
    settings = small.make_settings("dino", backbone=source, network={})
    checkpoint = small.assemble_trainer([small.make_scenes()], "dino", **settings)[2]
    own = {k: x for k, x in checkpoint.tensors.items() if k.startswith("backbone.")}
    small.assert_equal_weights(own, parts.read_backbone(source)[1])


@pytest.mark.parametrize("family", ["grounding-dino", "mdetr"])
@pytest.mark.network
def test_text_encoders_match_transformers(family):
    import transformers as hf

    from deixis.nn.text import TextEncoder, Tokens

    config, tensors, tokenizer = parts.read_text_encoder(parts.TEXT_ENCODERS[family], family)
    with torch.device("meta"):
        encoder = TextEncoder(config)
    encoder.load_state_dict({k.split(".", 1)[1]: x for k, x in tensors.items()}, assign=True)
    ids = torch.tensor([tokenizer.encode("a red blood cell").ids])
    with override_hub_settings():
        expected = hf.AutoModel.from_pretrained(parts.TEXT_ENCODERS[family])(ids).last_hidden_state
    actual = encoder(Tokens(ids, torch.arange(ids.shape[1])[None]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_mdetr_starts_from_detr(tmp_path):
    tiny.model("detr").save(tmp_path)
    settings = {"detector": tmp_path, "text_encoder": "untrained"}
    checkpoint = small.assemble_trainer([small.make_scenes("refer")], "mdetr", **settings)[2]
    detr = {k: x for k, x in open_checkpoint(tmp_path).tensors.items() if "class_head" not in k}
    small.assert_equal_weights({name: checkpoint.tensors[name] for name in detr}, detr)
    assert "refer" in Model(checkpoint, torch.device("cpu"), "float32").tasks


@pytest.mark.parametrize("preset", list_presets())
def test_the_papers_presets_run(preset, tmp_path):
    name = {"detr-masks": "detr", "mdetr": "mdetr-masks", "mdetr-refer": "mdetr-clevr"}
    name = name.get(preset, preset)
    dataset = small.make_scenes("refer" if "mdetr" in preset else "detect")
    run = fine_tune(name, tmp_path, dataset, recipe=preset, batch_size=2)
    assert read_recipe(preset).epochs
    parts_changed = {key.split(".")[0] for key in list_changed_tensors(name, run)}
    assert (parts_changed == {"mask_head", "class_head"}) == (preset == "detr-masks")
    assert ("text_encoder" in parts_changed) == (tiny.ARCHITECTURES[name].text is not None)
