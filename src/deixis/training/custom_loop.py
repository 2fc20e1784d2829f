"""A dataset, a collate function and a network for a PyTorch loop that the user writes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from deixis.backends.devices import PRECISIONS, choose_device
from deixis.checkpoints.adapters import compute_adapted_tensors
from deixis.core.errors import TrainingError
from deixis.predict.loading import ModelLike
from deixis.predict.model import Model
from deixis.training.data.augmentation import sample_short_side
from deixis.training.data.batches import Batch, collate_examples
from deixis.training.data.examples import Example, ExampleBuilder
from deixis.training.data.sources import Datasets, PathLike, merge_subsets, open_datasets
from deixis.training.data.splitting import Subset, select_training_rows
from deixis.training.data.targets import BatchCounts, count_targets
from deixis.training.keywords import TrainingSettings
from deixis.training.losses.matching import match_queries
from deixis.training.losses.objective import compute_total_loss
from deixis.training.model.trainable_parameters import create_trainable_tensors, get_learning_rate
from deixis.training.model.training_module import ForwardOutputs, TrainingModule
from deixis.training.preparation import choose_training_precision, prepare_training
from deixis.training.recipe import Recipe


class TrainingDataset(Dataset[Example]):
    """Augmented examples of the training split, with prompts and targets for `model`.

    The arguments and `settings` are those of `train`. Nothing is held out. Each access draws its
    augmentation from torch's random generator, which a DataLoader seeds in each worker.
    """

    def __init__(
        self,
        datasets: Datasets,
        model: ModelLike,
        *,
        images: PathLike | None = None,
        split: str | None = None,
        format: str | None = None,
        aliases: Mapping[str, str] | None = None,
        device: str = "auto",
        precision: str = "auto",
        architecture: str | None = None,
        **settings: Unpack[TrainingSettings],
    ) -> None:
        recipe, warn = (
            Recipe(tuning="full").apply_settings(settings),
            logging.getLogger("deixis").warning,
        )
        if recipe.tuning == "head":
            raise TrainingError("tuning='head' takes no gradient steps. Use `train` for it.")
        self.device = choose_device(device)
        self.precision = choose_training_precision(precision, self.device)
        opened = open_datasets(datasets, images, split, format, warn)
        subsets = [Subset(dataset, select_training_rows(dataset, warn)) for dataset in opened]
        data = merge_subsets(subsets, recipe, aliases or {}, warn)
        setup = prepare_training(model, architecture, data, recipe, self.device, 1, warn)
        self.setup = setup.probe_base_model(self.device, self.precision, warn)
        self._data = self.setup.data
        self._builder = ExampleBuilder(self.setup.initial.checkpoint, self._data, self.setup.recipe)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Example:
        source, row = self._data.locate_sample(range(len(self))[index])
        random = Random(_draw_seed())
        side = sample_short_side(self.setup.recipe, random)
        return self._builder.build_example(source, row, side, random)

    def collate(self, examples: Sequence[Example]) -> Batch:
        """The `collate_fn` of a DataLoader: pads the examples, and adds denoising queries."""
        setup = self.setup
        return collate_examples(examples, setup.initial.checkpoint, setup.recipe, _draw_seed())


class TrainableNetwork(nn.Module):
    """The model of a `TrainingDataset`, on that dataset's device, with heads that fit its classes.

    Its parameters are the float32 tensors that `tuning` trains.
    """

    def __init__(self, dataset: TrainingDataset) -> None:
        super().__init__()
        self._setup, self._precision = (setup := dataset.setup), dataset.precision
        trained = create_trainable_tensors(setup.initial, setup.data, setup.recipe)
        self.module = TrainingModule(
            setup.initial.checkpoint,
            trained,
            setup.recipe,
            dataset.device,
            PRECISIONS[dataset.precision],
        )

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Groups for a torch optimizer: named parameters, with the learning rates of `train`."""
        groups: dict[float, list[tuple[str, Tensor]]] = {}
        for name, tensor in self.module.trained.items():
            if tensor.requires_grad:
                rate = get_learning_rate(name, self._setup.initial, self._setup.recipe)
                groups.setdefault(rate, []).append((name, tensor))
        return [{"params": parameters, "lr": rate} for rate, parameters in groups.items()]

    def forward(self, batch: Batch) -> ForwardOutputs:
        """`predicted.logits`, [S, B, Q, K], and `predicted.boxes`, [S, B, Q, 4], for S layers."""
        return self.module.compute_outputs(batch.to(self.module.device))

    def compute_losses(self, outputs: ForwardOutputs, batch: Batch) -> dict[str, Tensor]:
        """Each term summed over the layers, and their weighted sum under "loss"."""
        batch, architecture = (
            batch.to(self.module.device),
            self._setup.initial.checkpoint.architecture,
        )
        counts = BatchCounts(
            *(x.float() for x in count_targets(batch.targets, architecture.queries))
        )
        matches = match_queries(outputs.costs, batch.targets.valid)
        terms = self.module.compute_losses(outputs, batch, matches, counts)
        total = compute_total_loss(terms, self._setup.recipe.loss_weights)
        return {"loss": total} | {name: values.sum() for name, values in terms.items()}

    def to_model(self) -> Model:
        """A `Model` with a copy of the current weights. Later updates do not change it."""
        checkpoint = self._setup.initial.checkpoint
        trained = {name: x.detach().to("cpu", copy=True) for name, x in self.module.trained.items()}
        tensors = checkpoint.tensors | compute_adapted_tensors(checkpoint.tensors, trained)
        return Model(replace(checkpoint, tensors=tensors), self.module.device, self._precision)


def _draw_seed() -> int:
    return int(torch.randint(2**31, ()))
