"""`deixis export`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET, DEFAULT_OPEN_VOCABULARY
from deixis.cli import detect_options as searching
from deixis.cli import options
from deixis.cli.terminal import escape_text, stderr_console, stdout_console

if TYPE_CHECKING:
    from deixis.workflows.export.parity_check import ParityResult


def export(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty directory.")
    ],
    model: options.ModelName = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            "--labels",
            "-l",
            metavar="LABELS",
            help="Embed these in the graph and leave the text encoder out. As for `detect`.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            help="Fix the input at one image of this size, to which images are stretched. "
            "One number is a square. Default: any size and batch.",
        ),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--images",
            "--image",
            metavar="SOURCE",
            help="Check the export on this image or directory too. May be repeated.",
        ),
    ] = None,
    format: Annotated[
        str, typer.Option(metavar="F", help="onnx, or hub for a directory that transformers opens.")
    ] = "onnx",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export in DIR.")
    ] = False,
    architecture: options.Architecture = None,
    as_json: options.Json = False,
) -> None:
    """Export a model to ONNX and check it against PyTorch, or save it for transformers."""
    prompt = searching.parse_prompt(labels, None)

    from deixis.workflows.export import run

    name = model or (DEFAULT_OPEN_VOCABULARY if prompt else DEFAULT_CLOSED_SET)
    stderr_console.print(escape_text(f"Exporting {name}"))
    result = run.export(
        name,
        output,
        prompt,
        size=size,
        images=images or (),
        format=format,
        architecture=architecture,
        overwrite=overwrite,
        on_check=None if as_json else _print_check,
    )
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    files = ", ".join(f"{file} ({_format_byte_count(size)})" for file, size in result.files.items())
    if result.checks:
        stdout_console.print("The export agrees with PyTorch in every case.")
    stdout_console.print(escape_text(f"Wrote {name} to {output}: {files}"), soft_wrap=True)


def _print_check(check: ParityResult) -> None:
    case = f"{check.image}, {check.size[0]}×{check.size[1]}, batch {check.batch}"
    case += f", {check.tokens} tokens" if check.tokens else ""
    verdict = "agrees" if check.is_good else "DISAGREES"
    line = f"{verdict}: boxes within {check.boxes:.1e}, logits within {check.logits:.1e} ({case})"
    stdout_console.print(escape_text(line), soft_wrap=True)


def _format_byte_count(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
