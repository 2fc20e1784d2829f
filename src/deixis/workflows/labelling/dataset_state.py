"""The dataset as it now is on disk, with each image paired with the model's original labels."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from deixis.core.detections import Detections
from deixis.core.errors import DatasetError
from deixis.core.sample import Category
from deixis.datasets.loader import open_dataset
from deixis.workflows.labelling.class_mapping import ClassMapping, map_classes
from deixis.workflows.labelling.journal import Journal, State
from deixis.workflows.labelling.label_files import LABEL_FORMATS
from deixis.workflows.labelling.records import ImageLabels


class DatasetImage(NamedTuple):
    name: str  # relative to the output directory
    detections: Detections
    original: ImageLabels | None  # None for an image that the user added or renamed
    uncertainty: float


class DatasetState:
    """Reads the files when they are first needed. Create another after changing them."""

    def __init__(self, journal: Journal, format_name: str, categories: list[Category]) -> None:
        self._journal, self._format_name, self._categories = journal, format_name, categories
        self._class_names = [category.name for category in categories]
        self.warnings: list[str] = []

    def map_classes(self) -> ClassMapping:
        label_format = LABEL_FORMATS[self._format_name]
        classes = label_format.read_classes(
            self._journal.directory, dict(enumerate(self._categories))
        )
        pairs = (
            (image.original.detections, image.detections)
            for image in self.iter_images()
            if image.original
        )
        return map_classes(self._categories, classes, pairs, label_format.declares_classes)

    def iter_images(self) -> Iterator[DatasetImage]:
        for name, detections in self._detections_by_name.items():
            record = self._journal.find_image("name = ?", name) if name.isprintable() else None
            if record and record.image_id:
                original = ImageLabels.from_json(record.labels, self._class_names)
                yield DatasetImage(name, detections, original, record.uncertainty)
            else:
                yield DatasetImage(name, detections, None, 0)

    def iter_unedited_images(self) -> Iterator[DatasetImage]:
        """`iter_images` in constant memory, for a dataset that was created in this run."""
        for record in self._journal.iter_images("state >= ?", State.LABELS_ADDED):
            original = ImageLabels.from_json(record.labels, self._class_names)
            yield DatasetImage(record.name, original.detections, original, record.uncertainty)

    @cached_property
    def _detections_by_name(self) -> dict[str, Detections]:
        if not self._journal.has_added_labels():
            return {}
        directory = self._journal.directory
        path = directory / LABEL_FORMATS[self._format_name].entry_point
        try:
            dataset = open_dataset(path if path.exists() else directory, format=self._format_name)
        except DatasetError as error:
            self.warnings.append(f"The dataset is counted as empty. {error}")
            return {}
        if errors := [problem for problem in dataset.problems if problem.is_error]:
            self.warnings.append(
                f"Errors in the dataset: {len(errors):,}. `deixis check` lists them. "
                f"The first: {errors[0]}"
            )
        return {
            Path(os.path.relpath(sample.image, directory)).as_posix(): sample.detections
            for sample in dataset
            if isinstance(sample.image, Path)
        }
