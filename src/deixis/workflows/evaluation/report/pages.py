"""The values that the page templates show."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deixis.media.html import render_template
from deixis.metrics.operating_point import LOOSE_IOU
from deixis.workflows.evaluation import formatting, output
from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob
from deixis.workflows.evaluation.report import charts, gallery

if TYPE_CHECKING:
    from deixis.workflows.evaluation.comparison import Comparison
    from deixis.workflows.evaluation.result import Evaluation

_WORST_CLASSES_IN_MATRIX = 4
_ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s"'(])(?:[A-Za-z]:)?[\\/](?:[^\s\\/]+[\\/])+""")


def render_report(result: Evaluation) -> str:
    scores, job = result.scores, result.job
    names, primary = list(scores.rows), next(iter(result.figures))
    if job.task in CLASS_TASKS:
        names.sort(key=lambda name: scores.rows[name][primary] or 0)
    # A class without objects has no row, but can have false positives.
    error_names = [
        name for name in dict.fromkeys([*names, *scores.errors]) if name in scores.errors
    ]
    masks = job.task in ("segment", "panoptic") or "mask_IoU" in result.figures
    mean_curves = np.mean(list(scores.curves.values()), axis=0) if scores.curves else None
    return _render_page(
        "evaluation.html",
        job,
        [result.source],
        result=result,
        names=names,
        primary=primary if job.task in CLASS_TASKS else None,
        mean_curves=mean_curves,
        matrix=charts.create_confusion_matrix(scores.confusions, names[:_WORST_CLASSES_IN_MATRIX]),
        anchors={name: f"class-{index}" for index, name in enumerate(error_names)},
        crops=gallery.create_error_crops(job.samples, scores.errors),
        cases=[(case, gallery.draw_case(case, masks)) for case in scores.failure_cases],
        colours=gallery.COLOURS,
        loose_iou=LOOSE_IOU,
    )


def render_comparison(result: Comparison) -> str:
    rows = sorted(result.rows.items(), key=lambda row: row[1][1].difference or 0)
    estimates = [x for row in (result.overall, *result.rows.values()) for x in row]
    bounds = (
        abs(x) for e in estimates for x in (e.difference or 0, *(e.difference_interval or ()))
    )
    numbers = range(1, len(result.sources) + 1)
    return _render_page(
        "comparison.html",
        result.job,
        result.sources,
        result=result,
        rows=rows,
        scale=max(0.01, *bounds),
        links=[f"{output.MODEL_DIRECTORY.format(n)}/{output.REPORT}" for n in numbers],
    )


def _render_page(template: str, job: EvaluationJob, sources: Sequence[str], **values: Any) -> str:
    shorten_paths = _create_path_shortener(job, sources)
    helpers: Mapping[str, Any] = {"formatting": formatting, "charts": charts}
    return render_template(
        __package__ or "", template, job=job, shorten_paths=shorten_paths, **helpers, **values
    )


def _create_path_shortener(job: EvaluationJob, sources: Sequence[str]) -> Callable[[str], str]:
    """Reports get shared, and an absolute path reveals user and project names."""
    images = {sample.image.parent for sample in job.samples if isinstance(sample.image, Path)}
    root = job.dataset.path
    paths = {root, *(x for x in images if not x.is_relative_to(root))}
    replacements = {str(path): path.name for path in paths if path.is_absolute()}
    for source in (path for path in map(Path, sources) if path.is_absolute()):
        # Every run has a `model` and every evaluation a `predictions.json`.
        is_generic = source.stem in ("model", "adapter", "last", "predictions") or any(
            Path(other).name == source.name and Path(other) != source for other in sources
        )
        replacements[str(source)] = "/".join(source.parts[1:][-2 if is_generic else -1 :])
    replacements |= {str(root.parent / "_")[:-1]: ""} if len(root.parts) > 2 else {}
    ordered = sorted(replacements, key=len, reverse=True)

    def shorten_paths(text: str) -> str:
        for path in ordered:
            text = text.replace(path, replacements[path])
        return _ABSOLUTE_DIRECTORY.sub("", text)

    return shorten_paths
