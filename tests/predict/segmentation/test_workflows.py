"""`masks=True` in each task and workflow, and the writers of masks."""

import json
import pickle

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import deixis
from deixis.core.errors import DatasetError, DeixisError
from deixis.core.masks import Rle, convert_to_rle
from deixis.server.app import create_app
from tests import tiny

PHOTO = tiny.photo()


@pytest.fixture(autouse=True)
def use_tiny_default(monkeypatch, tiny_sam_directory, tmp_path):
    name = "deixis.predict.segmentation.segmenter.DEFAULT_SEGMENTER"
    monkeypatch.setattr(name, tiny_sam_directory)
    monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))


def assert_segmenter_masks(detections, segmenter, image=PHOTO):
    assert len(detections)
    expected = segmenter.segment(image, detections.boxes).masks
    assert (detections.masks != expected).mean() < 0.01 < expected.mean()


@pytest.mark.parametrize("options", [{}, {"tile": 96, "nms": 0.5}])
def test_masks_leave_the_boxes_unchanged(tiny_segmenter, encoded_crops, options):
    model = tiny.model("detr")
    detections = model.detect(PHOTO, threshold=0, masks=True, **options)
    assert len(encoded_crops) == 1
    boxes_only = model.detect(PHOTO, threshold=0, **options)
    assert boxes_only.regions is None and np.array_equal(detections.boxes, boxes_only.boxes)
    assert np.array_equal(detections.scores, boxes_only.scores)
    assert_segmenter_masks(detections, tiny_segmenter)


def test_no_detections_skip_the_encoder(encoded_crops):
    assert tiny.model("detr").detect(PHOTO, threshold=1, masks=True).masks.shape == (0, 100, 150)
    assert not encoded_crops


def test_segmenter_replaces_the_mask_head_and_encodes_once(tiny_segmenter, encoded_crops):
    model = tiny.model("mdetr-masks")
    encoded = model.encode(PHOTO)
    model.refer(encoded, "a cat", 0, masks=True)
    assert not encoded_crops
    results = [
        model.detect(encoded, "cat", 0, segmenter=tiny_segmenter),
        model.ground(encoded, "a cat", ["cat"], 0, segmenter=tiny_segmenter),
        model.refer(encoded, "a cat", 0, segmenter=tiny_segmenter),
    ]
    assert len(encoded_crops) == 1
    for detections in [*results, tiny.model("grounding-dino").refer(PHOTO, "a cat", 0, masks=True)]:
        assert_segmenter_masks(detections, tiny_segmenter)


def test_video_frames_get_their_masks(tiny_segmenter):
    images = [tiny.photo(seed=seed) for seed in range(2)]
    frames = list(tiny.model("detr").detect_video(iter(images), threshold=0, masks=True))
    for frame, image in zip(frames, images, strict=True):
        assert_segmenter_masks(frame.detections, tiny_segmenter, image)


def test_segmenter_can_be_pickled(tiny_segmenter):
    restored = pickle.loads(pickle.dumps(tiny_segmenter))
    assert_segmenter_masks(restored.segment(PHOTO, [9, 9, 90, 90]), tiny_segmenter)


def test_conflicting_options_are_rejected(cli, tiny_sam_directory, tmp_path):
    with pytest.raises(DeixisError, match="masks=False"):
        tiny.model("detr").detect(PHOTO, masks=False, segmenter="sam2.1-tiny")
    PHOTO.save(tmp_path / "a.png")
    assert "as a detector" in cli("detect", tmp_path / "a.png", "-m", tiny_sam_directory).err
    with pytest.raises(DatasetError, match="the format voc"):
        deixis.convert(tmp_path, tmp_path / "out", "voc", masks=True)


def test_label_and_evaluate_use_the_segmenter(cli, tiny_segmenter, tiny_sam_directory, tmp_path):
    tiny.model("detr").save(tmp_path / "model")
    PHOTO.save(tmp_path / "a.png")
    arguments = ("-m", tmp_path / "model", "--precision", "float32", "--threshold", 0, "--nms", 0.5)
    label = ("label", tmp_path / "a.png", "-o", tmp_path / "out", *arguments)
    assert cli(*label, "--masks").code == 0
    assert_segmenter_masks(deixis.open_dataset(tmp_path / "out")[0].detections, tiny_segmenter)
    assert "other settings" in cli(*label).err
    result = cli(
        "evaluate", tmp_path / "out", *arguments, "--segmenter", tiny_sam_directory, "--json"
    )
    assert '"segment"' in result.out and json.loads(result.out)["AP50"] > 0.9


