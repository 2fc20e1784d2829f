"""Format-specific annotation types."""

import base64
import os
import pickle

import numpy as np
import pytest

import deixis
from deixis.core.errors import DatasetError
from deixis.core.masks import Rle
from tests.datasets.builders import (
    build_coco_document,
    build_voc_xml,
    format_problems,
    list_objects,
    write_file,
    write_image,
)

SQUARE = [10, 10, 20, 10, 20, 20, 10, 20]


def compute_mask_areas(sample):
    return sample.detections.masks.sum(axis=(1, 2)).tolist()


def count_phrase_boxes(sample):
    return [(phrase.text, len(sample.select_phrase_objects(phrase))) for phrase in sample.phrases]


def convert_and_open(dataset, directory, to):
    return deixis.open_dataset(deixis.convert(dataset, directory / to, to).output_directory)


def test_lvis(tmp_path):
    document = build_coco_document({"segmentation": [SQUARE]}, categories=[(5, "cat"), (9, "dog")])
    entry = document["images"][0]
    del entry["file_name"]
    entry["coco_url"] = "http://images.cocodataset.org/train2017/a.jpg"
    entry |= {"neg_category_ids": [9], "not_exhaustive_category_ids": [5]}
    document["categories"][0]["frequency"] = "r"
    file = write_image(tmp_path / "set/train2017/a.jpg")
    dataset = deixis.open_dataset(write_file(tmp_path / "set/lvis_v1_val.json", document))
    assert dataset[0].image == file
    for read in dataset, convert_and_open(dataset, tmp_path, "coco"):
        assert read.is_federated
        assert (read[0].absent, read[0].incomplete, read.categories[0].frequency) == ({1}, {0}, "r")


def test_labelme(tmp_path):
    patch = write_image(tmp_path / "patch.png", pixels=np.eye(3, dtype=bool)).read_bytes()
    square = np.reshape(SQUARE, (4, 2))
    shapes = [
        {"shape_type": "rectangle", "points": [[40, 45], [10, 20]]},
        {"shape_type": "polygon", "points": square.tolist(), "group_id": 0},
        {"shape_type": "polygon", "points": (square + 20).tolist(), "group_id": 0},
        {"shape_type": "circle", "points": [[30, 30], [33, 34]]},
        {
            "shape_type": "mask",
            "points": [[4, 5], [6, 7]],
            "mask": base64.b64encode(patch).decode(),
        },
        {"shape_type": "point", "points": [[1, 1]]},
    ]
    embedded = base64.b64encode(write_image(tmp_path / "x.jpg").read_bytes()).decode()
    document = {"shapes": [shape | {"label": "a"} for shape in shapes], "imagePath": "..\\gone.jpg"}
    document |= {"imageData": embedded, "imageWidth": 80, "imageHeight": 60}
    dataset = deixis.open_dataset(write_file(tmp_path / "set/gone.json", document))
    boxes = [(10, 20, 40, 45), (10, 10, 40, 40), (25, 25, 35, 35), (4, 5, 7, 8)]
    assert [row[1:] for row in list_objects(dataset[0])] == boxes
    assert dataset[0].detections.columns["has_mask"].tolist() == [False, True, True, True]
    assert compute_mask_areas(dataset[0])[1::2] == [200, 3]
    assert "point (1)" in format_problems(dataset)
    assert convert_and_open(dataset, tmp_path, "coco")[0].image.name == "gone.jpg"


def test_cvat(tmp_path):
    text = """<annotations><image name="a.jpg" width="80" height="60" subset="Validation">
      <box label="a" xtl="10" ytl="20" xbr="50" ybr="30" rotation="90"/>
      <polygon label="a" points="10,10;20,10;20,20;10,20"/>
      <ellipse label="a" cx="30" cy="30" rx="10" ry="5"/>
      <mask label="a" rle="1, 2, 2, 1" left="4" top="5" width="3" height="2"/>
      <tag label="a"/></image></annotations>"""
    dataset = deixis.open_dataset(write_file(tmp_path / "annotations.xml", text))
    boxes = [(25, 5, 35, 45), (10, 10, 20, 20), (20, 25, 40, 35), (5, 5, 7, 7)]
    assert [row[1:] for row in list_objects(dataset[0])] == boxes
    assert dataset[0].detections.masks[3, 5:7, 4:7].tolist() == [[0, 1, 1], [0, 0, 1]]
    assert dataset.splits == ["val"]
    assert "tag (1)" in format_problems(dataset)


