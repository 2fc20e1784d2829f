"""The portable kernels against their reference implementations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis.backends.chunking import map_chunks
from deixis.backends.deformable import sample, sample_reference
from deixis.nn.fusion import Fusion

sides = st.integers(1, 9)


def create_sampling_inputs(shapes, queries, heads, points, channels, seed):
    random, levels = torch.Generator().manual_seed(seed), len(shapes)
    values = torch.randn(2, sum(h * w for h, w in shapes), heads, channels, generator=random)
    reference_points = torch.rand(2, queries, levels, 4, generator=random)
    offsets = torch.randn(2, queries, heads, levels, points, 2, generator=random)
    logits = torch.randn(2, queries, heads, levels * points, generator=random) * 20
    return values, tuple(shapes), reference_points, offsets, logits


@pytest.mark.parametrize(("heads", "points", "channels"), [(8, 4, 32), (3, 1, 5)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@given(
    shapes=st.lists(st.tuples(sides, sides), min_size=4, max_size=4),
    queries=st.sampled_from([1, 7, 1100]),
    seed=st.integers(0, 99),
)
def test_numba_sampling_matches_reference(
    heads, points, channels, dtype, tolerance, shapes, queries, seed
):
    values, *rest = create_sampling_inputs(shapes, queries, heads, points, channels, seed)
    with torch.inference_mode():
        actual = sample(values.to(dtype), *rest)
    expected = sample_reference(values.to(dtype), *rest)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("invalid_offset", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_non_finite_offsets_sample_zeros(invalid_offset):
    values, shapes, reference_points, offsets, logits = create_sampling_inputs(
        [(3, 4)] * 4, 5, 8, 4, 32, 0
    )
    with torch.inference_mode():
        assert not sample(
            values, shapes, reference_points, offsets.fill_(invalid_offset), logits
        ).any()


def compute_with_gradients(function, values, shapes, *sampling_params):
    tensors = [x.clone().requires_grad_() for x in (values, *sampling_params)]
    result = function(tensors[0], shapes, *tensors[1:])
    output_gradient = torch.arange(result.numel()).sin().view_as(result).to(result)
    return [result, *torch.autograd.grad(result, tensors, output_gradient)]


def assert_close_in_norm(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a - b).float().norm() <= tolerance * b.float().norm() + 1e-6


@pytest.mark.parametrize(
    ("heads", "points", "channels", "dtype", "tolerance"),
    [(3, 1, 5, torch.float32, 1e-4), (8, 4, 32, torch.bfloat16, 1e-2)],
)
@given(shapes=st.lists(st.tuples(sides, sides), min_size=4, max_size=4), seed=st.integers(0, 99))
def test_numba_sampling_gradients_match_reference(
    heads, points, channels, dtype, tolerance, shapes, seed
):
    values, shapes, reference_points, offsets, logits = create_sampling_inputs(
        shapes, 7, heads, points, channels, seed
    )
    arguments = (values.to(dtype), shapes, reference_points, offsets / 3, logits / 10)
    actual, expected = (compute_with_gradients(f, *arguments) for f in (sample, sample_reference))
    assert "Sample" in actual[0].grad_fn.name()
    assert_close_in_norm(actual, expected, tolerance)


def test_sampling_gradients_match_finite_differences():
    values, shapes, reference_points, offsets, logits = create_sampling_inputs(
        [(3, 4), (2, 2)] * 2, 4, 3, 1, 5, 0
    )
    tensors = [values, reference_points, offsets / 3, logits / 10]
    result, *gradients = compute_with_gradients(sample, tensors[0], shapes, *tensors[1:])
    output_gradient = torch.arange(result.numel()).sin().view_as(result)
    for index, gradient in enumerate(gradients):
        step = 1e-7 * torch.arange(gradient.numel()).cos().view_as(gradient).double()
        ends = []
        for sign in (1, -1):
            perturbed = [
                x.double() + (sign * step if i == index else 0) for i, x in enumerate(tensors)
            ]
            ends.append((sample(perturbed[0], shapes, *perturbed[1:]) * output_gradient).sum())
        slope = float(ends[0] - ends[1]) / 2
        assert float((gradient * step).sum()) == pytest.approx(slope, rel=1e-3)


def test_deformable_gradients_do_not_depend_on_threads(monkeypatch):
    arguments = create_sampling_inputs([(5, 4)] * 4, 2100, 3, 1, 5, 0)
    runs = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(compute_with_gradients(sample, *arguments))
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))
    assert_close_in_norm(runs[0], compute_with_gradients(sample_reference, *arguments), 1e-4)


def test_export_and_meta_device_use_reference_sampling():
    values, shapes, *sampling_params = create_sampling_inputs([(3, 4)] * 4, 5, 3, 1, 5, 0)
    assert sample(values.to("meta"), shapes, *(x.to("meta") for x in sampling_params)).shape == (
        2,
        5,
        15,
    )

    class Sampler(torch.nn.Module):
        def forward(self, values, *sampling_params):
            return sample(values, shapes, *sampling_params)

    assert "grid_sampler" in str(torch.export.export(Sampler(), (values, *sampling_params)).graph)


@given(rows=st.integers(1, 400), size=st.integers(1, 70))
def test_map_chunks_covers_every_row(rows, size):
    x = torch.arange(2.0 * rows).view(2, rows)
    with torch.inference_mode():
        doubled, same = map_chunks(lambda x: (2 * x, x[..., None]), x, chunk_rows=size)
    assert torch.equal(doubled, 2 * x) and torch.equal(same[..., 0], x)


def test_folded_fusion_matches_published_outputs_and_gradients():
    torch.manual_seed(0)
    layer = Fusion(8, 2, 12).double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    image, text = torch.randn(2, 11, 8).double(), torch.randn(2, 3, 8).double()

    def compute_published_fusion(image, text):
        image, text = layer.image_norm(image), layer.text_norm(text)
        q, v = (f(image).view(2, -1, 2, 6) for f in (layer.image_query, layer.image_value))
        k, w = (f(text).view(2, -1, 2, 6) for f in (layer.text_key, layer.text_value))
        scores = torch.einsum("bnhd,bthd->bhnt", q, k) / 6**0.5
        image_update = torch.einsum("bhnt,bthd->bnhd", scores.softmax(3), w).flatten(2)
        text_update = torch.einsum("bhnt,bnhd->bthd", scores.softmax(2), v).flatten(2)
        return (
            image + layer.image_scale * layer.image_output(image_update),
            text + layer.text_scale * layer.text_output(text_update),
        )

    def add_gradients(outputs):
        loss = sum(x.sin().sum() for x in outputs)
        return outputs, torch.autograd.grad(loss, list(layer.parameters()))

    torch.testing.assert_close(
        add_gradients(layer(image, text, None, None)),
        add_gradients(compute_published_fusion(image, text)),
    )


@pytest.mark.parametrize("offset", [4, 200])
def test_fusion_does_not_overflow_float16(offset):
    torch.manual_seed(0)
    layer = Fusion(16, 2, 16).requires_grad_(False)
    layer.image_norm.bias[0], layer.text_scale[:] = offset, 1
    layer.text_key.weight.mul_(0.01), layer.text_key.bias.mul_(0.01)  # near-uniform attention
    image, text = torch.randn(1, 30000, 16), torch.randn(1, 3, 16)
    expected = layer(image, text, None, None)
    layer.text_value.half(), layer.text_output.half()
    assert_close_in_norm(layer(image, text, None, None), expected, 2e-3)