@pytest.mark.parametrize("is_default", [False, True])
def test_server_gives_masks_on_request_or_by_default(tmp_path, is_default):
    PHOTO.save(tmp_path / "a.png")
    with TestClient(create_app(tiny.model("detr"), masks=is_default), "http://localhost") as client:
        assert ("segment" in client.get("/v1/model").json()["tasks"]) == is_default
        files = {"image": (tmp_path / "a.png").read_bytes()}
        for fields in ({}, {"masks": True}, {"masks": False}):
            response = client.post("/v1/detect", files=files, data={"threshold": 0, **fields})
            assert ("mask" in response.json()["detections"][0]) == fields.get("masks", is_default)


def write_dataset(directory, objects, image_count=1):
    """Each image has `objects`: boolean masks, or dictionaries of COCO fields."""
    directory.mkdir()
    images, annotations = [], []
    for index in range(image_count):
        tiny.photo(seed=index).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 150, "height": 100})
        for fields in objects:
            if not isinstance(fields, dict):
                x1, y1, x2, y2 = (mask := Rle.encode(fields)).box
                fields = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": mask.to_coco()}
            ids = {"id": len(annotations) + 1, "image_id": index, "category_id": 1}
            annotations.append(ids | fields)
    categories = [{"id": 1, "name": "a/b"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(document))
    return directory


Y, X = np.mgrid[:100, :150] + 0.5
RING = abs(np.hypot(X - 60, Y - 50) - 30) < 8
TWO_PARTS = (abs(Y - 40) < 10) & (abs(abs(X - 70) - 30) < 12)
BAR = (abs(X + Y - 120) < 8 * 2**0.5) & (abs(X - Y - 20) < 40 * 2**0.5)


def test_convert_fills_missing_masks_and_resumes(tiny_segmenter, encoded_crops, tmp_path):
    objects = [RING, {"bbox": [10, 20, 70, 60]}, {"bbox": [0, 0, 50, 50], "iscrowd": 1}]
    source = write_dataset(tmp_path / "boxes", objects, image_count=3)

    def interrupt(done_count, _):
        if done_count == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deixis.convert(source, tmp_path / "out", masks=True, on_progress=interrupt)
    deixis.convert(source, tmp_path / "out", masks=True)
    assert len(encoded_crops) == 3 and not any((tmp_path / "cache" / "masks").iterdir())
    for sample in deixis.open_dataset(tmp_path / "out"):
        detections = sample.detections
        assert np.array_equal(detections.masks[0], RING)
        assert_segmenter_masks(detections[1], tiny_segmenter, sample.image)
        assert detections.columns["has_mask"].tolist() == [True, True, False]
        assert detections.columns["area"][1] == convert_to_rle(detections.regions[1]).area


@pytest.mark.parametrize("format_name", ["coco", "coco-polygons", "yolo", "label-studio"])
def test_holes_and_parts_are_written(tmp_path, format_name):
    source = write_dataset(tmp_path / "masks", [RING, TWO_PARTS])
    assert not deixis.convert(source, tmp_path / "out", format_name).losses
    (sample,) = deixis.open_dataset(tmp_path / "out")
    assert np.array_equal(sample.detections.masks, [RING, TWO_PARTS])
    if format_name == "coco-polygons":
        annotations = json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]
        assert [len(x["segmentation"]) for x in annotations] == [1, 2]


def test_rotated_box_fits_its_mask(tmp_path):
    source = write_dataset(tmp_path / "masks", [BAR, {"bbox": [15, 10, 30, 40]}])
    losses = deixis.convert(source, tmp_path / "out", "yolo-obb").losses
    assert losses == {"objects without a mask kept their upright box": 1}
    bar, box = np.loadtxt(tmp_path / "out/labels/0.txt")[:, 1:].reshape(2, 4, 2) * (150, 100)
    assert np.allclose(box, [[15, 10], [45, 10], [45, 50], [15, 50]])
    sides = np.diff(bar, axis=0)[:2]
    assert np.allclose(np.sort(np.hypot(*sides.T)), [16, 80], atol=2)
    assert np.allclose(abs(sides[:, 0]), abs(sides[:, 1]), atol=0.1)  # 45 degrees
    assert np.allclose(bar.mean(0), (70, 50), atol=0.1)


def test_cutouts_are_transparent_outside_the_mask(tmp_path):
    source = write_dataset(tmp_path / "masks", [RING, {"bbox": [15, 10, 30, 40]}])
    assert sum(deixis.convert(source, tmp_path / "out", "cutouts").losses.values()) == 1
    with pytest.raises(DatasetError, match="Pass --masks"):
        deixis.convert(source, tmp_path / "none", "cutouts", boxes_only=True)
    (path,) = (tmp_path / "out").rglob("*.png")
    assert path == tmp_path / "out/a_b/0-1.png"
    x1, y1, x2, y2 = Rle.encode(RING).box
    expected = (np.array(PHOTO.convert("RGBA")) * RING[..., None])[y1:y2, x1:x2]
    assert np.array_equal(Image.open(path), expected)
    assert np.array_equal(deixis.open_dataset(source)[0].detections.cut_out(PHOTO)[0], expected)
