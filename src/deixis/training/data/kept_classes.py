"""A base model's classes in a new run: their prompts, and which of them the run preserves.

A dataset that labels only a new class would teach that every other object is background. So for
the classes that a dataset lacks, the targets come from the base model, by distillation.
"""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.coco_classes import THINGS
from deixis.core.errors import ImageError, PromptError, TrainingError
from deixis.core.prompt import get_label_key, normalize_label
from deixis.core.sample import Category, Sample
from deixis.datasets import Dataset
from deixis.metrics.overlap import MIN_IOU, compute_box_iou
from deixis.predict.model import Model
from deixis.training.data.prompts import create_tokenizer
from deixis.training.data.sources import TrainingData
from deixis.training.data.splitting import WarningCallback
from deixis.training.recipe import Recipe
from deixis.workflows.evaluation.job import CLASS_TASKS

_MAX_PROBE_IMAGES = 32
_MAX_RETENTION_IMAGES = 100
_MAX_BUDGET_FRACTION = 0.1  # of `minutes`, for running the base model


def inherit_classes(data: TrainingData, base: Checkpoint | None, recipe: Recipe) -> TrainingData:
    """Give each class the prompt that `base` stores, and add the classes that the run keeps."""
    classes = {name: normalize_label(prompt) for name, prompt in data.classes.items()}
    if base is None:
        if recipe.keep_classes:
            raise TrainingError("keep_classes requires a trained model, got a new network.")
        return replace(data, classes=classes)
    base_classes = base.card.labels or {name: name for name in base.card.classes.values()}
    # A base class goes by the dataset's spelling of its name.
    unmatched = {get_label_key(name): name for name in classes if name not in base_classes}
    inherited = {
        name if name in classes else unmatched.pop(get_label_key(name), name): prompt
        for name, prompt in base_classes.items()
    }
    classes |= {name: inherited[name] for name in classes.keys() & inherited.keys() - data.aliased}
    new_classes = frozenset(classes.keys() - inherited.keys() if inherited else ())
    if not recipe.keep_classes:
        return replace(data, classes=classes, new_classes=new_classes)

    if classes and not inherited:
        inherited = _list_common_classes(base, {*classes, *classes.values()})
    merged = inherited | classes
    merged_ids = {name: label for label, name in enumerate(merged)}
    label_ids = [merged_ids[name] for name in classes]
    sources = [
        replace(source, classes={key: label_ids[x] for key, x in source.classes.items()})
        for source in data.sources
    ]
    kept_classes = frozenset(merged.keys() - classes.keys())
    base_stuff = {base.card.classes[output] for output in base.card.stuff} & kept_classes
    return replace(
        data,
        sources=sources,
        classes=merged,
        stuff=data.stuff | base_stuff,
        kept_classes=kept_classes,
        new_classes=new_classes,
    )


def _list_common_classes(base: Checkpoint, excluded_names: set[str]) -> dict[str, str]:
    """COCO's classes represent the knowledge of a text model that has no class list."""
    tokenizer, excluded_keys = create_tokenizer(base), set(map(get_label_key, excluded_names))
    assert tokenizer is not None
    classes = {}
    for name in THINGS.values():
        with suppress(PromptError):  # a word that is not in the vocabulary
            if get_label_key(name) not in excluded_keys and tokenizer.encode_label(name):
                classes[name] = name
    return classes


def probe_base_model(
    data: TrainingData, model: Model, recipe: Recipe, warn: WarningCallback
) -> TrainingData:
    """Set each source's `distilled_labels`, and the validation targets of the kept classes."""
    names = list(data.classes)
    has_class_list = bool(model.labels or model.classes)
    timeout = 60 * _MAX_BUDGET_FRACTION * (recipe.minutes or np.inf)
    known_names = set(names) - data.new_classes
    if not has_class_list:  # common classes that the images lack would only lengthen the prompts
        samples = [x for source in data.sources if not source.has_captions for x in source.survey]
        samples = random.Random(recipe.seed).sample(samples, min(len(samples), _MAX_PROBE_IMAGES))
        probed = _label_samples(model, samples, data, timeout / 2, warn)
        known_names = {name for sample in probed for name in sample.detections.labels}
    labels = {label for label, name in enumerate(names) if name in known_names}
    sources = [
        x if x.has_captions else replace(x, distilled_labels=labels.difference(x.classes.values()))
        for x in data.sources
    ]
    data = replace(data, sources=sources, kept_classes=data.kept_classes & known_names)
    datasets = [dataset for dataset in data.validation if dataset.task in CLASS_TASKS]
    if not (datasets and data.kept_classes):
        return data
    samples = _label_samples(
        model, datasets[0].samples[:_MAX_RETENTION_IMAGES], data, timeout / 2, warn
    )
    categories = [
        Category(label, name) for label, name in enumerate(names) if name in data.kept_classes
    ]
    return replace(
        data, retention=Dataset(datasets[0].path, "coco", "detect", categories, samples, [])
    )


def _label_samples(
    model: Model,
    samples: Sequence[Sample],
    data: TrainingData,
    timeout: float,
    warn: WarningCallback,
) -> list[Sample]:
    """Replace the labels with the model's detections of kept classes on unlabelled objects."""
    names = [name for name in data.classes if name in data.kept_classes]
    label_ids = {name: label for label, name in enumerate(names)}
    prompt = None if model.labels or model.classes else names
    results, deadline, overridden_count = [], None, 0
    for sample in samples:
        with suppress(ImageError):  # training reports it
            detections = model.detect(sample.require_image(), prompt, masks=False)
            ids = np.array([label_ids.get(name, -1) for name in detections.labels], np.int64)
            detections = replace(detections, label_ids=ids, scores=None)[ids >= 0]
            is_overridden = (
                compute_box_iou(detections.boxes, sample.detections.boxes) >= MIN_IOU
            ).any(1)
            overridden_count += int(is_overridden.sum())
            results.append(replace(sample, detections=detections[~is_overridden]))
        deadline = deadline or time.monotonic() + timeout  # the first image also compiles
        if time.monotonic() > deadline:
            break
    if not prompt and overridden_count > sum(len(sample.detections) for sample in results):
        warn(
            f"Most detections of the classes of {model.name} are objects that the dataset labels "
            "differently, and the dataset takes precedence. To drop those classes, pass "
            "--no-keep-classes."
        )
    return results
