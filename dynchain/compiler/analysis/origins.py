"""Follows a view back to what made it, for searches that give up at the first thing that they do not know."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Instruction, Map
from dynchain.backends.ir.views import View
from dynchain.compiler.analysis.matrices import in_memory_order, is_plain
from dynchain.compiler.analysis.order import Writes
from dynchain.utils._dtypes import is_floating

_MOST_LINEAR_STEPS = 8


class NoMatch(Exception):
    """Its argument, if it has one, tells the user why."""


def require(condition: Any, *reason: str) -> None:
    if not condition:
        raise NoMatch(*reason)


@contextlib.contextmanager
def because(reason: str) -> Iterator[None]:
    try:
        yield
    except NoMatch as error:
        raise NoMatch(*(error.args or (reason,))) from None


def is_product(each: Map) -> bool:
    """Whether it multiplies its two operands."""
    return len(each.operands) == 2 and each.formula.results == (scalar.multiply(*each.formula.operands),)


class Linear(NamedTuple):
    """`slope * view + shift`, but for rounding."""

    view: View
    slope: float = 1
    shift: float = 0


class Origins:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions: Any = instructions
        self.writes = Writes(instructions)

    def writer(self, view: View) -> tuple[int, Any]:
        """The one instruction that writes to a temporary, and writes all of it; or else None."""
        writes = self.writes.to(view.buffer)
        if view.buffer.is_temporary and len(writes) == 1 and writes[0][1].is_whole:
            return writes[0][0], self.instructions[writes[0][0]]
        return -1, None

    def step(self, view: View) -> tuple[int, Map]:
        """The formula that makes a temporary, in that one's order."""
        at, each = self.writer(view)
        require(type(each) is Map and len(each.writes) == 1)
        require(is_plain((each := in_memory_order(each)).writes[0]))
        return at, each

    def constant(self, operand: Any) -> float | None:
        if type(operand) is not View:
            return float(operand)
        found = self.writer(operand)[1]
        if type(found) is Map and (found.is_copy or is_product(found)) and is_floating(operand.dtype):
            factors: Any = list(map(self.constant, found.operands))
            with numpy.errstate(over="ignore"):
                return None if None in factors else float(operand.dtype.type(math.prod(factors)))
        return None

    def linear(self, view: View, when: int) -> Linear:
        """A view in terms of the one that casts and constants made it from, as that is at the position `when`."""
        found = Linear(view)
        with contextlib.suppress(NoMatch):
            for _ in range(_MOST_LINEAR_STEPS):
                source, slope, shift = self._one_step_back(found.view, when)
                found = Linear(source, found.slope * slope, found.slope * shift + found.shift)
        return found

    def _one_step_back(self, view: View, when: int) -> Linear:
        at, each = self.writer(view)
        require(type(each) is Map and is_floating(view.dtype) and [x.dtype for x in each.writes] == [view.dtype])
        numbers = dict(zip(each.formula.operands, map(self.constant, each.operands)))
        require(len(sources := [x for x, number in zip(each.operands, numbers.values()) if number is None]) == 1)
        (source,), (written,) = sources, each.writes
        require(self.writes.is_unchanged(source, min(at, when), max(at, when)))
        if view != written:
            require(source.strides == written.strides)
            offset = source.offset + view.offset // view.dtype.itemsize * source.dtype.itemsize
            source = View(source.buffer, offset, view.shape, view.strides, source.dtype)
        return Linear(source, *_slope_and_shift(each.formula.results[0], numbers))


def _slope_and_shift(expr: scalar.Expr, numbers: dict[scalar.Expr, float | None]) -> tuple[float, float]:
    if expr.op is None:
        return (1, 0) if (number := numbers.get(expr, expr.value)) is None else (0, number)
    parts: Any = expr.op.name, *[_slope_and_shift(arg, numbers) for arg in expr.args]
    match parts:
        case "negative", (a, b):
            return -a, -b
        case "add", (a, b), (c, d):
            return a + c, b + d
        case "subtract", (a, b), (c, d):
            return a - c, b - d
        case ("multiply", (a, b), (0, d)) | ("multiply", (0, d), (a, b)):
            return a * d, b * d
    raise NoMatch
