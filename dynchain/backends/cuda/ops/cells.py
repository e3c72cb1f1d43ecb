"""Memory that only kernels see. An eager step makes no array of it, as that costs the host three times as much."""

from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.ir.recorder import scope


class Cells:
    """Stands for an array where `runtime.pointer` is all that is asked of it."""

    __slots__ = ("data",)
    data: Any


def cells(count: int, dtype: numpy.dtype, is_scratch: bool = False) -> Any:
    """Room for `count` numbers. `is_scratch` promises what `workspace.scratch` asks for."""
    if scope.in_compiled_step:
        return runtime.empty(count, dtype)
    room = Cells()
    room.data = (scratch if is_scratch else runtime.allocate)(count * dtype.itemsize)
    return room
