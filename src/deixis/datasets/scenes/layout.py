"""What is in a scene, and where. Lengths are pixels of the native image."""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

WIDTH, HEIGHT = 192, 144
ELEVATION = math.radians(32)  # of the camera, which is orthographic: size never depends on depth

SIZES = ("small", "large")
COLOURS = ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow")
MATERIALS = ("rubber", "metal")
SHAPES = ("cube", "sphere", "cylinder")
CONE = "cone"
HELD_OUT_PAIRS = (
    ("yellow", "cube"),
    ("purple", "sphere"),
    ("cyan", "sphere"),
    ("green", "cylinder"),
)
PAIRS = ("all", "seen", "held-out")  # which of the colour-shape pairs occur

Attributes = tuple[str, ...]  # size, colour, material, shape; in a description, "" is unspecified
SIZE, COLOUR, MATERIAL, SHAPE = ATTRIBUTES = range(4)

_RADII = {"small": 11.0, "large": 18.0}
_DEPTH = math.sin(ELEVATION)  # the ground is foreshortened by this much
# How far each shape's image reaches from its ground position, in radii: sideways, up, down.
EXTENTS = {
    "cube": (1.07, 1.84, 0.57),
    "sphere": (1.0, 1.85, 0.16),
    "cylinder": (0.9, 1.8, 0.48),
    "cone": (1.0, 1.7, 0.53),
}
_BORDER = 2
_MAX_OCCLUSION = 0.3  # of an object's box, by the boxes of those in front


class SceneObject(NamedTuple):
    attributes: Attributes
    x: float  # where it stands, in the image
    y: float
    radius: float
    rotation: float  # radians about the vertical; only a cube shows it
    box: tuple[float, float, float, float]  # around all of it, hidden parts too


@dataclass(frozen=True, slots=True)
class Scene:
    objects: list[SceneObject]  # from the back to the front
    sun: float  # radians from the left towards the camera
    ground: tuple[float, float, float]  # its colour where the light is brightest


@dataclass(frozen=True, slots=True)
class AttributeSpace:
    """Which attribute combinations occur."""

    pairs: str = "all"
    cone: bool = False

    @property
    def values(self) -> tuple[tuple[str, ...], ...]:
        """The choices for each attribute."""
        return SIZES, COLOURS, MATERIALS, (*SHAPES, CONE) if self.cone else SHAPES

    def allows(self, attributes: Attributes) -> bool:
        return self.pairs != "seen" or not is_held_out(attributes)


def is_held_out(attributes: Attributes) -> bool:
    return (attributes[COLOUR], attributes[SHAPE]) in HELD_OUT_PAIRS


def replace_attribute(attributes: Attributes, attribute: int, value: str) -> Attributes:
    return (*attributes[:attribute], value, *attributes[attribute + 1 :])


def sample_scene(random: Random, space: AttributeSpace) -> Scene:
    object_attributes = _sample_attributes(random, space)
    while not (objects := _position_objects(random, object_attributes)):
        pass
    brightness, warmth = random.uniform(190, 220), random.uniform(-5, 7)
    ground = brightness + warmth, brightness, brightness - warmth
    return Scene(
        sorted(objects, key=lambda scene_object: scene_object.y), random.uniform(0.3, 0.85), ground
    )


def _sample_attributes(random: Random, space: AttributeSpace) -> list[Attributes]:
    count, values = random.randint(3, 7), space.values
    object_attributes: list[Attributes] = []
    while len(object_attributes) < count:
        attributes = tuple([random.choice(choices) for choices in values])
        if (
            object_attributes and random.random() < 0.3
        ):  # lookalikes make relations and counting necessary
            both = zip(attributes, random.choice(object_attributes), strict=True)
            attributes = tuple(
                [value if random.random() < 0.3 else copied for value, copied in both]
            )
        elif space.pairs == "held-out" and (not object_attributes or random.random() < 0.3):
            colour, shape = random.choice(HELD_OUT_PAIRS)
            attributes = attributes[SIZE], colour, attributes[MATERIAL], shape
        if space.cone and len(object_attributes) == 1:
            attributes = replace_attribute(attributes, SHAPE, CONE)
        if space.allows(attributes):
            object_attributes.append(attributes)
    return object_attributes


def _position_objects(random: Random, object_attributes: list[Attributes]) -> list[SceneObject]:
    """Nothing if the first objects leave no room for the rest."""
    objects: list[SceneObject] = []
    occlusions: list[float] = []
    for attributes in object_attributes:
        for _ in range(30):
            scene_object = _propose_object(random, attributes, objects)
            if fractions := _compute_occlusion(scene_object, objects, occlusions):
                objects.append(scene_object)
                occlusions = fractions
                break
        else:
            return []
    return objects


def _propose_object(
    random: Random, attributes: Attributes, others: list[SceneObject]
) -> SceneObject:
    radius = _RADII[attributes[SIZE]] * random.uniform(0.95, 1.05)
    side, up, down = EXTENTS[attributes[SHAPE]]
    side, up, down = side * radius, up * radius, down * radius
    if others and random.random() < 0.25:  # beside another, so that many scenes have overlaps
        other, angle = random.choice(others), random.uniform(0, math.tau)
        distance = (radius + other.radius) * random.uniform(1.15, 1.5)
        x, y = other.x + distance * math.cos(angle), other.y + distance * math.sin(angle) * _DEPTH
    else:
        x, y = random.uniform(side, WIDTH - side), random.uniform(up, HEIGHT - down)
    rotation = random.uniform(0.4, math.pi / 2 - 0.4)  # three faces always show
    return SceneObject(attributes, x, y, radius, rotation, (x - side, y - up, x + side, y + down))


def _compute_occlusion(
    new: SceneObject, objects: list[SceneObject], occlusions: list[float]
) -> list[float] | None:
    """The occluded fraction of each object with `new` added, or None if it does not fit."""
    left, top, right, bottom = new.box
    if min(left, top, WIDTH - right, HEIGHT - bottom) < _BORDER:
        return None
    fractions = [*occlusions, 0.0]
    for index, old in enumerate(objects):
        if math.hypot(new.x - old.x, (new.y - old.y) / _DEPTH) < 1.12 * (new.radius + old.radius):
            return None
        x1, y1, x2, y2 = old.box
        if x1 < right and left < x2 and y1 < bottom and top < y2:
            overlap = (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
            occluded_index, behind = (index, old) if old.y < new.y else (-1, new)
            x1, y1, x2, y2 = behind.box
            weight = (
                1.3 if behind.attributes[SHAPE] == CONE else 1
            )  # most of a cone is at the bottom
            fractions[occluded_index] += weight * overlap / ((x2 - x1) * (y2 - y1))
    return fractions if max(fractions) <= _MAX_OCCLUSION else None
