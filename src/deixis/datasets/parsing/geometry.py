"""Coordinate transformations of shapes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deixis.core.masks import Rle
from deixis.datasets.parsing.records import PolygonParts, Shape, Size, Xywh, compute_bounding_box
from deixis.media.images import ImageInfo

_MAX_COORDINATE_RATIO = 4  # of a polygon's coordinates to the image's longer side
MAX_SIDE = 2**17  # pixels
_MAX_PERIMETER = 2**21  # pixels, by L1 distance
# For each EXIF orientation that swaps the axes: whether x and y are mirrored after the swap.
_MIRRORS = {5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


def scale_shape(shape: Shape, scale_x: float, scale_y: float) -> Shape:
    (x, y, w, h), mask = shape.box, shape.mask
    if isinstance(mask, list):
        mask = [(part.reshape(-1, 2) * (scale_x, scale_y)).ravel().round(4) for part in mask]
    x, y, w, h = x * scale_x, y * scale_y, w * scale_x, h * scale_y
    return replace(shape, box=(round(x, 4), round(y, 4), round(w, 4), round(h, 4)), mask=mask)


def apply_orientation(shape: Shape, image: ImageInfo) -> Shape:
    """Map a shape from stored to oriented coordinates, for EXIF orientations 5 to 8."""
    mirror_x, mirror_y = mirrors = _MIRRORS[image.orientation]
    (y, x, h, w), (width, height), mask = shape.box, image.size, shape.mask
    if isinstance(mask, list):
        swapped = (part.reshape(-1, 2)[:, ::-1] for part in mask)
        mask = [np.where(mirrors, image.size - points, points).ravel() for points in swapped]
    elif mask and (not isinstance(mask, Rle) or (mask.width, mask.height) == image.stored_size):
        mask = Rle.encode(mask.decode().T[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])
    box = (width - x - w if mirror_x else x, height - y - h if mirror_y else y, w, h)
    return replace(shape, box=box, mask=mask)


def are_points_in_range(polygons: PolygonParts, size: Size) -> bool:
    """Rasterization takes time and memory in proportion to the perimeter, so it is bounded."""
    values = np.concatenate(polygons)
    limit = _MAX_COORDINATE_RATIO * min(max(size), MAX_SIDE)
    return bool(abs(values).max() < limit and abs(values[2:] - values[:-2]).sum() < _MAX_PERIMETER)


def compute_corners(box: Xywh) -> NDArray[np.float64]:
    x, y, w, h = box
    return np.array([x, y, x + w, y, x + w, y + h, x, y + h])


def rotate_box(box: Xywh, rotation: Any) -> Xywh:
    """Return the bounding box of a box that CVAT exported with a `rotation` attribute."""
    try:
        degrees = float(rotation or 0)
    except (TypeError, ValueError):  # a user-defined attribute with the same name
        return box
    if not degrees:
        return box
    x, y, w, h = box
    return compute_bounding_box(rotate_polygon(compute_corners(box), degrees, x + w / 2, y + h / 2))


def compute_polygon_area(polygon: NDArray[np.float64]) -> float:
    x, y = polygon[0::2], polygon[1::2]
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1] + x[-1] * y[0] - x[0] * y[-1])) / 2


def create_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1).ravel()


def rotate_polygon(
    polygon: NDArray[np.float64], degrees: float, x: float, y: float
) -> NDArray[np.float64]:
    """Rotate clockwise, as displayed, about (x, y)."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((polygon.reshape(-1, 2) - (x, y)) @ [[cos, sin], [-sin, cos]] + (x, y)).ravel()
