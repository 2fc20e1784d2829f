"""The system's Chromium, which can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    quiet = [
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=quiet)


@contextmanager
def visit(browser, url, **options):
    """A page that must raise no error, break no policy and ask no other place for anything."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda x: "Security Policy" in x.text and faults.append(x.text))
        page.goto(url)
        yield page
    assert not faults
    home = url if url.startswith("file:") else "/".join(url.split("/")[:3])
    assert all(address.startswith((home, "blob:", "data:")) for address in page.asked)
