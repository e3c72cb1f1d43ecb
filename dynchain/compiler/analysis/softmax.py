"""Tells a softmax and its gradient by what they compute, so that their spelling does not matter.

The instructions are run on a few rows in float64. Only analytic operations and a row's maximum are let through, so
a difference cannot be confined to some scores. The rows span the sizes at which a small one could come to matter.
One dropout may follow, for which a mask is made up. So may zeros, in the place of hidden keys' weights or of NaN.
"""

import functools
import heapq
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from dynchain.backends.ir import numpy_code, scalar
from dynchain.backends.ir.program import Instruction, Map, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.backends.specs.spelled_out import Dropout, dropout_in
from dynchain.compiler.analysis.matrices import in_memory_order, is_plain, transposed
from dynchain.compiler.analysis.origins import Origins, require
from dynchain.utils._dtypes import Shape, is_floating

_ANALYTIC = frozenset(["add", "subtract", "multiply", "divide", "negative", "exp", "log"])
_AT_SINGULARITIES = frozenset(["equal", "logical_not", "logical_or", "keep", "select"])
"""With these a formula looks after infinities and ties, which the rows have. A user's comparison stores booleans."""
_TOLERANCE, _MOST_VALUES = 1e-6, 96
_LARGEST_NUMBER = 1e6
"""A larger constant could stand for a score beyond those of the rows."""


@functools.lru_cache(8)
@numpy.errstate(all="ignore")
def _rows(length: int) -> tuple[Any, Any, Any, Any]:
    """Scores, their softmax, a gradient of that, and a dropout's mask. The last two rows have no softmax.

    The rows come again with a tiny and a huge gradient, beside which a term that is not linear in it shows.
    """
    x, g = numpy.random.default_rng(0).standard_normal((2, 10, length))
    x[1] += 100 * _LARGEST_NUMBER
    x[2] -= 100 * _LARGEST_NUMBER
    x[3] *= 20
    x[4], x[5, ::2], x[6, :2], x[7, 1::2] = 0, 0, 5, -math.inf
    x[8], x[9, 0] = -math.inf, math.inf
    x, g = numpy.vstack([x[:-2], x[:-2], x]), numpy.vstack([g[:-2] * 1e-30, g[:-2] * 1e30, g])
    powers = numpy.exp(x - x.max(1, keepdims=True))
    y = powers / powers.sum(1, keepdims=True)
    return x, y, g, numpy.indices(x.shape).sum(0) % 3 > 0


class _Mask(NamedTuple):
    view: View
    values: Any
    when: int


