"""Batch and group normalization on NumPy. Statistics are float64 arrays (samples, channels)."""

import numpy

from dynchain.backends.buffers import call_ufunc
from dynchain.backends.ir.scalar import numpy_inverse_deviation as inverse_deviation
from dynchain.backends.layout import inverse
from dynchain.backends.specs.channels import ChannelAxis, channel_view
from dynchain.utils._dtypes import Array, accumulator, is_half

# NumPy adds along an outer axis one by one, which drifts; so only this many rows are added in single precision.
_ROWS_TO_A_SUM = 256
# Below this length, NumPy's cost for each run of the innermost axis outweighs the arithmetic.
_LONG_RUN = 64


class _Cells:
    """Arrays like x, arranged so that NumPy's inner loops are long."""

    def __init__(self, x: Array, channel_axis: ChannelAxis, groups: int | None = None) -> None:
        self._order, _, sizes = channel_view(x, channel_axis, groups is not None)
        self._shape, self._dtype, self.wide = x.shape, x.dtype, accumulator(x.dtype)
        self._samples, self._outer, self._channels, self._inner = sizes
        self._group = 1 if groups is None else self._channels // groups
        self.shares_statistics = self._group > 1
        self.count = self._outer * self._inner * self._group
        self._by_planes = self._inner >= _LONG_RUN or self._outer == 1
        self._sizes = sizes if self._by_planes else (self._samples, self._outer, -1)

    def arrange(self, array: Array) -> Array:
        return numpy.ascontiguousarray(array.transpose(self._order), self.wide).reshape(self._sizes)

    def restore(self, cells: Array) -> Array:
        array = cells.astype(self._dtype, copy=False).reshape([self._shape[axis] for axis in self._order])
        return array.transpose(undo) if (undo := inverse(self._order)) else array

    def spread(self, values: Array) -> Array:
        """Values (samples, channels), ready to broadcast against the cells."""
        values = values.astype(self.wide, copy=False)
        if self._by_planes:
            return values[:, None, :, None]
        return (values if self._inner == 1 else values.repeat(self._inner, 1))[:, None]

    def sums(self, a: Array, b: Array = None) -> Array:
        """The sum of `a`, or of `a * b`, for each sample and channel."""
        if self._by_planes:
            return numpy.vecdot(a, numpy.ones(self._inner, self.wide) if b is None else b).sum(1, float)
        whole = self._outer - self._outer % _ROWS_TO_A_SUM
        factors = (a,) if b is None else (a, b)
        columns = _sum_rows(*[factor[:, whole:] for factor in factors])
        if whole:
            blocks = [factor[:, :whole].reshape(self._samples, -1, _ROWS_TO_A_SUM, a.shape[2]) for factor in factors]
            columns = _sum_rows(*blocks).sum(1, float) + columns
        return columns.reshape(self._samples, self._channels, self._inner).sum(2, float)

    def means(self, sums: Array) -> Array:
        """From the channels' sums, the mean of each one's group."""
        if self.shares_statistics:
            sums = sums.reshape(self._samples, -1, self._group).sum(2).repeat(self._group, 1)
        return sums / self.count

    def centre(self, cells: Array, mean: Array) -> tuple[Array, Array]:
        """A new array of the cells less the rounded mean, and what the rounding left over."""
        rounded = mean.astype(self.wide)
        return call_ufunc(numpy.subtract, cells, self.spread(rounded)), mean - rounded


def _sum_rows(a: Array, b: Array = None) -> Array:
    return numpy.ones(a.shape[-2], a.dtype) @ a if b is None else numpy.einsum("...ij,...ij->...j", a, b)


def _row(parameter: Array) -> Array:
    return parameter.astype(float).reshape(1, -1)


def _affine(cells: _Cells, centred: Array, rest: Array, inv_std: Array, gamma: Array, beta: Array) -> Array:
    scale = _row(gamma) * inv_std
    centred *= cells.spread(scale)
    centred += cells.spread(_row(beta) - rest * scale)
    return cells.restore(centred)


