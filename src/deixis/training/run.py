"""`train`."""

import json
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from deixis.backends.devices import PRECISIONS, choose_device
from deixis.checkpoints.adapters import compute_fingerprint, matches_fingerprint
from deixis.core.arguments import diagnose_arguments
from deixis.core.atomic_write import lock_directory
from deixis.core.errors import TrainingError
from deixis.datasets import Dataset
from deixis.predict.loading import ModelLike
from deixis.training.data.batch_sampler import BatchSampler
from deixis.training.data.sources import Datasets, gather, open_datasets
from deixis.training.keywords import TrainingSettings
from deixis.training.loop.best_checkpoint import CheckpointSaver
from deixis.training.loop.distributed import DistributedContext
from deixis.training.loop.reports import RunReporter
from deixis.training.loop.run_directory import FORMAT_KEY, Progress, RunDirectory
from deixis.training.loop.trainer import TERMS, Trainer
from deixis.training.loop.training_loop import TrainingLoop
from deixis.training.loop.validation import MIN_THRESHOLD_MATCHES, check_metric
from deixis.training.losses.objective import get_loss_kind
from deixis.training.model.head_fitting import fit_new_class_rows, warm_start_class_head
from deixis.training.model.initial_model import InitialModel, get_model_name
from deixis.training.model.trainable_parameters import create_trainable_tensors
from deixis.training.model.training_module import TrainingModule
from deixis.training.optim.optimizer import WeightUpdater
from deixis.training.preparation import choose_training_precision, prepare_training
from deixis.training.recipe import RUN_FORMAT, Recipe, read_recipe
from deixis.workflows.evaluation.job import format_names

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    model: Path  # the directory of the best model
    figures: dict[str, float]  # its validation metrics
    progress: Progress
    is_main_process: bool  # false in all but one of torchrun's processes
    last_model: Path | None  # the weights of the last step; None in a finished run of format 1
    rows: dict[str, dict[str, float]]  # the best model's metrics for each class
    starting_weights_won: bool  # no validation beat the model that the run started from
    validated_on_training_images: bool  # there were too few images to hold some out


@diagnose_arguments
def train(
    datasets: Datasets,
    model: ModelLike,
    output: PathLike,
    *,
    recipe: PathLike | None = None,
    validation: Datasets = (),
    images: PathLike | None = None,
    split: str | None = None,
    format: str | None = None,
    aliases: Mapping[str, str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    architecture: str | None = None,
    on_note: Callable[[str], object] | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **settings: Unpack[TrainingSettings],
) -> Run:
    """Train `model` on one or more datasets. The same call resumes an interrupted run.

    `model` is what `load` takes, or detr, dino, mdetr or grounding-dino for a new network.
    `recipe` is a preset or a YAML file, and `settings`, such as `minutes=20`, override it.
    `validation` replaces the datasets' own splits, and `split` names the one to train on.
    `aliases` maps class names to better prompts. Warnings go to `on_note`, or else to the log.
    """
    start_time = time.monotonic()
    requested = read_recipe(recipe).apply_settings(settings)
    if unknown := requested.loss_weights.keys() - (kinds := set(map(get_loss_kind, TERMS))):
        raise TrainingError(
            f"loss_weights keys must be among {', '.join(sorted(kinds))}, got {unknown.pop()!r}."
        )
    distributed = DistributedContext(choose_device(device))
    is_main, target = distributed.is_main_process, distributed.device
    precision = choose_training_precision(precision, target)
    warn = (on_note or logging.getLogger("deixis").warning) if is_main else lambda _: None
    report_progress = on_progress if on_progress and is_main else lambda _: None
    directory = RunDirectory(Path(output).expanduser())
    stored = directory.read_settings() if is_main else None  # rejects it before any download
    run_format = distributed.broadcast_object(stored[FORMAT_KEY] if stored else RUN_FORMAT)

    training_sets = open_datasets(datasets, images, split, format, warn)
    validation_sets = open_datasets(validation, images, None, format, warn)
    if not training_sets:
        raise TrainingError("datasets must contain at least one dataset, got none.")
    data = gather(training_sets, validation_sets, requested, aliases or {}, warn, run_format)
    name = get_model_name(model)
    setup = prepare_training(
        model, architecture, data, requested, target, distributed.world_size, warn, run_format
    )
    check_metric(requested.metric, data, setup.initial.checkpoint.architecture.masks)
    trained = create_trainable_tensors(setup.initial, setup.data, setup.recipe)
    BatchSampler(setup.initial.checkpoint, setup.data, setup.recipe)  # validates the prompts

    with ExitStack() as stack:
        cuda_devices = [target] if target.type == "cuda" else []
        stack.enter_context(torch.cuda.device(cuda_devices[0] if cuda_devices else -1))
        stack.enter_context(torch.random.fork_rng(cuda_devices))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(target.type, enabled=False))
        result = state = saver = None
        resolved = setup.recipe
        if is_main:
            stack.enter_context(lock_directory(directory.path, TrainingError))
            inputs = {
                "datasets": _list_paths(training_sets),
                "validation": _list_paths(validation_sets),
                "model": os.path.abspath(name) if Path(name).exists() else name,  # noqa: PTH100
                "aliases": dict(aliases or {}),
                "recipe": recipe and os.fspath(recipe),
                "images": images and os.fspath(images),
                "split": split,
                "format": format,
                "architecture": architecture,
                "device": str(target),
                "precision": precision,
            }
            fingerprint = data.compute_fingerprint()
            resolved = _start_or_resume(
                directory, inputs, requested, resolved, setup.initial, fingerprint
            )
            result = directory.read_result()
            state = None if result else directory.read_state()
        resolved, result, state = distributed.broadcast_object((resolved, result, state))
        if result:
            warn(f"This run has already finished. Its model is {directory.model}.")
            return _create_run(directory, result, is_main, not data.held_out)

        setup = setup.with_recipe(resolved).probe_base_model(target, precision, warn)
        initial, data = setup.initial, setup.data
        dtype, progress = PRECISIONS[precision], Progress(**state["progress"] if state else {})
        module = TrainingModule(initial.checkpoint, trained, resolved, target, dtype)
        if is_main:
            reporter = RunReporter(directory, progress.step)
            stack.callback(reporter.close)
            saver = CheckpointSaver(
                initial, architecture, data, resolved, directory, reporter, target, precision
            )
            saver.write_split()
        shared_sampler = BatchSampler(initial.checkpoint, data, resolved)  # equal in all processes
        if resolved.tuning == "head":
            if saver:
                for _ in fit_new_class_rows(
                    module, shared_sampler, initial, resolved, progress, start_time
                ):
                    report_progress(progress)
                trained = {name: x.detach().cpu() for name, x in module.trained.items()}
                saver.validate_and_save(trained, progress)
                report_progress(progress)
        else:
            if state:
                warn(f"Resuming at step {progress.step:,}.")
            elif resolved.fitted_head and initial.base and initial.new_outputs:
                warm_start_class_head(module, shared_sampler, len(data))
            updater = WeightUpdater(module.trained, initial, resolved, dtype)
            trainer = Trainer(module, updater, distributed, resolved, dtype)
            if state:
                trainer.load_state(state)
                del state
            sampler = BatchSampler(
                initial.checkpoint, data, resolved, distributed.rank, distributed.world_size
            )
            loop = TrainingLoop(
                trainer, sampler, distributed, resolved, saver, progress, start_time
            )
            loop.run_steps(warn, report_progress)
            trained = updater.copy_averaged_weights()
        if saver:
            saver.save_last(trained, progress)
            directory.write_result(progress)
            _warn_about_result(progress, directory, warn)
        progress = distributed.broadcast_object(progress)
        return _create_run(directory, progress, is_main, not data.held_out)