def test_cvat_tracks(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="8" ybr="9"/>'
    track = f'<track label="car">{box.format(3, 0)}{box.format(4, 1)}</track>'
    write_file(tmp_path / "annotations.xml", f"<annotations>{track}</annotations>")
    write_image(tmp_path / "images/frame_000003.PNG")
    [sample] = deixis.open_dataset(tmp_path)
    assert (sample.name, list_objects(sample)) == ("frame_000003.PNG", [("car", 1, 2, 8, 9)])


def test_label_studio(tmp_path):
    size = {"original_width": 80, "original_height": 60, "from_name": "label"}
    box = {"x": 50, "y": 50, "width": 25, "height": 10}
    results = [
        size | {"id": "p", "value": box | {"rotation": 90, "rectanglelabels": ["turned"]}},
        size | {"id": "q", "value": box},
        size | {"id": "q", "value": box | {"labels": ["apart"]}},
    ]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    tasks = [
        {"data": {"photo": "/data/upload/1/0a1b2c3d-my%20cat.jpg"}, "annotations": annotations},
        {"data": {"photo": "todo.jpg"}, "annotations": []},
    ]
    file = write_image(tmp_path / "images/my cat.jpg")
    dataset = deixis.open_dataset(write_file(tmp_path / "export.json", tasks))
    [sample] = dataset
    assert list_objects(sample) == [("turned", 34, 30, 40, 50), ("apart", 40, 30, 60, 36)]
    assert sample.image == file
    assert "unannotated task (1)" in format_problems(dataset)
    short = [{"image": "my cat.jpg", "label": [size | box | {"rectanglelabels": ["a"]}]}]
    [sample] = deixis.open_dataset(write_file(tmp_path / "min.json", short))
    assert list_objects(sample) == [("a", 40, 30, 60, 36)]


def test_yolo_polygons_and_keypoints(tmp_path):
    write_image(tmp_path / "images/a.jpg", (100, 100))
    write_file(tmp_path / "labels/a.txt", "0 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2")
    write_file(tmp_path / "data.yaml", "train: images\nnames: [a]")
    assert compute_mask_areas(deixis.open_dataset(tmp_path)[0]) == [100]
    write_file(tmp_path / "data.yaml", "train: images\nnames: [a]\nkpt_shape: [2, 2]")
    dataset = deixis.open_dataset(tmp_path)
    assert (dataset.task, list_objects(dataset[0])) == ("detect", [("a", 0, 5, 20, 15)])


def test_mdetr_captions(tmp_path):
    document = build_coco_document(
        {"tokens_positive": [[0, 7]]},
        {"tokens_positive": [[0, 8]], "bbox": [1, 1, 5, 5]},
        {"tokens_positive": [[14, 20]]},
    )
    document["images"][0] |= {"caption": "Two men hold a cup.", "width": "80", "height": "60"}
    document["images"][0]["tokens_positive_eval"] = [[[0, 7]], [[13, 18]]]
    dataset = deixis.open_dataset(write_file(tmp_path / "flickr.json", document))
    assert (dataset.format, dataset.task, dataset.categories) == ("mdetr", "ground", [])
    assert count_phrase_boxes(dataset[0]) == [("Two men", 2), ("a cup", 1)]
    document["images"][0]["dataset_name"] = "refcoco"
    dataset = deixis.open_dataset(write_file(tmp_path / "flickr.json", document))
    assert (dataset.task, count_phrase_boxes(dataset[0])) == ("refer", [("Two men hold a cup.", 3)])
    assert dataset[0].mentions.labels == ["Two men", "Two men ", " cup."]


def test_mdetr_expressions_keep_mentions(tmp_path):
    document = build_coco_document(
        {"tokens_positive": [[4, 7]], "isfinal": True},
        {"tokens_positive": [[15, 18]], "isfinal": False, "bbox": [1, 1, 5, 5]},
        {"tokens_positive": [], "isfinal": False},
        {"tokens_positive": [], "image_id": 2},
        {"tokens_positive": [[4, 7]], "image_id": 3, "bbox": [1, 1, -5, 5]},
        {"tokens_positive": [[15, 18]], "image_id": 3, "isfinal": False},
        names=("a.jpg", "b.jpg", "c.jpg"),
    )
    for entry in document["images"]:
        entry["caption"] = "the cat by the dog"
    first, second = deixis.open_dataset(
        write_file(tmp_path / "a.json", document)
    )  # c has no target
    assert count_phrase_boxes(first) == [("the cat by the dog", 1)]
    assert (first.mentions.labels, first.mentions.spans) == (["cat", "dog"], [[(4, 7)], [(15, 18)]])
    assert first.mentions.columns["referred"].tolist() == [True, False]
    assert first.mentions.boxes[1].tolist() == [1, 1, 6, 6]
    assert second.mentions.spans == [[(0, 18)]]


def test_caption_without_spans_is_detection_task(tmp_path):
    document = build_coco_document({})
    document["images"][0]["caption"] = "A cat."
    assert deixis.open_dataset(write_file(tmp_path / "a.json", document)).task == "detect"


def test_odvg(tmp_path):
    regions = [
        {"bbox": [[1, 1, 9, 9], [2, 2, 8, 8]], "phrase": "Men"},
        {"bbox": [1, 1, 5, 5], "phrase": "a hat"},
    ]
    line = {"filename": "a.jpg", "grounding": {"caption": "women and men", "regions": regions}}
    [sample] = deixis.open_dataset(write_file(tmp_path / "a.jsonl", line))
    assert sample.caption == "women and men. a hat"
    assert [phrase.spans for phrase in sample.phrases] == [((10, 13),), ((15, 20),)]
    write_file(tmp_path / "label_map.json", {"0": "cat", "1": "dog"})
    line = {"filename": "a.jpg", "detection": {"instances": [{"bbox": [1, 1, 9, 9], "label": 1}]}}
    dataset = deixis.open_dataset(write_file(tmp_path / "a.jsonl", line))
    assert (dataset.class_names, list_objects(dataset[0])) == (
        ["cat", "dog"],
        [("dog", 1, 1, 9, 9)],
    )


def test_flickr30k_entities(tmp_path):
    root = tmp_path / "set"
    sentence = "[/EN#1/people A man] hugs [/EN#1/people/other himself] in [/EN#2/scene a park] ."
    write_file(root / "Sentences/7.txt", f"{sentence}\nNothing .\n")
    scene = "<object><name>2</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"
    write_file(
        root / "Annotations/7.xml", build_voc_xml((1, 1, 2, 30, 40)).replace("</annotation>", scene)
    )
    write_file(root / "val.txt", "7\n")
    write_image(root / "flickr30k-images/7.jpg")
    dataset = deixis.open_dataset(root)
    assert (dataset.splits, dataset.problems, len(dataset)) == (["val"], [], 2)
    assert dataset[0].caption == "A man hugs himself in a park ."
    assert dataset[0].detections.spans == [[(0, 5), (11, 18)]]
    assert dataset[0].phrases[1].types == ("people", "other")
    assert convert_and_open(dataset, tmp_path, "coco")[0].phrases == dataset[0].phrases
    for read in dataset, convert_and_open(dataset, tmp_path, "odvg"):
        assert count_phrase_boxes(read[0]) == [("A man", 1), ("himself", 1)]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_original_refcoco(tmp_path, protocol):
    sentences = [{"sent": "left cat"}, {"sent": "the café cat"}]
    refs = [
        {"ann_id": 1, "image_id": 1, "split": split, "sentences": sentences}
        for split in ("train", "testA")
    ]
    write_file(tmp_path / "refcoco/refs(unc).p", pickle.dumps(refs, protocol))
    write_file(tmp_path / "refcoco/refs(google).p", pickle.dumps([], protocol))
    write_file(
        tmp_path / "refcoco/instances.json", build_coco_document({}, {"segmentation": [SQUARE]})
    )
    file = write_image(tmp_path / "images/mscoco/images/train2014/a.jpg")
    dataset = deixis.open_dataset(tmp_path / "refcoco", split="testa")
    assert [(s.caption, s.image, compute_mask_areas(s)) for s in dataset] == [
        ("left cat", file, [100]),
        ("the café cat", file, [100]),
    ]


def test_pickle_with_code_is_rejected(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DatasetError, match="never run"):
        deixis.open_dataset(write_file(tmp_path / "refs(unc).p", pickle.dumps([Code()])))
    assert not (tmp_path / "ran").exists()


def test_phrasecut(tmp_path):
    task = {"image_id": 7, "phrase": "red cups", "phrase_structure": {"type": "attribute"}}
    task["instance_boxes"] = [[10, 10, 11, 11]] * 2
    task["Polygons"] = [[np.reshape(SQUARE, (4, 2)).tolist()]] * 2
    write_file(tmp_path / "set/refer_val.json", [task])
    write_file(tmp_path / "set/image_data_split.json", [{"image_id": 7, "width": 80, "height": 60}])
    dataset = deixis.open_dataset(tmp_path / "set")
    for read in dataset, convert_and_open(dataset, tmp_path, "coco"):
        assert (read.task, read[0].question_type) == ("refer", "attribute")
        assert compute_mask_areas(read[0]) == [121, 121]  # with the outline


def test_clevr_ref(tmp_path):
    mask = np.zeros((320, 480), bool)
    mask[5:9, 100:130] = True
    runs = ",".join(map(str, Rle.encode(mask.T).counts))
    scene = {"image_index": 0, "image_filename": "a.png", "obj_mask": {"1": "153600", "2": runs}}
    write_file(tmp_path / "scenes/clevr_ref+_val_scenes.json", {"scenes": [scene]})
    entry = {"image_index": 0, "image_filename": "a.png", "refexp": "The cubes"}
    entry["program"] = [{"_output": [0, 1]}, {"_output": [1]}]
    write_file(tmp_path / "refexps/clevr_ref+_val_refexps.json", {"refexps": [entry]})
    [sample] = deixis.open_dataset(tmp_path)
    assert list_objects(sample) == [("The cubes", 100, 5, 130, 9)]
    assert (sample.detections.masks == mask).all()


def test_clevr_questions(tmp_path):
    cases = [("exist", True), ("count", 2), ("less_than", "no"), ("equal_size", "yes")]
    entry = {"image_index": 0, "image_filename": "a.png", "question": "So?"}
    questions = [entry | {"answer": a, "program": [{"function": f}]} for f, a in cases]
    dataset = deixis.open_dataset(write_file(tmp_path / "q.json", {"questions": questions}))
    for read in dataset, convert_and_open(dataset, tmp_path, "coco"):
        assert [(s.question_id, s.question_type, s.answer) for s in read] == [
            (0, "exist", "yes"),
            (1, "count", "2"),
            (2, "compare_number", "no"),
            (3, "compare_attribute", "yes"),
        ]
