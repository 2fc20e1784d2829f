"""From the job's classes to the dataset's, which its user may renumber, rename or remove."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Category
from deixis.datasets.files import normalize_class_name
from deixis.datasets.write_context import sanitize_xml_text
from deixis.workflows.labelling.label_files import Classes

_MIN_RENAMED_FRACTION = 0.9  # of a class's remaining boxes, which must share one new name
_BOX_TOLERANCE = 0.1  # pixels; covers the rounding of every format


@dataclass(frozen=True)
class ClassMapping:
    job_names: list[str]
    classes: Classes
    numbers: list[int]  # for each job class, its key in `classes`, or -1 if it was removed

    def apply(self, detections: Detections) -> Detections:
        """Renumber and rename `detections`, and leave out those of removed classes."""
        numbers = np.array(self.numbers, np.int64)[detections.label_ids]
        labels = [self.classes[number].name for number in numbers.tolist() if number >= 0]
        return replace(detections[numbers >= 0], labels=labels, label_ids=numbers[numbers >= 0])

    def describe_changes(self) -> list[str]:
        return [
            f"The dataset no longer has the class {name!r}, so its new boxes are "
            + ("left out." if number < 0 else f"labelled {self.classes[number].name!r}.")
            for name, number in zip(self.job_names, self.numbers, strict=True)
            if number < 0 or _normalize_name(self.classes[number].name) != _normalize_name(name)
        ]


def map_classes(
    categories: list[Category],
    classes: Classes,
    label_pairs: Iterable[tuple[Detections, Detections]],
    is_declared: bool = True,
) -> ClassMapping:
    """Match by name. For a name that is gone, follow what the user did with its boxes.

    `label_pairs` has the model's boxes and the current boxes of each image. It is read only if a
    name is gone, or if `is_declared` is False, which means that the boxes alone define the names.
    """
    job_names = [_normalize_name(category.name) for category in categories]
    names = {number: _normalize_name(category.name) for number, category in classes.items()}
    number_by_name = {name: number for number, name in reversed(names.items())}
    numbers = [
        index if names.get(index) == name else number_by_name.get(name, -1)
        for index, name in enumerate(job_names)
    ]
    outcomes = _count_box_outcomes(label_pairs) if -1 in numbers or not is_declared else {}
    classes = dict(classes)
    for index, counts in outcomes.items():
        new_name, number = _find_new_name(counts, job_names), numbers[index]
        if number < 0:
            numbers[index] = number_by_name.get(new_name, -1)
        elif not (is_declared or new_name in number_by_name or counts[job_names[index]]) and (
            new_name and counts[new_name] > 1  # a single changed box is a correction
        ):
            classes[number] = replace(classes[number], name=new_name)
    # For a class without boxes, only a new name at its position in an unchanged list is evidence.
    if len(names) == len(numbers) and all(x in (index, -1) for index, x in enumerate(numbers)):
        for index in (names.keys() & range(len(numbers))) - outcomes.keys():
            numbers[index] = numbers[index] if names[index] in job_names else index
    return ClassMapping([category.name for category in categories], classes, numbers)


def get_box_tolerance(original: Detections) -> float:
    """The difference in pixels up to which a box counts as unedited."""
    # Some formats store a mask in place of its box, which is then the mask's extent.
    return _BOX_TOLERANCE if original.regions is None else 0.02 * max(original.image_size)


def _find_new_name(counts: Counter[str], job_names: list[str]) -> str:
    """The name that nearly all remaining boxes of a class have, or ""."""
    remaining = Counter({name: count for name, count in counts.items() if name})
    for name, count in remaining.most_common(1):
        # A few boxes that went to another of the job's classes are corrections, and not a merge.
        min_count = max(2, counts[""]) if name in job_names else 1
        if count >= max(min_count, _MIN_RENAMED_FRACTION * remaining.total()):
            return name
    return ""


def _count_box_outcomes(
    label_pairs: Iterable[tuple[Detections, Detections]],
) -> dict[int, Counter[str]]:
    """For each job class, the current labels of its boxes. The empty name counts deleted boxes."""
    outcomes: dict[int, Counter[str]] = defaultdict(Counter)
    for original, current in label_pairs:
        tolerance = get_box_tolerance(original)
        unchanged, changed = set[int](), []
        for box, label, index in zip(
            original.boxes, original.labels, original.label_ids, strict=True
        ):
            distances = np.abs(current.boxes - box).max(axis=1)
            rows = [row for row in np.argsort(distances) if distances[row] <= tolerance]
            if same := [row for row in rows if current.labels[row] == label]:
                unchanged.add(same[0])
                outcomes[int(index)][label] += 1
            else:
                changed.append((int(index), rows))
        for index, rows in changed:  # two classes can have a box on one object
            labels = (current.labels[row] for row in rows if row not in unchanged)
            outcomes[index][next(labels, "")] += 1
    return outcomes


def _normalize_name(name: str) -> str:
    """A name as it is read back from any format."""
    text = sanitize_xml_text(name)
    return normalize_class_name(text) if text.strip() else ""
