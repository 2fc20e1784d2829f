"""Errors that a user can fix, and the translation of low-level errors into them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

type ErrorFactory = Callable[[str], Exception]


class DeixisError(Exception):
    """The base of every error whose message says what to change."""


class ArgumentError(DeixisError, TypeError):
    """An argument has the wrong type."""


class ImageError(DeixisError):
    """An image cannot be read."""


class PromptError(DeixisError):
    """Labels, a caption or a threshold are invalid."""


class CheckpointError(DeixisError):
    """Weights cannot be found, fetched, read or written."""


class NotDetectorError(CheckpointError):
    """The weights are a segmenter's, where a detector is required."""


class TaskError(DeixisError):
    """The model does not support the requested task."""


class DatasetError(DeixisError):
    """A dataset or a predictions file cannot be read or written."""


class TrainingError(DeixisError):
    """A training run cannot start or continue."""


class ExportError(DeixisError):
    """A model cannot be exported as requested, or its export fails the parity check."""


def describe_error(error: Exception) -> str:
    """Return the cause in one line, without the errno and path that `str(OSError)` adds."""
    return getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__


@contextmanager
def translate_errors(
    error_type: ErrorFactory,
    context: str,
    *caught_types: type[Exception],
    describe: Callable[[Exception], str] = describe_error,
) -> Iterator[None]:
    """Re-raise OSError and `caught_types` as `error_type("CONTEXT: CAUSE")`.

    A DeixisError already has a message for the user, so it propagates unchanged.
    """
    translated_types: tuple[type[Exception], ...] = (OSError, *caught_types)
    try:
        yield
    except DeixisError:
        raise
    except translated_types as error:
        raise error_type(f"{context}: {describe(error)}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DeixisError(
            f"This needs {module}. Install it with: pip install 'deixis[{extra}]'"
        ) from error
