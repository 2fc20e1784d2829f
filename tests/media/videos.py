"""Video files for tests."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def create_noise_images(count, size=(64, 48)):
    generator = np.random.default_rng(0)
    return [
        Image.fromarray(generator.integers(0, 256, (*size[::-1], 3), np.uint8))
        for _ in range(count)
    ]


def encode_video(
    target, images, format=None, codec="h264", *, ticks=None, audio_seconds=0, options=None
):
    """25 frames per second. `ticks` are the frames' timestamps, in frames."""
    with av.open(target, "w", format, options or {}) as container:
        stream = container.add_stream(codec, 25, width=images[0].width, height=images[0].height)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for image, tick in zip(images, ticks or range(len(images)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            samples = np.zeros((1, 8000 * audio_seconds), np.float32)
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux(audio.encode(frame) + audio.encode())
    return target
