import json
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from pycocotools.coco import COCO

import deixis
from deixis.core.errors import DatasetError
from deixis.datasets.scenes import TASKS, Scenes
from deixis.media.images import read_image
from tests import tiny


def assert_same_objects(first, second):
    assert (first.labels, first.spans, first.caption) == (
        second.labels,
        second.spans,
        second.caption,
    )
    assert np.array_equal(first.boxes, second.boxes)
    assert not len(first) or np.array_equal(first.masks, second.masks)
    for name in {"area", "xywh", "crowd", "referred"} & first.columns.keys():
        assert np.array_equal(first.columns[name], second.columns[name])


def assert_same_sample(first, second):
    assert np.array_equal(read_image(first.image), read_image(second.image))
    for field in "name", "image_id", "phrases", "answer", "question_id", "question_type":
        assert getattr(first, field) == getattr(second, field)
    assert_same_objects(first.detections, second.detections)
    assert np.array_equal(first.detections.label_ids, second.detections.label_ids)
    assert (first.mentions is None) == (second.mentions is None)
    if first.mentions is not None:
        assert_same_objects(first.mentions, second.mentions)


@pytest.mark.parametrize("task", TASKS)
def test_uri_dataset_is_lazy_and_picklable(task):
    dataset = deixis.open_dataset(f"scenes:{task}?count=1000000000&seed=1&pairs=seen")
    assert (dataset.is_generated, len(dataset), dataset.splits) == (True, 10**9, [])
    assert "1000000000 samples" in repr(dataset)
    copy = pickle.loads(pickle.dumps(dataset))
    assert_same_sample(dataset[-1], pickle.loads(pickle.dumps(copy[10**9 - 1])))
    assert_same_sample(dataset.samples[2:4][1], Scenes(task, 4, 1, "seen")[3])
    assert np.array_equal(dataset[3].image, Scenes("detect", 4, 1, "seen")[3].image)
    with pytest.raises(IndexError):
        dataset[10**9]
    with pytest.raises(DatasetError, match="too large to hold in memory"):
        deixis.check(dataset)


def test_seeds_share_no_scenes():
    seeds = (-1, 0, 1, 2, 11, 12)
    layouts = {tuple(Scenes(seed=seed).scene(i).objects) for seed in seeds for i in range(130)}
    assert len(layouts) == len(seeds) * 130


def test_seed_is_deterministic():
    """The bundled models were trained and scored on these."""
    texts = [sample.caption for task in TASKS[1:] for sample in Scenes(task, 200, 1, "seen", 48)]
    assert zlib.crc32(" ".join(texts).encode()) == 207432962


def test_class_names_follow_pair_selection():
    def names(settings):
        return deixis.open_dataset(f"scenes:detect?{settings}").class_names

    assert len(set(names(""))) == 24
    assert names("pairs=held-out") == names("")
    assert names("cone=true") == [*names(""), "cone"]
    assert sorted({*names("")} - {*names("pairs=seen")}) == [
        *("cyan sphere", "green cylinder", "purple sphere", "yellow cube")
    ]
    samples = Scenes(length=30, pairs="seen", size=48, cone=True)
    for index, sample in enumerate(samples):
        looks = [thing.attributes for thing in samples.scene(index).objects]
        labels = ["cone" if look[3] == "cone" else f"{look[1]} {look[3]}" for look in looks]
        assert sample.detections.labels == labels
        assert [samples.categories[i].name for i in sample.detections.label_ids] == labels


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("scenes:", "no task ''"),
        ("scenes:count", "Choose from: detect, ground, refer, ask"),
        ("scenes:ask?cuont=3", "no setting 'cuont'"),
        ("scenes:ask?count", "whole number"),
        ("scenes:ask?count=1e6", "whole number"),
        ("scenes:ask?count=0", "count of scenes is 1 to"),
        ("scenes:ask?count=99999999999999999999", "count of scenes is 1 to"),
        ("scenes:ask?size=100000", "size of scenes is 48 to"),
        ("scenes:ask?pairs=unseen", "all, seen, held-out"),
        ("scenes:ask?cone=maybe", "true or false"),
        ("scenes:ask?seed=1&seed=2", "sets seed twice"),
    ],
)
def test_invalid_uri_error_names_the_setting(address, message):
    with pytest.raises(DatasetError, match=message):
        deixis.open_dataset(address)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return deixis.scenes(
        tmp_path_factory.mktemp("written"), 60, 4, pairs="seen", size=72, cone=True
    )


