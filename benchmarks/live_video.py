"""The age of results and the memory use on a 30 frames/s loopback stream, with a slower model."""

import argparse
import io
import socket
import threading
import time
from contextlib import suppress
from itertools import count

import numpy as np
import psutil
from PIL import Image

import deixis

FRAME_RATE = 30
INDEX_BITS = 20  # each frame shows its index as black and white stripes
FRAME_SIZE = (640, 480)


def serve_stream(listener: socket.socket, capture_times: list[float]) -> None:
    with suppress(OSError), listener.accept()[0] as connection:
        connection.recv(65536)
        content_type = b"Content-Type: multipart/x-mixed-replace;boundary=b"
        connection.sendall(b"HTTP/1.0 200 OK\r\n%b\r\n\r\n" % content_type)
        start = time.monotonic()
        for index in count():
            time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
            capture_times.append(time.monotonic())
            bits = (index >> np.arange(INDEX_BITS) & 1).astype(np.uint8)[None]
            file = io.BytesIO()
            Image.fromarray(bits * 255).resize(FRAME_SIZE, 0).convert("RGB").save(file, "JPEG")
            header = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
            connection.sendall(header + file.getvalue() + b"\r\n")


def read_frame_index(image: Image.Image) -> int:
    bits = np.asarray(image.resize((INDEX_BITS, 1), 0))[0, :, 0] > 127
    return int(bits @ (1 << np.arange(INDEX_BITS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    model, process = deixis.load("grounding-dino-scenes"), psutil.Process()
    model.detect(Image.new("RGB", FRAME_SIZE), "cube", size=480)
    capture_times: list[float] = []
    rows = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_stream, args=(listener, capture_times), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        start = request_time = time.monotonic()
        for frame in model.detect_video(url, "cube", size=480):
            now = time.monotonic()
            age = now - capture_times[read_frame_index(frame.image)]
            rows.append((age, now - request_time, process.memory_info().rss))
            request_time = time.monotonic()
            if now - start > seconds:
                break
    ages, durations, memory = np.array(rows).T
    late_count = (ages > 2 * durations + 0.1).sum()
    print(f"{len(rows)} results, {frame.dropped_count} frames dropped")
    print(f"median inference {np.median(durations):.3f} s, median age {np.median(ages):.3f} s")
    print(f"older than twice their inference time plus 100 ms: {late_count}")
    print("peak MB in each quarter:", [round(x.max() / 1e6) for x in np.array_split(memory, 4)])


if __name__ == "__main__":
    main()
