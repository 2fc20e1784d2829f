"""A small dataset on disk, and a model that answers from a table."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from deixis.core.errors import PromptError, TaskError
from deixis.datasets import Dataset
from tests.metrics.builders import SIZE, create_detections

A, B, C = [10, 10, 50, 50], [60, 60, 100, 100], [110, 10, 150, 50]
SCENES = {
    "a.png": [("cat", A), ("dog", B)],
    "b.png": [("Traffic_Light", C), ("cat", B)],
    "c.png": [],
}
CATEGORIES = {1: "cat", 3: "dog", 7: "Traffic_Light", 9: "unused"}


def to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
    return path


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", SIZE, "grey").save(path)
    return path


def write_coco(directory, scenes=SCENES, categories=CATEGORIES, **category_fields):
    """Annotation ids start at 0, and each object's mask is its box."""
    ids = {name: number for number, name in categories.items()}
    images, annotations = [], []
    for number, (name, scene) in enumerate(scenes.items(), 1):
        write_image(directory / name)
        images.append({"id": number, "file_name": name, "width": SIZE[0], "height": SIZE[1]})
        for label, (x1, y1, x2, y2) in scene:
            entry = {"id": len(annotations), "image_id": number, "category_id": ids[label]}
            outline = [x1, y1, x2, y1, x2, y2, x1, y2]
            annotations.append(
                entry | {"bbox": to_xywh([x1, y1, x2, y2]), "segmentation": [outline]}
            )
    listed = [
        {"id": number, "name": name, **category_fields} for number, name in categories.items()
    ]
    document = {"images": images, "annotations": annotations, "categories": listed}
    return write_json(directory / "annotations.json", document)


def create_perfect_results(annotations):
    entries = json.loads(annotations.read_text(encoding="utf-8"))["annotations"]
    fields = "image_id", "category_id", "bbox"
    return [{name: entry[name] for name in fields} | {"score": 0.9} for entry in entries]


def create_perfect_lines(scenes=SCENES, directory=""):
    return [
        {
            "image": directory + name,
            "width": SIZE[0],
            "height": SIZE[1],
            "detections": [{"label": label, "score": 0.9, "box": box} for label, box in scene],
        }
        for name, scene in scenes.items()
    ]


def create_dataset(directory, task, samples):
    image = write_image(directory / "1.png")
    return Dataset(directory, "odvg", task, [], [replace(one, image=image) for one in samples], [])


class FakeModel:
    """`outputs` has (words, box, score) by image name, and for language tasks by caption."""

    name = "fake"
    threshold, size, device = 0.5, 800, SimpleNamespace(type="cpu")

    def __init__(self, outputs, classes=None, tasks=("detect",)):
        self.outputs, self.tasks = outputs, set(tasks)
        self.classes = classes and dict(enumerate(classes, 1))

    def require_task(self, task):
        if task not in self.tasks:
            raise TaskError(f"fake cannot {task}")

    def detect_each(self, images, *, labels, masks, panoptic, **options):
        phrases = labels and dict(zip(labels.names, labels.texts, strict=True))
        self.last_call = SimpleNamespace(labels=phrases, **options)
        names = list(phrases) if phrases else ["class 0", *self.classes.values()]
        for image in images:
            words = list(phrases.values()) if phrases else [None, *self.classes.values()]
            detections = self._look_up(Path(image).name, words, 0, masks or panoptic)
            yield replace(detections, labels=[names[index] for index in detections.label_ids])

    def ground(self, image, caption, phrases, threshold, size, *, masks, ranked=False):
        words = [caption[slice(*spans[0])] for spans in phrases]
        return self._look_up(caption, words, 0 if ranked else self.threshold, masks)

    def refer(self, image, text, threshold=None, *, size, masks, ranked=False):
        detections = self._look_up(text, [text], 0 if ranked else self.threshold, masks)
        return detections[: 10 if ranked else 1]

    def ask(self, image, question, size=None):
        if question not in self.outputs:
            raise PromptError("unknown word")
        return SimpleNamespace(text=self.outputs[question])

    def _look_up(self, key, requested, threshold, masks):
        rows = [row for row in self.outputs[key] if row[0] in requested and row[2] >= threshold]
        words, boxes, scores = zip(*rows, strict=True) if rows else ([], [], [])
        labels = np.array([requested.index(text) for text in words], dtype=np.int64)
        return create_detections(boxes, labels, scores, masks=masks)
