"""Irregular files give the result of the clean file, or an error that states the cause."""

import json
import unicodedata

import numpy as np
import pytest

import deixis
from deixis.core.errors import DatasetError
from deixis.core.masks import Rle
from deixis.media.images import read_image
from tests.datasets.builders import (
    build_coco_document,
    build_voc_xml,
    format_problems,
    list_objects,
    write_coco_dataset,
    write_file,
    write_image,
)

CAT = [("cat", 10, 20, 40, 45)]
YOLO_CAT = "0 0.3125 0.54166667 0.375 0.41666667\n"


@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 2, 3), (90, 7, 13)])
@pytest.mark.parametrize("to", ["coco", "yolo", "voc", "label-studio", "odvg"])
def test_conversion_preserves_category_ids_and_unused_categories(tmp_path, ids, to):
    categories = list(zip(ids, ["cat", "placeholder", "dog"], strict=True))
    document = build_coco_document({}, {"category_id": ids[2]}, categories=categories)
    deixis.convert(write_coco_dataset(tmp_path / "in", document), tmp_path / "middle", to)
    deixis.convert(tmp_path / "middle", tmp_path / "out")
    result = json.loads((tmp_path / "out/annotations.json").read_text())
    assert result["categories"] == document["categories"]
    assert [entry["category_id"] for entry in result["annotations"]] == [ids[0], ids[2]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_with_string_ids_and_without_optional_fields(tmp_path, encoding):
    document = build_coco_document(
        {"image_id": "1", "category_id": "2", "id": "a"}, categories=[("2", "café")]
    )
    text = json.dumps(document, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    write_file(tmp_path / "labels.JSON", text.encode(encoding))
    write_image(tmp_path / "a.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert (list_objects(dataset[0]), dataset.problems) == ([("café", 10, 20, 40, 45)], [])
    columns = dataset[0].detections.columns
    assert (columns["area"][0], columns["crowd"][0], dataset.categories[0].id) == (750, False, 2)


def test_iscrowd_as_a_string(tmp_path):
    [sample] = deixis.open_dataset(
        write_coco_dataset(tmp_path, build_coco_document({"iscrowd": "0"}, {"iscrowd": "1"}))
    )
    assert sample.detections.columns["crowd"].tolist() == [False, True]


@pytest.mark.parametrize(
    "names", ["names: [cat, 'no']", "names:\n  1: no\n  0: cat", "names:\n- cat\n- no"]
)
def test_yolo_names_line_ends_and_images_without_objects(tmp_path, names):
    config = f"\ufefftrain: ../train/images\nval: ..\\valid\\images\n{names}\n"
    write_file(tmp_path / "data.yaml", config.replace("\n", "\r\n"))
    for name in "train/images/a.JPG", "train/images/empty.png", "valid/images/absent.jpg":
        write_image(tmp_path / name)
    write_file(tmp_path / "train/labels/a.TXT", "\ufeff\r\n" + YOLO_CAT.replace("\n", " \r\n\r\n"))
    write_file(tmp_path / "train/labels/empty.txt", "")
    dataset = deixis.open_dataset(tmp_path)
    assert [(s.split, list_objects(s)) for s in dataset] == [
        ("train", CAT),
        ("train", []),
        ("val", []),
    ]
    assert (dataset.class_names, dataset.problems) == (["cat", "no"], [])


@pytest.mark.parametrize(
    "row", ["0\t0,3125\t0,54166667\t0,375\t0,41666667", "0.0,0.3125,0.54166667,0.375,4.1666667e-1"]
)
def test_yolo_row_separators_and_number_formats(tmp_path, row):
    write_file(tmp_path / "classes.txt", "cat\n")
    write_file(tmp_path / "a.txt", row)
    write_image(tmp_path / "a.jpg")
    assert list_objects(deixis.open_dataset(tmp_path)[0]) == CAT


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("7 0.5 0.5 0.1 0.1", "class 7 is not among"),
        ("0 25 30 10 10", "looks like pixels"),
        ("0 0.5 0.5 0.1", "four numbers"),
        ("cat 0.5 0.5 0.1 0.1", "'cat'"),
        ("0 0.5 0.5 nan 0.1", "non-finite"),
    ],
)
def test_malformed_yolo_row_is_reported_and_skipped(tmp_path, row, cause):
    write_file(tmp_path / "classes.txt", "cat\n")
    write_file(tmp_path / "labels/a.txt", YOLO_CAT + row)
    write_image(tmp_path / "images/a.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert list_objects(dataset[0]) == CAT
    [problem] = dataset.problems
    assert (problem.file.name, problem.is_error) == ("a.txt", True)
    assert cause in problem.cause


def test_voc_filename_and_size_mismatches_are_reported(tmp_path):
    write_file(tmp_path / "Annotations/renamed.xml", build_voc_xml(*CAT, filename="resized.jpg"))
    write_file(
        tmp_path / "Annotations/resized.xml",
        build_voc_xml(*CAT, filename="resized.jpg", size=(640, 480)),
    )
    write_file(
        tmp_path / "Annotations/unknown.xml", build_voc_xml(*CAT, filename="other.jpg", size=(0, 0))
    )
    write_file(tmp_path / "Annotations/torn.xml", build_voc_xml(*CAT)[:7])
    for name in "renamed", "resized", "other":
        write_image(tmp_path / f"JPEGImages/{name}.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert [s.image.stem for s in dataset] == ["renamed", "resized", "other"]
    assert all(list_objects(s) == CAT and s.detections.image_size == (80, 60) for s in dataset)
    actual = {problem.file.name: problem.cause for problem in dataset.problems}
    assert "names the image resized.jpg" in actual["renamed.xml"]
    assert "recorded as 640×480 but is 80×60" in actual["resized.xml"]
    assert "not valid XML" in actual["torn.xml"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_boxes_and_masks_follow_exif_orientation(tmp_path, orientation, drawn_on):
    stored = np.zeros((60, 80, 3), np.uint8)
    stored[5:20, 10:40] = 255
    file = write_image(tmp_path / "a.png", orientation=orientation, pixels=stored)
    upright = np.asarray(read_image(file))[..., 0] > 0
    mask = Rle.encode(upright if drawn_on == "upright" else stored[..., 0] > 0)
    x1, y1, x2, y2 = mask.box
    box = {"bbox": [x1, y1, x2 - x1, y2 - y1]}
    polygon = box | {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
    runs = box | {"segmentation": mask.to_coco()}
    write_file(
        tmp_path / "a.json",
        build_coco_document(polygon, runs, names=["a.png"], size=(mask.width, mask.height)),
    )
    dataset = deixis.open_dataset(tmp_path)
    actual = dataset[0].detections
    assert (actual.image_size, dataset.problems) == ((60, 80), [])
    assert (actual.boxes == Rle.encode(upright).box).all()
    assert (actual.masks == upright).all()


def test_ambiguous_exif_orientation_is_reported(tmp_path):
    write_image(tmp_path / "a.jpg", orientation=3)
    dataset = deixis.open_dataset(write_file(tmp_path / "a.json", build_coco_document({})))
    assert list_objects(dataset[0]) == CAT
    assert "taken as upright" in format_problems(dataset)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ({"bbox": [40, 20, -30, 25]}, "negative width"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "normalized"),
        ({"bbox": [200, 20, 30, 25]}, "outside the image"),
        ({"bbox": [1, 2, float("inf"), 4]}, "non-finite"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": None}, "four numbers"),
        ({"category_id": 9}, "no category with the id 9"),
        ({"image_id": 9}, "no image with the id 9"),
    ],
)
def test_invalid_annotation_is_reported(tmp_path, annotation, cause):
    dataset = deixis.open_dataset(write_coco_dataset(tmp_path, build_coco_document({}, annotation)))
    assert list_objects(dataset[0]) == CAT
    [problem] = dataset.problems
    assert problem.is_error
    assert cause in problem.cause


@pytest.mark.parametrize(
    "mask",
    [
        [[0, 0, 1e12, 0, 5, 5]],
        [[-300, -300, 300, 300] * 1000],
        [[0, 0, 9, 0, 5, 5, 1]],
        [["a", 0, 9, 0, 5, 5]],
        {"size": [2, 2], "counts": [0, 4]},
        {"size": [60, 80], "counts": "0"},
    ],
)
def test_invalid_mask_falls_back_to_box(tmp_path, mask):
    dataset = deixis.open_dataset(
        write_coco_dataset(tmp_path, build_coco_document({"segmentation": mask}))
    )
    assert (list_objects(dataset[0]), dataset[0].detections.regions) == (CAT, None)
    assert "mask" in format_problems(dataset)


def test_duplicate_image_ids_are_rejected(tmp_path):
    document = build_coco_document({}, names=["a.jpg", "b.jpg"])
    document["images"][1]["id"] = 1
    with pytest.raises(DatasetError, match="two images have the id 1"):
        deixis.open_dataset(write_file(tmp_path / "a.json", document))


def test_image_names_match_across_unicode_forms_case_and_path_prefixes(tmp_path):
    write_image(tmp_path / "images" / unicodedata.normalize("NFD", "Café au lait.JPG"))
    write_image(tmp_path / "images/sub/b.png")
    names = ["café au lait.jpg", "C:\\Users\\me\\sub\\b.png"]
    dataset = deixis.open_dataset(
        write_file(tmp_path / "a.json", build_coco_document({}, names=names))
    )
    assert not dataset.problems
    assert all(sample.image.is_file() for sample in dataset)


def test_missing_image_is_not_matched_by_base_name(tmp_path):
    for name in "train/1.jpg", "train/2.jpg", "val/1.jpg", "b/3.jpg":
        write_image(tmp_path / name)
    names = ["1.jpg", "2.jpg", "a/3.jpg", "b/3.jpg"]
    dataset = deixis.open_dataset(
        write_file(tmp_path / "annotations/val.json", build_coco_document({}, names=names))
    )
    assert [s.image for s in dataset] == [tmp_path / "val/1.jpg", None, None, tmp_path / "b/3.jpg"]
    with pytest.raises(DatasetError, match="--images"):
        dataset[1].require_image()


@pytest.mark.parametrize("entity", ['"aaaa"', 'SYSTEM "{secret}"'])
def test_xml_entities_are_never_expanded(tmp_path, entity):
    secret = write_file(tmp_path / "secret", "aaaa").as_uri()
    header = f"<!DOCTYPE annotation [<!ENTITY x {entity.format(secret=secret)}>]>"
    with pytest.raises(DatasetError, match="entities"):
        deixis.open_dataset(
            write_file(tmp_path / "a.xml", header + build_voc_xml(("&x;", 1, 1, 9, 9)))
        )


def test_yaml_tags_and_download_scripts_are_never_run(tmp_path):
    marker = tmp_path / "ran"
    tag = f"!!python/object/apply:os.mkdir ['{marker}']"
    write_file(
        tmp_path / "data.yaml", f"train: images\nnames: [cat]\nx: {tag}\ndownload: mkdir {marker}"
    )
    write_file(tmp_path / "labels/a.txt", YOLO_CAT)
    write_image(tmp_path / "images/a.jpg")
    assert list_objects(deixis.open_dataset(tmp_path)[0]) == CAT
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(build_coco_document({}))[:-9], "not valid JSON"),
        ("a.json", "", "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        (
            "a.json",
            json.dumps(build_coco_document({})).replace("cat", "\xe9", 1).encode("cp1252"),
            "UTF-8",
        ),
        ("a.json", [{"image_id": 1, "category_id": 1, "score": 1}], "predictions"),
        ("a.zip", "PK", "unpack"),
        ("data.yaml", "names: [cat\n", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_file_error_states_cause(tmp_path, name, content, cause):
    with pytest.raises(DatasetError, match=cause):
        deixis.open_dataset(write_file(tmp_path / name, content))


def test_class_names_are_stripped_and_nfc_normalized(tmp_path):
    labels = ["café", " café ", unicodedata.normalize("NFD", "café"), None]
    shapes = [{"label": label, "points": [[1, 1], [9, 1], [9, 9]]} for label in labels]
    dataset = deixis.open_dataset(
        write_file(tmp_path / "a.json", {"imagePath": "a.jpg", "shapes": shapes})
    )
    assert dataset[0].detections.labels == ["café"] * 3
    assert "shape 4: it has no class name" in format_problems(dataset)


def test_expression_with_invalid_box_is_skipped(tmp_path):
    entry = {"img_id": "COCO_train2014_1_1", "sents": "cat", "width": 80, "height": 60}
    entries = [entry | {"bbox": box} for box in ([1, 1, 9, 9], [1, 1, -9, 9])]
    dataset = deixis.open_dataset(write_file(tmp_path / "a.json", entries))
    assert [len(sample.detections) for sample in dataset] == [1]
    assert "negative" in format_problems(dataset)


def test_null_question_is_reported(tmp_path):
    questions = {key: {"question": text, "imageId": "a"} for key, text in [(1, "Why?"), (2, None)]}
    dataset = deixis.open_dataset(write_file(tmp_path / "a.json", questions))
    assert [sample.caption for sample in dataset] == ["Why?"]
    assert "`question` must be a non-empty string, got None" in format_problems(dataset)


def test_odvg_as_json_array_with_nan_size(tmp_path):
    instances = [{"bbox": [10, 20, 40, 45], "category": "cat"}]
    entry = {"filename": "a.jpg", "width": np.nan, "detection": {"instances": instances}}
    write_image(tmp_path / "a.jpg")
    dataset = deixis.open_dataset(write_file(tmp_path / "a.json", [entry]))
    assert (list_objects(dataset[0]), dataset.problems) == (CAT, [])


def test_yolo_config_path_in_another_case_keeps_negatives(tmp_path):
    write_file(tmp_path / "data.yaml", "train: Images\nnames: [cat]")
    write_file(tmp_path / "labels/a.txt", YOLO_CAT)
    for stem in "ab":
        write_image(tmp_path / f"images/{stem}.jpg")
    assert [list_objects(sample) for sample in deixis.open_dataset(tmp_path)] == [CAT, []]
