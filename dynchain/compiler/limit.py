"""Making a program fit a memory limit."""

import collections
import functools

from dynchain.backends.ir.program import Instruction, Program
from dynchain.backends.ir.views import Buffer
from dynchain.compiler import emit, pipeline
from dynchain.compiler.passes.memory import plan_memory
from dynchain.compiler.passes.remake import Schedule, schedules

_GAIN_IN_PLACE = 1.25
"""Results that overwrite their operands can make an arena smaller than its schedule's peak, by about so much."""
_LAST_TRIED = 8
"""The lowest peak need not pack into the smallest arena."""


def fitted(recorded: Program, usual: Program, room: int, keeps_bits: bool) -> tuple[Program, int]:
    """The first program found whose arena takes at most `room` bytes, or else the smallest; and its arena's size.

    `usual` is what the passes made of the `recorded` one.
    """
    workspace = functools.cache(lambda each: emit.workspace_of(each))

    def sized(program: Program) -> tuple[Program, int]:
        spaces = [Buffer(size) if (size := workspace(each)) else None for each in program.instructions]
        return program, plan_memory(program, spaces).size

    # Asking for a product's workspace may time it on memory of its own, which a product that is to be cut must not.
    if plan_memory(usual, [None] * len(usual.instructions)).size <= room and (found := sized(usual))[1] <= room:
        return found
    program = usual if keeps_bits else pipeline.run(recorded, pipeline.passes(in_chunks=True))
    spaces: dict[Instruction, int] = {each: workspace(each) for each in program.instructions}
    latest = collections.deque[Schedule](maxlen=_LAST_TRIED)
    for schedule in schedules(program, lambda each: spaces.get(each, 0)):
        latest.append(schedule)
        if schedule.peak <= _GAIN_IN_PLACE * room and (found := sized(schedule.program()))[1] <= room:
            return found
    return min([sized(each.program()) for each in latest], key=lambda found: found[1])
