"""YOLO, in Ultralytics' and Darknet's layouts: one text file per image, normalized coordinates."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import yaml

from deixis.core.errors import DatasetError
from deixis.core.sample import Category
from deixis.datasets.dataset import Problem
from deixis.datasets.files import normalize_file_name, walk_files, write_text
from deixis.datasets.formats.yolo_layout import (
    Layout,
    find_layout,
    has_label_rows,
    list_label_files,
)
from deixis.datasets.formats.yolo_rows import (
    RowType,
    has_visibility_flags,
    infer_row_type,
    parse_row,
    read_rows,
)
from deixis.datasets.image_search import (
    ImageSearch,
    find_sibling_directory,
    index_images,
    split_extension,
)
from deixis.datasets.parsing.classes import (
    get_numbered_categories,
    has_category_file,
    write_categories,
)
from deixis.datasets.parsing.geometry import compute_corners
from deixis.datasets.parsing.polygons import to_single_polygon
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    create_polygon_shape,
    xyxy_to_xywh,
)
from deixis.datasets.splits import find_directory_split
from deixis.datasets.write_context import Row, WriteContext, count_masks, iter_rows

_MAX_NORMALIZED_VALUE = 2  # a box may extend past the edge, but a larger value is in pixels
_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    parsed = ParsedAnnotations("yolo")
    layout = find_layout(source, parsed)
    list_records = _list_config_records if layout.images else _list_label_records
    records = _drop_false_negatives(list_records(source, layout, parsed), source, layout, parsed)
    reader = _LabelReader(layout, parsed, [record.file for record in records if _has_file(record)])
    for record in records:
        record.is_normalized, record.frame = True, CoordinateFrame.DISPLAYED
        with parsed.report_unreadable(record.file):
            if not _has_file(record) or reader.read_shapes(record):
                parsed.records.append(record)
    parsed.categories = [category for _, category in sorted(reader.categories.items())]
    if not layout.names:
        cause = "no data.yaml, .names or classes.txt names the classes; numbers are used"
        parsed.report_problem(source.root, cause, is_error=False)
    return parsed


def _has_file(record: Record) -> bool:
    """Whether `record.file` is a label file; otherwise it is the image."""
    return record.file.suffix.lower() == ".txt"


def _list_config_records(
    source: AnnotationSource, layout: Layout, parsed: ParsedAnnotations
) -> list[Record]:
    """Create a record for each listed image, and for the other label files beside theirs."""

    @cache
    def find_labels(image_directory: Path) -> dict[str, Path]:
        sibling = find_sibling_directory(image_directory, _IMAGE_DIRECTORY_NAMES, "labels")
        directories = filter(None, [image_directory, sibling])
        return {normalize_file_name(f.stem): f for d in directories for f in list_label_files(d)}

    listed, deleted, images_by_label = [], [], defaultdict(set)
    for split, image in layout.images:
        label = find_labels(image.parent).get(normalize_file_name(split_extension(image.name)[0]))
        if label and label.stem != image.stem and label.with_stem(image.stem).is_file():
            label = label.with_stem(image.stem)  # A.txt beside a.txt
        path = image if image.is_file() and not source.images else None
        if label or path or source.images or not image.parent.is_dir():
            listed.append(Record(label or image, image.name, image=path, split=split))
            images_by_label[label].add(image)
        else:
            deleted.append(image)
    if deleted:
        cause = f"{len(deleted):,} listed images have neither a file nor labels, such as this one"
        parsed.report_problem(deleted[0], cause, is_error=False)
    shared = {label for label, images in images_by_label.items() if label and len(images) > 1}
    for label in sorted(shared):
        names = " and ".join(sorted(image.name for image in images_by_label[label]))
        parsed.report_problem(label, f"it matches both {names}; left out")
    directories = dict.fromkeys(image.parent for _, image in layout.images)
    files = dict.fromkeys(file for path in directories for file in find_labels(path).values())
    unlisted = [Record(file, file.stem) for file in files if file not in images_by_label]
    ImageSearch(source, listed + unlisted).resolve(lambda record: record.name)
    parsed.report_unlisted([record for record in unlisted if record.image])
    for record in unlisted:
        if not record.image:  # so that the error is also reported when one split is read
            record.split = find_directory_split(record.file.parent, layout.base_directory)
    return [record for record in listed if record.file not in shared] + unlisted


def _list_label_records(
    source: AnnotationSource, layout: Layout, parsed: ParsedAnnotations
) -> list[Record]:
    """Create a record for each label file, and for the other images beside theirs."""
    records = [
        Record(file, file.stem, split=find_directory_split(file.parent, source.root))
        for file in source.files
        if file.suffix.lower() == ".txt"
    ]
    ImageSearch(source, records).resolve(lambda record: record.name)
    return [*records, *_iter_unlabelled(records)] if source.is_directory else records


def _iter_unlabelled(labelled: list[Record]) -> Iterator[Record]:
    assigned = {record.image for record in labelled}
    directories = {r.image.parent: r.split for r in labelled if isinstance(r.image, Path)}
    for directory, split in directories.items():
        for names in index_images(directory).values():
            for image in (directory / name for name in names):
                if image not in assigned:
                    yield Record(image, image.name, image=image, split=split)


def _drop_false_negatives(
    records: list[Record], source: AnnotationSource, layout: Layout, parsed: ParsedAnnotations
) -> list[Record]:
    """Leave out each image without a label file for which there is a misplaced one."""
    negatives = [record for record in records if not _has_file(record)]
    candidates = {file for file in source.files if file.suffix.lower() == ".txt"}
    for root in _find_label_roots(negatives, layout):
        candidates.update(file for file in walk_files(root) if file.suffix.lower() == ".txt")
    candidates -= {record.file for record in records if record.image}
    unread = [file for file in sorted(candidates) if has_label_rows(file)]
    index = cache(index_images)
    by_stem = {}
    for file in unread:
        directories = file.parent, find_sibling_directory(file.parent, ("labels",), "images")
        if not any(
            len(index(d).get(normalize_file_name(file.stem), ())) == 1 for d in directories if d
        ):
            stem = split_extension(file.stem.removesuffix(".txt"))[0]  # a.jpg.txt, a.txt.txt
            by_stem[normalize_file_name(stem.strip())] = file
    dropped: set[Path] = set()
    for record in negatives:
        if label := by_stem.get(normalize_file_name(split_extension(record.name)[0])):
            cause = (
                f"its labels are not read, since it is not at the label path of {record.file}; "
                "that image is left out"
            )
            parsed.problems.append(Problem(label, cause, split=record.split))
            dropped |= {record.file, label}
    reported = dropped | {record.file for record in records} | {p.file for p in parsed.problems}
    if others := [file for file in unread if file not in reported]:
        cause = "its labels are not read, since it is not at the label path of a listed image"
        parsed.report_problem(others[0], f"{cause} (such files: {len(others):,})", is_error=False)
    return [record for record in records if record.file not in dropped]


def _find_label_roots(negatives: list[Record], layout: Layout) -> set[Path]:
    """Return the directories that may contain the misplaced labels of `negatives`."""
    roots = set()
    for directory in {record.file.parent for record in negatives}:
        if directory.is_relative_to(layout.base_directory):
            roots.add(layout.base_directory)
        elif directory.is_dir():  # the rest of its parent may be unrelated, and large
            labels = find_sibling_directory(directory, _IMAGE_DIRECTORY_NAMES, "labels")
            ancestors = (labels, *labels.parents) if labels else ()
            roots.update([path for path in ancestors if path.name.lower() == "labels"][:1])
    return roots


class _LabelReader:
    def __init__(self, layout: Layout, parsed: ParsedAnnotations, files: list[Path]) -> None:
        self.categories = get_numbered_categories(layout.names, layout.base_directory)
        self._layout, self._parsed, self._files = layout, parsed, files

    def read_shapes(self, record: Record) -> bool:
        """Return False if every row is malformed, so that the image is not used as a negative."""
        rows = read_rows(record.file)
        self._parsed.parse_each(
            record.file, "line", rows, lambda line: record.shapes.append(self._parse_shape(line))
        )
        return bool(record.shapes) or not rows

    def _parse_shape(self, line: str) -> Shape:
        number, *values = parse_row(line)
        category, keypoint_columns = self._get_category(number), self._layout.keypoint_columns
        if len(values) < 4:
            raise ValueError(f"expected a class and four numbers, got {len(values)} numbers")
        if keypoint_columns and len(values) - 4 not in (0, keypoint_columns, keypoint_columns + 1):
            raise ValueError(f"`kpt_shape` needs {keypoint_columns + 4} numbers, got {len(values)}")
        if len(values) == 5:
            self._parsed.skipped["sixth column"] += 1
            values = values[:4]
        elif len(values) > 5 and (has_visibility_flags(values) or self._has_keypoints):
            self._parsed.skipped["keypoints"] += 1
            values = values[:4]
        if max(values) > _MAX_NORMALIZED_VALUE:
            raise ValueError(f"{max(values):g} looks like pixels; expected a value from 0 to 1")
        if len(values) > 4:
            return create_polygon_shape(category, values)
        x, y, width, height = values
        return Shape(category, (x - width / 2, y - height / 2, width, height))

    def _get_category(self, number: float) -> Category:
        if not self._layout.names and number.is_integer() and number >= 0:
            self.categories.setdefault(int(number), Category(int(number), str(int(number))))
        if number in self._layout.blank_lines:
            raise DatasetError(
                f"Labels use class {number:g}, but line {number + 1:g} of "
                f"{self._layout.blank_lines[int(number)]} is blank. Name that class, or delete "
                "the line if the later classes are numbered without it."
            )
        if number not in self.categories:
            raise ValueError(f"class {number:g} is not among the {len(self.categories)} names")
        return self.categories[int(number)]

    @cached_property
    def _has_keypoints(self) -> bool:
        if self._layout.keypoint_columns or has_category_file(self._layout.base_directory):
            return bool(self._layout.keypoint_columns)
        row_type = infer_row_type(self._files)
        if row_type is RowType.AMBIGUOUS and self._layout.keypoint_columns is None:
            cause = (
                "the rows may be polygons or boxes with keypoints, and are read as polygons; "
                "add a data.yaml, with `kpt_shape` if they are keypoints"
            )
            self._parsed.report_problem(self._layout.base_directory, cause)
        return row_type is RowType.KEYPOINTS


def write_annotations(export: WriteContext) -> None:
    # Trainers require the same row type in all files.
    as_polygons = any(count_masks(sample.detections) for sample in export.samples)
    for sample in export.samples:
        detections, lines = export.remove_crowds(sample.detections), []
        for row in iter_rows(detections):
            points = _to_polygon(row, export) if as_polygons else np.reshape(row.box, (2, 2))
            clipped = points.clip(0, detections.image_size)  # trainers reject the image otherwise
            export.losses["objects were cut at the image's edge"] += (
                abs(clipped - points).max() > 0.5
            )
            if not as_polygons:
                clipped = np.stack([clipped.mean(axis=0), clipped[1] - clipped[0]])
            numbers = (clipped / detections.image_size).ravel().tolist()
            texts = (f"{number:.8f}".rstrip("0").rstrip(".") for number in numbers)
            lines.append(f"{row.label_id} {' '.join(texts)}\n")
        stem = split_extension(sample.name)[0]
        write_text(export.folder / "labels" / f"{stem}.txt", "".join(lines))


def _to_polygon(row: Row, export: WriteContext) -> np.ndarray:
    if row.mask and len(points := to_single_polygon(row.mask)):
        export.record_changed_box(row.box, points)
        return points
    export.losses["objects without a mask were written as rectangular polygons"] += 1
    return compute_corners(xyxy_to_xywh(row.box)).reshape(-1, 2)


def write_config(directory: Path, splits: list[str | None], categories: list[Category]) -> None:
    paths = {split or "train": f"{split}/images" if split else "images" for split in splits}
    # A `val` equal to `train` would make other trainers report scores on training images.
    header = "" if "val" in paths else "# There is no validation split; trainers may need `val`.\n"
    names = {"nc": len(categories), "names": [category.name for category in categories]}
    write_text(directory / "data.yaml", header + yaml.safe_dump(paths | names, sort_keys=False))
    write_categories(directory, categories)
