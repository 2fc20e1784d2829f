"""Writes a dataset in any format, into a new directory."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from deixis.core.atomic_write import stage_directory
from deixis.core.errors import DatasetError
from deixis.core.sample import Sample
from deixis.datasets.dataset import Dataset
from deixis.datasets.files import IGNORE_FILE, normalize_file_name
from deixis.datasets.formats import coco, label_studio, odvg, voc, yolo
from deixis.datasets.formats.yolo_layout import is_label_name
from deixis.datasets.image_search import split_extension
from deixis.datasets.mask_writers import write_coco_polygons, write_cutouts, write_rotated_boxes
from deixis.datasets.write_context import WriteContext, count_masks, get_flag_column
from deixis.media.image_copy import copy_image

IMAGE_MODES = ("copy", "link", "none")
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[. ]|[. ]$')
_MAX_STEM_BYTES = 200  # bytes; file systems allow 255 for the whole name


@dataclass(frozen=True, slots=True)
class Writer:
    write: Callable[[WriteContext], None]
    holds: str  # the keys of `_count_features` that the format supports
    image_folder: str = "images"
    file_per_image: bool = False
    needs_size: bool = False


WRITERS = {
    "coco": Writer(
        coco.write_annotations,
        "masks captions mentions answers types difficult scores federated tracks",
    ),
    "yolo": Writer(yolo.write_annotations, "masks", file_per_image=True, needs_size=True),
    "voc": Writer(voc.write_annotations, "difficult", "JPEGImages", file_per_image=True),
    "label-studio": Writer(label_studio.write_annotations, "masks scores", needs_size=True),
    "odvg": Writer(odvg.write_annotations, "captions"),
    "yolo-obb": Writer(write_rotated_boxes, "masks", file_per_image=True, needs_size=True),
    "cutouts": Writer(lambda x: write_cutouts(x, sanitize_file_name), "masks", file_per_image=True),
}
WRITERS["coco-polygons"] = replace(WRITERS["coco"], write=write_coco_polygons)


def get_writer(format: str) -> Writer:
    if format not in WRITERS:
        raise DatasetError(f"format must be one of {', '.join(WRITERS)}, got {format!r}")
    return WRITERS[format]


def check_writable(dataset: Dataset, format: str, image_files: str) -> None:
    writer = get_writer(format)
    if image_files not in IMAGE_MODES:
        raise DatasetError(
            f"image_files must be one of {', '.join(IMAGE_MODES)}, got {image_files!r}"
        )
    if "captions" not in writer.holds and any(s.caption is not None for s in dataset):
        raise DatasetError(f"{format} stores classes, not captions. Convert to coco or odvg.")
    for sample in dataset:
        if writer.needs_size and len(sample.detections) and 0 in sample.detections.image_size:
            raise DatasetError(f"{format} needs the size of {sample.name}. Pass --images.")


def write_dataset(
    dataset: Dataset,
    output_directory: Path,
    format: str,
    image_files: str = "copy",
    on_progress: Callable[[int, int], None] | None = None,
    is_nested: bool = False,
) -> dict[str, int]:
    """`output_directory` must be new or empty. Returns the losses, with counts.

    `is_nested` marks the output, so that it is not read as part of a dataset that contains it.
    """
    check_writable(dataset, format, image_files)
    writer = get_writer(format)
    losses = _count_losses(dataset, writer)
    counter = count(1)

    def on_image() -> None:
        if on_progress:
            on_progress(next(counter), len(dataset))

    with stage_directory(output_directory, DatasetError) as staging:
        splits = _group_by_split(dataset)
        for split, samples in splits.items():
            split_directory = staging / (split or "")
            if writer.file_per_image or image_files != "none":
                samples = _assign_file_names(samples, writer.file_per_image, losses)
            if image_files != "none" and format != "cutouts":
                image_directory = split_directory / writer.image_folder
                _write_images(samples, image_directory, image_files == "link", losses, on_image)
            federated = dataset.is_federated
            writer.write(
                WriteContext(
                    split_directory,
                    samples,
                    dataset.categories,
                    split,
                    dataset.task,
                    federated,
                    losses,
                )
            )
        if format.startswith("yolo"):
            yolo.write_config(staging, list(splits), dataset.categories)
        if is_nested:
            (staging / IGNORE_FILE).touch()
    return {loss: int(amount) for loss, amount in losses.items() if amount}


def _count_features(sample: Sample) -> Iterator[tuple[str, str, int]]:
    """A sample's data beyond boxes and classes, as (key, description, count)."""
    detections = sample.detections
    yield "masks", "masks", count_masks(detections)
    yield (
        "difficult",
        "marks of difficult objects",
        int(get_flag_column(detections, "difficult").sum()),
    )
    yield "scores", "scores", 0 if detections.scores is None else len(detections)
    yield "tracks", "track ids", len(detections) if "track_id" in detections.columns else 0
    yield "answers", "answers", sample.answer is not None
    yield "mentions", "noun phrases within referring expressions", len(sample.mentions or ())
    typed_phrase_count = sum(bool(phrase.types) for phrase in sample.phrases)
    yield (
        "types",
        "types of phrases or questions",
        typed_phrase_count + (sample.question_type is not None),
    )
    has_class_lists = bool(sample.absent or sample.incomplete)
    yield "federated", "lists of absent or partly labelled classes", has_class_lists


