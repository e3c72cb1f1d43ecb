"""Lining up the index spaces of instructions that see the same memory through different views.

A reshape splits or joins axes, a transposition reorders them, and a slice starts further along. Whatever can be undone
by splitting axes leaves every view strided, so a kernel never needs more than strides to find its operands.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dynchain.backends.ir.program import Change, Group, Indexed, Member
from dynchain.backends.ir.views import Storage, View
from dynchain.utils._dtypes import Shape


class Axis(NamedTuple):
    """An axis of a new space: `size` steps, each of `step` places along the old axis `source`, or along none."""

    source: int | None
    size: int
    step: int = 1


def moving_to(axes: Sequence[Axis], start: Sequence[int] = ()) -> Change:
    """Gives a view in the new space, whose origin is the old one's place `start`."""
    shape = tuple([axis.size for axis in axes])
    moves = [(0, 0) if source is None or size == 1 else (source, step) for source, size, step in axes]

    known: dict[View, View] = {}

    def change(view: View) -> View:
        if (new := known.get(view)) is None:
            old, offset = view.strides or (0,), view.offset
            if start:
                offset += sum([at * step for at, step in zip(start, old)]) * view.dtype.itemsize
            strides = tuple([old[source] * step for source, step in moves])
            new = known[view] = View(view.buffer, offset, shape, strides, view.dtype)
        return new

    return change


def moved(members: Sequence[Member], shape: Shape, axes: Sequence[Axis]) -> list[Member]:
    """Members of this `shape`, in the new space."""
    if list(axes) == [Axis(at, n) for at, n in enumerate(shape)]:
        return list(members)
    change = moving_to(axes)
    return [member.with_views(change) for member in members]


def joined_axes(shape: Shape, views: Sequence[View]) -> list[Axis]:
    """As few axes as describe all of `views`, in the order in which the one with most elements lies in memory."""
    leader = max(views, key=lambda view: view.size)
    columns = list(zip(*[view.strides for view in views]))
    axes: list[Axis] = []
    for at in sorted(range(len(shape)), key=lambda at: abs(leader.strides[at]) or math.inf):
        if not any(columns[at]):
            continue
        for number, (source, size, _) in enumerate(axes):
            if columns[at] == tuple([step * size for step in columns[source or 0]]):
                axes[number] = Axis(source, size * shape[at])
                break
        else:
            axes.append(Axis(at, shape[at]))
    return axes[::-1] or [Axis(None, 1)]


def simplest(members: Sequence[Member]) -> Group:
    """The group of members that have one shape, with its axes joined. Registers take whatever strides suit that."""
    views = list(dict.fromkeys(view for member in members for view in member.views))
    shape = views[0].shape
    real = [view for view in views if view.buffer.storage is not Storage.REGISTERS]
    if len(real) < len(views):
        tables = [_as_in_its_table(member) for member in members if isinstance(member, Indexed)]
        leader = max(real + tables or views, key=lambda view: view.size)
        order = sorted(range(len(shape)), key=lambda at: abs(leader.strides[at]) or math.inf)

        def packed(view: View) -> View:
            if view.buffer.storage is not Storage.REGISTERS:
                return view
            strides, size = [0] * len(shape), 1
            for at in order:
                if view.strides[at]:
                    strides[at], size = size, size * shape[at]
            return View(view.buffer, 0, shape, tuple(strides), view.dtype)

        members = [member.with_views(packed) for member in members]
        views = real + [packed(view) for view in views if view.buffer.storage is Storage.REGISTERS]
    axes = joined_axes(shape, views)
    return Group(tuple([axis.size for axis in axes]), tuple(moved(members, shape, axes)))


def _as_in_its_table(member: Indexed) -> View:
    """The moved elements, with strides that put their axes in the table's order."""
    steps = zip(member.cell.strides, member.index.strides)
    return member.value._replace(strides=tuple([cell or index * member.rows.step for cell, index in steps]))


def _inner_first(view: View) -> list[Axis]:
    return [Axis(at, view.shape[at]) for at in sorted(view.axes, key=lambda at: abs(view.strides[at]))]


