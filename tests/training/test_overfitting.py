"""Each model and task learns a few images by heart, as `evaluate` sees the saved model."""

import pytest

import deixis
from tests.training import small

FAST = {"optimizer": "muon", "rate": 2e-3, "clip": 1, "augmentation": "none", "batch_size": 3}


@pytest.mark.parametrize(
    ("family", "task", "figure", "steps"),
    [
        ("detr", "segment", "AP50", 250),
        ("dino", "detect", "AP50", 100),
        ("grounding-dino", "detect", "AP50", 150),
        ("grounding-dino", "ground", "recall@1", 120),
        ("grounding-dino", "refer", "precision@1", 60),
        ("mdetr", "ground", "recall@1", 250),
        ("mdetr", "refer", "precision@1", 150),
        ("mdetr", "ask", "accuracy", 40),
    ],
)
@pytest.mark.slow
def test_model_overfits_three_images(family, task, figure, steps, tmp_path):
    dataset = small.make_scenes(task.replace("segment", "detect"), count=3, seed=3)
    masks = task == "segment" or (family, task) == ("mdetr", "refer")
    run = small.train_network(dataset, family, tmp_path, steps=steps, masks=masks, **FAST)
    result = deixis.evaluate(dataset, run.model, task=task, precision="float32")
    assert result[figure] >= 0.9
    if masks and task == "refer":
        assert result["mask_IoU"] >= 0.7
