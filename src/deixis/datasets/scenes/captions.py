"""Captions and referring expressions."""

from dataclasses import replace

from deixis.datasets.scenes.layout import ATTRIBUTES, replace_attribute
from deixis.datasets.scenes.nouns import NounPhrase, PhraseSampler
from deixis.datasets.scenes.text_templates import (
    Part,
    Text,
    compose_text,
    fill_template,
    join_parts,
    render_literal,
    render_phrase,
    render_postfix_superlative,
)

_ABSENT_PHRASES = 0.165
_SPATIAL_CAPTIONS = 0.25
_NO_TARGET = 0.1
_EXPRESSIONS = {"attributes": 0.2, "superlative": 0.17, "one_hop": 0.3, "two_hops": 0.33}
_MAX_ATTEMPTS = 6


def generate_caption(sampler: PhraseSampler) -> Text:
    """One to four phrases that share no object: a list, or an object and its position."""
    random = sampler.random
    if sampler.is_varied and random.random() < _SPATIAL_CAPTIONS:
        kind = random.choice(("superlative", "one_hop", "one_hop"))
        if text := _describe_target(sampler, kind, has_target=True):
            return replace(text, kind=None)
    while True:
        nouns: list[NounPhrase] = []
        for _ in range(random.choices((1, 2, 3, 4), (0.3, 0.28, 0.22, 0.2))[0]):
            if noun := _sample_next_phrase(sampler, nouns, random.random() < _ABSENT_PHRASES):
                nouns.append(noun)
        random.shuffle(nouns)
        if (
            nouns
            and sampler.is_on_topic(nouns)
            and (text := compose_text(_render_list(sampler, nouns)))
        ):
            return text


def _sample_next_phrase(
    sampler: PhraseSampler, earlier: list[NounPhrase], is_absent: bool
) -> NounPhrase | None:
    taken = {member for noun in earlier for member in noun.members}
    if not (free := [index for index in sampler.everything if index not in taken]):
        return None
    for _ in range(_MAX_ATTEMPTS):
        index = sampler.random.choice(free)
        description = sampler.describe_object(index)
        if not any(description) and sampler.random.random() < 0.8:  # "thing" alone is rare
            attribute = sampler.random.choice(ATTRIBUTES)
            description = replace_attribute(
                description, attribute, sampler.object_attributes[index][attribute]
            )
        noun = sampler.resolve_phrase(description)
        if noun and is_absent:
            noun = sampler.sample_unmatched_variant(noun)
        if noun and taken.isdisjoint(noun.members) and noun not in earlier:
            return noun
    return None


def _render_list(sampler: PhraseSampler, nouns: list[NounPhrase]) -> Part:
    random = sampler.random
    style = random.choices(("labels", "indefinite", "definite"), (0.45, 0.35, 0.2))[0]
    # Number is only a hint: a label is singular however many objects it fits.
    many, one = (0.25, 0.1) if style == "labels" else (0.75, 0.15)
    plurals = [random.random() < (many if len(noun.members) > 1 else one) for noun in nouns]
    determiners = {
        "labels": (("",), ("",)),
        "indefinite": (("a",), ("", "some")),
        "definite": (("the",), ("the", "all the")),
    }[style]
    parts = [
        render_phrase(random, noun, random.choice(determiners[plural]), plural)
        for noun, plural in zip(nouns, plurals, strict=True)
    ]
    if style == "labels":
        between, last, end = random.choice(
            ((".", ".", "."), (".", ".", "."), (",", ",", ""), (",", "and", ""))
        )
        return join_parts(parts, between, last) + render_literal(end)
    template = "request" if style == "definite" else ("caption", "caption_plural")[plurals[0]]
    between = random.choice((",", ",", "and"))
    last = "with" if sampler.is_varied and random.random() < 0.25 else "and"
    return fill_template(sampler, template, join_parts(parts, between, last))


def generate_expression(sampler: PhraseSampler) -> Text:
    """A phrase for one object, or a near miss. Its first phrase is the target's."""
    random = sampler.random
    has_target = random.random() >= _NO_TARGET
    while True:
        (kind,) = random.choices(list(_EXPRESSIONS), list(_EXPRESSIONS.values()))
        if text := _describe_target(sampler, kind, has_target):
            return text
        if kind == "attributes":  # among identical objects, there may be none to single out
            has_target = has_target and random.random() < 0.9
            noun = sampler.resolve_phrase(
                sampler.resample_attribute(sampler.sample_description(detail=2))
            )
            is_miss = noun and not has_target and not noun.members and sampler.is_on_topic([noun])
            if noun and is_miss and (text := compose_text(render_phrase(random, noun), kind)):
                return text


def _describe_target(sampler: PhraseSampler, kind: str, has_target: bool) -> Text | None:
    random = sampler.random
    for _ in range(_MAX_ATTEMPTS):
        noun = _sample_target(sampler, kind)
        if noun and not has_target:
            noun = sampler.sample_unmatched_variant(noun)
        if noun and sampler.is_on_topic([noun]):
            determiner = "the" if random.random() < 0.8 else ""
            if sampler.is_varied and kind != "superlative" and random.random() < 0.25:
                determiner = "a"
            render = (
                render_postfix_superlative
                if kind == "superlative" and random.random() < 0.4
                else render_phrase
            )
            part = render(random, noun, determiner)
            if text := compose_text(
                fill_template(sampler, "request", part) if determiner else part, kind
            ):
                return text
    return None


def _sample_target(sampler: PhraseSampler, kind: str) -> NounPhrase | None:
    if kind == "attributes":
        return sampler.sample_by_attributes()
    if kind == "superlative":
        return sampler.sample_by_superlative()
    return sampler.sample_by_relation(1 if kind == "one_hop" else 2)
