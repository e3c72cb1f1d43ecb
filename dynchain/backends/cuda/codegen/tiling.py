"""How the elements of a fused group are dealt out to threads.

A group's axes fall into three sets. The `across` axes include the one along which memory is contiguous, and a block's
`lanes` go along them. Its `rows` go along the `down` axes. Each index of the `outer` axes has blocks of its own. A
reduction is over all of the first set or all of the second. If one block has them whole, in registers, then later
members may use the result; otherwise each block leaves a part, for another kernel to finish.
"""

import collections
import contextlib
import math
from typing import NamedTuple

from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, ceil_power_of_two
from dynchain.backends.ir.program import Group, Indexed, Reduce, Scatter
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import View
from dynchain.utils._dtypes import Shape

_REGISTERS, _SPARE_REGISTERS = 65536, 32  # Of a multiprocessor; and what a thread needs for addresses and the like.
_MOST_VIEWS, _MOST_MEMBERS = 40, 160
_CACHED_BYTES = 4 << 20  # Below this a kernel's time is latency, and short runs of memory do no harm.
_BYTES_IN_FLIGHT = 64  # For each thread, to keep the memory busy.
_SMALL = 1 << 20  # Up to so many elements, vectors and unrolling would save a microsecond or two.
_RUN = 4
_ROW_LANES = (1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, 1025, 128))


class Tiling(NamedTuple):
    """A thread takes `vector` neighbours at each of `wide` places across, and that at `deep` places down.

    There are `tiles` blocks across and `chunks` down; each goes round until the chunks have covered all rows.
    """

    across: Shape
    down: Shape
    outer: Shape
    vector: int
    wide: int
    deep: int
    lanes: int
    rows: int
    tiles: int
    chunks: int
    streams: bool = False
    """Whether blocks go round."""
    transposes: bool = False
    """Whether a thread's places down are neighbours, because some arrays are contiguous that way."""
    resident: int = 1
    """Blocks to a multiprocessor that the registers must allow."""
    backwards: bool = False
    is_general: bool = False
    """Whether its kernel is to serve many shapes."""
    loads_at_once: bool = False
    """Whether the assembler is kept from putting loads off, which it does to make room for more blocks."""
    in_runs: bool = False
    """Whether a thread's places down are neighbours, so that a scatter can add up those that have one index."""

    def parts(self, reduction: Reduce) -> int:
        return self.tiles if self.is_across(reduction) else self.chunks

    def is_across(self, reduction: Reduce) -> bool:
        return reduction.axes == frozenset(self.across)


class Unfit(Exception):
    """Says why a group cannot be one kernel."""


DIFFERENT_AXES = "the reductions are along different axes"


def _as_in_its_table(member: Indexed) -> View:
    """What is moved to or from a table, with the same axis contiguous."""
    value, cell = member.value, member.cell
    if 1 not in cell.strides or value.strides[inner := cell.strides.index(1)] in (0, 1) or value.shape[inner] < 8:
        return value
    step, length = value.strides[inner], value.shape[inner]
    return value._replace(strides=tuple([1 if x == step else x * length if x < step else x for x in value.strides]))


