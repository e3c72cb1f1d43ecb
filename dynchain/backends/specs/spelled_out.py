"""Norms, softmax, cross entropy and dropout as formulas and reductions.

A recorded step uses these in place of the tuned kernels, so that the compiler can fuse them with their neighbours. A
norm that a user writes out is then the same work to it. The results have the tuned kernels' layouts.
"""

import functools
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import COPY, multiply, reduce
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir.program import Map
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import (
    Primitive,
    equal,
    exp,
    inverse_deviation,
    log,
    maximum,
    minimum,
    not_equal,
    rsqrt,
    where,
)
from dynchain.backends.ir.views import View
from dynchain.backends.layout import empty
from dynchain.backends.specs.channels import ChannelView
from dynchain.utils._dtypes import Array, accumulator, is_half

LONGEST_SOFTMAX = 8192
"""A longer line would not stay in registers, and the tuned kernel reads it less often."""


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return reduce(x, "sum", axes, True, accumulator(x.dtype), 1 / numpy.prod([x.shape[axis] for axis in axes]).item())


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return reduce(x, "sum", axes, True, accumulator(x.dtype))


@formula
def _centre(x: Any, mean: Any) -> Any:
    return x - mean


@formula
def _square(x: Any) -> Any:
    return x * x


@formula
def _inverse_deviation(variance: Any, eps: Any) -> Any:
    return inverse_deviation(variance + eps)


@formula
def _inverse_root(variance: Any, eps: Any) -> Any:
    return rsqrt(variance + eps)


@formula
def _affine(x: Any, scale: Any, shift: Any) -> Any:
    return x * scale + shift


def _standardized(x: Array, mean: Array | None, inv_std: Array) -> Array:
    return multiply(x if mean is None else _centre(x, mean, dtype=mean.dtype), inv_std, dtype=inv_std.dtype)


def row_normalization_forward(x: Array, gamma: Array, beta: Array, eps: float, centred: bool) -> tuple[Array, Any]:
    last, wide = (x.ndim - 1,), accumulator(x.dtype)
    mean = _mean(x, last) if centred else None
    inv_std = _inverse_deviation(_mean(_square(_centre(x, mean, dtype=wide) if centred else x, dtype=wide), last), eps)
    scale, shift = 1 if gamma is None else gamma, -0.0 if beta is None else beta
    return _affine(_standardized(x, mean, inv_std), scale, shift, dtype=x.dtype), (mean, inv_std)


@formula
def _row_gradient(g: Any, standardized: Any, along: Any, inv_std: Any, plain: Any) -> Any:
    return (g - plain - standardized * along) * inv_std


def row_normalization_backward(
    x: Array, gamma: Array, gy: Array, statistics: Any, centred: bool, parameter_dtype: numpy.dtype | None
) -> tuple[Array, Array, Array]:
    (mean, inv_std), last, rows = statistics, (x.ndim - 1,), tuple(range(x.ndim - 1))
    standardized = _standardized(x, mean, inv_std)
    g = gy if gamma is None else multiply(gy, gamma, dtype=inv_std.dtype)
    along, plain = _mean(multiply(standardized, g), last), _mean(g, last) if centred else 0
    gx = _row_gradient(g, standardized, along, inv_std, plain, dtype=x.dtype)
    if parameter_dtype is None:
        return gx, None, None
    ggamma = reduce(multiply(standardized, gy), "sum", rows, dtype=parameter_dtype)
    return gx, ggamma, reduce(gy, "sum", rows, dtype=parameter_dtype) if centred else None


class _Mean(NamedTuple):
    """`rest` is what rounding took from `value`. It matters where the mean is far larger than the deviation."""

    value: Array
    rest: Array


def _in_groups(x: Array, view: ChannelView, groups: int | None) -> Array:
    """(samples, outer, groups, channels of a group, inner), for an array that lies as `view` says."""
    samples, outer, channels, inner = view.sizes
    return x.transpose(view.order).reshape(samples, outer, groups or channels, -1, inner)


def _by_channel(parameter: Array, cells: Array) -> Array:
    return parameter.reshape(1, 1, *cells.shape[2:4], 1)


def _group_mean(x: Array) -> Array:
    # With channels last, a group is a few cells of every row. Whole rows are read much faster.
    return _mean(x, (1, 3, 4)) if x.shape[3] == 1 or x.shape[4] > 1 else _mean(_mean(x, (1,)), (3,))


TYPICAL_PLACES = 0.173, 0.519, 0.853
"""How far along each axis the cells lie whose median is taken."""


@formula
def median_cell(a: Any, b: Any, c: Any) -> Any:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


def _typical(cells: Array) -> Array:
    """The median of three of each group's cells. Sums about that keep their digits, even beside an outlier."""
    picks = [[int(n * share) for n in cells.shape] for share in TYPICAL_PLACES]
    return median_cell(*[cells[:, i : i + 1, :, j : j + 1, k : k + 1] for _, i, _, j, k in picks])


