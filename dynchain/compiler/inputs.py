"""How the arrays of a call get to the fixed addresses that a graph reads, and back if it writes to them."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.views import Span
from dynchain.backends.layout import axis_order, dense_strides
from dynchain.compiler.guards.slots import Slot
from dynchain.utils._dtypes import Array

_SMALL_GAPS, _REMEMBERED = 1 << 16, 16
VECTOR_BYTES = 16
"""The order in which kernels sum an array depends on its address's remainder by this."""


def extent(array: Array) -> Span:
    """Its first byte and the one after its last, counted from its first element."""
    if not array.size:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + array.dtype.itemsize


def span(array: Array) -> Span:
    low, high = extent(array)
    return runtime.pointer(array) + low, runtime.pointer(array) + high


def is_scattered(array: Array) -> bool:
    """Whether it is much quicker to gather its elements than to copy all that lies between them."""
    low, high = extent(array)
    return high - low > 2 * array.nbytes + _SMALL_GAPS


def gathered(array: Array) -> Array:
    return array if axis_order(array) is not None else array_ops.dense(array)


def overlapping(spans: Sequence[Span]) -> list[list[int]]:
    """The numbers of the spans that are not empty, in runs of those that share memory."""
    runs: list[list[int]] = []
    end = 0
    for i in sorted(range(len(spans)), key=spans.__getitem__):
        low, high = spans[i]
        if low < high:
            runs[-1].append(i) if low < end else runs.append([i])
            end = max(end, high)
    return runs


class Ranges:
    """Addresses, in which to look up spans."""

    def __init__(self, spans: Iterable[Span]) -> None:
        ordered = sorted(each for each in spans if each[0] < each[1])
        self.lows = [low for low, _ in ordered]
        self.highs = list(itertools.accumulate([high for _, high in ordered], max, initial=0))
        """The highest end among the spans before each."""

    def meet(self, low: int, high: int) -> bool:
        return low < high and self.highs[bisect.bisect_left(self.lows, high)] > low


class Copy(NamedTuple):
    """`buffer` takes the bytes that start `offset` after the first element of the array numbered `first`."""

    buffer: Array
    first: int
    offset: int
    members: list[int]


