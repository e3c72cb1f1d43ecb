"""The other threads. While a step is recorded, what it stores is not computed, and all that changes will be put back.
So they must neither read nor write then."""

import contextlib
import os
import threading
import time
import traceback
import types
import weakref
from collections.abc import Iterator
from typing import Any

from dynchain.compiler import pickling
from dynchain.compiler.every_thread import interrupted, others_frames
from dynchain.compiler.guards.refusals import Unforeseen
from dynchain.compiler.user_code import is_library, signals_deferred

_OWN_THREADS = "dynchain build", "dynchain draw", "dynchain-departures"
"""They run none of the user's code."""
_WAITING = "threading", "queue", "concurrent.futures.thread", "dynchain.iterators._prefetch"
_STARTING_WORK = "threading", "concurrent.futures.thread"
"""Their `run` methods may be given a function that is written in C, such as a list's `append`."""
_READING = (
    *("copy", "pickle", "multiprocessing.reduction", "dynchain.serializers"),
    *[f"dynchain.core.{x}" for x in ("link", "chain", "sequential", "device_resident", "saved_state", "state_dict")],
)
_READING_METHODS = {"serialize", "__getstate__", "__copy__", "__array__", "to_device"}
"""With those modules, the libraries' code that saves, copies or moves a model. It has no lock that a step needs."""
_PICKLING_SECONDS, _POLL_SECONDS = 2.0, 0.001
_LOOK_SECONDS = 5.0
"""A recording that stands still from one look to the next may need a lock that a waiting thread has."""
_turn, _ending = threading.Lock(), contextlib.ExitStack()
_holder: int | None = None
_slow_picklers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
"""The threads that are not waited for again, as one that writes to a full pipe would stall every attempt."""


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
    """They wait at their next instruction of the user's code, or of code that reads a model. Other code of a library's
    goes on, since it may have a lock that the recording needs. Raises `Unforeseen` if `pickle` does for too long."""
    global _holder
    if not (exist() and _turn.acquire(timeout=2 * _LOOK_SECONDS)):
        yield
        return
    try:
        _holder = threading.get_ident()
        _ending.enter_context(interrupted(_wait))
        _await_pickling()
        yield
    finally:
        _let_go()


def _await_pickling() -> None:
    """It stops at its next Variable, but must not have taken that from the recording."""
    deadline = time.monotonic() + _PICKLING_SECONDS
    while busy := {thread for thread, frame in others_frames().items() if _is_pickling(frame)}:
        if time.monotonic() > deadline or any(thread.ident in busy for thread in _slow_picklers):
            _slow_picklers.update(thread for thread in _others() if thread.ident in busy)
            raise Unforeseen("another thread is pickling, and might read what is not yet computed")
        time.sleep(_POLL_SECONDS)
    _slow_picklers.clear()


def _is_pickling(top: types.FrameType) -> bool:
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    return pickling.is_under_way(frames) and not any(frame.f_code is _stand_by.__code__ for frame in frames)


def _let_go() -> None:
    global _holder
    try:
        _ending.close()
    finally:
        _holder = None
        _turn.release()


def _starts_work(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__") in _STARTING_WORK and frame.f_code.co_name == "run"


def _reads_a_model(frame: types.FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    is_such_a_method = module.startswith("dynchain.") and frame.f_code.co_name in _READING_METHODS
    return is_such_a_method or module in _READING or module.rpartition(".")[0] in _READING


def _wait(frame: types.FrameType) -> bool:
    if is_library(frame.f_globals.get("__name__")) and not (_starts_work(frame) or _reads_a_model(frame)):
        return False
    if _holder not in (None, threading.get_ident()) and not threading.current_thread().name.startswith(_OWN_THREADS):
        _stand_by()
    return True


def _stand_by() -> None:
    global _holder
    with signals_deferred():  # Their handlers would run in here, where nothing stops them.
        place = None
        while _holder is not None:
            if _turn.acquire(timeout=_LOOK_SECONDS):
                _turn.release()
                break
            if place == (place := _place_of(_holder)):
                _holder = None


def _place_of(thread: int | None) -> Any:
    frame = others_frames().get(thread or 0)
    return frame and (id(frame), frame.f_lasti)


def _after_a_fork() -> None:
    if _turn.locked() and _holder != threading.get_ident():
        _let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_a_fork)
