"""The node that applies a formula. Its gradients and tangents are formulas too, so each is one kernel at any order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops, cudnn, formulas
from dynchain.backends.cuda.codegen.elementwise import evaluate_arrays
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.formulas import Derivative, Formula
from dynchain.backends.ir.expression import result_dtype
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Operation
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, wrap
from dynchain.functions.array._broadcast import broadcast_to, sum_to
from dynchain.functions.array._views import cast
from dynchain.utils._checks import autocast_joins, invalid
from dynchain.utils._dtypes import Array, Shape, float32, is_floating


class _Plan:
    """What follows from a formula, its inputs' dtypes, and which inputs take a gradient."""

    def __init__(self, formula: Formula, wanted: Indexes, integers: bool, *dtypes: numpy.dtype) -> None:
        self._formula, self._wanted, self.dtypes = formula, wanted, dtypes
        self.floats = {dtype for dtype in dtypes if is_floating(dtype)}
        self.has_other_kinds = not all(is_floating(dtype) or (integers and dtype.kind in "biu") for dtype in dtypes)
        self.is_uniform = len(self.floats) < 2 and not self.has_other_kinds

    @functools.cached_property
    def gradient(self) -> Derivative:
        """Of the wanted inputs, from the gradients of all outputs."""
        return formulas.gradient(self._formula, len(self.dtypes), self._formula.all_results, self._wanted)

    @functools.cached_property
    def on_host(self) -> Callable[..., tuple[Array, ...]]:
        return self._formula.for_small_arrays(self.dtypes)

    @functools.cached_property
    def gradient_on_host(self) -> Callable[..., tuple[Array, ...]]:
        formula, operands, results, _ = self.gradient
        assert formula is not None
        dtype = result_dtype(self.dtypes)
        return formula.for_small_arrays((dtype, *[self.dtypes[i] for i in operands], *[dtype] * len(results)))


_plan = functools.lru_cache(4096)(_Plan)


@functools.lru_cache(4096)
def _broadcast_size(*shapes: Shape) -> int:
    return math.prod(numpy.broadcast_shapes(*shapes))


