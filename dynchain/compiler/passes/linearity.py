"""Takes out of a long sum what is constant along its axes and waits for another, so that both share a pass over memory.

The sum of `a + k * b` is that of `a`, and `k` times that of `b`. Those of `x - c` and of its square follow from sums
about a typical `x`, which keep their digits however far that is from 0. No other product is multiplied out, since
its parts could cancel, or leave the range that a factor was there to keep.
"""

import contextlib
import functools
import math
from typing import Any

from dynchain.backends.array_ops import add
from dynchain.backends.cuda.codegen.tiling import Unfit
from dynchain.backends.formulas import Formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Instruction, Map, Member, Program, Reduce
from dynchain.backends.ir.scalar import Expr, where
from dynchain.backends.ir.views import View, new_view
from dynchain.backends.layout import dense_view
from dynchain.backends.specs.spelled_out import TYPICAL_PLACES, median_cell
from dynchain.compiler.analysis.axes import aligned, moved, simplest
from dynchain.compiler.analysis.waiting import Entangled, Flow, Summand
from dynchain.compiler.passes.fuse import checked
from dynchain.compiler.passes.simplify import drop_dead
from dynchain.utils._dtypes import accumulator, float32, is_floating

_MOST_SUMS, _FEWEST_TERMS = 4, 128


def linearity(program: Program) -> Program:
    fits = functools.cache(_fits_a_block)
    long = [
        at
        for at, each in enumerate(program.instructions)
        if type(each) is Reduce and _is_plain_sum(each) and not fits(each.source[2:], each.result[2:], _MOST_SUMS)
    ]
    if not long:
        return program
    flow, replaced, joined = Flow(program), dict[int, list[Instruction]](), dict[int, list[Member]]()
    for at in long:
        if (first := flow.awaited(at)) is None or (first in replaced and first not in joined):
            continue
        with contextlib.suppress(Entangled, Unfit):
            summand, total, awaited = Summand(flow, at, first), flow.instructions[at], flow.instructions[first]
            arrays = [view for view in summand.views_in(summand.expression) if view.size == total.source.size]
            passing = flow.arrays_behind(awaited.source, first)
            is_shared = any(passing & flow.arrays_behind(view, first) for view in arrays)
            is_one_pass = fits(total.source[2:], total.result[2:], len(arrays) + 1)  # With the terms that they make.
            if is_shared and not is_one_pass and not flow.is_stored_without(summand.makers, at):
                parted = _Parted(summand, awaits_a_sum=awaited.name == "sum")
                members = _side_by_side(joined.get(first, [awaited]), parted.sums)
                # They are one group from the start, as `fuse` might put a new sum with work that waits.
                replaced[first] = [*replaced.get(first, [])[:-1], *parted.before, checked(simplest(members))]
                replaced[at], joined[first] = [parted.after], members
    instructions = [new for at, each in enumerate(program.instructions) for new in replaced.get(at, [each])]
    return drop_dead(program.with_instructions(instructions)) if replaced else program


def _side_by_side(earlier: list[Member], later: list[Member]) -> list[Member]:
    """Both in one space, of which each one's is a reshape."""
    shapes = [members[0].views[0].shape for members in (earlier, later)]
    spaces = [dense_view(shape, float32) for shape in shapes]
    if (axes := aligned(*spaces)) is None:
        raise Entangled
    members = moved(earlier, shapes[0], axes[0]) + moved(later, shapes[1], axes[1])
    if len({each.axes for each in members if type(each) is Reduce}) > 1:
        raise Entangled
    return members


def _is_plain_sum(each: Reduce) -> bool:
    source, result = each.source, each.result
    if each.name != "sum" or source.size < _FEWEST_TERMS * result.size or source.size < math.prod(source.shape):
        return False
    return all(view.is_dense and is_floating(view.dtype) for view in (source, result))


def _fits_a_block(source: Any, result: Any, arrays: int) -> bool:
    """Whether one kernel could keep so many arrays in registers while it waits for a sum with these layouts."""
    total, terms = new_view(*result), [new_view(*source) for _ in range(arrays)]
    uses = [Map(add, (term, total), (new_view(*source),)) for term in terms]
    try:
        checked(simplest([Reduce("sum", terms[0], total), *uses]))
    except Unfit:
        return False
    return True


