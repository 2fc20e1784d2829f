"""From a network's outputs to the named terms of its loss.

Each term has one value for each set of predictions: the encoder's proposals, if there are any,
and then the decoder's layers. The sets before the last are the auxiliary losses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.core.boxes import compute_iou_and_giou
from deixis.networks.base import Outputs
from deixis.networks.traits import FamilyTraits
from deixis.nn.positions import ImageFeatures
from deixis.training.data.targets import BatchCounts, Targets
from deixis.training.losses import terms as losses
from deixis.training.losses.matching import (
    compute_matching_costs,
    gather_matched,
    scatter_to_queries,
)
from deixis.training.model.denoising import build_denoising_matches

Terms = dict[str, Tensor]
_WEIGHTS = {"l1": losses.L1_WEIGHT, "giou": losses.GIOU_WEIGHT}
_WEIGHTS |= {"distillation_box": 5}


@dataclass(frozen=True)
class Predictions:
    logits: Tensor  # [S, B, Q, K]
    boxes: Tensor  # [S, B, Q, 4]
    referred: Tensor | None = None  # [S, B, Q]
    aligned: Tensor | None = None  # [S, B, Q, A]
    aligned_tokens: Tensor | None = None  # [B, T, A]

    @classmethod
    def split_outputs(cls, outputs: Outputs, noised: int) -> tuple[Self, Self | None]:
        """The ordinary queries' predictions, and those of the `noised` ones before them."""

        def stack_layers(name: str) -> Tensor | None:
            values = [getattr(layer, name) for layer in outputs.layers]
            return None if values[0] is None else torch.stack(values)

        logits = torch.stack([layer.logits for layer in outputs.layers])
        boxes = torch.stack([layer.boxes for layer in outputs.layers])
        denoised = cls(logits[:, :, :noised], boxes[:, :, :noised]) if noised else None
        logits, boxes = logits[:, :, noised:], boxes[:, :, noised:]
        if outputs.selection is not None:
            logits = torch.cat([outputs.selection.logits[None], logits])
            boxes = torch.cat([outputs.selection.boxes[None], boxes])
        extras = (stack_layers("referred"), stack_layers("aligned"), outputs.aligned_tokens)
        return cls(logits, boxes, *extras), denoised


