import os
from functools import cache

import pytest

import deixis
from tests import tiny

# Some tests import the runtimes themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(scope="session")
def get_export(tmp_path_factory):
    """Returns the directory of a tiny model's export, which is created once."""

    @cache
    def create_export(name, labels, size):
        directory = tmp_path_factory.mktemp("export")
        return deixis.export(tiny.model(name), directory, labels, size=size).folder

    return lambda name, labels=None, size=None: create_export(name, labels, size)
