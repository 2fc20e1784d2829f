"""Every setting of a run. Nothing here imports torch."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

import yaml

from deixis.core.errors import TrainingError

RUN_FORMAT = 2  # the version of run.json
_PRESETS = Path(__file__).parent / "recipes"
_BUDGETS = ("epochs", "steps", "minutes")

Metric = Literal[
    "AP",
    "AP50",
    "AP75",
    "F1",
    "precision",
    "recall",
    "recall@1",
    "precision@1",
    "mask_IoU",
    "accuracy",
]


def _create_field(default: Any, low: float = 0, high: float = 1e9) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Recipe:
    """The defaults suit a few hundred images. None leaves the choice to `resolve_defaults`."""

    epochs: float | None = _create_field(None, 1e-6)
    steps: int | None = _create_field(None, 1)
    minutes: float | None = _create_field(None, 1e-3)
    validations: int | None = _create_field(None, 1, 10_000)
    validation_samples: int | None = _create_field(None, 1)
    metric: Metric | None = None  # selects the best model; None: each task's main metric
    patience: int = 0  # stop after this many validations without a new best; 0: never
    seed: int = _create_field(0, 0, 2**31)
    shots: int | None = _create_field(None, 1)

    batch_size: int | None = _create_field(None, 1, 65_536)  # of one update, over all processes
    accumulation: int = _create_field(1, 1, 65_536)
    size: int | None = _create_field(None, 32, 4096)
    augmentation: Literal["zoom", "paper", "none"] = "zoom"
    zoom: float = _create_field(0.6, 0.1, 1)  # the smallest crop, as a fraction of each side
    flip: bool = True
    brightness: float = _create_field(0.2, 0, 0.9)
    masks: bool | None = None
    mask_stride: int = _create_field(2, 1, 8)
    prompt_labels: int = _create_field(80, 1)  # present and sampled absent labels in one prompt

    keep_classes: bool | None = None  # the base model's; None: only if it reads text
    tuning: Literal["full", "frozen", "lora", "prompt", "head"] | None = None
    frozen_stages: int | None = _create_field(None, 0, 8)
    lora_rank: int = _create_field(16, 1, 1024)
    optimizer: Literal["adamw", "muon"] = "adamw"
    rate: float | None = None
    backbone_rate: float | None = None
    text_rate: float | None = None
    head_rate: float | None = None
    weight_decay: float = 1e-4
    clip: float = _create_field(0.1, 1e-9)
    warm_up: float = _create_field(0.05, 0, 1)  # these two are fractions of the budget
    decay_from: float = _create_field(0.5, 0, 1)
    decay: Literal["linear", "tenth"] = "linear"
    ema: float = _create_field(0.999, 0, 1)

    dropout: float = _create_field(0.0, 0, 0.9)
    drop_path: float = _create_field(0.0, 0, 0.9)
    denoising: int | None = _create_field(None, 0, 10_000)  # positive queries
    box_noise: float = 1.0
    quality_targets: bool | None = None
    dense_targets: bool | None = None
    fitted_head: bool = True
    loss_weights: dict[str, float] = field(default_factory=dict)

    backbone: str | None = None  # these four make a new network
    text_encoder: str | None = None
    detector: str | None = None
    network: dict[str, Any] = field(default_factory=dict)

    recompute: bool | None = None
    cuda_graphs: bool = False

    @property
    def max_validation_samples(self) -> int:
        """For each dataset. A short run cannot afford many."""
        return self.validation_samples or min(500, max(30, round(15 * (self.minutes or 500))))

    def apply_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with validated `settings`. A new budget replaces the old one."""
        validated = {name: _validate_setting(str(name), value) for name, value in settings.items()}
        if len(budgets := [name for name in _BUDGETS if validated.get(name) is not None]) > 1:
            raise TrainingError(f"Expected one budget, got {budgets[0]} and {budgets[1]}.")
        if "network" in validated:
            validated["network"] = self.network | validated["network"]
        cleared: dict[str, Any] = dict.fromkeys(_BUDGETS if budgets else ())
        return replace(self, **(cleared | validated))


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def read_recipe(source: str | os.PathLike[str] | None) -> Recipe:
    """A preset by name, or a YAML file of settings."""
    if source is None:
        return Recipe()
    path = _PRESETS / f"{source}.yaml" if source in list_presets() else Path(source)
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise TrainingError(
            f"Cannot read the recipe {source}: {error.strerror}. "
            f"The presets are {', '.join(list_presets())}."
        ) from error
    except yaml.YAMLError as error:
        raise TrainingError(f"The recipe {source} is not YAML: {error}") from error
    if not isinstance(settings, dict):
        raise TrainingError(f"The recipe {source} must contain lines such as `rate: 0.0001`.")
    return Recipe().apply_settings(settings)


def _validate_setting(name: str, value: Any) -> Any:
    settings = {setting.name: setting for setting in fields(Recipe)}
    setting = settings.get(name)
    if setting is None:
        nearest = difflib.get_close_matches(name, settings, 3, 0)
        raise TrainingError(f"There is no setting {name!r}. The nearest are {', '.join(nearest)}.")
    is_optional = type(None) in get_args(setting.type)
    kind: Any = get_args(setting.type)[0] if is_optional else setting.type
    if value is None and is_optional:
        return None
    if kind in (int, float):
        return _parse_number(name, value, kind, *setting.metadata.get("range", (0, 1e9)))
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise TrainingError(
                f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}."
            )
        return value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, get_origin(kind) or kind):
        expected = {bool: "true or false", str: "a string"}.get(kind, "a mapping")
        raise TrainingError(f"{name} must be {expected}, got {value!r}.")
    if name == "loss_weights":
        return {
            k: _parse_number(f"loss_weights[{k!r}]", x, float, 0, 1e9) for k, x in value.items()
        }
    return value


def _parse_number(name: str, value: Any, kind: Any, low: float, high: float) -> float:
    try:
        number = float(value)  # YAML reads 1e-4 as a string
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not low <= number <= high or kind(number) != number:
        expected = "an integer" if kind is int else "a number"
        limits = f"in [{low:g}, {high:g}]" if high < 1e9 else f">= {low:g}"
        raise TrainingError(f"{name} must be {expected} {limits}, got {value!r}.")
    return kind(number)
