"""Whether a temporary could lie somewhere else: inside another buffer, with that one's strides."""

import collections
from collections.abc import Iterable

from dynchain.backends.cuda.runtime.blas import matrix_layout
from dynchain.backends.ir.program import Call, Indexed, Instruction, Matmul, Member, Program
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis.axes import joined_axes, locate, moving_to

_ALIGNMENT = 16


class Users:
    """A program that is being edited in place, with the positions that use each buffer."""

    def __init__(self, program: Program) -> None:
        self.instructions: list[Instruction | None] = list(program.instructions)
        self._results = program.outputs
        self.outputs = {view.buffer for view in program.outputs}
        self.of: dict[Buffer, set[int]] = collections.defaultdict(set)
        for at, each in enumerate(program.instructions):
            for view in each.reads + each.writes:
                self.of[view.buffer].add(at)

    def __getitem__(self, at: int) -> Instruction:
        instruction = self.instructions[at]
        assert instruction is not None
        return instruction

    def __setitem__(self, at: int, instruction: Instruction | None) -> None:
        if (old := self.instructions[at]) is not None:
            for view in old.reads + old.writes:
                self.of[view.buffer].discard(at)
        self.instructions[at] = instruction
        for view in instruction.reads + instruction.writes if instruction else ():
            self.of[view.buffer].add(at)

    def rename(self, old: Buffer, new: Buffer) -> None:
        def change(view: View) -> View:
            return view.on(new) if view.buffer is old else view

        for at in list(self.of[old]):
            self[at] = self[at].with_views(change)
        if old in self.outputs:
            self.outputs.add(new)
            self._results = tuple(map(change, self._results))

    def program(self) -> Program:
        return Program(tuple(filter(None, self.instructions)), self._results)

    def writes_to(self, buffer: Buffer) -> list[tuple[int, View]]:
        return [(at, view) for at in sorted(self.of[buffer]) for view in self[at].writes if view.buffer is buffer]

    def moved(
        self, source: View, target: View, leaving: Iterable[int] = (), may_transpose: bool = False
    ) -> dict[int, Instruction] | None:
        """The users of `source`, a whole temporary, if it lay at `target`. None if one of them could not have that.

        Unless it `may_transpose` them, the matrices of products keep their dense axes.
        """
        if not (source.buffer.is_temporary and source.is_whole and source.size == target.size):
            return None
        join = moving_to(joined_axes(source.shape, [source, target]))
        source, target = join(source), join(target)
        changed = {}
        for at in self.of[source.buffer].difference(leaving):
            if (instruction := _with_buffer_moved(self[at], source, target, may_transpose)) is None:
                return None
            changed[at] = instruction
        return changed


def _with_buffer_moved(instruction: Instruction, source: View, target: View, may_transpose: bool) -> Instruction | None:
    if isinstance(instruction, Indexed) and instruction.cell.buffer is source.buffer:
        return None
    original = instruction
    while views := [view for view in instruction.reads + instruction.writes if view.buffer is source.buffer]:
        if (found := locate(views[0], source)) is None:
            return None
        if len(found.split) > len(views[0].shape):
            if not isinstance(instruction, Member):
                return None
            instruction = instruction.with_views(moving_to(found.split))
        else:
            new = found.change(target)
            instruction = instruction.with_views(lambda view: new if view == views[0] else view)  # noqa: B023
    return instruction if _accepts(original, instruction, may_transpose) else None


def _accepts(old: Instruction, new: Instruction, may_transpose: bool) -> bool:
    for number, (before, after) in enumerate(zip(old.reads + old.writes, new.reads + new.writes)):
        if before.buffer is after.buffer or isinstance(new, Member):
            continue
        unit = after.dtype.itemsize
        if after.start % _ALIGNMENT:
            return False
        if before.strides == after.strides:
            continue
        if isinstance(new, Call):
            is_free = (number if number < len(new.reads) else number - len(new.outputs)) in new.any_rows
            is_free &= after.has_aligned_rows
        else:
            assert isinstance(new, Matmul)
            is_free = after != new.bias and matrix_layout(after.shape, after.strides, 1) is not None
        same_rows = [step == 1 for step in before.strides] == [step == 1 for step in after.strides]
        is_aligned = all(step == 1 or step * unit % _ALIGNMENT == 0 for step in after.strides)
        if not (is_free and is_aligned and (same_rows or (may_transpose and isinstance(new, Matmul)))):
            return False
    return True
