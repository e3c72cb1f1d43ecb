"""Division by a norm: the Euclidean one along axes, or a local one across neighbouring channels."""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.scalar import equal, exp, log, maximum, sqrt, where
from dynchain.core.function_node import Indexes
from dynchain.core.operation import Arrays, FusedOperation, LinearOperation
from dynchain.core.variable import Input, Variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._views import cast
from dynchain.functions.math._norms import largest_size
from dynchain.functions.math._reduction import Axes
from dynchain.functions.math._reduction import sum as sum_over
from dynchain.functions.normalization._statistics import checked_eps, widened
from dynchain.utils._checks import as_integer, as_real, axes_of, invalid, require_floating
from dynchain.utils._dtypes import Array, Shape, accumulator


def _product(a: Array, b: Array) -> Array:
    return array_ops.multiply(a, b, dtype=accumulator(a.dtype))


@formula
def _combination(gy: Any, factor: Any, x: Any, weight: Any) -> Any:
    return gy * factor + x * weight


def _unit(peak: Any, eps: Any) -> Any:
    """What to divide by so that squares neither overflow nor vanish. The result does not depend on it."""
    size = maximum(peak, eps)
    return where((size > 0) & (size < math.inf), size, 1)


def _inverse_norm(squares: Any, eps: Any) -> Any:
    # The root's infinite slope at 0 would turn a zero vector's gradient into NaN.
    is_zero = equal(squares, 0)
    return 1 / (where(is_zero, 0, sqrt(where(is_zero, 1, squares))) + eps)


_factor = formula(_inverse_norm)


@formula
def _weight_of_x(along: Any, factor: Any, squares: Any) -> Any:
    return -(along * factor) * factor / sqrt(where(equal(squares, 0), 1, squares))


@formula
def _size(x: Any) -> Any:
    return abs(x)


@formula
def _scaled_square(x: Any, peak: Any, eps: Any) -> Any:
    return (x / _unit(peak, eps)) ** 2


@formula
def _normalized(x: Any, squares: Any, peak: Any, eps: Any) -> Any:
    unit = _unit(peak, eps)
    return x / unit * _inverse_norm(squares, eps / unit)


@formula
def _scaled_product(gy: Any, x: Any, peak: Any, eps: Any) -> Any:
    return gy * (x / _unit(peak, eps))


@formula
def _normalize_gradient(gy: Any, x: Any, along: Any, squares: Any, peak: Any, eps: Any) -> Any:
    unit = _unit(peak, eps)
    factor = _inverse_norm(squares, eps / unit)
    weight = along * factor / sqrt(where(equal(squares, 0), 1, squares))
    return (gy - x / unit * weight) * (factor / unit)


class _Normalize(FusedOperation):
    name = "normalize"

    def __init__(self, eps: float, axes: Shape) -> None:
        self.eps, self.axes = checked_eps(self.name, eps), axes

    def _sum(self, terms: Formula, x: Array, *others: Array) -> Array:
        return array_ops.reduce(terms(x, *others, self.eps, dtype=accumulator(x.dtype)), "sum", self.axes, True)

    @numpy.errstate(over="ignore")
    def _needs_no_scale(self, x: Array) -> bool:
        """Scaling takes NumPy four times as long, so there it waits until the plain squares prove out of range."""
        self.squares = squares = array_ops.reduce(_product(x, x), "sum", self.axes, True)
        return squares.size == 0 or (squares.max() < 1e30 and (self.eps > 1e-10 or squares.min() > 1e-30))

    def compute(self, x: Array) -> Array:
        require_floating(self.name, x=x)
        self._input_indexes_to_retain = (0,)
        if not on_gpu(x) and self._needs_no_scale(x):
            self.peak, self.factor = None, _factor(self.squares, self.eps)
            return array_ops.multiply(x, self.factor)
        self.peak = array_ops.reduce(_size(x, dtype=accumulator(x.dtype)), "max" if x.size else "sum", self.axes, True)
        self.squares = self._sum(_scaled_square, x, self.peak)
        return _normalized(x, self.squares, self.peak, self.eps, dtype=x.dtype)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        (x,), (gy,) = inputs, gys
        if self.peak is None:
            along = array_ops.reduce(_product(gy, x), "sum", self.axes, True)
            return (_combination(gy, self.factor, x, _weight_of_x(along, self.factor, self.squares)),)
        along = self._sum(_scaled_product, gy, x, self.peak)
        return (_normalize_gradient(gy, x, along, self.squares, self.peak, self.eps, dtype=x.dtype),)

    def composed(self, x: Variable) -> Variable:
        wide = widened(x)
        peak = largest_size(wide, self.axes)
        squares = sum_over(Elementwise(_scaled_square, self.eps)(wide, peak), self.axes, True)
        return cast(Elementwise(_normalized, self.eps)(wide, squares, peak), x.dtype)


