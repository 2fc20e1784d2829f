"""From logits to scores, and from scores to the queries that are reported."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from deixis.core.errors import DeixisError
from deixis.networks.traits import FAMILIES, Family

RANKED_PAIRS = 300  # of DINO's and Grounding DINO's protocol


class SelectedQueries(NamedTuple):
    """Reported pairs of a query and a label, each [N]."""

    queries: Tensor
    labels: Tensor
    scores: Tensor

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)(*(values[rows] for values in self))


def compute_probabilities(family: Family, logits: Tensor) -> Tensor:
    """[Q, K], on the CPU: DETR's and MDETR's outputs compete, and the others' do not."""
    logits = logits.cpu()
    if logits.isnan().any():
        raise DeixisError('The logits contain NaN. Try precision="float32".')
    return logits.softmax(-1) if FAMILIES[family].uses_softmax else logits.sigmoid()


def compute_label_scores(
    family: Family, probability: Tensor, positive_map: Tensor, word_mask: Tensor | None = None
) -> Tensor:
    """The one scoring function, [Q, L]. `positive_map`, [K, L], says which outputs make up a label.

    A label's score is the mean probability of its class or its tokens. MDETR spreads one unit of
    probability over a phrase, so there it is the probability of any object at all, reduced
    where the query points more at `word_mask`, [K], the caption's words.
    """
    if FAMILIES[family].scoring != "token_softmax":
        return probability[:, : positive_map.shape[0]] @ (positive_map / positive_map.sum(0)).to(
            probability
        )
    peaks = compute_peak_probability(probability, positive_map)
    highest = peaks.amax(1, keepdim=True)
    if word_mask is not None:
        highest = highest.maximum(compute_peak_probability(probability, word_mask[:, None]))
    return compute_objectness(probability)[:, None] * torch.where(
        peaks < highest, peaks / highest, 1
    )


def compute_objectness(probability: Tensor) -> Tensor:
    return 1 - probability[:, -1]


def compute_peak_probability(probability: Tensor, positive_map: Tensor) -> Tensor:
    """[Q, L]: the highest probability among each label's tokens."""
    return (probability[:, : positive_map.shape[0], None] * positive_map).amax(1)


def select_best_label(scores: Tensor) -> SelectedQueries:
    """Every query once."""
    best, labels = scores.max(1)
    return SelectedQueries(torch.arange(len(scores)), labels, best)


def select_best_pairs(scores: Tensor, count: int) -> SelectedQueries:
    """The highest scores of all, so a query can come with several labels."""
    best, indices = scores.flatten().topk(min(count, scores.numel()))
    return SelectedQueries(indices // scores.shape[1], indices % scores.shape[1], best)