@formula
def _moments(typical: Any, first: Any, second: Any) -> Any:
    return typical + first, maximum(second - first * first, 0)


@formula
def _rest(typical: Any, mean: Any, first: Any) -> Any:
    return typical - mean + first


@formula
def _shift(rest: Any, scale: Any, beta: Any) -> Any:
    return beta - rest * scale


@formula
def _moving_average(old: Any, new: Any, decay: Any, share: Any) -> Any:
    return decay * old + share * (new + 0 * new)  # An overflow is stored as NaN.


@formula
def _normalize(x: Any, mean: Any, scale: Any, shift: Any) -> Any:
    return (x - mean) * scale + shift


def channel_normalization_forward(
    view: ChannelView, groups: int | None, x: Array, gamma: Array, beta: Array, eps: float, running: Any, decay: Any
) -> tuple[Array, Any, Array]:
    """With `decay` None, x is normalized by the running statistics."""
    y, cells, wide = empty(x, x.shape, x.dtype, view.order), _in_groups(x, view, groups), accumulator(x.dtype)
    gamma, beta, *running = (None if each is None else _by_channel(each, cells) for each in (gamma, beta, *running))
    if decay is None:
        inverse = _inverse_deviation if is_half(running[1].dtype) else _inverse_root
        scale = multiply(inverse(running[1], eps, dtype=wide), gamma)
        _normalize(cells, running[0], scale, beta, out=_in_groups(y, view, groups))
        return y, None, None
    typical = _typical(cells)
    deviations = _centre(cells, typical, dtype=wide)
    first = _group_mean(deviations)
    mean, variance = _moments(typical, first, _group_mean(_square(deviations)), dtype=wide)
    if running[0] is not None:
        count = cells.shape[1] * cells.shape[4]
        _moving_average(running[0], mean, decay, 1 - decay, out=running[0])
        _moving_average(running[1], variance, decay, (1 - decay) * count / max(count - 1, 1), out=running[1])
    inv_std, rest = _inverse_deviation(variance, eps), _rest(typical, mean, first, dtype=wide)
    scale = multiply(inv_std, gamma)
    _normalize(cells, mean, scale, _shift(rest, scale, beta), out=_in_groups(y, view, groups))
    return y, _Mean(mean, rest), inv_std


@formula
def _along_deviation(g: Any, x: Any, mean: Any) -> Any:
    return g * (x - mean)


@formula
def _scale_gradient(along: Any, plain: Any, rest: Any, inv_std: Any) -> Any:
    return (along - rest * plain) * inv_std


@formula
def _line(plain: Any, along: Any, rest: Any, inv_std: Any, share: Any) -> Any:
    slope = -along * share * inv_std * inv_std
    return slope, -plain * share * inv_std - rest * slope


@formula
def _channel_gradient(g: Any, x: Any, mean: Any, scale: Any, slope: Any, offset: Any) -> Any:
    return g * scale + ((x - mean) * slope + offset)


def channel_normalization_backward(
    view: ChannelView, groups: int | None, x: Array, gamma: Array, gy: Array, mean: _Mean, inv_std: Array
) -> tuple[Array, ...]:
    gx, cells, g = empty(x, x.shape, x.dtype, view.order), _in_groups(x, view, groups), _in_groups(gy, view, groups)
    weight, plain = _by_channel(gamma, cells), _sum(g, (1, 4))
    along = _sum(_along_deviation(g, cells, mean.value, dtype=inv_std.dtype), (1, 4))
    along = _scale_gradient(along, plain, mean.rest, inv_std)
    of_groups = [_sum(multiply(each, weight), (3,)) for each in (plain, along)]
    line = _line(*of_groups, mean.rest, inv_std, inv_std.size / x.size)
    _channel_gradient(g, cells, mean.value, multiply(inv_std, weight), *line, out=_in_groups(gx, view, groups))
    return gx, *[reduce(each, "sum", (0,), dtype=gamma.dtype).reshape(gamma.shape) for each in (along, plain)]


@formula
def _exponential(x: Any, peak: Any) -> Any:
    return exp(x - peak)


@formula
def _reciprocal(x: Any) -> Any:
    return 1 / x


@formula
def _log_softmax(x: Any, peak: Any, log_total: Any) -> Any:
    return x - peak - log_total


_logarithm = formula(lambda x: log(x))


def softmax_forward(x: Array, axis: int, logarithm: bool) -> Array:
    peak = reduce(x, "max", (axis,), True)
    powers = _exponential(x, peak, dtype=accumulator(x.dtype))
    total = _sum(powers, (axis,))
    return (
        _log_softmax(x, peak, _logarithm(total)) if logarithm else multiply(powers, _reciprocal(total), dtype=x.dtype)
    )