def _count_losses(dataset: Dataset, writer: Writer) -> Counter[str]:
    losses: Counter[str] = Counter()
    supported_features = writer.holds.split()
    for sample in dataset:
        for key, description, amount in _count_features(sample):
            if amount and key not in supported_features:
                losses[f"{description} were left out"] += amount
    return losses


def _group_by_split(dataset: Dataset) -> dict[str | None, list[Sample]]:
    groups = defaultdict(list)
    for sample in dataset:
        groups[sample.split].append(sample)
    if len(groups) < 2:
        return {None: list(dataset)}
    name_counts: Counter[str] = Counter()
    return {
        _reserve_unique_stem(sanitize_file_name(name or "unsplit"), "", name_counts): group
        for name, group in groups.items()
    }


def _assign_file_names(samples: list[Sample], by_stem: bool, losses: Counter[str]) -> list[Sample]:
    """Names that cannot escape the directory and are unique per image, on any file system."""
    names: dict[object, str] = {}
    name_counts: Counter[str] = Counter()
    renamed = []
    paths = [sample.name.replace("\\", "/").split("/") for sample in samples]
    common_count = _count_common_directories(paths)
    for sample, path in zip(samples, paths, strict=True):
        # Captions of one image share its file; two sets of boxes cannot share a label file.
        key = sample if by_stem else sample.image_key
        if key not in names:
            *directories, file = path[common_count:]
            stem, extension = split_extension(file)
            if isinstance(sample.image, bytes) and not extension:
                extension = ".png" if sample.image.startswith(b"\x89PNG") else ".jpg"
            if by_stem:
                name = _reserve_unique_stem(sanitize_label_stem(stem), "", name_counts) + extension
            else:
                subdirectories = [name for name in directories if name not in ("", ".", "..")]
                stem = "/".join(map(sanitize_file_name, [*subdirectories, stem]))
                name = _reserve_unique_stem(stem, extension, name_counts) + extension
            names[key] = name
            is_renamed = split_extension(name.rpartition("/")[2])[0] != split_extension(file)[0]
            losses["images were renamed, to be safe and distinct"] += is_renamed
        renamed.append(replace(sample, name=names[key]))
    return renamed


def _count_common_directories(paths: list[list[str]]) -> int:
    """The number of leading directories that all paths share. The output omits them."""
    levels = zip(*(path[:-1] for path in paths), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def sanitize_file_name(part: str) -> str:
    return (
        _UNSAFE_CHARACTERS.sub("_", part).encode()[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"
    )


def sanitize_label_stem(stem: str) -> str:
    """A safe stem whose text file is not mistaken for a list of classes or of images."""
    return (
        "" if is_label_name(Path(f"{sanitize_file_name(stem)}.txt")) else "_"
    ) + sanitize_file_name(stem)


def _reserve_unique_stem(stem: str, extension: str, name_counts: Counter[str]) -> str:
    key, candidate = normalize_file_name(stem + extension), stem
    while name_counts[normalize_file_name(candidate + extension)]:
        name_counts[key] += 1
        candidate = f"{stem}-{name_counts[key]}"
    name_counts[normalize_file_name(candidate + extension)] += 1
    return candidate


def _write_images(
    samples: list[Sample],
    directory: Path,
    link: bool,
    losses: Counter[str],
    on_image: Callable[[], None],
) -> None:
    written_names = set()
    for name, image in ((sample.name, sample.image) for sample in samples):
        on_image()
        if name in written_names:
            continue
        written_names.add(name)
        if image is None:
            losses["image files were not found, so only their annotations are written"] += 1
        elif isinstance(image, np.ndarray):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / name, "PNG")
        elif copy_image(image, directory / name, link):
            losses["images were re-encoded to apply their EXIF orientation"] += 1
