"""The counts of a dataset, and a static page that shows its most uncertain images first."""

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.media.drawing import get_label_color
from deixis.media.html import render_template, to_data_url
from deixis.media.images import read_image
from deixis.workflows.labelling.class_mapping import ClassMapping, get_box_tolerance
from deixis.workflows.labelling.dataset_state import DatasetImage
from deixis.workflows.labelling.result import SKIPPED_LIST, Labelling

_MAX_IMAGES = 300
_MAX_BOXES = 300  # of each kind in one image
_MAX_LINKED_PIXELS = 30_000_000  # a larger image is embedded at a reduced size
_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".avif")


class Review:
    """Counts `images` in one pass, and keeps those that the page shows."""

    def __init__(self, images: Iterable[DatasetImage], mapping: ClassMapping) -> None:
        self._mapping = mapping
        names = (category.name for category in mapping.classes.values())
        self.box_counts = Counter(dict.fromkeys(names, 0))
        self.image_counts = self.box_counts.copy()
        self.image_count = self.empty_count = 0
        self._displayed = heapq.nsmallest(
            _MAX_IMAGES,
            map(self._count_image, images),
            key=lambda image: (image.original is None, -image.uncertainty, image.name),
        )

    def render_page(self, result: Labelling, attribution: str) -> str:
        figures = (self._create_figure(image, result.output_directory) for image in self._displayed)
        return render_template(
            "deixis.workflows.labelling",
            "review.html.jinja",
            result=result,
            attribution=attribution,
            skipped_list=SKIPPED_LIST,
            figures=list(figures),
        )

    def _count_image(self, image: DatasetImage) -> DatasetImage:
        """Return `image`, without `original` if the user has edited its labels."""
        labels = image.detections.labels
        self.box_counts.update(labels)
        self.image_counts.update(set(labels))
        self.image_count += 1
        self.empty_count += not labels
        original = self._mapping.apply(image.original.detections) if image.original else None
        is_unedited = (
            original is not None
            and original.labels == labels
            and np.allclose(original.boxes, image.detections.boxes, 0, get_box_tolerance(original))
        )
        return image if is_unedited else image._replace(original=None, uncertainty=0)

    def _create_figure(self, image: DatasetImage, directory: Path) -> dict[str, Any]:
        width, height = image.detections.image_size
        link = url = quote(os.fsencode(image.name))
        if width * height > _MAX_LINKED_PIXELS or not link.lower().endswith(_BROWSER_SUFFIXES):
            with suppress(ImageError):
                url = to_data_url(read_image(directory / image.name))
        scores, below_threshold = None, []
        if image.original:
            scores = self._mapping.apply(image.original.detections).scores
            candidates = self._mapping.apply(image.original.below_threshold)
            below_threshold = list(self._iter_boxes(candidates, candidates.scores))
        return {
            "name": escape_unprintable(image.name.partition("/")[2] or image.name),
            "link": link,
            "url": url,
            "width": width,
            "height": height,
            "box_count": len(image.detections),
            "uncertainty": image.original and image.uncertainty,
            "boxes": list(self._iter_boxes(image.detections, scores)),
            "below_threshold": below_threshold,
        }

    def _iter_boxes(self, detections: Detections, scores: Any) -> Iterator[tuple[Any, ...]]:
        names = list(self.box_counts)
        boxes = (detections.boxes[:_MAX_BOXES].astype(np.float64).round(2) + 0).tolist()  # no -0.0
        for row, (box, label) in enumerate(zip(boxes, detections.labels, strict=False)):
            text = label[:48] + ("" if scores is None else f" {scores[row]:.2f}")
            yield *box, get_label_color(names.index(label)), text


def escape_unprintable(text: str) -> str:
    """One line of valid Unicode, whatever bytes a path has."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
