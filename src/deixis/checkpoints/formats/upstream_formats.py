"""Checkpoints in the official layouts and in that of transformers."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from deixis.checkpoints import coco_classes
from deixis.checkpoints.catalogue import CATALOGUE, CatalogueEntry
from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata, validate_tensors
from deixis.checkpoints.formats.architecture_inference import ShapeError, infer_architecture
from deixis.checkpoints.formats.key_normalization import normalize_keys
from deixis.checkpoints.formats.key_tables import find_layout
from deixis.checkpoints.formats.keys import convert_keys, merge_tied_heads, repeat_tied_head
from deixis.checkpoints.formats.processor_config import apply_processor_config
from deixis.checkpoints.formats.sam import create_not_detector_error, is_sam
from deixis.checkpoints.sidecar_files import (
    CLEVR_ANSWERS,
    ModelLocation,
    find_gqa_answers,
    read_tokenizer,
)
from deixis.checkpoints.weight_files import read_weights
from deixis.core.errors import CheckpointError
from deixis.networks.architecture import Architecture
from deixis.nn.backbones.resnet import ResNetConfig

# Settings, under their official or transformers names, whose other values change the function.
_SUPPORTED_SETTINGS = {
    "model_type": ("detr", "grounding-dino", "mm-grounding-dino"),
    "activation_function": ("relu",),
    "transformer_activation": ("relu",),
    "pre_norm": (False,),
    "pass_pos_and_query": (True,),
}
_HEAD_SHARING_SETTINGS = {
    "decoder.box_heads": "decoder_bbox_embed_share",
    "class_heads": "decoder_cls_embed_share",
}
# The publishers' thresholds. mmdetection and LLMDet apply 0.3 to the mean over a label's tokens.
_THRESHOLDS = {
    "class_softmax": 0.9,
    "class_sigmoid": 0.3,
    "token_softmax": 0.7,
    "token_sigmoid": 0.3,
}
_PANOPTIC_THRESHOLD = 0.85


def read_upstream_checkpoint(
    name: str, path: Path, location: ModelLocation, entry: CatalogueEntry | None
) -> Checkpoint:
    weights = read_weights(path, location.is_immutable)
    if is_sam(weights.tensors):
        raise create_not_detector_error(name)
    keys = normalize_keys(weights.tensors)
    match = find_layout(list(keys.values()))
    if match is None and any(key.startswith("backbone.stages.") for key in keys):
        location.read_json("config.json")  # raises the more specific error if it is unreadable
        raise CheckpointError(
            "deixis saved it as model.safetensors, with a config.json that it needs"
        )
    if match is None:
        raise CheckpointError(
            "its tensors are not those of DETR, DINO, MDETR or Grounding DINO, "
            "in the official or the Hub layout"
        )
    family, layout = match
    if entry and entry.family != family:
        raise CheckpointError(f"it holds a {family} model, which {entry.name} is not")
    is_hub_layout = any(key.startswith("model.") for key in keys.values())
    settings = location.read_json("config.json") if is_hub_layout else weights.settings
    for key, supported in _SUPPORTED_SETTINGS.items():
        if settings.get(key, supported[0]) not in supported:
            raise CheckpointError(f"its setting {key}={settings[key]!r} is not supported")

    converted = convert_keys(weights.tensors, keys, layout)
    tensors = converted.tensors
    if settings.get("decoder_bbox_embed_share") is not False:
        merge_tied_heads(converted)

    def get_stored_key(native_key: str) -> str:
        return converted.stored_keys.get(native_key) or layout.to_upstream(native_key)

    head_count = settings.get("encoder_attention_heads") or settings.get("nheads") or 8
    try:
        architecture = _apply_settings(infer_architecture(family, tensors, head_count), settings)
    except ShapeError as error:
        raise CheckpointError(f"{get_stored_key(error.key)} is missing or misshapen") from None
    if architecture.scaled_logits:
        # LLMDet's authors store each bias with shape [1], and tie only the class heads.
        tensors |= {key: x.squeeze() for key, x in tensors.items() if "class_head" in key}
        for prefix, setting in _HEAD_SHARING_SETTINGS.items():
            if not architecture.shared_heads and settings.get(setting) is not False:
                repeat_tied_head(tensors, prefix, architecture.decoder_layers)
    validate_tensors(architecture, tensors, get_stored_key, converted.unknown_keys)
    # transformers' own ResNet, whose stem is named "embedder", ignores `dilation`.
    if isinstance(architecture.backbone, ResNetConfig) and not any(".embedder." in x for x in keys):
        dilated = entry.dilated if entry else _is_dilated(architecture, path, settings)
        architecture = replace(
            architecture, backbone=replace(architecture.backbone, dilated=dilated)
        )

    card = _create_metadata(architecture, settings, location)
    if is_hub_layout:
        card = apply_processor_config(card, location)
    tokenizer = read_tokenizer(location, architecture.text, allow_default=True)
    return Checkpoint(name, architecture, card, tensors, tokenizer)


def _apply_settings(architecture: Architecture, settings: dict[str, Any]) -> Architecture:
    """Add what shapes do not determine, from the training arguments or config.json."""
    a = architecture
    if a.text and (heads := (settings.get("text_config") or {}).get("num_attention_heads")):
        a = replace(a, text=replace(a.text, heads=heads))
    if (heads := settings.get("decoder_attention_heads", a.heads)) != a.heads or a.width % a.heads:
        raise CheckpointError(
            f"the encoder and decoder need one attention head count that divides {a.width}, "
            f"got {a.heads} and {heads}"
        )
    if a.levels > 1:
        key = "positional_embedding_temperature"
        a = replace(
            a, temperature=settings.get(key, settings.get("pe_temperatureH")) or a.temperature
        )
    # A file that lacks an entire layer must not load as a shallower model.
    return replace(
        a,
        encoder_layers=max(
            a.encoder_layers, settings.get("encoder_layers", settings.get("enc_layers", 0))
        ),
        decoder_layers=max(
            a.decoder_layers, settings.get("decoder_layers", settings.get("dec_layers", 0))
        ),
        shared_heads=a.shared_heads and settings.get("decoder_bbox_embed_share") is not False,
    )


def _is_dilated(architecture: Architecture, path: Path, settings: dict[str, Any]) -> bool:
    """Standard and DC5 ResNets have the same tensors, so use the settings, hash or file name."""
    if "dilation" in settings or "model_type" in settings:
        output_stride = (settings.get("backbone_config") or {}).get("output_stride")
        return bool(settings.get("dilation")) or output_stride == 16
    entries = [x for x in CATALOGUE.values() if x.family == architecture.family and x.sha256]
    if not any(entry.dilated for entry in entries):
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    matches = [entry for entry in entries if digest.startswith(str(entry.sha256))]
    matches += [entry for entry in entries if f"{entry.name}-{entry.sha256}" in path.name]
    if not matches:
        raise CheckpointError(
            "standard and DC5 DETR files have the same tensors, and nothing says which this is. "
            'Pass architecture="detr-r50" or "detr-r50-dc5" (--architecture on the command line)'
        )
    return matches[0].dilated


def _create_metadata(
    a: Architecture, settings: dict[str, Any], location: ModelLocation
) -> ModelMetadata:
    threshold = _THRESHOLDS[a.traits.scoring]
    if "count" in dict(a.answer_heads):
        return ModelMetadata(threshold, size=320, answers=CLEVR_ANSWERS)
    if a.text:
        return ModelMetadata(
            threshold, answers=find_gqa_answers(location, a) if a.answer_heads else {}
        )
    classes = _parse_class_names(a.class_count, settings.get("id2label") or {})
    stuff = tuple(i for i, name in coco_classes.STUFF.items() if classes.get(i) == name)
    is_panoptic = stuff and a.traits.uses_softmax
    return ModelMetadata(
        _PANOPTIC_THRESHOLD if is_panoptic else threshold, classes=classes, stuff=stuff
    )


def _parse_class_names(class_count: int, id2label: dict[str, str]) -> dict[int, str]:
    names = {int(i): name for i, name in id2label.items() if int(i) < class_count and name != "N/A"}
    custom_names = {i: name for i, name in names.items() if not re.fullmatch(r"LABEL_\d+", name)}
    # Some configs also name the COCO ids that were never labelled, and so never learned.
    coco_fraction = len(coco_classes.THINGS.items() & names.items()) / len(coco_classes.THINGS)
    if class_count == 91 and (not custom_names or coco_fraction == 1):
        return dict(coco_classes.THINGS)
    if class_count == 250 and (not custom_names or coco_fraction > 0.5):  # many are left unnamed
        return coco_classes.THINGS | coco_classes.STUFF
    return dict(sorted(names.items())) or {i: f"class {i}" for i in range(class_count)}
