"""CUDA graphs: a method's launches, captured for one exact shape and replayed together."""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from deixis.backends.shape_cache import pin_constants

Result = TypeVar("Result")

_MEMORY_FRACTION = 1 / 8
_MAX_GRAPHS = 256
_MAX_VISITED_KEYS = 4096
_CAPTURE_LOCK = threading.Lock()


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in nested dataclasses, tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_tensors(function, x) for x in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_tensors(function, vars(value)))
    return value


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for x in value.values() if isinstance(value, dict) else value:
            yield from _iterate_leaves(x)
    else:
        yield value


def _collect_tensors(value: Any) -> list[Tensor]:
    return [x for x in _iterate_leaves(value) if isinstance(x, Tensor)]


@dataclass(frozen=True)
class _Graph:
    cuda_graph: Any
    inputs: list[Tensor]
    outputs: Any
    constants: dict[object, Any]  # which it reads, and so must outlive it

    def replay(self, inputs: list[Tensor]) -> Any:
        for target, source in zip(self.inputs, inputs, strict=True):
            target.copy_(source)
        self.cuda_graph.replay()
        return map_tensors(Tensor.clone, self.outputs)


class GraphCache:
    """Runs methods: eagerly the first time that a shape occurs, and from then on as a graph.

    All graphs share one pool of working memory. That is safe since they run one at a time, and
    results are copied out before the next. A pool can only be freed in full, so when the graphs use
    more than `budget` bytes they are all dropped, and those still in use are soon captured again.
    """

    def __init__(self, device: torch.device, budget: int | None = None) -> None:
        total = torch.cuda.get_device_properties(device).total_memory
        self.budget = int(total * _MEMORY_FRACTION) if budget is None else budget
        if os.environ.get("DEIXIS_CUDA_GRAPHS") == "0":
            self.budget = 0
        self._device, self._lock = device, threading.Lock()
        # torch assigns streams of each priority round-robin. If a caller shared this one,
        # that caller's work could be captured instead of run.
        self._stream, self._finished = torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
        self._graphs: dict[Hashable, _Graph] = {}
        self._visited: set[Hashable] = set()
        self._rejected: set[Hashable] = set()
        self._pool, self.allocated_bytes = torch.cuda.graph_pool_handle(), 0

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        method: Callable[..., Result],
        *arguments: Any,
        compiled: Callable[..., Result] | None = None,  # a form of `method` for recurring shapes
    ) -> Result:
        leaves = list(_iterate_leaves(arguments))
        key = (method, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
        with self._acquire_device():
            if graph := self._graphs.get(key):
                return graph.replay([x for x in leaves if isinstance(x, Tensor)])
            if self.budget and key in self._visited and key not in self._rejected:
                return self._run_and_capture(key, compiled or method, arguments)
            if len(self._visited) >= _MAX_VISITED_KEYS:
                self._visited.clear()
                self._rejected.clear()
            self._visited.add(key)
            return method(*arguments)

    def run_eagerly(self, method: Callable[..., Result], *arguments: Any) -> Result:
        with self._acquire_device():
            return method(*arguments)

    @contextmanager
    def _acquire_device(self) -> Iterator[None]:
        """One method at a time, on the GPU too: each thread may have a stream of its own."""
        with self._lock:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._finished)
            try:
                yield
            finally:
                self._finished.record(stream)

    def _run_and_capture(
        self, key: Hashable, method: Callable[..., Result], arguments: Any
    ) -> Result:
        arguments = map_tensors(Tensor.clone, arguments)
        constants: dict[object, Any] = {}
        with pin_constants(constants):
            # This run gives the result, and creates kernels and handles before the capture.
            result = map_tensors(Tensor.clone, method(*arguments))
            reserved_before = torch.cuda.memory_reserved(self._device)
            try:
                cuda_graph, outputs = self._capture(method, arguments)
            except RuntimeError as error:  # too little memory, or another thread's CUDA call
                logging.getLogger("deixis").info("A CUDA graph was not captured: %s", error)
                self._rejected.add(key)
                self._drop_all()
                return result
        self._graphs[key] = _Graph(cuda_graph, _collect_tensors(arguments), outputs, constants)
        self.allocated_bytes += max(0, torch.cuda.memory_reserved(self._device) - reserved_before)
        self.allocated_bytes += sum(x.nbytes for x in _collect_tensors([arguments, constants]))
        if self.allocated_bytes > self.budget or len(self) > _MAX_GRAPHS:
            if len(self) <= 2:  # work this large gains nothing from a graph
                self._rejected.add(key)
            del cuda_graph, outputs
            self._drop_all()
        return result

    def _capture(self, method: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
        """`torch.cuda.graph` would also synchronize and empty the cache, for every shape."""
        cuda_graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # its workspace lasts, so it must not pin the pool
            cuda_graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return cuda_graph, method(*arguments)
            finally:
                cuda_graph.capture_end()

    def _drop_all(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        self._graphs.clear()
        self._pool, self.allocated_bytes = torch.cuda.graph_pool_handle(), 0
        with _CAPTURE_LOCK:
            torch.cuda.empty_cache()
