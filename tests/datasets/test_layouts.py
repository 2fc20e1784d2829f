"""Detection of formats, splits and image directories."""

from itertools import permutations

import pytest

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


def summarize_dataset(dataset, root):
    return [(s.split, s.image.relative_to(root).as_posix(), len(s.detections)) for s in dataset]


def test_official_coco_directory(tmp_path):
    for split in "train2017", "val2017":
        write_image(tmp_path / split / "a.jpg")
        write_file(tmp_path / f"annotations/instances_{split}.json", build_coco_document({}))
        write_file(
            tmp_path / f"annotations/person_keypoints_{split}.json", build_coco_document({}, {})
        )
    expected = [("train", "train2017/a.jpg", 1), ("val", "val2017/a.jpg", 1)]
    assert summarize_dataset(deixis.open_dataset(tmp_path), tmp_path) == expected
    write_file(tmp_path / "annotations/instances_train2017.json", '{"images": [], "categories": ')
    assert (
        summarize_dataset(deixis.open_dataset(tmp_path, split="val2017"), tmp_path) == expected[1:]
    )
    with pytest.raises(DatasetError, match="Its splits are: train, val"):
        deixis.open_dataset(tmp_path, split="test")


def test_roboflow_coco_with_a_placeholder_named_like_a_class(tmp_path):
    categories = [(0, "cat"), (1, "cat"), (2, "dog")]
    for split in "train", "valid":
        write_image(tmp_path / split / "a.jpg")
        document = build_coco_document({"category_id": 1}, categories=categories)
        write_file(tmp_path / split / "_annotations.coco.json", document)
    dataset = deixis.open_dataset(tmp_path)
    assert summarize_dataset(dataset, tmp_path) == [
        ("train", "train/a.jpg", 1),
        ("val", "valid/a.jpg", 1),
    ]
    assert [(c.id, c.name) for c in dataset.categories] == categories
    assert [s.detections.label_ids.tolist() for s in dataset] == [[1], [1]]


def test_category_ids_are_merged_across_splits(tmp_path):
    write_file(tmp_path / "train.json", build_coco_document({}))
    write_file(
        tmp_path / "val.json",
        build_coco_document({}, {"category_id": 2}, categories=[(1, "dog"), (2, "ant")]),
    )
    dataset = deixis.open_dataset(tmp_path)
    assert [(c.id, c.name) for c in dataset.categories] == [(1, "cat"), (2, "dog"), (3, "ant")]
    assert dataset[1].detections.label_ids.tolist() == [1, 2]
    assert "class ids differ" in format_problems(dataset)


@pytest.mark.parametrize(
    "config",
    [
        None,
        "train: images/train\nval: images/val\ntest:\n",
        "path: /home/else/set\ntrain: [images/train]\nval: images/val\n",
        "train: C:\\work\\set\\images\\train\nval: /content/set/images/val\n",
        "train: train.txt\nval: val.txt\n",
    ],
)
def test_ultralytics_layout(tmp_path, config):
    for split, rows in ("train", 1), ("val", 2):
        write_image(tmp_path / f"images/{split}/1.jpg")
        write_file(tmp_path / f"labels/{split}/1.txt", ROW * rows)
        if "train.txt" in str(config):
            write_file(tmp_path / f"{split}.txt", f"./images/{split}/1.jpg\n")
    if config:
        write_file(tmp_path / "set.yaml", config + "names: [cat]")
    dataset = deixis.open_dataset(tmp_path)
    expected = [("train", "images/train/1.jpg", 1), ("val", "images/val/1.jpg", 2)]
    assert summarize_dataset(dataset, tmp_path) == expected
    assert dataset.class_names == (["cat"] if config else ["0"])


