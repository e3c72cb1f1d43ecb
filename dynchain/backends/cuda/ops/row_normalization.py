"""Layer and RMS normalization over the last axis by generated kernels: one launch forward, and two backward."""

import functools
from typing import NamedTuple

import numpy

from dynchain.backends.array_ops import dense
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, Module, blocks, ceil_power_of_two, load, vector_width
from dynchain.backends.ir.recorder import scope
from dynchain.backends.specs import spelled_out
from dynchain.utils._dtypes import Array, accumulator

_RESIDENT_THREADS = 512  # On each multiprocessor, as the backward kernel's launch bounds promise.
_MAX_HELD = 24  # Cells to a thread. Backward keeps x, gy and two sums for each, in 128 registers.
_FOLD_SPAN = 8


class _Plan(NamedTuple):
    module: Module
    threads: int
    rows_to_a_block: int


@functools.lru_cache(1024)
def _plan(length: int, vector: int, dtype: numpy.dtype, parameter_dtype: numpy.dtype, centred: bool) -> _Plan:
    accesses, most = length // vector, min(_MAX_HELD // vector, 4)
    lanes = max(ceil_power_of_two(blocks(accesses, most)), min(ceil_power_of_two(accesses), 8))
    held = lanes <= _RESIDENT_THREADS
    lanes, items = (lanes, blocks(accesses, lanes)) if held else (_RESIDENT_THREADS, most)
    threads = max(lanes, THREADS)
    module = load(
        "layers/row_normalization.cu",
        T=dtype, P=parameter_dtype, CENTRED=centred,
        VEC=vector, THREADS=threads, LANES=lanes, ITEMS=items, HELD=held,
    )  # fmt: skip
    return _Plan(module, threads, threads // lanes)


def _dense(*arrays: Array) -> list[Array]:
    return [None if array is None else dense(array) for array in arrays]


def row_normalization_forward(x: Array, gamma: Array, beta: Array, eps: float, centred: bool) -> tuple[Array, Array]:
    """y, and the statistics that backward needs. gamma and beta may be None; they have x's dtype or its accumulator."""
    x, gamma, beta = arrays = _dense(x, gamma, beta)
    if scope.fusing is not None:
        return spelled_out.row_normalization_forward(x, gamma, beta, eps, centred)
    given, length = [array for array in arrays if array is not None], x.shape[-1]
    module, threads, rows_to_a_block = _plan(length, vector_width(length, *given), x.dtype, given[-1].dtype, centred)
    rows = x.size // length
    y, statistics = runtime.empty(x.shape, x.dtype), runtime.empty(2 * rows, accumulator(x.dtype))
    module.forward(blocks(rows, rows_to_a_block), threads, x, gamma, beta, y, statistics, rows, length, eps)
    return y, statistics


def row_normalization_backward(
    x: Array,
    gamma: Array,
    gy: Array,
    statistics: Array,
    centred: bool,
    parameter_dtype: numpy.dtype | None,
) -> tuple[Array, Array, Array]:
    """The gradients of x and, if `parameter_dtype` is given, of gamma and (if `centred`) beta."""
    x, gy, gamma = arrays = _dense(x, gy, gamma)
    if isinstance(statistics, tuple):  # Forward was recorded, even if this is not.
        return spelled_out.row_normalization_backward(x, gamma, gy, statistics, centred, parameter_dtype)
    given, length = [array for array in arrays if array is not None], x.shape[-1]
    dtype = (x if gamma is None else gamma).dtype if parameter_dtype is None else parameter_dtype
    module, threads, rows_to_a_block = _plan(length, vector_width(length, *given), x.dtype, dtype, centred)
    rows, kinds = x.size // length, 1 + centred
    parts = min(blocks(rows, rows_to_a_block), runtime.multiprocessors() * _RESIDENT_THREADS // threads)
    gx = runtime.empty(x.shape, x.dtype)
    partials = None if parameter_dtype is None else runtime.empty(parts * kinds * length, statistics.dtype)
    module.backward(parts, threads, x, gy, gamma, statistics, gx, partials, rows, length)
    if partials is None:
        return gx, None, None
    ggamma, gbeta = runtime.empty(length, dtype), runtime.empty(length, dtype) if centred else None
    span = max(threads // ceil_power_of_two(blocks(parts, 8)), _FOLD_SPAN)
    fold = load("layers/row_normalization_fold.cu", A=partials.dtype, P=dtype, THREADS=threads).fold
    fold((blocks(length, span), kinds), threads, partials, ggamma, gbeta, length, parts, span)
    return gx, ggamma, gbeta
