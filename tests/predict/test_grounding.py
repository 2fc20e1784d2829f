import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deixis
from deixis.checkpoints.sidecar_files import CLEVR_ANSWERS, GQA_ANSWERS_FILE
from deixis.predict.postprocessing.phrases import discover_phrases
from deixis.predict.postprocessing.scoring import compute_label_scores
from deixis.predict.preprocessing.images import normalize_pixels, preprocess_image
from tests import tiny

PHOTO = tiny.photo()
CAPTION = "İki 🐈 cats: A Cafe\u0301, a naïve DOG and a dog near St. Bernard's 👩\u200d🚀"
both = pytest.mark.parametrize("name", ["grounding-dino", "mdetr-masks"])


def raw(model, text):
    return model.raw(
        normalize_pixels([preprocess_image(PHOTO, model.size)], model.checkpoint.card), text
    )


def create_probabilities(caption, *words):
    """One query's probabilities, all on the last token of each of these character ranges."""
    probability = torch.zeros(256)
    for members in caption.build_positive_map([[span] for span in words]).T:
        probability[members.nonzero()[-1]] = 0.9 / len(words)
    return probability


def find_span(word, text=CAPTION):
    return text.index(word), text.index(word) + len(word)


@both
@pytest.mark.parametrize(
    "word", ["İki", "🐈", "cats", "Cafe\u0301", "naïve", "DOG", "dog", "Bernard"]
)
def test_token_expands_to_full_word_span(name, word):
    engine = tiny.model(name)._engine
    caption, (start, end) = engine.tokenizing.encode_caption(CAPTION), find_span(word)
    probability = create_probabilities(caption, (start, start + 1))[None]
    _, (mention,) = discover_phrases(engine.family, probability, caption, 0)
    assert mention.spans == [(start, end)] and mention.label == word


@both
def test_boxes_of_one_phrase_have_one_mention(name):
    engine, text = tiny.model(name)._engine, "a blue T-shirt. A cup"
    caption = engine.tokenizing.encode_caption(text)
    blue, t, shirt, cup = (find_span(word, text) for word in ("blue", "T", "shirt", "cup"))
    rows = [
        create_probabilities(caption, blue, t, shirt),
        create_probabilities(caption, shirt) / 4,
        create_probabilities(caption, cup) / 5,
    ]
    selected, mentions = discover_phrases(engine.family, torch.stack(rows), caption, 0)
    assert [mentions[i].label for i in selected.labels] == ["blue T-shirt", "blue T-shirt", "cup"]


@both
def test_named_phrases(name):
    phrases = ["cafe\u0301", "a dog", "dog", "dog", [find_span("🐈")], "St. Bernard"]
    detections = tiny.model(name).ground(PHOTO, CAPTION, phrases, ranked=True, masks=False)
    places = dict(zip(detections.label_ids, detections.spans, strict=True))
    words = ["Cafe\u0301", "a dog", "DOG", "dog", "🐈", "St. Bernard"]
    assert places == {i: [find_span(word)] for i, word in enumerate(words)}
    assert set(detections.labels) == {"cafe\u0301", "a dog", "dog", "🐈", "St. Bernard"}
    assert detections.caption == CAPTION and len(detections) == 6 * 12


@both
@given(
    st.lists(st.sampled_from(["a", "A", "cat", "Ünï", "e\u0301", "🐈", ",", ".", "\n"]), max_size=9)
)
def test_spans_index_the_callers_string(name, words):
    text = " ".join(["The", *words])
    detections = tiny.model(name).ground(PHOTO, text, threshold=0, size=32, masks=False)
    assert len(detections) == 12
    for label, spans in zip(detections.labels, detections.spans, strict=True):
        assert label == " ".join(text[a:b] for a, b in spans) == label.strip() != ""
        assert all((" " + text)[a] == " " == (text + " ")[b] for a, b in spans)


def test_mdetr_phrase_score_penalizes_other_tokens():
    probability = torch.tensor([[0, 0.45, 0.45, 0.01, 0, 0.09]])
    members = torch.tensor([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]]).T.bool()
    words = torch.tensor([0, 1, 1, 1, 0]).bool()
    assert compute_label_scores("mdetr", probability, members[:, :1], words) == pytest.approx(0.91)
    assert compute_label_scores("mdetr", probability, members[:, 1:], words) < 0.03


