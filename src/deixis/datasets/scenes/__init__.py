"""Generated scenes in the manner of CLEVR, with captions, referring expressions and questions."""

from deixis.datasets.scenes.layout import HELD_OUT_PAIRS
from deixis.datasets.scenes.samples import TASKS, Scenes
from deixis.datasets.scenes.text_templates import MAX_WORDS, WORDS
from deixis.datasets.scenes.uri import open_scenes

__all__ = ["HELD_OUT_PAIRS", "MAX_WORDS", "TASKS", "WORDS", "Scenes", "open_scenes"]
