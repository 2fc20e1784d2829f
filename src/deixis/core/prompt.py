"""Label lists and thresholds, as people type and save them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, Self

from deixis.core.errors import PromptError
from deixis.core.label_files import read_json, read_label_file, split_labels

DISTRACTOR = -1  # the label id of a distractor phrase
MAX_LABELS = 100_000
MAX_CHARACTERS = 10_000  # of one label, caption or question
_MAX_COMPARED_NAMES = 300  # the search for misspellings is quadratic
LEADING_DETERMINERS = re.compile(
    r"^(?:(?:an?|(?:all (?:of )?)?the|some|any|each|every) )+", re.IGNORECASE
)


@dataclass(frozen=True)
class LabelThresholds:
    """A threshold for each label name."""

    items: tuple[tuple[str, float], ...]
    file: str | None = None  # a file may cover more labels than one prompt has


type Threshold = float | Mapping[str, float] | os.PathLike[str] | LabelThresholds | None


@dataclass(frozen=True)
class Prompt:
    """Labels in the caller's order: the name to return, and the text that the model reads."""

    names: tuple[str, ...]
    texts: tuple[str, ...]
    further: tuple[tuple[int, str], ...] = ()  # more phrases, each with its label's id

    @property
    def phrases(self) -> tuple[str, ...]:
        """All that the model reads: each label's first phrase, then the further ones."""
        return self.texts + tuple(text for _, text in self.further)

    @property
    def owners(self) -> list[int]:
        """The label id of each of `phrases`."""
        return [*range(len(self.names)), *(owner for owner, _ in self.further)]

    @classmethod
    def parse(cls, labels: "Labels") -> Self:
        if isinstance(labels, cls):
            return labels
        if isinstance(labels, os.PathLike):
            labels = read_label_file(Path(labels))
        if isinstance(labels, str):
            labels = split_labels(labels)
        if not isinstance(labels, Iterable):
            raise PromptError(f"labels must be a string, a list or a mapping, got {labels!r}.")
        names = tuple(labels)
        values = labels.values() if isinstance(labels, Mapping) else names
        lists: list[Any] = [x or [""] if isinstance(x, list | tuple) else [x] for x in values]
        if not 0 < (count := sum(map(len, lists))) <= MAX_LABELS:
            raise PromptError(f"labels must have 1 to {MAX_LABELS:,} items, got {count:,}.")
        groups = [list(x) for x in lists]
        for number, (name, group) in enumerate(zip(names, groups, strict=True), 1):
            for text in (name, *group):
                check_text(text, f"Label {number}")
            group[:] = (" ".join(text.split()) for text in group)
        further = [(owner, text) for owner, group in enumerate(groups) for text in group[1:]]
        return cls(tuple(map(str, names)), tuple(group[0] for group in groups), tuple(further))

    def __add__(self, other: Self) -> Self:
        shift = len(self.names)
        further = self.further + tuple((owner + shift, text) for owner, text in other.further)
        return type(self)(self.names + other.names, self.texts + other.texts, further)

    def with_phrases(self, name: str, phrases: "Labels") -> Self:
        """With more phrases for the label `name`, which is added if it is new."""
        texts = self.parse(phrases).phrases
        if name not in self.names:
            return self + self.parse({name: texts})
        return self._with_further(self.names.index(name), texts)

    def with_distractors(self, distractors: "Labels") -> Self:
        """With phrases for look-alikes, which compete for objects and are not reported."""
        texts, keys = self.parse(distractors).phrases, set(map(get_label_key, self.phrases))
        if both := [text for text in texts if get_label_key(text) in keys]:
            raise PromptError(f"{both[0]!r} cannot be both a label and a distractor.")
        return self._with_further(DISTRACTOR, texts)

    def _with_further(self, owner: int, texts: Iterable[str]) -> Self:
        return replace(self, further=self.further + tuple((owner, text) for text in texts))

    def resolve_thresholds(
        self,
        threshold: Threshold,
        default: float,
        known: Iterable[str] = (),
        defaults: Mapping[str, float] | None = None,
    ) -> list[float]:
        """One threshold for each label: from `threshold`, else `defaults`, else `default`.

        `known` are the model's own class names, which `threshold` may contain to no effect.
        """
        parsed = parse_threshold(threshold)
        if isinstance(parsed, float):
            return [parsed] * len(self.names)
        fallbacks = self._match_names(defaults or {})
        values = self._match_names(dict(parsed.items) if parsed else {})
        if parsed:
            missing = [name for name, x in zip(self.names, values, strict=True) if x is None]
            _check_threshold_names(parsed, [*self.names, *known], missing)
        pairs = zip(values, fallbacks, strict=True)
        return [next(x for x in (*pair, default) if x is not None) for pair in pairs]

    def _match_names(self, values: Mapping[str, float]) -> list[float | None]:
        """The value for each label: under its exact name, else under another wording of it."""
        names = set(self.names)
        by_key = {get_label_key(name): x for name, x in values.items() if name not in names}
        return [values.get(x, by_key.get(get_label_key(x))) if values else None for x in self.names]


