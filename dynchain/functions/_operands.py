"""The one rule for an operand whose dtype is not its Variable's.

A floating-point Variable keeps its dtype. An integer or boolean one is promoted until the other operand fits.
"""

from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.configuration import get_dtype
from dynchain.core.function_node import Gradients
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._elementwise import Elementwise, _Plan
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._views import cast
from dynchain.utils._checks import invalid
from dynchain.utils._dtypes import Array, accumulator, is_floating

NUMBERS = (float, int, numpy.generic)
_INT32 = numpy.dtype("int32")


def default_floating() -> numpy.dtype:
    """What integers become where they need fractions. Half precision would round them."""
    return accumulator(get_dtype())


def _dtype_of_number(number: Any, beside: numpy.dtype) -> numpy.dtype:
    if isinstance(number, bool | numpy.bool_):
        return beside
    if not isinstance(number, int | numpy.integer):
        return default_floating()
    for dtype in (beside, _INT32, numpy.dtype("int64")):
        if dtype.kind != "b" and numpy.iinfo(dtype).min <= number <= numpy.iinfo(dtype).max:
            return dtype
    return numpy.dtype("float64")


def joint_dtype(operation: str, x: Variable, other: Any) -> numpy.dtype:
    """The dtype of the result, for a number, an array or a Variable beside `x`."""
    own = x.dtype
    if not (isinstance(other, (Variable, *NUMBERS)) or is_array(other)):
        raise TypeError(f"{operation}: the operand must be a number, an array or a Variable, got {other!r}")
    if hasattr(other, "dtype") and other.dtype.kind not in "biuf" and not is_floating(other.dtype):
        raise invalid(operation, "an operand of real numbers", operand=other)
    if is_floating(own):
        return own
    if own.kind not in "biu":
        raise invalid(operation, "an operand of real numbers", operand=x)
    if isinstance(other, NUMBERS):
        dtype = _dtype_of_number(other, own)
    else:
        dtype = other.dtype if isinstance(other, Variable) else accumulator(other.dtype)
    return dtype if is_floating(dtype) else numpy.promote_types(own, dtype)


def as_number(number: Any, dtype: numpy.dtype) -> Any:
    """A Python number of the kind of `dtype`, which it fits. One that a compiled step takes for data stays so."""
    if is_floating(dtype) and hasattr(number, "stands_for_a_number"):
        return number
    return float(number) if is_floating(dtype) else dtype.type(number).item()


def alike(operation: str, *operands: Any) -> list[Variable]:
    """Numbers and bare arrays as Variables of the dtype that goes with the first Variable, or else the first array."""
    arrays = [x for x in operands if isinstance(x, Variable)] or [x for x in operands if is_array(x)]
    if not arrays:
        raise TypeError(f"{operation}: needs an array or a Variable, got {operands!r}")
    like = as_variable(next((x for x in arrays if is_floating(x.dtype)), arrays[0]))
    for x in operands:
        like = cast(like, joint_dtype(operation, like, x))
    return [
        full_like(operation, like, (), as_number(x, like.dtype), like.dtype)
        if isinstance(x, NUMBERS)
        else x
        if isinstance(x, Variable) and is_floating(x.dtype)
        else cast(x, like.dtype)
        for x in operands
    ]


class InFirstDtype(Elementwise):
    """Reads inputs of any dtypes as they are, and rounds only its result, to the dtype of the first."""

    def _check_dtypes(self, xs: Sequence[Array], plan: _Plan) -> None:
        self._dtypes = plan.dtypes

    def _evaluate(self, xs: tuple[Array, ...]) -> Any:
        return self._formula.evaluate(xs, self._numbers, xs[0].dtype)

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return [None if t is None else cast(t, outputs[0].dtype) for t in super().jvp(inputs, outputs, tangents)]


def as_floating(x: Input) -> Variable:
    return as_variable(x) if is_floating(x.dtype) else cast(x, default_floating())
