"""The contact sheet of `deixis check`."""

import math
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from deixis.core.errors import DatasetError, DeixisError, translate_errors
from deixis.core.masks import Region, Rle
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.media.fonts import select_font
from deixis.media.images import read_image
from deixis.media.provenance import CONTACT_SHEET_TAG, read_provenance_tag, save_tagged_image

_TILE_COUNT, _MAX_COLUMNS = 16, 4
_TILE_SIZE = 480, 400
_GAP, _TITLE_HEIGHT, _FONT_SIZE = 8, 24, 14
_MAX_CANDIDATES = 2000


def render_contact_sheet(dataset: Dataset) -> Image.Image | None:
    """Drawn samples that cover as many classes and splits as fit; None if there are no images."""
    tiles = []
    for sample in _select_diverse_samples(dataset):
        with suppress(DeixisError):  # reported among the problems
            tiles.append((_format_title(sample), _draw_tile(sample)))
    if not tiles:
        return None
    columns = min(_MAX_COLUMNS, math.ceil(len(tiles) ** 0.5))
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [max(tile.height for _, tile in row) + _TITLE_HEIGHT + _GAP for row in rows]
    sheet = Image.new("RGB", (columns * (_TILE_SIZE[0] + _GAP) + _GAP, sum(heights)), "white")
    context = ImageDraw.Draw(sheet)
    for index, (title, tile) in enumerate(tiles):
        row, column = divmod(index, columns)
        left, top = _GAP + column * (_TILE_SIZE[0] + _GAP), sum(heights[:row]) + _TITLE_HEIGHT
        context.text((left, top - 4), title, "black", select_font(title, _FONT_SIZE), anchor="ld")
        sheet.paste(tile, (left, top))
    return sheet


def _select_diverse_samples(dataset: Dataset) -> list[Sample]:
    """Greedily selects the sample whose image, classes and split were selected least often."""
    candidates = [sample for sample in dataset if sample.image is not None]
    candidates = random.Random(0).sample(candidates, min(len(candidates), _MAX_CANDIDATES))
    selected: list[Sample] = []
    selection_counts: Counter[tuple[str, object]] = Counter()

    def get_selection_counts(sample: Sample) -> tuple[int, int, int]:
        rarest = min(
            (selection_counts["class", label] for label in sample.detections.labels), default=2
        )
        return (
            selection_counts["image", sample.image_key],
            rarest,
            selection_counts["split", sample.split],
        )

    while candidates and len(selected) < _TILE_COUNT:
        selected.append(sample := min(candidates, key=get_selection_counts))
        candidates.remove(sample)
        selection_counts.update([("image", sample.image_key), ("split", sample.split)])
        selection_counts.update(("class", label) for label in set(sample.detections.labels))
    splits = [*dataset.splits, None]
    return sorted(selected, key=lambda sample: splits.index(sample.split))


def _draw_tile(sample: Sample) -> Image.Image:
    """Scaled first, so that labels have one legible size whatever the image's."""
    image, detections = read_image(sample.require_image()), sample.detections
    scale = min(_TILE_SIZE[0] / image.width, _TILE_SIZE[1] / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    regions: list[Region] | None = None
    if detections.regions:
        flagged_regions = zip(
            detections.regions,
            detections.columns.get("has_mask", [True] * len(detections)),
            strict=True,
        )
        empty_mask = Rle.encode(np.zeros(size[::-1], bool))
        regions = [
            _resize_region(region, size) if has_mask else empty_mask
            for region, has_mask in flagged_regions
        ]
    crowds = zip(
        detections.labels, detections.columns.get("crowd", [False] * len(detections)), strict=True
    )
    caption = sample.caption and sample.caption[:400]
    scaled = replace(
        detections,
        boxes=detections.boxes * np.float32(scale),
        labels=[f"{label} (crowd)" if crowd else label for label, crowd in crowds],
        image_size=size,
        regions=regions,
        spans=detections.spans if caption == sample.caption else None,
        caption=caption if sample.answer is None else f"{caption} Answer: {sample.answer[:80]}",
    )
    return scaled.draw(image.resize(size, reducing_gap=2))


def _resize_region(region: Region, size: tuple[int, int]) -> Rle:
    mask = Image.fromarray(region.decode()).resize(size, Image.Resampling.NEAREST)
    return Rle.encode(np.asarray(mask))


def _format_title(sample: Sample) -> str:
    title = " ".join(f"{sample.split or ''} {sample.name}".split())
    return title if len(title) <= 56 else f"{title[:36]}...{title[-17:]}"


def resolve_sheet_path(path: Path) -> Path:
    """The sheet's path. A directory resolves to `contact-sheet.jpg` in it."""
    if path.is_dir() or not path.suffix:
        path /= "contact-sheet.jpg"
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png", ".webp"):
        raise DatasetError(f"sheet must be a .jpg, .png or .webp file, got {path.name}")
    if path.exists() and read_provenance_tag(path) != CONTACT_SHEET_TAG:
        raise DatasetError(f"{path} exists and is not a contact sheet. Choose another name.")
    return path


def save_sheet(sheet: Image.Image, path: Path) -> None:
    with translate_errors(DatasetError, f"Cannot write {path}"):
        save_tagged_image(sheet, path, CONTACT_SHEET_TAG, quality=90)
