"""Mapping tensor keys between an upstream layout and the native one, in either direction."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from deixis.core.errors import CheckpointError

_LEAF_PATTERN = re.compile(r"(.*?)(?:[._](weight|bias|running_mean|running_var))?", re.DOTALL)


@dataclass(frozen=True)
class Rule:
    """Two names for one module or tensor. Each `*` matches an index, taken in order."""

    native: str
    upstream: str
    qkv_index: int | None = None  # selects from a concatenated upstream query, key and value


def create_rules(*pairs: tuple[str, str]) -> list[Rule]:
    return [Rule(*pair) for pair in pairs]


def prefix_rules(native: str, upstream: str, rules: Iterable[Rule]) -> list[Rule]:
    def join_names(parent: str, child: str) -> str:
        return ".".join(filter(None, (parent, child)))

    return [
        Rule(join_names(native, rule.native), join_names(upstream, rule.upstream), rule.qkv_index)
        for rule in rules
    ]


@dataclass(frozen=True)
class Layout:
    rules: list[Rule]
    unused_pattern: str  # matches the keys of tensors that do not affect the outputs

    @cached_property
    def _tensor_rules(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.upstream.endswith(".weight")]

    def to_native(self, key: str) -> list[tuple[str, int | None]]:
        """Return the native keys of an upstream tensor, each with its `qkv_index`."""
        for rule in self._tensor_rules:
            if native := _replace_pattern(key, rule.upstream, rule.native):
                return [(native, None)]
        module, leaf = _split_leaf(key)
        return [
            (f"{native}.{leaf}" if leaf else native, rule.qkv_index)
            for rule in self.rules
            if (native := _replace_pattern(module, rule.upstream, rule.native))
        ]

    def to_upstream(self, key: str) -> str:
        module, leaf = _split_leaf(key)
        for rule in self.rules:
            if upstream := _replace_pattern(key, rule.native, rule.upstream):
                return upstream
            if upstream := _replace_pattern(module, rule.native, rule.upstream):
                return f"{upstream}{'_' if upstream.endswith('in_proj') else '.'}{leaf}"
        return key


def _replace_pattern(key: str, source: str, target: str) -> str | None:
    if not key.startswith(source.partition("*")[0]) or not key.endswith(source.rpartition("*")[2]):
        return None
    match = re.fullmatch(re.escape(source).replace(r"\*", r"(\d{1,3})"), key)
    return match and target.replace("*", "{}").format(*match.groups())


def _split_leaf(key: str) -> tuple[str, str | None]:
    match = _LEAF_PATTERN.fullmatch(key)
    assert match
    return match[1], match[2]


@dataclass(frozen=True)
class ConvertedTensors:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by native key
    stored_keys: dict[str, str] = field(default_factory=dict)  # by native key
    unknown_keys: list[str] = field(default_factory=list)


def convert_keys(
    tensors: Mapping[str, Tensor], normalized_keys: Mapping[str, str], layout: Layout
) -> ConvertedTensors:
    """`normalized_keys` maps each stored key that is to be read to its spelling in `layout`."""
    result = ConvertedTensors()
    for stored_key, normalized_key in normalized_keys.items():
        if re.search(layout.unused_pattern, normalized_key):
            continue
        targets = layout.to_native(normalized_key)
        if not targets:
            result.unknown_keys.append(stored_key)
        for key, qkv_index in targets:
            tensor = tensors[stored_key]
            if qkv_index is not None and tensor.ndim:
                tensor = tensor.tensor_split(3)[qkv_index]
            if key in result.tensors and not torch.equal(result.tensors[key], tensor):
                raise CheckpointError(
                    f"{stored_key} and {result.stored_keys[key]} are tied, but their values differ"
                )
            result.tensors[key], result.stored_keys[key] = tensor, stored_key
    return result


def merge_tied_heads(converted: ConvertedTensors) -> None:
    """Keep one copy of heads that all decoder layers share, under whichever keys it is stored."""
    tensors = converted.tensors
    copies: dict[str, list[str]] = {}
    for key in tensors:
        if match := re.fullmatch(r"(decoder\.box_heads|class_heads)\.\d+\.(.+)", key):
            copies.setdefault(f"{match[1]}.0.{match[2]}", []).append(key)
    if all(torch.equal(tensors[key], tensors[keys[0]]) for keys in copies.values() for key in keys):
        for first_key, keys in copies.items():
            converted.stored_keys[first_key] = converted.stored_keys[keys[0]]
            tensors[first_key] = [tensors.pop(key) for key in keys].pop()


def repeat_tied_head(tensors: dict[str, Tensor], prefix: str, layer_count: int) -> None:
    """Give each decoder layer the head `prefix.0`, if no other head of that kind is stored."""
    head = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}.")}
    if all(key.startswith(f"{prefix}.0.") for key in head):
        for index in range(1, layer_count):
            tensors |= {key.replace(".0.", f".{index}.", 1): x for key, x in head.items()}
