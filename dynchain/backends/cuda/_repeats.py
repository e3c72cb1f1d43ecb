"""Replays a piece of eager GPU work once it recurs on the very same memory.

A training loop tends to get the same addresses from the pool at each step. Launching a graph costs the host a fraction
of what a few calls into cuBLASLt do, or one into cuDNN's recurrent networks.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynchain.backends.cuda import _tuning, _workspace
from dynchain.backends.cuda._runtime import runtime
from dynchain.configuration import config
from dynchain.utils._dtypes import Array

_MAX_GRAPHS, _MAX_SIGHTED, _MAX_TEMPORARY_BYTES = 1024, 8192, 256 << 10
_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID


class _Replay(NamedTuple):
    launch: _tuning.Launch
    buffers: list[int]
    kept: Any


class _Seen(threading.local):
    def __init__(self) -> None:
        self.graphs: dict[tuple, _Replay | None] = {}
        self.sightings: dict[tuple, int] = {}
        self.patience = 8  # A capture costs about what so many replays save.
        self.answer = ctypes.c_uint64()


_seen = _Seen()


def run(key: tuple, addresses: Sequence[int], work: Callable[..., Any], *arguments: Any) -> None:
    """`work(*arguments)`, which queues GPU work on the memory at `addresses`. `key` tells all that it depends on."""
    # Graphs share the thread's workspace, which is only sound on the default stream. A compiled step has its own.
    if not (runtime.stream() or _tuning.scope.in_compiled_step):
        graphs = _seen.graphs
        replay: Any = graphs.get(key, False)
        if replay is False and _has_recurred(key):
            replay = graphs[key] = _capture(lambda: work(*arguments), addresses)
        if replay:
            if replay.buffers == _buffers(addresses):
                replay.launch()
                return
            del graphs[key]
    work(*arguments)


def on_arrays(work: Callable[..., Any], *arrays: Array) -> None:
    """`run` for work that depends on nothing but these arrays' descriptions, and the settings of matrix products."""
    key, addresses = [work, config.allow_tf32, config.autotune, config.cudnn_deterministic], []
    for array in arrays:
        if array is None:
            key.append(None)
        else:
            addresses.append(address := runtime.pointer(array))
            key += address, array.shape, array.strides, array.dtype
    run(tuple(key), addresses, work, *arrays)


def _has_recurred(key: tuple) -> bool:
    seen = _seen
    if len(seen.sightings) >= _MAX_SIGHTED:
        seen.sightings.clear()
    if (count := seen.sightings.pop(key, 0) + 1) < seen.patience:
        seen.sightings[key] = count
        return False
    if len(seen.graphs) >= _MAX_GRAPHS:  # Addresses recur for a while and then move on, so capturing seldom pays.
        seen.graphs.clear()
        seen.patience *= 4
    return True


@functools.cache
def _pointer_attribute() -> Any:
    query = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuPointerGetAttribute
    query.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64
    return query


def _buffers(addresses: Sequence[int]) -> list[int]:
    """The driver's number for each address's allocation, or 0.

    A graph's copies and fills are bound to allocations, and one that was freed can come back at the same address.
    """
    query, answer = _pointer_attribute(), _seen.answer
    target = ctypes.addressof(answer)
    return [0 if query(target, _BUFFER_ID, address) else answer.value for address in addresses]


def _capture(work: Callable[[], Any], addresses: Sequence[int]) -> _Replay | None:
    cuda, temporaries = runtime.xp.cuda, list[Any]()
    allocate = cuda.get_allocator()

    def keeping(size: int) -> Any:
        if size + sum(memory.mem.size for memory in temporaries) > _MAX_TEMPORARY_BYTES:
            raise MemoryError
        temporaries.append(allocate(size))
        return temporaries[-1]

    try:
        if 0 in (buffers := _buffers(addresses)):
            return None
        with _workspace.shared_with_a_graph() as workspace, cuda.using_allocator(keeping):
            return _Replay(_tuning.captured(work), buffers, (workspace, temporaries))
    except (MemoryError, OSError, RuntimeError):
        return None
