"""deixis beside transformers, ONNX Runtime and OpenVINO, turn about in one run.

    pip install ".[benchmark]"
    python -m benchmarks.detection [--only detr] [--skip compiled] [--rounds 5]
    python -m benchmarks.detection --every-model
    python -m benchmarks.detection --device cuda

A turn is one 800×1333 photo, from normalised pixels to logits and boxes. Each contender has its own
process, so that its peak memory is its own. Speed does not depend on what weights have learned,
so models other than detr-r50 get the conformance cases' synthetic ones.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.measuring import EXAMPLE, LABELS, hardware, peak_gigabytes

TINY = "hf-grounding-dino-tiny"
BEST_BOXES = 5

_run = _pixels = None  # in a contender's process


def start_deixis(source, precision):
    import torch

    import deixis

    model = deixis.load(source, device="cpu", precision=precision)
    engine, labels = model._engine, LABELS[: 1 if "mdetr" in str(source) else None]
    text = None if model.classes else engine.encode_labels(tuple(labels))[0][1]

    def run(pixels):
        with engine.enter_inference():
            last = engine.decode(engine.steps.encode_image(torch.from_numpy(pixels)), text).last
        return last.logits.numpy(), last.boxes.numpy()

    return run


def get_ready(start, *arguments):
    """Returns the outputs of a first, untimed turn."""
    global _run, _pixels
    rgb = np.asarray(Image.open(EXAMPLE).resize(peers.SHAPE[::-1]), np.float32) / 255
    rgb = ((rgb - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)
    _pixels = rgb.transpose(2, 0, 1)[None]
    if start is not start_deixis:  # each gets the layout that its own preprocessing gives
        _pixels = np.ascontiguousarray(_pixels)
    _run = start(*arguments)
    return tuple(_run(_pixels))


def take_turn():
    start = time.perf_counter()
    _run(_pixels)
    return time.perf_counter() - start


def pixels_apart(reference, outputs, closed_set):
    """How far the reference's best boxes are from their nearest match, at the median."""
    logits, boxes = (x[0] for x in reference)
    scores = logits[:, :-1].max(1) - logits[:, -1] if closed_set else logits.max(1)
    best = boxes[np.argsort(-scores)[:BEST_BOXES]]
    apart = np.abs(best[:, None] - outputs[1][0]) * np.tile(peers.SHAPE[::-1], 2)
    return np.median(apart.max(2).min(1))


def race(title, contenders, rounds, compare_boxes=True):
    print(f"\n{title}", flush=True)
    with ExitStack() as stack:
        workers, outputs = {}, {}
        for name, how in contenders.items():
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers[name] = stack.enter_context(pool)
            start = time.perf_counter()
            outputs[name] = pool.submit(get_ready, *how).result()
            print(f"  ({name} ready in {time.perf_counter() - start:.0f} s)", file=sys.stderr)
        times = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(0.05)  # until the last one's threads have stopped spinning
                times[name].append(worker.submit(take_turn).result())
        medians = {name: statistics.median(x) for name, x in times.items()}
        first = next(iter(workers))
        for name, worker in workers.items():
            peer = "OpenVINO, " + ("float32" if name.endswith("float32") else "bfloat16")
            line = f"  {name:36}{medians[name]:7.3f} s{medians[first] / medians[name]:7.2f}x"
            line += f"{medians[peer] / medians[name]:7.2f}x" if peer in medians else " " * 8
            line += f"{worker.submit(peak_gigabytes).result():7.2f} GB"
            if compare_boxes:
                line += f"{pixels_apart(outputs[first], outputs[name], 'detr' in title):8.2f} px"
            print(line, flush=True)


def field(source):
    """Every way that this machine has to run these weights."""
    import torch

    from deixis.backends import x86
    from deixis.backends.devices import choose_precision

    has_bfloat16 = choose_precision("auto", torch.device("cpu")) == "bfloat16"
    floats = ["float32", "bfloat16"][: 1 + has_bfloat16]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        exported = pool.submit(peers.export_onnx, source).result()
    ours = floats + ["int8"] * x86.supports(torch.int8)
    return {
        **{f"transformers, {p}": (peers.start_transformers, source, p) for p in floats},
        f"transformers compiled, {floats[-1]}": (
            peers.start_transformers,
            source,
            floats[-1],
            True,
        ),
        "ONNX Runtime, float32": (peers.start_onnxruntime, exported),
        **{f"OpenVINO, {p}": (peers.start_openvino, exported, p) for p in floats},
        **{f"deixis, {p}": (start_deixis, source, p) for p in ours},
    }


def main():
    from tests.conformance import files

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument("--skip", default="^$", help="a pattern for contenders to leave out")
    parser.add_argument("--every-model", action="store_true", help="ours against each other")
    options, rest = parser.parse_known_args()
    if options.device == "cuda":
        from benchmarks import gpu

        sys.argv[1:] = rest
        return gpu.main()
    if rest:
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    print(hardware())
    print("Median time; speed against the first row, and against OpenVINO at that width of float;")
    print("peak memory; distance from the first row's best boxes")
    wanted = re.compile(options.only).search
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.every_model:
            names = filter(wanted, files.NAMES)
            ours = {
                n: (start_deixis, files.write_checkpoint(n, scratch / n), "auto") for n in names
            }
            return race("Every model", ours, options.rounds, compare_boxes=False)
        for name in filter(wanted, ("detr-r50", TINY)):
            source = files.write_checkpoint(name, scratch) if name == TINY else peers.DETR
            contenders = {k: v for k, v in field(source).items() if not re.search(options.skip, k)}
            race(name, contenders, options.rounds)


if __name__ == "__main__":
    main()
