"""A DSL for vector kernels: calling a kernel's Python function emits its LLVM IR.

Python's loops and conditions are evaluated at compile time; `loop` and `emit_if` run in the
compiled code. Addresses are integers, and bounds are not checked. See docs/kernels.md.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from llvmlite import binding, ir

LANES, VECTOR_BYTES = 16, 64
INT, DWORD, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
DWORDS, FLOATS = ir.VectorType(DWORD, LANES), ir.VectorType(FLOAT, LANES)
_HALVES, _BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)
_STORAGE_TYPES = {torch.float32: FLOATS, torch.bfloat16: _HALVES}
# Masked loads and stores take an alignment argument only before LLVM 22.
_ALIGNMENT = [DWORD(1)] if binding.llvm_version_info < (22,) else []

type Operand = "Value | int | float"
_state = threading.local()


def get_builder() -> Any:
    return _state.builder


@contextmanager
def emit_function(function: ir.Function) -> Iterator[list["Value"]]:
    _state.builder = ir.IRBuilder(function.append_basic_block())
    yield [Value(argument) for argument in function.args]
    get_builder().ret_void()


class Value:
    """An integer, a float or a vector of either. A scalar operand is broadcast to all lanes."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def _apply(self, integer_opcode: str, float_opcode: str, other: Operand) -> "Value":
        a, b = _unify_types(self, other)
        return Value(getattr(get_builder(), float_opcode if _is_float(a) else integer_opcode)(a, b))

    def _compare(self, relation: str, other: Operand) -> "Value":
        a, b = _unify_types(self, other)
        compare = get_builder().fcmp_ordered if _is_float(a) else get_builder().icmp_signed
        return Value(compare(relation, a, b))

    __add__ = __radd__ = partialmethod["Value"](_apply, "add", "fadd")
    __mul__ = __rmul__ = partialmethod["Value"](_apply, "mul", "fmul")
    __sub__ = partialmethod["Value"](_apply, "sub", "fsub")
    __truediv__ = __floordiv__ = partialmethod["Value"](_apply, "udiv", "fdiv")
    __mod__ = partialmethod["Value"](_apply, "urem", "frem")
    __lshift__ = partialmethod["Value"](_apply, "shl", "")
    __and__ = partialmethod["Value"](_apply, "and_", "")
    __or__ = partialmethod["Value"](_apply, "or_", "")
    __lt__ = partialmethod["Value"](_compare, "<")
    __gt__ = partialmethod["Value"](_compare, ">")
    __le__ = partialmethod["Value"](_compare, "<=")
    __ge__ = partialmethod["Value"](_compare, ">=")
    __eq__ = partialmethod["Value"](_compare, "==")  # type: ignore[assignment]
    __ne__ = partialmethod["Value"](_compare, "!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a kernel Value has no truth value at compile time; use emit_if or where")

    def cast(self, opcode: str, llvm_type: ir.Type) -> "Value":
        return Value(getattr(get_builder(), opcode)(self.raw, llvm_type))


class Variable(Value):
    """A mutable value, for state that crosses loop iterations or branches."""

    def __init__(self, initial: Value) -> None:
        with get_builder().goto_entry_block():
            self._slot = get_builder().alloca(initial.raw.type)
        self.set(initial)

    @property
    def raw(self) -> Any:
        return get_builder().load(self._slot)

    def set(self, value: Value) -> None:
        get_builder().store(value.raw, self._slot)


def _is_float(raw: Any) -> bool:
    return raw.type in (FLOAT, FLOATS)


def _unify_types(*operands: Operand) -> list[Any]:
    raws = [x.raw if isinstance(x, Value) else x for x in operands]
    llvm_types = [x.type for x in raws if isinstance(x, ir.Value)]
    llvm_type = next((x for x in llvm_types if isinstance(x, ir.VectorType)), llvm_types[0])
    return [_convert(llvm_type, x) for x in raws]


