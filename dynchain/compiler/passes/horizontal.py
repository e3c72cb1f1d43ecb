"""Independent groups that have the same kernel, such as updates and casts of weights, share a launch."""

import collections
from typing import Any

from dynchain.backends.cuda.codegen import tiling
from dynchain.backends.cuda.codegen.fused import generate
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Batch, Group, Instruction, Program
from dynchain.compiler.analysis.order import Graph
from dynchain.compiler.passes.overlap import update_stages


def horizontal(program: Program) -> Program:
    alike, stage = collections.defaultdict(list), update_stages(program)
    for at, each in enumerate(program.instructions):
        if type(each) is Group and not each.chunks:
            steps = [member.formula.results if hasattr(member, "formula") else member.name for member in each.members]
            alike[stage[at], *steps].append(at)
    graph = Graph(program.instructions, program.outputs)
    for nodes in alike.values():
        by_kernel = collections.defaultdict(list)
        for node in nodes if len(nodes) > 1 else ():
            group = _for_a_batch(graph.nodes[node])
            kernel = generate(group, group.tiling)
            by_kernel[kernel.source, kernel.threads].append((node, group))
        for candidates in by_kernel.values():
            _gather(graph, candidates)
    return program.with_instructions(graph.instructions())


def _for_a_batch(group: Any) -> Group:
    if group.reductions:
        return group
    return Group(group.shape, group.members, tiling.choose(group, runtime.multiprocessors(), batched=True))


def _is_light(instruction: Instruction) -> bool:
    """Only these may be moved out of the way. Sums between ranks, for one, must not lose their overlap."""
    return isinstance(instruction, (Group, Batch))


def _gather(graph: Graph, candidates: list[tuple[int, Group]]) -> None:
    node = candidates[0][0]
    groups: tuple[Group, ...] = (candidates[0][1],)
    for other, group in candidates[1:]:
        first, second = sorted((node, other), key=graph.position.__getitem__)
        plan = "" if graph.are_neighbours(first, second) else graph.plan_merge(first, second, _is_light, near=0)
        if isinstance(plan, str):
            node, groups = other, (group,)
        else:
            node, groups = first, (*groups, group)
            graph.merge(first, second, Batch(groups), plan)
