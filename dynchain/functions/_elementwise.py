"""The node that applies a formula. Its gradients and tangents are formulas too, so each is one kernel at any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends import _arrays, _formula
from dynchain.backends._formula import Derivative, Formula
from dynchain.core._function_node import Gradients, Indexes
from dynchain.core._operation import Operation
from dynchain.core._state import arrays_suffice
from dynchain.core._variable import Input, Variable, wrap
from dynchain.functions.array._broadcast import broadcast_to, sum_to
from dynchain.functions.array._views import cast
from dynchain.utils._checks import autocast_joins, invalid
from dynchain.utils._dtypes import Array, float32, is_floating


class Elementwise(Operation):
    """`Elementwise(formula, *numbers)(*inputs)`: the formula's operands are the inputs, then the numbers.

    The inputs broadcast. They must share one floating-point dtype, unless `integers` allows other kinds among them.
    """

    is_elementwise = True
    _is_derivative = False
    _shapes: list[tuple[int, ...]] | None = None
    """The inputs' shapes, if they differ."""
    _dtypes: list[Any] | None = None
    """The inputs' dtypes, if `autocast` mixes them. The kernel reads both, which spares a cast."""
    _gradient: Derivative
    """Of the inputs in `_wanted`, from the gradients of all outputs."""
    lowered_by_autocast = ()

    def __init__(self, formula: Formula, *numbers: float, integers: bool = False) -> None:
        self._formula, self._numbers, self._integers, self.name = formula, numbers, integers, formula.name

    def compute(self, *xs: Array) -> Any:
        dtype, shape = xs[0].dtype, xs[0].shape
        for x in xs[1:]:
            if x.dtype != dtype or x.shape != shape:
                self._check(xs)
                break
        else:
            if dtype.kind != "f":
                self._check(xs)
        if wanted := self._wanted:
            formula = self._formula
            self._gradient = needed = _formula.gradient(formula, len(xs), formula.all_results, wanted)
            self._input_indexes_to_retain, self._output_indexes_to_retain = needed.operands, needed.results
        return self._evaluate(xs)

    def _evaluate(self, xs: Sequence[Array]) -> Any:
        return self._formula(*xs, *self._numbers, dtype=self._dtypes and float32)

    def _check(self, xs: Sequence[Array]) -> None:
        floats = {x.dtype for x in xs if is_floating(x.dtype)}
        if len(floats) > 1 and (self._is_derivative or autocast_joins(floats)):
            self._dtypes, floats = [x.dtype for x in xs], {float32}
        others = "biu" if self._integers else ""
        if len(floats) > 1 or not all(is_floating(x.dtype) or x.dtype.kind in others for x in xs):
            raise invalid(self.name, "inputs of one floating-point dtype", **self._named(xs))
        shapes = [x.shape for x in xs]
        if len(set(shapes)) > 1:
            try:
                numpy.broadcast_shapes(*shapes)
            except ValueError:
                raise invalid(self.name, "shapes that broadcast together", **self._named(xs)) from None
            self._shapes = shapes

    def _named(self, xs: Sequence[Array]) -> dict[str, Array]:
        return {operand.value: x for operand, x in zip(self._formula.operands, xs)}

    def _derivative_node(self, formula: Formula) -> Elementwise:
        node = Elementwise(formula, *self._numbers, integers=True)
        node._is_derivative = True
        return node

    def _pick(self, derivative: Derivative, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Of the retained values, those that `derivative` reads."""
        input_at, output_at = self._input_indexes_to_retain, self._output_indexes_to_retain
        if derivative.operands == input_at and derivative.results == output_at:
            return [*inputs, *outputs]
        picked = [inputs[input_at.index(i)] for i in derivative.operands]
        return picked + [outputs[output_at.index(j)] for j in derivative.results]

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if target_input_indexes is self._wanted and len(grad_outputs) == 1 and grad_outputs[0] is not None:
            gys, derivative = [grad_outputs[0]], self._gradient
        else:
            given = tuple([j for j, gy in enumerate(grad_outputs) if gy is not None])
            gys = [grad_outputs[j] for j in given]
            derivative = _formula.gradient(self._formula, len(self.inputs), given, target_input_indexes)
        results: Sequence[Variable] = ()
        if derivative.formula is not None:
            node = self._derivative_node(derivative.formula)
            if arrays_suffice():
                arrays = []
                for gy in gys:
                    arrays.append(gy._data[0])
                found = node._evaluate(arrays + self._pick(derivative, self._retained_inputs, self._retained_outputs))
                results = [*map(wrap, found)] if type(found) is tuple else [wrap(found)]
            else:
                results = node.apply(
                    gys + self._pick(derivative, self.get_retained_inputs(), self.get_retained_outputs())
                )
        gradients = _gather(derivative, gys, results)
        if self._shapes is None and self._dtypes is None:
            return gradients
        return [None if g is None else self._fit(g, i) for i, g in zip(target_input_indexes, gradients)]

    def _fit(self, gradient: Variable, index: int) -> Variable:
        shape = gradient.shape if self._shapes is None else self._shapes[index]
        dtype = gradient.dtype if self._dtypes is None else self._dtypes[index]
        if arrays_suffice():
            return wrap(_arrays.sum_to(gradient.array, shape, dtype))
        return cast(sum_to(gradient, shape), dtype)

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        given = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        seeds = [broadcast_to(cast(tangents[i], outputs[0].dtype), outputs[0].shape) for i in given]
        derivative = _formula.tangent(self._formula, len(inputs), given)
        if derivative.formula is None:
            return _gather(derivative, seeds, ())
        read = [inputs[i] for i in derivative.operands] + [outputs[j] for j in derivative.results]
        return _gather(derivative, seeds, Elementwise._derivative_node(self, derivative.formula).apply(seeds + read))


def _gather(derivative: Derivative, given: Sequence[Variable], results: Sequence[Variable]) -> list[Any]:
    gathered = []
    for at in derivative.sources:
        gathered.append(None if at is None else results[at] if at >= 0 else given[~at])
    return gathered


def unary(name: str, definition: Callable[[Any], Any], doc: str) -> Callable[[Input], Variable]:
    """The public function of a formula that has one input and no parameter."""
    formula = _formula.formula(lambda x: definition(x))
    formula.name = name

    def function(x: Input) -> Variable:
        return Elementwise(formula).apply((x,))[0]

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "dynchain.functions", doc
    return function
