import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import deixis
from deixis.cli.main import app
from tests import tiny
from tests.media.videos import create_noise_images, encode_video


def test_version_and_short_help_options(cli):
    assert re.fullmatch(r"deixis \d+\.\d+\S*\n", cli("--version").out)
    assert cli("-h").out == cli("--help").out
    assert "--ratios" in cli("convert", "-h").out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("argument", ["--version", "models"])
def test_stdout_write_error_is_one_line(argument):
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-m", "deixis", argument]
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"Error: .*No space left on device\n", result.stderr)


DETECT = ("detect", "-m", "grounding-dino-scenes", "--json")
SCENE = Path(__file__).parents[2] / "examples" / "scene.jpg"


@pytest.fixture
def set_stdin(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_every_command_has_json_and_quiet_options():
    for name, command in typer.main.get_command(app).commands.items():
        assert {"--json", "--quiet"} <= {x for option in command.params for x in option.opts}, name


def test_scenes_prints_json(cli, tmp_path):
    result = json.loads(cli("scenes", tmp_path / "out", "--count", 1, "--json").out)
    assert result["count"] == 1 and Path(result["datasets"]["detect"]).exists()


def test_quiet_keeps_results_and_errors_only(cli, tmp_path):
    quiet, verbose = (cli(*DETECT, SCENE, "-l", "cube", "-o", tmp_path, *x) for x in (["-q"], []))
    assert quiet.out == verbose.out and not quiet.err and "Saved" in verbose.err
    assert cli(*DETECT, "missing.jpg", "-l", "cube", "--quiet").err.startswith("Error: ")


def test_exit_status_separates_partial_from_total_failure(cli):
    sources = [[SCENE], ["a.jpg", SCENE], ["a.jpg", "b.jpg"], ["a.jpg"], []]
    assert [cli(*DETECT, "-l", "cube", *x).code for x in sources] == [0, 3, 1, 1, 2]


@pytest.mark.parametrize(
    "arguments",
    [["--model=detr-r50"], ["--size", 64, "--size", 96], ["--nms", "--nms", 0.5], ["-o", "-"]],
)
def test_repeated_option_and_stdout_path_are_usage_errors(cli, arguments):
    result = cli(*DETECT, SCENE, *arguments)
    assert result.code == 2 and not result.out
    assert re.search("given 2 times|expected a path", result.err)


def test_stdin_provides_image_paths_or_labels(cli, set_stdin, tmp_path):
    expected = json.loads(cli(*DETECT, SCENE, "-l", "cube", "-l", "sphere").out)
    assert expected["detections"]
    set_stdin(SCENE.read_bytes())
    result = cli(*DETECT, "-", "-l", "cube, sphere", "-o", tmp_path)
    assert json.loads(result.out) == expected | {"image": "-"}
    assert (tmp_path / "stdin.jpg").is_file()
    set_stdin(f"\ufeff{SCENE}\r\n\r\n".encode())
    assert json.loads(cli(*DETECT, "-", "-l", "cube, sphere").out) == expected
    set_stdin(b"cube\nsphere\n")
    assert json.loads(cli(*DETECT, SCENE, "-l", "-").out) == expected
    set_stdin(SCENE.read_bytes())
    assert json.loads(cli("ground", "-", "a cube", *DETECT[1:]).out)["image"] == "-"


def test_stdin_provides_a_video(cli, set_stdin, tmp_path):
    encode_video(tmp_path / "a.mp4", create_noise_images(2))
    set_stdin((tmp_path / "a.mp4").read_bytes())
    rows = map(json.loads, cli(*DETECT, "-", "-l", "cube").out.splitlines())
    assert [(row["image"], row["frame"]) for row in rows] == [("-", 0), ("-", 1)]


def test_label_output_is_scored_from_stdin(cli, set_stdin, tmp_path):
    set_stdin(f"{SCENE}\n".encode())
    assert cli("label", "-", *DETECT[1:], "-l", "cube", "-o", tmp_path).code == 0
    set_stdin(cli(*DETECT, SCENE, "-l", "cube").out.encode())
    result = cli("evaluate", tmp_path, "--predictions", "-")
    assert result.code == 0 and re.search(r"AP50 +100\.0", result.out), result.err


def test_unusable_stdin_is_reported(cli, set_stdin, tmp_path):
    set_stdin(b"")
    assert "Standard input is empty" in cli(*DETECT, "-").err
    assert "read once" in cli(*DETECT, "-", "-l", "-").err
    set_stdin(SCENE.read_bytes())
    assert "list of paths" in cli("label", "-", "-o", tmp_path).err


def test_run_directory_resolves_to_its_model(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "state.pt").write_bytes(b"")
    with pytest.raises(deixis.DeixisError, match="not saved a model yet"):
        deixis.load(tmp_path)
    model = tiny.model("detr")
    model.save(tmp_path / "model")
    assert deixis.load(tmp_path).classes == model.classes
