"""What uvicorn lacks: a timeout on request headers, and a response after a forced shutdown."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol


def create_protocol_class(header_timeout: float) -> type[H11Protocol]:
    """A connection is closed unless each request's headers arrive in `header_timeout` seconds."""

    class HeaderTimeoutProtocol(H11Protocol):
        _header_timer: asyncio.TimerHandle

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._header_timer = self.loop.call_later(header_timeout, self._close_if_stalled)

        def on_response_complete(self) -> None:
            self._header_timer.cancel()
            self._header_timer = self.loop.call_later(header_timeout, self._close_if_stalled)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._header_timer.cancel()
            super().connection_lost(exc)

        def _close_if_stalled(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return HeaderTimeoutProtocol


class CancellableApp:
    """Tracks the requests in progress. A cancelled one gets a 503 response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            with suppress(RuntimeError):  # if the response has already started
                await JSONResponse({"detail": "The server was stopped."}, 503)(scope, receive, send)
        finally:
            self._tasks.discard(task)

    def cancel_requests(self) -> None:
        """Thread-safe. Uvicorn's forced exit still waits for every open connection."""
        for task in self._tasks.copy():
            with suppress(RuntimeError):  # if the event loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)
