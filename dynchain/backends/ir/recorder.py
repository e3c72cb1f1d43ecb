"""While a step is recorded, the backends describe each launch to a `Recorder` and launch nothing."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from dynchain.backends.ir.expression import Dtypes, ScalarFunction, compute_dtype
from dynchain.backends.ir.program import (
    Call,
    Foreign,
    Instruction,
    Joining,
    Launcher,
    Map,
    Matmul,
    Program,
    Reduce,
    Rows,
)
from dynchain.backends.ir.scalar import ordered
from dynchain.backends.ir.views import EVERYWHERE, POSITIONS, Buffer, Span, Storage, View, view_of
from dynchain.utils._dtypes import Array

NUMBER_TYPES = (int, float, numpy.generic)


class _Scope(threading.local):
    """What `dynchain.compile` is doing on this thread."""

    in_compiled_step = False
    has_parts = False
    """Whether the calls of links may be replayed."""
    prepares_a_graph = False
    """Set while a compiled step warms up or is recorded. Its shapes will recur, so tuning pays."""
    shapes_vary = False
    """Set if the step has many shapes. Small work then gets kernels that serve them all, and is not tuned."""
    saves_memory = False
    """Set while a step is recorded under a memory limit."""
    aside: Callable[[], Any] = contextlib.nullcontext
    """Gives a context manager in which work runs, even while a step is recorded. It must need nothing of that step."""
    initialising: Callable[[], Any] = contextlib.nullcontext
    """The same for first values, but only where the recorded Python's effects are to stand."""
    overflow: Any = None
    """The allocator of an eager call that may put arrays on the host."""
    recorder: Recorder | None = None
    fusing: Recorder | None = None
    """The recorder, unless the program must keep the eager step's very kernels."""
    positions: Any = None
    """While numbers are taken for data: what turns an index with one of them into a moving slice."""
    numbers: list[tuple[Any, ...]] | None = None
    """If set, it gets the name and the numbers of each formula that runs, which a graph would freeze."""


scope = _Scope()


