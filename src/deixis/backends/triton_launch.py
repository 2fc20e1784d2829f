"""Availability, registration and verification of Triton kernels. This does not import Triton."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_RELATIVE_ERROR = 0.01  # in norm; rounding to bfloat16 gives about 0.002
_MAX_ABSOLUTE_ERROR = 1e-4  # root mean square, for results near zero


class KernelMismatchError(Exception):
    """A Triton kernel's result differs from its float32 reference."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_verifying = False
        self.variants: list[object] = []  # launched by the current operator


_state = _ThreadState()
_verified_variants: set[object] = set()


def is_exported(x: Tensor) -> bool:
    """Whether operations on `x` are being recorded, for a runtime without these kernels."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    return not torch.compiler.is_compiling() and type(x) not in (Tensor, torch.nn.Parameter)


def should_use_triton(x: Tensor) -> bool:
    if not x.is_cuda or is_exported(x):
        return False
    return torch.compiler.is_compiling() or has_triton(x.device)  # the compiler needs it too


@cache
def has_triton(device: torch.device) -> bool:
    """Launches a kernel: that needs Triton, a C compiler, Python's headers and a recent GPU."""
    try:
        from deixis.backends.triton import probe

        probe.launch_probe(device)
    except Exception as error:
        logging.getLogger("deixis").info("Triton is unavailable, using torch kernels: %r", error)
        return False
    return True


def register_operator(allocate_outputs: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a launch as a custom operator, so that `torch.compile` does not trace into it."""

    def decorate(launch: Function) -> Function:
        name = f"deixis::{launch.__name__}"
        torch.library.define(name, torch.library.infer_schema(launch, mutates_args=()))
        torch.library.impl(name, ("cuda", "cpu"), launch)  # the CPU, in Triton's interpreter
        torch.library.register_fake(name, allocate_outputs)
        registered = getattr(torch.ops.deixis, launch.__name__).default

        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return registered(*arguments)
            _state.variants = []
            result = launch(*arguments)
            if _state.is_verifying and not _verified_variants.issuperset(_state.variants):
                _verify_result(launch.__name__, arguments, result)
            return result

        return cast(Function, call)

    return decorate


def record_variant(compiled_kernel: object) -> None:
    """Takes the result of a launch, which identifies the binary that Triton compiled for it."""
    if _state.is_verifying:
        _state.variants.append(compiled_kernel)


@contextmanager
def verify_new_kernels() -> Iterator[None]:
    """Compare the first result of each compiled variant with its reference, in this thread.

    Triton compiles a variant for each GPU, version, tile size, dtype and pointer alignment.
    """
    _state.is_verifying = True
    try:
        yield
    finally:
        _state.is_verifying = False


def _verify_result(name: str, arguments: tuple[Any, ...], result: Any) -> None:
    from deixis.backends.triton import reference

    actual = (result[0] if isinstance(result, tuple) else result)[-1:].float()
    if actual.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    expected = getattr(reference, name)(*arguments)
    error, norm = float((actual - expected).norm()), float(expected.norm())
    tolerance = _MAX_RELATIVE_ERROR * norm + _MAX_ABSOLUTE_ERROR * expected.numel() ** 0.5
    if not error <= tolerance:  # NaN fails too
        raise KernelMismatchError(f"{name} has error {error:.3g}, expected at most {tolerance:.3g}")
    _verified_variants.update(_state.variants)


def next_power_of_two(size: int, minimum: int = 1) -> int:
    """The smallest power of two that is at least `size` and `minimum`."""
    return max(minimum, 1 << (size - 1).bit_length())


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)
