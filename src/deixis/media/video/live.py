"""Cameras, network streams and iterables of frames."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral
from time import monotonic
from typing import Any

from deixis.core.errors import DeixisError, ImageError, describe_error, import_extra
from deixis.media.images import IMAGE_SUFFIXES, ImageLike, read_image
from deixis.media.video.containers import DEMUXERS
from deixis.media.video.reader import (
    DEFAULT_FRAME_RATE,
    Frame,
    FrameSource,
    Video,
    assign_times,
    check_stride,
    convert_frame,
    decode_packets,
    get_frame_rate,
    get_transposition,
    select_stream,
)

type VideoLike = (
    str | os.PathLike[str] | int | FrameSource | Iterable[ImageLike | tuple[ImageLike, float]]
)

_STREAM_URL = re.compile(r"(?i)(rtsps?|https?)://")
_STREAM_OPTIONS = {
    "format_whitelist": ",".join([*DEMUXERS, "rtsp", "mpjpeg"]),
    "protocol_whitelist": "http,https,tcp,tls",
    "analyzeduration": "500000",  # microseconds; the default delays the first frame by 5 s
}
_RECONNECT_DELAY = 0.5  # seconds


def is_live_source(source: object) -> bool:
    """Whether `source` is a camera index, also as text, or the URL of a stream."""
    if not isinstance(source, str):
        return isinstance(source, Integral)
    if _STREAM_URL.match(source):
        return not source.partition("?")[0].lower().endswith(tuple(IMAGE_SUFFIXES))
    return source.isdecimal() and not os.path.lexists(source)


def open_video(source: VideoLike, stride: int = 1) -> FrameSource:
    if isinstance(source, FrameSource):
        if stride != 1:
            raise DeixisError(f"stride must be passed to {type(source).__name__}, got {stride!r}")
        return source
    if is_live_source(source):
        return LiveVideo(source, stride)  # type: ignore[arg-type]
    if isinstance(source, str | os.PathLike):
        return Video(source, stride)
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        return FrameIterable(source, stride)
    raise DeixisError(
        "video must be a path, a camera index, a stream URL or an iterable of frames, "
        f"got {type(source).__name__}"
    )


class FrameIterable(FrameSource):
    """Images, or (image, seconds) pairs. An item is requested only when its result is."""

    def __init__(self, items: Iterable[Any], stride: int = 1) -> None:
        self.path, self.stride, self._items = "frames", check_stride(stride), items
        self.rate = DEFAULT_FRAME_RATE / self.stride

    def read_frames(self) -> Iterator[Frame]:
        for index, item in islice(enumerate(self._items), 0, None, self.stride):
            image, time = item if isinstance(item, tuple) else (item, index / DEFAULT_FRAME_RATE)
            yield Frame(index, time, read_image(image))


class LiveVideo(FrameSource):
    """A camera or a stream. A thread decodes it, and `frames` yields the newest frame, once.

    A connection that is silent for `timeout` seconds is reopened. After `reconnect_timeout`
    seconds without a frame, `frames` raises an ImageError.
    """

    def __init__(
        self,
        source: int | str,
        stride: int = 1,
        *,
        timeout: float = 5,
        reconnect_timeout: float = 60,
    ) -> None:
        if not (timeout > 0 and reconnect_timeout >= 0):
            raise DeixisError(
                "timeout must be > 0 and reconnect_timeout >= 0, "
                f"got {timeout!r} and {reconnect_timeout!r}"
            )
        self.stride = check_stride(stride)
        self.rate = DEFAULT_FRAME_RATE / self.stride
        self._av, self._source = import_extra("av", "video"), str(source)
        self._timeout, self._reconnect_timeout = timeout, reconnect_timeout
        self._is_camera = not _STREAM_URL.match(self._source)
        # Passwords and tokens stay out of results and messages.
        redacted_url = re.sub(r"(?<=://).*@|\?[^@]*$", "", self._source)
        self.path = f"camera {source}" if self._is_camera else redacted_url

    def read_frames(self) -> Iterator[Frame]:
        buffer, dropped_count, next_index = _FrameBuffer(), 0, 0
        thread = threading.Thread(target=self._run_reader, args=[buffer], daemon=True)
        thread.start()
        try:
            while item := buffer.take():
                index, time, *conversion_arguments = item
                dropped_count += (index - next_index) // self.stride
                next_index = index + self.stride
                yield Frame(index, time, convert_frame(*conversion_arguments), dropped_count)
        except (OSError, ValueError, self._av.FFmpegError) as error:
            # FFmpeg's error contains the full URL, so it is not chained.
            raise ImageError(f"Cannot read {self.path}: {describe_error(error)}") from None
        finally:
            buffer.close()
            thread.join(1)

    def _run_reader(self, buffer: "_FrameBuffer") -> None:
        try:
            for index, (is_file, *item) in enumerate(self._decode_with_reconnection(buffer)):
                if index % self.stride == 0:
                    buffer.put((index, *item), blocking=is_file)
                if buffer.is_closed.is_set():
                    break
        except Exception as error:
            buffer.error = error
        finally:
            buffer.close()

    def _decode_with_reconnection(self, buffer: "_FrameBuffer") -> Iterator[tuple[Any, ...]]:
        time, last_arrival = 0.0, None
        while True:
            cause, is_file = "it ended without a frame", False
            try:
                with self._open_container() as container:
                    stream, is_file = select_stream(container), (container.size or 0) > 0
                    frames = decode_packets(container.demux(stream))
                    timed_frames = assign_times(frames, get_frame_rate(stream))
                    for position, (elapsed, frame) in enumerate(timed_frames):
                        arrival = monotonic()
                        if position == 0:
                            start_time = time + arrival - (last_arrival or arrival)
                            first_arrival, transposition = arrival, get_transposition(frame)
                        if container.format.name == "mpjpeg":  # it has no timestamps
                            elapsed = arrival - first_arrival
                        time, last_arrival = round(start_time + elapsed, 6), arrival
                        yield is_file, time, frame, stream.sample_aspect_ratio, transposition
            except self._av.ExitError:
                cause = f"it sent no data for {self._timeout:g} seconds"
            except (OSError, ValueError, self._av.FFmpegError) as error:
                cause = describe_error(error)
            else:
                if is_file and last_arrival:
                    return
            if is_file or last_arrival is None:  # a wrong URL or index is reported at once
                raise ValueError(cause)
            if monotonic() - last_arrival > self._reconnect_timeout:
                raise ValueError(f"no reconnection in {self._reconnect_timeout:g} s: {cause}")
            if buffer.is_closed.wait(_RECONNECT_DELAY):
                return

    def _open_container(self) -> Any:
        if not self._is_camera:
            scheme = self._source.partition(":")[0].lower()
            options = _STREAM_OPTIONS | ({"rtsp_transport": "tcp"} if "rtsp" in scheme else {})
            options |= {"tls_verify": "1"} if scheme.endswith("s") else {}
            return self._av.open(self._source, container_options=options, timeout=self._timeout)
        name, demuxer, options = {
            "darwin": (f"{self._source}:none", "avfoundation", {"framerate": "30"}),
            "win32": (self._source, "vfwcap", {}),
        }.get(sys.platform, (f"/dev/video{self._source}", "v4l2", {}))
        return self._av.open(name, format=demuxer, container_options=options, timeout=self._timeout)


class _FrameBuffer:
    """Passes one item between two threads. A new item replaces one that was not taken."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.is_closed = threading.Event()
        self._condition = threading.Condition()
        self._item: tuple[Any, ...] | None = None

    def put(self, item: tuple[Any, ...], blocking: bool) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: not (blocking and self._item) or self.is_closed.is_set()
            )
            self._item = item
            self._condition.notify_all()

    def take(self) -> tuple[Any, ...] | None:
        """Wait for an item. After the last one, raises the producer's error or returns None."""
        with self._condition:
            self._condition.wait_for(lambda: self._item or self.is_closed.is_set())
            item, self._item = self._item, None
            self._condition.notify_all()
        if item is None and self.error:
            raise self.error
        return item

    def close(self) -> None:
        with self._condition:
            self.is_closed.set()
            self._condition.notify_all()
