"""The public pieces for a user's own PyTorch loop."""

import re
import runpy
from pathlib import Path

import torch

import deixis
from tests.training import small

ROOT = Path(__file__).parents[2]


def test_documented_loop_trains_and_saves_a_model(tmp_path, monkeypatch):
    guide = (ROOT / "docs/guides/custom-loop.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert len(code.splitlines()) <= 30
    assert set(re.findall(r"deixis\.(\w+)", code)) <= set(deixis.__all__)
    (tmp_path / "loop.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("loop.py")
    assert names["epoch_losses"][-1] < names["epoch_losses"][0]
    assert "cone" in deixis.load("cone-model").labels


def test_loss_and_gradients_equal_those_of_train():
    scenes, settings = small.make_scenes(), small.make_settings("dino")
    trainer, sampler, _ = small.assemble_trainer([scenes], "dino", **settings)
    (batch,) = sampler[0].batches
    expected_loss = trainer.compute_gradients([batch])[0]
    dataset = deixis.TrainingDataset(scenes, "dino", device="cpu", precision="float32", **settings)
    network = deixis.TrainableNetwork(dataset)
    loss = network.compute_losses(network(batch), batch)["loss"]
    loss.backward()
    groups = network.get_parameter_groups()
    gradients = {name: x.grad for group in groups for name, x in group["params"]}
    torch.testing.assert_close(loss.detach(), expected_loss)
    torch.testing.assert_close(gradients, small.get_gradients(trainer))


def test_model_is_a_snapshot_of_the_weights():
    dataset = deixis.TrainingDataset(small.make_scenes(), "detr", **small.make_settings("detr"))
    network = deixis.TrainableNetwork(dataset)
    before = network.to_model()
    batch = dataset.collate(list(dataset))
    network.compute_losses(network(batch), batch)["loss"].backward()
    torch.optim.SGD(network.get_parameter_groups()).step()
    weights = [x.checkpoint.tensors["class_head.bias"] for x in (before, network.to_model())]
    assert not torch.equal(*weights)
