import numpy as np
import pytest
from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import DeixisError
from deixis.predict.tracking import Tracker


def create_detections(*objects, scale=1):
    """Each object is a label and the corner of a 20-pixel box."""
    boxes = np.float32([(x, y, x + 20, y + 20) for _, x, y in objects]).reshape(-1, 4) * scale
    labels = [label for label, _, _ in objects]
    return Detections(boxes, labels, np.zeros(len(labels), np.int64), (640 * scale, 480 * scale))


def track_objects(tracker, *objects, time=None, image=None, scale=1):
    detections = create_detections(*objects, scale=scale)
    return tracker.update(detections, time, image).columns["track_id"].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_ids_survive_crossing_occlusion_and_uneven_frame_rate(seed):
    generator, tracker = np.random.default_rng(seed), Tracker()
    for time in np.cumsum(generator.uniform(0.02, 0.15, 55)):
        noise = generator.normal(0, 0.3, 3)
        objects = {
            1: ("car", 100 * time + noise[0], 100),
            2: ("car", 300 - 100 * time + noise[1], 104),
            3: ("car", 80 * time + noise[2], 300),
            4: ("car", 500, 400),
        }
        if 2 < time < 3:
            del objects[3]
        if time < 2.5:
            del objects[4]
        assert track_objects(tracker, *objects.values(), time=time) == list(objects)


def test_lost_track_expires_by_time():
    for max_lost_seconds, expected in [(2, [1]), (1, [2])]:
        tracker = Tracker(max_lost_seconds=max_lost_seconds)
        track_objects(tracker, ("cat", 9, 9), time=0)
        track_objects(tracker, time=0.1)
        assert track_objects(tracker, ("cat", 9, 9), time=1.5) == expected
        assert track_objects(tracker, ("cat", 9, 9), time=60) == expected  # it was never missed


def test_label_change_keeps_id_only_if_pixels_are_similar():
    scene, other_scene = Image.new("RGB", (640, 480), "gray"), Image.new("RGB", (640, 480), "red")
    for image, expected in [(scene, [1]), (other_scene, [2]), (None, [2])]:
        tracker = Tracker()
        track_objects(tracker, ("cat", 9, 9), image=scene)
        assert track_objects(tracker, ("dog", 10, 9), image=image) == expected


def test_ids_survive_a_change_of_resolution():
    tracker = Tracker()
    track_objects(tracker, ("cat", 200, 200), ("cat", 400, 400))
    assert track_objects(tracker, ("cat", 400, 400), ("cat", 200, 200), scale=2) == [2, 1]


def test_degenerate_boxes_are_tracked():
    tracker, image = Tracker(), Image.new("RGB", (640, 480))
    for label in ("cat", "cat", "dog"):
        detections = create_detections((label, 5, 5), (label, 700, 500))
        detections.boxes[0, 2:] = 5
        assert tracker.update(detections, image=image).columns["track_id"].tolist() == [1, 2]


def test_invalid_arguments_are_named():
    with pytest.raises(DeixisError, match=r"min_iou must be in \(0, 1\], got 5"):
        Tracker(min_iou=5)
    tracker = Tracker()
    track_objects(tracker, time=2)
    with pytest.raises(DeixisError, match="time must be finite and > 2, got 1"):
        track_objects(tracker, time=1)
