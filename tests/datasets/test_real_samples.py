"""Published datasets, as they are."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import deixis
from tests.datasets.builders import assert_same_boxes, format_problems, write_file


@pytest.mark.parametrize("format_name", ["coco", "cvat", "labelme", "yolo_darknet"])
def test_five_formats_give_equal_boxes(shared_data, format_name):
    root = shared_data / "annotation_formats/voc2012_multi_format"
    expected = {sample.image: sample.detections for sample in deixis.open_dataset(root / "voc")}
    dataset = deixis.open_dataset(root / format_name)
    assert not dataset.problems
    assert sum(len(sample.detections) for sample in dataset) == 8
    for sample in dataset:
        assert_same_boxes(sample.detections, expected[sample.image], tolerance=0.001)


def test_bccd(shared_data):
    dataset = deixis.open_dataset(shared_data / "bccd_voc")
    assert Counter(sample.split for sample in dataset) == {"train": 205, "val": 87, "test": 72}
    labels = Counter(label for sample in dataset for label in sample.detections.labels)
    assert labels == {"RBC": 4155 - 2, "WBC": 372, "Platelets": 361}
    files = sorted(problem.file.name for problem in dataset.problems)
    assert files == ["BloodImage_00338.xml", "BloodImage_00343.xml"]
    assert all("no size" in problem.cause for problem in dataset.problems)


@pytest.mark.parametrize("path", ["aquarium_yolo", "aquarium_yolo/data.yaml"])
def test_aquarium(shared_data, path):
    report = deixis.check(shared_data / path, quick=True)
    counts = {split: (row["images"], row["objects"]) for split, row in report.totals.items()}
    assert counts == {"train": (35, 214), "val": (14, 124), "test": (7, 34 - 1)}
    [problem] = report.problems
    assert "no size" in problem.cause


def test_one_split_by_option_or_by_directory(shared_data):
    by_option = deixis.open_dataset(shared_data / "aquarium_yolo", split="valid")
    by_folder = deixis.open_dataset(shared_data / "aquarium_yolo/valid")
    assert [s.image for s in by_option] == [s.image for s in by_folder]
    assert by_option.categories == by_folder.categories
    assert not by_option.problems


def test_coco(shared_data):
    dataset = deixis.open_dataset(shared_data / "coco_val2017")
    assert (dataset.task, len(dataset), len(dataset.categories)) == ("segment", 104, 80)
    assert dataset.categories[-1].id == 90
    crowds = np.concatenate([sample.detections.columns["crowd"] for sample in dataset])
    assert (len(crowds), crowds.sum()) == (851, 12)
    assert not dataset.problems


def test_missing_area_is_computed_from_polygons(shared_data, tmp_path):
    file = shared_data / "coco_val2017/annotations/instances_val2017.json"
    document = json.loads(file.read_text())
    for entry in document["annotations"]:
        del entry["area"]
    bare = deixis.open_dataset(write_file(tmp_path / "bare.json", document))
    for actual, reference in zip(bare, deixis.open_dataset(file), strict=True):
        is_polygon = ~actual.detections.columns[
            "crowd"
        ]  # COCO's crowd areas differ from their masks
        areas = (sample.detections.columns["area"][is_polygon] for sample in (actual, reference))
        np.testing.assert_allclose(*areas, rtol=1e-6)


def test_panoptic_pngs_equal_their_run_lengths(shared_data):
    root = shared_data / "coco_panoptic_sample"
    dataset = deixis.open_dataset(root)
    assert dataset.task == "panoptic"
    assert sum(category.is_thing for category in dataset.categories) == 80
    references = deixis.open_dataset(root / "panoptic_coco_detection_format.json")
    for sample, reference in zip(dataset, references, strict=True):
        assert (sample.detections.masks == reference.detections.masks).all()
        assert not sample.detections.columns["is_thing"].all()


def test_refcoco(shared_data):
    dataset = deixis.open_dataset(shared_data / "refcoco")
    assert Counter(sample.split for sample in dataset) == {
        "refcoco_testB": 17,
        "refcoco+_testB": 18,
        "refcocog_test": 6,
        "refcocog_val": 2,
    }
    assert all(sample.image and sample.detections.masks[0].any() for sample in dataset)
    assert len(deixis.open_dataset(shared_data / "refcoco", split="val")) == 2


def test_expressions_without_targets(shared_data):
    dataset = deixis.open_dataset(shared_data / "coco_val2017/annotations/refcocos_test.json")
    assert Counter(len(sample.detections) for sample in dataset) == {1: 19, 0: 1}


def test_questions(shared_data):
    clevr = deixis.open_dataset(shared_data / "clevr_format_sample")
    assert (clevr.task, len(clevr), clevr.problems) == ("ask", 13, [])
    assert (clevr[0].caption, clevr[0].answer) == ("What color is the thing?", "blue")
    gqa = deixis.open_dataset(shared_data / "gqa_sample")
    assert [(s.question_id, s.image.name) for s in gqa] == [
        (202218649, "n578564.jpg"),
        (20240871, "n166008.jpg"),
    ]
    assert (gqa[0].answer, gqa[0].question_type) == ("picture", "query")


def test_flickr_sentences_without_their_boxes(shared_data):
    dataset = deixis.open_dataset(shared_data / "flickr30k_entities_sample")
    assert dataset[4].caption == "A dark-haired girl is sitting on the waters edge ."
    assert [phrase.text for phrase in dataset[4].phrases] == [
        "A dark-haired girl",
        "the waters edge",
    ]
    assert "Annotations/4945942737.xml" in format_problems(dataset)


def test_label_studio(shared_data):
    dataset = deixis.open_dataset(shared_data / "annotation_formats/label_studio")
    assert dataset.class_names == ["parasites", "white"]
    assert dataset[0].detections.boxes[0, 0] == pytest.approx(37.88706739526412 * 28)
    assert "task 1 has 2 annotations" in format_problems(dataset)


def test_odvg_with_both_kinds_of_box(shared_data):
    grounded, listed = deixis.open_dataset(shared_data / "annotation_formats/odvg")
    assert grounded.detections.spans == [[(19, 66)], [(0, 13)]]
    assert (listed.caption, listed.detections.labels) == (
        "dog. cat. apple.",
        ["dog", "cat", "apple"],
    )


def test_check_and_convert_do_not_import_torch(shared_data, tmp_path):
    code = (
        "import sys, deixis; deixis.check(sys.argv[1], sheet=sys.argv[2] + '.png');"
        "deixis.convert(sys.argv[1], sys.argv[2]); assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code, shared_data / "refcoco", tmp_path / "o"], check=True
    )
