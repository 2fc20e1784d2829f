"""The x86 kernels against the torch backend. Every buffer has a guard page."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import _disable_current_modes

import deixis
from deixis.backends import x86
from deixis.backends.deformable import sample_reference
from deixis.backends.devices import choose_precision
from deixis.backends.ops import TORCH, X86, Target
from deixis.backends.windows import WindowLayout
from deixis.backends.x86 import bi_attention, dsl, jit, sampling, winograd
from deixis.backends.x86.gemm import pack
from deixis.backends.x86.lazy import LazyTensor
from deixis.nn.backbones import swin
from deixis.nn.layers import Conv, GroupNorm, LayerNorm, Linear
from deixis.nn.module import copy_modules, prepare_for_inference
from deixis.predict.model import Model
from tests import tiny
from tests.backends.guard_pages import GuardPages

CPU = torch.device("cpu")
# Of the root mean square, for inputs drawn from a normal distribution.
ERRORS = {torch.float32: 2e-6, torch.int16: 1e-3, torch.bfloat16: 1e-2, torch.int8: 4e-2}
ACTIVATIONS = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu, "swish": F.silu}
seeds = st.integers(0, 99)
few_examples = settings(max_examples=25, deadline=None, derandomize=True)


def require_kernels(dtype):
    """Skips by the CPU's flags alone, so that kernels that fail to activate fail the tests."""
    flags = {torch.float32: [], torch.bfloat16: ["avx512bf16"]}.get(dtype, ["avx512vnni"])
    is_capable = (
        sys.platform == "linux"
        and os.environ.get("DEIXIS_AVX512") != "0"
        and torch.backends.cpu.get_cpu_capability() in (["AVX512"] if flags else ["AVX2", "AVX512"])
        and all(map(x86.has_cpu_feature, flags))
        and not (dtype == torch.bfloat16 and x86.has_cpu_feature("amx-tile"))
    )
    return pytest.mark.skipif(not is_capable, reason=f"no x86 kernels for {dtype} on this machine")


def parametrize_dtypes(*dtypes):
    cases = [pytest.param(x, marks=require_kernels(x)) for x in dtypes]
    return pytest.mark.parametrize("dtype", cases)


def prepare(module, dtype=torch.float32):
    return prepare_for_inference(copy_modules(module.requires_grad_(False)), Target(CPU, dtype))


def load_model(*arguments):
    with _disable_current_modes():  # cached models would keep thousands of memory mappings
        return tiny.model(*arguments)


def pack_layer(layer, weight):
    layer.backend = X86
    layer.replace_weights(weight, None)
    return layer


def create_normal(seed, *shapes):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random) for shape in shapes]


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.float() - expected).square().mean().sqrt() <= ERRORS[dtype] * max(
        1, expected.abs().max() / 3
    )


@pytest.fixture(autouse=True)
def use_three_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(autouse=True)
def enable_guard_pages(monkeypatch):
    monkeypatch.setattr("deixis.backends.arena._SMALL_BYTES", float("inf"))
    with GuardPages():
        yield


@require_kernels(torch.float32)
def test_x86_backend_is_active():
    assert load_model("detr")._engine.backend == "x86"


@require_kernels(torch.float32)
@pytest.mark.parametrize("offset", [64, -1])
def test_guard_pages_reject_out_of_bounds_access(offset, tmp_path):
    tensors = [torch.ones(16), torch.ones(16)]
    with (tmp_path / "sink").open("wb") as file:  # the system call fails instead of crashing
        addresses = [ctypes.c_void_p(x.data_ptr() + offset) for x in tensors]
        assert sorted(ctypes.CDLL(None).write(file.fileno(), x, 1) for x in addresses) == [-1, 1]


@parametrize_dtypes(*ERRORS)
@few_examples
@given(
    rows=st.sampled_from([1, 5, 97, 1500]),
    inputs=st.sampled_from([3, 20, 64]),
    layer=st.sampled_from([(5, "swish"), (96, "gelu"), (128, "none"), (200, "relu")]),
    seed=seeds,
)
def test_linear_matches_torch(dtype, rows, inputs, layer, seed):
    outputs, activation = layer
    x, weight, bias = create_normal(seed, (2, rows, inputs), (outputs, inputs), (outputs,))
    weight, residual = weight * inputs**-0.5, bias.flip(0)  # which is broadcast
    actual = pack_layer(
        Linear(inputs, outputs, activation), pack(weight, bias, dtype, torch.float32)
    )(x, residual)
    assert_near(actual, ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual, dtype)


