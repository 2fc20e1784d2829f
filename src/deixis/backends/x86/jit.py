"""Compiling kernels with LLVM, caching them on disk, and running them on torch's threads."""

import ctypes
import hashlib
import inspect
import marshal
import math
import os
import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from deixis.backends.openmp import load_openmp
from deixis.backends.x86 import has_avx512
from deixis.backends.x86.dsl import (
    DWORD,
    INT,
    LANES,
    Matrix,
    PrefetchRanges,
    Value,
    Variable,
    emit_function,
    get_builder,
    load_raw,
    loop,
    minimum,
    repeat_while,
    to_pointer,
    where,
)
from deixis.core.cache import add_checksum, get_cache_directory, verify_checksum

_KERNEL_SIGNATURE = ir.FunctionType(
    ir.VoidType(), [INT] * 4
)  # arguments, first row, row count, thread
_MAX_PREFETCH_RANGES = 4
_COUNTER_BYTES = 64  # a cache line each
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation in progress
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Rows(NamedTuple):
    """An argument that a kernel sees as a `Matrix`."""

    address: int
    stride: int  # in bytes
    width: int
    per_thread: int  # for scratch: the number of rows that each thread owns
    dtype: torch.dtype
    memory: object  # kept alive

    @classmethod
    def from_tensor(cls, x: Tensor, per_thread: int = 0) -> Self:
        """The rows of [..., C]. They are copied if they are not evenly spaced."""
        stride = width = x.shape[-1]
        if not x.is_contiguous():
            x = x.reshape(-1, width)
            x = x if x.stride(1) == 1 else x.contiguous()
            stride = x.stride(0)
        return cls(x.data_ptr(), stride * x.dtype.itemsize, width, per_thread, x.dtype, x)


ROW_INDICES = Rows(0, 1, 1, 0, torch.uint8, None)  # never read: a row's address is its index


class KernelCall(NamedTuple):
    packed_args: list[int]  # the code's address, the length of this list, and the arguments
    tensors: object  # kept alive until the call has run


def kernel(function: Callable[..., None]) -> Callable[..., KernelCall]:
    """Turn `function(count, *arguments, **constants)` into a factory of calls for `run_pass`.

    An argument is `Rows`, an integer, None, or a tensor, of which the kernel sees the address.
    A list of `Rows` becomes `PrefetchRanges`. Each combination of constants and argument types is
    compiled once.
    """

    def create_call(
        *arguments: Rows | list[Rows] | Tensor | int | None, **constants: object
    ) -> KernelCall:
        packed_args: list[int] = []
        argument_types: list[object] = []
        for argument in arguments:
            if isinstance(argument, Rows):
                packed_args += argument[:4]
                argument_types.append((argument.dtype, argument.width % LANES > 0))
            elif isinstance(argument, list):
                for rows in argument[:_MAX_PREFETCH_RANGES]:
                    packed_args += rows[:2]
                packed_args += (0, 0) * (_MAX_PREFETCH_RANGES - len(argument))
                argument_types.append("prefetch")
            elif argument is None:
                argument_types.append(None)
            else:
                packed_args.append(argument if isinstance(argument, int) else argument.data_ptr())
                argument_types.append("integer")
        code = _compile_kernel(function, tuple(argument_types), tuple(constants.items()))
        return KernelCall([code, len(packed_args) + 2, *packed_args], arguments)

    return create_call


def run_pass(calls: Sequence[KernelCall], rows: int, block: int, threads: int) -> None:
    """Run all `calls` on each block of rows. A thread that finishes its partition steals blocks.

    A thread has the same partition in every pass, so it mostly reads what its own core wrote.
    """
    library, threads = load_openmp(), threads if rows > block else 1
    assert library is not None and block > 0
    partition_rows = block * math.ceil(rows / (block * threads))
    job = array(
        "q", [rows, block, threads, partition_rows, len(calls), _get_thread_index_function()]
    )
    job.frombytes(bytes(_COUNTER_BYTES * (threads + 1)))  # one counter per partition
    for call in calls:
        job.extend(call.packed_args)
    library.GOMP_parallel(_compile_worker(), job.buffer_info()[0], threads, 0)


@cache
def _get_thread_index_function() -> int:
    """The address of `omp_get_thread_num`."""
    library = load_openmp()
    assert library is not None
    return ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0


