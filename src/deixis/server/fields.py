"""Reading a form's fields within the limits. Text stays text: none of it becomes a path."""

import re
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from pydantic import TypeAdapter, ValidationError

from deixis.core.errors import PromptError
from deixis.core.label_files import split_labels
from deixis.core.prompt import Prompt, check_threshold
from deixis.media.images import probe_image
from deixis.server.limits import Limits
from deixis.server.schemas import ImageForm

_LABELS: TypeAdapter[Any] = TypeAdapter(list[str] | dict[str, str | list[str]])
_THRESHOLDS = TypeAdapter(dict[str, float])
_JSON_PREFIX = re.compile(r"""\s*[\[{]\s*["'\]}]""")  # a label such as [red] is not


@dataclass(frozen=True)
class Upload:
    content: bytes
    size: tuple[int, int]


def read_upload(form: ImageForm, limits: Limits) -> Upload:
    """Only the header is decoded here."""
    content = form.image.file.read()
    form.image.file.close()
    width, height = probe_image(content).size
    if width * height > limits.pixels:
        raise HTTPException(
            413, f"The image is {width}×{height}, above the limit of {limits.pixels:,} pixels."
        )
    return Upload(content, (width, height))


def read_labels(fields: list[str], limits: Limits) -> Prompt | None:
    """One field is a string to split, or JSON. Several are a list, whose items stay whole."""
    if fields in ([], [""]):  # browsers send an empty input
        return None
    fields = [x.removeprefix("\ufeff") for x in fields]  # as curl sends a Windows text file
    labels: Any = fields
    if len(fields) == 1 and _JSON_PREFIX.match(fields[0]):
        labels = _parse_json(_LABELS, fields[0], 'Labels in JSON are like ["cat", "red car"].')
    elif len(fields) == 1:
        labels = split_labels(fields[0])
    prompt = Prompt.parse(labels)
    if (count := len(prompt.phrases)) > limits.labels:
        raise PromptError(f"{count:,} labels are above the limit of {limits.labels:,}.")
    if sum(map(len, prompt.phrases)) > limits.label_characters:
        raise PromptError(
            f"The labels are above the limit of {limits.label_characters:,} characters in all."
        )
    return prompt


def read_threshold(field: str | None) -> float | dict[str, float] | None:
    if field is None:
        return None
    try:
        return check_threshold(float(field), 0)
    except ValueError:
        return _parse_json(_THRESHOLDS, field, 'A threshold is like 0.4 or {"cat": 0.4}.')


def _parse_json(shape: TypeAdapter[Any], text: str, advice: str) -> Any:
    try:
        return shape.validate_json(text, strict=True)
    except ValidationError:
        raise PromptError(f"Cannot read {text[:60]!r}. {advice}") from None
