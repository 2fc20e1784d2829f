"""The format-independent representation of a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from deixis.core.errors import DatasetError
from deixis.core.sample import Category, Sample, SourceId
from deixis.datasets.splits import match_split

Task = Literal["detect", "segment", "panoptic", "ground", "refer", "ask"]
GENERATED_FORMAT = "scenes"  # the format of a dataset whose samples are made on demand
_MAX_GENERATED_PIXELS = 2**30  # in memory at once; each takes four bytes


@dataclass(frozen=True, slots=True)
class Problem:
    """An error or warning about a dataset file, and how the reader handled it."""

    file: Path
    cause: str
    is_error: bool = True  # True if data is left out or unreliable; False for a warning
    split: str | None = None

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A sequence of `Sample`s, in the source's order.

    `task` is "segment" if every object has a mask (its boxes are usable for detection too) and
    "detect" for other class datasets; "ground", "refer" and "ask" have captions and no classes.
    Image files may be missing: see `Sample.image` and `problems`.
    """

    path: Path
    format: str  # "coco", "lvis", "yolo", ...
    task: Task
    categories: list[Category]  # includes unused ones; two may share a name
    samples: Sequence[Sample]
    problems: list[Problem]
    # One id per category, for the splits whose files number their categories differently.
    category_ids_by_split: dict[str, list[SourceId]] = field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.categories]

    @property
    def splits(self) -> list[str]:
        """The named splits. "valid", "validation" and "val2017" are all called "val"."""
        if self.is_generated:
            return []
        return [name for name in dict.fromkeys(sample.split for sample in self.samples) if name]

    @property
    def is_generated(self) -> bool:
        """Whether samples are generated on each access; there may be too many to iterate over."""
        return self.format == GENERATED_FORMAT and not isinstance(self.samples, list)

    @property
    def is_federated(self) -> bool:
        """Whether classes that are neither present nor `absent` are unknown, as in LVIS."""
        return self.format == "lvis"

    def materialize_samples(self) -> "Dataset":
        """Return the dataset with its generated samples materialized, for repeated iteration."""
        if not self.is_generated:
            return self
        width, height = self[0].detections.image_size
        if len(self) > (max_count := _MAX_GENERATED_PIXELS // (width * height)):
            raise DatasetError(
                f"{self.path} is too large to hold in memory: count must be <= {max_count}, "
                f"got {len(self)}. "
                "Lower it, or write the dataset with `deixis scenes`."
            )
        return replace(self, samples=list(self.samples))

    def subset(self, split: str) -> "Dataset":
        """Return one split. Its categories have the same order, and the ids of its own file."""
        selected = match_split(split, self.splits)
        if not selected:
            raise create_unknown_split_error(self.path, split, self.splits)
        ids = self.category_ids_by_split.get(selected) or [c.id for c in self.categories]
        return replace(
            self,
            categories=[replace(c, id=key) for c, key in zip(self.categories, ids, strict=True)],
            category_ids_by_split={},
            samples=[sample for sample in self.samples if sample.split == selected],
            problems=[problem for problem in self.problems if problem.split in (None, selected)],
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    def __repr__(self) -> str:
        return (
            f"Dataset({self.format}, {self.task}: {len(self)} samples, "
            f"{len(self.categories)} classes, splits {self.splits}, {len(self.problems)} problems)"
        )


def create_unknown_split_error(path: Path, split: str, available: list[str]) -> DatasetError:
    choices = f"Its splits are: {', '.join(available)}." if available else "It has no splits."
    return DatasetError(f"{path} has no split {split!r}. {choices}")
