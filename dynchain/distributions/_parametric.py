"""Declares a distribution by scalar formulas, each of which runs as one operation.

A formula's argument names say what it reads: `x` is the value, any other name an attribute of the distribution, and in
a divergence `p_name` and `q_name` are attributes of the first and of the second distribution.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.scalar import Expr, equal, log, where
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.distributions._distribution import Distribution, register_kl
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._broadcast import broadcast_to
from dynchain.functions.array._views import cast
from dynchain.utils._checks import as_real, invalid, require_floating, require_same_dtype
from dynchain.utils._dtypes import Shape, accumulator

Definition = Callable[..., Any]


class Parametric(Distribution):
    """A distribution given by floating-point parameters of one dtype, whose shapes broadcast to `batch_shape`."""

    def __init__(self, **parameters: Input) -> None:
        name = type(self).__name__
        for key, value in parameters.items():
            if not (isinstance(value, Variable) or is_array(value)):
                raise TypeError(f"{name}: {key} must be a Variable or an array, got {value!r}")
        self._given = {key: as_variable(value) for key, value in parameters.items()}
        require_floating(name, **self._given)
        require_same_dtype(name, **self._given)
        self._first = next(iter(self._given.values()))
        try:
            self._batch_shape = numpy.broadcast_shapes(*self._batch_shapes())
        except ValueError:
            raise invalid(name, "parameters whose shapes broadcast together", **self._given) from None

    def _batch_shapes(self) -> list[Shape]:
        return [value.shape for value in self._given.values()]

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one distribution."""
        return ()

    @property
    def params(self) -> dict[str, Variable]:
        """The parameters, by name."""
        return dict(self._given)

    def _value(self, x: Any) -> Variable:
        """`x`, which may be a number, as a Variable."""
        if isinstance(x, int | float | numpy.number):
            return full_like(type(self).__name__, self._first, (), as_real(x), accumulator(self._first.dtype))
        return as_variable(x)

    def _spread(self, y: Variable) -> Variable:
        return broadcast_to(y, numpy.broadcast_shapes(y.shape, self._batch_shape))


class OverVectors(Parametric):
    """A distribution with one parameter, whose last axis runs over categories."""

    def _batch_shapes(self) -> list[Shape]:
        if not self._first.ndim or not self._first.shape[-1]:
            raise invalid(type(self).__name__, "a last axis with at least one category", **self._given)
        return [self._first.shape[:-1]]

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one distribution."""
        return self._first.shape[-1:]


def require_event(distribution: Distribution, x: Input) -> None:
    if x.shape[-1:] != distribution.event_shape:
        raise invalid(type(distribution).__name__, f"x whose last axis has length {distribution.event_shape[0]}", x=x)


def exactly_one(operation: str, **parameters: Input) -> dict[str, Input]:
    """Of alternative parameters, the one that is not None."""
    given = {name: value for name, value in parameters.items() if value is not None}
    if len(given) != 1:
        raise ValueError(f"{operation}: give exactly one of {' and '.join(parameters)}")
    return given


def evaluate(function: Formula, operands: Sequence[Input], dtype: numpy.dtype) -> Variable:
    """The formula's result in `dtype`. Operands of other dtypes are not rounded to half precision on the way."""
    if any(x.dtype != dtype for x in operands):
        operands = [cast(x, accumulator(dtype)) for x in operands]
    return cast(Elementwise(function)(*operands), dtype)


def _named(definition: Definition, name: str) -> Formula:
    function = formula(definition)
    function.name = name
    return function


def _of_attributes(function: Formula, self: Parametric, x: Variable | None = None) -> Variable:
    operands = [x if operand.value == "x" else getattr(self, operand.value) for operand in function.operands]
    return evaluate(function, operands, self._first.dtype)


class _Declared:
    """A class attribute that turns into a property or a method once it knows its name."""

    def __init__(self, build: Callable[[Any, str], Any], definition: Definition | None, doc: str | None = None) -> None:
        self._build, self._definition, self._doc = build, definition, doc

    def __set_name__(self, owner: type, name: str) -> None:
        member = self._build(self._definition and _named(self._definition, f"{owner.__name__}_{name}"), name)
        member.__doc__ = self._doc or getattr(Distribution, name, None).__doc__
        setattr(owner, name, member)


def parameter(doc: str, otherwise: Definition | None = None) -> Any:
    """A property: the parameter of that name if it was given, or else the formula `otherwise`."""

    def build(function: Formula, name: str) -> property:
        return property(lambda self: self._given[name] if name in self._given else _of_attributes(function, self))

    return _Declared(build, otherwise, doc)


def statistic(definition: Definition) -> Any:
    """A property with a value for each distribution of the batch."""
    return _Declared(
        lambda function, _: property(lambda self: self._spread(_of_attributes(function, self))), definition
    )


def of_value(definition: Definition) -> Any:
    """A method of a value `x`."""

    def build(function: Formula, name: str) -> Callable[..., Variable]:
        def method(self: Parametric, x: Input) -> Variable:
            return self._spread(_of_attributes(function, self, self._value(x)))

        method.__name__ = method.__qualname__ = name
        return method

    return _Declared(build, definition)


def register_formula(cls: type, definition: Definition) -> None:
    """Make the formula the `kl_divergence` between two distributions of class `cls`."""
    function = _named(definition, f"{cls.__name__}_kl")

    @register_kl(cls, cls)
    def divergence(p: Parametric, q: Parametric) -> Variable:
        require_comparable(p, q)
        operands = [getattr(p if name.value[0] == "p" else q, name.value[2:]) for name in function.operands]
        return p._spread(q._spread(evaluate(function, operands, p._first.dtype)))


def require_comparable(p: Parametric, q: Parametric) -> None:
    require_same_dtype("kl_divergence", dist1=p._first, dist2=q._first)
    if (isinstance(p, OverVectors) or p.event_shape) and p._first.shape[-1] != q._first.shape[-1]:
        raise invalid("kl_divergence", "distributions with last axes of one length", dist1=p._first, dist2=q._first)


def log_of_mass(x: Expr, logarithm: Definition = log, zero: float = 0) -> Expr:
    """`logarithm(x)`, which at `zero` is -inf with no warning and no NaN in the gradient."""
    is_zero = equal(x, zero)
    return where(is_zero, -math.inf, logarithm(where(is_zero, 1, x)))


def weighted(weight: Expr, logarithm: Expr) -> Expr:
    """The product, with 0 * log(0) taken as 0."""
    return weight * where(equal(weight, 0) & equal(logarithm, -math.inf), 0, logarithm)


def within(outside: Expr, x: Expr, inside: Expr | float, log_density: Definition) -> Expr:
    """`log_density(x)`, or -inf `outside` the support. There it sees `inside` instead, which keeps gradients finite."""
    return where(outside, -math.inf, log_density(where(outside, inside, x)))
