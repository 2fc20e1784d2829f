"""Differentiable geometry of the networks' boxes, [..., 4]. Leading axes broadcast.

`cxcywh` is centre and size, as fractions of the image; `xyxy` is two corners.
"""

import torch
from torch import Tensor

_MIN_AREA = 1e-12  # keeps the IoU of two empty boxes finite


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    return torch.cat(_compute_corners(boxes), dim=-1)


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    """The two corners may be in either order."""
    first, second = boxes.chunk(2, dim=-1)
    return torch.cat([(first + second) / 2, (second - first).abs()], dim=-1)


def to_pixel_boxes(boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    """From `cxcywh` to `xyxy` in pixels, clipped to an image of (width, height)."""
    return cxcywh_to_xyxy(boxes).clamp(0, 1) * boxes.new_tensor((*image_size, *image_size))


def compute_iou_and_giou(a: Tensor, b: Tensor, epsilon: float = 0) -> tuple[Tensor, Tensor]:
    """For `cxcywh` boxes. `epsilon` is added to each area that is a denominator."""
    (a_min, a_max), (b_min, b_max) = _compute_corners(a), _compute_corners(b)
    overlap = (torch.minimum(a_max, b_max) - torch.maximum(a_min, b_min)).clamp(min=0)
    intersection = _compute_area(overlap)
    union = _compute_area(a[..., 2:]) + _compute_area(b[..., 2:]) - intersection
    hull = _compute_area(torch.maximum(a_max, b_max) - torch.minimum(a_min, b_min))
    union, hull = union.clamp(min=_MIN_AREA), hull.clamp(min=_MIN_AREA)
    iou = intersection / (union + epsilon)
    return iou, iou - (hull - union) / (hull + epsilon)


def _compute_corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centres, sizes = boxes.chunk(2, dim=-1)
    return centres - sizes / 2, centres + sizes / 2


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]
