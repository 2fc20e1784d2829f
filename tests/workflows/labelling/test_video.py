import json

import av
import numpy as np
import pytest
from PIL import Image

import deixis
from deixis.core.errors import ImageError
from deixis.media.video import Video, is_drawn_video
from tests import tiny
from tests.workflows.labelling.fakes import (
    draw_patches,
    get_moving_patches,
    read_tree,
    write_video,
)

Transpose = Image.Transpose


def group_tracks_by_label(records):
    tracks = {}
    for box in (box for record in records for box in record["detections"]):
        tracks.setdefault(box["label"], set()).add(box["track_id"])
    return tracks


@pytest.mark.parametrize(
    ("display", "stored"),
    [
        (None, None),
        ((90, False), Transpose.ROTATE_270),
        ((-90, False), Transpose.ROTATE_90),
        ((180, False), Transpose.ROTATE_180),
        ((0, True), Transpose.FLIP_LEFT_RIGHT),
        ((90, True), Transpose.TRANSVERSE),
    ],
)
def test_rotated_video_gives_oriented_boxes_and_stable_ids(patch_model, tmp_path, display, stored):
    images = [draw_patches(get_moving_patches(index)) for index in range(24)]
    images = [x if stored is None else x.transpose(stored) for x in images]
    frames = list(
        patch_model.detect_video(write_video(tmp_path / "a.mp4", images, display=display))
    )
    for frame in frames:
        expected = np.array(sorted(box for _, box in get_moving_patches(frame.index)))
        assert np.abs(np.array(sorted(frame.detections.boxes.tolist())) - expected).sum() <= 4
    assert [frame.index for frame in frames] == list(range(24))
    assert group_tracks_by_label(x.to_dict() for x in frames) == {"red": {1}, "blue": {2}}


def test_stride_preserves_ids_and_timestamps(patch_model, tmp_path):
    images = [draw_patches(get_moving_patches(index)) for index in range(24)]
    ticks = [5 + index + 3 * (index > 10) for index in range(24)]  # a late start, and a gap
    frames = list(
        patch_model.detect_video(write_video(tmp_path / "a.mkv", images, 10, ticks), stride=5)
    )
    assert [(x.index, x.time) for x in frames] == [(0, 0), (5, 0.5), (10, 1), (15, 1.8), (20, 2.3)]
    assert group_tracks_by_label(x.to_dict() for x in frames) == {"red": {1}, "blue": {2}}


def test_sample_aspect_ratio_is_applied(tmp_path):
    path = write_video(tmp_path / "a.mp4", [draw_patches(size=(64, 96))] * 2, aspect=2)
    assert next(Video(path).read_frames()).image.size == (128, 96)


def test_frame_and_image_give_equal_detections(tmp_path):
    model, path = tiny.model("detr"), write_video(tmp_path / "a.mp4", [tiny.photo()] * 2)
    first, second = model.detect_video(path, threshold=0)
    tiny.assert_same(first.detections, model.detect(first.image, threshold=0))
    assert {*first.detections.columns["track_id"]} == {*second.detections.columns["track_id"]}


def test_detect_prints_records_and_draws_a_video_for_browsers(patch_cli, clip, tmp_path):
    for _ in range(2):  # it replaces its own drawing
        result = patch_cli("detect", clip.parent, "--stride", 2, "--json", "-o", tmp_path / "out")
        assert result.code == 0
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [(x["frame"], x["time"]) for x in records] == [(i, i / 10) for i in range(0, 24, 2)]
    assert list(records[0]) == ["image", "frame", "time", "width", "height", "detections"]
    (data,) = read_tree(tmp_path / "out").values()
    assert data.index(b"moov") < data.index(b"mdat")  # it starts before it has loaded
    with av.open(str(tmp_path / "out/clip.mp4")) as drawn:
        frames = list(drawn.decode(video=0))
        coder = drawn.streams.video[0].codec_context
        assert (coder.name, frames[0].format.name) == ("h264", "yuv420p")
        assert drawn.duration / 1e6 == pytest.approx(2.4, abs=0.11)
    assert [frame.time for frame in frames] == pytest.approx([x["time"] for x in records])
    assert frames[3].to_ndarray(format="rgb24")[..., 1].max() > 100  # the source has no green
    assert "frame 4 at 0.40 s" in patch_cli("detect", clip, "--no-track").out


def test_drawn_video_never_overwrites_source(patch_cli, clip):
    before = clip.read_bytes()
    assert "would be overwritten" in patch_cli("detect", clip, "-o", clip.parent).err
    assert clip.read_bytes() == before


def test_label_writes_frames_tracks_and_drawn_video(patch_model, clip, tmp_path):
    draw_patches().save(clip.with_name("clip_000004.jpg"))  # the name that a frame would get
    result = deixis.label(clip.parent, None, tmp_path / "out", model=patch_model, stride=2)
    dataset = deixis.open_dataset(tmp_path / "out")
    assert result.images == len({x.name for x in dataset}) == 13 and not dataset.problems
    assert result.counts == {"red": 9, "green": 0, "blue": 8}
    for sample in dataset:
        detections = patch_model.detect(sample.image)
        assert np.abs(np.sort(detections.boxes, 0) - np.sort(sample.detections.boxes, 0)).sum() <= 8
    lines = (tmp_path / "out/videos/clip.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert group_tracks_by_label(records) == {"red": {1}, "blue": {2}}
    assert (records[2]["image"], records[2]["time"]) == ("images/clip_000004.jpg", 0.4)
    coco = json.loads((tmp_path / "out/annotations.json").read_text())
    assert {(x["category_id"], x["track_id"]) for x in coco["annotations"]} == {(1, 1), (3, 2)}
    assert len(list(Video(tmp_path / "out/videos/clip.mp4").read_frames())) == 12


def test_truncated_video_yields_decodable_frames(patch_model, tmp_path):
    images = [tiny.photo(128, 96, seed) for seed in range(40)]
    path = write_video(tmp_path / "a.mp4", images, options={"movflags": "+faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(ImageError, match=r"a\.mp4.*truncated"):
        frames.extend(patch_model.detect_video(path, track=False))
    result = deixis.label(path, None, tmp_path / "out", model=patch_model)
    assert 10 < len(frames) == result.images < 30 and result.skipped == 1


@pytest.mark.parametrize("text", ["", "not a video", "ffconcat version 1.0\nfile clip.mp4\n"])
def test_invalid_video_is_reported_and_others_processed(patch_cli, clip, text):
    clip.with_name("bad.mp4").write_text(text)
    result = patch_cli("detect", clip.parent, "--json")
    assert result.code == 3 and "bad.mp4: it is damaged, or not a video" in result.err
    assert len(result.out.splitlines()) == 24


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_latin1_metadata_is_accepted(tmp_path, suffix):
    path = write_video(
        tmp_path / f"a{suffix}", [draw_patches()] * 3, tags={"comment": "Cafe au lait"}
    )
    assert b"Cafe au lait" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe au lait", "Café au lait".encode("latin-1")))
    assert len(list(Video(path).read_frames())) == 3 and not is_drawn_video(path)
