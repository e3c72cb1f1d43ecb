"""Losses that push scores or distances past a margin. At a hinge's corner the gradient is 0."""

import math
from typing import Any

from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import Expr, equal, maximum, sqrt, where
from dynchain.backends.layout import array_module
from dynchain.backends.ops import scatter
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions.array._views import cast
from dynchain.functions.loss._terms import narrowed, reduced, require_alike, widened
from dynchain.functions.math._reduction import sum
from dynchain.utils._checks import as_real, invalid, require_choice, require_floating, require_integer, require_ndim
from dynchain.utils._dtypes import Array, float64


def length_from_square(squared: Expr) -> Expr:
    """The square root, with the gradient at 0 taken as 0."""
    is_zero = equal(squared, 0)
    return where(is_zero, 0, sqrt(where(is_zero, 1, squared)))


def _require_margin(operation: str, margin: float) -> None:
    if not margin > 0:
        raise ValueError(f"{operation}: margin must be positive, got {margin!r}")


@formula
def _sign(label: Any, candidate: Any) -> Any:
    return where(equal(label, candidate), 1, label * 0 - 1)


def _label_signs(x: Array, t: Array) -> Array:
    """Like the scores: 1 at each row's label, and -1 elsewhere."""
    # Looking each label up checks its range. A GPU gives NaN for one outside, which `_sign` passes on.
    classes = array_module(x).arange(x.shape[1], dtype=float64)
    return _sign(scatter.take_rows(classes, t, "hinge", "label", wrap=True)[:, None], classes, dtype=x.dtype)


@formula
def _hinge(x: Any, sign: Any) -> Any:
    return maximum(0, 1 - sign * x)


@formula
def _squared_hinge(x: Any, sign: Any) -> Any:
    return maximum(0, 1 - sign * x) ** 2


def hinge(x: Input, t: Input, norm: str = "L1", reduce: str = "mean") -> Variable:
    """The one-against-all loss `max(0, 1 - s * x)`, squared for `norm='L2'`, where s is 1 at the label and else -1.

    `x` is (batch, classes) and `t` (batch,); negative labels count from the end. `reduce='mean'` divides the sum by
    the batch size, and `'no'` gives all the terms.
    """
    require_choice("hinge", "norm", norm, ("L1", "L2"))
    require_choice("hinge", "reduce", reduce, ("mean", "no"))
    require_floating("hinge", x=x)
    require_integer("hinge", t=t)
    if x.ndim != 2 or t.shape != x.shape[:1]:
        raise invalid("hinge", "x of shape (batch, classes) and t of shape (batch,)", x=x, t=t)
    (scores,) = widened(x)
    terms = Elementwise(_hinge if norm == "L1" else _squared_hinge)(scores, OnArrays("hinge", _label_signs)(scores, t))
    return narrowed(terms if reduce == "no" else sum(terms) * (1 / len(x) if len(x) else math.nan), x.dtype)


@formula
def _squared_gap(x0: Any, x1: Any) -> Any:
    return (x0 - x1) ** 2


@formula
def _contrastive(squared: Any, y: Any, margin: Any) -> Any:
    return 0.5 * (y * squared + (1 - y) * maximum(0, margin - length_from_square(squared)) ** 2)


def contrastive(x0: Input, x1: Input, y: Input, margin: float = 1, reduce: str = "mean") -> Variable:
    """With d the distance between rows of `x0` and `x1` (batch, size): `d ** 2 / 2` where the label `y` (batch,) is 1,
    and `max(margin - d, 0) ** 2 / 2` where it is 0. `reduce` is 'mean' or 'no'."""
    require_choice("contrastive", "reduce", reduce, ("mean", "no"))
    _require_margin("contrastive", margin)
    require_alike("contrastive", x0=x0, x1=x1)
    require_ndim("contrastive", 2, x0=x0)
    require_integer("contrastive", y=y)
    if y.shape != x0.shape[:1]:
        raise invalid("contrastive", "y with one label for each row of x0", x0=x0, y=y)
    squared = sum(Elementwise(_squared_gap)(*widened(x0, x1)), 1)
    terms = Elementwise(_contrastive, as_real(margin))(squared, cast(as_array(y), squared.dtype))
    return reduced(terms, reduce, x0.dtype)


@formula
def _excess(anchor: Any, positive: Any, negative: Any) -> Any:
    # The difference of the two squares, factored so that it does not cancel.
    return (negative - positive) * ((anchor - positive) + (anchor - negative))


@formula
def _triplet(excess: Any, margin: Any) -> Any:
    return maximum(0, excess + margin)


def triplet(anchor: Input, positive: Input, negative: Input, margin: float = 0.2, reduce: str = "mean") -> Variable:
    """`max(|anchor - positive| ** 2 - |anchor - negative| ** 2 + margin, 0)` for each row of inputs (batch, size).

    `reduce` is 'mean' or 'no'.
    """
    require_choice("triplet", "reduce", reduce, ("mean", "no"))
    _require_margin("triplet", margin)
    require_alike("triplet", anchor=anchor, positive=positive, negative=negative)
    if anchor.ndim < 2:
        raise invalid("triplet", "inputs of shape (batch, size)", anchor=anchor)
    excess = sum(Elementwise(_excess)(*widened(anchor, positive, negative)), 1)
    return reduced(Elementwise(_triplet, as_real(margin))(excess), reduce, anchor.dtype)
