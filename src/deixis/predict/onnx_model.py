"""An ONNX export behind the interface of `Model`. All code but the network is shared."""

import difflib
import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor

from deixis.backends.onnx_session import Session
from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats.export_manifest import (
    EXPORT_FILES,
    MASKS_FILE,
    MODEL_FILE,
    TEXT_FILE,
    ExportManifest,
    read_manifest,
)
from deixis.checkpoints.weight_files import create_snapshot
from deixis.core.atomic_write import stage_directory
from deixis.core.errors import CheckpointError, DeixisError, ImageError, PromptError, TaskError
from deixis.core.prompt import Labels, Prompt, Threshold, casefold_label, get_label_key
from deixis.networks.base import Network, Outputs
from deixis.networks.signature import FINER_MAPS, flatten_tokens, unflatten_outputs
from deixis.nn.text import TextFeatures, Tokens
from deixis.predict.detection import EncodedPrompt
from deixis.predict.engine import Engine
from deixis.predict.model import Model
from deixis.predict.preprocessing.images import Size
from deixis.predict.preprocessing.tokenization import Chunk, PromptTokenizer

CPU = torch.device("cpu")
_MASK_BATCH_SIZE = 4
_SENTENCE_TASKS = frozenset({"ground", "refer", "ask"})
_OTHER_PROMPTS_HINT = "For other prompts, export the model without labels."


def tokenize_prompts(tokenizing: PromptTokenizer, prompts: Sequence[Sequence[str]]) -> list[Chunk]:
    return [
        tokenizing.build_chunk(list(enumerate(map(tokenizing.encode_label, texts))))
        for texts in prompts
    ]


@dataclass
class _DeferredFeatures:
    """Replaces `ImageFeatures`. One graph encodes and decodes, so decoding fills in `maps`."""

    pixels: Tensor
    maps: dict[str, Tensor] = field(default_factory=dict)

    @property
    def finer_maps(self) -> list[Tensor]:
        return [self.maps[name] for name in FINER_MAPS]

    def select(self, index: int) -> Self:
        row = slice(index, index + 1)
        return type(self)(self.pixels[row], {name: x[row] for name, x in self.maps.items()})


class OnnxNetwork:
    """The methods of `Network`, run by ONNX sessions."""

    def __init__(self, manifest: ExportManifest, directory: Path, runtime: str) -> None:
        self.architecture, self.name = manifest.checkpoint.architecture, manifest.checkpoint.name
        self.fixed_size, self.embedded_chunks = manifest.fixed_size, list[Chunk]()
        self.runtime = runtime
        self.sessions = {file: Session(directory / file, runtime) for file in manifest.graphs}
        for file, session in self.sessions.items():
            if set(session.outputs) != set(manifest.graphs[file].get("outputs", ())):
                raise CheckpointError(f"{directory / file} belongs to another export.")
        self.mask_head = self._predict_masks if self.architecture.masks else None

    def encode_image(self, pixels: Tensor) -> _DeferredFeatures:
        if self.fixed_size and self.fixed_size != (pixels.shape[3], pixels.shape[2]):
            width, height = self.fixed_size
            raise ImageError(
                f"{self.name} takes {width}×{height} pixels only, "
                f"got {pixels.shape[3]}×{pixels.shape[2]}."
            )
        return _DeferredFeatures(pixels)

    def encode_text(self, tokens: Tokens) -> TextFeatures:
        """The features of an embedded prompt are represented by its index."""
        if not self.embedded_chunks:
            return TextFeatures(self.sessions[TEXT_FILE](flatten_tokens(tokens))["text"], tokens)
        for index, embedded in enumerate(chunk.tokens for chunk in self.embedded_chunks):
            if embedded.ids.equal(tokens.ids) and embedded.positions.equal(tokens.positions):
                return TextFeatures(torch.tensor([index]), tokens)
        raise PromptError(f"This caption is not embedded in {self.name}. {_OTHER_PROMPTS_HINT}")

    def decode(
        self, image: _DeferredFeatures, text: TextFeatures | None, every_layer: bool = False
    ) -> Outputs:
        inputs = {}
        if text is not None:
            text_input_name = "prompt" if self.embedded_chunks else "text"
            inputs = {text_input_name: text.values, **flatten_tokens(text.tokens)}
        batches = image.pixels.split(1) if self.fixed_size else [image.pixels]
        parts = [self.sessions[MODEL_FILE](inputs | {"pixels": pixels}) for pixels in batches]
        outputs = parts[0]
        if len(parts) > 1:
            outputs = {name: torch.cat([part[name] for part in parts]) for name in outputs}
        image.maps = {name: x for name, x in outputs.items() if name.endswith("_map")}
        return unflatten_outputs(outputs)

    def _predict_masks(self, queries: Tensor, memory: Tensor, image: _DeferredFeatures) -> Tensor:
        def predict_for_image(index: int) -> Tensor:
            inputs = image.select(index).maps | {"memory": memory[index, None]}
            parts = queries[index, None].split(_MASK_BATCH_SIZE, dim=1)
            session = self.sessions[MASKS_FILE]
            return torch.cat([session(inputs | {"queries": x})["masks"] for x in parts], dim=1)

        return torch.cat([predict_for_image(index) for index in range(len(queries))])


