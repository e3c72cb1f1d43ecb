"""Replays a piece of eager GPU work once it recurs with the very same addresses.

A training loop gets the same addresses from the memory pool at each step. Launching a graph costs the host a fraction
of what a call into cuDNN or cuBLASLt does, and a recurrent network's call launches hundreds of kernels.
"""

import threading
from collections.abc import Callable
from typing import Any

from dynchain.backends.cuda import _tuning, _workspace
from dynchain.backends.cuda._runtime import runtime
from dynchain.configuration import config
from dynchain.utils._dtypes import Array

_MAX_GRAPHS, _MAX_SIGHTED, _MAX_TEMPORARY_BYTES = 1024, 8192, 256 << 10


class _Seen(threading.local):
    def __init__(self) -> None:
        self.graphs: dict[tuple, tuple[Any, ...]] = {}
        """A launch, or None for work that cannot be replayed; and what the graph needs alive."""
        self.sightings: dict[tuple, int] = {}
        self.patience = 3


_seen = _Seen()


def run(key: tuple, work: Callable[..., Any], *arguments: Any) -> None:
    """`work(*arguments)`, which queues GPU work and does nothing else. `key` must tell all that the work depends on."""
    # Graphs share the thread's workspace, which is only sound on the default stream. A compiled step has its own.
    if not (runtime.stream() or _tuning.scope.in_compiled_step):
        launch = (_seen.graphs.get(key) or _sight(key, work, arguments))[0]
        if launch is not None:
            launch()
            return
    work(*arguments)


def on_arrays(work: Callable[..., Any], *arrays: Array) -> None:
    """`run` for work that depends on nothing but these arrays' descriptions, and the settings of matrix products."""
    key = [work, config.allow_tf32, config.autotune, config.cudnn_deterministic]
    for array in arrays:
        key.append(array if array is None else (runtime.pointer(array), array.shape, array.strides, array.dtype))
    run(tuple(key), work, *arrays)


def _sight(key: tuple, work: Callable[..., Any], arguments: tuple) -> tuple[Any, ...]:
    seen = _seen
    if len(seen.sightings) >= _MAX_SIGHTED:
        seen.sightings.clear()
    seen.sightings[key] = count = seen.sightings.get(key, 0) + 1
    if count < seen.patience:
        return (None,)
    if len(seen.graphs) >= _MAX_GRAPHS:  # Addresses recur for a while and then move on, so capturing seldom pays.
        seen.graphs.clear()
        seen.patience *= 4
    del seen.sightings[key]
    return seen.graphs.setdefault(key, _capture(lambda: work(*arguments)))


def _capture(work: Callable[[], Any]) -> tuple[Any, ...]:
    cuda, temporaries = runtime.xp.cuda, list[Any]()
    allocate = cuda.get_allocator()

    def keeping(size: int) -> Any:
        if size + sum(memory.mem.size for memory in temporaries) > _MAX_TEMPORARY_BYTES:
            raise MemoryError
        temporaries.append(allocate(size))
        return temporaries[-1]

    try:
        with _workspace.shared_with_a_graph() as workspace, cuda.using_allocator(keeping):
            return _tuning.captured(work), workspace, temporaries
    except (MemoryError, RuntimeError):
        return (None,)
