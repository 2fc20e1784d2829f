import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Parallel workers would otherwise each start a spinning thread on every core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# The reference libraries download without deixis's cap, and overflow on a very large timeout.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from deixis.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real labelled images, kept beside the checkout. CI must have them."""
    if not SHARED_DATA.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{SHARED_DATA} is missing")
        pytest.skip("no ../shared/data beside this checkout")
    return SHARED_DATA


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: `cli("models")` has .code, .out and .err."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["deixis", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return run
