"""The papers' claims, tested on generated scenes at an equal and small budget.

    python benchmarks/ablations.py parts [--jobs 3]   # Grounding DINO without one of its ideas
    python benchmarks/ablations.py shots              # the bundled one learns a new class, cones

Each figure is for the last weights, on scenes of a seed that nothing trains on.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import deixis
from deixis.core.sample import Category

RECIPE = Path(__file__).parents[1] / "recipes" / "grounding-dino-scenes.yaml"
SEEDS, TEST_SCENES = (0, 1), 200
PARTS = {
    "whole": {},
    "without contrastive denoising": {"denoising": 0},
    "without query selection": {"network": {"without": ["query_selection"]}},
    "without look forward twice": {"network": {"without": ["look_forward_twice"]}},
    "without text cross-attention": {"network": {"without": ["text_cross_attention"]}},
}


def trained(dataset, test, model, **settings):
    with tempfile.TemporaryDirectory() as folder:
        once = {"validations": 1, "validation_samples": TEST_SCENES, "on_note": len}
        run = deixis.train(dataset, model, folder, validation=test, **once, **settings)
    return run.progress.validations[-1]["figures"]


def part(name, seed):
    dataset = f"scenes:detect?count=20000&seed={100 + seed}"
    test = f"scenes:detect?count={TEST_SCENES}&seed=9"
    budget = {"steps": 250, "batch_size": 8, "warm_up": 0.1, "seed": seed}
    return trained(dataset, test, "grounding-dino", recipe=RECIPE, **budget, **PARTS[name])


def cones(count, seed):
    """Scenes in which the cones alone are labelled."""
    dataset = deixis.open_dataset(f"scenes:detect?count={count}&seed={seed}&cone=1")
    samples = []
    for sample in dataset:
        found = sample.detections[[label == "cone" for label in sample.detections.labels]]
        samples.append(replace(sample, detections=replace(found, label_ids=found.label_ids * 0)))
    return replace(dataset, categories=[Category(0, "cone")], samples=samples)


def shots(count, seed):
    test, model = cones(TEST_SCENES, 9), "grounding-dino-scenes"
    if not count:
        return deixis.evaluate(test, model).figures
    return trained(
        cones(200, 200 + seed), test, model, shots=count, steps=100, seed=seed, keep_classes=False
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["parts", "shots"])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    given = parser.parse_args()
    run, rows = (part, PARTS) if given.study == "parts" else (shots, (0, 1, 10, 100))
    print(f"| {given.study} | AP | AP50 |\n| --- | --- | --- |")
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {row: [pool.submit(run, row, seed) for seed in SEEDS] for row in rows}
        for row, runs in started.items():
            columns = ([100 * x.result()[name] for x in runs] for name in ("AP", "AP50"))
            cells = [f"{fmean(x):.1f} ± {(max(x) - min(x)) / 2:.1f}" for x in columns]
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
