import json
from dataclasses import replace

import pytest

import deixis
from deixis.core.sample import Category
from deixis.datasets import Dataset
from tests.metrics.builders import create_detections, create_sample
from tests.workflows.evaluation.fakes import (
    A,
    B,
    C,
    FakeModel,
    create_dataset,
    write_coco,
    write_image,
)

OUTPUTS = {
    "a.png": [("cat", A, 0.9), ("puppy", B, 0.8), ("dog", C, 0.3)],
    "b.png": [("traffic light", C, 0.7), ("cat", B, 0.6)],
    "c.png": [(None, A, 0.99)],  # an output of a closed-set model that has no name
}
CLOSED_SET = ["cat", "puppy", "traffic light", "sofa"]


def test_open_vocabulary_model_is_prompted_with_every_class(annotations):
    model, steps = FakeModel(OUTPUTS), []
    options = {"aliases": {"dog": "puppy"}, "size": 320}
    result = deixis.evaluate(annotations, model, on_progress=lambda *n: steps.append(n), **options)
    assert list(model.last_call.labels.values()) == ["cat", "puppy", "Traffic_Light", "unused"]
    assert (model.last_call.ranked, model.last_call.size) == (True, 320)
    assert [row["AP"] for row in result.rows.values()] == [1, 1, 0]
    assert steps == [(1, 3), (2, 3), (3, 3)]


def test_closed_set_classes_match_by_name_and_unmatched_are_listed(annotations):
    result = deixis.evaluate(annotations, FakeModel(OUTPUTS, CLOSED_SET))
    assert (result["AP"], result["matched_AP"]) == (pytest.approx(2 / 3), 1)
    assert "1 of the 3 classes have no match in fake and score 0: 'dog'" in result.notes[0]
    assert set(result.thresholds) == {"cat", "traffic light"}  # as `detect` calls them


def test_classes_that_differ_in_letter_case_stay_apart(tmp_path):
    file = write_coco(tmp_path, {"a.png": [("a", A), ("A", B)]}, {1: "a", 2: "A"})
    model = FakeModel({"a.png": [("a", A, 0.9), ("A", B, 0.8)]}, ["A", "a"])
    assert deixis.evaluate(file, model)["AP"] == 1


def test_alias_overrides_name_match(annotations):
    model = FakeModel(OUTPUTS, [*CLOSED_SET, "dog"])
    result = deixis.evaluate(annotations, model, aliases={"dog": "Puppy"})
    assert (result["AP"], result.notes) == (1, [])
    assert "matched_AP" not in result.figures


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FakeModel(OUTPUTS, ["sofa", "unused"]), {}, "None of the dataset's classes has a match"),
        (FakeModel(OUTPUTS, CLOSED_SET), {"aliases": {"dog": "pupy"}}, "It has 'puppy'"),
        (FakeModel(OUTPUTS, tasks=["ask"]), {"task": "segment"}, "fake cannot detect"),
        (FakeModel(OUTPUTS), {"predictions": "found.json"}, "either a model"),
        (None, {}, "either a model"),
    ],
)
def test_invalid_model_or_options_raise_error(annotations, model, options, message):
    with pytest.raises(deixis.DeixisError, match=message):
        deixis.evaluate(annotations, model, **options)


def test_missing_image_raises_before_inference(annotations):
    annotations.with_name("c.png").unlink()
    model = FakeModel(OUTPUTS)
    with pytest.raises(deixis.DeixisError, match=r"c\.png.*--images"):
        deixis.evaluate(annotations, model)
    assert not hasattr(model, "last_call")


@pytest.mark.parametrize("placeholder", ["pets", "cat"])
def test_a_placeholder_class_is_not_prompted(tmp_path, placeholder):
    categories = {0: placeholder, 1: "cat"}
    file = write_coco(tmp_path, {"a.png": [("cat", A)]}, categories, supercategory="none")
    model = FakeModel(OUTPUTS)
    assert deixis.evaluate(file, model)["AP"] == 1
    assert model.last_call.labels == {"cat": "cat"}


def test_lvis_names_are_normalized_in_prompts(tmp_path):
    names = ["cat", "mouse_(computer_equipment)", "bow_(weapon)", "bow_(ribbon)", "hard_hat"]
    file = write_coco(tmp_path, {"a.png": [("cat", A)]}, dict(enumerate(names, 1)), frequency="r")
    document = json.loads(file.read_text())
    document["images"][0] |= {"neg_category_ids": [2], "not_exhaustive_category_ids": []}
    file.write_text(json.dumps(document))
    model = FakeModel(OUTPUTS)
    result = deixis.evaluate(file, model)
    prompts = ["cat", "mouse", "bow (weapon)", "bow (ribbon)", "hard hat"]
    assert model.last_call.labels == dict(zip(names, prompts, strict=True))
    assert (result["APr"], result["APc"], result["fixed_AP"]) == (1, None, 1)


def test_panoptic_dataset_selects_task_by_model_capability(tmp_path):
    classes = [Category(1, "cat", is_thing=True), Category(2, "dog", is_thing=False)]
    ground_truth = create_detections(
        [A, B], [0, 1], masks=True, is_thing=[True, False], has_mask=[True, True]
    )
    samples = [create_sample(ground_truth, image=write_image(tmp_path / "a.png"))]
    dataset = Dataset(tmp_path, "panoptic", "panoptic", classes, samples, [])
    boxes = deixis.evaluate(dataset, FakeModel(OUTPUTS))
    assert (boxes.task, boxes["AP"], list(boxes.rows)) == ("detect", 1, ["cat"])
    model = FakeModel(OUTPUTS, tasks=["panoptic"])
    result = deixis.evaluate(dataset, model, output=tmp_path / "out")
    assert (result["PQ"], result["PQ_things"], model.last_call.ranked) == (0.5, 1, False)
    saved = tmp_path / "out/predictions.json"
    assert deixis.evaluate(dataset, predictions=saved).figures == result.figures
    saved.write_text(json.dumps(json.loads(saved.read_text()) * 2))
    with pytest.raises(deixis.DeixisError, match="masks overlap"):
        deixis.evaluate(dataset, predictions=saved)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_saved_predictions_score_the_same(annotations, tmp_path, task):
    model = FakeModel(OUTPUTS, tasks=["detect", task])
    first = deixis.evaluate(annotations, model, task=task, output=tmp_path / "out")
    again = deixis.evaluate(annotations, predictions=tmp_path / "out/predictions.json")
    assert 0 < first["AP"] < 1
    assert (again.task, again.figures, again.rows) == (task, first.figures, first.rows)


@pytest.mark.parametrize(
    ("splits", "chosen"),
    [
        (["train", "val", "test"], "val"),
        (["train", "test"], "test"),
        (["train"], "train"),
        ([None], None),
    ],
)
def test_default_split_selection(tmp_path, splits, chosen):
    samples = [create_sample(create_detections([A]), split=split) for split in splits]
    dataset = replace(create_dataset(tmp_path, "detect", samples), categories=[Category(1, "cat")])
    result = deixis.evaluate(dataset, FakeModel({"1.png": []})).to_dict()
    assert (result["split"], result["samples"]) == (chosen, 1)


def test_two_test_splits_require_split_option(tmp_path):
    samples = [create_sample(create_detections([A]), split=split) for split in ("testA", "testB")]
    with pytest.raises(deixis.DeixisError, match="--split: testA, testB"):
        deixis.evaluate(create_dataset(tmp_path, "detect", samples), FakeModel({}))
