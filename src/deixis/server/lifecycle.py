"""`deixis.serve`: listening, and graceful shutdown."""

from __future__ import annotations

import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET
from deixis.core.arguments import diagnose_arguments
from deixis.core.errors import DeixisError, import_extra
from deixis.predict.options import SegmenterLike
from deixis.server.limits import Limits

if TYPE_CHECKING:
    from deixis.predict.model import Model

_REQUIRED_MODULES = (
    "fastapi",
    "fastapi_offline",
    "httpx",
    "prometheus_client",
    "python_multipart",
    "uvicorn",
)
_DRAIN_SECONDS = 300


class Server:
    """Serves from a background thread until it is stopped, or its `with` block ends.

    `model` is a Model, a name to load, or a function that loads one. It is loaded once the
    address is known to be free. Port 0 takes any free port; `url` tells which.
    `label_studio` is the URL of a Label Studio, for which this server is then an ML backend.
    """

    @diagnose_arguments
    def __init__(
        self,
        model: Model | str | os.PathLike[str] | Callable[[], Model] = DEFAULT_CLOSED_SET,
        host: str = "127.0.0.1",
        port: int = 8000,
        token: str | None = None,
        limits: Limits | None = None,
        *,
        masks: bool = False,
        segmenter: SegmenterLike | None = None,
        label_studio: str | None = None,
    ) -> None:
        *_, uvicorn = (import_extra(module, "serve") for module in _REQUIRED_MODULES)
        _check_access(host, token)
        from deixis.server.label_studio_client import LabelStudioClient

        api_key = os.environ.get("LABEL_STUDIO_API_KEY")
        client = None if label_studio is None else LabelStudioClient(label_studio, api_key)
        with ExitStack() as on_error:
            listener = on_error.enter_context(_create_listener(host, port))
            from deixis.predict.loading import load_detector
            from deixis.server.app import create_app
            from deixis.server.protocol import CancellableApp, create_protocol_class

            if not callable(model):
                model = load_detector(model)
            self.model = model() if callable(model) else model
            limits = limits or Limits()
            self._app = CancellableApp(
                create_app(
                    self.model, token, limits, masks=masks, segmenter=segmenter, label_studio=client
                )
            )
            config = uvicorn.Config(
                self._app,
                http=create_protocol_class(limits.silent_seconds),
                log_config=None,  # the caller's logging stays as it is
                access_log=False,
                proxy_headers=False,
                server_header=False,
                ws="none",
                lifespan="off",
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            on_error.pop_all()
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                listener.close()
                raise DeixisError("The server failed to start.")
            time.sleep(0.01)

    def wait(self) -> None:
        while self._thread.is_alive():
            time.sleep(0.1)  # unlike a join, this can be interrupted on every system

    def stop(self) -> None:
        """Refuse new connections and answer the requests in progress. An interrupt drops them."""
        self._server.should_exit = True
        try:
            self.wait()
        finally:
            self._server.force_exit = True
            while self._thread.is_alive():
                self._app.cancel_requests()
                self._thread.join(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    model: Model | str | os.PathLike[str] | Callable[[], Model] = DEFAULT_CLOSED_SET,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    limits: Limits | None = None,
    on_ready: Callable[[Server], object] | None = None,
    *,
    masks: bool = False,
    segmenter: SegmenterLike | None = None,
    label_studio: str | None = None,
) -> None:
    """Serve until Ctrl-C or SIGTERM, then drain. Any address but loopback needs a `token`."""
    server = Server(
        model,
        host,
        port,
        token,
        limits,
        masks=masks,
        segmenter=segmenter,
        label_studio=label_studio,
    )
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        with server:
            if on_ready:
                on_ready(server)
            server.wait()


def _check_access(host: str, token: str | None) -> None:
    from deixis.server.access import is_loopback

    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise DeixisError("A token is ASCII letters, digits and signs, with no spaces.")
    if token is None and not is_loopback(host):
        raise DeixisError(
            f"Other machines could reach {host!r}, so it needs a token. Give a long random one, "
            "with --token or in DEIXIS_TOKEN."
        )


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise DeixisError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    # Connections inherit this. Without it, each response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
