"""Packs the temporaries into one arena by their lifetimes."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from dynchain.backends.ir.program import Batch, Call, FusedMatmul, Group, Instruction, Program
from dynchain.backends.ir.views import Buffer, View

_ALIGNMENT = 512
_SLACK, _SLACK_BYTES = 8, 16 << 20
"""A small buffer stays unused for so many instructions, so that those can run beside its last user."""
_SMALL_ARENA, _PRICE_OF_SLACK = 256 << 20, 1.03


class Arena(NamedTuple):
    """`waits` has, for each instruction, the earlier ones whose memory it takes over."""

    size: int
    offsets: dict[Buffer, int]
    waits: list[set[int]]


def plan_memory(program: Program, workspaces: Sequence[Buffer | None]) -> Arena:
    """`workspaces` has one for each instruction that needs it."""
    users: dict[Buffer, list[int]] = collections.defaultdict(list)
    for at, (each, workspace) in enumerate(zip(program.instructions, workspaces)):
        for buffer in dict.fromkeys([workspace, *[view.buffer for view in each.reads + each.writes]]):
            if buffer is not None and buffer.is_temporary:
                users[buffer].append(at)
    end = len(program.instructions)
    last = {buffer: positions[-1] for buffer, positions in users.items()}
    last |= {view.buffer: end for view in program.outputs if view.buffer.is_temporary}

    # A result that can be written over an operand's last use continues that one's life.
    root, taken = {buffer: buffer for buffer in last}, set()
    for at, each in enumerate(program.instructions):
        for old, new in _in_place(each):
            if last[old] == at == users[new][0] and old not in taken and root[new] is new and users[old][0] < at:
                root[new] = root[old]
                taken.add(old)

    def placed(slack: int) -> tuple[int, dict[Buffer, int]]:
        lives: dict[Buffer, list[int]] = {}
        for buffer, first in root.items():
            stop = last[buffer] + slack * (buffer.size <= _SLACK_BYTES)
            life = lives.setdefault(first, [min(users[first], default=0), stop])
            life[1] = max(life[1], stop)
        starts = _packed(lives)
        offsets = {buffer: starts[first] for buffer, first in root.items()}
        return max((offset + buffer.size for buffer, offset in offsets.items()), default=0), offsets

    size, offsets = placed(_SLACK)
    if size > _SMALL_ARENA and _PRICE_OF_SLACK * (tight := placed(0))[0] < size:
        size, offsets = tight
    return Arena(size, offsets, _handovers(offsets, users, end))


def _in_place(instruction: Instruction) -> Iterator[tuple[Buffer, Buffer]]:
    pairs: list[tuple[View, View]] = []
    if isinstance(instruction, Call) and instruction.may_overwrite:
        pairs = [(instruction.inputs[instruction.may_overwrite[0]], instruction.outputs[instruction.may_overwrite[1]])]
    for group in (
        instruction.groups
        if isinstance(instruction, (Batch, FusedMatmul))
        else [instruction] * isinstance(instruction, Group)
    ):
        pairs += [(old, new) for new in group.overwrites if new.size == group.size for old in group.reads]  # type: ignore[attr-defined]
    uses = collections.Counter(
        view.buffer for view in (instruction.inputs if isinstance(instruction, Call) else instruction.reads)
    )
    for old, new in pairs:
        is_alike = old.strides == new.strides and old.dtype == new.dtype and uses[old.buffer] == 1
        if is_alike and all(view.buffer.is_temporary and view.is_whole for view in (old, new)):
            yield old.buffer, new.buffer


def _packed(lives: dict[Buffer, list[int]]) -> dict[Buffer, int]:
    """The largest first, each at the lowest place that is free for all its life."""
    buffers = sorted(lives, key=lambda buffer: (-buffer.size, lives[buffer][0] - lives[buffer][1]))
    first, last = numpy.array([lives[buffer] for buffer in buffers], numpy.int64).reshape(-1, 2).T
    low, high = numpy.zeros((2, len(buffers)), numpy.int64)
    for i, buffer in enumerate(buffers):
        (others,) = numpy.nonzero((first[:i] <= last[i]) & (last[:i] >= first[i]))
        others = others[numpy.argsort(low[others])]
        free_from = numpy.maximum.accumulate(numpy.append(0, high[others]))
        size = buffer.size + -buffer.size % _ALIGNMENT
        low[i] = free_from[numpy.argmax(numpy.append(low[others] - free_from[:-1] >= size, True))]
        high[i] = low[i] + size
    return dict(zip(buffers, low.tolist()))


def _handovers(offsets: dict[Buffer, int], users: dict[Buffer, list[int]], count: int) -> list[set[int]]:
    waits: list[set[int]] = [set() for _ in range(count)]
    starts: list[int] = [0]
    owners: list[Buffer | None] = [None]
    for buffer in sorted(filter(users.__getitem__, offsets), key=lambda buffer: users[buffer][0]):
        low, high = offsets[buffer], offsets[buffer] + buffer.size
        first, last = bisect.bisect(starts, low) - 1, bisect.bisect(starts, high) - 1
        earlier = {owner for start, owner in zip(starts[first : last + 1], owners[first : last + 1]) if start < high}
        before = {at for owner in earlier if owner is not None for at in users[owner]}
        for at in users[buffer]:
            waits[at] |= before - {at}
        starts[first + 1 : last + 1], owners[first + 1 : last + 1] = [low, high], [buffer, owners[last]]
        if starts[first] == low:
            del starts[first], owners[first]
    return waits
