"""Replaces two calls with the one that does the work of both, where that is on offer: a loss and its gradient."""

import dataclasses
from typing import Any

from dynchain.backends.ir.program import Call, Program
from dynchain.compiler.analysis.order import Graph


def joins(program: Program) -> Program:
    calls: dict[int, Any] = {at: each for at, each in enumerate(program.instructions) if type(each) is Call}
    if not (offers := [at for at, each in calls.items() if each.joining]):
        return program
    graph, position = Graph(program.instructions, program.outputs), {each.prepare: at for at, each in calls.items()}
    for second in offers:
        earlier, joined, sources = calls[second].joining
        if (first := position.pop(earlier, None)) is None or isinstance(plan := graph.plan_merge(first, second), str):
            continue
        views, count = calls[first].reads + calls[second].reads, len(joined.inputs)
        if all(len({views[i] for i in numbers}) == 1 for numbers in sources):
            own = tuple([views[numbers[0]] for numbers in sources])
            graph.merge(first, second, dataclasses.replace(joined, inputs=own[:count], outputs=own[count:]), plan)
    return program.with_instructions(graph.instructions())
