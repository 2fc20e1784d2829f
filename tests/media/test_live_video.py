"""Streams are served on loopback. Events, not delays, order the server and the client."""

import io
import json
import re
import socket
import socketserver
import struct
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

from deixis.core.errors import DeixisError, ImageError
from deixis.media.video import LiveVideo, is_live_source, open_video
from deixis.media.video.preview import PreviewServer
from deixis.predict.video import detect_video
from tests import tiny
from tests.media.videos import create_noise_images, encode_video

TIMEOUT = 30
MJPEG_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=b\r\n\r\n"


@contextmanager
def serve_connections(handle_connection):
    """`handle_connection(handler, connection_index, stop_event)`; yields HOST:PORT."""
    indices, stop_event = count(), threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle_connection(self, next(indices), stop_event)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            stop_event.set()
            server.shutdown()


def read_request(handler):
    return b"".join(iter(lambda: handler.rfile.readline().strip(b"\r\n"), b"")).decode()


def send_jpeg(handler, gray_level, size=(64, 48)):
    file = io.BytesIO()
    Image.new("L", size, gray_level).convert("RGB").save(file, "JPEG")
    header = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
    handler.wfile.write(header + file.getvalue() + b"\r\n")


def test_slow_consumer_receives_newest_frame_and_drop_count():
    burst_requested, burst_decoded = threading.Event(), threading.Event()

    def handle_connection(handler, index, stop_event):
        read_request(handler)
        if index:  # the reconnection shows that the client has decoded everything
            burst_decoded.set()
            stop_event.wait()
            return
        handler.wfile.write(MJPEG_HEADER)
        while not burst_requested.wait(0.01):
            send_jpeg(handler, 0)
            sent_levels.append(0)
        for level in range(10, 210, 10):
            send_jpeg(handler, level)
            sent_levels.append(level)

    sent_levels = []
    with (
        serve_connections(handle_connection) as address,
        closing(open_video(f"http://{address}/").read_frames()) as frames,
    ):
        first = next(frames)
        burst_requested.set()
        assert burst_decoded.wait(TIMEOUT)
        second = next(frames)
    assert second.image.getpixel((0, 0))[0] == pytest.approx(200, abs=2)
    assert second.index == len(sent_levels) - 1 and second.time > first.time
    assert second.dropped_count == len(sent_levels) - 2


def test_stalled_stream_reconnects_at_another_size():
    first_frame_received = threading.Event()

    def handle_connection(handler, index, stop_event):
        read_request(handler)
        handler.wfile.write(MJPEG_HEADER)
        while not stop_event.wait(0.01):
            if index or not first_frame_received.is_set():
                send_jpeg(handler, 100, (128, 96) if index else (64, 48))

    with serve_connections(handle_connection) as address:
        frames = []
        for frame in LiveVideo(f"http://{address}/", timeout=1).read_frames():
            first_frame_received.set()
            frames.append(frame)
            if frame.image.size == (128, 96):
                break
    assert frames[0].image.size == (64, 48) and frames[-1].time - frames[0].time > 1
    assert all(np.diff([frame.index for frame in frames]) > 0)


def test_lost_stream_raises_without_its_credentials():
    def handle_connection(handler, index, stop_event):
        read_request(handler)
        handler.wfile.write(MJPEG_HEADER)
        for _ in range(0 if index else 30):
            send_jpeg(handler, 100)

    with serve_connections(handle_connection) as address:
        video = LiveVideo(f"http://user:secret@{address}/a?token=secret", reconnect_timeout=0.2)
        with pytest.raises(
            ImageError, match=rf"^Cannot read http://{address}/a: no reconn"
        ) as info:
            list(video.read_frames())
    assert "secret" not in str(info.value)


def test_refused_connection_raises_without_retries():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ImageError, match="Connection refused"):
            next(open_video(f"rtsp://127.0.0.1:{unused.getsockname()[1]}/").read_frames())


def test_file_over_http_yields_every_frame_once():
    content = encode_video(io.BytesIO(), create_noise_images(12), "matroska").getvalue()

    def handle_connection(handler, index, stop_event):
        read_request(handler)
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % len(content))
        handler.wfile.write(content)

    with serve_connections(handle_connection) as address:
        frames = list(islice(open_video(f"http://{address}/a.mkv", stride=2).read_frames(), 99))
    assert [(frame.index, frame.time) for frame in frames] == [(i, i / 25) for i in range(0, 12, 2)]


