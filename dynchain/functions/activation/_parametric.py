"""Activations with learned or random slopes."""

from typing import Any

from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.limits import damped, damping_sigmoid
from dynchain.backends.ir.scalar import where
from dynchain.configuration import config
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.noise._stochastic import from_uniform
from dynchain.utils._checks import as_real, invalid, require_floating, require_same_dtype, require_same_shape
from dynchain.utils._dtypes import Array


def _with_parameter(function: Formula, x: Input, **named: Input) -> Variable:
    ((name, parameter),) = named.items()
    require_floating(function.name, x=x)
    require_same_dtype(function.name, x=x, **named)
    if x.ndim <= parameter.ndim or x.shape[1 : 1 + parameter.ndim] != parameter.shape:
        raise invalid(function.name, f"x of shape (batch, *{name}.shape, ...)", x=x, **named)
    aligned = (
        reshape(parameter, parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim)) if parameter.ndim else parameter
    )
    # Under autocast the small operand gives way, so that the activations stay in half precision.
    return Elementwise(function)(x, cast(aligned, x.dtype))


@formula
def _prelu(x: Any, W: Any) -> Any:
    return damped(x, where(x >= 0, 1, W))


def prelu(x: Input, W: Input) -> Variable:
    """`x` where it is not negative, and `W * x` elsewhere. `x` is (batch, *W.shape, ...)."""
    return _with_parameter(_prelu, x, W=W)


@formula
def _swish(x: Any, beta: Any) -> Any:
    return damped(x, damping_sigmoid(damped(x, beta)))


def swish(x: Input, beta: Input) -> Variable:
    """`x * sigmoid(beta * x)`. `x` is (batch, *beta.shape, ...)."""
    return _with_parameter(_swish, x, beta=beta)


@formula
def _rrelu(x: Any, r: Any) -> Any:
    return damped(x, where(x >= 0, 1, r))


@formula
def _between(u: Any, low: Any, high: Any) -> Any:
    return low + (high - low) * u


def rrelu(x: Input, l: float = 1 / 8, u: float = 1 / 3, *, r: Array = None, return_r: bool | None = None) -> Any:
    """`x` where it is not negative, and `r * x` elsewhere.

    In training each slope `r` is drawn uniformly from [l, u), unless `r`, of x's shape, is given; otherwise it is
    `(l + u) / 2`. `return_r` gives `(y, r)`.
    """
    require_floating("rrelu", x=x)
    if not 0 <= l < u < 1:
        raise ValueError(f"rrelu: l and u must satisfy 0 <= l < u < 1, got {l!r} and {u!r}")
    require_same_dtype("rrelu", x=x, r=r)
    require_same_shape("rrelu", x=x, r=r)
    if config.train:
        r = from_uniform(_between, x, x.shape, x.dtype, as_real(l), as_real(u)).array if r is None else as_array(r)
        y = Elementwise(_rrelu)(x, r)
    else:
        y = Elementwise(_rrelu, as_real(l + u) / 2)(x)
        if return_r:
            r = full_like("rrelu", x, x.shape, (l + u) / 2, x.dtype).array
    return (y, r) if return_r else y