@formula
def _softmax_gradient(y: Any, g: Any, total: Any) -> Any:
    return y * (g - total)


@formula
def _log_softmax_gradient(y: Any, g: Any, total: Any) -> Any:
    return g - exp(y) * total


def softmax_backward(y: Array, gy: Array, axis: int, logarithm: bool) -> Array:
    if logarithm:
        return _log_softmax_gradient(y, gy, _sum(gy, (axis,)))
    return _softmax_gradient(y, gy, _sum(multiply(y, gy, dtype=accumulator(y.dtype)), (axis,)))


class Classified(NamedTuple):
    """What a cross entropy's gradient needs. All broadcast to the scores."""

    scores: Array
    classes: Array
    labels: Array
    weight: Array
    peak: Array
    log_total: Array


@formula
def _label_weight(counts: Any, label: Any, classes: Any) -> Any:
    return where(counts, where((label >= 0) & (label < classes), 1, numpy.nan), 0)


@formula
def _at_label(x: Any, position: Any, label: Any) -> Any:
    return where(equal(position, label), x, 0)


@formula
def _cross_entropy(picked: Any, weight: Any, peak: Any, log_total: Any) -> Any:
    return where(not_equal(weight, 0), weight * (log_total - (picked - peak)), 0)


@formula
def _cross_entropy_gradient(x: Any, position: Any, label: Any, weight: Any, peak: Any, log_total: Any, g: Any) -> Any:
    return where(not_equal(weight, 0), weight * g * (exp(x - peak - log_total) - equal(position, label)), 0)


def cross_entropy_forward(x: Array, labels: Array, counts: Array) -> tuple[Array, Classified]:
    """Each line's loss. Like it, `labels` and whether each `counts` have an axis of length 1 for the classes."""
    recorder: Any = scope.fusing
    wide, classes = accumulator(x.dtype), empty(x, (x.shape[1], *[1] * (x.ndim - 2)), numpy.dtype("int32"))
    recorder.map(COPY, (recorder.positions(classes),), (classes,))
    peak = reduce(x, "max", (1,), True)
    log_total = _logarithm(_sum(_exponential(x, peak, dtype=wide), (1,)))
    weight = _label_weight(counts, labels, x.shape[1], dtype=wide)
    losses = _cross_entropy(_sum(_at_label(x, classes, labels), (1,)), weight, peak, log_total, dtype=wide)
    return losses, Classified(x, classes, labels, weight, peak, log_total)


def cross_entropy_backward(saved: Classified, g: Array) -> Array:
    return _cross_entropy_gradient(*saved, g)


class _DropoutFormula(Formula):
    threshold: int


class Dropout(NamedTuple):
    """It keeps the elements whose random words reach `threshold`, and multiplies them by `factor`."""

    seed: View
    counter: View
    threshold: int
    factor: float


def dropout_in(each: Map) -> Dropout | None:
    """What it does, if it is a dropout at a constant ratio that numbers its elements as it writes them."""
    if not isinstance(each.formula, _DropoutFormula) or each.operands[3].strides != each.writes[0].strides:
        return None
    seed, counter = (view._replace(shape=(), strides=()) for view in each.operands[1:3])
    return Dropout(seed, counter, each.formula.threshold, each.operands[4])


@functools.lru_cache(64)
def _dropout(threshold: int) -> Formula:
    is_kept = Primitive("is_kept", "", f"random_word({{0}}, {{1}}, {{2}}) >= {threshold}u", header="philox.cuh")

    def dropout(x: Any, seed: Any, counter: Any, position: Any, scale: Any) -> Any:
        return where(is_kept(seed, counter, position), x * scale, 0)

    plain = formula(dropout)
    marked = _DropoutFormula(plain.name, plain.operands, plain.results)
    marked.threshold = threshold
    return marked


_reaches = Primitive(
    "reaches", "", "random_word({0}, {1}, {2}) >= (unsigned({3}) << 16 | unsigned({4}))", header="philox.cuh"
)


@formula
def _changing_dropout(x: Any, seed: Any, counter: Any, position: Any, scale: Any, high: Any, low: Any) -> Any:
    """The threshold comes in halves, since a number that changes may reach a kernel as a float32."""
    return where(_reaches(seed, counter, position, high, low), x * scale, 0)


def dropout(x: Array, y: Array, key: Array, ratio: float) -> None:
    """The two are dense, in one layout. The mask is the tuned kernel's."""
    recorder: Any = scope.fusing
    operands, threshold = (x, key[0, ...], key[1, ...], recorder.positions(y), 1 / (1 - ratio)), ratio * 2**32 // 1
    if hasattr(ratio, "stands_for_a_number"):
        recorder.map(_changing_dropout, (*operands, threshold // 2**16, threshold % 2**16), (y,))
    else:
        recorder.map(_dropout(int(threshold)), operands, (y,))