class Recorder:
    """Builds a `Program` from launches on arrays.

    `pointer(array)` gives an address, and `line()` the user's line. `take_captured()` gives None unless work has
    reached the stream since it was last called. Then it gives a graph of that, and the numbers through which alone it
    can reach memory, if those are known. `has_captured()` only looks whether there is any.
    """

    def __init__(
        self,
        pointer: Callable[[Array], int],
        line: Callable[[], str],
        take_captured: Callable[[], Any],
        has_captured: Callable[[], bool],
    ) -> None:
        self._pointer, self._line, self._take_captured = pointer, line, take_captured
        self._has_captured = has_captured
        self._instructions: list[Instruction] = []
        self._starts: list[int] = []
        self._allocations: list[Buffer] = []
        """The latest temporary at each address, sorted as `_starts` are."""
        self._owners: dict[Buffer, weakref.ref[Any]] = {}
        """Of the temporaries that are not yet pinned, those that have been in use since the last instruction."""
        self._freed: list[Buffer] = []
        self._pinned: list[Buffer] = []
        self._earlier: dict[tuple[int, int], Buffer] = {}
        self._last_line = ""
        self.effects: dict[int, Array] = {}
        self.kept: list[Array] = []
        """The arrays from before the step that the program uses."""

    def note_allocation(self, address: int, size: int, owner: Any) -> None:
        """The memory is in use for as long as `owner` lives."""
        buffer, freed = Buffer(size, Storage.TEMPORARY, address), self._freed
        if freed and not self._has_captured():  # Foreign work on this array would seem to touch the one before it.
            self._forget_freed()
        first, last = bisect.bisect_left(self._starts, address), bisect.bisect_left(self._starts, address + size)
        self._starts[first:last], self._allocations[first:last] = [address], [buffer]
        self._owners[buffer] = weakref.ref(owner, lambda _: freed.append(buffer))

    def note_effect(self, address: int, array: Array) -> None:
        """A kernel that is given `address` may write to `array`, by a way that its arguments do not show."""
        self.effects[address] = array

    def temporary_at(self, address: int) -> Buffer | None:
        at = bisect.bisect(self._starts, address) - 1
        return self._allocations[at] if at >= 0 and address < self._starts[at] + self._allocations[at].size else None

    def view(self, array: Array | View) -> View:
        if type(array) is View:
            return array
        address, dtype = self._pointer(array), array.dtype
        strides = tuple([step // dtype.itemsize for step in array.strides])
        if (buffer := self.temporary_at(address)) is None:
            low, high = view_of(_NOWHERE, address, array.shape, strides, dtype).span
            if (buffer := self._earlier.get((low, high))) is None:
                buffer = self._earlier[low, high] = Buffer(high - low, Storage.FIXED, low)
                self.kept.append(array)
        return view_of(buffer, address - buffer.address, array.shape, strides, dtype)

    def map(self, formula: ScalarFunction, operands: Sequence[Any], results: Sequence[Array]) -> None:
        if results[0].size:
            shape, dtypes = (
                results[0].shape,
                tuple([None if isinstance(x, NUMBER_TYPES) else x.dtype for x in operands]),
            )
            formula, used = _without_unused(formula, dtypes, tuple([y.dtype for y in results]))
            operands = [operands[i] for i in used]
            taken = tuple([x if isinstance(x, NUMBER_TYPES) else self.view(x).broadcast_to(shape) for x in operands])
            self._add(Map(formula, taken, tuple(map(self.view, results)), self._line()))

    def positions(self, array: Array) -> View:
        """An operand whose elements read as the offsets of those of `array`, which is dense."""
        return View(POSITIONS, 0, *self.view(array)[2:4], numpy.dtype("int32" if array.size < 2**31 else "int64"))

    def reduce(self, kind: str, source: Array, axes: Sequence[int], result: Array, scale: float) -> None:
        """`result` lacks `axes`."""
        view = self.view(result)
        steps = iter(view.strides)
        strides = tuple([0 if axis in axes else next(steps) for axis in range(source.ndim)])
        self._add(
            Reduce(kind, self.view(source), view._replace(shape=source.shape, strides=strides), scale, self._line())
        )

    def indexed(self, kind: Any, table: Array, indices: Array, listed: Array, ignored: int, wrap: bool) -> None:
        """A `Gather` or a `Scatter` between (outer, rows, inner) and (outer, len(indices), inner). None is empty."""
        cells, value, index = self.view(table), self.view(listed), self.view(indices)
        cell = view_of(*cells[:2], value.shape, (cells.strides[0], 0, cells.strides[2]), cells.dtype)
        index = index._replace(shape=value.shape, strides=(0, *index.strides, 0))
        self._add(kind(cell, index, value, Rows(cells.shape[1], cells.strides[1], ignored, wrap), self._line()))

    def matmul(self, a: Array, b: Array, result: Array, bias: Array | None, accumulates: bool, settings: Any) -> None:
        added = None if bias is None else self.view(bias)
        self._add(Matmul(self.view(a), self.view(b), self.view(result), added, accumulates, settings, self._line()))

    def call(
        self,
        name: str,
        prepare: Callable[[tuple[View, ...]], Launcher],
        inputs: Iterable[Array],
        outputs: Iterable[Array],
        **traits: Any,
    ) -> None:
        """See `Call`. No array may be empty."""
        views = tuple(map(self.view, inputs)), tuple(map(self.view, outputs))
        self._add(Call(name, prepare, *views, self._line(), **traits))

    def add(self, call: Call) -> None:
        self._add(dataclasses.replace(call, line=self._line()))

    def allow_overwriting(self, source: Array, target: Array) -> None:
        """The latest call works just as well if these two of its arrays are one."""
        call: Any = self._instructions[-1]
        self.amend(may_overwrite=(call.inputs.index(self.view(source)), call.outputs.index(self.view(target))))

    def offer_as_joined(self, between: Array) -> None:
        """The latest call does the work of the one before it and of the one that wrote `between`, if both can go."""
        joined, later = self._instructions.pop(), self._instructions[-1]
        assert type(joined) is Call
        if writers := [x for x in self._instructions if type(x) is Call and self.view(between) in x.outputs]:
            views = writers[-1].reads + later.reads
            sources = [[at for at, view in enumerate(views) if view == own] for own in joined.reads]
            if all(sources) and {*writers[-1].writes, *later.writes} == {*joined.writes}:
                self.amend(joining=Joining(writers[-1].prepare, joined, sources))

    def has_lines(self, indices: Array) -> bool:
        """Whether a call with `lines` has made them."""
        buffer = self.view(indices).buffer
        return any(type(x) is Call and x.lines and x.outputs[0].buffer is buffer for x in self._instructions)

    def amend(self, **traits: Any) -> None:
        """Say more of the latest instruction."""
        self._instructions[-1] = dataclasses.replace(self._instructions[-1], **traits)  # type: ignore[type-var]

    def _add(self, instruction: Instruction) -> None:
        self.note_captured_work()
        self._instructions.append(instruction)
        self._last_line = instruction.line

    def note_captured_work(self) -> None:
        if (captured := self._take_captured()) is not None:
            graph, addresses = captured
            work = Foreign(graph, f"after {self._last_line}" if self._last_line else "at the start", addresses)
            self._instructions.append(work)
            self._pin([x for x in self._owners if work.may_touch((x.address, x.address + x.size))])
        self._forget_freed()

    def _forget_freed(self) -> None:
        while self._freed:
            self._owners.pop(self._freed.pop(), None)

    def _pin(self, buffers: list[Buffer]) -> None:
        self._pinned += buffers
        for buffer in buffers:
            del self._owners[buffer]

    def still_held(self) -> list[Buffer]:
        return [buffer for buffer, owner in self._owners.items() if owner() is not None]

    def pinned_bytes(self) -> int:
        return sum(buffer.size for buffer in self._pinned)

    def finish(
        self, outputs: Sequence[View], allocation_of: Callable[[Array], Span] = lambda array: EVERYWHERE
    ) -> tuple[Program, list[int]]:
        """The program, and the addresses of the temporaries that must stay where they are.

        Those are the ones that Python still holds, and the ones that foreign work could reach.
        """
        self._pin(self.still_held())
        homes = _joined([*self._earlier.values(), *self._pinned])
        if any(type(each) is Foreign and each.addresses is not None for each in self._instructions):
            for home in homes.values():
                home.allocation = home.address, home.address + home.size
            for buffer, array in zip(self._earlier.values(), self.kept):  # It may be a slice of what that is given.
                spans = homes[buffer].allocation, allocation_of(array)
                homes[buffer].allocation = min(low for low, _ in spans), max(high for _, high in spans)

        def settled(view: View) -> View:
            if (home := homes.get(view.buffer)) is None:
                return view
            return View(home, view.offset + view.buffer.address - home.address, *view[2:])

        program = Program(tuple(self._instructions), tuple(outputs)).with_views(settled)
        return program, [buffer.address for buffer in self._pinned]


_NOWHERE = Buffer(0)


@functools.lru_cache(4096)
def _without_unused(
    formula: ScalarFunction, dtypes: Dtypes, results: tuple[numpy.dtype, ...]
) -> tuple[ScalarFunction, list[int]]:
    """A fill has its target as an operand, for one, and would seem to read it."""
    nodes = set(ordered(formula.results))
    used = [i for i, operand in enumerate(formula.operands) if operand in nodes]
    if len(used) == len(dtypes) or compute_dtype(tuple([dtypes[i] for i in used]), results) != compute_dtype(
        dtypes, results
    ):
        return formula, list(range(len(dtypes)))
    return ScalarFunction(formula.name, tuple([formula.operands[i] for i in used]), formula.results), used


def _joined(buffers: list[Buffer]) -> dict[Buffer, Buffer]:
    """One fixed buffer for each run of overlapping ones, so that different buffers never share memory."""
    homes, home = {}, _NOWHERE
    for buffer in sorted(buffers, key=lambda each: each.address):
        if home is _NOWHERE or buffer.address >= home.address + home.size:
            home = Buffer(0, Storage.FIXED, buffer.address)
        home.size = max(home.size, buffer.address + buffer.size - home.address)
        homes[buffer] = home
    return homes


def note_numbers(name: str, operands: Sequence[Any]) -> None:
    if (log := scope.numbers) is not None:
        entry = name, *[repr(x) for x in operands if isinstance(x, NUMBER_TYPES)]
        if len(entry) > 1 and log[-1:] != [entry]:
            log.append(entry)
