"""Lets a group compute an operand itself, where that costs less than storing and loading it.

This is what fuses through slices, broadcasts and repeats, whose readers see other elements than the writer has at
hand. It also decides what forward saves for backward.
"""

import collections
from collections.abc import Container
from typing import Any, NamedTuple

from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.ir.program import Gather, Group, Indexed, Map, Member, Program
from dynchain.backends.ir.views import CACHE_BYTES, Buffer, Storage, View
from dynchain.compiler.analysis import costs
from dynchain.compiler.analysis.axes import Location, locate_either_way, moving_to, simplest
from dynchain.compiler.analysis.order import Writes
from dynchain.compiler.passes.fuse import checked
from dynchain.compiler.passes.simplify import drop_dead, pruned

_SMALL = 64 << 10
"""Such a result costs nothing to store, if its kernel has to run anyway. A chain of them is not to be run afresh."""


def recompute(program: Program) -> Program:
    editor = _Editor(program)
    for at in reversed(range(len(program.instructions))):
        tried: set[Any] = set()
        while type(source := editor.instructions[at]) is Group and source.tiling is None:
            untried = [view for view in source.overwrites if view.buffer.is_temporary and _key(view) not in tried]
            if not untried:
                break
            tried.add(_key(untried[-1]))
            editor.consider(at, source, untried[-1])
    return drop_dead(program.with_instructions(editor.instructions))


def _key(view: View) -> tuple[Any, ...]:
    """The same however the axes are split."""
    return view.buffer, view.offset, view.size


def _changes_with_each_row(view: View, reader: Group) -> bool:
    """Whether a thread has other cells of it for each of its elements, as of each sample's channels."""
    strides = max(reader.reads, key=lambda each: each.size).strides
    is_for_columns = len(view.axes) < 2 or any(each.axes.isdisjoint(view.axes) for each in reader.reductions)
    return not is_for_columns and 1 in strides and strides.index(1) in view.axes


class _Recipe(NamedTuple):
    """The members of the source that a reader would run, by number, and the views that it would load for them."""

    members: frozenset[int]
    loads: frozenset[View]


