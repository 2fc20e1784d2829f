"""The report's images: the worst samples, and crops of each class's errors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import DeixisError
from deixis.core.masks import Rle
from deixis.core.sample import Sample
from deixis.media.drawing import draw_detections, get_label_color
from deixis.media.html import to_data_url
from deixis.media.images import read_image
from deixis.metrics.overlap import Flags, compute_enclosing_box
from deixis.metrics.results import BoxError, ErrorGroup, FailureCase

# Label ids that `draw` paints blue, orange and red, which colour-blind readers can tell apart.
_COLOUR_IDS = {"correct": 4, "missed": 0, "false": 3}
COLOURS = {name: get_label_color(label_id) for name, label_id in _COLOUR_IDS.items()}

_PANEL_SIZE, _CROP_SIZE = 720, 144
_CONTEXT_FACTOR, _MIN_CROP_SIDE = 1.5, 40  # a crop's side, relative to its boxes and in pixels
_MAX_CROPS = 900  # about 6 MB; every class still gets one of each kind


@dataclass(slots=True)
class Crop:
    sample: Sample
    error: BoxError
    url: str | None = None  # None if the image cannot be read
    rectangles: dict[str, list[float]] | None = None  # x, y, width, height in per cent of the crop


def draw_case(case: FailureCase, masks: bool) -> dict[str, str] | str:
    """Data URLs by panel title, or the reason why the image cannot be drawn."""
    try:
        return _draw_panels(case, masks)
    except DeixisError as error:
        return str(error)


def _draw_panels(case: FailureCase, masks: bool) -> dict[str, str]:
    image = read_image(case.sample.require_image())
    if not len(case.ground_truth) and not len(case.predictions):
        return {"": to_data_url(image)}
    panels = {
        "Labelled": _colour_by_result(case.ground_truth, case.is_detected, "missed", masks),
        "Predicted": _colour_by_result(case.predictions, case.is_correct, "false", masks),
    }
    factor = max(1, _PANEL_SIZE // max(image.size))  # tags would cover a small image's objects
    image = image.resize((image.width * factor, image.height * factor))
    return {
        title: to_data_url(draw_detections(image, _upscale(x, factor)))
        for title, x in panels.items()
    }


def create_error_crops(
    samples: Sequence[Sample], errors: Mapping[str, Mapping[str, ErrorGroup]]
) -> dict[tuple[str, str], list[Crop]]:
    """Crops by class and kind of error. Each image is decoded once."""
    group_count = sum(map(len, errors.values()))
    limit = max(1, _MAX_CROPS // max(group_count, 1))
    crops = {
        (name, kind): [Crop(samples[x.sample_index], x) for x in group.examples[:limit]]
        for name, groups in errors.items()
        for kind, group in groups.items()
    }
    crops_by_sample = defaultdict(list)
    for crop in (crop for group in crops.values() for crop in group):
        crops_by_sample[crop.error.sample_index].append(crop)
    for index, sample_crops in crops_by_sample.items():
        with suppress(DeixisError):
            image = read_image(samples[index].require_image())
            for crop in sample_crops:
                _render_crop(crop, image)
    return crops


def _render_crop(crop: Crop, image: Image.Image) -> None:
    sides = {"labelled": crop.error.object_box, "predicted": crop.error.predicted_box}
    boxes = {name: box.clip(0, image.size * 2) for name, box in sides.items() if box is not None}
    low, high = compute_enclosing_box(np.stack(list(boxes.values()))).reshape(2, 2)
    side = int(min(max(_CONTEXT_FACTOR * (high - low).max(), _MIN_CROP_SIDE), max(image.size)))
    # The square stays inside the image on each axis that is long enough, else it is centred.
    slack = np.array(image.size) - side
    origin = np.where(slack < 0, slack / 2, ((low + high - side) / 2).clip(0, slack)).round()
    left, top = origin.astype(int).tolist()
    square = image.crop((left, top, left + side, top + side))
    crop.url = to_data_url(square.resize((_CROP_SIZE, _CROP_SIZE), reducing_gap=2))
    crop.rectangles = {
        name: (np.r_[box[:2] - origin, box[2:] - box[:2]] * 100 / side).round(1).tolist()
        for name, box in boxes.items()
    }


def _upscale(detections: Detections, factor: int) -> Detections:
    regions = detections.regions
    if regions and factor > 1:
        regions = [Rle.encode(x.decode().repeat(factor, 0).repeat(factor, 1)) for x in regions]
    width, height = detections.image_size
    size = width * factor, height * factor
    return replace(detections, boxes=detections.boxes * factor, image_size=size, regions=regions)


def _colour_by_result(
    detections: Detections, is_correct: Flags, error_kind: str, masks: bool
) -> Detections:
    colour_ids = np.where(is_correct, _COLOUR_IDS["correct"], _COLOUR_IDS[error_kind])
    regions = detections.regions if masks else None
    coloured = replace(detections, label_ids=colour_ids, regions=regions, caption=None)
    return coloured[np.argsort(is_correct, kind="stable")]  # errors get their tags placed first
