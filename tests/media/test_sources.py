import os

import pytest
from PIL import Image

from deixis.core.errors import ImageError
from deixis.media.image_writer import DrawingWriter
from deixis.media.images import read_image
from deixis.media.provenance import CONTACT_SHEET_TAG, save_tagged_image
from deixis.media.sources import find_images, stream_media
from deixis.media.video import VideoWriter
from tests.media.videos import encode_video

IMAGE = Image.new("RGB", (32, 32))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)  # noqa: PTH103, PTH120
        IMAGE.save(name, "PNG")


def list_media(source):
    return sorted(stream_media(source, lambda _: False))


def test_find_images_sorts_and_excludes_hidden_files(tmp_path):
    create_files("b.JPG", "a/c.png", "._b.jpg", ".git/d.png", "notes.txt", "out/e.jpg", "[x].png")
    names = [str(tmp_path / name) for name in ("[x].png", "b.JPG", "a/c.png")]
    assert find_images([tmp_path], skip=tmp_path / "out") == names
    assert find_images([names[0], tmp_path / "a" / "*", "gone.jpg"]) == [*names[::2], "gone.jpg"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ImageError, match="no images in"):
        find_images([tmp_path / "empty"])


def test_linked_directories_are_visited_once(tmp_path):
    create_files("photos/real/a.png", "other/b.png", "unrelated.png")
    links = {"day2": "../other", "day3": "../other", "alias": "real", "up": "..", "loop": "."}
    for name, target in links.items():
        (tmp_path / "photos" / name).symlink_to(target)
    expected = ["photos/day2/b.png", "photos/real/a.png"]
    assert list_media("photos") == find_images(["photos"]) == expected


def test_patterns_and_lists_expand_directories(tmp_path):
    create_files("day1/a.png", "day2/nested/b.png")
    (tmp_path / "list.txt").write_text("day1\nday2/**/*.png\n")
    for source in ("day*", "**", "list.txt"):
        assert list_media(source) == ["day1/a.png", "day2/nested/b.png"]


def test_videos_and_images_are_listed_by_content(tmp_path):
    create_files("in/a.png", "in/download", "in/a.png.bak")
    encode_video("in/dashcam.ts", [IMAGE] * 3)
    (tmp_path / "in/module.ts").write_text("export {};")
    expected = ["in/a.png", "in/dashcam.ts", "in/download"]
    assert list_media("in") == find_images(["in"], or_videos=True) == expected
    assert find_images(["in"]) == expected[::2]


def test_unusable_sources_are_yielded_and_their_errors_name_the_cause(tmp_path):
    create_files("in/pair.JPG", "in/pair.CR2", "in/single.nef")
    (tmp_path / "in/unmounted").symlink_to("/no/such/directory")
    (tmp_path / "empty").mkdir()
    causes = {
        "in/single.nef": ".nef files are not supported",
        "in/unmounted": "No such file",
        "typo/*.png": "matches this pattern",
        "empty/*": "matches this pattern",
    }
    paths = [path for source in ("in", "typo/*.png", "empty") for path in list_media(source)]
    assert paths == ["in/pair.JPG", *causes]
    for path, cause in causes.items():
        with pytest.raises(ImageError, match=cause):
            read_image(path)


def test_drawings_are_sources_only_if_named(tmp_path):
    create_files("photos/a.png")
    drawing = DrawingWriter(tmp_path / "photos", ["photos/a.png"]).add("photos/a.png", IMAGE)
    for suffix in ("jpg", "png", "webp"):
        save_tagged_image(IMAGE, tmp_path / f"photos/sheet.{suffix}", CONTACT_SHEET_TAG)
    with VideoWriter(tmp_path / "photos/drawn.mp4", 25) as writer:
        writer.add(IMAGE, 0)
    assert list_media("photos") == list_media("photos/*") == ["photos/a.png"]
    assert list_media(drawing) == [str(drawing)]
