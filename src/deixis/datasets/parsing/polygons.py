"""Conversion of any mask to one polygon, for formats that support nothing else."""

import numpy as np
from numpy.typing import NDArray

from deixis.core.masks import Polygons, Region, convert_to_rle

Points = NDArray[np.float64]  # [N, 2]


def get_polygon_parts(region: Region) -> list[NDArray[np.float64]] | None:
    """Return the polygons of a region, if COCO's rasterization of them gives its pixels."""
    return list(region.parts) if type(region) is Polygons else None


def to_single_polygon(region: Region) -> Points:
    """Join parts and holes with edges that are traversed both ways, and so have no area."""
    parts = get_polygon_parts(region)
    return _join_loops([x.reshape(-1, 2) for x in parts] if parts else _trace_contours(region))


def _join_loops(loops: list[Points]) -> Points:
    if len(loops) < 2:
        return loops[0] if loops else np.empty((0, 2))
    loops.sort(key=lambda loop: loop[0, 0])  # keeps the connecting edges short
    forward = [np.concatenate([loop, loop[:1]]) for loop in loops]
    backward = [loop[:1] for loop in loops[-2:0:-1]]
    return np.concatenate(forward + backward)


def to_polygon_parts(region: Region) -> list[NDArray[np.float64]]:
    """COCO's polygons, whose union is the mask. With holes, that takes one joined polygon."""
    if parts := get_polygon_parts(region):
        return parts
    loops = _trace_contours(region)
    area = sum(abs(x @ (np.roll(y, -1) - np.roll(y, 1))) / 2 for x, y in (z.T for z in loops))
    return [
        x.ravel() for x in (loops if area == convert_to_rle(region).area else [_join_loops(loops)])
    ]


def fit_rotated_box(points: Points) -> Points:
    """The corners of the smallest rectangle around `points`. One side lies along a hull edge."""
    from scipy.spatial import ConvexHull

    # Joggling admits collinear points. It affects only which vertices are selected.
    hull = points[ConvexHull(points, qhull_options="QJ").vertices] @ [1, 1j]
    rotations = np.exp(-1j * np.angle(np.roll(hull, -1) - hull))
    rotated = rotations[:, None] * hull  # [edges, vertices]
    best = (np.ptp(rotated.real, axis=1) * np.ptp(rotated.imag, axis=1)).argmin()
    (x1, x2), (y1, y2) = ((x.min(), x.max()) for x in (rotated[best].real, rotated[best].imag))
    corners = np.array([x1 + y1 * 1j, x2 + y1 * 1j, x2 + y2 * 1j, x1 + y2 * 1j]) / rotations[best]
    return np.stack([corners.real, corners.imag], axis=1)


def _trace_contours(region: Region) -> list[Points]:
    """Return the closed paths along the pixel edges between the mask and the background."""
    x1, y1, x2, y2 = convert_to_rle(region).box
    pixels = np.pad(region.decode()[y1:y2, x1:x2], 1)
    # A grid point is a corner if an odd number of its four pixels is inside.
    is_corner = pixels[1:, 1:] ^ pixels[1:, :-1] ^ pixels[:-1, 1:] ^ pixels[:-1, :-1]
    y, x = np.nonzero(is_corner)
    # In each row and each column, consecutive pairs of corners are the ends of an edge.
    by_column = np.lexsort((y, x))
    vertical = np.empty_like(by_column)
    vertical[by_column] = by_column.reshape(-1, 2)[:, ::-1].ravel()
    points, following = np.stack([x + x1, y + y1], axis=1).astype(np.float64), vertical.tolist()
    loops, visited = [], [False] * len(points)
    for start in range(len(points)):
        loop, corner = [], start
        while not visited[corner]:
            visited[corner] = visited[corner ^ 1] = True
            loop += [corner, corner ^ 1]
            corner = following[corner ^ 1]
        if loop:
            loops.append(points[loop])
    return loops
