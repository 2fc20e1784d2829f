"""An explanation as one HTML page. This selects what to show; report.js draws it."""

from __future__ import annotations

import base64
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deixis.media.drawing import get_label_color
from deixis.media.html import render_template
from deixis.media.notebook import encode_data_uri
from deixis.predict.explanation.files import SIGNATURE

if TYPE_CHECKING:
    from deixis.predict.explanation.result import Decoding, Explanation, Floats, Trace

_LONG_SIDE = 1000
_ATTENDED_QUERY_COUNT = 6  # queries listed for each layer
_MATRIX_ROWS, _MATRIX_CLASSES = 12, 14


def render_report(explanation: Explanation) -> str:
    def read_resource(*names: str, package: str = __package__ or "") -> str:
        return files(package).joinpath(*names).read_text(encoding="utf-8")

    return render_template(
        __package__ or "",
        "report.html.jinja",
        signature=SIGNATURE,
        style=read_resource("web", "theme.css", package="deixis.media")
        + read_resource("report.css"),
        script=read_resource("web", "dom.js", package="deixis.media") + read_resource("report.js"),
        data=_serialize_explanation(explanation),
    )


def _serialize_explanation(explanation: Explanation) -> dict[str, Any]:
    detections, traces = explanation.detections, explanation.traces
    decodings = list(dict.fromkeys(trace.decoding for trace in traces))
    return {
        "model": Path(explanation.model).name,  # a report is shared, and paths are private
        "name": Path(detections.source).name if detections.source else None,
        "size": detections.image_size,
        "seenSize": explanation.image.size,
        "photo": encode_data_uri(explanation.image, _LONG_SIDE),
        "found": len(detections),
        "decodings": [_serialize_decoding(decoding) for decoding in decodings],
        "traces": [_serialize_trace(x) | {"decoding": decodings.index(x.decoding)} for x in traces],
    }


def _serialize_decoding(decoding: Decoding) -> dict[str, Any]:
    starts = decoding.boxes[0] if decoding.anchors is None else decoding.anchors
    return {
        "tokens": decoding.tokens,
        "levels": decoding.levels.tolist(),
        "starts": _round_to_list(starts, 1),
        "anchorScores": _round_to_list(decoding.anchor_scores, 3),
        "anchorLevels": _round_to_list(decoding.anchor_levels, 0),
        "steps": [step._asdict() for step in decoding.steps],
    }


def _serialize_trace(trace: Trace) -> dict[str, Any]:
    words, maps = trace.word_attention, trace.image_attention
    return {
        "label": trace.label,
        "colour": f"rgb{get_label_color(trace.label_id)}",
        "query": trace.query,
        "boxes": _round_to_list(trace.boxes, 2),
        "scores": _round_to_list(trace.scores, 5),
        "words": None if words is None else _round_to_list(words.mean(1), 4),
        "maps": None
        if maps is None
        else [[_encode_heatmap(x) for x in (heads.mean(0), *heads)] for heads in maps],
        "points": _round_to_list(trace.points, 1),
        "weights": _round_to_list(trace.point_weights, 4),
        "attended": [_list_attended_queries(trace, layer) for layer in range(len(trace.boxes))],
        "matrix": _build_score_matrix(trace),
    }


def _encode_heatmap(weights: Floats) -> dict[str, Any]:
    """A byte for each token. The square root keeps faint attention visible."""
    peak = max(float(weights.max()), 1e-12)
    levels = (255 * np.sqrt(weights / peak)).round().astype(np.uint8)
    return {"peak": round(peak, 4), "bytes": base64.b64encode(levels.tobytes()).decode()}


def _list_attended_queries(trace: Trace, layer: int) -> list[dict[str, Any]]:
    weights, boxes = trace.query_attention[layer].mean(0), trace.decoding.boxes[layer]
    return [
        {
            "query": query,
            "weight": round(float(weights[query]), 4),
            "box": _round_to_list(boxes[query], 1) if query < len(boxes) else None,
        }
        for query in np.argsort(-weights, kind="stable")[:_ATTENDED_QUERY_COUNT].tolist()
    ]


def _build_score_matrix(trace: Trace) -> dict[str, Any]:
    """The best queries and the traced one, by every token or by the likeliest classes."""
    decoding = trace.decoding
    rows = np.argsort(-decoding.scores, kind="stable")[:_MATRIX_ROWS].tolist()
    if trace.query not in rows:
        rows.append(trace.query)
    values, columns = decoding.token_scores[rows], np.arange(len(decoding.columns))
    if not decoding.tokens:
        columns = np.sort(np.argsort(-values.max(0))[:_MATRIX_CLASSES])
    return {
        "queries": rows,
        "columns": [decoding.columns[column] for column in columns],
        "values": _round_to_list(values[:, columns], 3),
    }


def _round_to_list(values: np.ndarray | None, digits: int) -> Any:
    return None if values is None else values.astype(float).round(digits).tolist()
