"""Label Studio's brush masks: row-major RGBA bytes, run-length encoded in a bit stream."""

import numpy as np
from numpy.typing import NDArray

from deixis.core.masks import Rle

_LENGTH_BITS = (3, 4, 8, 16)  # the four bit widths of a run length
_MAX_RUN_LENGTH = 2 ** _LENGTH_BITS[-1]


def decode_mask(packed: list[int], width: int, height: int) -> NDArray[np.bool_]:
    bits = "".join(f"{byte:08b}" for byte in bytes(int(float(value)) for value in packed))
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("its brush mask is truncated")
        return int(bits[position - count : position], 2)

    total, value_bits = read_bits(32), read_bits(5) + 1
    if total != width * height * 4:
        raise ValueError(f"expected a brush mask of {width}×{height} pixels, got {total // 4}")
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    pixels, start = np.zeros(width * height, bool), 0
    while start < total:
        repeats, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        for run in [length] if repeats else [1] * length:
            if read_bits(value_bits) > 127:  # alpha is the last of each four values
                pixels[start // 4 : (start + run) // 4] = True
            start += run
    return pixels.reshape(height, width)


def encode_mask(mask: NDArray[np.bool_]) -> list[int]:
    fields = [f"{mask.size * 4:032b}{7:05b}", *(f"{bits - 1:04b}" for bits in _LENGTH_BITS)]
    for index, count in enumerate(Rle.encode(mask.T).counts.tolist()):
        for start in range(0, count * 4, _MAX_RUN_LENGTH):
            length = min(count * 4 - start, _MAX_RUN_LENGTH)
            choice = next(i for i, bits in enumerate(_LENGTH_BITS) if length <= 2**bits)
            fields.append(
                f"1{choice:02b}{length - 1:0{_LENGTH_BITS[choice]}b}{index % 2 * 255:08b}"
            )
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) & 1).tolist()
