"""Inference and capture on a CUDA device. With none, these skip."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from deixis.backends.cuda_graphs import GraphCache
from deixis.backends.triton_launch import has_triton
from deixis.nn.text import Tokens
from deixis.predict import cuda_executor
from deixis.predict.model import Model
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
CUDA = torch.device("cuda")


@cache
def load_on_gpu(name, precision):
    return Model(tiny.checkpoint(name), CUDA, precision)


def detect_all(model, photo):
    return model.detect(photo, tiny.labels_for(model), 0)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_float32_matches_cpu_eagerly_and_replayed(name):
    model, flag = load_on_gpu(name, "float32"), torch.backends.cudnn.allow_tf32
    for seed in range(4):
        photo = tiny.photo(seed=seed)
        tiny.assert_same(detect_all(model, photo), detect_all(tiny.model(name), photo))
    assert len(model._engine.steps.graphs) >= 2
    assert torch.backends.cudnn.allow_tf32 == flag


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_16_bit_is_close_to_float32_and_replays_are_identical(name, precision):
    pixels = torch.randn(2, 3, 301, 403, generator=torch.Generator().manual_seed(1)).cuda()

    def run_engine(engine):
        with engine.enter_inference():
            text = None if engine.card.classes else engine.encode_labels(("cat", "red car"))[0][1]
            return engine.decode(engine.steps.encode_image(pixels), text)

    expected = run_engine(load_on_gpu(name, "float32")._engine).memory
    first, _, replayed = (run_engine(load_on_gpu(name, precision)._engine) for _ in range(3))
    steps = load_on_gpu(name, precision)._engine.steps
    assert (steps.network is steps._fallback) != has_triton(CUDA)
    assert (first.memory - expected).norm() / expected.norm() < 0.03
    assert first.last.boxes.dtype == first.last.logits.dtype == torch.float32
    assert torch.equal(first.last.boxes, replayed.last.boxes)


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-masks"])
def test_results_are_independent_of_batching_and_threads(name):
    model = load_on_gpu(name, "float32")
    photos = [tiny.photo(*[(150, 100), (100, 150), (120, 120)][i % 3], i) for i in range(40)]
    individual = [detect_all(model, photo) for photo in photos]

    def detect_on_new_stream(photo):
        with torch.cuda.stream(torch.cuda.Stream()):
            return detect_all(model, photo)

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(detect_on_new_stream, photos))
    batched = model.detect_each(photos, tiny.labels_for(model), 0)
    for single, *others in zip(individual, threaded, batched, strict=True):
        for other in others:
            tiny.assert_same(single, other)


def test_graph_survives_shape_cache_eviction():
    model = Model(tiny.checkpoint("grounding-dino"), CUDA, "float32")
    before = [detect_all(model, tiny.photo()) for _ in range(3)]
    for width in range(101, 141):
        detect_all(model, tiny.photo(width))
    np.testing.assert_array_equal(detect_all(model, tiny.photo()).boxes, before[0].boxes)


def test_graph_cache_respects_memory_budget():
    graphs = GraphCache(CUDA, budget=200 << 20)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for size in [*range(2 << 20, (2 << 20) + 60), 100 << 20]:
        x = torch.rand(size, device=CUDA)
        assert all(torch.equal(graphs.run(torch.neg, x), -x) for _ in range(3))
        assert graphs.allocated_bytes <= graphs.budget
        assert size > 3 << 20 or torch.cuda.memory_reserved() - before < 2 * graphs.budget
    assert len(graphs) == 0  # the last was too large


def test_torch_backend_runs_without_triton(monkeypatch):
    from deixis.backends import triton_launch

    for module in (cuda_executor, triton_launch):
        monkeypatch.setattr(module, "has_triton", lambda device: False)
    model = Model(tiny.checkpoint("dino"), CUDA, "bfloat16")
    assert model._engine.steps.network is model._engine.network
    first, _, replayed = (detect_all(model, tiny.photo()) for _ in range(3))
    tiny.assert_same(first, replayed)


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-clevr"])
def test_training_with_padding_can_be_captured(name):
    network = tiny.checkpoint(name).network().to(CUDA)
    weights = [x for x in network.parameters() if x.requires_grad]
    pixels = torch.randn(2, 3, 96, 128, device=CUDA)
    padding = torch.zeros(2, 96, 128, dtype=torch.bool, device=CUDA)
    padding[1, 64:] = True
    ids = torch.arange(1000, 1012, device=CUDA).view(2, 6)
    tokens = Tokens(ids, ids % 6, padding=ids > 1009)

    def compute_gradients():
        loss = sum(layer.boxes.square().sum() for layer in network(pixels, tokens, padding).layers)
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return torch.cat([x.flatten() for x in gradients if x is not None])

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = compute_gradients()
    with torch.cuda.graph(graph, stream=stream):
        captured = compute_gradients()
    graph.replay()
    assert (captured - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["detr", "mdetr-masks", "grounding-dino"])
def test_explain_hooks_the_torch_network(name):
    model = load_on_gpu(name, "float32")
    explanation = model.explain(tiny.photo(), tiny.labels_for(model), 0)
    tiny.assert_same(explanation.detections, detect_all(model, tiny.photo()))
    assert explanation.traces


def test_kernel_compilation_failure_falls_back_to_torch(monkeypatch, caplog):
    from deixis.backends.triton import tiles

    model = Model(tiny.checkpoint("detr"), CUDA, "bfloat16")
    if model._engine.steps.network is model._engine.network:
        pytest.skip("Triton does not run here")
    monkeypatch.setattr(tiles, "select_attention_tile", lambda *_: tiles.Tile(16, 256, 128, 8, 4))
    assert len(detect_all(model, tiny.photo())) and "Triton kernel failed" in caplog.text
