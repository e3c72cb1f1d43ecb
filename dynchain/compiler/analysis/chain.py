"""What lies between attention's first product and its softmax: scales, biases and masks."""

import collections
import math
from typing import Any

import numpy

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Map
from dynchain.backends.ir.scalar import Expr
from dynchain.backends.ir.views import View
from dynchain.compiler.analysis.matrices import is_plain
from dynchain.compiler.analysis.origins import Origins, require
from dynchain.utils._dtypes import is_floating

HIDING = -9984
"""A score up to this, which is -1e4 in bfloat16, gets no weight beside an ordinary one."""
_NO_GATE = "an array multiplies its scores, and its only bias is not -1e4 or less times one minus that array"


class Chain:
    """Maps that take scores s to `scale * s + bias`, or to one of the `fills` wherever one of the `masks` says so.

    Each of the `steps` comes with the view by which it reads the scores. A mask is a view, and the value that shows.
    The `factors` are the part of the scale that is data: each is one cell, with whether it divides. A `gate` is a mask
    that multiplies, as in `s * m - 1e9 * (1 - m)`.
    """

    def __init__(self, origins: Origins, is_forward: bool) -> None:
        self._origins, self._is_forward = origins, is_forward
        self.steps: list[tuple[Map, View]] = []
        self.scale, self.fills = 1.0, list[float]()
        self.factors: list[tuple[View, bool]] = []
        self.masks: set[tuple[View, bool]] = set()
        self.gate: View | None = None
        self._terms: list[tuple[Any, float]] = []
        """What is added, if that is an operand; and by how much it has been multiplied since."""

    @property
    def adds(self) -> bool:
        return bool(self._terms)

    @property
    def hiding(self) -> float:
        return max(self.fills, default=-math.inf)

    @property
    def fills_may_count(self) -> bool:
        """Whether a masked key may have weight beside one that shows."""
        return self.hiding > (-math.inf if self.adds else HIDING)

    @property
    def needs(self) -> list[View]:
        """What is read again in the products' place."""
        return [view for view, _ in (*self.factors, *self.masks)] + ([self.gate] if self.gate else [])

    def is_undone_by(self, adjoint: "Chain") -> bool:
        has_factors = collections.Counter(adjoint.factors) == collections.Counter(self.factors)
        has_masks = (adjoint.masks, adjoint.gate) == (self.masks, self.gate)
        return has_factors and has_masks and math.isclose(adjoint.scale, self.scale)

    def scores_among(self, views: tuple[View, ...], size: int) -> View:
        full = [view for view in views if view.size == size and is_plain(view) and is_floating(view.dtype)]
        full = [view for view in full if self._origins.constant(view) is None]
        require(len(full) < 2, "its scores meet another array of their size, which the step computes")
        require(full)
        return full[0]

    def finish(self, when: int) -> None:
        """Checks what only the whole shows, with its arrays as they are at the position `when`."""
        require(0 < self.scale < math.inf and all(fill < math.inf for fill in self.fills))
        if self.gate:
            # So steep a bias leaves weight only where the gate is as good as its row's largest, whatever it holds.
            require(len(self._terms) == 1 and type(self._terms[0][0]) is View and not self.masks, _NO_GATE)
            gate, term = (self._origins.linear(view, when) for view in (self.gate, self._terms[0][0]))
            require(gate.view == term.view and gate.slope, _NO_GATE)
            slope = term.slope / gate.slope
            require(-HIDING <= self._terms[0][1] * slope < math.inf, _NO_GATE)
            require(abs(term.shift + slope * (1 - gate.shift)) <= abs(slope), _NO_GATE)  # Or rounding would flatten it.

    def extend(self, step: Map, scores: View) -> None:
        require(is_floating(dtype := step.writes[0].dtype))
        values = dict(zip(step.formula.operands, step.operands))

        def has_scores(expr: Expr) -> bool:
            return any(values.get(node) == scores for node in scalar.ordered((expr,)))

        def visit(expr: Expr) -> None:
            if expr.op is not None:
                inner, *others = [i for i, arg in enumerate(expr.args) if has_scores(arg)]
                require(not others)
                visit(expr.args[inner])
                self._apply(expr, inner, values)

        require(has_scores(step.formula.results[0]))
        visit(step.formula.results[0])
        self.steps.append((step, scores))
        with numpy.errstate(over="ignore"):
            self.fills = [float(dtype.type(fill)) for fill in self.fills]

    def _apply(self, expr: Any, inner: int, values: dict[Expr, Any]) -> None:
        """An operation whose argument number `inner` has the scores."""
        name, operands = expr.op.name, [values.get(arg, arg.value) for arg in expr.args]
        if name == "multiply" or (name == "divide" and inner == 0):
            self._multiply(operands[1 - inner], name == "divide")
        elif self._is_forward and (name == "add" or (name == "subtract" and inner == 0)):
            self._terms.append((operands[1 - inner], 1 if name == "add" else -1))
        else:
            require(inner and name == ("select" if self._is_forward else "keep"))
            if self._is_forward:
                require(operands[3 - inner] is not None)
                require((fill := self._origins.constant(operands[3 - inner])) is not None)
                self.fills.append(fill)  # type: ignore[arg-type]
            condition, shows = expr.args[0], inner == 1
            if condition.op is scalar.logical_not:
                condition, shows = condition.args[0], not shows
            require(type(values.get(condition)) is View)
            self.masks.add((values[condition], shows))

    def _multiply(self, operand: Any, divides: bool) -> None:
        require(operand is not None)
        if (number := self._origins.constant(operand)) is not None:
            require(number)
            factor = 1 / number if divides else number
            self.scale *= factor
            self.fills = [fill * factor for fill in self.fills]
            self._terms = [(term, by * factor) for term, by in self._terms]
        elif operand.size == 1:
            require(not (self._is_forward and (self.masks or self.gate)))
            self.factors.append((operand._replace(shape=(), strides=()), divides))
        else:
            require(not (divides or self.gate or self.adds), _NO_GATE)
            self.gate = operand
