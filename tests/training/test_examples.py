"""Augmentation and prompts keep boxes, masks and words true."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis.core.detections import Detections
from deixis.core.masks import Rle
from deixis.core.sample import Category, Sample
from deixis.training.data import augmentation
from deixis.training.data.examples import ExampleBuilder
from deixis.training.data.prompts import PromptSampler
from deixis.training.data.sources import TrainingData, TrainingSource
from deixis.training.recipe import Recipe
from tests import tiny
from tests.training import small

SEEDS = st.integers(0, 10_000)


def make_triangle_source(seed, task="segment", name="wedge", caption=None):
    """A white triangle on black, so that pixels, mask and box can each be checked by the others."""
    random = Random(seed)
    width, height = random.randint(90, 260), random.randint(90, 260)
    left, top, side = random.randint(0, width - 60), random.randint(0, height - 60), 60
    mask = np.zeros((height, width), bool)
    mask[top : top + side, left : left + side] = np.tri(side, dtype=bool)
    found = Detections(
        np.array([[left, top, left + side, top + side]], np.float32),
        [name],
        np.array([0]),
        (width, height),
        regions=[Rle.encode(mask)],
        caption=caption,
        spans=caption and [[(4, 9)]],
    )
    sample = Sample(np.repeat(mask[..., None], 3, 2).astype(np.uint8) * 255, found, "a", 0)
    dataset = replace(small.make_scenes(count=1), task=task, categories=[Category(0, name)])
    source = TrainingSource(replace(dataset, samples=[sample]), [0], {0: 0})
    return source, TrainingData([source], [], {} if caption else {name: name})


def make_example(seed, model="detr-dc5-panoptic", style="zoom", **sample):
    source, data = make_triangle_source(seed, **sample)
    recipe = Recipe(size=200, augmentation=style, mask_stride=1, zoom=0.4)
    return ExampleBuilder(tiny.checkpoint(model), data, recipe).build_example(
        source, 0, 200, Random(seed)
    )


def is_left_heavy(made):
    columns = made.masks[0].sum(0)[made.masks[0].any(0)]
    return columns[: len(columns) // 2].sum() > columns[len(columns) // 2 :].sum()


@given(SEEDS, st.sampled_from(["zoom", "paper", "none"]))
def test_augmentation_transforms_pixels_masks_and_boxes_consistently(seed, style):
    made = make_example(seed, style=style)
    lit = made.image[..., 0] > (int(made.image.max()) + int(made.image.min())) / 2
    for (cx, cy, w, h), mask in zip(made.boxes, made.masks, strict=True):
        assert ((mask > 127) != lit).mean() < 0.02
        box = np.array([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2]) * (mask.shape[::-1] * 2)
        np.testing.assert_allclose(box, Rle.encode(mask > 60).box, atol=0.03 * max(mask.shape))


@pytest.mark.parametrize(
    ("sample", "flips"),
    [
        ({"task": "refer", "caption": "the wedge alone"}, True),
        ({"task": "refer", "caption": "the wedge on the Left"}, False),
        ({"task": "ground", "caption": "the wedge is rightmost"}, False),
        ({"task": "ground", "caption": "the wedge 在左边"}, False),
        ({"name": "turn_left"}, False),
        ({"name": "b"}, False),
    ],
)
def test_flip_is_disabled_for_left_right_text(sample, flips):
    made = [make_example(seed, "mdetr-masks", **sample) for seed in range(30)]
    whole = [
        x
        for x in made
        if len(x.boxes) and (abs(x.boxes[0, :2] - 0.5) + x.boxes[0, 2:] / 2 < 0.49).all()
    ]
    assert len(whole) > 5
    assert all(map(is_left_heavy, whole)) != flips


@pytest.mark.parametrize("text", ["a bright light", "Wright's upright copyright"])
def test_words_that_merely_contain_a_side_may_flip(text):
    assert augmentation.is_flip_safe(text)


@given(SEEDS)
def test_caption_crop_contains_all_objects(seed):
    made = make_example(seed, "mdetr-masks", "paper", task="ground", caption="the wedge alone")
    ((*_, w, h),) = made.boxes
    assert made.masks[0].mean() / 255 == pytest.approx(w * h / 2, rel=0.08)


NAMES = [
    f"{a} {b}"
    for a in ["red", "old", "big", "wet", "tall", "flat", "dry", "new"]
    for b in map(str, range(40))
]


@given(SEEDS, st.lists(st.integers(0, len(NAMES) - 1), max_size=150), st.booleans())
def test_prompts_fit_token_limit_and_map_to_label_tokens(seed, labels, is_mdetr):
    checkpoint = tiny.checkpoint("mdetr-masks" if is_mdetr else "grounding-dino")
    prompt_targets = PromptSampler(checkpoint, NAMES, 200).sample_class_prompt(
        labels, range(len(NAMES)), Random(seed)
    )
    ids = prompt_targets.tokens.ids[0].numpy()
    assert len(ids) <= 256

    def words(positive_map):
        return checkpoint.tokenizer.decode(ids[positive_map].tolist()).strip()

    shown = [words(positive_map) for positive_map in prompt_targets.choices]
    assert 0 < len(shown) == len(set(shown) & set(NAMES))
    for label, positive_map in zip(labels, prompt_targets.positive_map, strict=True):
        assert words(positive_map) == (NAMES[label] if NAMES[label] in shown else "")


def test_prompts_are_shuffled_and_sometimes_leave_present_labels_out():
    prompter = PromptSampler(tiny.checkpoint("grounding-dino"), ["cat", "dog", "cup"], 80)
    prompt_targets = [
        prompter.sample_class_prompt([0, 1], [0, 1, 2], Random(seed)) for seed in range(200)
    ]
    assert (
        len({tuple(x.tokens.ids[0].tolist()) for x in prompt_targets}) == 15
    )  # every ordered subset
    assert {int(x.positive_map.any(1).sum()) for x in prompt_targets} == {0, 1, 2}
