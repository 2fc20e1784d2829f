"""A cache for tensors that depend on shapes alone, such as position embeddings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class _ThreadState(threading.local):
    constants: dict[object, Any] | None = None


_state = _ThreadState()


@contextmanager
def pin_constants(constants: dict[object, Any]) -> Iterator[None]:
    """Cache in `constants`, without eviction: a CUDA graph keeps reading these tensors."""
    previous, _state.constants = _state.constants, constants
    try:
        yield
    finally:
        _state.constants = previous


def cache_by_shape(max_entries: int) -> Callable[[Function], Function]:
    """An LRU cache that tracing and compilation bypass, so that they record the function."""

    def decorate(function: Function) -> Function:
        # Tensors created in inference mode cannot be used in training.
        cached = {mode: lru_cache(max_entries)(function) for mode in (False, True)}

        @wraps(function)
        def call_cached(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
                return function(*arguments)
            constants, key = _state.constants, (function, arguments)
            if constants is not None:
                if key not in constants:
                    constants[key] = function(*arguments)
                return constants[key]
            is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            mode = torch.is_inference_mode_enabled()
            return (function if is_captured else cached[mode])(*arguments)

        return cast(Function, call_cached)

    return decorate
