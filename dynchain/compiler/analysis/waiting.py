"""Which earlier reduction a sum waits for, and the sum's terms as one expression of what waits and what does not."""

import collections
from typing import Any

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Map, Program, Reduce
from dynchain.backends.ir.scalar import Expr
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.analysis.axes import Axis, locate, moving_to
from dynchain.compiler.analysis.order import Writes, readers
from dynchain.utils._dtypes import is_floating, is_half

_FURTHEST = 48
"""Instructions that one search visits."""


class Flow:
    """How values pass through a program's formulas. Instructions are known by their positions."""

    def __init__(self, program: Program) -> None:
        self.instructions: Any = program.instructions
        self.writes, self._readers = Writes(program.instructions), readers(program.instructions)
        self._outputs = {view.buffer for view in program.outputs}
        self._following: dict[tuple[int, int], bool] = {}

    def _sources(self, at: int) -> set[int]:
        return {self.writes.latest(view, at)[0] for view in self.instructions[at].reads} - {-1}

    def awaited(self, at: int) -> int | None:
        """The latest reduction of the same sizes from which formulas lead to the one at `at`."""
        own, pending = self.instructions[at], self._sources(at)
        for _ in range(_FURTHEST):
            if not pending:
                break
            pending.remove(source := max(pending))
            each = self.instructions[source]
            if type(each) is Reduce and (each.source.size, each.result.size) == (own.source.size, own.result.size):
                return source
            if type(each) is Map:
                pending |= self._sources(source)
        return None

    def _follows(self, at: int, first: int, depth: int = _FURTHEST) -> bool:
        """Whether the instruction at `at` has to follow that at `first`. True when in doubt."""
        if at <= first or type(self.instructions[at]) is not Map or not depth:
            return at >= first
        if (at, first) not in self._following:
            self._following[at, first] = any(self._follows(source, first, depth - 1) for source in self._sources(at))
        return self._following[at, first]

    def arrays_behind(self, view: View, at: int) -> set[Buffer]:
        """The buffer of `view`, and those of its size from which formulas make it."""
        found, pending = {view.buffer}, collections.deque([(view, at)])
        while pending and len(found) < _FURTHEST:
            source = self.writes.latest(*pending.popleft())[0]
            if source >= 0 and type(each := self.instructions[source]) is Map:
                new = [x for x in each.reads if x.size == view.size and x.buffer not in found]
                found.update(x.buffer for x in new)
                pending += [(x, source) for x in new]
        return found

    def is_stored_without(self, makers: set[int], total: int) -> bool:
        """Whether what these formulas make leads to an array that must be stored, and does not wait for `total`."""
        seen, pending = set(makers), list(makers)
        while pending and len(seen) < _FURTHEST:
            for view in self.instructions[at := pending.pop()].writes:
                later = {reader for reader in self._readers.get(view.buffer, ()) if reader > at}
                formulas = {reader for reader in later if type(self.instructions[reader]) is Map}
                if not view.buffer.is_temporary or view.buffer in self._outputs:
                    return True
                if any(type(self.instructions[reader]) is not Reduce for reader in later - formulas):
                    return True
                pending += [reader for reader in formulas - seen if not self._follows(reader, total)]
                seen |= formulas
        return False


class Entangled(Exception):
    """A sum's terms cannot be parted from what they wait for."""


class _Finer(Exception):
    def __init__(self, split: list[Axis]) -> None:
        self.split = split


class Summand:
    """What the sum at `at` adds up, traced back through the formulas that follow the reduction at `first`.

    `total` is that sum, with its axes split as those formulas need. The operands of `expression` stand for the views
    and numbers in `leaves`, which still hold their values at `at`. Raises `Entangled`.
    """

    def __init__(self, flow: Flow, at: int, first: int) -> None:
        self._flow, self._at, self._first = flow, at, first
        self.total: Reduce = flow.instructions[at]
        while True:
            self.leaves: dict[Expr, Any] = {}
            self.makers: set[int] = set()
            self._late: set[Expr] = set()
            self._known: dict[Any, Expr] = {}
            try:
                self.expression = self._traced(self.total.source, at)
                break
            except _Finer as finer:
                self.total = self.total.with_views(moving_to(finer.split))

    def leaf(self, value: Any) -> Expr:
        """A new operand, for a view or a number."""
        self.leaves[name := scalar.operand(f"x{len(self.leaves)}")] = value
        return name

    def views_in(self, expr: Expr) -> list[View]:
        return [view for node in scalar.ordered((expr,)) if type(view := self.leaves.get(node)) is View]

    def varies(self, expr: Expr) -> bool:
        """Whether it does along the sum's axes."""
        return any(view.axes & self.total.axes for view in self.views_in(expr))

    def is_late(self, expr: Expr) -> bool:
        """Whether it needs a value that is not there before the earlier reduction."""
        return not self._late.isdisjoint(scalar.ordered((expr,)))

    def _traced(self, view: View, reader: int) -> Expr:
        source, written = self._flow.writes.latest(view, reader)
        if (view, source) not in self._known:
            is_late = source >= self._first
            if not is_floating(view.dtype):
                raise Entangled
            if view.axes & self.total.axes and (is_late or self._widens(source, view)):
                expr = self._made(view, source, written)
            elif self._flow.writes.is_unchanged(view, reader, self._at - 1):
                expr = self.leaf(view)
                self._late.update([expr] * is_late)
            else:
                raise Entangled
            self._known[view, source] = expr
        return self._known[view, source]

    def _widens(self, source: int, view: View) -> bool:
        """Such a cast changes no value, and `centres` needs to see what lies behind it."""
        if source < 0 or type(maker := self._flow.instructions[source]) is not Map or not maker.is_copy:
            return False
        return any(is_half(x.dtype) and not is_half(view.dtype) for x in maker.reads)

    def _made(self, view: View, source: int, written: View | None) -> Expr:
        maker = self._flow.instructions[source]
        if type(maker) is not Map or written is None or (location := locate(view, written)) is None:
            raise Entangled
        # A cast to fewer digits may be there for the sake of its rounding.
        if len(self.makers) >= _FURTHEST or any(x.dtype.itemsize > view.dtype.itemsize for x in maker.reads):
            raise Entangled
        if len(location.split) > len(view.shape):
            raise _Finer(location.split)
        self.makers.add(source)
        result, change = maker.formula.results[maker.writes.index(written)], location.change
        used = set(scalar.ordered((result,)))
        operands = {
            name: self._traced(change(x), source) if type(x) is View else self.leaf(x)
            for name, x in zip(maker.formula.operands, maker.operands)
            if name in used
        }
        return scalar.substitute((result,), operands)[0]