class Inputs:
    """`stand_ins` have the layouts of `arrays`, and share memory as those do. `allocate(size)` gives bytes.

    If it `keeps_bits`, floats are aligned as they were too, and no array is gathered.
    """

    def __init__(self, arrays: Sequence[Array], allocate: Callable[[int], Array], keeps_bits: bool) -> None:
        self.keeps_bits = keeps_bits
        self._scattered = [i for i, array in enumerate(arrays) if not keeps_bits and is_scattered(array)]
        exact = {i for i, x in enumerate(arrays) if keeps_bits and x.size and x.dtype.kind not in "iub"}
        self._remainders = [(i, runtime.pointer(arrays[i]) % VECTOR_BYTES) for i in exact]
        self._extents = list(map(extent, arrays))
        pointers = list(map(runtime.pointer, arrays))
        self.stand_ins: list[Array] = [None if x.size else runtime.empty(x.shape, x.dtype) for x in arrays]
        self.copies: list[Copy] = []
        self._distances: list[tuple[int, int, int]] = []
        spans = [(0, 0) if i in self._scattered else span(array) for i, array in enumerate(arrays)]
        for run in overlapping(spans):
            low, high = spans[run[0]][0], max(spans[i][1] for i in run)
            shift = 0 if exact.isdisjoint(run) else low % VECTOR_BYTES
            buffer, made = allocate(shift + high - low)[shift:], dict[int, Array]()
            for i, x in zip(run, map(arrays.__getitem__, run)):
                if (pointers[i] - low) % x.dtype.itemsize:
                    raise ValueError("its arguments share memory, and are not aligned with each other")
                view = graphs.view(buffer, pointers[i] - low, x.shape, x.dtype, x.strides)
                self.stand_ins[i] = made.setdefault(id(x), view)
            self.copies.append(Copy(buffer, run[0], low - pointers[run[0]], run))
            self._distances += [(i, run[0], pointers[i] - pointers[run[0]]) for i in run[1:]]
        for i, x in zip(self._scattered, map(arrays.__getitem__, self._scattered)):
            strides = dense_strides(x.shape, tuple(range(x.ndim)), x.dtype.itemsize)
            self.copies.append(Copy(buffer := allocate(x.nbytes), i, 0, [i]))
            self.stand_ins[i] = graphs.view(buffer, 0, x.shape, x.dtype, strides)
        self.written: list[Copy] = []
        self.copies.sort(key=lambda each: each.first)
        self._places = [(each.first, each.offset) for each in self.copies]
        self.is_direct = not self._scattered and self._places == [(i, 0) for i in range(len(arrays))]

    def holder_of(self, array: Array) -> Copy | None:
        address = runtime.pointer(array)
        return next((x for x in self.copies if 0 <= address - runtime.pointer(x.buffer) < x.buffer.nbytes), None)

    def is_in_place(self, copy: Copy) -> bool:
        return copy.first not in self._scattered

    def note_writes(self, written: Iterable[Span], reached: Sequence[Slot]) -> None:
        """`reached` are the arrays that the graph may use where they are."""
        ranges = Ranges(written)
        self.written = [each for each in self.copies if ranges.meet(*span(each.buffer))]
        self._written_members = {i for each in self.written for i in each.members}
        self._reached = [(span(slot.value), slot.path) for slot in reached]
        used = Ranges([each for each, _ in self._reached])
        changed = Ranges([each for each, _ in self._reached if ranges.meet(*each)])
        self._forbidden = [
            (i, low, high, others.lows, others.highs)
            for i, (low, high) in enumerate(self._extents)
            if low < high and (others := used if i in self._written_members else changed).lows
        ]
        self.harmless: set[tuple[int, ...]] = set()
        """Addresses that had no conflict. A loop gets the same few from the pool again and again."""
        self._run_of = {i: each.first for each in self.copies for i in each.members}

    def conflict(self, pointers: Sequence[int]) -> str | None:
        """Why copies would not do for arrays at these addresses; '' if they would in another recording."""
        if (key := tuple(pointers)) in self.harmless:
            return None
        if (reason := self._conflict(pointers)) is None:
            if len(self.harmless) == _REMEMBERED:
                self.harmless.clear()
            self.harmless.add(key)
        return reason

    def _conflict(self, pointers: Sequence[int]) -> str | None:
        for i, first, distance in self._distances:
            if pointers[i] - pointers[first] != distance:
                return ""
        if any(i < len(pointers) and pointers[i] % VECTOR_BYTES != left for i, left in self._remainders):
            return ""
        for i, low, high, lows, highs in self._forbidden:
            if i < len(pointers) and highs[bisect.bisect_left(lows, pointers[i] + high)] > pointers[i] + low:
                path = next(path for (a, b), path in self._reached if a < pointers[i] + high and pointers[i] + low < b)
                return f"an argument or a stored array shares memory with {path}; use a copy"
        if (written := self._written_members) and len(self.copies) > 1:
            spans = [(at + low, at + high) for at, (low, high) in zip(pointers, self._extents)]
            ends = list(itertools.chain.from_iterable(sorted(spans)))
            for run in () if ends == sorted(ends) else overlapping(spans):
                if len({self._run_of[i] for i in run}) > 1 and not written.isdisjoint(run):
                    is_lasting = any(i in self._scattered for i in run)
                    return "it may write to arguments that share memory; use copies" if is_lasting else ""
        return None

    def sources(self, arrays: list[Array], pointers: list[int]) -> tuple[list[Array], list[int]]:
        """The arrays to copy from, and an address for each of `copies`. `pointers` are those of `arrays`."""
        if self.is_direct:
            return arrays, pointers
        if self._scattered:
            arrays = [array_ops.dense(x) if i in self._scattered else x for i, x in enumerate(arrays)]
            pointers = list(map(runtime.pointer, arrays))
        return arrays, [pointers[i] + offset for i, offset in self._places]

    def scatter_back(self, arrays: Sequence[Array], sources: Sequence[Array]) -> None:
        for i in self._scattered:
            if i in self._written_members:
                array_ops.copy_into(arrays[i], sources[i])


def private_bytes(size: int) -> Any:
    return runtime.empty(size, numpy.uint8)
