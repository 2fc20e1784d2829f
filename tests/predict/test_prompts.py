import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis import DeixisError, Model
from deixis.core.prompt import Prompt
from deixis.metrics.overlap import compute_box_iou
from tests import tiny
from tests.conformance import files

HARD = ["St. Bernard", "T-shirt", "3.5 mm jack", "Café", "hard_hat", "men's shoe"]
PHOTO = tiny.photo()


@pytest.fixture
def model():
    return tiny.model("grounding-dino")


def chunks(model, labels):
    return model._engine.tokenizing.encode_chunks(labels)


def test_each_label_is_one_block(model):
    (chunk,) = chunks(model, HARD)
    blocks, positions = chunk.tokens.blocks[0], chunk.tokens.positions[0]
    assert len(blocks.unique()) == len(HARD) + 2
    for label, members in zip(HARD, chunk.members.T, strict=True):
        alone = model.checkpoint.tokenizer.encode(
            label.replace("_", " "), add_special_tokens=False
        ).ids
        assert chunk.tokens.ids[0, members].tolist() == alone
        assert positions[members].tolist() == list(range(len(alone)))
        assert (blocks == blocks[members][0]).sum() == len(alone) + 1  # with its stop


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-clevr"])
def test_labels_are_returned_verbatim(name):
    detections = tiny.model(name).detect(PHOTO, HARD, ranked=True)
    assert set(detections.labels) == set(HARD)
    assert detections.labels == [HARD[i] for i in detections.label_ids]


@pytest.mark.parametrize("case", ["grounding-dino-swint", "hf-grounding-dino-tiny"])
def test_attention_masks_and_positions_match_reference(model, case):
    caption = files.read_description(case)["caption"]
    expected = np.load(files.CASES / case / "expected.npz")
    tokenizing = model._engine.tokenizing
    labels = map(
        tokenizing.encode_label, Prompt.parse(caption).texts
    )  # verbatim, with their articles
    from_labels = tokenizing.build_chunk(list(enumerate(labels))).tokens
    for tokens in (from_labels, model._engine.tokenizing.encode_caption(caption).tokens):
        np.testing.assert_array_equal(tokens.ids[0], expected["input_ids"])
        np.testing.assert_array_equal(tokens.positions[0], expected["text_position_ids"])
        np.testing.assert_array_equal(
            tokens.get_attention_mask()[0, 0], expected["text_attention_mask"]
        )


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("cat, dog", ["cat", "dog"]),
        ("cat . dog", ["cat", "dog"]),
        ("cat . dog .", ["cat", "dog"]),
        ("Cat. Dog.", ["Cat", "Dog"]),
        ("cat.dog.", ["cat", "dog"]),
        ("cat\r\ndog\r\n", ["cat", "dog"]),
        (" cat,dog, ", ["cat", "dog"]),
        ("St. Bernard", ["St. Bernard"]),
        ("St. Bernard, cat", ["St. Bernard", "cat"]),
        ("St. Bernard . cat .", ["St. Bernard", "cat"]),
        ("3.5 mm jack. cable.", ["3.5 mm jack", "cable"]),
        (["cat, dog", "a. b."], ["cat, dog", "a. b."]),
        (np.array(["cat", "dog"]), ["cat", "dog"]),
    ],
)
def test_strings_are_split_and_lists_are_not(given, names):
    assert list(Prompt.parse(given).names) == names


words = st.text("abcé猫-_' ", min_size=1).map(lambda text: f"x{text}".strip())


@given(st.lists(words, min_size=1, max_size=6), st.sampled_from([",", ", ", " . ", "\n", "\r\n"]))
def test_join_and_split_round_trip(labels, separator):
    assert list(Prompt.parse(separator.join(labels)).names) == labels


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt", "Café\ndog\n"),
        ("a.txt", "\ufeffCafé \r\n\r\ndog"),
        ("a.txt", "Café, dog\n"),
        ("a.json", '\ufeff["Café", "dog"]'),
        ("a.JSON", '{"Café": "coffee shop", "dog": "dog"}'),
    ],
)
def test_label_files(tmp_path, file, content):
    (tmp_path / file).write_bytes(content.encode())
    assert Prompt.parse(tmp_path / file).names == ("Café", "dog")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_non_utf8_file_is_rejected(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("Café\ndog".encode(encoding))
    with pytest.raises(DeixisError, match=r"a\.txt is not UTF-8"):
        Prompt.parse(tmp_path / "a.txt")


@pytest.mark.parametrize("closed", ["traffic light.", "Traffic  light .", ["traffic light."]])
def test_trailing_period_is_ignored(model, closed):
    tiny.assert_same(model.detect(PHOTO, "traffic light", 0), model.detect(PHOTO, closed, 0))
    pixels = torch.ones(1, 3, 64, 64)
    np.testing.assert_array_equal(model.raw(pixels, "cat").logits, model.raw(pixels, "cat.").logits)


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-clevr", "dino"])
def test_duplicate_labels_preserve_boxes_and_ids(name):
    once = tiny.model(name).detect(PHOTO, ["cat", "dog"], ranked=True)
    detections = tiny.model(name).detect(PHOTO, ["cat", "cat", "Cat", "dog"], ranked=True)
    np.testing.assert_array_equal(detections.boxes, once.boxes)
    np.testing.assert_array_equal(detections.label_ids, once.label_ids * 3)
    assert detections.labels == once.labels and "dog" in detections.labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "", "dog"], "Label 2 is empty"),
        ([" . "], "Label 1 is empty"),
        ([], "got 0"),
        ("", "got 0"),
        (None, "needs labels"),
        ([["cat"]], "must be a string"),
        (7, "a string, a list or a mapping"),
        (["cat", "ᓀᓂ"], "cannot read the label 'ᓀᓂ'"),
        (["猫"], "cannot read the label '猫'"),
        (["\u200b"], "cannot read the label"),
        (["\udc80"], "not valid Unicode"),
        (["very " * 300], "too long: 303 tokens"),
        (["x" * 20_000], "limit of 10,000"),
    ],
)
def test_invalid_labels_raise(model, labels, message):
    with pytest.raises(DeixisError, match=message):
        model.detect_each([], labels)  # at once, not on the first image


