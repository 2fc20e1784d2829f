"""Pascal VOC: one XML file per image, with splits in ImageSets/Main or in directories."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from deixis.datasets.files import (
    find_child,
    list_files,
    normalize_class_name,
    normalize_file_name,
    read_lines,
    read_xml,
    write_text,
)
from deixis.datasets.image_search import split_extension
from deixis.datasets.parsing.classes import has_category_file, read_categories, write_categories
from deixis.datasets.parsing.geometry import rotate_box
from deixis.datasets.parsing.records import (
    AnnotationSource,
    CoordinateFrame,
    ParsedAnnotations,
    Record,
    Shape,
    create_polygon_shape,
    parse_image_size,
    xyxy_to_xywh,
)
from deixis.datasets.splits import find_directory_split, find_split_lists
from deixis.datasets.write_context import WriteContext, iter_rows, sanitize_xml_text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    directories = source.files[0].parent, source.files[0].parent.parent
    parsed = ParsedAnnotations("voc", categories=read_categories(*directories))
    frame = CoordinateFrame.DISPLAYED if has_category_file(*directories) else None
    records_by_directory = defaultdict(list)
    for file in source.files:
        with parsed.report_unreadable(file):
            record = _read_file(file, parsed)
            record.split = find_directory_split(file.parent, source.root)
            record.frame = frame or record.frame
            # CVAT keeps a task's subdirectories below Annotations.
            ancestors = (path for path in file.parents if path.name.lower() == "annotations")
            records_by_directory[next(ancestors, file.parent)].append(record)
    for directory, records in records_by_directory.items():
        lists = _find_image_sets(directory.parent)
        parsed.records += assign_splits(records, lists, parsed, source.is_directory)
    return parsed


def _read_file(file: Path, parsed: ParsedAnnotations) -> Record:
    root = read_xml(file)
    if root.tag != "annotation":
        raise ValueError(f"expected the root element <annotation>, got <{root.tag}>")
    record = Record(file, file.stem, parse_xml_size(root))
    record.declared_name = _get_text(root, "filename") or None
    is_cvat = root.find("object/attributes/attribute[name='rotation']") is not None
    if is_cvat or _get_text(root, "owner/name") == "Label Studio":
        record.frame = CoordinateFrame.DISPLAYED
    objects = enumerate(root.findall("object"), 1)
    parsed.parse_each(file, "object", objects, lambda e: record.shapes.append(_parse_shape(e)))
    if parts := root.findall("object/part"):
        parsed.skipped["object part"] += len(parts)
    return record


def _parse_shape(entry: Element) -> Shape:
    label = normalize_class_name(entry.findtext("name"))
    # Roboflow and the original LabelMe add polygons.
    points = [_parse_number(tag.text) for tag in entry.iterfind("polygon//*") if tag.tag[0] in "xy"]
    shape = create_polygon_shape(label, points) if points else Shape(label, parse_xml_box(entry))
    if entry.find("bndbox") is not None:
        rotation = entry.findtext("attributes/attribute[name='rotation']/value")
        shape.box = rotate_box(parse_xml_box(entry), rotation)
    attributes = entry.iterfind("attributes/attribute")
    shape.apply_flags((tag.findtext("name"), tag.findtext("value")) for tag in attributes)
    return shape.apply_flags((tag.tag, tag.text) for tag in entry)


def parse_xml_box(entry: Element) -> tuple[float, float, float, float]:
    texts = [_get_text(entry, f"bndbox/{corner}") for corner in _CORNERS]
    if not all(texts):
        raise ValueError(f"it has no <bndbox> with <{_CORNERS[texts.index('')]}>")
    return xyxy_to_xywh([_parse_number(text) for text in texts])


def parse_xml_size(root: Element) -> tuple[int, int] | None:
    return parse_image_size(
        *(_parse_number(_get_text(root, f"size/{side}")) for side in ("width", "height"))
    )


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _parse_number(text: str | None) -> float:
    return float((text or "0").replace(",", "."))  # tools in some locales write 12,5


def _find_image_sets(directory: Path) -> dict[str, Path]:
    sets = find_child(directory, "ImageSets")
    if sets is None:
        return {}
    main = find_child(sets, "Main") or sets
    named = [
        file for file in list_files(main, ".txt") if file.stem == directory.name
    ]  # OUT/<split>/
    return find_split_lists(main) or {file.stem: file for file in named}


def assign_splits(
    records: list[Record], lists: dict[str, Path], parsed: ParsedAnnotations, expect_all: bool
) -> list[Record]:
    """Assign each record the splits of the list files that name it, one image per line."""
    if not lists:
        return records
    by_name = defaultdict(list)
    for record in records:
        by_name[normalize_file_name(record.file.stem)].append(record)
    assigned: dict[tuple[str, int], Record] = {}
    for split, file in lists.items():
        names = (split_extension(line.replace("\\", "/"))[0] for _, line in read_lines(file))
        for name in dict.fromkeys(names):
            matches = by_name.get(normalize_file_name(name.rpartition("/")[2]), [])
            files = {record.file for record in matches}
            if len(files) > 1:  # select the shallowest file whose path ends with the name
                files = {f for f in files if f.with_suffix("").as_posix().endswith(f"/{name}")}
                depth = min((len(path.parts) for path in files), default=0)
                files = {path for path in files if len(path.parts) == depth}
            if len(files) == 1:
                assigned |= {
                    (split, id(r)): replace(r, split=split) for r in matches if r.file in files
                }
            elif matches:
                parsed.report_problem(file, f"it lists {name}, which matches several files")
            if not matches and expect_all:
                parsed.report_problem(file, f"it lists {name}, which has no usable annotation file")
    listed = {key for _, key in assigned}
    rest = [record for record in records if id(record) not in listed]
    parsed.report_unlisted(rest)
    return [*assigned.values(), *rest]


def write_annotations(export: WriteContext) -> None:
    for sample in export.samples:
        root = _create_element("annotation", folder="JPEGImages", filename=sample.name)
        width, height = sample.detections.image_size
        root.append(_create_element("size", width=width, height=height, depth=3))
        SubElement(root, "segmented").text = "0"
        for row in iter_rows(sample.detections):
            # Evaluation ignores detections on both crowd and difficult objects.
            export.losses["crowd regions were marked as difficult instead"] += row.crowd
            entry = _create_element("object", name=row.label, pose="Unspecified", truncated=0)
            SubElement(entry, "difficult").text = str(int(row.difficult or row.crowd))
            corners = (f"{value:.2f}".rstrip("0").rstrip(".") for value in row.box)
            entry.append(_create_element("bndbox", **dict(zip(_CORNERS, corners, strict=True))))
            root.append(entry)
        indent(root)
        stem = split_extension(sample.name)[0]
        text = tostring(root, encoding="us-ascii").decode() + "\n"
        write_text(export.folder / "Annotations" / f"{stem}.xml", text)
    if export.split:
        listing = export.folder / "ImageSets" / "Main" / f"{export.split}.txt"
        stems = (split_extension(sample.name)[0] for sample in export.samples)
        write_text(listing, "".join(f"{stem}\n" for stem in stems))
    write_categories(export.folder, export.categories)


def _create_element(tag: str, /, **children: object) -> Element:
    element = Element(tag)
    for name, value in children.items():
        SubElement(element, name).text = sanitize_xml_text(str(value))
    return element
