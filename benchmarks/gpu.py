"""On a CUDA device: deixis beside transformers, interleaved in one run.

    pip install ".[benchmark]"
    python -m benchmarks.gpu [--photos DIR] [--no-compile]

"One image" and "in batches" time the network from normalised pixels on the GPU to logits and
boxes on the CPU. "From JPEGs" times `detect_each` on a folder. Each contender has its own process,
so that its peak memory is its own, and they all get ready at once. Speed does not depend on what
weights have learned, so they are the conformance cases' synthetic ones and nothing is downloaded
but a tokenizer.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from benchmarks.measuring import EXAMPLE, LABELS, hardware
from benchmarks.peers import SHAPE, load

SIZES = [(640, 480), (1920, 1080), (480, 640), (1024, 683), (800, 800), (1280, 960), (720, 1280)]
MODELS = {"Grounding DINO-T": "hf-grounding-dino-tiny", "DETR-R50": "detr-r50"}
BATCH, ROUNDS, SECONDS_A_TURN = 8, 5, 0.1

_run = _model = None  # in a contender's process


def start_deixis(source, precision, compiled):
    global _run, _model
    import deixis

    _model = deixis.load(source, "cuda", precision, compile=compiled)
    engine = _model._engine
    text = None if _model.classes else engine.encode_labels(tuple(LABELS))[0][1]

    def run(pixels):
        with engine.enter_inference():
            return engine.decode(engine.steps.encode_image(pixels), text).last.boxes

    _run = run
    measure_seconds(1)
    assert precision == "float32" or engine.backend == "triton", "the Triton kernels are disabled"


def start_transformers(source, precision, compiled):
    global _run
    import torch
    import transformers as hf

    if source.is_dir():
        model, text = load(source)
    else:  # transformers does not read the official DETR file, and its defaults are DETR-R50's
        backbone = hf.ResNetConfig(out_features=["stage4"])
        config = hf.DetrConfig(backbone_config=backbone, num_labels=91)
        model, text = hf.DetrForObjectDetection(config).eval(), {}
    model, text = model.cuda(), {name: x.cuda() for name, x in text.items()}
    if compiled:
        model = torch.compile(model, dynamic=False, mode="reduce-overhead")

    def run(pixels):
        prompts = {name: x.repeat(len(pixels), 1) for name, x in text.items()}
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, precision == "bfloat16"):
            outputs = model(pixel_values=pixels, **prompts)
        return outputs.logits.cpu(), outputs.pred_boxes.cpu()

    _run = run
    measure_seconds(1)


def measure_seconds(batch, warmed=set()):  # noqa: B006
    """The median time of a call, over one turn."""
    import torch

    pixels = torch.randn(batch, *SHAPE, 3, device="cuda").permute(0, 3, 1, 2)
    for _ in range(1 if batch in warmed else 4):
        _run(pixels)
    warmed.add(batch)
    times = []
    while sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        _run(pixels)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def get_peak_gigabytes():
    import torch

    return torch.cuda.max_memory_reserved() / 1e9


def measure_throughput(photos):
    """Once through, with every shape new, and then again."""
    labels, rates = None if _model.classes else LABELS, []
    for _ in range(2):
        start = time.perf_counter()
        count = sum(1 for _ in _model.detect_each(photos, labels))
        rates.append(count / (time.perf_counter() - start))
    return rates


def measure_interleaved(workers, batch):
    times = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name, worker in workers.items():
            times[name].append(worker.apply(measure_seconds, [batch]))
    return {name: statistics.median(x) for name, x in times.items()}


def compare_workers(title, workers, photos):
    print(f"\n{title}")
    single = measure_interleaved(workers, 1)
    for name, worker in workers.items():
        ratio, peak = max(single.values()) / single[name], worker.apply(get_peak_gigabytes)
        print(f"  one image   {name:34}{single[name] * 1e3:8.2f} ms{ratio:7.1f}x{peak:7.1f} GB")
    # A second shape would be compiled all over again.
    workers = {name: worker for name, worker in workers.items() if "compiled" not in name}
    batched = measure_interleaved(workers, BATCH)
    for name, worker in workers.items():
        ratio, peak = max(batched.values()) / batched[name], worker.apply(get_peak_gigabytes)
        print(f"  in batches  {name:34}{BATCH / batched[name]:8.0f} /s{ratio:7.1f}x{peak:7.1f} GB")
    if ours := workers.get("deixis, bfloat16"):
        first, again = ours.apply(measure_throughput, [photos])
        peak = ours.apply(get_peak_gigabytes)
        print(f"  from JPEGs  {first:.0f} /s, and {again:.0f} /s the second time, {peak:.1f} GB")


def choose_photos(folder, count, scratch):
    if folder:
        from deixis.media.sources import find_images

        return find_images([folder])[:count]
    photos = [scratch / f"{width}x{height}.jpg" for width, height in SIZES]
    for size, photo in zip(SIZES, photos, strict=True):
        Image.open(EXAMPLE).resize(size).save(photo, quality=90)
    return random.Random(0).choices(photos, k=count)


def main():
    import torch

    from tests.conformance import files

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="a folder; by default one photo at seven sizes")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--no-compile", action="store_true", help="compiling takes minutes")
    parser.add_argument("--patience", type=float, default=1800, help="seconds to get ready in")
    options = parser.parse_args()
    deadline = time.monotonic() + options.patience
    print(f"{torch.cuda.get_device_name()}, {hardware()}")
    print("Median time or rate, ratio to the slowest, peak memory on the GPU")
    settings = [("float32", False), ("bfloat16", False), ("bfloat16", True)]
    starters = {"transformers": start_transformers, "deixis": start_deixis}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scratch, fields = Path(folder), {}
        for title, case in MODELS.items():
            source, fields[title] = files.write_checkpoint(case, scratch / case), []
            for library, start in starters.items():
                for precision, compiled in settings[: 2 if options.no_compile else None]:
                    worker = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
                    ready = worker.apply_async(start, (source, precision, compiled))
                    name = f"{library}, {precision}" + ", compiled" * compiled
                    fields[title].append((name, worker, ready))
        photos = choose_photos(options.photos, options.count, scratch)
        workers = {
            title: wait_for_workers(title, field, deadline) for title, field in fields.items()
        }
        for title in MODELS:
            compare_workers(title, workers[title], photos)
            for worker in workers[title].values():  # the next comparison needs their memory
                worker.terminate()


def wait_for_workers(title, field, deadline):
    workers = {}
    for name, worker, ready in field:
        try:
            ready.get(max(0, deadline - time.monotonic()))
            workers[name] = worker
        except Exception as error:
            print(f"{title}: {name} did not start: {error!r}")
            worker.terminate()
    return workers


if __name__ == "__main__":
    main()
