"""What lets an export run without deixis: the manifest's usage fields, detect.py and a README."""

import json
import runpy
from copy import copy
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from deixis.checkpoints.checkpoint import get_side_limits
from deixis.checkpoints.formats.export_manifest import (
    README_FILE,
    SCRIPT_FILE,
    ExportManifest,
    write_manifest,
)
from deixis.core.errors import ExportError
from deixis.core.prompt import Prompt
from deixis.networks.signature import flatten_tokens
from deixis.predict.detection import REPEAT_IOU, EncodedPrompt
from deixis.predict.postprocessing.suppression import SAME_OBJECT
from deixis.predict.preprocessing.images import Size, preprocess_image
from deixis.workflows.export.onnx_tracer import OPSET
from deixis.workflows.export.parity_check import BOX_TOLERANCE, generate_image

_MAX_CHECKED_PROMPTS = 3  # each runs the entire network
_MAX_CHECKED_DETECTIONS = 10
_SCORE_TOLERANCE = 0.005


def write_usage_files(
    manifest: ExportManifest, search: EncodedPrompt | None, directory: Path
) -> None:
    """`search` is the export's default prompt, if it has one."""
    architecture, card = manifest.checkpoint.architecture, manifest.checkpoint.card
    size = manifest.fixed_size or card.get_input_size()
    if isinstance(size, tuple):
        sides = {"width": size[0], "height": size[1]}
    else:
        limits = get_side_limits(size)
        sides = {"short_side": limits.short_side, "longest_side": limits.long_side}
    is_chunked = search and len(search.passes) > 1 and search.engine.tokenizing.has_blocks
    usage: dict[str, Any] = {
        "family": architecture.family,
        "scoring": architecture.traits.scoring,
        "preprocessing": {
            "steps": "Apply the EXIF orientation, convert to sRGB, resize with Pillow's bilinear "
            "filter, divide by 255, subtract the mean, divide by std. Never pad.",
            **sides,
            "mean": card.mean,
            "std": card.std,
        },
        "threshold": card.threshold,
        "labels": _list_score_columns(manifest),
        "duplicate_iou": SAME_OBJECT,
        "repeat_iou": REPEAT_IOU if is_chunked else None,
        "default_prompts": _describe_prompts(manifest, search) if search else [],
    }
    write_manifest(manifest, directory, usage)

    templates = files(__package__) / "templates"
    (directory / SCRIPT_FILE).write_bytes((templates / SCRIPT_FILE).read_bytes())
    template = (templates / f"{README_FILE}.jinja").read_text("utf-8")
    thresholds = dict(zip(search.prompt.names, search.thresholds, strict=True)) if search else {}
    readme = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        title=architecture.traits.title,
        opset=OPSET,
        # Quoted, in an indented code block, a label cannot be read as Markdown.
        labels={
            json.dumps(name, ensure_ascii=False): threshold
            for name, threshold in thresholds.items()
            if manifest.labels or not card.classes or name in card.classes.values()
        },
        preprocessing=usage["preprocessing"],
        graphs=manifest.graphs,
    )
    (directory / README_FILE).write_text(readme, "utf-8")


def _list_score_columns(manifest: ExportManifest) -> list[list[str]]:
    """For each prompt, the label of each column of the output `scores`."""
    architecture, classes = manifest.checkpoint.architecture, manifest.checkpoint.card.classes
    if classes:
        return [[classes.get(i, f"class {i}") for i in range(architecture.class_count)]]
    if not manifest.prompts:
        return []
    prompt = Prompt.parse(manifest.labels)
    label_ids = dict(zip(prompt.phrases[::-1], prompt.owners[::-1], strict=True))
    return [[prompt.names[label_ids[x]] for x in phrases] for phrases in manifest.prompts]


def _describe_prompts(manifest: ExportManifest, search: EncodedPrompt) -> list[dict[str, Any]]:
    descriptions = []
    for index, chunk in enumerate(search.passes):
        phrase_ids = chunk.label_ids.tolist()
        description: dict[str, Any] = {
            "labels": [search.names[i] if i >= 0 else None for i in phrase_ids],
            "phrases": [search.prompt.phrases[i] if i >= 0 else None for i in phrase_ids],
            "thresholds": [round(x, 6) for x in chunk.thresholds.tolist()],
            "inputs": {"prompt": [index]} if len(manifest.prompts) > 1 else {},
        }
        if chunk.text and not manifest.prompts:
            description["inputs"] = {
                k: x.tolist() for k, x in flatten_tokens(chunk.text.tokens).items()
            }
            description["label_tokens"] = [x.nonzero()[:, 0].tolist() for x in chunk.members.T]
        descriptions.append(description)
    return descriptions


def check_script(search: EncodedPrompt, size: Size, directory: Path) -> None:
    """Run the written detect.py, and compare its best detections with those of `search`.

    The thresholds of `search` are 0, so that a generated image has detections.
    """
    image, search = generate_image((301, 203), np.random.default_rng(0)), copy(search)
    detector = runpy.run_path(str(directory / SCRIPT_FILE))["Detector"]()
    search.passes = search.passes[:_MAX_CHECKED_PROMPTS]
    detector.prompts = detector.prompts[:_MAX_CHECKED_PROMPTS]
    actual = detector.detect(image, 0)
    expected = search.run([preprocess_image(image, size)])[0][:_MAX_CHECKED_DETECTIONS]
    assert expected.scores is not None
    for label, score, box in zip(expected.labels, expected.scores, expected.boxes, strict=True):
        if not any(
            row[0] == label
            and abs(row[1] - score) <= _SCORE_TOLERANCE
            and np.abs((row[2] - box) / (image.size * 2)).max() <= BOX_TOLERANCE
            for row in actual
        ):
            raise ExportError(
                f"The export's {SCRIPT_FILE} disagrees with deixis: it lacks {label!r} with score "
                f"{score:.3f}. Nothing was written."
            )
