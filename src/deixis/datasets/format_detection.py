"""Detection of the annotation files in a directory, and of their format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from deixis.core.errors import DatasetError
from deixis.datasets.dataset import Problem
from deixis.datasets.files import (
    UnreadableFileError,
    find_json_keys,
    read_head_and_tail,
    read_json,
    read_xml,
    read_yaml,
    walk_files,
)
from deixis.datasets.formats.unsupported import detect_unsupported_format
from deixis.datasets.formats.yolo_layout import has_label_rows, is_config, is_label_file
from deixis.datasets.parsing.records import AnnotationSource
from deixis.datasets.splits import find_directory_split, parse_split_name, resolve_trainval

# A JSON file has the first format of which it has all the keys of one set.
_JSON_KEYS = {
    "labelme": ["shapes imagePath", "shapes imageData"],
    "odvg": ["filename detection", "filename grounding"],
    "label-studio": [
        "from_name",
        "rectanglelabels",
        "polygonlabels",
        "data annotations result",
        "annotation_id original_width",
    ],
    "refcoco": ["img_id sents", "ref_id sentences"],
    "refcocos": ["normal_caption solution"],
    "phrasecut": ["phrase instance_boxes", "phrase Polygons"],
    "clevr-ref": ["refexps", "refexp program"],
    "clevr": ["question image_filename"],
    "gqa": ["question imageId"],
    "mdetr": ["caption tokens_positive", "caption tokens_negative", "caption tokens_positive_eval"],
    "panoptic": ["segments_info images", "segments_info isthing", "segments_info categories"],
    "lvis": ["neg_category_ids", "synset frequency image_count category_id"],
    "coco": [
        "images categories",
        "annotations categories",
        "images category_id",
        "images file_name",
        "annotations category_id",
        "categories file_name",
    ],
}
_PARSERS: dict[str, Callable[[Path], object]] = {
    ".json": read_json,
    ".xml": read_xml,
    ".yaml": read_yaml,
    ".yml": read_yaml,
}
_PER_IMAGE_FORMATS = ("voc", "labelme", "flickr30k", "yolo")
_COCO_COMPANIONS = ("person_keypoints_", "stuff_", "image_info_")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_MAX_SNIFFED_FILES = 20  # per directory and suffix
_MAX_SYNTAX_CHECK_BYTES = 2**20  # a longer file is recognized by its head, even if truncated
_SUPPORTED = (
    "The supported detection formats are COCO JSON, YOLO, Pascal VOC, CVAT XML, LabelMe, "
    "Label Studio JSON and ODVG."
)


def find_sources(
    path: Path, images: Path | None, requested_format: str | None
) -> tuple[list[AnnotationSource], list[Problem]]:
    """Return the sources to read, and a problem for each file of their format that is skipped."""
    if path.is_file():
        format_name = requested_format or _detect_format(path)
        if format_name is None:
            raise _create_file_error(path)
        split = parse_split_name(path.stem) or find_directory_split(path.parent, path.parent)
        split = None if format_name in _PER_IMAGE_FORMATS else split
        return [AnnotationSource(format_name, [path], path.parent, split, images, False)], []
    files_by_format, unrecognized = _group_files_by_format(path)
    if not files_by_format:
        raise _create_directory_error(path, unrecognized)
    format_name = _select_format(path, files_by_format, requested_format)
    files = files_by_format[format_name]
    problems = list(_report_damaged_files(files, unrecognized))
    if format_name in _PER_IMAGE_FORMATS:
        files = _select_yolo_files(path, files) if format_name == "yolo" else files
        return [AnnotationSource(format_name, files, path, None, images)], problems
    pairs, skipped = _group_by_split(path, format_name, _select_main_files(files))
    cause = "not read, since it belongs to no split; pass its path to read it"
    problems += [Problem(file, cause, is_error=False) for file in skipped]
    splits = frozenset(split for split, _ in pairs)
    directories = frozenset(file.parent for _, file in pairs)
    return [
        AnnotationSource(format_name, [file], path, split, images, True, splits, directories)
        for split, file in pairs
    ], problems


def _detect_format(file: Path) -> str | None:
    match file.suffix.lower():
        case ".json" | ".jsonl":
            format_name = _detect_json_format(read_head_and_tail(file))
            is_lookalike = format_name == "coco" and detect_unsupported_format(file)
            return None if is_lookalike else format_name
        case ".xml":
            tag = re.search(r"<(annotations?)[\s>/]", read_head_and_tail(file))
            return tag and {"annotation": "voc", "annotations": "cvat"}[tag[1]]
        case ".yaml" | ".yml" | ".data":
            return "yolo" if is_config(file) else None
        case ".txt" if "[/EN#" in read_head_and_tail(file):
            return "flickr30k"
        case ".txt":
            return "yolo" if has_label_rows(file) and not detect_unsupported_format(file) else None
        case ".p" | ".pkl":
            return "refcoco" if file.name.lower().startswith(("refs", "grefs")) else None
    return None


def _detect_json_format(text: str) -> str | None:
    keys = find_json_keys(text)
    for format_name, key_sets in _JSON_KEYS.items():
        if any(keys.issuperset(key_set.split()) for key_set in key_sets):
            has_only_captions = "caption" in keys and keys.isdisjoint(["bbox", "categories"])
            return None if format_name == "coco" and has_only_captions else format_name
    return None


def _group_files_by_format(root: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the files of each supported format, and the unrecognized files."""
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in walk_files(root):
        groups[file.parent, file.suffix.lower()].append(file)
    files_by_format: dict[str, list[Path]] = defaultdict(list)
    unrecognized = []
    for (_, suffix), files in groups.items():
        if suffix == ".txt":
            label_files = [file for file in files if is_label_file(file)]
            non_empty = (file for file in label_files if file.stat().st_size)
            formats = dict.fromkeys(map(_detect_format, islice(non_empty, _MAX_SNIFFED_FILES)))
            for format_name in filter(None, formats):
                files_by_format[format_name] += label_files
            unrecognized += files[:_MAX_SNIFFED_FILES]
            continue
        for file in files:
            if detected := _detect_format(file):
                files_by_format[detected].append(file)
            else:
                unrecognized.append(file)
    return files_by_format, unrecognized


