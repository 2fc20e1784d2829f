"""Inferring an architecture from the shapes of tensors under their native keys."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import filter as filter_names
from typing import Literal

from torch import Tensor

from deixis.checkpoints.formats.key_tables import CLEVR_HEADS, GQA_HEADS
from deixis.networks.architecture import Architecture
from deixis.networks.traits import FAMILIES, Family
from deixis.nn.backbones import BackboneConfig
from deixis.nn.backbones.efficientnet import EfficientNetConfig
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.nn.backbones.swin import SwinConfig
from deixis.nn.text import TextConfig


class ShapeError(Exception):
    """The tensor that determines a size is missing or has too few axes."""

    def __init__(self, key: str) -> None:
        self.key = key


class TensorShapes:
    """Sizes are majority votes, so that the error names the one tensor with a wrong shape."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def has_key(self, pattern: str) -> bool:
        return bool(filter_names(self.shapes, pattern))

    def get_size(self, pattern: str, axis: int = 0) -> int:
        shapes = [self.shapes[name] for name in filter_names(self.shapes, pattern)]
        votes = Counter(shape[axis] for shape in shapes if len(shape) > axis and shape[axis])
        if not votes:
            raise ShapeError(re.sub(r"\.\*$", ".weight", pattern).replace("*", "0"))
        return votes.most_common(1)[0][0]

    def count_modules(self, prefix: str) -> int:
        """Count the modules `prefix.0`, `prefix.1` and so on."""
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.shapes)
        sizes = Counter(int(match[1]) for match in matches if match)
        largest = max(sizes.values(), default=0)
        return 1 + max((i for i, size in sizes.items() if size > 2 or largest <= 6), default=0)


def infer_architecture(family: Family, tensors: Mapping[str, Tensor], heads: int) -> Architecture:
    """Fields that neither the shapes nor `heads` determine keep the family's defaults."""
    shapes = TensorShapes(tensors)
    traits = FAMILIES[family]
    is_dense = not traits.is_deformable
    encoder = "transformer.encoder" if is_dense else "encoder"
    decoder = "transformer.decoder" if is_dense else "decoder.layers"
    common = Architecture(
        family,
        infer_backbone_config(shapes),
        infer_text_config(shapes, traits.text_encoder) if traits.text_encoder else None,
        width=shapes.get_size(f"{decoder}.*.attention.norm.*"),
        heads=heads,
        hidden=shapes.get_size(f"{decoder}.*.feed_forward.expand.*"),
        encoder_layers=shapes.count_modules(encoder),
        decoder_layers=shapes.count_modules(decoder),
    )
    return (
        _infer_dense_fields(shapes, common)
        if is_dense
        else _infer_deformable_fields(shapes, common)
    )


def _infer_dense_fields(shapes: TensorShapes, common: Architecture) -> Architecture:
    names: tuple[str, ...] = ()
    if shapes.has_key("answer_heads.*") or shapes.has_key("question_queries"):
        names = CLEVR_HEADS if shapes.has_key("answer_heads.2.1.*") else GQA_HEADS
    answer_heads = []
    for index, name in enumerate(names):
        layers = range(3 if name == "count" else 1)
        answer_heads.append(
            (name, tuple(shapes.get_size(f"answer_heads.{index}.{i}.*") for i in layers))
        )
    return replace(
        common,
        queries=shapes.get_size("object_queries"),
        logits=shapes.get_size("class_head.*"),
        masks=shapes.has_key("mask_head.*"),
        alignment_width=shapes.get_size("align_*") if shapes.has_key("align_*") else 0,
        referred_head=shapes.has_key("referred_head.*"),
        answer_heads=tuple(answer_heads),
    )


def _infer_deformable_fields(shapes: TensorShapes, common: Architecture) -> Architecture:
    levels = shapes.count_modules("pyramid.norms")
    scaled = common.text is not None and shapes.has_key("*class_head*")
    samples = shapes.get_size("encoder.*.attention.weights.*")
    extra_levels = sum(
        shapes.get_size(f"pyramid.convs.{level}.weight", 3) == 3 for level in range(1, levels)
    )
    return replace(
        common,
        queries=shapes.get_size("decoder.content"),
        temperature=20,
        logits=0 if common.text else shapes.get_size("selection_class_head.*"),
        backbone_levels=levels - extra_levels,
        levels=levels,
        points=max(1, samples // (common.heads * levels)),
        shared_heads=not shapes.has_key("decoder.box_heads.[1-9]*")
        and not shapes.has_key("class_heads.[1-9]*"),
        logit_clamp=1e-5 if scaled else 1e-3,
        denoising_labels=shapes.get_size("denoising_labels")
        if shapes.has_key("denoising_labels")
        else 0,
        scaled_logits=scaled,
    )


def infer_backbone_config(shapes: TensorShapes) -> BackboneConfig:
    stages = [
        f"backbone.stages.{stage}" for stage in range(shapes.count_modules("backbone.stages"))
    ]
    if shapes.has_key("backbone.patch*"):
        return SwinConfig(
            depths=tuple(shapes.count_modules(f"{stage}.blocks") for stage in stages),
            width=shapes.get_size("backbone.patch*"),
            heads=shapes.get_size("backbone.stages.0.blocks.*.position_bias", 1),
            window=round(
                (shapes.get_size("backbone.stages.*.blocks.*.position_bias") ** 0.5 + 1) / 2
            ),
        )
    depths, stem = tuple(map(shapes.count_modules, stages)), shapes.get_size("backbone.stem.*")
    if shapes.has_key("backbone.*.depthwise.*"):
        widths = tuple(shapes.get_size(f"{stage}.*.project.*") for stage in stages)
        return EfficientNetConfig(stem=stem, widths=widths, depths=depths)
    return ResNetConfig(
        depths=depths, width=stem, bottleneck=shapes.has_key("backbone.*.convs.2.*")
    )


def infer_text_config(shapes: TensorShapes, kind: Literal["bert", "roberta"]) -> TextConfig:
    width = shapes.get_size("text_encoder.layers.*.attention.norm.*")
    return TextConfig(
        kind,
        vocabulary=shapes.get_size("text_encoder.words"),
        width=width,
        layers=shapes.count_modules("text_encoder.layers"),
        heads=max(1, width // 64),
        hidden=shapes.get_size("text_encoder.layers.*.feed_forward.expand.*"),
        positions=shapes.get_size("text_encoder.positions"),
        token_types=shapes.get_size("text_encoder.token_types"),
    )
