"""Gives a product and a group that reads it one kernel, wherever that is timed to be faster."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynchain.backends.array_ops import COPY
from dynchain.backends.cuda.codegen import epilogue, small_product
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.ir.program import Call, FusedMatmul, Group, Indexed, Instruction, Map, Matmul, Program, Reduce
from dynchain.backends.ir.views import Buffer, Storage, View, new_view
from dynchain.compiler.analysis.axes import Axis, aligned, moved, moving_to, simplest
from dynchain.compiler.analysis.order import Graph, Writes, readers
from dynchain.compiler.passes.thin_products import sum_of_products
from dynchain.compiler.passes.tile import in_parts, keep_in_registers
from dynchain.utils._dtypes import Shape, float32

LEAST_CELLS = 1 << 21
"""A smaller result stays in the cache, and has too few of Hopper's tiles for one's epilogue to hide behind the next."""


class Choice(NamedTuple):
    """Two ways to do the same. After the fused product come the groups that finish its reductions."""

    apart: tuple[Instruction, ...]
    together: tuple[Any, ...]


Judge = Callable[[Sequence[Choice], Program], Sequence[bool]]
"""Says of each whether it is faster together."""
Refuse = Callable[[Instruction, Instruction, str], None]
"""Is told of a writer and its reader that stay apart, and why."""
SLOWER = "one kernel did not win its trial"


def plan_for(graph: Graph, first: int, second: int) -> tuple[bool, set[int]]:
    """Raises `Unfit` if the two cannot meet."""
    if isinstance(plan := graph.plan_merge(first, second), str):
        raise Unfit(plan)
    return plan


def epilogues(program: Program, judge: Judge, refuse: Refuse) -> Program:
    program = keep_in_registers(program)
    instructions: Any = program.instructions
    graph, reading, writes = Graph(instructions, program.outputs), readers(instructions), Writes(instructions)
    outputs, choices = {view.buffer for view in program.outputs}, dict[tuple[int, ...], Choice]()
    taken: set[int] = set()
    # Of two products that one group reads, the later has both at hand.
    for at, each in reversed(list(enumerate(instructions))):
        if (product := product_of(each)) is None or (template := _template_for(product)) is None:
            continue
        buffer = product.result.buffer
        users = sorted(set(reading[buffer]) - {at}) if _is_own(product) and len(writes.to(buffer)) == 1 else []
        refused = {}
        for user in users:
            if type(group := instructions[user]) is Group and user not in taken:
                try:
                    plan_for(graph, at, user)
                    together = _together(template, product, group, len(users) > 1 or buffer in outputs)
                    choices[at, user] = Choice((each, group), together)
                    taken.add(user)
                    break
                except Unfit as reason:
                    refused[group] = str(reason)
        else:
            for group, why in refused.items():
                refuse(each, group, why)
            if template is small_product and not any(map(product.result.overlaps, (product.a, product.b))):
                choices[at,] = Choice((each,), _alone(product))
    replaced: dict[Instruction, Sequence[Instruction]] = {}
    for (nodes, (apart, together)), is_faster in zip(choices.items(), judge(list(choices.values()), program)):
        if len(nodes) == 1:
            replaced[apart[0]] = together if is_faster else apart
        elif isinstance(plan := graph.plan_merge(nodes[0], nodes[1]) if is_faster else SLOWER, str):
            refuse(apart[0], apart[1], plan)
        else:
            graph.merge(nodes[0], nodes[1], together[0], plan)
            replaced[together[0]] = together
    return program.with_instructions(new for each in graph.instructions() for new in replaced.get(each, [each]))


def product_of(each: Any) -> Matmul | None:
    if type(each) is Call and each.as_matmul:
        return dataclasses.replace(each.as_matmul(*each.reads), line=each.line)
    return each if type(each) is Matmul else None


def _is_own(product: Matmul) -> bool:
    return product.result.buffer.is_temporary and product.result.is_whole and not product.accumulates


def _template_for(product: Matmul) -> Any:
    if _is_own(product) and product.result.size >= LEAST_CELLS and epilogue.suits(product):
        return epilogue
    return small_product if small_product.suits(product) else None


def large_product(each: Any) -> Matmul | None:
    """The product that an instruction is, if that can have an epilogue in Hopper's own kernel."""
    return product if (product := product_of(each)) and _template_for(product) is epilogue else None


def storing(product: Matmul) -> Any:
    """The product in Hopper's own kernel, with an epilogue that only stores it."""
    piece = in_registers(product.result)
    return _fused(epilogue, product, (piece,), [Map(COPY, (piece,), (product.result,), product.line)], (1,), (0,))[0]


