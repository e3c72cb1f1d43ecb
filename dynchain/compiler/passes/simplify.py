"""Drops work that is dead or done twice, and spells very short reductions out."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from dynchain.backends.formulas import Formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Call, Gather, Group, Instruction, Map, Matmul, Member, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis.axes import joined_axes, locate, moving_to, simplest
from dynchain.compiler.analysis.order import Writes, readers
from dynchain.utils._dtypes import is_floating

_MOST_TERMS, _MOST_PARTS = 4, 512
_NEARBY = 32
"""A result is kept this much longer to be used again. More would undo `F.forget`, which repeats work on purpose."""
_TINY = 1024
"""A result of up to so many bytes is kept for any distance."""
_COMBINE = {"sum": scalar.add, "prod": scalar.multiply, "max": scalar.maximum, "min": scalar.minimum}


def simplify(program: Program) -> Program:
    spelled = [_spelled_out(each) if type(each) is Reduce else each for each in program.instructions]
    return drop_dead(_padded_once(_without_repeats(program.with_instructions(spelled))))


@functools.cache
def combining(kind: str, count: int) -> Formula:
    terms = tuple([scalar.operand(f"x{i}") for i in range(count)])
    scale = scalar.operand("scale")
    scaled = functools.reduce(_COMBINE[kind], terms) * scale
    # A kernel's sum starts from 0, so it is never -0. Here that addition shares the product's instruction.
    return Formula(kind, (*terms, scale), (scaled + 0 if kind == "sum" else scaled,))


def _spelled_out(reduction: Reduce) -> Member:
    """As a formula of its terms, it fuses with anything."""
    terms, result = [reduction.source], reduction.result
    count = terms[0].size // result.size
    if count > (_MOST_TERMS if is_floating(terms[0].dtype) and is_floating(result.dtype) else 1):
        return reduction
    for axis in reduction.axes:
        terms = [term.narrowed(axis, at, at + 1) for term in terms for at in range(term.shape[axis])]
        result = result.narrowed(axis, 0, 1)
    return Map(combining(reduction.name, count), (*terms, reduction.scale), (result,), reduction.line)


def _without_repeats(program: Program) -> Program:
    writes, outputs = Writes(program.instructions), {view.buffer for view in program.outputs}
    last_read = {buffer: positions[-1] for buffer, positions in readers(program.instructions).items()}
    known: dict[Any, tuple[int, Instruction]] = {}
    same: dict[Buffer, Buffer] = {}
    instructions = []
    for at, each in enumerate(program.instructions):
        if any(view.buffer in same for view in each.reads):
            each = each.with_views(lambda view: view.on(same.get(view.buffer, view.buffer)))
        if type(each) is Call and each.only_checks is not None:
            key: Any = each.only_checks, *[(view, writes.latest(view, at)[0]) for view in each.inputs]
            if known.setdefault(key, (at, each))[0] < at:
                continue
        is_sole_writer = all(
            x.buffer.is_temporary and x.is_whole and len(writes.to(x.buffer)) == 1 for x in each.writes
        )
        if is_sole_writer and (work := _work(each)) is not None:
            reads = each.inputs if type(each) is Call else each.reads
            key = work, *[(view, writes.latest(view, at)[0]) for view in reads], *[x[1:] for x in each.writes]
            then, earlier = known.get(key, (at, each))
            is_at_hand = all(last_read.get(view.buffer, then) + _NEARBY >= at for view in earlier.writes)
            is_at_hand |= all(view.nbytes <= _TINY for view in earlier.writes)
            # Forward and backward often each put an array in the layout that a library wants.
            is_at_hand |= type(each) is Map and each.is_copy and [x.dtype for x in each.reads] == [each.writes[0].dtype]
            if earlier is not each and is_at_hand and outputs.isdisjoint(view.buffer for view in each.writes):
                for old, new in zip(earlier.writes, each.writes):
                    same[new.buffer] = old.buffer
                    last_read[old.buffer] = max(last_read.get(old.buffer, at), last_read.get(new.buffer, at))
                continue
            known[key] = at, each
        instructions.append(each)
    return program.with_instructions(instructions)


def _padded_once(program: Program) -> Program:
    """Forward and backward each pad a product's operand. That is a buffer made of one copy and some fills."""
    writes, outputs = Writes(program.instructions), {view.buffer for view in program.outputs}
    known: dict[Any, Buffer] = {}
    same: dict[Buffer, Buffer] = {}
    for buffer, positions in sorted(readers(program.instructions).items(), key=lambda item: item[1][0]):
        parts: list[Any] = [(at, program.instructions[at]) for at, _ in writes.to(buffer)]
        if len(parts) < 2 or parts[-1][0] >= positions[0] or not buffer.is_temporary or buffer in outputs:
            continue
        if all(type(x) is Map and x.is_copy for _, x in parts) and sum(len(x.reads) for _, x in parts) == 1:
            sources = [(view, writes.latest(view, at)[0]) for at, x in parts for view in x.reads]
            key = buffer.size, *sources, *[(_work(x), x.writes[0][1:]) for _, x in parts]
            same[buffer] = known.setdefault(key, buffer)

    def read(view: View) -> View:
        return view.on(same.get(view.buffer, view.buffer))

    return program.with_instructions(
        each.with_views(read, lambda view: view) if any(x.buffer in same for x in each.reads) else each
        for each in program.instructions
    )


