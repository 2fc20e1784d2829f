"""What a batch should yield, padded to dense tensors so that no loss loops over images."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Targets:
    boxes: Tensor  # [B, M, 4]: cx, cy, w, h as fractions of the unpadded image
    valid: Tensor  # [B, M]: false in the slots that pad an image's objects
    positive_map: Tensor  # [B, M, K]: true at each object's class, or at its tokens
    known: Tensor  # [B, K]: the classes or tokens that the image says anything about
    has_boxes: Tensor  # [B]: false for questions that come with no boxes, which teach none
    referred: Tensor | None = None  # [B, M]: 1 for the object meant, 0 for a landmark, else -1
    masks: Tensor | None = None  # [B, M, h, w]: the fraction of each pixel that is covered, of 255
    has_mask: Tensor | None = None  # [B, M]
    answers: Tensor | None = None  # [B, 2]: the head and its output; -1 with no question
    # [B, K]: classes that are not `known`, yet are negatives for the labelled objects. Without
    # this, classes of different datasets would never compete for an object, as they do in `detect`.
    competing: Tensor | None = None
    distilled: Tensor | None = None  # [B, K]: those of them that the base model supervises

    def get_supervised_outputs(self, query_positive_map: Tensor) -> Tensor:
        """The outputs that have a target, broadcastable to `query_positive_map`, [..., B, Q, K]."""
        if self.competing is None:
            return self.known[:, None]
        is_matched = query_positive_map.any(-1, keepdim=True)
        return self.known[:, None] | (self.competing[:, None] & is_matched)


class BatchCounts(NamedTuple):
    """Counts over the global batch. They divide every loss, so it does not matter how the batch
    is spread over processes and accumulation steps."""

    boxes: Tensor
    matched: Tensor  # fewer than `boxes` where an image has more objects than there are queries
    images: Tensor
    masks: Tensor
    questions: Tensor


def count_targets(targets: Targets, queries: int) -> BatchCounts:
    objects = targets.valid.sum(1)
    zero = objects.new_zeros(())
    return BatchCounts(
        objects.sum(),
        objects.clamp(max=queries).sum(),
        targets.has_boxes.sum(),
        zero if targets.has_mask is None else targets.has_mask.sum(),
        zero if targets.answers is None else (targets.answers[:, 0] >= 0).sum(),
    )
