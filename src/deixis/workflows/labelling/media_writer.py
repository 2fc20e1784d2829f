"""Adding images to the dataset: copies or links of photos, and the frames of videos.

Tracking runs here, from the journal, so track ids do not depend on where a job was interrupted.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, count, groupby
from pathlib import Path

from deixis.core.atomic_write import write_atomically
from deixis.core.errors import ImageError
from deixis.datasets.files import list_directory, serialize_json, write_chunks
from deixis.datasets.image_search import split_extension
from deixis.datasets.writer import get_writer, sanitize_file_name, sanitize_label_stem
from deixis.media.image_copy import copy_image
from deixis.media.provenance import VIDEO_FRAME_TAG, create_tagged_exif
from deixis.media.video import Video, VideoWriter
from deixis.predict.tracking import Tracker
from deixis.predict.video import TrackedFrame
from deixis.workflows.labelling.additions import Additions, stage_additions
from deixis.workflows.labelling.journal import ImageRecord, Journal, State
from deixis.workflows.labelling.label_files import LABEL_FORMATS
from deixis.workflows.labelling.records import NO_FRAME, ImageLabels
from deixis.workflows.labelling.source_files import (
    SourceIndex,
    compute_file_digest,
    get_file_signature,
)

_VIDEO_DIRECTORY = "videos"
_MAX_STEM_BYTES = 180  # leaves room for a frame index and a tag
_IMAGES_PER_TRANSACTION = 256


@dataclass(frozen=True)
class MediaWriter:
    journal: Journal
    sources: SourceIndex
    format_name: str
    class_names: list[str]
    copy_images: bool
    stride: int
    track: bool

    def add_images(self) -> list[str]:
        """Add the labelled images of this run's sources that were never added. Return warnings."""
        rows = self.journal.iter_snapshot(
            "SELECT source_id, min(key) AS first_key, signature, frame FROM listed JOIN images "
            f"USING (source_id) WHERE state = {State.LABELLED} "
            "GROUP BY source_id ORDER BY first_key"
        )
        changed_count = 0
        for is_video, group in groupby(rows, lambda row: row[3] != NO_FRAME):
            for batch in batched(group, 1 if is_video else _IMAGES_PER_TRANSACTION):
                with stage_additions(self.journal, State.IMAGE_ADDED) as additions:
                    for source_id, key, signature, _ in batch:
                        path = self.sources.get_path(key)
                        digest = compute_file_digest(path)
                        if digest is None or get_file_signature(path) != signature:
                            changed_count += 1
                            continue
                        query = "UPDATE sources SET digest = ? WHERE id = ?"
                        self.journal.execute(query, digest, source_id)
                        add = self._add_video if is_video else self._add_image
                        add(additions, source_id, key)
        warning = f"Files that changed during the run, and were not added: {changed_count:,}."
        return [warning] * bool(changed_count)

    def repair_links(self) -> list[str]:
        """Point links at sources that moved, or replace them with copies. Return warnings."""
        stale_names = []
        for source_id, name, key in self.journal.execute(
            "SELECT source_id, name, (SELECT min(key) FROM listed WHERE listed.source_id = "
            f"images.source_id) FROM images WHERE frame = {NO_FRAME} AND name NOT NULL"
        ):
            if not (link := self.journal.directory / name).is_symlink():
                continue
            query = "SELECT 1 FROM paths WHERE source_id = ? AND signature = ?"
            is_valid = self.journal.fetch_value(query, source_id, get_file_signature(link))
            if is_valid and not self.copy_images:
                continue
            if is_valid or (key and not link.exists()):
                source = link.resolve() if is_valid else Path(self.sources.get_path(key))
                with write_atomically(link) as temporary_path:
                    copy_image(source, temporary_path, link=not self.copy_images)
            else:
                stale_names.append(name)
        return [
            f"Links whose source is missing or has changed: {len(stale_names):,}, such as {name}."
            for name in stale_names[:1]
        ]

    def _add_image(self, additions: Additions, source_id: int, key: bytes) -> None:
        record = self.journal.find_image("source_id = ?", source_id)
        assert record is not None
        path = self.sources.get_path(key)
        if (name := self.sources.get_output_name(path)) and self._can_adopt(name):
            self._set_name(record, name)
            additions.add_file(None, record.id)
            return
        extension = split_extension(os.fsdecode(key))[1] or ".jpg"
        name = self._assign_name(record, key, self._get_image_stem(key), extension)
        copy_image(Path(path), additions.staging_directory / name, link=not self.copy_images)
        additions.add_file(name, record.id)

    def _add_video(self, additions: Additions, source_id: int, key: bytes) -> None:
        video = Video(self.sources.get_path(key), self.stride)
        name, tag = self._assign_video_name(source_id, key)
        is_first = not self.journal.find_image("source_id = ? AND state > 0", source_id)
        records_name = name.removesuffix(".mp4") + ".jsonl"
        for new_name in (name, records_name) if is_first else ():
            if not os.path.lexists(self.journal.directory / new_name):
                additions.add_file(new_name)
        tracker = Tracker() if self.track else None

        def iter_lines(video_writer: VideoWriter) -> Iterator[str]:
            """Stage and draw each labelled frame, and yield its line of JSON."""
            with suppress(ImageError):  # the journal already has this error
                for frame in video.read_frames():
                    condition = "source_id = ? AND frame = ?"
                    if not (record := self.journal.find_image(condition, source_id, frame.index)):
                        break
                    labels = ImageLabels.from_json(record.labels, self.class_names)
                    detections = labels.detections
                    if tracker:
                        detections = tracker.update(detections, frame.time, frame.image)
                    frame_name = record.name
                    if record.state == State.LABELLED:
                        stem, suffix = (
                            self._get_image_stem(key, True) + tag,
                            f"_{frame.index:06}.jpg",
                        )
                        frame_name = self._assign_name(record, key, stem, suffix)
                        path = additions.staging_directory / frame_name
                        path.parent.mkdir(parents=True, exist_ok=True)
                        frame.image.save(path, quality=95, exif=create_tagged_exif(VIDEO_FRAME_TAG))
                        additions.add_file(frame_name, record.id)
                        self.journal.execute(
                            "UPDATE images SET labels = ? WHERE id = ?",
                            replace(labels, detections=detections).to_json(),
                            record.id,
                        )
                    detections = replace(detections, source=frame_name)
                    tracked = TrackedFrame(frame.index, frame.time, frame.image, detections)
                    video_writer.add(tracked.draw(), frame.time)
                    yield serialize_json(tracked.to_dict()) + "\n"

        with VideoWriter(additions.staging_directory / name, video.rate) as video_writer:
            write_chunks(additions.staging_directory / records_name, iter_lines(video_writer))

    def _can_adopt(self, name: str) -> bool:
        """A photo that the user put into the image directory is labelled where it is."""
        writer, (directory, _, rest) = get_writer(self.format_name), name.partition("/")
        key = LABEL_FORMATS[self.format_name].get_key(name)
        return (
            directory == writer.image_folder
            and name.isprintable()
            and not (writer.file_per_image and "/" in rest)
            and not self.journal.find_image("name_key = ?", key)
        )

    def _get_image_stem(self, key: bytes, is_video: bool = False) -> str:
        writer, parts = get_writer(self.format_name), _split_safe_path(key, is_video)
        if writer.file_per_image:  # one directory; the end of a long path is the most specific
            end = "_".join(parts).encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
            parts = [sanitize_label_stem(end)]
        return "/".join([writer.image_folder, *parts])

    def _assign_name(self, record: ImageRecord, key: bytes, stem: str, suffix: str) -> str:
        """The first name that no image has ever had, and that none of the user's files has."""
        get_key = LABEL_FORMATS[self.format_name].get_key
        name = next(
            name
            for name in (stem + tag + suffix for tag in _iter_tags(key))
            if get_key(name) not in self._reserved_keys
            and not os.path.lexists(self.journal.directory / name)
            and not self.journal.find_image("name_key = ?", get_key(name))
        )
        self._set_name(record, name)
        return name

    def _set_name(self, record: ImageRecord, name: str) -> None:
        key = LABEL_FORMATS[self.format_name].get_key(name)
        query = "UPDATE images SET name = ?, name_key = ? WHERE id = ?"
        self.journal.execute(query, name, key, record.id)

    def _assign_video_name(self, source_id: int, key: bytes) -> tuple[str, str]:
        """Also return the name's tag, which the frames share so that they sort together."""
        stem = "/".join([_VIDEO_DIRECTORY, *_split_safe_path(key, True)])
        query = "SELECT id FROM sources WHERE video_name = ? COLLATE NOCASE"
        for tag in _iter_tags(key):
            name = f"{stem}{tag}.mp4"
            owner_id = self.journal.fetch_value(query, name)
            if owner_id == source_id or not (owner_id or (self.journal.directory / name).exists()):
                break
        self.journal.execute("UPDATE sources SET video_name = ? WHERE id = ?", name, source_id)
        return name, tag

    @cached_property
    def _reserved_keys(self) -> set[str]:
        """Of the images and labels on disk, which may be the user's own."""
        label_format, writer = LABEL_FORMATS[self.format_name], get_writer(self.format_name)
        entries = list_directory(self.journal.directory / writer.image_folder)
        keys = {label_format.get_key(f"{writer.image_folder}/{entry.name}") for entry in entries}
        return keys | label_format.read_label_keys(self.journal.directory)


def _split_safe_path(key: bytes, is_video: bool) -> list[str]:
    """The directories and the stem of a source's relative path."""
    path = Path(os.fsdecode(key))
    stem = path.stem if is_video else split_extension(path.name)[0]
    return [sanitize_file_name(part) for part in (*path.parts[:-1], stem) if part != ".."]


def _iter_tags(key: bytes) -> Iterator[str]:
    yield ""
    for attempt in count(1):
        yield "-" + hashlib.sha256(b"%d %s" % (attempt, key)).hexdigest()[:8]
