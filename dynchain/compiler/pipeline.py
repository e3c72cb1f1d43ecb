"""The order of the passes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from dynchain.backends.ir.program import Instruction, Matmul, Program
from dynchain.compiler.passes.additions import additions
from dynchain.compiler.passes.assembled import assembled
from dynchain.compiler.passes.attention import attention
from dynchain.compiler.passes.centres import centres
from dynchain.compiler.passes.chunks import chunks
from dynchain.compiler.passes.epilogues import Judge, epilogues
from dynchain.compiler.passes.fuse import Refusals, fuse, group
from dynchain.compiler.passes.horizontal import horizontal
from dynchain.compiler.passes.joins import joins
from dynchain.compiler.passes.layout import layout
from dynchain.compiler.passes.linearity import linearity
from dynchain.compiler.passes.orient import orient
from dynchain.compiler.passes.overlap import overlap
from dynchain.compiler.passes.own_attention import own_attention
from dynchain.compiler.passes.picks import picks
from dynchain.compiler.passes.pieces import pieces
from dynchain.compiler.passes.products import products
from dynchain.compiler.passes.prologues import prologues
from dynchain.compiler.passes.recompute import recompute
from dynchain.compiler.passes.rolls import rolls
from dynchain.compiler.passes.runs import runs
from dynchain.compiler.passes.scatters import scatters
from dynchain.compiler.passes.shared_heads import shared_heads
from dynchain.compiler.passes.shifts import shifts
from dynchain.compiler.passes.simplify import simplify
from dynchain.compiler.passes.slots import endings, openings
from dynchain.compiler.passes.stages import stages, whole_lines
from dynchain.compiler.passes.tail import tail
from dynchain.compiler.passes.thin_products import thin_products
from dynchain.compiler.passes.tile import split_reductions, tile
from dynchain.compiler.passes.totals import totals
from dynchain.compiler.passes.vector_norms import vector_norms
from dynchain.compiler.passes.verify import unwritten, verify
from dynchain.compiler.passes.version import version

Pass = Callable[[Program], Program]
UNFUSED: tuple[Pass, ...] = (group, tile)
"""The least that a program needs before it can be emitted."""


Obstacles = dict[tuple[str, str], tuple[int, str]]
"""For a writer and its reader that stayed apart, by their names: the bytes between them, and why."""


def _given(function: Callable[..., Program], **options: Any) -> Pass:
    return functools.wraps(function)(functools.partial(function, **options))


def passes(
    obstacles: Obstacles | None = None,
    in_chunks: bool = False,
    judge: Judge | None = None,
    spent: Mapping[int, int] | None = None,
) -> tuple[Pass, ...]:
    """Without a `judge`, all products stay the library's, and no slot is filled. `spent` is for `totals`."""
    refused: Refusals = {}
    found = {} if obstacles is None else obstacles
    fusing = _given(fuse, refused=refused)

    def note(a: Instruction, b: Instruction, size: int, why: str) -> None:
        key = f"{a.name} at {a.line}", f"{b.name} at {b.line}"
        found[key] = found.get(key, (0, ""))[0] + size, why

    def note_attention(scores: Matmul, mixing: Matmul, why: str) -> None:
        note(scores, mixing, scores.result.nbytes, f"this attention stores its scores, since {why}")

    def note_apart(a: Instruction, b: Instruction, why: str) -> None:
        between = {view.buffer for view in a.writes}
        if size := sum(view.nbytes for view in b.reads if view.buffer in between):
            note(a, b, size, why)

    def noting(function: Callable[..., Program], what: str, **options: Any) -> Pass:
        return _given(function, refuse=lambda a, b, why: note_apart(a, b, f"no {what}, since {why}"), **options)

    def note_obstacles(program: Program) -> Program:
        remaining = set(program.instructions)
        for (a, b), why in refused.items():
            if a in remaining and b in remaining:
                note_apart(a, b, why)
        return program

    into_kernels = (
        noting(epilogues, "epilogue", judge=judge),
        noting(openings, "formula on the kernel's loads"),
        noting(endings, "group on the kernel's results"),
        noting(prologues, "prologue", judge=judge),
    )
    return (
        *[centres] * bool(judge),
        _given(thin_products, has_epilogues=bool(judge)),
        *(
            runs,
            version,
            shared_heads,
            own_attention,
            simplify,
            _given(attention, refuse=note_attention),
            orient,
            layout,
        ),
        _given(products, saves_memory=in_chunks),
        *([_given(totals, spent=spent)] if spent else []),
        *(rolls, shifts, pieces),
        *(chunks if in_chunks else joins, scatters, picks, assembled, linearity),
        *[centres] * bool(judge),  # Again, for the sums that `linearity` has made.
        *(group, whole_lines),
        # Each of these makes room for the other.
        *(fusing, recompute, fusing, _given(stages, refused=refused), recompute, fusing, vector_norms, note_obstacles),
        *into_kernels * bool(judge),
        additions,
        # A reduction's second kernel is joined with what follows it.
        *(split_reductions, fusing, tile, horizontal, overlap, tail),
    )


def run(program: Program, chosen: tuple[Pass, ...]) -> Program:
    at_first = unwritten(program)
    for each in chosen:
        before, program = program, each(program)
        if program != before:
            verify(program, before, each.__name__, at_first)
    return program
