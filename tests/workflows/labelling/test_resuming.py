import json
import os
import resource
import secrets
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import deixis
from deixis.datasets.files import JOURNAL_FILE
from tests import tiny
from tests.workflows.labelling.fakes import read_tree, save_patches, write_video
from tests.workflows.labelling.fault_injection import SLOW_JOB

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for seed in range(40):
        tiny.photo(seed=seed).save(directory / f"{seed // 2}.{('jpg', 'png')[seed % 2]}")
    (directory / "bad.jpg").touch()
    write_video(directory / "1.mp4", [tiny.photo(128, 96, seed // 8) for seed in range(24)])
    return directory


def run_fault_injection(function, *arguments):
    command = [
        sys.executable,
        "-m",
        "tests.workflows.labelling.fault_injection",
        function,
        *arguments,
    ]
    settings = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex()}  # or Ray saves one at home
    run = subprocess.run(command, capture_output=True, cwd=ROOT, env=settings, timeout=200)
    assert run.returncode == 0, run.stderr.decode()
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.slow
def test_random_kills_give_uninterrupted_output(sources, tiny_directory, tmp_path):
    end = run_fault_injection("kill_until_finished", sources, tiny_directory, tmp_path / "out")
    assert end["kills"] > 5 and end["status"] == 0
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "out-uninterrupted")


@pytest.mark.slow
def test_ray_output_is_unchanged_by_killed_worker(sources, tiny_directory, tmp_path):
    pytest.importorskip("ray")
    report = run_fault_injection("kill_ray_worker", sources, tiny_directory, tmp_path / "ray")
    assert report["workers"] == 2 and report["left"] > 0
    assert report["open"] == [] and report["dashboards"] == 0
    assert deixis.label(sources, None, tmp_path / "ray", model=tiny_directory, **SLOW_JOB).new == 0
    deixis.label(sources, None, tmp_path / "alone", model=tiny_directory, **SLOW_JOB)
    ray, alone = (deixis.open_dataset(tmp_path / name) for name in ("ray", "alone"))
    assert read_tree(ray.path).keys() == read_tree(alone.path).keys() and len(ray) == 52
    for a, b in zip(ray, alone, strict=True):  # the number of threads moves the last digit
        assert a.detections.labels == b.detections.labels
        assert a.detections.boxes == pytest.approx(b.detections.boxes, abs=0.02)


def test_job_resumes_after_full_disk(patch_model, photos, clip, tmp_path):
    job = {"sources": [photos, clip], "model": patch_model}
    deixis.label(output=tmp_path / "uninterrupted", **job)
    original_limit, error_count = resource.getrlimit(resource.RLIMIT_FSIZE), 0
    for size_limit in range(0, 10**6, 15_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limit[1]))
        try:
            deixis.label(output=tmp_path / "out", **job)
            break
        except deixis.DeixisError as error:
            error_count += "Cannot write" in str(error)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert error_count == size_limit // 15_000 > 3
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "uninterrupted")


def test_video_resumes_at_next_frame(patch_model, clip, tmp_path):
    def interrupt_job(done, total):
        if done >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deixis.label(clip, None, tmp_path / "out", model=patch_model, on_progress=interrupt_job)
    assert deixis.label(clip, None, tmp_path / "out", model=patch_model).new == 11
    deixis.label(clip, None, tmp_path / "uninterrupted", model=patch_model)
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "uninterrupted")


def test_concurrent_job_is_rejected(patch_model, photos, tmp_path):
    out = tmp_path / "out"

    def start_second_job(done, total):
        with pytest.raises(deixis.DeixisError, match="Another process"):
            deixis.label(photos, "red", out, model=patch_model)

    result = deixis.label(photos, "red", out, model=patch_model, on_progress=start_second_job)
    assert result.images == 5


def create_format_1_sources(directory):
    for name, left in ("a/1.ppm", 16), ("b/1.ppm", 64):
        os.utime(save_patches(directory / name, [("red", (left, 16, left + 32, 48))]), (1e9, 1e9))
    return directory


def test_unfinished_format_1_journal_resumes(patch_model, tmp_path, monkeypatch):
    """It holds the first of two images, with a box that the model would not give."""
    monkeypatch.setattr(patch_model, "digest", "patches", raising=False)
    (out := tmp_path / "out").mkdir()
    shutil.copy(Path(__file__).with_name("format-1.journal"), out / JOURNAL_FILE)
    assert (
        deixis.label(create_format_1_sources(tmp_path / "in"), "red", out, model=patch_model).new
        == 1
    )
    boxes = [sample.detections.boxes.tolist() for sample in deixis.open_dataset(out)]
    assert boxes == [[[1, 2, 3, 4]], [[64, 16, 96, 48]]]


def test_newer_or_damaged_journal_is_rejected(patch_model, photos, tmp_path):
    out = deixis.label(photos, "red", tmp_path / "out", model=patch_model).output_directory
    with closing(sqlite3.connect(out / JOURNAL_FILE)) as journal:
        journal.execute("PRAGMA user_version = 3")
    with pytest.raises(deixis.DeixisError, match=r"format 3\. Upgrade"):
        deixis.label(photos, "red", out, model=patch_model)
    (out / JOURNAL_FILE).write_text("x" * 5000)
    with pytest.raises(deixis.DeixisError, match="is damaged"):
        deixis.label(photos, "red", out, model=patch_model)
