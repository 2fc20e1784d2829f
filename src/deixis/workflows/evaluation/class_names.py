"""Matching a dataset's classes with the names that a model or a file uses."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from deixis.core.errors import PromptError
from deixis.core.prompt import check_text, get_label_key
from deixis.workflows.evaluation.job import EvaluationJob, format_names


class ClassNames:
    """Classes are indices into the dataset's list. `aliases` maps their names to the model's."""

    def __init__(self, job: EvaluationJob, aliases: Mapping[str, str]) -> None:
        self._job = job
        self._names = names = [category.name for category in job.categories]
        labels = np.concatenate([sample.detections.label_ids for sample in job.samples])
        self._object_counts = np.bincount(labels, minlength=len(names))
        # Of two classes with one name, such as Roboflow's placeholder, the one in use comes first.
        self._by_key: defaultdict[str, list[int]] = defaultdict(list)
        for label in np.argsort(-self._object_counts, kind="stable").tolist():
            if not self._is_placeholder(label):
                self._by_key[get_label_key(names[label])].append(label)
        self._aliases = self._resolve_aliases(aliases)
        self._by_alias = {get_label_key(alias): label for label, alias in self._aliases.items()}
        for label, alias in self._aliases.items():
            self._require_unique_alias(label, alias)

    def find(self, name: str) -> int | None:
        """The class that `name` stands for; of several, the one with the most objects."""
        return next(iter(self._list_candidates(name)), None)

    def is_named(self, label: int, name: str) -> bool:
        return label in self._list_candidates(name)

    def find_unique_class(self, name: str, allow_identical_names: bool = False) -> int | None:
        """As `find`, but raises if `name` matches several classes that have objects."""
        labels = [label for label in self._list_candidates(name) if self._object_counts[label]]
        if len({self._names[x] for x in labels} if allow_identical_names else labels) > 1:
            first, second = (self._job.categories[label] for label in labels[:2])
            raise PromptError(
                f"The label {name!r} is ambiguous: it matches the classes {first.name!r} (id "
                f"{first.id}) and {second.name!r} (id {second.id}). Use distinct names or ids."
            )
        return self.find(name)

    def match_model_labels(self, model_labels: Iterable[str]) -> dict[int, str]:
        """Each class that one of `model_labels` stands for, with that label."""
        model_labels = list(dict.fromkeys(model_labels))
        keys = set(map(get_label_key, model_labels))
        for label, alias in self._aliases.items():
            if get_label_key(alias) not in keys and get_label_key(alias) != get_label_key(
                self._names[label]
            ):
                nearest = difflib.get_close_matches(alias, model_labels) or model_labels
                raise PromptError(
                    f"The model has no class {alias!r}. It has {format_names(nearest)}."
                )
        candidates = defaultdict(list)
        for name in model_labels:
            if (match := self.find_unique_class(name, allow_identical_names=True)) is not None:
                candidates[match].append(name)
        matches = {}
        for label, names in sorted(candidates.items()):
            expected = self._aliases.get(label, self._names[label])
            names = [name for name in names if get_label_key(name) == get_label_key(expected)]
            if expected not in names and len(names) > 1:
                raise PromptError(
                    f"The class {self._names[label]!r} is ambiguous: it matches the model's "
                    f"{format_names(names)}. Choose one with --alias."
                )
            if names:
                matches[label] = expected if expected in names else names[0]
        return matches

    def create_prompts(self) -> dict[int, str]:
        """The phrase with which to prompt an open-vocabulary model for each class."""
        # Classes whose names differ only in spelling get one prompt, unless they have aliases.
        groups = (labels for key, labels in self._by_key.items() if key not in self._by_alias)
        unaliased = ([x for x in labels if x not in self._aliases] for labels in groups)
        phrases = {labels[0]: self._names[labels[0]] for labels in unaliased if labels}
        if self._job.dataset.is_federated:
            # As in the papers, `mouse_(computer_equipment)` is "mouse", unless that is ambiguous.
            stems = {label: re.sub(r"_?\(.*\)", "", name) for label, name in phrases.items()}
            counts = Counter(stems.values())
            phrases = {
                label: (stem if counts[stem] == 1 else phrases[label]).replace("_", " ")
                for label, stem in stems.items()
            }
        phrases |= {label: self._aliases[label] for label in self._by_alias.values()}
        return dict(sorted(phrases.items()))

    def list_unmatched_names(self, matched_labels: Iterable[int]) -> list[str]:
        """The names of all other classes that have objects."""
        others = set(np.flatnonzero(self._object_counts).tolist()).difference(matched_labels)
        return [self._names[label] for label in sorted(others)]

    def _list_candidates(self, name: str) -> list[int]:
        key = get_label_key(name)
        if key not in self._by_alias and key not in self._by_key:  # such as full-width letters
            key = get_label_key(unicodedata.normalize("NFKC", name))
        if key in self._by_alias and get_label_key(self._names[self._by_alias[key]]) != key:
            return [self._by_alias[key]]
        labels = self._by_key.get(key, [])
        return [label for label in labels if self._names[label] == name] or labels

    def _resolve_aliases(self, aliases: Mapping[str, str]) -> dict[int, str]:
        resolved: dict[int, str] = {}
        keys = set(map(get_label_key, self._names))
        for name, alias in aliases.items():
            check_text(alias, f"aliases[{name!r}]")
            if get_label_key(name) not in keys:
                nearest = difflib.get_close_matches(name, self._names) or self._names
                raise PromptError(
                    f"The dataset has no class {name!r}. It has {format_names(nearest)}."
                )
            labels = self._by_key.get(get_label_key(name), [])
            for label in ([x for x in labels if self._names[x] == name] or labels)[:1]:
                if resolved.setdefault(label, alias) != alias:
                    raise PromptError(
                        f"The class {self._names[label]!r} has two aliases: "
                        f"{resolved[label]!r} and {alias!r}."
                    )
        return resolved

    def _require_unique_alias(self, label: int, alias: str) -> None:
        """Two classes with one prompt would leave one of them without predictions."""
        key, name = get_label_key(alias), self._names[label]
        namesakes = [x for x in self._by_key.get(key, []) if self._object_counts[x]]
        for other in [self._by_alias[key], *(x for x in namesakes if x not in self._aliases)]:
            if get_label_key(self._names[other]) != get_label_key(name):
                raise PromptError(
                    f"The classes {name!r} and {self._names[other]!r} would share the name "
                    f"{alias!r}. Give each a distinct alias, or merge them with `deixis convert`."
                )

    def _is_placeholder(self, label: int) -> bool:
        """Other classes without objects stay in the prompt, as in the papers."""
        if self._object_counts[label]:
            return False
        category = self._job.categories[label]
        is_stuff = category.is_thing is False and self._job.task != "panoptic"
        is_roboflow_root = category.supercategory == "none" and category.id == 0
        return is_stuff or is_roboflow_root or get_label_key(category.name) in ("background", "n/a")
