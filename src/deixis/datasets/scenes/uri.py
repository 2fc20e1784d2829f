"""Addresses such as `scenes:refer?count=1000&seed=9`, which stand for a generated dataset."""

import re
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl

from deixis.core.errors import DatasetError
from deixis.datasets.dataset import GENERATED_FORMAT, Dataset, Task
from deixis.datasets.scenes.samples import Scenes

_FIELDS = {
    "count": "length",
    "seed": "seed",
    "pairs": "pairs",
    "size": "size",
    "cone": "cone",
    "varied": "varied",
}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def open_scenes(address: str) -> Dataset:
    task, _, query = address.removeprefix(f"{GENERATED_FORMAT}:").partition("?")
    settings: dict[str, Any] = {}
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key not in _FIELDS:
            raise DatasetError(f"Scenes have no setting {key!r}. They have: {', '.join(_FIELDS)}.")
        if _FIELDS[key] in settings:
            raise DatasetError(f"{address} sets {key} twice.")
        settings[_FIELDS[key]] = _parse_setting(key, value)
    samples = Scenes(task, **settings)
    # Readers call a class dataset "segment" if every object has a mask.
    kind = cast(Task, "segment" if task == "detect" else task)
    return Dataset(Path(address), GENERATED_FORMAT, kind, samples.categories, samples, [])


def _parse_setting(key: str, value: str) -> object:
    if key == "pairs":
        return value
    if key in ("cone", "varied"):
        if value.lower() not in _BOOLEANS:
            raise DatasetError(f"{key} must be true or false, got {value!r}")
        return _BOOLEANS[value.lower()]
    if not re.fullmatch(r"-?[0-9]{1,40}", value):
        raise DatasetError(f"The {key} of scenes is a whole number, not {value!r}.")
    return int(value)
