"""Padding in each of NumPy's modes, with the true gradient of each."""

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.layout import array_module
from dynchain.core.thread_state import is_observed
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions.array._axes import moveaxis
from dynchain.functions.array._broadcast import broadcast_to
from dynchain.functions.array._join import Join, concatenate
from dynchain.functions.array._margins import Margins, margins_fit
from dynchain.functions.array._slice import kept_order, slice_axis
from dynchain.functions.array._take import ConstantLike, Take, WithoutGradient, take_constant
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math import _reduction
from dynchain.utils._checks import as_real, require_choice, require_floating
from dynchain.utils._dtypes import Array, accumulator

# Each mode's keyword, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "empty": (None, 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("edge", "wrap"), (None, "even")),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("maximum", "minimum", "mean", "median"), ("stat_length", None)),
}


def _pairs(name: str, value: Any, ndim: int) -> list[list[Any]]:
    """A (before, after) pair for each axis."""
    try:
        return numpy.broadcast_to(value, (ndim, 2)).tolist()
    except ValueError:
        raise ValueError(f"pad: {name} must be one value, a pair, or {ndim} pairs, got {value!r}") from None


def pad(x: Input, pad_width: Any, mode: str, **keywords: Any) -> Variable:
    """`x` extended as by `numpy.pad`. `pad_width` is one width, a (before, after) pair, or a pair for each axis.

    `mode` is 'constant' (keyword `constant_values`), 'edge', 'wrap', 'reflect' or 'symmetric' (`reflect_type`),
    'linear_ramp' (`end_values`), 'maximum', 'minimum', 'mean' or 'median' (`stat_length`), or 'empty'.
    """
    x = as_variable(x)
    require_floating("pad", x=x)
    require_choice("pad", "mode", mode, tuple(_OPTIONS))
    keyword, option = _OPTIONS[mode]
    if set(keywords) - {keyword}:
        raise ValueError(f"pad: mode {mode!r} takes no keyword {min(set(keywords) - {keyword})!r}")
    option = keywords.get(keyword or "", option)
    widths = _pairs("pad_width", pad_width, x.ndim)
    if any(type(width) is not int for pair in widths for width in pair):
        raise TypeError(f"pad: pad_width must hold integers, got {pad_width!r}")
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width!r}")
    is_constant = mode in ("constant", "empty")
    if is_constant and (isinstance(option, float | int) or numpy.ndim(option) == 0):
        shape = tuple([n + sum(pair) for n, pair in zip(x.shape, widths)])
        place = (*[slice(before, before + n) for n, (before, _) in zip(x.shape, widths)], ...)
        return Join("pad", shape, [place], kept_order(x.array), as_real(option))(x)
    if keyword == "reflect_type":
        require_choice("pad", keyword, option, ("even", "odd"))
    # An export or a `vmap` knows only the operations below.
    if isinstance(option, str) and option == "even" and margins_fit(x.shape, widths, mode) and not is_observed():
        return Margins(widths, mode)(x)
    options = _pairs(keyword or "", option, x.ndim)
    for axis, (before, after) in enumerate(widths):
        length = x.shape[axis]
        if not (before or after):
            continue
        if length == 0 and not is_constant:
            raise ValueError(f"pad: mode {mode!r} cannot extend the empty axis {axis} of shape {x.shape}")
        if options[axis][0] == "odd" and length > 1:
            x = _reflect_oddly(x, axis, before, after, mode == "symmetric")
        elif isinstance(option, str):
            x = take_constant("pad", x, axis, numpy.pad(numpy.arange(length), (before, after), mode))  # type: ignore[call-overload]
        else:
            sides = [_side(x, axis, mode, end, widths[axis][end], options[axis][end]) for end in (0, 1)]
            x = concatenate("pad", [sides[0], x, sides[1]], axis)
    return x


def _end(x: Variable, axis: int, end: int, count: int) -> Variable:
    return slice_axis("pad", x, axis, -count, None) if end else slice_axis("pad", x, axis, 0, count)


def _side(x: Variable, axis: int, mode: str, end: int, width: int, option: Any) -> Variable:
    """The padding before (`end` 0) or after (1) an axis."""
    if mode == "constant":
        values = ConstantLike("pad", numpy.array(option, x.dtype))(x)
    elif mode == "linear_ramp":
        ramp = numpy.linspace(0, 1, width, endpoint=False, dtype=accumulator(x.dtype))[:: -1 if end else 1]
        weights = ConstantLike("pad", ramp.reshape(width, *[1] * (x.ndim - axis - 1)))(x)
        values = cast(weights * (cast(_end(x, axis, end, 1), ramp.dtype) - option) + option, x.dtype)
    else:
        count = x.shape[axis] if option is None else round(option)
        if count < 1:
            raise ValueError(f"pad: stat_length must be at least 1, got {option!r}")
        sample = _end(x, axis, end, count)
        reduce = {"maximum": _reduction.max, "minimum": _reduction.min}.get(mode, _reduction.average)
        values = reduce(_middle(sample, axis) if mode == "median" else sample, axis, keepdims=True)
    return broadcast_to(values, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


class _MiddlePositions(WithoutGradient):
    """The flat positions of the two middle values of each row of a matrix; of a NaN, if the row has one."""

    name = "pad"

    def compute(self, rows: Array) -> Array:
        xp, (count, length) = array_module(rows), rows.shape
        rows = array_ops.cast(rows, accumulator(rows.dtype))
        order = xp.argsort(rows, 1)
        middle = xp.stack([order[:, (length - 1) // 2], order[:, length // 2]], 1)
        middle = xp.where(xp.isnan(rows).any(1, keepdims=True), order[:, -1:], middle)
        return middle + length * xp.arange(count)[:, None]


def _middle(x: Variable, axis: int) -> Variable:
    """The two values along `axis` whose mean is the median."""
    rows = moveaxis(x, axis, -1)
    positions = _MiddlePositions()(reshape(rows, (x.size // x.shape[axis], x.shape[axis])))
    return moveaxis(reshape(Take("pad")(reshape(rows, (x.size,)), positions), (*rows.shape[:-1], 2)), -1, axis)


def _reflect_oddly(x: Variable, axis: int, before: int, after: int, with_edge: bool) -> Variable:
    """Mirror images through each end's value, until both widths are reached."""
    skip = 0 if with_edge else 1
    period = x.shape[axis] - skip
    while before or after:
        length = x.shape[axis]
        most = (length - skip) // period * period
        first, last = min(before, most), min(after, most)
        mirrored = slice_axis("pad", x, axis, None, None, -1)
        head = _end(x, axis, 0, 1) * 2 - slice_axis("pad", mirrored, axis, length - skip - first, length - skip)
        tail = _end(x, axis, 1, 1) * 2 - slice_axis("pad", mirrored, axis, skip, skip + last)
        x, before, after = concatenate("pad", [head, x, tail], axis), before - first, after - last
    return x