@cache
def _compile_worker() -> int:
    def fetch_add(counter: Value, amount: Value) -> Value:
        return Value(
            get_builder().atomic_rmw("add", to_pointer(counter, INT), amount.raw, "monotonic")
        )

    def emit_worker(job: Value) -> None:
        rows, block, threads, partition_rows, calls, thread_index_function = (
            load_raw(job + 8 * n, INT) for n in range(6)
        )
        counters = job + (48 + _COUNTER_BYTES)
        get_thread_index = to_pointer(thread_index_function, ir.FunctionType(DWORD, []))
        thread = Value(get_builder().call(get_thread_index, [])).cast("zext", INT)
        for attempt in loop(threads):
            owner = (thread + attempt) % threads
            counter, start = counters + owner * _COUNTER_BYTES, owner * partition_rows
            end, first = (
                minimum(start + partition_rows, rows),
                Variable(start + fetch_add(counter, block)),
            )
            for _ in repeat_while(partial(first.__lt__, end)):
                call = Variable(counters + threads * _COUNTER_BYTES)
                for _ in loop(calls):
                    arguments = (call + 16, first, minimum(end - first, block), thread)
                    get_builder().call(
                        to_pointer(load_raw(call, INT), _KERNEL_SIGNATURE),
                        [x.raw for x in arguments],
                    )
                    call.set(call + 8 * load_raw(call + 8, INT))
                first.set(start + fetch_add(counter, block))

    return _get_function_address("worker", ir.FunctionType(ir.VoidType(), [INT]), emit_worker)


@cache
def _compile_kernel(
    function: Callable[..., None],
    argument_types: tuple[Any, ...],
    constants: tuple[tuple[str, Any], ...],
) -> int:
    def emit_kernel(packed_args: Value, first: Value, rows: Value, thread: Value) -> None:
        values = (load_raw(packed_args + 8 * index, INT) for index in count())
        arguments: list[Matrix | PrefetchRanges | Value | None] = []
        for argument_type in argument_types:
            if isinstance(argument_type, tuple):
                address, stride, width, partition_rows = (next(values) for _ in range(4))
                origin = where(partition_rows > 0, thread * partition_rows, first)
                arguments.append(Matrix(address + origin * stride, stride, width, *argument_type))
            elif argument_type == "prefetch":
                ranges = [(next(values), next(values)) for _ in range(_MAX_PREFETCH_RANGES)]
                arguments.append(
                    PrefetchRanges([(at + (first + rows) * n, rows * n) for at, n in ranges])
                )
            else:
                arguments.append(argument_type and next(values))
        function(rows, *arguments, **dict(constants))

    source_hash = _hash_function_source(function)
    name = f"{function.__module__}.{function.__qualname__}"
    return _get_function_address(
        f"{name} {source_hash} {argument_types} {constants}", _KERNEL_SIGNATURE, emit_kernel
    )


def _hash_function_source(function: Callable[..., None]) -> str:
    """Covers a kernel that is defined outside this package, or interactively."""
    path = Path(inspect.getfile(function))
    source = path.read_bytes() if path.is_file() else marshal.dumps(function.__code__)
    return hashlib.sha256(source).hexdigest()


@cache
def _hash_sources(directory: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()


def _get_function_address(
    description: str, signature: ir.FunctionType, body: Callable[..., None]
) -> int:
    with _lock:
        machine, engine, version = _create_compiler()
        name = "kernel_" + hashlib.sha256(f"{version} {description}".encode()).hexdigest()[:32]
        if not engine.get_function_address(name):
            code = _read_cache(name) or _write_cache(
                name, _emit_object(machine, name, signature, body)
            )
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return int(engine.get_function_address(name))


@cache
def _create_compiler() -> tuple[Any, Any, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    features += "" if has_avx512() else ",-avx512f"  # ATEN_CPU_CAPABILITY may disable it
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine, engine_machine = (
        target.create_target_machine(cpu, features, jit=True) for _ in range(2)
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), engine_machine)
    version = f"{_hash_sources(Path(__file__).parent)} {llvmlite.__version__} {cpu} {features}"
    return machine, engine, version


def _emit_object(
    machine: Any, name: str, signature: ir.FunctionType, body: Callable[..., None]
) -> bytes:
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(source, signature, name)
    function.attributes.add("nounwind")
    with emit_function(function) as arguments:
        body(*arguments)
    module = llvm.parse_assembly(str(source))
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _read_cache(name: str) -> bytes | None:
    with suppress(OSError, RuntimeError):
        return verify_checksum(name, (get_cache_directory() / "kernels" / name).read_bytes())
    return None


def _write_cache(name: str, code: bytes) -> bytes:
    with suppress(OSError, RuntimeError):  # without a writable directory, each process compiles
        directory = get_cache_directory() / "kernels"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        (directory / name).write_bytes(add_checksum(name, code))
    return code
