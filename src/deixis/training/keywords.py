"""The fields of `Recipe` as keyword arguments, so that a type checker rejects a misspelt one."""

import os
from typing import Any, Literal, TypedDict

from deixis.training.recipe import Metric


class TrainingSettings(TypedDict, total=False):
    epochs: float | None
    steps: int | None
    minutes: float | None
    validations: int | None
    validation_samples: int | None
    metric: Metric | None
    patience: int
    seed: int
    shots: int | None
    batch_size: int | None
    accumulation: int
    size: int | None
    augmentation: Literal["zoom", "paper", "none"]
    zoom: float
    flip: bool
    brightness: float
    masks: bool | None
    mask_stride: int
    prompt_labels: int
    keep_classes: bool | None
    tuning: Literal["full", "frozen", "lora", "prompt", "head"] | None
    frozen_stages: int | None
    lora_rank: int
    optimizer: Literal["adamw", "muon"]
    rate: float | None
    backbone_rate: float | None
    text_rate: float | None
    head_rate: float | None
    weight_decay: float
    clip: float
    warm_up: float
    decay_from: float
    decay: Literal["linear", "tenth"]
    ema: float
    dropout: float
    drop_path: float
    denoising: int | None
    box_noise: float
    quality_targets: bool | None
    dense_targets: bool | None
    fitted_head: bool
    loss_weights: dict[str, float]
    backbone: str | os.PathLike[str] | None
    text_encoder: str | os.PathLike[str] | None
    detector: str | os.PathLike[str] | None
    network: dict[str, Any]
    recompute: bool | None
    cuda_graphs: bool
