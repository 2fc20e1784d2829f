"""The finished features, small and large, through the command line and through Python.

    pip install ".[benchmark]"
    python -m benchmarks.features [--photo FILE] [--dataset DIR] [--only PATTERN] [--repeats 3]

A command is timed as a fresh process. Everything runs once untimed, so that weights and kernels
are cached. The longest cases are then timed once.
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

import deixis
from benchmarks.measuring import EXAMPLE, LABELS, hardware
from benchmarks.peers import DETR
from deixis.checkpoints.coco_classes import THINGS
from tests.conformance import files

SHORTEST_TRANSFORMERS = f"""
import sys
from transformers import pipeline
print(pipeline("object-detection", "{DETR}")(sys.argv[1]))
"""
LONG_SECONDS = 15
STREAM = 32
MASKS = 10  # synthetic scores say nothing about how many masks a photo would need


def many_labels(count):
    """COCO's names, then with words before them: about as many tokens each as LVIS's names."""
    words = "red green blue white black small large old new wooden metal round flat tall wet"
    kinds = itertools.product(["", *words.split()], THINGS.values())
    return [f"{word} {name}".strip() for word, name in itertools.islice(kinds, count)]


def large_photo(photo, folder):
    """24 megapixels, with a sensor's noise, which is what makes a JPEG slow to decode."""
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((6000, 4000)), np.int16)
    noise = np.random.default_rng(0).integers(-4, 5, (4000, 6000, 1), np.int16)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(
        folder / "24.jpg", quality=92
    )
    return folder / "24.jpg"


def python(*arguments):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def cases(photo, dataset, scratch):
    """Each name, and a function that prepares the call to time."""
    command = partial(python, "-m", "deixis")
    large = cache(partial(large_photo, photo, scratch))
    source = cache(lambda name: files.write_checkpoint(name, scratch / name))
    model = cache(lambda name: deixis.load(name if name == "detr-r50" else source(name), "cpu"))
    detr, tiny = partial(model, "detr-r50"), "hf-grounding-dino-tiny"

    def detect(count):
        return partial(model(tiny).detect, photo, many_labels(count))

    def second_prompt():
        return partial(model(tiny).detect, model(tiny).encode(photo), LABELS)

    def stream(name, labels, size, batch):
        loaded, photos = deixis.load(name, "cpu"), [photo] * STREAM
        return lambda: list(loaded.detect_each(photos, labels, size=size, batch_size=batch))

    def with_masks(image):
        panoptic = model("detr-r50-panoptic")
        scores = panoptic.detect(image, threshold=0, masks=False).scores
        return partial(panoptic.detect, image, threshold=float(scores[MASKS - 1]))

    def drawing(detect, image):
        return partial(detect().draw, image)

    yield "deixis --help", lambda: command("--help")
    yield "transformers' pipeline, DETR", lambda: python("-c", SHORTEST_TRANSFORMERS, photo)
    yield "deixis detect, DETR", lambda: command("detect", photo)
    yield "deixis detect -o, DETR, 24 MP", lambda: command("detect", large(), "-o", scratch / "out")
    prompt = ("-l", ",".join(LABELS))
    yield (
        "deixis detect, Grounding DINO",
        lambda: command("detect", photo, "-m", source(tiny), *prompt),
    )
    if dataset:
        yield "deixis evaluate, DETR", lambda: command("evaluate", dataset, "-m", "detr-r50")
    yield "import deixis", lambda: python("-c", "import deixis")
    yield "import torch", lambda: python("-c", "import torch")
    yield "load, DETR", lambda: partial(deixis.load, "detr-r50", "cpu")
    yield "load, Grounding DINO", lambda: partial(deixis.load, source(tiny), "cpu")
    yield "detect, DETR", lambda: partial(detr().detect, photo)
    yield "detect, DETR, 24 MP", lambda: partial(detr().detect, large())
    for count in (1, 80, 1203):
        yield f"detect, Grounding DINO, labels: {count:,}", partial(detect, count)
    yield "detect, Grounding DINO, encoded image", second_prompt
    for name, labels, size in (
        ("detr-r50", None, 384),
        ("grounding-dino-scenes", ["red cube"], None),
    ):
        for batch in (1, 4):
            each = partial(stream, name, labels, size, batch)
            yield f"{STREAM} images, {name}, batches of {batch}", each
    for size, image in (("", lambda: photo), (", 24 MP", large)):
        yield f"detect {MASKS} masks{size}", lambda image=image: with_masks(image())
        yield f"draw boxes{size}", lambda x=image: drawing(partial(detr().detect, x()), x())
        yield f"draw {MASKS} masks{size}", lambda x=image: drawing(with_masks(x()), x())


def seconds_for(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photo", default=EXAMPLE)
    parser.add_argument("--dataset", help="a labelled dataset to evaluate on")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare in cases(options.photo, options.dataset, Path(folder)):
            if re.search(options.only, name):
                call = prepare()
                repeats = options.repeats if seconds_for(call) < LONG_SECONDS else 1
                times = [seconds_for(call) for _ in range(repeats)]
                print(f"  {name:48}{statistics.median(times):8.3f} s", flush=True)


if __name__ == "__main__":
    main()
