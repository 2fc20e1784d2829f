"""SAM 2.1 checkpoints, in the official layout and in that of transformers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from deixis.checkpoints.checkpoint import compare_tensors
from deixis.checkpoints.formats.keys import Layout, Rule, convert_keys, create_rules, prefix_rules
from deixis.core.errors import CheckpointError, NotDetectorError
from deixis.networks.sam import Sam
from deixis.nn.backbones.hiera import HieraConfig

PRESETS = {
    "tiny": HieraConfig(),
    "small": HieraConfig(depths=(1, 2, 11, 2), global_blocks=(7, 10, 13)),
    "base-plus": HieraConfig(112, 2, (2, 3, 16, 3), (8, 4, 14, 7), (12, 16, 20), 14),
    "large": HieraConfig(144, 2, (2, 6, 36, 4), (8, 4, 16, 8), (23, 33, 43)),
}
# Memory for video, mask prompts and the occlusion score.
_UNUSED_PATTERN = (
    r"^(memory_|maskmem_|mask_downsample|obj(ect)?_p(tr|ointer)|no_obj|no_mem(ory)?_pos"
    r"|temporal_positional|occlusion_spatial)|\.(mask_embed|mask_downscaling|pred_obj_score_head)\."
)
# Settings of transformers' config.json whose other values change the function.
_SUPPORTED_SETTINGS: dict[str, dict[str, Any]] = {
    "backbone_config": {
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "query_stride": [2, 2],
        "patch_stride": [4, 4],
        "patch_padding": [3, 3],
        "num_query_pool_stages": 3,
    },
    "vision_config": {"fpn_top_down_levels": [2, 3]},
    "mask_decoder_config": {"num_attention_heads": 8},
}


@dataclass(frozen=True)
class SamCheckpoint:
    name: str
    config: HieraConfig
    tensors: dict[str, Tensor]

    def create_network(self) -> Sam:
        """A float32 network that shares the memory of `tensors`."""
        with torch.device("meta"):
            network = Sam(self.config)
        network.load_state_dict({key: x.float() for key, x in self.tensors.items()}, assign=True)
        return network


def create_layout(is_official: bool) -> Layout:
    def select(official: str, hub: str) -> str:
        return official if is_official else hub

    def create_mlp_rules(*native_names: str) -> list[Rule]:
        hub_names = ["proj_in", *["layers.0"] * (len(native_names) - 2), "proj_out"]
        return [Rule(x, select(f"layers.{i}", hub_names[i])) for i, x in enumerate(native_names)]

    norm, head = select("norm", "layer_norm"), create_mlp_rules("0", "1", "2")
    qkv = ("query", "key", "value")
    attention = [Rule(x, f"{x[0]}_proj") for x in qkv]
    attention.append(Rule("output", select("out_proj", "o_proj")))
    block = [Rule(f"attention.{x}", "attn.qkv", i) for i, x in enumerate(qkv)]
    block += prefix_rules("", "mlp", create_mlp_rules("fc1", "fc2")) + create_rules(
        ("attention.output", "attn.proj"),
        ("attention_norm", f"{norm}1"),
        ("mlp_norm", f"{norm}2"),
        ("shortcut", "proj"),
    )
    backbone = prefix_rules("blocks.*", "blocks.*", block) + create_rules(
        ("patches", select("patch_embed.proj", "patch_embed.projection")),
        ("global_position", "pos_embed"),
        ("window_position", "pos_embed_window"),
    )
    layer = [
        *prefix_rules("attention", "self_attn", attention),
        *prefix_rules("token_to_image", "cross_attn_token_to_image", attention),
        *prefix_rules("image_to_token", "cross_attn_image_to_token", attention),
        *prefix_rules("", "mlp", create_mlp_rules("fc1", "fc2")),
        Rule("attention.norm", f"{norm}1"),
        Rule("token_to_image.norm", f"{norm}2"),
        Rule("mlp_norm", f"{norm}3"),
        Rule("image_to_token.norm", f"{norm}4"),
    ]
    transformer = [
        *prefix_rules("layers.*", "layers.*", layer),
        *prefix_rules("token_to_image", "final_attn_token_to_image", attention),
        Rule("token_to_image.norm", f"{norm}_final_attn"),
    ]
    decoder = [
        *prefix_rules("transformer", "transformer", transformer),
        *prefix_rules("filter_heads.*", "output_hypernetworks_mlps.*", head),
        *prefix_rules("quality_head", "iou_prediction_head", head),
        Rule("object_token", "obj_score_token.weight"),
        Rule("quality_token", "iou_token.weight"),
        Rule("mask_tokens", "mask_tokens.weight"),
        Rule("upscaler.first", select("output_upscaling.0", "upscale_conv1")),
        Rule("upscaler.norm", select("output_upscaling.1", "upscale_layer_norm")),
        Rule("upscaler.second", select("output_upscaling.3", "upscale_conv2")),
    ]
    frequencies = select(
        "pe_layer.positional_encoding_gaussian_matrix", "shared_embedding.positional_embedding"
    )
    prompt_encoder = create_rules(
        ("frequencies", frequencies),
        ("point_types", select("point_embeddings.weight", "point_embed.weight")),
        ("padding", "not_a_point_embed.weight"),
        ("no_mask", "no_mask_embed.weight"),
    )
    prefix, neck = select("sam_", ""), ("stride32", "stride16", "stride8.first", "stride4.first")
    neck_key = select("image_encoder.neck.convs.{}.conv", "vision_encoder.neck.convs.{}")
    rules = [
        *prefix_rules(
            "backbone", select("image_encoder.trunk", "vision_encoder.backbone"), backbone
        ),
        *(Rule(name, neck_key.format(i)) for i, name in enumerate(neck)),
        *prefix_rules("decoder", f"{prefix}mask_decoder", decoder),
        *prefix_rules("prompt_encoder", f"{prefix}prompt_encoder", prompt_encoder),
        Rule("stride4.second", f"{prefix}mask_decoder.conv_s0"),
        Rule("stride8.second", f"{prefix}mask_decoder.conv_s1"),
        Rule("no_memory", select("no_mem_embed", "no_memory_embedding")),
        Rule("prompt_encoder.frequencies", "shared_image_embedding.positional_embedding"),
    ]
    return Layout(rules, _UNUSED_PATTERN)


def create_not_detector_error(name: str) -> NotDetectorError:
    return NotDetectorError(
        f"Cannot use {name} as a detector: it segments boxes and points. Pass it as the segmenter."
    )


def is_sam(keys: Iterable[str]) -> bool:
    return any(re.match(r"image_encoder\.trunk\.|vision_encoder\.backbone\.", key) for key in keys)


def convert_sam(name: str, stored: dict[str, Tensor], settings: dict[str, Any]) -> SamCheckpoint:
    """`settings` is transformers' config.json, or empty. Every tensor must be accounted for."""
    is_official = any(key.startswith("image_encoder.") for key in stored)
    layout, stored = create_layout(is_official), dict(stored)
    point_keys = [f"sam_prompt_encoder.point_embeddings.{i}.weight" for i in range(4)]
    if all(key in stored and stored[key].shape == (1, 256) for key in point_keys):
        rows = [stored.pop(key) for key in point_keys]
        stored["sam_prompt_encoder.point_embeddings.weight"] = torch.cat(rows)
    converted = convert_keys(stored, {key: key for key in stored}, layout)
    tensors = {key: _to_linear(key, x) for key, x in converted.tensors.items()}
    config = _parse_config(settings) if "vision_config" in settings else _find_preset(tensors)
    with torch.device("meta"):
        expected = Sam(config).state_dict()

    def get_stored_key(key: str) -> str:
        return converted.stored_keys.get(key) or layout.to_upstream(key)

    compare_tensors(expected, tensors, get_stored_key, converted.unknown_keys)
    return SamCheckpoint(name, config, tensors)


