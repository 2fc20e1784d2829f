import av
import numpy as np
import pytest
from PIL import Image

from deixis.core.errors import DeixisError, ImageError
from deixis.media.video import Video, VideoWriter, is_drawn_video, is_video
from tests.media.videos import create_noise_images, encode_video

IMAGES = create_noise_images(20)
CONTAINERS_WITH_LENGTH = [
    ("mp4", "h264", {"movflags": "+faststart"}),
    ("mp4", "h264", {"movflags": "frag_keyframe+empty_moov"}),
    ("matroska", "h264", None),
    ("webm", "libvpx", None),
    ("avi", "mpeg4", None),
    ("asf", "wmv2", None),
    ("flv", "h264", None),
    ("mxf", "mpeg2video", None),
]
OTHER_CONTAINERS = [("mpegts", "h264", None), ("mpeg", "mpeg2video", None), ("h264", "h264", None)]


def count_frames(path):
    return sum(1 for _ in Video(path).read_frames())


@pytest.mark.parametrize(("format", "codec", "options"), CONTAINERS_WITH_LENGTH + OTHER_CONTAINERS)
def test_video_is_identified_by_content(format, codec, options, tmp_path):
    path = encode_video(tmp_path / "clip", IMAGES, format, codec, options=options)
    for name in ("clip", "clip.ts", "clip.avi", "clip.jpg", "clip.dat"):
        path = path.rename(tmp_path / name)
        assert is_video(path) and count_frames(path) == len(IMAGES)


def test_transport_stream_may_start_between_keyframes(tmp_path):
    content = encode_video(tmp_path / "clip.ts", IMAGES[:10]).read_bytes()
    (tmp_path / "clip.ts").write_bytes(content[len(content) // 2 + 50 :] + content)
    assert is_video(tmp_path / "clip.ts") and count_frames(tmp_path / "clip.ts") >= 10


def test_images_and_text_are_not_videos(tmp_path):
    IMAGES[0].save(tmp_path / "photo.mp4", "JPEG")
    IMAGES[0].save(tmp_path / "photo.avif")
    (tmp_path / "module.ts").write_text("export const free = 1;\n" * 100)
    (tmp_path / "repeated.ts").write_text("G" * 2000)
    assert not any(map(is_video, tmp_path.iterdir()))


@pytest.mark.parametrize(("format", "codec", "options"), CONTAINERS_WITH_LENGTH)
def test_truncation_is_reported_after_the_intact_frames(format, codec, options, tmp_path):
    path = encode_video(tmp_path / "clip", IMAGES, format, codec, options=options)
    content = path.read_bytes()
    for fraction in (0.6, 0.75, 0.9):
        path.write_bytes(content[: int(len(content) * fraction)])
        frames = []
        with pytest.raises(ImageError, match=r"clip: .*truncated"):
            frames.extend(Video(path).read_frames())
        assert frames


def test_zero_filled_download_is_reported(tmp_path):
    path = encode_video(tmp_path / "clip.mkv", IMAGES * 5)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 3].ljust(len(content), b"\0"))
    with pytest.raises(ImageError, match="truncated"):
        count_frames(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".flv"])
def test_intact_video_is_not_reported(suffix, tmp_path):
    path = tmp_path / f"clip{suffix}"
    assert count_frames(encode_video(path, IMAGES, audio_seconds=5)) == len(IMAGES)
    assert count_frames(encode_video(path, IMAGES[:3], ticks=[250, 500, 1000])) == 3
    path.write_bytes(path.read_bytes() + b"\x7f\xff\xff\xfftrailer of a camera")
    assert count_frames(path) == 3


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ("bt470bg", (195, 60, 20)),
        ("bt709", (208, 71, 16)),
        ("bt2020nc", (201, 63, 15)),
        ("bt2020c", (201, 63, 15)),
        ("ICtCp", (201, 63, 15)),
        ("YCgCo", (214, 54, 70)),
    ],
)
def test_color_matrix_tag_is_applied(matrix, expected, tmp_path):
    planes = np.repeat(np.uint8([100, 90, 190]), [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
    with av.open(tmp_path / "clip.mkv", "w") as container:
        options = {"x264-params": f"colormatrix={matrix}"}
        stream = container.add_stream("libx264", 10, options, width=64, height=64)
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode()
        )
    (frame,) = Video(tmp_path / "clip.mkv").read_frames()
    assert frame.image.getpixel((9, 9)) == pytest.approx(expected, abs=3)


def test_writer_discards_output_on_error(tmp_path):
    with pytest.raises(RuntimeError), VideoWriter(tmp_path / "out.mp4", 25) as writer:
        writer.add(IMAGES[0], 0)
        raise RuntimeError
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(DeixisError, match="Cannot write"):
        VideoWriter(tmp_path / "file" / "out.mp4", 25).add(IMAGES[0], 0)


def test_writer_preserves_times_and_frames_before_a_source_error(tmp_path):
    with pytest.raises(ImageError), VideoWriter(tmp_path / "out.mp4", 25) as writer:
        for time, size in [(0, (64, 48)), (0.1, (64, 48)), (1.5, (128, 96))]:
            writer.add(Image.new("RGB", size), time)
        raise ImageError
    assert [frame.time for frame in Video(tmp_path / "out.mp4").read_frames()] == [0, 0.1, 1.5]
    assert list(tmp_path.iterdir()) == [tmp_path / "out.mp4"]
    assert is_drawn_video(tmp_path / "out.mp4")
