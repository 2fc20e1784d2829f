"""CPU time and peak memory of opening COCO files as large as train2017.

    python benchmarks/datasets.py [--images 30000 120000] [--boxes-only] [--no-image-files]

Each image has 7.5 objects, and each object a polygon of 24 points, as in COCO. Every size is
opened in a process of its own.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

OPEN = """
import re, sys, time
start = time.process_time()
import deixis
dataset = deixis.open_dataset(sys.argv[1])
boxes = sum(len(sample.detections) for sample in dataset)
seconds = time.process_time() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{len(dataset):,} images, {boxes:,} boxes: {seconds:.1f} s, {peak / 1e9:.2f} GB")
"""


def write_annotations(file: Path, images: int, polygons: bool) -> None:
    random = np.random.default_rng(0)
    count = round(images * 7.5)
    boxes = random.uniform([0, 0, 8, 8], [400, 300, 230, 170], (count, 4)).round(2)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = (np.stack([np.cos(angles), np.sin(angles)], axis=1) + 1) / 2
    image_ids, classes = random.integers(images, size=count), random.integers(1, 81, size=count)
    head = {
        "images": [
            {"id": index, "file_name": f"{index:012}.jpg", "width": 640, "height": 480}
            for index in range(images)
        ],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(1, 81)],
    }
    with file.open("w") as out:
        out.write(json.dumps(head)[:-1] + ', "annotations": [')
        for index, box in enumerate(boxes):
            entry = {"id": index, "image_id": int(image_ids[index]), "iscrowd": 0}
            entry |= {"category_id": int(classes[index]), "bbox": box.tolist()}
            entry["area"] = float(box[2] * box[3] * np.pi / 4)
            if polygons:
                entry["segmentation"] = [(box[:2] + circle * box[2:]).round(2).ravel().tolist()]
            out.write("," * bool(index) + json.dumps(entry))
        out.write("]}")


def write_images(directory: Path, count: int) -> None:
    """Blank, since opening a dataset reads only their headers."""
    buffer = io.BytesIO()
    Image.new("L", (640, 480)).save(buffer, "JPEG", optimize=True)
    directory.mkdir()
    for index in range(count):
        (directory / f"{index:012}.jpg").write_bytes(buffer.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[30_000, 60_000, 120_000])
    parser.add_argument("--boxes-only", action="store_true")
    parser.add_argument("--no-image-files", action="store_true")
    options = parser.parse_args()
    for images in options.images:
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "annotations.json")
            write_annotations(file, images, not options.boxes_only)
            if not options.no_image_files:
                write_images(Path(directory, "images"), images)
            print(f"{file.stat().st_size / 1e6:.0f} MB, ", end="", flush=True)
            subprocess.run([sys.executable, "-c", OPEN, directory], check=True)


if __name__ == "__main__":
    main()
