"""The only way in which `label` changes a dataset, and so the place of its one rule.

The dataset belongs to its user. Each image, its labels and its split are added exactly once. After
that the files on disk are the truth: nothing replaces, deletes or restores them.

Files are staged, the journal commits the new state of their images, and the files are renamed into
the dataset. A file that is still staged after an interruption was never added, so its images go
back to their previous state. A file that is no longer staged was added, whatever became of it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deixis.core.errors import DatasetError
from deixis.workflows.labelling.journal import Journal, State
from deixis.workflows.labelling.source_files import get_file_signature

_STAGING_NAME = ".deixis-additions"


class Additions:
    """Files under `staging_directory`, with the names that they will have in the dataset."""

    def __init__(self, journal: Journal, state: State) -> None:
        self.staging_directory = journal.directory / _STAGING_NAME
        self._journal, self._state = journal, state
        self._base_signatures: dict[str, str] = {}

    def add_file(self, name: str | None, record_id: int | None = None) -> None:
        """Advance the image `record_id` once the staged file `name` is in the dataset."""
        if name:
            self._journal.execute(
                "INSERT INTO moves VALUES (?, ?, ?)", name, record_id, self._state
            )
        self._journal.execute("UPDATE images SET state = ? WHERE id = ?", self._state, record_id)

    def extend_file(self, name: str) -> tuple[Path, Path]:
        """Return an existing file's path, and the path at which to stage it with its additions."""
        path = self._journal.directory / name
        self._base_signatures[name] = get_file_signature(path)
        return path, self.staging_directory / name

    def move_files(self) -> None:
        query = "SELECT name FROM moves GROUP BY name ORDER BY min(rowid)"
        for (name,) in self._journal.iter_snapshot(query):
            source, target = self.staging_directory / name, self._journal.directory / name
            if name in self._base_signatures:
                with source.open("r+b") as file:  # it has the only copy of the user's corrections
                    os.fsync(file.fileno())
                is_unchanged = get_file_signature(target) == self._base_signatures[name]
                if is_unchanged:
                    shutil.copymode(target, source)
            else:
                is_unchanged = not os.path.lexists(target)
            if not is_unchanged:
                raise DatasetError(
                    f"{target} changed while labels were being added, so it was left as it is. "
                    "Run the same command again."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)


@contextmanager
def stage_additions(journal: Journal, state: State) -> Iterator[Additions]:
    """A transaction that advances images to `state`."""
    additions = Additions(journal, state)
    journal.execute("PRAGMA synchronous = FULL")  # the commit must be on disk before the renames
    additions.staging_directory.mkdir()
    try:
        with journal.transaction():
            yield additions
        additions.move_files()
    finally:
        roll_back_additions(journal)


def roll_back_additions(journal: Journal) -> None:
    """Revert the images whose files are still staged, and remove the staging directory."""
    staging_directory = journal.directory / _STAGING_NAME
    with journal.transaction() as database:
        for (name,) in journal.iter_snapshot("SELECT DISTINCT name FROM moves"):
            if not os.path.lexists(staging_directory / name):
                journal.execute("DELETE FROM moves WHERE name = ?", name)
        database.execute(
            "UPDATE images SET state = moves.state - 1, "
            "name = iif(moves.state > :image, images.name, NULL), "
            "name_key = iif(moves.state > :image, name_key, NULL), "
            "image_id = iif(moves.state > :labels, image_id, NULL), "
            "last_annotation_id = iif(moves.state > :labels, last_annotation_id, NULL) "
            "FROM moves WHERE images.id = moves.image",
            {"image": State.IMAGE_ADDED, "labels": State.LABELS_ADDED},
        )
        journal.execute("DELETE FROM moves")
    shutil.rmtree(staging_directory, ignore_errors=True)
