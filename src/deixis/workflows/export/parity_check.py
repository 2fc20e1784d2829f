"""Comparing the written graphs with PyTorch, on inputs that they were not traced with."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deixis.backends.ops import enter_inference_mode
from deixis.checkpoints.checkpoint import ModelMetadata
from deixis.media.images import ImageLike
from deixis.nn.text import Tokens
from deixis.predict.options import SIZES
from deixis.predict.preprocessing.images import (
    PreprocessedImage,
    normalize_pixels,
    preprocess_image,
)
from deixis.predict.preprocessing.tokenization import PromptTokenizer
from deixis.workflows.export.graph_functions import NamedTensors
from deixis.workflows.export.onnx_tracer import GraphFunction

# Float32 rounding in the trained DETR reaches a fiftieth of these.
BOX_TOLERANCE = 2e-3  # as a fraction of the image's side
LOGIT_TOLERANCE = 2e-2  # which moves a score by 0.005 at most

# Some inputs amplify rounding errors, as when a norm spans one pixel. The limits then widen.
_PERTURBATION, _PERTURBATION_MARGIN = 1e-6, 10
_MAX_BOX_TOLERANCE, _MAX_LOGIT_TOLERANCE = 0.01, 0.5

_COMPARED_MASK_COUNT = 4
_BOX_OUTPUTS = ("boxes", "layer_boxes", "anchors")
# Only the outputs that are computed from these are compared.
_INTERMEDIATE_OUTPUTS = ("text", "queries", "memory", "selected_tokens")


@dataclass(frozen=True)
class ParityCase:
    name: str
    images: list[PreprocessedImage]
    prompt: Tokens | int | None  # an int is the index of an embedded prompt


@dataclass(frozen=True)
class ParityResult:
    """The largest errors between the export and PyTorch in one case."""

    image: str
    size: tuple[int, int]  # width, height
    batch: int
    tokens: int | None  # of a prompt that is not embedded
    boxes: float  # as a fraction of the image's side
    logits: float  # of classes, tokens, masks, answers and query selection
    box_limit: float = BOX_TOLERANCE
    logit_limit: float = LOGIT_TOLERANCE

    @property
    def is_good(self) -> bool:
        return self.boxes <= self.box_limit and self.logits <= self.logit_limit


def generate_cases(
    card: ModelMetadata,
    fixed_size: tuple[int, int] | None,
    prompts: Sequence[Tokens | int | None],
    images: Sequence[ImageLike],
) -> Iterator[ParityCase]:
    """The model's own size, an odd size in a batch of three, the smallest, and each image."""
    side, odd = card.size, max(SIZES[0], card.size // 4) | 1
    shapes = [((side * 4 // 3, side), 1), ((odd, odd * 3 // 2), 3), ((SIZES[0], SIZES[0]), 1)]
    generator = np.random.default_rng(0)
    shapes = [(fixed_size, 1)] * len(prompts) if fixed_size else shapes
    for index, (size, batch_size) in enumerate(shapes):
        batch = [
            PreprocessedImage(generate_image(size, generator), size, None)
            for _ in range(batch_size)
        ]
        yield ParityCase("generated", batch, prompts[index % len(prompts)])
    for index, image in enumerate(images, 1):
        preprocessed = preprocess_image(image, fixed_size or card.get_input_size())
        yield ParityCase(preprocessed.source or f"image {index}", [preprocessed], prompts[0])


def generate_image(size: tuple[int, int], generator: np.random.Generator) -> Image.Image:
    coarse = Image.fromarray(generator.integers(0, 256, (9, 12, 3), dtype=np.uint8))
    return coarse.resize(size, Image.Resampling.BICUBIC)


def generate_prompts(tokenizing: PromptTokenizer, word_counts: Sequence[int]) -> list[Tokens]:
    """Captions from the model's own vocabulary, truncated to its token limit."""
    tokenizer, generator = tokenizing.tokenizer, np.random.default_rng(0)
    token_ids = generator.integers(0, tokenizer.get_vocab_size(), 2000).tolist()
    words = [word for i in token_ids if (word := tokenizer.decode([i]).strip()).isalpha()] or ["a"]

    def build_caption(count: int) -> str:
        selected = (words[(count + i) % len(words)] for i in range(count))
        return " ".join(word + " ." * (i % 3 == 1) for i, word in enumerate(selected))

    prompts = []
    for count in word_counts:
        while count > 1 and len(tokenizer.encode(build_caption(count))) >= tokenizing.limit:
            count -= 1
        prompts.append(tokenizing.encode_caption(build_caption(count)).tokens)
    return prompts


class _ForcedSelectionMode(TorchFunctionMode):
    """Makes PyTorch's query selection use the export's indices, and records the score error.

    A query's content depends on its rank, so two swapped near-ties give different, valid results.
    With the same indices on both sides, all outputs must match to within rounding.
    """

    def __init__(self, selected: Tensor | None) -> None:
        super().__init__()
        self.selected, self.score_error = selected, 0.0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, selected = function(*args, **kwargs or {}), self.selected
        if (
            function is not Tensor.topk
            or selected is None
            or selected.shape != result.indices.shape
        ):
            return result
        scores = args[0]
        is_distinct = selected.sort().values.diff().ne(0).all()
        if not (is_distinct and selected.min() >= 0 and selected.max() < scores.shape[1]):
            self.score_error = math.inf
            return result
        self.score_error = _compute_max_error(result.values, scores.gather(1, selected))
        return torch.return_types.topk((scores.gather(1, selected), selected))


def compare_outputs(
    case: ParityCase,
    card: ModelMetadata,
    prompt_inputs: NamedTensors,
    reference: Mapping[str, GraphFunction],
    exported: Mapping[str, GraphFunction],
) -> ParityResult:
    """Each side runs its functions in order, on its own intermediate results."""
    pixels = normalize_pixels(case.images, card)

    def run_graphs(
        functions: Mapping[str, GraphFunction], pixels: Tensor, selected: Tensor | None
    ) -> NamedTensors:
        results: NamedTensors = {}
        with enter_inference_mode(torch.device("cpu")), _ForcedSelectionMode(selected) as mode:
            for file in reference:
                results |= functions[file]({"pixels": pixels} | prompt_inputs | results)
                if "queries" in results:
                    results["queries"] = results["queries"][:, :_COMPARED_MASK_COUNT]
        return results | {"selection_error": torch.tensor(mode.score_error)}

    actual = run_graphs(exported, pixels, None)
    selected = actual.get("selected_tokens")
    expected = run_graphs(reference, pixels, selected)
    tokens = case.prompt.ids.shape[1] if isinstance(case.prompt, Tokens) else None
    size, batch = case.images[0].resized.size, len(case.images)
    result = ParityResult(case.name, size, batch, tokens, *_compute_max_errors(expected, actual))
    if result.is_good:
        return result
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    perturbed = run_graphs(reference, pixels + _PERTURBATION * noise, selected)
    box_change, logit_change = _compute_max_errors(expected, perturbed)
    box_limit = min(max(BOX_TOLERANCE, _PERTURBATION_MARGIN * box_change), _MAX_BOX_TOLERANCE)
    logit_limit = min(
        max(LOGIT_TOLERANCE, _PERTURBATION_MARGIN * logit_change), _MAX_LOGIT_TOLERANCE
    )
    return replace(result, box_limit=box_limit, logit_limit=logit_limit)


def _compute_max_errors(expected: NamedTensors, actual: NamedTensors) -> tuple[float, float]:
    """Return the largest error among boxes, and among logits."""
    errors = {
        name: _compute_max_error(values, actual[name])
        for name, values in expected.items()
        if name not in _INTERMEDIATE_OUTPUTS and not name.endswith("_map")
    }
    return max([errors.pop(name, 0.0) for name in _BOX_OUTPUTS]), max(errors.values())


def _compute_max_error(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return math.inf
    return float((expected - actual).abs().nan_to_num(math.inf, math.inf).max())