class _Parted:
    """A sum as `sums` that do not wait, with small formulas `before` and `after` them. Raises `Entangled`."""

    def __init__(self, summand: Summand, awaits_a_sum: bool) -> None:
        self.summand, self.total, self._awaits_a_sum = summand, summand.total, awaits_a_sum
        dtypes = [accumulator(view.dtype) for view in (*summand.views_in(summand.expression), self.total.result)]
        self.dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
        self.count = self.total.source.size // self.total.result.size
        self.before: list[Map] = []
        self.sums: list[Member] = []
        self._means: dict[Expr, Expr] = {}
        mean = self._mean(summand.expression)
        if not self.sums:
            raise Entangled
        self.after = self._map("recombine", mean * (self.count * summand.leaf(self.total.scale)), self.total.result)

    def _mean(self, expr: Expr) -> Expr:
        if expr not in self._means:
            self._means[expr] = self._new_mean(expr)
        return self._means[expr]

    def _new_mean(self, expr: Expr) -> Expr:
        if not self.summand.varies(expr):
            return expr
        if not self.summand.is_late(expr):
            return self._summed(expr)
        if len(differences := self._differences(expr)) in (1, 2) and len(set(differences)) == 1:
            return self._moment(expr, differences[0], len(differences))
        op, varying = expr.op, list(map(self.summand.varies, expr.args))
        if op is not None and op in (scalar.add, scalar.subtract, scalar.negative) and all(varying):
            return op(*map(self._mean, expr.args))
        if (op is scalar.multiply and not all(varying)) or (op is scalar.divide and not varying[1]):
            term, factor = expr.args if varying[0] else expr.args[::-1]
            if self.summand.is_late(factor) and not self._awaits_a_sum:  # A maximum may be what keeps it in range.
                raise Entangled
            # An infinite factor makes NaN of terms that have both signs, or are 0.
            return op(self._mean(term), factor) + op(0, factor)
        raise Entangled

    def _differences(self, expr: Expr) -> list[Expr]:
        """If `expr` is a product of factors like `x - c` and of constants that do not wait, the former. Else none."""
        varies, is_late = self.summand.varies, self.summand.is_late
        if expr.op in (scalar.add, scalar.subtract):
            x, c = sorted(expr.args, key=varies, reverse=True)
            return [expr] * (x.is_operand and not is_late(x) and not varies(c))
        if expr.op in (scalar.multiply, scalar.negative) or (expr.op is scalar.divide and not varies(expr.args[1])):
            found = [self._differences(arg) if varies(arg) else [] for arg in expr.args if varies(arg) or is_late(arg)]
            return [difference for each in found for difference in each] * all(found)
        return []

    def _moment(self, expr: Expr, difference: Expr, degree: int) -> Expr:
        """The mean of `expr`, which is a multiple of that power of `difference`."""

        def at(value: Expr) -> Expr:
            return scalar.substitute((expr,), {difference: value})[0]

        (x,) = filter(self.summand.varies, difference.args)
        typical = self._typical(x)
        is_negated = difference.op is scalar.subtract and difference.args[1] is x
        deviation, offset = (
            typical - x if is_negated else x - typical,
            scalar.substitute((difference,), {x: typical})[0],
        )
        first = self._mean(deviation)
        if degree == 1:
            return at(first + offset)
        second = self._mean(at(deviation))
        # Rounding must not give the spread the wrong sign, nor an overflow make it inf - inf.
        spread = where(abs(at(first)) >= abs(second), 0, second - at(first))
        return where(
            scalar.equal(abs(second), math.inf) & (abs(offset) < math.inf), second, spread + at(first + offset)
        )

    def _typical(self, x: Expr) -> Expr:
        view, median = self.summand.leaves[x], self._new(self.total.result)
        if view.axes != self.total.source.axes:
            raise Entangled
        cells = tuple([self._cell(view, share) for share in TYPICAL_PLACES])
        self.before.append(Map(median_cell, cells, (self._cell(median),), self.total.line))
        value = self.summand.leaf(median)
        self.before.append(self._map("finite", where(abs(value) < math.inf, value, 0), finite := self._new(median)))
        return self.summand.leaf(finite)

    def _summed(self, expr: Expr) -> Expr:
        views, mean = self.summand.views_in(expr), self._new(self.total.result)
        is_full = any(view.axes == self.total.source.axes for view in views)
        if not is_full or sum(type(each) is Reduce for each in self.sums) == _MOST_SUMS:
            raise Entangled
        if expr.op:
            self.sums.append(self._map("term", expr, terms := self._new(self.total.source)))
        self.sums.append(Reduce("sum", terms if expr.op else views[0], mean, 1 / self.count, self.total.line))
        return self.summand.leaf(mean)

    def _new(self, model: View) -> View:
        return new_view(model.shape, model.strides, self.dtype)

    def _cell(self, view: View, share: float = 0) -> View:
        """What lies that far along each of the sum's axes."""
        for axis in self.total.axes:
            view = view.narrowed(axis, at := int(view.shape[axis] * share), at + 1)
        return view

    def _map(self, name: str, expr: Expr, result: View) -> Map:
        leaves = self.summand.leaves
        operands = tuple([node for node in scalar.ordered((expr,)) if node in leaves])
        made = Map(Formula(name, operands, (expr,)), tuple([leaves[x] for x in operands]), (result,), self.total.line)
        return made if result.axes & self.total.axes else made.with_views(self._cell)
