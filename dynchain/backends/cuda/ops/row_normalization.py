"""Layer and RMS normalization over the last axis by generated kernels: one launch forward, and two backward."""

import functools
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import dense
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, Kernel, Module, blocks, ceil_power_of_two, load
from dynchain.backends.cuda.runtime.workspace import cells
from dynchain.backends.ir.recorder import scope
from dynchain.backends.specs import spelled_out
from dynchain.utils._dtypes import Array, accumulator

_RESIDENT_THREADS = 512  # On each multiprocessor, as the backward kernel's launch bounds promise.
_MAX_HELD = 24  # Cells to a thread. Backward keeps x, gy and two sums for each, in 128 registers.
_FOLD_SPAN = 8


class _Plan(NamedTuple):
    module: Module
    threads: int
    sets: int
    """Of as many rows as a block takes at once."""
    parts: int
    """The blocks of backward, which each sum their share of the parameters' gradients."""
    fold: Kernel
    span: int


@functools.lru_cache(1024)
def _plan(
    rows: int, length: int, aligned: bool, dtype: numpy.dtype, parameter_dtype: numpy.dtype, centred: bool, device: int
) -> _Plan:
    vector = 16 // dtype.itemsize if aligned and not length * dtype.itemsize % 16 else 1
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
    sets = blocks(rows, threads // lanes)
    parts = min(sets, runtime.multiprocessors() * _RESIDENT_THREADS // threads)
    fold = load("layers/row_normalization_fold.cu", A=accumulator(dtype), P=parameter_dtype, THREADS=threads).fold
    return _Plan(module, threads, sets, parts, fold, max(threads // ceil_power_of_two(blocks(parts, 8)), _FOLD_SPAN))


def _dense(*arrays: Array) -> tuple[list[Array], bool]:
    """The arrays in C order, any None staying, and whether they are all aligned."""
    found, addresses = [], 0
    for array in arrays:
        if array is not None:
            array = array if runtime.is_contiguous(array) else dense(array)
            addresses |= runtime.pointer(array)
        found.append(array)
    return found, not addresses & 15


def row_normalization_forward(x: Array, gamma: Array, beta: Array, eps: float, centred: bool) -> tuple[Array, Any]:
    """y, and the statistics that backward needs. gamma and beta may be None; they have x's dtype or its accumulator."""
    (x, gamma, beta), aligned = _dense(x, gamma, beta)
    if scope.fusing is not None:
        return spelled_out.row_normalization_forward(x, gamma, beta, eps, centred)
    shape, dtype, parameter = x.shape, x.dtype, gamma if beta is None else beta
    rows, length, parameter_dtype = x.size // shape[-1], shape[-1], dtype if parameter is None else parameter.dtype
    plan = _plan(rows, length, aligned, dtype, parameter_dtype, centred, runtime.device_id())
    y, statistics = runtime.empty(shape, dtype), cells((4 if centred else 2) * rows, accumulator(dtype))
    plan.module.forward(plan.sets, plan.threads, x, gamma, beta, y, statistics, rows, length, eps)
    return y, statistics


def row_normalization_backward(
    x: Array, gamma: Array, gy: Array, statistics: Any, centred: bool, parameter_dtype: Any
) -> tuple[Array, Array, Array]:
    """The gradients of x, and with `parameter_dtype` those of gamma and (if `centred`) beta."""
    (x, gy, gamma), aligned = _dense(x, gy, gamma)
    if isinstance(statistics, tuple):  # Forward was recorded, even if this is not.
        return spelled_out.row_normalization_backward(x, gamma, gy, statistics, centred, parameter_dtype)
    shape, dtype = x.shape, (x if gamma is None else gamma).dtype if parameter_dtype is None else parameter_dtype
    rows, length, kinds = x.size // shape[-1], shape[-1], 1 + centred
    module, threads, _, parts, fold, span = _plan(rows, length, aligned, x.dtype, dtype, centred, runtime.device_id())
    gx = runtime.empty(shape, x.dtype)
    partials = None if parameter_dtype is None else cells(parts * kinds * length, accumulator(x.dtype), True)
    module.backward(parts, threads, x, gy, gamma, statistics, gx, partials, rows, length)
    if partials is None:
        return gx, None, None
    ggamma, gbeta = runtime.empty(length, dtype), runtime.empty(length, dtype) if centred else None
    fold((blocks(length, span), kinds), threads, partials, ggamma, gbeta, length, parts, span)
    return gx, ggamma, gbeta
