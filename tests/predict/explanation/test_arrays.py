import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from deixis import DeixisError
from deixis.nn.deformable import DeformableAttention
from deixis.predict.explanation import query_traces as tracing
from deixis.predict.explanation.hooks import HookRecorder
from tests import tiny


def assert_explains(explanation, detections):
    assert explanation.detections.to_dict() == detections.to_dict()
    assert explanation.traces
    for row, trace in enumerate(explanation.traces):
        assert (trace.label, trace.label_id) == (detections.labels[row], detections.label_ids[row])
        assert trace.boxes[-1].tolist() == detections.boxes[row].tolist()
        assert trace.scores[-1] == detections.scores[row]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_last_layer_equals_detect(name, precision):
    model = tiny.model(name, precision)
    labels = tiny.labels_for(model)
    explanation = model.explain(tiny.photo(), labels, 0)
    assert_explains(explanation, model.detect(tiny.photo(), labels, 0))
    assert len(explanation.traces) == 10


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("grounding-dino", [f"thing number {i}" for i in range(100)]),
        ("grounding-dino", {"猫": "cat", "vehicle": ["red car", "bus"]}),
        ("mdetr-masks", {"pet": ["cat", "dog", "fish"]}),
        ("dino", ["grass", "dog", "sky"]),
    ],
)
def test_chunks_phrases_and_filters(name, labels):
    model = tiny.model(name)
    explanation = model.explain(tiny.photo(), labels, 0, most=5)
    assert_explains(explanation, model.detect(tiny.photo(), labels, 0))
    assert len(explanation.traces) == min(5, len(explanation.detections))


@settings(max_examples=12)
@given(st.sampled_from(["detr", "dino", "mdetr-gqa", "grounding-dino"]), *[st.integers(1, 200)] * 2)
def test_images_of_any_shape(name, width, height):
    model, photo = tiny.model(name), tiny.photo(width, height)
    explanation = model.explain(photo, tiny.labels_for(model), 0, 32)
    assert_explains(explanation, model.detect(photo, tiny.labels_for(model), 0, 32))
    assert not re.search(r"[:,\[]-?(NaN|Infinity)\b", explanation.html())  # JSON has neither


def apply_attention(module, given, trace, layer, role):
    """[H, D]: the values, mixed as the trace says that they were."""
    if isinstance(module, DeformableAttention):
        shapes = given["image"].shapes
        values = module.value(given["memory"])[0].split([h * w for h, w in shapes])
        grids = torch.tensor(trace.points[layer]) / torch.tensor([150, 100]) * 2 - 1
        total = 0
        for level, (h, w) in enumerate(shapes):
            maps = values[level].T.reshape(module.heads, -1, h, w)
            samples = F.grid_sample(maps, grids[:, level, None], align_corners=False)[:, :, 0]
            total += (samples * torch.tensor(trace.point_weights[layer][:, level, None])).sum(-1)
        return total
    parts = {
        "attention": [trace.query_attention],
        "text_attention": [trace.word_attention],
        "cross_attention": [trace.image_attention, trace.word_attention],
    }[role]
    weights = torch.cat([torch.tensor(x[layer]).flatten(1) for x in parts if x is not None], 1)
    source = next(given[name] for name in ("values", "keys", "x") if name in given)
    values = module.value(source)[0].unflatten(-1, (module.heads, -1))
    return torch.einsum("hk,khd->hd", weights, values)


@pytest.mark.parametrize("name", ["detr", "dino-5scale-swin", "mdetr-clevr", "grounding-dino"])
def test_weights_and_points_reproduce_attention_output(name, monkeypatch):
    recorders = []
    monkeypatch.setattr(HookRecorder, "clear_calls", lambda self: recorders.append(self))
    model = tiny.model(name)
    trace = model.explain(tiny.photo(), None if model.classes else "red car", 0).traces[3]
    checked = 0
    with torch.inference_mode():
        for role, calls in recorders[0].calls.items():
            for layer, call in enumerate(list(calls)):
                module, given = call.module, call.arguments
                mixed = apply_attention(module, given, trace, layer, role).reshape(1, 1, -1)
                rebuilt = module.norm(module.output(mixed) + given["x"][:, trace.query])
                real = module.forward(**given)[:, None, trace.query]
                torch.testing.assert_close(rebuilt, real, atol=1e-4, rtol=0)
                checked += 1
    assert checked == (6 if name == "grounding-dino" else 4)


def test_anchors_tokens_and_shapes():
    model = tiny.model("grounding-dino")
    trace = model.explain(tiny.photo(), "cat, red car", 0).traces[0]
    decoding = trace.decoding
    assert decoding.tokens == ["[CLS]", "cat", ".", "red", "car", ".", "[SEP]"]
    own = [1] if trace.label == "cat" else [3, 4]
    assert decoding.token_scores[trace.query, own].mean() == pytest.approx(trace.scores[-1])
    assert (np.diff(decoding.anchor_scores) <= 1e-6).all()
    assert decoding.levels.tolist() == [[12, 18], [6, 9], [3, 5], [2, 3]]
    # An untrained box head leaves each anchor near its level's size.
    widths = (decoding.anchors[:, 2] - decoding.anchors[:, 0]) / 150
    assert np.abs(np.log2(widths / 0.05) - decoding.anchor_levels).max() < 1
    steps = {step.module: step for step in decoding.steps}
    assert steps["backbone"].inputs == {"pixels": [(1, 3, 96, 144)]}
    assert steps["decoder.layers.0.text_attention"].inputs["keys"] == [(1, 7, 64)]
    assert steps["class_heads.0"].outputs == [(1, 12, 7)]


def test_best_query_is_traced_without_detections():
    model = tiny.model("mdetr-gqa")
    explanation = model.explain(tiny.photo(), "cat, dog", 1)
    (trace,), best = explanation.traces, model.detect(tiny.photo(), "cat, dog", 0)[0]
    assert len(explanation.detections) == 0
    assert (trace.label, trace.scores[-1]) == (best.labels[0], best.scores[0])


def test_hooks_are_isolated_between_threads():
    model, photos = tiny.model("dino"), [tiny.photo(seed=seed) for seed in range(4)]
    alone = [model.explain(photo, None, 0) for photo in photos]

    def both(index):
        return model.explain(photos[index], None, 0), model.detect(photos[index], None, 0)

    with ThreadPoolExecutor(4) as pool:
        for (explanation, detections), expected in zip(
            pool.map(both, range(4)), alone, strict=True
        ):
            assert_explains(explanation, detections)
            assert np.array_equal(explanation.traces[0].points, expected.traces[0].points)
    assert not any(module._forward_hooks for module in model._engine.network.modules())


@pytest.mark.parametrize("most", [0, tracing.MAX_TRACES + 1, 2.5])
def test_the_number_of_traces_is_checked(most):
    with pytest.raises(DeixisError, match="from 1 to 100"):
        tiny.model("detr").explain(tiny.photo(), most=most)
