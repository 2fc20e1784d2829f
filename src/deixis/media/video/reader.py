"""Decoding of video files to frames as a player displays them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deixis.core.errors import DeixisError, ImageError, import_extra, translate_errors
from deixis.media.video.containers import (
    DEMUXERS,
    identify_container,
    read_declared_size,
    read_header,
)

DEFAULT_FRAME_RATE = 25
# FFmpeg's thread pools outlive a file until garbage collection, and deadlock a forked process.
THREAD_COUNT = 1
_MAX_PIXELS = 8192 * 8192
_DEMUXERS_WITH_DURATION = ("mov", "matroska", "avi", "asf", "flv", "mxf")  # others estimate it
# By the signs of a display matrix's upper left 2×2 values.
_TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# H.273 matrix coefficients. swscale rejects those from 8 on, except BT.2020.
_BT709, _UNSPECIFIED, _YCGCO, _BT2020 = 1, 2, 8, 9
_YCGCO_TO_RGB = np.array([[1, 1, 1], [-1, 1, -1], [1, 0, -1]], np.float32)
_FULL_RANGE = 2


@dataclass(frozen=True, slots=True)
class Frame:
    index: int  # among all frames of the source, from 0
    time: float  # seconds after the first frame
    image: Image.Image  # as a player displays it
    dropped_count: int = 0  # frames of a live source that were skipped so far, to keep up


def check_stride(stride: int) -> int:
    if not (isinstance(stride, Integral) and stride >= 1):
        raise DeixisError(f"stride must be an integer >= 1, got {stride!r}")
    return int(stride)


class FrameSource:
    """Yields every `stride`-th frame. An ImageError follows the frames that precede its cause."""

    path: str  # the name in results and messages
    stride: int
    rate: float  # yielded frames per second
    duration = 0.0  # seconds; 0 if it is unknown
    allows_prefetch = False  # whether reading ahead of the consumer adds no latency

    def read_frames(self) -> Iterator[Frame]:
        raise NotImplementedError

    def get_progress(self, time: float) -> float:
        """The fraction of the video that precedes `time`."""
        return min(1, time / self.duration) if self.duration > 0 else 0


class Video(FrameSource):
    """A video file."""

    allows_prefetch = True

    def __init__(self, path: str | os.PathLike[str], stride: int = 1) -> None:
        self.path, self.stride = os.fspath(path), check_stride(stride)
        with self._open_stream() as stream:
            self.rate = get_frame_rate(stream) / self.stride
            self.duration = (stream.container.duration or 0) / 1e6

    def read_frames(self, start: int = 0) -> Iterator[Frame]:
        """Frames before `start` are decoded too, since seeking does not count frames."""
        with self._open_stream() as stream:
            index, time, transposition = -1, 0.0, None
            extent = _PacketExtent(stream)
            decoded = decode_packets(extent.demux_video())
            for index, (time, frame) in enumerate(assign_times(decoded, get_frame_rate(stream))):
                transposition = transposition if index else get_transposition(frame)
                if index >= start and index % self.stride == 0:
                    image = convert_frame(frame, stream.sample_aspect_ratio, transposition)
                    yield Frame(index, time, image)
            if extent.ends_early(self.duration) or self._lacks_declared_bytes():
                declared = f" of {self.duration:.1f}" if self.duration > time else ""
                raise ValueError(f"it is truncated, at {time:.1f}{declared} seconds")
            if index < 0:
                raise ValueError("it has no decodable frames")

    def _lacks_declared_bytes(self) -> bool:
        path = Path(self.path)
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return read_declared_size(file) > path.stat().st_size

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        with (
            translate_errors(ImageError, f"Cannot read {self.path}", ValueError),
            open_container(self.path) as container,
        ):
            yield select_stream(container)


class _PacketExtent:
    """Where the packets of all streams end: audio may outlast the video."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._video_packet_count = 0
        self._end_time = self._max_gap = 0.0

    def demux_video(self) -> Iterator[Any]:
        for packet in self._stream.container.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                end_time = float((timestamp + (packet.duration or 0)) * packet.time_base)
                self._max_gap = max(self._max_gap, end_time - (self._end_time or end_time))
                self._end_time = max(self._end_time, end_time)
            if packet.stream.index == self._stream.index:
                self._video_packet_count += packet.size > 0
                yield packet

    def ends_early(self, duration: float) -> bool:
        """For files that have their declared size, such as an interrupted preallocated download."""
        return (
            self._stream.container.format.name.partition(",")[0] in _DEMUXERS_WITH_DURATION
            and not 0 < self._stream.frames <= self._video_packet_count
            and self._end_time + max(1, 2 * self._max_gap) < duration
        )


