"""Passes along one axis on a GPU, in a fixed order."""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops.selection import count_up
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.utils._dtypes import Array, float64

_CHUNK, _ROW_THREADS = 32, 64  # As in scan.cu.
_INT32 = numpy.dtype("int32")


def recurrence(a: Array | None, b: Array | None, axis: int, reverse: bool) -> Array:
    a, b = (None if x is None else array_ops.dense(x) for x in (a, b))
    given: Array = b if a is None else a
    outer, length, inner = math.prod(given.shape[:axis]), given.shape[axis], math.prod(given.shape[axis + 1 :])
    y = runtime.empty(given.shape, given.dtype)
    if y.size == 0:
        return y
    # With enough scans to fill the card, each is one thread's work.
    chunk = length if inner >= 32 and outer * inner >= 512 * runtime.multiprocessors() else _CHUNK
    chunks = blocks(length, chunk)
    module, grid = load("arrays/scan.cu", T=given.dtype), blocks(outer * chunks * inner)
    geometry = outer, length, inner, chunk, reverse
    carried = None
    if chunks > 1:
        totals = [None if x is None else runtime.empty((outer, chunks, inner), float64) for x in (a, b)]
        module.summarize_chunks(grid, THREADS, a, b, *totals, *geometry)
        carried = recurrence(totals[0], totals[1], 1, False)
    if inner == 1 and length > 4:
        module.scan_rows(blocks(outer * chunks, _ROW_THREADS), _ROW_THREADS, a, b, carried, y, *geometry)
    else:
        module.scan_chunks(grid, THREADS, a, b, carried, y, *geometry)
    return y


@formula
def _position_if_extreme(x: Any, extreme: Any, position: Any) -> Any:
    return where(equal(x, extreme) | ~equal(x, x), position, 0)


def first_extreme(x: Array, kind: str, axis: int) -> Array:
    length = x.shape[axis]
    # Counted from the end, positions are negative, and so win against the 0 of the other cells.
    positions = count_up(-length, 0, _INT32).reshape(length, *[1] * (x.ndim - axis - 1))
    marked = _position_if_extreme(x, array_ops.reduce(x, kind, (axis,), keepdims=True), positions, dtype=_INT32)
    return array_ops.add(array_ops.reduce(marked, "min", (axis,)), length)
