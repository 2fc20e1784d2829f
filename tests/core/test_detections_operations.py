import pickle
from dataclasses import replace

import numpy as np
import pytest

from deixis import DeixisError, Detections
from deixis.core.masks import Rle


def create_detections(*labels, **fields):
    boxes = np.arange(4 * len(labels), dtype=np.float32).reshape(-1, 4)
    label_ids = np.array([labels.index(label) for label in labels], np.int64)
    scores = np.full(len(labels), 0.5, np.float32)
    return Detections(boxes, list(labels), label_ids, (20, 10), scores, **fields)


def test_labels_compare_elementwise_with_a_string():
    detections = pickle.loads(pickle.dumps(create_detections("cat", "dog", "cat")))
    assert detections[detections.labels == "cat"].boxes[:, 0].tolist() == [0, 8]
    assert detections[detections.labels != "cat"].labels == ["dog"]
    assert detections.filter_labels("dog", "bird").labels == ["dog"]
    assert len(detections[:0].filter_labels("cat")) == 0
    with pytest.raises(TypeError, match="filter_labels"):
        detections["cat" in detections.labels]


def test_concatenation_gives_each_label_one_id():
    joined = create_detections("cat", "dog") + create_detections() + create_detections("cow", "cat")
    assert joined.labels == ["cat", "dog", "cow", "cat"]
    assert joined.label_ids.tolist() == [0, 1, 2, 0]
    assert joined.boxes[:, 0].tolist() == [0, 4, 0, 4]


@pytest.mark.parametrize(
    "change", [{"image_size": (5, 5)}, {"scores": None}, {"columns": {"track_id": np.ones(1)}}]
)
def test_concatenation_rejects_incompatible_results(change):
    with pytest.raises(DeixisError, match=r"image_size|scores|track_id"):
        create_detections("cat") + replace(create_detections("cat"), **change)


def test_supervision_round_trip_keeps_masks_and_track_ids():
    pytest.importorskip("supervision")
    regions = [Rle.encode(np.eye(10, 20, offset, dtype=bool)) for offset in (0, 3)]
    columns = {"track_id": np.array([7, 9])}
    detections = create_detections("cat", "dog", regions=regions, columns=columns)
    converted = detections.to_supervision()
    assert converted.tracker_id.tolist() == [7, 9]
    assert Detections.from_supervision(converted, (20, 10)).to_dict() == detections.to_dict()
    assert Detections.from_supervision(converted, (20, 10), ["a", "b"]).labels == ["a", "b"]


def test_table_has_one_value_for_each_box():
    table = create_detections("cat", "dog", source="a.jpg").to_table()
    assert list(table) == ["image", "label", "label_id", "score", "x1", "y1", "x2", "y2"]
    assert [values[1] for values in table.values()] == ["a.jpg", "dog", 1, 0.5, 4, 5, 6, 7]
