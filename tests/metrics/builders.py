"""Small samples and predictions, and pycocotools as an oracle."""

import contextlib
import copy
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from deixis.core.detections import Detections
from deixis.core.masks import Rle
from deixis.core.sample import Category, Phrase, Sample

SIZE = (200, 160)
CLASSES = [Category(1, "cat"), Category(2, "dog"), Category(5, "bird")]
COCO_METRIC_NAMES = "AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl".split()  # noqa: SIM905


def create_box_mask(box, size=SIZE):
    mask = np.zeros(size[::-1], dtype=bool)
    x1, y1, x2, y2 = map(int, box)
    mask[y1:y2, x1:x2] = True
    return mask


def create_detections(
    boxes, labels=0, scores=None, masks=False, caption=None, spans=None, **columns
):
    """`masks=True` fills the boxes."""
    boxes = np.array(boxes, dtype=np.float32).reshape(-1, 4)
    labels = np.broadcast_to(labels, len(boxes)).astype(np.int64)
    if masks is True:
        masks = list(map(create_box_mask, boxes))
    return Detections(
        boxes,
        [f"label {label}" for label in labels],
        labels,
        SIZE,
        None if scores is None else np.array(scores, dtype=np.float32),
        None if masks is False else list(map(Rle.encode, masks)),
        spans,
        caption,
        {name: np.array(values) for name, values in columns.items()},
    )


def create_sample(detections, number=1, image=None, **fields):
    return Sample(image, detections, f"{number}.png", number, **fields)


def create_caption_sample(caption, boxes_by_phrase, types=(), masks=False, **fields):
    phrases, boxes, labels, spans = [], [], [], []
    for index, (words, phrase_boxes) in enumerate(boxes_by_phrase.items()):
        span = (caption.index(words), caption.index(words) + len(words))
        phrases.append(Phrase(words, (span,), types[index] if types else ()))
        boxes += phrase_boxes
        labels += [index] * len(phrase_boxes)
        spans += [[span]] * len(phrase_boxes)
    columns = {"has_mask": np.ones(len(boxes), dtype=bool)} if masks else {}
    detections = create_detections(
        boxes, labels, masks=masks, caption=caption, spans=spans, **columns
    )
    return create_sample(detections, phrases=tuple(phrases), **fields)


def create_expression_sample(text, boxes, **fields):
    return create_caption_sample(text, {text: boxes}, **fields)


def create_question_sample(text, answer, **fields):
    return create_sample(create_detections([], caption=text), answer=answer, **fields)


def run_pycocotools(ground_truth, results, kind="bbox", caps=(1, 10, 100)):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(ground_truth)
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), kind)
        scoring.params.maxDets = list(caps)
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return scoring


def compute_pycocotools_metrics(ground_truth, results, kind="bbox"):
    stats = run_pycocotools(ground_truth, results, kind).stats.tolist()
    return {
        name: None if value < 0 else value
        for name, value in zip(COCO_METRIC_NAMES, stats, strict=True)
    }
