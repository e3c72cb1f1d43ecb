"""Whose doing it is, if a container or a host array that the step hands on changes during a recording.

The step's own change has to be undone, and another thread's must not be. That thread's own code waits, but a library's
call that is under way does not. So an eager call shows first whether the step leaves those objects as they were. From
the same state, it will do so again.
"""

import gc
from collections.abc import Container, Sequence
from typing import Any

from dynchain.compiler.changing import Changing, HostArgument
from dynchain.compiler.guards.checks import changed_slots
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.slots import Fact
from dynchain.compiler.guards.trace import Trace
from dynchain.compiler.guards.walk import CONTAINERS
from dynchain.compiler.trees import NUMBER_TYPES, PLAIN_TYPES, can_be_guarded, contents_of, flatten, is_movable


def _items(value: Any) -> list[Any] | None:
    """Of a built-in container. Unlike iteration, this cannot be upset by another thread."""
    return gc.get_referents(value) if issubclass(type(value), (*CONTAINERS, tuple)) else None


def _mark(contents: Fact) -> Any:
    items = _items(contents.subject)
    return contents.measure(contents.subject) if items is None else [*map(id, items)]


def _contents_if_small(hole: Any) -> Any:
    return contents_of(hole) if can_be_guarded(hole) else None


def _described(value: Any) -> Any:
    """All that a step can tell of GPU arrays without waiting for them."""
    return flatten(value, []) if is_movable(value) else None


def _extent_of(trace: Trace) -> set[Any]:
    return {*trace.habits, *[(key, x) for key, ran in trace.functions.items() for x in (*ran.lines, *ran.owners)]}


class Witness:
    """Made before an eager call. After that comes `objection`, and before the next one `compare`."""

    def __init__(self, reach: Reach, holes: Sequence[Any], trace: Trace) -> None:
        self._extent = _extent_of(trace)
        self._reach, self._marks = reach, {key: _mark(each) for key, each in reach.handed_on.items()}
        self._holes = list(map(_contents_if_small, holes))
        self._arrays = {x.place: _described(x.current()) for x in reach.slots + reach.inputs}
        self.numbers = {i: x for i, x in enumerate(holes) if type(x) in NUMBER_TYPES}
        self.numbers |= {x.place: x.value for x in reach.slots if type(x.value) in NUMBER_TYPES}

    def covers(self, trace: Trace) -> bool:
        """Lines and habits that have come to light since may read what it has not looked at."""
        return _extent_of(trace) <= self._extent

    def objection(self) -> str | None:
        """A lasting change is one, unless it is that of GPU arrays, which a replay can store."""
        reach = self._reach
        self._untouched = {key for key, mark in self._marks.items() if _mark(reach.handed_on[key]) == mark}
        changed = [each.path for each in reach.handed_on.values() if not each.holds()]
        for _, slot, now in changed_slots(reach):
            is_array = self._arrays[slot.place] is not None or is_movable(now)
            changed += [slot.path] * (slot.place[0] in reach.handed_on and not is_array)
        return f"it changes {changed[0]} on the host, or another thread does" if changed else None

    def compare(self, holes: Sequence[Any]) -> None:
        """`differences` gets the origins of all that is not as it was before that call."""
        reach = self._reach
        self.differences: set[Any] = {i for i, x in enumerate(holes) if _contents_if_small(x) != self._holes[i]}
        for slot in [slot for _, slot, _ in changed_slots(reach)] + reach.inputs:
            if slot.is_read and ((before := self._arrays[slot.place]) is None or before != _described(slot.current())):
                self.differences.add(slot.place)
        self.differences.update([(id(each.subject), None) for each in reach.facts if not each.holds()])
        del self._reach  # It holds that call's arrays.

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
