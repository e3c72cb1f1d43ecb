"""Large host arrays whose memory is used again.

The C library hands a step's freed arrays back to the system, and the next step then faults every page in anew.
"""

import functools
import math
import weakref
from typing import Any

import numpy

FEWEST_POOLED = 1 << 15
"""Elements of an array that is served here."""
_LARGEST, _KEPT = 32 << 20, 64 << 20
"""Bytes: of such an array, and of all the idle buffers together."""
_CACHE_LINE = 64

# Arrays die in any thread, and in the midst of any code. So there is no lock, and only a `pop` claims a buffer.
_idle: dict[int, numpy.ndarray] = {}
_lent: dict[int, tuple[Any, numpy.ndarray]] = {}
_spare = [_KEPT]
"""Bytes that may come back before the idle buffers have to be counted again."""


def _take_back(reference: Any, lent: Any = _lent, idle: Any = _idle, spare: Any = _spare, room: int = _KEPT) -> None:
    _, buffer = lent.pop(id(reference))
    idle[id(buffer)] = buffer
    spare[0] -= len(buffer)
    if spare[0] < 0:
        for key, kept in reversed(idle.copy().items()):
            if len(kept) > room:
                idle.pop(key, None)
            else:
                room -= len(kept)
        spare[0] = room


def aligned_bytes(size: int) -> numpy.ndarray:
    """Loads and stores that straddle cache lines are slower, and NumPy aligns to less than one."""
    raw = numpy.empty(size + _CACHE_LINE, numpy.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE :][:size]


def _buffer(size: int) -> numpy.ndarray:
    for key, buffer in reversed(_idle.copy().items()):  # The latest is the likeliest to be in the cache.
        if size <= len(buffer) <= 2 * size and _idle.pop(key, None) is not None:
            return buffer
    return aligned_bytes(size)


def host_empty(shape: tuple[int, ...], dtype: Any) -> numpy.ndarray:
    """`numpy.empty`, in memory that an earlier array may have given back."""
    if (count := math.prod(shape)) < FEWEST_POOLED:
        return numpy.empty(shape, dtype)
    dtype = numpy.dtype(dtype)
    if dtype.hasobject or count * dtype.itemsize > _LARGEST:
        return numpy.empty(shape, dtype)
    buffer = _buffer(count * dtype.itemsize)
    flat = numpy.frombuffer(buffer.data, dtype, count)  # Every view keeps this alive, and not the buffer directly.
    reference = weakref.ref(flat, _take_back)
    _lent[id(reference)] = reference, buffer
    return flat.reshape(shape)


@functools.cache
def touch_blas_buffers() -> None:
    """OpenBLAS prefetches beyond the operands that it has packed, and each prefetch from a page that has never been
    touched walks the page tables. Until some product has used those pages, smaller ones take up to four times as long.
    """
    numpy.ones((256, 640), numpy.float32) @ numpy.ones((640, 640), numpy.float32)


def _suits_the_pool(x: Any) -> bool:
    return type(x) is numpy.ndarray and x.size >= FEWEST_POOLED and x.flags.c_contiguous


def call_ufunc(ufunc: numpy.ufunc, a: Any, b: Any) -> Any:
    """`ufunc(a, b)` for arithmetic, with the result in a `host_empty` array if it is like a large `a`."""
    if _suits_the_pool(a) and numpy.result_type(a, b) == a.dtype and numpy.broadcast(a, b).shape == a.shape:
        return ufunc(a, b, out=host_empty(a.shape, a.dtype))
    return ufunc(a, b)


def pooled_like(x: numpy.ndarray) -> numpy.ndarray | None:
    """A ufunc's `out` for a result like `x`: a `host_empty` array if that is large and in C order, or else None."""
    return host_empty(x.shape, x.dtype) if _suits_the_pool(x) else None
