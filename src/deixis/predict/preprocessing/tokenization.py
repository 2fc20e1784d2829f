"""Labels and captions as tokens, each token tied to what it came from."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from deixis.core.detections import Span
from deixis.core.errors import PromptError
from deixis.core.prompt import casefold_label, check_text, normalize_label
from deixis.nn.text import TextConfig, Tokens

MAX_TOKENS = 256
_MAX_SUGGESTED_LENGTH = 40


@dataclass(frozen=True)
class Chunk:
    """As many labels as one pass of the network takes."""

    tokens: Tokens
    members: Tensor  # [T, L]: true where a token belongs to a label
    label_ids: list[int]  # [L]


@dataclass(frozen=True)
class Caption:
    text: str
    tokens: Tokens
    pieces: list[Span]  # each token's characters; empty for one that is not in `text`
    words: list[Span]  # the whole word that each token is part of
    unknown_spans: list[Span]  # the words that the vocabulary lacks

    @property
    def is_word(self) -> Tensor:
        return torch.tensor([start < end for start, end in self.words])

    def build_positive_map(self, phrases: Sequence[Sequence[Span]]) -> Tensor:
        """[T, L]: true where a token overlaps a phrase."""
        rows = [
            [any(max(a, start) < min(b, end) for a, b in spans) for spans in phrases]
            for start, end in self.pieces
        ]
        return torch.tensor(rows)


class PromptTokenizer:
    """Grounding DINO reads period-separated phrases, each in isolation; MDETR reads free text.

    `trained_prompts` are read verbatim, as they were in the model's training.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        text: TextConfig,
        slots: int,
        device: torch.device,
        trained_prompts: Iterable[str] = (),
    ) -> None:
        self.tokenizer, self.device = tokenizer, device
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # a typed "[SEP]" is only text
        self.has_blocks = text.kind == "bert"
        # MDETR's last slot means "no object".
        self.limit = min(slots - 1 if slots else MAX_TOKENS, text.positions - text.first_position)
        self._trained_prompts = frozenset(trained_prompts)
        self._unknown_id = tokenizer.token_to_id("[UNK]")

    def encode_chunks(self, texts: Sequence[str]) -> list[Chunk]:
        """Every distinct label once, normalized, under the index of its first occurrence."""
        distinct: dict[object, tuple[int, list[int]]] = {}
        for label_id, text in enumerate(map(self.normalize, texts)):
            ids = self.encode_label(text)
            distinct.setdefault(
                tuple(ids) if self.has_blocks else casefold_label(text), (label_id, ids)
            )
        labels = list(distinct.values())
        groups = _split_evenly(labels, self.limit - 2) if self.has_blocks else [[x] for x in labels]
        return [self.build_chunk(group) for group in groups]

    def normalize(self, text: str) -> str:
        """The text that this model reads for a label."""
        if text in self._trained_prompts:
            return text
        return normalize_label(self._blank_separators(text)) or text

    def encode_label(self, text: str) -> list[int]:
        """The token ids of one label, verbatim."""
        stripped = text.rstrip(" .")
        encoding = self.tokenizer.encode(stripped, add_special_tokens=False)
        unknown = [stripped[slice(*span)] for span in self._find_unknown_spans(encoding)]
        if unknown or not encoding.ids:
            advice = self.suggest_words(unknown[0] if unknown else "") or (
                'To return one name and prompt with another, use {"name": "phrase"}.'
            )
            cause = f": the word {unknown[0]!r} is not in its vocabulary" if unknown else ""
            raise PromptError(f"This model cannot read the label {text!r}{cause}. {advice}")
        self._check_length(len(encoding) + 2 + self.has_blocks, text)
        return encoding.ids

    def suggest_words(self, word: str) -> str:
        """A sentence that names the nearest vocabulary words, or "" if none is similar."""
        if not word.isalpha() or len(word) > _MAX_SUGGESTED_LENGTH:
            return ""
        vocabulary = filter(str.isalpha, self.tokenizer.get_vocab())
        nearest = get_close_matches(word.lower(), vocabulary, 3, cutoff=0.3)
        return f"The nearest known words are {', '.join(map(repr, nearest))}." if nearest else ""

    def _find_unknown_spans(self, encoding: Encoding) -> list[Span]:
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [span for token_id, span in pairs if token_id == self._unknown_id]

    def _blank_separators(self, text: str) -> str:
        """Replace underscores, and punctuation that the vocabulary lacks, by as many spaces."""
        separators = [
            char
            for char in set(text)
            if unicodedata.category(char)[0] == "P"
            and self._unknown_id in self.tokenizer.encode(char).ids
        ]
        return text.translate(dict.fromkeys(map(ord, ["_", *separators]), " "))

    def build_chunk(self, labels: list[tuple[int, list[int]]]) -> Chunk:
        """One prompt of these label ids and their tokens, which must fit."""
        first, last = self.tokenizer.encode("").ids
        separator = self.tokenizer.encode(
            "." if self.has_blocks else "", add_special_tokens=False
        ).ids
        ids, columns, closes = [first], [-1], [True]
        for column, (_, words) in enumerate(labels):
            ids += words + separator
            columns += [column] * len(words) + [-1] * len(separator)
            closes += [False] * len(words) + [True] * len(separator)
        members = torch.tensor([*columns, -1])[:, None] == torch.arange(len(labels))
        tokens = self._build_tokens([*ids, last], [*closes, True])
        return Chunk(tokens, members, [label_id for label_id, _ in labels])

    def encode_caption(
        self, text: str, unbroken: Sequence[Span] = (), omitted: Sequence[Span] = ()
    ) -> Caption:
        """A period or question mark closes a block, unless it is inside one of `unbroken`.

        The model does not read the `omitted` ranges.
        """
        check_text(text, "The text")
        closed = self._blank_separators(text)
        for start, end in omitted:
            closed = closed[:start] + " " * (end - start) + closed[end:]
        closed += " ." if self.has_blocks and not closed.rstrip().endswith(".") else ""
        encoding = self.tokenizer.encode(closed)
        self._check_length(len(encoding), text)
        pieces = [(start, end) if end <= len(text) else (0, 0) for start, end in encoding.offsets]
        closes = [
            token in (".", "?") and not any(a <= start and end < b for a, b in unbroken)
            for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True)
        ]
        closes[0] = closes[-2] = closes[-1] = True
        tokens = self._build_tokens(encoding.ids, closes)
        unknown = [span for span in self._find_unknown_spans(encoding) if span[1] <= len(text)]
        return Caption(text, tokens, pieces, _find_word_spans(text, encoding), unknown)

    def _build_tokens(self, ids: list[int], closes: list[bool]) -> Tokens:
        def to_row(values: Sequence[int]) -> Tensor:
            return torch.tensor([values], device=self.device)

        if not self.has_blocks:
            return Tokens(to_row(ids), to_row(range(len(ids))))
        starts = [0]  # of each token's block, which they also serve to name
        for index, is_closed in enumerate(closes[:-1], 1):
            starts.append(index if is_closed else starts[-1])
        return Tokens(to_row(ids), to_row(range(len(ids))) - to_row(starts), to_row(starts))

    def _check_length(self, count: int, text: str) -> None:
        if count > self.limit:
            raise PromptError(
                f"{text[:40]!r}... is too long: {count} tokens, where the limit is "
                f"{self.limit}. Shorten it, or give separate labels."
            )


