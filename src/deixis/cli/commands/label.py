"""`deixis label`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from deixis.cli import detect_options, options
from deixis.cli.terminal import (
    create_progress_bar,
    escape_text,
    get_exit_status,
    print_error,
    stderr_console,
    stdout_console,
)

if TYPE_CHECKING:
    from deixis.workflows.labelling.result import Labelling


def label(
    sources: detect_options.Sources,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="A new directory, or this job's own."),
    ],
    labels: detect_options.Labels = None,
    format: Annotated[
        str, typer.Option(metavar="F", help="coco, yolo, voc, label-studio or odvg.")
    ] = "coco",
    model: options.ModelName = None,
    threshold: detect_options.Threshold = None,
    size: options.Size = None,
    masks: options.Masks = None,
    segmenter: options.Segmenter = None,
    phrases: detect_options.Phrases = None,
    distractors: detect_options.Distractors = None,
    nms: detect_options.Nms = None,
    nms_per_label: detect_options.NmsPerLabel = False,
    drop_groups: detect_options.DropGroups = False,
    tile: detect_options.Tile = None,
    overlap: detect_options.Overlap = 0.25,
    stride: detect_options.Stride = 1,
    track: detect_options.Track = True,
    copy_images: Annotated[
        bool,
        typer.Option(
            "--copy-images/--link-images",
            help="Copy the images into DIR, or link them. Links break when their sources move.",
        ),
    ] = True,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Run on a Ray cluster. Alone: on this machine."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Ray workers. Default: one a GPU, or for every 4 CPUs."),
    ] = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    compile: options.Compile = False,
    architecture: options.Architecture = None,
    as_json: options.Json = False,
) -> None:
    """Label images and videos as a dataset. The same command resumes, and adds new files."""
    parsed = detect_options.parse_detect_options(labels, phrases, distractors, threshold, tile)

    from deixis.workflows.labelling.run import label as label_files

    # Ray prints its messages about dead workers to stdout, which is for the result.
    with redirect_stdout(sys.stderr), create_progress_bar() as bar:
        task = bar.add_task("Listing", total=None)

        def report_progress(done: float, total: int) -> None:
            description = "Labelling" if done < total else "Writing"
            bar.update(task, completed=done, total=total, description=description)

        result = label_files(
            sources,
            parsed.labels,
            output,
            format,
            model=model,
            threshold=parsed.threshold,
            size=size,
            masks=masks,
            segmenter=segmenter,
            stride=stride,
            track=track,
            copy_images=copy_images,
            ray=ray or False,
            workers=workers,
            device=device,
            precision=precision,
            architecture=architecture,
            compile=compile,
            on_error=print_error,
            on_progress=report_progress,
            distractors=parsed.distractors,
            nms=nms,
            nms_per_label=nms_per_label,
            drop_groups=drop_groups,
            tile=parsed.tile,
            overlap=overlap,
        )
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print_counts(result, output, include_empty=parsed.labels is not None)
    if result.skipped:
        listing = escape_text(output / "skipped.txt")
        stderr_console.print(
            f"Files that could not be read: {result.skipped:,}. See {listing}.", style="yellow"
        )
    for warning in result.notes:
        stderr_console.print(escape_text(warning), style="yellow")
    raise typer.Exit(get_exit_status(result.images, result.skipped))


def _print_counts(result: "Labelling", output: Path, include_empty: bool) -> None:
    count_columns = [Column(name, justify="right") for name in ("boxes", "images")]
    table = Table(Column("label", overflow="fold"), *count_columns, box=None)
    for name, box_count in result.counts.items():
        if box_count or include_empty:
            table.add_row(escape_text(name), f"{box_count:,}", f"{result.image_counts[name]:,}")
    stdout_console.print(table)
    summary = (
        f"Images in {output}: {result.images:,} ({result.new:,} new, {result.empty:,} without a "
        f"box). Review them in {output / result.review.name}"
    )
    stdout_console.print(escape_text(summary), soft_wrap=True)
