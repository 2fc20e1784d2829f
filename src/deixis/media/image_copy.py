"""Copies of source images whose stored pixels have the orientation of their labels."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from deixis.core.atomic_write import copy_file
from deixis.core.errors import ImageError
from deixis.media.images import probe_image, read_oriented_image

_ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "TIFF": {"compression": "tiff_adobe_deflate"},
}


def copy_image(source: Path | bytes, target: Path, link: bool = False) -> bool:
    """Create `target`, which must not exist. Returns whether the image was re-encoded.

    Labels refer to the EXIF-oriented image, and many training tools ignore EXIF. So an image with
    an orientation tag is transposed and re-encoded in its own format, even if `link` is set.
    Any other file is linked, reflinked or copied unchanged. Raises OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    content = None
    with suppress(ImageError):  # an undecodable file is copied unchanged
        info = probe_image(source)
        if info.orientation != 1:
            content = _encode_oriented(source, info.format)
    if content or isinstance(source, bytes):
        with target.open("xb") as file:
            file.write(content or source)  # type: ignore[arg-type]
    elif not (link and _create_link(source, target)):
        copy_file(source, target)
    return content is not None


def _create_link(source: Path, target: Path) -> bool:
    resolved_source = source.resolve(strict=True)
    try:
        target.symlink_to(resolved_source)
    except OSError:  # Windows and FAT may not support links
        return False
    return True


def _encode_oriented(source: Path | bytes, format: str | None) -> bytes:
    format = "JPEG" if format == "MPO" else format or "PNG"
    image, file = read_oriented_image(source), io.BytesIO()
    image.save(
        file,
        format,
        icc_profile=image.info.get("icc_profile"),
        exif=b"" if format == "TIFF" else _serialize_exif(source),
        **_ENCODER_OPTIONS.get(format, {}),
    )
    return file.getvalue()


def _serialize_exif(source: Path | bytes) -> bytes:
    """The source's EXIF without the orientation; empty if it cannot be serialized."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with suppress(Exception), Image.open(file) as image:  # mistyped tags raise many error types
        exif = image.getexif()
        exif.pop(ExifTags.Base.Orientation, None)
        content = exif.tobytes()
        return content if len(content) < 65_000 else b""  # the limit of a JPEG segment
    return b""
