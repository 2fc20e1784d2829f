"""A checkpoint prepared for inference, which every task shares."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from deixis.backends.memory import HeapTrimmer, limit_onednn_caches, release_pages
from deixis.backends.openmp import register_fork_handler
from deixis.backends.ops import TORCH, Target, enter_inference_mode
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.core.detections import Detections
from deixis.core.errors import DeixisError, ImageError
from deixis.media.images import ImageLike, read_image
from deixis.networks.base import Network, Outputs
from deixis.nn.module import prepare_for_inference
from deixis.nn.positions import ImageFeatures
from deixis.nn.text import TextFeatures
from deixis.predict.cuda_executor import CudaExecutor
from deixis.predict.preprocessing.images import (
    PreprocessedImage,
    Size,
    normalize_pixels,
    preprocess_image,
)
from deixis.predict.preprocessing.tokenization import Chunk, PromptTokenizer

if TYPE_CHECKING:
    from deixis.predict.segmentation.segmenter import Segmenter, SegmenterImage

_MAX_CACHED_PROMPTS = 16


class Engine:
    """`network` always runs layer by layer. `steps` has its methods, in their fastest form."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        compile: bool = False,
    ) -> None:
        if compile and device.type != "cuda":
            raise DeixisError(f"compile=True requires a CUDA device, got device={device}.")
        if device.type == "cuda" and device.index is None:  # each thread has a current device
            device = torch.device("cuda", torch.cuda.current_device())
        register_fork_handler()
        if device.type == "cpu" and Target(device, dtype).select_backend() is TORCH:
            limit_onednn_caches()
        self._arguments = checkpoint, device, dtype, compile
        architecture = checkpoint.architecture
        self.name, self.card, self.family = checkpoint.name, checkpoint.card, architecture.family
        self.traits = architecture.traits
        self.device, self._trimmer = device, HeapTrimmer()
        with torch.autocast(device.type, enabled=False):
            self.network = self._build_network(checkpoint, dtype)
            self.steps: Network | CudaExecutor = self.network
            if device.type == "cuda":
                self.steps = CudaExecutor(self.network, device, dtype, compile)
        stored = next(iter(checkpoint.tensors.values()), torch.empty(0))
        release_pages(stored)
        if architecture.text and checkpoint.tokenizer:
            self.tokenizing = PromptTokenizer(
                checkpoint.tokenizer,
                architecture.text,
                architecture.logits,
                device,
                self.card.labels.values(),
            )
            encode = partial(_encode_labels, self.steps, self.tokenizing, stored)
            self.encode_labels = lru_cache(_MAX_CACHED_PROMPTS)(encode)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._arguments

    @property
    def backend(self) -> str:
        """The kernels that run the model: "x86", "triton" or "torch"."""
        if isinstance(self.steps, CudaExecutor):
            return "torch" if self.steps.network is self.network else "triton"
        return Target(self.device, self._arguments[2]).select_backend(keep_float32=True).name

    def _build_network(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Network:
        return prepare_for_inference(checkpoint.network(copy=False), Target(self.device, dtype))

    def enter_inference(self) -> AbstractContextManager[None]:
        return enter_device(self.device)

    def encode(self, pictures: list[PreprocessedImage]) -> ImageFeatures:
        if pictures[0].features is not None:
            return pictures[0].features
        if self.device.type == "cpu":
            self._trimmer.record_shape(pictures[0].resized.size)
        return self.steps.encode_image(normalize_pixels(pictures, self.card, self.device))

    def begin_decoding(
        self, image: ImageFeatures, text: TextFeatures | None
    ) -> Callable[[], Outputs]:
        """Launch the decoder. The returned function waits for this work only, not later work.

        The last logits and boxes of the whole batch come to the CPU, in one copy each.
        """
        outputs = self.steps.decode(image, text)
        if self.device.type != "cuda":
            return lambda: outputs
        last = outputs.last
        logits, boxes = (x.to("cpu", non_blocking=True) for x in (last.logits, last.boxes))
        copied = torch.cuda.current_stream().record_event()

        def wait_for_outputs() -> Outputs:
            copied.synchronize()
            return replace(outputs, layers=[replace(last, logits=logits, boxes=boxes)])

        return wait_for_outputs

    def decode(self, image: ImageFeatures, text: TextFeatures | None) -> Outputs:
        return self.begin_decoding(image, text)()


@dataclass(frozen=True, repr=False, eq=False)
class EncodedImage:
    """Made by `Model.encode`: an image that has been through one model's backbone."""

    _engine: Engine
    _size: Size
    _picture: PreprocessedImage
    _original: Image.Image
    _segmenter_images: "dict[Segmenter, SegmenterImage]" = field(default_factory=dict)

    @classmethod
    def from_image(cls, engine: Engine, image: ImageLike, size: Size) -> "EncodedImage":
        original = read_image(image)
        source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        picture = replace(preprocess_image(original, size), source=source)
        with engine.enter_inference():
            picture = replace(picture, features=engine.encode([picture]))
        return cls(engine, size, picture, original.copy() if original is image else original)

    def add_masks(self, detections: Detections, segmenter: "Segmenter | None") -> Detections:
        """The segmenter also encodes this image only once."""
        if segmenter is None:
            return detections
        if segmenter not in self._segmenter_images:
            self._segmenter_images[segmenter] = segmenter.open_image(self._original)
        return segmenter.segment(self._segmenter_images[segmenter], detections)

    def get_image(self, engine: Engine, size: Size | None) -> PreprocessedImage:
        if engine is not self._engine:
            raise ImageError("This image was encoded by another model. Encode it with this one.")
        if size not in (None, self._size):
            raise ImageError(f"This image was encoded at size {self._size}, not {size}.")
        return self._picture


@contextmanager
def enter_device(device: torch.device) -> Iterator[None]:
    # Triton launches on the current device. For -1, torch changes nothing.
    with enter_inference_mode(device), torch.cuda.device(device if device.type == "cuda" else -1):
        yield


def _encode_labels(
    steps: Network | CudaExecutor, tokenizing: PromptTokenizer, stored: Tensor, texts: Sequence[str]
) -> list[tuple[Chunk, TextFeatures]]:
    device = tokenizing.device
    with enter_device(device):
        encoded = [(x, steps.encode_text(x.tokens)) for x in tokenizing.encode_chunks(texts)]
    if device.type == "cuda":  # other threads will read these, perhaps on other streams
        torch.cuda.current_stream(device).synchronize()
    else:
        release_pages(stored)  # the text encoder is half of the file, and is no longer needed
    return encoded
