"""The migration of a journal from format 1, which rewrote every label file in each run."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from deixis.workflows.labelling.label_files import LABEL_FORMATS

_COPY_ROWS = """
INSERT INTO paths SELECT key, coalesce(stamp, ''), row_number() OVER (ORDER BY key) FROM files;
INSERT INTO sources
    SELECT source_id, CAST(signature AS INT), NULL, done, error,
        (SELECT name FROM names WHERE names.key = files.key AND frame = -1 AND EXISTS (
            SELECT 1 FROM pictures WHERE pictures.key = files.key AND frame >= 0))
    FROM paths JOIN files USING (key);
INSERT INTO images (source_id, frame, state, name, name_key, uncertainty, labels)
    SELECT source_id, frame, placed AND name NOT NULL, name, folded, doubt, labels
    FROM pictures JOIN paths USING (key) JOIN files USING (key) LEFT JOIN names USING (key, frame)
    ORDER BY key, frame
"""


def migrate_format_1(database: sqlite3.Connection, directory: Path) -> None:
    """Fill the tables of format 2, inside the caller's transaction."""
    for statement in _COPY_ROWS.split(";"):
        database.execute(statement)
    if job := database.execute("SELECT settings FROM job").fetchone():
        has_labels = _create_label_predicate(database, directory, json.loads(job[0])["format"])
        database.create_function("has_labels", 1, has_labels)
        database.create_function("is_complete", 1, lambda name: _is_complete(directory, name))
        # A kill could leave images that were written but not recorded, or recorded without labels.
        database.execute("UPDATE images SET state = is_complete(name) WHERE state = 0")
        database.execute("UPDATE images SET name = NULL, name_key = NULL WHERE state = 0")
        database.execute(
            "UPDATE images SET state = 3, image_id = id WHERE state = 1 AND has_labels(name)"
        )
        database.execute(
            "UPDATE images SET last_annotation_id = (SELECT sum(json_array_length(labels, "
            "'$.found.scores')) FROM images WHERE state = 3) WHERE state = 3"
        )
    for table in ("files", "pictures", "names", "written"):
        database.execute(f"DROP TABLE {table}")


def _create_label_predicate(
    database: sqlite3.Connection, directory: Path, format_name: str
) -> Callable[[str], bool]:
    """Whether format 1 wrote the labels of an image, even if the user has deleted them since."""
    label_format = LABEL_FORMATS[format_name]
    digests: dict[str, list[bytes]] = {}
    for name, digest in database.execute("SELECT name, digest FROM written"):
        digests.setdefault(name, []).append(digest)
    index_path = directory / (label_format.index_name or "")
    if index_path.is_file():
        digest = hashlib.sha256(index_path.read_bytes()).digest()[:16]
        if digest in digests.get(index_path.name, []):  # unedited, so it lists all that was written
            keys = label_format.read_label_keys(directory)
            return lambda name: label_format.get_key(name) in keys
    return lambda name: label_format.get_label_file(name) in digests


def _is_complete(directory: Path, name: str | None) -> bool:
    if name is None or not (path := directory / name).exists():
        return False
    if path.is_symlink() or path.suffix != ".jpg":
        return True
    with path.open("rb") as file:  # frames were not written atomically
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2))
        return file.read() == b"\xff\xd9"
