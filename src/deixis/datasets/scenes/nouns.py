"""Noun phrases, and the objects that a description, a superlative or a relation selects."""

from random import Random
from typing import NamedTuple

from deixis.datasets.scenes.layout import (
    ATTRIBUTES,
    COLOUR,
    MATERIAL,
    SHAPE,
    SIZE,
    Attributes,
    AttributeSpace,
    Scene,
    is_held_out,
    replace_attribute,
)

MARGIN = 10.0  # native pixels between two ground positions, for a relation to be clear
DIRECTIONS = ("left", "right", "front", "behind")
_MENTIONED = 0.35, 0.55, 0.35, 0.7  # how often each attribute is named when nothing calls for it
_MAX_ATTEMPTS = 8


class NounPhrase(NamedTuple):
    """With a landmark, what lies in `direction` from it; with a direction alone, the furthest."""

    description: Attributes
    members: list[int]
    direction: str = ""
    landmark: "NounPhrase | None" = None

    def get_chain(self) -> list["NounPhrase"]:
        """Itself and its landmarks."""
        return [self, *self.landmark.get_chain()] if self.landmark else [self]

    def get_mentioned_objects(self) -> set[int]:
        return {member for noun in self.get_chain() for member in noun.members}


class PhraseSampler:
    """Draws noun phrases that are true of one scene. A method gives None when its draw fails."""

    def __init__(
        self, scene: Scene, space: AttributeSpace, random: Random, is_varied: bool
    ) -> None:
        self.is_varied = is_varied  # whether texts also use short and informal wordings
        self.space, self.random = space, random
        self.object_attributes = [scene_object.attributes for scene_object in scene.objects]
        self.everything = list(range(len(self.object_attributes)))
        xs, ys = (
            [scene_object.x for scene_object in scene.objects],
            [scene_object.y for scene_object in scene.objects],
        )
        self._coordinates = {
            "left": [-x for x in xs],
            "right": xs,
            "front": ys,
            "behind": [-y for y in ys],
        }

    def find_matching(self, description: Attributes) -> list[int]:
        size, colour, material, shape = description
        return [
            index
            for index, attributes in enumerate(self.object_attributes)
            if (not shape or shape == attributes[SHAPE])
            and (not colour or colour == attributes[COLOUR])
            and (not size or size == attributes[SIZE])
            and (not material or material == attributes[MATERIAL])
        ]

    def resolve_phrase(
        self, description: Attributes, direction: str = "", landmark: NounPhrase | None = None
    ) -> NounPhrase | None:
        """The phrase with what it picks out, unless that hangs on less than the margin."""
        if not self.space.allows(description):
            return None
        members = self.find_matching(description)
        if direction and members:
            coordinates = self._coordinates[direction]
            origin = landmark.members[0] if landmark else max(members, key=coordinates.__getitem__)
            distances = {
                index: coordinates[index] - coordinates[origin]
                for index in members
                if index != origin
            }
            if any(abs(distance) < MARGIN for distance in distances.values()):
                return None
            members = (
                [index for index, distance in distances.items() if distance > 0]
                if landmark
                else [origin]
            )
        return NounPhrase(description, members, direction, landmark)

    def describe_object(
        self, index: int, omitted: int | None = None, detail: float = 1.0
    ) -> Attributes:
        """Some of an object's attributes, never the one at index `omitted`."""
        attributes, random = self.object_attributes[index], self.random.random
        values = [
            value if random() < chance * detail else ""
            for value, chance in zip(attributes, _MENTIONED, strict=True)
        ]
        if self.space.pairs == "held-out" and is_held_out(attributes):
            values[COLOUR], values[SHAPE] = attributes[COLOUR], attributes[SHAPE]
        if omitted is not None:
            values[omitted] = ""
        return tuple(values)

    def sample_description(self, detail: float = 1.0) -> Attributes:
        return self.describe_object(self.random.choice(self.everything), detail=detail)

    def resample_attribute(self, description: Attributes) -> Attributes:
        """Draw one of the named attributes anew."""
        named = [attribute for attribute in ATTRIBUTES if description[attribute]]
        if not named:
            return description
        attribute = self.random.choice(named)
        return replace_attribute(
            description, attribute, self.random.choice(self.space.values[attribute])
        )

    def sample_unique(self, hops: int, omitted: int | None = None) -> NounPhrase | None:
        """A phrase for exactly one object, through this many relations."""
        if hops:
            return self.sample_by_relation(hops, omitted)
        superlative = self.sample_by_superlative(omitted) if self.random.random() < 0.15 else None
        return superlative or self.sample_by_attributes(omitted)

    def sample_by_attributes(self, omitted: int | None = None) -> NounPhrase | None:
        for _ in range(_MAX_ATTEMPTS):
            target = self.random.choice(self.everything)
            description = self.describe_object(target, omitted)
            while len(members := self.find_matching(description)) > 1:
                rest = [a for a in ATTRIBUTES if not description[a] and a != omitted]
                if not rest:
                    break
                attribute = self.random.choice(rest)
                description = replace_attribute(
                    description, attribute, self.object_attributes[target][attribute]
                )
            else:
                return NounPhrase(description, members)
        return None

    def sample_by_superlative(self, omitted: int | None = None) -> NounPhrase | None:
        for _ in range(_MAX_ATTEMPTS):
            description = self.describe_object(
                self.random.choice(self.everything), omitted, detail=0.8
            )
            is_ambiguous = len(self.find_matching(description)) > 1
            if is_ambiguous and (
                noun := self.resolve_phrase(description, self.random.choice(DIRECTIONS))
            ):
                return noun
        return None

    def sample_by_relation(self, hops: int, omitted: int | None = None) -> NounPhrase | None:
        """The attributes alone fit two or more, so that the relation has to be read."""
        if not (landmark := self.sample_unique(hops - 1, omitted)):
            return None
        taken, origin = landmark.get_mentioned_objects(), landmark.members[0]
        if not (free := [index for index in self.everything if index not in taken]):
            return None
        for _ in range(_MAX_ATTEMPTS):
            target = self.random.choice(free)
            description = self.describe_object(target, omitted, detail=0.8)
            if len({*self.find_matching(description)} - {origin}) < 2:
                continue
            for direction in self.random.sample(DIRECTIONS, len(DIRECTIONS)):
                if self.is_in_direction(target, direction, origin):
                    noun = self.resolve_phrase(description, direction, landmark)
                    if noun and noun.members == [target]:
                        return noun
        return None

    def is_in_direction(self, index: int, direction: str, origin: int) -> bool:
        """Whether one object is clearly in `direction` from another."""
        return self._coordinates[direction][index] - self._coordinates[direction][origin] >= MARGIN

    def sample_unmatched_variant(self, noun: NounPhrase) -> NounPhrase | None:
        """`noun` with an attribute or its relation changed, so that it picks out nothing."""
        for _ in range(_MAX_ATTEMPTS):
            description, direction = noun.description, noun.direction
            if noun.landmark and self.random.random() < 0.5:
                direction = self.random.choice(DIRECTIONS)
            else:
                description = self.resample_attribute(description)
            other = self.resolve_phrase(description, direction, noun.landmark)
            if other and not other.members:
                return other
        return None

    def is_on_topic(self, nouns: list[NounPhrase]) -> bool:
        """Texts of the held-out split must name one of its pairs."""
        parts = (part for noun in nouns for part in noun.get_chain())
        return self.space.pairs != "held-out" or any(is_held_out(p.description) for p in parts)
