"""`deixis.convert`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deixis.core.arguments import diagnose_arguments
from deixis.core.atomic_write import require_owned_directory
from deixis.core.errors import DatasetError
from deixis.core.sample import Sample
from deixis.datasets import Dataset
from deixis.datasets.loader import make_absolute_path, resolve_dataset
from deixis.datasets.operations import (
    merge_datasets,
    rename_classes,
    select_classes,
    split_dataset,
)
from deixis.datasets.splits import compute_image_digest
from deixis.datasets.writer import check_writable, get_writer, write_dataset
from deixis.predict.options import SegmenterLike, check_segmenter

type DatasetLike = Dataset | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Conversion:
    dataset: Dataset  # after the operations, with its `problems`
    output_directory: Path
    losses: dict[str, int]  # descriptions of what was omitted or changed, with counts
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": str(self.output_directory),
            "samples": len(self.dataset),
            "classes": self.dataset.class_names,
            "splits": self.dataset.splits,
            "losses": self.losses,
            "warnings": self.warnings,
            "problems": [str(problem) for problem in self.dataset.problems],
        }


@diagnose_arguments
def convert(
    dataset: DatasetLike | Sequence[DatasetLike],
    out: str | os.PathLike[str],
    to: str = "coco",
    *,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    format: str | None = None,
    rename: Mapping[str, str] | None = None,
    classes: Iterable[str] | None = None,
    drop_empty: bool = False,
    ratios: Mapping[str, float] | None = None,
    seed: int = 0,
    image_files: str = "copy",
    boxes_only: bool = False,
    masks: bool = False,
    segmenter: SegmenterLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    on_progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    """Write a dataset into a new or empty directory.

    `to` is coco, coco-polygons, yolo, yolo-obb, voc, label-studio, odvg or cutouts. `masks` gives
    each box without a mask one from `segmenter`; if interrupted, the same call resumes.
    A list of datasets is merged. Then `rename`, `classes`, `drop_empty` and `ratios` apply, in that
    order. Several splits are written to `out/<split>/`. `image_files` is "copy", "link" or "none".
    `images`, `split` and `format` are those of `open_dataset`.
    """
    output_directory = make_absolute_path(out)
    check_segmenter(segmenter, None)
    writer, masks = get_writer(to), masks or segmenter is not None  # checked before a long read
    if masks and (boxes_only or "masks" not in writer.holds):
        cause = "boxes_only" if boxes_only else f"the format {to}"
        raise DatasetError(f"masks cannot be combined with {cause}, which stores no masks.")
    require_owned_directory(output_directory, DatasetError)
    inputs = dataset if isinstance(dataset, list | tuple) else [dataset]
    sources = [resolve_dataset(source, images, split, format) for source in inputs]  # type: ignore[arg-type]
    dataset, warnings = _remove_validation_copies(merge_datasets(sources))
    if rename:
        dataset = rename_classes(dataset, rename)
    if classes is not None:
        dataset = select_classes(dataset, classes)
    if drop_empty:
        dataset = replace(dataset, samples=[x for x in dataset if len(x.detections)])
    if ratios is not None:
        dataset = split_dataset(dataset, ratios, seed=seed)
    if to.startswith("yolo") and "val" not in (dataset.splits if len(dataset.splits) > 1 else []):
        warnings.append(
            "data.yaml has no `val` split, which Ultralytics requires. Hold one out with "
            "--ratios 85/15."
        )
    mask_job = None
    if masks:
        from deixis.predict.segmentation.segmenter import load_segmenter
        from deixis.workflows.dataset_masks import MaskJob

        check_writable(dataset, to, image_files)
        mask_job = MaskJob(load_segmenter(segmenter, device, precision), output_directory)
        dataset = mask_job.add_masks(dataset, on_progress)
    if to == "cutouts" and (boxes_only or not any(x.detections.regions for x in dataset)):
        raise DatasetError("cutouts requires masks, and the dataset has none. Pass --masks.")
    output = replace(dataset, samples=list(map(_remove_masks, dataset))) if boxes_only else dataset
    is_nested = any(output_directory.is_relative_to(source.path) for source in sources)
    losses = write_dataset(output, output_directory, to, image_files, on_progress, is_nested)
    if mask_job:
        losses |= +mask_job.losses
        mask_job.remove_cache()
    return Conversion(dataset, output_directory, losses, warnings)


def _remove_validation_copies(dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Removes `val` if it only repeats images of `train`, as in many YOLO configurations."""
    training = [sample for sample in dataset if sample.split == "train"]
    validation = [sample for sample in dataset if sample.split == "val"]
    if not validation or not {x.name for x in validation} <= {x.name for x in training}:
        return dataset, []

    def get_key(sample: Sample) -> object:
        return compute_image_digest(sample.image) or sample, sample.caption

    training_keys = set(map(get_key, training))
    if not all(get_key(sample) in training_keys for sample in validation):
        return dataset, []
    samples = [sample for sample in dataset if sample.split != "val"]
    warning = "Every image of `val` is also in `train`, so `val` was left out. Use --ratios."
    return replace(dataset, samples=samples), [warning]


def _remove_masks(sample: Sample) -> Sample:
    mentions = None if sample.mentions is None else replace(sample.mentions, regions=None)
    return replace(sample, detections=replace(sample.detections, regions=None), mentions=mentions)
