"""What a thread of `depthwise.cuh` keeps in its registers, and how much of an image it takes."""

import math
from typing import Any, NamedTuple

from dynchain.backends.cuda.codegen.slots import Filling
from dynchain.backends.cuda.runtime.kernel import blocks

_REGISTERS = 512
"""What a multiprocessor has for each thread of a block. The blocks that it runs at once share them."""
STRIPS = 16, 14, 12, 8, 7, 6, 4, 3, 2, 1
# Costs in instructions, on C-ordered images: a row's wait for its few bytes, and a store for each column between it and
# the next thread's.
_LOAD_WAIT, _STRIDED_STORE = 128, 25


class Axis(NamedTuple):
    """As the kernel has it: tap k of output o reads input `(o * down + k * dilate - pad) / up`."""

    in_size: int
    out_size: int
    taps: int
    pad: int
    dilate: int
    up: int
    down: int


class Tile(NamedTuple):
    """What a thread has in registers: `vector` channels of `strip` columns, and `rows` by `columns` taps."""

    kernel: str
    vector: int
    strip: int
    rows: int
    columns: int
    filling: Filling


def axis_for(makes: str, size: int, out: int, taps: int, stride: int, pad: int, dilate: int) -> Axis:
    dilate = dilate if taps > 1 else 1
    reach = (taps - 1) * dilate
    if makes == "x":
        return Axis(out, size, taps, reach - pad, dilate, stride, 1)
    # Cells beyond the last window are left out, or a NaN there would meet the zeros that fill up a strip of gy.
    return Axis(max(min(size, (out - 1) * stride - pad + reach + 1), 1), out, taps, pad, dilate, 1, stride)


def _cells(tile: Tile, columns: Axis) -> int:
    """The columns of input under a strip."""
    return (-columns.pad % columns.up + (tile.strip - 1) * columns.down + tile.columns - 1) // columns.up + 1


def live_rows(tile: Tile, rows: Axis) -> int:
    return max(blocks(tile.rows, rows.down), rows.up)


