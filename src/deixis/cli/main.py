"""The `deixis` command. Command modules import torch inside their functions only."""

import io
import os
import sys
from typing import Annotated

import typer

import deixis
from deixis.cli.command import Command
from deixis.cli.commands.datasets import check, convert
from deixis.cli.commands.detect import detect
from deixis.cli.commands.evaluate import evaluate
from deixis.cli.commands.explain import explain
from deixis.cli.commands.export import export
from deixis.cli.commands.grounding import ask, ground, refer
from deixis.cli.commands.label import label
from deixis.cli.commands.models import models
from deixis.cli.commands.scenes import scenes
from deixis.cli.commands.serve import serve
from deixis.cli.commands.train import train
from deixis.cli.detect_options import OptionalValues
from deixis.cli.terminal import print_error
from deixis.core.errors import DeixisError, describe_error
from deixis.core.process import configure_process

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(detect, ground, refer, ask, explain, label),
    *(check, convert, evaluate, train, scenes),
    *(export, serve, models),
):
    app.command(cls=OptionalValues if command in (detect, label, evaluate) else Command)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"deixis {deixis.__version__}")
        raise typer.Exit


@app.callback()
def _initialize_process(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Find things in images from words, with DETR, DINO, MDETR and Grounding DINO."""
    configure_process()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except DeixisError as error:
        print_error(error)
        sys.exit(1)
    except OSError as error:
        _flush_stdout()
        print_error(": ".join(map(str, filter(None, [error.filename, describe_error(error)]))))
        sys.exit(1)
    finally:
        _flush_stdout()


def _flush_stdout() -> None:
    """Exits with one line if results cannot be written, also if they were still buffered."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        # The interpreter flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print_error(f"Cannot write to standard output: {describe_error(error)}")
        sys.exit(1)
