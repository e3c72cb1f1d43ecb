"""Makes one copy of many that move evenly spaced slices of one array, as `F.concat(F.separate(x))` does."""

import itertools
from collections.abc import Sequence
from typing import Any

from dynchain.backends.ir.program import Instruction, Map, Program
from dynchain.backends.ir.views import View, view_of
from dynchain.compiler.analysis.axes import simplest

_FEWEST = 5
"""Fewer are left to `rolls`, and to `layout`."""


def runs(program: Program) -> Program:
    groups = (list(each) for _, each in itertools.groupby(program.instructions, _kind))
    return program.with_instructions(new for group in groups for new in _as_one(group) or group)


def _kind(each: Instruction) -> Any:
    """The same for copies that differ only in their offsets."""
    if type(each) is Map and each.is_copy and each.reads and each.reads[0].buffer is not each.writes[0].buffer:
        return [view._replace(offset=0) for view in each.views]
    return each


def _as_one(copies: Sequence[Any]) -> list[Instruction] | None:
    if len(copies) < _FEWEST:
        return None
    targets = [each.writes[0] for each in copies]
    source, target = _stacked([each.reads[0] for each in copies]), _stacked(targets)
    if source is None or target is None or any(map(targets[0].overlaps, targets[1:])):
        return None
    return [*simplest([Map(copies[0].formula, (source,), (target,), copies[0].line)]).members]


def _stacked(views: Sequence[View]) -> View | None:
    first, (step, *others) = views[0], {b.offset - a.offset for a, b in itertools.pairwise(views)}
    if others or step % first.dtype.itemsize:
        return None
    return view_of(*first[:2], (len(views), *first.shape), (step // first.dtype.itemsize, *first.strides), first.dtype)
