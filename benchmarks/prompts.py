"""How far results depend on the wording of a prompt, on generated scenes.

python -m benchmarks.prompts [--model MODEL] [--count 200] [--seed 10]
"""

import argparse
import logging
from collections import defaultdict
from itertools import product
from random import Random
from statistics import fmean

import deixis
from deixis.metrics.overlap import compute_box_iou

# Each takes the label list, and gives a prompt with the same labels in the same order.
REWORDINGS = {
    "indefinite article": lambda labels: [f"a {x}" for x in labels],
    "definite article, title case": lambda labels: [f"The {x.title()}" for x in labels],
    "upper case and underscores": lambda labels: [x.upper().replace(" ", "_") for x in labels],
    "hyphens": lambda labels: [x.replace(" ", "-") for x in labels],
    "final periods, extra spaces": lambda labels: [f" {x.replace(' ', '  ')}." for x in labels],
    "sentences": lambda labels: " ".join(f"A {x}." for x in labels),
    "semicolons": lambda labels: "; ".join(labels),
    "commas and a conjunction": lambda labels: ", ".join(labels[:-1]) + f" and {labels[-1]}",
    "numbered lines": lambda labels: "\n".join(f"{i}. {x}" for i, x in enumerate(labels, 1)),
    "quoted list": str,
    "bullets with articles": lambda labels: "\n".join(f"* the {x}" for x in labels),
    "vertical bars": lambda labels: " | ".join(x.capitalize() for x in labels),
    "articles and underscores": lambda labels: ",".join(f"a_{x.replace(' ', '_')}" for x in labels),
    "plurals": lambda labels: [f"{x}s" for x in labels],
}
EXPRESSIONS = [
    "the {0}",
    "the {0} that is near the {1}",
    "{0} beside a {1}",
    "Next to the {1}, the {0}.",
    "can you point to the {0} sitting close to the {1}?",
    "the {0}, not the {1}",
    "I am looking for the {0} which is across from the {1}",
    "in the picture with the {1}, find the {0}",
    "there is a {0} by the {1}",
    "Show me the {0} rather than the {1}",
    "a {0} in the same scene as the {1}",
    "Where is the {0} that stands opposite the {1}?",
    "to the side of the {1} there is a {0}",
    "please select the {0} placed alongside a {1}",
    "the {0} (ignore the {1})",
    "ignoring the {1}, the {0}",
    "the {0} that is bigger or smaller than the {1}",
    "THE {0} TOGETHER WITH THE {1}",
]
CAPTIONS = ["a {0} and a {1}", "{0}s, {1}s", "a {0} left of the {1}", "{0} and {1}"]


def count_equal_boxes(expected, actual):
    """The number of boxes with equal label ids at IoU 0.9, and the size of the larger result."""
    is_equal = compute_box_iou(expected.boxes, actual.boxes) >= 0.9
    is_equal &= expected.label_ids[:, None] == actual.label_ids
    return int(is_equal.any(1).sum()), max(len(expected), len(actual))


def is_match(detections, boxes):
    return len(detections) == 1 and bool((compute_box_iou(detections.boxes, boxes) >= 0.5).any())


def measure_rewordings(model, dataset, images):
    labels = list(dataset.class_names)
    prompts = {name: reword(labels) for name, reword in REWORDINGS.items()}
    # Scenes have no cones, so the added labels name absent objects.
    absent = product(
        ("small", "large", "tiny"), ("metal", "rubber"), {x.split()[0] for x in labels}
    )
    prompts["48 more labels"] = labels + sorted(" ".join((*x, "cone")) for x in absent)
    expected = [model.detect(image, labels) for image in images]
    for name, prompt in prompts.items():
        pairs = zip(expected, images, strict=True)
        counts = [count_equal_boxes(x, model.detect(image, prompt)) for x, image in pairs]
        equal_count, total = map(sum, zip(*counts, strict=True))
        print(f"detect, {name}: {equal_count / total:.1%} of {total} boxes are equal", flush=True)


def measure_sentences(model, dataset, images):
    results, random = defaultdict(list), Random(0)
    for sample, image in zip(dataset, images, strict=True):
        labels, boxes = sample.detections.labels, sample.detections.boxes
        unique = [label for label in labels if labels.count(label) == 1]
        if len(unique) < 2:
            continue
        target, landmark = random.sample(unique, 2)
        for template in EXPRESSIONS:
            try:
                detections = model.refer(image, template.format(target, landmark))
            except deixis.DeixisError:  # the model lacks one of the words
                detections = sample.detections[:0]
            results[f"refer, {template}"].append(
                is_match(detections, boxes[[labels.index(target)]])
            )
        absent = random.choice([name for name in dataset.class_names if name not in labels])
        detections = model.refer(image, EXPRESSIONS[1].format(absent, landmark))
        results["refer, no box for an absent referent"].append(len(detections) == 0)
        caption = random.choice(CAPTIONS).format(target, landmark)
        phrases = model.ground(image, caption).labels
        phrases = {x.removeprefix("a ").removeprefix("the ").removesuffix("s") for x in phrases}
        results["ground, exactly the two phrases"].append(phrases == {target, landmark})
    for name, values in results.items():
        print(f"{name}: {fmean(values):.1%} of {len(values)}", flush=True)


def measure_relations(model, dataset):
    """The generator's own expressions, most of which need a position to single out the object."""
    results = defaultdict(list)
    for sample in dataset:
        if len(sample.detections):
            detections = model.refer(sample.image, sample.caption)
            results[sample.question_type].append(is_match(detections, sample.detections.boxes))
    for name, values in sorted(results.items()):
        print(f"refer, generated, {name}: {fmean(values):.1%} of {len(values)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="grounding-dino-scenes")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=10)
    arguments = parser.parse_args()
    logging.getLogger("deixis").setLevel(logging.ERROR)  # the templates have unknown prepositions
    model, query = deixis.load(arguments.model), f"count={arguments.count}&seed={arguments.seed}"
    dataset = deixis.open_dataset(f"scenes:detect?{query}")
    images = [model.encode(sample.image) for sample in dataset]
    measure_rewordings(model, dataset, images)
    measure_sentences(model, dataset, images)
    measure_relations(model, deixis.open_dataset(f"scenes:refer?{query}"))


if __name__ == "__main__":
    main()
