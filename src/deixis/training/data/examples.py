"""One sample as the network trains on it: a view of the image, a prompt and its targets."""

from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.detections import Detections
from deixis.core.errors import ImageError
from deixis.core.sample import Sample
from deixis.media.images import read_image
from deixis.training.data import augmentation
from deixis.training.data.augmentation import Boxes, View
from deixis.training.data.prompts import Flags, PromptSampler, PromptTargets
from deixis.training.data.sources import TrainingData, TrainingSource
from deixis.training.model.answers import build_answer_lookup
from deixis.training.recipe import Recipe


@dataclass(frozen=True)
class Example:
    name: str
    image: NDArray[np.uint8]  # [H, W, 3]
    boxes: Boxes  # [N, 4]: cx, cy, w, h
    positive_map: Flags  # [N, K or fewer]
    prompt: PromptTargets
    has_boxes: bool
    referred: NDArray[np.int8]  # [N]
    masks: list[NDArray[np.uint8] | None]
    answer: tuple[int, int]


class ExampleBuilder:
    def __init__(self, checkpoint: Checkpoint, data: TrainingData, recipe: Recipe) -> None:
        self._architecture, self._recipe = checkpoint.architecture, recipe
        self._find_answer = build_answer_lookup(checkpoint.card.answers)
        self._prompts = PromptSampler(checkpoint, list(data.classes.values()), recipe.prompt_labels)
        self._labels = sorted(
            {label for source in data.sources for label in source.classes.values()}
        )
        names = (*data.classes, *data.classes.values())
        self._may_flip_classes = all(map(augmentation.is_class_flip_safe, names))

    def build_example(self, source: TrainingSource, row: int, side: int, random: Random) -> Example:
        sample = source.dataset[row]
        image, objects = read_image(sample.require_image()), self._select_objects(source, sample)
        if error_message := sample.describe_size_mismatch(image.size):
            raise ImageError(error_message)
        view = self._sample_view(source, sample, objects, side, random)
        boxes, is_visible = self._transform_boxes(objects, view)
        if sample.caption is None:
            ids = objects.label_ids.tolist()
            labels = [source.classes[label] for label in ids]
            is_federated = source.dataset.is_federated
            known_ids = {*ids, *sample.absent} if is_federated else source.classes
            known = {source.classes[x] for x in known_ids if x in source.classes}
            distilled = sorted(source.distilled_labels)
            if self._recipe.tuning == "head":  # frozen outputs compete, as they do in `detect`
                known, distilled = known.union(distilled), []
            # A federated dataset's classes overlap, so its labels exclude no others.
            competing = [] if is_federated else [x for x in self._labels if x not in known]
            prompt = self._prompts.sample_class_prompt(
                labels, sorted(known), random, competing, distilled
            )
        else:
            prompt = self._prompts.encode_caption(sample.caption, objects)
        rows = np.flatnonzero(is_visible & prompt.positive_map.any(1))
        referred = np.full(len(boxes), -1, np.int8)
        if source.dataset.task == "refer":
            referred[:] = objects.columns.get("referred", 1)
        return Example(
            sample.name,
            view.transform_image(image),
            boxes[rows],
            prompt.positive_map[rows],
            prompt,
            source.has_boxes,
            referred[rows],
            [self._transform_mask(objects, row, view) for row in rows.tolist()],
            self._find_answer(sample),
        )

    def _select_objects(self, source: TrainingSource, sample: Sample) -> Detections:
        objects, a = sample.detections, self._architecture
        # Grounding DINO scores the whole of an expression; MDETR finds each thing that it names.
        if sample.mentions is not None and a.traits.has_referred_head:
            objects = sample.mentions
            if not a.referred_head:
                objects = objects[objects.columns["referred"]]
        keep_mask = ~objects.columns.get("crowd", np.zeros(len(objects), bool))
        if not a.masks:
            keep_mask &= objects.columns.get("is_thing", True)
        if sample.incomplete:
            keep_mask &= ~np.isin(objects.label_ids, list(sample.incomplete))
        return objects if keep_mask.all() else objects[keep_mask]

    def _sample_view(
        self, source: TrainingSource, sample: Sample, objects: Detections, side: int, random: Random
    ) -> View:
        caption = sample.caption
        # An expression or a question may rest on any part of the image, boxed or not.
        is_local = source.dataset.task == "ground" and augmentation.is_crop_safe(caption or "")
        return augmentation.sample_view(
            objects.image_size,
            side,
            self._recipe,
            random,
            may_flip=self._may_flip_classes
            if caption is None
            else augmentation.is_flip_safe(caption),
            may_crop=caption is None or is_local,
            may_jitter=caption is None,
            required_boxes=None if caption is None else objects.boxes,
        )

    def _transform_boxes(self, objects: Detections, view: View) -> tuple[Boxes, Flags]:
        boxes = objects.boxes.copy()
        fraction = augmentation.compute_visible_fraction(boxes, view.crop, objects.image_size)
        is_visible_enough = augmentation.is_visible_enough(fraction)
        if objects.regions is not None:
            for row in np.flatnonzero(is_visible_enough & (fraction < 0.999)):
                boxes[row] = augmentation.compute_cropped_mask_box(
                    boxes[row], objects.regions[row], view.crop
                )
        boxes = view.transform_boxes(boxes)
        return boxes, is_visible_enough & (boxes[:, 2:] > 0).all(1)

    def _transform_mask(
        self, objects: Detections, row: int, view: View
    ) -> NDArray[np.uint8] | None:
        if not self._architecture.masks or objects.regions is None:
            return None
        if "has_mask" in objects.columns and not objects.columns["has_mask"][row]:
            return None
        return view.transform_mask(objects.regions[row], self._recipe.mask_stride)
