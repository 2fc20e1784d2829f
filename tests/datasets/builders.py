"""Builders of small datasets, and helpers for assertions on them."""

import json

import numpy as np
from PIL import Image

SIZE = 80, 60


def write_image(path, size=SIZE, orientation=None, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pil_image = Image.new("RGB", size, "grey") if pixels is None else Image.fromarray(pixels)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    pil_image.save(path, exif=exif)
    return path


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def build_coco_document(
    *annotations, categories=((1, "cat"), (2, "dog")), names=("a.jpg",), size=SIZE
):
    """Annotations default to a cat in the first image."""
    default = {"image_id": 1, "category_id": categories[0][0], "bbox": [10, 20, 30, 25]}
    return {
        "images": [
            {"id": index, "file_name": name, "width": size[0], "height": size[1]}
            for index, name in enumerate(names, 1)
        ],
        "annotations": [{"id": i} | default | fields for i, fields in enumerate(annotations)],
        "categories": [{"id": key, "name": name} for key, name in categories],
    }


def write_coco_dataset(directory, document):
    for entry in document["images"]:
        write_image(directory / "images" / entry["file_name"], (entry["width"], entry["height"]))
    write_file(directory / "annotations.json", document)
    return directory


def build_voc_xml(*objects, filename="a.jpg", size=SIZE):
    boxes = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in objects
    )
    return (
        f"<annotation>\n<filename>{filename}</filename>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{boxes}</annotation>\n"
    )


def list_objects(sample):
    detections = sample.detections
    boxes = detections.boxes.astype(float).round(2).tolist()
    return [(label, *box) for label, box in zip(detections.labels, boxes, strict=True)]


def format_problems(dataset):
    return "\n".join(map(str, dataset.problems))


def assert_same_boxes(first, second, tolerance=0.011):
    """Compare two Detections, ignoring row order."""
    assert sorted(first.labels) == sorted(second.labels)
    for label, box in zip(first.labels, first.boxes, strict=True):
        same_class = second.boxes[np.array(second.labels) == label]
        assert np.abs(same_class - box).max(axis=1).min() <= tolerance
