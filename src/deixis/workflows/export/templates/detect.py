"""Run the ONNX export in this directory: python detect.py IMAGE [--threshold T]

Prints one JSON line for each object, best first: [label, score, [x1, y1, x2, y2]], in pixels.
Requires onnxruntime, NumPy and Pillow.
"""

from __future__ import annotations

import argparse
import io
import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

DIRECTORY = Path(__file__).parent


def read_image(path: str) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode in ("RGB", "CMYK") and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def preprocess_image(image: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    size = image.size
    if "width" in settings:
        size = settings["width"], settings["height"]
    else:
        short, long, limit = min(size), max(size), settings["longest_side"]
        target = min(settings["short_side"], limit * short / long)
        if round(target) != short:
            sides = max(1, round(target)), max(1, int(target * long / short))
            size = sides if image.width < image.height else sides[::-1]
    rgb = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
    mean, std = np.array([settings["mean"], settings["std"]], np.float32) * 255
    return ((rgb - mean) / std).transpose(2, 0, 1)[None]  # [1, 3, H, W]


def run_graph(session: Any, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    outputs = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
    return {x.name: outputs[index] for index, x in enumerate(session.get_outputs())}


def score_labels(logits: np.ndarray, label_tokens: list[list[int]], scoring: str) -> np.ndarray:
    """From the logits of tokens, [Q, T], to the scores of labels, [Q, L]."""
    if scoring == "token_softmax":  # one label in a prompt; the last slot is "no object"
        return 1 - np.exp(logits[:, -1:] - np.logaddexp.reduce(logits, 1, keepdims=True))
    probabilities = np.exp(-np.logaddexp(0, -logits))
    return np.stack([probabilities[:, tokens].mean(1) for tokens in label_tokens], 1)


def compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    intersections = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return intersections / np.maximum(areas - intersections, 1e-12)


class Detector:
    def __init__(self, directory: Path = DIRECTORY) -> None:
        self.manifest = json.loads((directory / "export.json").read_bytes())
        self.prompts = self.manifest["default_prompts"]
        self.session = onnxruntime.InferenceSession(directory / "model.onnx")
        self.inputs = [{k: np.array(v) for k, v in x["inputs"].items()} for x in self.prompts]
        if "text.onnx" in self.manifest["graphs"]:
            text_session = onnxruntime.InferenceSession(directory / "text.onnx")
            self.inputs = [x | run_graph(text_session, x) for x in self.inputs]

    def detect(self, image: Image.Image, threshold: float | None = None) -> list[list[Any]]:
        pixels = preprocess_image(image, self.manifest["preprocessing"])
        candidates = []
        for prompt_index, prompt in enumerate(self.prompts):
            outputs = run_graph(self.session, self.inputs[prompt_index] | {"pixels": pixels})
            scores = (
                outputs["scores"][0]
                if "scores" in outputs
                else score_labels(
                    outputs["logits"][0], prompt["label_tokens"], self.manifest["scoring"]
                )
            )
            for index, (x, y, w, h) in enumerate(outputs["boxes"][0]):
                column = scores[index].argmax()
                label, score = prompt["labels"][column], float(scores[index, column])
                min_score = prompt["thresholds"][column] if threshold is None else threshold
                if label is not None and score >= min_score:
                    box = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1)
                    phrase = prompt["phrases"][column]
                    candidates.append((label, score, box * (image.size * 2), prompt_index, phrase))

        # Another prompt, or another phrase of the same label, can detect an object again.
        results: list[Any] = []
        duplicate_iou, repeat_iou = self.manifest["duplicate_iou"], self.manifest["repeat_iou"] or 2
        for label, score, box, index, phrase in sorted(candidates, key=lambda x: -x[1]):
            competes = [x[3] != index or (x[0] == label and x[4] != phrase) for x in results]
            ious = compute_iou(box, np.array([x[2] for x in results]).reshape(-1, 4))
            if (ious < np.where(competes, duplicate_iou, repeat_iou)).all():
                results.append((label, score, box, index, phrase))
        return [[label, score, box.tolist()] for label, score, box, _, _ in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Detect objects with this ONNX export.")
    parser.add_argument("image")
    parser.add_argument("--threshold", type=float, help="the minimum score, from 0 to 1")
    arguments = parser.parse_args()
    try:
        input_image = read_image(arguments.image)
    except OSError as error:
        parser.error(f"cannot read {arguments.image}: {error}")
    detector = Detector()
    if not detector.prompts:
        parser.error("this export has no default labels; export the model again with -l LABELS")
    for detection in detector.detect(input_image, arguments.threshold):
        print(json.dumps(detection))
