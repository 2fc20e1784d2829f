import csv
import io
import json
import os
import threading

import pytest

from tests import tiny

SCENE = tiny.PHOTO.with_name("scene.jpg")
MODEL = ("-m", "grounding-dino-scenes")


def test_csv_matches_json_and_labels_stay_text(cli):
    arguments = ("detect", SCENE, *MODEL, "--phrases", '1+1, "x"=green cube', "-l", "-cube")
    expected = json.loads(cli(*arguments, "--json").out)["detections"]
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--csv").out)))
    assert {row["label"] for row in rows} <= {"'-cube", '1+1, "x"'}
    assert [row["label"].removeprefix("'") for row in rows] == [x["label"] for x in expected] != []
    assert float(rows[0]["x2"]) == pytest.approx(expected[0]["box"][2], abs=0.01)


def test_formula_label_is_escaped_in_csv(cli, tmp_path):
    (tmp_path / "labels.json").write_text('{"=1+1": "green cube"}')
    assert ",'=1+1," in cli("detect", SCENE, *MODEL, "-l", tmp_path / "labels.json", "--csv").out


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("command", [("detect", "-l"), ("ground",)])
def test_piped_image_is_detected_and_drawn(cli, tmp_path, command):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[SCENE.read_bytes()], daemon=True).start()
    output = ("--json", "-o", tmp_path / "drawn")
    result = json.loads(cli(command[0], pipe, *command[1:], "green cube", *MODEL, *output).out)
    assert result["image"] == str(pipe) and result["detections"]
    assert (tmp_path / "drawn/pipe.jpg").exists()


def test_explain_accepts_the_label_forms_of_detect(cli, tmp_path):
    (tmp_path / "data.yaml").write_text("names: [green cube]")
    labels = ("-l", tmp_path / "data.yaml", "--phrases", "ball=blue sphere", "-x", "red cube")
    expected = json.loads(cli("detect", SCENE, *MODEL, *labels, "--json").out)["detections"]
    result = json.loads(cli("explain", SCENE, *MODEL, *labels, "--json", "-o", tmp_path).out)
    assert [x["label"] for x in result["detections"]] == [x["label"] for x in expected] != []
