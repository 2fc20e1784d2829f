"""What must hold for every network, on small ones."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import deixis
from deixis.backends.ops import Target
from deixis.nn.module import prepare_for_inference
from deixis.nn.text import Tokens
from deixis.predict.model import Model
from tests import tiny

pytestmark = pytest.mark.parametrize("name", tiny.ARCHITECTURES)


def detect(model, image, **options):
    return model.detect(image, tiny.labels_for(model), 0, **options)


def create_tokens(name, caption="a cat . red car ."):
    model = tiny.model(name)
    return None if model.classes else model._engine.tokenizing.encode_caption(caption).tokens


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_saving_gives_the_original_tensors(name, precision, tmp_path):
    model = tiny.model(name, precision)
    before = {key: tensor.clone() for key, tensor in model.checkpoint.tensors.items()}
    assert len(detect(model, tiny.photo()))
    model.save(tmp_path)
    again = deixis.load(tmp_path, "cpu", precision)
    again.save(tmp_path)  # over the file that it is mapped from
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == before.keys()
    assert all(torch.equal(saved[key], before[key]) for key in before)
    assert again.checkpoint.architecture == model.checkpoint.architecture
    assert again.checkpoint.card == model.checkpoint.card
    tiny.assert_same(detect(again, tiny.photo()), detect(model, tiny.photo()))


def test_batch_equals_single(name):
    model = tiny.model(name)
    sizes = [(150, 100), (300, 200), (150, 100), (100, 150), (150, 100)]
    photos = [tiny.photo(*size, seed) for seed, size in enumerate(sizes)]
    together = list(model.detect_each(photos, tiny.labels_for(model), 0, batch_size=4))
    for photo, detections in zip(photos, together, strict=True):
        alone = detect(model, photo)
        tiny.assert_same(detections, alone)
        if alone.masks is not None:
            assert np.mean(detections.masks.sum(0) != alone.masks.sum(0)) < 0.01
    assert np.abs(together[0].boxes - together[2].boxes).max() > 0.1  # the picture matters


@pytest.mark.parametrize("size", [(7350, 150), (16, 16), (1, 1), (97, 131), (1, 4000)])
def test_odd_sizes(name, size):
    detections = detect(tiny.model(name), tiny.photo(*size))
    assert len(detections) and detections.image_size == size
    assert detections.boxes.dtype == detections.scores.dtype == np.float32
    assert (detections.boxes >= 0).all() and (detections.boxes <= size * 2).all()
    assert (np.diff(detections.scores) <= 0).all()
    assert detections.masks is None or detections.masks.shape == (len(detections), *size[::-1])


@pytest.mark.parametrize("size", [(301, 403), (250, 3), (2, 90)])  # in chunks; maps one pixel wide
def test_packed_network_matches_eager_network(name, size):
    pixels = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(1))
    tokens = create_tokens(name)
    with torch.no_grad():
        plain = tiny.checkpoint(name).network()(pixels, tokens).last
    tuned = tiny.model(name).raw(pixels, tokens and "a cat . red car .")
    np.testing.assert_allclose(tuned.logits, plain.logits, atol=2e-4)
    np.testing.assert_allclose(tuned.boxes, plain.boxes, atol=1e-4)


def test_bfloat16_stays_near_float32(name):
    memories = []
    for precision in ("float32", "bfloat16"):
        engine = tiny.model(name, precision)._engine
        pixels = torch.randn(1, 3, 301, 403, generator=torch.Generator().manual_seed(1))
        with engine.enter_inference():
            outputs = engine.network(pixels, create_tokens(name))
        assert outputs.last.boxes.dtype == outputs.last.logits.dtype == torch.float32
        memories.append(outputs.memory)
    assert 0 < (memories[0] - memories[1]).norm() / memories[0].norm() < 0.03


def test_no_cpu_tensors_on_other_device(name):
    """The meta device refuses mixed devices as a GPU would, and needs no hardware."""
    meta, tokens = torch.device("meta"), create_tokens(name)
    network = prepare_for_inference(tiny.checkpoint(name).network(), Target(meta, torch.bfloat16))
    if tokens:
        tokens = Tokens(*(None if x is None else x.to(meta) for x in vars(tokens).values()))
    with torch.inference_mode():
        boxes = network(torch.empty(2, 3, 64, 96, device=meta), tokens).last.boxes
    assert (boxes.shape, boxes.dtype, boxes.device) == ((2, 12, 4), torch.float32, meta)


def test_gradients_reach_every_trainable_weight(name):
    detect(tiny.model(name), tiny.photo(96, 64), size=64)  # leaves its caches behind
    network = copy.deepcopy(tiny.checkpoint(name).network())
    random = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, 3, 64, 96, generator=random)
    outputs = network(pixels, create_tokens(name))
    terms = [x for layer in outputs.layers for x in vars(layer).values()]
    terms += [outputs.aligned_tokens, *outputs.answers.values(), *(outputs.selection or ())[1:]]
    if network.mask_head:
        image = network.encode_image(pixels)
        terms.append(network.mask_head(outputs.last.queries, outputs.memory, image))
    sum(
        (x * torch.randn(x.shape, generator=random)).sum() for x in terms if x is not None
    ).backward()
    for key, weight in network.named_parameters():
        if weight.requires_grad:
            assert weight.grad is not None and weight.grad.isfinite().all(), key
            # A softmax cancels a key's bias, and DETR's first queries are all zero.
            cancels = key.endswith("key.bias") or "transformer.decoder.0.attention" in key
            assert cancels or weight.grad.abs().sum() > 0, key


def test_outputs_are_invariant_to_text_padding(name):
    tokens = create_tokens(name)
    if tokens is None:
        with pytest.raises(deixis.DeixisError, match="takes no caption"):
            tiny.model(name).raw(torch.zeros(1, 3, 32, 32), "a cat")
        return
    count = tokens.ids.shape[1]
    padded = Tokens(
        F.pad(tokens.ids, (0, 3)),
        F.pad(tokens.positions, (0, 3)),
        None if tokens.blocks is None else F.pad(tokens.blocks, (0, 3), value=-1),
        torch.arange(count + 3)[None] >= count,
    )
    network = tiny.checkpoint(name).network()
    pixels = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(
            network(pixels, padded).last.boxes, network(pixels, tokens).last.boxes
        )


def test_outputs_are_invariant_to_threads_and_autocast(name):
    def settings():
        return (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.backends.mkldnn.enabled,
            torch.random.get_rng_state().tolist(),
        )

    stored, before = tiny.checkpoint(name), settings()
    photos = [tiny.photo(120 + 30 * (seed % 3), 100, seed) for seed in range(6)]
    alone = [detect(tiny.model(name), photo, size=200) for photo in photos]
    with torch.autocast("cpu", torch.bfloat16):
        model = Model(stored, torch.device("cpu"), "float32")
        tiny.assert_same(detect(model, photos[0], size=200), alone[0])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda photo: detect(model, photo, size=200), photos))
    for detections, expected in zip(results, alone, strict=True):
        tiny.assert_same(detections, expected)
    stream = model.detect_each(photos, tiny.labels_for(model))
    next(stream)
    assert settings() == before and not torch.is_inference_mode_enabled()
