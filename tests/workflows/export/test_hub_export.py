"""transformers loads the Hub layout, and computes the same outputs."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import deixis
from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.networks.families import build_network
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.predict.model import Model
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from tests import tiny

DETR, GROUNDING = tiny.ARCHITECTURES["detr"], tiny.ARCHITECTURES["grounding-dino"]
BASIC = ResNetConfig(depths=(1, 1, 1), width=8, bottleneck=False)
CAPTION = "a red cube. is it a ball? a zebra."


def create_word_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "?", "a", "ball", "cube", "is", "it", "red"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ends = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    return tokenizer


def create_random_model(architecture, dtype=torch.float32):
    """No two tensors are equal, so that swapped keys are detected."""
    torch.manual_seed(0)
    tensors = build_network(architecture).state_dict()
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        else:
            tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
    text, tokenizer = architecture.text, None
    if text:
        is_bert = text.vocabulary == 30522
        tokenizer = (
            tiny.checkpoint("grounding-dino").tokenizer if is_bert else create_word_tokenizer()
        )
    classes = {} if text else {0: "ant", 1: "<b>bee</b>", 3: "猫"}
    card = ModelMetadata(0.3, size=120, mean=(0.4, 0.5, 0.6), classes=classes)
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    checkpoint = Checkpoint("random", architecture, card, tensors, tokenizer)
    return Model(checkpoint, torch.device("cpu"), "float32")


def open_in_transformers(directory):
    (name,) = json.loads((directory / "config.json").read_text())["architectures"]
    model, info = getattr(hf, name).from_pretrained(directory, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        (DETR, torch.float32),
        (replace(DETR, backbone=BASIC), torch.float16),
        (replace(DETR, masks=True, heads=8), torch.float32),
        (GROUNDING, torch.float32),
        (replace(GROUNDING, shared_heads=False, backbone_levels=4, levels=5), torch.float32),
        (replace(GROUNDING, shared_heads=False, scaled_logits=True, points=3), torch.float32),
        (
            replace(
                GROUNDING,
                backbone=BASIC,
                text=replace(GROUNDING.text, vocabulary=12, token_types=1, positions=258),
                scaled_logits=True,
                levels=3,
            ),
            torch.float16,
        ),
    ],
    ids=["detr", "basic", "masks", "grounding", "5-levels", "mm", "own-words"],
)
@torch.no_grad()
def test_outputs_match_in_transformers(architecture, dtype, tmp_path):
    model, photo = create_random_model(architecture, dtype), tiny.photo(200, 150)
    deixis.export(model, tmp_path, format="hub")
    reference, caption = open_in_transformers(tmp_path), architecture.text and CAPTION
    if caption:
        # The torchvision backend, the default where installed, rounds resized pixels differently.
        processor = hf.AutoProcessor.from_pretrained(tmp_path)
        processor.image_processor = hf.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
        inputs = processor(photo, caption, return_tensors="pt")
    else:
        inputs = hf.DetrImageProcessorPil.from_pretrained(tmp_path)(photo, return_tensors="pt")
        assert reference.config.id2label == {0: "ant", 1: "<b>bee</b>", 2: "N/A", 3: "猫"}
    pixels = normalize_pixels([preprocess_image(photo, model.size)], model.checkpoint.card)
    expected, actual = model.raw(pixels, caption), reference(**inputs)
    logit_count = expected.logits.shape[2]
    np.testing.assert_allclose(actual.pred_boxes, expected.boxes, atol=1e-4)
    np.testing.assert_allclose(actual.logits[..., :logit_count], expected.logits, atol=1e-3)
    if architecture.masks:
        np.testing.assert_allclose(actual.pred_masks, expected.masks, atol=1e-3)

    reloaded = deixis.load(tmp_path, "cpu", "float32")
    assert (reloaded.size, reloaded.classes) == (model.size, model.classes)
    np.testing.assert_allclose(reloaded.raw(pixels, caption).boxes, expected.boxes, atol=1e-4)


def test_dilated_resnet_uses_timm_layout(tmp_path):
    backbone = ResNetConfig(depths=(2, 2, 2, 2), bottleneck=False, dilated=True)
    model = create_random_model(replace(DETR, backbone=backbone))
    deixis.export(model, tmp_path, format="hub")
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["backbone_config"]["backbone"] == "resnet18" and config["dilation"]
    reloaded = deixis.load(tmp_path, "cpu", "float32").checkpoint
    assert reloaded.architecture == model.checkpoint.architecture
    assert all(reloaded.tensors[name].equal(x) for name, x in model.checkpoint.tensors.items())


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        (tiny.ARCHITECTURES["dino"], "no DINO"),
        (tiny.ARCHITECTURES["mdetr-gqa"], "no MDETR"),
        (tiny.ARCHITECTURES["detr-dc5-panoptic"], "standard ResNets"),
        (replace(DETR, backbone=GROUNDING.backbone), "no swin backbone"),
        (replace(DETR, masks=True), "mask head"),
        (replace(GROUNDING, width=48), "32 divides"),
        (replace(GROUNDING, without=("text_cross_attention",)), "text_cross_attention"),
    ],
)
def test_unsupported_architecture_is_rejected(architecture, cause, tmp_path):
    with pytest.raises(deixis.DeixisError, match=cause):
        deixis.export(create_random_model(architecture), tmp_path / "hub", format="hub")
    assert not list(tmp_path.iterdir())


def test_onnx_options_are_rejected(tmp_path):
    with pytest.raises(deixis.DeixisError, match="onnx format only"):
        deixis.export(tiny.model("detr"), tmp_path, ["cat"], format="hub")


def test_overwrite_replaces_only_a_hub_export(tmp_path):
    pytest.importorskip("onnxruntime")
    deixis.export(tiny.model("grounding-dino"), tmp_path, format="hub")
    with pytest.raises(deixis.DeixisError, match="earlier export"):
        deixis.export(tiny.model("detr"), tmp_path, format="hub")
    with pytest.raises(deixis.DeixisError, match="not empty"):
        deixis.export(tiny.model("detr"), tmp_path, overwrite=True)
    deixis.export(tiny.model("detr"), tmp_path, format="hub", overwrite=True)
    assert not (tmp_path / "tokenizer.json").exists()
    assert deixis.load(tmp_path).classes == tiny.CLASSES
