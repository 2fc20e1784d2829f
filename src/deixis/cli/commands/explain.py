"""`deixis explain`."""

from pathlib import Path
from typing import Annotated

import typer

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET, DEFAULT_OPEN_VOCABULARY
from deixis.cli import detect_options, options
from deixis.cli.commands.grounding import Image
from deixis.cli.output import ResultPrinter, check_image_path
from deixis.cli.terminal import escape_text, stderr_console


def explain(
    image: Image,
    text: Annotated[
        str | None,
        typer.Argument(help="Labels, as for --labels. DETR and DINO need none."),
    ] = None,
    labels: detect_options.Labels = None,
    phrases: detect_options.Phrases = None,
    distractors: detect_options.Distractors = None,
    model: options.ModelName = None,
    threshold: detect_options.Threshold = None,
    size: options.Size = None,
    most: Annotated[int, typer.Option(metavar="N", help="How many detections to trace.")] = 10,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    architecture: options.Architecture = None,
    as_json: options.Json = False,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="PATH", help="A directory, or an .html file."),
    ] = Path(),
) -> None:
    """Write a report of what the decoder did, with the arrays behind it.

    The model is detr-r50 without labels, and llmdet-tiny with them.
    """
    from deixis.predict.explanation.files import resolve_output_paths

    label_arguments = [*([] if text is None else [text]), *(labels or [])]
    parsed = detect_options.parse_detect_options(
        label_arguments, phrases, distractors, threshold, None, size=size
    )
    check_image_path(image)
    resolve_output_paths(output, image)

    from deixis.predict.loading import load_detector

    name = model or (DEFAULT_OPEN_VOCABULARY if parsed.labels else DEFAULT_CLOSED_SET)
    explanation = load_detector(name, device, precision, architecture).explain(
        image, parsed.labels, parsed.threshold, size, most=most, distractors=parsed.distractors
    )
    ResultPrinter(as_json).print_result(explanation.detections)
    report_path, arrays_path = explanation.save(output)
    stderr_console.print(f"Saved {escape_text(report_path)} and {escape_text(arrays_path)}")
