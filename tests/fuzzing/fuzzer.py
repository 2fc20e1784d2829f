"""Mutation fuzzer for the dataset and predictions readers.

    python -m tests.fuzzing.fuzzer [READER...] [--seconds 600 | --count 100] [--seed 0]

Every input must give a valid result or a DeixisError, within the limits below. An input is
determined by its reader, seed and index: `--start INDEX --count 1 --keep DIRECTORY` writes it out.
The limits use Linux's resource accounting.
"""

import argparse
import itertools
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import deixis
from deixis.core.masks import convert_to_rle
from tests.datasets.builders import write_file
from tests.fuzzing.mutations import mutate_files
from tests.fuzzing.seeds import DATASET_SEEDS, PREDICTION_SEEDS

MAX_CPU_SECONDS = 5  # per input
MAX_MEMORY_BYTES = 2**30  # of new address space per input
READERS = [*DATASET_SEEDS, *PREDICTION_SEEDS]


class CpuTimeout(BaseException):
    """Not an Exception, so that no reader can catch it."""


def raise_timeout(*_):
    raise CpuTimeout(f"over {MAX_CPU_SECONDS} s of CPU time")


@contextmanager
def enforce_limits():
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_AS: address_space + MAX_MEMORY_BYTES,
        # Kills the process if native code never returns to the signal handler.
        resource.RLIMIT_CPU: math.ceil(time.process_time()) + 4 * MAX_CPU_SECONDS,
    }
    previous = {name: resource.getrlimit(name) for name in limits}
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, previous[name][1]))
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        for name, limit in previous.items():
            resource.setrlimit(name, limit)


def confine_directory_listings(root):
    """A mutated path may name any directory; those outside `root` must appear unreadable."""

    def reject_listing(event, arguments):
        path = arguments[0] if event == "os.scandir" else None
        if isinstance(path, str | Path) and not f"{os.path.normpath(path)}/".startswith(f"{root}/"):
            raise PermissionError(f"{path} is outside {root}")

    sys.addaudithook(reject_listing)


def encode_files(files):
    return {
        path: data
        if isinstance(data, bytes)
        else (data if isinstance(data, str) else json.dumps(data)).encode()
        for path, data in files.items()
    }


def write_files(directory, files):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for path, data in files.items():
        write_file(directory / path, data)
    return directory


def validate_dataset(dataset):
    for sample in dataset:
        detections = sample.detections
        class_count = len(dataset.categories if sample.caption is None else sample.phrases)
        assert all(0 <= label_id < class_count for label_id in detections.label_ids)
        assert np.isfinite(detections.boxes).all() and np.isfinite(detections.columns["area"]).all()
        assert (detections.boxes[:, 2:] >= detections.boxes[:, :2]).all()
        assert all(isinstance(text, str) for text in (*detections.labels, sample.name))
        for mask in map(convert_to_rle, detections.regions or []):
            assert (mask.width, mask.height) == detections.image_size


class Target:
    """The seeds of one reader. Each must be accepted before it is mutated."""

    def __init__(self, reader, directory):
        # Nested, so that mutated relative paths stay inside the temporary directory.
        self.reader, self.directory = reader, directory / "a/b/c/input"
        self.seeds = [(None, encode_files(files)) for files in DATASET_SEEDS.get(reader, [])]
        for index, (dataset_files, files) in enumerate(PREDICTION_SEEDS.get(reader, [])):
            dataset = deixis.open_dataset(write_files(directory / str(index), dataset_files))
            self.seeds.append((dataset, encode_files(files)))
        for dataset, files in self.seeds:
            self.read_input(
                dataset, write_files(self.directory, files) / self.get_entry(dataset, files)
            )

    def get_entry(self, dataset, files):
        return "" if dataset is None else next(iter(files))

    def read_input(self, dataset, path, **options):
        if dataset is None:
            validate_dataset(deixis.open_dataset(path, **options))
        else:
            deixis.evaluate(dataset, predictions=path)

    def run_input(self, rng):
        """Return whether the input was accepted. Raise if the reader misbehaves."""
        dataset, seed_files = rng.choice(self.seeds)
        annotations = [path for path in seed_files if not path.endswith(".jpg")]
        files = mutate_files(seed_files, list(seed_files) + annotations * 8, rng)
        entry, options = self.get_entry(dataset, seed_files), {}
        if dataset is None:
            entry = rng.choice(["", "", rng.choice(annotations)])
            options = rng.choice([{}, {}, {}, {"format": self.reader}, {"split": "val"}])
        write_files(self.directory, files)
        try:
            with enforce_limits():
                self.read_input(dataset, self.directory / entry, **options)
        except deixis.DeixisError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            return False
        return True


def fuzz_reader(reader, root, arguments):
    wall_start, cpu_start = time.monotonic(), time.process_time()
    input_count, accepted_count, failures = 0, 0, {}
    with tempfile.TemporaryDirectory(dir=root) as directory:
        target = Target(reader, Path(directory))
        deadline = time.monotonic() + arguments.seconds
        for index in itertools.islice(itertools.count(arguments.start), arguments.count):
            if time.monotonic() > deadline:
                break
            input_count += 1
            try:
                accepted_count += target.run_input(
                    random.Random(f"{reader} {arguments.seed} {index}")
                )
            except (Exception, CpuTimeout) as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = ([f for f in frames if "deixis" in Path(f.filename).parts] or frames)[-1]
                location = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                failures.setdefault(location, f"input {index}: {str(error)[:200]}")
        if arguments.keep:
            shutil.copytree(target.directory, arguments.keep)
    return {
        "reader": reader,
        "inputs": input_count,
        "accepted": accepted_count,
        "wall_seconds": round(time.monotonic() - wall_start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "failures": failures,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("readers", nargs="*", choices=READERS, metavar="READER")
    parser.add_argument("--seconds", type=float, default=600, help="wall time per reader")
    parser.add_argument("--count", type=int, help="inputs per reader")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="index of the first input")
    parser.add_argument("--keep", type=Path, help="directory to copy the last input to")
    arguments = parser.parse_args()
    has_failures = False
    with tempfile.TemporaryDirectory() as root:
        confine_directory_listings(root)
        for reader in arguments.readers or READERS:
            result = fuzz_reader(reader, root, arguments)
            print(json.dumps(result), flush=True)
            has_failures |= bool(result["failures"])
    return int(has_failures)


if __name__ == "__main__":
    sys.exit(main())
