"""What guessing scores on generated scenes, without the text or without the image.

    python benchmarks/scene_baselines.py [--count 1000] [--seed 9] [--pairs all] [--speed]

Guesses without the text are given the true boxes and masks of every object. Each guess that needs
fitting is fitted on 100,000 scenes of another seed, with the same pairs.
"""

import argparse
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Sample
from deixis.datasets.scenes import TASKS, Scenes
from deixis.datasets.scenes.layout import COLOURS
from deixis.metrics.answers import compute_answer_accuracy
from deixis.metrics.grounding import compute_grounding_recall
from deixis.metrics.referring import ReferringPrediction, compute_referring_accuracy

FITTING_SIZE = 48  # texts and answers are the same at any size
SLOTS = {
    "SIZE": "small|tiny|large|big",
    "COLOUR": "|".join([*COLOURS, "grey"]),
    "MATERIAL": "rubber|matte|metal|metallic|shiny",
    "SHAPE": "(cube|block|sphere|ball|cylinder)s?",
    "THING": "(thing|object)s?",
    "RELATION": "(that (is|are) )?((to the |on the )?(left|right)( side)? of|in front of|behind)",
    "EXTREME": r"\w+most|nearest|closest|f[au]rthest",
}
LEAST_SUPPORT = 30  # a rarer pattern falls back on a coarser one

Key = Callable[[Sample], Hashable]


def wording_pattern(sample: Sample) -> str:
    """Such as "how many COLOUR THING are RELATION the SHAPE?"."""
    text = sample.caption or ""
    for slot, words in SLOTS.items():
        text = re.sub(rf"\b({words})\b", slot, text)
    return text


def frame(sample: Sample) -> str:
    """Such as "how many are?": the pattern without its noun phrases."""
    return " ".join(re.sub(r"\b([A-Z]+|the|an?)\b", "", wording_pattern(sample)).split())


def most_frequent(fitting: Iterable[Sample], keys: list[Key]) -> Callable[[Sample], str]:
    """Answers by the first of `keys` whose value was seen often enough."""
    seen: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for sample in fitting:
        for key in keys:
            seen[key, key(sample)][sample.answer or ""] += 1

    def guess(sample: Sample) -> str:
        tallies = [seen[key, key(sample)] for key in keys]
        tally = next((own for own in tallies if own.total() >= LEAST_SUPPORT), tallies[-1])
        return tally.most_common(1)[0][0]

    return guess


def without_the_image(questions: list[Sample], fitting: Scenes) -> None:
    keys: list[Key] = [lambda s: s.caption, wording_pattern, frame, lambda s: s.question_type]
    guess = most_frequent(fitting, keys)
    scores = compute_answer_accuracy(questions, [guess(sample) for sample in questions])
    print(f"ask, the most frequent answer for the wording: {scores.figures['accuracy']:.3f}")
    for kind, row in scores.rows.items():
        print(f"  {kind}: {row['accuracy']:.3f}")


def without_the_text(
    expressions: list[Sample], captions: list[Sample], scenes: list[Detections]
) -> None:
    random = np.random.default_rng(0)

    def off_centre(objects: Detections) -> np.ndarray:
        centres = objects.boxes.reshape(-1, 2, 2).mean(axis=1)
        return np.linalg.norm(centres - np.array(objects.image_size) / 2, axis=1)

    def lookalikes(objects: Detections) -> np.ndarray:
        return (objects.label_ids[:, None] == objects.label_ids).sum(axis=1)

    guesses: dict[str, Callable[[Detections], np.ndarray]] = {  # the highest value is chosen
        "a random object": lambda objects: random.random(len(objects)),
        "the largest object": lambda objects: objects.columns["area"],
        "the most central object": lambda objects: -off_centre(objects),
        "the least central object": off_centre,
        "the object with the most lookalikes": lookalikes,
        "the object with the fewest lookalikes": lambda objects: -lookalikes(objects),
    }
    for name, value in guesses.items():
        chosen = [objects[int(value(objects).argmax())] for objects in scenes]
        replies = [ReferringPrediction(best, best) for best in chosen]
        figures = compute_referring_accuracy(expressions, replies, masks=True).figures
        found = [for_each_phrase(*pair) for pair in zip(chosen, captions, strict=True)]
        recall = compute_grounding_recall(captions, found).figures["recall@1"]
        print(
            f"{name}: refer precision@1 {figures['precision@1']:.3f}, "
            f"mask IoU {figures['mask_IoU']:.3f}; ground recall@1 {recall:.3f}"
        )


def for_each_phrase(guess: Detections, caption: Sample) -> Detections:
    count = len(caption.phrases)
    return replace(
        guess[[0] * count], label_ids=np.arange(count), scores=np.ones(count, np.float32)
    )


def speed(count: int, seed: int, pairs: str) -> None:
    for task in TASKS:
        samples = Scenes(task, count, seed, pairs)
        samples[0]  # loads the compiled renderer
        start = time.perf_counter()
        for _ in samples:
            pass
        print(f"{task}: {(time.perf_counter() - start) / count * 1000:.2f} ms a sample")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=9)
    parser.add_argument("--pairs", default="all")
    parser.add_argument("--speed", action="store_true", help="time the generator instead")
    options = parser.parse_args()
    count, seed, pairs = options.count, options.seed, options.pairs
    if options.speed:
        return speed(count, seed, pairs)
    objects = [sample.detections for sample in Scenes("detect", count, seed, pairs)]
    expressions, captions, questions = (
        list(Scenes(task, count, seed, pairs)) for task in ("refer", "ground", "ask")
    )
    without_the_text(expressions, captions, objects)
    fitting = Scenes("ask", 100_000, seed + 1, pairs, FITTING_SIZE)
    without_the_image(questions, fitting)


if __name__ == "__main__":
    main()
