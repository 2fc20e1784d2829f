"""Validating the current weights, and saving the best and the last ones."""

import math
import os
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from deixis.checkpoints.adapters import (
    BaseModelReference,
    compute_adapted_tensors,
    compute_fingerprint,
)
from deixis.checkpoints.catalogue import CATALOGUE
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats.native_format import write_model_directory
from deixis.datasets import Dataset
from deixis.datasets.splits import SavedSplit
from deixis.datasets.splits.saved import FILE_NAME as SPLIT_FILE
from deixis.predict.model import Model
from deixis.training.data.sources import TrainingData
from deixis.training.loop.reports import RunReporter
from deixis.training.loop.run_directory import Progress, RunDirectory
from deixis.training.loop.validation import apply_threshold, validate_model
from deixis.training.model.initial_model import InitialModel
from deixis.training.recipe import Recipe

_MAX_VALIDATION_FRACTION = 0.1  # of `minutes`, for one validation
_MIN_VALIDATION_SAMPLES = 8


@dataclass(frozen=True)
class CheckpointSaver:
    initial: InitialModel
    architecture: str | None  # the argument with which the base model was opened
    data: TrainingData
    recipe: Recipe
    directory: RunDirectory
    reporter: RunReporter
    device: torch.device
    precision: str

    def validate_and_save(self, trained: dict[str, Tensor], progress: Progress) -> None:
        checkpoint = self._build_checkpoint(trained, None)
        model = Model(checkpoint, self.device, self.precision)
        if self.recipe.minutes and not progress.validations:
            progress.validation_fraction = self._measure_affordable_fraction(model)
        fraction = progress.validation_fraction
        datasets = [_sample_dataset(dataset, fraction) for dataset in self.data.validation]
        retention = self.data.retention and _sample_dataset(self.data.retention, fraction)
        data = replace(self.data, validation=datasets, retention=retention)
        result = validate_model(model, data, self.recipe.metric)
        progress.validations.append({"step": progress.step, **asdict(result)})
        self.reporter.log_scalars("validation", result.figures, progress.step)
        if progress.best is None or result.score >= progress.best["score"]:
            card = apply_threshold(checkpoint.card, data, result.threshold)
            checkpoint = replace(checkpoint, card=card)
            write_model_directory(checkpoint, self.directory.model)
            if self.recipe.tuning in ("lora", "prompt"):
                adapter = replace(checkpoint, tensors=trained)
                write_model_directory(adapter, self.directory.adapter, self._base_reference)
            progress.best = progress.validations[-1]
            self.reporter.draw_samples(Model(checkpoint, self.device, self.precision), data)
        self.reporter.draw_curves(progress)

    def save_last(self, trained: dict[str, Tensor], progress: Progress) -> None:
        checkpoint = self._build_checkpoint(trained, progress.validations[-1]["threshold"])
        write_model_directory(checkpoint, self.directory.last)

    def write_split(self) -> None:
        """Only the run's copy has image names, because a model may be shared."""
        with self.directory.write_file(SPLIT_FILE) as path:
            path.write_bytes(self._split.to_json(include_names=True))

    def _build_checkpoint(self, trained: dict[str, Tensor], threshold: float | None) -> Checkpoint:
        initial = self.initial.checkpoint
        tensors = initial.tensors | compute_adapted_tensors(initial.tensors, trained)
        card = apply_threshold(initial.card, self.data, threshold)
        name, split_json = str(self.directory.model), self._split.to_json()
        return replace(initial, name=name, tensors=tensors, card=card, split_json=split_json)

    def _measure_affordable_fraction(self, model: Model) -> float:
        """The fraction of the validation samples that this machine scores in the time allowed."""
        sample_count = sum(map(len, self.data.validation))
        if sample_count <= _MIN_VALIDATION_SAMPLES:
            return 1
        image = self.data.validation[0][0].require_image()
        run_model = model.detect if model.classes or model.labels else model.encode
        durations = []
        for _ in range(2):  # the first pass also compiles
            started = time.monotonic()
            run_model(image)
            durations.append(time.monotonic() - started)
        timeout = 60 * (self.recipe.minutes or 0) * _MAX_VALIDATION_FRACTION
        return min(1, timeout / max(min(durations) * sample_count, 1e-9))

    @cached_property
    def _split(self) -> SavedSplit:
        base = self.initial.base
        split = (
            base and base.split_json and SavedSplit.parse(base.split_json, base.name)
        ) or SavedSplit()
        split.val.clear()  # a continued run inherits only the training images
        for source in self.data.sources:
            if source.dataset.is_generated:
                split.add_generated(source.dataset.path, source.rows[-1] + 1)
            else:
                split.add_samples("train", source.survey)
        for subset in self.data.held_out:
            split.add_samples("val", subset.survey)
        return split

    @cached_property
    def _base_reference(self) -> BaseModelReference:
        base = self.initial.base
        assert base is not None
        dropped = tuple(sorted(base.tensors.keys() - self.initial.checkpoint.tensors.keys()))
        fingerprint = compute_fingerprint(base.tensors)
        reference = BaseModelReference(base.name, fingerprint, None, self.architecture, dropped)
        path = Path(base.name).expanduser().resolve()
        if base.name in CATALOGUE or not path.exists():
            return reference
        adapter = self.directory.adapter.resolve()
        relative = os.path.relpath(path, adapter) if path.anchor == adapter.anchor else None
        return replace(reference, source=str(path), relative=relative)


def _sample_dataset(dataset: Dataset, fraction: float) -> Dataset:
    """Evenly spaced samples, or all of them if those have no objects."""
    count = max(_MIN_VALIDATION_SAMPLES, math.ceil(fraction * len(dataset)))
    if count >= len(dataset):
        return dataset
    samples = [dataset[index * len(dataset) // count] for index in range(count)]
    has_targets = any(len(x.detections) or x.answer is not None for x in samples)
    return replace(dataset, samples=samples) if has_targets else dataset
