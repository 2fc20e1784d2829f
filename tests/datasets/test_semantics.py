"""Classes, coordinate frames, groups and flags keep their meaning in every format."""

import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import deixis
from deixis.core.errors import DatasetError
from deixis.datasets.parsing.records import create_patch_shape
from tests.datasets.builders import (
    build_coco_document,
    build_voc_xml,
    format_problems,
    list_objects,
    write_coco_dataset,
    write_file,
    write_image,
)

CAT = ("cat", 10, 20, 40, 45)
ROW = "0 0.3125 0.54166667 0.375 0.41666667"
CVAT_BOX = '<box label="cat" xtl="10" ytl="20" xbr="40" ybr="45" {}>{}</box>'


def open_yolo(directory, rows, names="cat"):
    write_image(directory / "images/a.jpg")
    write_file(directory / "labels/a.txt", rows)
    write_file(directory / "classes.txt", names)
    return deixis.open_dataset(directory)


def open_cvat(directory, shapes):
    text = f'<annotations><image name="a.jpg" width="80" height="60">{shapes}</image></annotations>'
    return deixis.open_dataset(write_file(directory / "a.xml", text))


def test_blank_line_in_class_list_keeps_its_number(tmp_path):
    dataset = open_yolo(tmp_path, "2" + ROW[1:], "cat\n\ndog\nbird\n\n")
    assert (dataset[0].detections.labels, dataset.class_names) == (["dog"], ["cat", "dog", "bird"])
    assert "line 2 is blank" in format_problems(dataset)
    with pytest.raises(DatasetError, match=r"class 1, but line 2 of .*classes.txt is blank"):
        open_yolo(tmp_path, "1" + ROW[1:], "cat\n\ndog\nbird\n")


@pytest.mark.parametrize(
    "keypoints",
    ["0.3 0.4 2 0.2 0.7 2", "0.3 0.4 1 0 0 0 0.2 0.7 1", "0.3 0.4 0.9", "0.4 0.7 0.3 0.4 0.4 0.4"],
)
def test_keypoint_rows_without_a_config_give_their_boxes(tmp_path, keypoints):
    dataset = open_yolo(tmp_path, f"{ROW} {keypoints}")
    assert (dataset.task, list_objects(dataset[0])) == ("detect", [CAT])
    assert "keypoints (1)" in format_problems(dataset)


def test_keypoint_pairs_with_an_outlier_and_a_config_without_kpt_shape(tmp_path):
    write_file(tmp_path / "data.yaml", "train: images\nnames: [cat]")
    rows = [f"{ROW} 0.4 0.7 0.3 0.4 0.4 0.4"] * 4 + [f"{ROW} 0.4 0.7 0.3 0.4 0.9 0.9"]
    assert list_objects(open_yolo(tmp_path, "\n".join(rows))[0]) == [CAT] * 5


def test_rows_that_may_be_polygons_or_keypoints_need_a_config(tmp_path):
    ambiguous = "0 0.3 0.3 0.4 0.3 0.4 0.4 0.3 0.4\n"
    [problem] = open_yolo(tmp_path, ambiguous).problems
    assert problem.is_error and "kpt_shape" in problem.cause
    dataset = open_yolo(tmp_path, ambiguous + "0 0.7 0.7 0.9 0.7 0.9 0.9 0.7 0.9")
    assert (dataset.task, dataset.problems) == ("segment", [])
    write_file(tmp_path / "data.yaml", "train: images\nnames: [cat]")
    dataset = open_yolo(tmp_path, ambiguous)
    assert (list_objects(dataset[0]), dataset.problems) == ([("cat", 24, 18, 32, 24)], [])


