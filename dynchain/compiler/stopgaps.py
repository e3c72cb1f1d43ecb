"""What a function with many shapes runs in place of a kernel that has not been built, so that no shape waits for one.

What is fused, and how it is tiled, depends on sizes in too many ways to build every form ahead. But the formulas do
not. So such a group is launched one member at a time, until the time that this loses has paid for its own kernel.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from dynchain.backends.cuda.codegen import one_member
from dynchain.backends.cuda.codegen.reduction import combined_in
from dynchain.backends.cuda.runtime.kernel import Kernel
from dynchain.backends.ir.program import Batch, Gather, Group, Instruction, Map, Member, Program, Reduce, Scatter
from dynchain.backends.ir.views import Storage, View, new_view
from dynchain.compiler import pipeline
from dynchain.compiler.emit import kernel_of
from dynchain.compiler.passes.memory import plan_memory

_LAUNCH_SECONDS, _BYTES_PER_SECOND = 2e-6, 5e11
_MOST_BYTES = 1 << 30
"""By which a stopgap may enlarge the arena."""


class Stopgap(NamedTuple):
    """`program` does without the `missing` kernels of `proper`, and takes about `loss` seconds longer."""

    program: Program
    proper: Program
    missing: set[Kernel]
    loss: float

    def is_over(self) -> bool:
        """To be asked once at each launch."""
        return all([kernel.is_ready_after(self.loss) for kernel in self.missing])  # noqa: C419  # Each has to hear.


class Stopgaps:
    """Of one function."""

    def __init__(self) -> None:
        self._kernels: set[Kernel] = set()

    def find(self, recorded: Program, proper: Program) -> Stopgap | None:
        """None if it needs none, or has to wait for kernels either way. Later shapes then need not."""
        missing = {kernel_of(each) for each in proper.instructions if _is_missing(each)}  # type: ignore[arg-type]
        if self._kernels and not missing:
            return None
        # The passes make up formulas for some sizes, such as those of a product with a short side.
        for passes, program in (((), proper), (pipeline.UNFUSED, recorded)) if self._kernels else ():
            apart = self._apart(pipeline.run(program, passes))
            if apart and _arena_bytes(apart) <= _arena_bytes(proper) + _MOST_BYTES:
                return Stopgap(apart, proper, missing, max(_seconds(apart) - _seconds(proper), _LAUNCH_SECONDS))
        members = [x for each in (*recorded.instructions, *proper.instructions) for x in _members(each)]
        kinds = {_kind(variant): variant for member in members for variant in _variants(member)}
        self._kernels.update(later := list(map(one_member.kernel_for, kinds.values())))
        for kernel in (*missing, *later):
            kernel.start_building()
        return None

    def _apart(self, program: Program) -> Program | None:
        instructions: list[Instruction] = []
        for each in program.instructions:
            if not _is_missing(each):
                instructions.append(each)
                continue
            members = _members(each)
            if not (
                all(map(one_member.suits, _groups(each))) and {*map(one_member.kernel_for, members)} <= self._kernels
            ):
                return None
            instructions += map(one_member.launch_of, members)
        return program.with_instructions(instructions)


def _is_missing(instruction: Instruction) -> bool:
    return isinstance(instruction, Group | Batch) and not kernel_of(instruction).is_built()


def _arena_bytes(program: Program) -> int:
    return plan_memory(program, [None] * len(program.instructions)).size


def _seconds(program: Program) -> float:
    traffic = sum(view.nbytes for each in program.instructions for view in {*each.reads, *each.writes})
    return len(program.instructions) * _LAUNCH_SECONDS + traffic / _BYTES_PER_SECOND


def _groups(instruction: Instruction) -> tuple[Group, ...]:
    return instruction.groups if type(instruction) is Batch else (instruction,) if type(instruction) is Group else ()


def _members(instruction: Instruction) -> list[Member]:
    if isinstance(instruction, Map | Reduce | Gather | Scatter):
        return [instruction]
    return [member for group in _groups(instruction) for member in _in_memory(group)]


def _in_memory(group: Group) -> list[Member]:
    views = {view for member in group.members for view in member.views}
    stored = {view: _stored(view) for view in views if view.buffer.storage is Storage.REGISTERS}
    return [member.with_views(lambda view: stored.get(view, view)) for member in group.members]


def _variants(member: Member) -> Iterator[Member]:
    """A long reduction leaves parts in a wider dtype."""
    yield member
    if type(member) is Reduce:
        wide = combined_in(member.source.dtype, member.result.dtype)
        for source in (member.source, member.source._replace(dtype=wide)):
            for result in (member.result, member.result._replace(dtype=wide)):
                yield dataclasses.replace(member, source=source, result=result)


def _kind(member: Member) -> tuple[object, ...]:
    """Members of one kind have one kernel."""
    operands = member.operands + member.writes if type(member) is Map else member.views
    dtypes = [(x.dtype, x.buffer.is_in_memory) if type(x) is View else None for x in operands]
    return member.name, getattr(member, "formula", None), getattr(member, "rows", None), *dtypes


def _stored(view: View) -> View:
    strides, size = [0] * len(view.shape), 1
    for axis in sorted(view.axes, key=lambda axis: abs(view.strides[axis])):
        strides[axis], size = size, size * view.shape[axis]
    return new_view(view.shape, tuple(strides), view.dtype)