@contextmanager
def open_container(path: str | Path) -> Iterator[Any]:
    """Raises OSError or ValueError."""
    try:
        av = import_extra("av", "video")
    except DeixisError as error:  # only this file fails
        raise ValueError(error) from error
    Path(path).open("rb").close()  # for the system's message on a missing file
    demuxer = identify_container(read_header(path))
    cause = "it is damaged, or not a video in a supported format"
    try:
        with av.open(
            f"file:{Path(path).absolute()}",  # never a URL
            format=demuxer if demuxer in DEMUXERS else None,
            container_options={"format_whitelist": ",".join(DEMUXERS)},
        ) as container:
            cause = "it is damaged or truncated"
            yield container
    except av.FFmpegError as error:
        raise ValueError(cause) from error


def select_stream(container: Any) -> Any:
    if not container.streams.video:
        raise ValueError("it has no video stream")
    stream = container.streams.best("video")
    if stream.codec_context is None:
        raise ValueError("its video codec is not supported")
    stream.codec_context.options = {"max_pixels": str(_MAX_PIXELS)}
    stream.codec_context.thread_count = THREAD_COUNT
    return stream


def decode_packets(packets: Iterable[Any]) -> Iterator[Any]:
    """A recording or a connection may start between keyframes, with packets that do not decode."""
    av, has_frames = import_extra("av", "video"), False
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if has_frames:
                raise
        else:
            has_frames = has_frames or bool(frames)
            yield from frames


def get_frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)


def assign_times(frames: Iterable[Any], frame_rate: float) -> Iterator[tuple[float, Any]]:
    """Pair frames with increasing times from 0, also where timestamps are absent or decrease."""
    first_timestamp, time = None, -1 / frame_rate
    for frame in frames:
        first_timestamp = frame.time if first_timestamp is None else first_timestamp
        elapsed = -np.inf if frame.time is None else frame.time - first_timestamp
        time = elapsed if elapsed > time + 1e-5 else time + 1 / frame_rate
        yield round(time, 6), frame


def get_transposition(frame: Any) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
    signs = np.round(corner / max(1, np.abs(corner).max())).astype(int)
    return _TRANSPOSITIONS.get(tuple(signs.tolist()))


def convert_frame(
    frame: Any, sample_aspect_ratio: Any, transposition: Image.Transpose | None
) -> Image.Image:
    width = max(1, round(frame.width * (sample_aspect_ratio or 1)))
    if width * frame.height > _MAX_PIXELS:
        raise ValueError(f"a frame is larger than the limit of {_MAX_PIXELS:,} pixels")
    if frame.colorspace == _YCGCO:
        pixels = _convert_ycgco(frame, width)
    else:
        if frame.colorspace > _BT2020:  # the nearest supported matrix
            frame.colorspace = _BT709 if frame.color_primaries == _BT709 else _BT2020
        pixels = frame.reformat(width, frame.height, "rgb24", threads=THREAD_COUNT).to_ndarray()
    image = Image.fromarray(pixels)
    return image if transposition is None else image.transpose(transposition)


def _convert_ycgco(frame: Any, width: int) -> Any:
    frame.colorspace = _UNSPECIFIED
    planes = frame.reformat(width, frame.height, "yuv444p", threads=THREAD_COUNT).to_ndarray()
    is_full_range = frame.color_range == _FULL_RANGE
    values = planes.transpose(1, 2, 0) - np.array([0 if is_full_range else 16, 128, 128])
    pixels = values @ _YCGCO_TO_RGB * (1 if is_full_range else 255 / 219)  # [H, W, 3]
    return pixels.round().clip(0, 255).astype(np.uint8)
