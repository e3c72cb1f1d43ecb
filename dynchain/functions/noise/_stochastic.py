"""Functions that draw one random number for each element. On the CPU a seed gives Chainer's draws."""

import math
from typing import Any

import numpy

from dynchain.backends import seeding
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.scalar import exp, log, log1p, maximum, minimum, where
from dynchain.configuration import config
from dynchain.core.variable import Input, Variable, as_array, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions._operands import as_number
from dynchain.functions.activation._softmax import softmax
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.connection._linear import linear
from dynchain.functions.math._reduction import sum
from dynchain.utils._checks import (
    as_real,
    checked,
    delegating,
    invalid,
    require_floating,
    require_same_dtype,
    require_same_shape,
)
from dynchain.utils._dtypes import Array, Shape, accumulator


def from_uniform(transform: Formula, like: Input, shape: Shape, dtype: Any, *numbers: float) -> Variable:
    """A formula of uniform draws and `numbers`, on the device of `like`."""

    def draw(x: Array) -> Array:
        # Half precision is too coarse for a probability.
        return transform(seeding.uniform(x, shape, accumulator(x.dtype)), *numbers, dtype=numpy.dtype(dtype))

    return OnArrays("uniform", draw)(like)


@formula
def _gaussian(mean: Any, ln_var: Any, eps: Any) -> Any:
    return mean + exp(0.5 * ln_var) * eps


def gaussian(mean: Input, ln_var: Input, *, eps: Array = None, return_eps: bool = False) -> Any:
    """A draw from N(mean, exp(ln_var)), as `mean + exp(ln_var / 2) * eps`, for inputs of one shape.

    `return_eps` gives `(y, eps)`; passing that `eps` repeats the draw.
    """
    require_floating("gaussian", mean=mean)
    require_same_dtype("gaussian", mean=mean, ln_var=ln_var)
    require_same_shape("gaussian", mean=mean, ln_var=ln_var)
    if eps is None:
        eps = OnArrays("normal", lambda x: seeding.normal(x, x.shape, x.dtype))(mean).array
    y = Elementwise(_gaussian)(mean, ln_var, cast(as_array(eps), mean.dtype))
    return (y, eps) if return_eps else y


@formula
def _gumbel(u: Any) -> Any:
    # A draw that was rounded to either end would give an infinity.
    return -log(-log1p(-minimum(maximum(u, 2.0**-64), where(u < 1, 1, 1 - 2.0**-24))))


@formula
def _gumbel_softmax(log_pi: Any, noise: Any, tau: Any) -> Any:
    return (log_pi + noise) / tau


@delegating
def gumbel_softmax(log_pi: Input, tau: float | Variable = 0.1, axis: int = 1) -> Variable:
    """`softmax((log_pi + g) / tau)` along `axis`, with standard Gumbel noise g: a relaxed one-hot draw."""
    require_floating("gumbel_softmax", log_pi=log_pi)
    is_number = isinstance(tau, int | float | numpy.generic)
    if is_number and not tau > 0:
        raise ValueError(f"gumbel_softmax: tau must be positive, got {tau!r}")
    if log_pi.ndim == 0:
        return reshape(softmax(reshape(log_pi, (1,)), 0), ())
    wide = cast(log_pi, accumulator(log_pi.dtype))
    noise = from_uniform(_gumbel, wide, wide.shape, wide.dtype)
    if is_number:
        scores = Elementwise(_gumbel_softmax, as_number(tau, wide.dtype))(wide, noise)
    else:
        scores = Elementwise(_gumbel_softmax)(wide, noise, cast(tau, wide.dtype))
    return cast(softmax(scores, axis), log_pi.dtype)


@formula
def _survives(u: Any, ratio: Any) -> Any:
    return (u >= ratio) & (ratio < 1)


@formula
def _zoneout(h: Any, x: Any, updated: Any) -> Any:
    return where(updated, x, h)


def zoneout(h: Input, x: Input, ratio: float = 0.5) -> Variable:
    """In training, each element is the previous state `h` with probability `ratio`, else the new one `x`.

    Otherwise the result is `x`.
    """
    require_floating("zoneout", x=x)
    require_same_dtype("zoneout", h=h, x=x)
    if not 0 <= ratio <= 1:
        raise ValueError(f"zoneout: ratio must be in [0, 1], got {ratio!r}")
    if not config.train:
        return as_variable(x)
    return Elementwise(_zoneout, integers=True)(h, x, from_uniform(_survives, x, x.shape, bool, as_real(ratio)))


@formula
def _masked(W: Any, mask: Any, scale: Any) -> Any:
    return W * (scale * mask)


@formula
def _masked_product(x: Any, W: Any, mask: Any, scale: Any) -> Any:
    return x * W * (scale * mask)


def simplified_dropconnect(
    x: Input,
    W: Input,
    b: Input = None,
    ratio: float = 0.5,
    train: bool = True,
    mask: Input = None,
    use_batchwise_mask: bool = True,
) -> Variable:
    """`linear(x, W, b)` with each weight zeroed with probability `ratio`, and the others divided by `1 - ratio`.

    `mask` is (batch, out, in), or without `use_batchwise_mask` (out, in); it is drawn unless given. With `train` off
    the ratio is 0. As in Chainer, `config.train` plays no part.
    """
    name = "simplified_dropconnect"
    require_floating(name, x=x, W=W)
    require_same_dtype(name, x=x, b=b)
    if x.ndim < 2 or W.ndim != 2 or math.prod(x.shape[1:]) != W.shape[1] or (b is not None and b.shape != W.shape[:1]):
        raise invalid(name, "x of shape (batch, in), W of (out, in) and b of (out,)", x=x, W=W, b=b)
    if not 0 <= ratio < 1:
        raise ValueError(f"{name}: ratio must be in [0, 1), got {ratio!r}")
    if mask is None and not train:
        return linear(x, W, b)
    shape = (len(x), *W.shape) if use_batchwise_mask else W.shape
    if mask is None:
        mask = from_uniform(_survives, x, shape, bool, as_real(ratio))
    elif checked(mask).shape != shape:
        raise invalid(name, f"a mask of shape {shape}", mask=mask)
    scale, mask = 1 / (1 - ratio) if train else 1.0, as_array(mask)
    wide = accumulator(x.dtype if use_batchwise_mask else W.dtype)
    mask = mask if mask.dtype == bool else cast(mask, wide)
    if not use_batchwise_mask:
        return linear(x, Elementwise(_masked, scale, integers=True)(cast(W, wide), mask), b)
    rows = reshape(cast(x, wide), (len(x), 1, W.shape[1]))
    y = sum(Elementwise(_masked_product, scale, integers=True)(rows, cast(W, wide), mask), 2)
    return cast(y if b is None else y + cast(b, wide), x.dtype)
