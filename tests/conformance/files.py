"""Checkpoint files in the published layouts, built from the conformance cases."""

import argparse
import json
import shutil
from pathlib import Path, PosixPath

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from tests.conformance.cases import synth

CASES = Path(__file__).parent / "cases"
NAMES = sorted(path.parent.name for path in CASES.glob("*/case.json"))


def read_description(name):
    return json.loads((CASES / name / "case.json").read_text("utf-8"))


def create_state_dict(name):
    case = read_description(name)
    arrays = synth.tensors(CASES / name / case["manifest"], case["seed"])
    check = case["weights_check"]
    np.testing.assert_allclose(arrays[check["key"]].ravel()[:3], check["first_values"])
    shared = {id(array): torch.from_numpy(array) for array in arrays.values()}
    return {key: shared[id(array)] for key, array in arrays.items()}


def write_checkpoint(name, folder):
    """Write the case's checkpoint into `folder`, and return what a user would pass to `load`."""
    checkpoint = read_description(name)["checkpoint"]
    folder.mkdir(parents=True, exist_ok=True)
    path, tensors = folder / checkpoint["file"], create_state_dict(name)
    if checkpoint["format"] == "safetensors":
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
        for file in checkpoint["beside_it"]:
            shutil.copy(CASES / name / file, folder)
        return folder
    training = {
        "optimizer": {"state": {}, "param_groups": [{"lr": 1e-4}]},
        "lr_scheduler": {"last_epoch": 11},
        "epoch": 11,
        "args": argparse.Namespace(dilation=False, nheads=8, output_dir=PosixPath("runs")),
    }
    content = {key: training[key] for key in checkpoint["other_top_level_keys"]}
    torch.save(content | dict.fromkeys(checkpoint["weights_under"], tensors), path)
    return path


def read_pixels(name):
    rgb = np.asarray(Image.open(CASES / name / "input.png").convert("RGB")) / 255
    normalised = (rgb - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)
