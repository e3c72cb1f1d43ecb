"""Norms of vectors, and the statistics that are made of them. All are composed of formulas and sums."""

import math
import numbers
from typing import Any

from dynchain.backends.array_ops import kept_shape
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, maximum, not_equal, sqrt, where
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._detached import Detached
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._along_axis import TakeAlong
from dynchain.functions.array._axes import moveaxis
from dynchain.functions.array._broadcast import broadcast, broadcast_to
from dynchain.functions.array._slice import Slice
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math import _reduction
from dynchain.functions.math._arithmetic import absolute
from dynchain.functions.math._decompositions import svd
from dynchain.functions.math._extremes import argmax, argmin
from dynchain.functions.math._matmul import common_dtype
from dynchain.functions.math._reduction import Axes
from dynchain.utils._checks import (
    as_real,
    delegating,
    invalid,
    normalize_axes,
    normalize_axis,
    require_floating,
    require_same_dtype,
)
from dynchain.utils._dtypes import Shape, accumulator


def _widened(name: str, x: Input) -> Variable:
    require_floating(name, x=x)
    return cast(x, accumulator(x.dtype))


def _finished(y: Variable, x: Input, axes: Shape, keepdims: bool) -> Variable:
    """`y`, which has kept its axes, as the reduction of `x`."""
    return reshape(cast(y, x.dtype), [n for i, n in enumerate(y.shape) if keepdims or i not in axes])


def _unit(peak: Any) -> Any:
    """What to divide by so that powers neither overflow nor vanish. A norm does not depend on it."""
    return where((peak > 0) & (peak < math.inf), peak, 1)


@formula
def _scaled_square(x: Any, peak: Any) -> Any:
    return (x / _unit(peak)) ** 2


@formula
def _scaled_root(total: Any, peak: Any, divisor: Any) -> Any:
    is_zero = equal(total, 0)
    return where(is_zero, 0, sqrt(where(is_zero, 1, total))) / sqrt(divisor) * _unit(peak)


@formula
def _scaled_power(x: Any, peak: Any, p: Any) -> Any:
    is_zero = equal(x, 0)
    return where(is_zero, where(p < 0, math.inf, 0), abs(where(is_zero, 1, x / _unit(peak))) ** p)


@formula
def _scaled_inverse_power(total: Any, peak: Any, p: Any) -> Any:
    vanishes = equal(total, where(p < 0, math.inf, 0))
    return where(vanishes, 0, where(vanishes, 1, total) ** (1 / p)) * _unit(peak)


@formula
def _is_nonzero(x: Any) -> Any:
    return where(equal(x, x), not_equal(x, 0), x)


def largest_size(x: Variable, axes: Shape, smallest: bool = False) -> Variable:
    sizes = absolute(as_array(x))
    return (_reduction.sum if x.size == 0 else _reduction.min if smallest else _reduction.max)(sizes, axes, True)


def _length(x: Variable, axes: Shape, divisor: float = 1.0) -> Variable:
    peak = largest_size(x, axes)
    return Elementwise(_scaled_root, divisor)(_reduction.sum(Elementwise(_scaled_square)(x, peak), axes, True), peak)


def _extreme(x: Variable, axis: int, largest: bool) -> Variable:
    """Of values that are not negative. One alone gets the gradient, so that it stays a subgradient at a tie."""
    if x.shape[axis] == 0:
        if not largest:
            raise invalid("norm", f"x that is not empty along axis {axis}, for a minimum", x=x)
        return _reduction.sum(x, axis, True)
    at = (argmax if largest else argmin)(x, axis)
    return TakeAlong("norm", axis)(x, reshape(at, kept_shape(x.shape, (axis,))))


def _vector_norm(x: Variable, p: float, axis: int) -> Variable:
    if p == 0:
        return _reduction.sum(Detached(_is_nonzero, dtype=x.dtype)(x), axis, True)
    if p == 1:
        return _reduction.sum(absolute(x), axis, True)
    if p == 2:
        return _length(x, (axis,))
    if math.isinf(p):
        return _extreme(absolute(x), axis, p > 0)
    peak = largest_size(x, (axis,), p < 0)
    total = _reduction.sum(Elementwise(_scaled_power, p)(x, peak), axis, True)
    return Elementwise(_scaled_inverse_power, p)(total, peak)


