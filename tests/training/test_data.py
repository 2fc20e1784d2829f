"""Splits, few shots, mixed datasets and faulty ones."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import deixis
from deixis.core.sample import Category
from deixis.training.data.sources import gather
from deixis.training.recipe import Recipe
from tests.training import small

FORTY = small.make_scenes(count=40)


def gather_with_warnings(*datasets, **settings):
    warnings = []
    return gather(datasets, [], Recipe(**settings), {}, warnings.append), " ".join(warnings)


def assign_split_names(dataset, *splits):
    samples = [replace(x, split=splits[row % len(splits)]) for row, x in enumerate(dataset)]
    return replace(dataset, samples=samples)


def get_names(samples):
    return {sample.name for sample in samples}


@pytest.mark.parametrize("splits", [(None,), ("train", "test"), ("train", "val", "test"), ("val",)])
def test_splits_are_disjoint(splits):
    dataset = assign_split_names(FORTY, *splits)
    data, warnings = gather_with_warnings(dataset)
    trained, validated = get_names(data.survey()), get_names(data.validation[0])
    tested = get_names(x for x in dataset if x.split == "test")
    assert len(trained) + len(validated) + len(tested) == len(trained | validated | tested) == 40
    assert validated
    assert ("are held out" in warnings) == (len(splits) < 3)


def test_holdout_is_seeded_and_grouped_by_image():
    twice = replace(FORTY, samples=[*FORTY, *FORTY])
    first, again, other = (gather_with_warnings(twice, seed=seed)[0] for seed in (0, 0, 1))
    assert (
        get_names(first.validation[0])
        == get_names(again.validation[0])
        != get_names(other.validation[0])
    )
    assert not get_names(first.validation[0]) & get_names(first.survey())


def test_no_training_split_is_an_error():
    with pytest.raises(deixis.DeixisError, match=r"no training split.*val, test"):
        gather_with_warnings(assign_split_names(FORTY, "val", "test"))


@given(st.integers(1, 4), st.integers(0, 100))
def test_few_shot_selection_meets_object_counts(shots, seed):
    everything, few = (
        Counter(
            label
            for x in gather_with_warnings(FORTY, shots=k, seed=seed)[0].survey()
            for label in x.detections.labels
        )
        for k in (None, shots)
    )
    assert all(few[label] >= min(shots, count) for label, count in everything.items())
    assert few.total() < everything.total()


def test_datasets_merge_classes_by_name_and_mask_unlabelled_classes():
    renamed = [
        Category(x.id, f"thing {x.id}" if x.id % 2 else x.name.upper()) for x in FORTY.categories
    ]
    datasets = [small.make_scenes(), replace(small.make_scenes(seed=1), categories=renamed)]
    _, sampler, checkpoint = small.assemble_trainer(
        datasets, "dino", **small.make_settings("dino", batch_size=8)
    )
    assert len(checkpoint.card.classes) == 24 + 12
    (batch,) = sampler[0].batches
    assert batch.targets.known.sum(1).tolist() == [24] * 8
    assert len(batch.targets.known.unique(dim=0)) == 2
    assert not (batch.targets.positive_map & ~batch.targets.known[:, None]).any()


def test_epoch_samples_every_image():
    _, sampler, _ = small.assemble_trainer(
        [small.make_scenes(count=7)], "detr", **small.make_settings("detr")
    )
    first, second = (
        sampler.get_image_names(step) + sampler.get_image_names(step + 1) for step in (0, 2)
    )
    assert set(first) == set(second) == get_names(small.make_scenes(count=7))
    assert first != second


def test_corrupt_image_is_reported_and_skipped(tmp_path):
    good = small.make_scenes()
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff\xe0 cut short")
    dataset = replace(good, samples=[*good, replace(good[0], image=tmp_path / "cut.jpg")])
    warnings = []
    small.train_network(dataset, "detr", tmp_path / "run", steps=4, on_note=warnings.append)
    assert [note.split()[-1] for note in warnings if "cut.jpg" in note] == [
        "validation.",
        "training.",
    ]


def test_images_of_many_shapes_are_padded(shared_data):
    dataset = deixis.open_dataset(shared_data / "aquarium_yolo")
    settings = small.make_settings("dino", batch_size=35, augmentation="paper")
    trainer, sampler, _ = small.assemble_trainer([dataset], "dino", **settings)
    (batch,) = sampler[0].batches
    assert batch.padding.any()
    assert not batch.pixels[batch.padding].any()
    assert trainer.run_step([batch], 0, 0.5)["loss"] > 0
