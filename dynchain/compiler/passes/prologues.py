"""Lets a narrow product's kernel make its tall operand and store it, wherever that is timed to be faster."""

import dataclasses
from typing import Any

from dynchain.backends.cuda.codegen import epilogue
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.ir.program import FusedMatmul, Group, Map, Matmul, Program
from dynchain.backends.ir.views import View
from dynchain.compiler.analysis.order import Graph, Writes, readers
from dynchain.compiler.passes import epilogues
from dynchain.compiler.passes.epilogues import SLOWER, Choice, Judge, Refuse
from dynchain.compiler.passes.slots import by_channel, computing
from dynchain.compiler.passes.tile import keep_in_registers

LEAST_BYTES = 16 << 20
"""A smaller operand comes from the cache."""


def prologues(program: Program, judge: Judge, refuse: Refuse) -> Program:
    if not any(map(_tall_product, program.instructions)):
        return program
    program = keep_in_registers(program)
    instructions: list[Any] = list(program.instructions)
    reading, writes, choices = readers(instructions), Writes(instructions), dict[int, tuple[int, Choice]]()
    hindrances: dict[int, str] = {}
    for at, each in enumerate(program.instructions):
        if (product := _tall_product(each)) is None:
            continue
        source, written = writes.latest(product.a, at)
        if written is None or source in choices or type(group := instructions[source]) is not Group:
            continue
        try:
            choices[source] = at, Choice((group, each), (_together(group, written, each, product),))
        except Unfit as reason:
            refuse(group, each, str(reason))
            continue
        # The few rows that a norm's centre needs would otherwise stand between the two.
        for user in reading[written.buffer]:
            is_current = all(writes.is_unchanged(view, source + 1, user) for view in (*group.reads, written))
            if source < user < at and is_current:
                try:
                    instructions[user] = computing(instructions[user], group, written)
                except Unfit as reason:
                    hindrances[source] = str(reason)
    graph, able = Graph(instructions, program.outputs), []
    for source, (at, choice) in choices.items():
        if isinstance(plan := graph.plan_merge(source, at), str):
            refuse(choice.apart[0], choice.apart[1], hindrances.get(source, plan))
        elif graph.nodes[source] is choice.apart[0]:
            able.append((source, at, choice))
    for (source, at, choice), is_faster in zip(able, judge([choice for *_, choice in able], program)):
        if isinstance(plan := graph.plan_merge(source, at) if is_faster else SLOWER, str):
            refuse(choice.apart[0], choice.apart[1], plan)
        else:
            graph.merge(source, at, choice.together[0], plan)
    return program.with_instructions(graph.instructions())


def _tall_product(each: Any) -> Matmul | None:
    is_fused = type(each) is FusedMatmul and each.template is epilogue
    product = each.product if is_fused else epilogues.product_of(each)
    return product if product and product.a.nbytes >= LEAST_BYTES and epilogue.suits(product) else None


def _together(group: Group, written: View, each: Any, product: Matmul) -> FusedMatmul:
    if any(type(member) is not Map for member in group.members) or product.a.strides != (product.a.shape[1], 1):
        raise Unfit("its cells need others")
    prologue = Group(product.a.shape, tuple(by_channel(group, written, product.a)))
    fused = each if type(each) is FusedMatmul else epilogues.storing(product)
    others = *product.reads[1:], *fused.group.reads
    if any(view.overlaps(other) for view in prologue.writes for other in (*prologue.reads, *others, *fused.writes)):
        raise Unfit("other threads use what it writes")
    if any(view.overlaps(other) for view in prologue.reads for other in fused.writes):
        raise Unfit("other threads write what it reads")
    epilogue.require_room(together := dataclasses.replace(fused, prologue=prologue))
    return together
