"""Detection on full images: tiling before the network, and suppression after it."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from deixis.checkpoints.checkpoint import SideLimits
from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.media.images import ImageLike, describe_image, read_image
from deixis.metrics.overlap import Indices
from deixis.predict.detection import EncodedPrompt
from deixis.predict.options import DetectOptions
from deixis.predict.postprocessing.suppression import suppress_duplicates, suppress_groups
from deixis.predict.preprocessing.batching import resolve_error_handler, run_in_batches
from deixis.predict.preprocessing.images import Size
from deixis.predict.segmentation.segmenter import Segmenter
from deixis.predict.tiling import compute_tiles, merge_views

MAX_TILES = 10_000
_NO_TILES = compute_tiles((1, 1), 1, 0)


@dataclass(frozen=True)
class ViewDetections:
    """The detections in each tile of an image and, last, in the full image."""

    found: list[Detections]
    tiles: Indices
    image: Image.Image | None = None  # for a segmenter; without it, no masks are added


@dataclass(frozen=True)
class DetectionPipeline:
    """Made by `Model.create_pipeline`."""

    search: EncodedPrompt
    options: DetectOptions  # `masks` and `tile` are resolved for the model
    size: Size
    batch_size: int
    reads_ahead: bool = False  # also where batch_size is 1
    segmenter: Segmenter | None = None  # adds masks to the boxes that remain after suppression

    def get_settings(self) -> dict[str, Any]:
        """All options that determine the results, as JSON values. Journals store these keys."""
        options, prompt = self.options, self.search.prompt
        thresholds = np.array(self.search.thresholds, np.float32)
        return {
            "labels": [prompt.names, prompt.texts],
            "phrases or distractors": prompt.further,
            "threshold": thresholds.astype(np.float64).round(6).tolist(),
            "size": self.size.short_side if isinstance(self.size, SideLimits) else self.size,
            "masks": self.segmenter.name if self.segmenter else options.masks,
            "nms": options.nms,
            "nms_per_label": options.nms_per_label,
            "drop_groups": options.drop_groups,
            "tile": options.tile,
            "overlap": options.tile and options.overlap,
        }

    def detect_each(
        self, images: Iterable[ImageLike], on_error: Callable[[ImageError], object]
    ) -> Iterator[Detections]:
        return map(self.postprocess_views, self.detect_views(images, on_error))

    def detect_views(
        self, images: Iterable[ImageLike], on_error: Callable[[ImageError], object]
    ) -> Iterator[ViewDetections]:
        """Every image, in order, gives either its views or an error to `on_error`."""
        if not self.options.tile and not self.segmenter:
            yield from (
                ViewDetections([x], _NO_TILES) for x in self._detect_in_batches(images, on_error)
            )
            return
        for image in images:
            try:
                views = self._detect_tiles(image, self.options.tile)
            except ImageError as error:
                on_error(error)
            else:
                yield views

    def postprocess_views(self, views: ViewDetections) -> Detections:
        detections = self.suppress(merge_views(views.found, views.tiles))
        if self.segmenter is None or views.image is None:
            return detections
        return self.segmenter.segment(views.image, detections)

    def suppress(self, detections: Detections) -> Detections:
        if self.options.drop_groups:  # first, or a group's box could suppress its members
            detections = suppress_groups(detections)
        nms, per_label = self.options.nms, self.options.nms_per_label
        return suppress_duplicates(detections, nms, per_label) if nms else detections

    def _detect_in_batches(
        self, images: Iterable[ImageLike], on_error: Callable[[ImageError], object]
    ) -> Iterator[Detections]:
        begin, batch_size = self.search.begin, self.batch_size
        return run_in_batches(begin, images, self.size, batch_size, on_error, self.reads_ahead)

    def _detect_tiles(self, image: ImageLike, tile_size: int | None) -> ViewDetections:
        full_image = read_image(image)
        tiles = _NO_TILES
        if tile_size:
            tiles = compute_tiles(full_image.size, tile_size, self.options.overlap)
        if len(tiles) > MAX_TILES:
            raise ImageError(
                f"Cannot tile {describe_image(image)}: {len(tiles):,} tiles are more than the "
                f"limit of {MAX_TILES:,}. Use larger tiles."
            )
        crops = (
            full_image.crop(box) if box else full_image
            for box in [*map(tuple, tiles.tolist()), None]
        )
        results = list(self._detect_in_batches(crops, resolve_error_handler("raise")))
        if isinstance(image, str | os.PathLike):
            results[-1] = replace(results[-1], source=os.fspath(image))
        return ViewDetections(results, tiles, full_image if self.segmenter else None)
