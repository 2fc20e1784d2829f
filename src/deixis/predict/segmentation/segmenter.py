"""`Segmenter`, which turns boxes and points into masks."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from deixis.backends.devices import PRECISIONS, choose_device, choose_precision
from deixis.backends.memory import release_pages
from deixis.backends.openmp import register_fork_handler
from deixis.backends.ops import Target
from deixis.checkpoints.catalogue import DEFAULT_SEGMENTER
from deixis.checkpoints.checkpoint import ModelMetadata
from deixis.checkpoints.formats.sam import SamCheckpoint
from deixis.checkpoints.sources import open_segmenter_checkpoint
from deixis.core.detections import Detections
from deixis.core.errors import ImageError, PromptError
from deixis.core.masks import Region, Rle, compute_mask_boxes
from deixis.media.images import ImageLike, read_image
from deixis.networks.sam import BOTTOM_RIGHT, NEGATIVE, POSITIVE, TOP_LEFT, SamFeatures
from deixis.nn.module import prepare_for_inference
from deixis.predict.cuda_executor import CudaExecutor
from deixis.predict.engine import enter_device
from deixis.predict.preprocessing.images import PreprocessedImage, normalize_pixels
from deixis.predict.segmentation.geometry import (
    Crop,
    select_crop,
    select_tight_crop,
    upscale_to_rle,
)

MAX_POINTS = 256  # for one object
_LABEL = "object"
_BATCH_SIZE = 16  # prompts
_MAX_CACHED_CROPS = 4
_THIN_FILL_RATIO = 0.1  # a mask's area over its box's
# The publisher's test of whether the single mask is stable under a change of the threshold.
_STABILITY_DELTA, _MIN_STABILITY = 0.05, 0.98

type Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class SegmenterImage:
    """Created by `Segmenter.encode`. It caches the features of the image and of recent crops."""

    size: tuple[int, int]
    source: str | None
    segmenter: "Segmenter" = field(repr=False)
    get_features: Callable[[Crop], SamFeatures] = field(repr=False)

    @property
    def full_crop(self) -> Crop:
        return Crop(0, 0, *self.size)


@dataclass(frozen=True, eq=False)
class MaskCandidates:
    """Three masks for each of N points, which are often a whole, a part and a subpart."""

    logits: Floats  # [N, 3, 256, 256], stretched over the image; positive inside a mask
    scores: Floats  # [N, 3]: each mask's predicted IoU
    image_size: tuple[int, int]

    def to_rle(self, point_index: int, candidate_index: int) -> Rle:
        """One mask, at the size of the image."""
        logits = self.logits[point_index, candidate_index]
        return upscale_to_rle(logits, Crop(0, 0, *self.image_size), self.image_size)

    def to_detections(self) -> Detections:
        """All 3·N masks, ordered by point, with their tight boxes."""
        masks = [self.to_rle(*index) for index in np.ndindex(self.scores.shape)]
        return _create_detections(
            compute_mask_boxes(masks), masks, self.scores.ravel(), self.image_size
        )


class Segmenter:
    """Created by `deixis.load("sam2.1-tiny")`. Threads may share it."""

    def __init__(self, checkpoint: SamCheckpoint, device: torch.device, precision: str) -> None:
        if device.type == "cuda" and device.index is None:  # each thread has a current device
            device = torch.device("cuda", torch.cuda.current_device())
        register_fork_handler()
        self.name, self.device, self.precision = checkpoint.name, device, precision
        self.size, dtype = checkpoint.config.image_size, PRECISIONS[precision]
        with torch.autocast(device.type, enabled=False):
            network: Any = prepare_for_inference(checkpoint.create_network(), Target(device, dtype))
            if device.type == "cuda":
                network = CudaExecutor(network, device, dtype, compile=False)
        self._network = network
        release_pages(checkpoint.tensors["no_memory"])

    def __reduce__(self) -> tuple[Any, ...]:
        return load_segmenter, (self.name, self.device.type, self.precision)

    def __repr__(self) -> str:
        return f"Segmenter({self.name!r}, device='{self.device}', precision={self.precision!r})"

    def encode(self, image: ImageLike | SegmenterImage) -> SegmenterImage:
        """Run the image encoder once. Each prompt on the result costs only the decoder."""
        encoded = self.open_image(image, copy=True)
        encoded.get_features(encoded.full_crop)
        return encoded

    def segment(
        self,
        image: ImageLike | SegmenterImage,
        boxes: ArrayLike | Detections | None = None,
        points: ArrayLike | None = None,
        negative_points: ArrayLike | None = None,
        *,
        crop: bool = True,
    ) -> Detections:
        """One mask for each box, in order; or one mask for the points and at most one box.

        `Detections` keep their boxes, labels and scores. Otherwise a score is the predicted IoU.
        With `crop`, a small object in a large image is segmented in a crop around it.
        """
        if boxes is None and points is None:
            raise PromptError("segment requires boxes or points, in pixels.")
        encoded = self.open_image(image)
        if isinstance(boxes, Detections) and boxes.image_size != encoded.size:
            raise PromptError(
                f"boxes are for an image of size {boxes.image_size}, but image has {encoded.size}."
            )
        corners = _parse_coordinates(getattr(boxes, "boxes", boxes), "boxes", 4)
        corners = np.sort(corners.reshape(-1, 2, 2), axis=1).clip(0, encoded.size)
        positives = _parse_points(points, "points", encoded.size)
        negatives = _parse_points(negative_points, "negative_points", encoded.size)
        prompts, types = _join_prompts(corners.astype(np.float32), positives, negatives)
        masks, scores = self._segment_objects(encoded, prompts, types, crop)
        if isinstance(boxes, Detections) and len(boxes) == len(masks):
            return replace(boxes, regions=[*masks])
        result_boxes = corners.reshape(-1, 4) if len(corners) else compute_mask_boxes(masks)
        detections = _create_detections(result_boxes, masks, scores, encoded.size)
        return replace(detections, source=encoded.source)

    def propose_masks(self, image: ImageLike | SegmenterImage, points: ArrayLike) -> MaskCandidates:
        """Three candidate masks for each of `points`, [N, 2], taken as separate prompts."""
        encoded = self.open_image(image)
        prompts = _parse_points(points, "points", encoded.size)[:, None]
        logits = np.empty((len(prompts), 3, self.size // 4, self.size // 4), np.float32)
        scores, start = np.empty((len(prompts), 3), np.float32), 0
        for batch in self._decode(encoded, encoded.full_crop, prompts, [POSITIVE]):
            rows = slice(start, start := start + len(batch[0]))
            logits[rows], scores[rows] = (x[:, 1:].cpu().numpy() for x in batch)
        return MaskCandidates(logits, scores, encoded.size)

    def _segment_objects(
        self, image: SegmenterImage, prompts: Floats, types: list[int], use_crops: bool
    ) -> tuple[list[Rle], Floats]:
        results: dict[int, tuple[Rle, float]] = {}
        extents = np.concatenate([prompts.min(1), prompts.max(1)], axis=1)  # [N, 4]

        def segment_in_crops(crops: dict[int, Crop]) -> None:
            indices_by_crop: dict[Crop, list[int]] = {}
            for index, crop in crops.items():
                indices_by_crop.setdefault(crop, []).append(index)
            for crop, indices in indices_by_crop.items():
                crop_results = self._segment_crop(image, crop, prompts[indices], types)
                results.update(zip(indices, crop_results, strict=True))

        has_box = TOP_LEFT in types
        crops = {
            index: select_crop(extent, image.size) if use_crops and has_box else image.full_crop
            for index, extent in enumerate(extents)
        }
        segment_in_crops(crops)
        # Only its mask shows that a clicked object is small, or that a diagonal object is thin.
        second_crops = {}
        for index in (i for i, crop in crops.items() if use_crops and crop == image.full_crop):
            mask, extent, crop = results[index][0], extents[index], image.full_crop
            if not has_box:
                bounds = np.stack([extent, mask.box if mask.area else extent])
                extent = np.concatenate([bounds[:, :2].min(0), bounds[:, 2:].max(0)])
                crop = select_crop(extent, image.size)
            is_thin = mask.area < _THIN_FILL_RATIO * np.prod(extent[2:] - extent[:2])
            if crop == image.full_crop and is_thin:
                crop = select_tight_crop(extent, image.size)
            if crop != image.full_crop:
                second_crops[index] = crop
        segment_in_crops(second_crops)
        ordered = [results[index] for index in range(len(prompts))]
        return [mask for mask, _ in ordered], np.array([x for _, x in ordered], np.float32)

    def _segment_crop(
        self, image: SegmenterImage, crop: Crop, prompts: Floats, types: list[int]
    ) -> Iterator[tuple[Rle, float]]:
        for logits, scores in self._decode(image, crop, prompts, types):
            indices = scores[:, 1:].argmax(1) + 1
            if len(types) > 1:  # one point is ambiguous, so it takes the best candidate
                inner, outer = (
                    (logits[:, 0] > threshold).sum((1, 2), dtype=torch.int32)
                    for threshold in (_STABILITY_DELTA, -_STABILITY_DELTA)
                )
                indices = indices.where(inner / outer < _MIN_STABILITY, 0)  # 0 / 0 is stable
            rows = torch.arange(len(indices), device=indices.device)
            selected = logits[rows, indices].cpu().numpy(), scores[rows, indices].tolist()
            for mask_logits, score in zip(*selected, strict=True):
                yield upscale_to_rle(mask_logits, crop, image.size), score

    def _decode(
        self, image: SegmenterImage, crop: Crop, prompts: Floats, types: list[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        scaled = (prompts - crop[:2]) * (self.size / np.array(crop.size))
        for start in range(0, len(prompts), _BATCH_SIZE):
            features, batch = image.get_features(crop), scaled[start : start + _BATCH_SIZE]
            with enter_device(self.device):
                points = torch.tensor(batch, dtype=torch.float32, device=self.device)
                point_types = torch.tensor([types] * len(batch), device=self.device)
                outputs = self._network.decode_masks(features, points, point_types)
            yield outputs

    def open_image(self, image: ImageLike | SegmenterImage, copy: bool = False) -> SegmenterImage:
        """Like `encode`, but the encoder runs only when a prompt needs it."""
        if isinstance(image, SegmenterImage):
            if image.segmenter is not self:
                raise ImageError("image was encoded by another segmenter. Encode it with this one.")
            return image
        pixels = read_image(image)
        pixels = pixels.copy() if copy and pixels is image else pixels  # the caller may reuse it
        encode_crop, full_crop = partial(self._encode_crop, pixels), Crop(0, 0, *pixels.size)
        # Crops never evict the full image.
        caches = lru_cache(_MAX_CACHED_CROPS)(encode_crop), lru_cache(1)(encode_crop)
        source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        return SegmenterImage(pixels.size, source, self, lambda x: caches[x == full_crop](x))

    def _encode_crop(self, image: Image.Image, crop: Crop) -> SamFeatures:
        resized = image.resize((self.size, self.size), Image.Resampling.BILINEAR, crop)
        with enter_device(self.device):
            pixels = normalize_pixels(
                [PreprocessedImage(resized, crop.size, None)], ModelMetadata(0), self.device
            )
            features: SamFeatures = self._network.encode_image(pixels)
        return features


def load_segmenter(
    source: Segmenter | str | os.PathLike[str] | None,
    device: str | torch.device = "auto",
    precision: str = "auto",
) -> Segmenter:
    """None is the default segmenter. A `Segmenter` is returned as it is."""
    if isinstance(source, Segmenter):
        return source
    device = choose_device(device)
    precision = choose_precision(precision, device)
    return Segmenter(open_segmenter_checkpoint(source or DEFAULT_SEGMENTER), device, precision)


def _parse_coordinates(values: Any, name: str, column_count: int) -> Floats:
    """[N, column_count], from that shape or from one row."""
    if isinstance(values, Tensor):
        values = values.detach().float().cpu()
    try:
        array = np.asarray([] if values is None else values, np.float32)
    except (TypeError, ValueError) as error:
        raise PromptError(f"{name} must be numbers of shape [N, {column_count}]: {error}") from None
    if array.size and (array.ndim not in (1, 2) or array.shape[-1] != column_count):
        raise PromptError(f"{name} must have shape [N, {column_count}], got {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise PromptError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}.")
    return array.reshape(-1, column_count)


def _parse_points(values: Any, name: str, image_size: tuple[int, int]) -> Floats:
    points = _parse_coordinates(values, name, 2)
    for x, y in points[((points < 0) | (points > image_size)).any(1)]:
        width, height = image_size
        raise PromptError(f"{name} must lie in the {width}×{height} image, got ({x:g}, {y:g}).")
    return points


def _join_prompts(
    corners: Floats, positives: Floats, negatives: Floats
) -> tuple[Floats, list[int]]:
    """Each object's points, [N, P, 2], and their P types."""
    types = [POSITIVE] * len(positives) + [NEGATIVE] * len(negatives)
    if not types:
        return corners, [TOP_LEFT, BOTTOM_RIGHT]
    if len(corners) > 1:
        raise PromptError(f"points describe one object and take one box, got {len(corners)} boxes.")
    if not len(corners) and not len(positives):
        raise PromptError("negative_points requires points or a box.")
    if len(types) > MAX_POINTS:
        raise PromptError(f"An object takes at most {MAX_POINTS} points, got {len(types)}.")
    prompt = np.concatenate([*corners, positives, negatives])
    return prompt[None], [TOP_LEFT, BOTTOM_RIGHT] * len(corners) + types


def _create_detections(
    boxes: NDArray[Any], masks: list[Rle], scores: Floats, image_size: tuple[int, int]
) -> Detections:
    regions: list[Region] = [*masks]
    labels, label_ids = [_LABEL] * len(masks), np.zeros(len(masks), np.int64)
    return Detections(boxes.astype(np.float32), labels, label_ids, image_size, scores, regions)
