"""Meanings as words. Every word that a text can hold is in a table here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from deixis.core.detections import Span
from deixis.datasets.scenes.layout import COLOURS, SHAPE
from deixis.datasets.scenes.nouns import NounPhrase, PhraseSampler

MAX_WORDS = 26

# In every table, a choice that is listed twice is drawn twice as often.
_ADJECTIVES = {
    **{colour: (colour,) for colour in COLOURS},
    "gray": ("gray", "gray", "grey"),
    "small": ("small", "small", "tiny"),
    "large": ("large", "big"),
    "rubber": ("rubber", "matte"),
    "metal": ("metal", "metal", "shiny", "shiny", "metallic"),
}
_HEADS = {
    "": ("thing", "object"),
    "cube": ("cube", "cube", "block"),
    "sphere": ("sphere", "ball"),
    "cylinder": ("cylinder",),
    "cone": ("cone",),
}
_RELATIONS = {
    "left": ("left of", "to the left of", "on the left side of"),
    "right": ("right of", "to the right of", "on the right side of"),
    "front": ("in front of",),
    "behind": ("behind",),
}
_SUPERLATIVES = {
    "left": ("leftmost",),
    "right": ("rightmost",),
    "front": ("frontmost", "nearest", "closest"),
    "behind": ("rearmost", "farthest", "furthest"),
}
_POSTFIX_SUPERLATIVES = {  # a superlative after the noun
    "left": ("on the left",),
    "right": ("on the right",),
    "front": ("at the front", "in the front"),
    "behind": ("at the back", "in the back"),
}
ATTRIBUTE_NAMES = ("size",), ("color", "colour"), ("material",), ("shape",)
# Each number stands for a part: a noun phrase with its determiner, an attribute's name, and so on.
TEMPLATES = {
    "caption": ("0", "0 .", "a picture of 0", "a scene with 0 .", "there is 0 ."),
    "caption_plural": ("0", "0 .", "a picture of 0", "a scene with 0 .", "there are 0 ."),
    "request": ("0", "0", "0", "0", "0 .", "find 0", "show me 0 .", "point to 0 ."),
    "exist": ("is there 0 ?", "is there 0 ?", "can you see 0 ?"),
    "exist_plural": ("are there any 0 ?", "are there 0 ?", "do you see any 0 ?"),
    "count": ("how many 0 are there ?", "how many 0 can you see ?", "what is the number of 0 ?"),
    "count_predicate": ("how many 0 are 1 ?",),
    "query": ("what 1 is 0 ?", "what 1 is 0 ?", "what is the 1 of 0 ?", "0 has what 1 ?"),
    "query_size": ("how big is 0 ?", "is 0 small or large ?"),
    "query_material": ("what is 0 made of ?", "is 0 rubber or metal ?"),
    "verify": ("is 0 1 ?",),
    "same": ("is 0 the same 2 as 1 ?", "does 0 have the same 2 as 1 ?", "are 0 and 1 the same 2 ?"),
    "more": ("are there more 0 than 1 ?",),
    "fewer": ("are there fewer 0 than 1 ?",),
    "equal": ("are there the same number of 0 and 1 ?", "are there equal numbers of 0 and 1 ?"),
}
# Further choices for varied wording. A separate table keeps the standard texts of each seed.
_VARIED_TEMPLATES = {
    "caption": ("a photo of 0",),
    "caption_plural": ("a photo of 0",),
    "request": ("where is 0 ?",),
    "exist": ("do you see 0 ?",),
    "exist_plural": ("any 0 ?",),
    "count": (
        *("how many 0 ?", "how many 0 ?", "how many 0 do you see ?"),
        *("number of 0 ?", "count the 0 .", "count 0 ."),
    ),
    "query": ("1 of 0 ?",),
}
_FRAMED_TEMPLATES = frozenset(("exist", "exist_plural", "count"))
_FRAMES = ("in the image", "in this image", "in the picture", "in this picture", "in the scene")
_FRAME_PROBABILITY = 0.15
_UNPUNCTUATED_PROBABILITY = 0.2
_JOINERS = "a an the all some that is are and with . , ?"
_PUNCTUATION = frozenset(".,?")

_TABLES = (
    _ADJECTIVES,
    _HEADS,
    _RELATIONS,
    _SUPERLATIVES,
    _POSTFIX_SUPERLATIVES,
    TEMPLATES,
    _VARIED_TEMPLATES,
)
_CHOICES = [
    *(choices for table in _TABLES for choices in table.values()),
    *ATTRIBUTE_NAMES,
    _FRAMES,
]
_PLURALS = [f"{head}s" for heads in _HEADS.values() for head in heads]
_ALL_TEXT = " ".join([_JOINERS, *_PLURALS, *(text for choices in _CHOICES for text in choices)])
WORDS: tuple[str, ...] = tuple(sorted(set(re.findall(r"[a-z]+|[.,?]", _ALL_TEXT))))

Part = list[tuple[str, NounPhrase | None]]  # runs of words, each with the phrase that it belongs to


@dataclass(frozen=True, slots=True)
class Text:
    words: str
    phrases: list[tuple[NounPhrase, list[Span]]]  # in the order of their first words
    kind: str | None = None
    answer: str | None = None


def render_literal(words: str) -> Part:
    return [(words, None)] if words else []


def render_relation(random: Random, direction: str) -> Part:
    return render_literal(random.choice(_RELATIONS[direction]))


def sample_value_word(random: Random, value: str) -> str:
    """As a predicate: "red", "a cube"."""
    return (
        f"a {random.choice(_HEADS[value])}" if value in _HEADS else _sample_adjective(random, value)
    )


def _sample_adjective(random: Random, value: str) -> str:
    return random.choice(_ADJECTIVES[value])


def render_head(
    random: Random,
    noun: NounPhrase,
    determiner: str,
    plural: bool = False,
    without: int | None = None,
) -> Part:
    """The noun and the words before it, leaving out the attribute `without`."""
    values = enumerate(noun.description[:SHAPE])
    words = [_sample_adjective(random, value) for at, value in values if value and at != without]
    words.append(random.choice(_HEADS[noun.description[SHAPE]]) + "s" * plural)
    if noun.direction and not noun.landmark:
        words.insert(0, random.choice(_SUPERLATIVES[noun.direction]))
    if determiner == "a" and words[0][0] in "aeiou":
        determiner = "an"
    return [*render_literal(determiner), (" ".join(words), noun)]


def render_postfix_superlative(random: Random, noun: NounPhrase, determiner: str) -> Part:
    """A superlative as "the cube on the left"."""
    *before, (words, _) = render_head(random, noun._replace(direction=""), determiner)
    return [
        *before,
        (words, noun),
        *render_literal(random.choice(_POSTFIX_SUPERLATIVES[noun.direction])),
    ]


def render_location(random: Random, noun: NounPhrase) -> Part:
    """The relation and its landmark."""
    if not noun.landmark:
        return []
    return render_relation(random, noun.direction) + render_phrase(
        random, noun.landmark, is_landmark=True
    )


def render_phrase(
    random: Random,
    noun: NounPhrase,
    determiner: str = "the",
    plural: bool = False,
    is_landmark: bool = False,
) -> Part:
    """The whole phrase. A landmark's own relation follows "that is", to show whose it is."""
    has_clause = noun.landmark and (is_landmark or random.random() < 0.25)
    clause = render_literal("that are" if plural else "that is") if has_clause else []
    return render_head(random, noun, determiner, plural) + clause + render_location(random, noun)


