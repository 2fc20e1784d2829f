import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import deixis
from deixis.core.prompt import Prompt
from deixis.metrics.overlap import compute_box_iou
from deixis.predict.postprocessing.suppression import (
    map_phrases_to_labels,
    suppress_duplicates,
    suppress_groups,
)
from deixis.predict.tiling import compute_tiles, merge_views
from tests import tiny
from tests.workflows.labelling.fakes import create_detections, draw_patches

BOX, BESIDE, FAR = (10, 10, 50, 50), (12, 10, 52, 50), (60, 60, 90, 90)


def test_a_label_takes_several_phrases():
    prompt = Prompt.parse({"vehicle": ["car", "fire  truck"], "dog": "dog"})
    prompt = prompt.with_phrases("dog", "puppy").with_distractors("toy car, wolf")
    assert prompt.names == ("vehicle", "dog")
    assert prompt.phrases == ("car", "dog", "fire truck", "puppy", "toy car", "wolf")
    assert prompt.owners == [0, 1, 0, 1, -1, -1]


def test_phrase_detections_map_to_label():
    model, photo = tiny.model("grounding-dino"), tiny.photo()
    apart = model.detect(photo, ["cat", "sofa", "dog"], 0)
    joined = model.detect(photo, {"pet": ["cat", "dog"], "seat": "sofa"}, 0)
    assert len({*apart.labels}) > 1
    alone = dict(zip(apart.scores.tolist(), apart.labels, strict=True))
    expected = [{"sofa": "seat"}.get(alone[score], "pet") for score in joined.scores.tolist()]
    assert joined.labels == expected and len(joined) > len(apart) / 2
    assert joined.label_ids.tolist() == [int(label == "seat") for label in joined.labels]


def test_a_trained_class_is_prompted_as_it_was_trained():
    plain, photo = tiny.model("grounding-dino"), tiny.photo()
    card = replace(plain.checkpoint.card, labels={"RBC": "red cell", "cat": "cat"})
    trained = deixis.Model(replace(plain.checkpoint, card=card), plain.device, "float32")
    for labels in (None, ["RBC", "cat"]):
        tiny.assert_same(trained.detect(photo, labels, 0), plain.detect(photo, card.labels, 0))


def test_passes_do_not_duplicate_objects():
    model, photo = tiny.model("mdetr-clevr"), tiny.photo()  # one pass for each phrase
    doubled = model.detect(photo, ["cat", "dog"], ranked=True)
    assert len(model.detect(photo, {"pet": ["cat", "dog"]}, 0)) <= len(doubled) / 2


def test_closed_set_classes_join_under_one_label():
    model, photo = tiny.model("dino"), tiny.photo()
    every = model.detect(photo, threshold=0)
    detections = model.detect(photo, {"all": list(tiny.CLASSES.values())}, 0)
    assert set(detections.labels) == {"all"} and set(detections.scores) <= set(every.scores)
    assert detections.scores[0] == every.scores[0] and not detections.label_ids.any()


def test_distractors_compete_and_are_not_reported():
    model, photo = tiny.model("grounding-dino"), tiny.photo()
    both = model.detect(photo, ["cat", "sofa", "dog"], 0)
    best, *_ = both.labels
    rest = [label for label in ("cat", "sofa", "dog") if label != best]
    detections = model.detect(photo, rest, 0, distractors=[best])
    assert best not in detections.labels and len(detections) <= len(both) - both.labels.count(best)
    assert len(model.detect(photo, rest, 0)) == len(both)


def test_distractor_suppresses_only_weaker_overlapping_box():
    owners = np.array([0, 0, -1])  # two phrases for one label, and a distractor
    absorbed = [(2, 0.9, BOX), (0, 0.8, BESIDE), (1, 0.7, FAR), (2, 0.6, FAR), (0, 0.5, FAR)]
    detections = map_phrases_to_labels(create_detections(absorbed), owners)
    assert detections.scores.tolist() == pytest.approx([0.7]) and detections.label_ids.tolist() == [
        0
    ]


