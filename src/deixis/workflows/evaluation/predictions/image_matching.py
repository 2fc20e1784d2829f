"""Finding the samples that the entries of a predictions file refer to."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import takewhile
from pathlib import Path

from deixis.core.errors import DatasetError
from deixis.core.sample import Sample, SourceId
from deixis.datasets.files import normalize_file_name, parse_source_id
from deixis.datasets.image_search import split_extension
from deixis.datasets.splits import parse_exact_split_name
from deixis.workflows.evaluation.job import EvaluationJob
from deixis.workflows.evaluation.predictions.file import PredictionsFile, find_field, parse_text

PathParts = tuple[str, ...]  # of a path, from the file name upwards


def match_images(file: PredictionsFile, job: EvaluationJob) -> list[list[int]]:
    """For each entry, the samples that show its image."""
    if not file.entries:
        return []
    # In COCO's panoptic form, `file_name` is that of the PNG with the segments.
    name_fields = ("image",) if file.is_panoptic else ("image", "file_name")
    field = find_field(file.entries[:1], *name_fields) or "image_id"
    keys: list[SourceId]
    if field == "image_id":
        keys = file.read_field(field, parse_source_id)
        matches = _match_ids(dict.fromkeys(keys), job)
    else:
        keys = list(file.read_field(field, parse_text))
        matches = _match_names(dict.fromkeys(keys), job.samples)
    unknown_keys = [key for key in dict.fromkeys(keys) if key not in matches]
    # An image directory often contains several splits, but an unknown id means another dataset.
    if unknown_keys and (not matches or field == "image_id"):
        raise DatasetError(
            f"{file.name} has predictions for the {field} {unknown_keys[0]!r}, which is not in "
            f"{job}. Check the dataset and --split."
        )
    if unknown_keys:
        job.notes.append(
            f"Images skipped because they are not in the scored data: {len(unknown_keys):,}, "
            f"such as {unknown_keys[0]}."
        )
    no_samples: list[int] = []
    return [matches.get(key, no_samples) for key in keys]


def _match_ids(ids: Iterable[SourceId], job: EvaluationJob) -> dict[SourceId, list[int]]:
    """Ids are the dataset's, or, as YOLO tools write them, the stems of file names."""
    samples: dict[SourceId, list[int]] = defaultdict(list)
    for index, sample in enumerate(job.samples):
        samples[sample.image_id].append(index)
    ids = list(ids)
    by_id = {key: samples[key] for key in ids if key in samples}
    if len(by_id) == len(ids) and job.has_native_ids:
        return by_id
    by_stem = _match_names(ids, job.samples)
    if len(by_id) == len(by_stem) == len(ids) and by_id != by_stem:
        raise DatasetError(
            f"{job} has no image ids of its own, and the ids of the predictions could be running "
            'numbers or file names. Add a "file_name" to each prediction.'
        )
    if len(by_stem) >= len(by_id):
        return by_stem
    if not job.has_native_ids:
        job.notes.append("Image ids are taken as those that `deixis convert --to coco` gives.")
    return by_id


def _match_names(names: Iterable[SourceId], samples: list[Sample]) -> dict[SourceId, list[int]]:
    """Paths differ between machines, so a name matches the path with the longest common suffix."""
    images: dict[PathParts, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        images[_split_path(sample.image if isinstance(sample.image, Path) else sample.name)].append(
            index
        )
    # Every suffix of every path, with the file's stem too in place of its name.
    by_suffix: dict[tuple[Hashable, ...], list[PathParts]] = defaultdict(list)
    for path in images:
        for file in {path[0], parse_source_id(split_extension(path[0])[0])}:
            for length in range(1, len(path) + 1):
                by_suffix[file, *path[1:length]].append(path)

    claims: dict[PathParts, list[tuple[int, SourceId]]] = defaultdict(list)
    for name in names:
        parts = _split_path(name)
        suffixes = (
            (parse_source_id(parts[0]), *parts[1:length]) for length in range(1, len(parts) + 1)
        )
        common_suffixes = list(takewhile(by_suffix.__contains__, suffixes))
        paths = [
            p
            for p in (by_suffix[common_suffixes[-1]] if common_suffixes else [])
            if _is_same_split(p, parts)
        ]
        if len(paths) > 1:
            first, second = (samples[images[path][0]].name for path in paths[:2])
            raise DatasetError(f"The predictions for {name} could mean {first} or {second}.")
        for path in paths:
            claims[path].append((len(common_suffixes), name))

    matches = {}
    for path, candidates in claims.items():
        longest = max(length for length, _ in candidates)
        best = [name for length, name in candidates if length == longest]
        if len(best) > 1:
            image = samples[images[path][0]].name
            raise DatasetError(
                f"The predictions for {best[0]} and {best[1]} could both be {image}."
            )
        matches[best[0]] = images[path]
    return matches


def _split_path(path: object) -> PathParts:
    return tuple(normalize_file_name(str(path)).replace("\\", "/").split("/")[::-1])


def _is_same_split(first: PathParts, second: PathParts) -> bool:
    """`train/images/1.jpg` is not `val/images/1.jpg`."""
    splits = (
        next(filter(None, map(parse_exact_split_name, path[1:3])), None) for path in (first, second)
    )
    return len(set(filter(None, splits))) < 2