@parametrize_dtypes(*ERRORS)
@few_examples
@given(
    sides=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    layer=st.sampled_from([(3, 7, 2, 1), (8, 3, 1, 1), (6, 3, 2, 2), (8, 1, 2, 1), (8, 1, 1, 1)]),
    seed=seeds,
)
def test_convolution_matches_torch(dtype, sides, layer, seed):
    channels, size, stride, dilation = layer
    x, weight, bias = create_normal(seed, (2, channels, *sides), (16, channels, size, size), (16,))
    weight, padding = weight * weight[0].numel() ** -0.5, size // 2 * dilation
    expected = F.conv2d(x, weight, bias, stride, padding, dilation)
    packed = pack(weight, bias, dtype, torch.float32, dilation)
    conv = pack_layer(Conv(channels, 16, size, stride, "relu", dilation=dilation), packed)
    actual = conv(x, expected.flip(0))
    assert_near(actual, (expected + expected.flip(0)).relu(), dtype)


@parametrize_dtypes(torch.float32, torch.bfloat16)
@few_examples
@given(
    sides=st.tuples(st.integers(1, 30), st.integers(1, 30)), has_residual=st.booleans(), seed=seeds
)
def test_winograd_matches_torch(dtype, sides, has_residual, seed):
    x, weight, bias = create_normal(seed, (2, 64, *sides), (128, 64, 3, 3), (128,))
    geometry, weight = ([1, 1], [1, 1], [1, 1], 1), weight / 24
    assert winograd.supports_winograd(weight, geometry, dtype)
    expected = F.conv2d(x, weight, bias, padding=1)
    packed, residual = (
        winograd.pack_winograd(weight, bias, dtype),
        expected.flip(0) if has_residual else None,
    )
    actual = pack_layer(Conv(64, 128, 3, 1, "relu"), packed)(x, residual)
    assert_near(actual, (expected + expected.flip(0) * has_residual).relu(), dtype)


@parametrize_dtypes(torch.float32, torch.bfloat16)
@few_examples
@given(
    sides=st.tuples(st.integers(1, 21), st.integers(1, 21)),
    layer=st.sampled_from([(32, 3, 1), (24, 5, 2), (5, 3, 2), (16, 5, 1)]),
    seed=seeds,
)
def test_depthwise_convolution_and_channel_scaling_match_torch(dtype, sides, layer, seed):
    channels, side, stride = layer
    conv = Conv(
        channels, channels, side, stride, "swish", norm=True, same_padding=True, groups=channels
    ).requires_grad_(False)
    x, weight, gate = create_normal(
        seed, (2, channels, *sides), conv.weight.shape, (2, channels, 1, 1)
    )
    conv.weight.copy_(weight / side), conv.norm.bias.copy_(gate[0].flatten())
    expected, packed = conv(x), prepare(conv, dtype)
    with torch.inference_mode():
        actual = packed(x.to(dtype))
        assert_near(actual, expected, dtype)
        assert_near(X86.average_pixels(actual), expected.mean((2, 3), keepdim=True), dtype)
        assert_near(X86.scale_channels(actual, gate), expected * gate, dtype)


@require_kernels(torch.float32)
@few_examples
@given(sides=st.tuples(st.integers(1, 9), st.integers(1, 9)), groups=st.sampled_from([1, 3, 8]))
def test_group_norm_is_precise_with_large_mean(sides, groups):
    norm = GroupNorm(groups, groups * 6).requires_grad_(False)
    x, weight, bias = create_normal(groups, (2, groups * 6, *sides), (groups * 6,), (groups * 6,))
    norm.weight.copy_(weight), norm.bias.copy_(bias)
    expected = F.group_norm((x + 100).double(), groups, weight.double(), bias.double())
    torch.testing.assert_close(prepare(norm)(x + 100), expected.float(), atol=1e-4, rtol=0)


@parametrize_dtypes(torch.int8, torch.int16)
def test_integer_sums_do_not_overflow(dtype):
    length = 100_000 if dtype == torch.int8 else 1024
    x, weight = torch.ones(1, length), torch.ones(16, length)
    y = pack_layer(Linear(length, 16), pack(weight, None, dtype, torch.float32))(x)
    torch.testing.assert_close(y, F.linear(x, weight), rtol=0.01, atol=0)


@require_kernels(torch.float32)
def test_mismatched_shapes_are_rejected():
    layer = prepare(Linear(8, 16))
    with pytest.raises(ValueError, match="does not match"):
        layer(torch.ones(2, 4))
    with pytest.raises(RuntimeError):
        layer(torch.ones(2, 8), torch.ones(3, 16))


