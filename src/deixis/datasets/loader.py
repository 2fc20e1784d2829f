"""The entry points that open a dataset, and the registry of readers."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from deixis.core.arguments import diagnose_arguments
from deixis.core.errors import DatasetError, translate_errors
from deixis.datasets.dataset import GENERATED_FORMAT, Dataset, create_unknown_split_error
from deixis.datasets.files import TASK_FILE, translate_read_errors
from deixis.datasets.format_detection import find_sources
from deixis.datasets.formats import (
    clevr,
    coco,
    cvat,
    flickr30k,
    gqa,
    label_studio,
    labelme,
    odvg,
    phrasecut,
    refcoco,
    voc,
    yolo,
)
from deixis.datasets.parsing.builder import build_dataset
from deixis.datasets.parsing.records import AnnotationSource, ParsedAnnotations
from deixis.datasets.splits import match_split

READERS: dict[str, Callable[[AnnotationSource], ParsedAnnotations]] = {
    "coco": coco.read_annotations,
    "lvis": coco.read_annotations,
    "panoptic": coco.read_annotations,
    "yolo": yolo.read_annotations,
    "voc": voc.read_annotations,
    "labelme": labelme.read_annotations,
    "cvat": cvat.read_annotations,
    "label-studio": label_studio.read_annotations,
    "odvg": odvg.read_annotations,
    "mdetr": coco.read_annotations,
    "refcoco": refcoco.read_annotations,
    "refcocos": refcoco.read_annotations,
    "flickr30k": flickr30k.read_annotations,
    "phrasecut": phrasecut.read_annotations,
    "clevr-ref": clevr.read_expressions,
    "clevr": clevr.read_questions,
    "gqa": gqa.read_annotations,
}


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Cycle collection over millions of new objects would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_gc()
@np.errstate(all="ignore")  # validation reports non-finite coordinates
@diagnose_arguments
def open_dataset(
    path: str | os.PathLike[str],
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    *,
    format: str | None = None,
) -> Dataset:
    """Read a dataset directory or an annotation file in any supported format.

    `images` is the directory of the image files, if they are not in a conventional location. They
    need not exist if the annotations record their sizes. `split` reads only that split, and
    `format` selects among several formats in one directory. Errors in single records are listed
    in `Dataset.problems`; others raise DatasetError. A URI such as `scenes:refer?count=1000&seed=9`
    opens generated scenes.
    """
    if (uri := os.fspath(path)).startswith(f"{GENERATED_FORMAT}:"):
        from deixis.datasets.scenes import open_scenes  # it imports Numba

        return resolve_dataset(open_scenes(uri), images, split)
    path, directory = (
        make_absolute_path(path),
        None if images is None else make_absolute_path(images),
    )
    if not path.exists():
        raise DatasetError(f"There is no file or directory {path}.")
    if directory and not directory.is_dir():
        raise DatasetError(f"images must be an existing directory, got {directory}")
    if format is not None and format not in READERS:
        raise DatasetError(f"format must be one of {', '.join(READERS)}, got {format!r}")
    with translate_errors(DatasetError, f"Cannot read {path}"):
        return _read_dataset(path, directory, split, format)


def _read_dataset(
    path: Path, images: Path | None, split: str | None, format: str | None
) -> Dataset:
    all_sources, problems = find_sources(path, images, format)
    sources = all_sources
    if split and all(source.split for source in sources) and len(sources) > 1:
        name = _select_split(path, split, [source.split for source in sources])
        sources = [source for source in sources if source.split == name]
    parts = [(source, _read_source(source)) for source in sources]
    if len({parsed.task for _, parsed in parts if parsed.records}) > 1:
        raise DatasetError(f"The files of {path} are for different tasks. Pass one of them.")
    if split:
        name = _select_split(path, split, [r.split for _, part in parts for r in part.records])
        for _, parsed in parts:
            parsed.keep_split(name)
    dataset = build_dataset(path, parts)
    is_borrowing = any(r.is_image_borrowed and not r.caption for _, p in parts for r in p.records)
    if split and is_borrowing and len(sources) < len(all_sources):
        # Only the other splits' annotations show whether the images belong to them.
        return _read_dataset(path, images, None, format).subset(split)
    dataset.problems.extend(problems)
    if not dataset.samples:
        causes = "".join(f"\n{problem}" for problem in dataset.problems[:5])
        raise DatasetError(f"{path} has no usable samples.{causes}")
    return dataset


def resolve_dataset(
    dataset: Dataset | str | os.PathLike[str],
    images: str | os.PathLike[str] | None,
    split: str | None,
    format: str | None = None,
) -> Dataset:
    """Open a path, or select `split` of a dataset that is already open."""
    if not isinstance(dataset, Dataset):
        return open_dataset(dataset, images, split, format=format)
    return dataset.subset(split) if split else dataset


def resolve_task_directory(
    dataset: Dataset | str | os.PathLike[str], task: str | None
) -> Dataset | str | os.PathLike[str]:
    """Return the subdirectory for `task` if `deixis scenes` wrote one, otherwise `dataset`."""
    if task and not isinstance(dataset, Dataset):
        directory = make_absolute_path(dataset) / task
        if os.path.isfile(directory / TASK_FILE):  # noqa: PTH113  # Path's raises on odd names
            return directory
    return dataset


def make_absolute_path(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path. Symlinks are kept, so that siblings are those the user sees."""
    path = Path(path).expanduser()
    return path.resolve() if ".." in path.parts else path.absolute()


def _read_source(source: AnnotationSource) -> ParsedAnnotations:
    with translate_read_errors(source.files[0]):
        parsed = READERS[source.format](source)
    for record in parsed.records:
        record.split = record.split or source.split
    if parsed.skipped:
        counts = ", ".join(
            f"{annotation_type} ({count:,})" for annotation_type, count in parsed.skipped.items()
        )
        location = source.files[0] if len(source.files) == 1 else source.root
        parsed.report_problem(
            location,
            f"annotations other than boxes and masks are skipped: {counts}",
            is_error=False,
        )
    return parsed


def _select_split(path: Path, requested: str, splits: list[str | None]) -> str:
    names = [name for name in dict.fromkeys(splits) if name]
    name = match_split(requested, names)
    if name is None:
        raise create_unknown_split_error(path, requested, names)
    return name
