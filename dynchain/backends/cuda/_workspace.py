"""Scratch memory for one library call."""

import threading
from typing import Any

from dynchain.backends.cuda._runtime import runtime

_MAX_KEPT = 16 << 20


class _Kept(threading.local):
    device = -1
    size = 0
    memory: Any = None


class _NoMemory:
    ptr = 0


_kept = _Kept()


def scratch(size: int) -> Any:
    """`size` bytes, at `.ptr`. Keep the result until the call that uses it has been queued, and ask for no other.

    A thread's calls on the default stream run in order and are never captured, so they share one block. Any other call
    gets its own from the pool, and so do those in a graph.
    """
    if not size:
        return _NoMemory
    cuda, kept = runtime.xp.cuda, _kept
    if size > _MAX_KEPT or cuda.get_current_stream().ptr:
        return cuda.alloc(size)
    if size > kept.size or kept.device != runtime.device_id():
        kept.memory, kept.size, kept.device = cuda.alloc(size), size, runtime.device_id()
    return kept.memory