def _report_damaged_files(files: list[Path], unrecognized: list[Path]) -> Iterator[Problem]:
    """Report unparsable files that share a name, or a directory and suffix, with `files`."""
    keys = {key for file in files for key in ((file.parent, file.suffix.lower()), file.name)}
    for file in unrecognized:
        suffix = file.suffix.lower()
        is_sibling = suffix in _PARSERS and (file.name in keys or (file.parent, suffix) in keys)
        if error := is_sibling and _find_syntax_error(file):
            yield Problem(file, f"{error.cause}; left out")


def _find_syntax_error(file: Path) -> UnreadableFileError | None:
    try:
        if file.suffix.lower() in _PARSERS and file.stat().st_size < _MAX_SYNTAX_CHECK_BYTES:
            _PARSERS[file.suffix.lower()](file)
    except UnreadableFileError as error:
        return error
    return None


def _select_format(root: Path, files: dict[str, list[Path]], requested_format: str | None) -> str:
    examples = ", ".join(f"{name} ({paths[0].relative_to(root)})" for name, paths in files.items())
    if requested_format:
        if requested_format not in files:
            raise DatasetError(f"{root} has no {requested_format} annotations. Found: {examples}.")
        return requested_format
    # Drop the formats that published datasets include as a part or as a reduced view.
    formats = set(files)
    if "flickr30k" in formats:
        formats -= {"voc"}
    if any(file.name.startswith("instances_") for file in files.get("coco", [])):
        formats -= {"panoptic"}
    elif formats & {"refcoco", "panoptic"}:
        formats -= {"coco"}
    if len(formats) > 1:
        formats -= {"refcocos"}
    if len(formats) == 1:
        return formats.pop()
    raise DatasetError(
        f"{root} contains more than one format: {examples}. "
        "Pass one file or subdirectory, or select a format with --from."
    )


