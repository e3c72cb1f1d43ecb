"""What work costs, in the bytes that memory could have moved meanwhile. The figures are an H100's, roughly."""

import functools

from dynchain.backends.ir.expression import ScalarFunction
from dynchain.backends.ir.program import Call, FusedMatmul, Gather, Group, Instruction, Matmul
from dynchain.backends.ir.scalar import ordered

BYTES_PER_SECOND = 2.7e12
LAUNCH = 5 << 20
"""One more kernel in a graph."""
_LEAST_PRODUCT = 2 * LAUNCH
"""A library's product takes so much longer than a launch, however small it is."""
INSTRUCTION = 0.04
"""For each element. That is below its share of the peak, since arithmetic hides behind loads up to a point."""
_OPERATIONS_PER_BYTE = {1: 400, 2: 200, 4: 100, 8: 15}


@functools.lru_cache(4096)
def instructions_in(formula: ScalarFunction) -> int:
    return 1 + sum(
        20 if node.op.header and node.op.cost == 1 else node.op.cost for node in ordered(formula.results) if node.op
    )


def loaded(instruction: Instruction) -> int:
    """Of a table, only the rows that are gathered count."""
    members = instruction.members if type(instruction) is Group else ()
    rows = {each.table: each.value.nbytes for each in members if type(each) is Gather}
    reads = instruction.inputs if isinstance(instruction, Call) else instruction.reads
    return sum(min(view.nbytes, rows.get(view, view.nbytes)) for view in reads)


def traffic(instruction: Instruction) -> int:
    return loaded(instruction) + sum(view.nbytes for view in instruction.writes)


def cost(instruction: Instruction) -> float:
    arithmetic = 0.0
    if isinstance(instruction, (Call, Matmul, FusedMatmul)) and instruction.operations:
        arithmetic = instruction.operations / _OPERATIONS_PER_BYTE[instruction.reads[0].dtype.itemsize]
        arithmetic = max(arithmetic, _LEAST_PRODUCT)
    return LAUNCH + max(traffic(instruction), arithmetic)
