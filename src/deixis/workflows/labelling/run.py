"""`label`."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET, DEFAULT_OPEN_VOCABULARY
from deixis.core.arguments import diagnose_arguments
from deixis.core.atomic_write import require_owned_directory, write_atomically
from deixis.core.errors import DatasetError, DeixisError, ImageError
from deixis.core.prompt import Labels, Threshold
from deixis.datasets.files import list_directory, write_chunks
from deixis.datasets.loader import make_absolute_path
from deixis.datasets.writer import get_writer
from deixis.media.sources import Source
from deixis.media.video import check_stride
from deixis.predict import loading
from deixis.predict.model import Model
from deixis.predict.options import DetectOptions, PostprocessOptions
from deixis.workflows.labelling.additions import roll_back_additions
from deixis.workflows.labelling.cluster import label_on_cluster
from deixis.workflows.labelling.dataset_state import DatasetState
from deixis.workflows.labelling.journal import Journal, has_journal, open_journal
from deixis.workflows.labelling.label_files import LABEL_FORMATS
from deixis.workflows.labelling.label_writer import add_labels, add_yolo_splits, require_extensible
from deixis.workflows.labelling.labeller import Labeller, set_thresholds
from deixis.workflows.labelling.media_writer import MediaWriter
from deixis.workflows.labelling.ray_session import LOCAL_ADDRESS, connect_ray
from deixis.workflows.labelling.records import JournalEntry
from deixis.workflows.labelling.result import REVIEW_PAGE, SKIPPED_LIST, Labelling
from deixis.workflows.labelling.review import Review, escape_unprintable
from deixis.workflows.labelling.source_files import SourceFiles, SourceIndex


@diagnose_arguments
def label(
    sources: Source | Iterable[Source],
    labels: Labels | None = None,
    output: Source | None = None,
    format: str = "coco",
    *,
    model: Source | Model | None = None,
    threshold: Threshold = None,
    size: int | None = None,
    masks: bool | None = None,
    stride: int = 1,
    track: bool = True,
    copy_images: bool = True,
    ray: bool | str = False,
    workers: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    architecture: str | None = None,
    compile: bool = False,
    on_error: Callable[[ImageError], object] | None = None,
    on_progress: Callable[[float, int], object] | None = None,
    **postprocess_options: Unpack[PostprocessOptions],
) -> Labelling:
    """Label images and videos into the directory `output`.

    The same call resumes and adds new files. It never replaces, deletes or restores anything in the
    dataset. Sources are files, directories, patterns, or text files that list paths. `labels`,
    `threshold`, `size`, `masks` and `postprocess_options` are those of `Model.detect`; `stride`
    and `track` those of `Model.detect_video`. `copy_images=False` links the images.
    `ray` is True for workers on this machine, or a cluster's address.
    A file that cannot be read is skipped, and its error is logged or passed to `on_error`.
    `on_progress` receives the number of finished files, with a fraction for videos, and the total.
    """
    if output is None:
        raise DeixisError("output must be the directory for the labels, got None.")
    if workers is not None and not (isinstance(workers, int) and workers >= 1):
        raise DeixisError(f"workers must be an integer >= 1, got {workers!r}.")
    if workers is not None and not ray:
        raise DeixisError("workers requires ray=True (--ray).")
    if format not in LABEL_FORMATS:
        raise DatasetError(
            f"format must be one of {', '.join(LABEL_FORMATS)}, got {format!r}. "
            "`deixis convert` writes the other formats from these."
        )
    if "masks" not in get_writer(format).holds:
        if masks or postprocess_options.get("segmenter"):
            raise DeixisError(f"{format} cannot store masks. Choose coco, yolo or label-studio.")
        masks = False
    directory, stride = make_absolute_path(output), check_stride(stride)
    options = DetectOptions.parse(labels, threshold, size, masks=masks, **postprocess_options)
    require_owned_directory(directory, DatasetError, is_managed=has_journal)
    files = SourceFiles([sources] if isinstance(sources, str | os.PathLike) else list(sources))
    model_source = model or (DEFAULT_OPEN_VOCABULARY if options.labels else DEFAULT_CLOSED_SET)
    if not isinstance(model, Model):
        local_device = "auto" if ray and device != "cpu" else device
        model = loading.load_detector(
            model_source, local_device, precision, architecture, compile=compile and not ray
        )
    labeller = Labeller(model, options, stride)

    with open_journal(directory) as journal:
        roll_back_additions(journal)
        if threshold is None and (stored := journal.get_settings()):
            labeller = _adopt_thresholds(labeller, model, stored)
        journal.require_settings(labeller.get_settings() | {"format": format, "track": track})
        index = SourceIndex(journal, files)
        if task_count := index.total_count - index.done_count:  # fail now, and not after hours
            require_extensible(journal, format)
        with ExitStack() as stack:
            entries = labeller.label_files(index.iter_tasks())
            if ray and task_count:
                client = stack.enter_context(connect_ray(LOCAL_ADDRESS if ray is True else ray))
                load_arguments = {
                    "model": make_absolute_path(model_source)
                    if not isinstance(model_source, Model) and Path(model_source).exists()
                    else model_source,
                    "device": device,
                    "precision": model.precision,
                    "architecture": architecture,
                    "compile": compile,
                }
                entries = label_on_cluster(
                    client, index.iter_tasks(), task_count, load_arguments, labeller, workers
                )
            new_count = _record_entries(entries, journal, index, on_error, on_progress)
        class_names = [category.name for category in labeller.categories]
        media = MediaWriter(journal, index, format, class_names, copy_images, stride, track)
        # A model's name can be a path, which does not belong in a dataset that may be shared.
        attribution = f"Model-labelled with deixis and {escape_unprintable(Path(model.name).name)}"
        return _update_dataset(media, labeller, attribution, new_count)


def _adopt_thresholds(labeller: Labeller, model: Model, stored: dict[str, Any]) -> Labeller:
    """A job keeps its thresholds when the model's defaults change."""
    settings = labeller.get_settings()
    names = list(settings["labels"][0])
    if names != stored["labels"][0] or settings["threshold"] == stored["threshold"]:
        return labeller
    options = set_thresholds(labeller.options, names, stored["threshold"])
    return Labeller(model, options, labeller.stride)


