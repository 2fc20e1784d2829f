"""Printing detections as a table, JSON lines or CSV, and saving their drawings."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from rich.table import Column, Table

from deixis.cli.standard_input import get_source_name
from deixis.cli.terminal import escape_text, stderr_console, stdout_console
from deixis.core.errors import DeixisError

if TYPE_CHECKING:
    from deixis.core.detections import Detections
    from deixis.media.image_writer import DrawingWriter
    from deixis.predict.grounding import Answer
    from deixis.predict.video import TrackedFrame

_CSV_COLUMNS = (
    *("image", "frame", "time", "label", "label_id", "score"),
    *("x1", "y1", "x2", "y2", "track_id"),
)


def check_image_path(path: str) -> None:
    """Report an unreadable image before any download. A pipe can be read only once."""
    from deixis.media.images import probe_image

    if not _is_pipe(path):
        probe_image(path)


def _is_pipe(path: str) -> bool:
    return Path(path).is_fifo() or Path(path).is_socket()


class ResultPrinter:
    def __init__(self, as_json: bool, as_csv: bool = False, gallery: "DrawingWriter | None" = None):
        if as_json and as_csv:
            raise DeixisError("--json and --csv cannot be combined.")
        self._as_json, self._gallery = as_json, gallery
        self._csv_writer = None
        if as_csv:
            self._csv_writer = csv.DictWriter(
                sys.stdout, _CSV_COLUMNS, extrasaction="ignore", lineterminator="\n"
            )
        self._needs_csv_header = True
        self.result_count = 0  # images and frames
        self._pipe_copies: dict[str, tuple[str, TemporaryDirectory[str]]] = {}

    def open_image(self, path: str) -> str:
        """The path to give the model. A pipe is copied to a file if it must also be drawn."""
        if not (self._gallery and _is_pipe(path)):
            return path
        directory = TemporaryDirectory()
        copy = Path(directory.name, Path(path).name)
        with Path(path).open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        self._pipe_copies[str(copy)] = path, directory
        return str(copy)

    def print_result(self, detections: "Detections", answer: "Answer | None" = None) -> None:
        self.result_count += 1
        image_path = source = detections.source or ""
        if image_path in self._pipe_copies:
            source = self._pipe_copies[image_path][0]
        result, name = answer or detections, get_source_name(source)
        if self._as_json:
            print(json.dumps(result.to_dict() | {"image": name}), flush=True)
        elif self._csv_writer:
            self._print_csv(detections, {"image": name})
        else:
            if answer:
                stdout_console.print(
                    f"{escape_text(answer.text)} (confidence {answer.confidence:.2f})"
                )
            _print_table(replace(detections, source=name))
        if self._gallery:
            stderr_console.print(
                f"Saved {escape_text(self._gallery.add(source, result.draw(image_path)))}"
            )
        if image_path in self._pipe_copies:
            self._pipe_copies.pop(image_path)[1].cleanup()

    def print_frame(self, frame: "TrackedFrame") -> None:
        self.result_count += 1
        name = get_source_name(frame.detections.source)
        frame = replace(frame, detections=replace(frame.detections, source=name))
        if self._as_json:
            print(json.dumps(frame.to_dict()), flush=True)
        elif self._csv_writer:
            self._print_csv(frame.detections, {"frame": frame.index, "time": frame.time})
        else:
            _print_table(frame.detections, f", frame {frame.index} at {frame.time:.2f} s")

    def _print_csv(self, detections: "Detections", shared_cells: dict[str, object]) -> None:
        assert self._csv_writer is not None
        if self._needs_csv_header:
            self._csv_writer.writeheader()
            self._needs_csv_header = False
        table = detections.to_table()
        for values in zip(*table.values(), strict=True):
            row = dict(zip(table, values, strict=True)) | shared_cells
            self._csv_writer.writerow({name: _format_csv_cell(x) for name, x in row.items()})
        sys.stdout.flush()


def _format_csv_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from evaluating text as a formula."""
    if not isinstance(value, str):
        return round(value, 5) if isinstance(value, float) else value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + escape_text(value)


def _print_table(detections: "Detections", frame_description: str = "") -> None:
    width, height = detections.image_size
    count = f"{len(detections)} found" if len(detections) else "nothing above the threshold"
    title = f"{escape_text(detections.source)}{frame_description} ({width}x{height}): {count}"
    stdout_console.print(title, soft_wrap=True)
    if not len(detections) or detections.scores is None:
        return
    track_ids = detections.columns.get("track_id")
    titles = ["score", "x1", "y1", "x2", "y2"] + ["track"] * (track_ids is not None)
    numeric_columns = [Column(name, justify="right") for name in titles]
    table = Table(Column("label", overflow="fold"), *numeric_columns, box=None)
    for row, label in enumerate(detections.labels):
        integers = [*detections.boxes[row], *([] if track_ids is None else [track_ids[row]])]
        score = f"{detections.scores[row]:.2f}"
        table.add_row(escape_text(label), score, *(f"{x:.0f}" for x in integers))
    stdout_console.print(table)
