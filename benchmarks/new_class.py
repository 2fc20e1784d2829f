"""Add one class to a model with `train`, and measure the new class and the old ones.

    python benchmarks/new_class.py cones [--seed 1]
    python benchmarks/new_class.py closed-set DATASET CLASS COCO_ANNOTATIONS

`cones` trains grounding-dino-scenes on 60 scenes in which only the cones are labelled, and tests
on scenes of seeds 9 and 10, on which no setting was chosen. `closed-set` adds one class of DATASET
to detr-r50, and tests it on the test split. Further arguments are settings, such as steps=200.
"""

import argparse
import tempfile
from dataclasses import replace
from statistics import fmean

import yaml

import deixis
from deixis.core.sample import Category
from deixis.metrics.overlap import compute_box_iou


def select_class(dataset, name):
    samples = []
    for sample in dataset:
        objects = sample.detections[[label == name for label in sample.detections.labels]]
        objects = replace(objects, label_ids=objects.label_ids * 0)
        samples.append(replace(sample, detections=objects))
    return replace(dataset, categories=[Category(0, name)], samples=samples)


def measure_detections(model, dataset, name, labels):
    """Recall and precision of `detect` at its default thresholds and an IoU of 0.5."""
    hit_count = object_count = detection_count = 0
    for sample in dataset:
        predicted, expected = (
            x.boxes[[label == name for label in x.labels]]
            for x in (model.detect(sample.image, labels), sample.detections)
        )
        iou = compute_box_iou(predicted, expected)
        hit_count += len({row.argmax() for row in iou if (row >= 0.5).any()})
        object_count += len(expected)
        detection_count += len(predicted)
    recall, precision = hit_count / object_count, hit_count / max(1, detection_count)
    return f"recall {100 * recall:.1f}, precision {100 * precision:.1f} on {object_count} objects"


def train_model(dataset, base, **settings):
    def print_validation(progress):
        if progress.validations and progress.validations[-1]["step"] == progress.step:
            figures = progress.validations[-1]["figures"]
            print(progress.step, {k: round(100 * x, 1) for k, x in figures.items()}, flush=True)

    with tempfile.TemporaryDirectory() as directory:
        run = deixis.train(dataset, base, directory, on_progress=print_validation, **settings)
        print(f"best step {run.progress.best['step']} of {run.progress.step}", flush=True)
        return deixis.load(base), deixis.load(run.model)


def measure_cones(arguments, settings):
    scenes = deixis.open_dataset(f"scenes:detect?count=60&seed={arguments.seed}&cone=true")
    base, model = train_model(select_class(scenes, "cone"), "grounding-dino-scenes", **settings)
    seed = arguments.test_seed
    queries = {"with cones": f"seed={seed}&cone=true", "without cones": f"seed={seed + 1}"}
    test_sets = {
        name: deixis.open_dataset(
            f"scenes:detect?count={arguments.count}&{query}"
        ).materialize_samples()
        for name, query in queries.items()
    }
    labels = scenes.class_names
    print("cone:", measure_detections(model, test_sets["with cones"], "cone", labels), flush=True)
    for name, dataset in test_sets.items():
        rows = (deixis.evaluate(dataset, x, labels=labels).rows for x in (base, model))
        before, after = (fmean(x[label]["AP"] for label in x if label != "cone") for x in rows)
        print(f"old classes, scenes {name}: AP {100 * before:.1f} -> {100 * after:.1f}", flush=True)


def measure_closed_set(arguments, settings):
    dataset = select_class(deixis.open_dataset(arguments.dataset), arguments.name)
    base, model = train_model(dataset, "detr-r50", keep_classes=True, **settings)
    test_set = dataset.subset("test")
    print(f"{arguments.name}: AP50 {100 * deixis.evaluate(test_set, model)['AP50']:.1f}")
    print(measure_detections(model, test_set, arguments.name, None), flush=True)
    for name, one in (("after", model), ("before", base)):
        print(f"COCO {name}: AP {100 * deixis.evaluate(arguments.coco, one)['AP']:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    cones = commands.add_parser("cones")
    cones.add_argument("--seed", type=int, default=1, help="of the training scenes")
    cones.add_argument("--test-seed", type=int, default=9, help="and the next one")
    cones.add_argument("--count", type=int, default=200, help="scenes in each test set")
    cones.set_defaults(measure=measure_cones)
    closed_set = commands.add_parser("closed-set")
    for name in ("dataset", "name", "coco"):
        closed_set.add_argument(name)
    closed_set.set_defaults(measure=measure_closed_set)
    arguments, settings = parser.parse_known_args()
    pairs = (setting.partition("=") for setting in settings)
    arguments.measure(arguments, {name: yaml.safe_load(value) for name, _, value in pairs})


if __name__ == "__main__":
    main()