def _registers(tile: Tile, rows: Axis, columns: Axis, itemsize: int) -> int:
    """About how many a thread needs."""
    wide, loaded = tile.vector * max(itemsize // 4, 1), blocks(tile.vector * itemsize, 4)
    if tile.kernel == "depthwise_by_rows":
        return wide * (tile.strip + _cells(tile, columns)) + loaded * tile.columns + 32
    cells = _cells(tile, columns) * rows.down
    held = wide * (tile.rows * tile.columns + live_rows(tile, rows) * tile.strip + cells) + loaded * cells
    held += wide * tile.filling.values + rows.up * tile.strip * blocks(tile.vector * tile.filling.loaded, 4)
    return held + (loaded * tile.strip + 32 if tile.kernel == "depthwise_filter_sums" else 20)


def resident_blocks(tile: Tile, rows: Axis, columns: Axis, itemsize: int) -> int:
    """The blocks that a multiprocessor runs at once."""
    return min(max(_REGISTERS // _registers(tile, rows, columns, itemsize), 2), 6)


def tile_for(makes: str, rows: Axis, columns: Axis, itemsize: int, widest: int, last: bool, filling: Filling) -> Tile:
    words, taps, width = max(itemsize // 4, 1), rows.taps * columns.taps, blocks(columns.out_size, columns.dilate)
    stores_along_rows = makes != "W" and not last

    def fitting(kernel: str, vector: int, held: tuple[int, int], blocks_at_once: int, least: int = 1) -> list[Tile]:
        strips = [strip for strip in STRIPS if strip % columns.up == 0 and strip >= least]
        tiles = [Tile(kernel, min(vector, widest), strip, *held, filling) for strip in strips]
        return [tile for tile in tiles if _registers(tile, rows, columns, itemsize) <= _REGISTERS // blocks_at_once]

    def cost(tile: Tile) -> float:
        """Of a row, in instructions. A ragged strip checks the bounds of every cell."""
        each = tile.strip * tile.rows * tile.columns / (columns.up * rows.down) + 32 / tile.vector
        each += (3 if width % tile.strip else 2) * _cells(tile, columns)
        if stores_along_rows:
            each += _LOAD_WAIT + _STRIDED_STORE * tile.strip * tile.strip // run_of(tile, columns, itemsize)
        return blocks(width, tile.strip) * each

    # Small filters wait for memory, and want wide accesses. Large ones need the registers for their taps.
    if taps <= 12:
        vector = 8 // itemsize if rows.taps == 1 or columns.up > 1 else 2 // words
    else:
        has_little_reuse = makes != "W" and (rows.taps == 1 or rows.up * rows.down > 1)
        vector = 2 if itemsize == 2 and taps <= 32 and has_little_reuse else 1
    if makes == "W":
        held_columns = _even_part(columns.taps, (8 if rows.taps >= 8 else 32 // rows.down) // words)
        kernel, held = "depthwise_filter_sums", (_even_part(rows.taps, 64 // words // held_columns), held_columns)
        last_resort = fitting(kernel, 1, held, 2) or [Tile(kernel, 1, 1, *held, filling)]
    else:
        kernel, held = "depthwise_rolling", (rows.taps, columns.taps)
        part = blocks(_even_part(columns.taps, 32 // words), columns.up) * columns.up
        last_resort = fitting("depthwise_by_rows", 2 if itemsize == 2 else 1, (1, min(part, columns.taps)), 3)
    for blocks_at_once in (4, 3, 2) if taps <= 25 else (3, 2):
        if fitting(kernel, vector, held, blocks_at_once, least=4):
            return min(fitting(kernel, vector, held, blocks_at_once), key=cost)
    return min(last_resort, key=cost)


def run_of(tile: Tile, columns: Axis, itemsize: int) -> int:
    """The columns of a C-ordered result that one instruction stores."""
    return math.gcd(16 // itemsize, tile.strip, columns.out_size) if columns.dilate == 1 else 1


def _even_part(length: int, most: int) -> int:
    return blocks(length, blocks(length, most))


def lanes_for(vectors: int, vector_bytes: int) -> int:
    """Vectors of channels to a block: whole sectors of memory with none to spare, or else even shares."""
    lanes = math.gcd(vectors, 32)
    return lanes if lanes * vector_bytes >= 64 else _even_part(vectors, 32)


def band_for(height: int, load: float, overhead: int) -> int:
    """The rows to a thread that finish soonest. One band of each image takes up `load` of the GPU's threads."""
    candidates = {blocks(height, count) for count in range(1, min(height, 4 * math.ceil(1 / load) + 4) + 1)}
    return min(candidates, key=lambda band: (math.ceil(blocks(height, band) * load) * (band + overhead), -band))


def constants(tile: Tile, rows: Axis, columns: Axis) -> dict[str, Any]:
    phase, cells = -columns.pad % columns.up, _cells(tile, columns)
    left = (columns.pad + phase) // columns.up
    whole = columns.dilate == 1 and columns.out_size % tile.strip == 0
    last_taps = (columns.taps - 1) // tile.columns * tile.columns
    last_start = ((columns.out_size - tile.strip) * columns.down + last_taps) // columns.up - left
    return {
        "VEC": tile.vector,
        "STRIP": tile.strip,
        "TAPS_H": rows.taps,
        "TAPS_W": columns.taps,
        "K_H": tile.rows,
        "K_W": tile.columns,
        "UP_H": rows.up,
        "UP_W": columns.up,
        "DOWN_H": rows.down,
        "DOWN_W": columns.down,
        "PHASE": phase,
        "DILATED": max(rows.dilate, columns.dilate) > 1,
        # A width that leaves a ragged strip is promised nothing, so that all such widths share one kernel.
        "SURE_FROM": min(max(left, 0), cells) if columns.dilate == 1 else cells,
        "SURE_TO": min(max(columns.in_size - last_start, 0), cells) if whole else 0,
        "WHOLE": whole,
    }
