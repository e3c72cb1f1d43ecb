"""Turns the pick of one element from each line, and its gradient, into comparisons of each cell's place with the index.

As formulas and a reduction they join the kernel of a softmax, so a cross entropy that is written out stores neither
its logarithms nor an array of zeros.
"""

import math
from typing import Any

import numpy

from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Call, Gather, Indexed, Instruction, Map, Program, Reduce, Scatter
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ir.views import POSITIONS, new_view, view_of
from dynchain.compiler.analysis.boxes import INDEX, LONGEST
from dynchain.compiler.analysis.order import Writes, readers
from dynchain.compiler.passes.version import version
from dynchain.utils._dtypes import is_floating

_SHORT = 4
"""A softmax of so few is spelled out, and has no reduction to share a kernel with."""


@formula
def _pick(x: Any, place: Any, index: Any) -> Any:
    """For a maximum, which unlike a sum keeps the sign of a zero. A bad index has been reported, and is negative."""
    return where(equal(place, index), x, where(index < 0, numpy.nan, -numpy.inf))


@formula
def _add_at(old: Any, value: Any, place: Any, index: Any) -> Any:
    return old + where(equal(place, index), value, where(index < 0, numpy.nan, 0))


def picks(program: Program) -> Program:
    instructions: Any = program.instructions
    if not any(type(each) is Call and each.lines for each in instructions):
        return program
    writes, reading, outputs = Writes(instructions), readers(instructions), {view.buffer for view in program.outputs}
    found = {at: lines for at, each in enumerate(instructions) if (lines := _lines(instructions, writes, at))}

    def gains(at: int) -> bool:
        """An array that is stored anyway is cheaper to pick from than to search."""
        each = instructions[at]
        buffer, (source, written) = each.cell.buffer, writes.latest(each.table, at)
        users = {*reading[buffer], *[i for i, _ in writes.to(buffer)]} - found.keys()
        if buffer in outputs or any(type(instructions[i]) not in (Map, Reduce) for i in users):
            return False
        is_computed = written is not None and written.is_whole and type(instructions[source]) is Map
        return type(each) is Scatter or (is_computed and found[at][1] > _SHORT)

    replaced = {at: _compared(instructions[at], lines) for at, lines in found.items() if gains(at)}
    # The calls that made these indices have reported the bad ones.
    lookups = [instructions[at] for at in found]
    checked = {(each.index.buffer, (each.rows.count, each.rows.ignored, each.rows.wrap)) for each in lookups}
    for at, each in enumerate(instructions):
        if type(each) is Call and each.only_checks and (each.inputs[0].buffer, each.only_checks) in checked:
            replaced[at] = []
    edited = (new for at, each in enumerate(instructions) for new in replaced.get(at, [each]))
    return version(program.with_instructions(edited)) if replaced else program


def _lines(instructions: Any, writes: Writes, at: int) -> tuple[int, int, int] | None:
    """For a gather or a scatter of one element in each line of a whole temporary: that one's `Call.lines`."""
    each = instructions[at]
    if not isinstance(each, Indexed) or not is_floating(each.cell.dtype) or each.cell.axes:
        return None
    table, (source, written) = each.table, writes.latest(each.index, at)
    if written is None or type(instructions[source]) is not Call or not (lines := instructions[source].lines):
        return None
    is_in_order = each.index.is_whole and each.index.strides == each.value.strides and len(each.index.axes) < 2
    is_all = table.buffer.is_temporary and table.is_whole and table.size == math.prod(lines) < LONGEST
    return lines if is_in_order and is_all and each.rows.ignored < 0 else None


def _compared(each: Gather | Scatter, lines: tuple[int, int, int]) -> list[Instruction]:
    _, length, inner = lines
    cells = view_of(each.cell.buffer, 0, lines, (length * inner, inner, 1), each.cell.dtype)
    places = cells._replace(buffer=POSITIONS, dtype=INDEX)
    index, value = (view_of(*x[:2], lines, (inner, 0, 1), x.dtype) for x in (each.index, each.value))
    if type(each) is Scatter:
        return [Map(_add_at, (cells, value, places, index), (cells,), each.line)]
    chosen = new_view(lines, cells.strides, cells.dtype)
    return [Map(_pick, (cells, places, index), (chosen,), each.line), Reduce("max", chosen, value, 1, each.line)]
