"""The functions that are traced into graphs. Each takes and returns named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from deixis.checkpoints.formats.export_manifest import MASKS_FILE, MODEL_FILE, TEXT_FILE
from deixis.networks.base import Network
from deixis.networks.signature import (
    flatten_feature_maps,
    flatten_outputs,
    flatten_tokens,
    unflatten_feature_maps,
)
from deixis.nn.text import TextFeatures, Tokens
from deixis.predict.postprocessing import scoring
from deixis.predict.preprocessing.tokenization import Chunk
from deixis.workflows.export.onnx_tracer import GraphFunction

NamedTensors = dict[str, Tensor]


@dataclass(frozen=True)
class EmbeddedPrompts:
    """Encoded prompts, padded to one length so that a graph can select one by its index."""

    text: Tensor  # [P, T, C]
    positions: Tensor  # [P, T]
    blocks: Tensor | None  # [P, T]
    columns: Tensor  # [P, T]: the phrase that each token is part of, or -1
    sizes: Tensor  # [P, 2]: each prompt's token count and phrase count

    @classmethod
    def encode(cls, network: Network, chunks: list[Chunk]) -> "EmbeddedPrompts":
        def pad_rows(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True)

        blocks = [x.tokens.blocks[0] for x in chunks if x.tokens.blocks is not None]
        return cls(
            pad_rows([network.encode_text(x.tokens).values[0] for x in chunks]),
            pad_rows([x.tokens.positions[0] for x in chunks]),
            pad_rows(blocks) if blocks else None,
            pad_rows(
                [torch.where(x.members.any(1), x.members.int().argmax(1), -1) for x in chunks]
            ),
            torch.tensor([list(x.members.shape) for x in chunks]),
        )

    def select_prompt(self, index: Tensor | None) -> tuple[TextFeatures, Tensor]:
        """Return the prompt and its positive map, [T, L]: the tokens of each phrase."""
        length, phrase_count = self.sizes[0].tolist() if index is None else self.sizes[index][0]

        def select_row(table: Tensor) -> Tensor:
            return table if index is None else table[index][:, :length]

        positions, blocks = (
            select_row(self.positions),
            None if self.blocks is None else select_row(self.blocks),
        )
        positive_map = select_row(self.columns)[0, :, None] == torch.arange(phrase_count)
        return TextFeatures(
            select_row(self.text), Tokens(positions, positions, blocks)
        ), positive_map


class GraphFunctions:
    def __init__(self, network: Network, embedded: EmbeddedPrompts | None) -> None:
        self.network, self.embedded, self.architecture = network, embedded, network.architecture

    @property
    def by_file(self) -> dict[str, GraphFunction]:
        """In the order in which they run."""
        a = self.architecture
        candidates = (
            (TEXT_FILE, self.encode_text, a.text and not self.embedded),
            (MODEL_FILE, self.detect_objects, True),
        )
        functions: dict[str, GraphFunction] = {
            file: function for file, function, is_required in candidates if is_required
        }
        return functions | {MASKS_FILE: self.predict_masks} if a.masks else functions

    def get_prompt_inputs(self, prompt: Tokens | int | None) -> NamedTensors:
        """Return a prompt's tokens, or its index if several prompts are embedded."""
        if isinstance(prompt, Tokens):
            return flatten_tokens(prompt)
        has_several = self.embedded is not None and len(self.embedded.sizes) > 1
        return {"prompt": torch.tensor([prompt])} if has_several else {}

    def encode_text(self, inputs: Mapping[str, Tensor]) -> NamedTensors:
        ids, blocks = inputs["token_ids"], inputs.get("token_blocks")
        positions = (
            torch.arange(ids.shape[1])[None] if blocks is None else inputs["token_positions"]
        )
        return {"text": self.network.encode_text(Tokens(ids, positions, blocks)).values}

    def detect_objects(self, inputs: Mapping[str, Tensor]) -> NamedTensors:
        a, text, positive_map = self.architecture, None, None
        if self.embedded:
            text, positive_map = self.embedded.select_prompt(inputs.get("prompt"))
        elif a.text:
            positions = inputs["token_positions"]
            tokens = Tokens(positions, positions, inputs.get("token_blocks"))
            text = TextFeatures(inputs["text"], tokens)
        else:
            positive_map = torch.eye(a.class_count, dtype=torch.bool)
        image = self.network.encode_image(inputs["pixels"])
        outputs = self.network.decode(image, text, every_layer=True)
        named = flatten_outputs(outputs)
        if positive_map is not None:
            logits = named["logits"]
            probability = scoring.compute_probabilities(a.family, logits.flatten(0, 1))
            scores = scoring.compute_label_scores(a.family, probability, positive_map)
            first = {"logits": logits, "boxes": named["boxes"]}
            named = first | {"scores": scores.unflatten(0, logits.shape[:2])} | named
        if a.masks:
            memory = outputs.memory[:, : image.tokens.shape[1]]
            named |= {
                "queries": outputs.last.queries,
                "memory": memory,
                **flatten_feature_maps(image),
            }
        return named

    def predict_masks(self, inputs: Mapping[str, Tensor]) -> NamedTensors:
        assert self.network.mask_head is not None
        image = unflatten_feature_maps(inputs)
        return {"masks": self.network.mask_head(inputs["queries"], inputs["memory"], image)}
