"""Random views of an image that keep its boxes, masks and words true."""

import math
import re
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from deixis.core.masks import Region
from deixis.predict.preprocessing.images import compute_resized_size
from deixis.training.recipe import Recipe

Box = tuple[float, float, float, float]
Boxes = NDArray[np.float32]

_MIN_VISIBLE_FRACTION = 0.3  # of an object that a crop cuts; with less in view it is dropped
_MAX_CROP_ATTEMPTS = 20
_LEFT_RIGHT_WORDS = re.compile(
    r"(?<![a-z])((top|bottom|upper|lower|turn)?(left|right)|(north|south)?(east|west)|starboard"
    r"|mirrored|[lr](?![a-z]))|clockwise",
    re.I,
)
_POSITION_WORDS = re.compile(
    r"\b(top|bottom|middle|cent|corner|edge|side|upper|lower|front|back|foreground|first|last)",
    re.I,
)


def is_flip_safe(text: str) -> bool:
    """Not if it tells left from right, or is in a language in which we could not see that."""
    return text.isascii() and not _LEFT_RIGHT_WORDS.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", text))


def is_class_flip_safe(name: str) -> bool:
    """A class named by one letter or a number is likely to be that character."""
    return is_flip_safe(name) and len(name) > 1 and not name.isdecimal()


def is_crop_safe(caption: str) -> bool:
    return is_flip_safe(caption) and not _POSITION_WORDS.search(caption)


@dataclass(frozen=True)
class View:
    crop: Box  # in the image's pixels
    size: tuple[int, int]  # that the crop is resized to
    is_flipped: bool = False
    brightness: float = 1
    contrast: float = 1

    def transform_image(self, image: Image.Image) -> NDArray[np.uint8]:
        image = self._resample_image(image, self.size)
        if (self.brightness, self.contrast) != (1, 1):
            image = ImageEnhance.Brightness(image).enhance(self.brightness)
            image = ImageEnhance.Contrast(image).enhance(self.contrast)
        return np.asarray(image)

    def transform_mask(self, region: Region, stride: int) -> NDArray[np.uint8]:
        """The fraction of each pixel that is covered, of 255."""
        mask = Image.fromarray(region.decode().astype(np.uint8, order="C") * np.uint8(255))
        width, height = self.size
        size = (math.ceil(width / stride), math.ceil(height / stride))
        return np.asarray(self._resample_image(mask, size))

    def transform_boxes(self, boxes: Boxes) -> Boxes:
        """x1, y1, x2, y2 in pixels -> cx, cy, w, h of their visible part, as fractions."""
        origin, end = np.array(self.crop, np.float32).reshape(2, 2)
        low, high = ((boxes.reshape(-1, 2, 2) - origin) / (end - origin)).clip(0, 1).swapaxes(0, 1)
        transformed = np.concatenate([(low + high) / 2, high - low], axis=1)
        if self.is_flipped:
            transformed[:, 0] = 1 - transformed[:, 0]
        return transformed

    def _resample_image(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        image = image.resize(size, Image.Resampling.BILINEAR, self.crop, reducing_gap=3)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.is_flipped else image


def compute_visible_fraction(boxes: Boxes, crop: Box, size: tuple[int, int]) -> NDArray[np.float32]:
    """How much of each object that the image shows is inside the crop."""

    def compute_area(window: Box) -> NDArray[np.float32]:
        inside = boxes.clip(window[:2] * 2, window[2:] * 2)
        return (inside[:, 2] - inside[:, 0]) * (inside[:, 3] - inside[:, 1])

    return compute_area(crop) / compute_area((0, 0, *size)).clip(min=1e-9)


def is_visible_enough(fraction: NDArray[np.float32]) -> NDArray[np.bool_]:
    return fraction >= _MIN_VISIBLE_FRACTION


def compute_cropped_mask_box(box: Boxes, region: Region, crop: Box) -> Boxes:
    """The box of what is left of a mask in the crop, which may be far smaller than the cut box."""
    left, top, right, bottom = map(round, crop)
    rows, columns = np.nonzero(region.decode()[top:bottom, left:right])
    if not len(rows):
        return np.zeros_like(box)
    edges = (columns.min() + left, rows.min() + top, columns.max() + left + 1, rows.max() + top + 1)
    return np.array(edges, np.float32)


def sample_short_side(recipe: Recipe, random: Random) -> int:
    """The short side of one update's images.

    It varies in the papers' recipe alone. Each size lays the feature grid differently over the
    image, and a short run that mixes sizes places its boxes less well.
    """
    assert recipe.size
    if recipe.augmentation == "paper":
        return round(random.randrange(480, 801, 32) * recipe.size / 800)
    return recipe.size


def sample_view(
    size: tuple[int, int],
    side: int,
    recipe: Recipe,
    random: Random,
    *,
    may_flip: bool,
    may_crop: bool,
    may_jitter: bool,
    required_boxes: Boxes | None,  # objects that a crop must contain fully
) -> View:
    crop: Box = (0, 0, *size)
    if recipe.augmentation == "none":
        return View(crop, compute_resized_size(*size, side))
    if may_crop and random.random() < 0.5:
        for _ in range(_MAX_CROP_ATTEMPTS):
            candidate = _sample_crop(size, recipe, random)
            if (
                required_boxes is None
                or (compute_visible_fraction(required_boxes, candidate, size) > 0.999).all()
            ):
                crop = candidate
                break
    is_flipped = recipe.flip and may_flip and random.random() < 0.5
    if recipe.augmentation == "paper":
        width, height = (max(1, round(crop[axis + 2] - crop[axis])) for axis in (0, 1))
        return View(crop, compute_resized_size(width, height, side), is_flipped)
    factors = [1 + may_jitter * random.uniform(-1, 1) * recipe.brightness for _ in range(2)]
    # The crop is stretched a little to the image's aspect ratio, which avoids padding.
    return View(crop, compute_resized_size(*size, side), is_flipped, *factors)


def _sample_crop(size: tuple[int, int], recipe: Recipe, random: Random) -> Box:
    if recipe.augmentation == "paper":
        scale = min(size) / random.choice((400, 500, 600))
        width, height = (random.uniform(384 * scale, min(600 * scale, x)) for x in size)
    else:
        fraction = random.uniform(recipe.zoom, 1)
        width, height = (x * min(1, fraction * random.uniform(0.9, 1.1)) for x in size)
    left, top = random.uniform(0, size[0] - width), random.uniform(0, size[1] - height)
    return left, top, min(left + width, size[0]), min(top + height, size[1])
