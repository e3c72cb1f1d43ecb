"""Reductions on a GPU, in a fixed order of additions, so that they are repeatable."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    HOST_BOUND_BYTES,
    THREADS,
    Kernel,
    blocks,
    ceil_power_of_two,
    is_eager,
    load,
    prefers_few_forms,
)
from dynchain.backends.cuda.runtime.workspace import cells
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import dense_order, inverse
from dynchain.utils._dtypes import Array, Shape, accumulator, is_floating

STRUCTS = {"sum": "Sum", "prod": "Product", "max": "Max", "min": "Min"}
# Below this many accesses to a thread, a second launch costs more than splitting the axis gains.
_MIN_ACCESSES = 16
_RESIDENT_BLOCKS = 3  # On each multiprocessor. The parts fill one wave, as a second would be mostly idle.
NARROW, MAX_NARROW_ACCESSES = 2, 128
"""A tile of two vectors, one sector of memory, may take a whole column in up to so many accesses to a thread. That
costs the card less than a second launch costs a host that it is waiting for."""


class _Pass(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    args: tuple
    size: int
    dtype: numpy.dtype


def reduce(
    x: Array, kind: str, axes: Shape, dtype: numpy.dtype, scale: float, out: Array = None, shape: Shape | None = None
) -> Array:
    """Reduce a dense, non-empty array over `axes`, which are dropped. A result of one axis may be given as `out`.

    `shape` is the result's, if that is to have further axes of length 1.
    """
    pointer = runtime.pointer
    aligned = None if prefers_few_forms() else not pointer(x) & 15
    passes, stored_shape, restore = _plan(x.shape, x.strides, x.dtype, aligned, kind, axes, dtype, is_eager())
    if scope.fusing is not None:
        y = runtime.empty(stored_shape, dtype) if out is None else out
        y = y.transpose(restore) if restore else y
        scope.fusing.reduce(kind, x, axes, y, scale)
        return y if shape is None else y.reshape(shape)
    if shape is not None and not restore:
        stored_shape, shape = shape, None
    for each in passes:
        kernel, grid, args, size, target = each
        if last := each is passes[-1]:
            y = runtime.empty(stored_shape, target) if out is None else out
        else:
            y = cells(size, target, each is passes[0])
        if scope.recorder is None:
            kernel.launch(*grid, THREADS, (pointer(x), pointer(y), *args, scale if last else 1))
        else:
            kernel(grid, THREADS, x, y, *args, scale if last else 1)
        x = y
    x = x.transpose(restore) if restore else x
    return x if shape is None else x.reshape(shape)


@functools.lru_cache(4096)
def _plan(
    shape: Shape, strides: Shape, source: numpy.dtype, aligned: Any, kind: str, axes: Shape, dtype: Any, is_eager: bool
) -> tuple[list[_Pass], Shape, Shape]:
    """`aligned` is None if no pass is to move vectors."""
    order = dense_order(shape, strides, source.itemsize)
    assert order is not None
    kept = [axis for axis in order if axis not in axes]
    # Neighbouring axes that are both reduced, or both kept, act as one.
    sizes: list[int] = []
    reduced: list[bool] = []
    for axis in (axis for axis in order if shape[axis] > 1):
        if reduced and reduced[-1] == (axis in axes):
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            reduced.append(axis in axes)
    if not any(reduced):
        sizes, reduced = [1, math.prod(sizes)], [True, False]

    combined = combined_in(source, dtype)
    passes: list[_Pass] = []
    while any(reduced):
        at = max(i for i, flag in enumerate(reduced) if flag)
        outer, inner = math.prod(sizes[:at]), math.prod(sizes[at + 1 :])
        width = 16 // source.itemsize
        if not aligned or (sizes[at] if inner == 1 else inner) % width:
            width = 1
        waits_for_host = is_eager and math.prod(sizes) * source.itemsize <= HOST_BOUND_BYTES
        name, grid, args = _shape_pass(outer, sizes[at], inner, width, waits_for_host)
        sizes[at], reduced[at] = grid[1], grid[1] > 1
        target = combined if any(reduced) else dtype
        module = load("arrays/reduce.cu", T=source, Out=target, A=combined, Op=STRUCTS[kind], VEC=width)
        passes.append(_Pass(getattr(module, name), grid, (*args, identity(kind, combined)), math.prod(sizes), target))
        source, aligned = target, None if aligned is None else True
    ranks = tuple(sorted(kept).index(axis) for axis in kept)
    return passes, tuple(shape[axis] for axis in kept), inverse(ranks)


def combined_in(source: numpy.dtype, result: numpy.dtype) -> numpy.dtype:
    combined = accumulator(result if is_floating(result) else source)
    return combined if is_floating(combined) else numpy.dtype("int64")


def _shape_pass(
    outer: int, length: int, inner: int, width: int, waits_for_host: bool
) -> tuple[str, tuple[int, int], tuple[int, ...]]:
    if inner == 1:
        lanes = min(ceil_power_of_two(blocks(length // width, 8)), THREADS)
        name, args, grid = "reduce_rows", (outer, length, lanes), blocks(outer, THREADS // lanes)
        accesses = length // (lanes * width)
    else:
        # A short axis needs few threads along it; a long one wants narrow tiles, for more blocks.
        columns = min(ceil_power_of_two(inner // width), max(THREADS // ceil_power_of_two(blocks(length, 4)), 16))
        tiles = blocks(inner // width, columns)
        name, args, grid = "reduce_columns", (length, inner, columns, tiles), outer * tiles  # type: ignore[assignment]
        accesses = length // (THREADS // columns)
    parts = min(_RESIDENT_BLOCKS * runtime.multiprocessors() // grid, accesses // _MIN_ACCESSES)
    if waits_for_host and parts > 1 and inner > 1 and width > 1 and length <= MAX_NARROW_ACCESSES * THREADS // NARROW:
        tiles = blocks(inner // width, NARROW)
        return name, (outer * tiles, 1), (length, inner, NARROW, tiles)
    return name, (grid, max(parts, 1)), args


def identity(kind: str, dtype: numpy.dtype) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    lowest, highest = (-math.inf, math.inf) if is_floating(dtype) else (-(2**63), 2**63 - 1)
    return lowest if kind == "max" else highest
