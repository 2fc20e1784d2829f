"""`deixis label` on long jobs.

    python -m benchmarks.labelling speed PHOTOS [-m MODEL] [--count 50]
    python -m benchmarks.labelling memory -m MODEL [--format coco]
    python -m benchmarks.labelling video -m MODEL [--stride 5]
    python -m benchmarks.labelling resume -m MODEL [--count 1000000]

All but the first make their own input, and need a small model.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import deixis
from deixis.core.process import configure_process
from deixis.media.sources import find_images
from deixis.media.video import VideoWriter
from deixis.predict.options import DetectOptions
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from deixis.workflows.labelling.journal import open_journal
from deixis.workflows.labelling.source_files import get_file_signature

EXAMPLE = Path(__file__).parents[1] / "examples" / "coffee.jpg"


def measure_speed(arguments, scratch):
    """Interleaves the full job, its output included, and the network on ready tensors."""
    configure_process()
    model, paths = (
        deixis.load(arguments.model),
        find_images([arguments.photos])[: arguments.count or 50],
    )
    card, engine = model.checkpoint.card, model._engine
    tensors = [
        normalize_pixels([preprocess_image(path, model.size)], card).clone() for path in paths
    ]
    text = (
        model.create_pipeline(DetectOptions.parse(arguments.labels, masks=False))
        .search.passes[0]
        .text
    )

    def run_network():
        with engine.enter_inference():
            for pixels in tensors:
                engine.network.decode(engine.network.encode_image(pixels), text)

    def run_job():
        deixis.label(paths, arguments.labels, tempfile.mkdtemp(dir=scratch), model=model)

    run_network()
    for _ in range(2):
        total, network = _measure_seconds(run_job), _measure_seconds(run_network)
        rates = f"label {len(paths) / total:.2f}, network {len(paths) / network:.2f} images/s"
        print(f"{rates}: {network / total:.0%}", flush=True)


def measure_memory(arguments, scratch):
    for count in (1_000, 10_000):
        _print_peak(f"{count:,} images", arguments, _create_photos(scratch / str(count), count))


def measure_video(arguments, scratch):
    photo = Image.open(EXAMPLE).resize((320, 240))
    for minutes in (1, 10):
        path = scratch / f"{minutes}.mp4"
        with VideoWriter(path, 10) as writer:
            for index in range(minutes * 600):
                writer.add(Image.fromarray(np.roll(photo, index, axis=1)), index / 10)
        _print_peak(f"{minutes} minutes", arguments, path, "--stride", str(arguments.stride))


def measure_resume(arguments, scratch):
    """From the start of a new process to its first label, with all other files in the journal."""
    count = arguments.count or 1_000_000
    photos, out = _create_photos(scratch / "photos", 1), scratch / "out"
    deixis.label(photos, arguments.labels, out, model=arguments.model)
    _create_photos(photos, count + 20)
    with open_journal(out) as journal, journal.transaction():
        for number in range(1, count):
            name, source_id = f"{number}.jpg", number + 1
            path_row = (name.encode(), get_file_signature(photos / name), source_id)
            journal.execute("INSERT INTO paths VALUES (?, ?, ?)", *path_row)
            journal.execute("INSERT INTO sources (id, done) VALUES (?, 1)", source_id)
            journal.execute(
                "INSERT INTO images (source_id, frame, uncertainty, labels) "
                "SELECT ?, frame, uncertainty, labels FROM images WHERE id = 1",
                source_id,
            )
    job = (
        "import os, sys, deixis; _, photos, labels, out, model, count = sys.argv\n"
        "deixis.label(photos, labels or None, out, model=model,"
        " on_progress=lambda done, total: done > int(count) and os._exit(0))"
    )
    command = [
        sys.executable,
        "-c",
        job,
        photos,
        arguments.labels or "",
        out,
        arguments.model,
        str(count),
    ]
    start = time.perf_counter()
    peak = _measure_peak_megabytes(command)
    print(f"{count:,} entries: first label after {time.perf_counter() - start:.1f} s, {peak} MB")


def _measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _create_photos(directory, count):
    """Hard links to a small photo, of which a file may have some thousands."""
    directory.mkdir(exist_ok=True)
    Image.open(EXAMPLE).resize((192, 128)).save(photo := io.BytesIO(), "JPEG")
    for number in range(count):
        with suppress(FileExistsError):
            if number % 1000:
                os.link(f"{directory}/{number - number % 1000}.jpg", f"{directory}/{number}.jpg")
            else:
                with (directory / f"{number}.jpg").open("xb") as file:
                    file.write(photo.getvalue())
    return directory


def _print_peak(title, arguments, source, *extra_options):
    options = [
        "-m",
        arguments.model,
        "--format",
        arguments.format,
        "-o",
        f"{source}-labels",
        *extra_options,
    ]
    options += ["-l", arguments.labels] if arguments.labels else []
    peak = _measure_peak_megabytes([sys.executable, "-m", "deixis", "label", source, *options])
    print(f"{title}: {peak} MB", flush=True)


def _measure_peak_megabytes(command):
    """Read while it runs, since the system's own count starts at the parent's size."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        with suppress(IndexError):
            peak = int(status.split("VmHWM:")[1].split()[0]) // 1000
        time.sleep(0.05)
    assert process.returncode == 0
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory", "video", "resume"])
    parser.add_argument("photos", nargs="?")
    parser.add_argument("-m", "--model", default="detr-r50")
    parser.add_argument("-l", "--labels")
    parser.add_argument("--count", type=int)
    parser.add_argument("--format", default="coco")
    parser.add_argument("--stride", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[f"measure_{arguments.measure}"](arguments, Path(scratch))


if __name__ == "__main__":
    main()