@parametrize_dtypes(torch.float32, torch.bfloat16)
@few_examples
@given(
    queries=st.sampled_from([1, 7, 400]),
    keys=st.integers(1, 140),
    heads=st.sampled_from([(1, 64), (3, 16), (8, 32)]),
    seed=seeds,
)
def test_attention_matches_torch(dtype, queries, keys, heads, seed):
    (heads, size), scale = heads, 0.1 if seed % 2 else None
    shapes = [(2, n, heads * size) for n in (queries, keys, keys)]
    q, k, v = (x.to(dtype) for x in create_normal(seed, *shapes))
    with torch.inference_mode():
        actual = X86.attention(q, k, v, heads, scale=scale)
    assert_near(actual, TORCH.attention(q.float(), k.float(), v.float(), heads, scale=scale), dtype)


@parametrize_dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(("keys", "size"), [(2561, 80), (2560, 96)])
def test_attention_over_key_blocks_matches_torch(dtype, keys, size):
    q, k, v = create_normal(0, *[(2, n, 2 * size) for n in (101, keys, keys)])
    k = k * torch.linspace(0.5, 2, keys)[:, None]  # later blocks raise the maximum score
    q, k, v = (x.to(dtype) for x in (q, k, v))
    with torch.inference_mode():
        actual = X86.attention(q, k, v, 2)
    assert_near(actual, TORCH.attention(q.float(), k.float(), v.float(), 2), dtype)


@require_kernels(torch.float32)
@few_examples
@given(
    sides=st.tuples(st.integers(1, 12), st.integers(1, 12)), width=st.integers(1, 40), seed=seeds
)
def test_max_pool_and_layer_norm_match_torch(sides, width, seed):
    x, weight, bias = create_normal(seed, (2, width, *sides), (width,), (width,))
    rows = x.movedim(1, 3) + 3

    norm = LayerNorm(width, 0.01).requires_grad_(False)
    norm.weight.copy_(weight), norm.bias.copy_(bias)
    with torch.inference_mode():
        assert torch.equal(X86.max_pool(x), F.max_pool2d(x, 3, 2, 1))
    torch.testing.assert_close(X86.fuse_rowwise(prepare(norm), rows), norm(rows), atol=2e-5, rtol=0)


@parametrize_dtypes(torch.float32, torch.bfloat16)
@few_examples
@given(
    sides=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=5, max_size=5),
    sizes=st.sampled_from([(8, 4, 4, 32), (3, 5, 4, 16), (2, 3, 1, 48)]),
    invalid_offset=st.sampled_from([0, torch.nan, torch.inf, -torch.inf, 1e30]),
    seed=seeds,
)
def test_sampling_matches_reference(dtype, sides, sizes, invalid_offset, seed):
    heads, levels, points, channels = sizes
    shapes = tuple(sides[:levels])
    values, reference_points, offsets, logits = create_normal(
        seed,
        (2, sum(h * w for h, w in shapes), heads, channels),
        (2, 9, levels, 4),
        (2, 9, heads, levels, points, 2),
        (2, 9, heads, levels * points),
    )
    values, reference_points, logits = values.to(dtype), reference_points.sigmoid(), logits * 10
    expected = sample_reference(values.float(), shapes, reference_points, offsets, logits)
    if invalid_offset:
        offsets[0, 0], expected[0, 0] = invalid_offset, 0
    rows = (LazyTensor.wrap(x.flatten(2)) for x in (reference_points, offsets, logits))
    assert_near(sampling.sample(values, shapes, *rows).materialize(), expected, dtype)


@parametrize_dtypes(torch.float32, torch.bfloat16)
@few_examples
@given(rows=st.sampled_from([1, 7, 4099]), tokens=st.integers(1, 40), width=st.integers(1, 70))
def test_fusion_softmaxes_match_torch(dtype, rows, tokens, width):
    scores, x = create_normal(0, (rows, 3 * tokens), (rows, width))
    scores, x = scores * 3 - 200, x.to(dtype)
    row_softmax = bi_attention.softmax_per_head(LazyTensor.wrap(scores), 3, dtype).materialize()
    assert_near(row_softmax, scores.unflatten(1, (3, -1)).softmax(2).flatten(1), dtype)
    maxima, exp_sums, sums = bi_attention.pool_columns(scores, x)
    weights = maxima.softmax(0)
    pooled = (sums * (weights / (weights * exp_sums).sum(0))[..., None]).sum(0)
    assert_near(pooled, (scores.double().softmax(0).T @ x.double()).float(), dtype)


