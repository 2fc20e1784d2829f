"""Detection: a prompt becomes passes of the decoder, which share one image's features."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deixis.checkpoints.catalogue import DEFAULT_OPEN_VOCABULARY
from deixis.core.detections import Detections
from deixis.core.errors import PromptError
from deixis.core.prompt import DISTRACTOR, Labels, Prompt, Threshold, casefold_label, get_label_key
from deixis.networks.base import Outputs
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures
from deixis.predict.engine import Engine
from deixis.predict.postprocessing import scoring
from deixis.predict.postprocessing.results import DetectionsBuilder, QueryPredictions
from deixis.predict.postprocessing.suppression import map_phrases_to_labels
from deixis.predict.preprocessing.images import PreprocessedImage

REPEAT_IOU = 0.9  # in a full prompt of similar labels, two queries can return one box


@dataclass(frozen=True)
class PromptChunk:
    text: TextFeatures | None
    members: Tensor  # [K, L]: the outputs that make up each label of this pass
    label_ids: Tensor  # [L]: indices into `Search.names`; -1 where filtered out
    thresholds: Tensor  # [L]


class EncodedPrompt:
    """A prompt that is checked and encoded, ready for any number of images.

    Each pass detects phrases. `names` has each phrase's label, and begins with the caller's list.
    """

    def __init__(
        self,
        engine: Engine,
        labels: Labels | None,
        threshold: Threshold,
        masks: bool,
        panoptic: bool,
        ranked: bool,
    ) -> None:
        self.engine, self.masks, self.panoptic = engine, masks or panoptic, panoptic
        self.ranked = ranked and not panoptic  # panoptic quality is measured at the threshold
        class_names, default = _get_class_names(engine), engine.card.threshold
        if labels is None and not class_names:
            raise PromptError(f'{engine.name} needs labels, such as ["cat", "red car"].')
        self.prompt = prompt = (
            Prompt(class_names, class_names) if labels is None else Prompt.parse(labels)
        )
        self.thresholds = prompt.resolve_thresholds(
            threshold,
            default,
            [*class_names, *engine.card.labels],
            engine.card.thresholds,
        )
        self.owners = np.array(prompt.owners)
        self.names = tuple("" if i == DISTRACTOR else prompt.names[i] for i in prompt.owners)
        # A distractor, the last entry, counts wherever it can outscore a reported box.
        phrase_thresholds = torch.tensor([*self.thresholds, min(self.thresholds)])[prompt.owners]
        if class_names:
            ids = _map_classes_to_phrases(engine, class_names, None if labels is None else prompt)
            filtered_threshold = threshold if isinstance(threshold, float | int) else default
            members = torch.eye(len(class_names), dtype=torch.bool)
            self.passes = [
                PromptChunk(
                    None,
                    members,
                    ids,
                    torch.where(ids >= 0, phrase_thresholds[ids], filtered_threshold),
                )
            ]
        else:
            self.passes = [
                PromptChunk(
                    text,
                    chunk.members,
                    torch.tensor(chunk.label_ids),
                    phrase_thresholds[chunk.label_ids],
                )
                for chunk, text in engine.encode_labels(
                    resolve_trained_prompts(prompt, engine.card.labels)
                )
            ]
        self._chunk_ids = np.zeros(len(self.names), np.int64)  # for each phrase
        for index, chunk_pass in enumerate(self.passes):
            self._chunk_ids[chunk_pass.label_ids[chunk_pass.label_ids >= 0].numpy()] = index

    def run(self, images: list[PreprocessedImage]) -> list[Detections]:
        """The images have one resized size."""
        return self.begin(images)()

    def begin(self, images: list[PreprocessedImage]) -> Callable[[], list[Detections]]:
        """`run` in two halves. Between them a GPU works, and can be given the next batch."""
        with self.engine.enter_inference():
            features = self.engine.encode(images)
            first = self.engine.begin_decoding(features, self.passes[0].text)
        return lambda: self._finish(images, features, first())

    def _finish(
        self, images: list[PreprocessedImage], features: ImageFeatures, outputs: Outputs
    ) -> list[Detections]:
        engine = self.engine
        by_pairs = self.ranked and not engine.traits.has_no_object_class
        predictions: list[list[QueryPredictions]] = [[] for _ in images]
        classes: list[list[int]] = []
        with engine.enter_inference():
            for chunk in self.passes:
                if chunk is not self.passes[0]:
                    outputs = engine.decode(features, chunk.text)
                for batch_index, logits in enumerate(outputs.last.logits):
                    selected = self.select_queries(chunk, logits, by_pairs)
                    classes.append(selected.labels.tolist())
                    selected = selected._replace(labels=chunk.label_ids[selected.labels])
                    predictions[batch_index].append(
                        QueryPredictions.from_outputs(outputs, batch_index, selected, self.masks)
                    )
            results = []
            for batch_index, image in enumerate(images):
                builder = DetectionsBuilder(
                    engine.steps.mask_head, features.select(batch_index), image, self.names
                )
                if self.panoptic:
                    result = builder.build_panoptic(
                        predictions[batch_index][0], set(engine.card.stuff), classes[batch_index]
                    )
                    results.append(result[result.label_ids >= 0])
                else:
                    max_count = scoring.RANKED_PAIRS if by_pairs else None
                    results.append(
                        builder.build_instances(predictions[batch_index], self.masks, max_count)
                    )
        return [self.merge_phrases(detections) for detections in results]

    def merge_phrases(self, detections: Detections) -> Detections:
        """From phrase ids to label ids. The evaluation protocols keep duplicates across chunks."""
        merges_chunks = len(self.passes) > 1 and not self.ranked
        if not self.prompt.further and not merges_chunks:
            return detections
        if not merges_chunks:
            return map_phrases_to_labels(detections, self.owners)
        repeat_iou = REPEAT_IOU if self.engine.tokenizing.has_blocks else np.inf
        return map_phrases_to_labels(detections, self.owners, self._chunk_ids, repeat_iou)

    def select_queries(
        self, chunk: PromptChunk, logits: Tensor, by_pairs: bool
    ) -> scoring.SelectedQueries:
        family = self.engine.family
        scores = scoring.compute_label_scores(
            family, scoring.compute_probabilities(family, logits), chunk.members
        )
        selected = (
            scoring.select_best_pairs(scores, scoring.RANKED_PAIRS)
            if by_pairs
            else scoring.select_best_label(scores)
        )
        if not self.ranked:
            selected = selected.select_rows(selected.scores >= chunk.thresholds[selected.labels])
        return (
            selected
            if self.panoptic
            else selected.select_rows(chunk.label_ids[selected.labels] >= 0)
        )


def resolve_trained_prompts(prompt: Prompt, trained: Mapping[str, str]) -> tuple[str, ...]:
    """Any wording of a class that the model was trained on stands for its training prompt."""
    if not trained or all(trained.get(text) == text for text in prompt.phrases):
        return prompt.phrases
    by_key = {get_label_key(text): text for text in trained.values()}
    by_key |= {get_label_key(name): text for name, text in trained.items()}
    exact = {text: text for text in trained.values()} | dict(trained)
    names = ["" if owner == DISTRACTOR else prompt.names[owner] for owner in prompt.owners]
    return tuple(
        text
        if trained.get(name) == text
        else exact.get(text) or by_key.get(get_label_key(text), text)
        for name, text in zip(names, prompt.phrases, strict=True)
    )


def _get_class_names(engine: Engine) -> tuple[str, ...]:
    if not engine.card.classes:
        return ()
    outputs = engine.network.architecture.class_count
    # COCO leaves some ids unused. Trained weights do not choose them.
    return tuple(engine.card.classes.get(i, f"class {i}") for i in range(outputs))


def _map_classes_to_phrases(
    engine: Engine, class_names: tuple[str, ...], prompt: Prompt | None
) -> Tensor:
    """Each query chooses among all classes; the prompt then filters them."""
    if prompt is None:
        return torch.arange(len(class_names))
    phrase_ids: dict[str, int] = {}
    for index, text in enumerate(prompt.phrases):
        for name in _match_class_names(text, engine):
            phrase_ids.setdefault(name, index)
    return torch.tensor([phrase_ids.get(name, -1) for name in class_names])


def _match_class_names(text: str, engine: Engine) -> list[str]:
    """Letter case counts only where it tells classes apart, as with "A" and "a"."""
    names = list(engine.card.classes.values())
    if text in names:
        return [text]
    if matches := [name for name in names if casefold_label(name) == casefold_label(text)]:
        return matches
    if matches := [name for name in names if get_label_key(name) == get_label_key(text)]:
        return matches
    nearest = difflib.get_close_matches(casefold_label(text), names, 3, cutoff=0)
    raise PromptError(
        f"{engine.name} has no class {text!r}. Its nearest are {', '.join(map(repr, nearest))}. "
        f"For any label, use an open-vocabulary model such as {DEFAULT_OPEN_VOCABULARY}."
    )
