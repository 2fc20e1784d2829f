import json

import pytest

import deixis

URI = "scenes:detect?count=3&seed=5"


@pytest.fixture(scope="module")
def model():
    return deixis.load("grounding-dino-scenes")


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0.5, "nms": 0.6},
        {"drop_groups": True},
        {"ranked": True, "distractors": "cylinder"},
        {"ranked": False, "tile": 160, "overlap": 0.5},
    ],
)
def test_model_options_score_like_detect_results(model, options):
    dataset = deixis.open_dataset(URI).materialize_samples()
    labels = [name for name in dataset.class_names if "cylinder" not in name]
    detections = model.detect_each([sample.image for sample in dataset], labels, **options)
    expected = deixis.evaluate(dataset, predictions=detections)
    result = deixis.evaluate(dataset, model, labels=labels, **options)
    assert result["AP"] == pytest.approx(expected["AP"], abs=0.01) and result["AP50"] > 0.2
    assert list(map(len, result.predictions)) == list(map(len, expected.predictions))


def test_command_accepts_detect_options(cli):
    options = "--nms", "0.7", "--threshold", "0.3", "--phrases", "red cube=red block", "--json"
    printed = json.loads(cli("evaluate", URI, "-m", "grounding-dino-scenes", *options).out)
    assert printed["AP50"] > 0.8 and "above the threshold" in printed["notes"][0]


@pytest.mark.parametrize(
    ("uri", "options", "message"),
    [
        (URI, {"nmss": 0.5}, "Did you mean 'nms'"),
        (URI, {"ranked": True, "threshold": 0.5}, "cannot be combined"),
        (URI, {"phrases": {"zebra": "horse"}}, "not among the labels"),
        ("scenes:refer?count=2", {"nms": 0.5}, "nms applies to datasets with classes"),
    ],
)
def test_invalid_options_raise_error(model, uri, options, message):
    with pytest.raises(deixis.DeixisError, match=message):
        deixis.evaluate(uri, model, **options)
