"""Capture, replay, eviction and fallback, with an emulated CUDA device.

As CUDA's does, its graph repeats the recorded operations on the very same tensors, runs no Python,
and refuses to read a value while it records.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deixis.backends import chunking, deformable
from deixis.backends.cuda_graphs import GraphCache
from deixis.backends.torch import ops
from deixis.backends.triton_launch import KernelMismatchError
from deixis.nn.backbones import resnet, swin
from deixis.nn.text import Tokens
from deixis.predict import cuda_executor
from tests import tiny

CPU = torch.device("cpu")


class Recorder(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.__name__.startswith(("item", "_local_scalar", "is_nonzero", "lift_fresh")):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*arguments, **options or {})
        self.calls.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        for function, arguments, options, result in self.calls:
            pairs = zip(*map(tree_leaves, (result, function(*arguments, **options))), strict=True)
            for captured, recomputed in pairs:
                if (
                    isinstance(captured, torch.Tensor)
                    and captured.data_ptr() != recomputed.data_ptr()
                ):
                    captured.copy_(recomputed)


@pytest.fixture(autouse=True)
def emulate_cuda(monkeypatch):
    for name in ("Stream", "Event", "current_stream", "graph_pool_handle", "current_blas_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    properties = SimpleNamespace(total_memory=8 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recorder)
    monkeypatch.setattr(cuda_executor, "has_triton", lambda device: False)
    # The CPU kernels would bypass the recorder.
    monkeypatch.setattr(deformable, "_select_kernel", lambda *_: None)
    for module in (chunking, ops, resnet, swin):
        monkeypatch.setattr(module, "is_cpu_inference", lambda x: False)


def create_executor(name):
    return cuda_executor.CudaExecutor(tiny.checkpoint(name).network(), CPU, torch.float32, False)


@torch.inference_mode()
def run_network(executor, seed, width=48):
    random = torch.Generator().manual_seed(seed)
    pixels, ids = torch.randn(2, 3, 40, width, generator=random), torch.arange(5)[None]
    tokens = Tokens(ids + 1000 + seed, ids, ids // (seed + 1))
    network = getattr(executor, "network", executor)
    text = executor.encode_text(tokens) if network.architecture.text else None
    return executor.decode(executor.encode_image(pixels), text)


@pytest.mark.parametrize("name", ["grounding-dino", "dino", "mdetr-clevr"])
def test_replays_use_new_inputs_and_preserve_earlier_results(name):
    executor = create_executor(name)
    calls = [(seed, width) for seed in range(4) for width in (48, 70)]
    results = [run_network(executor, *call) for call in calls]
    assert len(executor.graphs) == 4 + (name != "dino")
    for call, result in zip(calls, results, strict=True):
        torch.testing.assert_close(
            vars(result.last), vars(run_network(executor.network, *call).last)
        )


def test_graphs_are_evicted_at_memory_budget():
    graphs, counts = GraphCache(CPU, budget=5000), []
    for size in [*range(100, 130), 2000]:
        x = torch.rand(size)
        assert all(torch.equal(graphs.run(torch.neg, x), -x) for _ in range(3))
        assert graphs.allocated_bytes <= 5000
        counts.append(len(graphs))
    assert 10 <= max(counts) <= 12 and counts[-1] == 0


def test_failed_capture_is_not_retried():
    graphs, step = GraphCache(CPU), Mock(side_effect=lambda x: x * x.sum().item())
    assert [float(graphs.run(step, torch.full((1,), n))) for n in range(5)] == [0, 1, 4, 9, 16]
    assert (len(graphs), step.call_count) == (0, 6)


def test_environment_variable_disables_graphs(monkeypatch):
    monkeypatch.setenv("DEIXIS_CUDA_GRAPHS", "0")
    graphs = GraphCache(CPU)
    assert [float(graphs.run(torch.neg, torch.ones(1))) for _ in range(3)] == [-1] * 3
    assert len(graphs) == 0


def test_kernel_mismatch_falls_back_to_torch(caplog):
    executor = create_executor("detr")
    fallback = executor.network
    executor.network = SimpleNamespace(
        architecture=fallback.architecture,
        encode_image=fallback.encode_image,
        decode=Mock(side_effect=KernelMismatchError("linear has error 3")),
    )
    assert torch.equal(run_network(executor, 0).memory, run_network(fallback, 0).memory)
    assert executor.network is fallback and "linear has error 3" in caplog.text
