"""Distillation from the initial model, for the classes that an image is not labelled for.

The teacher sees the same augmented image and the same prompt as the student, so the loss is zero
at the start and grows only as the student's predictions for those classes drift.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.core.boxes import compute_iou_and_giou
from deixis.training.data.targets import BatchCounts, Targets
from deixis.training.losses.matching import gather_matched, match_queries, scatter_to_queries
from deixis.training.losses.objective import Predictions, Terms

_MAX_TEACHER_QUERIES = 100
_LABELLED_IOU = 0.4  # from this overlap with a labelled object, the label overrides the teacher
_MIN_BOX_SIDE = 0.02
_SMOOTH_L1_BETA = 0.02  # as a fraction of the box's side


def compute_distillation_losses(
    student: Predictions,
    teacher: Predictions,
    targets: Targets,
    matches: Tensor,  # [B, M]: the student's query for each labelled object
    counts: BatchCounts,
    uses_softmax: bool,
) -> Terms:
    assert targets.distilled is not None
    is_distilled = targets.distilled[:, None]  # [B, 1, K]
    probabilities = teacher.logits.softmax(-1) if uses_softmax else teacher.logits.sigmoid()
    confidence = (probabilities * is_distilled).amax(-1, keepdim=True)  # [S, B, Q, 1]
    iou, _ = compute_iou_and_giou(teacher.boxes[-1, :, :, None], targets.boxes[:, None])
    is_labelled = ((iou >= _LABELLED_IOU) & targets.valid[:, None]).any(-1)
    priority = confidence[-1, ..., 0].masked_fill(is_labelled | ~is_distilled.any(-1), -1)
    query_count = priority.shape[1]
    priority, teacher_queries = priority.topk(min(_MAX_TEACHER_QUERIES, query_count))  # [B, N]

    def select_queries(values: Tensor, queries: Tensor) -> Tensor:
        return gather_matched(values, queries.expand(len(values), -1, -1))

    # Query selection reorders the queries, so pair them by their first and last boxes.
    teacher_boxes = select_queries(teacher.boxes, teacher_queries)
    distance = sum(torch.cdist(teacher_boxes[i], student.boxes[i].detach(), p=1) for i in (0, -1))
    is_taken = scatter_to_queries(targets.valid[None, ..., None], matches[None], query_count)[0]
    costs = distance * (priority[..., None] + 0.1)
    student_queries = match_queries(costs[None], priority >= 0)[0]
    is_paired = (student_queries >= 0) & ~select_queries(is_taken[None], student_queries)[0, ..., 0]

    sides = teacher_boxes[..., [2, 3, 2, 3]].clamp(min=_MIN_BOX_SIDE)
    error = (select_queries(student.boxes, student_queries) - teacher_boxes) / sides
    box_loss = F.smooth_l1_loss(
        error, torch.zeros_like(error), beta=_SMOOTH_L1_BETA, reduction="none"
    )
    box_loss = (box_loss * select_queries(confidence, teacher_queries).square()).sum(-1)

    logits = select_queries(student.logits, student_queries).clamp(min=-1e4)  # padding is -inf
    expected = select_queries(probabilities, teacher_queries)
    if uses_softmax:
        class_loss = F.kl_div(logits.log_softmax(-1), expected, reduction="none").sum(-1)
    else:
        cross_entropy = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
        entropy = torch.special.entr(expected) + torch.special.entr(1 - expected)
        class_loss = ((cross_entropy - entropy) * is_distilled).sum(-1)
    weights = is_paired / counts.boxes.clamp(min=1)
    return {
        "distillation_class": (class_loss * weights).sum((1, 2)),
        "distillation_box": (box_loss * weights).sum((1, 2)),
    }