@dataclass(frozen=True)
class Objective:
    traits: FamilyTraits
    quality_targets: bool = False  # a matched query aims at its box's IoU, and not at one
    answer_heads: Sequence[str] = ()  # in the order of the type head's outputs

    def compute_costs(self, predicted: Predictions, targets: Targets) -> Tensor:
        return compute_matching_costs(
            predicted.logits, predicted.boxes, targets, self.traits.uses_softmax
        )

    def compute_detection_losses(
        self, predicted: Predictions, targets: Targets, matches: Tensor, counts: BatchCounts
    ) -> Terms:
        is_matched, queries = matches >= 0, predicted.boxes.shape[2]

        def average_over_boxes(values: Tensor) -> Tensor:
            return values.flatten(1).sum(1) / counts.boxes.clamp(min=1)

        boxes = gather_matched(predicted.boxes, matches)
        iou, giou = compute_iou_and_giou(boxes, targets.boxes, self.traits.giou_smoothing)
        positive_map = scatter_to_queries(
            targets.positive_map[None], matches, queries
        )  # [S, B, Q, K]
        quality = None
        if self.quality_targets:
            quality = scatter_to_queries(iou.detach()[..., None], matches, queries)
        classes = self.compute_class_loss(
            predicted.logits, positive_map, quality, targets.get_supervised_outputs(positive_map)
        )
        classes = classes * targets.has_boxes[:, None]
        terms = {
            "class": average_over_boxes(classes),
            "l1": average_over_boxes((boxes - targets.boxes).abs().sum(-1) * is_matched),
            "giou": average_over_boxes((1 - giou) * is_matched),
        }
        if self.traits.has_no_object_class:  # a weighted mean over queries
            unmatched = counts.images * queries - counts.matched
            weight = counts.matched + losses.NO_OBJECT_WEIGHT * unmatched
            terms["class"] = classes.sum((1, 2)) / weight.clamp(min=losses.NO_OBJECT_WEIGHT)
        if predicted.aligned is not None and predicted.aligned_tokens is not None:
            tokens = predicted.aligned_tokens
            pairs = positive_map[..., : tokens.shape[1]]
            alignment = losses.compute_alignment_loss(predicted.aligned, tokens, pairs)
            terms["alignment"] = average_over_boxes(alignment)
        if predicted.referred is not None and targets.referred is not None:
            logits = gather_matched(predicted.referred[..., None], matches)[..., 0]
            expected = (targets.referred > 0).float().expand_as(logits)
            loss = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
            terms["referred"] = average_over_boxes(loss * (is_matched & (targets.referred >= 0)))
        return terms

    def compute_class_loss(
        self, logits: Tensor, positive_map: Tensor, quality: Tensor | None, is_supervised: Tensor
    ) -> Tensor:
        """[S, B, Q]. Outputs outside `is_supervised` get no gradient."""
        logits = logits.masked_fill(~is_supervised, -1e4)
        expected = (
            losses.normalize_positive_map(positive_map)
            if self.traits.uses_softmax
            else positive_map.float()
        )
        expected = expected if quality is None else expected * quality
        if self.traits.uses_softmax:
            return losses.compute_soft_token_loss(logits, expected, positive_map.any(-1))
        if quality is None:
            return losses.compute_focal_loss(logits, expected).sum(-1)
        return losses.compute_matchability_loss(logits, expected, positive_map).sum(-1)

    def compute_denoising_losses(
        self, predicted: Predictions, targets: Targets, counts: BatchCounts
    ) -> Terms:
        """The same losses, where each group must find every object again."""
        groups = predicted.boxes.shape[2] // (2 * targets.valid.shape[1])
        matches = build_denoising_matches(targets.valid, groups).expand(
            len(predicted.boxes), -1, -1
        )
        boxes, positive_map = (
            x.repeat(1, groups, 1) for x in (targets.boxes, targets.positive_map)
        )
        repeated = replace(targets, boxes=boxes, positive_map=positive_map)
        terms = self.compute_detection_losses(predicted, repeated, matches, counts)
        return {f"denoising_{name}": value / groups for name, value in terms.items()}

    def compute_dense_losses(
        self, predicted: Predictions, image: ImageFeatures, targets: Targets, counts: BatchCounts
    ) -> Terms:
        """Not from the papers: the image token under each object's centre must predict it too.

        An untrained decoder attends nowhere in particular, and so teaches the encoder little.
        Once the tokens hold the answers, it has only to find and copy them.
        """
        ((height, width),) = image.shapes
        x, y = (targets.boxes[..., :2] * image.unpadded).clamp(max=0.999).unbind(-1)
        cells = (y * height).long() * width + (x * width).long()
        is_taken = (cells[:, :, None] == cells[:, None]).tril(-1).any(-1)  # by an earlier object
        matches = cells.where(targets.valid & ~is_taken, -1)
        terms = self.compute_detection_losses(predicted, targets, matches[None], counts)
        return {f"dense_{name}": value for name, value in terms.items()}

    def compute_mask_losses(
        self, logits: Tensor, targets: Targets, matches: Tensor, counts: BatchCounts
    ) -> Terms:
        """`logits`, [B, M, h, w], belong to the last layer's `matches`, [B, M]."""
        assert targets.masks is not None and targets.has_mask is not None
        focal, dice = losses.compute_mask_losses(logits, targets.masks / 255)
        weights = (targets.has_mask & (matches >= 0)) / counts.masks.clamp(min=1)
        return {
            "mask_focal": (focal * weights).sum()[None],
            "mask_dice": (dice * weights).sum()[None],
        }

    def compute_question_losses(
        self, logits: dict[str, Tensor], answers: Tensor, counts: BatchCounts
    ) -> Terms:
        loss = losses.compute_question_loss(logits, answers, list(self.answer_heads))
        return {"answer": loss.sum()[None] / counts.questions.clamp(min=1)}


def get_loss_kind(term: str) -> str:
    return term.removeprefix("denoising_").removeprefix("dense_")


def compute_total_loss(terms: Terms, weights: dict[str, float] | None = None) -> Tensor:
    """`weights` replace the papers', which are one for all but the box losses."""
    factors = _WEIGHTS | (weights or {})
    parts = [x.sum() * factors.get(get_loss_kind(name), 1) for name, x in terms.items()]
    return torch.stack(parts).sum()