def normalize(x: Input, eps: float = 1e-5, axis: Axes = 1) -> Variable:
    """`x / (norm + eps)`, with the Euclidean norm over one axis, several, or for None all."""
    return _Normalize(eps, axes_of("normalize", axis, x))(x)


def _neighbour_sum(x: Array, reach: int) -> Array:
    """For each channel, the sum of those at most `reach` away."""
    y, add = array_ops.copy(x), array_ops.add if on_gpu(x) else numpy.add
    for distance in range(1, min(reach + 1, x.shape[1])):
        for sums, neighbours in ((y[:, distance:], x[:, :-distance]), (y[:, :-distance], x[:, distance:])):
            add(sums, neighbours, out=sums)
    return y


class _NeighbourSum(LinearOperation):
    name = "neighbour_sum"

    def __init__(self, reach: int) -> None:
        self.reach = reach

    def compute(self, x: Array) -> Array:
        return _neighbour_sum(x, self.reach)

    def compute_adjoint(self, gy: Array, *indices: Any) -> Array:
        return _neighbour_sum(gy, self.reach)


@formula
def _response(x: Any, squares: Any, k: Any, alpha: Any, beta: Any) -> Any:
    base = k + alpha * squares
    return x / base * exp((1 - beta) * log(base))  # NaN, and not 0, if the squares have overflowed.


@formula
def _response_gradients(squares: Any, x: Any, gy: Any, k: Any, alpha: Any, beta: Any) -> Any:
    """The direct gradient of x, and twice that of the sum of squares."""
    base = k + alpha * squares
    direct = gy * exp(-beta * log(base))
    return direct, -2 * alpha * beta * direct * x / base


class _LocalResponseNormalization(FusedOperation):
    name = "local_response_normalization"

    def __init__(self, n: int, k: float, alpha: float, beta: float) -> None:
        if as_integer(self.name, "n", n) < 1:
            raise ValueError(f"{self.name}: n must be at least 1, got {n}")
        self.reach, self.numbers = n // 2, (as_real(k), as_real(alpha), as_real(beta))

    def compute(self, x: Array) -> Array:
        require_floating(self.name, x=x)
        if x.ndim < 2:
            raise invalid(self.name, "x of shape (batch, channels, ...)", x=x)
        self._input_indexes_to_retain = (0,)
        self.squares = _neighbour_sum(_product(x, x), self.reach)
        return _response(x, self.squares, *self.numbers)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        (x,), (gy,) = inputs, gys
        direct, of_squares = _response_gradients(self.squares, x, gy, *self.numbers)
        return (_combination(direct, 1, x, _neighbour_sum(of_squares, self.reach), dtype=x.dtype),)

    def composed(self, x: Variable) -> Variable:
        wide = widened(x)
        return cast(Elementwise(_response, *self.numbers)(wide, _NeighbourSum(self.reach)(wide**2)), x.dtype)


def local_response_normalization(
    x: Input, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Variable:
    """`x / (k + alpha * s) ** beta`, where s sums the squares of the channels at most `n // 2` away.

    `x` is (batch, channels, ...). `alpha` is not divided by `n`.
    """
    return _LocalResponseNormalization(n, k, alpha, beta)(x)
