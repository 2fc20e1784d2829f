"""A live preview for a browser: Motion JPEG over HTTP, on loopback."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from PIL import Image

from deixis.media.html import encode_jpeg_preview

_MAX_LONG_SIDE = 1920
_BOUNDARY = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"


class PreviewServer(ThreadingHTTPServer):
    """Each client receives the newest image, so a slow client never delays the producer."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _PreviewHandler)
        # The random path keeps other local users and web pages from viewing the camera.
        self.path = f"/{secrets.token_urlsafe(16)}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.path}"
        self._condition = threading.Condition()
        self._image: Image.Image | None = None
        self._is_closed = False

    def publish_image(self, image: Image.Image) -> None:
        with self._condition:
            self._image = image
            self._condition.notify_all()

    def stream_images(self) -> Iterator[Image.Image]:
        image = None
        while True:
            with self._condition:
                while self._image is image and not self._is_closed:
                    self._condition.wait()
                if self._image is None or self._image is image:
                    return
                image = self._image
            yield image

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self.shutdown()
        self.server_close()


class _PreviewHandler(BaseHTTPRequestHandler):
    server: PreviewServer
    timeout = 10

    def do_GET(self) -> None:
        if not secrets.compare_digest(self.path.encode(), self.server.path.encode()):
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.send_header("Cache-Control", "no-store")
        with suppress(OSError):  # the client has disconnected
            self.end_headers()
            self.wfile.write(_BOUNDARY)
            for image in self.server.stream_images():
                # A browser displays a part only once the next boundary has arrived.
                self.wfile.write(encode_jpeg_preview(image, _MAX_LONG_SIDE) + b"\r\n" + _BOUNDARY)

    def log_message(self, *_: Any) -> None:
        pass
