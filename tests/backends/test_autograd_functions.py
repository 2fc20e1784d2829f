"""The memory-saving backward passes against autograd."""

import pytest
import torch
import torch.nn.functional as F

from deixis.backends.torch import autograd_functions
from tests.backends.test_kernels import assert_close_in_norm


def create_tensors(*shapes, trained=True):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(x, generator=generator).requires_grad_(trained) for x in shapes]


def compute_with_gradients(result, inputs):
    output_gradient = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return [result.detach(), *torch.autograd.grad(result, inputs, output_gradient)]


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("rows", [1, 700, 1537])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_recomputed_ffn_gradients_match_autograd(activation, rows, trained, monkeypatch):
    monkeypatch.setattr(autograd_functions, "_CHUNK_ELEMENTS", 1)
    (x,), weights = (
        create_tensors((2, rows, 6)),
        create_tensors((20, 6), (20,), (5, 20), (5,), trained=trained),
    )
    expected = F.linear(getattr(F, activation)(F.linear(x, *weights[:2])), *weights[2:])
    actual = autograd_functions.feed_forward_recomputed(x, weights[:2], activation, weights[2:])
    inputs = [x, *weights] if trained else [x]
    assert_close_in_norm(
        compute_with_gradients(actual, inputs), compute_with_gradients(expected, inputs), 1e-5
    )


@pytest.mark.parametrize("batch", [(), (3,)])
def test_low_precision_grad_linear_rounds_only_gradients(batch):
    inputs = x, weight, bias = create_tensors((3, 50, 16), (*batch, 7, 16), (*batch, 7))
    expected = compute_with_gradients(x @ weight.mT + bias[..., None, :], inputs)
    actual = compute_with_gradients(
        autograd_functions.linear_with_low_precision_grad(x, weight, bias, torch.bfloat16), inputs
    )
    assert_close_in_norm(actual[:1], expected[:1], 1e-6)
    assert_close_in_norm(actual[1:], expected[1:], 1e-2)


def test_cast_cache_is_shared_and_invalidated_by_writes():
    x = create_tensors((4,))[0] * 2
    with torch.no_grad():
        autograd_functions.cast_cached(x, torch.bfloat16)
    first = autograd_functions.cast_cached(x, torch.bfloat16)
    assert first.requires_grad and autograd_functions.cast_cached(x, torch.bfloat16) is first
    assert torch.equal(autograd_functions.cast_cached(x.add_(1), torch.bfloat16), x.bfloat16())