@pytest.mark.parametrize("entry", ["", "data.yaml"])
def test_yolo_config_with_image_files_and_without_names(tmp_path, entry):
    for stem in "day", "night":
        write_image(tmp_path / f"images/{stem}.jpg")
        write_file(tmp_path / f"labels/{stem}.txt", ROW)
    write_file(tmp_path / "data.yaml", "train: [images/day.jpg]\nval: images/night.jpg\nnc: 2")
    dataset = deixis.open_dataset(tmp_path / entry)
    assert [(s.split, s.name) for s in dataset] == [("train", "day.jpg"), ("val", "night.jpg")]
    assert dataset.class_names == ["0", "1"]
    write_file(tmp_path / "classes.txt", "cat\ndog")
    assert list_objects(deixis.open_dataset(tmp_path / entry)[0]) == [CAT]


def test_yolo_config_never_sets_val_to_train(tmp_path):
    deixis.convert(
        write_coco_dataset(tmp_path / "in", build_coco_document({})), tmp_path / "out", "yolo"
    )
    assert "val" not in yaml.safe_load((tmp_path / "out/data.yaml").read_text())


def test_odvg_label_map_is_selected_by_name_or_not_at_all(tmp_path):
    write_file(tmp_path / "pets_label_map.json", {"0": "cat"})
    write_file(tmp_path / "cars_label_map.json", {"0": "van"})
    line = {"filename": "a.jpg", "detection": {"instances": [{"bbox": [1, 1, 9, 9], "label": 0}]}}
    assert deixis.open_dataset(write_file(tmp_path / "pets_val.jsonl", line)).class_names == ["cat"]
    assert "no single label map" in format_problems(
        deixis.open_dataset(write_file(tmp_path / "a.jsonl", line))
    )


def test_subset_has_the_category_ids_of_its_own_file(tmp_path):
    write_file(
        tmp_path / "train.json",
        build_coco_document({}, categories=[(1, "cat"), (2, "ant"), (3, "dog")]),
    )
    write_file(tmp_path / "val.json", build_coco_document({}, categories=[(1, "dog"), (2, "cat")]))
    dataset = deixis.open_dataset(tmp_path)
    assert [category.id for category in dataset.subset("train").categories] == [1, 2, 3]
    subset = dataset.subset("val")
    assert [(c.id, c.name) for c in subset.categories] == [(2, "cat"), (4, "ant"), (1, "dog")]
    assert subset[0].detections.label_ids.tolist() == [2]


def test_gqa_balanced_flag_survives_conversion(tmp_path):
    question = {"question": "Is it?", "imageId": "1", "answer": "yes"}
    questions = {str(n): question | {"isBalanced": n == 0} for n in range(2)}
    source = write_file(tmp_path / "in/questions.json", questions)
    deixis.convert(source, tmp_path / "out")
    for path in source, tmp_path / "out":
        assert [sample.is_balanced for sample in deixis.open_dataset(path)] == [True, False]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_label_studio_coco_export_of_a_rotated_image(tmp_path, orientation):
    converter = pytest.importorskip("label_studio_sdk.converter")
    path = write_image(tmp_path / "a.jpg", orientation=orientation)
    width, height = (60, 80) if orientation > 4 else (80, 60)
    values = {
        "rectanglelabels": {"x": 10, "y": 20, "width": 30, "height": 25, "rotation": 0},
        "polygonlabels": {"points": [[10, 20], [40, 20], [40, 45]]},
    }
    size = {"original_width": width, "original_height": height, "to_name": "image"}
    results = [
        size | {"from_name": tool, "type": tool, "value": value | {tool: ["cat"]}}
        for tool, value in values.items()
    ]
    task = {"id": 1, "data": {"image": str(path)}, "annotations": [{"result": results}]}
    tasks = write_file(tmp_path / "tasks.json", [task])
    tags = "".join(
        f'<{tag} name="{tag.lower()}" toName="image"><Label value="cat"/></{tag}>'
        for tag in ("RectangleLabels", "PolygonLabels")
    )
    config = f'<View><Image name="image" value="$image"/>{tags}</View>'
    exporter = converter.Converter(config, str(tmp_path), download_resources=False)
    exporter.convert_to_coco(str(tasks), str(tmp_path / "coco"), is_dir=False)
    expected = np.array([[0.1, 0.2, 0.4, 0.45]] * 2) * ([width, height] * 2)
    for file in tasks, tmp_path / "coco/result.json":
        dataset = deixis.open_dataset(file)
        np.testing.assert_allclose(dataset[0].detections.boxes, expected, atol=1e-3)
        assert dataset.problems == []


