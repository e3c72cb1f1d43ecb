"""Lays what formulas make as most of the arrays around them lie.

An eager result follows its first operand. So one transposed array at the start of a residual stream would make every
later layer transpose, and a kernel that transposes takes in no reduction.
"""

from collections.abc import Iterable
from typing import Any

from dynchain.backends.ir.program import Instruction, Map, Matmul, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.backends.layout import dense_view
from dynchain.compiler.analysis.placement import Users


def orient(program: Program) -> Program:
    users, tried = Users(program), set[tuple[int, Buffer]]()
    for at in range(len(program.instructions)):
        views = _large_views(users[at])
        if len(set(map(_fastest, views))) < 2:
            continue
        for view in views:
            if (at, view.buffer) not in tried:
                tried |= _try_to_follow(users, at, view.buffer)
    return users.program()


def _large_views(each: Instruction) -> list[View]:
    """Those of a formula or a reduction that are not broadcast."""
    if type(each) not in (Map, Reduce):
        return []
    size = max(view.size for view in each.views)
    return [view for view in each.views if view.size == size > 1 and view.buffer.is_in_memory]


def _fastest(view: View) -> int:
    return min(view.axes, key=lambda axis: abs(view.strides[axis]))


def _is_free(users: Users, buffer: Buffer) -> bool:
    def takes_any_order(each: Instruction) -> bool:
        return type(each) in (Map, Reduce) or (type(each) is Matmul and each.result.buffer is not buffer)

    is_private = buffer.is_temporary and buffer not in users.outputs
    return is_private and all(takes_any_order(users[at]) for at in users.of[buffer])


def _crossings(instructions: Iterable[Instruction], free: set[Buffer]) -> int:
    """The bytes of the arrays that lie across the `free` ones which they meet."""
    total = 0
    for views in map(_large_views, instructions):
        ways = {_fastest(view) for view in views if view.buffer in free}
        total += sum(view.nbytes for view in views if ways - {_fastest(view)})
    return total


def _try_to_follow(users: Users, start: int, leader: Buffer) -> set[tuple[int, Buffer]]:
    """Turns all that formulas link to the instruction at `start` to lie as `leader`, if far fewer bytes then cross.

    Gives the positions and buffers from which the same would come about.
    """
    before: dict[int, Instruction] = {}
    turned, pending = set[Buffer](), [(start, leader)]
    while pending:
        at, buffer = pending.pop()
        while step := _next_turn(users, at, buffer, turned):
            source, target = step
            turned |= {source.buffer, target.buffer}
            for position, instruction in (users.moved(source, target, may_transpose=True) or {}).items():
                before.setdefault(position, users[position])
                users[position] = instruction
                pending.append((position, target.buffer))
    alike = set()
    for at in before:
        ways = {_fastest(view) for view in _large_views(users[at]) if view.buffer in turned}
        alike |= {(at, view.buffer) for view in _large_views(users[at]) if _fastest(view) in ways}
    # A small gain could be outweighed by reductions that suit the old way better.
    if 2 * _crossings(map(users.__getitem__, before), turned) >= _crossings(before.values(), turned):
        for at, instruction in before.items():
            users[at] = instruction
    return alike


def _next_turn(users: Users, at: int, leader: Buffer, settled: set[Buffer]) -> tuple[View, View] | None:
    """A view in this instruction that lies across the leader's, and a new one to take its place."""
    views = _large_views(users[at])
    model: Any = next((view for view in views if view.buffer is leader), None)
    for view in views if model else ():
        is_across = _fastest(view) != _fastest(model) and view.axes == model.axes
        if is_across and view.buffer not in settled and view.is_whole and _is_free(users, view.buffer):
            order = tuple(sorted(range(len(view.shape)), key=lambda axis: -abs(model.strides[axis])))
            lengths = tuple([n if step else 1 for n, step in zip(view.shape, view.strides)])
            return view, dense_view(lengths, view.dtype, order)._replace(shape=view.shape)
    return None
