"""Gives one kernel to groups whose reductions differ in their axes, but have some in common.

The kernel combines along those, and small ones do the rest. So a sum over each group of channels, and one over each
channel's samples, share a pass over memory. A long sum that would read short runs gets two stages too.
"""

import contextlib
import dataclasses
import math
from typing import Any

from dynchain.backends.cuda.codegen.reduction import combined_in
from dynchain.backends.cuda.codegen.tiling import DIFFERENT_AXES, Unfit
from dynchain.backends.ir.program import Group, Instruction, Program, Reduce
from dynchain.backends.ir.views import View
from dynchain.backends.layout import dense_view
from dynchain.compiler.analysis.axes import simplest
from dynchain.compiler.analysis.costs import LAUNCH
from dynchain.compiler.passes.fuse import Refusals, checked, fuse

_FEWEST_TERMS = 64
"""In the first stage. With fewer, its results would be another large array."""
_LINE_BYTES, _BEYOND_A_BLOCK = 128, 1 << 16


def whole_lines(program: Program) -> Program:
    """Where sums take turns within a line of the cache, the innermost axis is left to a second stage."""

    def staged(group: Any) -> list[Group]:
        if type(group) is Group and group.tiling is None and group.reductions and _is_large(group):
            with contextlib.suppress(Unfit):
                if inner := _short_axis(max(group.reads, key=lambda view: view.nbytes), group.reductions[0].axes):
                    first, *later = _in_stages(group, inner)
                    return [checked(first), *later]
        return [group]

    return program.with_instructions(new for each in program.instructions for new in staged(each))


def _short_axis(view: View, summed: frozenset[int]) -> frozenset[int]:
    inner, *others = sorted(view.axes, key=lambda axis: abs(view.strides[axis]))
    is_short = view.shape[inner] * view.dtype.itemsize < _LINE_BYTES and summed.isdisjoint(others[:1])
    return summed & {inner} if is_short and math.prod(view.shape[i] for i in summed) >= _BEYOND_A_BLOCK else frozenset()


def stages(program: Program, refused: Refusals) -> Program:
    """`refused` says why `fuse` left groups apart."""
    present = set(program.instructions)
    hopeful = {pair for pair, why in refused.items() if why == DIFFERENT_AXES and present.issuperset(pair)}
    if not any(_is_large(first) for first, _ in hopeful):
        return program
    merged = fuse(program, {pair: why for pair, why in refused.items() if pair not in hopeful}, _checked_in_stages)
    return program.with_instructions(
        new for each in merged.instructions for new in ([each] if each in present else _in_stages(each))
    )


def _is_large(group: Any) -> bool:
    """Whether a pass over its arrays costs more than the launch of a second stage."""
    return bool(max([view.nbytes for view in group.reads], default=0) >= LAUNCH)


def _checked_in_stages(group: Group) -> Group:
    first, *later = _in_stages(group)
    if later and not _is_large(group):
        raise Unfit(DIFFERENT_AXES)
    checked(first)
    return group


def _in_stages(group: Any, left: frozenset[int] = frozenset()) -> list[Group]:
    members, later = list(group.members), []
    for number, each in enumerate(group.members):
        if type(each) is not Reduce:
            continue
        common = each.axes.intersection(*[other.axes for other in group.reductions if other.axes & each.axes]) - left
        if common == each.axes:
            continue
        others: list[Instruction] = [member for member in group.members if member is not each]
        if any(view.overlaps(each.result) for member in others for view in member.reads + member.writes):
            raise Unfit(DIFFERENT_AXES)
        shape = tuple([n if axis in each.source.axes - common else 1 for axis, n in enumerate(group.shape)])
        order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(each.source.strides[axis])))
        part = dense_view(shape, combined_in(each.source.dtype, each.result.dtype), order)
        if part.size * _FEWEST_TERMS > each.source.size or not each.result.buffer.is_in_memory:
            raise Unfit(DIFFERENT_AXES)
        members[number] = dataclasses.replace(each, result=part._replace(shape=group.shape), scale=1)
        later.append(simplest([dataclasses.replace(each, source=part, result=each.result._replace(shape=shape))]))
    return [simplest(members), *later] if later else [group]
