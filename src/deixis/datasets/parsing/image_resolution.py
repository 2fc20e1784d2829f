"""Assignment of one image file to each record, or of an error that says why there is none."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from deixis.datasets.dataset import Problem
from deixis.datasets.files import normalize_file_name
from deixis.datasets.image_search import ImageSearch, split_extension
from deixis.datasets.parsing.records import AnnotationSource, Record

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def resolve_images(parts: list[tuple[AnnotationSource, list[Record]]]) -> list[Problem]:
    """Set `image` and the final `name` of every record."""
    problems: list[Problem] = []
    for source, records in parts:
        search = ImageSearch(source, records)
        search.resolve(lambda record: record.name)
        search.resolve(_get_name_before_upload, _sanitize_upload_name)
        problems += _resolve_declared_names(search, records)
    problems += _reject_borrowed_images([record for _, records in parts for record in records])
    for _, records in parts:
        for record in records:
            if isinstance(record.image, Path) and not split_extension(record.name)[1]:
                record.name = record.name[: record.name.rfind("/") + 1] + record.image.name
        _disambiguate_names(records)
        problems += _report_missing_images(records)
    return problems


def _get_name_before_upload(record: Record) -> str | None:
    return _UPLOAD_PREFIX.sub("", _get_base_name(record.name)) if record.is_uploaded else None


def _sanitize_upload_name(stem: str) -> str:
    """Label Studio stores `site photo (1).jpg` as `site_photo_1.jpg`."""
    return re.sub(r"[^-\w.]", "", normalize_file_name(stem).strip().replace(" ", "_"))


def _get_base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def _resolve_declared_names(search: ImageSearch, records: list[Record]) -> Iterator[Problem]:
    """Prefer the image with a per-image file's own stem, since users rename both together."""
    records = [record for record in records if record.declared_name]
    matches = search.find_matches(records, [record.declared_name or "" for record in records])
    for record, match in zip(records, matches, strict=True):
        # The declared name may add the extension or the directory that the stem lacks.
        is_specific = match and len(match.paths) == 1 and match.is_literal and record.image
        if (
            match
            and is_specific
            and normalize_file_name(match.paths[0].stem) == normalize_file_name(record.name)
        ):
            record.image = match.paths[0]
    search.resolve(lambda record: record.declared_name)
    for record in records:
        name, image = _get_base_name(record.declared_name or ""), record.image
        if not isinstance(image, Path):
            record.name = name
        elif normalize_file_name(name) not in (
            normalize_file_name(image.name),
            normalize_file_name(image.stem),
        ):
            cause = f"it names the image {name}, but belongs to {image.name}"
            yield record.create_problem(cause, is_error=False)


def _reject_borrowed_images(records: list[Record]) -> Iterator[Problem]:
    """Keep an image from another split's directory only if that split does not use it."""
    borrowers = [r for r in records if r.is_image_borrowed and r.caption is None]
    if not borrowers:
        return
    owners = {record.image: record.split for record in records if not record.is_image_borrowed}
    examples = {}
    for record in borrowers:
        if record.image in owners:
            record.missing_cause = f"{record.image!s} belongs to the split {owners[record.image]}"
            record.image = None
        else:
            examples[record.split] = record
    for split, record in examples.items():
        cause = f"the split {split} has no image directory; it uses files such as {record.image!s}"
        yield record.create_problem(cause, is_error=False)


def _disambiguate_names(records: list[Record]) -> None:
    """Add directories to names: per-image formats call both a/1.jpg and b/1.jpg `1.jpg`."""
    name_counts = Counter((record.split, record.name) for record in records)
    duplicates = defaultdict(list)
    for record in records:
        if name_counts[record.split, record.name] > 1 and isinstance(record.image, Path):
            duplicates[record.split, record.name].append((record, record.image))
    for group in duplicates.values():
        if len(images := {image for _, image in group}) > 1:
            common_directory = os.path.commonpath(list(images))
            for record, image in group:
                record.name = image.relative_to(common_directory).as_posix()


def _report_missing_images(records: list[Record]) -> Iterator[Problem]:
    missing = {(r.file, r.name): r for r in records if r.image is None}
    if missing and not any(record.image or record.missing_cause for record in records):
        record = records[0]
        cause = f"no images were found (it names {len(missing):,}, such as {record.name})"
        yield record.create_problem(f"{cause}; pass their directory with --images", is_error=False)
        return
    for record in missing.values():
        detail = f": {record.missing_cause}" if record.missing_cause else ""
        yield record.create_problem(f"the image {record.name} was not found{detail}")
