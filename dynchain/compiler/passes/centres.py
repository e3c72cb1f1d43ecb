"""A norm's sums are taken about a few of its cells. Where those are a large product's, they are multiplied beforehand,
so that the sums can be that product's epilogue. They may round differently, which no result can tell."""

import dataclasses

from dynchain.backends.ir.program import Instruction, Map, Program
from dynchain.backends.ir.views import View, new_view
from dynchain.backends.specs.spelled_out import median_cell
from dynchain.compiler.analysis.order import Writes
from dynchain.compiler.passes.epilogues import large_product


def centres(program: Program) -> Program:
    instructions, writes = [[each] for each in program.instructions], Writes(program.instructions)
    for at, each in enumerate(program.instructions):
        if type(each) is not Map or each.formula.results != median_cell.results:
            continue
        source = writes.latest(each.reads[0], at)[0]
        if source < 0 or (product := large_product(program.instructions[source])) is None:
            continue
        result, rows, early = product.result, dict[View, View](), list[Instruction]()
        width = result.shape[1]
        for view in each.reads:
            row, rest = divmod(view.offset, width * result.dtype.itemsize)
            if view.size == width and view.is_dense and not rest and writes.latest(view, at)[0] == source:
                own = new_view((1, width), (0, 1), result.dtype)
                early.append(dataclasses.replace(product, a=product.a.narrowed(0, row, row + 1), result=own))
                rows[view] = View(own.buffer, 0, *view[2:])
        if len(early) == len(each.reads):
            instructions[source][:0] = early
            instructions[at] = [each.with_views(rows.__getitem__, lambda view: view)]
    return program.with_instructions(new for each in instructions for new in each)
