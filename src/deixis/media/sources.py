"""Expands files, directories, glob patterns and list files to the paths of images and videos.

A source that cannot be used is never dropped. Its path is yielded, and reading it raises an
ImageError that names the cause.
"""

# pathlib would take most of the time for a million files.
# ruff: noqa: PTH110, PTH112, PTH113, PTH114, PTH118, PTH119, PTH120, PTH122, PTH123, PTH206, PTH207

import glob
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from deixis.core.errors import ImageError, translate_errors
from deixis.media.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from deixis.media.provenance import CONTACT_SHEET_TAG, DRAWING_TAG, read_provenance_tag
from deixis.media.video.containers import VIDEO_SUFFIXES, identify_container, is_video, read_header
from deixis.media.video.writer import is_drawn_video

Source = str | os.PathLike[str]

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_IGNORED_SUFFIXES = frozenset(
    {".txt", ".json", ".jsonl", ".xml", ".xmp", ".csv", ".yaml"}  # annotations: not worth opening
    | {".m4a", ".mka", ".wma", ".weba"}  # audio in a video container
    | {".lrv", ".lrf", ".bak", ".part", ".crdownload"}  # proxies and copies of other files
)


def find_images(
    sources: Iterable[Source], skip: Path | None = None, or_videos: bool = False
) -> list[str]:
    """Sorted within each source. The directory `skip` is not searched."""
    skipped_path = skip and os.path.realpath(skip)
    search = _MediaSearch(lambda path: os.path.realpath(path) == skipped_path, or_videos)
    all_paths: list[str] = []
    for source in (os.fspath(item) for item in sources):
        paths = list(search.expand_source(source))
        if not paths and os.path.exists(source):
            kinds = "images or videos" if or_videos else "images"
            raise ImageError(f"There are no {kinds} in {source}. Drawn results do not count.")
        if os.path.isdir(source):
            all_paths += sorted((str(Path(path)) for path in paths), key=_get_sort_key)
        else:
            all_paths += (paths if _is_list_file(source) else sorted(paths)) or [source]
    return all_paths


def stream_media(source: Source, skip: Callable[[str], bool]) -> Iterator[str]:
    """One source's images and videos, unordered and lazily. `skip` excludes subdirectories."""
    return _MediaSearch(skip, includes_videos=True).expand_or_report(os.fspath(source))


@dataclass(frozen=True)
class _MediaSearch:
    is_excluded: Callable[[str], bool]
    includes_videos: bool

    def expand_or_report(self, source: str) -> Iterator[str]:
        paths = self.expand_source(source)
        yield next(paths, os.path.join(source, "*") if os.path.isdir(source) else source)
        yield from paths

    def expand_source(self, source: str) -> Iterator[str]:
        if os.path.isdir(source):
            yield from self._walk_directory(source)
        elif _is_list_file(source):
            for path in _read_list_file(source):
                yield from [path] if _is_list_file(path) else self.expand_or_report(path)
        elif os.path.exists(source):
            yield source
        else:  # Windows' shells leave patterns to the program
            for path in glob.iglob(source, recursive=True):
                if not os.path.isdir(path):
                    if self._is_source_file(path, os.path.basename(path)):
                        yield path
                elif not ("**" in source or self.is_excluded(path)):  # `**` recurses itself
                    yield from self._walk_directory(path)

    def _walk_directory(self, root: str) -> Iterator[str]:
        """Visits each directory once. Links come last, so files get their real paths."""
        pending = deque([root])
        # A link to an ancestor of `root` would add files that were not requested.
        visited = set(map(str, Path(root).resolve().parents))
        while pending:
            directory = pending.popleft()
            if (real_path := os.path.realpath(directory)) in visited:
                continue
            visited.add(real_path)
            links: list[str] = []
            try:
                with os.scandir(directory) as entries:
                    for entry in entries:
                        if not os.path.isdir(entry):
                            if self._is_source_file(entry.path, entry.name):
                                yield entry.path
                        elif not (entry.name.startswith(".") or self.is_excluded(entry.path)):
                            (links.append if entry.is_symlink() else pending.appendleft)(entry.path)
            except OSError:
                yield directory
            pending += sorted(links)

    def _is_source_file(self, path: str, name: str) -> bool:
        stem, suffix = os.path.splitext(path)
        suffix = suffix.lower()
        # macOS leaves "._photo.jpg" beside "photo.jpg".
        if name.startswith(".") or suffix in _IGNORED_SUFFIXES:
            return False
        if suffix in UNSUPPORTED_SUFFIXES:  # in RAW+JPEG mode, a camera saves each photo twice
            return not any(os.path.exists(stem + other) for other in (".JPG", ".jpg", ".HIF"))
        header = read_header(path)
        if suffix in IMAGE_SUFFIXES:
            may_be_tagged = DRAWING_TAG.encode() in header or suffix == ".webp"
            tag = may_be_tagged and read_provenance_tag(path)
            return tag not in (DRAWING_TAG, CONTACT_SHEET_TAG)
        container = identify_container(header)
        if suffix in VIDEO_SUFFIXES or container not in (None, "image"):
            if not is_video(path):
                return True
            return self.includes_videos and not (suffix == ".mp4" and is_drawn_video(path))
        is_broken_link = os.path.islink(path) and not os.path.exists(path)
        return not suffix and (container == "image" or is_broken_link)


def _is_list_file(source: str) -> bool:
    return source.lower().endswith(_LIST_SUFFIXES) and os.path.isfile(source)


def _read_list_file(file: str) -> Iterator[str]:
    """One path per line, relative to the list's directory, else to the working directory."""
    with (
        translate_errors(ImageError, f"Cannot read {file}"),
        open(file, encoding="utf-8-sig", errors="surrogateescape") as lines,
    ):
        for line in map(str.strip, lines):
            if "\0" in line:
                raise ImageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
            if path := line.strip('"'):  # Windows copies paths with quotes
                joined = os.path.join(os.path.dirname(file), path)
                yield joined if os.path.exists(joined) or not os.path.exists(path) else path


def _get_sort_key(path: str) -> tuple[list[str], str]:
    """A directory's files precede its subdirectories."""
    *directories, name = path.split(os.sep)
    return directories, name
