"""Turns an array that formulas put together, by padding or concatenating, into a formula of the whole array.

`pieces` cannot split its readers if they sum along the cut, or if it is cut along two axes. Here each element fetches
what its piece was made of, and computes the rest, so neither the pieces nor the array need be stored.
"""

import math
from typing import Any

from dynchain.backends.ir.program import Gather, Instruction, Map, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis import costs
from dynchain.compiler.analysis.axes import Axis, locate, moving_to
from dynchain.compiler.analysis.boxes import Box, box_of
from dynchain.compiler.analysis.order import Writes, readers
from dynchain.compiler.passes.shifts import Fetcher, can_fetch
from dynchain.compiler.passes.simplify import drop_dead
from dynchain.utils._dtypes import is_floating

_MOST_PIECES = 4
_MOST_INSTRUCTIONS = 48
"""Each element computes the formulas of all pieces. So many still hide behind its loads."""
_LONGEST_ROW = 64 << 10
"""In bytes, for one step along a cut. An element outside a piece loads that piece's first row, which must be cached."""
_VECTOR = 4


class _Unsuited(Exception):
    pass


def assembled(program: Program) -> Program:
    instructions: Any = program.instructions
    writes, reading = Writes(instructions), readers(instructions)
    stored = {view.buffer for view in program.outputs}
    stored.update(x.buffer for each in instructions if type(each) not in (Map, Reduce) for x in each.reads)
    replaced: dict[int, list[Instruction]] = {}
    for buffer, users in reading.items():
        parts = writes.to(buffer)
        if not 1 < len(parts) <= _MOST_PIECES or parts[-1][0] >= users[0] or buffer in stored:
            continue
        if not all(_is_formula(instructions[at]) and view.dtype == parts[0][1].dtype for at, view in parts):
            continue
        smaller = [view for _, view in parts if not view.is_whole]
        views = {view for at in users for view in instructions[at].reads if view.buffer is buffer}
        if all(any(view.overlaps(part) and not locate(view, part) for part in smaller) for view in views):
            try:
                formulas = _Assembly(instructions, writes, stored, [at for at, _ in parts]).formulas()
            except _Unsuited:
                continue
            replaced |= {at: [] for at, _ in parts} | {parts[-1][0]: formulas}
    if not replaced:
        return program
    edited = (new for at, each in enumerate(instructions) for new in replaced.get(at, [each]))
    return drop_dead(program.with_instructions(edited))


def _is_formula(each: Any) -> bool:
    return type(each) is Map and len(each.writes) == 1 and is_floating(each.writes[0].dtype)


def _boxes(pieces: list[Map], strides: tuple[int, ...]) -> list[Box]:
    boxes: list[Any] = [box_of(each.writes[0], strides) for each in pieces]
    if not all(box and box.cut and box.whole == boxes[0].whole for box in boxes) or 1 not in boxes[0].whole.strides:
        raise _Unsuited
    if any(box.whole.strides[axis] * box.whole.dtype.itemsize > _LONGEST_ROW for box in boxes for axis in box.cut):
        raise _Unsuited
    return boxes


def _in_runs(pieces: list[Map]) -> tuple[list[Map], list[Box]]:
    """If the dense axis is cut, it is split into runs that no cut goes through. These are then fetched as vectors."""
    boxes = _boxes(pieces, max((each.writes[0] for each in pieces), key=lambda part: part.size).strides)
    whole = boxes[0].whole
    dense = whole.strides.index(1)
    lengths = [each.writes[0].shape[dense] for each in pieces]
    run = math.gcd(whole.shape[dense], *lengths, *[box.corner[dense] for box in boxes])
    if run % _VECTOR or run == whole.shape[dense]:
        return pieces, boxes

    def splitting(view: View) -> Any:
        axes = [Axis(*each) for each in enumerate(view.shape)]
        axes[dense : dense + 1] = Axis(dense, view.shape[dense] // run, run), Axis(dense, run)
        return moving_to(axes)

    pieces = [each.with_views(splitting(each.writes[0])) for each in pieces]
    return pieces, _boxes(pieces, splitting(whole)(whole).strides)


class _Assembly:
    """The array that the formulas at `positions` write. The first may fill it."""

    def __init__(self, instructions: Any, writes: Writes, stored: set[Buffer], positions: list[int]) -> None:
        self._instructions, self._writes, self._stored, self._positions = instructions, writes, stored, positions
        self._fetched: set[View] = set()
        self._arithmetic = 0

    def formulas(self) -> list[Instruction]:
        """Raises `_Unsuited` unless they move no more bytes, even if their result should be stored after all."""
        first = self._instructions[self._positions[0]]
        is_filled = not first.reads and first.writes[0].is_whole
        positions = self._positions[is_filled:]
        pieces, boxes = _in_runs([self._instructions[at] for at in positions])
        whole = boxes[0].whole
        so_far = whole.on(Buffer(whole.buffer.size)) if is_filled else None
        formulas: list[Instruction] = [first.with_views(lambda view: so_far)] * is_filled
        for at, each, box in zip(positions, pieces, boxes):
            fetcher = Fetcher(box, each.writes[0], each.line)
            operands = self._operands(each, at, fetcher, {})
            result = whole if at == positions[-1] else whole.on(Buffer(whole.buffer.size))
            last = fetcher.within(each, operands, so_far, result) if so_far else None
            formulas += [*fetcher.instructions, last or Map(each.formula, tuple(operands), (result,), each.line)]
            so_far = result
        # An array for each column is fetched from the cache.
        if sum(view.nbytes for view in self._fetched if view.size * 16 > whole.size) > (1 + is_filled) * whole.nbytes:
            raise _Unsuited
        return formulas

    def _operands(self, each: Map, at: int, fetcher: Fetcher, known: dict[tuple[View, int], View]) -> list[Any]:
        self._arithmetic += 0 if each.is_copy else costs.instructions_in(each.formula)
        if self._arithmetic > _MOST_INSTRUCTIONS or len(known) > _MOST_INSTRUCTIONS:
            raise _Unsuited
        return [self._value(x, at, fetcher, known) if type(x) is View else x for x in each.operands]

    def _value(self, view: View, before: int, fetcher: Fetcher, known: dict[tuple[View, int], View]) -> View:
        """What a piece's `view` holds at that position, on the whole array."""
        at, written = self._writes.latest(view, before)
        if (value := known.get((view, at))) is not None:
            return value
        whole, is_full = fetcher.box.whole, view.size == fetcher.part.size
        is_made = at >= 0 and isinstance(self._instructions[at], Map | Gather)
        if is_full and is_made and view.buffer.is_temporary and view.buffer not in self._stored:
            # To fetch this would be to store it.
            location = written and _is_formula(self._instructions[at]) and locate(view, written)
            if not location or len(location.split) > len(view.shape):
                raise _Unsuited
            value = known[view, at] = fetcher.box.new(whole.axes, view.dtype)
            maker = self._instructions[at].with_views(location.change)
            operands = self._operands(maker, at, fetcher, known)
            fetcher.instructions.append(Map(maker.formula, tuple(operands), (value,), maker.line))
            return value
        is_across = view.strides[whole.strides.index(1)] > 1
        if is_across or not can_fetch(view) or not self._writes.is_unchanged(view, before, self._positions[-1]):
            raise _Unsuited
        self._fetched.add(view)
        return known.setdefault((view, at), fetcher.fetched(view))
