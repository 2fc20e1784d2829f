"""The wording of a prompt must not change the objects. The bundled models have trained weights."""

import json
import logging
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

import deixis
from deixis.metrics.overlap import compute_box_iou
from deixis.predict.preprocessing.expressions import parse_referent
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from tests import tiny


@cache
def load_model(name="grounding-dino-scenes"):
    return deixis.load(name, "cpu", "float32")


@cache
def load_scenes():
    return list(deixis.open_dataset("scenes:detect?count=8&seed=31&pairs=seen"))


def iterate_unique_pairs():
    """An image, the label and box of one unique object, and the label of another."""
    for sample in load_scenes():
        labels = sample.detections.labels
        unique = [label for label in labels if labels.count(label) == 1]
        if len(unique) > 1:
            box = sample.detections.boxes[[labels.index(unique[0])]]
            yield sample.image, unique[0], box, unique[1]


@pytest.mark.parametrize("template", ["a {} {}", "The {} {}.", "{}_{}", "{}-{}", "all the {} {}"])
@pytest.mark.parametrize("name", ["grounding-dino-scenes", "mdetr-scenes"])
def test_reworded_labels_give_equal_boxes_and_return_as_written(name, template):
    sample = load_scenes()[0]
    labels = ["small thing", "large thing"]  # not among the trained class names
    reworded = [template.format(*label.split()) for label in labels]
    expected, actual = (load_model(name).detect(sample.image, x) for x in (labels, reworded))
    tiny.assert_same(expected, actual)
    assert actual.labels == [reworded[index] for index in expected.label_ids]


def test_closed_set_filter_accepts_articles():
    model, image = tiny.model("dino"), tiny.photo()
    tiny.assert_same(*(model.detect(image, [x], ranked=True) for x in ("dog", "A dog")))


def test_stored_training_prompt_is_read_verbatim():
    checkpoint = tiny.checkpoint("grounding-dino")
    card = replace(checkpoint.card, labels={"hard_hat": "hard_hat"})
    model = deixis.Model(replace(checkpoint, card=card), torch.device("cpu"), "float32")
    for label in ("hard_hat", "a hard hat"):
        tokens = model.explain(tiny.photo(), [label]).traces[0].decoding.tokens
        assert tokens[1:4] == ["hard", "_", "hat"]


def test_object_is_reported_once_across_chunks():
    model = load_model()
    attributes = product(("small", "large"), ("metal", "rubber"), model.labels)
    labels = [" ".join(words) for words in attributes]
    assert len(model._engine.tokenizing.encode_chunks(labels)) > 1
    for sample in load_scenes()[:3]:
        boxes = model.detect(sample.image, labels).boxes
        assert (compute_box_iou(boxes, sample.detections.boxes) > 0.5).sum(0).max() == 1
    explanation = model.explain(sample.image, labels)
    assert [trace.label for trace in explanation.traces] == explanation.detections.labels


def test_mdetr_reports_an_object_once_for_synonyms():
    sample = load_scenes()[0]
    model = load_model("mdetr-scenes")
    expected = model.detect(sample.image, ["thing"])
    assert len(model.detect(sample.image, ["thing", "object"])) == len(expected) > 0


@pytest.mark.parametrize(
    "template",
    ["the {} that is near the {}", "Beside the {1}, the {0}.", "find the {}, not the {}"],
)
def test_refer_returns_the_referent_and_not_the_landmark(template):
    for image, label, box, landmark in iterate_unique_pairs():
        detections = load_model().refer(image, template.format(label, landmark))
        assert len(detections) == 1 and compute_box_iou(detections.boxes, box) > 0.7


def test_refer_returns_nothing_if_only_the_landmark_is_present():
    image, _, _, landmark = next(iterate_unique_pairs())
    absent = next(x for x in load_model().labels if x not in load_model().detect(image).labels)
    assert len(load_model().refer(image, f"the {absent} behind the {landmark}")) == 0


def test_position_selects_among_equal_objects():
    samples = [x for x in load_scenes() if len(set(x.detections.labels)) < len(x.detections)]
    assert samples
    for sample in samples:
        labels = sample.detections.labels
        label = max(labels, key=labels.count)
        boxes = sample.detections.boxes[np.equal(labels, label)]
        boxes = boxes[np.argsort(boxes[:, 0] + boxes[:, 2])]
        for text, box in (
            (f"the leftmost {label}", boxes[:1]),
            (f"{label} on the right", boxes[-1:]),
        ):
            assert compute_box_iou(load_model().refer(sample.image, text).boxes, box) > 0.7


