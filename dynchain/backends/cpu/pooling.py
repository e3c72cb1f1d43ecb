"""Pooling on NumPy. Windows are boxes, so each axis is pooled in turn, by strided slices of a few planes at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.buffers import host_empty
from dynchain.backends.layout import empty
from dynchain.backends.specs.layers import PoolingState
from dynchain.backends.specs.planes import outer_and_inner, plane_order, winner_dtype
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

_CACHED_CELLS = 2**17


class _Axis(NamedTuple):
    """One axis of a window, for arrays (outer, *size, inner). Its methods give index tuples."""

    number: int
    size: int
    out_size: int
    ksize: int
    stride: int
    pad: int

    @property
    def has_few_windows(self) -> bool:
        """Whether to loop over the windows, and not over a window's cells."""
        return self.ksize > max(8, 2 * self.out_size)

    def part(self, start: int, stop: int | None, step: int = 1) -> tuple[slice, ...]:
        return (*[slice(None)] * self.number, slice(start, stop, step))

    def resized(self, array: Array, length: int) -> Shape:
        return (*array.shape[: self.number], length, *array.shape[self.number + 1 :])

    @functools.lru_cache(512)  # noqa: B019
    def cells(self) -> list[tuple[int, tuple[slice, ...], tuple[slice, ...]]]:
        """Each cell of a window, the windows in which it is no padding, and where it lies in the input for those."""
        cells = []
        for cell in range(self.ksize):
            shift = cell - self.pad
            first, end = max(0, -(shift // self.stride)), min(self.out_size, -((shift - self.size) // self.stride))
            if first < end:
                start, last = first * self.stride + shift, (end - 1) * self.stride + shift
                cells.append((cell, self.part(first, end), self.part(start, last + 1, self.stride)))
        return cells

    def windows(self) -> Iterator[tuple[int, tuple[slice, ...], tuple[slice, ...]]]:
        """For each window with real cells: the first of them, the window, and where they lie in the input."""
        for window in range(self.out_size):
            start = window * self.stride - self.pad
            low, high = max(start, 0), min(start + self.ksize, self.size)
            if low < high:
                yield low - start, self.part(window, window + 1), self.part(low, high)

    def starts(self) -> Array:
        return numpy.arange(self.out_size) * self.stride - self.pad

    def lengths(self, margin: int) -> Array:
        """How many cells of each window lie within `margin` of the input."""
        starts = self.starts()
        return (numpy.minimum(starts + self.ksize, self.size + margin) - numpy.maximum(starts, -margin)).clip(0)


@functools.lru_cache(256)
def _axes(window: Window) -> list[_Axis]:
    sizes = zip(window.in_size, window.out_size, window.ksize, window.stride, window.pad)
    return [_Axis(number, *values) for number, values in enumerate(sizes, 1)]


def _planes(array: Array, order: Shape | None) -> Array:
    """`array` as (outer, *size, inner); a view if it is dense in `order`."""
    outer, inner = outer_and_inner(array.shape, order)
    return array.transpose(order) if order else array.reshape(outer, *array.shape[2:], inner)


def _chunks(*arrays: Array) -> list[slice]:
    """Runs of the outer axis that are small enough for the passes over them to stay in the cache."""
    step = max(1, _CACHED_CELLS // max(1, *[math.prod(array.shape[1:]) for array in arrays]))
    return [slice(start, start + step) for start in range(0, len(arrays[0]), step)]


def _divisors(window: Window, mode: str, dtype: numpy.dtype) -> Array:
    lengths = [axis.lengths(axis.pad if mode == "average_inc_pad" else 0) for axis in _axes(window)]
    return functools.reduce(numpy.multiply.outer, lengths).astype(dtype)[..., None]


def _full(shape: Shape, value: float, dtype: Any) -> Array:
    array = host_empty(shape, dtype)
    array.fill(value)
    return array


def _sum_along(x: Array, axis: _Axis) -> Array:
    y = _full(axis.resized(x, axis.out_size), 0, x.dtype if axis.ksize <= 64 else float)  # Long sums would drift.
    if axis.has_few_windows:
        for _, window, cells in axis.windows():
            x[cells].sum(axis.number, y.dtype, y[window], keepdims=True)
    else:
        for _, windows, cell in axis.cells():
            y[windows] += x[cell]
    return y


def _spread_along(gy: Array, axis: _Axis) -> Array:
    gx = _full(axis.resized(gy, axis.size), 0, gy.dtype)
    for _, windows, cells in axis.windows() if axis.has_few_windows else axis.cells():
        if axis.stride >= axis.ksize:
            gx[cells] = gy[windows]
        else:
            gx[cells] += gy[windows]
    return gx


def _max_along(x: Array, axis: _Axis) -> Array:
    y = _full(axis.resized(x, axis.out_size), -numpy.inf, x.dtype)
    if axis.has_few_windows:
        for _, window, cells in axis.windows():
            x[cells].max(axis.number, y[window], keepdims=True)
    else:
        for _, windows, cell in axis.cells():
            numpy.maximum(y[windows], x[cell], out=y[windows])
    return y


def _search_along(x: Array, found: Array, axis: _Axis, weight: int, dtype: numpy.dtype) -> tuple[Array, Array]:
    """The maxima, and `cell * weight + found[cell]` for the first cell that has each. `found` may be None."""
    y = host_empty(axis.resized(x, axis.out_size), x.dtype)
    winners = numpy.zeros(y.shape, dtype)
    if axis.has_few_windows:
        y.fill(-numpy.inf)
        for first, window, cells in axis.windows():
            best = x[cells].argmax(axis.number, keepdims=True)
            y[window] = numpy.take_along_axis(x[cells], best, axis.number)
            earlier = 0 if found is None else numpy.take_along_axis(found[cells], best, axis.number)
            winners[window] = (first + best) * weight + earlier
        return y, winners
    # One strided copy for each cell lets the rest run on dense arrays, with no branch.
    values, numbers = host_empty(y.shape, y.dtype), numpy.zeros(y.shape, dtype)
    if not (taps := axis.cells()) or taps[0][0]:
        y.fill(-numpy.inf)
    for number, windows, cell in taps:
        # A window's first cell has nothing to be compared with.
        into, into_numbers = (values, numbers) if number else (y, winners)
        if into[windows].shape != y.shape:
            into.fill(-numpy.inf)
        into[windows] = x[cell]
        if found is not None:
            into_numbers[windows] = found[cell]
        if number:
            better, offset = (values > y).view(numpy.uint8), dtype.type(number * weight)
            numpy.maximum(winners, better * (offset if found is None else numbers + offset), out=winners)
            numpy.maximum(y, values, out=y)
    return y, winners


def _search(x: Array, window: Window, is_finite: bool = False) -> tuple[Array, Array]:
    """Each window's maximum and winner. The last axis goes first, so that ties go to the first cell in C order."""
    winners: Any = None
    y, dtype = x, winner_dtype(window.ksize)
    for axis in reversed(_axes(window)):
        y, winners = _search_along(y, winners, axis, math.prod(window.ksize[axis.number :]), dtype)
    if not (is_finite or y.min(initial=0) > -numpy.inf):
        # No comparison finds NaN or -inf. They go to the first NaN, and to the first cell that is no padding.
        _, first = _search(numpy.isnan(x).astype(x.dtype), window, is_finite=True)
        winners = numpy.where(y > -numpy.inf, winners, first)
    return y, winners


def pooling_forward(x: Array, window: Window, mode: str, keep: bool = True) -> tuple[Array, PoolingState | None]:
    """Pool x (batch, channels, *window.in_size). Returns y, and if `keep`, what backward takes as `saved`."""
    order, wide, shape = plane_order(x), accumulator(x.dtype), x.shape[:2] + window.out_size
    y = empty(x, shape, x.dtype, order)
    winners = empty(x, shape, winner_dtype(window.ksize), order) if keep and mode == "max" else None
    xs, ys = _planes(x, order), _planes(y, order)
    divisors = _divisors(window, mode, wide) if mode.startswith("average") else None
    with numpy.errstate(invalid="ignore", over="ignore"):
        for chunk in _chunks(xs, ys):
            part = array_ops.cast(xs[chunk], wide)
            if winners is not None:
                ys[chunk], _planes(winners, order)[chunk] = _search(part, window)
            else:
                part = functools.reduce(_max_along if mode == "max" else _sum_along, _axes(window), part)
                ys[chunk] = part if divisors is None else part / divisors
    return y, PoolingState(order, winners) if keep else None


class _Canvas:
    """The input with all the padding that windows reach, in which a winner's place is a sum of two table entries."""

    def __init__(self, window: Window, inner: int) -> None:
        axes = _axes(window)
        sizes = [max(axis.pad + axis.size, (axis.out_size - 1) * axis.stride + axis.ksize) for axis in axes]
        self.shape = (*sizes, inner)
        self.real = (slice(None), *[slice(axis.pad, axis.pad + axis.size) for axis in axes])
        steps = [math.prod(self.shape[axis.number :]) for axis in axes]
        corners = [(axis.starts() + axis.pad) * step for axis, step in zip(axes, steps)]
        cells = [numpy.arange(axis.ksize) * step for axis, step in zip(axes, steps)]
        self._corners = functools.reduce(numpy.add.outer, [*corners, numpy.arange(inner)]).ravel()
        self._cells = functools.reduce(numpy.add.outer, cells).ravel()

    def places(self, winners: Array) -> Array:
        """Where `winners` (outer, *out_size, inner) lie in the flattened canvas."""
        places = self._cells.take(winners).reshape(len(winners), -1)
        places += self._corners
        places += numpy.arange(len(winners))[:, None] * math.prod(self.shape)
        return places.ravel()


_canvas = functools.lru_cache(32)(_Canvas)


def pooling_backward(x: Array, y: Array, saved: PoolingState, gy: Array, window: Window, mode: str) -> Array:
    """The gradient of x, in its layout. It reads neither x nor y."""
    order, wide = saved.order, accumulator(gy.dtype)
    gx = empty(gy, gy.shape[:2] + window.in_size, gy.dtype, order)
    gxs, gys = _planes(gx, order), _planes(gy, order)
    with numpy.errstate(invalid="ignore", over="ignore", divide="ignore"):
        if mode == "max":
            canvas, winners = _canvas(window, gxs.shape[-1]), _planes(saved.winners, order)
            is_canvas = canvas.shape == gxs.shape[1:] and gx.dtype == wide
            for chunk in _chunks(gxs, gys):
                padded = gxs[chunk] if is_canvas else numpy.empty((len(gys[chunk]), *canvas.shape), wide)
                padded.fill(0)
                numpy.add.at(padded.ravel(), canvas.places(winners[chunk]), array_ops.cast(gys[chunk], wide).ravel())
                if not is_canvas:
                    gxs[chunk] = padded[canvas.real]
        else:
            divisors = None if mode == "sum" else _divisors(window, mode, wide)
            for chunk in _chunks(gxs, gys):
                part = array_ops.cast(gys[chunk], wide)
                part = part if divisors is None else part / divisors
                gxs[chunk] = functools.reduce(_spread_along, reversed(_axes(window)), part)
    return gx


def pooling_pick(x: Array, saved: PoolingState, values: Array, window: Window) -> Array:
    """For each window, the entry of `values` (shaped like x) at the cell that won; 0 if that is padding."""
    order = saved.order
    y = empty(values, saved.winners.shape, values.dtype, order)
    sources, winners, ys = _planes(values, order), _planes(saved.winners, order), _planes(y, order)
    canvas = _canvas(window, ys.shape[-1])
    for chunk in _chunks(sources, ys):
        padded = numpy.zeros((len(ys[chunk]), *canvas.shape), values.dtype)
        padded[canvas.real] = sources[chunk]
        ys[chunk] = padded.take(canvas.places(winners[chunk])).reshape(ys[chunk].shape)
    return y


def checked_winners(operation: str, values: Array, winners: Array, window: Window) -> tuple[Array, Array]:
    """`values` and a copy of the caller's `winners`, once these are known to number cells of a window."""
    faults.check_indices(operation, "index", winners, math.prod(window.ksize))
    return values, winners.astype(winner_dtype(window.ksize))
