"""Gives a large half-precision product and a group that reads it one kernel, wherever that is timed to be faster."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynchain.backends.array_ops import COPY
from dynchain.backends.cuda.codegen import epilogue
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.ir.program import Call, FusedMatmul, Group, Indexed, Instruction, Map, Matmul, Program
from dynchain.backends.ir.views import Buffer, Storage
from dynchain.compiler.analysis.axes import aligned, moved
from dynchain.compiler.analysis.order import Graph, Writes, readers
from dynchain.compiler.passes.tile import in_parts, keep_in_registers

LEAST_CELLS = 1 << 21
"""A smaller result stays in the cache, and has too few tiles for one's epilogue to hide behind the next."""


class Choice(NamedTuple):
    """Two ways to do the same. After the fused product come the groups that finish its reductions."""

    apart: tuple[Instruction, Group]
    together: tuple[Any, ...]


Judge = Callable[[Sequence[Choice], Program], Sequence[bool]]
"""Says of each whether it is faster together."""


def epilogues(program: Program, judge: Judge) -> Program:
    program = keep_in_registers(program)
    instructions: Any = program.instructions
    graph, reading, writes = Graph(instructions, program.outputs), readers(instructions), Writes(instructions)
    outputs, choices = {view.buffer for view in program.outputs}, dict[tuple[int, int], Choice]()
    taken: set[int] = set()
    # Of two products that one group reads, the later has both at hand.
    for at, each in reversed(list(enumerate(instructions))):
        if (product := large_product(each)) is None or len(writes.to(buffer := product.result.buffer)) > 1:
            continue
        users = sorted(set(reading[buffer]) - {at})
        for user in users:
            if (
                type(instructions[user]) is Group
                and user not in taken
                and not isinstance(graph.plan_merge(at, user), str)
            ):
                try:
                    together = _together(product, instructions[user], len(users) > 1 or buffer in outputs)
                except Unfit:
                    continue
                choices[at, user] = Choice((each, instructions[user]), together)
                taken.add(user)
                break
    finishing: dict[Instruction, Sequence[Instruction]] = {}
    for (nodes, (_, (fused, *rest))), is_faster in zip(choices.items(), judge(list(choices.values()), program)):
        if is_faster and not isinstance(plan := graph.plan_merge(*nodes), str):
            graph.merge(*nodes, fused, plan)
            finishing[fused] = rest
    return program.with_instructions(new for each in graph.instructions() for new in (each, *finishing.get(each, ())))


def large_product(each: Any) -> Matmul | None:
    """The product that an instruction is, if that can have an epilogue."""
    if type(each) is Call and each.as_matmul:
        each = dataclasses.replace(each.as_matmul(*each.reads), line=each.line)
    if type(each) is not Matmul or not (each.result.buffer.is_temporary and each.result.is_whole):
        return None
    return each if each.result.size >= LEAST_CELLS and epilogue.suits(each) else None


def _together(product: Matmul, group: Group, is_stored: bool) -> tuple[Instruction, ...]:
    result = product.result
    parts = sorted({view for view in group.reads if view.buffer is result.buffer}, key=lambda view: view.offset)
    width, rest = divmod(result.shape[1], len(parts))
    first = result.narrowed(1, 0, width)
    if rest or first.size != group.size or (axes := aligned(first, parts[0])) is None:
        raise Unfit("it reads other cells than a tile has")
    if parts != [parts[0]._replace(offset=i * width * result.dtype.itemsize) for i in range(len(parts))]:
        raise Unfit("it reads unequal pieces of the product")
    if group.tiling is not None or any(isinstance(member, Indexed) for member in group.members):
        raise Unfit("it looks rows up")
    if any(view.overlaps(operand) for view in group.writes for operand in product.reads):
        raise Unfit("it writes over an operand")
    across, down = (tuple([at for at, axis in enumerate(axes[0]) if axis.source == side]) for side in (1, 0))
    members = moved(group.members, group.shape, axes[1])
    in_memory = sorted({x for each in members for x in each.reads if x.buffer is result.buffer}, key=lambda x: x.offset)
    pieces = {view: view.on(Buffer(0, Storage.REGISTERS)) for view in in_memory}
    members = [member.with_views(lambda view: pieces.get(view, view)) for member in members]
    storing = [Map(COPY, (piece,), (view,), product.line) for view, piece in pieces.items()] * is_stored
    ending = Group(in_memory[0].shape, (*storing, *members))
    tiling = epilogue.tiling_for(product, ending, across, down, len(parts))
    _require_local(ending, tiling)
    split: Any = in_parts(ending, tiling)
    return FusedMatmul(product, split[0], tuple(pieces.values())), *split[1:]


def _require_local(group: Group, tiling: Any) -> None:
    """Each thread must find its operands along the tile's rows, and need nothing from another tile."""
    used, everything = {view for member in group.members for view in member.reads}, frozenset(range(len(group.shape)))
    for each in group.reductions:
        if each.source.axes != everything or (each.result in used and (tiling.tiles > 1 or not tiling.is_across(each))):
            raise Unfit("a reduction's result is used, and spans several tiles")
    levels = everything, frozenset(tiling.across), frozenset(tiling.down), frozenset[int]()
    for view in group.reads + group.writes:
        if view.size == group.size and view.strides[tiling.across[-1]] != 1:
            raise Unfit("an array lies across the product's rows")
        if view in group.writes and view.axes not in levels:
            raise Unfit("several threads would store one result")
