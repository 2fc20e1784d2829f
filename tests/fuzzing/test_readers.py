"""A short, seeded run of the fuzzer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from deixis.datasets.loader import READERS
from tests.fuzzing.seeds import DATASET_SEEDS, PREDICTION_SEEDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")


def test_every_dataset_reader_has_seeds():
    assert DATASET_SEEDS.keys() == READERS.keys()


def run_fuzzer(*arguments):
    """Use a subprocess, because the limits apply to a whole process."""
    command = [sys.executable, "-m", "tests.fuzzing.fuzzer", *arguments]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_corrupt_png_chunk_length_stays_within_the_memory_limit():
    [result] = run_fuzzer("panoptic", "--seed", "2", "--start", "4394", "--count", "1")
    assert (result["inputs"], result["failures"]) == (1, {})


@pytest.mark.parametrize("seeds", [DATASET_SEEDS, PREDICTION_SEEDS], ids=["dataset", "predictions"])
def test_mutated_inputs_give_a_result_or_a_deixis_error(seeds):
    results = run_fuzzer("--count", "60", *seeds)
    assert [result["reader"] for result in results] == list(seeds)
    assert all(0 < result["accepted"] < result["inputs"] for result in results)
