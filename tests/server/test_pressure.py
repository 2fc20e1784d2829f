"""Many clients, a full queue, bad uploads, and stopping."""

import re
import select
import signal
import socket
import struct
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import deixis
from benchmarks.serving import is_same
from deixis.server.limits import Limits
from tests import tiny
from tests.server.serving import (
    BlockingModel,
    Client,
    build_form_body,
    encode_image,
    read_status,
    start_server,
    wait_until,
)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def test_32_clients_get_the_serial_results(pool):
    photos = [
        encode_image(tiny.photo(*size, seed)) for size in ((150, 100), (90, 120)) for seed in (0, 1)
    ]
    cases = [(photo, labels) for photo in photos for labels in ("cat, dog", "red car")]
    with start_server("grounding-dino") as client:

        def ask(case):
            return client.post_task("detect", case[0], labels=case[1], threshold=0).json()

        serial = list(map(ask, cases))
        assert not is_same(serial[0], serial[2], 1e-4, 0.05)
        for response, expected in zip(pool.map(ask, cases * 8), serial * 8, strict=True):
            assert is_same(response, expected, 1e-4, 0.05)


def test_equal_requests_are_batched_and_errors_are_isolated(pool):
    model, good = BlockingModel(), encode_image()
    with start_server(model) as client:
        responses = [pool.submit(client.post_task, "detect")]
        model.started_event.wait(20)
        others = [(good, 0), (good, 0.5), (good[:900], 0), (good, 0)]
        for count, (content, threshold) in enumerate(others, 1):
            responses.append(pool.submit(client.post_task, "detect", content, threshold=threshold))
            client.wait_until_queued(count)
        model.release_event.set()
        assert [response.result().status_code for response in responses] == [
            200,
            200,
            200,
            422,
            200,
        ]
    assert model.batches[:2] == [1, 3]
    assert is_same(responses[1].result().json(), responses[4].result().json(), 1e-4, 0.05)


def test_full_queue_returns_429_and_disconnect_frees_slot(pool):
    model, body = BlockingModel(), build_form_body(encode_image())
    with start_server(model, queue=1) as client:
        first = pool.submit(client.post_task, "detect")
        model.started_event.wait(20)
        with client.open_raw_request(len(body)) as connection:
            connection.sendall(body)
            client.wait_until_queued(1)
            refused = client.post_task("detect")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        client.wait_until_queued(0)
        model.release_event.set()
        assert first.result().status_code == client.post_task("detect").status_code == 200
    assert model.batches == [1, 1]


def test_model_exception_is_logged_and_server_continues(monkeypatch, caplog):
    with start_server("detr") as client:
        with monkeypatch.context() as patch:
            patch.setattr(client.server.model, "detect_each", lambda *_, **__: 1 / 0)
            assert client.post_task("detect").status_code == 500
        assert client.post_task("detect").status_code == 200
    assert "ZeroDivisionError" in caplog.text


def test_shutdown_completes_accepted_requests(pool):
    model = BlockingModel()
    with start_server(model) as client:
        responses = [pool.submit(client.post_task, "detect", threshold=x / 10) for x in range(4)]
        model.started_event.wait(20)
        client.wait_until_queued(3)
        stopping = pool.submit(client.server.stop)
        with pytest.raises(TimeoutError):
            stopping.result(0.5)
        model.release_event.set()
        assert [response.result().status_code for response in responses] == [200] * 4
        stopping.result(20)


def test_an_interrupt_while_stopping_answers_503(pool, monkeypatch, caplog):
    model = BlockingModel()
    with start_server(model) as client:
        response = pool.submit(client.post_task, "detect")
        model.started_event.wait(20)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(client.server, "wait", lambda: signal.default_int_handler(2, None))
            client.server.stop()
        model.release_event.set()
        assert response.result().status_code == 503
    assert "Traceback" not in caplog.text