@pytest.mark.parametrize("task", TASKS)
def test_written_files_match_uri_dataset(written, task):
    stored = deixis.open_dataset(written[task])
    address = COCO(written[task] / "annotations.json").dataset["info"]["description"]
    direct = deixis.open_dataset(address)
    assert (stored.task, stored.categories) == (direct.task, direct.categories)
    assert (stored.problems, stored.is_generated) == ([], False)
    for first, second in zip(direct, stored, strict=True):
        assert_same_sample(first, second)
    assert len(list(written["detect"].rglob("*.png"))) == 60


def test_evaluate_finds_the_file_of_the_task(written, tmp_path):
    rows = [
        {"image": sample.name, "question": sample.caption, "answer": sample.answer}
        for sample in deixis.open_dataset(written["ask"])
    ]
    (file := tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = deixis.evaluate(written["detect"], predictions=file, task="ask")
    assert (result.figures["accuracy"], len(result.job.samples)) == (1, 60)


@pytest.mark.parametrize(
    ("task", "model"),
    [("detect", "grounding-dino"), ("ground", "grounding-dino"), ("refer", "mdetr-masks"),
     ("ask", "mdetr-clevr")],
)  # fmt: skip
def test_metrics_match_between_uri_and_files(task, model, tmp_path):
    folder, address = (
        deixis.scenes(tmp_path / "scenes", 3, 9)[task],
        f"scenes:{task}?count=3&seed=9",
    )
    direct = deixis.evaluate(address, tiny.model(model), output=tmp_path / "report")
    stored = deixis.evaluate(folder, tiny.model(model))
    assert direct.figures == stored.figures
    if task == "detect":
        tiny.assert_same(direct.predictions[0], stored.predictions[0])
    (saved,) = (tmp_path / "report").glob("predictions.*")
    assert deixis.evaluate(address, predictions=saved).figures == direct.figures
    assert "data:image/jpeg" in (tmp_path / "report/report.html").read_text("utf-8")


def test_check_and_convert_accept_uri(tmp_path):
    report = deixis.check("scenes:refer?count=5", sheet=tmp_path / "sheet.jpg")
    assert (report.problems, report.totals["all"]["images"], report.sheet.exists()) == ([], 5, True)
    assert deixis.convert("scenes:refer?count=5", tmp_path / "coco").losses == {}
    for pair in zip(Scenes("refer", 5), deixis.open_dataset(tmp_path / "coco"), strict=True):
        assert_same_sample(*pair)
    deixis.convert("scenes:refer?count=5", tmp_path / "boxes", boxes_only=True)
    assert deixis.open_dataset(tmp_path / "boxes")[0].mentions.regions is None


def test_the_command_writes_once_and_overwrites_nothing(cli, tmp_path):
    done = cli("scenes", tmp_path / "a", "--count", 2, "--seed", 7, "--size", 96)
    assert (done.code, str(tmp_path / "a" / "refer") in done.out) == (0, True)
    assert deixis.open_dataset(tmp_path / "a")[1].detections.image_size == (128, 96)
    before = (tmp_path / "a/annotations.json").read_bytes()
    again = cli("scenes", tmp_path / "a", "--count", 3)
    assert (again.code, "is not empty" in again.err) == (1, True)
    assert (tmp_path / "a/annotations.json").read_bytes() == before
    for options in ("--count", 0), ("--count", 10**7), ("--pairs", "some"), ("--size", 5):
        assert cli("scenes", tmp_path / "b", *options).code == 1
    assert not (tmp_path / "b").exists()


def test_an_interrupted_run_leaves_nothing(tmp_path):
    def stop(done, total):
        if done > 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deixis.scenes(tmp_path / "a", 3, on_progress=stop)
    assert not (tmp_path / "a").exists()


def test_scenes_need_no_torch():
    code = "import deixis, sys; deixis.open_dataset('scenes:ask')[0]"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
