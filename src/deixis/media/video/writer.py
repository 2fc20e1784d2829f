"""Encoding of drawn frames."""

from contextlib import AbstractContextManager, ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from PIL import Image

from deixis.core.atomic_write import write_atomically
from deixis.core.errors import DeixisError, ImageError, import_extra, translate_errors
from deixis.media.video.reader import THREAD_COUNT, open_container

_TIME_BASE = Fraction(1, 90_000)
_PROVENANCE_COMMENT = "Drawn by deixis"
_BT601 = 6


class VideoWriter:
    """H.264 in MP4, which every browser plays. The file appears once it is complete."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path = path
        self._av, self._frame_rate = import_extra("av", "video"), rate
        self._resources = ExitStack()
        self._stream: Any = None
        self._last_pts = -1

    def add(self, image: Image.Image, time: float) -> None:
        with self._translate_errors():
            self._stream = self._stream or self._create_stream(*image.size)
            frame, codec = self._av.VideoFrame.from_image(image), self._stream.codec_context
            frame = frame.reformat(codec.width, codec.height, "yuv420p", threads=THREAD_COUNT)
            frame.pts = self._last_pts = max(self._last_pts + 1, round(time / _TIME_BASE))
            frame.time_base = _TIME_BASE
            self._stream.container.mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        """After an error of the source, the frames before it are still saved."""
        if error is not None and not isinstance(error, ImageError):
            with suppress(OSError, self._av.FFmpegError):
                self._resources.__exit__(error_type, error, traceback)
        elif self._stream:
            with self._translate_errors(), self._resources:
                self._stream.container.mux(self._stream.encode(None))

    def _create_stream(self, width: int, height: int) -> Any:
        temporary_path = self._resources.enter_context(write_atomically(self.path))
        container = self._resources.enter_context(
            self._av.open(
                f"file:{temporary_path.absolute()}", "w", "mp4", {"movflags": "+faststart"}
            )
        )
        container.metadata["comment"] = _PROVENANCE_COMMENT
        rate = max(Fraction(self._frame_rate).limit_denominator(1001), Fraction(1, 1001))
        stream = container.add_stream("h264", rate, {"preset": "veryfast", "crf": "20"})
        codec = stream.codec_context
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.thread_count = "yuv420p", THREAD_COUNT
        codec.time_base, codec.colorspace = _TIME_BASE, _BT601
        return stream

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_errors(DeixisError, f"Cannot write {self.path}", self._av.FFmpegError)


def is_drawn_video(path: str | Path) -> bool:
    """Whether `VideoWriter` created the file."""
    with suppress(OSError, ValueError), open_container(path) as container:
        return bool(container.metadata.get("comment") == _PROVENANCE_COMMENT)
    return False
