"""AP on large mosaics of labelled photos: the whole view alone, and with tiles.

    python -m benchmarks.mosaics DATASET [--grid 5] [--tile 800] [--seed 0]

The photos keep their pixels, each in a cell of 640, so seams fall anywhere on them.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from PIL import Image

import deixis

CELL = 640


def write_mosaics(dataset, folder, grid, seed):
    """As many full mosaics as the dataset fills, in COCO's format."""
    samples = random.Random(seed).sample(dataset.samples, len(dataset))
    images, annotations = [], []
    for number in range(len(samples) // grid**2):
        mosaic = Image.new("RGB", (grid * CELL,) * 2, "grey")
        for place, sample in enumerate(samples[number * grid**2 :][: grid**2]):
            left, top = place % grid * CELL, place // grid * CELL
            mosaic.paste(Image.open(sample.image), (left, top))
            found = sample.detections
            columns = (found.columns[name].tolist() for name in ("xywh", "area", "crowd"))
            for label, (x, y, *sides), area, crowd in zip(found.label_ids, *columns, strict=True):
                entry = {"id": len(annotations) + 1, "image_id": number, "iscrowd": int(crowd)}
                entry |= {"bbox": [x + left, y + top, *sides], "area": area}
                annotations.append(entry | {"category_id": dataset.categories[label].id})
        mosaic.save(folder / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg"})
    categories = [{"id": x.id, "name": x.name} for x in dataset.categories]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))
    return deixis.open_dataset(folder / "annotations.json")


def score(mosaics, results):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "predictions.jsonl")
        file.write_text("".join(json.dumps(found.to_dict()) + "\n" for found in results))
        return deixis.evaluate(mosaics, predictions=file).figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--grid", type=int, default=5)
    parser.add_argument("--tile", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    model = deixis.load("detr-r50")
    with tempfile.TemporaryDirectory() as scratch:
        dataset = deixis.open_dataset(given.dataset)
        mosaics = write_mosaics(dataset, Path(scratch), given.grid, given.seed)
        for tile in (None, given.tile):
            results = model.detect_each([x.image for x in mosaics], threshold=0, tile=tile)
            figures = score(mosaics, results)
            print(f"tile {tile}: AP {figures['AP']:.3f}, AP50 {figures['AP50']:.3f}", flush=True)


if __name__ == "__main__":
    main()
