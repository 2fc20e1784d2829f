"""Small networks of the same classes as the published ones, with seeded random weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment

from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.checkpoints.sidecar_files import CLEVR_ANSWERS, ModelLocation, read_tokenizer
from deixis.networks.architecture import Architecture
from deixis.networks.families import build_network
from deixis.nn.backbones.efficientnet import EfficientNetConfig
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.nn.backbones.swin import SwinConfig
from deixis.nn.text import TextConfig
from deixis.predict.model import Model

PHOTO = Path(__file__).parents[1] / "examples" / "coffee.jpg"
CLASSES = {0: "cat", 1: "dog", 2: "sky", 3: "grass"}

_RESNET = ResNetConfig(depths=(1, 2, 1, 2), width=8)
_SWIN = SwinConfig(depths=(2, 2, 2, 2), width=16, heads=1, window=4)
_EFFICIENTNET = EfficientNetConfig(stem=8, widths=(8, 8, 16, 16, 24, 24, 32), depths=(2,) * 7)
_BERT = TextConfig(width=32, layers=1, heads=2, hidden=64)
_ROBERTA = replace(_BERT, kind="roberta", vocabulary=50265, positions=514, token_types=1)
_DETR = Architecture("detr", _RESNET, None, 64, 4, 96, 2, 2, queries=12, logits=5)
_DINO = replace(_DETR, family="dino", logits=4, backbone_levels=3, levels=4, temperature=20)
_GROUNDING = replace(_DINO, family="grounding-dino", backbone=_SWIN, text=_BERT, logits=0)
_MDETR = replace(_DETR, family="mdetr", text=_ROBERTA, logits=256, alignment_width=8)
_CLEVR = (("type", (3,)), ("binary", (1,)), ("count", (64, 64, 20)), ("attr", (15,)))
_GQA = tuple((name, (5,)) for name in ("type", "obj", "rel", "attr", "cat", "global"))

ARCHITECTURES = {
    "detr": _DETR,
    "detr-dc5-panoptic": replace(_DETR, backbone=replace(_RESNET, dilated=True), masks=True),
    "dino": replace(_DINO, denoising_labels=5),
    "dino-5scale-swin": replace(_DINO, backbone=_SWIN, backbone_levels=4, levels=5, points=3),
    "grounding-dino": _GROUNDING,
    "mm-grounding-dino": replace(_GROUNDING, shared_heads=False, scaled_logits=True),
    "mdetr-clevr": replace(
        _MDETR, backbone=replace(_RESNET, bottleneck=False), answer_heads=_CLEVR, referred_head=True
    ),
    "mdetr-masks": replace(_MDETR, backbone=_EFFICIENTNET, masks=True),
    "mdetr-gqa": replace(_MDETR, answer_heads=_GQA, alignment_width=0),
}


@cache
def checkpoint(name):
    architecture = ARCHITECTURES[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tensors = build_network(architecture).state_dict()
        for key, tensor in tensors.items():
            if tensor.ndim == 4:  # large enough for the image to reach the outputs
                gain = 30 if (name, key) == ("mdetr-masks", "project.weight") else 1.4
                tensor.normal_(std=gain * tensor[0].numel() ** -0.5)
            elif key.endswith("_scale"):
                tensor.fill_(0.5)
            elif key.endswith("decoder.norm.weight") and name == "grounding-dino":
                tensor.fill_(0.1)  # plain dot products would saturate the sigmoid
    card = ModelMetadata(
        threshold=0.3,
        size=96,
        classes={} if architecture.text else CLASSES,
        stuff=(2, 3) if "panoptic" in name else (),
        answers=CLEVR_ANSWERS if "clevr" in name else {},
    )
    tokenizer = read_tokenizer(ModelLocation(Path(__file__).parent), architecture.text, True)
    return Checkpoint(name, architecture, card, dict(tensors), tokenizer)


@cache
def model(name, precision="float32"):
    return Model(checkpoint(name), torch.device("cpu"), precision)


def labels_for(model):
    return None if model.classes else ["cat", "red car"]


def photo(width=150, height=100, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def assert_same(a, b, score=1e-4, pixels=0.05):
    """Matched boxes, labels and scores within rounding."""
    assert len(a) == len(b) > 0
    assert a.image_size == b.image_size
    apart = np.abs(a.boxes[:, None] - b.boxes).max(2)
    differ = np.abs(a.scores[:, None] - b.scores)
    other = a.label_ids[:, None] != b.label_ids
    fails = (apart > pixels) | (differ > score) | other
    assert not fails[linear_sum_assignment(fails)].any()
