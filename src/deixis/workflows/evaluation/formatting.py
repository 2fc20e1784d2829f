"""Metrics as the terminal and the report show them."""

from deixis.workflows.evaluation.job import CLASS_TASKS, EvaluationJob

_TITLES = {
    "detect": "Box AP",
    "segment": "Mask AP",
    "panoptic": "Panoptic quality",
    "ground": "Phrase grounding",
    "refer": "Referring expressions",
    "ask": "Question answering",
}
_UNITS = {"ground": "caption", "refer": "expression", "ask": "question"}


def format_title(job: EvaluationJob) -> str:
    return ("LVIS: " if job.dataset.is_federated else "") + _TITLES[job.task]


def describe_samples(job: EvaluationJob) -> str:
    count = len(job.samples)
    return f"{count:,} {_UNITS.get(job.task, 'image')}{'s' * (count != 1)} of {job}"


def get_row_heading(job: EvaluationJob) -> str:
    return "class" if job.task in CLASS_TASKS else "type"


def format_metric(name: str, value: float | None) -> str:
    """Scores as percentages, as papers print them."""
    if value is None:
        return "-"
    if name == "count":
        return f"{value:,}"
    return f"{value:g}" if name == "threshold" else f"{100 * value:.2f}"


def format_difference(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:+.2f}"


def format_interval(interval: tuple[float, float] | None, sign: str = "") -> str:
    if interval is None:
        return "-"
    return f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]"
