"""The network and its loading, against transformers."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import deixis
from deixis.checkpoints.formats import sam
from deixis.checkpoints.sources import open_checkpoint, open_segmenter_checkpoint
from deixis.core.errors import CheckpointError
from tests.tiny_sam import create_reference

PHOTO = Path(__file__).parents[3] / "examples" / "coffee.jpg"


def assert_matches_reference(segmenter, reference):
    size = segmenter.size
    pixels = np.array(Image.open(PHOTO).resize((size, size), Image.Resampling.BILINEAR))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(2, 0, 1)[None]
    boxes = torch.tensor([[0.28, 0.04, 0.69, 0.76], [0.12, 0.18, 0.8, 0.98]]) * size
    clicks, labels = torch.tensor([[[0.5, 0.4], [0.2, 0.6]]]) * size, torch.tensor([[1, 0]])
    encoded, network = segmenter.encode(PHOTO), segmenter._network
    features = encoded.get_features(encoded.full_crop)
    with torch.inference_mode():
        embeddings = reference.get_image_embeddings(pixels)
        embedding = features.embedding - network.prompt_encoder.no_mask
        torch.testing.assert_close(embedding, embeddings[2].flatten(2).mT, atol=1e-3, rtol=0)
        for points, types, prompt in (
            (boxes.view(2, 2, 2), torch.tensor([[2, 3]] * 2), {"input_boxes": boxes[None]}),
            (clicks, labels, {"input_points": clicks[None], "input_labels": labels[None]}),
        ):
            logits, scores = network.decode_masks(features, points, types)
            reference.mask_decoder.dynamic_multimask_via_stability = False
            for is_multimask, masks in ((False, slice(1)), (True, slice(1, 4))):
                expected = reference(
                    image_embeddings=embeddings, multimask_output=is_multimask, **prompt
                )
                for actual, target in (logits, expected.pred_masks), (scores, expected.iou_scores):
                    torch.testing.assert_close(actual[:, masks], target[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("embed_dim", "windows"), [(56, (8, 4, 14, 7)), (72, (8, 4, 16, 8)), (24, (4, 4, 6, 3))]
)
def test_head_sizes_and_windows_match_transformers(embed_dim, windows, tmp_path):
    reference = create_reference(embed_dim, 1, windows)
    reference.save_pretrained(tmp_path)
    assert_matches_reference(deixis.load(tmp_path, "cpu", "float32"), reference)


def test_torch_backend_matches_transformers(tiny_sam_directory, monkeypatch):
    monkeypatch.setattr("deixis.backends.x86.supports", lambda _: False)
    assert_matches_reference(deixis.load(tiny_sam_directory, "cpu", "float32"), create_reference())


@pytest.mark.network
@pytest.mark.slow
def test_published_weights_match_transformers():
    from transformers import Sam2Model

    segmenter = deixis.load("sam2.1-tiny", "cpu", "float32")
    assert_matches_reference(segmenter, Sam2Model.from_pretrained("facebook/sam2.1-hiera-tiny"))


def test_batched_prompts_equal_separate_prompts(tiny_sam_directory):
    """Outside CPU inference, as on a GPU, all prompts form one group."""
    network = open_segmenter_checkpoint(tiny_sam_directory).create_network()
    generator = torch.Generator().manual_seed(0)
    points, types = torch.rand(3, 2, 2, generator=generator) * 128, torch.tensor([[2, 3]] * 3)
    with torch.no_grad():
        features = network.encode_image(torch.randn(1, 3, 128, 128, generator=generator))
        batched = network.decode_masks(features, points, types)
    with torch.inference_mode():
        separate = network.decode_masks(features, points, types)
    torch.testing.assert_close(batched, separate, atol=1e-4, rtol=1e-4)


_OFFICIAL_NAMES = [
    (r"^vision_encoder\.backbone", "image_encoder.trunk"),
    (r"^vision_encoder\.neck\.convs\.(\d)", r"image_encoder.neck.convs.\1.conv"),
    (r"^(mask_decoder|prompt_encoder)", r"sam_\1"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"(head|mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"(head|mlps\.\d)\.proj_out", r"\1.layers.2"),
    (r"proj_out", "layers.1"),
    (r"proj_in", "layers.0"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"\.mask_embed", ".mask_downscaling"),
    (r"layer_norm", "norm"),
    (r"o_proj", "out_proj"),
    (r"shared_embedding\.positional_embedding", "pe_layer.positional_encoding_gaussian_matrix"),
    (r"no_memory_embedding", "no_mem_embed"),
]


def test_official_layout_gives_the_same_tensors(tiny_sam_directory, tmp_path, monkeypatch):
    expected = open_segmenter_checkpoint(tiny_sam_directory)
    stored = safetensors.torch.load_file(tiny_sam_directory / "model.safetensors")
    del stored["shared_image_embedding.positional_embedding"]
    official = {
        f"sam_prompt_encoder.point_embeddings.{index}.weight": row[None]
        for index, row in enumerate(stored.pop("prompt_encoder.point_embed.weight"))
    }
    for key, tensor in stored.items():
        for pattern, replacement in _OFFICIAL_NAMES:
            key = re.sub(pattern, replacement, key)
        official[key] = tensor
    video_keys = ("maskmem_tpos_enc", "no_mem_pos_enc", "no_obj_ptr", "no_obj_embed_spatial")
    video_keys += ("obj_ptr_tpos_proj.bias", "mask_downsample.bias", "memory_attention.norm.bias")
    torch.save({"model": official | dict.fromkeys(video_keys, torch.ones(1))}, tmp_path / "a.pt")
    monkeypatch.setitem(sam.PRESETS, "test", expected.config)
    assert isinstance(deixis.load(tmp_path / "a.pt", "cpu"), deixis.Segmenter)
    actual = open_segmenter_checkpoint(tmp_path / "a.pt")
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("mask_decoder.iou_token.weight", None, "iou_token.weight is missing"),
        ("mask_decoder.adapter.weight", torch.ones(1), "adapter.weight is not part of"),
        ("mask_decoder.conv_s0.bias", torch.ones(3), r"conv_s0.bias has shape \[3\]"),
    ],
)
def test_loading_is_strict(tiny_sam_directory, tmp_path, key, tensor, message):
    tensors = safetensors.torch.load_file(tiny_sam_directory / "model.safetensors") | {key: tensor}
    tensors = {name: x for name, x in tensors.items() if x is not None}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(tiny_sam_directory / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match=message):
        deixis.load(tmp_path)


def test_detectors_and_segmenters_are_not_interchangeable(tiny_sam_directory):
    for source in ("sam2.1-large", tiny_sam_directory):
        with pytest.raises(CheckpointError, match="as a detector"):
            open_checkpoint(source)
    with pytest.raises(CheckpointError, match="got the detector detr-r50"):
        open_segmenter_checkpoint("detr-r50")
