"""Fills the slots of hand-written kernels: formulas run on the cells as they are loaded, and a group on the results."""

import dataclasses
from typing import Any

from dynchain.backends.array_ops import COPY
from dynchain.backends.cuda.codegen.slots import Slot, opening
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.ir.program import Call, Group, Instruction, Map, Program
from dynchain.backends.ir.views import View
from dynchain.compiler.analysis import costs
from dynchain.compiler.analysis.axes import aligned, locate, moved, simplest
from dynchain.compiler.analysis.order import Graph, Writes, readers
from dynchain.compiler.passes.epilogues import Refuse, before_and_after_sums, in_registers, plan_for
from dynchain.compiler.passes.recompute import with_members
from dynchain.compiler.passes.tile import in_parts, keep_in_registers

LEAST_BYTES = 4 << 20
"""A smaller array's trip through the cache is not worth another build of the kernel."""
_INSTRUCTION = 2 * costs.INSTRUCTION
"""These kernels have few threads and arithmetic of their own, so less of a slot's hides behind the loads."""
_FEW = 16
"""A group that reads no more than such a share of an opening's result computes that itself."""
_COSTLY = "its arithmetic would cost more than the trip through memory"


def has_slots(each: Any) -> bool:
    return type(each) is Call and each.slots is not None


def openings(program: Program, refuse: Refuse) -> Program:
    """A result that only such kernels need is not stored. Each of them makes it from what it was made of."""
    if not any(map(has_slots, program.instructions)):
        return program
    program = keep_in_registers(program)
    instructions: list[Any] = list(program.instructions)
    reading, writes, outputs = readers(instructions), Writes(instructions), {view.buffer for view in program.outputs}
    for at, group in enumerate(program.instructions):
        if type(group) is not Group or group is not instructions[at] or len(group.writes) != 1:
            continue
        (result,) = group.writes
        users = sorted(set(reading[result.buffer]))
        calls = [instructions[user] for user in users if has_slots(instructions[user])]
        if not calls or result.buffer in outputs or not _is_own(result, writes) or users[0] <= at:
            continue
        try:
            if any(type(each) is not Map for each in group.members):
                raise Unfit("its cells need others")
            if len(calls) * _cost(group) >= 2 * result.nbytes:
                raise Unfit(_COSTLY)
            if not all(writes.is_unchanged(view, at, users[-1]) for view in group.reads):
                raise Unfit("what it is made of changes meanwhile")
            old = [instructions[user] for user in users]
            new = [_opening(each, group) if has_slots(each) else computing(each, group, result) for each in old]
        except Unfit as reason:
            refuse(group, calls[0], str(reason))
            continue
        for user, each in zip(users, new):
            instructions[user] = each
        instructions[at] = None
        reading = readers(instructions)
    return program.with_instructions(instructions)


def endings(program: Program, refuse: Refuse) -> Program:
    if not any(map(has_slots, program.instructions)):
        return program
    program = keep_in_registers(program)
    instructions: Any = program.instructions
    graph, reading, writes = Graph(instructions, program.outputs), readers(instructions), Writes(instructions)
    outputs, replaced = {view.buffer for view in program.outputs}, dict[Instruction, list[Instruction]]()
    for at, call in reversed(list(enumerate(instructions))):
        if not (has_slots(call) and call.slots.has_ending and _is_own(call.outputs[0], writes)):
            continue
        users = sorted(set(reading[call.outputs[0].buffer]) - {at})
        refused = {}
        for user in users:
            if type(group := graph.nodes.get(user)) is not Group:
                continue
            try:
                plan = plan_for(graph, at, user)
                together = _ending(call, group, len(users) > 1 or call.outputs[0].buffer in outputs)
                graph.merge(at, user, together[0], plan)
                replaced[together[0]] = together
                break
            except Unfit as reason:
                refused[group] = str(reason)
        else:
            for group, why in refused.items():
                refuse(call, group, why)
    return program.with_instructions(new for each in graph.instructions() for new in replaced.get(each, [each]))


def _is_own(view: View, writes: Writes) -> bool:
    is_large = view.nbytes >= LEAST_BYTES
    return is_large and view.buffer.is_temporary and view.is_whole and len(writes.to(view.buffer)) == 1


def _cost(group: Group) -> float:
    formulas = [each for each in group.members if type(each) is Map]
    return _INSTRUCTION * sum(each.writes[0].size * costs.instructions_in(each.formula) for each in formulas)


def by_channel(group: Group, view: View, matrix: View) -> list[Any]:
    """The members, in the space in which the group's `view` is that matrix."""
    axes = aligned(matrix, view) if group.tiling is None and view.size == group.size else None
    if axes is None or [axis.source for axis in axes[0]] != [0, 1]:
        raise Unfit("it tells the cells of a channel apart")
    return moved(group.members, group.shape, axes[1])


def computing(reader: Any, group: Group, result: View) -> Group:
    """A small reader, computing what it needs of the group's result itself. Raises `Unfit`."""
    if type(reader) is not Group or reader.tiling is not None or not all(map(reader.spans, reader.reads)):
        raise Unfit("another kernel needs it")
    while view := next((view for view in reader.reads if view.buffer is result.buffer), None):
        if view.size * _FEW > result.size or (location := locate(view, result)) is None:
            raise Unfit("another kernel needs it")
        reader = with_members(reader, view, group, result, location, range(len(group.members)))
    return reader


def _opening(call: Call, group: Group) -> Call:
    (result,), (first, second, *_) = group.writes, call.inputs
    if call.slots.opening or not first.is_whole or first.buffer is not result.buffer or second.buffer is result.buffer:
        raise Unfit("it is needed in another place")
    matrix = call.slots.matrix(first)
    group = Group(matrix.shape, tuple(by_channel(group, result, matrix)))
    large = [view for view in group.reads if 0 in view.axes]
    if len(large) != 1 or large[0][2:] != matrix[2:] or large[0].start % 16:
        raise Unfit("it is not made of one array that lies as it does")
    slots = call.slots._replace(opening=opening(group, large, matrix))
    first = first._replace(buffer=large[0].buffer, offset=large[0].offset)
    return slots.filled((first, second), call.outputs[0], call.line)


def _ending(call: Call, group: Group, is_stored: bool) -> list[Instruction]:
    (output,) = call.outputs
    view, *others = {view for view in group.reads if view.buffer is output.buffer}
    if others or any(view.overlaps(operand) for view in group.writes for operand in call.inputs):
        raise Unfit("it needs other cells, or writes over an operand")
    matrix = call.slots.matrix(output)
    cell = in_registers(matrix)
    members: list[Any] = [Map(COPY, (cell,), (matrix,), call.line)] * is_stored
    members += [each.with_views(lambda x: cell if x == matrix else x) for each in by_channel(group, view, matrix)]
    members, later = before_and_after_sums(members, frozenset([0]))
    ending = Group(matrix.shape, tuple(members))
    if _cost(ending) > 2 * output.nbytes + costs.LAUNCH:
        raise Unfit(_COSTLY)
    split: Any = in_parts(ending, call.slots.tiling_for(Slot(ending, (cell,))))
    filled = call.slots.filled(call.inputs, output, call.line, Slot(split[0], (cell,)))
    return [dataclasses.replace(filled, slots=None), *split[1:], *[simplest(later) for _ in later[:1]]]