def _check_threshold_names(
    thresholds: LabelThresholds, valid_names: list[str], missing: list[str]
) -> None:
    """`missing` are the labels without a threshold. A file may also cover other labels."""
    valid_keys = set(map(get_label_key, valid_names))
    unknown = [name for name, _ in thresholds.items if get_label_key(name) not in valid_keys]
    source = thresholds.file or "threshold"
    candidates = {get_label_key(name): name for name in missing[:_MAX_COMPARED_NAMES]}
    for name in unknown[:_MAX_COMPARED_NAMES]:
        key = get_label_key(name)
        anagrams = [x for x in candidates if len(x) == len(key) and sorted(x) == sorted(key)]
        if similar := anagrams or get_close_matches(key, candidates, 1, cutoff=0.8):
            raise PromptError(
                f"{source} has a threshold for {name!r}, which is not a label, and none for "
                f"{candidates[similar[0]]!r}. Correct the name, or add that threshold."
            )
    if unknown and (thresholds.file is None or len(unknown) == len(thresholds.items)):
        raise PromptError(f"{source} has a threshold for {unknown[0]!r}, which is not a label.")
    if unknown and missing:
        logging.getLogger("deixis").warning(
            "%s has no threshold for %r, so the default applies. It has one for %r, which is not "
            "a label.",
            source,
            missing[0],
            unknown[0],
        )


type Labels = str | Iterable[str] | Mapping[str, str | Sequence[str]] | os.PathLike[str] | Prompt


def normalize_label(text: str) -> str:
    """The text that a model reads for a label. Idempotent.

    Underscores become spaces. Leading determiners and trailing periods are removed, because a
    label's score is the mean over its tokens and a model does not fire on those.
    """
    spaced = " ".join(text.replace("_", " ").split()).rstrip(" .")
    return LEADING_DETERMINERS.sub("", spaced) or text.strip()


def get_label_key(text: str) -> str:
    """Equal for two wordings of one label, such as "a hard hat", "Hard_Hat" and "hard-hat"."""
    return casefold_label(normalize_label(text).replace("-", " "))


def casefold_label(label: str) -> str:
    """The form in which two spellings of one label are equal."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split()).rstrip(" .")


def check_text(text: object, description: str) -> None:
    if not isinstance(text, str):
        raise PromptError(f"{description} must be a string, got {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise PromptError(
            f"{description} is longer than the limit of {MAX_CHARACTERS:,} characters."
        )
    if not casefold_label(text):
        raise PromptError(f"{description} is empty.")
    if re.search(r"[\0\ud800-\udfff]", text):
        raise PromptError(f"{description} is not valid Unicode text: {text!a}.")


def parse_threshold(threshold: Threshold) -> float | LabelThresholds | None:
    if threshold is None or isinstance(threshold, LabelThresholds):
        return threshold
    if not isinstance(threshold, Mapping | os.PathLike):
        return check_threshold(threshold, 0)
    file = os.fspath(threshold) if isinstance(threshold, os.PathLike) else None
    values = threshold if file is None else read_json(Path(file))
    if not isinstance(values, Mapping):
        raise PromptError(f'{file} must contain a JSON object such as {{"cat": 0.4}}.')
    items = ((str(name), check_threshold(x, 0)) for name, x in values.items() if x is not None)
    return LabelThresholds(tuple(items), file)


def check_threshold(value: object, default: float) -> float:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise PromptError(f"threshold must be a number from 0 to 1, got {value!r}.")
    return float(value)
