import json
import os
import re
from html.parser import HTMLParser
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import deixis
from deixis.workflows.labelling.label_files import LABEL_FORMATS
from tests import tiny
from tests.workflows.labelling.fakes import draw_patches, read_tree, save_patches

RED = [("red", (16, 16, 48, 48))]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.image_urls, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.image_urls += [unquote(value) for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("format", LABEL_FORMATS)
def test_every_format_opens_and_equal_file_names_do_not_collide(patch_model, photos, out, format):
    result = deixis.label(photos, "red, green, blue", out, format, model=patch_model)
    assert (result.images, result.empty, result.new) == (5, 1, 5)
    assert result.counts == result.image_counts == {"red": 4, "green": 0, "blue": 1}
    dataset = deixis.open_dataset(out)
    assert (dataset.format, dataset.class_names) == (format, ["red", "green", "blue"])
    assert not dataset.problems
    assert {x.image.read_bytes() for x in dataset} == set(read_tree(photos).values())
    for sample in dataset:
        detections = patch_model.detect(sample.image)
        assert sample.detections.labels == detections.labels
        assert sample.detections.boxes == pytest.approx(detections.boxes, abs=0.02)


@pytest.mark.parametrize(
    ("name", "labels", "options"),
    [
        ("detr", None, {}),
        ("dino", None, {"tile": 80, "nms": 0.5, "drop_groups": True}),
        ("grounding-dino", {"pet": ["cat", "dog"], "b": "sofa"}, {"distractors": "toy"}),
        ("mdetr-masks", ["cat", "Cat", "dog"], {}),
    ],
)
def test_labels_equal_detect_results(tmp_path, out, name, labels, options):
    model, path = tiny.model(name), tmp_path / "a.png"
    tiny.photo().save(path)
    threshold = float(np.median(model.detect(path, labels, 0, **options).scores))
    detections = model.detect(path, labels, threshold, **options)
    deixis.label(path, labels, out, model=model, threshold=threshold, **options)
    coco = COCO(out / "annotations.json")
    rows = list(coco.anns.values())
    assert [coco.cats[row["category_id"]]["name"] for row in rows] == detections.labels != []
    assert [row["score"] for row in rows] == pytest.approx(detections.scores, abs=1e-5)
    assert np.array([row["bbox"][:2] for row in rows]) == pytest.approx(
        detections.boxes[:, :2], abs=0.01
    )
    assert (
        detections.masks is None
        or (detections.masks == [coco.annToMask(row) for row in rows]).all()
    )
    assert len(coco.cats) == (4 if labels is None else 2)
    assert coco.dataset["info"]["description"].startswith("Model-labelled")


def test_exif_rotated_image_matches_labels_without_exif(patch_model, tmp_path, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    draw_patches(RED).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    deixis.label(tmp_path / "a.png", "red", out, model=patch_model)
    sample = deixis.open_dataset(out)[0]
    assert sample.detections.boxes.tolist() == [[16, 16, 48, 48]]
    with Image.open(sample.image) as image:  # Pillow does not apply EXIF by itself
        assert image.getbbox() == (16, 16, 48, 48) and image.getexif().get(0x0112, 1) == 1


def test_bad_files_are_listed_skipped_and_retried(patch_cli, photos, out):
    good = (photos / "a/1.png").read_bytes()
    (photos / "a/1.png").write_bytes(good[:90])
    result = patch_cli("label", photos, photos / "gone.jpg", "-l", "red", "-o", out)
    assert result.code == 3 and re.search(r"red +3 +3", result.out)
    for text in (result.err, (out / "skipped.txt").read_text()):
        assert "1.png: image file is truncated" in text and "gone.jpg: No such" in text
    assert len(deixis.open_dataset(out)) == 4
    (photos / "a/1.png").write_bytes(good)
    result = patch_cli("label", photos, "-l", "red", "-o", out, "--json")
    assert result.code == 0 and not (out / "skipped.txt").exists()
    assert json.loads(result.out).items() >= {"images": 5, "new": 1, "skipped": 0}.items()


def test_directory_pattern_and_list_give_equal_output(patch_model, photos, tmp_path):
    names = [path.relative_to(tmp_path).as_posix() for path in photos.rglob("*.*")]
    listing = "\r\n".join([*names, "", f'"{tmp_path / names[0]}"'])
    (tmp_path / "list.txt").write_text(listing, "utf-8-sig")
    outputs = []
    for number, source in enumerate([photos, photos / "**/*", tmp_path / "list.txt"]):
        deixis.label(source, "red", tmp_path / str(number), model=patch_model)
        outputs.append(read_tree(tmp_path / str(number)))
    assert outputs[0] == outputs[1] == outputs[2] and len(outputs[0]) == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": "dog"}, "labels was"),
        ({"labels": {"cat": ["cat", "dog"]}}, "phrases or distractors was"),
        ({"threshold": 0.5}, r"threshold was \[0.3\], not \[0.5\]"),
        ({"format": "yolo"}, 'format was "coco"'),
        ({"size": 64}, "size was 96"),
        ({"tile": 64}, "tile was"),
        ({"nms": 0.5}, "nms was"),
        ({"stride": 2}, "stride was"),
        ({"model": "dino"}, "model was"),
    ],
)
def test_changed_settings_are_rejected(photos, out, change, message):
    job = {"labels": "cat", "output": out, "model": tiny.model("detr")}
    deixis.label(photos / "b", **job)
    before = read_tree(out)
    change = change | {"model": tiny.model(change.get("model", "detr"))}
    with pytest.raises(deixis.DeixisError, match=f"other settings: {message}"):
        deixis.label(photos / "b", **job | change)
    assert read_tree(out) == before