def compute_logits(model, pixels):
    """Logits before any choice of queries, which rounding can change."""
    raw = model.raw(pixels, None if model.classes else "cat . red car")
    return raw.logits if raw.selection_logits is None else np.sort(raw.selection_logits.max(2))


def create_pixels(count=1, height=620, width=45):
    return create_normal(0, (count, 3, height, width))[0]  # tall enough for strips


@require_kernels(torch.float32)
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_networks_match_onednn(name, monkeypatch):
    monkeypatch.setattr("deixis.backends.x86.ops._MAX_FUSION_SCORES", 2000)
    modules = dict(load_model(name)._engine.network.named_modules())
    assert {
        module.backend.name
        for key, module in modules.items()
        if hasattr(module, "backend") and not key.startswith("text_encoder")
    } == {"x86"}
    actual = compute_logits(load_model(name), create_pixels(2))
    monkeypatch.setattr(x86, "supports", lambda _: False)
    expected = compute_logits(Model(load_model(name).checkpoint, CPU, "float32"), create_pixels(2))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@require_kernels(torch.int8)
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_int8_is_close_to_float32_for_any_batch_and_history(name):
    model, batch = load_model(name, "int8"), create_pixels(2)
    batch[1] *= 30
    individual, reference = (
        compute_logits(model, batch[:1]),
        compute_logits(load_model(name), batch[:1]),
    )
    error = np.abs(individual - reference).mean() / np.abs(reference).mean()
    assert 0 < error < 0.05
    assert (
        np.abs(compute_logits(model, batch)[:1] - individual).mean()
        <= error * np.abs(reference).mean()
    )
    assert np.array_equal(compute_logits(model, batch[:1]), individual)


@require_kernels(torch.int8)
@pytest.mark.parametrize("name", ["detr", "grounding-dino"])
@pytest.mark.parametrize(
    ("precision", "feature", "present"),
    [
        ("int8", "avx512bf16", False),
        pytest.param("bfloat16", "amx-tile", True, marks=require_kernels(torch.bfloat16)),
        ("bfloat16", "avx512vnni", False),
    ],
)
def test_other_cpu_feature_sets_are_close_to_float32(
    name, precision, feature, present, monkeypatch
):
    has_feature = x86.has_cpu_feature
    monkeypatch.setattr(
        x86, "has_cpu_feature", lambda x: present if x == feature else has_feature(x)
    )
    x86.supports.cache_clear()
    try:
        rounded = compute_logits(
            Model(load_model(name).checkpoint, CPU, precision), create_pixels()
        )
    finally:
        monkeypatch.undo()
        x86.supports.cache_clear()
    reference = compute_logits(load_model(name), create_pixels())
    assert np.abs(rounded - reference).mean() < 0.05 * np.abs(reference).mean()


@pytest.mark.slow
@pytest.mark.skipif(not x86.has_avx512(), reason="the other tests have run on AVX2, or cannot")
def test_kernels_pass_with_avx2():
    some = "not test_networks or (test_networks and (panoptic or mm-grounding))"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", some]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def test_int8_is_rejected_on_unsupported_hardware(monkeypatch):
    with pytest.raises(deixis.DeixisError, match="or device cpu"):
        choose_precision("int8", torch.device("cuda"))
    assert choose_precision("auto", CPU) != "int8"
    monkeypatch.setattr(x86, "supports", lambda _: False)
    with pytest.raises(deixis.DeixisError, match="AVX-512 VNNI"):
        choose_precision("int8", CPU)


@require_kernels(torch.float32)
def test_model_is_thread_safe():
    model, batch = load_model("grounding-dino"), create_pixels(6, 300, 300)
    with _disable_current_modes():
        expected = [compute_logits(model, x[None]) for x in batch]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_allclose(
            list(pool.map(lambda x: compute_logits(model, x[None]), batch)), expected, atol=1e-5
        )


