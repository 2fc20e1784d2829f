import json
from dataclasses import replace

import pytest

import deixis
from deixis.datasets.dataset import Problem
from tests.metrics.builders import create_detections
from tests.workflows.evaluation.fakes import (
    SCENES,
    A,
    B,
    C,
    FakeModel,
    create_perfect_lines,
    create_perfect_results,
    to_xywh,
    write_coco,
    write_image,
    write_json,
)

OUTPUTS = {"a.png": [("cat", A, 0.9), ("dog", B, 0.8)], "b.png": [("cat", B, 0.6)], "c.png": []}


@pytest.fixture
def score_yolo(tmp_path):
    """Twelve images, each with a cat at A and a dog at B. The third class has no object."""
    for index in range(12):
        write_image(tmp_path / f"images/v{index}.png")
        (tmp_path / "labels").mkdir(exist_ok=True)
        (tmp_path / f"labels/v{index}.txt").write_text("0 .15 .1875 .2 .25\n1 .4 .5 .2 .25")
    (tmp_path / "data.yaml").write_text("val: images\nnames: [cat, dog, bird]")

    def score_ids(class_ids, **options):
        entries = [
            {"image_id": f"v{index}", "category_id": class_id, "bbox": to_xywh(box), "score": score}
            for index in range(12)
            for class_id, box, score in zip(class_ids, [A, B, C], [0.9, 0.8, 0.1], strict=False)
        ]
        file = write_json(tmp_path / "predictions.json", entries)
        return deixis.evaluate(tmp_path / "data.yaml", predictions=file, **options)

    return score_ids


def test_yolo_ids_count_from_zero_or_unambiguously_from_one(score_yolo):
    assert score_yolo([0, 1])["AP"] == 1
    result = score_yolo([1, 2, 3])
    assert result["AP"] == 1 and "counting from 1" in result.notes[-1]


def test_ambiguous_yolo_ids_require_offset(score_yolo):
    with pytest.raises(deixis.DeixisError, match=r"ambiguous.*--class-id-offset 1"):
        score_yolo([1, 2])
    assert score_yolo([1, 2], class_id_offset=1)["AP"] == 1
    assert score_yolo([1, 2], class_id_offset=0)["AP"] == 0


def test_permuted_yolo_ids_are_rejected(score_yolo):
    with pytest.raises(deixis.DeixisError, match="another numbering"):
        score_yolo([1, 0])


@pytest.mark.parametrize("field", ["label", "category_name"])
def test_name_overrides_id_wherever_present(annotations, tmp_path, field):
    results = create_perfect_results(annotations)
    results[1] |= {field: "dog", "category_id": 1}
    result = deixis.evaluate(annotations, predictions=write_json(tmp_path / "p.json", results))
    assert result["AP"] == 1


def test_ids_are_those_of_the_scored_split(tmp_path):
    scenes = {"a.png": [("cat", A), ("dog", B)]}
    write_coco(tmp_path / "data/train", scenes, {1: "cat", 2: "dog"})
    validation = write_coco(tmp_path / "data/val", scenes, {1: "dog", 2: "cat"})
    file = write_json(tmp_path / "p.json", create_perfect_results(validation))
    assert deixis.evaluate(tmp_path / "data", predictions=file)["AP"] == 1


def test_label_matching_two_classes_is_rejected(tmp_path):
    dataset = write_coco(tmp_path, {"a.png": [("Cat", A), ("CAT", B)]}, {1: "Cat", 2: "CAT"})
    file = write_json(tmp_path / "p.json", create_perfect_lines({"a.png": [("cat", A)]}))
    with pytest.raises(deixis.DeixisError, match="'cat' is ambiguous"):
        deixis.evaluate(dataset, predictions=file)


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ({"cat": "pet", "dog": "Pet"}, "would share the name"),
        ({"dog": "cat"}, "would share the name"),
        ({"dog": "puppy", "Dog": "hound"}, "two aliases"),
    ],
)
def test_colliding_aliases_are_rejected(annotations, aliases, message):
    with pytest.raises(deixis.DeixisError, match=message):
        deixis.evaluate(annotations, FakeModel(OUTPUTS), aliases=aliases)


def test_aliases_may_swap_names_or_replace_unused_class(annotations):
    model = FakeModel(OUTPUTS)
    deixis.evaluate(annotations, model, aliases={"cat": "dog", "dog": "cat"})
    assert list(model.last_call.labels.values())[:2] == ["dog", "cat"]
    deixis.evaluate(annotations, model, aliases={"dog": "unused"})
    assert list(model.last_call.labels.values()) == ["cat", "unused", "Traffic_Light"]


def test_repeated_alias_option_is_rejected(annotations, cli):
    run = cli("evaluate", annotations, "-m", "x", "--alias", "cat=a", "--alias", "cat=b")
    assert run.code and "two aliases" in run.err


def test_empty_mask_is_accepted_at_any_index(annotations, tmp_path):
    entries = json.loads(annotations.read_text())["annotations"]
    entries = [entry | {"score": 0.9} for entry in entries]
    empty = entries[0] | {"segmentation": [], "score": 0.1}
    for ordered in ([empty, *entries], [*entries, empty]):
        file = write_json(tmp_path / "p.json", ordered)
        assert deixis.evaluate(annotations, predictions=file, masks=True)["AP"] == 1
    file = write_json(tmp_path / "p.json", [empty])
    assert deixis.evaluate(annotations, predictions=file, masks=True)["AP"] == 0


@pytest.mark.parametrize("maskless_count", [1, 2])  # one object of the first image, or both
def test_object_without_mask_is_an_ignore_region(annotations, tmp_path, maskless_count):
    document = json.loads(annotations.read_text())
    entries = [entry | {"score": 0.5} for entry in document["annotations"]]
    entries[0] |= {"segmentation": [[10, 10, 30, 10, 10, 50]], "score": 0.9}  # a quarter of A
    for annotation in document["annotations"][:maskless_count]:
        annotation["segmentation"] = []
    write_json(annotations, document)
    file = write_json(tmp_path / "p.json", entries)
    result = deixis.evaluate(annotations, predictions=file, task="segment")
    assert (result["AP"], result.rows["cat"]["count"]) == (1, 1)
    assert f"mask metrics ignore: {maskless_count}" in result.notes[-1]


def test_dataset_warnings_reach_the_result(annotations):
    problems = [Problem(annotations, f"cause {index}", is_error=index == 6) for index in range(7)]
    dataset = replace(deixis.open_dataset(annotations), problems=problems)
    notes = deixis.evaluate(dataset, FakeModel(OUTPUTS)).notes
    assert "cause 6" in notes[0] and "cause 0" in notes[1] and "7 problems" in notes[-1]


def test_detections_match_by_position_source_or_key(annotations):
    results = [
        replace(create_detections([box for _, box in scene]), labels=[name for name, _ in scene])
        for scene in SCENES.values()
    ]
    with_source = [replace(x, source=f"/old/{n}") for n, x in zip(SCENES, results, strict=True)]
    for predictions in results, reversed(with_source), dict(zip(SCENES, results, strict=True)):
        result = deixis.evaluate(annotations, predictions=predictions)
        assert (result["AP"], result.notes) == (1, [])
    with pytest.raises(deixis.DeixisError, match="expected 3, got 2"):
        deixis.evaluate(annotations, predictions=results[:2])
    with pytest.raises(deixis.DeixisError, match="must be Detections, got int"):
        deixis.evaluate(annotations, predictions=[results[0], 1, 2])
    with pytest.raises(deixis.DeixisError, match="nms requires a model"):
        deixis.evaluate(annotations, predictions=results, nms=0.5)
