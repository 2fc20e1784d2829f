"""From a form to a job for the model. Validation that needs no model happens before queueing."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image

from deixis.core.detections import Detections
from deixis.core.errors import CheckpointError, DeixisError, PromptError
from deixis.core.prompt import check_text
from deixis.media.html import encode_jpeg_preview
from deixis.media.images import read_image
from deixis.predict.grounding import Answer
from deixis.predict.model import Model
from deixis.predict.options import DetectOptions, SegmenterLike, check_size
from deixis.predict.preprocessing.images import compute_resized_size
from deixis.server import schemas
from deixis.server.fields import Upload, read_labels, read_threshold, read_upload
from deixis.server.limits import Limits
from deixis.server.worker import Job

_MAX_BATCH_SIZE = 8
_CPU_BATCH_PIXELS = 400_000  # on a CPU, only small images gain from sharing a pass
_PREVIEW_SIDE = 1600


class JobFactory:
    def __init__(
        self,
        model: Model,
        limits: Limits,
        masks: bool = False,
        segmenter: SegmenterLike | None = None,
    ) -> None:
        self.model, self.limits = model, limits
        self.supported_tasks = set(model.tasks)
        self._segmenter = segmenter
        if masks or segmenter:
            self.supported_tasks.add("segment")
        self.classes = _get_default_labels(model)

    def warm_up(self) -> None:
        """Compile the kernels and fetch any answer words now, so that no request does."""
        model = self.model
        blank = Image.new("RGB", (model.size, model.size))
        model.detect(blank, None if self.classes else ["a"], 1)
        if self._segmenter or "segment" in self.supported_tasks - model.tasks:
            model.get_segmenter(self._segmenter).segment(blank, [0, 0, *blank.size])
        if "ask" in self.supported_tasks:
            try:
                model.ask(blank, "what is it?")
            except CheckpointError as error:
                self.supported_tasks.remove("ask")
                logging.getLogger("deixis").warning("Questions are not offered. %s", error)

    def create_detect_job(self, form: schemas.DetectForm) -> Job:
        labels, threshold = read_labels(form.labels, self.limits), read_threshold(form.threshold)
        size, upload = self._check_size(form), read_upload(form, self.limits)
        mask_options = {} if form.panoptic else self._get_mask_options(form.masks)
        options = DetectOptions.parse(
            labels, threshold, size, panoptic=form.panoptic, nms=form.nms, **mask_options
        )

        def run(images: list[bytes]) -> Iterator[dict[str, Any]]:
            results = self.model.detect_each(images, **vars(options), batch_size=len(images))
            return (detections.to_dict() for detections in results)

        limits = self.model.checkpoint.card.get_input_size(size)
        width, height = (
            limits if isinstance(limits, tuple) else compute_resized_size(*upload.size, limits)
        )
        is_gpu = self.model.device.type == "cuda"
        batch_size = (
            _MAX_BATCH_SIZE
            if is_gpu
            else min(_MAX_BATCH_SIZE, max(1, _CPU_BATCH_PIXELS // (width * height)))
        )
        batch_key = (options, width, height)
        return Job(upload.content, run, batch_key, batch_size)

    def create_ground_job(self, form: schemas.GroundForm) -> Job:
        size = self._check_sentence("ground", form, form.caption, "The caption")
        named, threshold = read_labels(form.phrases, self.limits), read_threshold(form.threshold)
        phrases = named.names if named else None
        return _create_single_job(
            read_upload(form, self.limits),
            lambda x: self.model.ground(
                x, form.caption, phrases, threshold, size, **self._get_mask_options(form.masks)
            ),
        )

    def create_refer_job(self, form: schemas.ReferForm) -> Job:
        size = self._check_sentence("refer", form, form.text, "The expression")
        return _create_single_job(
            read_upload(form, self.limits),
            lambda x: self.model.refer(
                x, form.text, form.threshold, size, **self._get_mask_options(form.masks)
            ),
        )

    def create_ask_job(self, form: schemas.AskForm) -> Job:
        size = self._check_sentence("ask", form, form.question, "The question")
        return _create_single_job(
            read_upload(form, self.limits), lambda x: self.model.ask(x, form.question, size)
        )

    def create_preview_job(self, form: schemas.ImageForm) -> Job:
        content = read_upload(form, self.limits).content
        return Job(
            content, lambda images: [encode_jpeg_preview(read_image(images[0]), _PREVIEW_SIDE)]
        )

    def _get_mask_options(self, masks: bool | None) -> dict[str, Any]:
        masks = "segment" in self.supported_tasks if masks is None else masks
        return {"masks": masks, "segmenter": self._segmenter if masks else None}

    def _check_sentence(
        self, task: str, form: schemas.TaskForm, text: str, description: str
    ) -> int:
        self.model.require_task(task)
        if task not in self.supported_tasks:
            raise DeixisError("This model's answer words could not be found when it was loaded.")
        check_text(text, description)
        return self._check_size(form)

    def _check_size(self, form: schemas.TaskForm) -> int:
        largest = max(self.limits.size, self.model.size)
        if form.size is not None and form.size > largest:
            raise DeixisError(f"The size is above the limit of {largest:,} pixels.")
        return check_size(form.size, self.model.size)


def _get_default_labels(model: Model) -> list[str] | None:
    """What it detects with no labels: its classes, or those it was trained or exported with."""
    if model.classes:
        return list(model.classes.values())
    try:
        return list(model.create_pipeline(DetectOptions()).search.prompt.names)
    except PromptError:
        return None


def _create_single_job(upload: Upload, task: Callable[[bytes], Detections | Answer]) -> Job:
    return Job(upload.content, lambda images: [task(images[0]).to_dict()])
