"""Adding the labels of new images to the dataset, and their YOLO splits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from deixis.core.errors import DatasetError
from deixis.core.sample import Category, Sample
from deixis.datasets.files import read_lines, read_yaml, translate_read_errors, write_text
from deixis.datasets.parsing.classes import write_categories
from deixis.datasets.splits import SplitItem, assign_splits
from deixis.datasets.write_context import WriteContext
from deixis.datasets.writer import get_writer
from deixis.workflows.labelling.additions import stage_additions
from deixis.workflows.labelling.class_mapping import ClassMapping
from deixis.workflows.labelling.journal import Journal, State
from deixis.workflows.labelling.label_files import LABEL_FORMATS, append_lines
from deixis.workflows.labelling.records import NO_FRAME, ImageLabels

_YOLO_CONFIG = "data.yaml"
_SPLIT_LISTS = {"train": "train.txt", "val": "val.txt"}


@dataclass(frozen=True)
class _NewSamples:
    """Read from the journal on each iteration, since a writer may iterate several times."""

    journal: Journal
    mapping: ClassMapping
    last_image_id: int

    def __iter__(self) -> Iterator[Sample]:
        for record in self.journal.iter_images(
            "image_id > ? ORDER BY image_id", self.last_image_id
        ):
            labels = ImageLabels.from_json(record.labels, self.mapping.job_names)
            detections = self.mapping.apply(labels.detections)
            yield Sample(None, detections, record.name.partition("/")[2], record.image_id)


def require_extensible(journal: Journal, format_name: str) -> None:
    """Raise if new labels would need a file that the user has removed."""
    name = LABEL_FORMATS[format_name].required_name
    if name and journal.has_added_labels() and not (journal.directory / name).exists():
        raise DatasetError(
            f"Cannot add labels: {journal.directory / name} is missing, and is never written "
            "twice. Restore it, or label into a new directory."
        )


def add_labels(journal: Journal, format_name: str, mapping: ClassMapping, attribution: str) -> bool:
    """Add the labels of each image that is in the dataset and has never had any.

    Return whether there was such an image.
    """
    if not journal.find_image("state = ?", State.IMAGE_ADDED):
        return False
    require_extensible(journal, format_name)
    label_format, directory = LABEL_FORMATS[format_name], journal.directory
    index_name, is_first = label_format.index_name, not journal.has_added_labels()
    with stage_additions(journal, State.LABELS_ADDED) as additions:
        staging_directory = additions.staging_directory
        has_index = index_name and (directory / index_name).exists()
        index_paths = additions.extend_file(index_name) if index_name and has_index else None
        last_image_id, last_annotation_id = _assign_ids(journal, format_name)
        samples = _NewSamples(journal, mapping, last_image_id)
        categories = list(mapping.classes.values())
        get_writer(format_name).write(
            WriteContext(
                staging_directory,
                samples,
                categories,
                None,
                "detect",
                False,
                Counter(),
                attribution,
            )
        )
        if format_name == "yolo":
            _write_yolo_config(staging_directory, categories)
        for name in sorted(x.name for x in staging_directory.iterdir() if x.is_file()):
            if name == index_name:
                continue
            if not (directory / name).exists():
                additions.add_file(name if is_first else None)
            elif label_format.merge_config(*additions.extend_file(name)):
                additions.add_file(name)
        if index_paths:
            label_format.merge_index(*index_paths, last_annotation_id)
        query = f"SELECT id, name, image_id FROM images WHERE state = {State.IMAGE_ADDED}"
        for record_id, name, image_id in journal.iter_snapshot(query):
            additions.add_file(image_id and label_format.get_label_file(name), record_id)
    return True


def _assign_ids(journal: Journal, format_name: str) -> tuple[int, int]:
    """Number the new images after every id that was ever used. Return the previous last ids."""
    label_format, directory = LABEL_FORMATS[format_name], journal.directory
    issued_ids = journal.execute("SELECT max(image_id), max(last_annotation_id) FROM images")
    last_image_id, last_annotation_id = (
        max(issued_id or 0, stored_id)
        for issued_id, stored_id in zip(
            issued_ids.fetchone(), label_format.read_last_ids(directory), strict=True
        )
    )
    labelled_keys, image_id = label_format.read_label_keys(directory), last_image_id
    for record_id, name in journal.iter_snapshot(
        f"SELECT id, name FROM images WHERE state = {State.IMAGE_ADDED} ORDER BY source_id, frame"
    ):
        if (directory / name).exists() and label_format.get_key(name) not in labelled_keys:
            image_id += 1
            journal.execute("UPDATE images SET image_id = ? WHERE id = ?", image_id, record_id)
    journal.execute(
        "UPDATE images SET last_annotation_id = ? + (SELECT sum(json_array_length(labels, "
        "'$.found.scores')) FROM images WHERE image_id > ?) WHERE image_id > ?",
        *(last_annotation_id, last_image_id, last_image_id),
    )
    return last_image_id, last_annotation_id


def _write_yolo_config(directory: Path, categories: list[Category]) -> None:
    classes = {"nc": len(categories), "names": [category.name for category in categories]}
    write_text(directory / _YOLO_CONFIG, yaml.safe_dump(_SPLIT_LISTS | classes, sort_keys=False))
    write_categories(directory, categories)
    for name in _SPLIT_LISTS.values():
        (directory / name).touch()


def add_yolo_splits(journal: Journal, class_names: list[str]) -> list[str]:
    """Append each new image to train.txt or val.txt. Return warnings."""
    directory, config_path = journal.directory, journal.directory / _YOLO_CONFIG
    if not (config_path.exists() and journal.find_image("state = ?", State.LABELS_ADDED)):
        return []
    with translate_read_errors(config_path):
        config = dict(read_yaml(config_path))
    lists = {
        split: name
        for split, name in _SPLIT_LISTS.items()
        if config.get(split) in (name, f"./{name}") and (directory / name).exists()
    }
    with stage_additions(journal, State.SPLIT_ASSIGNED) as additions:
        if "train" not in lists:
            query = "UPDATE images SET state = ? WHERE state = ?"
            journal.execute(query, State.SPLIT_ASSIGNED, State.LABELS_ADDED)
            return [_describe_custom_splits(config)]
        paths = {split: additions.extend_file(name) for split, name in lists.items()}
        items = _collect_split_items(journal, lists, class_names)
        splits, warnings = assign_splits(list(items.values()), cut_videos=False)
        new_lines = {split: list[str]() for split in lists}
        for (record_id, item), split in zip(items.items(), splits, strict=True):
            if item.split is None:
                split = split if split in lists else "train"
                new_lines[split].append(f"./{item.name}\n")
                additions.add_file(lists[split], record_id)
        for split, lines in new_lines.items():
            append_lines(*paths[split], "".join(lines).encode())
    return warnings


def _collect_split_items(
    journal: Journal, lists: dict[str, str], class_names: list[str]
) -> dict[int, SplitItem]:
    """The images that the lists name, wherever the user has put them, and the new images."""
    split_by_name = {
        line.replace("\\", "/").rpartition("/")[2]: split
        for split, name in lists.items()
        for _, line in read_lines(journal.directory / name)
    }
    items = {}
    # Record ids follow the order in which Ray's workers finish, so they must not order the lists.
    for record in journal.iter_images("state >= ? ORDER BY source_id, frame", State.LABELS_ADDED):
        path = journal.directory / record.name
        split = split_by_name.get(path.name)
        if record.state == State.LABELS_ADDED and (split or not path.exists()):
            query = "UPDATE images SET state = ? WHERE id = ?"
            journal.execute(query, State.SPLIT_ASSIGNED, record.id)
        if path.exists() and (split or record.state == State.LABELS_ADDED):
            classes = frozenset(ImageLabels.from_json(record.labels, class_names).detections.labels)
            video = None if record.frame == NO_FRAME else record.source_id
            items[record.id] = SplitItem(record.name, path, classes, split, video)
    return items


def _describe_custom_splits(config: dict[str, object]) -> str:
    if config.get("train") == config.get("val"):
        return (
            f"{_YOLO_CONFIG} has the same images for train and val, so another trainer's "
            "validation scores are too high. Split them with `deixis convert`."
        )
    return (
        f"{_YOLO_CONFIG} has your own splits, so the new images in images/ were not assigned one."
    )
