"""A recording gets copies of the containers and host arrays it is given. One that it also reaches may not change."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from dynchain.compiler.guards.checks import Guards
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Slot
from dynchain.compiler.guards.trace import Watch
from dynchain.compiler.stand_ins import StandIns, holds, items_of

CHANGES_A_SHARED_CONTAINER = "it changes a list or a dict that it is given, and also reaches in another way"


def _ids_in(reach: Reach, slots: Sequence[Slot]) -> set[int]:
    return {*reach.seen, *[id(x) for slot in slots for x in (slot.container, slot.value)]}


@contextlib.contextmanager
def watching_shared(
    given: Sequence[Any], holes: Sequence[Any], stand_ins: StandIns, reach: Reach, watch: Watch
) -> Iterator[None]:
    """Ends the recording right after such a change, since the step may go on to undo it.

    Any NumPy array that the step reaches may be what a later call gives for one of the `holes`.
    """
    ways = collections.Counter([*map(id, given), *_ids_in(reach, reach.slots)])
    pairs = [(x, copy) for x, (copy, _) in zip(given, stand_ins.containers, strict=True) if ways[id(x)] > 1]
    shared = [(x, items_of(x)) for pair in pairs for x in pair]
    arguments = [x for x in holes if type(x) is numpy.ndarray]
    arrays = [x for x in reach.handed_on.values() if arguments and isinstance(x.subject, numpy.ndarray)]

    def check() -> None:
        if not all(holds(*each) for each in shared):
            watch.end(NotReplayable(CHANGES_A_SHARED_CONTAINER))
        for each in arrays:
            if not each.holds():
                watch.end(NotReplayable(f"it changes {each.path} on the host"))

    watch.check = check if shared or arrays else None
    watch.checks_within_lines = bool(shared) or any(
        numpy.may_share_memory(x.subject, y) for x in arrays for y in arguments
    )
    try:
        yield
    finally:
        watch.check, watch.checks_within_lines = None, False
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
