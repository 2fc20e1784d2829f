"""Matching boxes to the phrases of a caption: those that the caller names, or discovered ones."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from deixis.core.detections import Span
from deixis.core.errors import PromptError
from deixis.core.label_files import split_labels
from deixis.core.prompt import check_text
from deixis.networks.traits import FAMILIES, Family
from deixis.predict.postprocessing.scoring import SelectedQueries, compute_objectness
from deixis.predict.preprocessing.expressions import (
    CONJUNCTIONS,
    can_delimit_phrase,
    is_function_word,
    joins_modifiers,
)
from deixis.predict.preprocessing.tokenization import Caption

type Phrases = str | Iterable[str | Span | Sequence[Span]]

MAX_MENTIONS = 1000


@dataclass(frozen=True)
class Mention:
    label_id: int
    label: str
    spans: list[Span]


def find_phrases(caption: str, phrases: Phrases) -> list[Mention]:
    """A string stands for all its occurrences; given n times, for the first n in order."""
    phrases = split_labels(phrases) if isinstance(phrases, str) else list(phrases)
    if not phrases:
        raise PromptError("The list of phrases is empty.")
    totals = Counter(phrase for phrase in phrases if isinstance(phrase, str))
    used_counts: Counter[str] = Counter()
    mentions = []
    for label_id, phrase in enumerate(phrases):
        if not isinstance(phrase, str):
            spans = _parse_spans(caption, phrase)
            mentions.append(Mention(label_id, _join_spans(caption, spans), spans))
            continue
        check_text(phrase, f"Phrase {label_id + 1}")
        pattern = r"(?<!\w)" + r"\s+".join(map(re.escape, phrase.split())) + r"(?!\w)"
        occurrences = [match.span() for match in re.finditer(pattern, caption, re.IGNORECASE)]
        if not occurrences:
            raise PromptError(f"The phrase {phrase!r} is not in the caption as whole words.")
        if totals[phrase] > 1:
            occurrences = occurrences[used_counts[phrase] :][:1]
            used_counts[phrase] += 1
        mentions += [Mention(label_id, phrase, [span]) for span in occurrences]
    if len(mentions) > MAX_MENTIONS:
        raise PromptError(f"The phrases match more than the limit of {MAX_MENTIONS:,} spans.")
    return mentions


def _parse_spans(caption: str, phrase: Span | Sequence[Span]) -> list[Span]:
    try:
        spans = np.array(phrase).astype(int, casting="safe").reshape(-1, 2).tolist()
    except (TypeError, ValueError):
        spans = []
    if not spans or not all(0 <= start < end <= len(caption) for start, end in spans):
        raise PromptError(f"{phrase!r} is neither text nor (start, end) ranges of the caption.")
    return [(start, end) for start, end in spans]


def discover_phrases(
    family: Family, probability: Tensor, caption: Caption, threshold: float
) -> tuple[SelectedQueries, list[Mention]]:
    """Give each query the span around its highest token. Boxes of one phrase share its mention."""
    is_word = caption.is_word
    if not is_word.any():
        raise PromptError(f"The caption {caption.text!r} has no words.")
    word_probability = probability[:, : len(is_word)].masked_fill(~is_word, -1)
    peak, peak_token = word_probability.max(1)
    is_active = find_active_tokens(family, word_probability)  # [Q, T]
    clause_ids = _number_clauses(caption)
    is_active &= clause_ids == clause_ids[peak_token, None]
    uses_softmax = FAMILIES[family].uses_softmax
    upper_bounds = compute_objectness(probability) if uses_softmax else peak
    matches = []
    for query in (upper_bounds >= threshold).nonzero()[:, 0].tolist():
        tokens = _grow_phrase(caption, is_active[query].tolist(), int(peak_token[query]))
        active_tokens = [token for token in tokens if is_active[query, token]]
        score = upper_bounds[query] if uses_softmax else probability[query, active_tokens].mean()
        if score >= threshold:
            matches.append((float(score), query, tokens))
    matches.sort(key=lambda match: -match[0])
    mentions: list[Mention] = []
    word_to_mention: dict[Span, int] = {}
    labels = []
    for _, query, tokens in matches:
        peak_word = caption.words[peak_token[query]]
        if peak_word not in word_to_mention:
            words = sorted({caption.words[token] for token in tokens} - {(0, 0)})
            index, is_free = (
                words.index(peak_word),
                (set(words) - word_to_mention.keys()).__contains__,
            )
            words = [*takewhile(is_free, words[index::-1]), *takewhile(is_free, words[index:])]
            word_to_mention |= dict.fromkeys(words, len(mentions))
            start, end = min(words)[0], max(words)[1]
            mentions.append(Mention(len(mentions), caption.text[start:end], [(start, end)]))
        labels.append(word_to_mention[peak_word])
    queries = torch.tensor([match[1] for match in matches], dtype=torch.int64)
    scores = torch.tensor([match[0] for match in matches], dtype=torch.float32)
    return SelectedQueries(queries, torch.tensor(labels, dtype=torch.int64), scores), mentions


def find_active_tokens(family: Family, probability: Tensor) -> Tensor:
    """[Q, T]: the tokens above the publishers' text threshold, or half of the query's maximum."""
    text_threshold = 0.1 if FAMILIES[family].uses_softmax else 0.25
    return probability >= (probability.amax(1, keepdim=True) / 2).clamp(max=text_threshold)


def _number_clauses(caption: Caption) -> Tensor:
    """[T]: a number that increases after each sentence or clause that punctuation ends."""
    ends = [match.start() for match in re.finditer(r"[.,;:!?]\s|[,;](?!\d)|\n", caption.text)]
    return torch.tensor([bisect_left(ends, start) for start, _ in caption.words])


def _grow_phrase(caption: Caption, is_active: list[bool], peak_token: int) -> range:
    """The contiguous tokens around `peak_token` that form one phrase.

    It crosses single inactive content words, such as a weak adjective. It crosses a function word
    only if that is active, and never one that starts another noun phrase, as in "and a".
    """
    texts = [caption.text[start:end].lower() for start, end in caption.words]
    active_words = {word for word, active in zip(caption.words, is_active, strict=True) if active}
    limits = []
    for step in (-1, 1):
        limit, skipped_words = peak_token, set()
        for token in range(peak_token + step, len(texts) if step > 0 else -1, step):
            word, text = caption.words[token], texts[token]
            if text in CONJUNCTIONS and not joins_modifiers(texts, token):
                break
            if word not in active_words and text:
                skipped_words.add(word)
                if is_function_word(text) or len(skipped_words) > 1:
                    break
            elif text and can_delimit_phrase(text, is_last=step > 0):
                limit, skipped_words = token, set()
        limits.append(limit)
    return range(limits[0], limits[1] + 1)


def _join_spans(caption: str, spans: list[Span]) -> str:
    return " ".join(caption[start:end] for start, end in spans)
