"""Memory that no array stands for: scratch for one call, and what kernels leave for each other."""

import threading
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.recorder import scope

_MAX_KEPT = 32 << 20


class _Kept(threading.local):
    device = -1
    size = 0
    memory: Any = None


class _NoMemory:
    ptr = 0


_kept = _Kept()


def scratch(size: int) -> Any:
    """`size` bytes, at `.ptr`. Keep the result until the call that uses it has been queued, and ask for no other.

    A thread's eager calls on the default stream run in order, so they share one block. Others get one from the pool.
    """
    if not size:
        return _NoMemory
    if runtime.stream().ptr or scope.in_compiled_step or size > _MAX_KEPT:
        return runtime.allocate(size)
    kept = _kept
    if size > kept.size or kept.device != runtime.device_id():
        kept.memory, kept.size, kept.device = runtime.allocate(size), size, runtime.device_id()
    return kept.memory


class Cells:
    """Stands for an array where `runtime.pointer` is all that is asked of it."""

    __slots__ = ("data",)
    data: Any


def cells(count: int, dtype: numpy.dtype, is_scratch: bool = False) -> Any:
    """Room for `count` numbers that only kernels see. In an eager step it is no array, which takes thrice as long.

    `is_scratch` promises what `scratch` asks for.
    """
    if scope.in_compiled_step:
        return runtime.empty(count, dtype)
    room = Cells()
    room.data = (scratch if is_scratch else runtime.allocate)(count * dtype.itemsize)
    return room
