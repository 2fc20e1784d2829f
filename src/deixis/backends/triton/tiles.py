"""Tile sizes. Nothing is autotuned, so results are reproducible."""

from typing import NamedTuple

from deixis.backends.triton_launch import next_power_of_two

MANY_ROWS = 8192  # enough to fill the GPU with tiles of full rows
WIDEST_ROW = 256  # that fits in one program
WINDOW_WARPS = 4


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def select_linear_tile(
    rows: int, columns: int, depth: int, input_bytes: int, full_rows: bool
) -> Tile:
    """`input_bytes` is the bytes that each input element takes, with its position."""
    step = 64 if input_bytes == 2 else 32
    if full_rows:
        return Tile(64, next_power_of_two(columns, 16), 32, 8, 3)
    if rows * columns >= 128 * 128 * 128 and columns > 64:
        return Tile(128, 128, step, 8, 3)
    if rows * columns >= 64 * 64 * 48:
        return Tile(64, 64, step, 4, 4)
    return Tile(16, 32, 128, 4, 3)


def select_conv_tile(rows: int, columns: int, span: int, input_bytes: int) -> Tile:
    tile = select_linear_tile(rows, columns, span, input_bytes, False)
    return tile._replace(depth=min(tile.depth, next_power_of_two(span, 16)))


def select_feed_forward_tile(width: int) -> Tile:
    return Tile(64, next_power_of_two(width, 16), 32, 4, 2)


def select_attention_tile(queries: int, keys: int, channels: int) -> Tile:
    depth = next_power_of_two(channels, 16)
    if depth > 64:
        return Tile(64, 32, depth, 4, 2)
    return Tile(64 if queries > 256 else 16, 128 if keys > 256 else 32, depth, 4, 2)


def select_fusion_tile(width: int) -> Tile:
    return Tile(64, 32, next_power_of_two(width, 16), 4, 1)