@require_kernels(torch.float32)
@few_examples
@given(
    sides=st.tuples(st.integers(6, 11), st.integers(6, 11)),
    groups=st.sampled_from([2, 32]),
    multiplier=st.sampled_from([1, 2]),
    geometry=st.sampled_from(
        [(3, 1, 1, 1), (3, 2, 1, 1), (5, 2, 2, 1), (3, 2, 0, 1), (3, 1, 2, 2)]
    ),
    activation=st.sampled_from(list(ACTIVATIONS)),
    has_residual=st.booleans(),
)
def test_grouped_convolution_matches_torch(
    sides, groups, multiplier, geometry, activation, has_residual
):
    size, stride, padding, dilation = geometry
    options = {"padding": padding, "dilation": dilation, "groups": groups}
    conv = Conv(32, 32 * multiplier, size, stride, activation, **options).requires_grad_(False)
    (x,) = create_normal(0, (2, 32, *sides))
    residual = conv(x).flip(0) if has_residual else None
    expected = conv(x, residual)
    with torch.inference_mode():
        assert_near(prepare(conv)(x, residual), expected, torch.float32)


@require_kernels(torch.float32)
@pytest.mark.parametrize(("stride", "groups", "backend"), [(2, 32, "x86"), (1, 2, "torch")])
def test_grouped_convolution_of_even_input_selects_backend_and_matches(stride, groups, backend):
    conv, (x,) = Conv(32, 32, 3, stride, groups=groups), create_normal(0, (1, 32, 8, 8))
    prepared, expected = prepare(conv), conv(x)
    assert prepared.backend.name == backend
    with torch.inference_mode():
        assert_near(prepared(x), expected, torch.float32)


@require_kernels(torch.float32)
def test_packing_rejects_unsupported_groups():
    with pytest.raises(ValueError, match="groups=2"):
        X86.pack_conv(Conv(32, 32, 3, groups=2), Target(CPU, torch.float32))


@pytest.mark.parametrize(
    "backend", [pytest.param(X86, marks=require_kernels(torch.float32)), TORCH]
)
def test_residual_is_overwritten_only_on_request(backend, monkeypatch):
    monkeypatch.setattr(Target, "select_backend", lambda *_: backend)
    first, second = Conv(32, 32).requires_grad_(False), Conv(32, 32).requires_grad_(False)
    x = create_normal(0, (1, 32, 5, 7))[0].contiguous(memory_format=torch.channels_last)
    original, expected = x.clone(), second(first(x), x)
    first, second = prepare(first), prepare(second)
    with torch.inference_mode():
        assert_near(backend.fuse_convs(lambda x: second(first(x), x), x), expected, torch.float32)
        assert torch.equal(x, original)
        y = backend.fuse_convs(lambda x: second(first(x), x, overwrite_residual=True), x)
    assert y.data_ptr() == x.data_ptr()
    assert_near(y, expected, torch.float32)


@pytest.mark.parametrize(
    "backend", [pytest.param(X86, marks=require_kernels(torch.float32)), TORCH]
)
@pytest.mark.parametrize("query_stride", [1, 2])
@pytest.mark.parametrize("head_dim", [16, 24])
def test_window_attention_matches_explicit_partitioning(backend, query_stride, head_dim):
    channels, side = 2 * head_dim, 4 // query_stride
    block, (x,) = (
        swin.Block(channels, 2, 4, 0).requires_grad_(False),
        create_normal(0, (2, 60, channels)),
    )
    padded = F.pad(block.attention_norm(x).view(2, 6, 10, -1), (0, 0, 0, 2, 0, 2))
    windows = padded.view(2, 2, 4, 3, 4, -1).transpose(2, 3).reshape(12, 4, 4, -1)
    q, k, v = (layer(windows).movedim(3, 1) for layer in block.attention.qkv)
    q, k, v = (y.reshape(12, 2, head_dim, -1).mT for y in (F.max_pool2d(q, query_stride), k, v))
    y = block.attention.output(((q @ k.mT * 0.7).softmax(-1) @ v).transpose(1, 2).flatten(2))
    y = y.view(2, 2, 3, side, side, -1).transpose(2, 3).reshape(2, 2 * side, 3 * side, -1)
    expected = y[:, : 6 // query_stride, : 10 // query_stride].flatten(1, 2)
    block = prepare(block) if backend is X86 else block
    with torch.inference_mode():
        actual = backend.window_attention(
            *(x, block.attention, block.attention_norm, WindowLayout((6, 10), 4)),
            residual=torch.ones_like(expected),
            scale=0.7,
            query_stride=query_stride,
        )
    assert_near(actual, expected + 1, torch.float32)


@require_kernels(torch.float32)
@pytest.mark.parametrize("compare", [lambda a: a < 1, lambda a: a == 1, lambda a: a])
def test_python_condition_on_kernel_value_raises(compare):
    @jit.kernel
    def branch(count):
        if compare(count):
            dsl.prefetch(count)

    with pytest.raises(TypeError, match="emit_if"):
        branch()
