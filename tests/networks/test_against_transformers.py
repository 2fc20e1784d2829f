"""transformers as an oracle for what the conformance cases leave out."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.image_transforms import get_size_with_aspect_ratio

import deixis
from deixis.checkpoints.checkpoint import ModelMetadata
from deixis.predict.preprocessing.images import (
    compute_resized_size,
    normalize_pixels,
    preprocess_image,
)
from tests import tiny


@settings(max_examples=2000)
@given(st.integers(10, 8000), st.integers(10, 8000))
def test_resized_size_matches_transformers(width, height):
    assert compute_resized_size(width, height, 800)[::-1] == get_size_with_aspect_ratio(
        (height, width), 800, 1333
    )


@pytest.mark.parametrize("size", [(640, 480), (333, 500), (2000, 700), (640, 318)])
def test_normalized_pixels_match_transformers(size):
    photo = tiny.photo(*size)
    theirs = hf.DetrImageProcessorPil()(photo, return_tensors="pt")["pixel_values"]
    ours = normalize_pixels([preprocess_image(photo, 800)], ModelMetadata(threshold=0))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_detr_postprocessing_matches_transformers():
    model, photo = tiny.model("detr"), tiny.photo(300, 200)
    raw = model.raw(normalize_pixels([preprocess_image(photo, model.size)], model.checkpoint.card))
    outputs = SimpleNamespace(logits=torch.tensor(raw.logits), pred_boxes=torch.tensor(raw.boxes))
    (theirs,) = hf.DetrImageProcessorPil().post_process_object_detection(outputs, 0, [(200, 300)])
    order, ours = theirs["scores"].argsort(descending=True), model.detect(photo, threshold=0)
    np.testing.assert_allclose(ours.scores, theirs["scores"][order], atol=1e-6)
    np.testing.assert_array_equal(ours.label_ids, theirs["labels"][order])
    clipped = theirs["boxes"][order].numpy().clip(0, [300, 200, 300, 200])
    np.testing.assert_allclose(ours.boxes, clipped, atol=1e-3)


def randomize_and_save(model, directory):
    """Newly initialized weights contain many zeros and ones, which would hide swapped names."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            if tensor.ndim > 1:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
            else:
                tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    model.eval().save_pretrained(directory)
    return model


def create_padded_batch():
    padding = torch.ones(2, 131, 170, dtype=torch.bool)
    padding[0, :, :120] = padding[1, :90] = False
    return torch.randn(2, 3, 131, 170) * ~padding[:, None], padding


@torch.no_grad()
def test_detr_masks_match_transformers_with_and_without_padding(tmp_path):
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[32, 64, 128, 256],
        depths=[1, 2, 1, 1],
        out_indices=[1, 2, 3, 4],
    )
    config = hf.DetrConfig(
        backbone_config=backbone,
        d_model=128,
        encoder_layers=1,
        decoder_layers=2,
        num_queries=7,
        id2label={0: "ant", 1: "bee"},
    )
    theirs = randomize_and_save(hf.DetrForSegmentation(config), tmp_path)
    model, (pixels, padding) = deixis.load(tmp_path, "cpu", "float32"), create_padded_batch()
    assert model.classes == {0: "ant", 1: "bee"} and model.tasks == {"detect", "segment"}
    expected, raw = theirs(pixels), model.raw(pixels)
    np.testing.assert_allclose(raw.logits, expected.logits, atol=2e-4)
    np.testing.assert_allclose(raw.masks, expected.pred_masks, atol=2e-4)

    expected, network = theirs(pixels, ~padding), model.checkpoint.network()
    image = network.encode_image(pixels, padding)
    outputs = network.decode(image, None)
    torch.testing.assert_close(outputs.last.boxes, expected.pred_boxes, atol=1e-4, rtol=0)
    masks = network.mask_head(outputs.last.queries, outputs.memory, image)
    torch.testing.assert_close(masks, expected.pred_masks, atol=2e-4, rtol=0)


@torch.no_grad()
def test_five_level_mm_grounding_dino_matches_transformers(tmp_path):
    """The layout of the large MM Grounding DINO and LLMDet models."""
    torch.manual_seed(0)
    config = hf.MMGroundingDinoConfig(
        backbone_config=hf.SwinConfig(
            embed_dim=32,
            depths=[2] * 4,
            num_heads=[1, 2, 4, 8],
            window_size=12,
            out_indices=[1, 2, 3, 4],
        ),
        text_config=hf.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2),
        num_feature_levels=5,
        encoder_layers=2,
        decoder_layers=2,
        num_queries=9,
        decoder_bbox_embed_share=False,
        decoder_cls_embed_share=False,
    )
    theirs = randomize_and_save(hf.MMGroundingDinoForObjectDetection(config), tmp_path)
    model, (pixels, padding) = deixis.load(tmp_path, "cpu", "float32"), create_padded_batch()
    caption = "a cat. is it red? a dog."
    tokens = model._engine.tokenizing.encode_caption(caption).tokens
    ids = tokens.ids.repeat(2, 1)
    expected, raw = theirs(pixels, ids), model.raw(pixels, caption)
    np.testing.assert_allclose(raw.logits, expected.logits[..., : ids.shape[1]], atol=2e-4)
    np.testing.assert_allclose(raw.boxes, expected.pred_boxes, atol=1e-4)

    expected = theirs(pixels, ids, pixel_mask=~padding)
    boxes = model.checkpoint.network()(pixels, tokens, padding).last.boxes
    torch.testing.assert_close(boxes, expected.pred_boxes, atol=1e-4, rtol=0)
