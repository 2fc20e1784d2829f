"""`deixis ground`, `deixis refer` and `deixis ask`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.checkpoints.catalogue import SUGGESTED_MODELS_BY_TASK
from deixis.cli import options
from deixis.cli.output import ResultPrinter, check_image_path

if TYPE_CHECKING:
    from deixis.predict.model import Model

Image = Annotated[str, typer.Argument(help="An image file.")]
Threshold = Annotated[float | None, typer.Option(help="Default: the model's.")]


def ground(
    image: Image,
    caption: Annotated[str, typer.Argument(help='Such as "a man holds a blue cup".')],
    phrases: Annotated[
        list[str] | None,
        typer.Option(
            "--phrase",
            "-p",
            metavar="TEXT",
            help="Find only this part of the caption. May be repeated.",
        ),
    ] = None,
    model: options.ModelName = SUGGESTED_MODELS_BY_TASK["ground"][0],
    threshold: Threshold = None,
    size: options.Size = None,
    masks: options.Masks = None,
    segmenter: options.Segmenter = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    output: options.Drawings = None,
) -> None:
    """Match boxes to the phrases of a caption."""
    printer = _create_printer(image, output, as_json, as_csv)
    loaded_model, image = _load_model(image, model, device, precision), printer.open_image(image)
    detections = loaded_model.ground(
        image, caption, phrases or None, threshold, size, masks=masks, segmenter=segmenter
    )
    printer.print_result(detections)


def refer(
    image: Image,
    text: Annotated[str, typer.Argument(help='Such as "the lion on the left".')],
    model: options.ModelName = SUGGESTED_MODELS_BY_TASK["refer"][0],
    threshold: Threshold = None,
    size: options.Size = None,
    masks: options.Masks = None,
    segmenter: options.Segmenter = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    output: options.Drawings = None,
) -> None:
    """Find the one object that an expression means."""
    printer = _create_printer(image, output, as_json, as_csv)
    loaded_model, image = _load_model(image, model, device, precision), printer.open_image(image)
    printer.print_result(
        loaded_model.refer(image, text, threshold, size, masks=masks, segmenter=segmenter)
    )


def ask(
    image: Image,
    question: Annotated[str, typer.Argument(help='Such as "what is on the table?".')],
    model: options.ModelName = SUGGESTED_MODELS_BY_TASK["ask"][0],
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
    output: options.Drawings = None,
) -> None:
    """Answer a question, and show the boxes for its phrases."""
    printer = _create_printer(image, output, as_json, False)
    answer = _load_model(image, model, device, precision).ask(
        printer.open_image(image), question, size
    )
    printer.print_result(answer.evidence, answer)


def _load_model(image: str, model: str | None, device: str, precision: str) -> "Model":
    check_image_path(image)

    from deixis.predict.loading import load_detector

    return load_detector(str(model), device, precision)


def _create_printer(image: str, output: Path | None, as_json: bool, as_csv: bool) -> ResultPrinter:
    from deixis.media.image_writer import DrawingWriter

    return ResultPrinter(as_json, as_csv, DrawingWriter(output, [image]) if output else None)
