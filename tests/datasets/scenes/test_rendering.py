import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from deixis.core.masks import convert_to_rle
from deixis.datasets.scenes import Scenes
from deixis.datasets.scenes.layout import Scene
from deixis.datasets.scenes.rendering import render

seeds = st.integers(0, 10**9)


@given(seeds, st.sampled_from([48, 101, 144, 200]), st.booleans())
def test_boxes_and_areas_are_those_of_the_masks(seed, size, cone):
    sample = Scenes(seed=seed, size=size, cone=cone)[0]
    found, width = sample.detections, round(size * 4 / 3)
    assert (sample.image.shape, sample.image.dtype) == ((size, width, 3), np.uint8)
    assert found.image_size == (width, size)
    assert 3 <= len(found) <= 7
    assert found.masks.sum(axis=0).max() == 1
    assert found.boxes.tolist() == [list(convert_to_rle(region).box) for region in found.regions]
    assert np.array_equal(found.columns["area"], found.masks.sum(axis=(1, 2)))
    assert np.array_equal(found.columns["xywh"][:, 2:], found.boxes[:, 2:] - found.boxes[:, :2])
    assert ("cone" in found.labels) == cone


def render_objects_separately(count=150):
    """Each object's look, its picture with nothing else in it, and its visible area among all."""
    scenes = Scenes(seed=3, cone=True)
    for scene in map(scenes.scene, range(count)):
        for thing, area in zip(scene.objects, render(scene).areas, strict=True):
            yield thing.attributes, render(Scene([thing], scene.sun, scene.ground)), area


def test_objects_are_inside_frame_visible_and_of_two_sizes():
    shares = []
    for (size, *_), alone, visible in render_objects_separately():
        left, top, right, bottom = alone.boxes[0]
        assert min(left, top, 192 - right, 144 - bottom) >= 1
        assert right - left in (range(18, 26) if size == "small" else range(30, 42))
        shares.append(visible / alone.areas[0])
    assert min(shares) > 0.64
    assert np.mean(np.array(shares) < 0.95) > 0.05  # some do overlap


def test_colour_and_material_can_be_read_from_the_pixels():
    hues = {"red": 0, "brown": 28, "yellow": 54, "green": 120, "cyan": 181, "blue": 228}
    hues["purple"] = 278
    for (_, colour, material, _), alone, _ in render_objects_separately():
        own = alone.object_indices == 0
        hue, saturation, _ = np.asarray(Image.fromarray(alone.pixels).convert("HSV"))[own].T
        assert (np.median(saturation) < 40) == (colour == "gray")
        if colour != "gray":
            assert abs(np.median(hue) * 360 / 255 - hues[colour]) < 8
        sides = (np.roll(own, step, axis) for step in (-1, 1) for axis in (0, 1))
        inside = np.logical_and.reduce([own, *sides])  # the rim is blended with the ground
        assert (alone.pixels[inside].min(axis=1).max() > 170) == (material == "metal")


@pytest.mark.parametrize("size", [288, 480])
def test_downscaled_large_render_matches_native_render(size):
    for native, large in zip(Scenes("ask", 8), Scenes("ask", 8, size=size), strict=True):
        assert (large.caption, large.answer) == (native.caption, native.answer)
        shrunk = Image.fromarray(large.image).resize((192, 144), Image.Resampling.BILINEAR)
        assert np.abs(np.asarray(shrunk, int) - native.image).mean() < 1.5
        assert np.allclose(large.detections.boxes * 144 / size, native.detections.boxes, atol=2)
