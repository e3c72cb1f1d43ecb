"""Sorting, and positions along an axis, on a GPU. Nothing here waits for the device."""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, by_value, ceil_power_of_two, load
from dynchain.backends.faults import mailbox
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import where
from dynchain.backends.layout import dense_strides
from dynchain.utils._dtypes import Array, Shape

_INT32, _INT64 = numpy.dtype("int32"), numpy.dtype("int64")
_TILE = 1024  # As in sort.cu.
_RUNS_MERGED = 8
_AXES_FIELDS = 129


def _key_type(x: Array) -> numpy.dtype:
    return numpy.dtype(f"u{max(x.itemsize, 4)}")


@formula
def _counted(position: Any, start: Any) -> Any:
    return position + start


def count_up(start: int, stop: int, dtype: numpy.dtype) -> Array:
    y = runtime.empty((stop - start,), dtype)
    if recorder := scope.fusing:
        recorder.map(_counted, (recorder.positions(y), start), (y,))
    else:
        load("arrays/positions.cu", I=dtype).count_up(blocks(y.size), THREADS, y, y.size, start)
    return y


def sorted_positions(x: Array, count: int, descending: bool) -> Array:
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    positions = runtime.empty((*x.shape[:-1], count), _INT32)
    if not positions.size:
        return positions
    key = _key_type(x)
    run = min(ceil_power_of_two(length), _TILE)
    is_few = run >= 128 and count * 12 <= run
    module = load("arrays/sort.cu", T=x.dtype, Key=key, CELLS=run // 32 if is_few else 1)

    def outcome(group: int) -> tuple[tuple[Any, Any], int, int]:
        """Where sorting groups of that size writes, and how many cells of each group and of each row it keeps."""
        keep = min(count, group)
        kept = length // group * keep + min(length % group, keep)
        return (None, positions) if group >= length else (runtime.empty((rows, kept, 2), key), None), keep, kept

    targets, keep, kept = outcome(run)
    kernel, runs_in_a_block = (module.select_from_runs, THREADS // 32) if is_few else (module.sort_runs, _TILE // run)
    grid = blocks(rows * blocks(length, run), runs_in_a_block)
    kernel(grid, THREADS, array_ops.dense(x), *targets, rows, length, run, keep, kept, descending)
    while (entries := targets[0]) is not None:
        run, length = keep, kept
        group = run * _RUNS_MERGED
        targets, keep, kept = outcome(group)
        module.merge_runs(blocks(rows * length), THREADS, entries, *targets, rows, length, run, group, keep, kept)
    return positions


def flatten_along(indices: Array, shape: Shape, axis: int, operation: str) -> Array:
    flat = runtime.empty(indices.shape, _INT64)
    steps = dense_strides(shape, tuple(range(len(shape))))
    axes = [(n, 0 if i == axis or shape[i] == 1 else steps[i]) for i, n in enumerate(indices.shape) if n > 1]
    layout = by_value([len(axes), *[field for pair in reversed(axes) for field in pair]], _AXES_FIELDS)
    fault = mailbox(operation, "index")
    load("arrays/positions.cu", I=indices.dtype).flatten_along(
        blocks(flat.size), THREADS, array_ops.dense(indices), flat, flat.size, shape[axis], steps[axis], fault, layout
    )
    if scope.fusing is not None and flat.size and indices.shape == (*shape[:axis], 1, *shape[axis + 1 :]):
        scope.fusing.amend(lines=(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return flat


@formula
def _unmarked(mark: Any) -> Any:
    return where(mark < 0, mark, mark - 1)


def last_naming(flat: Array, size: int) -> Array:
    marks = array_ops.zeros(flat, (size,), _INT64)
    if size:
        load("arrays/positions.cu", I=_INT64).mark_last(blocks(flat.size), THREADS, flat, marks, flat.size)
    return _unmarked(marks)


def segment_max(x: Array, ids: Array, count: int, operation: str) -> Array:
    shape, key = (count, *x.shape[ids.ndim :]), _key_type(x)
    keys, y = array_ops.zeros(x, shape, key), runtime.empty(shape, x.dtype)
    module = load("arrays/segment_max.cu", T=x.dtype, Key=key, I=ids.dtype)
    x, ids, fault = array_ops.dense(x), array_ops.dense(ids), mailbox(operation, "index")
    module.raise_keys(blocks(x.size), THREADS, x, ids, keys, x.size, math.prod(shape[1:]), count, fault)
    module.read_keys(blocks(y.size), THREADS, keys, y, y.size)
    return y
