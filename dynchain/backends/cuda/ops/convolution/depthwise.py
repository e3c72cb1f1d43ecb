"""Depthwise convolution in one or two dimensions, with filters of any size: the tiles of `depthwise.cuh`."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import converted
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, blocks, by_value, is_first_call, load
from dynchain.backends.layout import channels_last, dense_strides, empty
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

REFUSAL = "cuDNN's depthwise kernels are slow"
_THREADS = 128
_REGISTERS = 512
"""What a multiprocessor has for each thread of a block. The blocks that it runs at once share them."""
_MAX_STRIDE = 4
_STRIPS = 16, 14, 12, 8, 7, 6, 4, 3, 2, 1
# Costs in instructions, on C-ordered images: a row's wait for its few bytes, and a store for each column between it and
# the next thread's.
_LOAD_WAIT, _STRIDED_STORE = 128, 25
_Layouts = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


class _Axis(NamedTuple):
    """As the kernel has it: tap k of output o reads input `(o * down + k * dilate - pad) / up`."""

    in_size: int
    out_size: int
    taps: int
    pad: int
    dilate: int
    up: int
    down: int


class _Tile(NamedTuple):
    """What a thread has in registers: `vector` channels of `strip` columns, and `rows` by `columns` taps."""

    kernel: str
    vector: int
    strip: int
    rows: int
    columns: int


class _Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    arguments: tuple[Any, ...]

    def launch(self, *addresses: int) -> None:
        self.kernel.launch(*self.grid, _THREADS, addresses + self.arguments)


def suits(window: Window) -> bool:
    """Dilation splits an axis into undilated convolutions, but only where it has no stride."""
    axes = zip(window.stride, window.dilate)
    return window.ndim <= 2 and all(stride == 1 or (stride <= _MAX_STRIDE and dilate == 1) for stride, dilate in axes)


def forward(x: Array, W: Array, window: Window) -> Array:
    return _filtered("y", x, W, window, window.out_size)


def backward_data(W: Array, gy: Array, window: Window) -> Array:
    return _filtered("x", gy, W[(..., *[slice(None, None, -1)] * window.ndim)], window, window.in_size)


def filter_sums(x: Array, gy: Array, window: Window) -> Array:
    """Parts of the filter gradient, to be summed over the first axis."""
    plan = _plan("W", window, x, gy)
    parts = runtime.empty((plan.grid[1], x.shape[1], 1, *window.ksize), accumulator(x.dtype))
    plan.kernel(plan.grid, _THREADS, x, gy, parts, *plan.arguments)
    return parts


def _filtered(makes: str, image: Array, W: Array, window: Window, size: Shape) -> Array:
    W = converted(W, image.dtype, (*range(1, W.ndim), 0))
    order = channels_last(image.ndim) if _is_channels_fastest(image.shape, image.strides, image.itemsize) else None
    result = empty(image, (*image.shape[:2], *size), image.dtype, order)
    if result.size:
        plan = _plan(makes, window, image, result, runtime.pointer(W))
        if makes == "y" and is_first_call():
            for each in _gradient_plans(window, image, result, order):
                each.kernel.start_building()
        plan.kernel(plan.grid, _THREADS, image, W, result, *plan.arguments)
    return result


def _gradient_plans(window: Window, x: Array, y: Array, order: Shape | None) -> tuple[_Plan, _Plan]:
    """Those for a gy that lies as y does."""
    of_y, of_gx = (y.shape, y.strides), (x.shape, dense_strides(x.shape, order or tuple(range(x.ndim)), x.itemsize))
    return aligned_plan("x", window, (of_y, of_gx), x.dtype), _plan("W", window, x, y)


def aligned_plan(makes: str, window: Window, layouts: Any, dtype: numpy.dtype) -> _Plan:
    return _cached_plan(makes, window, layouts, dtype, 16, runtime.multiprocessors())


def _is_channels_fastest(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return strides[1] == itemsize and math.prod(shape[2:]) > 1


def _plan(makes: str, window: Window, first: Array, second: Array, filter_address: int = 0) -> _Plan:
    alignment = math.gcd(16, runtime.pointer(first), runtime.pointer(second), filter_address)
    layouts = (first.shape, first.strides), (second.shape, second.strides)
    return _cached_plan(makes, window, layouts, first.dtype, alignment, runtime.multiprocessors())


@functools.lru_cache(2048)
def _cached_plan(
    makes: str, window: Window, layouts: _Layouts, dtype: numpy.dtype, alignment: int, multiprocessors: int
) -> _Plan:
    """`layouts` are the shapes and strides of what the kernel calls its input and its output, which for 'W' is gy."""
    (batch, channels, *_), _ = layouts[0]
    last = _is_channels_fastest(*layouts[0], dtype.itemsize)
    steps = [[step // dtype.itemsize if n > 1 else 0 for n, step in zip(*layout)] for layout in layouts]
    axes = [_axis(makes, *each) for each in zip(*window)]
    if window.ndim == 1:  # The samples become the rows of one image, so that a thread keeps its taps for many.
        axes, batch = [_Axis(batch, batch, 1, 0, 1, 1, 1), *axes], 1
        steps = [[0, channel, sample, column] for sample, channel, column in steps]
    (rows, columns), (ins, outs) = axes, steps
    widest = math.gcd(alignment // dtype.itemsize, channels, ins[0], outs[0], *ins[2:], *outs[2:])
    tile = _tile(makes, rows, columns, dtype.itemsize, widest if last and outs[1] == 1 else 1, last)

    vectors, strips = channels // tile.vector, blocks(blocks(columns.out_size, columns.dilate), tile.strip)
    resident = _resident(tile, rows, columns, dtype.itemsize)
    across, slots, lanes = batch * rows.dilate * columns.dilate * strips, resident * multiprocessors, 1
    height, live = blocks(rows.out_size, rows.dilate), _live(tile, rows)
    if makes == "W":
        lanes = _lanes(vectors, tile.vector * dtype.itemsize) if last else 1
        tiles = blocks(vectors, lanes) * blocks(rows.taps, tile.rows) * blocks(columns.taps, tile.columns)
        height = min(height + live - 1, blocks(blocks(rows.in_size, rows.dilate) + rows.down - 1, rows.down))
        shares, sharers = max(slots // tiles, 1), _THREADS // lanes
        band = _band(height, across / (shares * sharers), 2)
        count = across * blocks(height, band)
        grid, arguments = (tiles, min(blocks(count, sharers), shares)), [count]
    else:
        band = _band(height, across * vectors / (slots * _THREADS), live + rows.up)
        count = across * blocks(height, band) * vectors
        grid, arguments = (blocks(count, _THREADS), 1), []

    geometry = [batch, band, *ins[:2], *outs[:2]]
    for i, (axis, pieces) in enumerate(zip(axes, (blocks(height, band), strips))):
        geometry += [axis.in_size, axis.out_size, axis.pad, axis.dilate, ins[2 + i], outs[2 + i], pieces]
    # With room for the cells that a strip spans beyond the image.
    spans = [_MAX_STRIDE * (a.in_size + a.out_size + abs(a.pad) + (a.taps + _STRIPS[0]) * a.dilate) for a in axes]
    extents = [sum(n * max(abs(step), 1) for n, step in zip((batch, channels, *spans), each)) for each in steps]
    index = numpy.dtype("int32" if max(*extents, 2 * count, channels * rows.taps * columns.taps) < 2**31 else "int64")
    module = load(
        f"layers/{tile.kernel}.cu",
        f"constexpr I IN_STEP = {ins[3] * columns.dilate}, OUT_STEP = {outs[3] * columns.dilate};\n",
        T=dtype,
        I=index,
        THREADS=_THREADS,
        BLOCKS=resident,
        CHANNELS=channels,
        CHANNELS_LAST=last,
        LANES=lanes,
        RUN=1 if last or makes == "W" else _run(tile, columns, dtype.itemsize),
        **_constants(tile, rows, columns),
    )
    return _Plan(getattr(module, tile.kernel), grid, (*arguments, by_value(geometry)))


def _axis(makes: str, size: int, out: int, taps: int, stride: int, pad: int, dilate: int) -> _Axis:
    dilate = dilate if taps > 1 else 1
    reach = (taps - 1) * dilate
    if makes == "x":
        return _Axis(out, size, taps, reach - pad, dilate, stride, 1)
    # Cells beyond the last window are left out, or a NaN there would meet the zeros that fill up a strip of gy.
    return _Axis(max(min(size, (out - 1) * stride - pad + reach + 1), 1), out, taps, pad, dilate, 1, stride)


def _cells(tile: _Tile, columns: _Axis) -> int:
    """The columns of input under a strip."""
    return (-columns.pad % columns.up + (tile.strip - 1) * columns.down + tile.columns - 1) // columns.up + 1


def _live(tile: _Tile, rows: _Axis) -> int:
    return max(blocks(tile.rows, rows.down), rows.up)


def _registers(tile: _Tile, rows: _Axis, columns: _Axis, itemsize: int) -> int:
    """About how many a thread needs."""
    wide, loaded = tile.vector * max(itemsize // 4, 1), blocks(tile.vector * itemsize, 4)
    if tile.kernel == "depthwise_by_rows":
        return wide * (tile.strip + _cells(tile, columns)) + loaded * tile.columns + 32
    cells = _cells(tile, columns) * rows.down
    held = wide * (tile.rows * tile.columns + _live(tile, rows) * tile.strip + cells) + loaded * cells
    return held + (loaded * tile.strip + 32 if tile.kernel == "depthwise_filter_sums" else 20)


def _resident(tile: _Tile, rows: _Axis, columns: _Axis, itemsize: int) -> int:
    """The blocks that a multiprocessor runs at once."""
    return min(max(_REGISTERS // _registers(tile, rows, columns, itemsize), 2), 6)


def _tile(makes: str, rows: _Axis, columns: _Axis, itemsize: int, widest: int, last: bool) -> _Tile:
    words, taps, width = max(itemsize // 4, 1), rows.taps * columns.taps, blocks(columns.out_size, columns.dilate)
    stores_along_rows = makes != "W" and not last

    def fitting(kernel: str, vector: int, held: tuple[int, int], blocks_at_once: int, least: int = 1) -> list[_Tile]:
        strips = [strip for strip in _STRIPS if strip % columns.up == 0 and strip >= least]
        tiles = [_Tile(kernel, min(vector, widest), strip, *held) for strip in strips]
        return [tile for tile in tiles if _registers(tile, rows, columns, itemsize) <= _REGISTERS // blocks_at_once]

    def cost(tile: _Tile) -> float:
        """Of a row, in instructions. A ragged strip checks the bounds of every cell."""
        each = tile.strip * tile.rows * tile.columns / (columns.up * rows.down) + 32 / tile.vector
        each += (3 if width % tile.strip else 2) * _cells(tile, columns)
        if stores_along_rows:
            each += _LOAD_WAIT + _STRIDED_STORE * tile.strip * tile.strip // _run(tile, columns, itemsize)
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
        last_resort = fitting(kernel, 1, held, 2) or [_Tile(kernel, 1, 1, *held)]
    else:
        kernel, held = "depthwise_rolling", (rows.taps, columns.taps)
        part = blocks(_even_part(columns.taps, 32 // words), columns.up) * columns.up
        last_resort = fitting("depthwise_by_rows", 2 if itemsize == 2 else 1, (1, min(part, columns.taps)), 3)
    for blocks_at_once in (4, 3, 2) if taps <= 25 else (3, 2):
        if fitting(kernel, vector, held, blocks_at_once, least=4):
            return min(fitting(kernel, vector, held, blocks_at_once), key=cost)
    return min(last_resort, key=cost)


def _run(tile: _Tile, columns: _Axis, itemsize: int) -> int:
    """The columns of a C-ordered result that one instruction stores."""
    return math.gcd(16 // itemsize, tile.strip, columns.out_size) if columns.dilate == 1 else 1


def _even_part(length: int, most: int) -> int:
    return blocks(length, blocks(length, most))


def _lanes(vectors: int, vector_bytes: int) -> int:
    """Vectors of channels to a block: whole sectors of memory with none to spare, or else even shares."""
    lanes = math.gcd(vectors, 32)
    return lanes if lanes * vector_bytes >= 64 else _even_part(vectors, 32)


def _band(height: int, load: float, overhead: int) -> int:
    """The rows to a thread that finish soonest. One band of each image takes up `load` of the GPU's threads."""
    candidates = {blocks(height, count) for count in range(1, min(height, 4 * math.ceil(1 / load) + 4) + 1)}
    return min(candidates, key=lambda band: (math.ceil(blocks(height, band) * load) * (band + overhead), -band))


def _constants(tile: _Tile, rows: _Axis, columns: _Axis) -> dict[str, Any]:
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
