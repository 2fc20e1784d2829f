"""Terminal output. User-provided text is printed without markup or control characters."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

EXIT_FAILURE = 1  # 2 is a usage error
EXIT_PARTIAL_FAILURE = 3


class _MessageConsole(Console):
    """If `is_quiet`, it prints only styled messages: errors (red) and warnings (yellow)."""

    is_quiet = False

    @property
    def is_terminal(self) -> bool:
        return not self.is_quiet and super().is_terminal  # progress bars need a terminal

    def print(self, *objects: Any, **options: Any) -> None:
        if not self.is_quiet or options.get("style"):
            super().print(*objects, **options)


# Results go to standard output; everything else to standard error.
stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = _MessageConsole(
    markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True
)

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: object) -> str:
    """`text` with terminal control and bidirectional characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_error(error: object) -> None:
    stderr_console.print(
        "Error: " + "\n".join(map(escape_text, str(error).split("\n"))), style="red"
    )


def get_exit_status(success_count: int, failure_count: int) -> int:
    if not failure_count:
        return 0
    return EXIT_PARTIAL_FAILURE if success_count else EXIT_FAILURE


@contextmanager
def suppress_messages(is_quiet: bool) -> Iterator[None]:
    """`--quiet`. Download progress is also hide_progress_bar, in this process and its workers."""
    if is_quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    stderr_console.is_quiet = is_quiet
    try:
        yield
    finally:
        stderr_console.is_quiet = False


def create_progress_bar(shown: bool = True) -> Progress:
    """A bar on standard error that is transient, and disabled unless that is a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and stderr_console.is_terminal),
    )


@contextmanager
def report_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """A workflow's `on_progress`. Until its first call, the dataset is being read."""
    with create_progress_bar() as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda completed, total: bar.update(
            task, completed=completed, total=total, description=description
        )


@contextmanager
def hide_progress_bar(bar: Progress) -> Iterator[None]:
    """Hide the bar while results are printed to the same terminal."""
    if bar.disable or not stdout_console.is_terminal:
        yield
        return
    bar.stop()
    yield
    bar.start()