def _record_entries(
    entries: Iterable[JournalEntry],
    journal: Journal,
    index: SourceIndex,
    on_error: Callable[[ImageError], object] | None,
    on_progress: Callable[[float, int], object] | None,
) -> int:
    """Return the number of images labelled."""
    report_progress = on_progress or (lambda *_: None)
    report_error = on_error or logging.getLogger("deixis").warning
    new_count, done_count, fractions = 0, index.done_count, dict[int, float]()
    report_progress(done_count, index.total_count)
    for entry in entries:
        journal.add_entry(entry)
        new_count += entry.labels is not None
        fractions[entry.source_id] = entry.progress
        if entry.progress == 1:
            done_count += 1
            del fractions[entry.source_id]
        if entry.error:
            report_error(ImageError(entry.error))
        report_progress(done_count + sum(fractions.values()), index.total_count)
    return new_count


def _update_dataset(
    media: MediaWriter, labeller: Labeller, attribution: str, new_count: int
) -> Labelling:
    """Add what the journal has and the dataset never had, then describe the dataset."""
    journal, index, format_name = media.journal, media.sources, media.format_name
    is_new_dataset = not list_directory(journal.directory) and not journal.has_added_labels()
    notes = media.repair_links()
    state = DatasetState(journal, format_name, labeller.categories)
    mapping = state.map_classes()
    notes += media.add_images()
    if add_labels(journal, format_name, mapping, attribution):
        notes += mapping.describe_changes()
        state = DatasetState(journal, format_name, labeller.categories)
    if format_name == "yolo":
        notes += add_yolo_splits(journal, media.class_names)
    if index.moved_count:
        notes.append(
            "Files that were moved, renamed or touched since they were labelled, and were not "
            f"added again: {index.moved_count:,}."
        )
    review = Review(
        state.iter_unedited_images() if is_new_dataset else state.iter_images(), mapping
    )
    result = Labelling(
        journal.directory,
        images=review.image_count,
        empty=review.empty_count,
        counts=dict(review.box_counts),
        image_counts=dict(review.image_counts),
        new=new_count,
        skipped=sum(1 for _ in index.iter_errors()),
        notes=(*notes, *state.warnings),
    )
    with write_atomically(journal.directory / REVIEW_PAGE) as path:
        write_chunks(path, [review.render_page(result, attribution)])
    if result.skipped:
        with write_atomically(journal.directory / SKIPPED_LIST) as path:
            write_chunks(path, (escape_unprintable(error) + "\n" for error in index.iter_errors()))
    else:
        (journal.directory / SKIPPED_LIST).unlink(missing_ok=True)
    return result