def _alone(product: Matmul) -> tuple[Instruction, ...]:
    bare, sums, members = _without_terms(product, [Axis(*each) for each in enumerate(product.result.shape)], 1)
    return _fused(small_product, bare, sums, members, (1,), (0,))


def _together(template: Any, product: Matmul, group: Group, is_stored: bool) -> tuple[Instruction, ...]:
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
    pieces = {view: in_registers(view) for view in in_memory}
    members = [member.with_views(lambda view: pieces.get(view, view)) for member in members]
    members[:0] = [Map(COPY, (piece,), (view,), product.line) for view, piece in pieces.items()] * is_stored
    if template is epilogue:
        return _fused(template, product, tuple(pieces.values()), members, across, down)
    bare, sums, adding = _without_terms(product, axes[0], len(parts))
    adding = [dataclasses.replace(each, writes=(piece,)) for each, piece in zip(adding, pieces.values())]
    return _fused(template, bare, sums, [*adding, *members], across, down)


def in_registers(view: View) -> View:
    return view.on(Buffer(0, Storage.REGISTERS))


def _without_terms(product: Matmul, axes: Sequence[Axis], count: int) -> tuple[Matmul, tuple[View, ...], list[Map]]:
    """The bare product in float32; its `count` pieces, in the space `axes`; and the formulas that finish those."""
    result, change = product.result, moving_to(axes)
    sums, width = new_view(result.shape, (result.shape[1], 1), float32), result.shape[1] // count
    terms = [sums, *[x.broadcast_to(result.shape) for x in product.reads[2:]], result]
    pieces, members = [], []
    for i in range(count):
        piece, *others, target = (change(view.narrowed(1, i * width, (i + 1) * width)) for view in terms)
        pieces.append(piece := in_registers(piece))
        members.append(Map(sum_of_products(0, 1 + len(others)), (piece, *others), (target,), product.line))
    return dataclasses.replace(product, result=sums, bias=None, accumulates=False), tuple(pieces), members


def _fused(
    template: Any, product: Matmul, pieces: tuple[View, ...], members: list[Any], across: Shape, down: Shape
) -> tuple[Instruction, ...]:
    members, later = before_and_after_sums(members, frozenset(down))
    ending = Group(pieces[0].shape, tuple(members))
    if any(each.axes not in (frozenset(across), frozenset(down)) for each in ending.reductions):
        raise Unfit("a reduction is neither along the product's rows nor down its columns")
    tiling = template.tiling_for(product, ending, across, down, len(pieces))
    _require_local(ending, tiling)
    split: Any = in_parts(ending, tiling)
    return FusedMatmul(product, split[0], pieces, template), *split[1:], *[simplest(later) for _ in later[:1]]


def before_and_after_sums(members: list[Any], down: frozenset[int]) -> tuple[list[Any], list[Any]]:
    """What follows from a reduction down the columns, such as a bias's update, has to wait for all tiles."""
    sums = {each.result for each in members if type(each) is Reduce and each.axes == down}
    following, before, after = set(sums), list[Any](), list[Any]()
    for member in members:
        if following.isdisjoint(member.reads):
            before.append(member)
        else:
            after.append(member)
            following.update(member.writes)
    written = {view.buffer for each in before for view in each.writes if view not in sums}
    touched = [view for each in after for view in each.reads + each.writes]
    if any(
        view.buffer in written or view.axes & down or not (view.buffer.is_in_memory or view in following)
        for view in touched
    ):
        raise Unfit("a reduction's result is used, and spans several tiles")
    stored = {x: x.on(Buffer(x.span[1])) for x in sums.intersection(touched) if not x.buffer.is_in_memory}
    before, after = ([each.with_views(lambda view: stored.get(view, view)) for each in x] for x in (before, after))
    return before, after


def _require_local(group: Group, tiling: Any) -> None:
    """Each thread must find its operands along the tile's rows, and need nothing from another tile."""
    used, everything = {view for member in group.members for view in member.reads}, frozenset(range(len(group.shape)))
    for each in group.reductions:
        if each.source.axes != everything or (each.result in used and tiling.tiles > 1):
            raise Unfit("a reduction's result is used, and spans several tiles")
    levels = everything, frozenset(tiling.across), frozenset(tiling.down), frozenset[int]()
    for view in group.reads + group.writes:
        if view.size == group.size and view.strides[tiling.across[-1]] != 1:
            raise Unfit("an array lies across the product's rows")
        if view in group.writes and view.axes not in levels:
            raise Unfit("several threads would store one result")
