"""Depthwise convolution in one or two dimensions, with filters of any size: the tiles of `depthwise.cuh`."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import converted
from dynchain.backends.cuda.codegen.slots import Filling, Slots
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.cuda.ops.convolution import depthwise_tiles as tiles
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, blocks, by_value, is_first_call, load
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import channels_last, dense_strides, empty, is_channels_last
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

REFUSAL = "cuDNN's depthwise kernels are slow"
_THREADS = 128
_MAX_STRIDE = 4
_Layouts = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]


class _Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    bands: tuple[int, ...]
    geometry: bytes
    vector: int
    parts: int
    """The threads that have any one channel."""

    def launch(self, *addresses: int, jobs: bytes = b"") -> None:
        self.kernel.launch(*self.grid, _THREADS, (*addresses, *self.bands, jobs + self.geometry))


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
    plan.kernel(plan.grid, _THREADS, x, gy, parts, *plan.bands, plan.geometry)
    _offer_slots("W", window, x, gy)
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
        plan.kernel(plan.grid, _THREADS, image, W, result, plan.geometry)
        _offer_slots(makes, window, image, result, W)
    return result


def _offer_slots(makes: str, window: Window, first: Array, second: Array, *filters: Array) -> None:
    """To the compiler, for the launch that has just been recorded."""
    if scope.fusing is None or not (first.size and second.size and all(map(is_channels_last, (first, second)))):
        return
    layouts, dtype = ((first.shape, first.strides), (second.shape, second.strides)), first.dtype
    alignment = math.gcd(16, *map(runtime.pointer, (first, second, *filters)))

    def plan(filling: Filling) -> _Plan:
        if makes == "W":  # The shape of its result has settled its tiles.
            filling = Filling(source=filling.source)
        return _cached_plan(makes, window, layouts, dtype, alignment, filling, runtime.multiprocessors())

    terms = functools.partial(_terms, window) if makes == "y" else None
    scope.fusing.amend(slots=Slots("depthwise", first.shape[1], plan, makes != "W", terms))


def _terms(window: Window, x: View, W: View, row: int) -> tuple[View, View] | None:
    """The cells of x under that window, and their taps. None if it has only padding."""
    sample, *place = map(int, numpy.unravel_index(row, (x.shape[0], *window.out_size)))
    cell, tap, shape, steps = sample * x.strides[0], 0, [], []
    for axis, (at, (size, _, taps, stride, pad, dilate)) in enumerate(zip(place, zip(*window)), 2):
        inside = [k for k in range(taps) if 0 <= at * stride - pad + k * dilate < size]
        if not inside:
            return None
        cell += (at * stride - pad + inside[0] * dilate) * x.strides[axis]
        tap += inside[0] * W.strides[axis]
        shape.append(len(inside))
        steps.append(dilate * x.strides[axis])
    shape.append(x.shape[1])
    cells = view_of(x.buffer, x.offset + cell * x.dtype.itemsize, tuple(shape), (*steps, 1), x.dtype)
    return cells, view_of(W.buffer, W.offset + tap * W.dtype.itemsize, tuple(shape), (*W.strides[2:], 1), W.dtype)


def _gradient_plans(window: Window, x: Array, y: Array, order: Shape | None) -> tuple[_Plan, _Plan]:
    """Those for a gy that lies as y does."""
    of_y, of_gx = (y.shape, y.strides), (x.shape, dense_strides(x.shape, order or tuple(range(x.ndim)), x.itemsize))
    return aligned_plan("x", window, (of_y, of_gx), x.dtype), _plan("W", window, x, y)


def aligned_plan(makes: str, window: Window, layouts: Any, dtype: numpy.dtype) -> _Plan:
    return _cached_plan(makes, window, layouts, dtype, 16, Filling(), runtime.multiprocessors())


def _is_channels_fastest(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return strides[1] == itemsize and math.prod(shape[2:]) > 1


def _plan(makes: str, window: Window, first: Array, second: Array, filter_address: int = 0) -> _Plan:
    alignment = math.gcd(16, runtime.pointer(first), runtime.pointer(second), filter_address)
    layouts = (first.shape, first.strides), (second.shape, second.strides)
    return _cached_plan(makes, window, layouts, first.dtype, alignment, Filling(), runtime.multiprocessors())


@functools.lru_cache(2048)
def _cached_plan(
    makes: str,
    window: Window,
    layouts: _Layouts,
    dtype: numpy.dtype,
    alignment: int,
    filling: Filling,
    multiprocessors: int,
) -> _Plan:
    """`layouts` are the shapes and strides of what the kernel calls its input and its output, which for 'W' is gy."""
    (batch, channels, *_), _ = layouts[0]
    last = _is_channels_fastest(*layouts[0], dtype.itemsize)
    steps = [[step // dtype.itemsize if n > 1 else 0 for n, step in zip(*layout)] for layout in layouts]
    axes = [tiles.axis_for(makes, *each) for each in zip(*window)]
    if window.ndim == 1:  # The samples become the rows of one image, so that a thread keeps its taps for many.
        axes, batch = [tiles.Axis(batch, batch, 1, 0, 1, 1, 1), *axes], 1
        steps = [[0, channel, sample, column] for sample, channel, column in steps]
    (rows, columns), (ins, outs) = axes, steps
    widest = math.gcd(alignment // dtype.itemsize, channels, ins[0], outs[0], *ins[2:], *outs[2:])
    tile = tiles.tile_for(makes, rows, columns, dtype.itemsize, widest if last and outs[1] == 1 else 1, last, filling)
    if tile.kernel == "depthwise_by_rows" and filling != Filling():
        raise Unfit("the filter does not stay in registers")

    vectors, strips = channels // tile.vector, blocks(blocks(columns.out_size, columns.dilate), tile.strip)
    resident = tiles.resident_blocks(tile, rows, columns, dtype.itemsize)
    across, room, lanes = batch * rows.dilate * columns.dilate * strips, resident * multiprocessors, 1
    height, live = blocks(rows.out_size, rows.dilate), tiles.live_rows(tile, rows)
    if makes == "W":
        lanes = tiles.lanes_for(vectors, tile.vector * dtype.itemsize) if last else 1
        across_taps = blocks(vectors, lanes) * blocks(rows.taps, tile.rows) * blocks(columns.taps, tile.columns)
        height = min(height + live - 1, blocks(blocks(rows.in_size, rows.dilate) + rows.down - 1, rows.down))
        shares, sharers = max(room // across_taps, 1), _THREADS // lanes
        band = tiles.band_for(height, across / (shares * sharers), 2)
        count = across * blocks(height, band)
        grid, arguments = (across_taps, min(blocks(count, sharers), shares)), [count]
    else:
        band = tiles.band_for(height, across * vectors / (room * _THREADS), live + rows.up)
        count = across * blocks(height, band) * vectors
        grid, arguments = (blocks(count, _THREADS), 1), []

    geometry = [batch, band, *ins[:2], *outs[:2]]
    for i, (axis, pieces) in enumerate(zip(axes, (blocks(height, band), strips))):
        geometry += [axis.in_size, axis.out_size, axis.pad, axis.dilate, ins[2 + i], outs[2 + i], pieces]
    # With room for the cells that a strip spans beyond the image.
    spans = [_MAX_STRIDE * (a.in_size + a.out_size + abs(a.pad) + (a.taps + tiles.STRIPS[0]) * a.dilate) for a in axes]
    extents = [sum(n * max(abs(step), 1) for n, step in zip((batch, channels, *spans), each)) for each in steps]
    index = numpy.dtype("int32" if max(*extents, 2 * count, channels * rows.taps * columns.taps) < 2**31 else "int64")
    module = load(
        f"layers/{tile.kernel}.cu",
        f"constexpr I IN_STEP = {ins[3] * columns.dilate}, OUT_STEP = {outs[3] * columns.dilate};\n{filling.source}",
        T=dtype,
        I=index,
        THREADS=_THREADS,
        BLOCKS=resident,
        CHANNELS=channels,
        CHANNELS_LAST=last,
        LANES=lanes,
        RUN=1 if last or makes == "W" else tiles.run_of(tile, columns, dtype.itemsize),
        **tiles.constants(tile, rows, columns),
    )
    return _Plan(
        getattr(module, tile.kernel), grid, tuple(arguments), by_value(geometry), tile.vector, count // vectors
    )
