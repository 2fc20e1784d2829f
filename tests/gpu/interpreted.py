"""The Triton kernels against the torch backend. test_interpreter.py runs this file on the CPU.

Triton reads TRITON_INTERPRET as it defines kernels, so the file needs a process of its own.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F

from deixis.backends import triton_launch
from deixis.backends.cuda_graphs import map_tensors
from deixis.backends.deformable import _Sample, sample_reference
from deixis.backends.ops import Target
from deixis.backends.triton import attention, reference, tiles
from deixis.backends.triton import deformable as triton_deformable
from deixis.backends.windows import WindowLayout
from deixis.networks.sam import Sam
from deixis.nn import deformable, fusion, layers, transformer
from deixis.nn.backbones import swin
from deixis.nn.backbones.hiera import HieraConfig
from deixis.nn.module import copy_modules, prepare_for_inference
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import Tokens
from tests import tiny
from tests.backends.test_kernels import (
    assert_close_in_norm,
    compute_with_gradients,
    create_sampling_inputs,
)

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
# The interpreter has no bfloat16.
LOW_PRECISION = (torch.float16, 2e-3) if DEVICE == "cpu" else (torch.bfloat16, 1e-2)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def verify_every_launch(monkeypatch):
    """Checks the references too: they must accept every correct kernel."""
    monkeypatch.setattr(triton_launch, "_verified_variants", AlwaysEmptySet())
    monkeypatch.setattr(triton_launch, "_MAX_RELATIVE_ERROR", 2e-3)


class AlwaysEmptySet(set):
    def update(self, _):
        pass


def prepare_for_triton(module):
    target = Target(torch.device(DEVICE), torch.float32, use_triton=True)
    return prepare_for_inference(copy_modules(module), target)


def move_to_device(value):
    return map_tensors(lambda x: x.to(DEVICE), value)


def sample_with_triton(values, shapes, *sampling_params):
    return _Sample.apply(triton_deformable, shapes, values, *sampling_params)


@pytest.mark.parametrize(
    ("shapes", "heads", "points", "channels", "dtype", "tolerance"),
    [
        ([(5, 7), (3, 4), (1, 2)], 2, 4, 16, torch.float32, 1e-4),
        ([(9, 4), (1, 1)], 3, 3, 5, torch.float32, 1e-4),
        ([(6, 5), (3, 3), (2, 2), (1, 1)], 2, 4, 32, *LOW_PRECISION),
    ],
)
def test_sampling_and_gradients_match_reference(shapes, heads, points, channels, dtype, tolerance):
    values, shapes, reference_points, offsets, logits = move_to_device(
        create_sampling_inputs(shapes, 9, heads, points, channels, 0)
    )
    arguments = (values.to(dtype), shapes, reference_points, offsets / 3, logits / 10)
    actual, expected = (
        compute_with_gradients(f, *arguments) for f in (sample_with_triton, sample_reference)
    )
    assert_close_in_norm(actual, expected, tolerance)


@pytest.mark.parametrize("invalid_offset", [torch.nan, torch.inf, -1e30])
def test_non_finite_offsets_sample_zeros(invalid_offset):
    values, shapes, reference_points, offsets, logits = move_to_device(
        create_sampling_inputs([(3, 4)] * 3, 2, 2, 4, 16, 0)
    )
    assert not sample_with_triton(
        values, shapes, reference_points, offsets.fill_(invalid_offset), logits
    ).any()


def assert_matches_torch(block, *arguments, **options):
    """The Triton backend matches the torch backend in float64."""
    for weight in block.requires_grad_(False).parameters():
        weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    prepared = prepare_for_triton(copy.deepcopy(block).to(DEVICE))
    assert prepared.backend.name == "triton"
    float64_inputs = map_tensors(
        lambda x: x.double() if x.is_floating_point() else x, (arguments, options)
    )
    expected = block.double()(*float64_inputs[0], **float64_inputs[1])
    with torch.inference_mode(), triton_launch.verify_new_kernels():
        actual = prepared(*move_to_device(arguments), **move_to_device(options))
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    assert_close_in_norm([x.cpu() for x in actual], [x.float() for x in expected], 2e-3)


@pytest.fixture(params=["few rows", "many rows"])
def row_threshold(request, monkeypatch):
    monkeypatch.setattr(tiles, "MANY_ROWS", 1 if request.param == "many rows" else 10**6)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu", "swish"])
def test_linear_matches_torch(activation):
    assert_matches_torch(
        layers.Linear(150, 37, activation), torch.randn(2, 9, 150), torch.randn(2, 9, 37)
    )


@pytest.mark.parametrize(
    ("channels", "side", "stride", "padding"),
    [(3, 7, 2, 3), (3, 4, 4, 0), (48, 3, 1, 1), (16, 1, 2, 0), (16, 1, 1, 0)],
)
def test_convolution_matches_torch(channels, side, stride, padding):
    conv, x = (
        layers.Conv(channels, 20, side, stride, "relu", padding=padding),
        torch.randn(2, channels, 5, 9),
    )
    assert_matches_torch(conv, x, torch.randn_like(conv(x)))


def test_layer_norm_matches_torch():
    assert_matches_torch(layers.LayerNorm(96), torch.randn(2, 21, 96) + 30)


@pytest.mark.parametrize(("groups", "channels"), [(32, 256), (3, 15)])
def test_group_norm_matches_torch(groups, channels):
    norm, x = (
        layers.GroupNorm(groups, channels).requires_grad_(False),
        torch.randn(2, channels, 5, 7) + 100,
    )
    norm.weight.normal_(), norm.bias.normal_()
    expected = F.group_norm(x, groups, norm.weight, norm.bias)
    assert_close_in_norm(
        [prepare_for_triton(norm.to(DEVICE))(x.to(DEVICE)).cpu()], [expected], 1e-4
    )


def test_feed_forward_matches_torch(row_threshold):
    assert_matches_torch(transformer.FeedForward(48, 80), torch.randn(2, 35, 48))


def test_attention_matches_torch(row_threshold):
    x, position, keys = torch.randn(2, 19, 48), torch.randn(19, 48), torch.randn(2, 40, 48)
    blocks = torch.arange(19) // 4
    assert_matches_torch(
        transformer.Attention(48, 2), x, position[None], (blocks[:, None] == blocks)[None, None]
    )
    assert_matches_torch(
        transformer.Attention(48, 2), x, position, torch.rand(2, 1, 1, 40) > 0.5, keys=keys
    )
    assert_matches_torch(transformer.Attention(48, 2), x, keys=keys, values=keys.flip(1))


def test_deformable_attention_matches_torch():
    shapes = ((4, 5), (2, 3))
    x, position = torch.randn(2, 26, 32), torch.randn(1, 26, 32)
    image = ImageFeatures(x, position, shapes, None, torch.ones(2, 2, 2))
    reference_points = deformable.compute_reference_points(image)
    assert_matches_torch(
        deformable.DeformableAttention(32, 2, 2, 4), x, position, reference_points, x, image
    )


@pytest.mark.parametrize(("words", "tokens"), [(3, 70), (35, 20), (5, 300)])
def test_fusion_matches_torch(words, tokens, monkeypatch):
    monkeypatch.setattr(attention, "_SPLIT_KEYS_THRESHOLD", 100)
    image, text = torch.randn(2, tokens, 48), torch.randn(2, words, 48)
    assert_matches_torch(fusion.Fusion(48, 2, 40), image, text, None, None)


@pytest.mark.parametrize(
    ("window", "shift", "shape"), [(7, 0, (8, 5)), (4, 2, (5, 8)), (9, 4, (3, 10))]
)
def test_swin_block_matches_torch(window, shift, shape, row_threshold):
    assert_matches_torch(
        swin.Block(48, 2, window, shift), torch.randn(2, shape[0] * shape[1], 48), shape
    )


@pytest.mark.parametrize("name", ["grounding-dino", "mdetr-masks"])
def test_network_matches_torch(name):
    ids = torch.arange(1000, 1005)[None]
    tokens = Tokens(ids, ids % 5) if tiny.ARCHITECTURES[name].text else None
    network, pixels = tiny.checkpoint(name).network(), torch.randn(1, 3, 33, 40)
    with torch.no_grad(), triton_launch.verify_new_kernels():
        expected = network(pixels, tokens)
        actual = prepare_for_triton(network.to(DEVICE))(*move_to_device((pixels, tokens)))
    assert_close_in_norm([actual.memory.cpu()], [expected.memory], 1e-2)
    boxes = [x.last.boxes.cpu().sort(1).values for x in (actual, expected)]
    assert_close_in_norm(boxes[:1], boxes[1:], 2e-2)


@pytest.mark.skipif(DEVICE == "cpu", reason="takes half a minute in the interpreter")
def test_sam_matches_torch():
    config = HieraConfig(24, 1, (1, 1, 2, 1), (8, 4, 6, 3), (3,), image_size=32)
    network, pixels = Sam(config).requires_grad_(False), torch.randn(1, 3, 32, 32)
    prompt = torch.rand(2, 2, 2) * 32, torch.tensor([[2, 3]] * 2)
    expected = network.decode_masks(network.encode_image(pixels), *prompt)
    # As in `Segmenter`, the torch backend prepares it first.
    if DEVICE == "cuda":
        network = prepare_for_inference(network, Target(torch.device(DEVICE), torch.float32))
    network = prepare_for_triton(network)
    with torch.no_grad(), triton_launch.verify_new_kernels():
        features = network.encode_image(pixels.to(DEVICE))
        actual = network.decode_masks(features, *move_to_device(prompt))
    assert_close_in_norm([x.cpu() for x in actual], expected, 1e-2)


@pytest.mark.parametrize("query_stride", [1, 2])
def test_window_attention_with_scale_and_no_bias_matches_torch(query_stride):
    block, layout = swin.Block(48, 2, 4, 0).requires_grad_(False), WindowLayout((6, 10), 4)
    x, residual = torch.randn(2, 60, 48), torch.zeros(2, 60 // query_stride**2, 48)

    def attend(block, x, residual):
        return block.backend.window_attention(
            *(x, block.attention, block.attention_norm, layout),
            residual=residual,
            scale=0.7,
            query_stride=query_stride,
        )

    expected = attend(block, x, residual)
    with torch.inference_mode(), triton_launch.verify_new_kernels():
        actual = attend(prepare_for_triton(block.to(DEVICE)), *move_to_device((x, residual)))
    assert_close_in_norm([actual.cpu()], [expected], 2e-3)


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_verification_rejects_a_small_error(factor, monkeypatch):
    monkeypatch.undo()  # the default tolerance
    monkeypatch.setattr(triton_launch, "_verified_variants", set())
    correct = reference.layer_norm
    monkeypatch.setattr(reference, "layer_norm", lambda *x: correct(*x) * factor)
    norm = prepare_for_triton(layers.LayerNorm(32))
    with triton_launch.verify_new_kernels(), pytest.raises(triton_launch.KernelMismatchError):
        norm(torch.randn(1, 4, 32, device=DEVICE))
