"""A label belongs to exactly one image, or it is an error that says why."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deixis
from deixis.core.errors import DatasetError
from tests.datasets.builders import (
    build_coco_document,
    build_voc_xml,
    format_problems,
    list_objects,
    write_file,
    write_image,
)

ROW = "0 0.5 0.5 0.25 0.5\n"
FORMATS = ["yolo", "voc", "labelme", "coco", "cvat", "odvg", "label-studio"]
RECTANGLE = {"x": 10, "y": 10, "width": 25, "height": 50}


def write_distinct_image(path, shade):
    return write_image(path, pixels=np.full((60, 80, 3), shade, np.uint8))


def write_annotations(directory, format_name, stems):
    """Write one box for each stem, for images in `directory / "images"`."""
    names = [f"{stem}.png" for stem in stems]
    box = '<box label="cat" xtl="1" ytl="2" xbr="8" ybr="9"/>'
    instances = {"instances": [{"bbox": [1, 2, 8, 9], "category": "cat"}]}
    for stem, name in zip(stems, names, strict=True):
        if format_name == "yolo":
            write_file(directory / f"labels/{stem}.txt", ROW)
        elif format_name == "voc":
            write_file(
                directory / f"Annotations/{stem}.xml",
                build_voc_xml(("cat", 1, 2, 8, 9), filename=name),
            )
        elif format_name == "labelme":
            write_file(directory / f"labels/{stem}.json", {"imagePath": name, "shapes": []})
    if format_name == "coco":
        write_file(directory / "all.json", build_coco_document({}, names=names))
    elif format_name == "cvat":
        elements = "".join(f'<image name="{name}">{box}</image>' for name in names)
        write_file(directory / "all.xml", f"<annotations>{elements}</annotations>")
    elif format_name == "odvg":
        lines = (str({"filename": name, "detection": instances}) for name in names)
        write_file(directory / "all.jsonl", "\n".join(lines).replace("'", '"'))
    elif format_name == "label-studio":
        tasks = [{"data": {"image": name}, "annotations": [{"result": []}]} for name in names]
        write_file(directory / "all.json", tasks)


@given(
    format_name=st.sampled_from(FORMATS),
    groups=st.sampled_from([("train", "val"), ("day", "night")]),
    missing=st.sets(st.tuples(st.integers(0, 1), st.sampled_from("123")), min_size=1, max_size=4),
)
def test_missing_image_is_not_replaced_from_another_directory(format_name, groups, missing):
    with tempfile.TemporaryDirectory() as name:
        root, expected = Path(name), set()
        for index, group in enumerate(groups):
            write_annotations(root / group, format_name, "123")
            for stem in (stem for stem in "123" if (index, stem) not in missing):
                expected.add(write_distinct_image(root / group / f"images/{stem}.png", 99 * index))
        dataset = deixis.open_dataset(root)
        assert sorted(sample.image for sample in dataset if sample.image) == sorted(expected)
        assert "found" in format_problems(dataset)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("others", [["set/previews/1", "set/previews/2"], ["photos/1"]])
def test_missing_image_is_not_replaced_by_a_preview_or_from_outside(tmp_path, format_name, others):
    write_annotations(tmp_path / "set", format_name, "12")
    path = write_distinct_image(tmp_path / "set/images/2.png", 0)
    for name in others:
        write_distinct_image(tmp_path / f"{name}.png", 200)
    dataset = deixis.open_dataset(tmp_path / "set")
    assert [sample.image for sample in dataset if sample.image] == [path]
    assert "was not found" in format_problems(dataset)


@pytest.mark.parametrize("split", [None, "val"])
def test_yolo_config_does_not_borrow_an_image_of_another_split(tmp_path, split):
    write_file(tmp_path / "data.yaml", "train: train/images\nval: val/images\nnames: [cat]")
    for name in "train", "val":
        write_annotations(tmp_path / name, "yolo", "12")
        write_image(tmp_path / name / "images/2.png")
    write_image(tmp_path / "train/images/1.png")
    dataset = deixis.open_dataset(tmp_path, split=split)
    assert len(dataset) == (1 if split else 3)
    assert "val/labels/1.txt: the image 1 was not found" in format_problems(dataset)


def test_split_without_a_directory_uses_only_unclaimed_images(tmp_path):
    for stem in "12":
        write_image(tmp_path / f"train/{stem}.jpg")
    write_file(tmp_path / "train.json", build_coco_document({}, names=["1.jpg"]))
    write_file(tmp_path / "val.json", build_coco_document({}, names=["1.jpg", "2.jpg"]))
    dataset = deixis.open_dataset(tmp_path)
    assert [sample.image and sample.image.stem for sample in dataset] == ["1", None, "2"]
    assert "belongs to the split train" in format_problems(dataset)
    assert deixis.open_dataset(tmp_path, split="val")[0].image is None


def test_name_in_two_directories_is_ambiguous_unless_the_files_are_equal(tmp_path):
    write_file(tmp_path / "all.json", build_coco_document({}, names=["1.png"]))
    first = write_distinct_image(tmp_path / "left/1.png", 0)
    write_distinct_image(tmp_path / "right/1.png", 0)
    assert deixis.open_dataset(tmp_path)[0].image == first
    write_distinct_image(tmp_path / "right/1.png", 200)
    dataset = deixis.open_dataset(tmp_path)
    assert dataset[0].image is None
    assert "left/1.png or" in format_problems(dataset)
    assert deixis.open_dataset(tmp_path, images=first.parent)[0].image == first


@pytest.mark.parametrize("names", [["left/1.png"], ["/x/left/1.png", "/x/other/1.png"]])
def test_dropping_directories_does_not_reach_another_image(tmp_path, names):
    write_image(tmp_path / "right/1.png")
    dataset = deixis.open_dataset(
        write_file(tmp_path / "all.json", build_coco_document({}, names=names))
    )
    assert [sample.image for sample in dataset] == [None] * len(names)


def test_splits_share_a_trainval_image_directory(tmp_path):
    for split in "train", "val":
        write_file(
            tmp_path / split / "all.json",
            build_coco_document({}, names=[f"{split}_1.jpg", f"{split[0]}.jpg"]),
        )
        for stem in f"{split}_1", split[0]:
            write_image(tmp_path / f"trainval_images/{stem}.jpg")
    assert deixis.open_dataset(tmp_path).problems == []


def test_declared_name_does_not_take_the_image_of_another_file(tmp_path):
    for stem in "ab":
        write_file(tmp_path / f"{stem}.xml", build_voc_xml((stem, 1, 2, 8, 9), filename="b.jpg"))
    path = write_image(tmp_path / "b.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert [sample.image for sample in dataset] == [None, path]
    assert "belongs to another annotation" in format_problems(dataset)


def test_declared_name_selects_among_equal_stems(tmp_path):
    write_file(tmp_path / "a.xml", build_voc_xml(("cat", 1, 2, 8, 9), filename="a.png"))
    write_image(tmp_path / "a.jpg")
    path = write_image(tmp_path / "a.png")
    dataset = deixis.open_dataset(tmp_path)
    assert (dataset[0].image, dataset.problems) == (path, [])


def test_image_set_entry_that_matches_two_files_is_an_error(tmp_path):
    for name in "xy":
        write_file(tmp_path / f"Annotations/{name}/a.xml", build_voc_xml())
        write_image(tmp_path / f"JPEGImages/{name}/a.jpg")
    write_file(tmp_path / "ImageSets/Main/val.txt", "a\n")
    dataset = deixis.open_dataset(tmp_path)
    assert dataset.splits == []
    assert "matches several files" in format_problems(dataset)


@pytest.mark.parametrize("config", ["", "train: images\n"])
def test_yolo_label_for_two_images_with_one_stem_is_an_error(tmp_path, config):
    write_file(tmp_path / "data.yaml", config + "names: [cat]")
    write_annotations(tmp_path, "yolo", "ab")
    for name in "a.jpg", "a.png", "b.png":
        write_image(tmp_path / "images" / name)
    dataset = deixis.open_dataset(tmp_path)
    assert [sample.name for sample in dataset] == ["b.png"]
    assert any(problem.is_error and problem.file.name == "a.txt" for problem in dataset.problems)


@pytest.mark.parametrize("entry", ["", "data.yaml"])
@pytest.mark.parametrize(
    "misplaced",
    ["labels/a.txt", "labels/val/a.txt", "Annotations/a.txt", "labels/train/a.jpg.txt"],
)
def test_image_with_a_misplaced_yolo_label_is_not_a_negative(tmp_path, entry, misplaced):
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    for name in "train/a", "train/b", "train/background", "val/c":
        write_image(tmp_path / f"images/{name}.jpg")
    for path in misplaced, "labels/train/b.txt", "labels/val/c.txt":
        write_file(tmp_path / path, ROW)
    dataset = deixis.open_dataset(tmp_path / entry)
    counts = {sample.name: len(sample.detections) for sample in dataset}
    assert counts == {"b.jpg": 1, "background.jpg": 0, "c.jpg": 1}
    [problem] = dataset.problems
    assert (problem.file, problem.is_error) == (tmp_path / misplaced, True)


def test_misplaced_labels_outside_the_config_directory_are_searched_only_in_labels(tmp_path):
    config = write_file(tmp_path / "set/data.yaml", f"train: {tmp_path}/images/train\nnames: [cat]")
    for stem in "ab":
        write_image(tmp_path / f"images/train/{stem}.jpg")
    write_file(tmp_path / "labels/a.txt", ROW)
    write_file(tmp_path / "unrelated/b.txt", ROW)
    assert [sample.name for sample in deixis.open_dataset(config)] == ["b.jpg"]


def test_image_whose_yolo_rows_are_all_malformed_is_not_a_negative(tmp_path):
    for stem, row in ("a", ROW), ("b", "0 25 30 10 10"):
        write_file(tmp_path / f"{stem}.txt", row)
        write_image(tmp_path / f"{stem}.jpg")
    assert [sample.name for sample in deixis.open_dataset(tmp_path)] == ["a.jpg"]


def test_listed_image_that_was_deleted_with_its_labels_is_a_warning(tmp_path):
    write_file(tmp_path / "data.yaml", "train: train.txt\nval: val.txt\nnames: [cat]")
    write_file(tmp_path / "train.txt", "./images/a.jpg\n./images/deleted.jpg\n")
    write_file(tmp_path / "val.txt", "")
    write_image(tmp_path / "images/a.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert [sample.name for sample in dataset] == ["a.jpg"]
    assert [problem.is_error for problem in dataset.problems] == [False]


def build_result(label, target, **fields):
    value = RECTANGLE | {"rectanglelabels": [label]}
    return {"from_name": f"box_{target}", "to_name": target, "value": value, **fields}


def write_task(directory, data, results):
    for name in "a.jpg", "b.jpg":
        write_image(directory / name)
    write_file(
        directory / "export.json", [{"id": 1, "data": data, "annotations": [{"result": results}]}]
    )


def get_labels(directory):
    return {sample.name: sample.detections.labels for sample in deixis.open_dataset(directory)}


def test_label_studio_regions_follow_their_target(tmp_path):
    results = [build_result("dog", "right"), build_result("cat", "left")]
    write_task(tmp_path, {"left": "a.jpg", "right": "b.jpg"}, results)
    assert get_labels(tmp_path) == {"a.jpg": ["cat"], "b.jpg": ["dog"]}
    write_task(tmp_path, {"left": "a.jpg", "right": "b.jpg"}, results[:1])
    assert get_labels(tmp_path) == {"b.jpg": ["dog"]}  # a.jpg may be only a reference


def test_label_studio_regions_follow_their_item_index(tmp_path):
    write_task(tmp_path, {"pages": ["a.jpg", "b.jpg"]}, [build_result("cat", "x", item_index=1)])
    assert get_labels(tmp_path) == {"a.jpg": [], "b.jpg": ["cat"]}


@pytest.mark.parametrize("is_min", [False, True])
def test_label_studio_config_resolves_an_ambiguous_target(tmp_path, is_min):
    data, result = {"image": "a.jpg", "second": "b.jpg"}, build_result("cat", "view")
    write_task(tmp_path, data, [result])
    if is_min:
        write_file(tmp_path / "export.json", [data | {"box_view": [result["value"]]}])
    with pytest.raises(DatasetError, match=r"several images \(image, second\)"):
        deixis.open_dataset(tmp_path)
    tags = '<Image name="view" value="$second"/><RectangleLabels name="box_view" toName="view"/>'
    write_file(tmp_path / "label_config.xml", f"<View>{tags}</View>")
    assert get_labels(tmp_path) == {"b.jpg": ["cat"]}


def test_label_studio_upload_names_match_one_original(tmp_path):
    uploads = ["0a1b2c3d-site_photo_1.jpg", "aaaaaaaa-x.jpg", "bbbbbbbb-x.jpg"]
    region = RECTANGLE | {"original_width": 80, "original_height": 60}
    fields = {"annotation_id": 1, "box": [region], "label": [region | {"labels": ["word"]}]}
    write_file(
        tmp_path / "min.json", [fields | {"ocr": f"/data/upload/1/{name}"} for name in uploads]
    )
    path = write_image(tmp_path / "images/site photo (1).jpg")
    write_image(tmp_path / "images/x.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert [sample.image for sample in dataset] == [path, None, None]
    assert list_objects(dataset[0]) == [("word", 8, 6, 28, 36)]
    assert len(dataset.problems) == 2
