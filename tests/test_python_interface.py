import pickle
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import deixis
from deixis.training.keywords import TrainingSettings
from deixis.training.recipe import Recipe
from tests import tiny

ROOT = Path(__file__).parents[1]
# Other libraries are skipped, and deixis is read for its signatures only, to save time.
MYPY_CONFIG = f"""
[mypy]
mypy_path = {ROOT / "src"}
follow_imports = skip
ignore_missing_imports = true
check_untyped_defs = true
[mypy-deixis.*,numpy.*,PIL.*]
follow_imports = silent
ignore_errors = true
"""
MISSPELLINGS = 'import deixis\ndeixis.laod("a")\ndeixis.train("a", "b", "c", epocs=1)\n'


def test_version_matches_the_command_line(cli):
    assert cli("--version").out == f"deixis {deixis.__version__}\n"


def test_training_keywords_match_the_recipe():
    assert set(TrainingSettings.__annotations__) == {field.name for field in fields(Recipe)}


def test_load_accepts_a_model():
    model = tiny.model("detr")
    assert deixis.load(model) is model
    converted = deixis.load(model, precision="bfloat16")
    assert (converted.precision, converted.classes) == ("bfloat16", model.classes)


def test_train_accepts_a_model_without_modifying_it(tmp_path):
    model = tiny.model("detr")
    tensors = {name: x.clone() for name, x in model.checkpoint.tensors.items()}
    dataset = ROOT / "tests/training/format-1/data"
    run = deixis.train(dataset, model, tmp_path, steps=1, size=32, tuning="full", on_note=len)
    assert deixis.load(tmp_path).classes == deixis.load(run.model).classes
    assert all(x.equal(model.checkpoint.tensors[name]) for name, x in tensors.items())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("model", lambda _: deixis.load(None)),
        ("model", lambda path: deixis.export(5, path, format="hub")),
        ("output", lambda _: deixis.export("mdetr-scenes", None)),
        ("output", lambda path: deixis.train(path, "detr", None)),
        ("sources", lambda path: deixis.label(5, "cat", path)),
        ("sources", lambda path: deixis.label([None], "cat", path)),
        ("directory", lambda _: deixis.scenes(None)),
        ("count", lambda path: deixis.scenes(path, "5")),
        ("seed", lambda path: deixis.scenes(path, 1, None)),
        ("path", lambda _: deixis.open_dataset(None)),
        ("dataset", lambda _: deixis.check(5)),
        ("images", lambda _: list(tiny.model("detr").detect_each(5))),
        ("threshold", lambda _: tiny.model("detr").detect(tiny.photo(), threshold=[1])),
    ],
)
def test_wrong_argument_is_named(name, call, tmp_path):
    with pytest.raises(deixis.DeixisError, match=rf"(?i)\b{name}\b"):
        call(tmp_path)


def test_mypy_accepts_the_manual_and_rejects_misspellings(tmp_path):
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        if blocks:  # a page's blocks share their variables
            name = re.sub(r"\W", "_", f"{page.parent.name}_{page.stem}")
            (tmp_path / f"page_{name}.py").write_text("import deixis\n" + "".join(blocks), "utf-8")
    (tmp_path / "misspelt.py").write_text(MISSPELLINGS)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in result.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 2, result.stdout + result.stderr
    assert '"laod"' in errors[0] and '"epocs"' in errors[1]


def test_unpickled_model_gives_the_same_detections():
    model = deixis.load("grounding-dino-scenes")
    models = (model, pickle.loads(pickle.dumps(model)))
    expected, actual = (x.detect(ROOT / "examples/scene.jpg", "cube").to_dict() for x in models)
    assert expected["detections"] and actual == expected
