"""`deixis evaluate`."""

from __future__ import annotations

import json
from itertools import batched, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.cli import detect_options, options
from deixis.cli.commands.datasets import DatasetPath, Images, SourceFormat
from deixis.cli.terminal import escape_text, report_progress, stderr_console, stdout_console

if TYPE_CHECKING:
    from deixis.workflows.evaluation.comparison import Comparison
    from deixis.workflows.evaluation.result import Evaluation

Aliases = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=NAME",
        help="The model's name or prompt for a class of the dataset. May be repeated.",
    ),
]


def evaluate(
    dataset: DatasetPath,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="The model to score. Repeat it to compare models.",
        ),
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="COCO results or JSON lines, instead of a model. May be repeated."
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="detect, segment, panoptic, ground, refer or ask. Default: the dataset's."
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(help="Default: the validation split, or what the model's run held out."),
    ] = None,
    include_training_images: Annotated[
        bool, typer.Option("--include-training-images", help="Ignore the run's saved split.")
    ] = False,
    images: Images = None,
    source_format: SourceFormat = None,
    alias: Aliases = None,
    class_id_offset: Annotated[
        int | None,
        typer.Option(metavar="N", help="Subtract N from each category_id; Ultralytics needs 1."),
    ] = None,
    max_detections: Annotated[
        int | None,
        typer.Option(metavar="N", help="Cap on boxes for each image and class (LVIS: each image)."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="Write a report, thresholds and predictions."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier evaluation in DIR.")
    ] = False,
    labels: detect_options.Labels = None,
    phrases: detect_options.Phrases = None,
    distractors: detect_options.Distractors = None,
    threshold: Annotated[
        str | None,
        typer.Option(metavar="T", help="Score only detections above T: a number or a JSON file."),
    ] = None,
    ranked: Annotated[
        bool | None,
        typer.Option(help="--no-ranked scores what `detect` reports at the model's thresholds."),
    ] = None,
    masks: Annotated[bool | None, typer.Option(help="Score masks instead of boxes.")] = None,
    segmenter: options.Segmenter = None,
    panoptic: Annotated[bool, typer.Option("--panoptic", help="Score panoptic segments.")] = False,
    nms: detect_options.Nms = None,
    nms_per_label: detect_options.NmsPerLabel = False,
    drop_groups: detect_options.DropGroups = False,
    tile: detect_options.Tile = None,
    overlap: detect_options.Overlap = 0.25,
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    compile: options.Compile = False,
    architecture: options.Architecture = None,
    as_json: options.Json = False,
) -> None:
    """Score a model or its predictions on a labelled dataset, or compare several."""
    from deixis.workflows.evaluation import run
    from deixis.workflows.evaluation.comparison import Comparison
    from deixis.workflows.evaluation.output import REPORT, THRESHOLDS

    detect_keywords = vars(
        detect_options.parse_detect_options(
            labels,
            phrases if labels else None,
            distractors,
            threshold,
            tile,
            size=size,
            masks=masks,
            segmenter=segmenter,
            nms=nms,
            nms_per_label=nms_per_label,
            drop_groups=drop_groups,
            overlap=overlap,
        )
    )
    detect_keywords |= {"ranked": ranked, "panoptic": panoptic}
    further_phrases: dict[str, str] = {}  # without --labels, they extend the dataset's classes
    for name, text in (
        _parse_pair(pair, "--phrases") for pair in ([] if labels else phrases or [])
    ):
        further_phrases[name] = f"{further_phrases.get(name, '')}, {text}"
    with report_progress("Evaluating") as on_progress:
        result = run.evaluate(
            dataset,
            model or None,
            predictions=predictions or None,
            task=task,
            split=split,
            include_training_images=include_training_images,
            images=images,
            format=source_format,
            aliases=parse_aliases(alias),
            class_id_offset=class_id_offset,
            max_detections=max_detections,
            phrases=further_phrases,
            device=device,
            precision=precision,
            architecture=architecture,
            compile=compile,
            output=output,
            overwrite=overwrite,
            on_progress=on_progress,
            **detect_keywords,
        )
    if as_json:
        print(json.dumps(result.to_dict()))
    elif isinstance(result, Comparison):
        _print_comparison(result)
    else:
        _print_evaluation(result)
    for note in result.notes:
        stderr_console.print(escape_text(note), style="yellow")
    if output:
        stderr_console.print(escape_text(f"Report: {output / REPORT}"))
    if output and (output / THRESHOLDS).exists():
        stderr_console.print(escape_text(f"For `detect --threshold`: {output / THRESHOLDS}"))


def parse_aliases(pairs: list[str] | None) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for name, alias in (_parse_pair(pair, "--alias") for pair in pairs or []):
        if aliases.setdefault(name, alias) != alias:
            message = f"the class {name!r} has two aliases: {aliases[name]!r} and {alias!r}"
            raise typer.BadParameter(message, param_hint="--alias")
    return aliases


def _parse_pair(pair: str, option: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in pair.partition("="))
    if not (name and value):
        raise typer.BadParameter(f"expected CLASS=NAME, got {pair!r}", param_hint=option)
    return name, value


def _print_evaluation(result: Evaluation) -> None:
    """The overall metrics come last, where a long table cannot push them off the screen."""
    from deixis.workflows.evaluation import formatting

    format_metric = formatting.format_metric
    if result.rows:
        headings = [formatting.get_row_heading(result.job), *next(iter(result.rows.values()))]
        rows = result.rows.items()
        _print_table(headings, [[name, *starmap(format_metric, row.items())] for name, row in rows])
    title, samples = formatting.format_title(result.job), formatting.describe_samples(result.job)
    heading = f"{title} in per cent: {result.source} on {samples}"
    stdout_console.print(escape_text(heading), style="bold", soft_wrap=True)
    width = max(map(len, result.figures))
    metrics = [f"{name:<{width}} {format_metric(name, x):>6}" for name, x in result.figures.items()]
    for line in batched(metrics, 3):
        stdout_console.print("    ".join(line), soft_wrap=True)


def _print_comparison(result: Comparison) -> None:
    from deixis.workflows.evaluation import formatting

    numbers = range(1, len(result.sources) + 1)
    headings = [formatting.get_row_heading(result.job), *(f"model {n}" for n in numbers)]
    headings += [heading for n in numbers[1:] for heading in (f"{n} - 1", "95% interval", "")]
    rows = []
    for name, estimates in [*result.rows.items(), ("overall", result.overall)]:
        rows.append([name, *(formatting.format_metric(result.metric, x.value) for x in estimates)])
        for estimate in estimates[1:]:
            rows[-1] += [
                formatting.format_difference(estimate.difference),
                formatting.format_interval(estimate.difference_interval, "+"),
                "*" * estimate.is_significant,
            ]
    _print_table(headings, rows)
    heading = f"{result.metric} in per cent on {formatting.describe_samples(result.job)}"
    stdout_console.print(escape_text(heading), style="bold", soft_wrap=True)
    for number, source, estimate in zip(numbers, result.sources, result.overall, strict=True):
        value = formatting.format_metric(result.metric, estimate.value)
        line = f"model {number}: {value} {formatting.format_interval(estimate.interval)} {source}"
        stdout_console.print(escape_text(line), soft_wrap=True)
    stdout_console.print("* The paired bootstrap interval of the difference excludes zero.")


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    from rich.table import Column, Table

    columns = (Column(name, justify="right", overflow="fold") for name in headings[1:])
    table = Table(Column(headings[0], overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_text, row))
    stdout_console.print(table, "")
