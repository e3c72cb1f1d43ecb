"""Changes of shape, axis order and dtype."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.layout import inverse
from dynchain.configuration import get_dtype
from dynchain.core.operation import Cast, LinearOperation
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.utils._checks import as_integers, invalid, normalize_axis, not_an_array
from dynchain.utils._dtypes import Array, Shape


class Reshape(LinearOperation):
    name = "reshape"
    _lowered_by_autocast = ()

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        return array_ops.reshape(x, self.shape)

    def compute_adjoint(self, gy: Array) -> Array:
        return array_ops.reshape(gy, self.x_shape)


def reshape(x: Input, shape: Sequence[int] | int) -> Variable:
    """`x` with its elements, in C order, arranged as `shape`. One length may be -1, to be worked out."""
    given = as_integers("reshape", "shape", shape if hasattr(shape, "__len__") else (shape,))  # type: ignore[arg-type]
    try:
        lengths = _resolved(given, x.size)
    except AttributeError:
        raise not_an_array(x) from None
    if lengths is None:
        raise invalid("reshape", f"x whose size fits the shape {given}", x=x)
    return as_variable(x) if x.shape == lengths else Reshape(lengths).apply((x,))[0]


@functools.lru_cache(4096)
def _resolved(lengths: Shape, size: int) -> Shape | None:
    known, unknown = math.prod([n for n in lengths if n >= 0]), sum([n < 0 for n in lengths])
    if unknown == 1 and known and size % known == 0:
        return tuple([size // known if n < 0 else n for n in lengths])
    return None if unknown or known != size else lengths


class Transpose(LinearOperation):
    name = "transpose"
    _lowered_by_autocast = ()

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def compute(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def compute_adjoint(self, gy: Array) -> Array:
        return gy.transpose(inverse(self.axes) or self.axes)


def transpose(x: Input, axes: Sequence[int] | None = None) -> Variable:
    """A view of `x` whose axis i is its axis `axes[i]`. By default the axes are reversed."""
    try:
        ndim = x.ndim
    except AttributeError:
        raise not_an_array(x) from None
    given = range(ndim)[::-1] if axes is None else as_integers("transpose", "axis", tuple(axes))
    if (order := _permutation(given, ndim)) is None:
        raise invalid("transpose", "axes that name each axis of x once", x=x, axes=axes)
    return Transpose(order).apply((x,))[0]


@functools.lru_cache(256)
def _permutation(axes: Sequence[int], ndim: int) -> Shape | None:
    order = tuple([normalize_axis("transpose", axis, ndim) for axis in axes])
    return order if len(order) == ndim == len(set(order)) else None


def cast(x: Input, typ: Any) -> Variable:
    """`x` in the dtype `typ`. Gradients pass only between floating-point dtypes."""
    dtype = typ if isinstance(typ, numpy.dtype) else get_dtype(typ)
    try:
        own = x.dtype
    except AttributeError:
        raise not_an_array(x) from None
    return as_variable(x) if own == dtype else Cast(dtype)(x)