def _work(each: Instruction) -> Any:
    """All but the views that its results depend on, or None if that is unknown."""
    if type(each) is Map:
        numbers = tuple([None if type(x) is View else repr(x) for x in each.operands])
        return each.formula.operands, each.formula.results, numbers
    if type(each) is Gather:
        return each.rows
    if type(each) is Call:
        return each.constant
    if type(each) is Reduce:
        return each.name, repr(each.scale)
    return (each.settings,) if type(each) is Matmul and not each.accumulates else None


def pruned(group: Group, is_needed: Callable[[View], bool]) -> Group | None:
    """The members that the views which are needed afterwards depend on."""
    used: set[View] = set()
    members = []
    for member in reversed(group.members):
        if any(view in used or (view.buffer.is_in_memory and is_needed(view)) for view in member.writes):
            used.update(member.reads)
            members.append(member)
    if len(members) == len(group.members):
        return group
    return simplest(members[::-1]) if members else None


class Needs:
    """Going backwards through a program: which temporaries are still to be read."""

    def __init__(self, outputs: tuple[View, ...]) -> None:
        self._read: dict[Buffer, set[View]] = collections.defaultdict(set)
        self._overwritten: dict[Buffer, list[View]] = collections.defaultdict(list)
        """Parts that do not overlap, and that are written before anything reads them."""
        for view in outputs:
            self._read[view.buffer].add(view)

    def __call__(self, view: View) -> bool:
        if not view.buffer.is_temporary:
            return True
        if not any(view.overlaps(other) for other in self._read[view.buffer]):
            return False
        parts = [part for part in self._overwritten[view.buffer] if part.overlaps(view)]
        if sum(part.nbytes for part in parts) != view.nbytes:
            return True
        whole = moving_to(joined_axes(view.shape, [view]))(view)
        return not all(locate(part, whole) for part in parts)

    def pass_over(self, instruction: Instruction) -> None:
        for view in instruction.overwrites:
            parts = self._overwritten[view.buffer]
            self._read[view.buffer].clear() if view.is_whole else self._read[view.buffer].discard(view)
            if len(parts) < _MOST_PARTS and not any(view.overlaps(part) for part in parts):
                parts.append(view)
        for view in instruction.reads:
            self._read[view.buffer].add(view)
            if parts := self._overwritten[view.buffer]:
                parts[:] = [part for part in parts if not part.overlaps(view)]


def drop_dead(program: Program) -> Program:
    """Calls stay, since a kernel may report a bad index even if nobody wants its result."""
    is_needed, instructions = Needs(program.outputs), []
    each: Any
    for each in reversed(program.instructions):
        if type(each) is Group:
            each = pruned(each, is_needed)
        elif isinstance(each, Member | Matmul) and not any(map(is_needed, each.writes)):
            each = None
        if each is not None:
            is_needed.pass_over(each)
            instructions.append(each)
    return program.with_instructions(reversed(instructions))
