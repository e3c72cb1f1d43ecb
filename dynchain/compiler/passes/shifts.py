"""Turns writes to shifted parts of one array, such as a stencil's gradient makes, into formulas of the whole array.

In place, each would wait for the one before, and take a pass over memory. As formulas they fuse: each element fetches
its terms from where they lie, and nothing from beyond an edge.
"""

import collections
import functools
import math
from typing import Any

from dynchain.backends.formulas import Formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.expression import ScalarFunction
from dynchain.backends.ir.program import Gather, Instruction, Map, Program, Rows
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis.boxes import INDEX, LONGEST, Box, box_of
from dynchain.utils._dtypes import is_floating

_OUTSIDE = -1


def shifts(program: Program) -> Program:
    boxes = {each: box for each in program.instructions if (box := _written_box(each))}
    parts = collections.Counter(view.buffer for view in {each.writes[0] for each in boxes})
    chosen = {buffer for buffer, count in parts.items() if count > 1}
    latest: dict[Buffer, Buffer] = {}

    def current(view: View) -> View:
        return view.on(latest.get(view.buffer, view.buffer))

    instructions, written = list[Instruction](), set[Buffer]()
    for original in program.instructions:
        is_renamed = any(view.buffer in latest for view in original.reads + original.writes)
        each: Any = original.with_views(current) if is_renamed else original
        if original in boxes and (buffer := original.writes[0].buffer) in chosen and buffer in written:
            latest[buffer] = Buffer(buffer.size)
            instructions += _on_the_whole(each, boxes[original], latest[buffer])
            continue
        if type(each) is Map and each.is_copy and any(view.buffer in latest for view in original.reads):
            chosen.add(original.writes[0].buffer)  # A long sum goes on in a copy.
        written.update(view.buffer for view in original.writes)
        instructions.append(each)
    return Program(tuple(instructions), tuple(map(current, program.outputs)))


def _written_box(each: Instruction) -> Box | None:
    """If it is a formula that writes most of a temporary, but not all."""
    if type(each) is not Map or len(each.writes) > 1:
        return None
    (part,) = each.writes
    if not (is_floating(part.dtype) and part.nbytes < part.buffer.size < 2 * part.nbytes):
        return None
    return box_of(part) if all(map(can_fetch, each.reads)) else None


def can_fetch(view: View) -> bool:
    return view.buffer.is_in_memory and view.buffer.size < LONGEST and min(view.strides) >= 0


@functools.cache
def _place(axes: int) -> Formula:
    """Of each axis, it takes the position, the part's start and length, and the operand's stride."""
    operands = tuple([scalar.operand(f"x{i}") for i in range(4 * axes)])
    checks, terms = [], []
    for position, start, length, step in zip(*[iter(operands)] * 4):
        checks += [scalar.less_equal(start, position), scalar.less(position - start, length)]
        terms.append((position - start) * step)
    inside, offset = functools.reduce(scalar.logical_and, checks), functools.reduce(scalar.add, terms)
    return Formula("shift", operands, (scalar.where(inside, offset, _OUTSIDE),))


@functools.lru_cache(256)
def _within(formula: ScalarFunction) -> Formula:
    index, old = scalar.operand("shifted_index"), scalar.operand("unshifted")
    result = scalar.where(scalar.less(index, 0), old, formula.results[0])
    return Formula(formula.name, (*formula.operands, index, old), (result,))


class Fetcher:
    """Gives the operands of a formula that writes `part` on the whole of its `box`, by `instructions` that it makes."""

    def __init__(self, box: Box, part: View, line: str) -> None:
        self.box, self.part, self._line = box, part, line
        self.instructions: list[Instruction] = []
        self._indices: dict[tuple[int, ...], View] = {}

    def _places(self, steps: tuple[int, ...]) -> View:
        if steps not in self._indices:
            box, operands = self.box, list[Any]()
            for axis, step in zip(box.cut, steps):
                operands += box.positions(axis), box.corner[axis], self.part.shape[axis], step
            index = self._indices[steps] = box.new(box.cut, INDEX)
            self.instructions.append(Map(_place(len(box.cut)), tuple(operands), (index,), self._line))
        return self._indices[steps]

    def fetched(self, view: View) -> View:
        cut, shape = self.box.cut, self.part.shape
        strides = tuple([0 if axis in cut else step for axis, step in enumerate(view.strides)])
        cell = view._replace(shape=self.box.whole.shape, strides=strides)
        if not (row := math.gcd(*[view.strides[axis] for axis in cut])):
            return cell
        steps = tuple([view.strides[axis] // row for axis in cut])
        rows = Rows(1 + sum((shape[axis] - 1) * step for axis, step in zip(cut, steps)), row, _OUTSIDE, False)
        index, value = self._places(steps), self.box.new({*cut, *view.axes}, view.dtype)
        self.instructions.append(Gather(cell, index, value, rows, self._line))
        return value

    def within(self, each: Map, operands: list[Any], old: View, result: View) -> Map:
        """The formula inside the part, and `old` outside it."""
        index = self._places(next(iter(self._indices), (0,) * len(self.box.cut)))
        return Map(_within(each.formula), (*operands, index, old), (result,), each.line)


def _on_the_whole(each: Map, box: Box, result: Buffer) -> list[Instruction]:
    (part,), old = each.writes, box.whole.on(each.writes[0].buffer)
    fetcher = Fetcher(box, part, each.line)
    operands = [old if x == part else fetcher.fetched(x) if type(x) is View else x for x in each.operands]
    last = fetcher.within(each, operands, old, old.on(result))
    return [*fetcher.instructions, last]