def _paired(first: list[Axis], second: list[Axis]) -> tuple[list[Axis], list[Axis]] | None:
    """Both lists, inner axes first, split until they have the same sizes."""
    pending, paired = (first[::-1], second[::-1]), (list[Axis](), list[Axis]())
    while all(pending):
        size = min(axes[-1].size for axes in pending)
        for axes, done in zip(pending, paired):
            source, whole, step = axes.pop()
            if whole % size:
                return None
            done.append(Axis(source, size, step))
            axes += [Axis(source, whole // size, step * size)] * (whole > size)
    return None if any(pending) else paired


def aligned(first: View, second: View) -> tuple[list[Axis], list[Axis]] | None:
    """A space for both views' instructions in which the two are one view, as axes of the old spaces.

    Axes along which the views do not move are paired in order, if both have some.
    """
    if first.offset != second.offset or first.dtype != second.dtype or first.size != second.size:
        return None
    if (moving := _paired(_inner_first(first), _inner_first(second))) is None:
        return None
    if any(first.strides[a.source or 0] * a.step != second.strides[b.source or 0] * b.step for a, b in zip(*moving)):
        return None
    a, b = (
        [Axis(at, n) for at, n in enumerate(view.shape) if n > 1 and not view.strides[at]][::-1]
        for view in (first, second)
    )
    still = _paired(a or [Axis(None, axis.size) for axis in b], b or [Axis(None, axis.size) for axis in a])
    if still is None:
        return None
    return (moving[0] + still[0])[::-1] or [Axis(None, 1)], (moving[1] + still[1])[::-1] or [Axis(None, 1)]


class Location(NamedTuple):
    """Once its space is split into `split`, a view's elements lie along `axes` of another's, from `start` on."""

    split: list[Axis]
    axes: list[Axis]
    start: list[int]

    @property
    def change(self) -> Change:
        """Takes the views of the other space into the split one."""
        return moving_to(self.axes, self.start)


def locate(part: View, whole: View) -> Location | None:
    """Where each element of `part` is in `whole`. None if some are not there, or strides cannot say it."""
    unit = whole.dtype.itemsize
    order = sorted(whole.axes, key=lambda at: -whole.strides[at])
    reaches = [whole.strides[at] * whole.shape[at] for at in order]
    if part.dtype != whole.dtype or (part.offset - whole.offset) % unit or min(whole.strides, default=0) < 0:
        return None
    if any(reach > whole.strides[outer] for outer, reach in zip(order, reaches[1:])):
        return None
    start, rest = [0] * len(whole.shape), (part.offset - whole.offset) // unit
    for at in order:
        start[at], rest = divmod(rest, whole.strides[at])
    if rest:
        return None
    split: list[Axis] = []
    axes: list[Axis] = []
    lowest, highest = list(start), list(start)
    for source, (size, stride) in enumerate(zip(part.shape, part.strides)):
        first, step = len(split), 1
        while stride:
            at = next((at for at in order if whole.strides[at] <= abs(stride * step)), -1)
            if at < 0 or stride * step % whole.strides[at]:
                return None
            move, count = stride * step // whole.strides[at], size
            if abs(move) * (size - 1) >= whole.shape[at]:
                count = whole.shape[at] // abs(move)
                if count < 2 or size % count:
                    return None
            (highest if move > 0 else lowest)[at] += move * (count - 1)
            split.insert(first, Axis(source, count, step))
            axes.insert(first, Axis(at, count, move))
            if (size := size // count) == 1:
                break
            step *= count
        else:
            split.append(Axis(source, size))
            axes.append(Axis(None, size))
    is_inside = all(low >= 0 and high < n for low, high, n in zip(lowest, highest, whole.shape))
    return Location(split, axes, start) if is_inside else None


def locate_either_way(part: View, whole: View) -> Location | None:
    """`locate`, where `whole` may run backwards, as what is written straight into a flipped array does."""
    if min(whole.strides, default=0) >= 0:
        return locate(part, whole)
    signs = [-1 if step < 0 else 1 for step in whole.strides]
    ends = [(n - 1) * (sign < 0) for n, sign in zip(whole.shape, signs)]
    mirror = moving_to([Axis(at, n, signs[at]) for at, n in enumerate(whole.shape)], ends)
    if (found := locate(part, mirror(whole))) is None:
        return None
    axes = [each._replace(step=each.step * signs[each.source or 0]) for each in found.axes]
    return Location(found.split, axes, [end + at * sign for end, at, sign in zip(ends, found.start, signs)])