def _split_evenly(
    labels: list[tuple[int, list[int]]], max_tokens: int
) -> list[list[tuple[int, list[int]]]]:
    """The fewest chunks, of similar size: a label alone in a prompt scores differently."""

    def split_at_capacity(capacity: int) -> list[list[tuple[int, list[int]]]]:
        groups: list[list[tuple[int, list[int]]]] = []
        token_count = capacity
        for label in labels:
            if token_count + len(label[1]) + 1 > capacity:
                groups.append([])
                token_count = 0
            groups[-1].append(label)
            token_count += len(label[1]) + 1
        return groups

    min_chunk_count = len(split_at_capacity(max_tokens))
    return split_at_capacity(
        bisect_left(
            range(max_tokens),
            True,
            key=lambda size: len(split_at_capacity(size)) <= min_chunk_count,
        )
    )


def _find_word_spans(text: str, encoding: Encoding) -> list[Span]:
    words = []
    for word in encoding.word_ids:
        start, end = (word is not None and encoding.word_to_chars(word)) or (0, 0)
        if not is_wordlike(text[start:end]):
            start = end = 0
        # Tokenizers strip accents and joiners, or split them off; they belong to the word.
        while 0 < end < len(text) and re.fullmatch("M.|Cf", unicodedata.category(text[end])):
            end += 1
        words.append((start, end))
    return words


def is_wordlike(text: str) -> bool:
    """Whether it contains a letter, a digit or a symbol such as an emoji."""
    return any(unicodedata.category(char)[0] in "LNS" for char in text)
