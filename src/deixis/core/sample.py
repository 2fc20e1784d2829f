"""The output of dataset readers, and the input of writers, metrics and training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Detections, Span
from deixis.core.errors import DatasetError

SourceId = int | str  # as in the file, except that the string "12" is the number 12
SampleImage = Path | bytes | NDArray[np.uint8]  # a file, its contents, or RGB pixels [H, W, 3]


@dataclass(frozen=True, slots=True)
class Category:
    """A class. `Detections.label_ids` contain its index in the dataset's list, not its `id`."""

    id: SourceId
    name: str
    supercategory: str | None = None
    frequency: str | None = None  # LVIS: "r", "c" or "f"
    is_thing: bool | None = None  # panoptic: False for stuff


@dataclass(frozen=True, slots=True)
class Phrase:
    """The spans of a caption that refer to one or more boxes."""

    text: str
    spans: tuple[Span, ...]
    types: tuple[str, ...] = ()  # Flickr30k Entities: "people", "clothing", ...


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One image with its objects; in a language dataset, one image with one text.

    `detections` are in pixels of the EXIF-oriented image, unclipped, and have no scores. Without a
    caption, `label_ids` index the dataset's `categories`. With one, they index `phrases`, and
    `spans` gives the caption spans of each box. A referring expression is a caption with one
    phrase that covers it, and has no box if nothing matches. A question has an `answer`.

    Readers always fill the columns `crowd` (bool), `area` (float64: the file's own, else the
    mask's, else the box's) and `xywh` ([N, 4] float64: the box before rounding to float32).
    Where they apply: `has_mask` (with `regions`; if False, that region is just the box),
    `is_thing` (panoptic) and `difficult` (marked as difficult or ignored).

    A referring expression may also have `mentions`, for training: every object that it mentions,
    with the `spans` of that object's own noun phrase. The column `referred` marks the targets.
    """

    image: SampleImage | None  # None if the file was not found
    detections: Detections
    name: str  # the image's file name in the source
    image_id: SourceId  # the source's, else a running number; may repeat in another split
    split: str | None = None
    phrases: tuple[Phrase, ...] = ()
    answer: str | None = None
    question_id: SourceId | None = None
    question_type: str | None = None  # also the kind of a referring expression
    absent: frozenset[int] = frozenset()  # label ids known not to be in the image
    incomplete: frozenset[int] = frozenset()  # label ids of which only some objects have a box
    mentions: Detections | None = None
    is_balanced: bool | None = None  # GQA's `isBalanced`, if the file has it

    @property
    def caption(self) -> str | None:
        """The caption, referring expression or question."""
        return self.detections.caption

    @property
    def image_key(self) -> Path | bytes | str:
        """Equal for samples that show one image."""
        return self.image if isinstance(self.image, Path | bytes) else self.name

    def select_phrase_objects(self, phrase: Phrase) -> Detections:
        """Return the boxes of one phrase. Coreferent phrases share their boxes."""
        phrase_spans = set(phrase.spans)
        rows = [
            row
            for row, spans in enumerate(self.detections.spans or [])
            if phrase_spans <= set(spans)
        ]
        return self.detections[rows or slice(0)]

    def require_image(self) -> SampleImage:
        """Return `image`, or raise DatasetError if its file was not found."""
        if self.image is None:
            raise DatasetError(
                f"Cannot find the image {self.name}. Pass its directory with --images."
            )
        return self.image

    def describe_size_mismatch(self, size: tuple[int, int]) -> str | None:
        """Return an error message if the decoded `size` differs from the annotated size."""
        sizes = "{}×{} but is labelled as {}×{}".format(*size, *self.detections.image_size)
        return None if size == self.detections.image_size else f"The image {self.name} is {sizes}."
