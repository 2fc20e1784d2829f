"""Hungarian matching: each object gets the one query that predicts it at least cost.

A leading axis S holds the sets of predictions: one for each decoder layer, and the encoder's.
"""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deixis.core.boxes import compute_iou_and_giou
from deixis.training.data.targets import Targets
from deixis.training.losses.terms import FOCAL_ALPHA, GIOU_WEIGHT, L1_WEIGHT, normalize_positive_map

_FOCAL_COST_WEIGHT = 2


def compute_matching_costs(
    logits: Tensor, boxes: Tensor, targets: Targets, is_softmax: bool
) -> Tensor:
    """[S, B, M, Q] from logits [S, B, Q, K] and boxes [S, B, Q, 4]."""
    logits, boxes = logits.detach(), boxes.detach()
    output_costs = (
        -logits.softmax(-1) if is_softmax else _FOCAL_COST_WEIGHT * _compute_focal_cost(logits)
    )
    class_cost = normalize_positive_map(targets.positive_map) @ output_costs.mT
    predicted, expected = boxes[:, :, None], targets.boxes[:, :, None]
    distance = (predicted - expected).abs().sum(-1)
    return (
        class_cost
        + L1_WEIGHT * distance
        - GIOU_WEIGHT * compute_iou_and_giou(predicted, expected)[1]
    )


def _compute_focal_cost(logits: Tensor) -> Tensor:
    """What the focal loss gains if an output's target turns from zero to one."""
    p = logits.sigmoid()
    positive_cost = FOCAL_ALPHA * (1 - p) ** 2 * -(p + 1e-8).log()
    return positive_cost - (1 - FOCAL_ALPHA) * p**2 * -(1 - p + 1e-8).log()


def match_queries(costs: Tensor, valid: Tensor) -> Tensor:
    """[S, B, M]: each object's query, or -1. An image's objects come before its padding."""
    # A NaN must reach the loss, where every process sees it and stops, and not stop one here.
    cost_matrices = costs.nan_to_num(0, 0, 0).cpu().numpy()
    matches = np.full(cost_matrices.shape[:3], -1)
    for image, objects in enumerate(valid.sum(1).tolist()):
        for layer in range(len(cost_matrices) if objects else 0):
            rows, queries = linear_sum_assignment(cost_matrices[layer, image, :objects])
            matches[layer, image, rows] = queries
    return torch.from_numpy(matches).to(costs.device)


def gather_matched(values: Tensor, matches: Tensor) -> Tensor:
    """[S, B, Q, C] -> [S, B, M, C]: the values of each object's query; any, where it has none."""
    return values.gather(2, matches.clamp(min=0)[..., None].expand(-1, -1, -1, values.shape[3]))


def scatter_to_queries(values: Tensor, matches: Tensor, queries: int) -> Tensor:
    """[S or 1, B, M, C] -> [S, B, Q, C]: each query's object's values; zero where it has none."""
    values = values.expand(*matches.shape, -1)
    indices = matches.where(matches >= 0, queries)[..., None].expand_as(values)
    output = values.new_zeros(*matches.shape[:2], queries + 1, values.shape[3])
    return output.scatter_(2, indices, values)[:, :, :queries]