def _list_paths(datasets: Sequence[Dataset]) -> list[str]:
    return [str(dataset.path) for dataset in datasets]


def _start_or_resume(
    directory: RunDirectory,
    inputs: dict[str, Any],
    requested: Recipe,
    resolved: Recipe,
    initial: InitialModel,
    data_fingerprint: str,
) -> Recipe:
    """A resumed run keeps the defaults that were chosen for it, whatever the machine is now."""
    source = initial.base or initial.checkpoint
    excluded = () if initial.base else initial.new_tensor_names
    tensors = {name: x for name, x in source.tensors.items() if name not in excluded}
    # Defaults are omitted, so that a run still resumes in a version that has other ones.
    defaults = asdict(Recipe())
    settings = {name: x for name, x in asdict(requested).items() if x != defaults[name]}
    family, stored = source.architecture.family, directory.read_settings()
    if stored is None:
        identity = {"data": data_fingerprint, "model": f"{family} {compute_fingerprint(tensors)}"}
        directory.write_settings(inputs=inputs, asked=identity | settings, recipe=asdict(resolved))
        return resolved

    previous = stored["recipe"] | stored["asked"]
    stored_family, _, fingerprint = previous["model"].partition(" ")
    current = {name: x for name, x in defaults.items() if name in stored["asked"]} | settings
    differences = [
        f"{name} was {previous.get(name)!r} and is now {value!r}"
        for name, value in json.loads(json.dumps(current)).items()
        if value != previous.get(name)
    ]
    if stored_family != family or not matches_fingerprint(tensors, fingerprint):
        differences.insert(0, "the model differs")
    if previous["data"] != data_fingerprint and not differences:
        differences.append("the data has changed")
    if differences:
        raise TrainingError(
            f"{directory.path} contains a run with other settings: {differences[0]}. Repeat its "
            "command to resume it, or choose another directory."
        )
    return replace(Recipe(keep_classes=False), **stored["recipe"])


def _warn_about_result(
    progress: Progress, directory: RunDirectory, warn: Callable[[str], object]
) -> None:
    assert progress.best is not None
    if not progress.best["step"]:
        warn(
            f"Training did not beat the starting weights on validation, so {directory.model} has "
            f"those. The last weights are in {directory.last}."
        )
    if progress.best["threshold"] is None and "accuracy" not in progress.best["figures"]:
        warn(
            f"The model keeps its previous threshold: fitting one needs {MIN_THRESHOLD_MATCHES} "
            "detected objects in held-out images. `deixis evaluate` on more images suggests one."
        )
    rows = progress.best.get("classes", {})
    if missed := [name for name, row in rows.items() if not row["recall"]]:
        warn(f"At the saved thresholds, validation finds no object of {format_names(missed)}.")


def _create_run(
    directory: RunDirectory, progress: Progress, is_main: bool, uses_training_images: bool
) -> Run:
    best = progress.best
    assert best is not None
    last_model = directory.last if directory.last.exists() or not is_main else None
    return Run(
        directory.model,
        best["figures"],
        progress,
        is_main,
        last_model,
        best.get("classes", {}),
        not best["step"],
        uses_training_images,
    )
