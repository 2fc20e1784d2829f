"""Runs that take a second or two: a few generated scenes, and networks to match."""

from dataclasses import replace

import torch

import deixis
from deixis.training.data.batch_sampler import BatchSampler
from deixis.training.data.sources import gather
from deixis.training.loop.distributed import DistributedContext
from deixis.training.loop.trainer import Trainer
from deixis.training.model.trainable_parameters import create_trainable_tensors
from deixis.training.model.training_module import TrainingModule
from deixis.training.optim.optimizer import WeightUpdater
from deixis.training.preparation import prepare_training
from deixis.training.recipe import Recipe

FAMILIES = ("detr", "dino", "mdetr", "grounding-dino")


def make_scenes(task="detect", count=4, seed=0):
    return deixis.open_dataset(f"scenes:{task}?count={count}&seed={seed}").materialize_samples()


def remove_labels(dataset, rows):
    samples = [
        replace(sample, detections=sample.detections[:0]) if row in rows else sample
        for row, sample in enumerate(dataset)
    ]
    return replace(dataset, samples=samples)


def make_settings(family, **overrides):
    network = {"width": 64, "heads": 4, "hidden": 96, "encoder_layers": 1, "decoder_layers": 2}
    network |= {"queries": 12, "backbone": {"width": 8}}
    settings = {"backbone": "untrained", "network": network, "size": 72, "validations": 1}
    if family in ("detr", "mdetr"):
        network |= {"adds_positions": True, "backbone": {"width": 8, "dilated": True}}
    if family in ("mdetr", "grounding-dino"):
        network["text"] = {"width": 32, "layers": 1, "heads": 2, "hidden": 32}
        settings["text_encoder"] = "untrained"
    return settings | {"denoising": 8} | overrides


def train_network(datasets, family, directory, **overrides):
    settings = make_settings(family, **overrides)
    return deixis.train(datasets, family, directory, device="cpu", precision="float32", **settings)


def assemble_trainer(datasets, model, dtype=torch.float32, device="cpu", **settings):
    """The parts of a run, without its loop."""
    recipe, distributed = (
        Recipe().apply_settings(settings),
        DistributedContext(torch.device(device)),
    )
    data = gather(datasets, [], recipe, {}, print)
    setup = prepare_training(
        str(model), None, data, recipe, distributed.device, distributed.world_size, print
    )
    initial, recipe = setup.initial, setup.recipe
    data = setup.probe_base_model(distributed.device, "float32", print).data
    trained = create_trainable_tensors(initial, data, recipe)
    module = TrainingModule(initial.checkpoint, trained, recipe, distributed.device, dtype)
    updater = WeightUpdater(module.trained, initial, recipe, dtype)
    sampler = BatchSampler(
        initial.checkpoint, data, recipe, distributed.rank, distributed.world_size
    )
    return Trainer(module, updater, distributed, recipe, dtype), sampler, initial.checkpoint


def get_gradients(trainer):
    return {name: x.grad for name, x in trainer.module.trained.items() if x.requires_grad}


def read_weights(directory):
    return deixis.load(directory, "cpu", "float32").checkpoint.tensors


def assert_equal_weights(a, b):
    assert a.keys() == b.keys()
    assert [name for name in a if not torch.equal(a[name], b[name])] == []