def _to_linear(key: str, x: Tensor) -> Tensor:
    """Rearrange a 1×1 convolution, or a 2×2 transposed convolution, as a linear layer."""
    if re.match(r"decoder\.upscaler\.(first|second)", key):
        return x.permute(2, 3, 1, 0).flatten(0, 2) if x.ndim == 4 else x.tile(4)
    return x.flatten(1) if key.startswith("stride") and x.ndim == 4 else x


def _find_preset(tensors: dict[str, Tensor]) -> HieraConfig:
    """The tensors do not show the windows, so a file without a config has a published size."""
    indices = [int(m[1]) for key in tensors if (m := re.match(r"backbone\.blocks\.(\d+)", key))]
    block_count = max(indices, default=-1) + 1
    for config in PRESETS.values():
        if sum(config.depths) == block_count:
            return config
    raise CheckpointError(f"its encoder has {block_count} blocks, expected 12, 16, 24 or 48")


def _parse_config(settings: dict[str, Any]) -> HieraConfig:
    sections = settings | settings["vision_config"]
    for section, supported in _SUPPORTED_SETTINGS.items():
        for key, value in (sections.get(section) or {}).items():
            if value is not None and supported.get(key, value) != value:
                raise CheckpointError(f"its setting {key}={value!r} is not supported")
    declared, default = sections.get("backbone_config") or {}, HieraConfig()
    declared = {key: value for key, value in declared.items() if value is not None}
    heads = declared.get("num_attention_heads_per_stage", [1, 2, 4, 8])
    if heads != [heads[0] * 2**stage for stage in range(4)]:
        raise CheckpointError(f"num_attention_heads_per_stage must double, got {heads}")
    return replace(
        default,
        embed_dim=declared.get("hidden_size", default.embed_dim),
        heads=heads[0],
        depths=tuple(declared.get("blocks_per_stage", default.depths)),
        windows=tuple(declared.get("window_size_per_stage", default.windows)),
        global_blocks=tuple(declared.get("global_attention_blocks", default.global_blocks)),
        position_side=declared.get("window_positional_embedding_background_size", [7])[0],
        image_size=(sections.get("prompt_encoder_config") or {}).get("image_size", 1024),
    )
