"""Each loss of the four papers, for every query or object separately. Leading axes broadcast."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.networks.mdetr import expand_answer_logits

L1_WEIGHT, GIOU_WEIGHT = 5, 2
NO_OBJECT_WEIGHT = 0.1
FOCAL_ALPHA = 0.25
_ALIGNMENT_TEMPERATURE = 0.07
_QUALITY_POWER = 1.5


def normalize_positive_map(positive_map: Tensor) -> Tensor:
    """A uniform distribution over the true entries of the last axis; zeros if there are none."""
    return positive_map / positive_map.sum(-1, keepdim=True).clamp(min=1)


def compute_soft_token_loss(logits: Tensor, expected: Tensor, is_object: Tensor) -> Tensor:
    """Cross-entropy with "no object" last, [..., Q]. `expected`, [..., Q, K], sums to at most one.

    DETR's target is one class. MDETR's is uniform over the tokens that name the object.
    """
    log_p = logits.log_softmax(-1)
    loss = -(expected * log_p).sum(-1) - (1 - expected.sum(-1)) * log_p[..., -1]
    return loss * torch.where(is_object, 1, NO_OBJECT_WEIGHT)


def compute_focal_loss(logits: Tensor, expected: Tensor) -> Tensor:
    """Sigmoid focal loss with γ = 2, for each class, token or pixel."""
    p = logits.sigmoid()
    error = p + expected - 2 * p * expected
    balance = (1 - FOCAL_ALPHA) + (2 * FOCAL_ALPHA - 1) * expected
    return (
        balance * error**2 * F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
    )


def compute_matchability_loss(logits: Tensor, quality: Tensor, is_member: Tensor) -> Tensor:
    """DEIM's replacement for the focal loss: a score should tell how well its box fits."""
    weight = torch.where(is_member, 1, logits.detach().sigmoid() ** _QUALITY_POWER)
    expected = quality**_QUALITY_POWER
    return weight * F.binary_cross_entropy_with_logits(logits, expected, reduction="none")


def compute_mask_losses(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Focal and dice, each [B, M], after enlarging [B, M, h, w] logits to the masks' size."""
    logits = F.interpolate(logits, masks.shape[2:], mode="bilinear").flatten(2)
    masks, p = masks.flatten(2), logits.sigmoid()
    dice = 1 - (2 * (p * masks).sum(-1) + 1) / (p.sum(-1) + masks.sum(-1) + 1)
    return compute_focal_loss(logits, masks).mean(-1), dice


def compute_alignment_loss(queries: Tensor, tokens: Tensor, pairs: Tensor) -> Tensor:
    """InfoNCE from [..., Q, A] queries to [..., T, A] tokens and back, summed for each image."""
    logits = queries @ tokens.mT / _ALIGNMENT_TEMPERATURE  # [..., Q, T]

    def compute_info_nce(axis: int) -> Tensor:
        positives = pairs.sum(axis)
        loss = logits.logsumexp(axis) - (logits * pairs).sum(axis) / positives.clamp(min=1)
        return (loss * (positives > 0)).sum(-1)

    return (compute_info_nce(-1) + compute_info_nce(-2)) / 2


def compute_question_loss(logits: dict[str, Tensor], answers: Tensor, heads: list[str]) -> Tensor:
    """[B]: cross-entropy on the type of answer, plus on the answer under the right type."""
    kind, output = answers.unbind(1)
    loss = F.cross_entropy(logits["type"], kind, ignore_index=-1, reduction="none")
    for index, head in enumerate(heads):
        choices, expected = expand_answer_logits(logits[head]), output.where(kind == index, -1)
        loss = loss + F.cross_entropy(choices, expected, ignore_index=-1, reduction="none")
    return loss
