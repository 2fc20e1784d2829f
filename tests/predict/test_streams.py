"""Reading ahead, grouping by size, and sharing one backbone run among prompts."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from deixis.core.errors import ImageError
from deixis.predict.preprocessing.batching import run_in_batches
from tests import tiny


def create_numbered_image(number, kind):
    return b"broken" if kind is None else Image.new("RGB", (16 + kind, 16), (number, 0, 0))


def run(images, most, events, batches=None):
    def begin(pictures):
        if batches is not None:
            batches.append(pictures)
        return lambda: [image.resized.getpixel((0, 0))[0] for image in pictures]

    for result in run_in_batches(begin, images, 16, most, lambda error: events.append("error")):
        events.append(result)
        yield


@given(kinds=st.lists(st.sampled_from([0, 1, 2, None]), max_size=90), most=st.integers(1, 9))
def test_each_input_gives_one_event_in_order(kinds, most):
    events, batches = [], []
    list(run(itertools.starmap(create_numbered_image, enumerate(kinds)), most, events, batches))
    assert events == ["error" if kind is None else i for i, kind in enumerate(kinds)]
    assert all(len(x) <= most and len({p.resized.size for p in x}) == 1 for x in batches)


def test_batches_group_by_size_with_bounded_prefetch():
    events, batches, threads = [], [], threading.active_count()

    def generate_images():
        for number in itertools.count():
            assert number - len(events) <= 8 * 4
            assert threading.current_thread() is threading.main_thread()
            yield create_numbered_image(number, number % 3)

    stream = run(generate_images(), 4, events, batches)
    list(itertools.islice(stream, 120))
    stream.close()
    assert np.mean([len(batch) for batch in batches]) > 3.5
    assert threading.active_count() <= threads


@pytest.mark.parametrize("kind", ["array", "picture"])
def test_source_can_reuse_its_buffer(kind):
    def frames():
        array, image = np.zeros((16, 16, 3), np.uint8), Image.new("RGB", (16, 16))
        for number in range(50):
            array[:] = number
            image.paste((number, 0, 0), (0, 0, 16, 16))
            yield array if kind == "array" else image

    events = []
    list(run(frames(), 4, events))
    assert events == list(range(50))


@pytest.mark.parametrize("fault", [OSError, ImageError])
def test_source_error_is_raised_after_earlier_results(fault):
    def generate_then_raise():
        yield from (create_numbered_image(number, 0) for number in range(5))
        raise fault("the camera is gone")

    events = []
    with pytest.raises(fault, match="camera"):
        list(run(generate_then_raise(), 4, events))
    assert events == list(range(5))


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-masks"])
def test_encoded_image_skips_backbone(name, monkeypatch):
    model, photo = tiny.model(name), tiny.photo()

    def tasks(image, size):
        yield model.detect(image, ["cat"], 0, size)
        yield model.detect(image, ["red car", "dog"], 0, size)
        yield model.ground(image, "a cat on a mat", ["a cat"], 0, size)

    expected, seen = list(tasks(photo, 64)), model.encode(photo, 64)
    monkeypatch.setattr(model._engine.network, "encode_image", None)
    for a, b in zip(tasks(seen, None), expected, strict=True):
        tiny.assert_same(a, b)
    with pytest.raises(ImageError, match="at size 64, not 96"):
        model.detect(seen, ["cat"], size=96)
    with pytest.raises(ImageError, match="another model"):
        tiny.model("detr").detect(seen)
