"""Writing an ONNX export into a directory, and checking the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from deixis.checkpoints.checkpoint import Checkpoint
from deixis.checkpoints.formats.export_manifest import ExportManifest
from deixis.core.errors import ExportError, PromptError
from deixis.core.prompt import DISTRACTOR, Prompt
from deixis.media.images import ImageLike
from deixis.nn.text import Tokens
from deixis.predict.detection import resolve_trained_prompts
from deixis.predict.onnx_model import CPU, ExportedModel, tokenize_prompts
from deixis.predict.options import DetectOptions
from deixis.predict.preprocessing.tokenization import MAX_TOKENS, PromptTokenizer
from deixis.workflows.export.graph_functions import EmbeddedPrompts, GraphFunctions
from deixis.workflows.export.onnx_writer import write_graphs
from deixis.workflows.export.parity_check import (
    ParityResult,
    compare_outputs,
    generate_cases,
    generate_prompts,
)
from deixis.workflows.export.usage_files import check_script, write_usage_files

MAX_EMBEDDED_PROMPTS = 2000  # each is a pass of the entire network
_TRACED_WORD_COUNT, _CHECKED_WORD_COUNTS = 4, (8, MAX_TOKENS, 1)


def write_onnx_export(
    checkpoint: Checkpoint,
    prompt: Prompt | None,
    fixed_size: tuple[int, int] | None,
    images: Sequence[ImageLike],
    directory: Path,
) -> Iterator[ParityResult]:
    """Write all files, then yield each parity result. Raise after the first one that fails."""
    architecture, card = checkpoint.architecture, checkpoint.card
    reference = GraphFunctions(checkpoint.network(copy=False).eval(), None)
    labels = _group_phrases(prompt, prompt.phrases) if prompt else {}
    embedded_phrases: list[list[str]] = []
    traced_prompt = None
    checked_prompts: Sequence[Tokens | int | None] = [None]
    if architecture.text and checkpoint.tokenizer:
        tokenizing = PromptTokenizer(
            checkpoint.tokenizer, architecture.text, architecture.logits, CPU, card.labels.values()
        )
        if prompt:
            phrases = list(map(tokenizing.normalize, resolve_trained_prompts(prompt, card.labels)))
            labels, embedded_phrases = (
                _group_phrases(prompt, phrases),
                _split_phrases(tokenizing, phrases),
            )
            chunks = tokenize_prompts(tokenizing, embedded_phrases)
            reference.embedded = EmbeddedPrompts.encode(reference.network, chunks)
            checked_prompts = sorted({0, len(chunks) // 2, len(chunks) - 1})
        else:
            word_counts = (_TRACED_WORD_COUNT, *_CHECKED_WORD_COUNTS)
            traced_prompt, *checked_prompts = generate_prompts(tokenizing, word_counts)
    if labels:
        card = replace(card, labels={name: phrases[0] for name, phrases in labels.items()})

    traced_network = checkpoint.network(copy=False).eval().requires_grad_(False)
    traced = GraphFunctions(traced_network, reference.embedded)
    graphs = write_graphs(traced, traced_prompt, fixed_size, directory)
    metadata = replace(checkpoint, card=card, tensors={})
    manifest = ExportManifest(metadata, graphs, fixed_size, labels, embedded_phrases)
    model = ExportedModel(manifest, directory, "onnxruntime")
    has_labels = card.classes or card.labels
    # This also rejects a label that a closed-set model lacks.
    pipeline = model.create_pipeline(DetectOptions.parse(masks=False)) if has_labels else None
    write_usage_files(manifest, pipeline.search if pipeline else None, directory)

    for case in generate_cases(card, fixed_size, checked_prompts, images):
        inputs = reference.get_prompt_inputs(case.prompt)
        result = compare_outputs(case, card, inputs, reference.by_file, model.network.sessions)
        yield result
        if not result.is_good:
            raise ExportError(
                f"The export disagrees with PyTorch at {result.size[0]}×{result.size[1]} "
                f"({result.image}): boxes by {result.boxes:.2g} and logits by {result.logits:.2g}, "
                f"where the limits are {result.box_limit:.2g} and {result.logit_limit:.2g}. "
                "Nothing was written."
            )
    if has_labels:
        pipeline = model.create_pipeline(DetectOptions.parse(threshold=0, masks=False))
        check_script(pipeline.search, pipeline.size, directory)


def _group_phrases(prompt: Prompt, phrases: Sequence[str]) -> dict[str, list[str]]:
    if DISTRACTOR in prompt.owners:
        raise PromptError("Export distractors as labels, and leave them out when detecting.")
    groups: dict[str, dict[str, None]] = {}
    for label_id, phrase in zip(prompt.owners, phrases, strict=True):
        groups.setdefault(prompt.names[label_id], {})[phrase] = None
    return {name: list(group) for name, group in groups.items()}


def _split_phrases(tokenizing: PromptTokenizer, phrases: list[str]) -> list[list[str]]:
    """Return the phrases of each prompt, as `detect` would split them."""
    prompts = [[phrases[i] for i in chunk.label_ids] for chunk in tokenizing.encode_chunks(phrases)]
    if len(prompts) > MAX_EMBEDDED_PROMPTS:
        raise PromptError(
            f"labels must fit in {MAX_EMBEDDED_PROMPTS:,} prompts to be embedded, got "
            f"{len(prompts):,}. Export the model without labels."
        )
    return prompts
