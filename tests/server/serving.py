"""Real servers on free loopback ports, and the means to talk to them."""

import io
import socket
import threading
import time
from contextlib import contextmanager

import httpx

from deixis.predict.model import Model
from deixis.server.lifecycle import Server
from deixis.server.limits import Limits
from tests import tiny


def encode_image(image=None, format="PNG", **options):
    file = io.BytesIO()
    (image or tiny.photo()).save(file, format, **options)
    return file.getvalue()


class Client(httpx.Client):
    def post_task(self, name, content=None, headers=None, **fields):
        files = {"image": ("photo.png", content or encode_image())}
        return self.post(f"/v1/{name}", files=files, data=fields, headers=headers)

    def wait_until_queued(self, count):
        wait_until(lambda: self.get("/health").json()["waiting"] == count)

    @contextmanager
    def open_raw_request(self, length, kind="multipart/form-data; boundary=b"):
        """A connection on which the head of a request for /v1/detect has been sent."""
        extent = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
        head = f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n{extent}"
        with socket.create_connection(("127.0.0.1", self.base_url.port), 20) as connection:
            connection.sendall(head.encode() + b"\r\n\r\n")
            yield connection


def build_form_body(content):
    head = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    field = b'\r\n--b\r\nContent-Disposition: form-data; name="threshold"\r\n\r\n0.25'
    return head + content + field + b"\r\n--b--\r\n"


def read_status(connection):
    return int(connection.recv(65536).split()[1])


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_server(model, token=None, **limits):
    model = tiny.model(model) if isinstance(model, str) else model
    with (
        Server(model, port=0, token=token, limits=Limits(**limits)) as server,
        Client(base_url=server.url, trust_env=False, timeout=30) as client,
    ):
        client.server = server
        yield client


class BlockingModel(Model):
    """A real model whose detection waits until `release_event` is set."""

    def __init__(self, name="detr"):
        plain = tiny.model(name)
        super().__init__(plain.checkpoint, plain.device, plain.precision)
        self.started_event, self.release_event, self.batches = (
            threading.Event(),
            threading.Event(),
            [],
        )

    def detect_each(self, images, *arguments, **options):
        self.batches.append(len(images))
        self.started_event.set()
        assert self.release_event.wait(30)
        return super().detect_each(images, *arguments, **options)
