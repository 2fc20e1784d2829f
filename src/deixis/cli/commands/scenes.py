"""`deixis scenes`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deixis.cli.options import Json
from deixis.cli.terminal import escape_text, report_progress, stdout_console


def scenes(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    count: Annotated[int, typer.Option(metavar="N", help="The number of scenes.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="S", help="Different seeds share no scenes.")] = 0,
    pairs: Annotated[
        str,
        typer.Option(
            metavar="WHICH",
            help="all; seen, which lacks four colour-shape pairs; or held-out, about those four.",
        ),
    ] = "all",
    size: Annotated[int, typer.Option(metavar="PX", help="The height of the images.")] = 144,
    cone: Annotated[bool, typer.Option("--cone", help="Add a cone to every scene.")] = False,
    as_json: Json = False,
) -> None:
    """Generate scenes with boxes, masks, captions, referring expressions and questions."""
    from deixis.workflows import scenes as workflow

    with report_progress("Writing scenes") as on_progress:
        datasets = workflow.scenes(
            directory, count, seed, pairs=pairs, size=size, cone=cone, on_progress=on_progress
        )
    if as_json:
        print(json.dumps({"count": count, "datasets": {k: str(x) for k, x in datasets.items()}}))
        return
    stdout_console.print(f"Wrote {count:,} scenes. The dataset for each task:")
    for task, path in datasets.items():
        stdout_console.print(escape_text(f"  {task:<6} {path}"), soft_wrap=True)
