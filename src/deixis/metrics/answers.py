"""Question answering: exact-match accuracy, as on CLEVR and GQA."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deixis.core.sample import Sample
from deixis.metrics.results import (
    MAX_FAILURE_CASES,
    Confusions,
    FailureCase,
    MeanAccumulator,
    Scores,
)

_SYNONYMS = {"true": "yes", "false": "no"}  # CLEVR's generator writes these


def compute_answer_accuracy(samples: Sequence[Sample], answers: Sequence[str | None]) -> Scores:
    """Letter case, spacing and a final period do not matter. A missing answer is wrong."""
    accumulator = MeanAccumulator()
    confusions: Confusions = Counter()
    cases: list[FailureCase] = []
    for index, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
        expected, actual = _normalize_answer(sample.answer), _normalize_answer(answer)
        accumulator.add_item(index, {"accuracy": actual == expected}, sample.question_type)
        confusions[expected, actual] += 1
        if actual != expected and len(cases) < MAX_FAILURE_CASES:
            empty = sample.detections[:0], np.zeros(0, dtype=bool)
            response = "No answer" if answer is None else f"Answered “{answer}”"
            summary = f"{response}; the correct answer is “{sample.answer}”"
            cases.append(FailureCase(sample, 1, summary, *empty, *empty))
    return replace(accumulator.create_scores(cases), confusions=confusions)


def _normalize_answer(answer: str | None) -> str | None:
    if answer is None:
        return None
    text = " ".join(answer.casefold().split()).removesuffix(".")
    return _SYNONYMS.get(text, text)
