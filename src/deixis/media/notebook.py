"""Results as HTML, for Jupyter."""

from contextlib import suppress
from dataclasses import replace
from html import escape

from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.core.masks import Rle
from deixis.media.drawing import draw_detections, get_label_color
from deixis.media.html import encode_data_uri as encode_data_uri
from deixis.media.html import encode_jpeg_preview as encode_jpeg_preview
from deixis.media.html import render_template
from deixis.media.images import read_image

_MAX_ROWS, _MAX_BOXES, _LONG_SIDE = 20, 100, 640


def wrap_in_iframe(page: str, title: str) -> str:
    """A full page, isolated from the notebook's styles and scripts."""
    return (
        f'<iframe sandbox="allow-scripts" title="{escape(title)}" srcdoc="{escape(page)}" '
        'style="width:100%;height:46rem;border:1px solid #8884;border-radius:8px"></iframe>'
    )


def render_detections_html(detections: Detections, answer: dict[str, object] | None = None) -> str:
    """The boxes on their photo, if its file is readable, else on grey, and a table."""
    width, height = detections.image_size
    summary = f"{len(detections)} in a {width}×{height} image"
    if len(detections) > _MAX_ROWS:
        summary += f"; the first {_MAX_ROWS} are listed"
    if len(detections) > _MAX_BOXES:
        summary += f" and {_MAX_BOXES} drawn"
    listed = detections[:_MAX_ROWS]
    columns = {} if listed.scores is None else {"score": [f"{x:.2f}" for x in listed.scores]}
    for name, values in zip(("x1", "y1", "x2", "y2"), listed.boxes.T, strict=True):
        columns[name] = [f"{x:.0f}" for x in values]
    columns |= {name: column.tolist() for name, column in listed.columns.items()}
    colors = map(get_label_color, listed.label_ids.tolist())
    return render_template(
        "deixis.media",
        "web/detections.html.jinja",
        answer=answer,
        summary=summary,
        preview_uri=encode_data_uri(_draw_preview(detections[:_MAX_BOXES]), 2 * _LONG_SIDE),
        column_names=list(columns),
        rows=list(zip(listed.labels, colors, zip(*columns.values(), strict=True), strict=True)),
    )


def render_answer_html(text: str, confidence: float, evidence: Detections) -> str:
    return render_detections_html(evidence, {"text": text, "confidence": confidence})


def _draw_preview(detections: Detections) -> Image.Image:
    """Drawn at one size, so that large photos are fast and thumbnail ones legible."""
    scale = _LONG_SIDE / max(detections.image_size)
    width, height = (max(1, round(side * scale)) for side in detections.image_size)
    canvas = Image.new("RGB", (width, height), (110, 114, 122))
    with suppress(ImageError):
        if (
            detections.source
            and (photo := read_image(detections.source)).size == detections.image_size
        ):
            canvas = photo.resize(canvas.size)
    scaled = replace(detections, boxes=detections.boxes * scale, image_size=canvas.size)
    if detections.regions is not None:
        rows, columns = (
            [int((i + 0.5) * side / count) for i in range(count)]
            for side, count in zip(detections.image_size[::-1], (height, width), strict=True)
        )
        masks = (region.decode()[rows][:, columns] for region in detections.regions)
        scaled = replace(scaled, regions=[Rle.encode(mask) for mask in masks])
    return draw_detections(canvas, scaled)
