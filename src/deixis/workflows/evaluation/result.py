"""The outcome of an evaluation."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deixis.metrics.results import Metrics, Scores
from deixis.workflows.evaluation import output
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob
from deixis.workflows.evaluation.predictions.writer import create_entries
from deixis.workflows.evaluation.report.pages import render_report


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """`result["AP"]` gives one metric. Scores are fractions; None if undefined on the data."""

    job: EvaluationJob
    source: str  # the model's name, or the predictions file
    predictions: Sequence[Any]  # one for each of `job.samples`
    scores: Scores

    @property
    def task(self) -> str:
        return self.job.task

    @property
    def figures(self) -> Metrics:
        return self.scores.figures

    @property
    def rows(self) -> dict[str, Metrics]:
        """Metrics by class, or by type of phrase or question."""
        return self.scores.rows

    @property
    def thresholds(self) -> dict[str, float]:
        """The best threshold for each label, as `detect` takes them."""
        return self.scores.thresholds

    @property
    def notes(self) -> list[str]:
        return self.job.notes + self.scores.notes

    def __getitem__(self, name: str) -> float | None:
        return self.figures[name]

    def __repr__(self) -> str:
        metrics = (
            f"{name}={value:.4f}" for name, value in self.figures.items() if value is not None
        )
        return f"Evaluation({self.task}: {', '.join(metrics)})"

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        threshold = {} if self.scores.threshold is None else {"threshold": self.scores.threshold}
        return {
            **self.figures,
            **threshold,
            "task": self.task,
            "dataset": str(self.job.dataset.path),
            "split": ", ".join(self.job.dataset.splits) or None,
            "source": self.source,
            "samples": len(self.job.samples),
            "per_class" if self.task in CLASS_TASKS else "per_type": self.rows,
            "notes": self.notes,
        }

    def save(self, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the report, the metrics, the predictions and any thresholds to a new directory."""
        with output.stage_output(Path(directory), overwrite, [self.source]) as staging_directory:
            self.write_files(staging_directory)

    def write_files(self, directory: Path) -> None:
        entries = ",\n".join(map(json.dumps, create_entries(self.job, self.predictions)))
        output.write_text(directory / output.PREDICTIONS, f"[\n{entries}\n]\n")
        output.write_text(directory / output.REPORT, render_report(self))
        output.write_indented_json(directory / output.METRICS, self.to_dict())
        if self.thresholds:
            output.write_indented_json(directory / output.THRESHOLDS, self.thresholds)
