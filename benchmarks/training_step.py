"""One training step of Grounding DINO-T, beside transformers': time and peak memory.

    python benchmarks/training_step.py [--device cuda] [--batch 4] [--size 800]

Weights are random, every tensor is trained with AdamW, and products are bfloat16. An image has 8
objects and the prompt has 16 tokens. deixis also denoises, clips and averages its weights.
"""

import argparse
import gc
import time
from statistics import median

import torch

from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.networks.architecture import Architecture
from deixis.nn.backbones.swin import SwinConfig
from deixis.nn.text import TextConfig, Tokens
from deixis.training.data.batches import Batch
from deixis.training.data.targets import Targets
from deixis.training.loop.distributed import DistributedContext
from deixis.training.loop.trainer import Trainer
from deixis.training.model.denoising import sample_denoising_noise
from deixis.training.model.initial_model import InitialModel
from deixis.training.model.initialization import initialize_network
from deixis.training.model.training_module import TrainingModule
from deixis.training.optim.optimizer import WeightUpdater
from deixis.training.recipe import Recipe

ARCHITECTURE = Architecture(
    "grounding-dino",
    SwinConfig(),
    TextConfig(),
    queries=900,
    temperature=20,
    backbone_levels=3,
    levels=4,
)
LABELS, OBJECTS = 7, 8
IDS = torch.tensor([[101, *(x for word in range(LABELS) for x in (4937 + word, 1012)), 102]])


def make_batch(images, size):
    generator = torch.Generator().manual_seed(0)
    shape = (images, size, round(size * 1333 / 800), 3)
    pixels = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    boxes = torch.rand(images, OBJECTS, 4, generator=generator) * 0.3 + 0.2
    labels = torch.randint(LABELS, (images, OBJECTS), generator=generator)
    indices = torch.arange(IDS.shape[1]).expand(images, -1)
    choices = indices[0] == 1 + 2 * torch.arange(LABELS)[:, None]
    targets = Targets(boxes, labels >= 0, choices[labels], indices >= 0, labels[:, 0] >= 0)
    blocks = (indices + 1) // 2
    tokens = Tokens(IDS.repeat(images, 1), (indices + 1) % 2, blocks, indices < 0)
    noise = sample_denoising_noise(targets, [choices] * images, 100, 1, generator)
    return Batch(pixels, None, tokens, targets, noise), labels


def ours(tensors, batch, device, **settings):
    checkpoint = Checkpoint("random", ARCHITECTURE, ModelMetadata(0.3), tensors)
    rates = dict.fromkeys(("rate", "backbone_rate", "text_rate"), 1e-6)
    recipe = Recipe(quality_targets=True, **rates, **settings)
    trained = {name: x.clone() for name, x in tensors.items()}
    module = TrainingModule(checkpoint, trained, recipe, device, torch.bfloat16)
    initial = InitialModel(checkpoint, checkpoint, frozenset())
    updater = WeightUpdater(module.trained, initial, recipe, torch.bfloat16)
    trainer = Trainer(module, updater, DistributedContext(device), recipe, torch.bfloat16)
    batch = batch.pin_memory() if device.type == "cuda" else batch

    def step():
        assert trainer.run_step([batch], 0, 0.5)

    return step


def theirs(batch, labels, device):
    import transformers

    with device:
        config = transformers.GroundingDinoConfig(auxiliary_loss=True)
        model = transformers.GroundingDinoForObjectDetection(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    batch = batch.to(device)
    pixels = batch.pixels.permute(0, 3, 1, 2).contiguous() / 64 - 2
    pairs = zip(labels.to(device), batch.targets.boxes, strict=True)
    expected = [{"class_labels": own, "boxes": boxes} for own, boxes in pairs]
    ids = batch.tokens.ids

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(pixels, ids, attention_mask=torch.ones_like(ids), labels=expected).loss
        loss.backward()
        optimizer.step()

    return step


def measure(name, make, device, repeats):
    is_cuda = device.type == "cuda"
    gc.collect()
    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step, times = make(), []
    for _ in range((3 if is_cuda else 1) + repeats):
        started = time.perf_counter()
        step()
        if is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:6.1f} GB" if is_cuda else ""
    print(f"{name:32} {median(times[-repeats:]) * 1e3:8.0f} ms {memory}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=800)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    device = torch.device(given.device)
    batch, labels = make_batch(given.batch, given.size)
    tensors = dict(initialize_network(ARCHITECTURE, 0).state_dict())
    variants = {"deixis": {}}
    if device.type == "cuda":
        print(torch.cuda.get_device_name(device))
        variants["deixis, cuda_graphs"] = {"cuda_graphs": True}
        variants["deixis, recompute"] = {"recompute": True}
    for name, settings in variants.items():
        measure(name, lambda x=settings: ours(tensors, batch, device, **x), device, given.repeats)
    measure("transformers", lambda: theirs(batch, labels, device), device, given.repeats)


if __name__ == "__main__":
    main()