def test_the_command_finishes_an_upload_after_sigterm(tmp_path):
    tiny.model("detr").save(tmp_path / "model")
    command = [sys.executable, "-m", "deixis", "serve", "-m", tmp_path / "model", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://\S+", x) for x in process.stderr)))[0]
            assert url.startswith("http://127.0.0.1:")
            body = build_form_body(encode_image())
            with (
                Client(base_url=url, trust_env=False) as client,
                client.open_raw_request(len(body)) as upload,
            ):
                upload.sendall(body[:100])
                assert client.get("/v1/model").json()["name"] == "model"
                process.send_signal(signal.SIGTERM)
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.6)
                upload.sendall(body[100:])
                assert read_status(upload) == 200
            assert process.wait(20) == 0
        finally:
            process.kill()


def test_oversized_upload_is_rejected_early():
    with start_server("detr", body_bytes=100_000) as client:
        with client.open_raw_request(10**12) as content_length:
            assert read_status(content_length) == 413
        with client.open_raw_request(None) as generate_images:
            chunk = build_form_body(bytes(120_000))[:-80]
            generate_images.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            assert read_status(generate_images) == 413
        # This client reads nothing until it has sent everything.
        kind = {"Content-Type": "multipart/form-data; boundary=b"}
        request = urllib.request.Request(f"{client.server.url}/v1/detect", bytes(30_000_000), kind)
        with pytest.raises(urllib.error.HTTPError, match="413") as rejection:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        assert b"100,000 bytes" in rejection.value.read()
        assert client.post_task("detect").status_code == 200


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "status"), [(12_000, 413), (100_000, 422)])
def test_pixel_limit_is_checked_from_header(side, status):
    content = bytearray(encode_image(format="BMP"))
    content[18:26] = struct.pack("<ii", side, side)
    with start_server("detr") as client:
        response = client.post_task("detect", bytes(content))
    assert response.status_code == status
    assert re.search(r"limit of [\d,]+ pixels", response.text)


def test_incomplete_uploads_are_not_queued(caplog):
    body = build_form_body(encode_image())
    with start_server("detr", queue=1, silent_seconds=1.5) as client:
        with (
            client.open_raw_request(len(body)) as stalled,
            client.open_raw_request(len(body)) as slow,
        ):
            stalled.sendall(body[:500])
            slow.sendall(body[:500])
            with client.open_raw_request(len(body)) as dropped:
                dropped.sendall(body[:500])
            assert client.post_task("detect").status_code == 200
            slow.sendall(body[500:])
            assert (read_status(slow), read_status(stalled)) == (200, 408)
        for cut in (body[:500], body[:-11]):  # in the image, and in the threshold after it
            with client.open_raw_request(len(cut)) as connection:
                connection.sendall(cut)
                assert read_status(connection) == 422
        assert client.post("/v1/detect", json={"image": "a.png"}).status_code == 422
    assert "Traceback" not in caplog.text


def test_slow_upload_hits_total_timeout():
    with (
        start_server("detr", upload_seconds=0.3) as client,
        client.open_raw_request(10_000) as connection,
    ):
        for byte in build_form_body(bytes(100)):
            connection.sendall(bytes([byte]))
            if select.select([connection], [], [], 0.05)[0]:
                break
        connection.settimeout(1)
        assert read_status(connection) == 408


def test_buffered_upload_bytes_are_bounded_and_released():
    body = build_form_body(bytes(99_000))
    with start_server("detr", held_bytes=100_000) as client:
        with client.open_raw_request(len(body)) as large:
            large.sendall(body[:-1])
            wait_until(lambda: client.post_task("detect").status_code == 503)
        wait_until(lambda: client.post_task("detect").status_code == 200)


@pytest.mark.parametrize("prefix", [b"", b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"])
def test_connection_stalled_in_headers_is_closed(prefix):
    with (
        deixis.Server(tiny.model("detr"), port=0, limits=Limits(silent_seconds=0.3)) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection,
    ):
        connection.sendall(prefix + b"POST /v1/detect HTTP/1.1\r\n")
        assert connection.makefile("rb").read().count(b"200 OK") == bool(prefix)
