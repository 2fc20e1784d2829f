"""A run's directory: its settings, the state that resumes it, and its models."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from deixis.core.atomic_write import require_owned_directory, write_atomically
from deixis.core.errors import TrainingError, translate_errors
from deixis.training.recipe import RUN_FORMAT

FORMAT_KEY = "deixis_run_format"
_SETTINGS, _STATE, _RESULT = "run.json", "state.pt", "result.json"


@dataclass
class Progress:
    """The state of a run. `train` returns it; `on_progress` receives it after each update."""

    step: int = 0
    seconds: float = 0
    done: float = 0  # the fraction of the budget
    losses: list[dict[str, float]] = field(default_factory=list)  # means, each with its "step"
    validations: list[dict[str, Any]] = field(default_factory=list)  # step, score, figures, ...
    best: dict[str, Any] | None = None  # the validation of the model that is saved
    stopped_early: bool = False
    validation_fraction: float = 1  # of the validation samples, to fit a budget in minutes


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.last, self.adapter = path / "model", path / "last", path / "adapter"

    def read_settings(self) -> dict[str, Any] | None:
        """None for a new run. Rejects a directory that contains anything else."""
        settings = self._read_json(_SETTINGS)
        if not isinstance(settings, dict) or FORMAT_KEY not in settings:
            require_owned_directory(self.path, TrainingError)
            return None
        if settings[FORMAT_KEY] not in range(1, RUN_FORMAT + 1):
            raise TrainingError(
                f"{self.path} has run format {settings[FORMAT_KEY]!r}, and this deixis reads up "
                f"to {RUN_FORMAT}. Upgrade deixis."
            )
        return settings

    def write_settings(self, **sections: dict[str, Any]) -> None:
        self._write_json(_SETTINGS, {FORMAT_KEY: RUN_FORMAT, **sections})

    def write_state(self, progress: Progress, tensors: dict[str, Any]) -> None:
        with self.write_file(_STATE, sync=True) as path, path.open("wb") as file:
            torch.save({"progress": asdict(progress), **tensors}, file)

    def read_state(self) -> dict[str, Any] | None:
        with self._translate_errors(_STATE):
            path = self.path / _STATE
            return torch.load(path, "cpu", weights_only=True) if path.exists() else None

    def write_result(self, progress: Progress) -> None:
        self._write_json(_RESULT, asdict(progress))
        (self.path / _STATE).unlink(missing_ok=True)  # four times the model's size

    def read_result(self) -> Progress | None:
        result = self._read_json(_RESULT)
        return Progress(**result) if result else None

    @contextmanager
    def write_file(self, name: str, sync: bool = False) -> Iterator[Path]:
        with self._translate_errors(name), write_atomically(self.path / name, sync=sync) as path:
            yield path

    def _read_json(self, name: str) -> Any:
        with self._translate_errors(name):
            path = self.path / name
            return json.loads(path.read_bytes()) if path.exists() else None

    def _write_json(self, name: str, content: object) -> None:
        with self.write_file(name) as path:
            path.write_text(json.dumps(content, indent=1) + "\n")

    def _translate_errors(self, name: str) -> AbstractContextManager[None]:
        context = f"Cannot access {self.path / name}"
        # torch reports a damaged or unwritable file as RuntimeError.
        return translate_errors(TrainingError, context, ValueError, RuntimeError, EOFError)
