"""Container signatures and declared lengths. This module needs no PyAV."""

import os
import re
import stat
import struct
from contextlib import suppress
from typing import BinaryIO

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".3gp", ".mxf"}
    | {".mpg", ".mpeg", ".mts", ".m2ts", ".vob", ".asf", ".dv", ".h264", ".h265", ".hevc"}
)
_HEADER_SIZE = 1024
# By FFmpeg's demuxer name. HEIF, AVIF, Canon's RAW and M4A share MP4's container.
_SIGNATURES = {
    "mov": rb"\0...(?:ftyp(?!he[iv]|m[is]f1|avi[fs]|crx |M4[AB] )|moov|mdat|wide|free|styp)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS.*\x80theora",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
    "mpeg": rb"\0\0\x01\xba",
    "h264": rb"\0?\0\0\x01[\x09\x27\x47\x67]",
    "hevc": rb"\0?\0\0\x01[\x40\x46]\x01",
    "ivf": rb"DKIF",
    "nut": rb"nut/multimedia",
    "yuv4mpegpipe": rb"YUV4MPEG2",
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a",
    # Packets of 188 or 192 bytes. A recording may start within one.
    "mpegts": rb".{0,191}?(?:(?:G..[\x10-\x3f].{184}){4}|(?:G..[\x10-\x3f].{188}){4})",
}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), value) for name, value in _SIGNATURES.items()),
    re.DOTALL,
)
# FFmpeg also reads playlists, which would open other files and URLs.
DEMUXERS = (*(name for name in _SIGNATURES if name != "image"), "dv")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_video(path: str | os.PathLike[str]) -> bool:
    """By the file's content; by its suffix if the content is unreadable or unrecognized."""
    if container := identify_container(read_header(path)):
        return container != "image"
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES  # noqa: PTH122


def read_header(path: str | os.PathLike[str]) -> bytes:
    """The first bytes of a regular file. Empty for a pipe, which reading would consume."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                return file.read(_HEADER_SIZE)
    return b""


def identify_container(header: bytes) -> str | None:
    """A name from `DEMUXERS`, "image", or None."""
    match = _SIGNATURE_PATTERN.match(header)
    return match.lastgroup if match else None


def read_declared_size(file: BinaryIO) -> int:
    """The minimum file size in bytes that the container declares; 0 if it declares none."""
    header = file.read(64 * 1024)
    with suppress(struct.error, ValueError, IndexError, OverflowError):
        match identify_container(header[:_HEADER_SIZE]):
            case "mov":
                return _find_last_box_end(file)
            case "avi":
                return _find_last_riff_end(file)
            case "matroska":
                header_size, offset = _parse_ebml_size(header, 4)
                segment_size, offset = _parse_ebml_size(header, offset + header_size + 4)
                return offset + segment_size
            case "asf":
                offset = header.index(_ASF_FILE_PROPERTIES)
                size, flags = struct.unpack_from("<Q40xI", header, offset + 40)
                return 0 if flags & 1 else size  # bit 0: a broadcast, whose size is invalid
            case "flv":
                offset = header.index(b"\0\x08filesize\0", 0, _HEADER_SIZE)
                return int(struct.unpack_from(">d", header, offset + 11)[0])
            case "mxf":  # the offset of the footer partition
                offset = 17 + (header[16] & 0x7F if header[16] & 0x80 else 0)
                return struct.unpack_from(">24xQ", header, offset)[0]
    return 0


def _find_last_box_end(file: BinaryIO) -> int:
    """Cameras append trailers that are not boxes, so only media boxes count."""
    offset = end = 0
    while len(header := _read_at(file, offset, 16)) == 16 and header[4:8].isalnum():
        size, name, large_size = struct.unpack(">I4sQ", header)
        size = large_size if size == 1 else size
        if size < 8:  # 0: the box extends to the end of the file
            break
        offset += size
        end = offset if name in (b"mdat", b"moof", b"moov") else end
    return end


def _find_last_riff_end(file: BinaryIO) -> int:
    offset = 0
    while (header := _read_at(file, offset, 8)).startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size in (0, 0xFFFFFFFF):  # written to a pipe
            break
        offset += 8 + size
    return offset


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(min(offset, file.seek(0, os.SEEK_END)))
    return file.read(size)


def _parse_ebml_size(content: bytes, offset: int) -> tuple[int, int]:
    """The variable-length size at `offset` (0 if it is unknown), and the offset after it."""
    length = 9 - content[offset].bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(content[offset : offset + length]) & mask
    return 0 if size == mask else size, offset + length
