"""Reading and adding at indices on a GPU. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    Module,
    addressing,
    blocks,
    by_value,
    ceil_power_of_two,
    load,
    prefers_few_forms,
    vector_width,
)
from dynchain.backends.faults import mailbox
from dynchain.backends.ir.program import NOTHING_IGNORED, Gather, Launcher, Scatter
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape, accumulator, float32, float64, is_floating, is_half

Names = tuple[str, str]

_INT64 = numpy.dtype("int64")
_CHUNK = 64
_WORDS_IN_AN_ARGUMENT = 480
_MOST_CONSTANT_LAUNCHES = 16
MOST_SLICE_AXES = 8


class Lookup:
    """The kernels' `Lookup`. It keeps a converted copy of the indices alive until they are launched."""

    def __init__(self, indices: Array, limit: int, names: Names, ignore: int | None, wrap: bool) -> None:
        is_native = indices.dtype.kind == "i" and indices.itemsize >= 4
        self.indices = indices = array_ops.dense(indices if is_native else array_ops.cast(indices, _INT64))
        ignored = NOTHING_IGNORED if ignore is None else ignore
        fields = runtime.pointer(indices), mailbox(*names), indices.itemsize, indices.size, limit, ignored, wrap
        self.argument = addressing(by_value(fields), [indices])
        self._rules = limit, ignored, wrap

    def record_check(self, recorder: Any) -> None:
        """A launch of its own, which nothing but an update waits for. What uses the indices can then be fused."""
        load("arrays/indices.cu").check_indices(blocks(self.indices.size), THREADS, self.argument)
        recorder.amend(only_checks=self._rules)

    def record(self, recorder: Any, kind: type, table: Array, listed: Array) -> None:
        self.record_check(recorder)
        recorder.indexed(kind, table, self.indices.reshape(-1), listed, *self._rules[1:])


