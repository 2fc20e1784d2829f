"""`deixis train`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from deixis.cli.commands.datasets import Images, SourceFormat
from deixis.cli.commands.evaluate import Aliases, parse_aliases
from deixis.cli.options import Architecture, Device, Json, Masks
from deixis.cli.terminal import escape_text, stderr_console, stdout_console

if TYPE_CHECKING:
    from deixis.training.loop import run_directory
    from deixis.training.run import Run

_NEW = "For a new network"


def train(
    datasets: Annotated[
        list[str], typer.Argument(metavar="DATASET...", help="Several are mixed in one run.")
    ],
    model: Annotated[
        str,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="A model to fine-tune; or detr, dino, mdetr or grounding-dino for a new network.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="RUN", help="The best model is RUN/model. Repeat to resume."
        ),
    ],
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="A budget; the schedule fits it.")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(metavar="N", help="Or a budget in epochs.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Or one in updates.")] = None,
    tuning: Annotated[
        str | None,
        typer.Option(metavar="METHOD", help="full, frozen (backbone), lora, prompt or head."),
    ] = None,
    keep_classes: Annotated[
        bool | None,
        typer.Option(
            "--keep-classes/--no-keep-classes",
            help="Keep the model's classes beside the dataset's. Default: if it reads text.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Selects the best model, such as AP (default), AP50 or F1."
        ),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(metavar="K", help="Train on K examples of each class.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(metavar="PX", help="Short side. Default: from the data.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Images in one update, over all processes.")
    ] = None,
    masks: Masks = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Default: 0.")] = None,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{_NEW}: resnet18, resnet50, a Hub id or untrained."),
    ] = None,
    text_encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{_NEW}: a BERT or RoBERTa, or untrained."),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A paper's preset, such as dino, or a YAML file."),
    ] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Any setting of a recipe. Repeatable."),
    ] = None,
    validation: Annotated[
        list[str] | None,
        typer.Option(metavar="DATASET", help="In place of the datasets' own validation splits."),
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="The split to train on. Default: train.")
    ] = None,
    images: Images = None,
    source_format: SourceFormat = None,
    alias: Aliases = None,
    precision: Annotated[
        str, typer.Option(metavar="P", help="auto, float32, bfloat16 or float16.")
    ] = "auto",
    device: Device = "auto",
    architecture: Architecture = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a model, or train a new one, on labelled images."""
    named = {"minutes": minutes, "epochs": epochs, "steps": steps, "tuning": tuning}
    named |= {"shots": shots, "size": size, "batch_size": batch_size, "masks": masks, "seed": seed}
    named |= {"backbone": backbone, "text_encoder": text_encoder}
    named |= {"keep_classes": keep_classes, "metric": metric}
    settings = dict(map(_parse_setting, setting or []))
    settings |= {name: value for name, value in named.items() if value is not None}
    from deixis.training.recipe import read_recipe

    read_recipe(recipe).apply_settings(settings)  # a mistake shows before torch is imported
    from deixis.training import run

    with _ProgressDisplay() as display:
        result = run.train(
            datasets,
            model,
            output,
            recipe=recipe,
            validation=validation or (),
            images=images,
            split=split,
            format=source_format,
            aliases=parse_aliases(alias),
            device=device,
            precision=precision,
            architecture=architecture,
            on_note=lambda note: stderr_console.print(escape_text(note), style="yellow"),
            on_progress=display.show_progress,
            **settings,
        )
    if result.is_main_process:
        (_print_json if as_json else _print_summary)(result)


def _print_json(run: Run) -> None:
    progress = run.progress
    summary = {
        "model": str(run.model),
        "last_model": run.last_model and str(run.last_model),
        "steps": progress.step,
        "best_step": (progress.best or {})["step"],
        "seconds": round(progress.seconds, 1),
        "starting_weights_won": run.starting_weights_won,
        "validated_on_training_images": run.validated_on_training_images,
        "per_class": run.rows,
    }
    print(json.dumps(run.figures | summary))


def _print_summary(run: Run) -> None:
    progress, columns = run.progress, ("AP", "AP50", "precision", "recall")
    verb = "stopped early after" if progress.stopped_early else "took"
    stdout_console.print(
        f"Training {verb} {progress.step:,} steps in {_format_duration(progress.seconds)}."
    )
    if run.rows:
        table = Table("class", "objects", *columns, box=None)
        for name, row in run.rows.items():
            table.add_row(
                escape_text(name), f"{row['count']:,}", *(f"{100 * row[x]:.1f}" for x in columns)
            )
        stdout_console.print(table)
    images = "the training images" if run.validated_on_training_images else "validation"
    stdout_console.print(
        escape_text(f"Best on {images}: {_format_metrics(run.figures)}"), soft_wrap=True
    )
    stdout_console.print(escape_text(f"Model: {run.model}"), soft_wrap=True)


def _parse_setting(text: str) -> tuple[str, Any]:
    import yaml

    name, equals, value = text.partition("=")
    try:
        if equals:
            return name.strip().replace("-", "_"), yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise typer.BadParameter(f"write {text!r} as NAME=VALUE", param_hint="--set")


def _format_metrics(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {100 * value:.1f}" for name, value in figures.items())


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class _ProgressDisplay(Progress):
    """A bar on a terminal; everywhere, a line for each validation."""

    def __init__(self) -> None:
        text = TextColumn("{task.description}", markup=False)
        is_visible = stderr_console.is_terminal
        super().__init__(
            BarColumn(), text, console=stderr_console, transient=True, disable=not is_visible
        )
        self._task = self.add_task("Preparing", total=None)
        self._first: tuple[float, float] | None = None

    def __enter__(self) -> _ProgressDisplay:
        self.start()
        return self

    def show_progress(self, progress: run_directory.Progress) -> None:
        seconds, done = self._first or (progress.seconds, progress.done)
        self._first = (seconds, done) if progress.step else None
        status = f"step {progress.step:,}"
        if progress.losses:
            status += f", loss {progress.losses[-1].get('loss', 0):.2f}"
        if done < progress.done < 1:
            seconds_per_budget = (progress.seconds - seconds) / (progress.done - done)
            status += f", {_format_duration(seconds_per_budget * (1 - progress.done))} left"
        self.update(self._task, total=1, completed=progress.done, description=status)
        if progress.validations and (last := progress.validations[-1])["step"] == progress.step:
            best = " (best)" if last is progress.best else ""
            stderr_console.print(escape_text(f"{status}: {_format_metrics(last['figures'])}{best}"))
