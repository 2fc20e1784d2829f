"""From mask logits to masks and panoptic segments at the size of the image."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from deixis.core.masks import Region, Rle

_MIN_SEGMENT_AREA = 5  # pixels


def _upsample_transposed(logits: Tensor, size: tuple[int, int]) -> Tensor:
    """[h, w] -> [W, H]: transposed, since run lengths go column by column."""
    return F.interpolate(logits.T.contiguous()[None, None], size, mode="bilinear")[0, 0]


def decode_instance_masks(logits: Tensor, size: tuple[int, int]) -> list[Region]:
    """Where each of the logits, [N, h, w], is positive once it is enlarged to `size`."""
    return [_encode_positive_region(mask, *size) for mask in logits.cpu()]


def _encode_positive_region(logits: Tensor, width: int, height: int) -> Rle:
    """Down a column, enlarging is linear between rows, so the runs begin and end at its zeros."""
    rows = len(logits)
    columns = _upsample_transposed(logits, (width, rows)).numpy()  # [W, h]
    changes = np.diff(columns > 0, prepend=False, append=False)
    column, row = np.divmod(np.flatnonzero(changes), rows + 1)
    above, below = (columns[column, x.clip(0, rows - 1)].astype(float) for x in (row - 1, row))
    with np.errstate(divide="ignore", invalid="ignore"):  # an end of the column is at infinity
        part = np.where(row % rows, np.nan_to_num(above / (above - below)), (row - 0.5) * np.inf)
    zero = (row - 0.5 + part) * (height / rows) - 0.5
    first = np.where(below > 0, np.floor(zero) + 1, np.ceil(zero)).clip(0, height)
    return Rle.from_crossings(column * height + first.astype(np.int64), height, width)


def decode_panoptic_segments(
    logits: Tensor,  # [N, h, w], the best query first
    groups: list[int],  # for each query, the first that it merges with; itself, for a thing
    input_size: tuple[int, int],
    size: tuple[int, int],
) -> dict[int, Rle]:
    """Each pixel goes to the query with the highest logit. Tiny segments are removed."""
    candidates = list(range(len(logits)))
    while candidates:
        best = logits.new_full(input_size, -torch.inf)
        segment_ids = torch.zeros_like(best, dtype=torch.int32)
        for query in candidates:
            upsampled = _upsample_transposed(logits[query], input_size)
            segment_ids.masked_fill_(upsampled > best, groups[query])
            best = torch.maximum(best, upsampled)
        resized = Image.fromarray(segment_ids.cpu().numpy()).resize(
            size[::-1], Image.Resampling.NEAREST
        )
        pixels = np.asarray(resized)  # [W, H]
        areas = np.bincount(pixels.ravel(), minlength=len(logits))
        large = [query for query in candidates if areas[groups[query]] >= _MIN_SEGMENT_AREA]
        if all(areas[groups[query]] == 0 for query in set(candidates) - set(large)):
            return {
                first: Rle.encode((pixels == first).T)
                for first in sorted({groups[q] for q in large})
            }
        candidates = large
    return {}
