"""Downloads from a URL or the Hugging Face Hub. A cached file is used without any request."""

import hashlib
import http.client
import os
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deixis.core.atomic_write import write_atomically
from deixis.core.errors import CheckpointError, describe_error

LOCAL_COPY_HINT = "With a local copy, pass its path as the model."
_TIMEOUT_SECONDS = 60
_MAX_HUB_TIMEOUT_SECONDS = 86_400  # poll() overflows above 2**31 milliseconds
_HUB_SETTINGS_LOCK = threading.RLock()
_CREDENTIALS_HINT = "log in with `hf auth login` or set HF_TOKEN"
_CAUSES_BY_ERROR_CODE = {
    "GatedRepo": f"the repository is gated; accept its terms on that page, and {_CREDENTIALS_HINT}",
    "RepoNotFound": f"the repository does not exist, or it is private; if so, {_CREDENTIALS_HINT}",
    "RevisionNotFound": "the revision after @ does not exist",
}
_CAUSES_BY_STATUS = {
    401: _CAUSES_BY_ERROR_CODE["RepoNotFound"],  # the Hub does not reveal private repositories
    403: "access is denied, by the Hub or by a proxy or mirror",
    407: "the proxy requires authentication",
    429: f"the rate limit is exceeded; try again later, or {_CREDENTIALS_HINT}",
}


class DownloadError(CheckpointError):
    """A file cannot be downloaded."""


def download_file(
    url: str, target: Path, sha256: str | None = None, hint: str = LOCAL_COPY_HINT
) -> None:
    """Write `url` to `target`. `sha256` is a prefix of the expected digest."""
    from rich import console, progress

    is_quiet = os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS") == "1"  # also set by --quiet
    stderr = console.Console(stderr=True, quiet=is_quiet)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal
    )
    request = urllib.request.Request(url, headers={"User-Agent": "deixis"})
    try:
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
            write_atomically(target) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            stderr.print(f"Downloading {url}", markup=False, soft_wrap=True)
            size, digest = response.length, hashlib.sha256()
            with bar:
                task = bar.add_task("", total=size)
                while chunk := response.read(1 << 20):
                    file.write(chunk)
                    digest.update(chunk)
                    bar.advance(task, len(chunk))
            if size is not None and file.tell() != size:
                raise OSError(f"the response was truncated at {file.tell():,} of {size:,} bytes")
            if sha256 and not digest.hexdigest().startswith(sha256):
                raise OSError(f"its checksum is {digest.hexdigest()[:8]}, expected {sha256}")
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise DownloadError(f"Cannot download {target.name} from {url}: {cause}. {hint}") from error


def fetch_hub_file(repository: str, *names: str, hint: str = LOCAL_COPY_HINT) -> Path | None:
    """Return the first of `names` in `owner/name` or `owner/name@revision`, or None if absent.

    Unless one of them is cached, all are requested again: a missing file may have been uploaded.
    """
    import huggingface_hub as hub

    repository, _, revision = repository.partition("@")
    entries = [hub.try_to_load_from_cache(repository, x, revision=revision or None) for x in names]
    if cached_path := next((entry for entry in entries if isinstance(entry, str)), None):
        return Path(cached_path)
    for name, cache_entry in zip(names, entries, strict=True):
        try:
            with override_hub_settings():
                return Path(hub.hf_hub_download(repository, name, revision=revision or None))
        except Exception as error:  # the client's transports share no base class
            status, error_code, cause = _parse_hub_error(error)
            # Mirrors send no error code.
            is_absent = status == 404 and error_code in (None, "EntryNotFound")
            # Without a connection, the cached record of a missing file is the best information.
            if not is_absent and not (status is None and cache_entry is not None):
                url = f"{hub.constants.ENDPOINT}/{repository}"
                message = f"Cannot download {name} from {url}: {cause}. {hint}"
                raise DownloadError(message) from error
    return None


@contextmanager
def override_hub_settings() -> Iterator[None]:
    """Disable telemetry and cap the timeouts, then restore the caller's settings.

    The client has no arguments for these: its module constants take precedence.
    """
    from huggingface_hub import constants

    with _HUB_SETTINGS_LOCK:
        timeout_names = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
        settings = vars(constants)
        original = {name: settings[name] for name in (*timeout_names, "HF_HUB_DISABLE_TELEMETRY")}
        timeouts = {name: min(original[name], _MAX_HUB_TIMEOUT_SECONDS) for name in timeout_names}
        settings.update(timeouts, HF_HUB_DISABLE_TELEMETRY=True)
        try:
            yield
        finally:
            settings.update(original)


def _parse_hub_error(error: Exception) -> tuple[int | None, str | None, str]:
    """Return the HTTP status and the Hub's error code, if there was a response, and the cause."""
    from huggingface_hub import constants

    if (response := getattr(error, "response", None)) is not None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        default = "the server failed; try again later" if status >= 500 else response.reason_phrase
        cause = _CAUSES_BY_ERROR_CODE.get(code) or _CAUSES_BY_STATUS.get(status, default)
        return status, code, f"HTTP {status}, {cause}"
    if constants.HF_HUB_OFFLINE:
        return None, None, "it is not cached, and HF_HUB_OFFLINE is set"
    if isinstance(error.__cause__, Exception):
        return _parse_hub_error(error.__cause__)
    return None, None, describe_error(error).rstrip(".")
