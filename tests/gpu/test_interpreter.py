"""The Triton kernels' logic, on any machine: interpreted on the CPU, and compiled on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from deixis.backends.triton_launch import has_triton

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["interpreter", "cuda"])
def test_triton_kernels_match_torch(mode):
    if mode == "cuda" and not (torch.cuda.is_available() and has_triton(torch.device("cuda"))):
        pytest.skip("no CUDA device that Triton runs on")
    environment = os.environ | ({"TRITON_INTERPRET": "1"} if mode == "interpreter" else {})
    checks = Path(__file__).with_name("interpreted.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", checks]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
