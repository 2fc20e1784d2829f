"""The Grounding DINO-T exports of deixis and of transformers, interleaved in each runtime.

    python -m benchmarks.export [--model HUB_ID_OR_DIRECTORY] [--runtime openvino] [--rounds 5]

Each run is one 800×1333 image in float32. All graphs embed the same 16-token prompt. That of
transformers has a fixed shape; deixis is timed with a dynamic shape and with that fixed one.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import deixis
from benchmarks import peers
from benchmarks.measuring import LABELS, hardware

SESSION_FACTORIES = {
    "onnxruntime": peers.start_onnxruntime,
    "openvino": lambda path: peers.start_openvino(path, "float32"),
}


def export_graphs(source, directory):
    graphs = {"transformers": peers.export_onnx(source)}
    for name, size in (("deixis, any size", None), ("deixis, fixed size", peers.SHAPE[::-1])):
        graphs[name] = (
            deixis.export(source, directory / name, LABELS, size=size).folder / "model.onnx"
        )
    return graphs


def compare_run_times(graphs, runtime, rounds):
    pixels = np.random.default_rng(0).standard_normal((1, 3, *peers.SHAPE), np.float32)
    runs = {name: SESSION_FACTORIES[runtime](path) for name, path in graphs.items()}
    seconds = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run(pixels)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(durations[1:]) for name, durations in seconds.items()}
    for name, median in medians.items():
        speed, size = medians["transformers"] / median, graphs[name].stat().st_size / 1e6
        print(f"{runtime:12} {name:20} {median:5.2f} s {speed:5.2f}x {size:4.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="IDEA-Research/grounding-dino-tiny")
    parser.add_argument("--runtime", choices=SESSION_FACTORIES, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as directory:
        graphs = export_graphs(arguments.model, Path(directory))
        for runtime in arguments.runtime or SESSION_FACTORIES:
            compare_run_times(graphs, runtime, arguments.rounds)


if __name__ == "__main__":
    main()
