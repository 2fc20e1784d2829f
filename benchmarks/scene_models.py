"""Scores every task of the bundled models at their default thresholds, on an unseen seed.

python benchmarks/scene_models.py [MODEL...] [--pairs all held-out] [--precision P] [--device D]

A box is correct if its IoU with an unmatched object is at least 0.5 and it names that object: by
its label, or by words that overlap the object's phrase and no other phrase.
"""

import argparse
from collections import defaultdict
from statistics import fmean

import deixis
from deixis.metrics.overlap import compute_box_iou

MIN_IOU = 0.5


def match_boxes(predicted, expected, predicted_names):
    """Whether each prediction is correct, and whether each object is found."""
    iou = compute_box_iou(predicted.boxes, expected.boxes)
    is_correct, is_found = [], [False] * len(expected)
    for row, name in enumerate(predicted_names):
        candidates = [
            (iou[row, column], column)
            for column, label_id in enumerate(expected.label_ids)
            if label_id == name and not is_found[column] and iou[row, column] >= MIN_IOU
        ]
        is_correct.append(bool(candidates))
        if candidates:
            is_found[max(candidates)[1]] = True
    return {"precision": is_correct, "recall": is_found}


def find_phrase_indices(detections, sample):
    """For each box, the index of the only phrase that its words overlap, or None."""
    indices = []
    for spans in detections.spans:
        overlapped = [
            index
            for index, phrase in enumerate(sample.phrases)
            if any(a < d and c < b for a, b in spans for c, d in phrase.spans)
        ]
        indices.append(overlapped[0] if len(overlapped) == 1 else None)
    return indices


def score_detect(model, sample, dataset):
    detections = model.detect(sample.image, dataset.class_names, masks=False)
    absent = [name for name in dataset.class_names if name not in sample.detections.labels]
    false_boxes = model.detect(sample.image, [absent[sample.image_id % len(absent)]], masks=False)
    outcomes = match_boxes(detections, sample.detections, detections.label_ids)
    return outcomes | {"absent label rejected": [not len(false_boxes)]}


def score_ground(model, sample, dataset):
    detections = model.ground(sample.image, sample.caption, masks=False)
    return match_boxes(detections, sample.detections, find_phrase_indices(detections, sample))


def score_refer(model, sample, dataset):
    detections, expected = model.refer(sample.image, sample.caption), sample.detections
    outcomes = match_boxes(detections, expected, [0] * len(detections))
    if not len(expected):
        return outcomes | {"no target rejected": [not len(detections)]}
    best = model.refer(sample.image, sample.caption, threshold=0)[:1]
    outcomes["precision@1"] = match_boxes(best, expected, [0] * len(best))["recall"]
    if "segment" in model.tasks:
        mask, true_mask = best.masks[0], expected.masks[0]
        outcomes["mask IoU"] = [(mask & true_mask).sum() / (mask | true_mask).sum()]
    return outcomes


def score_ask(model, sample, dataset):
    answer = model.ask(sample.image, sample.caption)
    outcomes = {"accuracy": [answer.text == sample.answer]}
    if sample.question_type == "count":  # the first phrase names what is counted
        box_count = find_phrase_indices(answer.evidence, sample).count(0)
        outcomes["count equals evidence"] = [answer.text == str(box_count)]
    return outcomes


SCORERS = {"detect": score_detect, "ground": score_ground, "refer": score_refer, "ask": score_ask}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["grounding-dino-scenes", "mdetr-scenes"])
    parser.add_argument("--pairs", nargs="+", default=["all", "held-out"])
    parser.add_argument("--tasks", nargs="+", default=list(SCORERS), choices=SCORERS)
    parser.add_argument("--varied", action="store_true", help="short and informal wordings")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for name in arguments.models:
        model = deixis.load(name, arguments.device, arguments.precision)
        for pairs in arguments.pairs:
            for task in (task for task in arguments.tasks if task in model.tasks):
                uri = f"scenes:{task}?count={arguments.count}&seed={arguments.seed}&pairs={pairs}"
                dataset = deixis.open_dataset(f"{uri}&varied={arguments.varied}")
                outcomes = defaultdict(list)
                for sample in dataset:
                    for metric, values in SCORERS[task](model, sample, dataset).items():
                        outcomes[metric] += values
                metrics = (f"{key} {100 * fmean(x):.1f}" for key, x in outcomes.items() if x)
                print(f"{name}, {pairs} pairs, {task}: {', '.join(metrics)}", flush=True)


if __name__ == "__main__":
    main()
