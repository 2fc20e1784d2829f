"""One of two processes, which meet through a file: `distributed_worker.py FOLDER`."""

import os
import sys
from pathlib import Path

import torch

from tests.training import small

CASES = {
    "detr": ("detect", {"masks": True}),
    "dino": ("detect", {"accumulation": 2}),
    "grounding-dino": ("detect", {}),
    "mdetr": ("ask", {}),
}


def compute_gradients(family):
    """Of a batch in which the first process has only empty images."""
    task, changes = CASES[family]
    settings = small.make_settings(family, denoising=0, **changes)
    if family == "mdetr":  # as published, its alignment loss counts padding tokens
        settings["network"]["alignment_width"] = 0
    dataset = small.make_scenes(task)
    first = small.assemble_trainer([dataset], family, **settings)[1].get_image_names(0)[:2]
    dataset = small.remove_labels(
        dataset, {row for row, x in enumerate(dataset) if x.name in first}
    )
    trainer, sampler, _ = small.assemble_trainer([dataset], family, **settings)
    trainer.compute_gradients(sampler[0].batches)
    return small.get_gradients(trainer)


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    meeting = (directory / "meeting").as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    torch.save({family: compute_gradients(family) for family in CASES}, directory / f"{rank}.pt")
    half_empty = small.remove_labels(small.make_scenes(count=6), {0, 2, 4})
    small.train_network(
        half_empty, "grounding-dino", directory / "run", steps=12, batch_size=2, validations=2
    )
