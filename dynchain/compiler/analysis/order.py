"""Which instructions must precede which."""

import bisect
import collections
from collections.abc import Callable, Iterable, Sequence

from dynchain.backends.ir.program import Foreign, Instruction
from dynchain.backends.ir.views import Buffer, Storage, View

_LONGEST_SEARCH = 128
"""Writes to one buffer that are told apart. Beyond these all count as overlapping, which keeps the time linear."""
_NEAR, _LITTLE_BYTES = 64, 8 << 20


class Writes:
    """The writes of some instructions, by position."""

    def __init__(self, instructions: Sequence[Instruction | None]) -> None:
        self._by_buffer: dict[Buffer, list[tuple[int, View]]] = collections.defaultdict(list)
        self._foreign = {at: each for at, each in enumerate(instructions) if type(each) is Foreign}
        self._foreign_places = list(self._foreign)
        for at, each in enumerate(instructions):
            for view in each.writes if each else ():
                self._by_buffer[view.buffer].append((at, view))

    def to(self, buffer: Buffer) -> list[tuple[int, View]]:
        return self._by_buffer.get(buffer, [])

    def latest(self, view: View, before: int) -> tuple[int, View | None]:
        """The position of the last write that may touch `view`, or -1; and what it wrote, if that is known."""
        found: tuple[int, View | None] = -1, None
        writes = self.to(view.buffer)
        stop = bisect.bisect_left(writes, before, key=lambda write: write[0])
        for number in range(stop - 1, -1, -1):
            if (is_far := stop - number > _LONGEST_SEARCH) or writes[number][1].overlaps(view):
                found = writes[number][0], None if is_far else writes[number][1]
                # Of a group's several writes, none says what the whole view holds.
                alongside = [other for at, other in writes[max(number - 64, 0) : number] if at == found[0]]
                if any(other.overlaps(view) for other in alongside):
                    found = found[0], None
                break
        if view.buffer.storage is Storage.FIXED and self._foreign:
            return max(found, (self._latest_foreign(view.buffer, before), None), key=lambda write: write[0])
        return found

    def _latest_foreign(self, buffer: Buffer, before: int) -> int:
        stop = bisect.bisect_left(self._foreign_places, before)
        for number in range(stop - 1, -1, -1):
            at = self._foreign_places[number]
            if stop - number > _LONGEST_SEARCH or self._foreign[at].may_touch(buffer.allocation):
                return at
        return -1

    def is_unchanged(self, view: View, first: int, last: int) -> bool:
        """Whether no instruction from `first` to `last`, both included, writes to it."""
        return self.latest(view, last + 1)[0] < first


def readers(instructions: Iterable[Instruction | None]) -> dict[Buffer, list[int]]:
    """The position of each read of each buffer, so one may come twice."""
    found = collections.defaultdict(list)
    for at, each in enumerate(instructions):
        for view in each.reads if each else ():
            found[view.buffer].append(at)
    return found


def dependencies(instructions: Sequence[Instruction]) -> list[set[int]]:
    """For each instruction, earlier ones that it must follow. The rest follows from theirs."""
    writes: dict[Buffer, list[tuple[int, View | None]]] = collections.defaultdict(list)
    reads: dict[Buffer, list[tuple[int, View | None]]] = collections.defaultdict(list)
    on_fixed: set[int] = set()
    foreign: set[int] = set()
    found = []
    for at, each in enumerate(instructions):
        earlier: set[int] = set()
        if type(each) is Foreign:
            earlier, on_fixed, foreign = on_fixed | foreign, set(), {at}
        elif any(view.buffer.storage is Storage.FIXED for view in each.reads + each.writes):
            earlier |= foreign
            on_fixed.add(at)
        for view in dict.fromkeys(each.reads):
            earlier.update([i for i, other in writes[view.buffer] if other is None or other.overlaps(view)])
            if view not in each.writes:
                reads[view.buffer].append((at, view))
        for view in dict.fromkeys(each.writes):
            accesses = writes[view.buffer] + reads[view.buffer]
            if view.is_whole or len(accesses) > 4 * _LONGEST_SEARCH:
                earlier.update([i for i, _ in accesses])
                writes[view.buffer], reads[view.buffer] = [(at, None)], []
            else:
                earlier.update([i for i, other in accesses if other is None or other.overlaps(view)])
                for own in (writes, reads):
                    own[view.buffer] = [access for access in own[view.buffer] if access[1] != view]
                writes[view.buffer].append((at, view))
        found.append(earlier - {at})
    return found


