"""The source files of one run, matched with those that the journal already has.

A source is identified by its content. A file that was moved, renamed or touched is the same
source, and a file with new content is a new source, whatever its name.
"""

# pathlib would take most of the time for a million files.
# ruff: noqa: PTH100, PTH111, PTH112, PTH116, PTH118, PTH123

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain, groupby
from pathlib import Path

from deixis.core.errors import ImageError
from deixis.media.sources import Source, stream_media
from deixis.media.video import is_video
from deixis.workflows.labelling.journal import Journal, has_journal
from deixis.workflows.labelling.records import NO_FRAME, Task


class SourceFiles:
    """The sources' absolute paths, listed again on each iteration, and their common directory."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = [os.path.expanduser(source) for source in sources]
        if not any(map(os.path.exists, self)):
            named = ", ".join(self._sources[:3]) + ", ..." * (len(sources) > 3)
            raise ImageError(f"There are no images or videos in {named or 'an empty list'}.")
        self.root = reduce(lambda *pair: os.path.commonpath(pair), self._iter_directories())

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(map(self._iter_paths, self._sources))

    def _iter_paths(self, source: str) -> Iterator[str]:
        # A directory with a journal is the output of this job or of another.
        return map(os.path.abspath, stream_media(source, has_journal))

    def _iter_directories(self) -> Iterator[str]:
        for source in self._sources:
            if os.path.isdir(source):
                yield os.path.abspath(source)
            else:
                paths = filter(os.path.exists, self._iter_paths(source))
                yield from (directory for directory, _ in groupby(paths, os.path.dirname))


class SourceIndex:
    """Registers the files of this run in the journal's temporary table `listed`."""

    def __init__(self, journal: Journal, files: SourceFiles) -> None:
        self._journal = journal
        self._resolve_directory = lru_cache(1024)(os.path.realpath)
        self._output_prefix = os.path.join(os.path.realpath(journal.directory), "")
        stored_root = os.fsdecode(journal.fetch_value("SELECT root FROM job") or b"")
        is_same_tree = os.path.isdir(stored_root) and (
            Path(files.root).is_relative_to(stored_root)
            or Path(stored_root).is_relative_to(files.root)
        )
        self._root = stored_root if is_same_tree else files.root
        with journal.transaction():
            journal.execute("UPDATE job SET root = ?", os.fsencode(self._root))
            self._list_files(files)
            self._fill_missing_digests()
            if not is_same_tree:  # an equal relative path is no evidence in another tree
                has_digest = "source_id IN (SELECT id FROM sources WHERE digest NOT NULL)"
                journal.execute(f"UPDATE paths SET key = NULL WHERE {has_digest}")
                journal.execute(f"UPDATE listed SET source_id = NULL WHERE {has_digest}")
            self._match_completed_videos()
            self.moved_count = self._match_by_content()
            self._add_new_sources()
        self.total_count, self.done_count = journal.execute(
            "SELECT count(*), coalesce(sum(done), 0) FROM sources "
            "WHERE id IN (SELECT source_id FROM listed)"
        ).fetchone()

    def get_path(self, key: bytes) -> str:
        return os.path.normpath(os.path.join(self._root, os.fsdecode(key)))

    def get_output_name(self, path: str) -> str | None:
        """`path` relative to the output directory, or None if it is outside."""
        directory, name = os.path.split(path)
        path = os.path.join(self._resolve_directory(directory), name)
        if not path.startswith(self._output_prefix):
            return None
        return path.removeprefix(self._output_prefix).replace(os.sep, "/")

    def iter_tasks(self) -> Iterator[Task]:
        """The unfinished sources. Those that could not be read are tried again."""
        rows = self._journal.iter_snapshot(
            "SELECT id, min(key) AS first_key, "
            "(SELECT coalesce(max(frame) + 1, 0) FROM images WHERE source_id = sources.id) "
            "FROM listed JOIN sources ON id = source_id WHERE NOT done "
            "GROUP BY id ORDER BY first_key"
        )
        return (Task(source_id, self.get_path(key), start) for source_id, key, start in rows)

    def iter_errors(self) -> Iterator[str]:
        rows = self._journal.execute(
            "SELECT error FROM listed JOIN sources ON id = source_id "
            "WHERE error NOT NULL ORDER BY key"
        )
        return (os.fsdecode(error) for (error,) in rows)

    def _list_files(self, paths: Iterable[str]) -> None:
        journal, prefix = self._journal, os.path.join(self._root, "")

        def create_row(path: str) -> tuple[bytes, str]:
            is_inside = path.startswith(prefix)
            key = path[len(prefix) :] if is_inside else os.path.relpath(path, self._root)
            return os.fsencode(key), get_file_signature(path)

        # One sort is much faster than inserting into an index in random order.
        journal.execute("CREATE TEMP TABLE unsorted (key BLOB, signature TEXT)")
        rows = (create_row(path) for path in paths if not self._is_own_output(path))
        journal.transaction().executemany("INSERT INTO unsorted VALUES (?, ?)", rows)
        journal.execute(
            "CREATE TEMP TABLE listed (key BLOB PRIMARY KEY, signature TEXT, source_id INT) "
            "WITHOUT ROWID"
        )
        journal.execute(
            "INSERT OR IGNORE INTO listed SELECT key, signature, source_id "
            "FROM unsorted LEFT JOIN paths USING (key, signature) ORDER BY key"
        )
        journal.execute("CREATE INDEX temp.listed_by_source ON listed (source_id)")

    def _is_own_output(self, path: str) -> bool:
        if (name := self.get_output_name(path)) is None or not name.isprintable():
            return False
        is_drawn_video = "SELECT 1 FROM sources WHERE video_name = ? COLLATE NOCASE"
        return bool(
            self._journal.find_image("name = ?", name)
            or (is_video(path) and self._journal.fetch_value(is_drawn_video, name))
        )

    def _fill_missing_digests(self) -> None:
        """Format 1 stored none. They are computed from the source, or else from its copy."""
        rows = self._journal.iter_snapshot(
            "SELECT sources.id, size, key, name, frame FROM sources "
            "JOIN images ON images.source_id = sources.id AND frame <= 0 "
            "LEFT JOIN listed ON listed.source_id = sources.id WHERE digest IS NULL AND state > 0"
        )
        for source_id, size, key, name, frame in rows:
            if key is None and frame != NO_FRAME:
                continue
            path = self.get_path(key) if key else os.path.join(self._journal.directory, name)
            if _parse_size(get_file_signature(path)) == size:
                digest = compute_file_digest(path)
                self._journal.execute(
                    "UPDATE sources SET digest = ? WHERE id = ?", digest, source_id
                )

    def _match_completed_videos(self) -> None:
        """A truncated video that has since been copied in full resumes after its last frame."""
        journal = self._journal
        for key, signature, source_id, size, digest in journal.iter_snapshot(
            "SELECT listed.key, listed.signature, id, size, digest FROM listed JOIN paths USING "
            "(key) JOIN sources ON id = paths.source_id WHERE listed.source_id IS NULL AND "
            "video_name NOT NULL AND NOT done AND size < CAST(listed.signature AS INT)"
        ):
            if compute_file_digest(path := self.get_path(key), size) == digest:
                update = "UPDATE sources SET size = CAST(? AS INT), digest = ? WHERE id = ?"
                journal.execute(update, signature, compute_file_digest(path), source_id)
                self._assign_source(key, signature, source_id)

    def _assign_source(self, key: bytes, signature: str, source_id: int) -> None:
        self._journal.execute("UPDATE listed SET source_id = ? WHERE key = ?", source_id, key)
        self._journal.execute("REPLACE INTO paths VALUES (?, ?, ?)", key, signature, source_id)

    def _match_by_content(self) -> int:
        """Match unknown files with the sources that no listed file accounts for, one to one."""
        journal, moved_count = self._journal, 0
        journal.execute(
            "CREATE TEMP TABLE unlisted AS SELECT id, size, digest FROM sources WHERE digest "
            "NOT NULL AND NOT EXISTS (SELECT 1 FROM listed WHERE source_id = id)"
        )
        journal.execute("CREATE INDEX temp.unlisted_by_digest ON unlisted (digest, id)")
        for key, signature in journal.iter_snapshot(
            "SELECT key, signature FROM listed WHERE source_id IS NULL "
            "AND CAST(signature AS INT) IN (SELECT size FROM unlisted) ORDER BY key"
        ):
            digest = compute_file_digest(self.get_path(key))
            query = "SELECT min(id) FROM unlisted WHERE digest = ?"
            if source_id := journal.fetch_value(query, digest):
                journal.execute(
                    "DELETE FROM unlisted WHERE digest = ? AND id = ?", digest, source_id
                )
                self._assign_source(key, signature, source_id)
                moved_count += 1
        return moved_count

    def _add_new_sources(self) -> None:
        journal = self._journal
        last_id = journal.fetch_value("SELECT coalesce(max(id), 0) FROM sources")
        journal.execute(
            "INSERT INTO paths SELECT key, signature, ? + row_number() OVER (ORDER BY key) "
            "FROM listed WHERE source_id IS NULL",
            last_id,
        )
        journal.execute(
            "INSERT INTO sources (id, size, done) "
            "SELECT source_id, CAST(signature AS INT), 0 FROM paths WHERE source_id > ?",
            last_id,
        )
        journal.execute(
            "UPDATE listed SET source_id = (SELECT source_id FROM paths WHERE paths.key = "
            "listed.key AND paths.signature = listed.signature) WHERE source_id IS NULL"
        )


def get_file_signature(path: str | Path) -> str:
    """The size and mtime as "SIZE MTIME_NS", or "" for a missing file."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def compute_file_digest(path: str, size: int = sys.maxsize) -> bytes | None:
    """Of the first `size` bytes. None if the file cannot be read."""
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            digest.update(block)
        return digest.digest()[:16]
    return None


def _parse_size(signature: str) -> int:
    return int(signature.partition(" ")[0] or -1)