def _matrix_norm(x: Variable, ord: Any, rows: int, columns: int) -> Variable:
    if ord == "fro":
        return _length(x, (rows, columns))
    if ord in (1, -1, math.inf, -math.inf):
        summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
        return _extreme(_reduction.sum(absolute(x), summed, True), compared, ord > 0)
    if ord in ("nuc", 2, -2):
        values = svd(moveaxis(x, (rows, columns), (-2, -1)), compute_uv=False)
        last = values.ndim - 1
        y = _reduction.sum(values, last) if ord == "nuc" else _extreme(values, last, ord > 0)
        return reshape(y, kept_shape(x.shape, (rows, columns)))
    raise ValueError(f"norm: ord of a matrix must be 'fro', 'nuc', or plus or minus 1, 2 or inf, got {ord!r}")


def norm(x: Input, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Variable:
    """`numpy.linalg.norm`: by default the root of the sum of squares, over one axis, several, or all.

    Over one axis, `ord` is the power: any number, or an infinity. Over two it names a matrix norm: 'fro', 'nuc', or
    plus or minus 1, 2 or inf. The gradient of a norm that is 0 is 0.
    """
    wide, axes = _widened("norm", x), normalize_axes("norm", axis, x.ndim)
    if ord is None:
        y = _length(wide, axes)
    elif len(axes) == 2:
        pair: Any = axes if axis is None else axis
        y = _matrix_norm(wide, ord, *[normalize_axis("norm", each, x.ndim) for each in pair])
    elif len(axes) != 1:
        raise ValueError(f"norm: ord={ord!r} needs one axis or two, got axis={axis!r} for shape {x.shape}")
    elif isinstance(ord, str) or math.isnan(ord):
        raise ValueError(f"norm: ord of a vector must be a number, got {ord!r}")
    else:
        y = _vector_norm(wide, float(ord), *axes)
    return _finished(y, x, axes, keepdims)


def _deviations(name: str, x: Input, axis: Axes, ddof: float) -> tuple[Variable, Shape, float]:
    """`x` less its mean; the axes; and what the sum of squares is divided by."""
    wide, axes = _widened(name, x), normalize_axes(name, axis, x.ndim)
    if not isinstance(ddof, numbers.Real) or isinstance(ddof, bool):
        raise TypeError(f"{name}: ddof must be a number, got {ddof!r}")
    freedom = math.prod([x.shape[i] for i in axes]) - ddof
    if x.size:  # Less one of its elements, x has a mean that a large offset does not blur.
        first = tuple([slice(1 if i in axes else None) for i in range(x.ndim)])
        wide = wide - Slice(name, first)(as_array(wide))
        wide = wide - _reduction.average(wide, axes, keepdims=True)
    return wide, axes, float(freedom) if freedom > 0 else math.nan


@formula
def _share_of_variance(x: Any, share: Any) -> Any:
    return x * share * x


def var(x: Input, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Variable:
    """The variance over `axis`: the squared deviations' sum, over their count less `ddof`. NaN if that leaves none.

    PyTorch's default is `ddof=1`.
    """
    deviations, axes, freedom = _deviations("var", x, axis, ddof)
    y = _reduction.sum(Elementwise(_share_of_variance, 1 / freedom)(deviations), axes, True)
    return _finished(y if x.size else y / freedom, x, axes, keepdims)


def std(x: Input, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> Variable:
    """The root of `var`. Where it is 0, so is its gradient."""
    deviations, axes, freedom = _deviations("std", x, axis, ddof)
    return _finished(_length(deviations, axes, freedom), x, axes, keepdims)


@formula
def _product_of_units(x1: Any, x2: Any, length1: Any, length2: Any, eps: Any) -> Any:
    return x1 / maximum(length1, eps) * (x2 / maximum(length2, eps))


@delegating
def cosine_similarity(x1: Input, x2: Input, axis: int = 1, eps: float = 1e-8) -> Variable:
    """The cosine of the angle between vectors along `axis`. The inputs broadcast, and lengths are at least `eps`."""
    name = "cosine_similarity"
    require_same_dtype(name, x1=x1, x2=x2)
    if not eps >= 0:
        raise ValueError(f"{name}: eps must not be negative, got {eps!r}")
    pair = [_widened(name, x1), _widened(name, x2)]
    shape = broadcast(*map(as_array, pair))[0].shape
    axis = normalize_axis(name, axis, len(shape))
    for i, x in enumerate(pair):  # A length is computed once for each vector, however often that is used.
        own = (1,) * (len(shape) - x.ndim) + x.shape
        pair[i] = broadcast_to(x, (*own[:axis], shape[axis], *own[axis + 1 :]))
    terms = Elementwise(_product_of_units, as_real(eps))(*pair, *[_length(x, (axis,)) for x in pair])
    return cast(_reduction.sum(terms, axis), common_dtype(x1.dtype, x2.dtype))
