"""Has each thread call a function before its next instruction, leaving the tracers of debuggers as they are."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import operator
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.compiler.user_code import collector_paused

Hook = Callable[[types.FrameType], bool]
"""It is given the thread's frame, and tells whether that one's code is of any interest."""

_hook: Hook | None = None
_TOOLS = 3, 4, 2, 1, 0, 5
"""The ids of `sys.monitoring`, first those that have no usual owner."""
_MOST_LOOKS, _RESUMABLE = 16, inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def interrupted(hook: Hook) -> contextlib.AbstractContextManager[None]:
    """One at a time."""
    return _monitored(hook) if hasattr(sys, "monitoring") else _traced(hook)


def others_frames() -> dict[int, types.FrameType]:
    with collector_paused():  # Before Python 3.11.9, a collection inside this call can deadlock.
        return {ident: frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()}


@contextlib.contextmanager
def _monitored(hook: Hook) -> Iterator[None]:
    monitoring = vars(sys)["monitoring"]
    tool, event = next(x for x in _TOOLS if monitoring.get_tool(x) is None), monitoring.events.INSTRUCTION
    monitoring.use_tool_id(tool, "dynchain")
    try:
        monitoring.register_callback(tool, event, lambda *_: None if hook(sys._getframe(1)) else monitoring.DISABLE)
        monitoring.set_events(tool, event)
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


@contextlib.contextmanager
def _traced(hook: Hook) -> Iterator[None]:
    """For Python 3.11. A thread that has a tracer already is stopped only in the frames which that one ignores."""
    global _hook
    _hook, own, of_new_threads, frames = hook, sys.gettrace(), threading.gettrace(), list[types.FrameType]()
    try:
        threading.settrace(of_new_threads or _tracer)
        _give_all_the_tracer()
        sys.settrace(own)
        frames += [frame for stack in _others_stacks() for frame in stack if frame.f_trace is None]
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = _tracer, True
        yield
    finally:
        _hook = None
        threading.settrace(of_new_threads)
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = None if frame.f_trace is _tracer else frame.f_trace, False


def _others_stacks() -> list[list[types.FrameType]]:
    """A generator that yields while its thread is looked at no longer leads to its caller."""
    for _ in range(_MOST_LOOKS):
        stacks = [[frame for frame, _ in traceback.walk_stack(top)] for top in others_frames().values()]
        if not any(stack[-1].f_code.co_flags & _RESUMABLE for stack in stacks):
            break
    return stacks


def _tracer(frame: types.FrameType, event: str, argument: Any) -> None:
    if _hook is None and sys.gettrace() is _tracer:
        sys.settrace(None)
    if (hook := _hook) is not None:  # It may have been set just now.
        if sys.gettrace() is None:
            sys.settrace(_tracer)
        hook(frame)


class _ThreadState(ctypes.Structure):
    """The start of Python 3.11's."""

    _fields_ = (
        ("links", ctypes.c_void_p * 3),
        ("counts", ctypes.c_int * 7),
        ("frame_and_profiler", ctypes.c_void_p * 2),
        ("calls_the_tracer", ctypes.c_void_p),
    )


@functools.cache
def _of_python(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *arguments)((name, ctypes.pythonapi))


def _give_all_the_tracer() -> None:
    """A thread may end, and its state be freed, whenever Python code runs. So C's iterators do the whole walk."""
    address = ctypes.c_void_p
    sys.settrace(_tracer)
    caller = _ThreadState.from_address(_of_python("PyThreadState_Get")()).calls_the_tracer
    head = map(_of_python("PyInterpreterState_ThreadHead", address), [_of_python("PyInterpreterState_Get")()])
    chain = itertools.accumulate(itertools.chain(head, itertools.repeat(0)), _of_python("PyThreadState_Next", address))
    states, same = itertools.tee(itertools.takewhile(bool, chain))
    callers = map(operator.attrgetter("calls_the_tracer"), map(_ThreadState.from_address, same))
    untraced = itertools.compress(states, map(operator.not_, callers))
    set_tracer = _of_python("_PyEval_SetTrace", address, address, ctypes.py_object)
    with collector_paused():
        list(map(set_tracer, untraced, itertools.repeat(caller), itertools.repeat(_tracer)))
