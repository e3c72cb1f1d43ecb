"""Tells whether a thread is inside `pickle`. That is written in C, so it has no frame, and cannot be made to wait."""

import dis
import functools
import itertools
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
    """A call starts in the source where the name of its function does."""
    code = frame.f_code
    if not (names := {x for x in code.co_names if x in _NAMES or _pickles(frame.f_globals.get(x))}):
        return False
    line, _, column, _ = next(itertools.islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    loads = [x.positions for x in dis.get_instructions(code) if x.opcode in dis.hasname and x.argval in names]
    return any(x and (x.lineno, x.col_offset) == (line, column) for x in loads)


def _was_given_it(frame: types.FrameType) -> bool:
    names = _WORK.get(frame.f_globals.get("__name__", ""), ()) if frame.f_code.co_name == "run" else ()
    return any(_pickles(getattr(frame.f_locals.get("self"), name, None)) for name in names)


def _pickles(value: Any) -> bool:
    if type(value) is functools.partial:  # `asyncio.to_thread` gives it as an argument to a context's `run`.
        return any(map(_pickles, (value.func, *value.args[:1])))
    if type(value) is tuple:
        return any(map(_pickles, value[:1]))
    is_a_method = type(value) is types.BuiltinFunctionType and isinstance(value.__self__, pickle.Pickler)
    return is_a_method or value is pickle.dump or value is pickle.dumps