class _Needs:
    """What a group asks of each thread."""

    def __init__(self, group: Group, multiprocessors: int, fastest: int | None = None) -> None:
        self.group, self.multiprocessors = group, multiprocessors
        self.used = {view for member in group.members for view in member.reads}
        self.reads = [
            *filter(group.spans, group.reads),
            *[_as_in_its_table(x) for x in group.members if isinstance(x, Indexed)],
        ]
        views = [*self.reads, *[view for view in group.overwrites if view not in self.used or view in group.reads]]
        if len(views) > _MOST_VIEWS or len(group.members) > _MOST_MEMBERS:
            raise Unfit("one kernel would be too long")
        self.nbytes = sum(view.nbytes for view in views)
        largest = max((view.size for view in views), default=0)
        self.large = [view for view in views if 4 * view.size > largest]
        votes: dict[int, int] = collections.Counter()
        for view in self.large:
            if 1 in view.strides:
                votes[view.strides.index(1)] += view.nbytes + (view not in group.reads)
        self.fastest = max(votes, key=votes.__getitem__, default=len(group.shape) - 1) if fastest is None else fastest
        moved = [*self.large, *[view for view in group.overwrites if view in self.used and 4 * view.size > largest]]
        self.crossed = [view for view in moved if view.strides[self.fastest] not in (0, 1) and 1 in view.strides]
        self.itemsize = max((view.dtype.itemsize for view in self.large), default=4)
        self.is_general = scope.shapes_vary
        self.is_scalar = self.is_general and group.size <= _SMALL
        """Whether it does without vectors and unrolling, so that one kernel serves any small shape."""
        is_large = group.size > (_SMALL if self.is_general else 4 * _SMALL)
        self.looks_up = is_large and any(isinstance(x, Indexed) for x in group.members)
        """Whether finding rows in tables is much of its work. Each lane repeats that, and atomics queue up."""
        self.vector = self.neighbours(self.itemsize, self.fastest)

    def neighbours(self, itemsize: int, axis: int) -> int:
        """How many a thread moves at once."""
        most = 1 if self.is_scalar else min(16 // itemsize, 8)
        count = math.gcd(most, self.group.shape[axis])
        return 1 if self.is_general and count < most else count

    def arrange(self, across: frozenset[int], down: frozenset[int]) -> None:
        shape, reads = self.group.shape, self.reads
        self.axes = (
            tuple(sorted(across, key=lambda axis: (axis == self.fastest, axis))),
            tuple(sorted(down)),
            tuple([axis for axis in range(len(shape)) if axis not in across | down]),
        )
        self.width, self.depth, self.slabs = (math.prod(shape[axis] for axis in axes) for axes in self.axes)
        self.width //= self.vector
        moving = [view for view in reads if view.strides[self.fastest]]
        everywhere = [view for view in moving if view.axes & down or not down]
        self.loaded = max(sum(view.dtype.itemsize for view in everywhere), 2) * self.vector
        """Bytes at each place."""
        self.per_cell = max(self.loaded / self.vector / 4, self._held_across_reductions(), 1)
        sums = sum(each.axes == down for each in self.group.reductions)
        self.per_column = sum(max(view.dtype.itemsize / 4, 1) for view in moving if view not in everywhere) + sums

    def _held_across_reductions(self) -> float:
        stages: dict[View, int] = {}
        held: dict[View, float] = {}
        for member in self.group.members:
            stage = max([stages.get(view, 0) for view in member.reads], default=0)
            for view in member.reads:
                if view.size == self.group.size and stages.get(view, 0) < stage:
                    held[view] = max(view.dtype.itemsize / 4, 1)
            stages.update(dict.fromkeys(member.writes, stage + (type(member) is Reduce)))
        return sum(held.values())

    def registers(self, wide: int, deep: int) -> int:
        return math.ceil(wide * self.vector * (deep * self.per_cell + self.per_column)) + _SPARE_REGISTERS

    def fits(self, wide: int, deep: int, threads: int) -> bool:
        return self.registers(wide, deep) <= min(_REGISTERS // bound(threads), 128) and wide * deep <= 16

    def unrolling(self, most: int, blocks_without: int, wide: int = 1, in_flight: int = _BYTES_IN_FLIGHT) -> int:
        """Places for each thread: enough loads in flight, as long as there are blocks for the whole card."""
        count = 1 if self.is_scalar else min(ceil_power_of_two(blocks(in_flight, self.loaded * wide)), most)
        fewest = 0 if self.is_general else 2 * self.multiprocessors
        while count > 1 and (blocks_without < count * fewest or self.registers(wide, count) > 96):
            count //= 2
        return count

    def tiling(self, wide: int, deep: int, lanes: int, rows: int) -> Tiling:
        tiles, chunks = blocks(self.width, wide * lanes), blocks(self.depth, deep * rows)
        return Tiling(*self.axes, self.vector, wide, deep, lanes, rows, tiles, chunks, is_general=self.is_general)

    def in_one_wave(self, tiling: Tiling) -> Tiling:
        """Where rows are only combined, and the card has room for all blocks, a thread should wait for memory once."""
        group, threads = self.group, tiling.lanes * tiling.rows
        moving = [view for view in self.reads if view.strides[self.fastest]]
        loads = sum(tiling.wide * (tiling.deep if view.size == group.size else 1) for view in moving)
        registers = _SPARE_REGISTERS + 6 * loads  # For each load, 16 bytes and their address.
        has_room = tiling.chunks * self.slabs <= _REGISTERS // (threads * registers) * self.multiprocessors
        is_plain = not self.is_general and all(x.size < group.size or x in self.used for x in group.writes)
        fits = registers <= min(_REGISTERS // bound(threads), 128)
        return tiling._replace(loads_at_once=is_plain and has_room and fits and loads > 1)

    def streaming(self, tiling: Tiling, few: int = 2) -> Tiling:
        """One wave of blocks, each with sums of its own. One block takes a `few` chunks, which spares a kernel."""
        registers = self.registers(tiling.wide, tiling.deep) + 8
        resident = min(max(_REGISTERS // (bound(tiling.lanes * tiling.rows) * registers), 1), 4)
        resident = max(resident, 2) if tiling.lanes * tiling.rows <= THREADS else resident
        places = resident * self.multiprocessors * (bound(tiling.lanes * tiling.rows) // (tiling.lanes * tiling.rows))
        resident = 1 if self.is_scalar else resident
        rounds = blocks(tiling.chunks, max(places // (tiling.tiles * self.slabs), 1))
        rounds = tiling.chunks if tiling.chunks <= few else rounds
        return tiling._replace(
            chunks=blocks(tiling.chunks, rounds), streams=rounds > 1 or self.is_general, resident=resident
        )


def bound(threads: int) -> int:
    """The block size that a kernel is built for. Few sizes make for few kernels."""
    return max(ceil_power_of_two(threads), THREADS)


def require_fit(group: Group, multiprocessors: int) -> None:
    """Raises `Unfit` if one kernel for the group would be impossible, or slow."""
    needs = _Needs(group, multiprocessors)
    crossing = {view.strides.index(1) for view in needs.crossed if view.nbytes > _CACHED_BYTES // 4}
    if group.reductions and crossing:
        raise Unfit("a reduction would have to transpose an array")
    if len(crossing) > 1:
        raise Unfit("it would have to transpose in two ways")
    _choose(needs, False)


def choose(group: Group, multiprocessors: int, batched: bool = False) -> Tiling:
    """For one instruction, or a group that was fit. If it is to be `batched`, size has little say in the kernel."""
    multiprocessors = 0 if batched and not group.reductions else multiprocessors
    # The axis that most memory follows may have changed since, as results that are no longer stored have no vote.
    for fastest in (None, *range(len(group.shape) - 1, 0, -1)):
        with contextlib.suppress(Unfit):
            return _choose(_Needs(group, multiprocessors, fastest), batched)
    return _choose(_Needs(group, multiprocessors, 0), batched)


def _choose(needs: _Needs, batched: bool) -> Tiling:
    group = needs.group
    everything = frozenset(range(len(group.shape)))
    reduced = {each.axes for each in group.reductions}
    levels = {everything, *[everything - axes for axes in reduced]}
    # Each row may repeat a reduction of a vector that all rows have, for its own use.
    repeated = [each for each in group.reductions if reduced == {each.source.axes} != {everything}]
    repeated = [each for each in repeated if needs.fastest in each.axes and not each.result.buffer.is_in_memory]
    for member in group.members:
        combines = isinstance(member, (Reduce, Scatter)) and member not in repeated
        own = (member.reads if combines else member.writes)[0].axes
        is_stored = any(view.buffer.is_in_memory for view in member.writes)
        if group.size > 1 and own != everything and (combines or (is_stored and own not in levels)):
            raise Unfit("the two have different sizes")
    if not reduced:
        return _flat(needs, everything)
    across = next((axes for axes in reduced if needs.fastest in axes), None)
    down = next((axes for axes in reduced if needs.fastest not in axes), None)
    if len(reduced) > (across is not None) + (down is not None) or (across and down and across & down):
        raise Unfit(DIFFERENT_AXES)
    used = {each.axes for each in group.reductions if each.result in needs.used}
    if across is None:
        assert down is not None
        needs.arrange(everything - down, down)
        return _columns(needs, bool(used))
    if down in used:
        raise Unfit("a sum down the columns is used, beside sums along the rows")
    needs.arrange(across, down or everything - across)
    if repeated:
        return _rows_with_a_vector(needs)
    tiling = _rows(needs, bool(used), batched)
    return needs.streaming(tiling) if down else needs.in_one_wave(tiling) if used else tiling


def _flat(needs: _Needs, everything: frozenset[int]) -> Tiling:
    shape, fastest = needs.group.shape, frozenset([needs.fastest])
    # Where most arrays have short runs, as filters do, it is better to follow those and leave the rest to the cache.
    if needs.crossed and shape[needs.fastest] >= 16:
        widest = max(needs.crossed, key=lambda view: view.nbytes)
        other = widest.strides.index(1)
        needs.arrange(everything - {other}, frozenset([other]))
        deep = needs.neighbours(widest.dtype.itemsize, other)
        while deep > 1 and not needs.fits(1, deep, THREADS):
            deep //= 2
        rows = min(shape[other] // deep, 16)
        return needs.tiling(1, deep, min(THREADS // rows, needs.width), rows)._replace(transposes=deep > 1)
    indices = frozenset().union(*[each.index.axes for each in needs.group.members if type(each) is Scatter])
    if needs.looks_up and indices and needs.fastest not in indices:
        needs.arrange(everything - indices, indices)
        if needs.width >= 8 and needs.fits(1, _RUN, THREADS):
            lanes = _even_share(needs.width, 64)
            return needs.tiling(1, _RUN, lanes, THREADS // lanes)._replace(in_runs=True)
    needs.arrange(fastest, everything - fastest)
    if needs.depth < 4:
        needs.arrange(everything, frozenset())
        return needs.tiling(needs.unrolling(4, needs.width // THREADS), 1, THREADS, 1)
    lanes = _even_share(needs.width, 64)
    rows = min(THREADS // lanes, needs.depth)
    in_flight = _BYTES_IN_FLIGHT * (2 if needs.per_column else 1)  # What a column has in common is loaded less often.
    count = needs.width * needs.depth // THREADS
    return needs.tiling(1, needs.unrolling(min(4, needs.depth // rows), count, 1, in_flight), lanes, rows)


def _even_share(width: int, most: int) -> int:
    """Lanes that cover `width` in equal tiles, of whole sectors where there are several."""
    lanes = blocks(width, blocks(width, most))
    return lanes + (lanes % 2 if lanes < width else 0)


def _rows(needs: _Needs, whole: bool, batched: bool) -> Tiling:
    width, count = needs.width, needs.depth * needs.slabs
    if batched and not whole and count == 1:
        return needs.tiling(4 if needs.fits(4, 1, THREADS) else 1, 1, THREADS, 1)
    choices = (4, 16, 8, 2, 1) if whole else (1,) if needs.is_scalar else (4, 2, 1)
    for wide in choices * needs.is_general:  # Few choices make for few kernels.
        if needs.fits(wide, 1, THREADS) and (wide * THREADS >= width or not whole):
            lanes = min(ceil_power_of_two(blocks(width, wide)), THREADS)
            return needs.tiling(wide, 1, lanes, THREADS // lanes)
    for threads, wide in ((1024, 8), (1024, 16), (512, 16)) * (needs.is_general and whole):
        if needs.fits(wide, 1, threads) and wide * threads >= width:
            return needs.tiling(wide, 1, threads, 1)
    is_small = count * width < needs.multiprocessors * 2 * THREADS

    def cost(lanes: int) -> float:
        wide = blocks(width, lanes)
        waste = wide * lanes / width
        if is_small:
            return wide + lanes / 1024
        crowding = max(needs.registers(wide, 1) - 64, 0) / 320
        return waste + crowding + (lanes > 32) * 0.08 + lanes / 4096 + (lanes < min(width, 8)) + (lanes < 32) * 0.02

    most = 1024 if whole or is_small else THREADS
    if able := [lanes for lanes in _ROW_LANES if lanes <= most and needs.fits(blocks(width, lanes), 1, lanes)]:
        lanes = min(able, key=cost)
        if needs.looks_up and lanes == width and 8 <= lanes <= 32 and needs.fits(2, 1, THREADS):
            lanes //= 2
        wide = blocks(width, lanes)
    elif whole:
        raise Unfit("a row is too long to stay in registers")
    else:
        lanes, wide = THREADS, needs.unrolling(8, count * width // THREADS, 1, 2 * _BYTES_IN_FLIGHT)
    rows = max(THREADS // lanes, 1)
    while rows * lanes > 32 and rows > 1 and (rows >= 2 * needs.depth or count < rows * needs.multiprocessors):
        rows //= 2
    return needs.tiling(wide, needs.unrolling(4, count // rows, wide, _BYTES_IN_FLIGHT * 3 // 4), lanes, rows)


def _rows_with_a_vector(needs: _Needs) -> Tiling:
    """Each thread works on its part of the vector, so that part is short, and serves two rows where there are many."""
    lanes = max(ceil_power_of_two(blocks(needs.width, 3)), min(ceil_power_of_two(needs.width), 32))
    wide = blocks(needs.width, lanes)
    deep = 2 if needs.depth * lanes >= 2 * THREADS * needs.multiprocessors and needs.fits(wide, 2, THREADS) else 1
    tiling = needs.in_one_wave(needs.tiling(wide, deep, lanes, max(THREADS // 2 // lanes, 1)))
    if lanes > THREADS or not tiling.loads_at_once:
        raise Unfit("work on the vector would not be hidden behind one wait for the rows")
    return tiling


def _columns(needs: _Needs, whole: bool) -> Tiling:
    if needs.is_scalar and not whole and needs.fits(1, 4, THREADS):
        lanes = min(needs.width, 8)
        return needs.streaming(needs.tiling(1, 4, lanes, THREADS // lanes), 8)
    is_small, sector = needs.nbytes <= 2 * _CACHED_BYTES, max(32 // (needs.vector * needs.itemsize), 1)
    lanes = 32
    while lanes > sector * (1 if is_small else 4) and needs.width < lanes * needs.multiprocessors:
        lanes //= 2
    while (whole or (is_small and not needs.is_general)) and lanes >= (1 if is_small else 2 * sector):
        share = min(lanes, needs.width)
        if needs.is_general:  # One form for all depths that fit.
            rows, deep = 2 * THREADS // share, 8 if needs.fits(1, 8, 2 * THREADS) else 4
            if needs.depth <= rows * deep and needs.fits(1, deep, 2 * THREADS):
                return needs.tiling(1, deep, share, rows)
        for threads in () if needs.is_general else (THREADS, 2 * THREADS):
            deep = ceil_power_of_two(blocks(needs.depth, threads // share))
            if deep <= (4 if threads == THREADS else 8) and needs.fits(1, deep, threads):
                return needs.tiling(1, deep, share, blocks(needs.depth, deep))
        lanes //= 2
    if whole:
        raise Unfit("a column is too long to stay in registers")
    lanes = _even_share(needs.width, 8 if is_small else 32)
    deep = min(ceil_power_of_two(blocks(2 * _BYTES_IN_FLIGHT, needs.loaded)), 8, ceil_power_of_two(needs.depth))
    while deep > 1 and needs.registers(1, deep) > 112:
        deep //= 2
    rows = min(THREADS // lanes, blocks(needs.depth, deep))
    lanes = _even_share(needs.width, max(THREADS // rows, lanes)) if 2 * rows * lanes <= THREADS else lanes
    return needs.streaming(needs.tiling(1, deep, lanes, rows))
