"""The arithmetic operators."""

import functools
from collections.abc import Callable
from typing import Any

from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir import scalar
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._operands import NUMBERS, InFirstDtype, as_floating, as_number, default_floating, joint_dtype
from dynchain.functions.array._views import cast
from dynchain.utils._checks import autocast_joins, require_same_dtype
from dynchain.utils._dtypes import float32, is_floating, is_half

Operator = Callable[[Variable, Any], Variable]


def _operators(name: str, definition: Callable[[Any, Any], Any], integers: bool) -> tuple[Operator, Operator]:
    """`variable op other` and `other op variable`. Without `integers`, the result is always floating-point."""

    def build(function: Formula) -> Operator:
        function.name = name

        def operator(x: Variable, other: Any) -> Variable:
            own = x._data[0].dtype
            if isinstance(other, Variable):
                beside = other._data[0].dtype
                if own is float32 is beside or (is_floating(own) and (beside is own or autocast_joins({own, beside}))):
                    return Elementwise(function).apply((x, other))[0]
            elif type(other) is float or type(other) is int:
                if own is float32 or is_floating(own):
                    return Elementwise(function, float(other)).apply((x,))[0]
            elif type(other) is type(x._data[0]):
                if other.dtype is own and is_floating(own):
                    return Elementwise(function).apply((x, other))[0]
                if other.dtype is float32 and is_half(own):
                    return InFirstDtype(function).apply((x, other))[0]
            dtype = joint_dtype(name, x, other)
            if not (integers or is_floating(dtype)):
                dtype = default_floating()
            x = x if dtype is own else cast(x, dtype)
            if isinstance(other, NUMBERS):
                return Elementwise(function, as_number(other, dtype), integers=integers).apply((x,))[0]
            if isinstance(other, Variable) and is_floating(other.dtype):
                require_same_dtype(name, lhs=x, rhs=other)
            elif is_half(dtype) and other.dtype.itemsize > 1:  # It may not fit half precision, where the result does.
                return InFirstDtype(function)(x, cast(other, float32))
            elif other.dtype.kind != "b" or dtype.kind != "f" or definition is not scalar.multiply:
                other = cast(other, dtype)  # Only a product reads a mask as it is.
            return Elementwise(function, integers=integers).apply((x, other))[0]

        return operator

    return build(formula(lambda lhs, rhs: definition(lhs, rhs))), build(formula(lambda rhs, lhs: definition(lhs, rhs)))


plus, reflected_plus = _operators("add", scalar.add, integers=True)
minus, reflected_minus = _operators("subtract", scalar.subtract, integers=True)
times, reflected_times = _operators("multiply", scalar.multiply, integers=True)
over, reflected_over = _operators("divide", scalar.divide, integers=False)
floor_over, reflected_floor_over = _operators("floor_divide", scalar.floor_divide, integers=True)
_raised, reflected_raised = _operators("power", scalar.power, integers=False)


def _floating_remainder(a: Any, b: Any) -> Any:
    rest = scalar.fmod(a, b)  # Exact, which `a - a // b * b` is not.
    return rest + scalar.where(rest * scalar.sign(b) < 0, b, 0)


def _integer_remainder(a: Any, b: Any) -> Any:
    return scalar.where(scalar.equal(b, 0), 0, a - scalar.floor_divide(a, b) * b)


def _remainder(of_floats: Operator, of_integers: Operator) -> Operator:
    return lambda x, other: (of_floats if is_floating(joint_dtype("remainder", x, other)) else of_integers)(x, other)


modulo, reflected_modulo = map(
    _remainder,
    _operators("remainder", _floating_remainder, integers=False),
    _operators("remainder", _integer_remainder, integers=True),
)


@formula
def _add(a: Any, b: Any) -> Any:
    return a + b


@formula
def _square(x: Any) -> Any:
    return x * x


@formula
def _negative(x: Any) -> Any:
    return -x


@formula
def _absolute(x: Any) -> Any:
    return abs(x)


def raised(x: Variable, exponent: Any) -> Variable:
    if isinstance(exponent, NUMBERS) and exponent == 2:
        return Elementwise(_square)(as_floating(x))
    return _raised(x, exponent)


def negative(x: Input) -> Variable:
    return Elementwise(_negative, integers=True)(x)


def absolute(self: Input) -> Variable:
    """The elementwise absolute value."""
    return Elementwise(_absolute)(self)


def add(*xs: Input) -> Variable:
    """The elementwise sum of any number of inputs, which broadcast. Half precision is added in float32."""
    if not xs:
        raise TypeError("add: needs at least one input")
    first = as_variable(xs[0])
    if len(xs) < 3 or not is_half(first.dtype) or any(getattr(x, "dtype", None) != first.dtype for x in xs):
        return functools.reduce(plus, xs[1:], first)
    total = functools.reduce(lambda total, x: InFirstDtype(_add)(total, x), xs[1:-1], cast(first, float32))
    return InFirstDtype(_add)(as_variable(xs[-1]), total)
