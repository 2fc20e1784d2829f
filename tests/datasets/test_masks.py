"""Masks give the same pixels and strings as pycocotools."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as oracle

import deixis
from deixis.core.masks import Polygons, Rle, convert_to_rle
from deixis.datasets.formats import brush
from deixis.datasets.parsing.polygons import to_single_polygon

sides = st.integers(1, 24)
masks = arrays(bool, st.tuples(sides, sides), fill=st.nothing() | st.booleans())
coordinates = st.integers(-100, 400).map(lambda tenths: tenths / 10) | st.floats(-10, 40)
polygons = st.lists(st.tuples(coordinates, coordinates), min_size=3, max_size=8).map(np.ravel)


@settings(max_examples=300)
@given(sides, sides, st.lists(polygons, min_size=1, max_size=3))
def test_polygon_rasterization_matches_pycocotools(height, width, parts):
    expected = oracle.merge(oracle.frPyObjects([part.tolist() for part in parts], height, width))
    assert (Polygons(height, width, parts).decode() == oracle.decode(expected)).all()


@given(masks)
def test_run_length_strings_and_boxes(mask):
    expected = oracle.encode(np.asfortranarray(mask, np.uint8))
    actual = Rle.encode(mask)
    assert actual.to_coco()["counts"] == expected["counts"].decode()
    assert (Rle.from_coco(expected).decode() == mask).all()
    assert (Rle.from_coco(actual.to_coco(compressed=False)).decode() == mask).all()
    x, y, width, height = oracle.toBbox(expected)
    assert actual.box == (x, y, x + width, y + height)


@pytest.mark.parametrize("counts", ["", "P", "é", "05", [1, 2], [-1, 13], [[6], [6]]])
def test_malformed_rle_is_rejected(counts):
    with pytest.raises(ValueError, match="run"):
        Rle.from_coco({"size": [3, 4], "counts": counts})


@given(masks)
def test_single_polygon_preserves_holes_and_components(mask):
    points = to_single_polygon(Rle.encode(mask))
    parts = [points.ravel()] if mask.any() else []
    assert (Polygons(*mask.shape, parts).decode() == mask).all()


@given(masks)
def test_brush_masks_round_trip(mask):
    assert (brush.decode_mask(brush.encode_mask(mask), *mask.shape[::-1]) == mask).all()


def test_real_coco_masks(shared_data):
    file = shared_data / "coco_val2017/annotations/instances_val2017.json"
    annotations = json.loads(file.read_text())["annotations"]
    for sample in deixis.open_dataset(file):
        width, height = sample.detections.image_size
        entries = [entry for entry in annotations if entry["image_id"] == sample.image_id]
        for entry, region in zip(entries, sample.detections.regions or [], strict=True):
            expected = oracle.frPyObjects(entry["segmentation"], height, width)
            expected = expected if entry["iscrowd"] else oracle.merge(expected)
            assert convert_to_rle(region).to_coco()["counts"] == expected["counts"].decode()
