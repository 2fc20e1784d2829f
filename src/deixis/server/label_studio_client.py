"""Downloading task images from the configured Label Studio, and from no other address."""

import asyncio
import re
import ssl
from contextlib import suppress

import httpx
from fastapi import HTTPException

from deixis.core.errors import DeixisError, describe_error
from deixis.server.limits import Limits

# Uploads, local storage and the storage proxy. The API key is sent to no other route.
_MEDIA_ROUTE = re.compile(r"(data|storage-data|static/samples|tasks/\d+/(presign|resolve))/")
_PARENT_SEGMENT = re.compile(r"(^|[/\\])\.\.([/\\;]|$)")


class LabelStudioClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        base = httpx.URL()
        with suppress(httpx.InvalidURL, AttributeError):
            base = httpx.URL(url.rstrip("/") + "/")
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
            raise DeixisError(
                "label_studio must be an HTTP or HTTPS URL without credentials or a query, such as "
                "http://localhost:8080."
            )
        self._base, self._api_key = base, (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise DeixisError("LABEL_STUDIO_API_KEY must be ASCII text without spaces.")
        self._ssl_context = ssl.create_default_context()

    async def fetch_image(self, reference: object, limits: Limits) -> bytes:
        """`reference` is a value of a task's data. Redirects are not followed."""
        url = self._resolve_url(reference)
        try:
            async with (
                asyncio.timeout(limits.upload_seconds),
                httpx.AsyncClient(
                    timeout=limits.silent_seconds,
                    verify=self._ssl_context,
                    trust_env=False,
                    headers={"Accept-Encoding": "identity"},  # so that the size limit is exact
                ) as session,
                session.stream("GET", url, headers=await self._authorize(session)) as response,
            ):
                _check_status(response)
                content = bytearray()
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > limits.body_bytes:
                        message = f"The image is above the limit of {limits.body_bytes:,} bytes."
                        raise HTTPException(413, message)
                return bytes(content)
        except (httpx.HTTPError, TimeoutError, ValueError, KeyError) as error:
            message = f"Cannot download the image from Label Studio: {describe_error(error)}"
            raise HTTPException(502, message) from None

    def _resolve_url(self, reference: object) -> httpx.URL:
        base = self._base
        with suppress(httpx.InvalidURL, ValueError):
            if isinstance(reference, str):
                # Label Studio's own paths may or may not include the prefix that it is served at.
                url = base.join(reference)
                if reference.startswith("/") and not url.path.startswith(base.path):
                    url = base.join(reference[1:])
                if (
                    (url.scheme, url.netloc, url.userinfo) == (base.scheme, base.netloc, b"")
                    and url.path.startswith(base.path)
                    and _MEDIA_ROUTE.match(url.path, len(base.path))
                    and not _PARENT_SEGMENT.search(url.path)
                ):
                    return url
        raise HTTPException(
            422, f"The image must be a file that {base} serves, got {reference!r:.200}."
        )

    async def _authorize(self, session: httpx.AsyncClient) -> dict[str, str]:
        """A personal access token is a JWT, which must be exchanged for a short-lived one."""
        if self._api_key.count(".") != 2:
            return {"Authorization": f"Token {self._api_key}"} if self._api_key else {}
        url = self._base.join("api/token/refresh/")
        response = await session.post(url, json={"refresh": self._api_key})
        _check_status(response)
        return {"Authorization": f"Bearer {response.json()['access']}"}


def _check_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    advice = " Check LABEL_STUDIO_API_KEY." if response.status_code in (401, 403) else ""
    advice += " Redirects are not followed." if response.is_redirect else ""
    raise HTTPException(502, f"Label Studio answered with status {response.status_code}.{advice}")
