"""Softmax and its cross entropy as generated kernels."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.cuda.ops.scatter import Lookup
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    Module,
    blocks,
    ceil_power_of_two,
    load,
    prefers_few_forms,
)
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import maximum
from dynchain.backends.ir.views import row_chunks
from dynchain.backends.layout import axis_order, empty
from dynchain.backends.specs import spelled_out
from dynchain.utils._dtypes import Array, Shape, accumulator

_INT32, _INT64 = numpy.dtype("int32"), numpy.dtype("int64")
# One block sums this many losses faster than a second launch would.
_ONE_BLOCK_LIMIT = 1 << 16
_FEW_CLASSES = 1024
"""With more, the tuned kernels are as quick as formulas that are fused with their neighbours."""
_LABELS = "softmax_cross_entropy", "label"


class _Launch(NamedTuple):
    module: Module
    grid: int
    block: int
    geometry: tuple[int, int, int, int]
    """Lines, their length, the step along them, and the threads that share one."""
    width: int


class _Saved(NamedTuple):
    x: Array
    order: Shape
    is_weighted: bool
    parts: list[tuple[slice, _Launch, Array]]
    """Chunks of rows, each with the statistics and the labels of its lines."""
    scale: Array = None
    joinable: tuple[Array, Array, int] | None = None
    """The labels, the weights and the ignored label, if the gradient may share the loss's pass over the scores."""


class _SavedByFormulas(NamedTuple):
    lines: spelled_out.Classified
    scale: Array = None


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
    in_vectors = not ((runtime.pointer(x) | runtime.pointer(other)) & 15 or prefers_few_forms())
    return _plan(x.shape, order, axis, x.dtype, label, in_vectors)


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
    if (
        scope.fusing is not None
        and x.size
        and order[-1] == 1
        and x.shape[1] <= _FEW_CLASSES
        and weights is None
        and not normalized
    ):
        return _by_formulas(x, t, ignore, divisor, dtype)
    loss, saved = _whole(x, order, t, weights, ignore, divisor, dtype, normalized)
    are_long_rows = x.size and x.shape[1] > _FEW_CLASSES and order[-1] == 1 and not normalized
    if are_long_rows and divisor is not None and scope.fusing is not None:
        scale = _scale_from_labels(t, ignore, divisor, saved.scale.dtype)
        saved = saved._replace(scale=scale, joinable=(t, weights, ignore))
    return loss, saved


def _by_formulas(x: Array, t: Array, ignore: int, divisor: int | None, dtype: Any) -> tuple[Array, _SavedByFormulas]:
    lookup, scale = Lookup(t, x.shape[1], _LABELS, ignore, False), None
    if (
        divisor == 0 and t.size <= _ONE_BLOCK_LIMIT // 8
    ):  # As formulas, the count would be fused with the loss, and wait.
        threads = min(max(ceil_power_of_two(t.size), 32), 1024)
        load("arrays/indices.cu").check_and_count(1, threads, lookup.argument, count := runtime.empty((), _INT64))
        scale = _share(count, dtype=accumulator(x.dtype))
    else:
        lookup.record_check(scope.fusing)
    # Always a copy, since t may be refilled before backward. If it is not, the compiler does without.
    labels = array_ops.rearranged(t, _INT64, None).reshape(len(x), 1, *x.shape[2:])
    losses, lines = spelled_out.cross_entropy_forward(x, labels, array_ops.is_counted(labels, ignore))
    if divisor is None:
        return array_ops.cast(losses.reshape(t.shape), dtype), _SavedByFormulas(lines)
    scale = _scale_from_labels(t, ignore, divisor, losses.dtype) if scale is None else scale
    total = array_ops.reduce(losses, "sum", tuple(range(x.ndim)))
    return array_ops.multiply(total, scale, dtype=dtype), _SavedByFormulas(lines, scale)


