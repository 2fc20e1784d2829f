"""The loop and its folder: resuming, budgets, stopping and refusing."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import deixis
from deixis.core.atomic_write import lock_directory
from deixis.training.loop.best_checkpoint import CheckpointSaver
from deixis.training.loop.run_directory import RunDirectory
from deixis.training.loop.trainer import Trainer
from deixis.training.model.training_module import TrainingModule
from deixis.training.optim.optimizer import compute_learning_rate_factor
from deixis.training.recipe import Recipe, read_recipe
from tests import tiny
from tests.training import killed_run, small

ROOT = Path(__file__).parents[2]


def interrupt_at(step):
    def on_progress(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.slow
def test_killed_run_resumes_to_identical_weights(tmp_path):
    command = [sys.executable, "-m", "tests.training.killed_run", tmp_path / "broken", "3"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, timeout=400).returncode == 9
    warnings = []
    resumed, whole = (
        killed_run.run_training(tmp_path / "broken", on_note=warnings.append),
        killed_run.run_training(tmp_path / "a"),
    )
    assert "Resuming at step 6." in warnings
    small.assert_equal_weights(small.read_weights(resumed.model), small.read_weights(whole.model))
    assert resumed.progress.losses == whole.progress.losses
    assert not list(tmp_path.rglob(".deixis-partial*"))


def test_a_fine_tuning_resumes_exactly_at_the_default_precision(tmp_path):
    tiny.model("detr").save(tmp_path / "base")

    def run(name, **more):
        settings = {"steps": 6, "size": 64, "validations": 2, "device": "cpu"}
        return deixis.train(
            small.make_scenes(), tmp_path / "base", tmp_path / name, **settings, **more
        )

    with pytest.raises(KeyboardInterrupt):
        run("broken", on_progress=interrupt_at(5))
    resumed, whole = run("broken"), run("whole")
    assert resumed.progress.losses == whole.progress.losses
    small.assert_equal_weights(small.read_weights(resumed.model), small.read_weights(whole.model))


def test_stored_runs_and_adapters_of_each_format_still_open(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "stored")
    assert deixis.load(stored / "run/adapter").classes == deixis.load(stored / "run/model").classes
    warnings = []
    settings = {"steps": 4, "size": 64, "validations": 2, "tuning": "lora", "lora_rank": 1}
    run = deixis.train(
        stored / "data", stored / "base", stored / "run", on_note=warnings.append, **settings
    )
    assert "Resuming at step 2." in warnings
    assert run.progress.step == 4


def test_run_writes_reports_and_finished_run_is_not_repeated(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad(), torch.autocast("cpu"):
        run = small.train_network(small.make_scenes(), "dino", tmp_path, epochs=4, validations=2)
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    for name in ("curves.png", "samples.jpg"):
        assert Image.open(tmp_path / name).width > 1000
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [x.step for x in events.Scalars("validation/AP")] == [2, 4]
    assert len(events.Scalars("training/denoising_giou")) == 4
    again = small.train_network(
        small.make_scenes(), "dino", tmp_path, epochs=4, validations=2, on_progress=print
    )
    assert again == run


def test_resume_rejects_changed_inputs_and_locked_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        small.train_network(
            small.make_scenes(), "detr", tmp_path, steps=3, on_progress=interrupt_at(1)
        )
    with pytest.raises(deixis.DeixisError, match="steps was 3 and is now 4"):
        small.train_network(small.make_scenes(), "detr", tmp_path, steps=4)
    with pytest.raises(deixis.DeixisError, match="the data has changed"):
        small.train_network(
            small.remove_labels(small.make_scenes(), {0}), "detr", tmp_path, steps=3
        )
    with pytest.raises(deixis.DeixisError, match="the model differs"):
        small.train_network(small.make_scenes(), "dino", tmp_path, steps=3)
    with lock_directory(tmp_path), pytest.raises(deixis.DeixisError, match="Another process"):
        small.train_network(small.make_scenes(), "detr", tmp_path, steps=3)
    with pytest.raises(deixis.DeixisError, match="is not empty"):
        small.train_network(small.make_scenes(), "detr", tmp_path / "tensorboard", steps=3)


def test_a_nan_names_the_batch_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    def poison(progress):
        if progress.step == 3:
            attempt = TrainingModule.compute_outputs
            spoilt = lambda own, x: attempt(own, replace(x, pixels=x.pixels * torch.nan))  # noqa: E731
            monkeypatch.setattr(TrainingModule, "compute_outputs", spoilt)

    with pytest.raises(deixis.DeixisError, match="not finite at step 4") as error:
        small.train_network(
            small.make_scenes(), "dino", tmp_path, steps=6, validations=3, on_progress=poison
        )
    assert all(sample.name in str(error.value) for sample in small.make_scenes())
    assert all(x.isfinite().all() for x in small.read_weights(tmp_path / "model").values())
    assert RunDirectory(tmp_path).read_state()["progress"]["step"] == 2


def test_early_stopping_saves_best_checkpoint(tmp_path, monkeypatch):
    from deixis.training.loop import best_checkpoint
    from deixis.training.loop.validation import Validation

    scores = iter([0.1, 0.4, 0.3, 0.2, 0.9])
    monkeypatch.setattr(
        best_checkpoint, "validate_model", lambda *_: Validation(x := next(scores), {"AP": x}, x)
    )
    run = small.train_network(
        small.make_scenes(), "detr", tmp_path, steps=10, validations=10, patience=2
    )
    assert (run.progress.step, run.progress.stopped_early, run.figures) == (4, True, {"AP": 0.4})
    assert deixis.load(run.model).threshold == 0.4


def test_a_budget_in_minutes_runs_the_whole_schedule(tmp_path, monkeypatch):

    from deixis.training import run
    from deixis.training.loop import training_loop

    shares = []
    clock = SimpleNamespace(monotonic=lambda: 6.0 * len(shares))  # a step takes six seconds
    monkeypatch.setattr(training_loop, "time", clock)
    monkeypatch.setattr(run, "time", clock)
    small.train_network(
        small.make_scenes(),
        "detr",
        tmp_path,
        minutes=1,
        on_progress=lambda x: shares.append(x.done),
    )
    assert shares == pytest.approx([step / 10 for step in range(11)])


def test_learning_rate_schedule_values():
    assert [compute_learning_rate_factor(Recipe(), x) for x in (0, 0.3, 0.75, 1)] == pytest.approx(
        [0.01, 1, 0.5, 0.02]
    )
    assert [compute_learning_rate_factor(read_recipe("detr"), x) for x in (0, 0.6, 0.7)] == [
        1,
        1,
        0.1,
    ]


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("detect", ["--minutes", "1", "--epochs", "2"], "one budget"),
        ("detect", ["--minutes", "0"], "minutes must be a number"),
        ("detect", ["--set", "rte=1"], "The nearest are rate"),
        ("detect", ["--set", "flip=often"], "true or false"),
        ("detect", ["--set", "loss_weights={iou: 1}"], "got 'iou'"),
        ("detect", ["--set", "accumulation=3", "--batch-size", "4"], "multiple of 3"),
        ("detect", ["--recipe", "yolo"], "The presets are detr"),
        ("detect", ["--tuning", "prompt"], "needs a model that reads text"),
        ("detect", ["--backbone", "resnet18"], "has its own backbone"),
        ("detect", ["--precision", "int8"], "int8"),
        ("detect", ["--alias", "yak=cow"], "No dataset has the class 'yak'"),
        ("refer", [], "reads no text"),
        ("ask", [], "Train an MDETR"),
    ],
)
def test_invalid_arguments_raise_before_writing(cli, tmp_path, task, arguments, message):
    tiny.model("detr").save(tmp_path / "base")
    dataset = f"scenes:{task}?count=4"
    result = cli("train", dataset, "-m", tmp_path / "base", "-o", tmp_path / "run", *arguments)
    assert result.code == 1
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_cli_trains_model_for_detect_and_evaluate(cli, tmp_path):
    data, model = tmp_path / "data", tmp_path / "run" / "model"
    deixis.scenes(data, 10)
    tiny.model("detr").save(tmp_path / "base")
    (tmp_path / "mine.yaml").write_bytes("\ufeffepochs: 9\r\nrate: 1e-4\r\nsize: 64\r\n".encode())
    options = ["--recipe", tmp_path / "mine.yaml", "--steps", 2, "--set", "validations=1", "--json"]
    result = cli("train", data, "-m", tmp_path / "base", "-o", model.parent, *options)
    assert "2 of 10 images are held out" in result.err
    assert json.loads(result.out)["steps"] == 2
    assert "AP50" in json.loads(cli("evaluate", data, "-m", model, "--json").out)
    found = json.loads(cli("detect", tiny.PHOTO, "-m", model, "--threshold", 0, "--json").out)
    assert {x["label"] for x in found["detections"]} <= set(small.make_scenes().class_names)


def test_minutes_budget_holds_when_the_machine_slows_down(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def add_delay(owner, name, seconds):
        function = getattr(owner, name)

        def run_delayed(*arguments):
            clock.now += seconds * (1 if clock.now < 60 else 3)
            return function(*arguments)

        monkeypatch.setattr(owner, name, run_delayed)

    for module in ("deixis.training.run", "deixis.training.loop.training_loop"):
        monkeypatch.setattr(f"{module}.time", clock)
    add_delay(Trainer, "run_step", 2)
    add_delay(CheckpointSaver, "validate_and_save", 8)
    small.train_network(small.make_scenes(), "detr", tmp_path, minutes=2, validations=10)
    assert 100 < clock.now <= 120


@pytest.mark.parametrize(("metric", "best_step"), [("AP", 1), ("recall", 2)])
def test_metric_selects_the_best_model(metric, best_step, tmp_path, monkeypatch):
    values = iter([(0.9, 0.1), (0.5, 0.8)])

    def score_classes(*_):
        ap, recall = next(values)
        return {"cube": {"AP": ap, "AP50": ap, "precision": 1, "recall": recall, "count": 1}}

    monkeypatch.setattr(
        "deixis.training.loop.validation._ClassResults.score_classes", score_classes
    )
    run = small.train_network(
        small.make_scenes(), "detr", tmp_path, steps=2, validations=2, metric=metric
    )
    best, last = (small.read_weights(x)["class_head.bias"] for x in (run.model, run.last_model))
    assert run.progress.best["step"] == best_step
    assert torch.equal(best, last) == (best_step == 2)
