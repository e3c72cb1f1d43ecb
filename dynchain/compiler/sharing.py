"""A recording gets copies of the containers and host arrays it is given. One that it also reaches may not change."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from dynchain.compiler.guards.checks import Guards
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Fact, Slot, buffer_contents, fact
from dynchain.compiler.guards.trace import Watch
from dynchain.compiler.stand_ins import StandIns, holds, items_of

CHANGES_A_SHARED_CONTAINER = "it changes a list or a dict that it is given, and also reaches in another way"
_CHANGES_A_SHARED_ARRAY = "it changes a NumPy array, and is given one that it also reaches in another way"


def _ids_in(reach: Reach, slots: Sequence[Slot]) -> set[int]:
    return {*reach.seen, *[id(x) for slot in slots for x in (slot.container, slot.value)]}


class HostArrays:
    """The NumPy arrays among a call's `holes`, the buffers that the step reaches, and whether any share memory.

    The recording is given the `stand_ins`. It can change only those that are copies.
    """

    def __init__(self, holes: Sequence[Any], stand_ins: Sequence[Any], reach: Reach) -> None:
        self._given = [i for i, x in enumerate(holes) if type(x) is numpy.ndarray]
        self._copied = [i for i in self._given if type(stand_ins[i]) is numpy.ndarray]
        self._reached = [x.subject for x in reach.facts if x.measure is buffer_contents]
        self.need_checking = bool(self._given and self._reached) or (len(self._given) > 1 and bool(self._copied))
        self._were_shared = self._are_shared(holes)

    def _are_shared(self, holes: Sequence[Any]) -> bool:
        pairs = [(holes[i], x) for x in self._reached for i in self._given]
        pairs += [(holes[i], holes[j]) for j in self._copied for i in self._given if i != j]
        return any(itertools.starmap(numpy.may_share_memory, pairs))

    def were_watched(self, holes: Sequence[Any]) -> bool:
        """Whether the recording stands for a call with these. If any were shared in it, none has changed at all."""
        return self._were_shared or not (self.need_checking and self._are_shared(holes))

    def to_watch(self, stand_ins: Sequence[Any]) -> list[Fact]:
        arrays = [*self._reached, *[stand_ins[i] for i in self._copied]] if self._were_shared else []
        return [fact(buffer_contents, x, "") for x in arrays]


@contextlib.contextmanager
def watching_shared(
    given: Sequence[Any], arrays: Sequence[Fact], stand_ins: StandIns, reach: Reach, watch: Watch
) -> Iterator[None]:
    """Ends the recording right after such a change, since the step may go on to undo it."""
    ways = collections.Counter([*map(id, given), *_ids_in(reach, reach.slots)])
    pairs = [(x, copy) for x, (copy, _) in zip(given, stand_ins.containers, strict=True) if ways[id(x)] > 1]
    shared = [(x, items_of(x)) for pair in pairs for x in pair]

    def check() -> None:
        if not all(holds(*each) for each in shared):
            watch.end(NotReplayable(CHANGES_A_SHARED_CONTAINER))
        if not all(each.holds() for each in arrays):
            watch.end(NotReplayable(_CHANGES_A_SHARED_ARRAY))

    watch.check = check if shared or arrays else None
    try:
        yield
    finally:
        watch.check = None
    check()


class Sharing:
    """Which of a call's containers, known by their ids, a recording stands for. It has watched those it was `given`."""

    def __init__(self, given: Sequence[Any], reach: Reach, guards: Guards) -> None:
        self.stored_into = {id(slot.container) for slot in guards.written}
        self._reached = _ids_in(reach, guards.fixed) | self.stored_into  # The guards keep these alive.
        self._recorded = self._shared(list(map(id, given)))

    def is_absent(self, ids: list[int]) -> bool:
        return self._reached.isdisjoint(ids) and (len(ids) < 2 or len(set(ids)) == len(ids))

    def was_watched(self, ids: list[int]) -> bool:
        return self.is_absent(ids) or self._shared(ids) <= self._recorded

    def _shared(self, ids: list[int]) -> set[int]:
        counts = collections.Counter(ids)
        return {number for number, each in enumerate(ids) if each in self._reached or counts[each] > 1}
