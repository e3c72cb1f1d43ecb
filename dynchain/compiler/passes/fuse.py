"""Merges formulas and reductions into groups, one kernel each, greedily by the bytes that this saves."""

import collections
from collections.abc import Callable, Iterator

from dynchain.backends.cuda.codegen import tiling
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Group, Instruction, Member, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis.axes import aligned, moved, simplest
from dynchain.compiler.analysis.order import Graph

_RECENT = 4
"""How many of a buffer's earlier writers, and of its readers, are tried for each use."""

Refusals = dict[tuple[Instruction, Instruction], str]
"""Why two groups stayed apart."""
Check = Callable[[Group], Group]


def group(program: Program) -> Program:
    """A group of its own for each formula and reduction."""
    return program.with_instructions(
        simplest([each]) if isinstance(each, Member) else each for each in program.instructions
    )


def fuse(program: Program, refused: Refusals | None = None, check: Check | None = None) -> Program:
    """Pairs that are `refused` are not tried, and more are added. `check` takes the place of `checked`."""
    graph = Graph(program.instructions, program.outputs)
    pending = sorted(_candidates(program), key=lambda candidate: -candidate[0])
    refused = {} if refused is None else refused
    has_merged = True
    while has_merged:
        has_merged = False
        for _, *nodes in pending:
            first, second = sorted(map(graph.find, nodes), key=graph.position.__getitem__)
            if first != second and (pair := (graph.nodes[first], graph.nodes[second])) not in refused:
                if isinstance(plan := graph.plan_merge(first, second), str):
                    refused[pair] = plan
                    continue
                try:
                    graph.merge(first, second, merged(*pair, check or checked), plan)  # type: ignore[arg-type]
                    has_merged = True
                except Unfit as reason:
                    refused[pair] = str(reason)
    return program.with_instructions(graph.instructions())


def _candidates(program: Program) -> Iterator[tuple[int, int, int]]:
    """Pairs of positions, each after the bytes that one kernel for both might save."""
    writers: dict[Buffer, list[tuple[int, View]]] = collections.defaultdict(list)
    readers: dict[Buffer, list[tuple[int, View]]] = collections.defaultdict(list)
    for at, each in enumerate(program.instructions):
        if type(each) is not Group or each.tiling is not None:
            continue
        for view in each.reads:
            yield from ((2 * view.nbytes, i, at) for i, x in writers[view.buffer][-2 * _RECENT :] if x.overlaps(view))
            if view.size == each.size:
                yield from ((view.nbytes, i, at) for i, x in readers[view.buffer][-_RECENT:] if x.size == view.size)
                readers[view.buffer].append((at, view))
        for view in each.writes:
            yield from ((0, i, at) for i, x in writers[view.buffer][-1:] if x.size == view.size)
            writers[view.buffer].append((at, view))


def merged(first: Group, second: Group, check: Check) -> Group:
    """Raises `Unfit` if there is no such group."""
    reason = Unfit("one reads other elements than the other has at hand")
    for a, b in _links(first, second):
        if (axes := aligned(a, b)) is not None:
            earlier, later = (moved(each.members, each.shape, own) for each, own in zip((first, second), axes))
            if _agree(earlier, later):
                try:
                    return check(simplest(earlier + later))
                except Unfit as error:
                    reason = error
    raise reason


def _links(first: Group, second: Group) -> list[tuple[View, View]]:
    """Pairs of views by which the two might be lined up, the most telling first."""
    own = collections.defaultdict(list)
    for view in filter(first.spans, first.writes + first.reads):
        own[view.buffer].append(view)
    links = []
    for b in filter(second.spans, second.reads + second.writes):
        for a in own.get(b.buffer, ()):
            is_full = a.size == first.size and b.size == second.size
            if a.size == b.size and (is_full or (a.offset == b.offset and (a in first.writes or b in second.writes))):
                # Equal pieces of one array go well together too.
                links.append(((is_full, a.offset == b.offset, a.size), a._replace(offset=b.offset), b))
    return [(a, b) for _, a, b in sorted(links, key=lambda link: link[0], reverse=True)[:3]]


def _agree(earlier: list[Member], later: list[Member]) -> bool:
    """Whether memory that one writes and the other uses is the same element for the same thread."""
    accesses = collections.defaultdict(set)
    for member in earlier:
        for view in member.reads + member.writes:
            accesses[view.buffer].add((view, view in member.writes))
    return not any(
        (view != other or view not in member.views) and (writes or view in member.writes) and view.overlaps(other)
        for member in later
        for view in member.reads + member.writes
        for other, writes in accesses.get(view.buffer, ())
    )


def checked(group: Group) -> Group:
    """`group`, if it can be one kernel."""
    if len(group.chunks) > 1:
        raise Unfit("it would hold two chunks of a large array at once")
    for view in set(group.reads).intersection(group.writes):
        if view.size < group.size:
            # Many threads read this while one writes it. Only that one's results may count.
            following = {view}
            for member in group.members:
                if type(member) is Reduce and view == member.result:
                    raise Unfit("a reduction writes over what is read")
                if not following.isdisjoint(member.reads):
                    following.update(member.writes)
            if any(other.axes != view.axes for other in following):
                raise Unfit("an array that is broadcast is also changed in place")
    tiling.require_fit(group, runtime.multiprocessors())
    return group
