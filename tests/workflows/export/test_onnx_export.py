"""An export returns the same results as its model, through the same interface."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deixis
from deixis.core.errors import PromptError, TaskError
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from tests import tiny

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")

RUNTIMES = ("onnxruntime", "openvino")
NAMES = ("detr-dc5-panoptic", "dino", "grounding-dino", "mdetr-masks", "mdetr-clevr")
WORDS = "cat dog red big old new hot top low one two ten".split()  # noqa: SIM905
MANY_LABELS = tuple(f"{a} {b}" for a in WORDS for b in WORDS[:8])  # two prompts
PHOTO = tiny.photo()
load = cache(deixis.load)


def assert_same_raw(actual, expected, tolerance=2e-3):
    for field in fields(expected):
        a, b = getattr(actual, field.name), getattr(expected, field.name)
        if isinstance(b, dict):
            assert a.keys() == b.keys()
            a, b = (np.hstack([np.zeros((len(actual.boxes), 0)), *x.values()]) for x in (a, b))
        if b is None:
            assert a is None
        elif field.name != "selected_tokens":  # those at the border tie exactly
            np.testing.assert_allclose(a, b, atol=tolerance, err_msg=field.name, strict=True)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", NAMES)
def test_detections_and_raw_outputs_match(get_export, name, runtime):
    model, export = tiny.model(name), load(get_export(name), runtime=runtime)
    assert isinstance(export, deixis.Model)
    assert (export.tasks, export.classes, export.size) == (model.tasks, model.classes, model.size)
    labels = tiny.labels_for(model)
    photos = [tiny.photo(90, 140, seed) for seed in range(2)] + [PHOTO]
    pairs = zip(export.detect_each(photos, labels, 0, batch_size=2), photos, strict=True)
    for detections, photo in pairs:
        expected = model.detect(photo, labels, 0)
        tiny.assert_same(detections, expected)
        if "segment" in model.tasks:
            assert (detections.masks[0] == expected.masks[0]).mean() > 0.999
    pixels = np.random.default_rng(0).standard_normal((2, 3, 75, 58), np.float32)
    caption = labels and "a red car. a cat"
    assert_same_raw(export.raw(pixels, caption), model.raw(pixels, caption))


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-masks"])
@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(70, 150), st.integers(70, 150), st.integers(1, 250))
def test_raw_outputs_match_for_any_shape_and_prompt(get_export, name, batch, height, width, words):
    pixels = np.random.default_rng(words).standard_normal((batch, 3, height, width), np.float32)
    caption = " ".join((WORDS * 21)[:words])
    assert_same_raw(
        load(get_export(name)).raw(pixels, caption), tiny.model(name).raw(pixels, caption)
    )


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (7350, 150)])
@pytest.mark.parametrize("name", NAMES)
def test_fewer_tokens_than_queries(get_export, name, size):
    model, photo = tiny.model(name), tiny.photo(*size)
    arguments = photo, tiny.labels_for(model), 0, 16
    assert len(load(get_export(name)).detect(*arguments)) == len(model.detect(*arguments)) > 0


def test_grounding_answers_and_panoptic_match(get_export):
    for name in ("grounding-dino", "mdetr-masks", "mdetr-clevr"):
        model, export = tiny.model(name), load(get_export(name))
        arguments = PHOTO, "a man holds a blue cup", ["a man", "blue cup"], 0
        tiny.assert_same(export.ground(*arguments), model.ground(*arguments))
        tiny.assert_same(export.refer(PHOTO, "the cup", 0), model.refer(PHOTO, "the cup", 0))
    actual, reference = (x.ask(PHOTO, "how many cubes?") for x in (export, model))
    assert (actual.text, actual.confidence) == (
        reference.text,
        pytest.approx(reference.confidence, abs=1e-4),
    )
    name = "detr-dc5-panoptic"
    models = load(get_export(name)), tiny.model(name)
    tiny.assert_same(*(x.detect(PHOTO, None, 0, panoptic=True) for x in models))
    with pytest.raises(TaskError, match="exported graph"):
        export.explain(PHOTO, "cat")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_concurrent_calls_match_serial_calls(get_export, runtime):
    export, photos = (
        load(get_export("mdetr-masks"), runtime=runtime),
        [PHOTO, tiny.photo(80, 99)] * 3,
    )
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda photo: export.detect(photo, "cat", 0), photos))
    for detections, photo in zip(results, photos, strict=True):
        tiny.assert_same(detections, export.detect(photo, "cat", 0))


@pytest.mark.parametrize("name", NAMES)
def test_manifest_describes_standard_graphs(get_export, name):
    directory = get_export(name)
    graphs = json.loads((directory / "export.json").read_text())["graphs"]
    assert graphs.keys() == {path.name for path in directory.glob("*.onnx")}
    assert graphs["model.onnx"]["inputs"]["pixels"]["shape"] == ["batch", 3, "height", "width"]
    for file, description in graphs.items():
        model = onnx.load(directory / file)
        assert {node.domain for node in model.graph.node} == {""} and not model.functions
        assert [value.name for value in model.graph.input] == list(description["inputs"])
        assert [value.name for value in model.graph.output] == list(description["outputs"])


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("name", "labels"),
    [("mm-grounding-dino", MANY_LABELS), ("mdetr-gqa", ("cat", "Cat", "red car"))],
)
def test_embedded_labels_span_several_prompts(get_export, name, labels, runtime):
    export = load(get_export(name, labels), runtime=runtime)
    assert not (get_export(name, labels) / "text.onnx").exists()
    expected = tiny.model(name).detect(PHOTO, labels, 0)
    tiny.assert_same(export.detect(PHOTO, threshold=0), expected)
    reversed_result = export.detect(PHOTO, labels[:0:-1], 0)
    assert all(
        labels[:0:-1][i] == x
        for i, x in zip(reversed_result.label_ids, reversed_result.labels, strict=True)
    )
    best = expected.labels[0]
    filtered = export.detect(PHOTO, [best], 0)
    # Boxes that another label suppressed come back, so this is a superset.
    best_scores = expected.scores[np.array(expected.labels) == best]
    assert set(filtered.labels) == {best}
    assert np.abs(best_scores[:, None] - filtered.scores).min(1).max() < 1e-4
    with pytest.raises(PromptError, match="'zebra' is not embedded"):
        export.detect(PHOTO, ["zebra"])
    with pytest.raises(TaskError, match="embedded labels"):
        export.ground(PHOTO, "a cat")


def test_embedded_names_and_phrases(tmp_path):
    model, labels = tiny.model("grounding-dino"), {"猫": "cat", "dog": ["St. Bernard", "poodle"]}
    result = deixis.export(model, tmp_path, labels)
    assert list(result.files) == [
        "README.md",
        "detect.py",
        "export.json",
        "model.onnx",
        "tokenizer.json",
    ]
    assert result.files["model.onnx"] < model.checkpoint.tensors["text_encoder.words"].nbytes * 1.3
    export, expected = deixis.load(result), model.detect(PHOTO, labels, 0)
    assert export.labels == ["猫", "dog"]
    for requested in (
        None,
        labels,
        ["猫", "dog"],
        {"猫": "a Cat", "dog": ["St._Bernard", "the poodle"]},
    ):
        tiny.assert_same(export.detect(PHOTO, requested, 0), expected)
    with pytest.raises(PromptError, match="not embedded"):
        export.raw(np.zeros((1, 3, 32, 32)), "a zebra")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_fixed_size_export(get_export, runtime):
    name, photos = "detr-dc5-panoptic", [tiny.photo(300, 100), tiny.photo(60, 90)]
    directory, model = get_export(name, size="144x96"), tiny.model(name)
    for value in (*(graph := onnx.load(directory / "model.onnx").graph).input, *graph.output):
        assert all(axis.dim_value for axis in value.type.tensor_type.shape.dim)
    export = load(directory, runtime=runtime)
    tiny.assert_same(export.detect(PHOTO, None, 0), model.detect(PHOTO, None, 0))
    for detections, photo in zip(
        export.detect_each(photos, None, 0, batch_size=2), photos, strict=True
    ):
        raw = model.raw(
            normalize_pixels([preprocess_image(photo, (144, 96))], model.checkpoint.card)
        )
        exponentials = np.exp(raw.logits[0])
        scores = exponentials[:, :-1].max(1) / exponentials.sum(1)
        np.testing.assert_allclose(detections.scores, np.sort(scores)[::-1], atol=1e-4)
        assert detections.masks.shape[1:] == photo.size[::-1]
    with pytest.raises(deixis.DeixisError, match="144×96"):
        export.detect(PHOTO, size=200)
    with pytest.raises(deixis.DeixisError, match="144×96"):
        export.raw(np.zeros((1, 3, 32, 32)))


def assert_script_matches(directory, expected, image_path, *options):
    """Run detect.py in a process that can import neither deixis nor torch."""
    code = (
        "import runpy, sys; sys.modules.update(deixis=None, torch=None, tokenizers=None);"
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", code, directory / "detect.py", image_path, *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    labels, scores, boxes = zip(*map(json.loads, output.splitlines()), strict=True)
    assert sorted(labels) == sorted(expected.labels)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
    distances = np.abs(np.array(boxes)[:, None] - expected.boxes).max(2)
    assert (distances + (np.array(labels)[:, None] != expected.labels)).min(0).max() < 0.1


@pytest.mark.parametrize(
    ("name", "labels", "size"),
    [
        ("dino", None, None),
        ("mm-grounding-dino", MANY_LABELS, None),
        ("mdetr-gqa", ("cat", "Cat", "red car"), None),
        ("detr-dc5-panoptic", None, "144x96"),
    ],
)
def test_script_prints_the_detections_of_deixis(get_export, name, labels, size, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    expected = tiny.model(name).detect(PHOTO, labels, 0)
    assert_script_matches(get_export(name, labels, size), expected, path, "--threshold", "0")


def test_script_applies_closed_set_labels_and_class_thresholds(tmp_path):
    checkpoint = tiny.checkpoint("dino")
    ranking = tiny.model("dino").detect(tiny.PHOTO, threshold=0)
    label = ranking.labels[0]
    thresholds = {"target": 0, label: 0}
    card = replace(checkpoint.card, threshold=1, thresholds=thresholds)
    model = deixis.Model(replace(checkpoint, card=card), tiny.model("dino").device, "float32")
    other_label = next(name for name in tiny.CLASSES.values() if name != label)
    deixis.export(model, tmp_path, {"target": label, other_label: other_label})
    expected = model.detect(tiny.PHOTO, {"target": label})
    assert set(expected.labels) == {"target"}
    assert_script_matches(tmp_path, expected, tiny.PHOTO)
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert '"target": 0' in readme and "python detect.py photo.jpg" in readme


def test_same_model_gives_identical_files(get_export, tmp_path):
    deixis.export(tiny.model("dino"), tmp_path)
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (get_export("dino") / path.name).read_bytes(), path.name


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_loaded_export_is_independent_of_its_files(get_export, runtime, tmp_path):
    directory = shutil.copytree(get_export("grounding-dino"), tmp_path / "export")
    model = deixis.load(directory, runtime=runtime)
    for path in directory.iterdir():
        path.write_bytes(b"")
    model.save(tmp_path / "saved")
    expected = tiny.model("grounding-dino").detect(PHOTO, "cat", 0)
    for each in (model, pickle.loads(pickle.dumps(model)), deixis.load(tmp_path / "saved")):
        tiny.assert_same(each.detect(PHOTO, "cat", 0), expected)


def test_anchor_centers_on_selection_bounds(tmp_path, monkeypatch):
    """With 50 rows, two of them lie right on the bounds of query selection."""
    every_token = replace(
        tiny.ARCHITECTURES["dino"], queries=600, encoder_layers=1, decoder_layers=1
    )
    monkeypatch.setitem(tiny.ARCHITECTURES, "every-token", every_token)
    model, pixels = tiny.model("every-token"), np.ones((1, 3, 400, 64), np.float32)
    result = deixis.export(model, tmp_path)
    for each in (model, *(deixis.load(result, runtime=runtime) for runtime in RUNTIMES)):
        assert (each.raw(pixels).anchors == 1).all(-1).sum() == 2 * 8
