import re
from collections import Counter
from functools import cache

import numpy as np
import pytest

from deixis.checkpoints.sidecar_files import CLEVR_ANSWERS
from deixis.datasets.scenes import HELD_OUT_PAIRS, WORDS, Scenes
from tests.datasets.scenes.reader import ParsedText

COUNT = 700
WORLDS = [("all", False), ("seen", False), ("held-out", False), ("all", True)]
TEXT_TASKS = ("ground", "refer", "ask")
in_every_world = pytest.mark.parametrize(("pairs", "cone"), WORLDS)


@cache
def samples(task, pairs="all", cone=False):
    """The scenes with cones also cover the varied wordings."""
    return list(Scenes(task, COUNT, 5, pairs, size=48, cone=cone, varied=cone))


def cases(task, pairs, cone):
    """Each sample with a reading of its text and the true objects of its scene."""
    scenes = Scenes(seed=5, pairs=pairs, cone=cone)
    both = zip(samples(task, pairs, cone), samples("detect", pairs, cone), strict=True)
    for index, (sample, whole) in enumerate(both):
        yield sample, ParsedText(sample.caption, scenes.scene(index)), whole.detections


def assert_phrases_match(found, heads, objects):
    """`found` is the members of `heads`, each with its box, its mask and its head's words."""
    rows = [member for head in heads for member in head.members]
    assert np.array_equal(found.boxes, objects.boxes[rows])
    assert np.array_equal(found.masks, objects.masks[rows])
    assert [spans[0] for spans in found.spans] == [h.spans[0] for h in heads for _ in h.members]
    for label, spans in zip(found.labels, found.spans, strict=True):
        assert label == " ".join(found.caption[start:end] for start, end in spans)


@in_every_world
def test_caption_phrases_are_exhaustive_and_disjoint(pairs, cone):
    for sample, reading, objects in cases("ground", pairs, cone):
        members = [member for phrase in reading.phrases() for member in phrase]
        assert len(set(members)) == len(members)
        assert 1 <= len(sample.phrases) <= 4
        assert [list(phrase.spans) for phrase in sample.phrases] == [h.spans for h in reading.heads]
        assert_phrases_match(sample.detections, reading.heads, objects)
        assert sample.detections.labels == [
            sample.phrases[i].text for i in sample.detections.label_ids
        ]


@in_every_world
def test_an_expression_has_its_one_target_and_its_landmarks(pairs, cone):
    for sample, reading, objects in cases("refer", pairs, cone):
        targets, whole = reading.targets(), (0, len(sample.caption))
        assert len(targets) <= 1
        assert np.array_equal(sample.detections.boxes, objects.boxes[targets])
        assert np.array_equal(sample.detections.masks, objects.masks[targets])
        assert [phrase.spans for phrase in sample.phrases] == [(whole,)]
        assert sample.detections.spans == [[whole]] * len(targets)
        assert_phrases_match(sample.mentions, reading.heads, objects)
        hops = {"one_hop": 1, "two_hops": 2}.get(sample.question_type, 0)
        assert (
            sample.mentions.columns["referred"].tolist() == [True] * len(targets) + [False] * hops
        )
        if hops and targets:  # the relation cannot be skipped
            assert len(reading.members("0")) > 1


@in_every_world
def test_answers_and_evidence_are_true(pairs, cone):
    known = {answer for answers in CLEVR_ANSWERS.values() for answer in answers}
    for sample, reading, objects in cases("ask", pairs, cone):
        assert sample.answer == reading.answer(), sample.caption
        assert sample.answer in known
        assert_phrases_match(sample.detections, reading.heads, objects)


def test_texts_are_short_and_use_exactly_the_vocabulary():
    used = set()
    for task in TEXT_TASKS:
        for sample in (sample for world in WORLDS for sample in samples(task, *world)):
            assert re.fullmatch(r"[a-z]+([.,]? [a-z]+){0,25}[.?]?", sample.caption)
            used.update(re.findall(r"\w+|\S", sample.caption))
    assert used == set(WORDS)


def find_held_out_pairs(sets):
    return any(set(pair) <= set(values) for values in sets for pair in HELD_OUT_PAIRS)


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_held_out_pairs_occur_only_in_held_out_split(task):
    for _, reading, _ in cases(task, "seen", False):
        if task == "ask":
            reading.answer()  # it joins "cubes are yellow"
        assert not find_held_out_pairs(thing.attributes for thing in reading.objects)
        assert not find_held_out_pairs(head.values for head in reading.heads)
    for _, reading, _ in cases(task, "held-out", False):
        assert find_held_out_pairs(thing.attributes for thing in reading.objects)
        topics = []
        if task == "ask":  # "what color is the cube?" cannot name the pair
            reading.answer()
            topics = [reading.objects[i].attributes for head in reading.heads for i in head.members]
        assert find_held_out_pairs(topics + [head.values for head in reading.heads])


def test_some_phrases_and_expressions_have_no_target():
    empty = [
        not len(s.select_phrase_objects(phrase)) for s in samples("ground") for phrase in s.phrases
    ]
    assert 0.12 < np.mean(empty) < 0.18
    assert 0.07 < np.mean([not len(sample.detections) for sample in samples("refer")]) < 0.13


def test_answers_are_balanced_within_each_kind():
    questions = list(Scenes("ask", 5000, seed=6, size=48))
    kinds = Counter(sample.question_type for sample in questions)
    assert len(kinds) == 7
    for kind, total in kinds.items():
        answers = Counter(sample.answer for sample in questions if sample.question_type == kind)
        assert max(answers.values()) / total < (0.62 if "yes" in answers else 0.33), kind
