"""Rotary position embedding."""

import math
from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir import scalar
from dynchain.core.operation import LinearOperation
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._detached import Detached
from dynchain.functions.array._take import ConstantLike, indices_beside
from dynchain.functions.array._views import reshape
from dynchain.utils._checks import as_real, invalid, require_floating
from dynchain.utils._dtypes import Array, accumulator, is_floating


@formula
def _cos_and_sin(position: Any, frequency: Any) -> Any:
    return scalar.cos(position * frequency), scalar.sin(position * frequency)


@formula
def _signed_power(exponent: Any, sign: Any, base: Any) -> Any:
    return sign * scalar.power(base, exponent)


@formula
def _rotated(x: Any, partner: Any, cos: Any, sin: Any, direction: Any) -> Any:
    return x * cos + partner * sin * direction


class Rotate(LinearOperation):
    """`Rotate()(x, cos, sin)`, with the two of each pair along axis -2. The first one's angle is negated."""

    name = "rotary_embedding"
    _lowered_by_autocast = ()

    def compute(self, x: Array, cos: Array, sin: Array) -> Array:
        return _rotated(x, x[..., ::-1, :], cos, sin, 1.0)

    def compute_adjoint(self, gy: Array, cos: Array, sin: Array) -> Array:
        return _rotated(gy, gy[..., ::-1, :], cos, sin, -1.0)


def _signed_frequencies(x: Input, base: float, given: Any) -> Variable:
    """(2, size / 2) in float64, with the first row negated."""
    name, pairs, signs = Rotate.name, x.shape[-1] // 2, numpy.array([[-1.0], [1.0]])
    if given is None:
        if not 0 < base < math.inf:
            raise ValueError(f"{name}: base must be positive, got {base!r}")
        exponents = -(numpy.arange(pairs) / pairs)
        if hasattr(base, "stands_for_a_number"):
            constants = [ConstantLike(name, each.copy())(x) for each in numpy.broadcast_arrays(exponents, signs)]
            return Detached(_signed_power, as_real(base), dtype=float)(*constants)
        given = float(base) ** exponents
    elif not isinstance(given, numpy.ndarray | list | tuple) or numpy.shape(given) != (pairs,):
        raise invalid(name, f"frequencies as a NumPy array or a list of {pairs} numbers", frequencies=given)
    return ConstantLike(name, numpy.asarray(given, float) * signs)(x)


def rotary_embedding(x: Input, positions: Input, base: float = 10000.0, *, frequencies: Any = None) -> Variable:
    """`x` (..., length, size) with elements i and `i + size / 2` turned by `position * base ** (-2 * i / size)`.

    `positions` is (length,), or (batch, length) with the first axis of `x` as the batch. It takes no gradient, and may
    hold integers or floats. `frequencies`, `size / 2` numbers on the host, replaces the powers of `base`. Angles are
    computed in float64.
    """
    return rotate(x, rotary_tables(x, positions, base, frequencies))


def rotate(x: Input, tables: tuple[Variable, Variable]) -> Variable:
    return reshape(Rotate()(reshape(x, (*x.shape[:-1], 2, x.shape[-1] // 2)), *tables), x.shape)


def rotary_tables(x: Input, positions: Input, base: float = 10000.0, frequencies: Any = None) -> Any:
    """The cosines and sines that `Rotate` takes, (..., length, 2, size / 2)."""
    name = Rotate.name
    require_floating(name, x=x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise invalid(name, "x of shape (..., length, size), with an even size", x=x)
    if not is_array(positions := as_array(positions)):
        raise TypeError(f"{name}: positions must be an array or a Variable, got {type(positions).__name__}")
    batch, is_real = positions.shape[:-1], positions.dtype.kind in "iu" or is_floating(positions.dtype)
    is_aligned = positions.ndim < x.ndim and all(m in (1, n) for m, n in zip(batch, x.shape))
    if not (is_real and is_aligned and positions.shape[-1:] == x.shape[-2:-1]):
        raise invalid(name, "positions as numbers of shape (length,) or (batch, length)", x=x, positions=positions)
    signed = _signed_frequencies(x, base, frequencies)
    shape = (*batch, *[1] * (x.ndim - positions.ndim - 1), x.shape[-2], 1, 1)
    return Detached(_cos_and_sin, dtype=accumulator(x.dtype))(reshape(indices_beside(x, positions), shape), signed)