@pytest.mark.parametrize(
    ("size", "box", "expected", "is_error"),
    [
        ((80, 60), (10, 62, 20, 78), (10, 62, 20, 78), [False]),  # fits only the oriented image
        ((0, 0), (10, 62, 20, 78), (10, 62, 20, 78), []),
        ((0, 0), (62, 10, 78, 20), (40, 62, 50, 78), []),  # fits only the stored image
        ((0, 0), (10, 10, 20, 20), (10, 10, 20, 20), [True]),
    ],
)
def test_boxes_decide_the_frame_of_a_rotated_image(tmp_path, size, box, expected, is_error):
    write_image(tmp_path / "a.jpg", orientation=6)
    dataset = deixis.open_dataset(
        write_file(tmp_path / "a.xml", build_voc_xml(("cat", *box), size=size))
    )
    assert list_objects(dataset[0]) == [("cat", *expected)]
    assert [problem.is_error for problem in dataset.problems] == is_error


def test_cvat_groups_merge_masks_and_polygons_but_not_boxes(tmp_path):
    mask = '<mask label="pipe" rle="0, 4" left="{}" top="1" width="2" height="2" group_id="2"/>'
    polygon = '<polygon label="pipe" points="10,10;20,10;20,20;10,20" group_id="2"/>'
    boxes = CVAT_BOX.format('rotation="20" group_id="1"', "") * 2
    dataset = open_cvat(tmp_path, boxes + mask.format(1) + mask.format(5) + polygon)
    assert dataset[0].detections.labels == ["cat", "cat", "pipe"]
    assert list_objects(dataset[0])[2] == ("pipe", 1, 1, 20, 20)
    assert dataset[0].detections.masks[2].sum() == 108
    assert "grouping of boxes (1)" in format_problems(dataset)


def test_grouped_box_and_polygon_are_one_object(tmp_path):
    polygon = '<polygon label="cat" points="12,22;22,22;22,32;12,32" group_id="1"/>'
    [sample] = open_cvat(tmp_path, CVAT_BOX.format('group_id="1"', "") + polygon)
    assert (list_objects(sample), sample.detections.masks.sum()) == ([CAT], 100)


@given(arrays(bool, (4, 5)), st.integers(-6, 9), st.integers(-6, 9))
def test_patch_mask_equals_the_pasted_patch(patch, left, top):
    canvas = np.zeros((30, 30), bool)
    canvas[top + 10 : top + 14, left + 10 : left + 15] = patch
    shape = create_patch_shape("cat", patch, left, top, (7, 4))
    assert (shape.mask.decode() == canvas[10:14, 10:17]).all()


@pytest.mark.parametrize(
    ("flag", "column"), [("iscrowd", "crowd"), ("ignore", "difficult"), ("difficult", "difficult")]
)
def test_flags_are_read_from_every_format(tmp_path, flag, column):
    shape = {"label": "cat", "points": [[1, 1], [9, 1], [9, 9]], "flags": {flag: True}}
    attribute = CVAT_BOX.format("", f'<attribute name="{flag}">true</attribute>')
    value = {"x": 1, "y": 1, "width": 9, "height": 9, "rectanglelabels": ["cat"]}
    results = [{"id": "r", "value": value}, {"id": "r", "value": {"choices": [flag]}}]
    instance = {"bbox": [1, 1, 9, 9], "category": "cat", flag: 1}
    write_image(tmp_path / "a.jpg")
    for name, content in [
        ("a.json", build_coco_document({flag: 1})),
        ("a.json", build_coco_document({"attributes": {flag: True}})),
        ("a.json", {"imagePath": "a.jpg", "shapes": [shape]}),
        ("a.json", [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}]),
        ("a.jsonl", {"filename": "a.jpg", "detection": {"instances": [instance]}}),
        ("a.xml", build_voc_xml(CAT).replace("</name>", f"</name><{flag}>1</{flag}>")),
        ("a.xml", f'<annotations><image name="a.jpg">{attribute}</image></annotations>'),
    ]:
        [sample] = deixis.open_dataset(write_file(tmp_path / name, content))
        assert sample.detections.columns[column].tolist() == [True], content


