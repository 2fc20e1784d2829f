"""Each catalogue model on the Hub against transformers, with its published weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, softmax

import deixis
from deixis.checkpoints.catalogue import CATALOGUE
from deixis.checkpoints.download import DownloadError, override_hub_settings
from deixis.checkpoints.sources import open_checkpoint
from tests import tiny

pytestmark = [pytest.mark.network, pytest.mark.slow]

LABELS = ["cup", "spoon", "saucer", "table"]
MIN_COMPARED_SCORE = 0.3
# For scores, and for box corners as a fraction of the image's side.
TOLERANCES = {"float32": (0.005, 0.002), "auto": (0.05, 0.02)}


# tests/predict/segmentation compares the published SAM weights.
HUB_DETECTORS = [name for name, entry in CATALOGUE.items() if entry.hub and "detect" in entry.tasks]


@pytest.fixture(scope="module", params=HUB_DETECTORS)
def reference(request):
    """transformers' best label, its score and the normalized box, for every query."""
    entry, image = CATALOGUE[request.param], Image.open(tiny.PHOTO).convert("RGB")
    try:
        checkpoint = open_checkpoint(entry.name)
    except DownloadError as error:
        pytest.skip(str(error))
    with override_hub_settings():
        if checkpoint.tokenizer:
            model_class = transformers.AutoModelForZeroShotObjectDetection
            processor = transformers.AutoProcessor.from_pretrained(entry.hub)
            inputs = processor(image, ". ".join(LABELS) + ".", return_tensors="pt")
        else:
            pytest.importorskip("timm", reason="transformers builds this backbone with timm")
            model_class = transformers.AutoModelForObjectDetection
            processor = transformers.DetrImageProcessorPil.from_pretrained(entry.hub)
            inputs = processor(image, return_tensors="pt")
        network = model_class.from_pretrained(entry.hub).eval()
    with torch.no_grad():
        outputs = network(**inputs)
    logits, (centers, sides) = outputs.logits[0].numpy(), outputs.pred_boxes[0].chunk(2, 1)
    if checkpoint.tokenizer:
        tokens = processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
        ends = [index for index, token in enumerate(tokens) if token == "."]
        spans = zip([0, *ends], ends, strict=False)
        scores = np.stack([expit(logits[:, a + 1 : b]).mean(1) for a, b in spans], 1)
        names = LABELS
    else:
        scores, names = softmax(logits, 1)[:, :-1], network.config.id2label
    return SimpleNamespace(
        name=entry.name,
        prompt=LABELS if checkpoint.tokenizer else None,
        labels=np.array([names[index] for index in scores.argmax(1)]),
        scores=scores.max(1),
        boxes=torch.cat([centers - sides / 2, centers + sides / 2], 1).clip(0, 1).numpy(),
    )


@pytest.mark.parametrize("precision", TOLERANCES)
def test_detections_match_transformers(reference, precision):
    score_tolerance, box_tolerance = TOLERANCES[precision]
    model = deixis.load(reference.name, precision=precision)
    detections = model.detect(tiny.PHOTO, reference.prompt, threshold=0)
    boxes = detections.boxes / (detections.image_size * 2)
    is_mismatch = (  # [reference queries, detections]
        (np.abs(reference.boxes[:, None] - boxes).max(2) > box_tolerance)
        | (np.abs(reference.scores[:, None] - detections.scores) > score_tolerance)
        | (reference.labels[:, None] != np.array(detections.labels))
    )
    min_score = max(MIN_COMPARED_SCORE, model.threshold - score_tolerance)
    is_expected, is_reported = reference.scores >= min_score, detections.scores >= min_score
    assert "cup" in reference.labels[is_expected]
    for mismatches in (is_mismatch[is_expected], is_mismatch[:, is_reported]):
        assert not mismatches[linear_sum_assignment(mismatches)].any()
