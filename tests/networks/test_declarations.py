"""Family traits, the backbone registry and training attributes, against the networks."""

import subprocess
import sys

import pytest
import torch

from deixis.backends.ops import Target
from deixis.networks.base import DeformableNetwork
from deixis.nn.backbones import BACKBONES, build_backbone, get_stage_index
from deixis.nn.module import prepare_for_inference
from deixis.nn.text import Tokens
from tests import tiny


def test_traits_import_without_torch():
    script = "import sys, deixis.networks.traits; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_traits_describe_the_network(name):
    model = tiny.model(name)
    network, traits = model._engine.network, model.checkpoint.architecture.traits
    assert model.tasks <= traits.tasks
    assert traits.is_deformable == isinstance(network, DeformableNetwork)
    assert traits.reads_text == hasattr(network, "text_encoder")
    assert traits.reads_text or network.architecture.class_count == len(tiny.CLASSES)


@pytest.mark.parametrize("kind", BACKBONES)
def test_backbone_returns_declared_channels_and_ordered_stages(kind):
    config = BACKBONES[kind].config_type()
    with torch.device("meta"):
        backbone = build_backbone(config, 3)
        maps = backbone(torch.empty(1, 3, 64, 96))
    expected = zip(backbone.channels, (8, 16, 32), strict=True)
    assert [x.shape[1:] for x in maps] == [
        (n, 64 // stride, 96 // stride) for n, stride in expected
    ]
    stages = [get_stage_index(config, f"backbone.{name}") for name in backbone.state_dict()]
    assert stages == sorted(stages) and set(stages) == set(range(len(config.depths)))


def test_swin_residual_stream_is_float32_at_bfloat16():
    with torch.device("meta"):
        backbone = build_backbone(BACKBONES["swin"].config_type(), 4)
        prepare_for_inference(backbone, Target(torch.device("meta"), torch.bfloat16))
        assert {x.dtype for x in backbone(torch.empty(1, 3, 64, 64))} == {torch.float32}


def compute_gradients(dropout, drop_path, use_checkpointing):
    """The gradients, and the number of tensor elements that autograd saved."""
    network, sizes = tiny.checkpoint("grounding-dino").network(), []
    network.configure_training(torch.float32, dropout, drop_path, use_checkpointing)
    ids = torch.arange(1000, 1005)[None]

    def record_size(x):
        sizes.append(x.numel())
        return x

    with (
        torch.random.fork_rng([]),
        torch.autograd.graph.saved_tensors_hooks(record_size, lambda x: x),
    ):
        torch.manual_seed(0)
        memory = network(torch.randn(4, 3, 40, 48), Tokens(ids, ids % 5)).memory
    memory.sin().sum().backward()
    return torch.cat([x.grad.flatten() for x in network.backbone.parameters()]), sum(sizes)


def test_checkpointing_saves_less_and_keeps_regularized_gradients():
    expected, stored_size = compute_gradients(0.2, 0.3, use_checkpointing=False)
    actual, checkpointed_size = compute_gradients(0.2, 0.3, use_checkpointing=True)
    torch.testing.assert_close(actual, expected)
    assert checkpointed_size < 0.6 * stored_size
    unregularized, _ = compute_gradients(0, 0, False)
    for rates in ((0.2, 0), (0, 0.3)):
        assert (
            compute_gradients(*rates, False)[0] - unregularized
        ).norm() > 0.1 * unregularized.norm()