def test_rtsp_stream_is_decoded():
    content = encode_video(io.BytesIO(), create_noise_images(60), "mpegts").getvalue()
    description = "v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:video\r\n"

    def handle_connection(handler, index, stop_event):
        while request := read_request(handler):
            body = description if request.startswith("DESCRIBE") else ""
            handler.wfile.write(
                f"RTSP/1.0 200 OK\r\n{re.search(r'CSeq: [0-9]+', request)[0]}\r\nSession: 1\r\n"
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            if request.startswith("PLAY"):
                for sequence, offset in enumerate(range(0, len(content), 7 * 188)):
                    packet = struct.pack(">BBHII", 0x80, 33, sequence, 900 * sequence, 1)
                    packet += content[offset : offset + 7 * 188]
                    handler.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)
                return

    with (
        serve_connections(handle_connection) as address,
        closing(open_video(f"rtsp://{address}/camera").read_frames()) as frames,
    ):
        frame = next(frames)
    assert frame.image.size == (64, 48) and frame.time == pytest.approx(frame.index / 25)


def test_iterable_is_consumed_lazily_with_its_timestamps():
    pixels = np.zeros((4, 6, 3), np.uint8)
    items = iter([(pixels, 0.5), (pixels, 0.6), (pixels, 2.0), (pixels, 2.1)])
    frames = open_video(items, stride=2).read_frames()
    assert [(frame.index, frame.time) for frame in islice(frames, 2)] == [(0, 0.5), (2, 2.0)]
    assert next(items)[1] == 2.1
    assert [frame.time for frame in open_video(np.stack([pixels] * 2)).read_frames()] == [0, 0.04]
    with pytest.raises(DeixisError, match=r"video must be .* got NoneType"):
        open_video(None)


def test_is_live_source_excludes_files_and_image_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    assert all(map(is_live_source, [0, "0", "rtsp://127.0.0.1/a", "HTTP://127.0.0.1/a.mjpg"]))
    assert not any(map(is_live_source, ["1", "a.mp4", "http://127.0.0.1/a.jpg?b", tmp_path]))


def test_preview_streams_newest_image_at_its_random_path_only():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with PreviewServer() as preview:
        preview.publish_image(Image.new("RGB", (8, 8)))
        preview.publish_image(Image.new("RGB", (32, 16)))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(preview.url[:-1], timeout=TIMEOUT)
        response = opener.open(preview.url, timeout=TIMEOUT)
    with response:
        _, content, _ = response.read().split(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n")
    assert Image.open(io.BytesIO(content)).size == (32, 16)


def test_detect_video_does_not_read_ahead_of_an_iterable():
    images = iter([tiny.photo()] * 5)
    first, second = islice(tiny.model("detr").detect_video(images, threshold=0), 2)
    assert len(list(images)) == 3 and (first.index, second.index) == (0, 1)
    assert {*first.detections.columns["track_id"]} == {*second.detections.columns["track_id"]}


def test_boxes_follow_a_change_of_frame_size():
    model, images = tiny.model("detr"), [tiny.photo().resize((x, 48)) for x in (64, 128)]
    for frame, image in zip(model.detect_video(iter(images), threshold=0), images, strict=True):
        assert frame.detections.image_size == image.size
        assert np.allclose(frame.detections.boxes, model.detect(image, threshold=0).boxes)


def test_detect_command_saves_recording_on_interrupt(cli, tmp_path, monkeypatch):
    def handle_connection(handler, index, stop_event):
        read_request(handler)
        handler.wfile.write(MJPEG_HEADER)
        while not stop_event.wait(0.01):
            send_jpeg(handler, 100)

    def interrupt_after_three_frames(*arguments):
        yield from islice(detect_video(*arguments), 3)
        raise KeyboardInterrupt

    model = tiny.model("detr")
    monkeypatch.setattr("deixis.predict.loading.load", lambda *_, **__: model)
    monkeypatch.setattr("deixis.predict.video.detect_video", interrupt_after_three_frames)
    with serve_connections(handle_connection) as address:
        result = cli("detect", f"http://me:secret@{address}/", "--json", "--show", "-o", tmp_path)
    assert result.code == 0 and "Preview: http://127.0.0.1:" in result.err
    assert "secret" not in result.out + result.err
    times = [json.loads(line)["time"] for line in result.out.splitlines()]
    [recording] = tmp_path.glob("live-*.mp4")
    recorded_times = [frame.time for frame in open_video(recording).read_frames()]
    assert recorded_times == pytest.approx(np.subtract(times, times[0]), abs=1e-3)
