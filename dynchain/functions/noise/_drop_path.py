"""Stochastic depth."""

from typing import Any

from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import where
from dynchain.configuration import config
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.noise._stochastic import from_uniform
from dynchain.utils._checks import as_real, invalid, require_floating


@formula
def _is_kept(u: Any, ratio: Any) -> Any:
    return u >= ratio


@formula
def _drop_path(x: Any, is_kept: Any, scale: Any) -> Any:
    return where(is_kept, x * scale, 0)


def drop_path(x: Input, ratio: float = 0.1) -> Variable:
    """In training, each example of `x` (batch, ...) is zeroed with probability `ratio`, or divided by `1 - ratio`.

    On the output of a residual branch, this is stochastic depth.
    """
    require_floating("drop_path", x=x)
    if x.ndim == 0:
        raise invalid("drop_path", "x of shape (batch, ...)", x=x)
    if not 0 <= ratio < 1:
        raise ValueError(f"drop_path: ratio must be in [0, 1), got {ratio!r}")
    if not (config.train and ratio):
        return as_variable(x)
    is_kept = from_uniform(_is_kept, x, (x.shape[0], *[1] * (x.ndim - 1)), bool, as_real(ratio))
    return Elementwise(_drop_path, 1 / (1 - as_real(ratio)), integers=True)(x, is_kept)
