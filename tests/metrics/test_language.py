from dataclasses import replace

import pytest

from deixis.metrics.answers import compute_answer_accuracy
from deixis.metrics.grounding import compute_grounding_recall
from deixis.metrics.referring import ReferringPrediction, compute_referring_accuracy
from tests.metrics.builders import (
    create_caption_sample,
    create_detections,
    create_expression_sample,
    create_question_sample,
)

A, B, AROUND, FAR = [0, 0, 40, 40], [60, 0, 100, 40], [0, 0, 100, 40], [150, 100, 190, 140]
HALF_OF_A = [0, 0, 40, 20]


def reply(best, reported=None, masks=False):
    reported = best if reported is None else reported
    return ReferringPrediction(
        create_detections(best, masks=masks), create_detections(reported, masks=masks)
    )


def test_recall_at_k_for_any_box_and_for_the_merged_box():
    types = [("people",), ("animals",), ("scene",)]
    one = create_caption_sample(
        "two men and a dog outside", {"two men": [A, B], "a dog": [FAR], "outside": []}, types
    )
    predicted = create_detections([B, *[A] * 5, FAR, AROUND], [0, 1, 1, 1, 1, 1, 1, 0])
    scores = compute_grounding_recall([one], [predicted])
    assert list(scores.figures.items()) == [
        *[("recall@1", 0.5), ("recall@5", 0.5), ("recall@10", 1)],
        *[("merged_recall@1", 0), ("merged_recall@5", 0.5), ("merged_recall@10", 1)],
    ]
    by_type = {name: row["recall@1"] for name, row in scores.rows.items()}
    assert by_type == {"animals": 0, "people": 1}
    assert scores.failure_cases[0].summary == "Missed: a dog"


def test_recall_counts_each_mention_and_accepts_iou_of_one_half():
    one = create_caption_sample("a man ties his shoe", {"a man": [A], "his": []})
    one = replace(one, detections=replace(one.detections, spans=[[(0, 5), (11, 14)]]))
    assert (
        compute_grounding_recall([one], [create_detections([HALF_OF_A])]).figures["recall@10"]
        == 0.5
    )


def test_precision_at_one_by_iou_and_by_generalized_iou():
    diagonal = [7, 7, 47, 47]  # IoU 0.516, GIoU 0.471
    samples = [create_expression_sample("left", [A], question_type=kind) for kind in "aabb"]
    replies = [reply([A], reported=[]), reply([diagonal]), reply([B]), None]
    scores = compute_referring_accuracy(samples, replies)
    assert scores.figures == {"precision@1": 0.5, "giou_precision@1": 0.25}
    assert [row["precision@1"] for row in scores.rows.values()] == [1, 0]
    assert len(scores.failure_cases) == 2


def test_no_target_accuracy_requires_empty_prediction():
    samples = [create_expression_sample("a unicorn", [])] * 4 + [
        create_expression_sample("left", [A])
    ]
    replies = [reply([A], reported=[]), reply([A]), reply([A]), None, reply([A])]
    figures = compute_referring_accuracy(samples, replies).figures
    assert figures == {"precision@1": 1, "giou_precision@1": 1, "no_target_accuracy": 0.25}
    assert next(iter(figures)) == "precision@1"


def test_mask_iou_is_averaged_over_expressions_and_over_pixels():
    samples = [
        create_expression_sample("left", [A], masks=True),
        create_expression_sample("both", [AROUND], masks=True),
    ]
    replies = [reply([HALF_OF_A], masks=True), reply([AROUND], masks=True)]
    figures = compute_referring_accuracy(samples, replies, masks=True).figures
    assert figures["mask_IoU"] == 0.75
    assert figures["overall_mask_IoU"] == pytest.approx(4800 / 5600)
    assert figures["mask_precision@0.5"] == 0.5  # PhraseCut asks for more than the threshold


def test_several_targets_are_compared_with_all_that_is_reported():
    samples = [
        create_expression_sample("the cubes", [A, B], masks=True),
        create_expression_sample("left", [A], masks=True),
    ]
    replies = [reply([A], [A, A, FAR], masks=True), reply([A], [], masks=True)]
    figures = compute_referring_accuracy(samples, replies, masks=True).figures
    assert figures["precision@1"] == 1
    assert figures["box_F1"] == pytest.approx((2 / 5 + 0) / 2)
    assert figures["mask_IoU"] == pytest.approx((1 / 3 + 0) / 2)


def test_answer_accuracy_by_type():
    kinds = {"yes": "exist", "no": "exist", "2": "count", "3": "count", "light blue": None}
    samples = [
        create_question_sample("?", answer, question_type=kind) for answer, kind in kinds.items()
    ]
    scores = compute_answer_accuracy(samples, ["True", "No.", "20", None, " Light  blue"])
    assert scores.figures == {"accuracy": 0.6}
    assert scores.rows == {
        "count": {"count": 2, "accuracy": 0},
        "exist": {"count": 2, "accuracy": 1},
    }
    assert scores.confusions["2", "20"] == scores.confusions["3", None] == 1