def _convert(llvm_type: ir.Type, raw: Any) -> Any:
    if not isinstance(raw, ir.Value):
        return llvm_type([raw] * LANES if isinstance(llvm_type, ir.VectorType) else raw)
    if raw.type == llvm_type:
        return raw
    first = get_builder().insert_element(llvm_type(None), raw, DWORD(0))
    return get_builder().shuffle_vector(first, first, DWORDS(None))


def to_integer(x: Operand) -> Value:
    return x if isinstance(x, Value) else Value(INT(x))


def broadcast(x: Operand, llvm_type: ir.Type = FLOATS) -> Value:
    return Value(_convert(llvm_type, x.raw if isinstance(x, Value) else x))


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (get_builder().append_basic_block() for _ in range(3))
    get_builder().branch(test)
    get_builder().position_at_end(test)
    get_builder().cbranch(condition().raw, body, after)
    get_builder().position_at_end(body)
    yield
    get_builder().branch(test)
    get_builder().position_at_end(after)


def loop(stop: Operand, step: Operand = 1, start: Operand = 0) -> Iterator[Value]:
    index = Variable(to_integer(start))
    for _ in repeat_while(lambda: index < stop):
        yield Value(index.raw)
        index.set(index + step)


def emit_if(condition: Value) -> AbstractContextManager[object]:
    return get_builder().if_then(condition.raw, likely=True)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(get_builder().select(condition.raw, *_unify_types(if_true, if_false)))


def minimum(x: Value, limit: Operand) -> Value:
    return where(x > limit, limit, x)  # propagates a NaN in x


def maximum(x: Value, limit: Operand) -> Value:
    return where(x < limit, limit, x)


def call_intrinsic(name: str, result: ir.Type, *arguments: Any) -> Value:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    module = get_builder().module
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(get_builder().call(function, arguments))


