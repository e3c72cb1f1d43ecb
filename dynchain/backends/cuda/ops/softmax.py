"""Softmax and its cross entropy as generated kernels."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.cuda.ops.scatter import constant
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, Module, blocks, ceil_power_of_two, load
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import maximum, not_equal, where
from dynchain.backends.ir.views import row_chunks
from dynchain.backends.layout import axis_order, empty
from dynchain.backends.specs import spelled_out
from dynchain.utils._dtypes import Array, Shape, accumulator

_INT32, _INT64 = numpy.dtype("int32"), numpy.dtype("int64")
# One block sums this many losses faster than a second launch would.
_ONE_BLOCK_LIMIT = 1 << 16
_CACHED_BYTES, _LONG_LINE, _AT_ONCE_THREADS = 32 << 20, 24_000, 384


class _Launch(NamedTuple):
    module: Module
    grid: int
    block: int
    geometry: tuple[int, int, int, int]
    """Lines, their length, the step along them, and the threads that share one."""
    width: int


@functools.lru_cache(1024)
def _plan(shape: Shape, order: Shape, axis: int, dtype: numpy.dtype, label: Any, aligned: bool) -> _Launch:
    length, inner = shape[axis], math.prod([shape[i] for i in order[order.index(axis) + 1 :]])
    lines = math.prod(shape[:axis] + shape[axis + 1 :])
    width = 16 // dtype.itemsize
    if inner > 1 or length % width or not aligned:
        width = 1
    lanes = min(ceil_power_of_two(blocks(length // width, 4)), 1024)
    # Softmax reads a line twice, so few may be in flight. Cross entropy reads it once, and small blocks overlap better.
    if label is not None and lines >= 4 * runtime.multiprocessors():
        lanes = min(lanes, THREADS)
    if inner >= 16:  # Neighbouring threads should then take neighbouring lines.
        lanes = min(lanes, ceil_power_of_two(blocks(512 * runtime.multiprocessors(), max(lines, 1))))
    block = max(lanes, THREADS)
    module = load("layers/softmax.cu", T=dtype, VEC=width, Label=_INT32 if label is None else label)
    return _Launch(module, blocks(lines, block // lanes), block, (lines, length, inner, lanes), width)


def _launch(x: Array, order: Shape, axis: int, other: Array, label: numpy.dtype | None = None) -> _Launch:
    return _plan(x.shape, order, axis, x.dtype, label, not (runtime.pointer(x) | runtime.pointer(other)) & 15)


def _dense(x: Array) -> tuple[Array, Shape]:
    order = axis_order(x)
    return (array_ops.dense(x), tuple(range(x.ndim))) if order is None else (x, order)


def _is_spelled_out(x: Array, axis: int) -> bool:
    return scope.fusing is not None and x.size > 0 and x.shape[axis] <= spelled_out.LONGEST_SOFTMAX


def softmax_forward(x: Array, axis: int, log: bool) -> Array:
    x, order = _dense(x)
    if _is_spelled_out(x, axis):
        return spelled_out.softmax_forward(x, axis, log)
    y = empty(x, x.shape, x.dtype, order)
    module, grid, block, geometry, _ = _launch(x, order, axis, y)
    module.softmax_forward(grid, block, x, y, log, False, *geometry)
    return y


def repair_softmax(x: Array, y: Array, order: Shape | None, axis: int, log: bool) -> None:
    """Put right the extreme lines in cuDNN's y. Both arrays are dense in `order`."""
    module, grid, block, geometry, _ = _launch(x, order or tuple(range(x.ndim)), axis % x.ndim, y)
    module.softmax_forward(grid, block, x, y, log, True, *geometry)


def softmax_backward(y: Array, gy: Array, axis: int, log: bool) -> Array:
    y, order = _dense(y)
    if _is_spelled_out(y, axis):
        return spelled_out.softmax_backward(y, array_ops.dense(gy, order), axis, log)
    gy, gx = array_ops.dense(gy, order), empty(y, y.shape, y.dtype, order)
    module, grid, block, geometry, _ = _launch(y, order, axis, gy)
    module.softmax_backward(grid, block, y, gy, gx, log, *geometry)
    return gx


def cross_entropy_forward(
    x: Array, t: Array, weights: Array, ignore: int, divisor: int | None, dtype: numpy.dtype, normalized: bool = False
) -> tuple[Array, tuple]:
    """As on the CPU. `normalized` says that `x` holds log-probabilities already."""
    x, order = _dense(x)
    if [axis for axis in order if axis != 1] != [0, *range(2, x.ndim)]:  # Lines must come in the labels' order.
        x, order = array_ops.dense(x), tuple(range(x.ndim))
    t, weights = array_ops.dense(t), None if weights is None else array_ops.dense(weights)
    if scope.saves_memory and order == (0, 1) and len(chunks := row_chunks(len(x), x.nbytes)) > 1:
        return _in_chunks(chunks, x, t, weights, ignore, divisor, dtype, normalized)
    loss, saved = _whole(x, order, t, weights, ignore, divisor, dtype, normalized)
    is_large_mean = (
        x.nbytes > _CACHED_BYTES
        and x.shape[1] >= _LONG_LINE
        and order[-1] == 1
        and divisor is not None
        and not normalized
    )
    return loss, (*saved, (weights, ignore, divisor)) if is_large_mean and scope.fusing is not None else saved


