"""Losses on the difference between two arrays of one shape."""

from typing import Any

from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import maximum, minimum
from dynchain.core.variable import Input, Variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.loss._terms import narrowed, reduced, require_alike, widened
from dynchain.functions.math._reduction import sum
from dynchain.utils._checks import as_real, invalid, require_choice


@formula
def _squared_error(x0: Any, x1: Any) -> Any:
    return (x0 - x1) ** 2


@formula
def _absolute_error(x0: Any, x1: Any) -> Any:
    return abs(x0 - x1)


def squared_error(x0: Input, x1: Input) -> Variable:
    """`(x0 - x1) ** 2`, for inputs of one shape."""
    require_alike("squared_error", x0=x0, x1=x1)
    return Elementwise(_squared_error)(x0, x1)


def absolute_error(x0: Input, x1: Input) -> Variable:
    """`abs(x0 - x1)`, for inputs of one shape. The gradient where they are equal is 0."""
    require_alike("absolute_error", x0=x0, x1=x1)
    return Elementwise(_absolute_error)(x0, x1)


def mean_squared_error(x0: Input, x1: Input) -> Variable:
    """The mean of `squared_error` over all elements."""
    require_alike("mean_squared_error", x0=x0, x1=x1)
    return reduced(Elementwise(_squared_error)(*widened(x0, x1)), "mean", x0.dtype)


def mean_absolute_error(x0: Input, x1: Input) -> Variable:
    """The mean of `absolute_error` over all elements."""
    require_alike("mean_absolute_error", x0=x0, x1=x1)
    return reduced(Elementwise(_absolute_error)(*widened(x0, x1)), "mean", x0.dtype)


@formula
def _huber_loss(x: Any, t: Any, delta: Any) -> Any:
    clipped = minimum(maximum(x - t, -delta), delta)
    return clipped * (x - t - 0.5 * clipped)


def huber_loss(x: Input, t: Input, delta: float, reduce: str = "sum_along_second_axis") -> Variable:
    """With `d = abs(x - t)`: `d ** 2 / 2` up to `delta`, and `delta * (d - delta / 2)` beyond.

    By default these are summed over axis 1, so (batch, size) gives (batch,); `reduce='no'` returns them all.
    """
    require_choice("huber_loss", "reduce", reduce, ("sum_along_second_axis", "no"))
    require_alike("huber_loss", x=x, t=t)
    if not delta >= 0:
        raise ValueError(f"huber_loss: delta must not be negative, got {delta!r}")
    node = Elementwise(_huber_loss, as_real(delta))
    if reduce == "no":
        return node(x, t)
    if x.ndim < 2:
        raise invalid("huber_loss", "x with a second axis to sum along, or reduce='no'", x=x)
    return narrowed(sum(node(*widened(x, t)), 1), x.dtype)
