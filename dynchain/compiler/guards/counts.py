"""Finds out whether a step that computes attributes' names, or takes some object's `t`, uses a count of updates.

A replay advances the counts itself, so they are guarded only if the step uses them.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.optimizers._history import Counting

COPYING_ALL = {"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
"""Those of `object` get at an instance's attributes unseen."""
_WITH_THE_COUNT = {"__dict__", "_loss_scale", "_overflowed", "_ever_overflowed", *COPYING_ALL}
_listeners: dict[int, Callable[[types.FrameType], None]] = {}
_lock = threading.Lock()


def _tell() -> None:
    if listener := _listeners.get(threading.get_ident()):
        listener(sys._getframe(2))


def _get(owner: Any, name: str) -> Any:
    if name == "t" or name in _WITH_THE_COUNT:
        _tell()
    return object.__getattribute__(owner, name)


def _set_count(owner: Any, value: Any) -> None:
    _tell()
    object.__getattribute__(owner, "__dict__")["t"] = value


_COUNT = property(lambda owner: object.__getattribute__(owner, "__dict__").get("t", 0), _set_count)


@contextlib.contextmanager
def noting_counts(listener: Callable[[types.FrameType], None]) -> Iterator[None]:
    """`listener` gets each frame of this thread that uses a count. At other times, counting costs nothing more."""
    kind: Any = Counting
    with _lock:
        _listeners[threading.get_ident()] = listener
        kind.__getattribute__, kind.t = _get, _COUNT
    try:
        yield
    finally:
        with _lock:
            del _listeners[threading.get_ident()]
            if not _listeners:
                kind.t = 0
                del kind.__getattribute__
