"""The options that `detect` and `label` share, and their parsing."""

import os
from functools import reduce
from operator import add
from pathlib import Path
from typing import Annotated, Any

import typer

from deixis.cli.command import Command
from deixis.cli.terminal import escape_text, stderr_console
from deixis.core.errors import DeixisError, PromptError
from deixis.core.label_files import LABEL_FILE_SUFFIXES
from deixis.core.prompt import Prompt, check_threshold
from deixis.predict.options import DetectOptions

_MAX_PRINTED_LABELS = 20
_AUTO_TILE = "auto"

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...",
        help="Images, videos, directories, patterns, .txt lists of paths, or - for standard input.",
    ),
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        "--labels",
        "-l",
        metavar="LABELS",
        help='"cat, red car", or a file: text with one label a line, CSV, data.yaml, '
        "or JSON. May be repeated.",
    ),
]
Phrases = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=PHRASES",
        help='One label with several phrases: "vehicle=car, truck". May be repeated.',
    ),
]
Distractors = Annotated[
    list[str] | None,
    typer.Option(
        "--distractors",
        "-x",
        metavar="LABELS",
        help="Phrases for look-alikes. They absorb boxes and are not reported.",
    ),
]
Threshold = Annotated[
    str | None,
    typer.Option(
        metavar="T", help="A number, or a JSON file of {label: number}. Default: the model's."
    ),
]
Nms = Annotated[
    float | None,
    typer.Option(metavar="[IOU]", help="Drop a box that overlaps a stronger one. Alone: 0.7."),
]
NmsPerLabel = Annotated[
    bool, typer.Option("--nms-per-label", help="Compare only boxes with one label.")
]
DropGroups = Annotated[
    bool, typer.Option("--drop-groups", help="Drop a box around a whole group of its label.")
]
Tile = Annotated[
    str | None,
    typer.Option(
        metavar="[PX]", help="Also look at tiles of this side. Alone: the size the network sees."
    ),
]
Overlap = Annotated[float, typer.Option(metavar="FRACTION", help="The minimum overlap of tiles.")]
Stride = Annotated[int, typer.Option(metavar="N", help="Use every Nth frame of a video.")]
Track = Annotated[bool, typer.Option(help="Give ids that follow objects through a video.")]


class OptionalValues(Command):
    """A command whose --tile, --nms and --ray may have no value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        default_values = {"--tile": _AUTO_TILE, "--nms": "0.7", "--ray": "local"}
        completed_args = []
        for word, following in zip(args, [*args[1:], "--"], strict=False):
            is_value = following in ("auto", "local") or (
                ":" in following if word == "--ray" else _is_number(following)
            )
            completed_args.append(
                f"{word}={default_values[word]}"
                if word in default_values and not is_value
                else word
            )
        return super().parse_args(ctx, completed_args)


def parse_detect_options(
    labels: list[str] | None,
    phrases: list[str] | None,
    distractors: list[str] | None,
    threshold: str | None,
    tile: str | None,
    **options: Any,
) -> DetectOptions:
    """From the commands' strings. `options` are the fields that need no parsing."""
    prompt = parse_prompt(labels, phrases)
    distractor_prompt = _parse_label_arguments(distractors) if distractors else None
    if distractor_prompt:
        texts = distractor_prompt.phrases
        _print_parsed_labels(
            "Distractors", [f'"{text}"' for text in texts[:_MAX_PRINTED_LABELS]], len(texts)
        )
    if tile is not None and tile != _AUTO_TILE and not tile.isdecimal():
        raise DeixisError(f"--tile must be a size in pixels, such as 800, got {tile!r}.")
    return DetectOptions.parse(
        prompt,
        parse_threshold(threshold),
        distractors=distractor_prompt,
        tile=None if tile is None else tile == _AUTO_TILE or int(tile),
        **options,
    )


def parse_prompt(labels: list[str] | None, phrases: list[str] | None) -> Prompt | None:
    """Also prints the parsed labels."""
    if not labels and not phrases:
        return None
    prompt = _parse_label_arguments(labels or [])
    for argument in phrases or []:
        name, equals, words = argument.partition("=")
        if not equals:
            raise PromptError(
                f'--phrases must be NAME=PHRASES, such as "pet=cat, dog", got {argument!r}.'
            )
        prompt = prompt.with_phrases(name.strip(), words)
    displayed = []
    for label_id, name in enumerate(prompt.names[:_MAX_PRINTED_LABELS]):
        texts = [x for i, x in zip(prompt.owners, prompt.phrases, strict=True) if i == label_id]
        displayed.append(f'"{name}"' + (f" ({', '.join(texts)})" if len(texts) > 1 else ""))
    _print_parsed_labels("Labels", displayed, len(prompt.names))
    return prompt


def parse_threshold(argument: str | None) -> float | Path | None:
    if argument is None:
        return None
    if _is_number(argument):
        return check_threshold(float(argument), 0)
    if not Path(argument).is_file():
        raise PromptError(f"The threshold {argument!r} is neither a number such as 0.4 nor a file.")
    return Path(argument)


def _parse_label_arguments(arguments: list[str]) -> Prompt:
    def is_file(text: str) -> bool:  # "cat" stays a label even if a file has that name
        return text.lower().endswith(LABEL_FILE_SUFFIXES) or ("/" in text and os.path.isfile(text))  # noqa: PTH113

    parts = (Prompt.parse(Path(text) if is_file(text) else text) for text in arguments)
    return reduce(add, parts, Prompt((), ()))


def _print_parsed_labels(title: str, displayed: list[str], count: int) -> None:
    rest = f" and {count - len(displayed)} more" if count > len(displayed) else ""
    stderr_console.print(escape_text(f"{title}: {', '.join(displayed)}{rest}"))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
