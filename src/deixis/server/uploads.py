"""Size and time limits on request bodies, enforced as they arrive and before queueing."""

import asyncio
from contextlib import suppress

from fastapi import HTTPException
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deixis.server.access import LABEL_STUDIO_PREFIX, get_route
from deixis.server.limits import Limits

_TAIL_BYTES = 1024
_LINGER_SECONDS = 5


class UploadLimitMiddleware:
    """A rejection is raised from `receive`, so that the application answers it like any other."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self.app, self.limits = app, limits
        self.held_bytes = 0  # only what has arrived, so a slow upload holds little

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body = _RequestBody(self, scope, receive, send)
        try:
            await self.app(scope, body.receive, body.send)
        finally:
            self.held_bytes -= body.length
        await body.drain_body()


class _RequestBody:
    def __init__(
        self, uploads: UploadLimitMiddleware, scope: Scope, receive: Receive, send: Send
    ) -> None:
        headers = Headers(scope=scope)
        self.is_form = not get_route(scope).startswith(LABEL_STUDIO_PREFIX)
        self.uploads, self.limits = uploads, uploads.limits
        self._receive, self._send = receive, send
        self.content_length = int(headers.get("content-length", 0))
        self.is_receiving = self.content_length > 0 or "transfer-encoding" in headers
        self.content_type, self.options = parse_options_header(headers.get("content-type"))
        self.deadline = asyncio.get_running_loop().time() + self.limits.upload_seconds
        self.length, self.tail = 0, b""

    async def receive(self) -> Message:
        if not self.is_receiving:
            return await self._receive()
        self._check_length(self.content_length)
        if self.is_form and self.content_type.lower() != b"multipart/form-data":
            raise HTTPException(422, "Send multipart/form-data, with the file in `image`.")
        try:
            async with (
                asyncio.timeout_at(self.deadline),
                asyncio.timeout(self.limits.silent_seconds),
            ):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, "The upload stalled or took too long.") from None
        chunk, self.is_receiving = message.get("body", b""), message.get("more_body", False)
        self.length += len(chunk)
        self.uploads.held_bytes += len(chunk)
        self.tail = (self.tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._check_length(self.length)
        if self.uploads.held_bytes > self.limits.held_bytes:
            raise HTTPException(503, "Too many uploads are in progress.", {"Retry-After": "5"})
        # The parser would accept the fields before a cut, and drop the rest in silence.
        if (
            self.is_form
            and not self.is_receiving
            and b"--%b--" % self.options.get(b"boundary", b"") not in self.tail
        ):
            raise HTTPException(422, "The form is cut short: it lacks its closing boundary.")
        return message

    async def send(self, message: Message) -> None:
        if self.is_receiving and message["type"] == "http.response.start":
            MutableHeaders(scope=message)["Connection"] = "close"
        elif self.is_receiving:
            message = {**message, "more_body": True}
        await self._send(message)

    async def drain_body(self) -> None:
        """Discard a rejected body briefly: closing now would reset the client before it reads."""
        if self.is_receiving:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while (await self._receive()).get("more_body"):
                        pass
            await self._send({"type": "http.response.body"})

    def _check_length(self, length: int) -> None:
        if length > self.limits.body_bytes:
            raise HTTPException(
                413, f"The request is above the limit of {self.limits.body_bytes:,} bytes."
            )
