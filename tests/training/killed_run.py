"""A run whose process dies while it writes a checkpoint: `killed_run.py DIRECTORY WRITE_COUNT`."""

import itertools
import os
import sys

import torch

from tests.training import small

SETTINGS = {"steps": 12, "validations": 4, "dropout": 0.1, "optimizer": "muon"}


def run_training(directory, **options):
    dataset = small.make_scenes(count=10)
    return small.train_network(dataset, "grounding-dino", directory, **SETTINGS, **options)


if __name__ == "__main__":
    save, write_numbers = torch.save, itertools.count(1)

    def save_or_exit(state, file):
        if next(write_numbers) == int(sys.argv[2]):
            file.write(b"truncated")
            os._exit(9)
        save(state, file)

    torch.save = save_or_exit
    run_training(sys.argv[1])