def _whole(
    x: Array, order: Shape, t: Array, weights: Array, ignore: int, divisor: int | None, dtype: Any, normalized: bool
) -> tuple[Array, tuple]:
    launch = module, grid, block, geometry, _ = _launch(x, order, 1, x, t.dtype)
    lines, wide = geometry[0], accumulator(x.dtype)
    if normalized:
        grid, block, geometry = blocks(lines), THREADS, (*geometry[:3], 1)
    rows = runtime.empty((5, lines), wide)
    fault = faults.mailbox("softmax_cross_entropy", "label")
    if divisor is None:
        module.cross_entropy_rows(grid, block, x, t, weights, rows, normalized, ignore, fault, 0, None, None, *geometry)
        losses = array_ops.copy_into(runtime.empty(t.shape, dtype), rows[0].reshape(t.shape))
        return losses, (x, order, [(slice(None), launch, rows)], t, None)
    loss, scale = mean = runtime.empty((), wide), runtime.empty((), wide)
    if is_one_block := 0 < lines * geometry[3] <= 1024:
        grid, block = 1, max(ceil_power_of_two(lines * geometry[3]), 32)
    at_once = mean if is_one_block else (None, None)
    module.cross_entropy_rows(grid, block, x, t, weights, rows, normalized, ignore, fault, divisor, *at_once, *geometry)
    if not is_one_block:
        _write_mean(module, rows, divisor, *mean)
    return array_ops.cast(loss, dtype), (x, order, [(slice(None), launch, rows)], t, scale)


def _write_mean(module: Module, rows: Array, divisor: int, loss: Array, scale: Array) -> None:
    lines = rows.shape[1]
    sums, count = (rows, lines) if lines <= _ONE_BLOCK_LIMIT else (array_ops.reduce(rows[:2], "sum", (1,)), 1)
    module.cross_entropy_mean(1, min(max(ceil_power_of_two(count), 32), 1024), sums, count, divisor, loss, scale)


def _in_chunks(
    chunks: list[slice], x: Array, t: Array, weights: Array, ignore: int, divisor: int | None, dtype: Any, is_log: bool
) -> tuple[Array, tuple]:
    """A launch for each chunk of rows, so that the compiler need not hold all the scores at once."""
    sums, parts = runtime.empty((2, len(x)), wide := accumulator(x.dtype)), []
    for chunk in chunks:
        ((_, launch, rows),) = _whole(x[chunk], (0, 1), t[chunk], weights, ignore, None, wide, is_log)[1][2]
        array_ops.copy_into(sums[:, chunk], rows[:2])
        parts.append((chunk, launch, rows))
    if divisor is None:
        return array_ops.copy_into(runtime.empty(t.shape, dtype), sums[0]), (x, (0, 1), parts, t, None)
    _write_mean(launch.module, sums, divisor, loss := runtime.empty((), wide), scale := runtime.empty((), wide))
    return array_ops.cast(loss, dtype), (x, (0, 1), parts, t, scale)


def cross_entropy_backward(saved: tuple, gy: Array) -> Array:
    x, order, parts, t, scale, *large_mean = saved
    gx, gy = empty(x, x.shape, x.dtype, order), array_ops.dense(array_ops.cast(gy, accumulator(x.dtype)))
    if recorder := scope.fusing if large_mean else None:
        ((weights, ignore, divisor),) = large_mean
        scale = _scale_from_labels(t, ignore, divisor, gy.dtype)
    for chunk, (module, grid, block, geometry, _), rows in parts:
        scores, labels, g, result = x, t, gy, gx
        if len(parts) > 1:
            scores, labels, g, result = x[chunk], t[chunk], gy[chunk] if scale is None else gy, gx[chunk]
        module.cross_entropy_backward(grid, block, scores, labels, rows, g, scale, result, *geometry)
        if scope.recorder is not None and x.size:  # A language model's scores are its largest array by far.
            scope.recorder.allow_overwriting(scores, result)
    if recorder:
        module = load("layers/cross_entropy_at_once.cu", T=x.dtype, VEC=parts[0][1].width, Label=t.dtype)
        arguments = x, t, weights, gy, scale, rows, gx, ignore, faults.mailbox("softmax_cross_entropy", "label")
        module.cross_entropy_at_once(t.size, _AT_ONCE_THREADS, *arguments, x.shape[1])
        recorder.allow_overwriting(x, gx)
        recorder.offer_as_joined(rows)
    return gx


@formula
def _counts(t: Any, ignore: Any) -> Any:
    return where(not_equal(t, ignore), 1, 0)


@formula
def _share(count: Any) -> Any:
    return 1 / maximum(count, 1)


def _scale_from_labels(t: Array, ignore: int, divisor: int, dtype: numpy.dtype) -> Array:
    """That of `cross_entropy_mean`, without waiting for the scores."""
    counts = _counts(array_ops.cast(t, _INT64).reshape(-1), ignore)
    count = constant(numpy.array(divisor)) if divisor else array_ops.reduce(counts, "sum", (0,))
    return _share(count, dtype=dtype)
