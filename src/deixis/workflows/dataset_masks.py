"""Masks for the boxes of a dataset. Each image's masks are cached, so that a job can resume."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from deixis.core.atomic_write import write_atomically
from deixis.core.cache import get_cache_directory
from deixis.core.detections import Detections
from deixis.core.errors import DatasetError, ImageError, PromptError, translate_errors
from deixis.core.masks import Region, Rle, convert_to_rle
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.datasets.splits import compute_image_digest
from deixis.datasets.write_context import get_flag_column
from deixis.predict.segmentation.segmenter import Segmenter

_CACHE_VERSION = 1


class MaskJob:
    def __init__(self, segmenter: Segmenter, output_directory: Path) -> None:
        job_key = hashlib.sha256(bytes(output_directory)).hexdigest()[:16]
        self._segmenter, self._cache_directory = (
            segmenter,
            get_cache_directory() / "masks" / job_key,
        )
        self._open_image = lru_cache(1)(segmenter.open_image)  # captions share their image
        self.losses: Counter[str] = Counter()

    def add_masks(
        self, dataset: Dataset, on_progress: Callable[[int, int], None] | None
    ) -> Dataset:
        """Existing masks are retained, and a crowd's box gets none."""
        samples = []
        for sample in dataset:
            detections = self._fill_masks(sample, sample.detections)
            mentions = sample.mentions and self._fill_masks(sample, sample.mentions)
            samples.append(replace(sample, detections=detections, mentions=mentions))
            if on_progress:
                on_progress(len(samples), len(dataset))
        return replace(dataset, samples=samples)

    def remove_cache(self) -> None:
        shutil.rmtree(self._cache_directory, ignore_errors=True)

    def _fill_masks(self, sample: Sample, detections: Detections) -> Detections:
        has_mask = get_flag_column(detections, "has_mask", True) & (detections.regions is not None)
        rows = np.flatnonzero(~has_mask & ~get_flag_column(detections, "crowd"))
        if not len(rows):
            return detections
        if sample.image is None:
            self.losses["boxes got no mask: their image was not found"] += len(rows)
            return detections
        try:
            masks = self._segment_boxes(sample, detections[rows])
        except (ImageError, PromptError):
            self.losses["boxes got no mask: their image is unreadable or resized"] += len(rows)
            return detections
        empty_mask = Rle.union([], *detections.image_size[::-1])
        regions: list[Region] = list(detections.regions or [empty_mask] * len(detections))
        columns = detections.columns | {"has_mask": has_mask}
        areas = columns["area"] = columns.get("area", np.zeros(len(regions))).astype(np.float64)
        for row, mask in zip(rows, masks, strict=True):
            self.losses["boxes got no mask: the segmenter found nothing"] += not mask.area
            if mask.area:
                regions[row], has_mask[row], areas[row] = mask, True, mask.area
        if "area" not in detections.columns:
            del columns["area"]
        return replace(detections, regions=regions, columns=columns)

    def _segment_boxes(self, sample: Sample, detections: Detections) -> list[Rle]:
        image, segmenter = sample.require_image(), self._segmenter
        inputs = (compute_image_digest(image), detections.boxes.tolist(), detections.image_size)
        key = repr((_CACHE_VERSION, segmenter.name, segmenter.precision, *inputs))
        path = self._cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        with suppress(OSError, ValueError):
            return Rle.from_coco_batch(json.loads(path.read_bytes()))
        opened = image if isinstance(image, np.ndarray) else self._open_image(image)
        masks = list(map(convert_to_rle, segmenter.segment(opened, detections).regions or []))
        with translate_errors(DatasetError, f"Cannot write {path}"), write_atomically(path) as file:
            file.write_text(json.dumps([mask.to_coco() for mask in masks]))
        return masks