def test_a_name_can_differ_from_its_phrase(model):
    detections = model.detect(PHOTO, {"猫": "cat"}, 0)
    tiny.assert_same(detections, model.detect(PHOTO, ["cat"], 0))
    assert set(detections.labels) == {"猫"}


def test_special_tokens_are_encoded_as_text(model):
    (chunk,) = chunks(model, ["[SEP]"])
    assert chunk.tokens.ids[0].tolist().count(102) == 1


@pytest.mark.parametrize("count", [100, 1203])
def test_many_labels_run_in_chunks(model, count):
    labels = [f"thing {number}" for number in range(count)]
    parts = chunks(model, labels)
    lengths = [part.tokens.ids.shape[1] for part in parts]
    assert [i for part in parts for i in part.label_ids] == list(range(count))
    assert len(parts) > 1 and max(lengths) <= 256 and min(lengths) > 128
    detections = model.detect(PHOTO, labels, 0)
    chunk_ids = np.searchsorted([part.label_ids[-1] for part in parts], detections.label_ids)
    is_duplicate = (compute_box_iou(detections.boxes, detections.boxes) >= 0.7) & (
        chunk_ids[:, None] != chunk_ids
    )
    assert len(detections) >= 12 and not is_duplicate.any()
    by_chunk = [model.detect(PHOTO, [labels[i] for i in part.label_ids], 0) for part in parts]
    assert detections.scores[0] == max(detections.scores[0] for detections in by_chunk)


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-clevr"])
def test_text_and_backbone_run_once(name, monkeypatch):
    model, calls = tiny.model(name), []
    for step in ("encode_text", "encode_image"):
        real = getattr(model._engine.network, step)
        spy = lambda x, real=real, step=step: calls.append(step) or real(x)  # noqa: E731
        monkeypatch.setattr(model._engine.network, step, spy)
    labels = [f"{'big ' * 100}{animal}" for animal in ("ant", "bee", "cow")]
    list(model.detect_each([PHOTO, PHOTO], labels))
    model.detect(PHOTO, labels)
    assert calls.count("encode_text") == len(chunks(model, labels)) > 1
    assert calls.count("encode_image") == 3


def test_closed_set_filter_applies_after_argmax():
    model = tiny.model("dino")
    unfiltered = model.detect(PHOTO, threshold=0)
    for name in tiny.CLASSES.values():
        detections = model.detect(PHOTO, [name.upper()], 0)
        np.testing.assert_array_equal(
            detections.boxes, unfiltered.boxes[np.equal(unfiltered.labels, name)]
        )
        assert set(detections.labels) <= {name.upper()} and not detections.label_ids.any()


def test_class_names_differing_in_case_are_distinct():
    stored = tiny.checkpoint("dino")
    card = replace(stored.card, classes=dict(enumerate("aAbB")))
    model = Model(replace(stored, card=card), torch.device("cpu"), "float32")
    unfiltered = model.detect(PHOTO, ranked=True)
    detections = model.detect(PHOTO, ["A", "a"], ranked=True)
    assert detections.labels == [label for label in unfiltered.labels if label in "aA"]


def test_unknown_class_error_suggests_alternatives():
    with pytest.raises(DeixisError, match=r"no class 'dogs'.*nearest are 'dog'.*llmdet-tiny"):
        tiny.model("detr").detect(PHOTO, ["dogs"])


@pytest.mark.parametrize("name", ["mdetr-clevr", "dino"])
def test_thresholds_by_label(name, tmp_path):
    model = tiny.model(name)
    unfiltered = model.detect(PHOTO, tiny.labels_for(model), 0)
    best = unfiltered.labels[0]
    bar = float(np.median(unfiltered.scores[np.equal(unfiltered.labels, best)]))
    bars = np.where(np.equal(unfiltered.labels, best), bar, model.threshold)
    (tmp_path / "t.json").write_text(json.dumps({best: bar, "not in use": 0.5}))
    for threshold in ({best: bar}, tmp_path / "t.json"):
        detections = model.detect(PHOTO, tiny.labels_for(model), threshold)
        tiny.assert_same(detections, unfiltered[unfiltered.scores >= bars])
        assert len(detections) < len(unfiltered)


@pytest.mark.parametrize("threshold", [35, -0.1, float("nan"), "0.3", {"cta": 0.3}, {"cat": 2}])
def test_invalid_thresholds_raise(model, threshold):
    with pytest.raises(DeixisError, match="threshold"):
        model.detect(PHOTO, ["cat"], threshold)


@pytest.mark.parametrize("size", [0, 100_000, 80.5, (800, 1333)])
def test_invalid_sizes_raise(model, size):
    with pytest.raises(DeixisError, match="16 to 4096"):
        model.detect(PHOTO, ["cat"], size=size)
