"""Access control: a bearer token if one is set, else loopback hosts and same-origin pages only."""

import base64
import ipaddress
import re
import secrets
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LABEL_STUDIO_PREFIX = "/v1/label-studio"

_HOST = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::\d+)?")
_PROTECTED_PREFIXES = ("/v1/", "/metrics")  # the page and the API's docs contain no model data
_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; frame-ancestors 'none'"
_DOCS_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"


def is_loopback(host: str) -> bool:
    """No name is looked up: whoever runs its DNS could point it here."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def get_route(scope: Scope) -> str:
    """The path below any prefix at which the application is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


class AccessMiddleware:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, headers = get_route(scope), Headers(scope=scope)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = MutableHeaders(scope=message)
                added["Content-Security-Policy"] = _DOCS_POLICY if path == "/docs" else _POLICY
                added["X-Content-Type-Options"] = "nosniff"
                added["Cache-Control"] = "no-cache"  # another model may take this port
            await send(message)

        rejection = _check_token(path, headers, self.token) if self.token else _check_host(headers)
        await (rejection or self.app)(scope, receive, send_with_policy)


def _check_token(path: str, headers: Headers, token: str) -> JSONResponse | None:
    scheme, _, provided = headers.get("authorization", "").partition(" ")
    secret = provided.strip().encode() if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic" and path.startswith(LABEL_STUDIO_PREFIX):
        with suppress(ValueError):  # Label Studio can send only a user name and a password
            secret = base64.b64decode(provided).partition(b":")[2]
    if not path.startswith(_PROTECTED_PREFIXES) or secrets.compare_digest(secret, token.encode()):
        return None
    detail = "This server needs its token, in the header 'Authorization: Bearer TOKEN'."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _check_host(headers: Headers) -> JSONResponse | None:
    """Another site can have a browser post here, or point its own name at this machine."""
    host = headers.get("host", "")
    match = _HOST.fullmatch(host)
    if not (match and is_loopback(match[1] or match[2])):
        detail = "With no token, this server answers to localhost only. Start it with --token."
        return JSONResponse({"detail": detail}, 403)
    if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        return JSONResponse({"detail": "Pages of other sites may not use this server."}, 403)
    return None
