"""The inner loops that Numba does not keep in vector registers by itself, as portable LLVM.

Their arrays hold float32, or bfloat16 seen as uint16. `channels` is a constant, and i takes
`count` values from `first`, a multiple of four. No bounds are checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_CHAINS = 4  # independent sums, so that no addition waits for the one before


class _Rows:
    """Emits operations on rows of `lanes` floats. An array is named by its argument index."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any, lanes: int):
        self.context, self.builder, self.lanes = context, builder, lanes
        self.types, self.arguments = signature.args, arguments
        self.floats = ir.VectorType(ir.FloatType(), lanes)
        self.words = ir.VectorType(ir.IntType(32), lanes)
        self.halves = ir.VectorType(ir.IntType(16), lanes)

    def get_address(self, array: int, index: Any) -> Any:
        make = self.context.make_array(self.types[array])
        view = make(self.context, self.builder, self.arguments[array])
        return self.builder.gep(view.data, [index])

    def load_item(self, array: int, index: Any) -> Any:
        return self.builder.load(self.get_address(array, index))

    def load(self, array: int, index: Any) -> Any:
        builder = self.builder
        row = builder.load(self._get_row_pointer(array, index), align=2)
        if row.type == self.floats:
            return row
        bits = builder.shl(builder.zext(row, self.words), self._broadcast(16))
        return builder.bitcast(bits, self.floats)

    def store(self, array: int, index: Any, row: Any) -> None:
        builder = self.builder
        if self.types[array].dtype == types.uint16:  # round to nearest
            bits = builder.add(builder.bitcast(row, self.words), self._broadcast(0x8000))
            row = builder.trunc(builder.lshr(bits, self._broadcast(16)), self.halves)
        builder.store(row, self._get_row_pointer(array, index), align=2)

    def add_scaled(self, total: Any, row: Any, weight: Any) -> Any:
        builder = self.builder
        weight = builder.insert_element(self.floats(None), weight, ir.IntType(32)(0))
        weight = builder.shuffle_vector(weight, weight, self._broadcast(0))
        return builder.fadd(
            total, builder.fmul(row, weight, flags=["contract"]), flags=["contract"]
        )

    def dot(self, a: Any, b: Any) -> Any:
        builder, single = self.builder, ir.FloatType()
        function_type = ir.FunctionType(single, [single, self.floats])
        name = f"llvm.vector.reduce.fadd.v{self.lanes}f32"
        total = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(total, [single(-0.0), builder.fmul(a, b)], fastmath=("reassoc",))

    def _get_row_pointer(self, array: int, index: Any) -> Any:
        stored = self.halves if self.types[array].dtype == types.uint16 else self.floats
        return self.builder.bitcast(self.get_address(array, index), stored.as_pointer())

    def _broadcast(self, value: int) -> Any:
        return self.words([value] * self.lanes)


@intrinsic(prefer_literal=True)
def weighted_sum(  # type: ignore[no-untyped-def]
    _context, source, starts, weights, first, count, target, at, channels
):
    """`target[at:][:channels] = sum(weights[i] * source[starts[i]:][:channels])`."""
    if not isinstance(channels, types.IntegerLiteral):
        return None
    index_type = types.intp
    signature = types.void(
        source, starts, weights, index_type, index_type, target, index_type, channels
    )

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = _Rows(context, builder, signature, arguments, channels.literal_value)
        sums = [cgutils.alloca_once_value(builder, rows.floats(None)) for _ in range(_CHAINS)]
        index_constant = arguments[4].type
        with cgutils.for_range_slice(
            builder, index_constant(0), arguments[4], index_constant(_CHAINS)
        ) as (i, _):
            for chain, running in enumerate(sums):
                index = builder.add(builder.add(arguments[3], i), index_constant(chain))
                row, weight = rows.load(0, rows.load_item(1, index)), rows.load_item(2, index)
                builder.store(rows.add_scaled(builder.load(running), row, weight), running)
        total = builder.load(sums[0])
        for running in sums[1:]:
            total = builder.fadd(total, builder.load(running))
        rows.store(5, arguments[6], total)

    return signature, generate


@intrinsic(prefer_literal=True)
def weighted_sum_backward(  # type: ignore[no-untyped-def]
    _context, source, starts, weights, first, count, gradient, at, channels, d_source, d_weights
):
    """The backward pass of `weighted_sum`: adds to `d_source`, and sets `d_weights[i]`."""
    if not isinstance(channels, types.IntegerLiteral):
        return None
    index_type = types.intp
    signature = types.void(
        source,
        starts,
        weights,
        index_type,
        index_type,
        gradient,
        index_type,
        channels,
        d_source,
        d_weights,
    )

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = _Rows(context, builder, signature, arguments, channels.literal_value)
        gradient_row = rows.load(5, arguments[6])
        with cgutils.for_range(builder, arguments[4]) as loop:
            index = builder.add(arguments[3], loop.index)
            start, weight = rows.load_item(1, index), rows.load_item(2, index)
            builder.store(rows.dot(rows.load(0, start), gradient_row), rows.get_address(9, index))
            rows.store(8, start, rows.add_scaled(rows.load(8, start), gradient_row, weight))

    return signature, generate
