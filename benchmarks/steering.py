"""Do words steer a trained model? Each class is asked for alone, and its boxes are traced to the
labelled objects that they lie on.

    python benchmarks/steering.py DATASET MODEL [--split test]
"""

import argparse
from collections import Counter

import numpy as np

import deixis


def overlaps(box, others):
    sides = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return sides.prod(1) / (areas - sides.prod(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("--split", default="test")
    given = parser.parse_args()
    model, dataset = deixis.load(given.model), deixis.open_dataset(given.dataset, split=given.split)
    lie_on = {name: Counter() for name in dataset.class_names}
    for sample in dataset:
        image, truth = model.encode(sample.image), sample.detections
        for name, counts in lie_on.items():
            for box in model.detect(image, [name]).boxes:
                iou = overlaps(box, truth.boxes)
                counts[truth.labels[iou.argmax()] if (iou >= 0.5).any() else "no label"] += 1
    objects = Counter(label for sample in dataset for label in sample.detections.labels)
    for name, counts in lie_on.items():
        print(f"{name} ({objects[name]} labelled): {dict(counts)}")


if __name__ == "__main__":
    main()
