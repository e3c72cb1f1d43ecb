"""Whose doing it is, if a container or a host array that the step hands on changes during a recording.

The step's own change has to be undone, and another thread's must not be. So while there are other threads, a recording
starts only from a state in which an eager call has left those objects alone. The same lines will do so again.
"""

import gc
import sys
import threading
import traceback
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

from dynchain.compiler.changing import Changing, HostArgument
from dynchain.compiler.guards.checks import changed_slots
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.slots import Fact
from dynchain.compiler.guards.walk import CONTAINERS
from dynchain.compiler.trees import MAX_GUARDED_ARGUMENT, NUMBER_TYPES, PLAIN_TYPES, contents_of, is_movable
from dynchain.compiler.user_code import is_library

_OWN_THREADS = "dynchain build", "dynchain draw", "dynchain-departures"
"""They run none of the user's code."""
_WAITING = "threading", "queue", "concurrent.futures.thread", "dynchain.iterators._prefetch"


def has_bystanders() -> bool:
    """Whether another thread may run some of the user's code before this one goes on."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    others = [x for x in threading.enumerate() if x.ident in frames]
    return not all(x.name.startswith(_OWN_THREADS) or _awaits_work(x, frames[x.ident or 0]) for x in others)


def _awaits_work(thread: threading.Thread, frame: types.FrameType) -> bool:
    """As a pool's idle worker does, which only a thread that is not idle can wake."""
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    return modules[0] in _WAITING and all(map(is_library, modules)) and not isinstance(thread, threading.Timer)


def _host_values(reach: Reach, holes: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each with its origin, and a name that outlasts the Variables that a call replaces."""
    for i, hole in enumerate(holes):
        yield i, i, hole if getattr(hole, "nbytes", 0) <= MAX_GUARDED_ARGUMENT else None
    yield from ((x.place, x.path, x.value) for x in reach.slots if x.is_read and type(x.value) in PLAIN_TYPES)


def _facts_of(reach: Reach) -> set[Any]:
    return {*reach.handed_on, *[(each.path, hash(each.value)) for each in reach.facts]}


def _items(value: Any) -> list[Any] | None:
    """Of a built-in container. Unlike iteration, this cannot be upset by another thread."""
    return gc.get_referents(value) if issubclass(type(value), (*CONTAINERS, tuple)) else None


def _mark(contents: Fact) -> Any:
    items = _items(contents.subject)
    return contents.measure(contents.subject) if items is None else [*map(id, items)]


class Witness:
    """Made before an eager call, which is to call `look` at each line. After it comes `objection`."""

    def __init__(self, reach: Reach, holes: Sequence[Any]) -> None:
        values = list(_host_values(reach, holes))
        self.numbers = {origin: value for origin, _, value in values if type(value) in NUMBER_TYPES}
        self._values = {(name, contents_of(value)) for _, name, value in values}
        self._facts = _facts_of(reach)
        self._reach, self._marks = reach, {key: _mark(each) for key, each in reach.handed_on.items()}

    def look(self) -> None:
        """A recording may be broken off between a change and the line that takes it back."""
        self._marks = {key: mark for key, mark in self._marks.items() if _mark(self._reach.handed_on[key]) == mark}

    def objection(self) -> str | None:
        """A lasting change is one, unless it is that of GPU arrays, which a replay can store."""
        self.look()
        reach, self._untouched = self._reach, set(self._marks)
        del self._reach, self._marks
        changed = [each.path for each in reach.handed_on.values() if not each.holds()]
        for number, slot, now in changed_slots(reach):
            is_array = number in reach.loose or is_movable(slot.value) or is_movable(now)
            changed += [slot.path] * (slot.place[0] in reach.handed_on and not is_array)
        return f"it changes {changed[0]} on the host, or another thread does" if changed else None

    def differences(self, reach: Reach, holes: Sequence[Any]) -> set[Any]:
        """The origins of the values that are not as they were before that call, and None for anything else."""
        found = {origin for origin, name, x in _host_values(reach, holes) if (name, contents_of(x)) not in self._values}
        return found if _facts_of(reach) <= self._facts else found | {None}

    def spare(self, reach: Reach, stand_ins: Container[int]) -> None:
        """Before a recording is undone. What the step stored in that call may have been there already, but the
        stand-ins that it now stores in its place, which have these ids, were not."""
        spared = reach.handed_on.keys() & self._untouched
        fixed = [slot for number, slot in enumerate(reach.slots) if number not in reach.loose]
        for slot in fixed + reach.inputs:
            if slot.place[0] in spared and (now := slot.current()) is not slot.value and _has_any(now, stand_ins):
                slot.assign(slot.value)
        reach.leave_alone({key for key in spared if not _has_any(reach.handed_on[key].subject, stand_ins)})


def _has_any(value: Any, stand_ins: Container[int]) -> bool:
    pending, seen = [value], set[int]()
    while pending:
        if type(each := pending.pop()) in (Changing, HostArgument) or id(each) in stand_ins:
            return True
        if id(each) not in seen:
            seen.add(id(each))
            pending += [x for x in _items(each) or () if type(x) not in PLAIN_TYPES]
    return False
