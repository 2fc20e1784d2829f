"""`detect`'s forward pass, with selected queries traced through the decoder."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deixis.core.boxes import to_pixel_boxes
from deixis.core.detections import Detections
from deixis.core.errors import DeixisError, TaskError
from deixis.networks.base import Outputs
from deixis.nn.deformable import DeformableAttention
from deixis.nn.positions import ImageFeatures
from deixis.predict.detection import EncodedPrompt, PromptChunk
from deixis.predict.engine import Engine
from deixis.predict.explanation.hooks import (
    DECODER_LAYERS,
    HookRecorder,
    compute_attention_weights,
    compute_sampling_points,
)
from deixis.predict.explanation.result import Decoding, Explanation, Step, Trace
from deixis.predict.postprocessing import scoring
from deixis.predict.postprocessing.results import DetectionsBuilder, QueryPredictions
from deixis.predict.preprocessing.images import PreprocessedImage, normalize_pixels

MAX_TRACES = 100


def explain(search: EncodedPrompt, preprocessed: PreprocessedImage, most: int) -> Explanation:
    engine = search.engine
    _check_arguments(engine, most)
    recorder = HookRecorder(engine.network)
    # Where a label has several phrases, each can find an object that is then reported once.
    candidates = min(most * (len(search.passes) + len(search.prompt.further)), MAX_TRACES)
    predictions: list[QueryPredictions] = []
    traces: list[Trace] = []
    below_threshold: list[Trace] = []
    with engine.enter_inference():
        image = recorder.network.encode_image(
            normalize_pixels([preprocessed], engine.card, engine.device)
        )
        for chunk in search.passes:
            outputs = recorder.network.decode(image, chunk.text, every_layer=True)
            selected = search.select_queries(chunk, outputs.last.logits[0], False)
            labelled = selected._replace(labels=chunk.label_ids[selected.labels])
            predictions.append(QueryPredictions.from_outputs(outputs, 0, labelled, search.masks))
            tracer = _QueryTracer(search, chunk, recorder, image, outputs, preprocessed.size)
            if len(selected.scores):
                best = selected.scores.argsort(descending=True, stable=True)[:candidates]
                traces = _select_best_traces(
                    traces + tracer.trace_queries(selected.select_rows(best)), candidates
                )
            elif not traces:
                below_threshold = _select_best_traces(
                    below_threshold + tracer.trace_queries(tracer.select_best_pair()), 1
                )
            recorder.clear_calls()
        builder = DetectionsBuilder(engine.steps.mask_head, image, preprocessed, search.names)
        detections = builder.build_instances(predictions, search.masks)
    detections, traces = _merge_phrases(search, detections, traces)
    return Explanation(
        engine.name, detections, (traces or below_threshold)[:most], preprocessed.resized
    )


def _merge_phrases(
    search: EncodedPrompt, detections: Detections, traces: list[Trace]
) -> tuple[Detections, list[Trace]]:
    merged = search.merge_phrases(replace(detections, columns={"row": np.arange(len(detections))}))
    kept_traces = [traces[row] for row in merged.columns["row"] if row < len(traces)]
    return replace(merged, columns={}), kept_traces or traces[:1]


def _check_arguments(engine: Engine, most: int) -> None:
    if not (isinstance(most, Integral) and 1 <= most <= MAX_TRACES):
        raise DeixisError(f"most must be an integer from 1 to {MAX_TRACES}, got {most!r}.")
    modules = engine.network.modules() if isinstance(engine.network, nn.Module) else ()
    if not any(isinstance(module, DECODER_LAYERS) for module in modules):
        raise TaskError(
            f"{engine.name} is an exported graph, whose layers cannot be traced. "
            "Explain the model that it was exported from."
        )


def _select_best_traces(traces: list[Trace], most: int) -> list[Trace]:
    return sorted(traces, key=lambda trace: -trace.scores[-1])[:most]


class _QueryTracer:
    """Reads one pass that has just run. Its results reference none of the pass's tensors."""

    def __init__(
        self,
        search: EncodedPrompt,
        chunk: PromptChunk,
        recorder: HookRecorder,
        image: ImageFeatures,
        outputs: Outputs,
        size: tuple[int, int],
    ) -> None:
        self.search, self.engine, self.chunk = search, search.engine, chunk
        self.recorder, self.image, self.outputs = recorder, image, outputs
        self.size = size
        family = self.engine.family
        by_layer = [
            scoring.compute_probabilities(family, layer.logits[0]) for layer in outputs.layers
        ]
        self.probability = by_layer[-1]  # [Q, K]
        scores = [scoring.compute_label_scores(family, x, chunk.members) for x in by_layer]
        self.scores = torch.stack(scores)  # [D, Q, labels]

    def select_best_pair(self) -> scoring.SelectedQueries:
        return scoring.select_best_pairs(
            self.scores[-1].masked_fill(self.chunk.label_ids < 0, -1), 1
        )

    def trace_queries(self, selected: scoring.SelectedQueries) -> list[Trace]:
        decoding = self._build_decoding()
        attention = self._compute_attention(selected.queries.to(self.engine.device))
        traces = []
        for row, (query, column) in enumerate(zip(selected.queries, selected.labels, strict=True)):
            arrays: Any = {
                k: None if x is None else _to_array(x[row]) for k, x in attention.items()
            }
            phrase = int(self.chunk.label_ids[column])
            traces.append(
                Trace(
                    label=self.search.names[phrase],
                    label_id=int(self.search.owners[phrase]),
                    query=int(query),
                    boxes=decoding.boxes[:, int(query)],
                    scores=_to_array(self.scores[:, query, column]),
                    decoding=decoding,
                    **arrays,
                )
            )
        return traces

    def _compute_attention(self, queries: Tensor) -> dict[str, Tensor | None]:
        """Each is [N, D, H, ...]."""
        calls = self.recorder.calls

        def stack_weights(role: str) -> Tensor:
            return torch.stack(
                [compute_attention_weights(call, queries) for call in calls[role]], dim=1
            )

        word_attention = stack_weights("text_attention") if calls["text_attention"] else None
        maps = points = weights = None
        if isinstance(calls["cross_attention"][0].module, DeformableAttention):
            by_layer = [compute_sampling_points(call, queries) for call in calls["cross_attention"]]
            points, weights = (torch.stack(x, dim=1) for x in zip(*by_layer, strict=True))
            points = points.cpu() * torch.tensor(self.size)
        else:
            joint, count = stack_weights("cross_attention"), self.image.tokens.shape[1]
            maps = joint[..., :count].unflatten(-1, self.image.shapes[0])
            word_attention = joint[..., count:] if self.chunk.text else None
        return {
            "query_attention": stack_weights("attention"),
            "word_attention": word_attention,
            "image_attention": maps,
            "points": points,
            "point_weights": weights,
        }

    def _build_decoding(self) -> Decoding:
        engine, text, selection = self.engine, self.chunk.text, self.outputs.selection
        steps, tokens = list(self.recorder.steps.values()), []
        if text:
            decode = engine.tokenizing.tokenizer.decode
            ids = text.tokens.ids[0].tolist()
            tokens = [decode([i], skip_special_tokens=False).strip() for i in ids]
            shapes = {"ids": [tuple(text.tokens.ids.shape)]}, [tuple(text.values.shape)]
            steps.insert(0, Step("Text encoder", "text_encoder", *shapes))
        outputs = range(len(self.chunk.members))
        columns = tokens or [engine.card.classes.get(i, f"class {i}") for i in outputs]
        token_scores = self.probability[:, outputs]
        if engine.traits.uses_softmax:
            columns = [*columns, "no object"]
            token_scores = self.probability[:, [*outputs, -1]]
        levels = torch.tensor(self.image.shapes)
        anchors = anchor_scores = anchor_levels = None
        if selection:
            anchors = self._to_pixel_array(selection.boxes[0])
            anchor_scores = _to_array(selection.logits[0].amax(-1).sigmoid())
            ends = levels.prod(1).cumsum(0)
            anchor_levels = _to_array(torch.bucketize(selection.indices[0].cpu(), ends, right=True))
        return Decoding(
            boxes=self._to_pixel_array(torch.cat([layer.boxes for layer in self.outputs.layers])),
            scores=_to_array(self.scores[-1].amax(1)),
            token_scores=_to_array(token_scores),
            columns=columns,
            tokens=tokens,
            levels=_to_array(levels),
            anchors=anchors,
            anchor_scores=anchor_scores,
            anchor_levels=anchor_levels,
            steps=steps,
        )

    def _to_pixel_array(self, boxes: Tensor) -> Any:
        return _to_array(to_pixel_boxes(boxes.cpu(), self.size))


def _to_array(tensor: Tensor) -> Any:
    return tensor.cpu().numpy().copy()  # a view would keep its whole tensor alive
