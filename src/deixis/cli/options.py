"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A name from `deixis models`, a Hub id, a directory or a checkpoint.",
    ),
]
Architecture = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The catalogue name that a renamed checkpoint file stands for."
    ),
]
Size = Annotated[
    int | None,
    typer.Option(metavar="PX", help="Short side of the network input. Default: the model's."),
]
Precision = Annotated[
    str, typer.Option(metavar="P", help="auto, float32, bfloat16, float16 or int8.")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each box.")]
Drawings = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="DIR", help="Save the drawn results in this directory."),
]
Masks = Annotated[
    bool | None,
    typer.Option(
        "--masks/--no-masks",
        help="By the model's mask head, else by SAM 2.1. Default: if the model has a mask head.",
    ),
]
Segmenter = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The model that gives masks, such as sam2.1-large. It implies --masks."
    ),
]
Compile = Annotated[
    bool,
    typer.Option(
        "--compile",
        help="On a CUDA device, compile for each image shape that recurs: a minute or so each, for "
        "long jobs.",
    ),
]
