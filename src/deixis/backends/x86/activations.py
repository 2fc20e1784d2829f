"""Activations on vectors, accurate to float32 precision."""

import math
from collections.abc import Callable, Sequence

from deixis.backends.x86 import has_avx512
from deixis.backends.x86.dsl import (
    DWORDS,
    FLOATS,
    Value,
    broadcast,
    call_intrinsic,
    emit_instruction,
    maximum,
    minimum,
    multiply_add,
)

MASK_VALUE = -1e30  # finite, so that a fully masked row gives no NaN
LOG2_E = math.log2(math.e)
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(7)]
# Abramowitz and Stegun, 7.1.26.
_ERFC_SLOPE = 0.3275911
_ERFC = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = broadcast(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def exp2(x: Value, low_precision: bool = False) -> Value:
    """For x up to 127. `low_precision` suffices for bfloat16. Avoids slow denormal results."""
    x = maximum(x, -80)
    exponent = call_intrinsic("llvm.rint.v16f32", FLOATS, x.raw)
    series = _evaluate_polynomial(x - exponent, _EXP2[:4] if low_precision else _EXP2)
    if has_avx512():
        return emit_instruction("vscalefps $2, $1, $0", FLOATS, series, exponent)
    # The low bits of the sum are the biased exponent.
    return series * ((exponent + (2**23 + 127)).cast("bitcast", DWORDS) << 23).cast(
        "bitcast", FLOATS
    )


def _gelu(x: Value) -> Value:
    magnitude = call_intrinsic("llvm.fabs.v16f32", FLOATS, x.raw)
    t = broadcast(1) / multiply_add(magnitude, _ERFC_SLOPE / math.sqrt(2), 1)
    tail = _evaluate_polynomial(t, [-c / 2 for c in _ERFC]) * exp2(
        x * x * (-LOG2_E / 2)
    )  # -Φ(-|x|)
    return multiply_add(magnitude, tail, maximum(x, 0))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "gelu": _gelu,
    "swish": lambda x: x / (exp2(minimum(x * -LOG2_E, 80)) + 1),
}
