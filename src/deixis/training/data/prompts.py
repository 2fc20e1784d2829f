"""The prompt for one sample, and the outputs that are the targets of each of its objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.detections import Detections
from deixis.nn.text import Tokens
from deixis.predict.preprocessing.tokenization import PromptTokenizer

Flags = NDArray[np.bool_]

# MDETR's prompts have one label each.
_ABSENT_LABEL_PROBABILITY, _DISTILLED_LABEL_PROBABILITY = 0.25, 0.5


def create_tokenizer(checkpoint: Checkpoint) -> PromptTokenizer | None:
    a = checkpoint.architecture
    if not (a.text and checkpoint.tokenizer):
        return None
    return PromptTokenizer(checkpoint.tokenizer, a.text, a.logits, torch.device("cpu"))


@dataclass(frozen=True)
class PromptTargets:
    positive_map: Flags  # [N, K]; all false for an object whose label is not in the prompt
    known: Flags  # [K]: see `Targets`
    choices: Flags  # [L, K]: the positive map of each label or phrase
    tokens: Tokens | None = None
    competing: Flags | None = None  # [K]
    distilled: Flags | None = None  # [K]


class PromptSampler:
    def __init__(self, checkpoint: Checkpoint, prompts: Sequence[str], max_labels: int) -> None:
        self._architecture, self._max_labels = checkpoint.architecture, max_labels
        self._class_outputs = np.array(list(checkpoint.card.classes), int)  # by label id
        self._tokenizer = create_tokenizer(checkpoint)
        if self._tokenizer:
            self._label_tokens = [self._tokenizer.encode_label(text) for text in prompts]
            # Classes with the same tokens are one label to the model.
            first: dict[tuple[int, ...], int] = {}
            self._canonical = [
                first.setdefault(tuple(x), i) for i, x in enumerate(self._label_tokens)
            ]

    def sample_class_prompt(
        self,
        labels: Sequence[int],
        known: Sequence[int],
        random: Random,
        competing: Sequence[int] = (),
        distilled: Sequence[int] = (),
    ) -> PromptTargets:
        """`labels` are the objects' classes, and the image has no other object of a `known` class.

        It may have unlabelled objects of `competing` and `distilled` classes: see `Targets`.
        """
        tokenizer = self._tokenizer
        if tokenizer is None:
            outputs = np.arange(self._architecture.logits)
            positive_map, choices, *others = (
                self._class_outputs[list(x), None] == outputs
                for x in (labels, known, [*competing, *distilled], distilled)
            )
            is_known = choices.any(0)
            is_known[-1] |= self._architecture.traits.has_no_object_class
            return PromptTargets(positive_map, is_known, choices, None, *(x.any(0) for x in others))
        labels = [self._canonical[label] for label in labels]
        present = sorted(set(labels))
        absent = sorted({self._canonical[label] for label in known}.difference(present))
        unknown, teacher_labels = (
            sorted({self._canonical[label] for label in x}.difference(present, absent))
            for x in ([*competing, *distilled], distilled)
        )
        if tokenizer.has_blocks:
            # A labelled object outside the prompt would be distilled as an old class.
            required = present if teacher_labels else []
            selected = self._sample_labels(
                present, absent + unknown, required, tokenizer.limit - 2, random
            )
        elif teacher_labels and random.random() < _DISTILLED_LABEL_PROBABILITY:
            selected = [random.choice(teacher_labels)]
        else:
            is_absent = absent and (not present or random.random() < _ABSENT_LABEL_PROBABILITY)
            candidates = absent if is_absent else present
            selected = [random.choice(candidates)] if candidates else []
        chunk = tokenizer.build_chunk([(label, self._label_tokens[label]) for label in selected])
        choices = chunk.members.numpy().T
        is_label = np.array(labels, int)[:, None] == np.array(selected, int)  # [N, L]
        targets = self._create_targets(is_label @ choices, choices, chunk.tokens)
        is_competing, is_distilled = (
            choices[np.isin(selected, x)].any(0) for x in (unknown, teacher_labels)
        )
        if not is_competing.any():
            return targets
        # MDETR's only label is not known, and then neither is "no object".
        is_known = ~is_competing if tokenizer.has_blocks else ~targets.known
        return replace(targets, known=is_known, competing=is_competing, distilled=is_distilled)

    def _sample_labels(
        self,
        present: list[int],
        absent: list[int],
        required: list[int],
        token_capacity: int,
        random: Random,
    ) -> list[int]:
        """Half of the prompts have all labels, or as many as fit. The rest have a few, which
        teaches the model to ignore objects whose labels are not in the prompt."""
        random.shuffle(present)
        absent = random.sample(absent, min(len(absent), self._max_labels))
        candidates = present + absent
        if candidates and random.random() < 0.5:
            candidates = present + absent[: max(3, len(present))]
            candidates = random.sample(
                candidates, random.choice((1, random.randint(1, len(candidates))))
            )
        candidates = required + [label for label in candidates if label not in required]
        selected = []
        for label in candidates[: self._max_labels]:
            if (token_capacity := token_capacity - len(self._label_tokens[label]) - 1) < 0:
                break
            selected.append(label)
        random.shuffle(selected)
        return selected

    def encode_caption(self, text: str, objects: Detections) -> PromptTargets:
        assert self._tokenizer is not None
        spans = objects.spans or [[] for _ in objects.labels]
        caption = self._tokenizer.encode_caption(
            text, [span for object_spans in spans for span in object_spans]
        )
        positive_map = caption.build_positive_map(spans).numpy().T.astype(bool)
        return self._create_targets(positive_map, positive_map, caption.tokens)

    def _create_targets(self, positive_map: Flags, choices: Flags, tokens: Tokens) -> PromptTargets:
        """MDETR has a fixed number of token slots; Grounding DINO as many as there are tokens."""
        return PromptTargets(
            positive_map,
            np.ones(self._architecture.logits or positive_map.shape[1], bool),
            choices,
            tokens,
        )
