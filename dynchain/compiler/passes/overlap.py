"""Moves a large update into backward, in stages, each to where its gradients are ready."""

from dynchain.backends.ir.program import Batch, Group, Program
from dynchain.compiler.analysis.costs import traffic
from dynchain.compiler.analysis.order import dependencies

LAST = -1
_STAGE_BYTES = 768 << 20
"""An update only fills the gaps between products, which gains nothing where it is small."""


def last_product(program: Program) -> int:
    return max([at for at, each in enumerate(program.instructions) if getattr(each, "operations", 0)], default=-1)


def _readiness(program: Program) -> tuple[int, list[int]]:
    """The position of the last product; and each instruction's own, or for a later group the last that it waits for."""
    last, ready = last_product(program), list[int]()
    for at, (each, earlier) in enumerate(zip(program.instructions, dependencies(program.instructions))):
        is_free = at > last and type(each) in (Group, Batch)
        ready.append(max([ready[i] for i in earlier], default=0) if is_free else at)
    return last, ready


def update_stages(program: Program) -> list[int]:
    """For each instruction, a number that all in its batch must share. `LAST` is for those that cannot overlap."""
    (last, ready), total = _readiness(program), 0
    found = [LAST if at >= last >= 0 else 0 for at in ready]
    for at in sorted(range(last + 1, len(ready)), key=ready.__getitem__):
        if ready[at] < last:
            found[at], total = total // _STAGE_BYTES, total + traffic(program.instructions[at])
    return found


def overlap(program: Program) -> Program:
    if sum(map(traffic, program.instructions[last_product(program) + 1 :])) < 2 * _STAGE_BYTES:
        return program  # Most updates are small, and need no analysis.
    last, ready = _readiness(program)
    early = [each for at, each in enumerate(program.instructions) if ready[at] < last < at]
    if sum(map(traffic, early)) < 2 * _STAGE_BYTES:
        return program
    return program.with_instructions(
        [program.instructions[at] for at in sorted(range(len(ready)), key=ready.__getitem__)]
    )