def test_yolo_images_argument(tmp_path):
    write_file(tmp_path / "set/data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    for split in "train", "val":
        write_file(tmp_path / f"set/labels/{split}/1.txt", ROW)
        write_image(tmp_path / f"far/away/{split}/1.jpg")
    with pytest.raises(DatasetError, match="--images"):
        deixis.open_dataset(tmp_path / "set")
    dataset = deixis.open_dataset(tmp_path / "set", images=tmp_path / "far/away")
    expected = [("train", "far/away/train/1.jpg", 1), ("val", "far/away/val/1.jpg", 1)]
    assert summarize_dataset(dataset, tmp_path) == expected


def test_yolo_label_without_an_image_and_a_missing_split(tmp_path):
    write_file(tmp_path / "data.yaml", "train: train/images\nval: valid/images\nnames: [cat]")
    write_image(tmp_path / "train/images/a.jpg")
    for name in "a", "lost":
        write_file(tmp_path / f"train/labels/{name}.txt", ROW)
    dataset = deixis.open_dataset(tmp_path)
    assert summarize_dataset(dataset, tmp_path) == [("train", "train/images/a.jpg", 1)]
    assert "lost.txt: the image lost was not found" in format_problems(dataset)
    assert "valid/images, were not found" in format_problems(dataset)


def test_vocdevkit(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    for name in "abc":
        write_file(
            root / f"Annotations/{name}.xml",
            build_voc_xml((name, 1, 1, 9, 9), filename=f"{name}.jpg"),
        )
        write_image(root / f"JPEGImages/{name}.jpg")
        write_image(root / f"SegmentationClass/{name}.png")
    for name, lines in {"trainval": "a\n", "test": "b\r\n", "a_test": "b -1\n"}.items():
        write_file(root / f"ImageSets/Main/{name}.txt", lines)
    dataset = deixis.open_dataset(tmp_path)
    assert [(s.split, s.name) for s in dataset] == [
        ("train", "a.jpg"),
        ("test", "b.jpg"),
        (None, "c.jpg"),
    ]
    assert deixis.open_dataset(tmp_path, split="test").class_names == ["a", "b", "c"]


def test_ambiguous_format_requires_format_argument(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", build_voc_xml(("cat", 1, 1, 9, 9)))
    write_file(tmp_path / "first.json", build_coco_document({}))
    write_file(tmp_path / "second.json", build_coco_document({}))
    with pytest.raises(DatasetError, match="--from"):
        deixis.open_dataset(tmp_path)
    assert deixis.open_dataset(tmp_path, format="voc").format == "voc"
    with pytest.raises(DatasetError, match=r"first\.json, second\.json"):
        deixis.open_dataset(tmp_path, format="coco")


def test_missing_and_empty_directories(tmp_path):
    with pytest.raises(DatasetError, match="no file or directory"):
        deixis.open_dataset(tmp_path / "nothing")
    with pytest.raises(DatasetError, match="No annotations"):
        deixis.open_dataset(tmp_path)


@pytest.mark.parametrize("stem", ["test", "license_plate", "classes"])
def test_yolo_images_named_like_other_files(tmp_path, stem):
    write_file(tmp_path / "obj.names", "plate")
    write_file(tmp_path / f"labels/{stem}.txt", ROW)
    write_image(tmp_path / f"images/{stem}.jpg")
    write_image(tmp_path / "images/background.jpg")
    dataset = deixis.open_dataset(tmp_path)
    assert dataset.class_names == ["plate"]
    assert [len(sample.detections) for sample in dataset] == [1, 0]


def test_large_coco_file_in_any_key_order(tmp_path):
    document = build_coco_document(*[{}] * 2000, names=[f"{number}.jpg" for number in range(2000)])
    for keys in permutations(document):
        write_file(tmp_path / "a.json", {key: document[key] for key in keys})
        assert len(deixis.open_dataset(tmp_path)) == 2000


def test_empty_split_file_is_reported(tmp_path):
    write_file(tmp_path / "train/annotations/all.json", build_coco_document({}))
    write_file(tmp_path / "test/annotations/all.json", build_coco_document({}))
    write_file(tmp_path / "val/annotations/all.json", "")
    dataset = deixis.open_dataset(tmp_path)
    assert dataset.splits == ["train", "test"]
    assert "val/annotations/all.json: it is not valid JSON" in format_problems(dataset)


def test_one_directory_per_video(tmp_path):
    names = [f"video{number}/0.jpg" for number in range(150)]
    files = [write_image(tmp_path / "frames" / name) for name in names]
    dataset = deixis.open_dataset(
        write_file(tmp_path / "a.json", build_coco_document({}, names=names))
    )
    assert [sample.image for sample in dataset] == files


def test_yolo_labels_in_a_misnamed_directory_are_reported(tmp_path):
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    for images, labels in ("train", "train"), ("val", "valid"):
        write_image(tmp_path / f"images/{images}/a.jpg")
        write_file(tmp_path / f"labels/{labels}/a.txt", ROW)
    [problem] = deixis.open_dataset(tmp_path).problems
    assert problem.file == tmp_path / "labels/valid/a.txt"
    assert "not read" in problem.cause


def test_yolo_nc_mismatch_is_rejected(tmp_path):
    write_file(tmp_path / "data.yaml", "train: images\nnc: 3\nnames: [cat dog, fish]")
    with pytest.raises(DatasetError, match="`nc` is 3, but the number of `names` is 2"):
        deixis.open_dataset(tmp_path)


def test_labelimg_directories_with_their_own_class_lists(tmp_path):
    for number, names in enumerate(["cat", "cat\ndog"]):
        write_image(tmp_path / f"day{number}/{number}.jpg")
        write_file(tmp_path / f"day{number}/{number}.txt", f"{number}{ROW[1:]}")
        write_file(tmp_path / f"day{number}/classes.txt", names)
    assert [s.detections.labels for s in deixis.open_dataset(tmp_path)] == [["cat"], ["dog"]]
    write_file(tmp_path / "day1/classes.txt", "dog\ncat")
    with pytest.raises(DatasetError, match=r"Class 0 is 'dog' in .*day1 but 'cat'"):
        deixis.open_dataset(tmp_path)


def test_duplicate_base_names_keep_their_directories(tmp_path):
    write_file(tmp_path / "set/data.yaml", "val: images/val\nnames: [cat]")
    for directory in "a", "b":
        write_image(tmp_path / f"set/images/val/{directory}/1.jpg")
        write_file(tmp_path / f"set/labels/val/{directory}/1.txt", ROW)
    deixis.convert(tmp_path / "set", tmp_path / "out", image_files="none")
    copy = deixis.open_dataset(tmp_path / "out", images=tmp_path / "set/images/val")
    assert [sample.name for sample in copy] == ["a/1.jpg", "b/1.jpg"]
    assert [sample.image.parent.name for sample in copy] == ["a", "b"]


def test_cvat_voc_with_subdirectories_keeps_its_splits(tmp_path):
    for directory, subset in ("x", "Train"), ("y", "Test"):
        write_image(tmp_path / f"JPEGImages/{directory}/a.jpg")
        write_file(
            tmp_path / f"Annotations/{directory}/a.xml",
            build_voc_xml(filename=f"{directory}/a.jpg"),
        )
        write_file(tmp_path / f"ImageSets/Main/{subset}.txt", f"{directory}/a\n")
    dataset = deixis.open_dataset(tmp_path)
    expected = [("train", "JPEGImages/x/a.jpg", 0), ("test", "JPEGImages/y/a.jpg", 0)]
    assert (summarize_dataset(dataset, tmp_path), dataset.problems) == (expected, [])


def test_cvat_tracks_keep_their_subsets(tmp_path):
    box = '<box frame="0" xtl="1" ytl="2" xbr="8" ybr="9"/>'
    tracks = [f'<track label="{name}" subset="{name}">{box}</track>' for name in ("Train", "Test")]
    file = write_file(tmp_path / "annotations.xml", f"<annotations>{''.join(tracks)}</annotations>")
    actual = [(sample.split, sample.detections.labels) for sample in deixis.open_dataset(file)]
    assert actual == [("train", ["Train"]), ("test", ["Test"])]


@pytest.mark.parametrize(
    ("rotation", "box"),
    [(90.0, (20, 10, 30, 40)), (0.0, (10, 20, 40, 30)), ("left", (10, 20, 40, 30))],
)
def test_cvat_rotates_boxes_by_an_attribute_in_coco_and_voc(tmp_path, rotation, box):
    document = build_coco_document({"bbox": [10, 20, 30, 10], "attributes": {"rotation": rotation}})
    attribute = f"<attribute><name>rotation</name><value>{rotation}</value></attribute>"
    xml = build_voc_xml(("cat", 10, 20, 40, 30))
    xml = xml.replace("</object>", f"<attributes>{attribute}</attributes></object>")
    for file in write_file(tmp_path / "a.json", document), write_file(tmp_path / "a.xml", xml):
        assert list_objects(deixis.open_dataset(file)[0]) == [("cat", *box)]


def test_json_min_reports_skipped_annotations(tmp_path):
    box = {"x": 0, "y": 0, "width": 50, "height": 50}
    tasks = [
        {"id": 1, "image": "a.jpg", "label": [box | {"rectanglelabels": [name]}]}
        for name in ("cat", "dog")
    ]
    write_image(tmp_path / "a.jpg")
    dataset = deixis.open_dataset(write_file(tmp_path / "min.json", tasks))
    assert [list_objects(sample) for sample in dataset] == [[("dog", 0, 0, 40, 30)]]
    assert "only the last is used (not used: 1)" in format_problems(dataset)


def test_one_image_in_two_records_is_reported(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.json", build_coco_document({}, {"image_id": 2}, names=["a.jpg", "a.jpg"])
    )
    [problem] = deixis.check(tmp_path).problems
    assert (problem.file.name, problem.is_error) == ("a.jpg", False)
    assert "2 records use this image" in problem.cause
