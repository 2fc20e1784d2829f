"""Scenes as a sequence of samples, each made when it is asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from random import Random
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Detections, Span
from deixis.core.errors import DatasetError
from deixis.core.masks import Region
from deixis.core.sample import Category, Phrase, Sample
from deixis.datasets.dataset import GENERATED_FORMAT
from deixis.datasets.parsing.captions import create_phrase
from deixis.datasets.scenes.captions import generate_caption, generate_expression
from deixis.datasets.scenes.layout import (
    COLOUR,
    COLOURS,
    CONE,
    HEIGHT,
    PAIRS,
    SHAPE,
    SHAPES,
    Attributes,
    AttributeSpace,
    Scene,
    sample_scene,
)
from deixis.datasets.scenes.nouns import PhraseSampler
from deixis.datasets.scenes.questions import generate_question
from deixis.datasets.scenes.rendering import RenderedScene, render
from deixis.datasets.scenes.text_templates import Text

TASKS = ("detect", "ground", "refer", "ask")
MIN_SIZE, MAX_SIZE = 48, 2160  # heights in pixels
MAX_COUNT = 10**12
_TEXT_GENERATORS = {
    "ground": generate_caption,
    "refer": generate_expression,
    "ask": generate_question,
}


@dataclass(frozen=True, eq=False)
class Scenes(Sequence[Sample]):
    """Sample `i` shows the same scene for every task, count and size."""

    task: str = "detect"
    length: int = 1000
    seed: int = 0
    pairs: str = "all"
    size: int = HEIGHT
    cone: bool = False
    varied: bool = False

    def __post_init__(self) -> None:
        for name, value, known in (
            ("task", self.task, TASKS),
            ("pairs", self.pairs, PAIRS),
        ):
            if value not in known:
                raise DatasetError(
                    f"Scenes have no {name} {value!r}. Choose from: {', '.join(known)}."
                )
        if not isinstance(self.seed, Integral):
            raise DatasetError(f"seed must be an integer, got {self.seed!r}.")
        limits = ("count", self.length, 1, MAX_COUNT), ("size", self.size, MIN_SIZE, MAX_SIZE)
        for name, number, low, high in limits:
            if not low <= number <= high:
                raise DatasetError(f"The {name} of scenes is {low} to {high:,}, not {number}.")

    @property
    def address(self) -> str:
        """What `open_dataset` takes to give these samples."""
        settings = f"count={self.length}&seed={self.seed}&pairs={self.pairs}&size={self.size}"
        return (
            f"{GENERATED_FORMAT}:{self.task}?{settings}"
            + "&cone=true" * self.cone
            + "&varied=true" * self.varied
        )

    @cached_property
    def space(self) -> AttributeSpace:
        return AttributeSpace(self.pairs, self.cone)

    @cached_property
    def categories(self) -> list[Category]:
        """Under "seen", the held-out pairs are no classes: a prompt would teach their absence."""
        if self.task != "detect":
            return []
        object_attributes = [("", colour, "", shape) for shape in SHAPES for colour in COLOURS]
        object_attributes += [("", "", "", CONE)] * self.cone
        numbered = enumerate(object_attributes, 1)
        return [
            Category(id, _get_class_name(attributes))
            for id, attributes in numbered
            if self.space.allows(attributes)
        ]

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        return {category.name: index for index, category in enumerate(self.categories)}

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Sample]:
        return map(self._generate_sample, range(self.length))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        selected = range(self.length)[index]
        return (
            self._generate_sample(selected)
            if isinstance(selected, int)
            else list(map(self._generate_sample, selected))
        )

    def scene(self, index: int) -> Scene:
        """The objects of sample `index`, with all their attributes."""
        return sample_scene(self._create_random(index), self.space)

    def _create_random(self, index: int) -> Random:
        return Random(f"{self.seed}/{index}")  # hashed, so that no two seeds overlap

    def _generate_sample(self, index: int) -> Sample:
        random = self._create_random(index)
        scene = sample_scene(random, self.space)
        rendered = render(scene, self.size)
        name = f"scene_{self.seed}_{index:06}.png"
        if self.task == "detect":
            labels = [_get_class_name(scene_object.attributes) for scene_object in scene.objects]
            label_ids = [self._label_ids[label] for label in labels]
            detections = _create_detections(rendered, list(range(len(labels))), labels, label_ids)
            return Sample(rendered.pixels, detections, name, index + 1)

        text = _TEXT_GENERATORS[self.task](PhraseSampler(scene, self.space, random, self.varied))
        phrases = tuple([create_phrase(text.words, spans) for _, spans in text.phrases])
        detections, mentions = _create_phrase_detections(rendered, text, phrases), None
        if self.task == "refer":
            mentions, target = detections, text.phrases[0][0].members
            mentions.columns["referred"] = mentions.label_ids == 0
            whole = (0, len(text.words))
            phrases = (Phrase(text.words, (whole,)),)
            labels, spans = [text.words] * len(target), [[whole] for _ in target]
            detections = _create_detections(
                rendered, target, labels, [0] * len(target), spans, text.words
            )
        return Sample(
            rendered.pixels,
            detections,
            name,
            index + 1,
            phrases=phrases,
            answer=text.answer,
            question_id=index + 1 if self.task == "ask" else None,
            question_type=text.kind,
            mentions=mentions,
        )


@dataclass(frozen=True, eq=False, slots=True)
class _ObjectRegion:
    """The visible pixels of one object."""

    object_indices: NDArray[np.int8]
    index: int

    def decode(self) -> NDArray[np.bool_]:
        return self.object_indices == self.index


def _get_class_name(attributes: Attributes) -> str:
    return CONE if attributes[SHAPE] == CONE else f"{attributes[COLOUR]} {attributes[SHAPE]}"


def _create_phrase_detections(
    rendered: RenderedScene, text: Text, phrases: tuple[Phrase, ...]
) -> Detections:
    """The objects of every phrase."""
    rows = [row for noun, _ in text.phrases for row in noun.members]
    ids = [number for number, (noun, _) in enumerate(text.phrases) for _ in noun.members]
    labels, spans = [phrases[i].text for i in ids], [list(phrases[i].spans) for i in ids]
    return _create_detections(rendered, rows, labels, ids, spans, text.words)


def _create_detections(
    rendered: RenderedScene,
    rows: list[int],
    labels: list[str],
    label_ids: list[int],
    spans: list[list[Span]] | None = None,
    text: str | None = None,
) -> Detections:
    boxes = rendered.boxes.take(rows, axis=0)
    xywh = boxes.astype(np.float64)
    xywh[:, 2:] -= boxes[:, :2]
    columns: dict[str, NDArray[Any]] = {
        "crowd": np.zeros(len(rows), bool),
        "area": rendered.areas.take(rows),
        "xywh": xywh,
        "has_mask": np.ones(len(rows), bool),
    }
    regions: list[Region] = [_ObjectRegion(rendered.object_indices, row) for row in rows]
    height, width = rendered.object_indices.shape
    ids = np.array(label_ids, np.int64)
    return Detections(boxes, labels, ids, (width, height), None, regions, spans, text, columns)
