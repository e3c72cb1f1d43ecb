"""The other threads. While a step is recorded, what it stores is not computed, and all that changes will be put back.
So they must neither read nor write then."""

import contextlib
import os
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from dynchain.compiler.every_thread import interrupted, others_frames
from dynchain.compiler.user_code import is_library

_OWN_THREADS = "dynchain build", "dynchain draw", "dynchain-departures"
"""They run none of the user's code."""
_WAITING = "threading", "queue", "concurrent.futures.thread", "dynchain.iterators._prefetch"
_STARTING_WORK = "threading", "concurrent.futures.thread"
"""Their `run` methods may be given a function that is written in C, such as a list's `append`."""
_PATIENCE = 10.0
"""Seconds. A recording that stands still for so long may need a lock that a waiting thread has."""
_turn = threading.Lock()


def has_bystanders() -> bool:
    """Whether another thread may run some of the user's code before this one goes on."""
    frames = others_frames()
    others = [x for x in threading.enumerate() if x.ident in frames]
    return not all(x.name.startswith(_OWN_THREADS) or _awaits_work(x, frames[x.ident or 0]) for x in others)


def _awaits_work(thread: threading.Thread, frame: types.FrameType) -> bool:
    """As a pool's idle worker does, which only a thread that is not idle can wake."""
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    return modules[0] in _WAITING and all(map(is_library, modules)) and not isinstance(thread, threading.Timer)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """They wait at their next instruction of the user's code. A library's goes on, since it may have a lock that the
    recording needs."""
    holder, process, is_over = threading.get_ident(), os.getpid(), threading.Event()

    def wait(frame: types.FrameType) -> bool:
        module = frame.f_globals.get("__name__")
        if is_library(module) and not (module in _STARTING_WORK and frame.f_code.co_name == "run"):
            return False
        is_other = threading.get_ident() != holder and os.getpid() == process
        if is_other and not threading.current_thread().name.startswith(_OWN_THREADS):
            place = None
            while not is_over.wait(_PATIENCE):
                if place == (place := _place_of(holder)):
                    is_over.set()
        return True

    with contextlib.ExitStack() as leaving:
        if has_bystanders() and _turn.acquire(timeout=_PATIENCE):
            leaving.callback(_turn.release)
            leaving.callback(is_over.set)
            leaving.enter_context(interrupted(wait))
        yield


def _place_of(thread: int) -> Any:
    frame = others_frames().get(thread)
    return frame and (id(frame), frame.f_lasti)
