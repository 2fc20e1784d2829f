"""Several evaluations on the same samples, with paired bootstrap intervals."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deixis.metrics.bootstrap import RESAMPLE_COUNT, draw_weights
from deixis.metrics.overlap import Floats, Indices
from deixis.workflows.evaluation import output
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob
from deixis.workflows.evaluation.report.pages import render_comparison
from deixis.workflows.evaluation.result import Evaluation

CONFIDENCE = 0.95
_MIN_IMAGES = 5  # with fewer, resampling says little about the variance

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Estimate:
    """One model's score, and its difference from the first model's. None where undefined."""

    value: float | None
    interval: Interval | None
    difference: float | None = None
    difference_interval: Interval | None = None
    is_significant: bool = False  # `difference_interval` excludes zero


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Each list has one entry for each model, in the order given. The first is the baseline."""

    evaluations: list[Evaluation]
    metric: str  # the task's primary metric, such as "AP"
    overall: list[Estimate]
    rows: dict[str, list[Estimate]]  # by class, or by type of phrase or question

    @property
    def job(self) -> EvaluationJob:
        return self.evaluations[0].job

    @property
    def sources(self) -> list[str]:
        return [evaluation.source for evaluation in self.evaluations]

    @property
    def notes(self) -> list[str]:
        """The notes that all models share, then each model's own."""
        groups = [evaluation.notes for evaluation in self.evaluations]
        shared = [note for note in groups[0] if all(note in notes for notes in groups)]
        pairs = zip(self.sources, groups, strict=True)
        return shared + [f"{name}: {x}" for name, notes in pairs for x in notes if x not in shared]

    def __repr__(self) -> str:
        values = (f"{name!r}={x.value}" for name, x in zip(self.sources, self.overall, strict=True))
        return f"Comparison({self.metric}: {', '.join(values)})"

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints for several models."""
        rows = {name: list(map(asdict, estimates)) for name, estimates in self.rows.items()}
        return {
            "deixis_comparison_format": 1,
            "metric": self.metric,
            "confidence": CONFIDENCE,
            "resamples": RESAMPLE_COUNT,
            "sources": self.sources,
            "overall": list(map(asdict, self.overall)),
            "per_class" if self.job.task in CLASS_TASKS else "per_type": rows,
            "evaluations": [evaluation.to_dict() for evaluation in self.evaluations],
            "notes": self.notes,
        }

    def save(self, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the comparison, and each model's evaluation into `model-1`, `model-2`, ..."""
        with output.stage_output(Path(directory), overwrite, self.sources) as staging_directory:
            output.write_text(staging_directory / output.REPORT, render_comparison(self))
            output.write_indented_json(staging_directory / output.METRICS, self.to_dict())
            for number, evaluation in enumerate(self.evaluations, 1):
                model_directory = staging_directory / output.MODEL_DIRECTORY.format(number)
                model_directory.mkdir()
                evaluation.write_files(model_directory)


def compare_evaluations(evaluations: list[Evaluation]) -> Comparison:
    """All models are scored on the same resamples, so shared sampling noise cancels."""
    baseline = evaluations[0]
    metric = next(iter(baseline.figures))
    index_by_image: dict[object, int] = {}
    keys = (sample.image_key for sample in baseline.job.samples)
    image_indices = np.array([index_by_image.setdefault(x, len(index_by_image)) for x in keys])
    distributions = [_resample_metric(evaluation, image_indices) for evaluation in evaluations]

    def estimate_row(name: str | None) -> list[Estimate]:
        values = [(x.figures if name is None else x.rows[name])[metric] for x in evaluations]
        statistic = baseline.scores.statistics.get(name)
        images = image_indices[statistic.sample_indices] if statistic else image_indices
        has_intervals = len(np.unique(images)) >= _MIN_IMAGES
        return _create_estimates(values, [x[name] for x in distributions], has_intervals)

    names = [name for name in baseline.rows if all(name in x.rows for x in evaluations)]
    rows = {name: estimate_row(name) for name in names}
    return Comparison(evaluations, metric, estimate_row(None), rows)


def _resample_metric(evaluation: Evaluation, image_indices: Indices) -> dict[str | None, Floats]:
    """By row, and under None overall: the primary metric on each resample."""
    statistics = evaluation.scores.statistics
    batches = [
        [statistic.resample(weights) for statistic in statistics.values()]
        for weights in draw_weights(image_indices)
    ]
    values = np.concatenate(batches, axis=1)  # [row, resample]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no object drawn
        return {None: np.nanmean(values, axis=0), **dict(zip(statistics, values, strict=True))}


def _create_estimates(
    values: Sequence[float | None], distributions: Sequence[Floats], has_intervals: bool
) -> list[Estimate]:
    estimates: list[Estimate] = []
    for value, distribution in zip(values, distributions, strict=True):
        interval = difference = difference_interval = None
        if has_intervals and value is not None:
            # A resample has fewer distinct objects, which biases AP upwards.
            unbiased = distribution - np.nanmean(distribution) + value
            interval = _compute_interval(unbiased.clip(0, 1))
        if estimates and value is not None and values[0] is not None:
            difference = value - values[0]
            if has_intervals:
                difference_interval = _compute_interval(distribution - distributions[0])
        low, high = difference_interval or (0, 0)
        is_significant = not low <= 0 <= high
        estimates.append(Estimate(value, interval, difference, difference_interval, is_significant))
    return estimates


def _compute_interval(distribution: Floats) -> Interval:
    quantiles = np.nanquantile(distribution, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    low, high = quantiles.round(12).tolist()  # rounding error must not exclude zero
    return low, high
