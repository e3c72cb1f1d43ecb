"""Which of the user's code a step runs, and so which names it can read."""

import contextlib
import dis
import gc
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = {"dynchain", "numpy", "cupy", "cupyx", "cupy_backends", "cuda", "cudnn", "nvmath", "ml_dtypes", "scipy"}
_LIBRARIES |= {"pytest", "_pytest"}  # An `assert` in a test's step names these.
_HOST_EFFECTS = {"print", "open", "input", "time", "perf_counter", "monotonic", "urandom", "write", "send", "put"}


def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package.startswith("namedtuple_"):  # Their constructors are generated.
        return True
    return not _LIBRARIES.isdisjoint((package, module)) or package in sys.stdlib_module_names


def _line(frame: types.FrameType, number: int) -> str:
    return f"{frame.f_code.co_filename}:{number}"


def user_line(error: BaseException | None = None) -> str:
    """Where the user's code is now, or where it was when `error` was raised."""
    frames = traceback.walk_stack(None) if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    return next((_line(*at) for at in frames if not is_library(at[0].f_globals.get("__name__"))), "an unknown line")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector runs finalizers and callbacks that are no part of the step."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class UserCode:
    """The user's functions that have run inside a step."""

    def __init__(self) -> None:
        self.functions: set[types.CodeType] = set()
        self.global_names: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self.attribute_names: set[str] = set()
        self.reads_any_attribute = False
        self.host_effect: str | None = None
        """What the latest call did on the host that a replay would leave out."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.host_effect = None
        with collector_paused():
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _on_event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event == "call":
            if frame.f_code not in self.functions and not is_library(frame.f_globals.get("__name__")):
                self._add(frame.f_code, frame.f_globals)
        elif event == "c_call" and frame.f_code in self.functions and arg.__name__ in _HOST_EFFECTS:
            self.host_effect = f"it calls {arg.__name__} at {_line(frame, frame.f_lineno)}"

    def _add(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.functions.add(code)
        global_names = self.global_names.setdefault(id(scope), (scope, set()))[1]
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith(("_GLOBAL", "_NAME")) and instruction.opname != "IMPORT_NAME":
                global_names.add(instruction.argval)
            elif instruction.opname.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
                self.attribute_names.add(instruction.argval)
        self.reads_any_attribute |= "__dict__" in code.co_names or not global_names.isdisjoint(("getattr", "vars"))
