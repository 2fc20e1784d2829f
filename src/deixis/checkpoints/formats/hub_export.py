"""Writing a DETR or a Grounding DINO as a directory that transformers loads."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.checkpoints.formats.key_tables import create_hub_layout
from deixis.checkpoints.formats.native_format import SPLIT_FILE, write_sidecar_files
from deixis.checkpoints.formats.processor_config import PROCESSOR_FILE, create_processor_config
from deixis.checkpoints.sidecar_files import ModelLocation
from deixis.checkpoints.weight_files import Weights, write_weights
from deixis.core.errors import CheckpointError
from deixis.networks.architecture import Architecture
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.nn.backbones.swin import SwinConfig

FILES = (
    *("config.json", "model.safetensors", PROCESSOR_FILE, "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", SPLIT_FILE),
)
_PROVENANCE_KEY = "exported_by"
# transformers finds the ends of phrases by these ids, whatever the vocabulary.
_TOKEN_IDS = {"[PAD]": 0, "[CLS]": 101, "[SEP]": 102, ".": 1012, "?": 1029}
# Any other field must keep its default, so that a new one is rejected and not silently lost.
_SUPPORTED_FIELDS = {
    *("family", "backbone", "text", "width", "heads", "hidden", "encoder_layers", "decoder_layers"),
    *("queries", "temperature", "logits", "masks", "backbone_levels", "levels", "points"),
    *("shared_heads", "logit_clamp", "denoising_labels", "scaled_logits"),
}
_TIMM_RESNETS: dict[tuple[tuple[int, ...], bool], str] = {
    (depths, bottleneck): f"resnet{2 + sum(depths) * (3 if bottleneck else 2)}"
    for depths, bottleneck in (
        *(((2, 2, 2, 2), False), ((3, 4, 6, 3), False)),
        *(((3, 4, 6, 3), True), ((3, 4, 23, 3), True), ((3, 8, 36, 3), True)),
    )
}


def is_hub_export(directory: Path) -> bool:
    return ModelLocation(directory).read_json("config.json").get(_PROVENANCE_KEY) == "deixis"


def write_hub_directory(checkpoint: Checkpoint, directory: Path) -> None:
    if reason := _find_unsupported_feature(checkpoint.architecture):
        raise CheckpointError(
            f"{checkpoint.name} has no Hub layout: {reason}. Export it to ONNX instead."
        )
    files: dict[str, dict[str, Any]] = {}
    if checkpoint.tokenizer:
        checkpoint, files = _renumber_tokens(checkpoint, checkpoint.tokenizer)
    a, card = checkpoint.architecture, checkpoint.card
    config = _create_grounding_dino_config(a) if a.text else _create_detr_config(a, card)
    files["config.json"] = config | _create_common_config(a)
    files[PROCESSOR_FILE] = create_processor_config(card, str(a.traits.transformers_name))
    if a.text:
        files[PROCESSOR_FILE]["processor_class"] = "GroundingDinoProcessor"
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content, indent=2) + "\n")
    write_sidecar_files(replace(checkpoint, tokenizer=None), directory)
    write_weights(Weights(_convert_tensors(checkpoint), {}), directory / "model.safetensors")


def _find_unsupported_feature(a: Architecture) -> str | None:
    backbone, is_detr = a.backbone, not a.traits.is_deformable
    is_dilated = isinstance(backbone, ResNetConfig) and backbone.dilated
    mask_widths = (a.width + a.heads, *(a.width // 2**step for step in range(1, 5)))
    defaults = vars(Architecture(a.family))
    unsupported = [
        f"{k}={v}" for k, v in vars(a).items() if k not in _SUPPORTED_FIELDS and v != defaults[k]
    ]
    conditions = {
        f"transformers has no {a.traits.title}": not a.traits.transformers_name,
        f"transformers has no {backbone.kind} backbone for it": not isinstance(
            backbone, ResNetConfig if is_detr else ResNetConfig | SwinConfig
        ),
        "transformers dilates only the standard ResNets, in DETR": is_dilated
        and not (is_detr and _get_timm_name(a)),
        f"transformers has no setting for {' or '.join(unsupported)}": unsupported,
        f"transformers cannot take the temperature {a.temperature}": a.temperature
        != (10000 if is_detr else round(a.temperature)),
        "transformers' mask head groups its channels differently": a.masks
        and any(width % 8 and 8 % width for width in mask_widths),
        "transformers needs a width that 32 divides": not is_detr and a.width % 32,
        "transformers needs two heads and two levels or more": not is_detr
        and min(a.heads, a.levels) < 2,
        "transformers needs a BERT for it": a.text and a.text.kind != "bert",
    }
    return next((reason for reason, applies in conditions.items() if applies), None)


def _get_timm_name(a: Architecture) -> str | None:
    """transformers' own ResNet cannot dilate, so a DC5 model takes timm's."""
    backbone = a.backbone
    if not (isinstance(backbone, ResNetConfig) and backbone.dilated and backbone.width == 64):
        return None
    return _TIMM_RESNETS.get((backbone.depths, backbone.bottleneck))


def _convert_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    a = checkpoint.architecture
    layout = create_hub_layout(a.family, "timm" if _get_timm_name(a) else a.backbone.kind)
    tensors = {}
    for native_key, tensor in checkpoint.tensors.items():
        if native_key == "denoising_labels":  # detection never reads it
            continue
        upstream_key = layout.to_upstream(native_key)
        # DetrForSegmentation has the detector as a submodule.
        is_nested = a.masks and not native_key.startswith("mask_head.")
        tensors["detr." * is_nested + upstream_key] = tensor.float()
    return tensors


def _create_common_config(a: Architecture) -> dict[str, Any]:
    config = {
        "backbone_config": _create_backbone_config(a),
        "d_model": a.width,
        "num_queries": a.queries,
        "activation_function": "relu",
        "position_embedding_type": "sine",
        "is_encoder_decoder": True,
        "use_timm_backbone": bool(_get_timm_name(a)),
        "use_pretrained_backbone": False,
        "backbone": None,
        "dtype": "float32",
        _PROVENANCE_KEY: "deixis",
    }
    for part, layers in (("encoder", a.encoder_layers), ("decoder", a.decoder_layers)):
        config |= {f"{part}_layers": layers, f"{part}_ffn_dim": a.hidden}
        config[f"{part}_attention_heads"] = a.heads
    return config


def _create_backbone_config(a: Architecture) -> dict[str, Any]:
    backbone, stages = a.backbone, range(len(a.backbone.depths))
    outputs = [stage + 1 for stage in stages][-(4 if a.masks else a.backbone_levels) :]
    if name := _get_timm_name(a):
        timm = {"model_type": "timm_backbone", "backbone": name, "output_stride": 16}
        return timm | {"out_indices": outputs, "use_pretrained_backbone": False}
    config = {"model_type": backbone.kind, "depths": backbone.depths, "out_indices": outputs}
    if isinstance(backbone, SwinConfig):
        heads = [backbone.heads * 2**stage for stage in stages]
        return config | {
            "embed_dim": backbone.width,
            "num_heads": heads,
            "window_size": backbone.window,
        }
    assert isinstance(backbone, ResNetConfig)
    first = backbone.width * (4 if backbone.bottleneck else 1)
    return config | {
        "embedding_size": backbone.width,
        "hidden_sizes": [first * 2**stage for stage in stages],
        "layer_type": "bottleneck" if backbone.bottleneck else "basic",
    }


def _create_detr_config(a: Architecture, card: ModelMetadata) -> dict[str, Any]:
    names = {index: card.classes.get(index, "N/A") for index in range(a.class_count)}
    return {
        "model_type": "detr",
        "architectures": ["DetrForSegmentation" if a.masks else "DetrForObjectDetection"],
        "dilation": bool(_get_timm_name(a)),
        "id2label": names,
        "label2id": {name: index for index, name in names.items()},
    }


def _create_grounding_dino_config(a: Architecture) -> dict[str, Any]:
    assert a.text is not None
    mm = "MM" * a.scaled_logits
    return {
        "model_type": "mm-grounding-dino" if mm else "grounding-dino",
        "architectures": [f"{mm}GroundingDinoForObjectDetection"],
        "text_config": {
            "model_type": "bert",
            "vocab_size": a.text.vocabulary,
            "hidden_size": a.text.width,
            "num_hidden_layers": a.text.layers,
            "num_attention_heads": a.text.heads,
            "intermediate_size": a.text.hidden,
            "max_position_embeddings": a.text.positions,
            "type_vocab_size": a.text.token_types,
        },
        "num_feature_levels": a.levels,
        "encoder_n_points": a.points,
        "decoder_n_points": a.points,
        "positional_embedding_temperature": round(a.temperature),
        "decoder_bbox_embed_share": a.shared_heads,
        **({"decoder_cls_embed_share": a.shared_heads} if mm else {}),
    }


def _renumber_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer
) -> tuple[Checkpoint, dict[str, dict[str, Any]]]:
    """Renumber the vocabulary to have BERT's special token ids, and create the tokenizer files."""
    a, serialized = checkpoint.architecture, json.loads(tokenizer.to_str())
    assert a.text is not None
    vocabulary = tokenizer.get_vocab()
    first, last = tokenizer.encode("").tokens
    special = {"pad": "[PAD]", "unk": "[UNK]", "cls": first, "sep": last, "mask": "[MASK]"}
    required_ids = {special.get(name[1:-1].lower(), name): i for name, i in _TOKEN_IDS.items()}
    if any(vocabulary.get(token) != token_id for token, token_id in required_ids.items()):
        other_tokens = sorted(vocabulary.keys() - required_ids.keys(), key=vocabulary.__getitem__)
        count = max(len(other_tokens) + len(required_ids), max(required_ids.values()) + 1)
        free_ids = sorted(set(range(count)) - set(required_ids.values()))
        other_tokens += [f"[spare{index}]" for index in range(len(free_ids) - len(other_tokens))]
        renumbered = dict(zip(other_tokens, free_ids, strict=True)) | required_ids
        # A token that the model never had reads as unknown, as it did before.
        unknown = vocabulary.get("[UNK]", 0)
        rows = [vocabulary.get(x, unknown) for x in sorted(renumbered, key=renumbered.__getitem__)]
        embeddings = checkpoint.tensors["text_encoder.words"][torch.tensor(rows)]
        checkpoint = replace(
            checkpoint,
            architecture=replace(a, text=replace(a.text, vocabulary=count)),
            tensors=checkpoint.tensors | {"text_encoder.words": embeddings},
        )
        serialized["model"]["vocab"], vocabulary = renumbered, renumbered
        for added in serialized["added_tokens"]:
            added["id"] = renumbered[added["content"]]
        ends = {"cls": [first, required_ids[first]], "sep": [last, required_ids[last]]}
        serialized["post_processor"] = {"type": "BertProcessing", **ends}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "processor_class": "GroundingDinoProcessor",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "model_max_length": a.text.positions,
        **{f"{role}_token": token for role, token in special.items() if token in vocabulary},
    }
    return checkpoint, {"tokenizer.json": serialized, "tokenizer_config.json": config}
