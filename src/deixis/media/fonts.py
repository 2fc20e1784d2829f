"""Selects a font that has the glyphs of a text."""

from functools import lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's default font covers only basic Latin. These ship with common systems and cover much more.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "arial.ttf",
    "Arial Unicode.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)


@lru_cache(maxsize=4096)
def select_font(text: str, size: int) -> Font:
    """Pillow's font, or the installed one that lacks fewest of the text's characters."""
    default = _load_default_font(size)
    if text.isascii():
        return default
    installed = (font for name in _SYSTEM_FONTS if (font := _load_system_font(name, size)))
    return min([*installed, default], key=lambda font: _count_missing_glyphs(font, text))


@lru_cache(maxsize=16)
def _load_default_font(size: int) -> Font:
    return ImageFont.load_default(size)


@lru_cache(maxsize=64)
def _load_system_font(name: str, size: int) -> Font | None:
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return None


def _count_missing_glyphs(font: Font, text: str) -> int:
    placeholder = bytes(font.getmask("\U0010ffff"))
    return sum(bytes(font.getmask(char)) == placeholder for char in set(text) if char != " ")
