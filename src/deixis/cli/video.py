"""The video part of `deixis detect`."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.cli.terminal import escape_text, stderr_console

if TYPE_CHECKING:
    from deixis.predict.pipeline import DetectionPipeline
    from deixis.predict.video import TrackedFrame

Show = Annotated[
    bool, typer.Option("--show", help="Serve a live preview of each video on 127.0.0.1.")
]


def process_video(
    pipeline: "DetectionPipeline",
    source: str,
    *,
    stride: int,
    track: bool,
    output_path: Path | None,
    show: bool,
    on_frame: "Callable[[TrackedFrame, float], None]",
) -> None:
    """`on_frame` receives each result and the fraction of the video that is complete.

    For a live source, `output_path` is a directory, and Ctrl-C ends the recording normally.
    """
    from deixis.media.video import VideoWriter, is_live_source, open_video
    from deixis.media.video.preview import PreviewServer
    from deixis.predict.video import detect_video

    video, is_live = open_video(source, stride), is_live_source(source)
    if output_path and is_live:  # a recording cannot be repeated, so it never replaces another
        output_path /= f"live-{datetime.now():%Y%m%d-%H%M%S-%f}.mp4"
    dropped_count = 0
    with ExitStack() as stack:
        writer = output_path and stack.enter_context(VideoWriter(output_path, video.rate))
        preview = stack.enter_context(PreviewServer()) if show else None
        if preview:
            stderr_console.print(f"Preview: {preview.url}", style="bold")  # also with --quiet
        try:
            for frame in detect_video(pipeline, video, track):
                dropped_count = frame.dropped_count
                on_frame(frame, video.get_progress(frame.time))
                drawing = frame.draw() if writer or preview else frame.image
                if writer:
                    writer.add(drawing, frame.time)
                if preview:
                    preview.publish_image(drawing)
        except KeyboardInterrupt:
            if not is_live:
                raise
    if dropped_count:
        warning = f"Dropped {dropped_count:,} frames to keep up with {escape_text(video.path)}."
        stderr_console.print(warning, style="yellow")
    if output_path and output_path.exists():
        stderr_console.print(f"Saved {escape_text(output_path)}")
