"""Division by a norm: the Euclidean one along axes, or a local one across neighbouring channels."""

from typing import Any

from dynchain.backends import _arrays
from dynchain.backends._formula import formula
from dynchain.backends._scalar import equal, sqrt, where
from dynchain.core._operation import LinearOperation
from dynchain.core._variable import Input, Variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._views import cast
from dynchain.functions.math._elementary import square
from dynchain.functions.math._reduction import Axes
from dynchain.functions.math._reduction import sum as sum_over
from dynchain.functions.normalization._statistics import checked_eps, widened
from dynchain.utils._checks import as_integer, invalid, normalize_axes, require_floating
from dynchain.utils._dtypes import Array


@formula
def _padded_norm(squares: Any, eps: Any) -> Any:
    # The root's infinite slope at 0 would turn a zero vector's gradient into NaN.
    is_zero = equal(squares, 0)
    return where(is_zero, 0, sqrt(where(is_zero, 1, squares))) + eps


def normalize(x: Input, eps: float = 1e-5, axis: Axes = 1) -> Variable:
    """`x / (norm + eps)`, with the Euclidean norm over one axis, several, or for None all."""
    require_floating("normalize", x=x)
    wide = widened(x)
    squares = sum_over(square(wide), normalize_axes("normalize", axis, x.ndim), keepdims=True)
    return cast(wide / Elementwise(_padded_norm, checked_eps("normalize", eps))(squares), x.dtype)


class _NeighbourSum(LinearOperation):
    """For each channel, the sum of those at most `reach` away. The map is its own transpose."""

    name = "neighbour_sum"

    def __init__(self, reach: int) -> None:
        self.reach = reach

    def compute(self, x: Array) -> Array:
        y = _arrays.copy(x)
        for distance in range(1, min(self.reach + 1, x.shape[1])):
            for sums, neighbours in ((y[:, distance:], x[:, :-distance]), (y[:, :-distance], x[:, distance:])):
                _arrays.add(sums, neighbours, out=sums)
        return y

    def compute_adjoint(self, gy: Array, *indices: Any) -> Array:
        return self.compute(gy)


@formula
def _local_response_normalization(x: Any, squares: Any, k: Any, alpha: Any, beta: Any) -> Any:
    return x * (k + alpha * squares) ** -beta


def local_response_normalization(
    x: Input, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Variable:
    """`x / (k + alpha * s) ** beta`, where s sums the squares of the channels at most `n // 2` away.

    `x` is (batch, channels, ...). `alpha` is not divided by `n`.
    """
    name = "local_response_normalization"
    require_floating(name, x=x)
    if x.ndim < 2:
        raise invalid(name, "x of shape (batch, channels, ...)", x=x)
    if as_integer(name, "n", n) < 1:
        raise ValueError(f"{name}: n must be at least 1, got {n}")
    wide = widened(x)
    squares = _NeighbourSum(n // 2)(square(wide))
    return cast(Elementwise(_local_response_normalization, k, alpha, beta)(wide, squares), x.dtype)
