"""The forms and responses of the API, as its OpenAPI document shows them."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, field_validator

Fraction = Annotated[float, Field(ge=0, le=1)]


def _create_optional_field(description: str) -> Any:
    """The empty example keeps the docs' form from filling in a value of its own."""
    return Field(None, description=description, examples=[""])


_MASKS = "By the model's mask head, else by SAM 2.1. Default: if `tasks` includes segment."
_THRESHOLD = 'From 0 to 1, or JSON such as {"cat": 0.4}. Default: the model\'s own.'


class ImageForm(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt field must not pass for a default

    image: UploadFile = Field(description="The file itself, never a path or a URL.")

    @field_validator("size", "threshold", "masks", "nms", mode="before", check_fields=False)
    @classmethod
    def _convert_empty_to_none(cls, value: object) -> object:
        return None if value == "" else value


class TaskForm(ImageForm):
    size: int | None = _create_optional_field("The short side that the network sees.")


class DetectForm(TaskForm):
    labels: list[str] = Field(
        [],
        description='One field such as "cat, red car", one with a JSON list or {name: phrase} '
        "object, or one field for each label. For a closed-set model, an optional filter.",
    )
    threshold: str | None = _create_optional_field(_THRESHOLD)
    masks: bool | None = _create_optional_field(_MASKS)
    panoptic: bool = Field(False, description="Give segments that do not overlap.")
    nms: Fraction | None = _create_optional_field(
        "Drop the weaker of two boxes that overlap by this IoU."
    )


class GroundForm(TaskForm):
    caption: str = Field(examples=["a spoon lies beside a cup"])
    phrases: list[str] = Field([], description="Find only these parts. Written as labels are.")
    threshold: str | None = _create_optional_field(_THRESHOLD)
    masks: bool | None = _create_optional_field(_MASKS)


class ReferForm(TaskForm):
    text: str = Field(examples=["the handle of the cup"])
    threshold: Fraction | None = _create_optional_field("Default: the model's own.")
    masks: bool | None = _create_optional_field(_MASKS)


class AskForm(TaskForm):
    question: str = Field(examples=["what is on the table?"])


class Mask(BaseModel):
    """COCO's uncompressed run lengths: column by column, starting with background."""

    size: tuple[int, int] = Field(description="Height and width.", examples=[[400, 600]])
    counts: list[int]


class Detection(BaseModel):
    label: str
    score: float
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2, in pixels.", examples=[[172, 18, 410, 286]]
    )
    spans: list[tuple[int, int]] | None = Field(
        None, description="Ranges of the caption, in code points.", examples=[[[2, 7]]]
    )
    mask: Mask | None = None
    is_thing: bool | None = Field(None, description="Of a panoptic segment.")


class DetectionsResponse(BaseModel):
    image: str | None = Field(description="The upload's file name.")
    width: int = Field(description="Of the EXIF-oriented image.")
    height: int
    caption: str | None = None
    detections: list[Detection]


class AnswerResponse(DetectionsResponse):
    answer: str
    confidence: float


class Example(BaseModel):
    image: str = Field(description="Its address, relative to the page.")
    about: str
    prompts: dict[str, str] = Field(description="By task.")


class ModelInfo(BaseModel):
    name: str
    device: str
    precision: str
    tasks: list[str]
    classes: list[str] | None = Field(description="What it looks for when given no labels.")
    size: int
    threshold: float
    limits: dict[str, float]
    examples: list[Example]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    waiting: int


class ErrorResponse(BaseModel):
    detail: str = Field(description="What went wrong, and what to change.")
