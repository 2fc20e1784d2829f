import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import deixis
from deixis.datasets.splits import SavedSplit
from tests.workflows.evaluation.fakes import A, FakeModel, write_coco

NAMES = [f"{index}.png" for index in range(6)]


@pytest.fixture
def dataset(tmp_path):
    file = write_coco(tmp_path / "data", {name: [("cat", A)] for name in NAMES})
    for name in NAMES:  # bytes after a PNG's end make each file distinct
        with file.with_name(name).open("ab") as image_file:
            image_file.write(name.encode())
    return deixis.open_dataset(file.parent)


def create_trained_model(directory, training, validation):
    saved = SavedSplit()
    saved.add_samples("train", training)
    saved.add_samples("val", validation)
    directory.mkdir(parents=True)
    saved.write(directory)
    model = FakeModel({name: [("cat", A, 0.9)] for name in NAMES})
    model.name = str(directory)
    return model


def list_scored_names(result):
    return [sample.name for sample in result.job.samples]


def test_saved_split_is_default_after_dataset_moves(dataset, tmp_path):
    model = create_trained_model(tmp_path / "model", dataset[:3], dataset[3:5])
    moved = shutil.move(dataset.path, tmp_path / "moved")
    result = deixis.evaluate(moved, model)
    assert list_scored_names(result) == NAMES[3:5] and "held out: 2 of 6" in result.notes[0]
    result = deixis.evaluate(moved, model, include_training_images=True)
    assert list_scored_names(result) == NAMES and "too high: 3 of 6" in result.notes[0]


def test_training_images_in_validation_split_are_skipped_or_reported(dataset, tmp_path):
    model = create_trained_model(tmp_path / "model", dataset[:2], dataset[2:3])
    dataset = replace(dataset, samples=[replace(sample, split="val") for sample in dataset])
    assert list_scored_names(deixis.evaluate(dataset, model)) == NAMES[2:]
    assert "too high: 2 of 6" in deixis.evaluate(dataset, model, split="val").notes[0]


def test_dataset_of_training_images_only_is_scored_with_warning(dataset, tmp_path):
    model = create_trained_model(tmp_path / "model", dataset, [])
    assert "too high: 6 of 6" in deixis.evaluate(dataset, model).notes[0]


def test_comparison_excludes_training_images_of_every_model(dataset, tmp_path):
    first = create_trained_model(tmp_path / "first", dataset[:3], dataset[3:])
    second = create_trained_model(tmp_path / "second", dataset[1:4], dataset[4:])
    assert list_scored_names(deixis.evaluate(dataset, [first, second])) == NAMES[4:]


def test_loaded_model_keeps_split_after_its_directory_is_removed(dataset, tmp_path):
    model = create_trained_model(tmp_path / "model", dataset[:4], dataset[4:])
    model.checkpoint = SimpleNamespace(split_json=(tmp_path / "model/split.json").read_bytes())
    shutil.rmtree(tmp_path / "model")
    assert list_scored_names(deixis.evaluate(dataset, model)) == NAMES[4:]


def test_run_without_saved_split_adds_warning(dataset, tmp_path):
    model = create_trained_model(tmp_path / "run/model", [], [])
    (tmp_path / "run/model/split.json").rename(tmp_path / "run/run.json")
    assert "saved no split" in deixis.evaluate(dataset, model).notes[0]
