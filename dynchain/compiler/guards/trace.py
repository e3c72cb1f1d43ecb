"""Which lines a step runs. If all that they read is unchanged, a later call would run the very same ones."""

import contextlib
import dataclasses
import enum
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.compiler.changing import require_values
from dynchain.compiler.guards import purity
from dynchain.compiler.guards.branches import branching_lines
from dynchain.compiler.guards.bytecode import uses_by_line
from dynchain.compiler.guards.counts import noting_counts
from dynchain.compiler.guards.identities import may_tell_equals_apart
from dynchain.compiler.guards.refusals import Again, NotReplayable, Unforeseen
from dynchain.compiler.user_code import collector_paused, is_standard, user_line

Tracer = Callable[[types.FrameType, str, Any], Any]


class _Kind(enum.Enum):
    USERS = enum.auto()
    LIBRARY = enum.auto()
    PURE = enum.auto()
    """Part of Python. It is not traced, and what it calls counts as called by its own caller."""
    STANDARD = enum.auto()
    """Any other part of Python. It is traced unless it works for a library."""
    DRAWING = enum.auto()
    """dynchain's, and it may draw from NumPy's generator."""
    GIVES_XP = enum.auto()
    """A library's, and it returns `numpy` or `cupy`."""
    UNWATCHED = enum.auto()
    """An import, an initialisation or a rule's formula, which run once; NVIDIA's code; or what CuPy calls when it
    allocates, which a replay does not. What these call is not traced either."""
    RULES = enum.auto()
    """What asks a rule for its numbers, as each replay does anew. What it calls has a trace of its own."""


_UNWATCHED_MODULES = "importlib._bootstrap", "_frozen_importlib", "cudnn.", "nvmath.", "cuda."
_SPELLING_PATHS = {
    (os.path.__name__, name) for name in ["abspath", "dirname", "isabs", "join", "normpath", "splitdrive", "_get_sep"]
}
"""CuPy's compiled code calls these when it first builds a kernel, with no frame of its own to show for it."""
_RULES_NUMBERS, _RULES_FORMULA = (("dynchain.optimizers._formula_rule", x) for x in ("_launch", "build_formula"))
_kinds: dict[int, tuple[_Kind, str | None, types.CodeType]] = {}
"""By the id of a library's code object, which is kept alive here: its kind, and the habit or effect that it shows."""
ORIGINALS: dict[int, types.CodeType] = {}
"""By the id of each copy of a user's code that runs in its place while a step is recorded."""

_MOST_STOPS = 1000
"""A step that has caught so many is retrying for ever, and may run no further line."""

_HABITS = "gradients", "counts", "items", "waits", "ranks", "fills", "numpy", "is"
"""What a step may do through library code: use gradients, read a rate that follows from the count of updates, take a
chain's attribute as an item, read an array's values, ask for a Variable's depth in its graph, call an initializer, and
get `numpy` for an `xp`. The last is its own: to use `is` on what may be equal values."""
GRADIENTS, COUNTS, ITEMS, WAITS, RANKS, FILLS, NUMPY_AS_XP, IDENTIFIES = _HABITS


def _classify(frame: types.FrameType) -> tuple[_Kind, str | None, types.CodeType]:
    module, code = frame.f_globals.get("__name__") or "", ORIGINALS.get(id(frame.f_code), frame.f_code)
    name, note, is_ours = code.co_name, None, module.startswith("dynchain.")
    if module.startswith(_UNWATCHED_MODULES) or (module, name) in (purity.INITIALISATION, _RULES_FORMULA):
        kind = _Kind.UNWATCHED
    elif (module, name) == _RULES_NUMBERS:
        kind = _Kind.RULES
    elif is_standard(module):
        kind = _Kind.PURE if purity.is_trusted(module) or (module, name) in _SPELLING_PATHS else _Kind.STANDARD
    elif not purity.is_trusted(module):
        return _Kind.UNWATCHED if _serves_allocation(frame) else _Kind.USERS, None, code
    elif name in ("xp", "get_array_module") or (module, name) == ("dynchain.backends.devices", "__get__"):
        kind = _Kind.GIVES_XP
    else:
        kind = _Kind.DRAWING if is_ours and {"numpy", "random"} <= {*code.co_names} else _Kind.LIBRARY
    if module.startswith(("dynchain.optimizers", "dynchain.distributed.optimizers")):
        note = COUNTS if name in ("lr", "alpha_t", "bounds", "scalars", "serialize", "__repr__") else GRADIENTS
    elif module.startswith("dynchain.initializers.") and name == "__call__":
        note = FILLS
    elif is_ours and not {"t", "hyperparam"}.isdisjoint(code.co_names):
        note = COUNTS
    elif module.startswith(("dynchain.core", "dynchain.distributed", "dynchain.optimizer_hooks")):
        is_whole = name in ("__copy__", "__getstate__", "to_device") or "update_rule" in code.co_names
        if ("grad" in name and name != "requires_grad") or name == "accumulate" or is_whole or ".core" not in module:
            note = GRADIENTS
        elif (module, name) == ("dynchain.core.chain", "__getitem__"):
            note = ITEMS
        elif (module, name) == ("dynchain.core.variable", "rank"):
            note = RANKS
    note = WAITS if (module, name) in purity.WAITS else purity.EFFECTS.get((module, name), note)
    return _kinds.setdefault(id(code), (kind, note, code))