def _whole(
    x: Array, order: Shape, t: Array, weights: Array, ignore: int, divisor: int | None, dtype: Any, normalized: bool
) -> tuple[Array, _Saved]:
    launch = module, grid, block, geometry, _ = _launch(x, order, 1, x, t.dtype)
    lines, wide, is_weighted = geometry[0], accumulator(x.dtype), weights is not None
    if normalized:
        grid, block, geometry = blocks(lines), THREADS, (*geometry[:3], 1)
    # From the fifth on they hold integers' bits, which a formula's copy would not keep.
    rows = runtime.empty((5 + (t.itemsize > wide.itemsize) + is_weighted, lines), wide)
    fault = faults.mailbox(*_LABELS)
    if divisor is None:
        module.cross_entropy_rows(grid, block, x, t, weights, rows, normalized, ignore, fault, 0, None, None, *geometry)
        losses = array_ops.copy_into(runtime.empty(t.shape, dtype), rows[0].reshape(t.shape))
        return losses, _Saved(x, order, is_weighted, [(slice(None), launch, rows)])
    loss, scale = mean = runtime.empty((), wide), runtime.empty((), wide)
    if is_one_block := 0 < lines * geometry[3] <= 1024:
        grid, block = 1, max(ceil_power_of_two(lines * geometry[3]), 32)
    at_once = mean if is_one_block else (None, None)
    module.cross_entropy_rows(grid, block, x, t, weights, rows, normalized, ignore, fault, divisor, *at_once, *geometry)
    if not is_one_block:
        _write_mean(module, rows, divisor, *mean)
    return array_ops.cast(loss, dtype), _Saved(x, order, is_weighted, [(slice(None), launch, rows)], scale)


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
        ((_, launch, rows),) = _whole(x[chunk], (0, 1), t[chunk], weights, ignore, None, wide, is_log)[1].parts
        array_ops.copy_into(sums[:, chunk], rows[:2])
        parts.append((chunk, launch, rows))
    saved = _Saved(x, (0, 1), weights is not None, parts)
    if divisor is None:
        return array_ops.copy_into(runtime.empty(t.shape, dtype), sums[0]), saved
    _write_mean(launch.module, sums, divisor, loss := runtime.empty((), wide), scale := runtime.empty((), wide))
    return array_ops.cast(loss, dtype), saved._replace(scale=scale)


def cross_entropy_backward(saved: Any, gy: Array) -> Array:
    if type(saved) is _SavedByFormulas:
        lines, scale = saved
        g = array_ops.reshape(gy, lines.labels.shape) if scale is None else array_ops.multiply(scale, gy)
        return spelled_out.cross_entropy_backward(lines, g)
    x, order, is_weighted, parts, scale, joinable = saved
    gx, gy = empty(x, x.shape, x.dtype, order), array_ops.dense(array_ops.cast(gy, accumulator(x.dtype)))
    for chunk, (module, grid, block, geometry, _), rows in parts:
        scores, g, result = x, gy, gx
        if len(parts) > 1:
            scores, g, result = x[chunk], gy[chunk] if scale is None else gy, gx[chunk]
        module.cross_entropy_backward(grid, block, scores, rows, g, scale, result, is_weighted, *geometry)
        if scope.recorder is not None and x.size:  # A language model's scores are its largest array by far.
            scope.recorder.allow_overwriting(scores, result)
    if recorder := scope.fusing if joinable else None:
        t, weights, ignore = joinable
        threads, kept = _at_once_block(x.shape[1] // (width := parts[0][1].width))
        module = load(
            "layers/cross_entropy_at_once.cu", T=x.dtype, VEC=width, Label=t.dtype, THREADS=threads, KEPT=kept
        )
        arguments = x, t, weights, gy, scale, rows, gx, ignore, faults.mailbox(*_LABELS)
        module.cross_entropy_at_once(t.size, threads, *arguments, x.shape[1])
        recorder.allow_overwriting(x, gx)
        recorder.offer_as_joined(rows)
    return gx


def _at_once_block(vectors: int) -> tuple[int, int]:
    """The threads for a row, and the vectors that each keeps. The largest holds 52,224 scores in half precision."""
    return next((x for x in ((64, 4), (128, 4), (128, 8), (256, 8), (384, 8)) if math.prod(x) >= vectors), (384, 17))


@formula
def _share(count: Any) -> Any:
    return 1 / maximum(count, 1)


def _scale_from_labels(t: Array, ignore: int, divisor: int, dtype: numpy.dtype) -> Array:
    """That of `cross_entropy_mean`, without waiting for the scores."""
    if divisor:
        return array_ops.fill(runtime.empty((), dtype), 1 / divisor)
    counts = array_ops.is_counted(array_ops.cast(t, _INT64).reshape(-1), ignore)
    return _share(array_ops.reduce(counts, "sum", (0,)), dtype=dtype)
