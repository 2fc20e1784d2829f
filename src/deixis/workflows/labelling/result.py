"""The result of `label`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

REVIEW_PAGE = "review.html"
SKIPPED_LIST = "skipped.txt"


@dataclass(frozen=True)
class Labelling:
    """The counts describe the dataset's files as they now are, with the user's corrections."""

    output_directory: Path
    images: int  # including the frames of videos
    empty: int  # images without a box
    counts: dict[str, int]  # the number of boxes of each class
    image_counts: dict[str, int]  # the number of images with each class
    new: int  # images labelled in this run
    skipped: int  # files that could not be read; `skipped.txt` names them
    notes: tuple[str, ...] = ()  # warnings

    @property
    def review(self) -> Path:
        return self.output_directory / REVIEW_PAGE

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"output_directory": str(self.output_directory)}