def test_ranked_refer_uses_the_highest_token():
    model, image, text = tiny.model("grounding-dino"), tiny.photo(), "the lion near the tree"
    pixels = normalize_pixels([preprocess_image(image, model.size)], model.checkpoint.card)
    expected = torch.tensor(model.raw(pixels, text).logits[0]).sigmoid().amax(1).topk(10).values
    np.testing.assert_allclose(model.refer(image, text, ranked=True).scores, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the lion on the left", ["lion", "left"]),
        ("left guy", ["guy", "left"]),
        ("man in a blue shirt", ["man", None]),
        ("woman holding an umbrella", ["woman", None]),
        ("the red building next to the park", ["red building", None]),
        ("a red watering can", ["red watering can", None]),
        ("can you find the can on the table?", ["can", None]),
        ("find the picture on the wall", ["picture", None]),
        ("the cup at the top of the image", ["cup", "top"]),
        ("the car that is red", ["car that is red", None]),
        ("Which one is the red car?", ["red car", None]),
        ("the black and white cat under a table", ["black and white cat", "bottom", "table", None]),
        ("a small, red car right behind the bus", ["small, red car", "back", "bus", None]),
        ("left of the sofa is a cat", ["cat", "left", "sofa", None]),
        ("the dog right next to the tree", ["dog", None]),
        ("the dog that is not left of the tree", ["dog", None]),
        ("the dog that is taller than the cat", ["dog", None]),
        ("right", []),
    ],
)
def test_parse_referent(text, expected):
    phrase, actual = parse_referent(text), []
    while phrase:
        actual += [text[slice(*phrase.span)], phrase.direction]
        phrase = phrase.landmark
    assert actual == expected


@pytest.mark.parametrize("template", ["{}s, {}s", "a {} and a {}", "{} and {}"])
def test_ground_returns_single_spans(template):
    for image, first, _, second in iterate_unique_pairs():
        caption = template.format(first, second)
        detections = load_model().ground(image, caption)
        assert {label.removesuffix("s") for label in detections.labels} == {first, second}
        assert [caption[slice(*span)] for (span,) in detections.spans] == detections.labels


def test_article_of_a_named_phrase_is_not_scored():
    image, label, _, _ = next(iterate_unique_pairs())
    results = [load_model().ground(image, f"a {label}", [x]) for x in (label, f"a {label}")]
    tiny.assert_same(*results)


@pytest.mark.parametrize("task", ["detect", "ground", "refer", "ask", "explain"])
def test_unknown_word_is_named_with_nearest_words(task):
    with pytest.raises(deixis.DeixisError, match=r"'gren'.*nearest known words are 'green'"):
        getattr(load_model("mdetr-scenes"), task)(load_scenes()[0].image, "gren cylinders")


def test_unknown_participle_is_rejected_as_an_attribute():
    image = load_scenes()[0].image
    with pytest.raises(deixis.DeixisError, match="'glowing'"):
        load_model().refer(image, "the glowing cube")
    assert len(load_model().refer(image, "the cube leaning on the ball", threshold=0)) == 1


def test_unknown_preposition_is_logged_in_expressions_and_rejected_in_questions(caplog):
    model, image = load_model("mdetr-scenes"), load_scenes()[0].image
    model.refer(image, "the cube near the ball")
    assert "'near'" in caplog.text and "'nearest'" in caplog.text
    with pytest.raises(deixis.DeixisError, match="'near'"):
        model.ask(image, "is the cube near the ball?")


def test_threshold_file_names_a_misspelt_label(tmp_path, caplog):
    path, model, image = tmp_path / "t.json", tiny.model("grounding-dino"), tiny.photo()
    for misspelt in ("red cra", "red cars"):
        path.write_text(json.dumps({"cat": 0.5, misspelt: 0.5}))
        with pytest.raises(deixis.DeixisError, match=f"'{misspelt}'.*'red car'"):
            model.detect(image, ["cat", "red car"], path)
    path.write_text(json.dumps({"cat": 0.5, "cart": 0.5}))
    with caplog.at_level(logging.WARNING):
        model.detect(image, ["a cat"], path)  # the file may cover more labels
        assert not caplog.text
        model.detect(image, ["cat", "dog"], path)
        assert "no threshold for 'dog'" in caplog.text
