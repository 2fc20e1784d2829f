"""`deixis.scenes`: generated scenes as files."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from deixis.core.arguments import diagnose_arguments
from deixis.core.atomic_write import stage_directory
from deixis.core.errors import DatasetError
from deixis.datasets.files import IGNORE_FILE, TASK_FILE
from deixis.datasets.formats import coco
from deixis.datasets.loader import make_absolute_path
from deixis.datasets.scenes import TASKS, Scenes
from deixis.datasets.scenes.layout import HEIGHT
from deixis.datasets.write_context import WriteContext
from deixis.media.images import read_image

MAX_WRITTEN_SCENES = 1_000_000


@diagnose_arguments
def scenes(
    directory: str | os.PathLike[str],
    count: int = 1000,
    seed: int = 0,
    *,
    pairs: str = "all",
    size: int = HEIGHT,
    cone: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> dict[str, Path]:
    """Write scenes into a new or empty directory, and return the dataset of each task.

    `pairs` is "all", "seen" (without four colour-shape pairs) or "held-out" (about those four).
    `size` is the height in pixels. With `cone`, every scene has that fourth shape.
    `on_progress` receives the work done and its total.
    """
    directory, dataset = (
        make_absolute_path(directory),
        Scenes("detect", count, seed, pairs, size, cone),
    )
    if count > MAX_WRITTEN_SCENES:
        raise DatasetError(
            f"count must be at most {MAX_WRITTEN_SCENES:,}, got {count:,}. To train on more, pass "
            f"'{dataset.address}' instead of a directory."
        )
    subdirectories = {task: "" if task == "detect" else task for task in TASKS}
    report_progress = on_progress or (lambda done, total: None)
    total = count * (1 + len(TASKS))
    with stage_directory(directory, DatasetError) as staging_directory:
        (staging_directory / "images").mkdir()
        for done, sample in enumerate(dataset, 1):
            read_image(sample.require_image()).save(staging_directory / "images" / sample.name)
            report_progress(done, total)
        for number, (task, subdirectory) in enumerate(subdirectories.items(), 2):
            samples, task_directory = replace(dataset, task=task), staging_directory / subdirectory
            classes, source = samples.categories, samples.address
            coco.write_annotations(
                WriteContext(task_directory, samples, classes, None, task, False, Counter(), source)
            )
            if subdirectory:
                (task_directory / IGNORE_FILE).touch()
                (task_directory / TASK_FILE).touch()
            report_progress(number * count, total)
    return {task: directory / subdirectory for task, subdirectory in subdirectories.items()}