@pytest.mark.parametrize(
    ("caption", "phrases", "message"),
    [
        ("a cat", ["dog"], "'dog' is not in the caption"),
        ("a catfish", ["cat"], "as whole words"),
        ("a cat", [(2, 9)], "ranges of the caption"),
        ("a cat", [], "empty"),
        ("a cat", [(0, 1)] * 1001, "limit of 1,000"),
        ("", None, "caption is empty"),
        ("?!", None, "no words"),
        ("cat " * 300, None, "too long"),
    ],
)
@both
def test_invalid_captions_raise(name, caption, phrases, message):
    with pytest.raises(deixis.DeixisError, match=message):
        tiny.model(name).ground(PHOTO, caption, phrases)


@both
def test_refer_gives_the_best_box_or_none(name):
    model, text = tiny.model(name), "the lion on the left"
    best = model.refer(PHOTO, text, 0)
    assert len(best) == 1
    assert best.spans == [[(0, len(text))]] and best.labels == [text]
    assert (best.masks is not None) == ("masks" in name)
    assert len(model.refer(PHOTO, text, float(best.scores[0]) + 1e-5)) == 0


def test_refer_multiplies_by_referred_head():
    model = tiny.model("mdetr-clevr")
    out = raw(model, "the cube")
    scores = (1 - torch.tensor(out.logits).softmax(-1)[..., -1]) * torch.tensor(
        out.referred
    ).sigmoid()
    assert model.refer(PHOTO, "the cube", 0).scores[0] == pytest.approx(scores.max().item())


def create_biased_model(name, biases):
    """The model with some answer heads' last biases outvoting all else."""
    stored = tiny.checkpoint(name)
    tensors = dict(stored.tensors)
    for key, (index, value) in biases.items():
        key = f"answer_heads.{key}.bias"
        tensors[key] = tensors[key].index_fill(0, torch.tensor(index), value)
    return deixis.Model(replace(stored, tensors=tensors), torch.device("cpu"), "float32")


@pytest.mark.parametrize(
    ("biases", "text"),
    [
        ({"0.0": (0, 30), "1.0": (0, 30)}, "yes"),
        ({"0.0": (0, 30), "1.0": (0, -30)}, "no"),
        ({"0.0": (1, 30), "3.0": (11, 30)}, "sphere"),
        ({"0.0": (2, 30), "2.2": (7, 30)}, "7"),
    ],
)
def test_clevr_answers(biases, text):
    answer = create_biased_model("mdetr-clevr", biases).ask(PHOTO, "How many cubes are red?")
    assert (answer.text, answer.confidence) == (text, pytest.approx(1))
    assert len(answer.evidence) and answer.evidence.caption == "How many cubes are red?"
    assert any(text in words for words in CLEVR_ANSWERS.values())


@pytest.mark.parametrize(
    ("kind", "head", "query"),
    [(0, "obj", 1), (1, "attr", 3), (2, "rel", 2), (3, "global", 5), (4, "cat", 4)],
)
def test_gqa_answers_load_from_sidecar_file(tmp_path, kind, head, query):
    create_biased_model("mdetr-gqa", {"0.0": (kind, 30), f"{query}.0": (2, 30)}).save(
        tmp_path / "a"
    )
    heads = ("attr", "cat", "global", "obj", "rel")
    words = {f"answer_{h}": {f"{h} {i}": i for i in range(5)} for h in heads}
    (tmp_path / "a" / GQA_ANSWERS_FILE).write_text(json.dumps(words))
    deixis.load(tmp_path / "a").save(tmp_path / "b")
    assert deixis.load(tmp_path / "b").ask(PHOTO, "What is it?").text == f"{head} 2"


@pytest.mark.parametrize(
    ("name", "call", "able"),
    [
        ("detr", lambda m: m.ground(PHOTO, "a cat"), "mdetr-r101"),
        ("dino", lambda m: m.refer(PHOTO, "a cat"), "llmdet-tiny"),
        ("grounding-dino", lambda m: m.ask(PHOTO, "what?"), "mdetr-gqa-r101"),
        ("mdetr-masks", lambda m: m.detect(PHOTO, "cat", panoptic=True), "detr-r50-panoptic"),
    ],
)
def test_unsupported_task_error_suggests_models(name, call, able):
    with pytest.raises(deixis.DeixisError, match=f"{name} cannot .*{able}"):
        call(tiny.model(name))


def test_mdetr_runs_one_pass_per_label():
    model = tiny.model("mdetr-masks")
    detections, alone = (model.detect(PHOTO, x, ranked=True) for x in (["cat", "dog"], ["dog"]))
    np.testing.assert_array_equal(detections[detections.label_ids == 1].boxes, alone.boxes)
    np.testing.assert_array_equal(detections[detections.label_ids == 1].masks, alone.masks)
