"""Tells whether a thread is inside `pickle`. That is written in C, so it has no frame, and cannot be made to wait."""

import dis
import functools
import inspect
import pickle
import types
from collections.abc import Sequence
from typing import Any

_NAMES = "dump", "dumps"
_WORK = {"threading": ("_target", "function"), "concurrent.futures.thread": ("fn", "task")}
"""Where the objects whose `run` these modules define keep their function."""


def is_under_way(frames: Sequence[types.FrameType]) -> bool:
    """`frames` are a thread's, the innermost first. A `dump` that has a frame is not `pickle`'s."""
    callers = [x for x, called in zip(frames, [None, *frames]) if not (called and called.f_code.co_name in _NAMES)]
    return any(_calls_it(x) or _was_given_it(x) for x in callers)


def _calls_it(frame: types.FrameType) -> bool:
    loads = _callee(frame.f_code, frame.f_lasti)
    if not loads or not all(x.opname.startswith("LOAD_") and type(x.argval) is str for x in loads):
        return bool(loads) and loads[-1].argval in _NAMES  # As in `Pickler(file).dump`, which cannot be looked up.
    first, *attributes = loads
    names = frame.f_globals if first.opname == "LOAD_GLOBAL" else {**frame.f_globals, **frame.f_locals}
    value = names.get(first.argval)
    for each in attributes:
        value = inspect.getattr_static(value, each.argval, None)
    return _pickles(value)


@functools.lru_cache(1024)
def _callee(code: types.CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that find the function of the call at `offset`. They start in the source where that does."""
    done: list[Any] = [x for x in dis.get_instructions(code) if x.offset <= offset]
    if not done or "CALL" not in (call := done[-1]).opname:
        return []
    start = call.positions.lineno, call.positions.col_offset
    within = [
        x for x in done if (x.positions.lineno, x.positions.col_offset) == start and x.positions != call.positions
    ]
    return [x for x in within if x.opname != "PUSH_NULL"]


def _was_given_it(frame: types.FrameType) -> bool:
    names = _WORK.get(frame.f_globals.get("__name__", ""), ()) if frame.f_code.co_name == "run" else ()
    return any(_pickles(getattr(frame.f_locals.get("self"), name, None)) for name in names)


def _pickles(value: Any) -> bool:
    if type(value) is functools.partial:  # `asyncio.to_thread` gives it as an argument to a context's `run`.
        return any(map(_pickles, (value.func, *value.args[:1])))
    if type(value) is tuple:
        return any(map(_pickles, value[:1]))
    is_a_method = type(value) is types.BuiltinFunctionType and isinstance(value.__self__, pickle.Pickler)
    return is_a_method or any(value is each for each in (pickle.dump, pickle.dumps, pickle.Pickler.dump))
