"""Sums, means and extremes over axes."""

import math
from collections.abc import Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.array_ops import kept_shape
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import LinearOperation, Operation
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._broadcast import broadcast_to
from dynchain.functions.array._views import cast, reshape
from dynchain.utils._checks import axes_of, invalid, require_floating, require_same_dtype
from dynchain.utils._dtypes import Array, Shape, accumulator, is_floating

Axes = int | Sequence[int] | None


class _Sum(LinearOperation):
    _lowered_by_autocast = ()

    def __init__(self, name: str, axes: Shape, keepdims: bool, scale: float) -> None:
        self.name, self.axes, self.keepdims, self.scale = name, axes, keepdims, scale

    def compute(self, x: Array) -> Array:
        if not is_floating(x.dtype):
            require_floating(self.name, x=x)
        return array_ops.reduce(x, "sum", self.axes, self.keepdims, scale=self.scale)

    def compute_adjoint(self, gy: Array) -> Array:
        gy = gy if self.scale == 1 else array_ops.multiply.evaluate((gy,), (self.scale,))[0]
        gy = gy if self.keepdims else array_ops.reshape(gy, kept_shape(self.x_shape, self.axes))
        return array_ops.broadcast_to(gy, self.x_shape)


def sum(x: Input, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The sum over one axis, several, or by default all."""
    return _Sum("sum", axes_of("sum", axis, x), keepdims, 1)(x)


def average(x: Input, axis: Axes = None, weights: Input = None, keepdims: bool = False) -> Variable:
    """The mean over `axis`. `weights` has the shape of `x`, or with a single axis that axis's length."""
    axes = axes_of("average", axis, x)
    if weights is None:
        count = math.prod([x.shape[i] for i in axes])
        return _Sum("average", axes, keepdims, 1 / count if count else math.nan)(x)
    require_same_dtype("average", x=x, weights=weights)
    if weights.shape != x.shape:
        if len(axes) != 1 or weights.shape != (x.shape[axes[0]],):
            raise invalid("average", "weights of x's shape, or of the length of its one axis", x=x, weights=weights)
        weights = reshape(weights, [n if i in axes else 1 for i, n in enumerate(x.shape)])
    wide, weights = cast(x, accumulator(x.dtype)), cast(weights, accumulator(x.dtype))
    return cast(sum(wide * weights, axes, keepdims) / sum(weights, axes, keepdims), x.dtype)


def mean(x: Input, axis: Axes = None, weights: Input = None, keepdims: bool = False) -> Variable:
    """Another name for `average`."""
    return average(x, axis, weights, keepdims)


@formula
def _at_extreme(g: Any, x: Any, y: Any) -> Any:
    return where(equal(x, y) | ~equal(x, x), g, 0)


class _Extreme(Operation):
    def __init__(self, name: str, axes: Shape, keepdims: bool) -> None:
        self.name, self.axes, self.keepdims = name, axes, keepdims

    def compute(self, x: Array) -> Array:
        require_floating(self.name, x=x)
        if any(x.shape[i] == 0 for i in self.axes):
            raise invalid(self.name, f"x that is not empty along the axes {self.axes}", x=x)
        self.retain_inputs((0,))
        self.retain_outputs((0,))
        return array_ops.reduce(x, self.name, self.axes, self.keepdims)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        (x,), (y,) = self._retained_inputs, self._retained_outputs
        kept = kept_shape(x.shape, self.axes)
        gy = broadcast_to(reshape(grad_outputs[0], kept), x.shape)
        return [Elementwise(_at_extreme)(gy, x, array_ops.reshape(y, kept))]


def max(x: Input, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The maximum over `axis`. Every tied element gets the whole gradient."""
    return _Extreme("max", axes_of("max", axis, x), keepdims)(as_variable(x))


def min(x: Input, axis: Axes = None, keepdims: bool = False) -> Variable:
    """The minimum over `axis`. Every tied element gets the whole gradient."""
    return _Extreme("min", axes_of("min", axis, x), keepdims)(as_variable(x))
