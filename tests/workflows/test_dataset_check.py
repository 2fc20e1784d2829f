import json

import numpy as np
import pytest
from PIL import Image

import deixis
from deixis.core.errors import DatasetError
from deixis.media.drawing import get_label_color
from tests.datasets.builders import build_coco_document, write_coco_dataset, write_file, write_image


def test_check_counts_classes_and_draws_sheet(cli, shared_data, tmp_path):
    result = cli("check", shared_data / "bccd_voc", "--quick", "--json", "-o", tmp_path / "s.png")
    report = json.loads(result.out)
    assert result.code == 0
    assert report["counts"]["WBC"] == {"train": 214, "val": 87, "test": 71}
    assert len(report["problems"]) == 2
    pixels = np.asarray(Image.open(tmp_path / "s.png"))
    assert all((pixels == get_label_color(label_id)).all(axis=2).any() for label_id in range(3))


def test_broken_and_missing_images_are_errors(cli, tmp_path):
    root = write_coco_dataset(
        tmp_path / "set", build_coco_document({}, names=["a.jpg", "truncated.png", "gone.jpg"])
    )
    noise = np.random.default_rng(0).integers(255, size=(60, 80, 3), dtype=np.uint8)
    truncated = write_image(root / "images/truncated.png", pixels=noise)
    truncated.write_bytes(truncated.read_bytes()[:2000])
    (root / "images/gone.jpg").unlink()
    result = cli("check", root, "-o", tmp_path)
    assert result.code == 1
    assert "truncated.png" in result.out
    assert "gone.jpg was not found" in result.out
    assert "Errors: 2." in result.out
    assert (tmp_path / "contact-sheet.jpg").is_file()


def test_check_warns_of_leaks_duplicates_and_similar_classes(tmp_path):
    categories = [(1, "cat"), (2, "Cat")]
    write_coco_dataset(tmp_path / "train", build_coco_document({}, {}, categories=categories))
    write_coco_dataset(
        tmp_path / "val",
        build_coco_document({"category_id": 2}, categories=categories, names=["b.jpg"]),
    )
    report = deixis.check(tmp_path)
    assert report.ok
    assert [problem.cause for problem in report.problems] == [
        "1 of the boxes of a.jpg repeat another exactly",
        "'Cat' and 'cat' are separate classes",
        "'Cat' has no objects in train",
        "the same image is in train (a.jpg) and val (b.jpg)",
    ]


def test_check_escapes_labels(cli, tmp_path):
    root = write_coco_dataset(
        tmp_path / "set", build_coco_document({}, categories=[(1, "[red]x\x1b[2J"), (2, ":cat:")])
    )
    result = cli("check", root, "-o", tmp_path / "sheet.jpg")
    assert "[red]x\\x1b[2J" in result.out
    assert ":cat:" in result.out


def test_sheet_overwrites_only_a_previous_sheet(tmp_path):
    root = write_coco_dataset(tmp_path / "set", build_coco_document({}))
    for _ in range(2):
        assert deixis.check(root, sheet=tmp_path / "sheet.png").sheet.is_file()
    with pytest.raises(DatasetError, match="not a contact sheet"):
        deixis.check(root, sheet=root / "images/a.jpg")


def test_check_omits_sheet_without_images(tmp_path):
    report = deixis.check(
        write_file(tmp_path / "a.json", build_coco_document({})), sheet=tmp_path / "sheet.jpg"
    )
    assert (report.ok, report.sheet, report.counts) == (True, None, {"cat": {"all": 1}, "dog": {}})
