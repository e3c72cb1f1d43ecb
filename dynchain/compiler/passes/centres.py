"""A norm's sums are taken about a few of its cells. Where those are a large product's or a depthwise convolution's,
they are computed beforehand, so that the sums can be taken in that kernel. They may round differently, which no result
can tell."""

import dataclasses
from typing import Any

from dynchain.backends.array_ops import multiply
from dynchain.backends.ir.program import Instruction, Map, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.backends.layout import dense_view
from dynchain.backends.specs.spelled_out import median_cell
from dynchain.compiler.analysis.order import Writes
from dynchain.compiler.passes import slots
from dynchain.compiler.passes.epilogues import large_product
from dynchain.compiler.passes.thin_products import spelled_out
from dynchain.utils._dtypes import accumulator


def centres(program: Program) -> Program:
    instructions, writes = [[each] for each in program.instructions], Writes(program.instructions)
    for at, each in enumerate(program.instructions):
        if type(each) is not Map or each.formula.results != median_cell.results:
            continue
        source = writes.latest(each.reads[0], at)[0]
        if source < 0 or any(writes.latest(view, at)[0] != source for view in each.reads):
            continue
        rows = {view: view._replace(buffer=Buffer(view.nbytes), offset=0) for view in each.reads}
        early = [_beforehand(program.instructions[source], view, own.buffer) for view, own in rows.items()]
        if all(early):
            instructions[source][:0] = [new for some in early for new in some]
            instructions[at] = [each.with_views(rows.__getitem__, lambda view: view)]
    return program.with_instructions(new for each in instructions for new in each)


def _beforehand(maker: Any, view: View, buffer: Buffer) -> list[Instruction]:
    """What writes the cells of `view` to `buffer`, if they are a row of the maker's result."""
    if product := large_product(maker):
        result = product.result
    elif slots.has_slots(maker) and maker.slots.terms and maker.outputs[0].nbytes >= slots.LEAST_BYTES:
        result = maker.slots.matrix(maker.outputs[0])
    else:
        return []
    width = result.shape[1]
    row, rest = divmod(view.offset - result.offset, width * result.dtype.itemsize)
    if view.size != width or view.dtype != result.dtype or not view.is_dense or rest or not 0 <= row < result.shape[0]:
        return []
    own = View(buffer, 0, (1, width), (0, 1), result.dtype)
    if product:
        return spelled_out(dataclasses.replace(product, a=product.a.narrowed(0, row, row + 1), result=own))
    if (factors := maker.slots.terms(*maker.inputs, row)) is None:
        return []
    shape = factors[0].shape
    terms = dense_view(shape, accumulator(own.dtype))
    return [Map(multiply, factors, (terms,), maker.line), Reduce("sum", terms, own.broadcast_to(shape), 1, maker.line)]
