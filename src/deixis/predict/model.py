"""The public interface of a loaded model."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from PIL import Image
from torch import Tensor

from deixis.backends.devices import PRECISIONS
from deixis.checkpoints.catalogue import SUGGESTED_MODELS_BY_TASK
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats.native_format import write_model_directory
from deixis.checkpoints.sidecar_files import fetch_gqa_answers
from deixis.core.arguments import diagnose_arguments
from deixis.core.detections import Detections
from deixis.core.errors import DeixisError, ImageError, PromptError, TaskError
from deixis.core.prompt import Labels, Prompt, Threshold
from deixis.media.images import ImageLike
from deixis.media.sources import find_images
from deixis.media.video import VideoLike, open_video
from deixis.predict import grounding
from deixis.predict.detection import EncodedPrompt
from deixis.predict.engine import EncodedImage, Engine
from deixis.predict.grounding import Answer
from deixis.predict.options import (
    DetectOptions,
    PostprocessOptions,
    SegmenterLike,
    check_segmenter,
    check_size,
)
from deixis.predict.pipeline import DetectionPipeline
from deixis.predict.postprocessing.phrases import Phrases
from deixis.predict.preprocessing.batching import OnError, resolve_error_handler
from deixis.predict.preprocessing.images import PreprocessedImage, Size, preprocess_image
from deixis.predict.raw import Array, RawOutputs, compute_raw_outputs
from deixis.predict.segmentation.segmenter import Segmenter, load_segmenter
from deixis.predict.video import TrackedFrame, detect_video

if TYPE_CHECKING:
    from deixis.predict.explanation.result import Explanation

_GPU_BATCH_SIZE = 8
_TASK_DESCRIPTIONS = {
    "ground": "ground phrases",
    "refer": "follow referring expressions",
    "ask": "answer questions",
    "segment": "give masks",
    "panoptic": "give panoptic segments",
}


class Model:
    """Made by `deixis.load`. It keeps no state between calls, so threads may share it.

    Everywhere, `size` is the short side of the network input, and None for `size` or
    `threshold` selects the model's default. `masks=None` gives masks if the model has a mask
    head. `masks=True` also does without one, by SAM 2.1; `segmenter` selects which.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        precision: str,
        engine: Engine | None = None,
    ) -> None:
        self.checkpoint, self.device, self.precision = checkpoint, device, precision
        self._engine = engine or Engine(checkpoint, device, PRECISIONS[precision])
        architecture, card = checkpoint.architecture, checkpoint.card
        self.name = checkpoint.name
        self.classes = dict(card.classes) or None  # a closed-set model's, by id
        self.labels = list(card.labels) or None  # an open-vocabulary model's, from its training
        supported = {
            "detect": True,
            "ground": architecture.text,
            "refer": architecture.text,
            "ask": architecture.answer_heads,
            "segment": architecture.masks,
            "panoptic": architecture.masks and card.stuff,
        }
        self.tasks = frozenset(task for task, is_supported in supported.items() if is_supported)

    @property
    def size(self) -> int:
        return self.checkpoint.card.size

    @property
    def threshold(self) -> float:
        return self.checkpoint.card.threshold

    @property
    def backend(self) -> str:
        """The kernels that run the model: "x86", "triton" or "torch", or an export's runtime."""
        return self._engine.backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.checkpoint, self.device, self.precision, self._engine)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, device={str(self.device)!r}, precision={self.precision!r})"

    def require_task(self, task: str) -> None:
        """Raise an error that names suitable models, unless this one supports `task`."""
        if task not in self.tasks:
            supported = " or ".join(SUGGESTED_MODELS_BY_TASK[task])
            raise TaskError(
                f"{self.name} cannot {_TASK_DESCRIPTIONS[task]}. Use a model such as {supported}."
            )

    @diagnose_arguments
    def encode(self, image: ImageLike, size: int | None = None) -> EncodedImage:
        """Run the backbone once. Any task accepts the result instead of the image."""
        return EncodedImage.from_image(self._engine, image, self._get_input_size(size))

    @diagnose_arguments
    def detect(
        self,
        image: ImageLike | EncodedImage,
        labels: Labels | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        masks: bool | None = None,
        panoptic: bool = False,
        ranked: bool = False,
        **postprocess_options: Unpack[PostprocessOptions],
    ) -> Detections:
        """Detect the labels; for a closed-set model they are an optional filter.

        `panoptic` gives segments that do not overlap. `ranked` applies no threshold and follows
        the published evaluation protocol, in which a box can come with several labels.
        `postprocess_options` are distractors, nms, nms_per_label, drop_groups, tile, overlap and
        segmenter.
        """
        options = DetectOptions.parse(
            labels,
            threshold,
            size,
            masks=masks,
            panoptic=panoptic,
            ranked=ranked,
            **postprocess_options,
        )
        pipeline = self.create_pipeline(options)
        if options.tile and isinstance(image, EncodedImage):
            raise ImageError("An encoded image cannot be tiled. Pass the image itself.")
        if not isinstance(image, EncodedImage) and (options.tile or pipeline.segmenter):
            return next(pipeline.detect_each([image], resolve_error_handler("raise")))
        detections = pipeline.suppress(pipeline.search.run([self._preprocess(image, size)])[0])
        if isinstance(image, EncodedImage):
            return image.add_masks(detections, pipeline.segmenter)
        return detections

    @diagnose_arguments
    def detect_each(
        self,
        images: Iterable[ImageLike] | str | os.PathLike[str],
        labels: Labels | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        masks: bool | None = None,
        panoptic: bool = False,
        ranked: bool = False,
        on_error: OnError = "raise",
        batch_size: int | None = None,
        **postprocess_options: Unpack[PostprocessOptions],
    ) -> Iterator[Detections]:
        """`detect` over many images or a directory: lazy, in order, in bounded memory.

        An unreadable image raises, or is skipped: logged, or its error passed to `on_error`.
        Each result's `source` is its path.
        """
        if isinstance(images, str | os.PathLike):
            images = find_images([images])
        elif not isinstance(images, Iterable | Image.Image) and not hasattr(images, "__getitem__"):
            raise ImageError(f"images must be a directory or an iterable, got {images!r:.80}.")
        elif isinstance(images, bytes | Image.Image) or getattr(images, "ndim", 4) < 4:
            raise ImageError("detect_each takes several images. For one, use detect.")
        options = DetectOptions.parse(
            labels,
            threshold,
            size,
            masks=masks,
            panoptic=panoptic,
            ranked=ranked,
            **postprocess_options,
        )
        return self.create_pipeline(options, batch_size).detect_each(
            images, resolve_error_handler(on_error)
        )

    @diagnose_arguments
    def detect_video(
        self,
        video: VideoLike,
        labels: Labels | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        stride: int = 1,
        track: bool = True,
        masks: bool | None = None,
        panoptic: bool = False,
        **postprocess_options: Unpack[PostprocessOptions],
    ) -> Iterator[TrackedFrame]:
        """`detect` on every `stride`-th frame, lazily. `track` adds the column `track_id`."""
        options = DetectOptions.parse(
            labels, threshold, size, masks=masks, panoptic=panoptic, **postprocess_options
        )
        return detect_video(self.create_pipeline(options), open_video(video, stride), track)

    def create_pipeline(
        self, options: DetectOptions, batch_size: int | None = None
    ) -> DetectionPipeline:
        """Encode the prompt of `options` once, for any number of images."""
        if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size >= 1):
            raise DeixisError(f"batch_size must be an integer >= 1, got {batch_size!r}.")
        input_size, tile = self._get_input_size(options.size), options.tile
        if tile is True:
            tile = min(input_size) if isinstance(input_size, tuple) else options.size or self.size
        labels = self._add_distractors(options.labels, options.distractors)
        uses_segmenter = self._uses_segmenter(options.masks, options.segmenter)
        masks = False if uses_segmenter else options.masks
        search = self._encode_prompt(
            labels, options.threshold, masks, options.panoptic, options.ranked
        )
        segmenter = self.get_segmenter(options.segmenter) if uses_segmenter else None
        options = replace(options, masks=search.masks or uses_segmenter, tile=tile or None)
        batch_size = batch_size or (_GPU_BATCH_SIZE if self.device.type == "cuda" else 1)
        return DetectionPipeline(search, options, input_size, batch_size, segmenter=segmenter)

    def get_segmenter(self, source: SegmenterLike | None = None) -> Segmenter:
        """The segmenter for this model's device and precision. It is loaded on first use."""
        if source not in self._segmenters:
            precision = "auto" if self.precision == "int8" else self.precision
            self._segmenters[source] = load_segmenter(source, self.device, precision)
        return self._segmenters[source]

    @cached_property
    def _segmenters(self) -> dict[SegmenterLike | None, Segmenter]:
        return {}

    @diagnose_arguments
    def explain(
        self,
        image: ImageLike | EncodedImage,
        labels: Labels | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        most: int = 10,
        distractors: Labels | None = None,
    ) -> "Explanation":
        """What the decoder did in `detect`, for the `most` best detections: arrays and a report."""
        from deixis.predict.explanation.query_traces import explain

        labels = self._add_distractors(labels, distractors)
        search = self._encode_prompt(labels, threshold, None, False, False)
        return explain(search, self._preprocess(image, size), most)

    @diagnose_arguments
    def ground(
        self,
        image: ImageLike | EncodedImage,
        caption: str,
        phrases: Phrases | None = None,
        threshold: Threshold = None,
        size: int | None = None,
        *,
        masks: bool | None = None,
        ranked: bool = False,
        segmenter: SegmenterLike | None = None,
    ) -> Detections:
        """Boxes with their `spans` in the caption.

        `phrases` selects parts of the caption, each as text or as (start, end) ranges. `ranked`
        gives every phrase its 100 best boxes.
        """
        self.require_task("ground")
        return self._run_with_masks(
            lambda x, masks: grounding.ground(
                self._engine, x, caption, phrases, threshold, masks, ranked
            ),
            *(image, size, masks, segmenter),
        )

    @diagnose_arguments
    def refer(
        self,
        image: ImageLike | EncodedImage,
        text: str,
        threshold: float | None = None,
        size: int | None = None,
        *,
        masks: bool | None = None,
        ranked: bool = False,
        segmenter: SegmenterLike | None = None,
    ) -> Detections:
        """The one object that `text` refers to, or none if its score is below the threshold.

        `ranked` follows the published RefCOCO protocol: the 10 best boxes, with no threshold.
        """
        self.require_task("refer")
        return self._run_with_masks(
            lambda x, masks: grounding.refer(self._engine, x, text, threshold, masks, ranked),
            *(image, size, masks, segmenter),
        )

    @diagnose_arguments
    def ask(
        self, image: ImageLike | EncodedImage, question: str, size: int | None = None
    ) -> Answer:
        self.require_task("ask")
        checkpoint = self.checkpoint
        if not checkpoint.card.answers:
            card = replace(checkpoint.card, answers=fetch_gqa_answers(checkpoint.architecture))
            checkpoint = self.checkpoint = replace(checkpoint, card=card)
        preprocessed, masks = self._preprocess(image, size), self._resolve_masks(None)
        return grounding.ask(self._engine, preprocessed, question, checkpoint.card.answers, masks)

    @diagnose_arguments
    def raw(self, pixels: Array | Tensor, caption: str | None = None) -> RawOutputs:
        """The network's outputs for normalised pixels, [B, 3, H, W], and one caption for all."""
        return compute_raw_outputs(self._engine, pixels, caption)

    @diagnose_arguments
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a self-contained directory, with the tensors as they were loaded."""
        write_model_directory(self.checkpoint, Path(folder).expanduser())

    def _add_distractors(self, labels: Labels | None, distractors: Labels | None) -> Labels | None:
        if not distractors:
            return labels
        if labels is None and not (labels := self.checkpoint.card.labels):
            raise PromptError("distractors requires labels, for them to compete with.")
        return Prompt.parse(labels).with_distractors(distractors)

    def _encode_prompt(
        self,
        labels: Labels | None,
        threshold: Threshold,
        masks: bool | None,
        panoptic: bool,
        ranked: bool,
    ) -> EncodedPrompt:
        if panoptic:
            self.require_task("panoptic")
        if labels is None:
            labels = self.checkpoint.card.labels or None
        return EncodedPrompt(
            self._engine, labels, threshold, self._resolve_masks(masks), panoptic, ranked
        )

    def _run_with_masks(
        self,
        task: Callable[
            [PreprocessedImage, bool], Detections
        ],  # the flag selects the model's mask head
        image: ImageLike | EncodedImage,
        size: int | None,
        masks: bool | None,
        segmenter: SegmenterLike | None,
    ) -> Detections:
        check_segmenter(segmenter, masks)
        if not self._uses_segmenter(masks, segmenter):
            return task(self._preprocess(image, size), self._resolve_masks(masks))
        encoded = image if isinstance(image, EncodedImage) else self.encode(image, size)
        detections = task(self._preprocess(encoded, size), False)
        return encoded.add_masks(detections, self.get_segmenter(segmenter))

    def _uses_segmenter(self, masks: bool | None, segmenter: SegmenterLike | None) -> bool:
        return bool(segmenter or (masks and "segment" not in self.tasks))

    def _resolve_masks(self, masks: bool | None) -> bool:
        return "segment" in self.tasks if masks is None else masks

    def _get_input_size(self, size: int | None) -> Size:
        return self.checkpoint.card.get_input_size(check_size(size, self.size))

    def _preprocess(self, image: ImageLike | EncodedImage, size: int | None) -> PreprocessedImage:
        if isinstance(image, EncodedImage):
            return image.get_image(
                self._engine, None if size is None else self._get_input_size(size)
            )
        return preprocess_image(image, self._get_input_size(size))