def _let_cupy_read_its_headers() -> None:
    """It would for its first kernel, from compiled code, and the decoding of those files would seem the step's own."""
    getattr(sys.modules.get("cupy._core.core"), "_get_header_source", lambda: None)()


def _serves_allocation(frame: types.FrameType) -> bool:
    """Whether it is CuPy's allocator, or a method of one of its memory hooks."""
    if (cuda := getattr(sys.modules.get("cupy"), "cuda", None)) is None:
        return False
    code = frame.f_code
    if code.co_name.endswith(("_preprocess", "_postprocess")) and code.co_argcount:
        return isinstance(frame.f_locals.get(code.co_varnames[0]), cuda.MemoryHook)
    allocator = cuda.get_allocator()
    return any(code is getattr(each, "__code__", None) for each in (allocator, type(allocator).__call__))


@dataclasses.dataclass
class Ran:
    """The `lines` of one function that have run, and the classes that its `self` has had."""

    code: types.CodeType
    scope: dict[str, Any]
    lines: set[int | None] = dataclasses.field(default_factory=lambda: {None})
    owners: set[type] = dataclasses.field(default_factory=set)


class Trace:
    """What some calls of a step have run."""

    def __init__(self) -> None:
        self.functions: dict[tuple[int, int], Ran] = {}
        self.habits: dict[str, str] = {}
        """Each with the user's line where it first showed."""

    @functools.cached_property
    def of_rules(self) -> "Trace":
        return Trace()

    def update(self, other: "Trace") -> None:
        self.habits = other.habits | self.habits
        if other.of_rules.functions:
            self.of_rules.update(other.of_rules)
        for key, ran in other.functions.items():
            own = self.functions.setdefault(key, Ran(ran.code, ran.scope))
            own.lines |= ran.lines
            own.owners |= ran.owners


class _Rearming:
    """When a tracer raises, CPython stops tracing, and the handlers that the error meets would run unwatched. It then
    drops the frame's tracer. If that is this object, tracing goes on."""

    def __init__(self, frame: types.FrameType) -> None:
        self._frame, self._tracers = frame, (sys.gettrace(), frame.f_trace)

    def __del__(self) -> None:
        of_thread, self._frame.f_trace = self._tracers
        sys.settrace(of_thread)


def _rearmed(frame: types.FrameType) -> None:
    frame.f_trace = _Rearming(frame)  # type: ignore[assignment]


