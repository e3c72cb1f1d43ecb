"""Where a graph finds the arrays that its step reaches, such as the weights, when the program rebinds them.

The program stays as it is, and gets a new graph for the new addresses. Arrays that keep changing get homes of their
own, and are copied in and back at each call until they settle. An array that has been replaced is never touched again.
"""

import bisect
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.intake import Copier
from dynchain.backends.layout import axis_order
from dynchain.compiler.guards.slots import Place
from dynchain.compiler.inputs import VECTOR_BYTES, Ranges, overlapping, private_bytes, span
from dynchain.compiler.trees import flatten
from dynchain.utils._dtypes import Array

_ALIGNMENT = 256
"""Kernels and plans were chosen for an address's remainder by this."""
_CALM_CALLS, _MOST_CALM_CALLS = 32, 1024
"""So many calls, and more after each move, pay for a new graph."""
_REMEMBERED = 16


class Moves:
    """From old homes to new ones, which are dense."""

    def __init__(self, pairs: Iterable[tuple[Array, Array]]) -> None:
        self.pairs = sorted(pairs, key=lambda pair: (runtime.pointer(pair[0]), pair[0].nbytes))
        self._starts = [runtime.pointer(old) for old, _ in self.pairs]

    def _find(self, address: int) -> tuple[Array, int] | None:
        at = bisect.bisect(self._starts, address) - 1
        is_inside = at >= 0 and address - self._starts[at] < self.pairs[at][0].nbytes
        return (self.pairs[at][1], address - self._starts[at]) if is_inside else None

    def address(self, address: int) -> int:
        return runtime.pointer(found[0]) + found[1] if (found := self._find(address)) else address

    def array(self, x: Array) -> Array:
        """The same view of the new home, or `x` itself if it lies in no old one."""
        found = x.size and self._find(runtime.pointer(x))
        return graphs.view(*found, x.shape, x.dtype, x.strides) if found else x


