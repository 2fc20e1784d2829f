import numpy as np
import pytest

from deixis.metrics.average_precision import compute_coco_ap
from deixis.metrics.bootstrap import draw_weights
from deixis.metrics.panoptic import compute_panoptic_quality
from tests.metrics.builders import CLASSES, create_detections, create_sample


def create_random_image(generator):
    """Four disjoint objects, and predictions that are shifted, mislabelled or on a crowd."""
    boxes = np.array([[x, 40, x + 30, 70] for x in range(0, 200, 50)])
    labels, crowd = generator.integers(0, 3, 4), generator.random(4) < 0.15
    objects = create_detections(boxes, labels, masks=True, crowd=crowd)
    boxes = boxes + generator.integers(0, 14, (4, 1)) * [0, 1, 0, 1]
    labels = np.where(generator.random(4) < 0.8, labels, generator.integers(0, 3, 4))
    return create_sample(objects), create_detections(boxes, labels, generator.random(4), masks=True)


@pytest.mark.parametrize("compute_scores", [compute_coco_ap, compute_panoptic_quality])
@pytest.mark.parametrize("seed", range(4))
def test_reweighting_equals_scoring_the_resampled_dataset(compute_scores, seed):
    generator = np.random.default_rng(seed)
    images = [create_random_image(generator) for _ in range(10)]
    statistics = compute_scores(*zip(*images, strict=True), CLASSES).statistics
    weights = next(draw_weights(np.arange(10), seed))[:3]
    for index, counts in enumerate(weights):
        resampled = [images[row] for row in np.repeat(np.arange(10), counts)]
        expected = compute_scores(*zip(*resampled, strict=True), CLASSES)
        metric = next(iter(expected.figures))
        for name, row in expected.rows.items():
            assert statistics[name].resample(weights)[index] == pytest.approx(row[metric])


def test_samples_of_one_image_are_drawn_together():
    weights = np.concatenate(list(draw_weights(np.array([0, 1, 0, 2]))))
    assert weights.shape == (1000, 4) and (weights[:, 0] == weights[:, 2]).all()
    assert (weights[:, 1:].sum(axis=1) == 3).all()
