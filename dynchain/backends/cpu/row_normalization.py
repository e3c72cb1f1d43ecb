"""Layer and RMS normalization over the last axis on NumPy, a block of rows at a time so that it stays in the cache."""

from collections.abc import Iterator

import numpy

from dynchain.backends.buffers import host_empty
from dynchain.backends.ir.scalar import numpy_inverse_deviation as inverse_deviation
from dynchain.utils._dtypes import Array, accumulator

_BLOCK = 1 << 15
_MAX_ROWS = 1024  # NumPy adds rows one by one, which drifts in single precision.


def _as_rows(array: Array) -> Array:
    return numpy.ascontiguousarray(array, accumulator(array.dtype)).reshape(-1, array.shape[-1])


def _blocks(rows: Array) -> Iterator[slice]:
    step = min(max(_BLOCK // rows.shape[1], 1), _MAX_ROWS)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _means(a: Array, b: Array) -> Array:
    return numpy.vecdot(a, b)[:, None] / a.shape[1]


def row_normalization_forward(x: Array, gamma: Array, beta: Array, eps: float, centred: bool) -> tuple[Array, Array]:
    """y, and the statistics for backward: each row's mean less its first cell, its inverse scale, and that cell."""
    rows = _as_rows(x)
    gamma, beta = (None if parameter is None else _as_rows(parameter) for parameter in (gamma, beta))
    y, statistics = host_empty(rows.shape, rows.dtype), numpy.empty((3, len(rows), 1), rows.dtype)
    ones = numpy.ones(rows.shape[1], rows.dtype)
    for block in _blocks(rows):
        cells, out = rows[block], y[block]
        if centred:
            statistics[2, block] = first = cells[:, :1]
            cells = numpy.subtract(cells, first, out=out)
            statistics[0, block] = mean = _means(cells, ones)
            cells -= mean
        statistics[1, block] = inv_std = inverse_deviation(_means(cells, cells) + eps)
        numpy.multiply(cells, inv_std, out=out)
        if gamma is not None:
            out *= gamma
        if beta is not None:
            out += beta
    return y.astype(x.dtype, copy=False).reshape(x.shape), statistics


def row_normalization_backward(
    x: Array, gamma: Array, gy: Array, statistics: Array, centred: bool, parameter_dtype: numpy.dtype | None
) -> tuple[Array, Array, Array]:
    """The gradients of x and, if `parameter_dtype` is given, of gamma and (if `centred`) beta."""
    rows, gy = _as_rows(x), _as_rows(gy)
    gamma = None if gamma is None else _as_rows(gamma)
    gx = host_empty(rows.shape, rows.dtype)
    sums, ones = numpy.zeros((2, rows.shape[1])), numpy.ones(rows.shape[1], rows.dtype)
    for block in _blocks(rows):
        cells, g, out, inv_std = rows[block], gy[block], gx[block], statistics[1, block]
        if centred:
            cells = numpy.subtract(cells, statistics[2, block], out=out)
            cells -= statistics[0, block]
        normalized = numpy.multiply(cells, inv_std, out=out)
        if parameter_dtype is not None:
            sums[0] += numpy.einsum("ij,ij->j", g, normalized)
            sums[1] += numpy.einsum("ij->j", g)
        g = g if gamma is None else g * gamma
        out *= -_means(g, normalized)
        out += g
        if centred:
            out -= _means(g, ones)
        out *= inv_std
    gx = gx.astype(x.dtype, copy=False).reshape(x.shape)
    if parameter_dtype is None:
        return gx, None, None
    return gx, sums[0].astype(parameter_dtype), sums[1].astype(parameter_dtype) if centred else None
