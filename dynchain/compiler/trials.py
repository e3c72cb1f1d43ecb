"""Times a product and a group, apart and as one kernel, on memory of their own."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from dynchain.backends.cuda.codegen import small_product
from dynchain.backends.cuda.runtime import blas, tuning
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Instruction, Matmul, Program
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler import emit
from dynchain.compiler.passes.epilogues import Choice
from dynchain.compiler.passes.fuse import fuse
from dynchain.compiler.passes.tile import tile

_FEW_PARTS = 16


def faster_together(choices: Sequence[Choice], program: Program) -> list[bool]:
    """Choices that differ only in their arrays are timed once, and the outcome is kept on disk."""
    jobs = [_job(choice) for choice in choices]
    ways = {job: [_tiled(each.together), _tiled(each.apart)] for job, each in dict(zip(jobs, choices)).items()}
    for job, (together, apart) in ways.items():
        for each in {None: together + apart, 0: together[:1], 1: ()}[tuning.known(job, 2)]:
            if isinstance(each, emit.Generated):
                emit.kernel_of(each).start_building()
    for each in program.instructions if ways else ():  # Their candidates are timed meanwhile.
        if type(each) is Matmul:
            blas.launcher(each)
    outcomes = {job: _first_wins(job, each) for job, each in ways.items()}
    return [outcomes[job] for job in jobs]


def _first_wins(job: tuple[Any, ...], ways: Sequence[Sequence[Any]]) -> bool:
    """It wins a tie, and it does use less power."""
    fused = ways[0][0]
    try:
        if tuning.fastest(job, 2, functools.partial(_trial, ways), MemoryError, rounds=2) != 0:
            return False
        emit.kernel_of(fused).build()  # An outcome on disk may be from another compiler.
    except Exception as error:
        warnings.warn(f"{fused.name} at {fused.line} stays apart, after {error!r:.500}", RuntimeWarning, stacklevel=1)
        return False
    return True


def _tiled(instructions: tuple[Any, ...]) -> tuple[Any, ...]:
    """The few sums that a small product leaves are finished beside other work, so they do not count."""
    if (
        getattr(instructions[0], "template", None) is small_product
        and instructions[0].group.tiling.chunks <= _FEW_PARTS
    ):
        return instructions[:1]
    outputs = tuple([view for each in instructions for view in each.writes])
    return tile(fuse(Program(instructions, outputs))).instructions


def _job(choice: Choice) -> tuple[Any, ...]:
    fused = choice.together[0]
    return (
        *[each.name for each in choice.apart],
        fused.template.generate(fused).source,
        *[view[2:] for view in fused.reads + fused.writes],
    )


def _trial(ways: Sequence[Sequence[Instruction]], number: int) -> Callable[[], None]:
    ends: dict[Buffer, list[int]] = collections.defaultdict(list)
    for view in (view for each in ways[number] for view in each.reads + each.writes):
        ends[view.buffer] += view.span
    memory: dict[Buffer, Any] = {}

    def address(view: View) -> int:
        used = ends.get(view.buffer, [0, view.buffer.size])
        low = min(used) & -256
        if view.buffer not in memory:
            memory[view.buffer] = runtime.xp.zeros(256 + max(used) - low, "uint8")
        return runtime.pointer(memory[view.buffer]) + (view.start - view.offset) % 256 + view.offset - low

    launches = emit.bound_to(ways[number], address)

    def launch(kept: Any = memory) -> None:
        for each in launches:
            each()

    return launch
