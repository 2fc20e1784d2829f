"""A dataset directory belongs to its user: a later run only adds."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

import deixis
from deixis.workflows.labelling import label_files
from tests import tiny
from tests.workflows.labelling.editing import (
    INDEX_FILES,
    LABEL_FILES,
    edit_dataset,
    read_samples,
)
from tests.workflows.labelling.fakes import (
    COLOURS,
    draw_patches,
    read_tree,
    save_patches,
    write_video,
)

FORMATS = [*INDEX_FILES, *LABEL_FILES]


def save_photo(path, number):
    """All three colours, at a position that depends on `number`."""
    boxes = [(40 * i + 4, 4 * number, 40 * i + 36, 4 * number + 32) for i in range(3)]
    return save_patches(path, zip(COLOURS, boxes, strict=True))


@pytest.fixture
def label(patch_model, tmp_path, monkeypatch):
    """Labels three photos in the working directory into `out`."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for number in range(3):
        save_photo(Path(f"photos/{number}.png"), number)

    def run_label(format="coco", sources="photos", **options):
        return deixis.label(sources, COLOURS, "out", format, model=patch_model, **options)

    return run_label


def read_labels(stem):
    return sorted(read_samples("out")[stem].detections.labels)


def read_dataset_files():
    return {name: x for name, x in read_tree(Path("out")).items() if name != "review.html"}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("class_names", "renames", "expected"),
    [
        (["blue", "green", "red"], {}, ["blue", "green", "red"]),
        (["green", "blue"], {}, ["blue", "green"]),
        (["navy", "pink", "green"], {"red": "pink", "blue": "navy"}, ["green", "navy", "pink"]),
        (["green", "blue"], {"red": "blue"}, ["blue", "blue", "green"]),
        (["cone", "green", "blue"], {}, ["blue", "green"]),
    ],
    ids=["renumbered", "removed", "renamed", "merged", "replaced"],
)
def test_new_labels_follow_edited_classes(label, format, class_names, renames, expected):
    label(format)
    edit_dataset(Path("out"), format, class_names, lambda stem, name: renames.get(name, name))
    save_photo(Path("photos/new.png"), 5)
    result = label(format)
    assert read_labels("new") == read_labels("0") == expected
    assert result.counts == {name: 4 * expected.count(name) for name in class_names}
    assert ("red" in class_names) != any("class 'red'" in note for note in result.notes)


def test_voc_class_renamed_in_annotations_only(label):
    label("voc")
    for path in Path("out/Annotations").iterdir():
        path.write_text(path.read_text().replace(">red<", ">pink<"))
    save_photo(Path("photos/new.png"), 5)
    label("voc")
    assert read_labels("new") == ["blue", "green", "pink"]


def test_class_without_boxes_is_renamed_by_position(label):
    save_patches(Path("empty/a.png"))
    label("yolo", "empty")
    edit_dataset(Path("out"), "yolo", ["red", "lime", "blue"])
    label("yolo")
    assert read_labels("0") == ["blue", "lime", "red"]


def test_deleted_ids_are_not_reused_and_unknown_fields_survive(label):
    label()
    path = Path("out/annotations.json")
    document = json.loads(path.read_text()) | {"reviewer": "Zoë"}
    del document["images"][-1], document["annotations"][-3:]
    path.write_text(json.dumps(document, indent=4))
    save_photo(Path("photos/-first.png"), 5)
    assert label().images == 3
    updated = json.loads(path.read_text())
    assert [entry["id"] for entry in updated["images"]] == [1, 2, 4]
    assert [entry["id"] for entry in updated["annotations"]] == [1, 2, 3, 4, 5, 6, 10, 11, 12]
    assert updated["reviewer"] == "Zoë" and '\n    "images"' in path.read_text()


@pytest.mark.parametrize("format", [*INDEX_FILES, "yolo"])
def test_deleted_index_is_not_restored(label, format):
    label(format)
    path = Path("out", INDEX_FILES.get(format, "data.yaml"))
    path.rename("backup")
    save_photo(Path("photos/new.png"), 5)
    with pytest.raises(deixis.DeixisError, match=f"{path.name} is missing"):
        label(format)
    Path("backup").rename(path)
    assert label(format).images == 4


def test_invalid_index_is_reported_and_unchanged(label):
    label()
    Path("out/annotations.json").write_text('{"images": [')
    save_photo(Path("photos/new.png"), 5)
    before = read_dataset_files()
    with pytest.raises(deixis.DeixisError, match=r"annotations\.json: it is not valid JSON"):
        label()
    assert read_dataset_files() == before


def test_edit_during_merge_is_not_overwritten(label, monkeypatch):
    label()
    save_photo(Path("photos/new.png"), 5)
    merge_index = label_files.Coco.merge_index

    def merge_and_edit(*arguments):
        merge_index(*arguments)
        edit_dataset(Path("out"), "coco", COLOURS, removed=["0"])

    with monkeypatch.context() as patch, pytest.raises(deixis.DeixisError, match="changed while"):
        patch.setattr(label_files.Coco, "merge_index", merge_and_edit)
        label()
    label()
    assert sorted(read_samples("out")) == ["1", "2", "new"]


@pytest.mark.parametrize("format", FORMATS)
def test_review_page_shows_current_boxes(label, format):
    label(format)
    edit_dataset(Path("out"), format, COLOURS, lambda stem, name: None if stem == "0" else name)
    result = label(format)
    page = result.review.read_text()
    assert (result.empty, result.counts["red"], page.count("<rect")) == (1, 2, 6)
    assert page.count(", edited") == 1 and page.index("0.png") > page.index("2.png")