def test_unmanaged_output_directory_is_rejected(patch_model, photos):
    before = read_tree(photos)
    with pytest.raises(deixis.DeixisError, match="not empty"):
        deixis.label(photos / "a", "red", photos / "b", model=patch_model)
    assert read_tree(photos) == before


@pytest.mark.parametrize("format", LABEL_FORMATS)
def test_labels_and_file_names_are_escaped(patch_cli, tmp_path, out, format):
    names = {"<b>x</b>": "red", "=1+1": "green", "[red]": "blue", "../x": "Red"}
    (tmp_path / "labels.json").write_text(json.dumps(names))
    for name in ('<i>"a" #?%20.png', "猫\n.png", os.fsdecode(b"\xff.png")):
        save_patches(tmp_path / "in" / name, [("white", (16, 16, 48, 48))])
    (tmp_path / "in" / os.fsdecode(b"\xfe\x1b[2J.png")).touch()
    arguments = ("-l", tmp_path / "labels.json", "-o", out, "--format", format)
    result = patch_cli("label", tmp_path / "in", *arguments)
    assert all(re.search(re.escape(name) + " +3 +3", result.out) for name in names)
    assert "\x1b" not in result.err + (out / "skipped.txt").read_text()
    page, dataset = Page(out / "review.html"), deixis.open_dataset(out)
    assert {*names} <= {*page.texts} and not page.tags & {"b", "i", "script"}
    assert [(out / name).is_file() for name in page.image_urls] == [True] * 3
    assert dataset.class_names == list(names) and not dataset.problems
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "labels.json"}


def test_review_page_is_sorted_by_uncertainty(patch_model, tmp_path, out):
    brightness = {"a-sure.png": 255, "b-missed.png": 130, "c-barely.png": 156, "d-sure.tif": 255}
    for name, red in brightness.items():
        save_patches(tmp_path / "in" / name, [((red, 0, 0), (16, 16, 48, 48))])
    result = deixis.label(tmp_path / "in", "red", out, model=patch_model, threshold=0.6)
    *linked, embedded = Page(result.review).image_urls
    assert linked == ["images/c-barely.png", "images/b-missed.png", "images/a-sure.png"]
    assert embedded.startswith("data:image/jpeg") and result.counts == {"red": 3}
    assert re.search(r'class="below-threshold"><g .*red 0\.51', result.review.read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone"], "no images or videos in gone"),
        ([tiny.PHOTO, "--format", "cutouts"], "format must be one of"),
        ([tiny.PHOTO, "--format", "voc", "--masks"], "cannot store masks"),
        ([tiny.PHOTO, "--stride", 0], "stride must be"),
        ([tiny.PHOTO, "--workers", 2], "requires ray"),
        ([tiny.PHOTO, "-l", "unicorn"], "no class 'unicorn'"),
    ],
)
def test_invalid_arguments_create_no_output(cli, tiny_directory, out, arguments, message):
    result = cli("label", *arguments, "-m", tiny_directory, "-o", out)
    assert result.code == 1 and message in result.err and not out.exists()
