"""Draws boxes, masks, labels and captions."""

import colorsys
import re
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from deixis.core.detections import Detections
from deixis.core.errors import DeixisError, ImageError
from deixis.core.masks import Region, convert_to_rle
from deixis.media.fonts import select_font
from deixis.media.images import ImageLike, read_image

Colour = tuple[int, int, int]
Rectangle = tuple[float, float, float, float]

_MASK_OPACITY = 115
_MAX_LABEL_LENGTH = 48
_GOLDEN_RATIO = 0.618034


def get_label_color(label_id: int) -> Colour:
    """A bright colour on which black text is legible; neighbouring ids get distant hues."""
    hue = (0.11 + label_id * _GOLDEN_RATIO) % 1
    red, green, blue = colorsys.hls_to_rgb(hue, (0.62, 0.72, 0.67)[label_id % 3], 0.95)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_detections(image: ImageLike, detections: Detections) -> Image.Image:
    """A copy of the EXIF-oriented image with `detections` on it, and any caption below it."""
    canvas = read_image(image).copy()
    canvas.info = {}  # a saved drawing carries no orientation tag or location
    if canvas.size != detections.image_size:
        raise ImageError(
            "These detections belong to a {}×{} image, but this one is {}×{}".format(
                *detections.image_size, *canvas.size
            )
        )
    font_size = max(12, round((canvas.width * canvas.height) ** 0.5 / 38))
    colours = [
        get_label_color(i)
        for i in detections.columns.get("track_id", detections.label_ids).tolist()
    ]
    for region, colour in zip(detections.regions or [], colours, strict=False):
        _draw_mask(canvas, region, colour)
    context = ImageDraw.Draw(canvas)
    # Stuff, such as sky, has no meaningful outline.
    has_outline = detections.columns.get("is_thing", np.ones(len(detections), dtype=bool))
    for row in np.flatnonzero(has_outline)[::-1]:
        x1, y1, x2, y2 = detections.boxes[row].tolist()
        corners = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        context.rectangle(corners, outline=colours[row], width=max(2, font_size // 6))
    _draw_tags(context, detections, colours, font_size)
    return _append_caption(canvas, detections, colours, font_size) if detections.caption else canvas


def _draw_mask(canvas: Image.Image, region: Region, colour: Colour) -> None:
    """Only the mask's box is modified. Masks are column-major, and Pillow transposes fastest."""
    mask = convert_to_rle(region)
    x1, y1, x2, y2 = mask.box
    if x2:
        columns = Image.fromarray(mask.decode().T[x1:x2, y1:y2] * np.uint8(_MASK_OPACITY))
        canvas.paste(colour, (x1, y1), columns.transpose(Image.Transpose.TRANSPOSE))


def _replace_control_characters(text: str) -> str:
    """A space for each control character, so that span offsets stay valid."""
    return "".join(char if char.isprintable() else " " for char in text)


def _draw_tags(
    context: ImageDraw.ImageDraw, detections: Detections, colours: list[Colour], font_size: int
) -> None:
    margin, height = font_size // 4, round(font_size * 1.35)
    layout, tags = _TagLayout(detections.image_size, height), []
    for row, label in enumerate(detections.labels):  # the highest scores are positioned first
        text = " ".join(_replace_control_characters(label).split())
        if len(text) > _MAX_LABEL_LENGTH:
            text = text[: _MAX_LABEL_LENGTH - 3] + "..."
        if "track_id" in detections.columns:
            text += f" #{detections.columns['track_id'][row]}"
        if detections.scores is not None:
            text += f" {detections.scores[row]:.2f}"
        width = select_font(text, font_size).getlength(text) + 2 * margin
        tags.append((text, layout.add_tag(detections.boxes[row].tolist(), width), colours[row]))
    for text, rectangle, colour in reversed(tags):
        context.rectangle(rectangle, fill=colour)
        position = rectangle[0] + margin, rectangle[1] + height / 2
        context.text(position, text, "black", select_font(text, font_size), anchor="lm")


class _TagLayout:
    """Positions tags on an occupancy grid, so the cost of one is independent of their count."""

    def __init__(self, image_size: tuple[int, int], tag_height: int) -> None:
        self._image_size, self._tag_height = image_size, tag_height
        self._cell_size = max(1, tag_height // 8)
        grid_shape = [side // self._cell_size + 1 for side in image_size]
        self._occupancy = np.zeros(grid_shape, np.int32)  # [columns, rows]

    def add_tag(self, box: Rectangle, width: float) -> Rectangle:
        """The position at a corner of `box`, inside the image, that overlaps other tags least."""
        (x1, y1, x2, y2), height = box, self._tag_height
        max_x, max_y = self._image_size[0] - width, self._image_size[1] - height
        lefts = [max(0, min(x, max_x)) for x in (x1, x2 - width)]
        tops = [max(0, min(y, max_y)) for y in (y1 - height, y1, y2 - height, y2)]
        candidates = [(x, y, x + width, y + height) for x in lefts for y in tops]
        best = min(candidates, key=lambda rectangle: self._get_cells(rectangle).sum())
        self._get_cells(best)[:] += 1
        return best

    def _get_cells(self, rectangle: Rectangle) -> np.ndarray:
        x1, y1, x2, y2 = (round(value / self._cell_size) for value in rectangle)
        return self._occupancy[x1:x2, y1:y2]


def _append_caption(
    canvas: Image.Image, detections: Detections, colours: list[Colour], font_size: int
) -> Image.Image:
    """Typeset the caption below the canvas, each phrase on the colour of its boxes."""
    caption = _replace_control_characters(detections.caption or "")
    highlights: list[Colour | None] = [None] * len(caption)
    for spans, colour in reversed(list(zip(detections.spans or [], colours, strict=False))):
        for start, end in spans:
            highlights[start:end] = [colour] * (end - start)
    font_size = round(font_size * 1.2)
    font = select_font(caption, font_size)
    margin, line_height = font_size // 2, round(font_size * 1.5)
    words = []
    x, y = float(margin), canvas.height + margin
    for word in re.finditer(r"\S{1,24}\s?", caption):
        text = word[0]
        if x > margin and x + font.getlength(text.rstrip()) > canvas.width - margin:
            x, y = margin, y + line_height
        words.append((word.start(), text, x, y))
        x += font.getlength(text)
    captioned = Image.new("RGB", (canvas.width, y + line_height + margin), "white")
    captioned.paste(canvas)
    context = ImageDraw.Draw(captioned)
    for start, text, x, y in words:
        for index, highlight in enumerate(highlights[start : start + len(text)]):
            if highlight:
                left, right = font.getlength(text[:index]), font.getlength(text[: index + 1])
                context.rectangle((x + left, y + 1, x + right, y + line_height - 2), fill=highlight)
        context.text((x, y + line_height / 2), text, "black", font, anchor="lm")
    return captioned


def create_cutouts(image: ImageLike, detections: Detections) -> Iterator[Image.Image]:
    """An RGBA image for each mask, cropped to it. An empty mask gives one transparent pixel."""
    if detections.regions is None:
        raise DeixisError("Cut-outs require masks. Pass masks=True.")
    pixels = read_image(image)
    if pixels.size != detections.image_size:
        raise ImageError(f"image must have size {detections.image_size}, got {pixels.size}.")
    for mask in map(convert_to_rle, detections.regions):
        x1, y1, x2, y2 = mask.box if mask.area else (0, 0, 1, 1)
        is_inside = mask.decode()[y1:y2, x1:x2, None]
        # Transparent pixels are also black, or the file would still contain the background.
        colors = np.asarray(pixels.crop((x1, y1, x2, y2)).convert("RGBA"))
        yield Image.fromarray(colors * is_inside)
