"""Undoing the changes that wrappers and newer versions of transformers make to tensor keys."""

import re
from collections.abc import Iterable

from deixis.core.errors import CheckpointError

# A training module's attribute names precede the backbone's. DDP and torch.compile add wrappers.
_PREFIX_PATTERN = re.compile(r"(.*?)(?:backbone\.0\.|model\.backbone\.)")
_WRAPPER_PATTERN = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_TRAINING_STATE_PATTERN = re.compile(r"criterion|loss|matcher|metric|n_averaged")
_EMA_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])")

# From the keys of transformers 5's modules to those that its `save_pretrained` writes.
_DETR_RENAMES = [
    (r"^model\.backbone\.model\.", "model.backbone.conv_encoder.model."),
    (r"_attn\.o_proj\.", "_attn.out_proj."),
    (r"(coder\.layers\.\d+)\.mlp\.", r"\1."),
    (r"^bbox_attention\.([qk])_proj", r"bbox_attention.\1_linear"),
    (r"^mask_head\.output_conv", "mask_head.out_lay"),
    *(
        (rf"^mask_head\.{block}\.{new}\.", f"mask_head.{old}{index}.")
        for index, block in enumerate(
            ["conv1", "conv2", *(f"fpn_stages.{stage}.refine" for stage in range(3))], 1
        )
        for new, old in (("conv", "lay"), ("norm", "gn"))
    ),
    *((rf"fpn_stages\.{stage}\.fpn_adapter", f"adapter{stage + 1}") for stage in range(3)),
]
_BACKBONE_RENAMES = [
    (r"\.model\.(?:swin|_backbone)\.(?!layernorm)", ".model."),
    (r"\.attention\.q_proj\.", ".attention.self.query."),
    (r"\.attention\.k_proj\.", ".attention.self.key."),
    (r"\.attention\.v_proj\.", ".attention.self.value."),
    (r"\.attention\.o_proj\.", ".attention.output.dense."),
    (r"\.attention\.relative_position_bias\.", ".attention.self."),
    (r"(\.blocks\.\d+)\.mlp\.fc1\.", r"\1.intermediate.dense."),
    (r"(\.blocks\.\d+)\.mlp\.fc2\.", r"\1.output.dense."),
]


def normalize_keys(stored_keys: Iterable[str]) -> dict[str, str]:
    """Map each stored key to its spelling in a published layout.

    Keys of a loss function, or of a second copy of the model, are left out.
    """
    keys = {key: _WRAPPER_PATTERN.sub("", key) for key in stored_keys}
    matches = filter(None, map(_PREFIX_PATTERN.match, keys.values()))
    prefixes = {match[1].removesuffix("detr.") for match in matches} or {""}
    candidates = [prefix for prefix in prefixes if _EMA_PATTERN.search(prefix)] or list(prefixes)
    if len(candidates) > 1:
        raise CheckpointError(f"it contains several models, under {sorted(candidates)}")
    (prefix,) = candidates
    other_prefixes = tuple(prefixes - {prefix})
    keys = {
        stored_key: key.removeprefix(prefix).removeprefix("detr.")
        for stored_key, key in keys.items()
        if key.startswith(prefix)
        or not (key.startswith(other_prefixes) or _TRAINING_STATE_PATTERN.search(key))
    }
    if any(key.startswith("model.backbone.model.") for key in keys.values()):
        keys = _apply_renames(keys, _DETR_RENAMES)
    if any(re.search(r"\.model\.(swin|_backbone)\.(?!layernorm)", key) for key in keys.values()):
        keys = _apply_renames(keys, _BACKBONE_RENAMES)
    return keys


def _apply_renames(keys: dict[str, str], renames: list[tuple[str, str]]) -> dict[str, str]:
    for pattern, replacement in renames:
        keys = {stored_key: re.sub(pattern, replacement, key) for stored_key, key in keys.items()}
    return keys
