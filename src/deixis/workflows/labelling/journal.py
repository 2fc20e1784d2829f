"""A job's persistent state: one SQLite file in its output directory.

Each image or frame is one transaction, so a kill or a full disk loses none that was finished.
File lists are tables that are read a page at a time, which keeps memory constant.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from deixis.core.atomic_write import lock_directory, require_owned_directory
from deixis.core.errors import DatasetError, describe_error
from deixis.datasets.files import JOURNAL_FILE
from deixis.workflows.labelling.journal_migration import migrate_format_1
from deixis.workflows.labelling.records import JournalEntry

FORMAT_VERSION = 2
_PAGE_SIZE = 1000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS job (settings TEXT, root BLOB);
-- A source is one content. `digest` is set when its images are written.
CREATE TABLE sources (
    id INTEGER PRIMARY KEY, size INT, digest BLOB, done INT, error BLOB, video_name TEXT
);
-- Where a source was seen: a path relative to `job.root`, and the file's size and mtime.
CREATE TABLE paths (key BLOB, signature TEXT, source_id INT, UNIQUE (key, signature));
CREATE INDEX paths_by_source ON paths (source_id);
-- Rows outlive the files that the user deletes, so names and ids are never reused.
CREATE TABLE images (
    id INTEGER PRIMARY KEY, source_id INT, frame INT, state INT DEFAULT 0, name TEXT,
    name_key TEXT, image_id INT, last_annotation_id INT, uncertainty REAL, labels TEXT,
    UNIQUE (source_id, frame)
);
CREATE INDEX images_by_name ON images (name);
CREATE INDEX images_by_name_key ON images (name_key);
CREATE INDEX sources_by_video_name ON sources (video_name COLLATE NOCASE);
-- Staged files that are being moved into the dataset, with the image whose `state` each advances.
CREATE TABLE moves (name TEXT, image INT, state INT);
CREATE INDEX moves_by_name ON moves (name);
"""


class State(IntEnum):
    """How much of an image has been added to the dataset. A finished step is never repeated."""

    LABELLED = 0
    IMAGE_ADDED = 1
    LABELS_ADDED = 2
    SPLIT_ASSIGNED = 3  # YOLO only


class ImageRecord(NamedTuple):
    """A labelled image or frame."""

    id: int
    source_id: int
    frame: int
    state: State
    name: str  # relative to the output directory; None until the image is added
    image_id: int  # its id in the dataset; None until its labels are added
    uncertainty: float
    labels: str  # `ImageLabels.to_json()`


_SELECT_IMAGES = f"SELECT {', '.join(ImageRecord._fields)} FROM images"


def has_journal(directory: str | Path) -> bool:
    return os.path.exists(os.path.join(directory, JOURNAL_FILE))  # noqa: PTH110, PTH118


@contextmanager
def open_journal(directory: Path) -> Iterator["Journal"]:
    """Lock `directory`. Any disk error while the journal is open becomes a DatasetError."""
    path = directory / JOURNAL_FILE
    with lock_directory(directory, DatasetError):
        require_owned_directory(directory, DatasetError, is_managed=has_journal)
        try:
            with closing(sqlite3.connect(path, timeout=1)) as database:
                yield Journal(database, directory)
        except (OSError, sqlite3.DatabaseError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise DatasetError(f"{path} is damaged. Choose a new directory.") from error
            raise DatasetError(
                f"Cannot write into {directory}: {describe_error(error)}. Progress is saved. "
                "Fix the error and run the same command to resume."
            ) from error


class Journal:
    def __init__(self, database: sqlite3.Connection, directory: Path) -> None:
        self.directory, self._database = directory, database
        self._snapshot_ids = count()
        self.execute("PRAGMA locking_mode = EXCLUSIVE")  # WAL then needs no shared memory
        if (version := self.fetch_value("PRAGMA user_version")) > FORMAT_VERSION:
            raise DatasetError(f"{directory} has a journal of format {version}. Upgrade deixis.")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
        if version < FORMAT_VERSION:
            with database:
                database.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION};")
                if version == 1:
                    migrate_format_1(database, directory)

    def transaction(self) -> sqlite3.Connection:
        """A context that commits on success and rolls back on an exception."""
        return self._database

    def execute(self, query: str, *parameters: object) -> sqlite3.Cursor:
        return self._database.execute(query, parameters)

    def fetch_value(self, query: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        return next(self.execute(query, *parameters), (None,))[0]

    def iter_snapshot(self, query: str) -> Iterator[Any]:
        """Rows that may be read while the journal is written. An open cursor would pin the WAL."""
        table = f"snapshot_{next(self._snapshot_ids)}"
        self.execute(f"CREATE TEMP TABLE {table} AS {query}")
        for start in count(0, _PAGE_SIZE):
            page = f"SELECT * FROM {table} WHERE rowid > {start} ORDER BY rowid LIMIT {_PAGE_SIZE}"
            if not (rows := self.execute(page).fetchall()):
                return
            yield from rows

    def get_settings(self) -> dict[str, Any] | None:
        """None while nothing is labelled, since no results can be mixed then."""
        text = self.fetch_value("SELECT settings FROM job WHERE EXISTS (SELECT 1 FROM images)")
        return text and json.loads(text)

    def require_settings(self, settings: dict[str, Any]) -> None:
        """Store the settings of a new job, or raise if they differ from the stored ones."""
        if (stored := self.get_settings()) is None:
            with self._database:
                self.execute("DELETE FROM job")
                self.execute("INSERT INTO job VALUES (?, NULL)", json.dumps(settings))
            return
        settings = json.loads(json.dumps(settings))
        changes = [
            f"{name} was {_format_setting(value)}, not {_format_setting(settings.get(name))}"
            for name, value in stored.items()
            if value != settings.get(name)
        ]
        if changes:
            raise DatasetError(
                f"{self.directory} was labelled with other settings: {'; '.join(changes)}. "
                "Pass the same settings to resume, or choose another directory."
            )

    def add_entry(self, entry: JournalEntry) -> None:
        with self._database:
            if entry.labels:
                self.execute(
                    "INSERT OR IGNORE INTO images (source_id, frame, uncertainty, labels) "
                    "VALUES (?, ?, ?, ?)",
                    *(entry.source_id, entry.frame, entry.uncertainty, entry.labels),
                )
            self.execute(
                "UPDATE sources SET done = ?, error = ? WHERE id = ?",
                entry.progress == 1 and not entry.error,
                entry.error and os.fsencode(entry.error),
                entry.source_id,
            )

    def iter_images(self, condition: str, *parameters: object) -> Iterator[ImageRecord]:
        """`condition` is an SQL expression on `images`, with an optional ORDER BY."""
        rows = self.execute(f"{_SELECT_IMAGES} WHERE {condition}", *parameters)
        return map(ImageRecord._make, rows)

    def find_image(self, condition: str, *parameters: object) -> ImageRecord | None:
        return next(self.iter_images(f"{condition} LIMIT 1", *parameters), None)

    def has_added_labels(self) -> bool:
        return self.find_image("state >= ?", State.LABELS_ADDED) is not None


def _format_setting(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