def _spread(rows: int, accesses: int, per_thread: int = 4) -> tuple[tuple[int, int], int]:
    """The grid for `rows` rows, and how many threads of a block share one."""
    lanes = min(ceil_power_of_two(accesses), max(ceil_power_of_two(blocks(accesses, per_thread)), 32), THREADS)
    return (blocks(rows, THREADS // lanes), min(blocks(max(accesses, 1), lanes * per_thread), 65535)), lanes


def kernels(source: numpy.dtype, result: numpy.dtype, vector: int) -> Module:
    return load("arrays/scatter.cu", T=source, Out=result, VEC=vector, CHUNK=_CHUNK)


def _vector_width(length: int, *arrays: Array) -> int:
    return 1 if prefers_few_forms() else vector_width(length, *arrays)


def take(x: Array, indices: Array, axis: int, names: Names, ignore: int | None, wrap: bool) -> Array:
    x, before, after = array_ops.dense(x), x.shape[:axis], x.shape[axis + 1 :]
    y = runtime.empty(before + indices.shape + after, x.dtype)
    rows, width = math.prod(before) * indices.size, math.prod(after)
    lookup, vec = Lookup(indices, x.shape[axis], names, ignore, wrap), _vector_width(width, x, y)
    if scope.fusing is not None and x.size and y.size:
        lookup.record(scope.fusing, Gather, x.reshape(-1, x.shape[axis], width), y.reshape(-1, indices.size, width))
        return y
    grid, lanes = _spread(rows, width // vec)
    kernels(x.dtype, x.dtype, vec).take_rows(grid, THREADS, x, y, lookup.argument, rows, width, lanes)
    return y


def add(
    rows: Array, indices: Array, limit: int, dtype: numpy.dtype, names: Names, ignore: int | None, wrap: bool
) -> Array:
    outer, count, width = rows.shape
    if (
        scope.fusing is not None
        and rows.size
        and limit
        and is_floating(dtype)
        and (limit <= 2 * count or not is_half(dtype) or scope.fusing.has_lines(indices))
    ):
        y = array_ops.zeros(rows, (outer, limit, width), accumulator(dtype))
        Lookup(indices, limit, names, ignore, wrap).record(scope.fusing, Scatter, y, rows)
        return array_ops.cast(y, dtype)
    y = array_ops.zeros(rows, (outer, limit, width), dtype)
    if not rows.size:
        return y
    lookup, vec = Lookup(indices, limit, names, ignore, wrap), _vector_width(width, rows, y)
    vec = vec if vec * dtype.itemsize <= 32 else 1
    module = kernels(rows.dtype, dtype, vec)
    # A half-precision result would need a float32 copy for atomics to add into, which costs more than sorting.
    if dtype in (float32, float64) and not config.cudnn_deterministic:
        grid, lanes = _spread(outer * count, width, 8)
        module.add_rows_atomically(grid, THREADS, rows, y, lookup.argument, outer * count, width, lanes)
        return y
    keys = _sorted_keys(lookup, count)
    chunks = (count - 1) // _CHUNK
    partial = runtime.empty((outer, chunks, width), accumulator(rows.dtype))
    grid, lanes = _spread(outer * chunks, width // vec, 1)
    module.sum_chunks(grid, THREADS, rows, keys, partial, lookup.argument, outer, width, lanes)
    grid, lanes = _spread(outer * count, width // vec, 1)
    module.sum_runs(grid, THREADS, rows, keys, partial, y, lookup.argument, outer, width, lanes)
    return y


def _sorted_keys(lookup: Lookup, count: int) -> Array:
    """`row * count + position` for each index, ascending."""
    module = load("arrays/indices.cu")
    keys, spare = runtime.empty(count, _INT64), runtime.empty(count, _INT64)
    module.make_keys(blocks(count), THREADS, lookup.argument, keys)
    run, fan = 1, 256
    while run < count:
        module.merge_runs(blocks(count), THREADS, keys, spare, count, run, fan)
        keys, spare, run, fan = spare, keys, run * fan, 8
    return keys


def flat_indices(indices: Sequence[Array], lengths: Shape, names: Names) -> Array:
    shape = numpy.broadcast_shapes(*[index.shape for index in indices if index is not None])
    flat = runtime.empty(shape, _INT64)
    so_far = None
    for index, length in zip(indices, lengths):
        if index is not None:
            index = index if index.shape == shape else runtime.xp.broadcast_to(index, shape)
            lookup = Lookup(index, length, names, None, True)
            load("arrays/indices.cu").append_index(
                blocks(flat.size), THREADS, lookup.argument, so_far, indices[0] is None, flat
            )
            so_far = flat
    if scope.fusing is not None and flat.size and indices[0] is None and len(indices) == 2:
        scope.fusing.amend(lines=(flat.size, lengths[1], 1))
    return flat


def copy_slice(whole: Array, strides: Shape, first: Array, dense: Array, writes: bool) -> None:
    """Between `dense` and the slice of `whole` that has its shape, and starts at the element that `first` holds."""
    module = load("arrays/moving_slice.cu", T=numpy.dtype(f"u{whole.itemsize}"), AXES=MOST_SLICE_AXES)
    steps = [step // whole.itemsize for step in strides]
    layout = by_value([dense.ndim]) + by_value(dense.shape, MOST_SLICE_AXES) + by_value(steps, MOST_SLICE_AXES)
    kernel = module.write_slice if writes else module.read_slice
    kernel(blocks(dense.size), THREADS, whole, dense, first, dense.size, addressing(layout))


def constant(values: numpy.ndarray) -> Array:
    """Few values, and all of a recorded step's, travel as kernel arguments: a graph cannot hold a host copy."""
    step = 8 * _WORDS_IN_AN_ARGUMENT
    if values.nbytes > step * _MOST_CONSTANT_LAUNCHES and not scope.prepares_a_graph:
        return runtime.xp.asarray(values.copy())  # CuPy would read a pinned original only later.
    y, content = runtime.empty(values.shape, values.dtype), values.tobytes()

    def write(address: int) -> None:
        for start in range(0, len(content), step):
            part = content[start : start + step]
            argument = addressing(part.ljust(step, b"\0"))
            load("arrays/indices.cu").write_bytes(blocks(len(part)), THREADS, address + start, len(part), argument)

    if scope.recorder is not None and content:
        scope.recorder.call("write_bytes", lambda views: Launcher(write), [], [y], constant=content)
    else:
        write(runtime.pointer(y))
    return y
