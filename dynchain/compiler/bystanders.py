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
from dynchain.compiler.user_code import is_library, signals_deferred

_OWN_THREADS = "dynchain build", "dynchain draw", "dynchain-departures"
"""They run none of the user's code."""
_WAITING = "threading", "queue", "concurrent.futures.thread", "dynchain.iterators._prefetch"
_STARTING_WORK = "threading", "concurrent.futures.thread"
"""Their `run` methods may be given a function that is written in C, such as a list's `append`."""
_LOOK_SECONDS = 5.0
"""A recording that stands still from one look to the next may need a lock that a waiting thread has."""
_turn, _ending = threading.Lock(), contextlib.ExitStack()
_holder: int | None = None


def _others() -> list[threading.Thread]:
    own = threading.get_ident()
    return [x for x in threading.enumerate() if x.ident != own and not x.name.startswith(_OWN_THREADS)]


def exist() -> bool:
    return bool(_others())


def are_at_work() -> bool:
    frames = others_frames() if (others := _others()) else {}
    return not all(_awaits_work(x, frames[x.ident]) for x in others if x.ident in frames)


def _awaits_work(thread: threading.Thread, frame: types.FrameType) -> bool:
    """As a pool's idle worker does. It may have been woken already, but is then held before it begins."""
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    return modules[0] in _WAITING and all(map(is_library, modules)) and not isinstance(thread, threading.Timer)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """They wait at their next instruction of the user's code. A library's goes on, since it may have a lock that the
    recording needs."""
    global _holder
    if not (exist() and _turn.acquire(timeout=2 * _LOOK_SECONDS)):
        yield
        return
    try:
        _holder = threading.get_ident()
        _ending.enter_context(interrupted(_wait))
        yield
    finally:
        _let_go()


def _let_go() -> None:
    global _holder
    try:
        _ending.close()
    finally:
        _holder = None
        _turn.release()


def _wait(frame: types.FrameType) -> bool:
    global _holder
    module = frame.f_globals.get("__name__")
    if is_library(module) and not (module in _STARTING_WORK and frame.f_code.co_name == "run"):
        return False
    if _holder not in (None, threading.get_ident()) and not threading.current_thread().name.startswith(_OWN_THREADS):
        with signals_deferred():  # Their handlers would run in here, where nothing stops them.
            place = None
            while _holder is not None:
                if _turn.acquire(timeout=_LOOK_SECONDS):
                    _turn.release()
                    break
                if place == (place := _place_of(_holder)):
                    _holder = None
    return True


def _place_of(thread: int | None) -> Any:
    frame = others_frames().get(thread or 0)
    return frame and (id(frame), frame.f_lasti)


def _after_a_fork() -> None:
    if _turn.locked() and _holder != threading.get_ident():
        _let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)
