"""Phrase grounding: recall@k, as on Flickr30k Entities."""

from collections.abc import Sequence

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Sample
from deixis.metrics.overlap import MIN_IOU, compute_box_iou, compute_enclosing_box
from deixis.metrics.results import FailureCase, MeanAccumulator, Scores, select_worst_cases

RECALL_AT = (1, 5, 10)


def compute_grounding_recall(
    samples: Sequence[Sample], predictions: Sequence[Detections]
) -> Scores:
    """The fraction of phrases that one of their k best boxes finds.

    A phrase with several boxes is found at any of them, or, "merged", at the box around them all.
    Phrases without a box are skipped. Predictions come best first,
    and their `label_ids` index the sample's phrases.
    """
    accumulator = MeanAccumulator()
    cases: list[FailureCase] = []
    for sample_index, (sample, predicted) in enumerate(zip(samples, predictions, strict=True)):
        ground_truth = sample.detections
        is_detected = np.zeros(len(sample.phrases), dtype=bool)
        top_rows, missed = [], []
        for index, phrase in enumerate(sample.phrases):
            boxes = sample.select_phrase_objects(phrase).boxes
            if not len(boxes):
                continue
            rows = np.flatnonzero(predicted.label_ids == index)[: max(RECALL_AT)]
            recalls: dict[str, float] = {}
            for name, targets in ("recall", boxes), ("merged_recall", compute_enclosing_box(boxes)):
                is_hit = compute_box_iou(predicted.boxes[rows], targets) >= MIN_IOU
                recalls |= {f"{name}@{k}": bool(is_hit[:k].any()) for k in RECALL_AT}
            accumulator.add_item(sample_index, recalls, *phrase.types)
            top_rows += rows[:1].tolist()
            is_detected[index] = recalls["recall@1"]
            if not is_detected[index]:
                missed.append(phrase.text)
        top_predictions = predicted[np.array(top_rows, dtype=np.int64)]
        case = FailureCase(
            sample,
            len(missed),
            "Missed: " + "; ".join(missed),
            ground_truth,
            is_detected[ground_truth.label_ids],
            top_predictions,
            is_detected[top_predictions.label_ids],
        )
        cases = select_worst_cases([*cases, case])
    return accumulator.create_scores(cases)
