"""Converted datasets are read reloaded unchanged, by deixis and by other libraries."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import supervision
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import deixis
from deixis.core.atomic_write import lock_directory
from deixis.core.errors import DatasetError
from deixis.core.masks import Rle
from deixis.datasets.files import normalize_class_name
from deixis.datasets.formats import brush
from deixis.datasets.writer import WRITERS
from tests.datasets.builders import (
    assert_same_boxes,
    build_coco_document,
    list_objects,
    write_coco_dataset,
    write_file,
    write_image,
)

BOX_FORMATS = [name for name in WRITERS if name not in ("coco-polygons", "yolo-obb", "cutouts")]

SPECIAL_NAMES = [
    "<b>x</b>",
    "=1+1",
    "[red]",
    "../x",
    "no",
    "007",
    "a: b",
    "#1",
    "猫",
    "Café",
    "null",
]
names = st.sampled_from(SPECIAL_NAMES) | st.text(
    st.characters(categories=["L", "N", "P"]), min_size=1
).map(normalize_class_name)

# The other formats are derived from masks, and have their own tests.
BOX_FORMATS = [name for name in WRITERS if name not in ("yolo-obb", "cutouts")]


@st.composite
def generate_documents(draw, masks=False):
    ids = draw(st.lists(st.integers(0, 99), min_size=1, max_size=4, unique=True))
    labels = draw(st.lists(names, min_size=len(ids), max_size=len(ids), unique=True))
    width, height = size = draw(st.integers(20, 90)), draw(st.integers(20, 90))
    annotations = []
    for _ in range(draw(st.integers(0, 5))):
        x, y = (draw(st.integers(0, side * 100 - 200)) / 100 for side in size)
        w, h = (draw(st.integers(150, int(limit * 100))) / 100 for limit in (width - x, height - y))
        entry = {"bbox": [x, y, w, h], "category_id": draw(st.sampled_from(ids))}
        if masks and draw(st.booleans()):
            entry["segmentation"] = [np.round([x, y, x + w, y, x, y + h], 2).tolist()]
        elif masks:
            noise = np.random.default_rng(draw(st.integers(0, 99))).random((height, width)) < 0.1
            x1, y1, x2, y2 = (mask := Rle.encode(noise)).box
            entry |= {"segmentation": mask.to_coco(), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        annotations.append(entry | {"image_id": draw(st.integers(1, 2))})
    categories = list(zip(ids, labels, strict=True))
    return build_coco_document(
        *annotations, categories=categories, names=["a b.jpg", "é.png"], size=size
    )


def assert_round_trip(document, to):
    with tempfile.TemporaryDirectory() as directory:
        result = deixis.convert(
            write_coco_dataset(Path(directory, "in"), document), Path(directory, "out"), to
        )
        reloaded = deixis.open_dataset(result.output_directory)
    assert (result.losses, reloaded.problems) == ({}, [])
    assert reloaded.categories == result.dataset.categories
    for reference, actual in zip(result.dataset, reloaded, strict=True):
        assert actual.image.name == reference.image.name
        assert actual.detections.label_ids.tolist() == reference.detections.label_ids.tolist()
        np.testing.assert_allclose(actual.detections.boxes, reference.detections.boxes, atol=1e-3)
        assert np.array_equal(actual.detections.masks, reference.detections.masks)


@pytest.mark.parametrize("to", BOX_FORMATS)
@given(generate_documents())
def test_boxes_round_trip(to, document):
    assert_round_trip(document, to)


@pytest.mark.parametrize("to", ["coco", "yolo", "label-studio"])
@settings(max_examples=20)
@given(generate_documents(masks=True))
def test_masks_round_trip(to, document):
    assert_round_trip(document, to)


@pytest.mark.parametrize("to", BOX_FORMATS)
@pytest.mark.parametrize("name", ["aquarium_yolo", "bccd_voc"])
def test_real_splits_round_trip(shared_data, tmp_path, name, to):
    result = deixis.convert(shared_data / name, tmp_path, to, image_files="link")
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"train", "val", "test"}
    reloaded = deixis.open_dataset(tmp_path)
    assert (reloaded.categories, reloaded.problems, result.losses) == (
        result.dataset.categories,
        [],
        {},
    )
    expected = {(s.split, s.image.resolve()): s.detections for s in result.dataset}
    assert len(reloaded) == len(expected)
    for sample in reloaded:
        assert_same_boxes(sample.detections, expected[sample.split, sample.image.resolve()])


@pytest.mark.parametrize("to", ["coco", "odvg"])
def test_real_expressions_round_trip(shared_data, tmp_path, to):
    result = deixis.convert(shared_data / "refcoco", tmp_path, to, image_files="link")
    reloaded = deixis.open_dataset(tmp_path)
    assert (reloaded.task, reloaded.problems) == ("refer", [])
    assert [(s.split, s.phrases, list_objects(s)) for s in reloaded] == [
        (s.split, s.phrases, list_objects(s)) for s in result.dataset
    ]


def test_pycocotools_reads_the_original_annotations(shared_data, tmp_path):
    deixis.convert(shared_data / "coco_val2017", tmp_path, image_files="none")
    actual = COCO(tmp_path / "annotations.json")
    reference = COCO(shared_data / "coco_val2017/annotations/instances_val2017.json")
    assert actual.cats == reference.cats
    assert actual.imgs.keys() == reference.imgs.keys()
    for key in reference.imgs:
        for first, second in zip(actual.imgToAnns[key], reference.imgToAnns[key], strict=True):
            assert first | {"id": 0} == second | {"id": 0}


@pytest.mark.parametrize("to", ["coco", "yolo", "voc"])
def test_supervision_reads_the_same_boxes(shared_data, tmp_path, to):
    result = deixis.convert(shared_data / "aquarium_yolo", tmp_path, to, split="val")
    read, paths = {
        "coco": (supervision.DetectionDataset.from_coco, ["images", "annotations.json"]),
        "yolo": (supervision.DetectionDataset.from_yolo, ["images", "labels", "data.yaml"]),
        "voc": (supervision.DetectionDataset.from_pascal_voc, ["JPEGImages", "Annotations"]),
    }[to]
    reference = read(*(str(tmp_path / path) for path in paths))
    boxes_by_name = {Path(path).name: boxes for path, boxes in reference.annotations.items()}
    assert len(boxes_by_name) == 14
    for sample in result.dataset:
        boxes = boxes_by_name[sample.name]
        assert [reference.classes[index] for index in boxes.class_id] == sample.detections.labels
        shift = np.array([1, 1, 0, 0]) * (to == "voc")  # it takes VOC's as one-based pixels
        np.testing.assert_allclose(boxes.xyxy + shift, sample.detections.boxes, atol=0.011)


def test_label_studio_converter_reads_the_same_objects(tmp_path):
    converter = pytest.importorskip("label_studio_sdk.converter")
    mask = np.random.default_rng(0).random((60, 80)) < 0.2
    document = build_coco_document(
        {}, {"category_id": 2, "segmentation": Rle.encode(mask).to_coco()}
    )
    out = deixis.convert(
        write_coco_dataset(tmp_path / "in", document), tmp_path / "out", "label-studio"
    )
    [task] = json.loads((out.output_directory / "tasks.json").read_text())
    packed = task["annotations"][0]["result"][1]["value"]["rle"]
    assert (converter.brush.decode_rle(packed).reshape(60, 80, 4)[..., 3] == mask * 255).all()
    assert (brush.decode_mask(converter.brush.mask2rle(mask * np.uint8(255)), 80, 60) == mask).all()
    out = deixis.convert(tmp_path / "in", tmp_path / "boxes", "label-studio", boxes_only=True)
    config = (out.output_directory / "label_config.xml").read_text()
    tool = converter.Converter(config, str(tmp_path), download_resources=False)
    tool.convert_to_coco(
        str(out.output_directory / "tasks.json"), str(tmp_path / "converter"), is_dir=False
    )
    [sample] = deixis.open_dataset(tmp_path / "converter/result.json")
    assert list_objects(sample) == [("cat", 10, 20, 40, 45), ("dog", 10, 20, 40, 45)]


@pytest.mark.parametrize(
    ("to", "keywords"),
    [
        ("coco", []),
        ("yolo", ["crowd", "rectangular", "edge"]),
        ("voc", ["masks", "crowd"]),
        ("label-studio", ["crowd"]),
        ("odvg", ["masks", "crowd"]),
    ],
)
def test_convert_counts_unsupported_features(tmp_path, to, keywords):
    triangle = {"segmentation": [[10, 20, 40, 20, 40, 45]]}
    document = build_coco_document(triangle, {"iscrowd": 1}, {"bbox": [70, 50, 30, 30]})
    losses = deixis.convert(
        write_coco_dataset(tmp_path / "in", document), tmp_path / "out", to
    ).losses
    assert list(losses.values()) == [1] * len(keywords)
    assert all(keyword in " ".join(losses) for keyword in keywords)


def test_convert_rejects_captions_for_class_formats(shared_data, tmp_path):
    with pytest.raises(DatasetError, match="coco or odvg"):
        deixis.convert(shared_data / "refcoco", tmp_path / "out", "yolo")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("to", BOX_FORMATS)
def test_convert_assigns_unique_contained_file_names(tmp_path, to):
    files = ["a/1.jpg", "b/1.jpg", "1.jpg", "1.png", "1-2.jpg", "../up.jpg", "classes.jpg"]
    boxes = [{"image_id": n, "bbox": [n, n, 9, 9]} for n in range(1, len(files) + 1)]
    document = build_coco_document(*boxes, names=files)
    for shade, file in enumerate(files, 1):
        write_image(tmp_path / "in" / file, pixels=np.full((60, 80, 3), shade * 30, np.uint8))
    before = set(tmp_path.iterdir())
    result = deixis.convert(write_file(tmp_path / "in/a.json", document), tmp_path / "out", to)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    reloaded = {
        s.image.read_bytes(): list_objects(s) for s in deixis.open_dataset(result.output_directory)
    }
    assert reloaded == {s.image.read_bytes(): list_objects(s) for s in result.dataset}


def test_convert_rejects_non_empty_output(tmp_path):
    source = write_coco_dataset(tmp_path / "in", build_coco_document({}))
    user_file = write_file(tmp_path / "out/notes.txt", "user_file")
    for target in user_file.parent, user_file, source:
        with pytest.raises(DatasetError, match=r"not empty|Not a directory"):
            deixis.convert(source, target)
    assert list(user_file.parent.iterdir()) == [user_file]


def test_failed_conversion_removes_output(tmp_path):
    dataset = deixis.open_dataset(write_coco_dataset(tmp_path / "in", build_coco_document({})))
    dataset[0].image.unlink()
    with pytest.raises(DatasetError, match="No such file"):
        deixis.convert(dataset, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nested_output_is_excluded_from_source(tmp_path):
    deixis.convert(write_coco_dataset(tmp_path, build_coco_document({})), tmp_path / "copy", "voc")
    assert deixis.open_dataset(tmp_path).format == "coco"
    assert deixis.open_dataset(tmp_path / "copy").format == "voc"


def test_convert_command_reports_losses_and_errors(cli, tmp_path):
    source = write_coco_dataset(
        tmp_path / "in", build_coco_document({}, {"iscrowd": 1}, {"bbox": [5, 5, -1, 3]})
    )
    result = cli("convert", source, tmp_path / "out", "--to", "yolo")
    assert result.code == 3  # the rest is written, but a box is left out
    assert "crowd" in result.err
    assert "negative width" in result.err
    assert (tmp_path / "out/labels/a.txt").read_text() == "0 0.3125 0.54166667 0.375 0.41666667\n"
    result = cli("convert", source, tmp_path / "other", "--to", "csv")
    assert result.code == 1
    assert "label-studio" in result.err
    assert cli("convert", tmp_path / "out", tmp_path / "again").code == 0


@pytest.mark.parametrize("image_files", ["copy", "link"])
@pytest.mark.parametrize("to", BOX_FORMATS)
def test_boxes_match_stored_pixels_of_rotated_image(tmp_path, to, image_files):
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[20:45, 10:40] = 255
    write_image(tmp_path / "in/images/a.jpg", orientation=6, pixels=pixels)
    source = write_file(tmp_path / "in/annotations.json", build_coco_document({}))
    result = deixis.convert(source, tmp_path / "out", to, image_files=image_files)
    [sample] = deixis.open_dataset(tmp_path / "out")
    with Image.open(sample.image) as stored:
        assert stored.size == (60, 80) and 0x0112 not in stored.getexif()
        box = stored.convert("L").point(lambda value: value > 128).getbbox()
    assert list_objects(sample) == [("cat", *box)]
    assert result.losses == {"images were re-encoded to apply their EXIF orientation": 1}


def test_convert_rejects_locked_output_and_recovers_after_kill(tmp_path):
    source, output = write_coco_dataset(tmp_path / "in", build_coco_document({})), tmp_path / "out"
    with lock_directory(output):
        staged_file = write_file(output / ".deixis-partial/images/other.jpg", "partial")
        with pytest.raises(DatasetError, match="Another process"):
            deixis.convert(source, output)
        assert staged_file.exists()
    deixis.convert(source, output)
    assert {path.name for path in output.rglob("*")} == {"annotations.json", "images", "a.jpg"}
    assert not (output / "images/a.jpg").is_symlink()


def test_yolo_val_never_equals_train(tmp_path):
    for split in ("train", "val"):
        write_coco_dataset(tmp_path / "in" / split, build_coco_document({}))
    for index, source in enumerate([tmp_path / "in/train", tmp_path / "in"]):
        result = deixis.convert(source, tmp_path / str(index), "yolo")
        config = yaml.safe_load((tmp_path / str(index) / "data.yaml").read_text())
        assert config["train"] == "images" and "val" not in config
        assert "--ratios" in result.warnings[0]


def test_convert_command_merges_renames_selects_and_splits(cli, tmp_path):
    generator = np.random.default_rng(0)
    for source, classes in [("a", ["cat", "dog"]), ("b", ["kitten", "owl, barn"])]:
        names = [f"{letter}.png" for letter in "abcde"]
        boxes = [{"image_id": key, "category_id": n} for key in range(1, 6) for n in (1, 2)]
        document = build_coco_document(*boxes, categories=list(enumerate(classes, 1)), names=names)
        write_file(tmp_path / source / "annotations.json", document)
        for name in names:
            pixels = generator.integers(256, size=(3, 4, 3), dtype=np.uint8)
            write_image(
                tmp_path / source / "images" / name, pixels=pixels.repeat(20, 0).repeat(20, 1)
            )
    options = ["--rename", "kitten=cat", "--classes", '"owl, barn", cat', "--ratios", "80/20"]
    arguments = [tmp_path / "a", tmp_path / "b", tmp_path / "out", "--to", "yolo", "--json"]
    result = cli("convert", *arguments, *options)
    assert result.code == 0 and json.loads(result.out)["classes"] == ["owl, barn", "cat"]
    report = deixis.check(tmp_path / "out")
    assert report.counts["cat"] == {"train": 8, "val": 2} and not report.problems
    assert sum(report.counts["owl, barn"].values()) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ratios", "80"], "2 or 3 numbers"),
        (["--ratios", "nan/1"], "positive sum"),
        (["--rename", "cat"], "OLD=NEW"),
        (["--rename", "cat=a, cat=b"], "once for each"),
        (["--rename", "cat="], "non-empty"),
        (["--classes", "cats"], "no class 'cats'. The closest: 'cat'"),
        (["--classes", ""], "at least one"),
    ],
)
def test_convert_command_rejects_invalid_operations(cli, tmp_path, options, message):
    result = cli(
        "convert",
        write_coco_dataset(tmp_path / "in", build_coco_document({})),
        tmp_path / "out",
        *options,
    )
    assert result.code == 1 and message in result.err and not (tmp_path / "out").exists()
