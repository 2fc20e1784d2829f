"""Reading and writing video one frame at a time, with PyAV."""

from deixis.media.video.containers import VIDEO_SUFFIXES, is_video
from deixis.media.video.live import LiveVideo, VideoLike, is_live_source, open_video
from deixis.media.video.reader import Frame, FrameSource, Video, check_stride
from deixis.media.video.writer import VideoWriter, is_drawn_video

__all__ = [
    "VIDEO_SUFFIXES",
    "Frame",
    "FrameSource",
    "LiveVideo",
    "Video",
    "VideoLike",
    "VideoWriter",
    "check_stride",
    "is_drawn_video",
    "is_live_source",
    "is_video",
    "open_video",
]
