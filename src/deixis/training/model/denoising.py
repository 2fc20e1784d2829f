"""DINO's contrastive denoising: extra queries that start from noised copies of the answer.

With M objects at most in an image, a group is M slightly noised copies, which should recover their
objects, and then M strongly noised ones, which should find nothing. No matching is needed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deixis.core.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from deixis.nn.anchors import NoisedQueries
from deixis.training.data.targets import Targets
from deixis.training.losses.terms import normalize_positive_map

_LABEL_NOISE_PROBABILITY = 0.25


@dataclass(frozen=True)
class Noise:
    positive_map: Tensor  # [B, D, K]: the class or the tokens that each query is told
    anchors: Tensor  # [B, D, 4]


def count_groups(max_objects: int, positives: int) -> int:
    return max(1, positives // max(1, max_objects))


def sample_denoising_noise(
    targets: Targets,
    choices: list[Tensor],  # for each image, the labels to redraw from, [L, K]
    positives: int,
    box_noise: float,
    generator: torch.Generator,
) -> Noise:
    batch, slots = targets.valid.shape
    shape = (batch, count_groups(slots, positives), 2, slots)

    def draw_uniform(*trailing_shape: int) -> Tensor:
        return torch.rand(*shape, *trailing_shape, generator=generator)

    boxes, valid = targets.boxes[:, None, None], targets.valid[:, None, None, :, None]
    distance = draw_uniform(4) + torch.arange(2)[:, None, None]  # from 0, or from 1 for negatives
    offsets = distance * torch.where(draw_uniform(4) < 0.5, -1, 1) * boxes[..., [2, 3, 2, 3]] / 2
    corners = (cxcywh_to_xyxy(boxes) + box_noise * offsets).clamp(0, 1)
    anchors = xyxy_to_cxcywh(corners).where(valid, 0.5)

    positive_map = targets.positive_map[:, None, None].expand(*shape, -1).clone()
    is_redrawn, draws = draw_uniform() < _LABEL_NOISE_PROBABILITY, draw_uniform()
    for image_map, labels, redrawn, draw in zip(
        positive_map, choices, is_redrawn, draws, strict=True
    ):
        if len(labels):
            image_map[redrawn] = labels[
                (draw[redrawn] * len(labels)).long().clamp(max=len(labels) - 1)
            ]
    return Noise((positive_map & valid).flatten(1, 3), anchors.flatten(1, 3))


def build_noised_queries(
    noise: Noise, embeddings: Tensor, slots: int, queries: int
) -> NoisedQueries:
    """`embeddings`, [B or 1, K, C], are DINO's label table, or Grounding DINO's text features."""
    allowed = build_denoising_mask(noise.anchors.shape[1], slots, queries, noise.anchors.device)
    return NoisedQueries(
        normalize_positive_map(noise.positive_map) @ embeddings, noise.anchors, allowed
    )


def build_denoising_mask(noised: int, slots: int, queries: int, device: torch.device) -> Tensor:
    """[D + Q, D + Q]: all see the ordinary queries, and a group is seen by itself alone."""
    indices = torch.arange(noised + queries, device=device)
    group = (indices // (2 * slots)).where(indices < noised, -1)
    return (group[:, None] == group) | (group < 0)


def build_denoising_matches(valid: Tensor, groups: int) -> Tensor:
    """[B, G·M]: the positive query of each object in each group, or -1."""
    slots = valid.shape[1]
    indices = torch.arange(groups * slots, device=valid.device)
    return (indices + indices // slots * slots).where(valid.repeat(1, groups), -1)
