"""The images that the page offers, each with a prompt for every task."""

import io
from dataclasses import dataclass
from pathlib import Path

from deixis.media.images import read_image

_SCENES, _SEED, _HEIGHT = 4, 2024, 600


@dataclass(frozen=True)
class Example:
    content: bytes
    media_type: str
    about: str
    prompts: dict[str, str]


def create_examples(model: str, needs_labels: bool) -> dict[str, Example]:
    """By file name. A model of rendered scenes cannot read a photo."""
    if Path(model).name.endswith("-scenes"):
        return {f"scene-{index + 1}.png": _create_scene_example(index) for index in range(_SCENES)}
    prompts = {
        "detect": "espresso, red saucer, teaspoon" if needs_labels else "",
        "ground": "a spoon lies beside a cup of coffee",
        "refer": "the handle of the cup",
        "ask": "what is on the saucer?",
    }
    photo = Path(__file__).with_name("static").joinpath("coffee.jpg").read_bytes()
    return {"coffee.jpg": Example(photo, "image/jpeg", "a cup of espresso", prompts)}


def _create_scene_example(index: int) -> Example:
    from deixis.datasets.scenes import TASKS, Scenes

    samples = {task: Scenes(task, _SCENES, _SEED, size=_HEIGHT)[index] for task in TASKS}
    objects = samples.pop("detect")
    prompts = {task: sample.detections.caption or "" for task, sample in samples.items()}
    prompts["detect"] = ", ".join(list(dict.fromkeys(objects.detections.labels))[:3])
    file = io.BytesIO()
    assert objects.image is not None
    read_image(objects.image).save(file, "PNG")
    return Example(file.getvalue(), "image/png", f"generated scene {index + 1}", prompts)
