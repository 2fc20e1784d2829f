"""Static HTML pages from Jinja2 templates, in which every value is escaped."""

import base64
import io
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

_MAX_EMBEDDED_SIDE = 720


def render_template(package: str, name: str, /, **values: Any) -> str:
    """Render the template file `name`, which is in the directory of `package`."""
    return _create_environment(package).get_template(name).render(values)


def encode_jpeg_preview(image: Image.Image, long_side: int, quality: int = 90) -> bytes:
    """A preview, without the image's metadata."""
    thumbnail, file = image.copy(), io.BytesIO()
    thumbnail.info = {}
    thumbnail.thumbnail((long_side, long_side))
    thumbnail.save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def encode_data_uri(image: Image.Image, long_side: int, quality: int = 90) -> str:
    return (
        "data:image/jpeg;base64,"
        + base64.b64encode(encode_jpeg_preview(image, long_side, quality)).decode()
    )


def to_data_url(image: Image.Image) -> str:
    """A small JPEG, for a page that embeds many."""
    return encode_data_uri(image, _MAX_EMBEDDED_SIDE, quality=82)


@cache
def _create_environment(package: str) -> Environment:
    return Environment(
        loader=PackageLoader(package, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
