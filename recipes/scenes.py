"""Trains the bundled models on generated scenes, and puts them in the package.

    python recipes/scenes.py [MODEL...] [--runs out/scenes]

The same command resumes. Each stage has seeds of its own; 9 and 10 are kept for testing. Some
colour-shape pairs are held out of all training.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import deixis
from deixis.checkpoints.catalogue import BUNDLED_DIRECTORY
from deixis.checkpoints.formats.native_format import write_model_directory
from deixis.core.process import configure_process

MDETR_MIX = {"detect": 150_000, "ground": 600_000, "refer": 1_000_000, "ask": 1_250_000}
QUESTION_MIX = {"detect": 30_000, "ground": 90_000, "refer": 280_000, "ask": 600_000}
# For each model: its family, and each stage's recipe, scenes by task, and first seed.
MODELS = {
    "grounding-dino-scenes": (
        "grounding-dino",
        [("grounding-dino-scenes", {"detect": 100_000, "ground": 80_000}, 11)],
    ),
    "mdetr-scenes": (
        "mdetr",
        [
            ("mdetr-scenes", MDETR_MIX, 1),
            ("mdetr-scenes-masks", MDETR_MIX, 5),
            ("mdetr-scenes-questions", QUESTION_MIX, 21),
            ("mdetr-scenes-longer", QUESTION_MIX, 31),
        ],
    ),
}


def train_stages(name, runs):
    model, stages = MODELS[name]
    for recipe, mix, first_seed in stages:
        datasets = [
            f"scenes:{task}?count={count}&seed={seed}&pairs=seen"
            for seed, (task, count) in enumerate(mix.items(), first_seed)
        ]
        path = Path(__file__).with_name(f"{recipe}.yaml")
        run = deixis.train(datasets, model, runs / recipe, recipe=path)
        print(f"{recipe}: {run.progress.seconds:.0f} s, {run.figures}")
        model = run.model
    return model


def write_float16(name, directory):
    """In float16, which halves the package."""
    checkpoint = deixis.load(directory, "cpu").checkpoint
    tensors = {key: tensor.half() for key, tensor in checkpoint.tensors.items()}
    write_model_directory(replace(checkpoint, tensors=tensors), BUNDLED_DIRECTORY / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--runs", type=Path, default=Path("out/scenes"))
    arguments = parser.parse_args()
    configure_process()
    for name in arguments.models:
        write_float16(name, train_stages(name, arguments.runs))
