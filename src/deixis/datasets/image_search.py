"""Resolution of the image names in annotations to files. An ambiguous name resolves to no file."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from os.path import normpath
from pathlib import Path

from deixis.datasets.files import JOURNAL_FILE, find_child, list_directory, normalize_file_name
from deixis.datasets.parsing.records import AnnotationSource, Record
from deixis.datasets.splits import find_directory_split, parse_exact_split_name, parse_split_name
from deixis.media.images import IMAGE_SUFFIXES

_IMAGE_DIRECTORY = re.compile(
    r"(.*[-_ ]|jpeg|png|all)?(images?|imgs?|photos|pictures|frames)|(ms)?coco|vg_100k(_2)?",
    re.IGNORECASE,
)
_MASK_DIRECTORY = re.compile("mask|segmentation|panoptic|pixelmaps", re.IGNORECASE)
_MAX_SUBDIRECTORIES = 100
_MAX_DEPTH = 4  # as in images/mscoco/images/train2014
_OWN_SPLIT, _NO_SPLIT, _OTHER_SPLIT = range(3)
_UNCONVENTIONAL_NAME = 2
_SUBSETS = {"trainval": ("train", "val"), "val": ("minival",), "test": ("testdev",)}

type NameKey = Callable[[str], str]
type _Priority = tuple[int, ...]  # lower is better


def split_extension(name: str) -> tuple[str, str]:
    """Return the stem and the image extension, which is empty if `name` has none."""
    dot = name.rfind(".")
    return (name[:dot], name[dot:]) if name[dot:].lower() in IMAGE_SUFFIXES else (name, "")


@dataclass(frozen=True, slots=True)
class _Query:
    """The context that a group of file names shares."""

    annotation_directory: Path
    split: str | None
    name_directory: str  # the directory part of the names, as written


@dataclass(frozen=True, slots=True)
class Match:
    """The files that a name may refer to. More than one is an ambiguity."""

    paths: list[Path]
    priority: _Priority
    is_literal: bool  # no directory of the name was dropped
    is_from_other_split: bool


class ImageSearch:
    """Searches the conventional directories near a source, and lists each of them once."""

    def __init__(self, source: AnnotationSource, records: Sequence[Record]) -> None:
        self._source, self._records = source, records
        self._splits = {record.split for record in records} | source.sibling_splits
        self._index_images = cache(index_images)
        self._list_subdirectories = cache(_list_subdirectories)
        self._list_bases = cache(self._find_bases)
        self._get_parent: Callable[[Path], Path] = cache(lambda file: file.parent)
        self._get_own_directories = cache(_find_own_directories)
        directories = {self._get_parent(r.file) for r in records} | source.sibling_directories
        # Images beside an annotation directory, or in its images/ sibling, belong to it.
        self._reserved = {path for d in directories for path in self._get_own_directories(d)}

    def resolve(
        self, get_name: Callable[[Record], str | None], key: NameKey = normalize_file_name
    ) -> None:
        """Set `image` of the records that have no file yet, or `missing_cause` if it is unclear."""
        records = [record for record in self._records if get_name(record)]
        if all(isinstance(record.image, Path) for record in records):
            return
        assigned = {record.image for record in self._records}
        # Resolved names are looked up too: they show which directories repeat the same names.
        matches = self.find_matches(records, [get_name(record) or "" for record in records], key)
        claims: dict[Path, list[tuple[Record, Match]]] = defaultdict(list)
        for record, match in zip(records, matches, strict=True):
            if isinstance(record.image, Path):
                continue
            if match and len(match.paths) > 1:
                record.missing_cause = "it may be {} or {}".format(*match.paths)
            elif match and match.paths[0] in assigned:
                record.missing_cause = f"{match.paths[0]} belongs to another annotation"
            elif match:
                claims[match.paths[0]].append((record, match))
        for path, claimants in claims.items():
            winners = self._select_claimants(claimants, get_name)
            for record, match in claimants:
                if id(record) in winners:
                    record.image, record.is_image_borrowed = path, match.is_from_other_split
                else:
                    record.missing_cause = f"{path} also matches another annotation"

    def _select_claimants(
        self, claimants: list[tuple[Record, Match]], get_name: Callable[[Record], str | None]
    ) -> set[int]:
        """Return the ids of the records that get a file: those of one name, or none in a tie."""
        if len(claimants) == 1:
            return {id(claimants[0][0])}
        groups: dict[object, list[tuple[Record, Match]]] = defaultdict(list)
        for record, match in claimants:
            is_literal = match.is_literal and get_name(record) == record.name
            key = self._get_parent(record.file), None if is_literal else record.name
            groups[key].append((record, match))
        first, *others = sorted(groups.values(), key=lambda group: group[0][1].priority)
        is_tie = others and others[0][0][1].priority == first[0][1].priority
        return set() if is_tie else {id(record) for record, _ in first}

    def find_matches(
        self, records: Sequence[Record], names: Sequence[str], key: NameKey = normalize_file_name
    ) -> list[Match | None]:
        """Look up one name for each record."""
        rows: dict[tuple[Path, str | None, str], dict[str, list[int]]] = defaultdict(dict)
        for row, (record, name) in enumerate(zip(records, names, strict=True)):
            directory, _, file_name = name.replace("\\", "/").rpartition("/")
            group = self._get_parent(record.file), record.split, directory
            rows[group].setdefault(file_name, []).append(row)
        matches: list[Match | None] = [None] * len(records)
        for group, rows_by_name in rows.items():
            for name, match in self._match_names(_Query(*group), list(rows_by_name), key).items():
                for row in rows_by_name[name]:
                    matches[row] = match
        return matches

    def _match_names(self, query: _Query, names: list[str], key: NameKey) -> dict[str, Match]:
        """Go through the directories by priority, and skip those that repeat a matched name.

        Such a directory numbers its own images, so its other files are unrelated too.
        """
        dropped_count, candidates = self._find_candidates(query)
        matches: dict[str, Match] = {}
        has_inside_match = False
        for priority, tier in groupby(candidates, key=lambda candidate: candidate[0]):
            if (is_outside := priority[0]) and has_inside_match:
                break  # a dataset that contains its images does not take others from its parent
            paths: dict[str, list[Path]] = defaultdict(list)
            is_borrowed = priority[1] == _OTHER_SPLIT
            for _, directory in tier:
                if not (index := self._index_images(directory, key)):
                    continue
                files = {name: hits for name in names if (hits := _look_up(index, name, key))}
                if is_borrowed and any(p[1] == _OWN_SPLIT for p, _ in candidates):
                    # COCO_val2014_1.jpg is the same image in whichever split lists it.
                    split = self._get_split(directory)
                    files = {
                        name: hits
                        for name, hits in files.items()
                        if parse_split_name(name) == split
                    }
                if matches.keys().isdisjoint(files):
                    for name, hits in files.items():
                        paths[name] += [directory / hit for hit in hits]
                if directory == query.annotation_directory and len(paths) == len(names):
                    break
            for name, image_paths in paths.items():
                image_split = self._get_split(image_paths[0].parent)
                is_guess = is_borrowed and parse_split_name(name) != image_split
                rank = (dropped_count, *priority)
                matches[name] = Match(_drop_copies(image_paths), rank, not dropped_count, is_guess)
            has_inside_match = bool(matches) and not is_outside
            if len(matches) == len(names):
                break
        return matches

    def _find_candidates(self, query: _Query) -> tuple[int, list[tuple[_Priority, Path]]]:
        """Return how many leading directories of the names were dropped, and where to look."""
        written = Path(query.name_directory)
        if not self._source.images and written.is_absolute() and self._has_images(written):
            return 0, [((0, _OWN_SPLIT), written)]
        parts = [part for part in query.name_directory.split("/") if part]
        directory_split = find_directory_split(query.annotation_directory, self._source.root)
        written_split = next(filter(None, map(parse_exact_split_name, parts[:-3:-1])), None)
        own_splits = set(filter(None, [query.split, directory_split, written_split]))
        if written_split and not self._source.images:
            own_splits = {written_split}
        bases = self._list_bases(query.annotation_directory)
        dropped_count, directories = len(parts), bases
        for count in range(max(0, len(parts) - 2 * _MAX_DEPTH), len(parts)):
            suffix = "/".join(parts[count:])
            joined = ((rank, Path(normpath(base / suffix))) for rank, base in bases)
            if existing := [(rank, path) for rank, path in joined if self._has_images(path)]:
                dropped_count, directories = count, existing
                break
        # `cam1/1.jpg` is never `cam2/1.jpg`, whereas an absolute path is from another machine.
        is_relocated = query.name_directory[:1] in ("/", ".") or ":" in query.name_directory
        is_named_subdirectory = len(parts) == dropped_count == 1 and not (
            is_relocated or _IMAGE_DIRECTORY.fullmatch(parts[0])
        )
        candidates = []
        for (is_outside, scope, convention), directory in directories:
            split = self._get_split(directory) if own_splits else None
            rank = (
                _OWN_SPLIT if directory == self._source.images else _rank_split(split, own_splits)
            )
            if rank == _OTHER_SPLIT and (directory_split or written_split):
                continue
            if is_named_subdirectory and convention == _UNCONVENTIONAL_NAME and rank != _OWN_SPLIT:
                continue
            candidates.append(((is_outside, rank, scope, convention), directory))
        return dropped_count, sorted(candidates, key=lambda candidate: candidate[0])

    def _has_images(self, directory: Path) -> bool:
        return bool(self._index_images(directory, normalize_file_name))

    def _get_split(self, directory: Path) -> str | None:
        if directory.name in self._splits:
            return directory.name
        if directory == self._source.root:
            return parse_exact_split_name(directory.name)
        return parse_split_name(directory.name) or parse_exact_split_name(directory.parent.name)

    def _find_bases(self, annotation_directory: Path) -> list[tuple[_Priority, Path]]:
        """List the directories that names may be relative to, each with its distance."""
        root, images = self._source.root, self._source.images
        own = self._get_own_directories(annotation_directory)
        scopes = [[images]] if images else [own, [own[0].parent], [root], [root.parent]]
        bases: dict[Path, _Priority] = {}
        # `label` keeps all images inside. A file outside is the source of one that was deleted.
        is_self_contained = not images and (root / JOURNAL_FILE).exists()
        for scope, tops in enumerate(scopes):
            for top in tops:
                is_inside = bool(images) or top in own or top.is_relative_to(root)
                if is_self_contained and not is_inside:
                    continue
                for path in (top, *self._iter_subdirectories(top, _MAX_DEPTH, is_inside)):
                    is_foreign = path in self._reserved and not own[0].is_relative_to(path)
                    if images or path in own or not is_foreign:
                        convention = 0 if path == top else _rank_directory_name(path.name)
                        bases.setdefault(path, (not is_inside, scope, convention))
        return [(priority, path) for path, priority in bases.items()]

    def _iter_subdirectories(self, directory: Path, depth: int, any_name: bool) -> Iterator[Path]:
        conventional, others = self._list_subdirectories(directory) if depth else ([], [])
        for path in conventional:
            yield path
            yield from self._iter_subdirectories(path, depth - 1, any_name)
        yield from others if any_name else []


def _find_own_directories(directory: Path) -> list[Path]:
    names = ("labels", "annotations")
    siblings = (find_sibling_directory(directory, names, new) for new in ("images", "JPEGImages"))
    return [directory, *filter(None, siblings)]


def _rank_split(split: str | None, own_splits: set[str]) -> int:
    if split in own_splits:
        return _OWN_SPLIT
    is_superset = split is None or not own_splits.isdisjoint(_SUBSETS.get(split, ()))
    return _NO_SPLIT if is_superset else _OTHER_SPLIT


def _rank_directory_name(name: str) -> int:
    if name.lower() in ("images", "jpegimages"):
        return 0
    return (
        1
        if _IMAGE_DIRECTORY.fullmatch(name) or parse_exact_split_name(name)
        else _UNCONVENTIONAL_NAME
    )


def _drop_copies(paths: list[Path]) -> list[Path]:
    """Return the first path, and the first whose content differs from it."""
    for path in paths[1:]:
        if not filecmp.cmp(paths[0], path, shallow=False):
            return [paths[0], path]
    return paths[:1]


def find_sibling_directory(directory: Path, names: Iterable[str], replacement: str) -> Path | None:
    """Replace the last path component that is in `names`: labels/val becomes images/val."""
    parts = directory.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in names:
            sibling = find_child(Path(*parts[:index]), replacement)
            return sibling and sibling.joinpath(*parts[index + 1 :])
    return None


def _list_subdirectories(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return those with conventional image directory names, and the other candidates."""
    names = [entry.name for entry in list_directory(directory) if entry.is_dir()]
    if len(names) > _MAX_SUBDIRECTORIES:  # e.g. one per video; the annotations must name them
        names = [name for name in names if name.lower() in ("images", "train", "val")]
    conventional = [name for name in names if _rank_directory_name(name) < _UNCONVENTIONAL_NAME]
    others = [n for n in names if n not in conventional and not _MASK_DIRECTORY.search(n)]
    return [directory / name for name in conventional], [directory / name for name in others]


def index_images(directory: Path, key: NameKey = normalize_file_name) -> dict[str, list[str]]:
    """Map the key of each stem to the names of the image files in `directory` that have it."""
    index: dict[str, list[str]] = {}
    for entry in list_directory(directory):
        stem, extension = split_extension(entry.name)
        if extension:
            index.setdefault(key(stem), []).append(entry.name)
    return index


def _look_up(index: dict[str, list[str]], name: str, key: NameKey) -> list[str]:
    """Return the files that `name` may mean; without an extension, those with its stem."""
    stem, extension = split_extension(name)
    files = index.get(key(stem), [])
    if name in files and key is normalize_file_name:
        return [name]
    if extension:
        return [file for file in files if file.lower().endswith(extension.lower())]
    return [file for file in files if split_extension(file)[0] == stem] or files
