import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import deixis
from deixis.checkpoints.catalogue import CATALOGUE
from deixis.core.errors import ImageError
from deixis.core.masks import Rle
from tests import tiny


@pytest.fixture(scope="module")
def save_tiny_model(tmp_path_factory):
    def save(name):
        directory = tmp_path_factory.getbasetemp() / f"tiny-{name}"
        if not directory.exists():
            tiny.model(name).save(directory)
        return directory

    return save


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["a/1.jpg", "a/1.png", "b/1.jpg", "b/2.jpg"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.photo(seed=seed).save(tmp_path / "in" / name)
    return tmp_path / "in"


@pytest.mark.parametrize("arguments", [["--help"], ["detect", "--help"], ["models"]])
def test_help_needs_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "deixis", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "detect" in result.stdout and " torch" not in result.stderr


def test_models(cli):
    assert all(name in cli("models").out for name in CATALOGUE)
    assert len(json.loads(cli("models", "--json").out)) == len(CATALOGUE)


def test_real_weights_on_a_real_photo(cli):
    result = json.loads(cli("detect", tiny.PHOTO, "--json").out)
    assert list(result) == ["image", "width", "height", "detections"]
    assert (result["image"], result["width"], result["height"]) == (str(tiny.PHOTO), 600, 400)
    assert [x["label"] for x in result["detections"]] == ["cup", "dining table", "spoon"]
    assert result["detections"][0]["box"] == pytest.approx([172, 18, 410, 286], abs=3)


def test_real_weights_under_an_exif_rotation(tmp_path):
    model, upright, exif = deixis.load("detr-r50"), Image.open(tiny.PHOTO), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    tiny.assert_same(*model.detect_each([tmp_path / "a.png", upright], size=320))


def test_unreadable_files_are_reported_and_skipped(cli, save_tiny_model, photos):
    (photos / "a/1.png").write_bytes((photos / "a/1.png").read_bytes()[:300])
    result = cli("detect", photos, photos / "gone.jpg", "-m", save_tiny_model("detr"), "--json")
    assert result.code == 3 and len(result.out.splitlines()) == 3
    assert "1.png: image file is truncated" in result.err and "gone.jpg: No such" in result.err


def test_detect_each_is_lazy_and_skips_on_request(photos, caplog):
    model, taken = tiny.model("detr"), []
    paths = [photos / "a/1.jpg", photos / "gone.jpg", photos / "b/1.jpg"]
    stream = model.detect_each(taken.append(path) or path for path in paths)
    assert next(stream).source == str(paths[0]) and taken == paths[:1]
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        next(stream)
    kept = model.detect_each(paths, on_error="skip", batch_size=4)
    assert [detections.source for detections in kept] == list(map(str, paths[::2]))
    assert "gone.jpg" in caplog.text and len(list(model.detect_each(photos))) == 4


def test_drawing_paths_are_unique(cli, save_tiny_model, photos):
    for _ in range(2):  # its own drawings are neither inputs nor in the way
        assert cli("detect", photos, "-m", save_tiny_model("detr"), "-o", photos / "out").code == 0
        names = sorted(str(x.relative_to(photos / "out")) for x in photos.glob("out/**/*.jpg"))
        assert names == ["a/1.jpg", "a/1.png.jpg", "b/1.jpg", "b/2.jpg"]


def test_drawings_never_replace_a_photo(cli, save_tiny_model, photos):
    before = (photos / "b/1.jpg").read_bytes()
    for source in ("b/1.jpg", "a/1.jpg"):
        result = cli("detect", photos / source, "-m", save_tiny_model("detr"), "-o", photos / "b")
        assert result.code == 1 and "would be overwritten" in result.err
    assert (photos / "b/1.jpg").read_bytes() == before


@pytest.mark.parametrize(
    "label", ["[red]x[/red]", "<b>x</b>", ":cat:", "../x", "=1+1", "a\x1b[2Jb"]
)
def test_labels_stay_text(cli, save_tiny_model, label):
    result = cli("detect", tiny.PHOTO, "-m", save_tiny_model("mdetr-clevr"), "-l", label)
    shown = label.replace("\x1b", r"\x1b")
    assert f'Labels: "{shown}"' in result.err and f" {shown} " in result.out


def test_labels_and_thresholds_from_files(cli, save_tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny.PHOTO, "cat")
    (tmp_path / "labels.txt").write_text("dog\nSt. Bernard\n")
    (tmp_path / "t.json").write_text('{"cat": 1, "dog": 1, "St. Bernard": 0}')
    arguments = ("-l", "cat", "-l", "labels.txt", "--threshold", "t.json", "--json")
    result = cli("detect", "cat", "-m", save_tiny_model("mdetr-clevr"), *arguments)
    assert 'Labels: "cat", "dog", "St. Bernard"' in result.err
    assert {x["label"] for x in json.loads(result.out)["detections"]} == {"St. Bernard"}


def test_labels_choose_the_open_vocabulary_default(cli, monkeypatch):
    asked = []
    stand_in = lambda name, *_, **__: asked.append(name) or tiny.model("grounding-dino")  # noqa: E731
    monkeypatch.setattr("deixis.predict.loading.load", stand_in)
    assert cli("detect", tiny.PHOTO, "-l", "cat").code == 0 and asked == ["llmdet-tiny"]


def test_panoptic_masks_in_json(cli, save_tiny_model):
    arguments = (
        "-m",
        save_tiny_model("detr-dc5-panoptic"),
        "--panoptic",
        "--threshold",
        0,
        "--json",
    )
    rows = json.loads(cli("detect", tiny.PHOTO, *arguments).out)["detections"]
    masks = [Rle(*x["mask"]["size"], np.array(x["mask"]["counts"])).decode() for x in rows]
    assert (np.sum(masks, axis=0) == 1).all() and all("is_thing" in x for x in rows)


@pytest.mark.parametrize("command", ["ground", "refer", "ask"])
def test_sentence_commands(cli, save_tiny_model, command, tmp_path):
    arguments = (command, tiny.PHOTO, "Is the Cup red?", "-m", save_tiny_model("mdetr-clevr"))
    result = json.loads(cli(*arguments, "--json", "-o", tmp_path).out)
    first = result["detections"][0]
    assert first["label"] == " ".join(result["caption"][a:b] for a, b in first["spans"])
    assert ("answer" in result) == (command == "ask")
    assert Image.open(tmp_path / "coffee.jpg").height > 400  # with the sentence below it
    assert first["label"] in cli(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", "gone.jpg"], "gone.jpg: No such file"),
        (["detect", tiny.PHOTO, "-l", "gone.txt"], "gone.txt: No such file"),
        (["detect", tiny.PHOTO, "--threshold", "0,4"], "neither a number"),
        (["detect", tiny.PHOTO, "-l", "unicorn", "-m", "detr-r50"], "llmdet-tiny"),
        (["ask", tiny.PHOTO, "what?", "-m", "detr-r50"], "cannot answer questions"),
    ],
)
def test_invalid_arguments_print_error(cli, arguments, message):
    result = cli(*arguments)
    assert result.code == 1 and message in result.err and not result.out