class ExportedEngine(Engine):
    def __init__(self, manifest: ExportManifest, network: OnnxNetwork) -> None:
        self._manifest, self._onnx_network = manifest, network
        super().__init__(manifest.checkpoint, CPU, torch.float32)
        if manifest.prompts:
            network.embedded_chunks = tokenize_prompts(self.tokenizing, manifest.prompts)
            self.encode_labels = lru_cache(1)(self._select_embedded_prompts)

    @property
    def backend(self) -> str:
        return self._onnx_network.runtime

    def _build_network(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Network:
        return cast(Network, self._onnx_network)

    def _select_embedded_prompts(self, texts: Sequence[str]) -> list[tuple[Chunk, TextFeatures]]:
        """Embedded labels act as classes: all compete, and `texts` filter the results."""
        labels, prompts = self._manifest.labels, self._manifest.prompts
        embedded_keys = {self._get_token_key(phrase) for phrases in prompts for phrase in phrases}
        by_wording = {get_label_key(x): x for phrases in labels.values() for x in phrases}
        verbatim_phrases = {x for phrases in labels.values() for x in phrases}
        text_ids: dict[object, int] = {}
        for index, text in enumerate(texts):
            phrase = text if text in verbatim_phrases else by_wording.get(get_label_key(text), text)
            if (key := self._get_token_key(phrase)) not in embedded_keys:
                nearest = difflib.get_close_matches(text, labels, 3, cutoff=0)
                raise PromptError(
                    f"The label {text!r} is not embedded in {self.name}. Its nearest are "
                    f"{', '.join(map(repr, nearest))}. {_OTHER_PROMPTS_HINT}"
                )
            text_ids.setdefault(key, index)
        selected = []
        for index, chunk in enumerate(self._onnx_network.embedded_chunks):
            ids = [text_ids.get(self._get_token_key(phrase), -1) for phrase in prompts[index]]
            if max(ids) >= 0:
                features = TextFeatures(torch.tensor([index]), chunk.tokens)
                selected.append((replace(chunk, label_ids=ids), features))
        return selected

    def _get_token_key(self, phrase: str) -> object:
        """Return a key that is equal for phrases that share a column of a prompt."""
        return (
            tuple(self.tokenizing.encode_label(phrase))
            if self.tokenizing.has_blocks
            else casefold_label(phrase)
        )


class ExportedModel(Model):
    """Created by `deixis.load` from a directory that `deixis.export` wrote."""

    def __init__(self, manifest: ExportManifest, directory: Path, runtime: str) -> None:
        self.network = OnnxNetwork(manifest, directory, runtime)
        super().__init__(
            manifest.checkpoint, CPU, "float32", ExportedEngine(manifest, self.network)
        )
        self.runtime, self.fixed_size, self._manifest = runtime, manifest.fixed_size, manifest
        self.digest = str(manifest.graphs[MODEL_FILE].get("sha256"))
        # For `save` and pickling, which must not depend on later changes to the directory.
        paths = filter(Path.is_file, (directory / name for name in EXPORT_FILES))
        self._files = {path.name: _map_snapshot(path) for path in paths}
        if manifest.prompts:
            self.tasks -= _SENTENCE_TASKS

    def __repr__(self) -> str:
        return f"ExportedModel({self.name!r}, runtime={self.runtime!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        files = {name: bytes(content) for name, content in self._files.items()}
        return _restore_model, (self.name, files, self.runtime)

    def require_task(self, task: str) -> None:
        if self._manifest.prompts and task in _SENTENCE_TASKS:
            raise TaskError(
                f"{self.name} has embedded labels, and reads no other text. {_OTHER_PROMPTS_HINT}"
            )
        super().require_task(task)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Copy the export into a new or empty directory."""
        with stage_directory(Path(folder).expanduser(), CheckpointError) as staging_directory:
            for name, content in self._files.items():
                (staging_directory / name).write_bytes(content)

    def _encode_prompt(
        self,
        labels: Labels | None,
        threshold: Threshold,
        masks: bool | None,
        panoptic: bool,
        ranked: bool,
    ) -> EncodedPrompt:
        default_labels = self._manifest.labels
        if default_labels and labels is None:
            labels = default_labels
        elif self._manifest.prompts and labels is not None:
            # A name alone selects all of its embedded phrases. The metadata has only the first.
            labels = prompt = Prompt.parse(labels)
            for name, text in zip(prompt.names, prompt.texts, strict=True):
                if name == text and len(default_labels.get(name, ())) > 1:
                    labels = labels.with_phrases(name, default_labels[name][1:])
        return super()._encode_prompt(labels, threshold, masks, panoptic, ranked)

    def _get_input_size(self, size: int | None) -> Size:
        if self.fixed_size is None:
            return super()._get_input_size(size)
        if size not in (None, self.size):
            width, height = self.fixed_size
            raise DeixisError(
                f"size must be None, got {size}: {self.name} takes {width}×{height} pixels only."
            )
        return self.fixed_size


def _map_snapshot(path: Path) -> mmap.mmap | bytes:
    """Return the content of `path`, in a form that takes no memory until it is read."""
    with suppress(OSError, ValueError), create_snapshot(path) as snapshot:
        return mmap.mmap(snapshot.fileno(), 0, access=mmap.ACCESS_READ)
    return path.read_bytes()


def _restore_model(name: str, files: dict[str, bytes], runtime: str) -> ExportedModel:
    with tempfile.TemporaryDirectory() as directory:
        for file_name, content in files.items():
            Path(directory, file_name).write_bytes(content)
        return ExportedModel(read_manifest(name, Path(directory)), Path(directory), runtime)
