"""Tells a softmax and its gradient by what they compute, so that their spelling does not matter.

The instructions are run on a few rows in float64. Only analytic operations and a row's maximum are let through, so
a difference cannot be confined to some scores. The rows span the sizes at which a small one could come to matter.
One dropout may follow, for which a mask is made up.
"""

import functools
import heapq
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy

from dynchain.backends.ir import numpy_code, scalar
from dynchain.backends.ir.program import Map, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.backends.layout import dense_strides
from dynchain.backends.specs.spelled_out import Dropout, dropout_in
from dynchain.compiler.analysis.order import Writes
from dynchain.utils._dtypes import is_floating

_ANALYTIC = frozenset(["add", "subtract", "multiply", "divide", "negative", "exp", "log"])
_AT_SINGULARITIES = frozenset(["equal", "logical_not", "logical_or", "keep", "select"])
"""With these a formula looks after infinities and ties, which the rows have. A user's comparison stores booleans."""
_TOLERANCE, _MOST_VALUES = 1e-6, 96
_LARGEST_NUMBER = 1e6
"""A larger constant could stand for a score beyond those of the rows."""


def is_plain(view: View) -> bool:
    """Whether it is a whole temporary in C order, so that a reshape makes no difference."""
    wanted = dense_strides(view.shape, tuple(range(len(view.shape))))
    in_order = all(n == 1 or step == other for n, step, other in zip(view.shape, view.strides, wanted))
    return view.buffer.is_temporary and view.is_whole and in_order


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


class Softmax:
    """The values that follow from `scores`, in rows of `length`. One that cannot be told is None."""

    def __init__(self, instructions: Sequence[Any], writes: Writes, scores: View, length: int) -> None:
        self._instructions, self._writes, self._scores, self._length = instructions, writes, scores, length
        self._x, self._y, self._g, self._is_kept = _rows(length)
        self.dropout: Dropout | None = None
        """That of the weights, once `is_in` has found them."""
        self._values: dict[Buffer, Any] = {scores.buffer: self._x}
        self._possible_starts: Container[int] = ()
        self._start: int | None = None
        self._are_weights_known = False

    def is_in(self, view: View) -> bool:
        if (y := self._whole(view)) is None or not numpy.isnan(y[-2:]).any(1).all():
            return False
        self._are_weights_known = True
        return numpy.allclose(y[:-2], self._dropped(self._y)[:-2], _TOLERANCE, 0)

    def _dropped(self, x: Any) -> Any:
        return x if self.dropout is None else numpy.where(self._is_kept, x * self.dropout.factor, 0)

    def gradient(self, starts: Container[int], readers: Callable[[View], list[int]]) -> tuple[int, list[View]] | None:
        """Which of the instructions `starts` gives the softmax's gradient, and the views that hold the scores'."""
        self._possible_starts, found = starts, []
        y, g = self._y[:-2], self._dropped(self._g)[:-2]
        expected, allowed = y * (g - (y * g).sum(1, keepdims=True)), _TOLERANCE * abs(g).max(1, keepdims=True)
        pending = sorted(seen := set(readers(self._scores)))
        while pending:
            for view in self._instructions[heapq.heappop(pending)].writes:
                if self._value(view.buffer) is None:
                    continue
                gx = self._whole(view)
                if gx is not None and (abs(gx[:-2] - expected) <= allowed).all():
                    found.append(view)
                for at in set(readers(view)) - seen:
                    seen.add(at)
                    heapq.heappush(pending, at)
        return (self._start, found) if found and self._start is not None else None

    def _whole(self, view: View) -> Any:
        return self._read(view) if view.size == self._scores.size else None

    def _columns(self, view: View) -> int | None:
        """The rows' length for an array like the scores, and 1 for one with a number for each row."""
        if view.shape[-1:] == (self._length,) and math.prod(view.shape) == self._scores.size and not view.strides[-1]:
            view = view.narrowed(len(view.shape) - 1, 0, 1)
        if not (is_plain(view) and is_floating(view.dtype)):
            return None
        return {self._scores.size: self._length, self._scores.size // self._length: 1}.get(view.size)

    def _read(self, view: View) -> Any:
        writes = self._writes.to(view.buffer)
        is_as_written = len(writes) == 1 and writes[0][1].dtype == view.dtype
        return self._value(view.buffer) if is_as_written and self._columns(view) else None

    def _value(self, buffer: Buffer) -> Any:
        if buffer not in self._values:
            self._values[buffer] = None
            if len(writes := self._writes.to(buffer)) == 1 and len(self._values) < _MOST_VALUES:
                self._run(writes[0][0])
        return self._values[buffer]

    @numpy.errstate(all="ignore")
    def _run(self, at: int) -> None:
        each = self._instructions[at]
        if not all(map(self._columns, each.writes)):
            return
        if at in self._possible_starts and self._start is None:
            self._start, self._values[each.result.buffer] = at, self._g
        elif type(each) is Reduce and each.name in ("sum", "max"):
            is_of_rows = self._columns(each.result) == 1 and each.axes == {len(each.source.shape) - 1}
            if is_of_rows and (x := self._whole(each.source)) is not None:
                self._values[each.result.buffer] = getattr(x, each.name)(1, keepdims=True) * each.scale
        elif type(each) is Map and (dropout := dropout_in(each)):
            if (x := self._whole(each.operands[0])) is not None and each.writes[0].size == self._scores.size:
                self.dropout = self.dropout or (None if self._are_weights_known else dropout)
                self._values[each.writes[0].buffer] = self._dropped(x) if dropout == self.dropout else None
        elif type(each) is Map and _is_analytic(each):
            operands = []
            for operand in each.operands:
                if (value := self._read(operand) if type(operand) is View else operand) is None:
                    return
                operands.append(value)
            results = tuple([numpy.empty((len(self._x), self._columns(view) or 1)) for view in each.writes])
            numpy_code.evaluate(each.formula, tuple(operands), None, results)
            self._values.update(zip([view.buffer for view in each.writes], results))


def _is_analytic(each: Map) -> bool:
    names = {node.op.name for node in scalar.ordered(each.formula.results) if node.op}
    are_small = all(abs(x) <= _LARGEST_NUMBER for x in each.operands if type(x) is not View)
    return are_small and bool(each.reads) and names <= _ANALYTIC | _AT_SINGULARITIES
