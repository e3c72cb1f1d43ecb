"""Telling the user's code from the libraries'."""

import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = {"dynchain", "numpy", "cupy", "cupyx", "cupy_backends", "cuda", "cudnn", "nvmath", "ml_dtypes"}
_LIBRARIES |= {"mpi4py", "pytest", "_pytest"}  # An `assert` in a test's step names the last two.


@functools.cache
def is_standard(module: str) -> bool:
    """Whether it is part of Python. A user's own `code.py` or `profile.py` is not."""
    package = module.partition(".")[0]
    if package.startswith("namedtuple_"):  # Their constructors are generated.
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or file.startswith(os.path.dirname(os.__file__)))


def is_library(module: str | None) -> bool:
    """Whether it is Python's, dynchain's, or a dependency's."""
    module = module or ""
    return module in _LIBRARIES or module.partition(".")[0] in _LIBRARIES or is_standard(module)


def _line(frame: types.FrameType, number: int) -> str:
    return f"{frame.f_code.co_filename}:{number}"


def user_line(error: BaseException | None = None) -> str:
    """Where the user's code is now, or where it was when `error` was raised."""
    frames = traceback.walk_stack(None) if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    return next((_line(*at) for at in frames if not is_library(at[0].f_globals.get("__name__"))), "an unknown line")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector runs finalizers and callbacks that are no part of the step."""
    if was_enabled := gc.isenabled():  # Otherwise another thread may just have enabled it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Their handlers are no part of the step, and their work would be undone with it. A second Ctrl-C gets through."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    caught: dict[int, None] = {}

    def defer(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught[number] = None

    with contextlib.ExitStack() as leaving:  # A handler may raise, and the others still run.
        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for number in reversed(caught):
                leaving.callback(handlers[number], number, sys._getframe())