class Watch:
    """Adds what this thread runs to `trace`. One that `forbids` ends the step instead, before any line that `trace`
    lacks, and before any effect on the host. So nothing happens that the guards could not undo."""

    def __init__(
        self, trace: Trace, forbids: bool = False, once_only: frozenset[int] = frozenset(), notes_counts: bool = False
    ) -> None:
        self._trace, self._forbids, self._once_only, self._notes_counts = trace, forbids, once_only, notes_counts
        self.stop: BaseException | None = None
        """What was raised to end the step, which may have caught it."""
        self.error: BaseException | None = None
        """The first that the user's code met, of the kinds that CuPy raises for what cannot be captured."""
        self.effect: str | None = None
        self.host_draw: str | None = None
        self.lines_run = 0
        """Of the step's own, and not its rules'."""
        self.check: Callable[[], None] | None = None
        """It is called before each instruction."""
        self._stops = 0
        self._is_paused = self.is_in_a_rule = self.met_a_type_error = False
        self._tracers: dict[tuple[int, int, bool], tuple[Ran, Tracer, bool]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        earlier = sys.gettrace()
        _let_cupy_read_its_headers()
        with collector_paused(), noting_counts(self._note_count) if self._notes_counts else contextlib.nullcontext():
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(earlier)
                self._tracers.clear()

    def end(self, stop: BaseException) -> NoReturn:
        self.stop, self._stops = self.stop or stop, self._stops + 1
        raise self.stop

    def _run_check(self) -> None:
        if self.check is not None and self.stop is None:
            self.check()

    def _note_new(self, frame: types.FrameType) -> None:
        if self._forbids:
            self.end(Unforeseen(f"it takes another path in each call, such as {_place(frame)}"))

    def _note_count(self, frame: types.FrameType) -> None:
        if self._is_paused or self.is_in_a_rule or COUNTS in self._trace.habits or _is_for_a_library(frame):
            return
        self._trace.habits[COUNTS] = user_line()
        if self._forbids:
            self.end(Again())

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Tracer | None:
        try:
            return None if self._is_paused else self._tracer_for(frame)
        except BaseException:
            _rearmed(frame)
            raise

    def _tracer_for(self, frame: types.FrameType) -> Tracer | None:
        kind, note, code = _kinds.get(id(frame.f_code)) or _classify(frame)
        if note is not None and note not in (_HABITS if self.is_in_a_rule else self._trace.habits):
            self._note(frame, note)
        if kind is _Kind.LIBRARY or kind is _Kind.PURE or (kind is _Kind.STANDARD and _is_for_a_library(frame.f_back)):
            return None
        if kind is _Kind.DRAWING:
            frame.f_trace_lines = False
            return self._note_draw
        if kind is _Kind.GIVES_XP:
            frame.f_trace_lines, is_known = False, NUMPY_AS_XP in self._trace.habits
            return None if is_known or self.is_in_a_rule or _is_for_a_library(frame.f_back) else self._note_xp
        if kind is _Kind.UNWATCHED:
            self._is_paused, frame.f_trace_lines = True, False
            return self._resume_on_return
        if kind is _Kind.RULES:
            self.is_in_a_rule, frame.f_trace_lines = True, False
            return self._leave_the_rule
        if id(code) in self._once_only:
            self._note_new(frame)
        key = id(code), id(frame.f_globals), self.is_in_a_rule
        ran, tracer, has_self = self._tracers.get(key) or self._start(key, frame, code)
        if has_self and (owner := type(frame.f_locals.get("self"))) not in ran.owners:
            self._note_new(frame)
            ran.owners.add(owner)
        return tracer(frame, "call", None)

    def _note(self, frame: types.FrameType, note: str) -> None:
        if note in _HABITS:
            self._note_new(frame)
            self._trace.habits[note] = user_line()
        elif self._forbids:
            self.end(NotReplayable(f"{note} at {user_line()}"))
        else:
            self.effect = self.effect or f"{note} at {user_line()}"

    def _start(
        self, key: tuple[int, int, bool], frame: types.FrameType, code: types.CodeType
    ) -> tuple[Ran, Tracer, bool]:
        functions = (self._trace.of_rules if self.is_in_a_rule else self._trace).functions
        if key[:2] not in functions:
            self._note_new(frame)
        ran = functions.setdefault(key[:2], Ran(code, frame.f_globals))
        lines, branching = ran.lines, branching_lines(code)
        by_line = {} if self.is_in_a_rule else uses_by_line(code)
        typed = {line: uses.typed_locals for line, uses in by_line.items() if uses.typed_locals and self._forbids}
        identified = {line: uses.identified for line, uses in by_line.items() if uses.identified}

        def before_line(frame: types.FrameType) -> None:
            self.lines_run += not key[2]
            if self.check is not None:
                frame.f_trace_opcodes = True
                sys.settrace(sys.gettrace())  # Python 3.12 takes no notice otherwise.
            self._run_check()
            if typed:
                require_values(map(frame.f_locals.get, typed.get(frame.f_lineno, ())))
            is_new = frame.f_lineno in identified and IDENTIFIES not in self._trace.habits
            if is_new and may_tell_equals_apart(identified[frame.f_lineno], frame):
                self._note(frame, IDENTIFIES)
            running = {frame.f_lineno}
            if (branches := branching.get(frame.f_lineno)) and not branches.optional <= lines:
                running |= branches.may_run(frame)
            if not running <= lines or self._stops > _MOST_STOPS:
                self._note_new(frame)
                lines.update(running)

        def on_line(frame: types.FrameType, event: str, argument: Any) -> Tracer:
            if event == "call":
                before_line(frame)
            elif event == "line" or event == "opcode":
                try:
                    if event == "line":
                        before_line(frame)
                    else:
                        self._run_check()
                except BaseException:
                    _rearmed(frame)
                    raise
            elif event == "exception" and self._forbids and issubclass(argument[0], (RuntimeError, MemoryError)):
                self.error = self.error or argument[1].with_traceback(argument[2])
            elif event == "exception":
                self.met_a_type_error |= issubclass(argument[0], TypeError)
            return on_line

        return self._tracers.setdefault(key, (ran, on_line, "self" in code.co_varnames + code.co_freevars))

    def _note_draw(self, frame: types.FrameType, event: str, result: Any) -> Tracer:
        if event == "return" and isinstance(result, numpy.ndarray) and not on_gpu(result):
            self.host_draw = self.host_draw or f"it draws random numbers on the host at {user_line()}"
            if self._forbids:
                _rearmed(frame)
                self.end(NotReplayable(self.host_draw))
        return self._note_draw

    def _note_xp(self, frame: types.FrameType, event: str, result: Any) -> Tracer:
        if event == "return" and result is numpy:
            if self._forbids:
                _rearmed(frame)
            self._note(frame, NUMPY_AS_XP)
        return self._note_xp

    def _resume_on_return(self, frame: types.FrameType, event: str, argument: Any) -> Tracer:
        if event == "return":
            self._is_paused = False
        return self._resume_on_return

    def _leave_the_rule(self, frame: types.FrameType, event: str, argument: Any) -> Tracer:
        self.is_in_a_rule &= event != "return"
        return self._leave_the_rule


def _place(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_for_a_library(caller: types.FrameType | None) -> bool:
    while caller is not None:
        kind = (_kinds.get(id(caller.f_code)) or _classify(caller))[0]
        if kind not in (_Kind.PURE, _Kind.STANDARD):
            return kind is not _Kind.USERS
        caller = caller.f_back
    return False
