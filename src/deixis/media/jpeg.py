"""Distinguishes a JPEG that lacks only its end-of-image marker from a truncated one."""

import io
import re

from PIL import Image

_END_MARKER = b"\xff\xd9"
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_START_OF_SCAN = b"\xff\xda"
# Arbitrary entropy-coded data, with each restart marker that a decoder could expect next.
_FILLER = b"".join(
    bytes(range(165, 0, -7)) * 64 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)
)


def append_end_marker(content: bytes) -> bytes | None:
    """`content` with the marker, or None if pixel data is missing too.

    libjpeg pads missing data without an error. The data is complete if all scans are present and
    the pixels do not depend on the bytes that follow it.
    """
    content = content.removesuffix(b"\xff")
    repaired = content + _END_MARKER
    try:
        image = Image.open(io.BytesIO(repaired), formats=["JPEG"])
        padded = Image.open(io.BytesIO(content + _FILLER + _END_MARKER), formats=["JPEG"])
        has_all_scans = _count_final_coefficients(content) >= 64 * len(image.getbands())
        return repaired if has_all_scans and image.tobytes() == padded.tobytes() else None
    except (OSError, ValueError, IndexError):
        return None


def _count_final_coefficients(content: bytes) -> int:
    """The DCT coefficients of a block, over all components, that scans code at full precision."""
    coefficient_count, offset = 0, 2
    while marker := _SEGMENT_MARKER.search(content, offset):
        start = marker.end()
        offset = start + int.from_bytes(content[start : start + 2])
        if marker[0] == _START_OF_SCAN:
            first, last, approximation = content[offset - 3 : offset]
            if approximation & 0x0F == 0:
                coefficient_count += content[start + 2] * (last - first + 1)
    return coefficient_count
