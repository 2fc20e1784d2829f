"""A scene as pixels: rays cast at each object in turn, from the back to the front.

An object's own space has its radius as the unit and its ground position as the origin: x runs
to the right, y away from the camera and z up. `u` and `v` run right and up in the image.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from deixis.datasets.scenes.layout import CONE, ELEVATION, HEIGHT, SHAPES, WIDTH, Scene

_PAINTS = {
    "gray": (112, 112, 115),
    "red": (200, 36, 36),
    "blue": (42, 78, 222),
    "green": (36, 140, 36),
    "brown": (140, 84, 36),
    "purple": (142, 44, 200),
    "cyan": (40, 204, 208),
    "yellow": (244, 220, 44),
}
_SHAPE_NUMBERS = {shape: number for number, shape in enumerate((*SHAPES, CONE))}
_CUBE, _SPHERE, _CYLINDER, _CONE = range(4)
_NOTHING, _BALL, _ROUND_WALL, _TOP, _LEFT_WALL, _RIGHT_WALL = range(6)  # what a ray can meet
_SIN, _COS = math.sin(ELEVATION), math.cos(ELEVATION)
_HALF_EDGE, _CYLINDER_RADIUS, _CYLINDER_HEIGHT, _CONE_HEIGHT = 0.75, 0.9, 1.55, 2.0
_SUN_HEIGHT = 0.74  # the z of the unit vector towards it
_EDGE_RAYS = 8  # for a pixel that an edge crosses; others take one

_inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


@dataclass(frozen=True, eq=False, slots=True)
class RenderedScene:
    pixels: NDArray[np.uint8]  # [H, W, 3]
    object_indices: NDArray[np.int8]  # [H, W]: the index of the object seen there, or -1
    boxes: NDArray[np.float32]  # [N, 4], around the visible pixels
    areas: NDArray[np.float64]  # [N]


def render(scene: Scene, size: int = HEIGHT) -> RenderedScene:
    """`size` is the height in pixels."""
    rows = [
        (_SHAPE_NUMBERS[shape], material == "metal", x, y, radius, rotation, *_PAINTS[colour], *box)
        for (_, colour, material, shape), x, y, radius, rotation, box in scene.objects
    ]
    width = round(size * WIDTH / HEIGHT)
    return RenderedScene(*_render(np.array(rows), scene.sun, scene.ground, width, size))


@_inlined
def _compute_bump(x: float, width: float) -> float:
    """1 at 0, falling smoothly to 0 at ±width."""
    rest = max(1 - x * x * (1 / (width * width)), 0.0)
    return rest * rest


@_inlined
def _compute_smoothstep(x: float) -> float:
    """0 up to 0, rising smoothly to 1 at 1."""
    x = min(max(x, 0.0), 1.0)
    return x * x * (3 - 2 * x)


@_inlined
def _cast_ray(shape: int, u: float, v: float, cos: float, sin: float) -> Any:
    """The surface met, its normal, the height, the place across it and the distance to an edge."""
    miss = _NOTHING, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    if shape == _SPHERE:
        v -= _COS
        if u * u + v * v >= 1:
            return miss
        near = math.sqrt(1 - u * u - v * v)
        nz = v * _COS + near * _SIN
        return _BALL, u, v * _SIN - near * _COS, nz, 1 + nz, 0.0, 1.0
    if shape == _CONE:
        # Along the ray, the cone's radius is `middle + slope * y`.
        middle, slope = 1 - v / (_COS * _CONE_HEIGHT), _SIN / (_COS * _CONE_HEIGHT)
        square = middle * middle - (1 - slope * slope) * u * u
        if middle <= 0 or square <= 0:
            return miss
        y = (middle * slope - math.sqrt(square)) / (1 - slope * slope)
        radius, level = middle + slope * y, _CONE_HEIGHT / math.hypot(_CONE_HEIGHT, 1)
        if radius > 1:
            return miss
        nx, ny, z = level * u / radius, level * y / radius, (1 - radius) * _CONE_HEIGHT
        return _ROUND_WALL, nx, ny, level / _CONE_HEIGHT, z, u / radius, 1.0

    # The others are prisms, whose outline on the ground runs from `front` to `back` at this u.
    if shape == _CYLINDER:
        if abs(u) >= _CYLINDER_RADIUS:
            return miss
        back = math.sqrt(_CYLINDER_RADIUS**2 - u * u)
        front, height, wall = -back, _CYLINDER_HEIGHT, _ROUND_WALL
        nx, ny = u / _CYLINDER_RADIUS, front / _CYLINDER_RADIUS
    else:
        left, right = (-_HALF_EDGE - u * cos) / sin, (u * sin - _HALF_EDGE) / cos
        back = min((_HALF_EDGE - u * cos) / sin, (u * sin + _HALF_EDGE) / cos)
        front, height = max(left, right), 2 * _HALF_EDGE
        wall, nx, ny = (_LEFT_WALL, -cos, -sin) if left > right else (_RIGHT_WALL, sin, -cos)
    z = (v - front * _SIN) / _COS
    if front >= back or z < 0 or v > height * _COS + back * _SIN:
        return miss
    if z > height:
        y = (v - height * _COS) / _SIN
        return _TOP, 0.0, 0.0, 1.0, height, 0.8 * u - 0.35 * y, (y - front) * -ny * 0.7
    if wall == _ROUND_WALL:
        return wall, nx, ny, 0.0, z, nx, height - z
    across = 0.7 * (front * nx - u * ny) - 0.6 * (z - _HALF_EDGE)
    return wall, nx, ny, 0.0, z, across, min(height - z, abs(left - right) * sin * cos)


@_inlined
def _shade_surface(hit: Any, is_metal: bool, sun_x: float, sun_y: float) -> tuple[float, float]:
    """How much of the paint shows, and how much white gleam lies over it."""
    surface, nx, ny, nz, z, across, to_edge = hit
    sunlit = max(nx * sun_x + ny * sun_y + nz * _SUN_HEIGHT, 0.0)
    tone = (0.54 + 0.14 * nz - 0.06 * ny + 0.5 * sunlit) * (
        0.84 + 0.16 * _compute_smoothstep(z * 1.6)
    )
    if not is_metal:
        return tone, 0.0
    rim = 0.7 * _compute_bump(to_edge, 0.13)
    if surface >= _TOP:  # flat: one broad sheen
        sheen = (0.2 + 0.7 * sunlit) * _compute_bump(across + 0.25, 0.42)
        return tone * (0.58 + 0.62 * _compute_bump(across + 0.25, 1.0)), max(sheen, rim)
    if surface == _ROUND_WALL:  # two strip lights, mirrored
        glow = (
            0.62 + 0.6 * _compute_bump(across + 0.3, 0.55) + 0.5 * _compute_bump(across - 0.55, 0.3)
        )
        gleam = 0.88 * _compute_bump(across + 0.3, 0.25) + 0.55 * _compute_bump(across - 0.55, 0.16)
        return (0.2 + 0.8 * tone) * glow, max(gleam, rim)
    # A ball mirrors the ground, a dark horizon, the sky and two lamps.
    facing = 2 * (nz * _SIN - ny * _COS)
    rx, ry, rz = facing * nx, _COS + facing * ny, facing * nz - _SIN
    tone = 0.42 + 0.72 * _compute_smoothstep(rz * 2.2) + 0.5 * _compute_smoothstep(-rz * 1.1 - 0.15)
    key = _compute_smoothstep((rx * sun_x + ry * sun_y + rz * _SUN_HEIGHT - 0.8) * 6)
    fill = _compute_smoothstep((0.85 * rx - 0.35 * ry + 0.39 * rz - 0.88) * 9)
    return tone, 0.95 * key + 0.65 * fill


@_inlined
def _get_pixel_window(box: Any, scale: float, width: int, height: int) -> tuple[int, int, int, int]:
    """The pixels that a box of the native image touches."""
    left, top = max(int(box[0] * scale), 0), max(int(box[1] * scale), 0)
    return left, top, min(int(box[2] * scale) + 1, width), min(int(box[3] * scale) + 1, height)


@_inlined
def _cast_shadow(light: Any, scene_object: Any, sun_x: float, sun_y: float, scale: float) -> None:
    """A streak away from the sun that blurs with distance, and darkness where the object rests."""
    shape, x, y, radius = scene_object[0], scene_object[2], scene_object[3], scene_object[4]
    end_x, end_y = -1.25 * sun_x / _SUN_HEIGHT, -1.25 * sun_y / _SUN_HEIGHT
    inverse_length = 1 / (end_x * end_x + end_y * end_y)
    foot = 0.5 if shape == _SPHERE else 0.95
    tip = 0.3 if shape == _CONE else 0.9
    box = x - 1.5 * radius, y - 1.35 * radius, x + 2.6 * radius, y + 0.8 * radius
    left, top, right, bottom = _get_pixel_window(box, scale, light.shape[1], light.shape[0])
    pixel = 1 / (scale * radius)
    for row in range(top, bottom):
        gy = (y * scale - row - 0.5) * pixel / _SIN
        line = light[row, left:right]
        for column in range(len(line)):
            gx = (left + column + 0.5 - x * scale) * pixel
            along = min(max((gx * end_x + gy * end_y) * inverse_length, 0.0), 1.0)
            aside = math.sqrt((gx - along * end_x) ** 2 + (gy - along * end_y) ** 2)
            streak = _compute_smoothstep(
                0.5 + (foot + (tip - foot) * along - aside) * (2.2 - 1.2 * along)
            )
            contact = _compute_smoothstep((foot + 0.5 - math.sqrt(gx * gx + gy * gy)) * 1.2)
            line[column] *= (1 - (0.4 - 0.12 * along) * streak) * (1 - 0.36 * contact)


@_inlined
def _paint_object(
    pixels: Any, object_indices: Any, index: int, scene_object: Any, sun: Any, scale: float
) -> None:
    shape, is_metal, cos, sin = (
        int(scene_object[0]),
        scene_object[1] > 0,
        math.cos(scene_object[5]),
        math.sin(scene_object[5]),
    )
    left, top, right, bottom = _get_pixel_window(
        scene_object[9:], scale, object_indices.shape[1], object_indices.shape[0]
    )
    x, y, pixel = (
        scene_object[2] * scale - left,
        scene_object[3] * scale - top,
        1 / (scene_object[4] * scale),
    )
    corners = np.empty((bottom - top + 1, right - left + 1), np.uint8)
    for i in range(bottom - top + 1):
        for j in range(right - left + 1):
            corners[i, j] = _cast_ray(shape, (j - x) * pixel, (y - i) * pixel, cos, sin)[0]
    for i in range(bottom - top):
        for j in range(right - left):
            first = corners[i, j]
            is_interior = first == corners[i, j + 1] == corners[i + 1, j] == corners[i + 1, j + 1]
            if is_interior and first == _NOTHING:
                continue
            rays = 1 if is_interior else _EDGE_RAYS
            fraction = 1 / rays
            cover = paint = white = 0.0
            for ray in range(rays):  # no two share a row or a column
                right_by, down_by = (ray + 0.5) * fraction, (3 * ray % _EDGE_RAYS + 0.5) * fraction
                hit = _cast_ray(
                    shape, (j + right_by - x) * pixel, (y - i - down_by) * pixel, cos, sin
                )
                if hit[0] != _NOTHING:
                    tone, gleam = _shade_surface(hit, is_metal, sun[0], sun[1])
                    cover += fraction
                    paint += fraction * tone * (1 - gleam)
                    white += fraction * gleam
            for channel in range(3):
                behind = (1 - cover) * pixels[top + i, left + j, channel]
                value = behind + paint * scene_object[6 + channel] + white * 255
                pixels[top + i, left + j, channel] = int(min(value + 0.5, 255.0))
            if cover >= 0.5:
                object_indices[top + i, left + j] = index


@numba.njit(nogil=True, fastmath=True, error_model="numpy")
def _render(objects: Any, azimuth: float, ground: Any, width: int, height: int) -> Any:
    scale, level = height / HEIGHT, math.sqrt(1 - _SUN_HEIGHT**2)
    sun = -level * math.cos(azimuth), -level * math.sin(azimuth)
    light = np.empty((height, width), np.float32)
    sideways = (0.4 * ((np.arange(width) + 0.5) / width - 0.42) ** 2).astype(np.float32)
    for row in range(height):
        brightest = np.float32(1 - 0.42 * ((row + 0.5) / height - 0.68) ** 2)
        for column in range(width):
            light[row, column] = brightest - sideways[column]
    for index in range(len(objects)):
        _cast_shadow(light, objects[index], sun[0], sun[1], scale)

    flat, lights = np.empty(height * width * 3, np.uint8), light.ravel()
    red, green, blue = np.float32(ground[0]), np.float32(ground[1]), np.float32(ground[2])
    for at in range(len(lights)):
        flat[3 * at] = np.int32(lights[at] * red)
        flat[3 * at + 1] = np.int32(lights[at] * green)
        flat[3 * at + 2] = np.int32(lights[at] * blue)
    pixels, object_indices = flat.reshape(height, width, 3), np.full((height, width), -1, np.int8)
    for index in range(len(objects)):
        _paint_object(pixels, object_indices, index, objects[index], sun, scale)

    boxes, areas = np.empty((len(objects), 4), np.float32), np.empty(len(objects))
    for index in range(len(objects)):
        left, top, right, bottom = _get_pixel_window(objects[index, 9:], scale, width, height)
        x1, y1, x2, y2, area = right, bottom, left, top, 0
        for row in range(top, bottom):
            for column in range(left, right):
                if object_indices[row, column] == index:
                    x1, y1, x2, y2 = min(x1, column), min(y1, row), max(x2, column + 1), row + 1
                    area += 1
        boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3] = x1, y1, x2, y2
        areas[index] = area
    return pixels, object_indices, boxes, areas


with suppress(RuntimeError):  # with no writable directory, each process compiles for itself
    _render.enable_caching()
