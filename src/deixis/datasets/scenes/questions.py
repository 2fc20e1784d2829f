"""Questions. Most are drawn among candidates of one form with different answers, so that the form
says little about the answer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import permutations
from random import Random

from deixis.datasets.scenes.layout import (
    ATTRIBUTES,
    COLOUR,
    CONE,
    MATERIAL,
    SHAPE,
    SIZE,
    Attributes,
    is_held_out,
    replace_attribute,
)
from deixis.datasets.scenes.nouns import DIRECTIONS, NounPhrase, PhraseSampler
from deixis.datasets.scenes.text_templates import (
    ATTRIBUTE_NAMES,
    Part,
    Text,
    compose_text,
    fill_template,
    render_head,
    render_literal,
    render_location,
    render_phrase,
    render_relation,
    sample_value_word,
)

Draft = tuple[Part, str] | None  # the question and its answer

_NO_YES = "no", "yes"
_THROUGH_RELATION = 0.35
_COUNT_WEIGHTS = 0.45, 0.45, 1, 2.5, 4, 4, 4, 4  # large counts are seldom on offer
_MAX_ATTEMPTS = 4


def generate_question(sampler: PhraseSampler) -> Text:
    while True:
        (kind,) = sampler.random.choices(
            list(_KINDS), [fraction for _, fraction in _KINDS.values()]
        )
        for _ in range(_MAX_ATTEMPTS):
            if (draft := _KINDS[kind][0](sampler)) and (
                text := compose_text(draft[0], kind, draft[1])
            ):
                return text


def _group_by_answer[Candidate](
    candidates: Iterable[tuple[int, Candidate]],
) -> dict[int, list[Candidate]]:
    groups = defaultdict(list)
    for answer, candidate in candidates:
        groups[answer].append(candidate)
    return groups


def _sample_balanced[Candidate](
    random: Random, candidates: Iterable[tuple[bool, Candidate]]
) -> tuple[str, Candidate] | None:
    """A "yes" or a "no" by a fair coin; None unless both are on offer."""
    groups = _group_by_answer(candidates)
    if len(groups) < 2:
        return None
    answer = random.getrandbits(1)
    return _NO_YES[answer], random.choice(groups[answer])


def _sample_candidate_phrases(
    sampler: PhraseSampler, detail: float, through_relation: float
) -> list[NounPhrase]:
    """Phrases that name the same attributes and landmark, and differ in their values."""
    random = sampler.random
    form = sampler.sample_description(detail)
    if not any(form) and random.random() < 0.7:
        attribute = random.choice(ATTRIBUTES)
        form = replace_attribute(form, attribute, sampler.object_attributes[0][attribute])
    landmark = sampler.sample_unique(0) if random.random() < through_relation else None
    present: list[Attributes] = [
        tuple([value if named else "" for value, named in zip(attributes, form, strict=True)])
        for attributes in sampler.object_attributes
    ]
    varied = [sampler.resample_attribute(random.choice(present)) for _ in range(4)]
    nouns = []
    for description in dict.fromkeys(present + varied):
        directions = random.sample(DIRECTIONS, 2) if landmark else [""]
        nouns += [
            sampler.resolve_phrase(description, direction, landmark) for direction in directions
        ]
    return [noun for noun in nouns if noun and sampler.is_on_topic([noun])]


def _generate_existence_question(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    nouns = _sample_candidate_phrases(sampler, 1.0, _THROUGH_RELATION)
    if not (drawn := _sample_balanced(random, ((bool(noun.members), noun) for noun in nouns))):
        return None
    answer, noun = drawn
    if random.random() < 0.6:
        return fill_template(sampler, "exist", render_phrase(random, noun, "a")), answer
    return fill_template(
        sampler, "exist_plural", render_phrase(random, noun, "", plural=True)
    ), answer


def _generate_count_question(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    nouns = _sample_candidate_phrases(sampler, 0.55, _THROUGH_RELATION)
    groups = _group_by_answer((len(noun.members), noun) for noun in nouns)
    weights = [_COUNT_WEIGHTS[count] for count in groups]
    if not groups or (sum(weights) < 1 and random.random() < 0.6):
        return None
    (count,) = random.choices(list(groups), weights)
    noun = random.choice(groups[count])
    adjectives = [attribute for attribute in range(SHAPE) if noun.description[attribute]]
    if noun.landmark and random.random() < 0.7:
        parts = render_head(random, noun, "", plural=True), render_location(random, noun)
    elif not noun.landmark and adjectives and random.random() < 0.3:
        last = random.choice(adjectives)
        predicate: Part = [(sample_value_word(random, noun.description[last]), noun)]
        parts = render_head(random, noun, "", plural=True, without=last), predicate
    else:
        return fill_template(sampler, "count", render_phrase(random, noun, "", plural=True)), str(
            count
        )
    return fill_template(sampler, "count_predicate", *parts), str(count)


def _sample_subject(sampler: PhraseSampler, attribute: int) -> NounPhrase | None:
    """One object, named without the attribute that is asked about."""
    noun = sampler.sample_unique(sampler.random.random() < _THROUGH_RELATION, attribute)
    if not noun or sampler.is_on_topic([noun]):
        return noun
    attributes = sampler.object_attributes[noun.members[0]]
    return noun if attribute in (COLOUR, SHAPE) and is_held_out(attributes) else None


def _generate_attribute_query(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    attribute = random.choice((SIZE, COLOUR, COLOUR, MATERIAL, SHAPE))
    noun = _sample_subject(sampler, attribute)
    if not noun or (answer := sampler.object_attributes[noun.members[0]][attribute]) == CONE:
        return None  # "cone" is not among CLEVR's answers
    template = "query"
    if random.random() < 0.4:
        template = {SIZE: "query_size", MATERIAL: "query_material"}.get(attribute, template)
    word = render_literal(random.choice(ATTRIBUTE_NAMES[attribute]))
    return fill_template(sampler, template, render_phrase(random, noun), word), answer


def _generate_attribute_check(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    attribute = random.choice(ATTRIBUTES)
    if not (noun := _sample_subject(sampler, attribute)):
        return None
    actual = sampler.object_attributes[noun.members[0]][attribute]
    values = sampler.space.values[attribute]
    allowed = (
        v for v in values if sampler.space.allows(replace_attribute(noun.description, attribute, v))
    )
    if not (drawn := _sample_balanced(random, ((value == actual, value) for value in allowed))):
        return None
    return fill_template(
        sampler,
        "verify",
        render_phrase(random, noun),
        render_literal(sample_value_word(random, drawn[1])),
    ), drawn[0]


def _generate_relation_check(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    first, second = sampler.sample_by_attributes(), sampler.sample_by_attributes()
    if not (first and second and sampler.is_on_topic([first, second])):
        return None
    (one,), (other,) = first.members, second.members
    candidates = [(True, way) for way in DIRECTIONS if sampler.is_in_direction(one, way, other)]
    candidates += [(False, way) for way in DIRECTIONS if sampler.is_in_direction(other, way, one)]
    if not (drawn := _sample_balanced(random, candidates)):
        return None
    predicate = render_relation(random, drawn[1]) + render_phrase(random, second)
    return fill_template(sampler, "verify", render_phrase(random, first), predicate), drawn[0]


def _generate_attribute_comparison(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    attribute = random.choice(ATTRIBUTES)
    first = sampler.sample_unique(random.random() < _THROUGH_RELATION, attribute)
    if not first:
        return None
    taken, value = (
        first.get_mentioned_objects(),
        sampler.object_attributes[first.members[0]][attribute],
    )
    candidates = (
        (sampler.object_attributes[other.members[0]][attribute] == value, other)
        for other in (sampler.sample_unique(0, attribute) for _ in range(6))
        if other and other.members[0] not in taken
    )
    if not (drawn := _sample_balanced(random, candidates)):
        return None
    nouns = random.sample([first, drawn[1]], 2)
    has_held_out = any(is_held_out(sampler.object_attributes[noun.members[0]]) for noun in nouns)
    if not (sampler.is_on_topic(nouns) or (attribute in (COLOUR, SHAPE) and has_held_out)):
        return None
    word = render_literal(random.choice(ATTRIBUTE_NAMES[attribute]))
    return fill_template(
        sampler, "same", *(render_phrase(random, noun) for noun in nouns), word
    ), drawn[0]


def _generate_count_comparison(sampler: PhraseSampler) -> Draft:
    random = sampler.random
    template = random.choice(("more", "fewer", "equal"))
    sign = {"more": 1, "fewer": -1, "equal": 0}[template]
    sizes = [(len(noun.members), noun) for noun in _sample_candidate_phrases(sampler, 0.55, 0)]
    candidates = (
        ((left > right) - (left < right) == sign, (first, second))
        for (left, first), (right, second) in permutations(sizes, 2)
        if (left and right) or (left + right and random.random() < 0.3)
    )
    if not (drawn := _sample_balanced(random, candidates)):
        return None
    names = (render_phrase(random, noun, "", plural=True) for noun in drawn[1])
    return fill_template(sampler, template, *names), drawn[0]


_KINDS: dict[str, tuple[Callable[[PhraseSampler], Draft], float]] = {
    "exist": (_generate_existence_question, 0.15),
    "count": (_generate_count_question, 0.22),
    "query_attribute": (_generate_attribute_query, 0.26),
    "verify_attribute": (_generate_attribute_check, 0.05),
    "verify_relation": (_generate_relation_check, 0.05),
    "compare_attribute": (_generate_attribute_comparison, 0.15),
    "compare_number": (_generate_count_comparison, 0.12),
}