def emit_instruction(
    assembly: str, result: ir.Type, *inputs: Value, accumulates: bool = False
) -> Value:
    """One x86 instruction. LLVM's intrinsics for these change between its versions."""
    raws = [x.raw for x in inputs]
    registers = ["=v", "0" if accumulates else "v", *["v"] * (len(raws) - 1)]
    signature = ir.FunctionType(result, [x.type for x in raws])
    return Value(get_builder().asm(signature, assembly, ",".join(registers), raws, False))


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    return call_intrinsic("llvm.fma.v16f32", FLOATS, *(broadcast(x).raw for x in (a, b, c)))


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Lane indices 0 to 15 select from `a`, and 16 to 31 from `b`."""
    return Value(get_builder().shuffle_vector(a.raw, b.raw, DWORDS(list(lanes))))


def reduce_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """The reduction of all lanes with `combine`, broadcast to every lane."""
    for distance in (8, 4, 2, 1):
        x = combine(x, shuffle(x, x, [lane ^ distance for lane in range(LANES)]))
    return x


def mask_first_lanes(count: Operand) -> Value:
    return Value(DWORDS(list(range(LANES)))) < to_integer(count).cast("trunc", DWORD)


def to_pointer(address: Value, llvm_type: ir.Type) -> Any:
    return get_builder().inttoptr(address.raw, llvm_type.as_pointer())


def load_raw(address: Value, llvm_type: ir.Type, mask: Value | None = None) -> Value:
    """Lanes outside the mask are zero, and their memory is not touched."""
    if mask is None:
        return Value(get_builder().load(to_pointer(address, llvm_type), align=1))
    name = f"llvm.masked.load.{_get_intrinsic_suffix(llvm_type)}"
    return call_intrinsic(
        name, llvm_type, to_pointer(address, llvm_type), *_ALIGNMENT, mask.raw, llvm_type(None)
    )


def store_raw(address: Value, value: Value, mask: Value | None = None) -> None:
    raw = value.raw
    target = to_pointer(address, raw.type)
    if mask is None:
        get_builder().store(raw, target, align=1)
    else:
        name = f"llvm.masked.store.{_get_intrinsic_suffix(raw.type)}"
        call_intrinsic(name, ir.VoidType(), raw, target, *_ALIGNMENT, mask.raw)


def _get_intrinsic_suffix(llvm_type: Any) -> str:
    return f"v{LANES}{llvm_type.element.intrinsic_name}.p0"


def allocate_stack(size: int) -> Value:
    """The address of `size` bytes that are valid for one call of the kernel."""
    with get_builder().goto_entry_block():
        memory = get_builder().alloca(FLOATS, size // VECTOR_BYTES)
    return Value(get_builder().ptrtoint(memory, INT))


def prefetch(address: Value) -> None:
    reading, into_l2, data = DWORD(0), DWORD(2), DWORD(1)
    call_intrinsic(
        "llvm.prefetch.p0", ir.VoidType(), to_pointer(address, DWORD), reading, into_l2, data
    )


def load(address: Value, dtype: torch.dtype = torch.float32, mask: Value | None = None) -> Value:
    """Sixteen numbers as float32."""
    x = load_raw(address, _STORAGE_TYPES[dtype], mask)
    return x if dtype == torch.float32 else (x.cast("zext", DWORDS) << 16).cast("bitcast", FLOATS)


def store(address: Value, x: Value, dtype: torch.dtype, mask: Value | None = None) -> None:
    """Sixteen floats, rounded to the nearest `dtype`."""
    if dtype == torch.bfloat16:
        x = emit_instruction("vcvtneps2bf16 $1, $0", _HALVES, x)
    elif dtype == torch.uint8:
        x = emit_instruction(
            "vpmovusdb $1, $0", _BYTES, emit_instruction("vcvtps2dq $1, $0", DWORDS, x)
        )
    elif dtype == torch.int16:
        x = emit_instruction("vcvtps2dq $1, $0", DWORDS, x).cast("trunc", _HALVES)
    store_raw(address, x, mask)


def pack_dwords(vectors: Sequence[Value]) -> Value:
    """One vector as it is, or two as pairs of bfloat16: a row of a GEMM panel."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = (
        emit_instruction("vcvtneps2bf16 $1, $0", _HALVES, x).cast("zext", DWORDS) for x in vectors
    )
    return low | (high << 16)


@dataclass(frozen=True)
class Matrix:
    """The rows that one call of a kernel works on, counted from its first."""

    address: Value
    stride: Value  # in bytes
    width: Value
    dtype: torch.dtype
    has_tail: bool  # whether rows end inside a vector

    def get_address(self, row: Operand, column: Operand = 0) -> Value:
        return self.address + self.stride * row + column * self.dtype.itemsize

    def get_mask(self, column: Operand) -> Value | None:
        return mask_first_lanes(self.width - column) if self.has_tail else None

    def load(self, row: Operand, column: Operand, fill: "Operand | None" = None) -> Value:
        mask = self.get_mask(column)
        x = load(self.get_address(row, column), self.dtype, mask)
        return x if mask is None or fill is None else where(mask, x, fill)

    def store(self, row: Operand, column: Operand, x: Value) -> None:
        store(self.get_address(row, column), x, self.dtype, self.get_mask(column))


@dataclass(frozen=True)
class PrefetchRanges:
    """Memory that this thread will read or write in its next block of rows."""

    ranges: Sequence[tuple[Value, Value]]  # address and length

    def split(self, part_count: Value) -> Callable[[], None]:
        """A function that prefetches one more part each time that its code runs."""
        cursors = [Variable(address) for address, _ in self.ranges]
        lengths = [(length + part_count - 1) // part_count for _, length in self.ranges]

        def advance() -> None:
            for cursor, length in zip(cursors, lengths, strict=True):
                for address in loop(cursor + length, VECTOR_BYTES, Value(cursor.raw)):
                    prefetch(address)
                cursor.set(cursor + length)

        return advance