@pytest.mark.parametrize("format", FORMATS)
def test_own_image_directory_as_source(label, format):
    label(format)
    directory = read_samples("out")["0"].image.parent
    before = read_tree(directory)
    os.utime(directory / "0.png", (1, 1))
    before["new.png"] = save_photo(directory / "new.png", 5).read_bytes()
    assert (label(format, directory).new, label(format, "out").new) == (1, 0)
    assert read_tree(directory) == before and read_labels("new") == sorted(COLOURS)


@pytest.mark.parametrize("format", FORMATS)
def test_deleted_image_is_not_read_from_source_directory(label, format):
    label(format)
    read_samples("out")["0"].image.unlink()
    assert sorted(read_samples("out")) == ["1", "2"] and label(format).images == 2


def test_user_files_keep_their_names(label):
    label("yolo")
    save_patches(Path("out/images/mine.jpg"))
    Path("out/labels/orphan.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    before = read_dataset_files()
    for number, stem in enumerate(["mine", "orphan"], 5):
        save_photo(Path(f"photos/{stem}.png"), number)
    label("yolo")
    added = read_dataset_files().keys() - before.keys()
    assert len(added) == 4 and all("-" in name for name in added)


def test_output_inside_sources_and_second_source_directory(label, patch_model):
    for _ in range(2):
        assert deixis.label("photos/**/*", "red", "photos/out", model=patch_model).images == 3
    label()
    save_photo(Path("card/0.png"), 5)
    shutil.copy("photos/1.png", "photos/duplicate.png")
    assert (label(sources="card").new, label(sources=["card", "photos"]).images) == (1, 5)


def test_dataset_survives_sources_and_project_rename(label, tmp_path):
    label()
    before = read_dataset_files()
    shutil.rmtree("photos")
    (tmp_path / "project").rename(tmp_path / "renamed")
    assert read_dataset_files() == before and not deixis.open_dataset("out").problems


def test_links_are_repaired_and_later_copied(label):
    label(copy_images=False)
    before = read_dataset_files()
    Path("photos").rename("moved")
    assert label(sources="moved", copy_images=False).new == 0
    assert Path("out/images/0.png").is_symlink() and read_dataset_files() == before
    Path("moved/1.png").unlink()
    assert any("such as images/1.png" in note for note in label(sources="moved").notes)
    assert [path.name for path in Path("out/images").iterdir() if path.is_symlink()] == ["1.png"]


def test_deleted_frames_and_drawn_video_are_not_restored(label, clip):
    label(sources=clip, stride=8)
    for name in ("images/clip_000000.jpg", "videos/clip.mp4"):
        Path("out", name).unlink()
    before = read_dataset_files()
    result = label(sources=clip.rename(clip.with_name("renamed.mp4")), stride=8)
    assert (result.images, result.new) == (2, 0) and read_dataset_files() == before


def test_truncated_video_resumes_when_complete(label):
    frames = [tiny.photo(128, 96, seed) for seed in range(12)]
    path = write_video(Path("videos/a.mkv"), frames)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    first = label(sources=path, track=False, threshold=0.95)
    path.write_bytes(content)
    second = label(sources=path, track=False, threshold=0.95)
    assert first.skipped == 1 and first.images > 0
    assert (second.images, second.new, second.skipped) == (12, 12 - first.images, 0)


def test_job_keeps_its_thresholds_by_default(label):
    label(threshold=0.9)
    save_patches(Path("photos/dim.png"), [((200, 0, 0), (4, 4, 40, 40))])
    assert label().new == 1 and read_labels("dim") == []


def test_yolo_splits_are_disjoint_stable_and_keep_videos_together(label):
    def read_splits():
        return {x: Path(f"out/{x}.txt").read_text().split() for x in ("train", "val")}

    label("yolo")
    before = read_splits()
    for number in range(3, 12):
        frames = [draw_patches([("red", (8 * number, x, 8 * number + 24, 40))]) for x in range(3)]
        write_video(Path(f"photos/clip{number}.mp4"), frames)
    label("yolo")
    after, config = read_splits(), yaml.safe_load(Path("out/data.yaml").read_text())
    assert (config["train"], config["val"]) == ("train.txt", "val.txt")
    assert all(before[x] and after[x][: len(before[x])] == before[x] != after[x] for x in after)
    train, val = ({name.partition("_")[0] for name in names} for names in after.values())
    assert not train & val and len(after["train"] + after["val"]) == 30


def test_label_studio_config_gains_mask_tool(label):
    save_patches(Path("empty/a.png"))
    label("label-studio", "empty", masks=True)
    label("label-studio", masks=True)
    assert Path("out/label_config.xml").read_text().count("<BrushLabels") == 1


@pytest.mark.parametrize("format", FORMATS)
def test_finished_format_1_dataset_keeps_edits(label, patch_model, monkeypatch, format):
    """The archive has, for each format, what version 0.1.0 wrote for the three photos."""
    monkeypatch.setattr(patch_model, "digest", "patches", raising=False)
    with tarfile.open(Path(__file__).with_name("format-1-datasets.tar.xz")) as archive:
        archive.extractall("archive", filter="data")
    shutil.rmtree("photos")
    Path("archive/photos").rename("photos")
    Path("archive", format).rename("out")
    read_samples("out")["2"].image.unlink()
    edit_dataset(Path("out"), format, ["blue", "red"], removed=["2"])
    save_photo(Path("photos/-first.png"), 5)
    assert label(format).new == 1
    samples = read_samples("out")
    assert sorted(samples) == ["-first", "0", "1"]
    assert read_labels("0") == read_labels("-first") == ["blue", "red"]
    assert format in LABEL_FILES or samples["-first"].image_id == 4
