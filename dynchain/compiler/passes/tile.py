"""Settles what each group stores, and how it is tiled. A reduction that spans several blocks gets a second kernel."""

import dataclasses
from typing import Any

from dynchain.backends.cuda.codegen import tiling
from dynchain.backends.cuda.codegen.reduction import combined_in
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Group, Instruction, Program, Reduce
from dynchain.backends.ir.views import Buffer, Storage, View
from dynchain.compiler.analysis.axes import simplest
from dynchain.compiler.passes.simplify import Needs


def keep_in_registers(program: Program) -> Program:
    """Results that only their own group reads are not stored."""
    is_needed, instructions = Needs(program.outputs), []
    for each in reversed(program.instructions):
        if type(each) is Group and each.tiling is None:
            each = _keeping(each, {view for view in each.writes if not is_needed(view)})
        is_needed.pass_over(each)
        instructions.append(each)
    return program.with_instructions(reversed(instructions))


def _keeping(group: Group, unstored: set[View]) -> Group:
    registers: dict[View, View] = {}

    def written(view: View) -> View:
        if view in unstored:
            registers[view] = view.on(Buffer(0, Storage.REGISTERS))
        return registers.get(view, view)

    if not unstored:
        return group
    return simplest([member.with_views(lambda view: registers.get(view, view), written) for member in group.members])


def split_reductions(program: Program) -> Program:
    instructions: list[Instruction] = []
    for each in keep_in_registers(program).instructions:
        instructions += _split(each) if type(each) is Group and each.tiling is None and each.reductions else [each]
    return program.with_instructions(instructions)


def _split(group: Group) -> list[Instruction]:
    chosen = tiling.choose(group, runtime.multiprocessors(), batched=True)
    if all(chosen.parts(each) == 1 for each in group.reductions):
        return [group]
    return in_parts(group, chosen)


def in_parts(group: Group, chosen: tiling.Tiling) -> list[Instruction]:
    """The group with that tiling, and those that finish its reductions."""
    members: list[Any] = []
    finishing: list[Instruction] = []
    for member in group.members:
        if type(member) is Reduce and (parts := chosen.parts(member)) > 1:
            result, dtype = member.result, combined_in(member.source.dtype, member.result.dtype)
            strides, size = [0] * len(group.shape), 1
            for axis in reversed((*chosen.outer, *chosen.down, *chosen.across)):
                if result.strides[axis]:
                    strides[axis], size = size, size * group.shape[axis]
            partial = View(Buffer(parts * size * dtype.itemsize), 0, group.shape, tuple(strides), dtype)
            shape = (parts, *[n if step else 1 for n, step in zip(group.shape, strides)])
            source = partial._replace(shape=shape, strides=(size, *strides))
            total = result._replace(shape=shape, strides=(0, *result.strides))
            finishing.append(simplest([dataclasses.replace(member, source=source, result=total)]))
            member = dataclasses.replace(member, result=partial, scale=1, parts=parts)
        members.append(member)
    return [Group(group.shape, tuple(members), chosen), *finishing]


def tile(program: Program) -> Program:
    """Every group gets its tiling. One that reads a large result starts at the end that is still in the cache."""
    while (split := split_reductions(program)) and len(split.instructions) > len(program.instructions):
        program = split
    went_backwards: dict[Buffer, bool] = {}
    instructions = []
    for each in split.instructions:
        backwards = False
        if type(each) is Group:
            chosen = each.tiling or _whole(each)
            largest = max(each.reads, key=lambda view: view.nbytes, default=None)
            backwards = largest is not None and not went_backwards.get(largest.buffer, True)
            each = Group(each.shape, each.members, chosen._replace(backwards=backwards))
        if not _is_small(each):
            went_backwards = {view.buffer: backwards for view in each.reads + each.writes}
        instructions.append(each)
    return split.with_instructions(instructions)


def _whole(group: Group) -> tiling.Tiling:
    return tiling.choose(group, runtime.multiprocessors(), batched=bool(group.reductions))


def _is_small(instruction: Instruction) -> bool:
    return sum(view.nbytes for view in instruction.reads + instruction.writes) < 8 << 20
