"""A shallow parser for English referring expressions.

It splits a sentence into noun phrases at function words, and finds the phrase that names the
referent. It has no list of nouns or attributes, so it applies to any domain.
"""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from deixis.core.detections import Span

type Direction = Literal["left", "right", "top", "bottom", "front", "back"]


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONJUNCTIONS = _split_words("and or but plus while")
_DETERMINERS = _split_words("a an the this these those some any all each every another its their")
_PREPOSITIONS = _split_words(
    """about above across adjacent against ahead along alongside amid among apart around aside at
    atop away before behind below beneath beside besides between beyond by close closer compared
    despite except excluding far for from ignore ignoring in inside instead into like near nearby
    nearer next not of off on onto opposite out outside over past rather relative than through to
    together toward towards under underneath unlike upon versus with within without"""
)
_CLAUSE_WORDS = _split_words(
    """that which who whose where when is are was were be has have there here it also just right
    directly immediately slightly somewhere sits stands lies rests holds wears carries rides
    touches faces appears located placed positioned situated parked seated dressed seen shown
    found visible sitting standing lying resting holding wearing carrying riding touching facing
    looking"""
)
_COPULA_WORDS = _split_words("that which who is are")
_REQUEST_WORDS = _split_words(
    """please can could would will you i we me us want need find locate show point select pick up
    choose get give grab look looking search detect identify highlight mark segment see spot what
    which one where where's what's i'm am is there"""
)
_FRAME_WORDS = _split_words("image photo photograph picture scene frame view side camera corner")
_WORDS_BY_DIRECTION: dict[Direction, str] = {
    "left": "left leftmost",
    "right": "right rightmost",
    "top": "top topmost upper uppermost highest above",
    "bottom": "bottom bottommost lower lowest below under beneath underneath",
    "front": "front frontmost foreground nearest closest",
    "back": "back behind rearmost background farthest furthest",
}
_DIRECTION_WORDS = {
    word: direction for direction, words in _WORDS_BY_DIRECTION.items() for word in words.split()
}
_PARTICIPLE = re.compile(r"\w{3,}(?:ing|ed)")
_WORD = re.compile(r"\w+(?:[-'’.]\w+)*|[^\w\s]")


@dataclass(frozen=True)
class NounPhrase:
    span: Span
    direction: Direction | None = None  # relative to the landmark, else to the image
    landmark: "NounPhrase | None" = None  # the object that locates this one


def is_function_word(word: str) -> bool:
    """Whether the word joins or frames noun phrases, and so describes no object."""
    word = word.lower()
    groups = CONJUNCTIONS, _DETERMINERS, _PREPOSITIONS, _CLAUSE_WORDS, _REQUEST_WORDS, _FRAME_WORDS
    return any(word in group for group in groups)


def is_connecting_word(text: str, span: Span) -> bool:
    """A function word, or one that relates two phrases, as in "leaning on" and "taller than"."""
    word, *following = (x.lower() for x in _WORD.findall(text, span[0])[:4] or [""])
    is_participle = _PARTICIPLE.fullmatch(word) and set(following[:1]) & (
        _PREPOSITIONS | _DETERMINERS
    )
    return bool(is_participle) or _is_comparative([word, *following]) or is_function_word(word)


def _is_comparative(words: list[str]) -> bool:
    return words[1:2] == ["than"] or (words[3:4] == ["than"] and words[1] in CONJUNCTIONS)


def can_delimit_phrase(word: str, is_last: bool) -> bool:
    """Whether a noun phrase can start with the lower-case `word`, or end with it if `is_last`."""
    if word in CONJUNCTIONS or word in _PREPOSITIONS or word in _COPULA_WORDS:
        return False
    return not (is_last and (word in _DETERMINERS or word in ("left", "right")))


def parse_referent(text: str) -> NounPhrase | None:
    """The phrase for the object that `text` refers to. None if it has no noun phrase."""
    matches = list(_WORD.finditer(text.replace("_", " ")))
    words = [match[0].lower() for match in matches]
    chunks = _find_noun_chunks(words)
    if not chunks:
        return None
    gap_starts = [0, *(end for _, end in chunks)]
    gaps = [words[a:b] for a, (b, _) in zip(gap_starts, [*chunks, (len(words), 0)], strict=True)]
    # In "next to the sofa, the cat", the first phrase is the landmark.
    if len(chunks) > 1 and _is_fronted(gaps[0], gaps[1]):
        chunks[:2], gaps[:2] = chunks[1::-1], [[], gaps[0]]
    phrase = None
    for index in reversed(range(len(chunks))):
        start, end = chunks[index]
        span = matches[start].start(), matches[end - 1].end()
        following = gaps[index + 1]
        if {"not", "except", "from"} & set(following) or "of" in following[:1]:
            following = []  # a negation or a possessive gives no position
        if direction := _find_direction(following):
            is_relation = following[-1] in _PREPOSITIONS | _DETERMINERS and (
                "of" in following or set(following) & _PREPOSITIONS & _DIRECTION_WORDS.keys()
            )
            if phrase is None or not {"nearest", "closest"} & set(following):
                phrase = NounPhrase(span, direction, phrase if is_relation else None)
                continue
        phrase = NounPhrase(span)
        if words[start] in _DIRECTION_WORDS and end - start > 1:  # "the leftmost cat"
            span = matches[start + 1].start(), span[1]
            phrase = replace(phrase, span=span, direction=_DIRECTION_WORDS[words[start]])
    return phrase