class Softmax:
    """The values that follow from `scores`, whose `sides` are queries and keys. One that cannot be told is None.

    An array is turned if it lies in memory with a row for each key.
    """

    def __init__(self, origins: Origins, scores: View, sides: Shape, is_turned: bool) -> None:
        self._origins, self._sides, self._length = origins, sides, sides[1]
        self.scores, self.is_turned = scores, is_turned
        self._x, self._y, self._g, self._is_kept = _rows(self._length)
        self.dropout: Dropout | None = None
        """That of the weights, once `is_in` has found them."""
        self.zeroes_blind = self.zeroes_nan = False
        """Whether the weights are 0 for a query that sees no key; and in any other row that has no softmax."""
        self._values: dict[Buffer, Any] = {scores.buffer: self._x}
        self._turned = {scores.buffer} if is_turned else set()
        self._mask: _Mask | None = None
        self._possible_starts: Mapping[int, View] = {}
        self._start: int | None = None
        self._are_weights_known = self._tests_for_nan = False

    @property
    def is_masked(self) -> bool:
        """Whether the weights depend on the scores' mask again."""
        return self._mask is not None

    def know_mask(self, mask: View, shows: bool, fill: float, when: int) -> None:
        """Lets formulas read the mask that has put `fill` in some scores' place, as it is at the position `when`."""
        mask, is_hidden = transposed(mask) if self.is_turned else mask, self._x == -math.inf
        require(not self.is_turned or mask.shape[-2:] == self._sides)
        self._mask = _Mask(mask, is_hidden != shows, when)
        self._values[self.scores.buffer] = numpy.vstack([self._x[:-2], numpy.full(self._length, fill), self._x[-1]])

    def is_in(self, view: View) -> bool:
        if (y := self._whole(view)) is None or not self._is_softmax(y):
            return False
        self._are_weights_known = True
        self.zeroes_blind, self.zeroes_nan = (y[-2:] == 0).all(1).tolist()
        if self.zeroes_nan:
            return self.zeroes_blind and self._tests_for_nan
        return numpy.isnan(y[-1]).any() and (self.is_masked if self.zeroes_blind else numpy.isnan(y[-2]).any())

    def _is_softmax(self, y: Any) -> bool:
        return numpy.allclose(y[:-2], self._dropped(self._y)[:-2], _TOLERANCE, 0)

    def _dropped(self, x: Any) -> Any:
        return x if self.dropout is None else numpy.where(self._is_kept, x * self.dropout.factor, 0)

    def gradient(
        self, starts: Mapping[int, View], readers: Callable[[View], list[int]]
    ) -> tuple[int, list[View]] | None:
        """Which of the products `starts` gives the softmax's gradient, and the views that hold the scores'."""
        self._possible_starts, found = starts, list[View]()
        y, g = self._y[:-2], self._dropped(self._g)[:-2]
        expected, allowed = y * (g - (y * g).sum(1, keepdims=True)), _TOLERANCE * abs(g).max(1, keepdims=True)
        pending = sorted(seen := set(readers(self.scores)))
        while pending:
            each = self._origins.instructions[heapq.heappop(pending)]
            # What masks the scores' gradient belongs to the chain, and changes it in rows that are not compared here.
            if self._masks_any(each, found):
                continue
            for view in each.writes:
                if (gx := self._value(view.buffer)) is None:
                    continue
                is_alike = view.size == self.scores.size and (view.buffer in self._turned) == self.is_turned
                if is_alike and (abs(gx[:-2] - expected) <= allowed).all():
                    found.append(view)
                for at in set(readers(view)) - seen:
                    seen.add(at)
                    heapq.heappush(pending, at)
        return (self._start, found) if found and self._start is not None else None

    def _masks_any(self, each: Instruction, views: list[View]) -> bool:
        if self._mask is None or {view.buffer for view in views}.isdisjoint(view.buffer for view in each.reads):
            return False
        return any(self._origins.linear(x, self._mask.when).view.buffer is self._mask.view.buffer for x in each.reads)

    def _whole(self, view: View) -> Any:
        return self._read(view) if view.size == self.scores.size else None

    def _columns(self, view: View, is_turned: bool) -> int | None:
        """The rows' length for an array like the scores, and 1 for one with a number for each row."""
        if is_turned:
            return self._length if view.shape[-2:] == self._sides and self._is_full(transposed(view)) else None
        if view.shape[-1:] == (self._length,) and math.prod(view.shape) == self.scores.size and not view.strides[-1]:
            view = view.narrowed(len(view.shape) - 1, 0, 1)
        if self._is_full(view):
            return self._length
        return 1 if is_plain(view) and view.size == self.scores.size // self._length else None

    def _is_full(self, view: View) -> bool:
        return is_plain(view) and view.size == self.scores.size

    def _read(self, view: View) -> Any:
        writes = self._origins.writes.to(view.buffer)
        is_as_written = len(writes) == 1 and writes[0][1].dtype == view.dtype
        if not (is_as_written and (self._columns(view, False) or self._columns(view, True))):
            return None
        value = self._value(view.buffer)
        return value if self._columns(view, view.buffer in self._turned) else None

    def _operand(self, operand: Any) -> Any:
        if (number := self._origins.constant(operand)) is not None:
            return number if abs(number) <= _LARGEST_NUMBER else None
        if self._mask and (found := self._origins.linear(operand, self._mask.when)).view == self._mask.view:
            return self._mask.values if operand == found.view else found.slope * self._mask.values + float(found.shift)
        return self._read(operand)

    def _value(self, buffer: Buffer) -> Any:
        if buffer not in self._values:
            self._values[buffer] = None
            if len(writes := self._origins.writes.to(buffer)) == 1 and len(self._values) < _MOST_VALUES:
                self._run(writes[0][0])
        return self._values[buffer]

    def _run(self, at: int) -> None:
        each = self._origins.instructions[at]
        if at in self._possible_starts and self._start is None:
            if self._store((self._possible_starts[at],), [self._g]):
                self._start = at
        elif type(each) in (Map, Reduce):
            each = in_memory_order(each)
            if not self._try(each):
                self._try(each.with_views(transposed))

    def _store(self, views: tuple[View, ...], values: Any) -> bool:
        if not all(self._columns(view, False) or self._columns(view, True) for view in views):
            return False
        for view, value in zip(views, values):
            self._turned.update([] if self._columns(view, False) else [view.buffer])
            self._values[view.buffer] = numpy.broadcast_to(value, (len(value), self._width(view)))
        return True

    def _width(self, view: View) -> int:
        return self._length if view.size == self.scores.size else 1

    @numpy.errstate(all="ignore")
    def _try(self, each: Map | Reduce) -> bool:
        """Runs it if the keys come last among its axes."""
        if isinstance(each, Reduce):
            is_of_rows = self._columns(each.result, False) == 1 and each.axes == {len(each.source.shape) - 1}
            if not (is_of_rows and each.name in ("sum", "max") and is_floating(each.result.dtype)):
                return False
            x = self._whole(each.source)
            return x is not None and self._store(each.writes, [getattr(x, each.name)(1, keepdims=True) * each.scale])
        if each.formula.results == (scalar.not_equal(*each.formula.operands[:1] * 2),) and each.reads:
            if (x := self._whole(each.reads[0])) is None or not self._is_softmax(x):
                return False
            self._tests_for_nan = True
            return self._store(each.writes, [numpy.isnan(x)])
        if not all(is_floating(view.dtype) for view in each.writes):
            return False
        if dropout := dropout_in(each):  # The kernels draw their mask a query at a time.
            if (x := self._whole(each.operands[0])) is None or not self._is_full(each.writes[0]):
                return False
            self.dropout = self.dropout or (None if self._are_weights_known else dropout)
            return dropout == self.dropout and self._store(each.writes, [self._dropped(x)])
        if not _is_analytic(each):
            return False
        operands = []
        for operand in each.operands:
            if (value := self._operand(operand)) is None:
                return False
            operands.append(value)
        results = tuple([numpy.empty((len(self._x), self._width(view))) for view in each.writes])
        numpy_code.evaluate(each.formula, tuple(operands), None, results)
        return self._store(each.writes, results)


def _is_analytic(each: Map) -> bool:
    names = {node.op.name for node in scalar.ordered(each.formula.results) if node.op}
    return bool(each.reads) and names <= _ANALYTIC | _AT_SINGULARITIES
