"""`dynchain.elementwise`: the formulas of the operations that a function applies, joined into one."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy

from dynchain.backends.devices import is_array
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.expression import result_dtype
from dynchain.core.function_node import FunctionNode
from dynchain.core.operation import Cast, Identity
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable, as_array, as_variable, wrap
from dynchain.func._stand_in import StandIn, reads_only_the_device, real
from dynchain.func._trees import refilled, variables_of
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._views import cast
from dynchain.functions.math._matmul import common_dtype
from dynchain.utils._checks import invalid
from dynchain.utils._dtypes import Array, Shape, is_floating

_P = ParamSpec("_P")
_R = TypeVar("_R")
Slot = tuple[str, int]
"""An operand of the joined formula ('array' or 'number'), or a 'result' of one of its steps; and which."""
Step = tuple[Formula, tuple[Slot, ...]]

_add_without_derivative = dataclasses.replace(scalar.add, vjp=None)


@formula
def _detached(x: Any) -> Any:
    return _add_without_derivative(x, 0)


@formula
def _from_boolean(x: Any) -> Any:
    return scalar.where(x, 1, 0)


@formula
def _from_integer(x: Any) -> Any:
    return x * 1.0


class _Element(StandIn):
    explanation = (
        "elementwise: an argument stands for every element, so its value cannot be read or tested. Use operators and "
        "dynchain's or NumPy's elementwise functions on it, and F.where in place of `if`"
    )

    def __init__(self, trace: "_Trace", source: Slot | Variable, shape: Shape, dtype: Any, like: Array) -> None:
        super().__init__(shape, dtype, like)
        self.trace, self.source = trace, source
        self.owner: Callable[[], Variable | None] = lambda: None


class _Trace:
    """One call in progress. It notes the operations on its arguments, and runs none of them."""

    def __init__(self, name: str) -> None:
        self.name, self.outer = name, state.interceptor
        self.arrays: list[Variable] = []
        self.numbers: list[float] = []
        self.steps: list[Step] = []
        self._results = 0

    def element(self, source: Slot | Variable, shape: Shape, dtype: Any, like: Array) -> Variable:
        y = wrap(element := _Element(self, source, shape, dtype, like))
        element.owner = weakref.ref(y)
        return y

    def _owns(self, x: Variable) -> bool:
        return type(array := x._data[0]) is _Element and array.trace is self

    def _operand(self, x: Variable) -> Slot:
        if not any(x is known for known in self.arrays):
            self.arrays.append(x)
        return "array", next(i for i, known in enumerate(self.arrays) if x is known)

    def slot(self, x: Variable) -> Slot:
        if not self._owns(x):
            return self._operand(x)
        element: Any = x._data[0]
        slot = self._operand(element.source) if isinstance(element.source, Variable) else element.source
        return self._add(_detached, slot)[0] if is_floating(x.dtype) and element.owner() is not x else slot

    def _add(self, function: Formula, *operands: Slot) -> list[Slot]:
        self.steps.append((function, operands))
        start, self._results = self._results, self._results + len(function.results)
        return [("result", i) for i in range(start, self._results)]

    def apply(self, node: FunctionNode, inputs: list[Variable]) -> tuple[Variable, ...] | None:
        if not any(map(self._owns, inputs)):
            return self.outer and self.outer.apply(node, inputs)
        first = inputs[0]._data[0]
        if reads_only_the_device(node):
            return node.apply([real(first)])
        if type(node) is Identity:
            return tuple([self.element(self.slot(x), x.shape, x.dtype, x._data[0]) for x in inputs])
        slots, shape = list(map(self.slot, inputs)), first.shape
        if isinstance(node, Cast) and is_floating(dtype := node.dtype):
            if not is_floating(first.dtype):
                slots = self._add(_from_boolean if first.dtype.kind == "b" else _from_integer, *slots)
        elif isinstance(node, Elementwise):
            node._check_shapes([x._data[0] for x in inputs])
            shape = numpy.broadcast_shapes(*[x.shape for x in inputs])
            floats = [x.dtype for x in inputs if is_floating(x.dtype)] or [
                result_dtype(tuple([x.dtype for x in inputs]))
            ]
            dtype = getattr(node, "dtype", functools.reduce(common_dtype, floats))
            numbers = [("number", len(self.numbers) + i) for i in range(len(node._numbers))]
            self.numbers += node._numbers
            slots = self._add(node._formula, *slots, *numbers)
        else:
            raise TypeError(f"elementwise: {self.name} applies {node.label}, which cannot be part of a formula")
        return tuple([self.element(slot, shape, dtype, first) for slot in slots])


@functools.lru_cache(1024)
def _joined(name: str, arrays: int, numbers: int, steps: tuple[Step, ...], results: tuple[Slot, ...]) -> Formula:
    known = {
        kind: [scalar.operand(f"{kind}{i}") for i in range(count)]
        for kind, count in (("array", arrays), ("number", numbers), ("result", 0))
    }
    for function, slots in steps:
        operands = [known[kind][i] for kind, i in slots]
        known["result"] += scalar.substitute(function.results, dict(zip(function.operands, operands)))
    return Formula(name, (*known["array"], *known["number"]), tuple([known[kind][i] for kind, i in results]))


def as_expressions(name: str, function: Callable[..., Any], operands: dict[str, scalar.Expr]) -> list[scalar.Expr]:
    """The results of `function(**operands)`, which is written for `elementwise`, in the scalar language."""
    trace, like = _Trace(name), numpy.zeros((), numpy.float64)
    sources = {key: wrap(like) for key in operands}
    outer, state.interceptor, state.tape, trace.outer = (state.interceptor, state.tape), trace, None, None
    try:
        results = function(**{key: trace.element(x, (), like.dtype, like) for key, x in sources.items()})
    finally:
        state.interceptor, state.tape = outer
    slots = tuple([trace.slot(y) for y in results if isinstance(y, Variable)])
    joined = _joined(name, len(trace.arrays), len(trace.numbers), tuple(trace.steps), slots)
    known = {id(x): operands[key] for key, x in sources.items()}
    if strangers := [x for x in trace.arrays if id(x) not in known and x.ndim]:
        raise invalid(name, "a formula that reads only its argument and numbers", array=strangers[0])
    values = [known[id(x)] if id(x) in known else x.item() for x in trace.arrays] + trace.numbers
    found = iter(scalar.substitute(joined.results, dict(zip(joined.operands, map(scalar.as_expr, values)))))
    return [next(found) if isinstance(y, Variable) else scalar.as_expr(y) for y in results]


def elementwise(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorator: a function of scalars becomes one operation on arrays, with one kernel each way.

    Write it with operators, comparisons, `F.where`, and the elementwise functions of `F` or NumPy. It may return a
    tuple. Arrays and Variables broadcast, as arguments or from outside; numbers may change from call to call with no
    new kernel. Half precision is computed in float32 throughout. Derivatives of any order, forward mode, `vmap`,
    `compile` and ONNX export take it as they do a built-in function.
    """
    name = getattr(function, "__name__", "")
    name = name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else "elementwise"

    @functools.wraps(function)
    def applied(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        trace = _Trace(name)

        def traced(x: Any) -> Any:
            return trace.element(as_variable(x), x.shape, x.dtype, as_array(x)) if is_array(as_array(x)) else x

        call: Any = function
        state.interceptor = trace
        try:
            result = call(*map(traced, args), **{key: traced(x) for key, x in kwargs.items()})
        finally:
            state.interceptor = trace.outer
        ys = variables_of("elementwise", f"the results of {name}", result)
        if not ys or not all(is_floating(y.dtype) for y in ys):
            raise invalid(name, "results of a floating-point dtype", dtypes=[y.dtype.name for y in ys])
        slots = tuple(map(trace.slot, ys))
        joined = _joined(name, len(trace.arrays), len(trace.numbers), tuple(trace.steps), slots)
        floats = [x.dtype for x in trace.arrays if is_floating(x.dtype)]
        dtype = functools.reduce(common_dtype, floats or [y.dtype for y in ys])
        xs = [cast(x, dtype) if is_floating(x.dtype) or not floats else x for x in trace.arrays]
        outputs = Elementwise(joined, *trace.numbers, integers=True).apply(xs)
        return refilled(result, [cast(output, y.dtype) for output, y in zip(outputs, ys)])

    return applied
