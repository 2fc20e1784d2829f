"""Two processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import distributed_worker, small

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("team")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.distributed_worker", directory],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory


@pytest.mark.parametrize("family", distributed_worker.CASES)
def test_distributed_gradients_match_single_process(directory, family):
    alone = distributed_worker.compute_gradients(family)
    for rank in "01":
        shared = torch.load(directory / f"{rank}.pt")[family]
        for name, gradient in alone.items():
            scale = max(1, gradient.abs().max())  # float32 holds a large one to seven digits
            assert (shared[name] - gradient).abs().max() <= 1e-5 * scale, name


def test_distributed_run_handles_empty_images(directory):
    assert all(x.isfinite().all() for x in small.read_weights(directory / "run" / "model").values())