class Homes:
    """Of one replay. The lists are replaced and never edited, as a part's calls keep them for their backward."""

    def __init__(self, replay: Any) -> None:
        self._replay, self._keeps_bits = weakref.proxy(replay), replay.executable.keeps_bits
        self.arrays: list[Array] = list({id(x.value): x.value for x in replay.guards.gpu_arrays}.values())
        """Those that the graph uses."""
        self.given = self.arrays
        """Between `fit` and the end of that call, those that the program has."""
        self.copied: list[int] = []
        """The numbers of those that differ between the two."""
        self._layouts = [flatten(x, []) for x in self.arrays]
        self._slots = replay.guards.slots_of(self.arrays)
        self._calm_from, self._patience = 0, _CALM_CALLS
        self._harmless: set[tuple[int, ...]] = set()
        self._latest: list[weakref.ref[Array]] = []

    @property
    def restless(self) -> set[Place]:
        return {slot.place for i in self.copied for slot in self._slots[i]}

    def present(self) -> list[Array]:
        """What the program has now in the arrays' places."""
        return [slot.current() for slots in self._slots for slot in slots]

    def follow(self, may_copy: bool) -> list[Array]:
        """Take up the arrays that have been rebound, if all can be. Gives the old ones."""
        copied = set(self.copied)
        changed = [
            i
            for i, (slots, home) in enumerate(zip(self._slots, self.arrays))
            if i not in copied and any(slot.current() is not home for slot in slots)
        ]
        if not (changed and self._movable.issuperset(changed)):
            return []
        now = self._current(numbers := self.copied + changed)
        if now is None or not self._are_apart(numbers, now, self._others(numbers)):
            return []
        old, is_calm = [self.arrays[i] for i in changed], self._replay.count >= self._calm_from and not copied
        self._move({i: now[i] if (is_calm or not may_copy) and self._suits(i, now) else None for i in changed})
        return old

    def fit(self, arguments: Sequence[Array]) -> bool:
        """Whether copies will do for the arrays that the program has now."""
        if (now := self._current(self.copied)) is None:
            return False
        sources = [now[i] for i in self.copied]
        key = tuple(map(runtime.pointer, [*arguments, *sources]))
        if key not in self._harmless:
            if not self._are_apart(self.copied, now, self._staying, Ranges(map(span, arguments))):
                return False
            self._harmless = {key} if len(self._harmless) == _REMEMBERED else self._harmless | {key}
        if not self._latest or any(x is not earlier() for x, earlier in zip(sources, self._latest)):
            self._latest, self._calm_from = list(map(weakref.ref, sources)), self._replay.count + self._patience
        self.given = now
        return True

    def stop_copying_steady_arrays(self) -> None:
        """After `fit`: arrays that have long stayed the same are used where they lie."""
        if self._replay.count >= self._calm_from:
            given = self.given
            self._move({i: given[i] for i in self.copied if self._suits(i, given)})
            self.given = given if self.copied else self.arrays

    def copy_in(self, given: Sequence[Array]) -> None:
        self._copy_in(self._addresses, [runtime.pointer(given[i]) for i in self.copied])

    def copy_back(self) -> None:
        targets, sources = ([runtime.pointer(x[i]) for i in self._written] for x in (self.given, self.arrays))
        self._copy_back(targets, sources)

    def bring(self, given: list[Array]) -> None:
        """For a backward: have the homes hold what an earlier call was `given`."""
        if given is not self.arrays:
            pairs = enumerate(zip(given, self.arrays))
            if others := [i for i, (x, home) in pairs if x is not home and i not in self.copied]:
                self._move(dict.fromkeys(others))
            if self.copied:
                self.copy_in(given)

    def is_own(self, array: Array) -> bool:
        """Whether it lies in a home that the next call writes over."""
        return bool(self.copied) and self._own.meet(*span(array))

    def _current(self, numbers: Iterable[int]) -> list[Array] | None:
        """`arrays`, with the program's present ones at those numbers. None if any is not like the recorded one."""
        now = self.arrays.copy()
        for i in numbers:
            first, *others = self._slots[i]
            now[i] = x = first.current()
            if flatten(x, []) != self._layouts[i] or any(slot.current() is not x for slot in others):
                return None
            if self._keeps_bits and (runtime.pointer(x) - runtime.pointer(self.arrays[i])) % VECTOR_BYTES:
                return None
        return now

    def _others(self, numbers: Iterable[int]) -> Ranges:
        """The memory that the recording knows, but for the homes with these numbers."""
        own = Ranges([span(self.arrays[i]) for i in numbers])
        spans = [*map(span, self.arrays), *self._replay.executable.fixed_spans()]
        return Ranges([each for each in spans if not own.meet(*each)])

    @staticmethod
    def _are_apart(numbers: Iterable[int], now: Sequence[Array], *others: Ranges) -> bool:
        spans = [span(now[i]) for i in numbers]
        is_shared = any(len(run) > 1 for run in overlapping(spans))
        return not (is_shared or any(ranges.meet(*each) for ranges in others for each in spans))

    def _suits(self, i: int, given: Sequence[Array]) -> bool:
        return (runtime.pointer(given[i]) - runtime.pointer(self.arrays[i])) % _ALIGNMENT == 0

    @functools.cached_property
    def _movable(self) -> set[int]:
        """Those that the graph reaches by no other way."""
        spans, pinned = list(map(span, self.arrays)), Ranges(self._replay.pinned_spans())
        shared = {i for run in overlapping(spans) if len(run) > 1 for i in run}
        ends = {end for low, high in spans if low < high for end in (low, high)}
        edges = Ranges([(end - 1, end) for end in ends])
        straddling = Ranges([x for x in self._replay.executable.fixed_spans() if edges.meet(x[0], x[1] - 1)])
        return {
            i
            for i, (each, x) in enumerate(zip(spans, self.arrays))
            if not (i in shared or axis_order(x) is None or pinned.meet(*each) or straddling.meet(*each))
        }

    def _own_home(self, i: int) -> Array:
        """The function's recordings share it."""
        layout, remainder = self._layouts[i], runtime.pointer(self.arrays[i]) % _ALIGNMENT
        shared, key = self._replay.memory.homes, (self._slots[i][0].place, layout, remainder)
        if (home := shared.get(key)) is None:
            room = private_bytes(self.arrays[i].nbytes + _ALIGNMENT)
            offset = (remainder - runtime.pointer(room)) % _ALIGNMENT
            home = shared[key] = graphs.view(room, offset, layout.shape, layout.dtype, layout.strides)
        return home

    def _move(self, targets: Mapping[int, Array | None]) -> None:
        """To those arrays, or for None to homes of their own."""
        replay, before = self._replay, self.arrays
        self._patience = min(2 * self._patience, _MOST_CALM_CALLS)
        self._calm_from = replay.count + self._patience
        if not targets:
            return
        new = {i: self._own_home(i) if x is None else x for i, x in targets.items()}
        self.arrays = [new.get(i, x) for i, x in enumerate(before)]
        self.copied = sorted({*self.copied} - {*targets} | {i for i, x in targets.items() if x is None})
        self.given, self._latest = self.arrays, []
        moves = Moves([(before[i], x) for i, x in new.items()])
        replay.guards.rebind(moves.pairs, self.restless)
        replay.move(moves)
        written = Ranges(replay.written)
        self._written = [i for i in self.copied if written.meet(*span(self.arrays[i]))]
        self._copy_in, self._copy_back = (
            Copier([self.arrays[i].nbytes for i in numbers]) for numbers in (self.copied, self._written)
        )
        self._addresses = [runtime.pointer(self.arrays[i]) for i in self.copied]
        self._own = Ranges([span(self.arrays[i]) for i in self.copied])
        self._staying, self._harmless = self._others(self.copied), set()
