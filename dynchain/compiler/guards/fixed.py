"""The guards that hold for as long as nothing has changed, tested in bulk.

Most are about the entries of a dict or the class of an object. CPython keeps a word for each, its stamp, that differs
after any change. All stamps are read at once, and a guard is tested only when one of its own has moved.
"""

import collections
import gc
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from dynchain.compiler.guards.matching import Source
from dynchain.compiler.guards.slots import Fact, Members, Slot
from dynchain.compiler.guards.stamps import CLASS, COUNTER, WORD, has_stamps, reader
from dynchain.compiler.trees import same

Guard = Slot | Fact
_FIRST_PATIENCE = 32
_KEYS, _BOUNDARY = type(dict[str, Any]().keys()), (object(),)


def _stamps_of(guard: Guard) -> list[int]:
    """The addresses of the words of which one changes if the guard's answer does. Empty if there are none."""
    tables: Sequence[Any] = ()
    if isinstance(guard, Slot):
        if type(guard.key) in (str, int):
            tables = [guard.container.members if type(guard.container) is Members else guard.container]
    elif guard.measure is type:
        return [id(guard.subject) + CLASS]
    elif guard.measure is len or guard.measure is tuple:
        tables = [guard.subject]
    elif type(keys := getattr(guard.measure, "__self__", None)) is _KEYS and type(guard.subject) is frozenset:
        tables = [keys.mapping]
    else:
        tables = guard.tables
    tables = [gc.get_referents(x)[0] if type(x) is types.MappingProxyType else x for x in tables]
    return [id(x) + COUNTER for x in tables] if {*map(type, tables)} == {dict} else []


def holds(guard: Guard) -> bool:
    return same(guard.value, guard.current()) if isinstance(guard, Slot) else guard.holds()


class Fixed:
    """The guards of `restless` dicts, which change at most calls, are tested each time, as are those without stamps.

    Other dicts are found to be restless as calls go by.
    """

    def __init__(self, guards: Sequence[Guard], restless: Iterable[Any] = ()) -> None:
        self._guards = guards
        self._restless = {id(x) + COUNTER for x in restless}
        self._moves: collections.Counter[int] = collections.Counter()
        self._rechecks, self._patience = 0, _FIRST_PATIENCE
        self._divide()

    def _divide(self) -> None:
        by_stamp: dict[int, list[Guard]] = {}
        others, uses_stamps = [], has_stamps()
        for guard in self._guards:
            if uses_stamps and (stamps := _stamps_of(guard)) and self._restless.isdisjoint(stamps):
                for address in stamps:
                    by_stamp.setdefault(address, []).append(guard)
            else:
                others.append(guard)
        self._stamped, self._test = list(by_stamp.items()), _test_of(others)
        self._read: Callable[[], numpy.ndarray] = reader(by_stamp) if by_stamp else numpy.empty(0).view
        self._stamps = bytes(WORD * len(by_stamp))
        """As they were just before all their guards were last found to hold."""

    def hold(self) -> bool:
        try:
            return self._test() is True and (self._read().tobytes() == self._stamps or self._recheck())
        except Exception:  # Something has been deleted.
            return False

    def _recheck(self) -> bool:
        stamps = self._read()
        moved = [self._stamped[i] for i in (stamps != numpy.frombuffer(self._stamps, "u8")).nonzero()[0].tolist()]
        if all_hold := all(map(holds, {id(x): x for _, guards in moved for x in guards}.values())):
            self._stamps = stamps.tobytes()
        self._note_moves([address for address, _ in moved])
        return all_hold

    def _note_moves(self, addresses: list[int]) -> None:
        self._moves.update(addresses)
        self._rechecks += 1
        if self._rechecks == self._patience:
            if restless := [address for address, count in self._moves.items() if 2 * count >= self._patience]:
                self._restless.update(restless)
                self._patience *= 2
                self._divide()
            self._moves, self._rechecks = collections.Counter(), 0


def _test_of(guards: Sequence[Guard]) -> Callable[[], bool | None]:
    source, sets, members = Source(), list[Any](), list[Any]()
    for guard in guards:
        if isinstance(guard, Slot):
            source.require_unchanged(guard)
        elif guard.measure is tuple and type(guard.subject) is set and guard.value:
            sets += guard.subject, _BOUNDARY
            members += *guard.value, *_BOUNDARY
        else:
            source.require_fact(guard)
    if sets:  # The cycle collector lists the members of all in one call, in the order of iteration.
        source.require(f"{source.name(gc.get_referents)}(*{source.name(tuple(sets))}) == {source.name(members)}")
    return source.function("", "True")