def test_duplicates_within_and_across_labels():
    detections = create_detections(
        [(0, 0.9, BOX), (1, 0.8, BESIDE), (0, 0.7, BESIDE), (0, 0.6, FAR)]
    )
    assert suppress_duplicates(detections, 0.7, False).label_ids.tolist() == [0, 0]
    assert suppress_duplicates(detections, 0.7, True).label_ids.tolist() == [0, 1, 0]


def test_nms_reaches_every_entry_point(cli, tiny_directory):
    model = tiny.model("dino")
    detections = model.detect(tiny.PHOTO, threshold=0, nms=0.01)
    assert 0 < len(detections) < len(model.detect(tiny.PHOTO, threshold=0))
    assert (np.triu(compute_box_iou(detections.boxes, detections.boxes), 1) < 0.01).all()
    tiny.assert_same(detections, *model.detect_each([tiny.PHOTO], threshold=0, nms=0.01))
    options = ("--threshold", 0, "--nms", 0.01, "--precision", "float32", "--json")
    reply = json.loads(cli("detect", tiny.PHOTO, "-m", tiny_directory, *options).out)
    assert reply == detections.to_dict()


@pytest.mark.parametrize(
    ("inner", "is_group"),
    [
        ([(0, (0, 0, 45, 100)), (0, (55, 0, 100, 100))], True),
        ([(1, (0, 0, 45, 100)), (1, (55, 0, 100, 100))], False),  # other things in it
        ([(0, (5, 5, 15, 25)), (0, (20, 5, 30, 25))], False),  # far ones behind a near one
        ([(0, (1, 1, 99, 99)), (0, (20, 5, 30, 25))], False),  # its own duplicate
    ],
)
def test_boxes_around_groups(inner, is_group):
    detections = create_detections(
        [(0, 0.9, (0, 0, 100, 100))] + [(i, 0.5, box) for i, box in inner]
    )
    assert len(suppress_groups(detections)) == 3 - is_group


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400), st.floats(0.05, 0.75))
def test_tiles_cover_the_image_and_overlap(width, height, side, overlap):
    tiles = compute_tiles((width, height), side, overlap)
    assert bool(len(tiles)) == (max(width, height) > side)
    for axis, length in enumerate([width, height] * bool(len(tiles))):
        starts, ends = np.unique(tiles[:, axis]), np.unique(tiles[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends[:-1] - starts[1:] >= overlap * side - 1e-6).all()


@given(st.integers(0, 10**6), st.booleans())
def test_tile_merge_reports_each_object_once(seed, whole_view_sees):
    random, size = np.random.default_rng(seed), (1000, 800)
    cells = [(x, y) for x in range(0, 1000, 250) for y in range(0, 800, 200)]
    starts = cells + random.integers(0, 120, (16, 2))
    expected = np.hstack([starts, starts + random.integers(8, [130, 80], (16, 2))])
    expected = np.vstack([expected, [30, 40, *random.integers(400, 800, 2)]])  # spans many tiles
    ids, tiles = [0] * 16 + [1], compute_tiles(size, int(random.integers(150, 400)), 0.25)

    def view(x1, y1, x2, y2):
        seen = (expected - [x1, y1, x1, y1]).clip(0, [x2 - x1, y2 - y1] * 2)
        rows = [(i, random.random(), box) for i, box in zip(ids, seen, strict=True)]
        return create_detections([row for row in rows if min(row[2][2:] - row[2][:2]) > 0], size)

    whole = view(0, 0, *size)[: None if whole_view_sees else 0]
    detections = merge_views([view(*tile) for tile in tiles] + [whole], tiles)
    assert sorted(detections.boxes.tolist()) == sorted(expected.tolist())
    assert (np.diff(detections.scores) <= 0).all()


def test_tiles_detect_small_objects(patch_model, tmp_path):
    small = [("red", (x, 70, x + 2, 72)) for x in (20, 95, 140, 400)]
    image = draw_patches(
        [*small, ("blue", (60, 0, 130, 48)), ("lime", (0, 470, 480, 480))], (480, 480)
    )
    image.save(tmp_path / "a.png")
    assert "red" not in patch_model.detect(image).labels
    detections = patch_model.detect(tmp_path / "a.png", tile=True, masks=True)
    assert sorted(detections.labels) == ["blue", "green"] + ["red"] * 4
    assert sorted(detections.boxes[np.equal(detections.labels, "red")].tolist()) == [
        [*x] for _, x in small
    ]
    assert detections.source == str(tmp_path / "a.png") and detections.image_size == (480, 480)
    assert (
        detections.masks[detections.label_ids == 0].any(0) == (np.asarray(image)[..., 0] > 0)
    ).all()


def test_masks_are_merged_across_tiles(patch_model):
    image = draw_patches([("red", (50, 0, 700, 2)), ("blue", (90, 4, 92, 96))], (960, 96))
    detections = patch_model.detect(image, tile=96, masks=True)
    assert sorted(detections.labels) == ["blue", "red"]
    assert (detections.masks.any(0) == np.asarray(image).any(2)).all()


def test_an_image_within_one_tile_is_not_tiled():
    model, photo = tiny.model("detr"), tiny.photo()
    tiny.assert_same(model.detect(photo, None, 0, tile=150), model.detect(photo, None, 0))


def test_tiles_recover_objects_of_a_mosaic():
    model = deixis.load("grounding-dino-scenes")
    scenes = deixis.open_dataset("scenes:detect?count=16&seed=31&pairs=seen")
    mosaic, expected = Image.new("RGB", (4 * 192, 4 * 144)), []
    for index, sample in enumerate(scenes):
        offset = index % 4 * 192, index // 4 * 144
        mosaic.paste(Image.fromarray(sample.image), offset)
        expected.append(sample.detections.boxes + offset * 2)
    full_view_recall, tiled_recall = (
        (compute_box_iou(np.concatenate(expected), model.detect(mosaic, tile=tile).boxes) > 0.5)
        .any(1)
        .mean()
        for tile in (None, True)
    )
    assert full_view_recall < 0.3 < 0.7 < tiled_recall


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nms": 70}, "IoU"),
        ({"nms_per_label": True}, "needs nms"),
        ({"tile": 8}, "32 pixels"),
        ({"tile": 64, "overlap": 25}, "fraction"),
        ({"tile": 64, "panoptic": True}, "cannot be tiled"),
        ({"distractors": "dog"}, "requires labels"),
        ({"labels": "cat", "distractors": "Cat"}, "both a label and a distractor"),
        ({"labels": {"pet": []}}, "Label 1 is empty"),
        ({"tile": 32, "overlap": 0.75}, "limit of 10,000"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(deixis.DeixisError, match=message):
        tiny.model("detr-dc5-panoptic").detect(draw_patches(size=(1000, 1000)), **options)


def test_option_values_are_optional(patch_cli, tmp_path):
    draw_patches([("red", (95, 70, 97, 72))], (480, 480)).save(tmp_path / "a.png")
    for arguments in (["--tile", "--nms"], ["--nms", "--tile", 96], ["--tile=96"]):
        reply = json.loads(patch_cli("detect", *arguments, tmp_path / "a.png", "--json").out)
        assert [x["box"] for x in reply["detections"]] == [[95, 70, 97, 72]]


def test_command_prints_parsed_phrases(cli, tiny_directory):
    words = ("-l", "cat", "--phrases", "cat=dog", "--phrases", "out=sky", "-x", "grass")
    result = cli("detect", tiny.PHOTO, "-m", tiny_directory, *words)
    assert 'Labels: "cat" (cat, dog), "out"\nDistractors: "grass"' in result.err
    assert result.code == 0
