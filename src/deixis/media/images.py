"""The image reader: decodes a file, bytes or an array to EXIF-oriented 8-bit sRGB."""

from __future__ import annotations

import io
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from deixis.core.errors import (
    DeixisError,
    ImageError,
    describe_error,
    import_extra,
    translate_errors,
)
from deixis.media.jpeg import append_end_marker
from deixis.media.pixels import convert_array, convert_to_srgb

if TYPE_CHECKING:
    from torch import Tensor

type ImageFileLike = str | os.PathLike[str] | bytes | bytearray | memoryview
type ImageLike = ImageFileLike | Image.Image | NDArray[Any] | "Tensor"

# Pillow supports more formats, some of which start subprocesses.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
)
# Most camera RAW files are TIFF containers, of which Pillow would decode only the thumbnail.
UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
    | {".dcm", ".exr", ".jxl", ".psd", ".tga"}
)
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODER_ERRORS = (
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    TypeError,
    LookupError,
    struct.error,
)


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """Values from a file's header."""

    size: tuple[int, int]  # EXIF-oriented width and height
    orientation: int  # EXIF, 1 to 8
    format: str | None = None  # Pillow's name

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation > 4 else self.size


def read_image(source: ImageLike) -> Image.Image:
    """The image as a viewer displays it: first frame, EXIF-oriented, 8-bit sRGB, on white."""
    with _translate_read_errors(source):
        if isinstance(source, Image.Image):
            source.load()
            return convert_to_srgb(_load_oriented(source))
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            return convert_to_srgb(convert_array(source))
        with _open_file(source) as file:
            return convert_to_srgb(_decode_file(file))


def read_oriented_image(source: ImageFileLike) -> Image.Image:
    """The EXIF-oriented image, in the file's color mode and with its ICC profile."""
    with _translate_read_errors(source), _open_file(source) as file:
        return _decode_file(file)


def probe_image(source: ImageFileLike) -> ImageInfo:
    """The size and orientation of an image file, without decoding it where the format allows."""
    with _translate_read_errors(source), _open_file(source) as file:
        image = _open_image(file)
        orientation = _get_orientation(image)
        # Only the TIFF plugin reports the oriented size.
        is_transposed = orientation > 4 and image.format != "TIFF"
        size = image.size[::-1] if is_transposed else image.size
        return ImageInfo(size, orientation, image.format)


def describe_image(source: object) -> str:
    """A name for `source` in messages."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return f"the given {type(source).__name__}"


def _translate_read_errors(source: object) -> AbstractContextManager[None]:
    name = describe_image(source)

    def describe_cause(error: Exception) -> str:
        if isinstance(error, Image.DecompressionBombError):
            return f"it is larger than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
        if isinstance(error, UnidentifiedImageError):
            return "it is not an image in a supported format"
        if isinstance(error, OSError) and "://" in name:
            return "URLs are not fetched; download the image first"
        if isinstance(error, FileNotFoundError) and "*" in name:
            return "no image or video matches this pattern"
        return describe_error(error)

    caught_types = (*_DECODER_ERRORS, Image.DecompressionBombError)
    return translate_errors(
        ImageError, f"Cannot read {name}", *caught_types, describe=describe_cause
    )


@contextmanager
def _open_file(source: ImageFileLike) -> Iterator[IO[bytes]]:
    """A seekable file, also for a pipe."""
    if not isinstance(source, str | os.PathLike):
        yield io.BytesIO(source)
        return
    path = Path(source)
    with path.open("rb") as file:
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise ValueError(f"{path.suffix} files are not supported; export it as JPEG or PNG")
        yield file if file.seekable() else io.BytesIO(file.read())


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    file.seek(0)
    header = file.read(32)
    if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header:
        try:
            import_extra("pillow_heif", "heif").register_heif_opener()
        except DeixisError as error:  # only this file fails
            raise ValueError(error) from error
        return Image.open(file, formats=["HEIF"])
    return Image.open(file, formats=_FORMATS)


def _decode_file(file: IO[bytes]) -> Image.Image:
    image = _open_image(file)
    has_16_bit_color = _has_16_bit_color(image)
    try:
        oriented = _load_oriented(image)
    except OSError:
        file.seek(0)
        if image.format not in ("JPEG", "MPO") or not (repaired := append_end_marker(file.read())):
            raise
        return _load_oriented(_open_image(io.BytesIO(repaired)))
    if image.format == "TIFF":  # the copy has no lazily read tags, which need the open file
        oriented = oriented.convert("RGB") if _has_extra_band(image) else oriented.copy()
    # Pillow retains only the high bytes, which are nearly zero for 12-bit values.
    if has_16_bit_color and np.asarray(oriented)[..., :3].max() < 64:
        return _merge_low_bytes(oriented, file)
    return oriented


def _get_orientation(image: Image.Image) -> int:
    try:
        # The base method reads only the header; the PNG plugin's override decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DECODER_ERRORS:  # viewers ignore malformed EXIF
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _load_oriented(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, never serializes EXIF, which fails on mistyped tags."""
    # Read before `load`, to agree with `probe_image`. The TIFF plugin transposes in `load`.
    orientation = 1 if image.format == "TIFF" else _get_orientation(image)
    image.load()
    if orientation == 1:
        return image
    oriented = image.transpose(_TRANSPOSITIONS[orientation])
    retained_keys = image.info.keys() & {"icc_profile", "transparency"}
    oriented.info = {key: image.info[key] for key in retained_keys}
    return oriented


def _has_extra_band(image: Image.Image) -> bool:
    """Whether a TIFF's undeclared fourth band is data, such as near infrared, and not a mask."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or image.mode != "RGBA":
        return False
    if TiffImagePlugin.EXTRASAMPLES in image.tag_v2:
        return False
    histogram = image.getchannel("A").histogram()
    return not histogram[255] or histogram[0] + histogram[255] < sum(histogram) / 2


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    return image.mode in ("RGB", "RGBA") and any(
        _get_raw_mode(tile).startswith(("RGB;16", "RGBA;16", "RGBX;16")) for tile in image.tile
    )


def _merge_low_bytes(high_bytes: Image.Image, file: IO[bytes]) -> Image.Image:
    """Decode again in the opposite byte order: Pillow has no 16-bit color mode."""
    opposite_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    image = _open_image(file)
    for index, tile in enumerate(image.tile):
        mode = _get_raw_mode(tile)[:-1] + opposite_order[_get_raw_mode(tile)[-1]]
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[index] = tile._replace(args=args)
    low_bytes = np.asarray(_load_oriented(image))[..., : len(high_bytes.mode)]
    values = np.asarray(high_bytes).astype(np.uint16) << 8 | low_bytes
    merged = convert_array(values, channels_last=True)
    merged.info["icc_profile"] = image.info.get("icc_profile")
    return merged
