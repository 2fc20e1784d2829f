"""Time the scoring of 5,000 images, from files to metrics, against pycocotools.

    python benchmarks/scoring.py ANNOTATIONS.json [--results RESULTS.json] [--masks]

The annotations are repeated to reach 5,000 images, and so are the results. Without results,
each image gets 100 seeded predictions, as a detector gives. Each timing is of a fresh process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

IMAGE_COUNT = 5_000

PYCOCOTOOLS = """
import json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
scoring = COCOeval(truth, truth.loadRes(sys.argv[2]), sys.argv[3])
scoring.evaluate(); scoring.accumulate(); scoring.summarize()
print(json.dumps(scoring.stats.tolist()))
"""
DEIXIS = "from deixis.cli.main import main; main()"


def group_by_image(entries):
    groups = defaultdict(list)
    for entry in entries:
        groups[entry["image_id"]].append(entry)
    return groups


def generate_predictions(image, objects, classes, masks, random):
    """Two near copies of each object, then boxes anywhere. A mask is the ellipse in its box."""
    size = np.array([image["width"], image["height"]])
    for source in (objects * 2 + [None] * 100)[:100]:
        if source:
            box = np.array(source["bbox"], dtype=float)
            box += random.normal(0, 0.08, 4) * np.tile(box[2:], 2)
            label, score = source["category_id"], random.uniform(0.2, 1)
        else:
            side = random.uniform(0.02, 0.5, 2) * size
            box = np.concatenate([random.uniform(0, size - side), side])
            label, score = int(random.choice(classes)), random.uniform(0, 0.5)
        entry = {"category_id": label, "score": round(score, 5)}
        if masks:
            angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
            outline = box[:2] + box[2:] * (1 + np.stack([np.cos(angles), np.sin(angles)], 1)) / 2
            rle = coco_mask.frPyObjects([outline.ravel().tolist()], *size[::-1].tolist())[0]
            yield entry | {"segmentation": rle | {"counts": rle["counts"].decode()}}
        else:
            yield entry | {"bbox": box.round(2).tolist()}


def write_inputs(options, directory):
    ground_truth = json.loads(options.annotations.read_bytes())
    objects = group_by_image(ground_truth["annotations"])
    provided = options.results and group_by_image(json.loads(options.results.read_bytes()))
    classes = [category["id"] for category in ground_truth["categories"]]
    random = np.random.default_rng(0)
    images, annotations, results = [], [], []
    for number in range(1, IMAGE_COUNT + 1):
        image = ground_truth["images"][number % len(ground_truth["images"])]
        images.append(image | {"id": number, "file_name": f"{number}.jpg"})
        image_objects = objects[image["id"]]
        for entry in image_objects:
            annotations.append(entry | {"id": len(annotations) + 1, "image_id": number})
        generated = generate_predictions(image, image_objects, classes, options.masks, random)
        results += [
            entry | {"image_id": number}
            for entry in (provided[image["id"]] if provided else generated)
        ]
    files = directory / "truth.json", directory / "results.json"
    files[0].write_text(json.dumps(ground_truth | {"images": images, "annotations": annotations}))
    files[1].write_text(json.dumps(results))
    print(f"{len(images):,} images, {len(annotations):,} objects, {len(results):,} predictions")
    return files


def time_command(repeats, *arguments):
    """The median seconds, and the JSON on the last line of output."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        run = subprocess.run([sys.executable, "-c", *arguments], capture_output=True, check=True)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), json.loads(run.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--masks", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        ground_truth, results = write_inputs(options, Path(directory))
        kind = "segm" if options.masks else "bbox"
        reference_seconds, expected = time_command(
            options.repeats, PYCOCOTOOLS, ground_truth, results, kind
        )
        command = "evaluate", ground_truth, "--predictions", results, "--json"
        deixis_seconds, metrics = time_command(options.repeats, DEIXIS, *command)
    difference = max(abs(a - b) for a, b in zip(expected, metrics.values(), strict=False))
    print(
        f"pycocotools {reference_seconds:.2f} s, deixis {deixis_seconds:.2f} s: "
        f"{reference_seconds / deixis_seconds:.1f} times as fast"
    )
    print(f"AP {metrics['AP']:.4f}; largest difference in the twelve metrics {difference:.1e}")


if __name__ == "__main__":
    main()