def test_cvat_masks_exported_as_crowds_are_counted(tmp_path):
    entries = [{"iscrowd": crowd, "attributes": {"occluded": False}} for crowd in (0, 0, 1)]
    [problem] = deixis.open_dataset(
        write_coco_dataset(tmp_path, build_coco_document(*entries))
    ).problems
    assert "1 of 3 objects are crowds" in problem.cause


@pytest.mark.parametrize("area", [4800, 1, 0.15, float("inf")])
def test_area_that_contradicts_the_box_is_replaced(tmp_path, area):
    dataset = deixis.open_dataset(
        write_coco_dataset(tmp_path, build_coco_document({"area": area}, {"area": 500}))
    )
    assert dataset[0].detections.columns["area"].tolist() == [750, 500]
    assert "`area` contradicts the box of 1 objects" in format_problems(dataset)


@pytest.mark.parametrize("encoding", ["gb2312", "Shift_JIS", "Big5", "UTF-16", "UTF-8"])
def test_xml_is_read_in_its_declared_encoding(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + build_voc_xml(("犬", 1, 1, 9, 9))
    write_file(tmp_path / "a.xml", text.encode(encoding))
    assert deixis.open_dataset(tmp_path).class_names == ["犬"]


def test_xml_in_an_undeclared_encoding_asks_for_utf8(tmp_path):
    with pytest.raises(DatasetError, match="save it as UTF-8"):
        deixis.open_dataset(
            write_file(tmp_path / "a.xml", build_voc_xml(("狗", 1, 1, 9, 9)).encode("gbk"))
        )


HUGGING_FACE_ROW = json.dumps({"file_name": "a.jpg", "objects": {"bbox": [], "categories": []}})
UNSUPPORTED = {
    "Hugging Face": ("metadata.jsonl", f"{HUGGING_FACE_ROW}\n" * 2),
    "Create ML": ("a.json", [{"image": "a", "annotations": [{"label": "x", "coordinates": {}}]}]),
    "VIA": ("a.json", {"a": {"regions": [{"shape_attributes": {}}]}}),
    "Datumaro": ("a.json", {"categories": {}, "items": [{"annotations": [{"label_id": 0}]}]}),
    "Supervisely": ("a.jpg.json", {"objects": [{"classTitle": "cat"}]}),
    "BDD100K": ("a.json", [{"labels": [{"category": "car", "box2d": {}}]}]),
    "SageMaker": ("a.manifest", '{"source-ref": "a"}\n' * 2),
    "CSV": ("a.csv", "filename,class,xmin,ymin,xmax,ymax\n"),
    "Open Images": ("a.csv", "ImageID,Source,LabelName,XMin\n"),
    "DOTA": ("a.txt", "1 1 9 1 9 9 1 9 plane 0\n"),
    "KITTI": ("a.txt", "Car 0.0 0 -1.5 10 20 40 45 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n"),
    "MOT": ("gt.txt", "1,1,912,484,97,109,0,7,1\n"),
    "VisDrone": ("a.txt", "684,8,273,116,0,0,0,0\n"),
    "TFRecord": ("a.tfrecord", b"\1\2"),
}


@pytest.mark.parametrize("format_name", UNSUPPORTED)
def test_unsupported_export_is_rejected_by_name(tmp_path, format_name):
    name, content = UNSUPPORTED[format_name]
    for path in write_file(tmp_path / name, content), tmp_path:
        with pytest.raises(DatasetError, match=f"its format, .*{format_name}.* is not supported"):
            deixis.open_dataset(path)
    assert (
        deixis.open_dataset(write_coco_dataset(tmp_path, build_coco_document({}))).format == "coco"
    )
