"""Writing the ONNX files, with a description of their inputs and outputs."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deixis.checkpoints.formats.export_manifest import MASKS_FILE, MODEL_FILE, TEXT_FILE
from deixis.core.errors import import_extra
from deixis.networks.signature import ANSWER, FINER_MAPS
from deixis.nn.layers import Conv
from deixis.nn.text import Tokens
from deixis.workflows.export.graph_functions import GraphFunctions, NamedTensors
from deixis.workflows.export.onnx_tracer import trace_graph

# Small, since tracing runs the network. No two sizes are equal, and none is 1.
_TRACED_BATCH, _TRACED_SIZE, _TRACED_MASKS = 2, (173, 131), 3

# Each tensor's leading axes, with "-" for a static one, and its meaning.
_TENSORS = {
    "pixels": ("batch - height width", "RGB, normalized as `preprocessing` says"),
    "token_ids": ("- tokens", "the prompt, by tokenizer.json"),
    "token_positions": ("- tokens", "each token's position in its block, from 0"),
    "token_blocks": ("- tokens", "the index of the first token of each token's block"),
    "text": ("- tokens", "the encoded prompt, which serves any number of images"),
    "prompt": ("", "the index into `baked_prompts`"),
    "logits": ("batch queries slots", "over classes, tokens, or MDETR's token slots"),
    "boxes": ("batch queries", "cx, cy, w, h as fractions of the image"),
    "scores": ("batch queries labels", "from 0 to 1, for each of the prompt's `labels`"),
    "referred": ("batch queries", "the logit that this is the referent"),
    "aligned_queries": ("batch queries", "unit vectors to compare with aligned_tokens"),
    "aligned_tokens": ("batch tokens", "unit vectors to compare with aligned_queries"),
    "layer_boxes": ("batch - queries", "the boxes after each decoder layer"),
    "selected_tokens": ("batch queries", "the image tokens that became queries"),
    "selection_logits": ("batch queries slots", "the logits of the selected tokens"),
    "anchors": ("batch queries", "the boxes that enter the decoder"),
    "queries": ("batch queries", f"for {MASKS_FILE}, which takes those that need masks"),
    "memory": ("batch image_tokens", f"for {MASKS_FILE}"),
    "masks": ("batch queries fine_height fine_width", "logits; above 0 is inside"),
    ANSWER: (
        "batch",
        "logits over this head's vocabulary in card.answers; `type` selects the head",
    ),
    **{
        name: (
            "batch - {0}_height {0}_width".format(name.removesuffix("_map")),
            f"for {MASKS_FILE}",
        )
        for name in ("projected_map", *FINER_MAPS)
    },
}


def write_graphs(
    functions: GraphFunctions,
    tokens: Tokens | None,
    fixed_size: tuple[int, int] | None,
    directory: Path,
) -> dict[str, dict[str, Any]]:
    """`tokens` are any prompt to trace with. Returns each file's description."""
    for module in functions.network.modules():
        if isinstance(module, Conv) and module.norm is not None:
            folded = module.norm.fold(module.weight)
            module.weight, module.bias = (torch.nn.Parameter(x, False) for x in folded)
            module.norm = None
    width, height = fixed_size or _TRACED_SIZE
    pixels = torch.zeros(1 if fixed_size else _TRACED_BATCH, 3, height, width)
    examples = {
        "pixels": pixels,
        **functions.get_prompt_inputs(0 if functions.embedded else tokens),
    }
    descriptions = {}
    for file, function in functions.by_file.items():
        if file == MASKS_FILE:
            examples["queries"] = examples["queries"][:, :_TRACED_MASKS]
        dynamic_axes = _get_dynamic_axes(functions, file, fixed_size is not None)
        axes = {
            name: [dynamic_axes.get(axis) for axis in _get_tensor_info(name)[0].split()]
            for name in _TENSORS
        }
        axes |= {ANSWER + head: axes[ANSWER] for head, _ in functions.architecture.answer_heads}
        inputs = {name: examples[name] for name in _list_input_names(file, examples)}
        examples |= trace_graph(function, functions.network, inputs, axes, directory / file)
        descriptions[file] = _annotate_graph(directory / file, examples, axes)
    return descriptions


def _get_tensor_info(name: str) -> tuple[str, str]:
    return _TENSORS[ANSWER if name.startswith(ANSWER) else name]


def _list_input_names(file: str, examples: NamedTensors) -> list[str]:
    """The tracer drops unused inputs."""
    names = {
        TEXT_FILE: ("token_ids", "token_positions", "token_blocks"),
        MODEL_FILE: ("pixels", "prompt", "text", "token_positions", "token_blocks"),
        MASKS_FILE: ("queries", "memory", "projected_map", *FINER_MAPS),
    }
    return [name for name in names[file] if name in examples]


def _get_dynamic_axes(functions: GraphFunctions, file: str, is_fixed: bool) -> dict[str, str]:
    """Return the axes of `_TENSORS` that are dynamic in this graph, each with its name there."""
    a = functions.architecture
    spatial = {axis for axes, _ in _TENSORS.values() for axis in axes.split()}
    spatial -= {"-", "tokens", "slots", "labels", "queries"}
    axes = {} if is_fixed else {axis: axis for axis in spatial}
    # A small image has fewer tokens to select than the model has queries.
    if file == MASKS_FILE or (not is_fixed and a.traits.is_deformable):
        axes["queries"] = "queries"
    if a.text and (functions.embedded is None or len(functions.embedded.sizes) > 1):
        axes |= {"tokens": "tokens", "labels": "labels"}
        if a.traits.scoring == "token_sigmoid":
            axes["slots"] = "tokens"
    return axes


def _annotate_graph(
    path: Path, examples: Mapping[str, Tensor], axes: Mapping[str, list[str | None]]
) -> dict[str, Any]:
    """Write exact shapes and meanings into the file: the tracer leaves many sizes unnamed."""
    onnx = import_extra("onnx", "onnx")
    model = onnx.load(path)
    descriptions: dict[str, Any] = {"inputs": {}, "outputs": {}}
    for side, values in (("inputs", model.graph.input), ("outputs", model.graph.output)):
        for value in values:
            name, example = value.name, examples[value.name]
            named = dict(enumerate(axes[name]))
            shape = [named.get(axis) or size for axis, size in enumerate(example.shape)]
            element, meaning = value.type.tensor_type.elem_type, _get_tensor_info(name)[1]
            value.CopyFrom(onnx.helper.make_tensor_value_info(name, element, shape, meaning))
            dtype = str(example.dtype).removeprefix("torch.")
            descriptions[side][name] = {"type": dtype, "shape": shape, "meaning": meaning}
    content = model.SerializeToString(deterministic=True)
    path.write_bytes(content)
    onnx.checker.check_model(path)
    return descriptions | {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