def _find_unsupported_error(file: Path) -> UnreadableFileError | None:
    name = detect_unsupported_format(file)
    cause = f"its format, {name}, is not supported. Export or convert it to another. {_SUPPORTED}"
    return UnreadableFileError(file, cause) if name else None


def _create_directory_error(root: Path, files: list[Path]) -> DatasetError:
    for find_error in (_find_unsupported_error, _find_syntax_error):
        if error := next(filter(None, map(find_error, files)), None):
            return error
    archive = next((file for file in files if file.suffix.lower() in _ARCHIVE_SUFFIXES), None)
    hint = f"If {archive.name} contains them, unpack it." if archive else _SUPPORTED
    return DatasetError(f"No annotations in a known format were found in {root}. {hint}")


def _create_file_error(file: Path) -> UnreadableFileError:
    if error := _find_unsupported_error(file) or _find_syntax_error(file):
        return error
    suffix, text = file.suffix.lower(), read_head_and_tail(file)
    hints = {
        "it is an archive; unpack it first": suffix in _ARCHIVE_SUFFIXES,
        "it contains predictions; pass it to `deixis evaluate --predictions`": '"score"' in text,
        "it contains image captions, which have no boxes": '"caption"' in text,
        "it lists several datasets; pass one of its `anno` files": '"dataset_mode"' in text,
        "a YOLO data.yaml needs `names`, or `nc` and `train`": suffix in (".yaml", ".yml"),
        f"it is not an annotation file in a known format. {_SUPPORTED}": True,
    }
    return UnreadableFileError(file, next(hint for hint, applies in hints.items() if applies))


def _select_yolo_files(root: Path, files: list[Path]) -> list[Path]:
    """Return the config file, if there is one, and then the label files."""
    labels = [file for file in files if file.suffix.lower() == ".txt"]
    configs = [file for file in files if file.suffix.lower() != ".txt"]
    configs = _prefer_files(configs, lambda file: file.parent == root)
    configs = _prefer_files(configs, lambda file: file.stem.lower() in ("data", "dataset", "obj"))
    configs = _prefer_files(configs, lambda file: file.suffix.lower() != ".data")
    if len(configs) > 1:
        raise _create_ambiguity_error(root, configs)
    return configs + labels


def _prefer_files(files: list[Path], predicate: Callable[[Path], object]) -> list[Path]:
    return [file for file in files if predicate(file)] or files


def _select_main_files(files: list[Path]) -> list[Path]:
    """Select the variants of a published dataset that the papers use."""
    files = _prefer_files(files, lambda file: not file.name.startswith(_COCO_COMPANIONS))
    files = _prefer_files(files, lambda file: re.match(r"refs\((unc|umd)\)", file.name))
    return _prefer_files(files, lambda f: re.match(r"(train|val|test|testdev)_balanced", f.name))


def _group_by_split(
    root: Path, format_name: str, files: list[Path]
) -> tuple[list[tuple[str | None, Path]], list[Path]]:
    """Return the (split, file) pairs to read, and the skipped files."""
    splits = {
        file: parse_split_name(file.stem) or find_directory_split(file.parent, root)
        for file in files
    }
    if len(files) == 1 or format_name == "gqa":  # GQA's larger splits span several files
        return [(split, file) for file, split in splits.items()], []
    if all(file.name == files[0].name and file.parent != root for file in files):
        splits = {file: split or file.parent.name for file, split in splits.items()}
    elif format_name == "refcoco" and len({file.stem.rpartition("_")[0] for file in files}) > 1:
        splits = {file: file.stem for file in files}  # refcoco_testB and refcoco+_testB
    named = {split: file for file, split in splits.items() if split}
    unnamed = [file for file, split in splits.items() if not split]
    has_pickles = any(file.name.startswith("refs(") for file in files)
    if not named or len(named) + len(unnamed) < len(files) or has_pickles:
        raise _create_ambiguity_error(root, files)
    return list(resolve_trainval(named).items()), unnamed


def _create_ambiguity_error(root: Path, files: list[Path]) -> DatasetError:
    names = ", ".join(str(file.relative_to(root)) for file in files[:8])
    return DatasetError(f"{root} contains several datasets. Pass one of these files: {names}")
