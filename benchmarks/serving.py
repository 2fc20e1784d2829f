"""Many clients against `deixis serve`, beside `detect_each` on the same photos.

python -m benchmarks.serving --photos FOLDER
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, takewhile
from pathlib import Path

import httpx
import numpy as np
import psutil
from scipy.optimize import linear_sum_assignment

import deixis
from deixis.core.process import configure_process
from deixis.media.sources import find_images


def is_same(a, b, score, pixels):
    """Whether two replies hold matched boxes, labels and scores, within these tolerances."""
    a, b = a["detections"], b["detections"]
    if len(a) != len(b) or not a:
        return a == b
    fails = np.array(
        [
            [
                x["label"] != y["label"]
                or abs(x["score"] - y["score"]) > score
                or np.abs(np.subtract(x["box"], y["box"])).max() > pixels
                for y in b
            ]
            for x in a
        ]
    )
    return not fails[linear_sum_assignment(fails)].any()


def library_rate(model, photos, labels, seconds):
    """Photos a second, over whole rounds."""
    start = time.perf_counter()
    rounds = takewhile(lambda _: time.perf_counter() - start < seconds, count())
    done = sum(1 for _ in model.detect_each((x for _ in rounds for x in photos), labels))
    return done / (time.perf_counter() - start)


def load_test(port, process, photos, labels, clients, seconds):
    """Each reply as (photo, status, body), the seconds taken, health's delays, and memory."""
    fields = {"labels": labels} if labels else {}
    forms = [httpx.Request("POST", "/", files={"image": x}, data=fields) for x in photos]
    # Encoded once and sent plainly, since the clients share the server's cores.
    bodies = [(form.read(), {"Content-Type": form.headers["Content-Type"]}) for form in forms]
    turns, delays, memory, ended = cycle(range(len(photos))), [], [], threading.Event()

    def send(connection, index):
        connection.request("POST", "/v1/detect", *bodies[index])
        reply = connection.getresponse()
        return index, reply.status, reply.read()

    def client(_):
        connection, replies = http.client.HTTPConnection("127.0.0.1", port), []
        while time.perf_counter() - start < seconds:
            replies.append(send(connection, next(turns)))
        return replies

    def watch():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        while not ended.wait(0.25):
            asked = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            delays.append(time.perf_counter() - asked)
            memory.append(psutil.Process(process.pid).memory_info().rss / 1e9)

    for index in range(len(photos)):  # the first photo of each shape builds kernels
        send(http.client.HTTPConnection("127.0.0.1", port), index)
    with ThreadPoolExecutor(clients + 1) as pool:
        watching, start = pool.submit(watch), time.perf_counter()
        try:
            replies = [reply for part in pool.map(client, range(clients)) for reply in part]
        finally:
            ended.set()
        elapsed = time.perf_counter() - start
        watching.result()
    return replies, elapsed, delays, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", required=True, help="a folder")
    parser.add_argument("--count", type=int, default=8, help="of photos")
    parser.add_argument("--model", default="detr-r50")
    parser.add_argument("--labels")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    photos = [Path(x).read_bytes() for x in find_images([given.photos])[: given.count]]

    command = [sys.executable, "-m", "deixis", "serve", "-m", given.model, "--port", "0"]
    command += ["--precision", given.precision]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            configure_process()  # as the server does, so that only serving is compared
            model = deixis.load(given.model, precision=given.precision)
            serial = [model.detect(photo, given.labels).to_dict() for photo in photos]
            ready = (re.search(r"http://[\d.]+:(\d+)", line) for line in process.stderr)
            port = int(next(filter(None, ready))[1])
            before = library_rate(model, photos, given.labels, given.seconds / 6)
            replies, elapsed, delays, memory = load_test(
                port, process, photos, given.labels, given.clients, given.seconds
            )
            after = library_rate(model, photos, given.labels, given.seconds / 6)
        finally:
            process.terminate()

    accepted = [(json.loads(body), serial[i]) for i, status, body in replies if status == 200]
    rounding = (1e-4, 0.05) if model.precision == "float32" else (0.02, 1)
    rate, library = len(accepted) / elapsed, (before + after) / 2
    print(f"{model!r}: {len(accepted)} of {len(replies)} requests accepted in {elapsed:.0f} s")
    print(f"Identical to the serial result: {sum(is_same(*x, 0, 0) for x in accepted)}")
    print(f"The same within {rounding}: {sum(is_same(*x, *rounding) for x in accepted)}")
    print(f"Photos a second: {rate:.2f}, {rate / library:.0%} of detect_each's")
    print(f"detect_each: {before:.2f} before and {after:.2f} after")
    print(f"Health: median {statistics.median(delays) * 1e3:.0f} ms, worst {max(delays) * 1e3:.0f}")
    print("Peak GB by quarter:", *(f"{part.max():.2f}" for part in np.array_split(memory, 4)))


if __name__ == "__main__":
    main()
