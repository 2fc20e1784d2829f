"""Selecting the one query that a referring expression means."""

from collections.abc import Callable

from torch import Tensor

from deixis.core.boxes import compute_iou_and_giou
from deixis.core.detections import Span
from deixis.predict.postprocessing.suppression import SAME_OBJECT
from deixis.predict.preprocessing.expressions import Direction, NounPhrase


def select_referent(
    phrase: NounPhrase, score_span: Callable[[Span], Tensor], boxes: Tensor, threshold: float
) -> int:
    """The index of the best query for `phrase`. `boxes` are [Q, 4] as cx, cy, w, h.

    Where several objects match the phrase at `threshold`, its position words select one.
    """
    scores = score_span(phrase.span)  # [Q]
    order = scores.argsort(descending=True, stable=True)
    candidates = order[: max(1, int((scores >= threshold).sum()))]
    if phrase.direction is None or len(candidates) == 1:
        return int(candidates[0])
    offsets = _measure_along(boxes, phrase.direction)
    if phrase.landmark is None:
        anchor = int(candidates[offsets[candidates].argmax()])
    else:
        anchor = select_referent(phrase.landmark, score_span, boxes, threshold)
        if score_span(phrase.landmark.span)[anchor] < threshold:
            return int(candidates[0])
    iou, _ = compute_iou_and_giou(boxes[candidates], boxes[anchor])
    is_match = iou >= SAME_OBJECT  # the best of the extreme object's duplicate boxes
    if phrase.landmark is not None:
        is_match = ~is_match & (offsets[candidates] > offsets[anchor])
    return int(candidates[is_match][0] if is_match.any() else candidates[0])


def _measure_along(boxes: Tensor, direction: Direction) -> Tensor:
    """[Q]: larger is further in `direction`. On a ground plane, nearer boxes end lower."""
    x, y, _, height = boxes.unbind(1)
    bottom = y + height / 2
    offsets = {"left": -x, "right": x, "top": -y, "bottom": y, "front": bottom, "back": -bottom}
    return offsets[direction]