def _forward(cells: _Cells, x: Array, gamma: Array, beta: Array, eps: float) -> tuple[Array, Array, Array, Array]:
    x = cells.arrange(x)
    estimate = cells.means(cells.sums(x)).astype(cells.wide)
    centred = call_ufunc(numpy.subtract, x, cells.spread(estimate))
    rest = cells.means(cells.sums(centred))
    var = numpy.maximum(cells.means(cells.sums(centred, centred)) - rest * rest, 0)
    inv_std = inverse_deviation(var + eps)
    return _affine(cells, centred, rest, inv_std, gamma, beta), estimate + rest, inv_std, var


def _backward(
    cells: _Cells, x: Array, gamma: Array, gy: Array, mean: Array, inv_std: Array, fixed: bool = False
) -> tuple[Array, Array, Array]:
    gy = cells.arrange(gy)
    gx, rest = cells.centre(cells.arrange(x), mean)
    gbeta = cells.sums(gy)
    ggamma = (cells.sums(gy, gx) - rest * gbeta) * inv_std
    weight = _row(gamma)
    if fixed:
        numpy.multiply(gy, cells.spread(weight * inv_std), out=gx)
    else:
        # Channels with statistics of their own have gamma as a common factor, which saves a temporary.
        inside, outside = (weight, inv_std) if cells.shares_statistics else (1, weight * inv_std)
        slope = cells.means(inside * ggamma) * inv_std
        gx *= cells.spread(-slope)
        gx += cells.spread(rest * slope - cells.means(inside * gbeta))
        gx += gy * cells.spread(weight) if cells.shares_statistics else gy
        gx *= cells.spread(outside)
    ggamma, gbeta = (sums.sum(0).astype(gamma.dtype).reshape(gamma.shape) for sums in (ggamma, gbeta))
    return cells.restore(gx), ggamma, gbeta


def batch_normalization_forward_training(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    eps: float,
    decay: float,
    channel_axis: ChannelAxis = 1,
) -> tuple[Array, Array, Array]:
    """y, the mean and 1 / sqrt(variance + eps). The running statistics, if given, are updated in place."""
    cells = _Cells(x, channel_axis)
    y, mean, inv_std, var = _forward(cells, x, gamma, beta, eps)
    if running_mean is not None:
        unbiased = var * (cells.count / max(cells.count - 1, 1)) + 0 * inv_std  # NaN if the squares have overflowed.
        for running, new in ((running_mean, mean), (running_var, unbiased)):
            running[...] = (decay * _row(running) + (1 - decay) * new).reshape(running.shape)
    return y, mean, inv_std


def batch_normalization_backward(
    x: Array, gamma: Array, gy: Array, mean: Array, inv_std: Array, eps: float, channel_axis: ChannelAxis = 1
) -> tuple[Array, Array, Array]:
    """The gradients of x, gamma and beta."""
    return _backward(_Cells(x, channel_axis), x, gamma, gy, mean, inv_std)


def _given_inverse_deviation(var: Array, eps: float) -> Array:
    return inverse_deviation(_row(var) + eps) if is_half(var.dtype) else 1 / numpy.sqrt(_row(var) + eps)


def batch_normalization_forward_inference(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, eps: float, channel_axis: ChannelAxis = 1
) -> Array:
    cells = _Cells(x, channel_axis)
    return _affine(cells, *cells.centre(cells.arrange(x), _row(mean)), _given_inverse_deviation(var, eps), gamma, beta)


def batch_normalization_backward_inference(
    x: Array, gamma: Array, gy: Array, mean: Array, var: Array, eps: float, channel_axis: ChannelAxis = 1
) -> tuple[Array, Array, Array]:
    """The gradients of x, gamma and beta under fixed statistics."""
    return _backward(_Cells(x, channel_axis), x, gamma, gy, _row(mean), _given_inverse_deviation(var, eps), True)


def group_normalization_forward(
    x: Array, gamma: Array, beta: Array, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """y, the mean and 1 / sqrt(variance + eps)."""
    return _forward(_Cells(x, 1, groups), x, gamma, beta, eps)[:3]


def group_normalization_backward(
    x: Array, gamma: Array, gy: Array, mean: Array, inv_std: Array, groups: int
) -> tuple[Array, Array, Array]:
    """The gradients of x, gamma and beta."""
    return _backward(_Cells(x, 1, groups), x, gamma, gy, mean, inv_std)