def join_parts(parts: Sequence[Part], between: str, last: str) -> Part:
    joined = list(parts[0])
    for number, part in enumerate(parts[1:], 2):
        joined += render_literal(last if number == len(parts) else between) + part
    return joined


def fill_template(sampler: PhraseSampler, template: str, *parts: Part) -> Part:
    random, is_varied = sampler.random, sampler.is_varied
    choices = TEMPLATES[template] + (_VARIED_TEMPLATES.get(template, ()) if is_varied else ())
    *words, last = random.choice(choices).split()
    if is_varied and template in _FRAMED_TEMPLATES and random.random() < _FRAME_PROBABILITY:
        words.append(random.choice(_FRAMES))
    if not (is_varied and last in _PUNCTUATION and random.random() < _UNPUNCTUATED_PROBABILITY):
        words.append(last)
    filled: Part = []
    for word in words:
        filled += parts[int(word)] if word.isdigit() else [(word, None)]
    return filled


def compose_text(part: Part, kind: str | None = None, answer: str | None = None) -> Text | None:
    """None if it is too long."""
    text = ""
    phrases: dict[int, tuple[NounPhrase, list[Span]]] = {}
    for words, noun in part:
        text += words if not text or words in _PUNCTUATION else f" {words}"
        if noun:
            phrases.setdefault(id(noun), (noun, []))[1].append((len(text) - len(words), len(text)))
    return Text(text, list(phrases.values()), kind, answer) if text.count(" ") < MAX_WORDS else None
