"""Elementwise extremes, the positions of extremes, and the smooth maximum."""

import math
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.limits import gap
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ops import scan
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._operands import NUMBERS, alike
from dynchain.functions.array._take import WithoutGradient
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math import _reduction
from dynchain.utils._checks import as_real, normalize_axes, normalize_axis, not_an_array, require_floating
from dynchain.utils._dtypes import Array, Shape, accumulator, is_floating


@formula
def _maximum(x1: Any, x2: Any) -> Any:
    return scalar.maximum(x1, x2)


@formula
def _minimum(x1: Any, x2: Any) -> Any:
    return scalar.minimum(x1, x2)


@formula
def _clip(x: Any, low: Any, high: Any) -> Any:
    return scalar.minimum(scalar.maximum(x, low), high)


def _extreme(function: Formula, x1: Any, x2: Any) -> Variable:
    if isinstance(x1, NUMBERS) or isinstance(x2, NUMBERS):
        return Elementwise(function, integers=True)(*alike(function.name, x1, x2))
    return Elementwise(function)(x1, x2)


def maximum(x1: Input | float, x2: Input | float) -> Variable:
    """The elementwise larger of two inputs, which broadcast; one may be a number. At a tie, `x1` gets the gradient."""
    return _extreme(_maximum, x1, x2)


def minimum(x1: Input | float, x2: Input | float) -> Variable:
    """The elementwise smaller of two inputs, which broadcast; one may be a number. At a tie, `x1` gets the gradient."""
    return _extreme(_minimum, x1, x2)


def between(x: Variable, low: Any, high: Any) -> Variable:
    """`clip` for any dtype, and for bounds that are arrays or Variables. Either may be None."""
    for function, bound in ((_maximum, low), (_minimum, high)):
        if bound is not None:
            x = Elementwise(function, integers=True)(*alike("clip", x, bound))
    return x


def clip(x: Input, x_min: float | None, x_max: float | None) -> Variable:
    """`x` limited to [x_min, x_max]; one bound may be None. The gradient passes inside the range and at its ends."""
    low, high = -math.inf if x_min is None else as_real(x_min), math.inf if x_max is None else as_real(x_max)
    if not low < high or (x_min is None and x_max is None):
        raise ValueError(f"clip: x_min must be below x_max, and only one may be None, got {x_min} and {x_max}")
    try:
        is_half = x.dtype.itemsize == 2 and is_floating(x.dtype)
    except AttributeError:
        raise not_an_array(x) from None
    if is_half:  # An element that equals the rounded bound is at the end of the range.
        low, high = as_real(low, x.dtype), as_real(high, x.dtype)
    return Elementwise(_clip, low, high)(x)


class _Position(WithoutGradient):
    def __init__(self, name: str, axis: int | None) -> None:
        self.name, self.axis = name, axis

    def compute(self, x: Array) -> Array:
        require_floating(self.name, x=x)
        if self.axis is None:
            x = array_ops.reshape(x, (x.size,))
        axis = normalize_axis(self.name, self.axis or 0, x.ndim)
        if not 0 < x.shape[axis] < 2**31:
            raise ValueError(f"{self.name}: the axis must have 1 to 2**31 - 1 elements, got {x.shape[axis]}")
        return scan.first_extreme(x, self.name.removeprefix("arg"), axis)


def _position(name: str, x: Input, axis: int | None, keepdims: bool) -> Variable:
    y = _Position(name, axis)(x)
    return reshape(y, array_ops.kept_shape(x.shape, normalize_axes(name, axis, x.ndim))) if keepdims else y


def argmax(x: Input, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The int32 position of the first maximum, or NaN, along `axis`; by default in the flattened `x`."""
    return _position("argmax", x, axis, keepdims)


def argmin(x: Input, axis: int | None = None, keepdims: bool = False) -> Variable:
    """The int32 position of the first minimum, or NaN, along `axis`; by default in the flattened `x`."""
    return _position("argmin", x, axis, keepdims)


class _Peak(WithoutGradient):
    name = "logsumexp"

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def compute(self, x: Array) -> Array:
        if x.size == 0:
            return array_ops.zeros(x, array_ops.kept_shape(x.shape, self.axes), x.dtype)
        return array_ops.reduce(x, "max", self.axes, keepdims=True)


@formula
def _shifted_exp(x: Any, peak: Any) -> Any:
    return scalar.exp(gap(x, where(equal(peak, -math.inf), 0, peak)))


@formula
def _shifted_log(total: Any, peak: Any) -> Any:
    is_zero = equal(total, 0)
    return where(is_zero, -math.inf, scalar.log(where(is_zero, 1, total))) + peak


def logsumexp(x: Input, axis: _reduction.Axes = None, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x), axis))` without overflow.

    If every term is -inf, so is the result, and the gradient is 0. Terms that are +inf share the whole gradient.
    """
    x = as_variable(x)
    require_floating("logsumexp", x=x)
    axes = normalize_axes("logsumexp", axis, x.ndim)
    wide = cast(x, accumulator(x.dtype))
    peak = _Peak(axes)(wide)
    total = _reduction.sum(Elementwise(_shifted_exp)(wide, peak), axes, keepdims)
    return cast(Elementwise(_shifted_log)(total, reshape(peak, total.shape)), x.dtype)
