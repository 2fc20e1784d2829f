"""`deixis check` and `deixis convert`."""

from __future__ import annotations

import csv
import json
import re
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from deixis.cli.options import Device, Json, Precision, Segmenter
from deixis.cli.terminal import (
    escape_text,
    get_exit_status,
    report_progress,
    stderr_console,
    stdout_console,
)
from deixis.core.errors import DatasetError

if TYPE_CHECKING:
    from deixis.datasets import Problem
    from deixis.workflows.dataset_check import Check

DatasetPath = Annotated[
    Path, typer.Argument(metavar="DATASET", help="A directory or an annotation file.")
]
Images = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The images, if they are not in a conventional location."),
]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Read this split alone.")]
SourceFormat = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="FORMAT", help="The format to read, if a directory has several."
    ),
]

_MAX_PRINTED_PROBLEMS = 50


def check(
    dataset: DatasetPath,
    images: Images = None,
    split: Split = None,
    source_format: SourceFormat = None,
    sheet: Annotated[
        Path | None,
        typer.Option("--sheet", "-o", help="The contact sheet. Default: a temporary file."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Do not decode every image.")] = False,
    as_json: Json = False,
) -> None:
    """Count a dataset, list its problems and draw samples. Errors give exit status 1."""
    from deixis.workflows import dataset_check

    # Not the working directory: that is often the dataset, where a new image would become a sample.
    sheet = sheet or Path(tempfile.gettempdir(), f"deixis-check-{uuid.uuid4().hex[:8]}.jpg")
    with report_progress("Checking images") as on_progress:
        report = dataset_check.check(
            dataset,
            images=images,
            split=split,
            format=source_format,
            sheet=sheet,
            quick=quick,
            on_progress=on_progress,
        )
    if as_json:
        print(json.dumps(report.to_dict()))
    else:
        _print_check(report)
    raise typer.Exit(0 if report.ok else 1)


def convert(
    datasets: Annotated[
        list[Path], typer.Argument(metavar="DATASET...", help="Several datasets are merged.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    to: Annotated[
        str,
        typer.Option(
            metavar="FORMAT",
            help="coco, coco-polygons, yolo, yolo-obb, voc, label-studio, odvg or cutouts.",
        ),
    ] = "coco",
    images: Images = None,
    split: Split = None,
    source_format: SourceFormat = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename a class, or merge it into NEW. Repeatable."),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Write only these comma-separated classes."),
    ] = None,
    drop_empty: Annotated[
        bool, typer.Option("--drop-empty", help="Omit images without objects.")
    ] = False,
    ratios: Annotated[
        str | None,
        typer.Option(metavar="TRAIN/VAL[/TEST]", help="Split by ratio, such as 80/10/10."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of --ratios.")] = 0,
    image_files: Annotated[
        str, typer.Option(metavar="MODE", help="Put images into OUT by: copy, link or none.")
    ] = "copy",
    boxes_only: Annotated[bool, typer.Option("--boxes-only", help="Write no masks.")] = False,
    masks: Annotated[
        bool, typer.Option("--masks", help="Give each box a mask, by SAM 2.1. It resumes.")
    ] = False,
    segmenter: Segmenter = None,
    precision: Precision = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Convert, merge, filter or split datasets. What the format cannot store is reported."""
    from deixis.workflows import conversion

    with report_progress("Converting") as on_progress:
        result = conversion.convert(
            datasets,
            out,
            to,
            images=images,
            split=split,
            format=source_format,
            rename=_parse_renames(rename or []),
            classes=classes and [name for text in classes for name in _split_names(text)],
            drop_empty=drop_empty,
            ratios=None if ratios is None else _parse_ratios(ratios),
            seed=seed,
            image_files=image_files,
            boxes_only=boxes_only,
            masks=masks,
            segmenter=segmenter,
            device=device,
            precision=precision,
            on_progress=on_progress,
        )
    source = result.dataset
    _print_problems(source.problems, source.path, stderr_console)
    for loss, count in result.losses.items():
        stderr_console.print(f"Note: {loss} ({count:,})", style="yellow")
    for warning in result.warnings:
        stderr_console.print(f"Warning: {warning}", style="yellow")
    splits = f" ({', '.join(source.splits)})" if len(source.splits) > 1 else ""
    summary = f"Converted {len(source):,} samples{splits} from {source.format} to {to} in {out}"
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        stdout_console.print(escape_text(summary), soft_wrap=True)
    error_count = sum(problem.is_error for problem in source.problems)
    raise typer.Exit(get_exit_status(len(source), error_count))


def _split_names(text: str) -> list[str]:
    """A name that contains a comma is quoted, as in CSV."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _parse_renames(texts: list[str]) -> dict[str, str]:
    new_names: dict[str, str] = {}
    for text in texts:
        # In "a=b, c=d" the comma separates pairs; in "a, b=c" it is part of a name.
        for pair in _split_names(text) if text.count("=") > 1 else [text]:
            old_name, _, new_name = map(str.strip, pair.rpartition("="))
            if not old_name or new_names.setdefault(old_name, new_name) != new_name:
                raise DatasetError(f"--rename must be OLD=NEW, once for each OLD, got {pair!r}")
    return new_names


def _parse_ratios(text: str) -> dict[str, float]:
    with suppress(ValueError):
        ratios = [float(part) for part in re.split("[/,:]", text.replace("%", ""))]
        if len(ratios) in (2, 3):
            return dict(zip(("train", "val", "test"), ratios, strict=False))
    raise DatasetError(f"--ratios must be 2 or 3 numbers, such as 80/10/10, got {text!r}")


def _print_check(report: Check) -> None:
    dataset = report.dataset
    stdout_console.print(
        escape_text(f"{dataset.path}: format {dataset.format}, task {dataset.task}"), soft_wrap=True
    )
    splits = list(report.totals)
    table = Table(box=None, header_style="bold")
    table.add_column(overflow="fold")
    for title in splits + ["total"] * (len(splits) > 1):
        table.add_column(escape_text(title), justify="right", no_wrap=True)

    def add_row(title: str, numbers: list[int]) -> None:
        numbers += [sum(numbers)] * (len(splits) > 1)
        table.add_row(escape_text(title), *(f"{number:,}" for number in numbers))

    texts = {"ground": "captions", "refer": "expressions", "ask": "questions"}.get(dataset.task)
    rows = {"images": "images", "samples": texts, "objects": "objects", "empty": "no objects"}
    for key, name in rows.items():
        if name and (dataset.task != "ask" or key in ("images", "samples")):
            add_row(name, [report.totals[split][key] for split in splits])
    table.add_row()
    for name, counts in report.counts.items():
        add_row(name, [counts.get(split, 0) for split in splits])
    stdout_console.print(table)
    _print_problems(report.problems, dataset.path, stdout_console)
    errors = sum(problem.is_error for problem in report.problems)
    stdout_console.print(f"Errors: {errors:,}. Warnings: {len(report.problems) - errors:,}.")
    if report.sheet:
        stdout_console.print(escape_text(f"Contact sheet: {report.sheet}"), soft_wrap=True)


def _print_problems(problems: list[Problem], root: Path, console: Console) -> None:
    directory = root if root.is_dir() else root.parent
    for problem in sorted(problems, key=lambda problem: not problem.is_error)[
        :_MAX_PRINTED_PROBLEMS
    ]:
        file = problem.file
        file = file.relative_to(directory) if directory in file.parents else file
        level, style = ("Error", "red") if problem.is_error else ("Warning", "yellow")
        console.print(escape_text(f"{level}: {file}: {problem.cause}"), style=style, soft_wrap=True)
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        omitted_count = len(problems) - _MAX_PRINTED_PROBLEMS
        console.print(f"... and {omitted_count:,} more; `deixis check --json` lists them all.")
