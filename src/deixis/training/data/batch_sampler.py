"""The batches of each update. They depend on the seed and the step alone, so a resumed run, a
worker and another process all find the same ones."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.errors import DatasetError, ImageError, PromptError
from deixis.training.data.augmentation import sample_short_side
from deixis.training.data.batches import Batch, collate_examples
from deixis.training.data.examples import Example, ExampleBuilder
from deixis.training.data.sources import TrainingData
from deixis.training.recipe import Recipe

_MAX_WORKERS = 12
_MAX_SAMPLE_ATTEMPTS = 20  # unusable samples in a row


@dataclass(frozen=True)
class StepBatches:
    batches: list[Batch]  # this process's, one for each accumulation step
    warnings: list[str]  # of the samples that were skipped

    def pin_memory(self) -> "StepBatches":
        return StepBatches([batch.pin_memory() for batch in self.batches], self.warnings)


class BatchSampler(Dataset[StepBatches]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        data: TrainingData,
        recipe: Recipe,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        assert recipe.batch_size
        self._checkpoint, self._data, self._recipe = checkpoint, data, recipe
        self._examples = ExampleBuilder(checkpoint, data, recipe)
        ends = np.cumsum([len(source.rows) for source in data.sources])
        self._batch_size, self._rank, self._world_size = recipe.batch_size, rank, world_size
        self.steps_per_epoch = math.ceil(len(data) / recipe.batch_size)
        self._is_portrait = np.zeros(len(data), bool)
        for source, end in zip(data.sources, ends, strict=True):
            sizes = [sample.detections.image_size for sample in source.survey]
            self._is_portrait[end - len(source.rows) :][: len(sizes)] = [w < h for w, h in sizes]
        self._epoch: tuple[int, NDArray[np.int64]] | None = None

    def __getitem__(self, step: int) -> StepBatches:
        recipe = self._recipe
        side = sample_short_side(recipe, Random(f"{recipe.seed} {step}"))
        slots = np.arange(self._batch_size).reshape(self._world_size, recipe.accumulation, -1)[
            self._rank
        ]
        indices, step_batches = self._get_indices(step), StepBatches([], [])
        for batch_slots in slots.tolist():
            randoms = [Random(f"{recipe.seed} {step} {slot}") for slot in batch_slots]
            examples = [
                self._build_example(indices[slot], side, random, step_batches.warnings)
                for slot, random in zip(batch_slots, randoms, strict=True)
            ]
            seed = randoms[0].getrandbits(31)
            step_batches.batches.append(collate_examples(examples, self._checkpoint, recipe, seed))
        return step_batches

    def get_image_names(self, step: int) -> list[str]:
        """The images of one update, in all processes."""
        locations = map(self._data.locate_sample, self._get_indices(step))
        return [source.dataset[row].name for source, row in locations]

    def iterate_steps(self, first_step: int, device: torch.device) -> Iterator[StepBatches]:
        # On the CPU, the cores are better spent on the network. Workers rely on a cheap fork.
        if device.type == "cpu" or sys.platform != "linux":
            return map(self.__getitem__, itertools.count(first_step))
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self[first_step]  # once here, so that the workers inherit what it compiles and orders
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=max(1, min(_MAX_WORKERS, cores - 1)),
            pin_memory=device.type == "cuda",
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        return iter(loader)

    def _get_indices(self, step: int) -> list[int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            random = np.random.default_rng([self._recipe.seed, epoch])
            order = np.resize(
                random.permutation(len(self._data)), self.steps_per_epoch * self._batch_size
            )
            # Batches of one orientation need less padding.
            order = order[np.argsort(self._is_portrait[order], kind="stable")]
            self._epoch = (epoch, random.permutation(order.reshape(-1, self._batch_size)))
        return self._epoch[1][batch].tolist()

    def _build_example(self, index: int, side: int, random: Random, warnings: list[str]) -> Example:
        """A damaged image or an overlong caption does not end a long run: another replaces it."""
        for _ in range(_MAX_SAMPLE_ATTEMPTS):
            try:
                return self._examples.build_example(*self._data.locate_sample(index), side, random)
            except (ImageError, PromptError) as error:
                warnings.append(f"{error} It is excluded from training.")
                index = random.randrange(len(self._data))
        raise DatasetError(f"Most of the training samples are unusable. {warnings[-1]}")