class Graph:
    """Instructions as nodes that can be merged, in an order that stays legal. A node is its first position."""

    def __init__(self, instructions: Sequence[Instruction], outputs: Iterable[View]) -> None:
        self.nodes: dict[int, Instruction] = dict(enumerate(instructions))
        self._before = dependencies(instructions)
        self._after: list[set[int]] = [set() for _ in instructions]
        for node, earlier in enumerate(self._before):
            for other in earlier:
                self._after[other].add(node)
        self._order: list[int | None] = list(range(len(instructions)))
        self.position = list(range(len(instructions)))
        self._merged_into = list(range(len(instructions)))
        self._outputs = {view.buffer for view in outputs}

    def instructions(self) -> list[Instruction]:
        return [self.nodes[node] for node in self._order if node is not None]

    def find(self, node: int) -> int:
        while (parent := self._merged_into[node]) != node:
            self._merged_into[node] = node = self._merged_into[parent]
        return node

    def are_neighbours(self, first: int, second: int) -> bool:
        return second in self._after[first]

    def _between(self, start: int, stop: int, edges: list[set[int]]) -> set[int] | None:
        """What lies on `edges` from `start`, short of `stop`'s position. None if one of those leads to `stop`."""
        position = self.position
        low, high = sorted((position[start], position[stop]))
        found = {node for node in edges[start] if low < position[node] < high}
        pending = list(found)
        while pending:
            if stop in (onward := edges[pending.pop()]):
                return None
            new = [node for node in onward if low < position[node] < high and node not in found]
            found.update(new)
            pending += new
        return found

    def _held(self, views: Iterable[View]) -> int:
        return sum(view.nbytes for view in views if view.buffer.is_temporary and view.buffer not in self._outputs)

    def plan_merge(
        self, first: int, second: int, may_move: Callable[[Instruction], bool] = lambda each: True, near: int = _NEAR
    ) -> tuple[bool, set[int]] | str:
        """Whether `first` sinks to `second` or that rises, and what goes along. Or else why they cannot meet.

        Unless they are `near`, the move may keep only little memory for longer.
        """
        if (following := self._between(first, second, self._after)) is None:
            return "other work lies between the two"
        preceding = self._between(second, first, self._before)
        assert preceding is not None
        options: list[tuple[int, int, bool, set[int]]] = []
        for sinks, moved in ((False, preceding), (True, following)):
            if sinks and moved and options:  # It would be as if all that stays had risen.
                break
            if all(may_move(self.nodes[node]) for node in moved):
                # What moves down keeps its operands for longer, and what moves up its results.
                nodes = [self.nodes[node] for node in (first if sinks else second, *moved)]
                made, used = [x for each in nodes for x in each.writes], [x for each in nodes for x in each.reads]
                inner = {view.buffer for view in (made if sinks else used)}
                held = self._held([x for x in used if x.buffer not in inner] if sinks else made)
                options.append((held, len(moved), sinks, moved))
        if not options:
            return "other work would have to move"
        held, _, sinks, moved = min(reversed(options), key=lambda option: option[:2])
        if held > _LITTLE_BYTES and self.position[second] - self.position[first] > near:
            return "they are far apart, and memory would be held in between"
        return sinks, moved

    def merge(self, first: int, second: int, merged: Instruction, plan: tuple[bool, set[int]]) -> None:
        """`merged` takes the place of both, as the node `first`."""
        (sinks, moved), order, position = plan, self._order, self.position
        low, high = position[first], position[second]
        if moved:
            staying = [node for node in order[low + 1 : high] if node not in moved]
            going = sorted(moved, key=position.__getitem__)
            order[low : high + 1] = [None, *staying, first, *going] if sinks else [*going, first, *staying, None]
        else:
            order[low], order[high] = (None, first) if sinks else (first, None)
        for at in range(low, high + 1) if moved else (low, high):
            if (node := order[at]) is not None:
                position[node] = at
        for own, others in ((self._before, self._after), (self._after, self._before)):
            for node in own[second]:
                others[node].discard(second)
                others[node].add(first)
            own[first] = (own[first] | own[second]) - {first, second}
        self._before[first] -= {first, second}
        self.nodes[first], self._merged_into[second] = merged, first
        del self.nodes[second]