class _Editor:
    def __init__(self, program: Program) -> None:
        self.instructions: list[Any] = list(program.instructions)
        self.writes, self.outputs = Writes(program.instructions), {view.buffer for view in program.outputs}
        self.readers: dict[Buffer, set[int]] = collections.defaultdict(set)
        for at, each in enumerate(program.instructions):
            for view in each.reads:
                self.readers[view.buffer].add(at)

    def put(self, at: int, group: Group | None) -> None:
        for view in self.instructions[at].reads:
            self.readers[view.buffer].discard(at)
        self.instructions[at] = group
        for view in group.reads if group else ():
            self.readers[view.buffer].add(at)

    def later_reads(self, at: int, view: View) -> list[tuple[int, View]]:
        positions = sorted(reader for reader in self.readers[view.buffer] if reader > at)
        return [(reader, x) for reader in positions for x in self.instructions[reader].reads if x.overlaps(view)]

    def is_needed(self, at: int, view: View) -> bool:
        return not view.buffer.is_temporary or view.buffer in self.outputs or bool(self.later_reads(at, view))

    def consider(self, at: int, source: Group, result: View) -> None:
        """Have the readers of `result` compute it: all of them if that pays, or else those for which it does."""
        if source.reductions and result.nbytes < _SMALL:
            return
        reads = self.later_reads(at, result)
        if not reads or len(reads) > 64 or not any(type(self.instructions[reader]) is Group for reader, _ in reads):
            return
        gains: dict[tuple[int, tuple[Any, ...]], float] = {}
        for reader, view in reads:
            if (found := self._option(at, source, result, reader, view)) is not None:
                gains[reader, _key(view)] = found[0]
        if len(gains) == len(reads) and result.buffer not in self.outputs:
            rest = pruned(source, lambda view: view != result and self.is_needed(at, view))
            spared = costs.loaded(source) - (costs.loaded(rest) if rest else 0)
            if sum(gains.values()) + result.nbytes + spared + costs.LAUNCH * (rest is None) > 0:
                gains = dict.fromkeys(gains, 1)
        for (reader, key), gain in gains.items():
            for view in [view for view in self.instructions[reader].reads if _key(view) == key][: gain > 0]:
                if (found := self._option(at, source, result, reader, view)) is not None:
                    group = self.instructions[reader]
                    try:
                        self.put(reader, with_members(group, view, source, result, found[1], found[2].members))
                    except Unfit:
                        continue
        if any(gain > 0 for gain in gains.values()):
            self.put(at, pruned(source, lambda view: self.is_needed(at, view)))

    def _option(
        self, at: int, source: Group, result: View, position: int, view: View
    ) -> tuple[float, Location, _Recipe] | None:
        """The bytes that a reader would gain by computing `view`, and how it would."""
        reader = self.instructions[position]
        if type(reader) is not Group or reader.tiling is not None:
            return None
        if any(isinstance(member, Indexed) and member.cell.buffer is view.buffer for member in reader.members):
            return None
        latest, written = self.writes.latest(view, position)
        if latest != at or written is None or (location := locate_either_way(view, result)) is None:
            return None
        at_hand, change = set(map(moving_to(location.split), filter(reader.spans, reader.reads))), location.change
        is_summed_along = any(each.axes == view.axes for each in reader.reductions)
        # Only some of what is broadcast is computed just once for a thread, and little where it sums long rows.
        sharing = 2 if is_summed_along or _changes_with_each_row(view, reader) else 8

        def cost(recipe: _Recipe) -> float:
            total = 0.0
            for load in recipe.loads:
                if (moved := change(load)) not in at_hand:
                    total += moved.nbytes + load.nbytes * (load in source.writes and not self.is_needed(at, load))
            for number in recipe.members:
                member: Any = source.members[number]
                count = max(change(member.writes[0]).size, reader.size / sharing)
                if type(member) is Gather:
                    total += change(member.value).nbytes * (0.5 if member.table.nbytes < CACHE_BYTES else 1)
                else:
                    total += count * costs.INSTRUCTION * costs.instructions_in(member.formula)
            return total

        known: dict[tuple[View, int], _Recipe | None] = {}
        # To leave half of a vector's work to each row that it is summed along would save neither launch nor memory.
        is_all_or_none = is_summed_along and result.nbytes < _SMALL and view.size < reader.size

        def obtain(wanted: View, before: int, may_load: bool = True) -> _Recipe | None:
            """The cheapest way to the value that `wanted` has before the source's member `before`."""
            if wanted.buffer.storage is Storage.POSITIONS:
                return _Recipe(frozenset(), frozenset())
            writers = [number for number, member in enumerate(source.members) if wanted in member.writes]
            maker = max([number for number in writers if number < before], default=-1)
            if (wanted, maker) not in known:
                options = []
                is_final = maker == max(writers, default=-1) and wanted.buffer.is_in_memory
                may_load &= not (is_all_or_none and writers) or self.is_needed(at, wanted)
                if may_load and is_final and self.writes.is_unchanged(wanted, at + bool(writers), position):
                    options.append(_Recipe(frozenset(), frozenset([wanted])))
                member = source.members[maker]
                is_pure = type(member) is Map or (
                    type(member) is Gather and self.writes.is_unchanged(member.table, at, position)
                )
                if maker >= 0 and is_pure:
                    parts: list[Any] = [obtain(operand, maker) for operand in filter(source.spans, member.reads)]
                    if all(parts):
                        members, loads = (frozenset().union(*[part[i] for part in parts]) for i in (0, 1))
                        options.append(_Recipe(members | {maker}, loads))
                known[wanted, maker] = min(options, key=cost, default=None)
            return known[wanted, maker]

        recipe = obtain(result, len(source.members), may_load=False)
        return None if recipe is None else (view.nbytes - cost(recipe), location, recipe)


def with_members(
    reader: Group, view: View, source: Group, result: View, location: Location, numbers: Container[int]
) -> Group:
    """`reader`, computing `view` by those members of `source`. Raises `Unfit` if that cannot be one kernel."""
    split, change = moving_to(location.split), location.change
    registers: dict[View, View] = {}

    def private(written: View) -> View:
        registers[written] = change(written).on(Buffer(0, Storage.REGISTERS))
        return registers[written]

    members: list[Member] = []
    for number, member in enumerate(source.members):
        if number in numbers:
            members.append(member.with_views(lambda read: registers.get(read) or change(read), private))
        else:
            for written in member.writes:
                registers.pop(written, None)
    computed: View | None = registers[result]
    for member in reader.members:
        members.append(member.with_views(lambda read: computed if computed and read == view else split(read), split))  # noqa: B023
        computed = None if view in member.writes else computed
    return checked(simplest(members))