def find_request_end(text: str) -> int:
    """The length of a prefix such as "can you show me", which describes nothing."""
    matches = list(_WORD.finditer(text.replace("_", " ")))
    words = [match[0].lower() for match in matches]
    chunks = _find_noun_chunks(words)
    if not chunks or words[0] not in _REQUEST_WORDS:
        return 0
    prefix = takewhile(lambda word: word in _REQUEST_WORDS | {"to", "for", "at"}, words)
    return matches[min(len(list(prefix)), chunks[0][0])].start()


def _find_direction(words: list[str]) -> Direction | None:
    """The last one, since "right" in "right behind" is an adverb."""
    directions = [_DIRECTION_WORDS[word] for word in words if word in _DIRECTION_WORDS]
    is_adverb = "right" in words and words[words.index("right") + 1 :][:1] in (
        [word] for word in _PREPOSITIONS - {"of", "in"}
    )
    return directions[-1] if directions[is_adverb:] else None


def _is_fronted(before: list[str], after: list[str]) -> bool:
    """Whether the words around the first phrase make it the object of a leading preposition."""
    prefix = [word for word in before if word not in _DETERMINERS]
    is_request = bool(prefix) and prefix[0] in _REQUEST_WORDS
    has_preposition = bool(set(prefix) & _PREPOSITIONS) and not is_request
    return has_preposition or (bool(after) and after[0] in _DETERMINERS and not is_request)


def _find_noun_chunks(words: list[str]) -> list[tuple[int, int]]:
    """The index ranges of the runs of content words."""
    chunks: list[tuple[int, int]] = []
    start, is_request = None, True
    for index, word in enumerate([*words, "."]):
        previous, following = ["", *words][index], [*words, ".", "."][index + 1]
        is_last = not following[0].isalnum() or following in _PREPOSITIONS | _CLAUSE_WORDS
        # "can" and "point" are verbs only at the start of a clause.
        is_request = previous in ",.;:" or (is_request and previous not in _DETERMINERS)
        is_request &= start is None
        if not word[0].isalnum():  # a comma between adjectives does not end the phrase
            is_content = word == "," and start == index - 1 and _continues_phrase(words, index)
        elif _is_comparative(words[index : index + 4]):
            is_content = False
        elif word in _DIRECTION_WORDS and word not in _PREPOSITIONS:
            is_content = start is None and not is_last and following not in _FRAME_WORDS
            is_content &= following not in _DETERMINERS and following not in _DIRECTION_WORDS
        elif word in CONJUNCTIONS:
            is_content = start is not None and joins_modifiers(words, index)
        elif word in _FRAME_WORDS:
            preceding = set(words[max(0, index - 2) : index])
            is_location = preceding & {"in", "of", "from", "to", "at", *_DIRECTION_WORDS}
            is_content = start is not None or not (is_location or following == "of")
        elif start is not None and _PARTICIPLE.fullmatch(word):
            is_content = following not in _DETERMINERS and word not in _CLAUSE_WORDS
        else:
            is_content = word not in _DETERMINERS | _PREPOSITIONS | _CLAUSE_WORDS
            is_content &= not (is_request and word in _REQUEST_WORDS and following != ".")
        if is_content and start is None:
            start = index
        elif not is_content and start is not None:
            gap = set(words[chunks[-1][1] : start]) - _DETERMINERS if chunks else set()
            if gap and gap <= _COPULA_WORDS and not _is_fronted(words[: chunks[-1][0]], []):
                start = chunks.pop()[0]  # "the cube that is red" is one description
            chunks.append((start, index))
            start = None
    return chunks


def joins_modifiers(words: list[str], index: int) -> bool:
    """True for the conjunction in "a black and white cat", which has one word before it."""
    before = words[index - 2] if index > 1 else ""
    return (not before.isalnum() or is_function_word(before)) and _continues_phrase(words, index)


def _continues_phrase(words: list[str], index: int) -> bool:
    """Whether two content words follow, as after the comma in "small, red car"."""
    following = words[index + 1 : index + 3]
    return len(following) == 2 and all(
        x[:1].isalnum() and not is_function_word(x) for x in following
    )