class Elementwise(Operation):
    """`Elementwise(formula, *numbers)(*inputs)`: the formula's operands are the inputs, then the numbers.

    The inputs broadcast. They must share one floating-point dtype, unless `integers` allows other kinds among them.
    """

    is_elementwise = True
    _is_derivative = False
    _shapes: list[Shape] | None = None
    """The inputs' shapes, if they differ."""
    _dtypes: Sequence[Any] | None = None
    """The inputs' dtypes, if `autocast` mixes them. The kernel reads both, which spares a cast."""
    _plan: _Plan | None = None
    _is_small = False
    """Whether the arrays are on the CPU, and so small that choosing the code to run would cost more than running it."""
    _gradient_route: Any = None
    """cuDNN, if `_derivative_node` gives a node that runs on it."""
    _lowered_by_autocast = ()

    def __init__(self, formula: Formula, *numbers: float, integers: bool = False) -> None:
        self._formula, self._numbers, self._integers, self.name = formula, numbers, integers, formula.name

    def _run(self, xs: tuple[Array, ...]) -> tuple[Array, ...]:
        first, wanted = xs[0], self._wanted
        if len(xs) == 1:
            plan, shapes_differ = _plan(self._formula, wanted, self._integers, first.dtype), False
        elif len(xs) == 2:
            plan = _plan(self._formula, wanted, self._integers, first.dtype, xs[1].dtype)
            shapes_differ = first.shape != xs[1].shape
        else:
            dtypes, shape, shapes_differ = [], first.shape, False
            for x in xs:
                dtypes.append(x.dtype)
                shapes_differ = shapes_differ or x.shape != shape
            plan = _plan(self._formula, wanted, self._integers, *dtypes)
        if not plan.is_uniform:
            self._check_dtypes(xs, plan)
        size = self._check_shapes(xs) if shapes_differ else first.size
        if wanted:
            _, self._input_indexes_to_retain, self._output_indexes_to_retain, _ = plan.gradient
        self._plan = plan
        self._is_small = False
        if not isinstance(first, runtime.host_types):
            if type(self) is Elementwise:  # What its `_evaluate` comes to.
                return evaluate_arrays(self._formula, xs, self._numbers, self._dtypes and float32)
        elif size < formulas.SMALL and plan.is_uniform:
            self._is_small = True
            return plan.on_host(*(xs + self._numbers))
        outputs = self._evaluate(xs)
        return outputs if type(outputs) is tuple else (outputs,)

    def _evaluate(self, xs: tuple[Array, ...]) -> Any:
        """The result or a tuple of results, unless the arrays are small and on the CPU."""
        return self._formula.evaluate(xs, self._numbers, self._dtypes and float32)

    def _check_dtypes(self, xs: Sequence[Array], plan: _Plan) -> None:
        if plan.has_other_kinds or not (self._is_derivative or autocast_joins(plan.floats)):
            raise invalid(self.name, "inputs of one floating-point dtype", **self._named(xs))
        self._dtypes = plan.dtypes

    def _check_shapes(self, xs: Sequence[Array]) -> int:
        """The size of a result."""
        self._shapes = shapes = [x.shape for x in xs]
        try:
            return _broadcast_size(*shapes)
        except ValueError:
            raise invalid(self.name, "shapes that broadcast together", **self._named(xs)) from None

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
        return self._fitted(target_input_indexes, self._gradients(target_input_indexes, grad_outputs))

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        plan = self._plan
        if indexes != self._wanted or len(grad_outputs) > 1 or plan is None or self._gradient_route is cudnn:
            return self.backward(indexes, grad_outputs)
        gy, (formula, _, _, sources) = grad_outputs[0], plan.gradient
        if formula is not None:
            arrays = (gy._data[0],) + self._retained_inputs + self._retained_outputs
            if self._is_small:
                results = plan.gradient_on_host(*(arrays + self._numbers))
            else:
                results = formula.evaluate(arrays, self._numbers)
        gradients: list[Any] = []
        for at in sources:
            gradients.append(None if at is None else wrap(results[at]) if at >= 0 else gy)
        return gradients if self._shapes is None and self._dtypes is None else self._fitted(indexes, gradients, True)

    def _gradients(self, indexes: Indexes, grad_outputs: Gradients) -> list[Any]:
        if len(grad_outputs) == 1:
            given, gys = self._formula.all_results, [grad_outputs[0]]
        else:
            given = tuple([j for j, gy in enumerate(grad_outputs) if gy is not None])
            gys = [grad_outputs[j] for j in given]
        derivative = formulas.gradient(self._formula, len(self.inputs), given, indexes)
        if derivative.formula is None:
            return _gather(derivative, gys, ())
        node = self._derivative_node(derivative.formula)
        if not arrays_suffice():
            retained = self._pick(derivative, self.get_retained_inputs(), self.get_retained_outputs())
            return _gather(derivative, gys, node.apply(gys + retained))
        retained = self._pick(derivative, self._retained_inputs, self._retained_outputs)
        found = node._evaluate((*[gy._data[0] for gy in gys], *retained))
        return _gather(derivative, gys, [*map(wrap, found)] if type(found) is tuple else [wrap(found)])

    def _fitted(self, indexes: Indexes, gradients: list[Any], on_arrays: bool = False) -> Gradients:
        """The gradients in their inputs' shapes and dtypes."""
        shapes, dtypes = self._shapes, self._dtypes
        for at, gradient in enumerate(gradients if shapes or dtypes else ()):
            if gradient is None:
                continue
            array = gradient._data[0]
            shape = array.shape if shapes is None else shapes[indexes[at]]
            dtype = array.dtype if dtypes is None else dtypes[indexes[at]]
            if shape == array.shape and dtype == array.dtype:
                continue
            if on_arrays or arrays_suffice():
                gradients[at] = wrap(array_ops.sum_to(array, shape, dtype))
            else:
                gradients[at] = cast(sum_to(gradient, shape), dtype)
        return gradients

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        given = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        seeds = [broadcast_to(cast(tangents[i], outputs[0].dtype), outputs[0].shape) for i in given]
        derivative = formulas.tangent(self._formula, len(inputs), given)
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
    formula = formulas.formula(lambda x: definition(x))
    formula.name = name

    def function(x: Input) -> Variable:
        return Elementwise(formula).apply((x,))[0]

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "dynchain.functions", doc
    return function
