"""An EXIF tag on the images that deixis writes.

A later run may replace drawings and does not read them as sources. Splits keep frames together.
"""

from pathlib import Path

from PIL import ExifTags, Image

from deixis.core.atomic_write import write_atomically

DRAWING_TAG = "deixis"
CONTACT_SHEET_TAG = "deixis check"
VIDEO_FRAME_TAG = "deixis video frame"


def create_tagged_exif(tag: str) -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = tag
    return exif


def save_tagged_image(image: Image.Image, path: Path, tag: str, **options: int) -> None:
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, format=None, exif=create_tagged_exif(tag), **options)


def read_provenance_tag(path: str | Path) -> object:
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP")) as image:
            return image.getexif().get(ExifTags.Base.Software)
    except Exception:  # unreadable files and malformed EXIF raise many error types
        return None
