"""Detection on the frames of a video or a live source."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.media.drawing import draw_detections
from deixis.media.video import Frame, FrameSource, Video
from deixis.predict.pipeline import DetectionPipeline, ViewDetections
from deixis.predict.tracking import Tracker


@dataclass(frozen=True, eq=False, slots=True)
class TrackedFrame:
    index: int  # among all frames of the source, from 0
    time: float  # seconds after the first frame
    image: Image.Image  # as a player displays it
    detections: Detections
    dropped_count: int = 0  # frames of a live source that were skipped so far, to keep up

    def draw(self) -> Image.Image:
        return draw_detections(self.image, self.detections)

    def to_dict(self) -> dict[str, Any]:
        values = self.detections.to_dict()
        header = {"image": values["image"], "frame": self.index, "time": self.time}
        return header | ({"dropped": self.dropped_count} if self.dropped_count else {}) | values


def detect_frame_views(
    pipeline: DetectionPipeline, video: Video, start: int = 0
) -> Iterator[tuple[Frame, ViewDetections]]:
    return _run_pipeline(pipeline, video.read_frames(start), video.path)


def detect_video(
    pipeline: DetectionPipeline, video: FrameSource, track: bool
) -> Iterator[TrackedFrame]:
    tracker = Tracker() if track else None
    # The pipeline batches and prefetches its input, which would delay a live source's results.
    groups = (
        [video.read_frames()]
        if video.allows_prefetch
        else ([frame] for frame in video.read_frames())
    )
    for frames in groups:
        for frame, views in _run_pipeline(pipeline, frames, video.path):
            detections = replace(pipeline.postprocess_views(views), source=video.path)
            if tracker:
                detections = tracker.update(detections, frame.time, frame.image)
            yield TrackedFrame(
                frame.index, frame.time, frame.image, detections, frame.dropped_count
            )


def _run_pipeline(
    pipeline: DetectionPipeline, frames: Iterable[Frame], source_name: str
) -> Iterator[tuple[Frame, ViewDetections]]:
    pending_frames: deque[Frame] = deque()
    read_errors: list[ImageError] = []

    def generate_images() -> Iterator[Image.Image]:
        try:
            for frame in frames:
                pending_frames.append(frame)
                yield frame.image
        except ImageError as error:  # the prefetched frames are processed first
            read_errors.append(error)

    def raise_error(error: ImageError) -> None:
        raise ImageError(f"In {source_name}: {error}") from error

    for views in pipeline.detect_views(generate_images(), raise_error):
        yield pending_frames.popleft(), views
    if read_errors:
        raise read_errors[0]
