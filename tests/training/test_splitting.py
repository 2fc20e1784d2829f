"""No image, duplicate or video frame is on both sides of a run's split."""

import json
from dataclasses import replace

import numpy as np
import pytest

import deixis
from deixis.datasets.splits import SavedSplit
from deixis.training.data import gather
from deixis.training.recipe import Recipe
from tests.training import small

SCENES = small.make_scenes(count=20)


def gather_data(datasets, validation=(), run_format=2):
    warnings = []
    return gather(datasets, validation, Recipe(), {}, warnings.append, run_format), warnings


def make_dataset(**samples_by_split):
    samples = [
        replace(sample, split=split, name=f"{split}-{sample.name}")
        for split, samples in samples_by_split.items()
        for sample in samples
    ]
    return replace(SCENES, samples=samples)


def get_pixels(samples):
    return {sample.image.tobytes() for sample in samples}


def assert_disjoint(data):
    validation = get_pixels(sample for dataset in data.validation for sample in dataset)
    assert validation
    assert not validation & get_pixels(data.survey())


def test_training_images_are_removed_from_a_provided_validation_split():
    data, warnings = gather_data([make_dataset(train=SCENES[:14], val=SCENES[12:])])
    assert (len(data), len(data.validation[0])) == (14, 6)
    assert any("2 of 8 validation samples" in warning for warning in warnings)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_validation_equal_to_training_is_replaced_by_a_holdout(is_explicit):
    both = make_dataset(train=SCENES, val=SCENES)
    assert_disjoint(gather_data(*(([SCENES], [SCENES]) if is_explicit else ([both],)))[0])


def test_holdout_of_one_dataset_is_not_trained_on_in_another():
    assert_disjoint(gather_data([SCENES, make_dataset(train=SCENES[::-1])])[0])


def test_frames_of_one_video_stay_on_one_side():
    frames = [
        replace(sample, image=np.roll(sample.image, frame, 1), name=f"clip{video}_{frame:06}.jpg")
        for video, sample in enumerate(small.make_scenes("refer", count=7))
        for frame in range(4)
    ]
    data, _ = gather_data([replace(SCENES, task="refer", samples=frames)])
    training, validation = (
        {x.name[:5] for x in side} for side in (data.survey(), data.validation[0])
    )
    assert validation
    assert not training & validation


def test_every_class_keeps_a_training_image():
    data, _ = gather_data([SCENES])
    trained, labelled = (
        {label for x in side for label in x.detections.labels} for side in (data.survey(), SCENES)
    )
    assert trained == labelled


def test_test_split_is_trained_on_only_by_name(tmp_path):
    dataset = make_dataset(test=SCENES[:2])
    with pytest.raises(deixis.DeixisError, match=r"no training split.*--split: test"):
        small.train_network(dataset, "detr", tmp_path, steps=1)
    run = small.train_network(dataset, "detr", tmp_path, steps=1, split="test")
    assert run.validated_on_training_images
    assert run.progress.best["threshold"] is None


def test_background_dataset_supplies_negatives():
    background = small.remove_labels(small.make_scenes(count=10, seed=1), range(10))
    settings = small.make_settings("detr", batch_size=14)
    _, sampler, _ = small.assemble_trainer([small.make_scenes(), background], "detr", **settings)
    (batch,) = sampler[0].batches
    assert batch.targets.has_boxes.all()
    assert (~batch.targets.valid.any(1)).sum() == 10
    with pytest.raises(deixis.DeixisError, match="no labelled objects"):
        gather_data([background])


def test_generated_dataset_is_not_enumerated():
    data, _ = gather_data([deixis.open_dataset("scenes:detect?count=5000000&size=48")])
    assert data.sources[0].rows == range(5_000_000 - 500)


def test_format_1_split_is_reproduced():
    data, _ = gather_data([SCENES], run_format=1)
    assert [sample.image_id for sample in data.validation[0]] == [4, 5, 19]


def test_run_records_its_inputs_and_split(tmp_path):
    aliases = {"red cube": "red block"}
    run = small.train_network(SCENES, "grounding-dino", tmp_path, steps=1, aliases=aliases)
    inputs = json.loads((tmp_path / "run.json").read_text())["inputs"]
    assert (inputs["datasets"], inputs["model"]) == ([str(SCENES.path)], "grounding-dino")
    assert inputs["aliases"] == aliases
    for directory in (tmp_path, run.model, run.last_model):
        splits = SavedSplit.read(directory).find_splits(SCENES.samples)
        assert (splits.count("train"), splits.count("val")) == (17, 3)
