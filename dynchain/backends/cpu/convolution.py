"""Convolution on NumPy arrays."""

import functools
import math

import numpy
from numpy.lib.stride_tricks import as_strided

from dynchain.backends.buffers import host_empty, touch_blas_buffers
from dynchain.backends.layout import channels_last, dense_strides, empty
from dynchain.backends.specs.columns import ColumnConvolution, converted, is_pointwise
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

# Columns of this many elements are still in the cache when they are multiplied.
_CACHED = 1 << 19
# A sample with this many windows, and no fewer than there are filters, fills a matrix product by itself.
_WINDOWS_TO_A_PRODUCT = 64


@functools.lru_cache(1024)
def _frame(leading: Shape, window: Window) -> tuple[Shape, tuple]:
    """The shape of an image that holds x and every window, and where x lies in it."""
    shape, inside = list(leading), [slice(None)] * 2
    for size, out, ksize, stride, pad, dilate in zip(*window):
        lead = max(pad, 0)
        shape.append(lead + max(size, (out - 1) * stride + (ksize - 1) * dilate + 1 - pad))
        inside.append(slice(lead, lead + size))
    return tuple(shape), tuple(inside)


def _zeros_for(columns: Array, shape: Shape, dtype: numpy.dtype) -> Array:
    """An image laid out so that long runs of it are runs of `columns` too."""
    image = empty(columns, shape, dtype, channels_last(len(shape)) if _has_channels_last(columns) else None)
    image.fill(0)
    return image


def _has_channels_last(columns: Array) -> bool:
    return columns.shape[2] > 1 and columns.strides[2] == columns.itemsize


def _windows(framed: Array, shape: Shape, window: Window) -> Array:
    """A view of the image as columns of `shape`."""
    if min(window.pad, default=0) < 0:
        framed = framed[(..., *[slice(max(-pad, 0), None) for pad in window.pad])]
    return as_strided(framed, shape, _window_strides(framed.strides, shape[2], window))


@functools.lru_cache(1024)
def _window_strides(strides: Shape, channels: int, window: Window) -> Shape:
    taps, cells = ([step * n for step, n in zip(strides[2:], by)] for by in (window.dilate, window.stride))
    return strides[0], strides[1] * channels, strides[1], *taps, *cells


def _keeps_rows(window: Window) -> bool:
    """Whether the windows are as many, and as far apart, as the cells along every axis but the first."""
    return window.ndim > 1 and set(window.stride) == {1} and window.in_size[1:] == window.out_size[1:]


def _shifted_planes(x: Array, columns: Array, window: Window) -> None:
    """im2col by copying whole planes, shifted. What then wraps around a row's end should have been padding."""
    lead, length, start, steps, wrapped = _plane_shifts(window)
    flat = host_empty((*columns.shape[:3], length), accumulator(columns.dtype))
    flat.fill(0)
    flat[..., lead : lead + math.prod(window.in_size)] = x.reshape(*columns.shape[:3], -1)
    strides = (*flat.strides[:3], *[step * flat.itemsize for step in steps])
    columns[...] = numpy.ndarray(columns.shape, flat.dtype, flat, start * flat.itemsize, strides)
    for cells in wrapped:
        columns[cells] = 0


@functools.lru_cache(1024)
def _plane_shifts(window: Window) -> tuple[int, int, int, Shape, list[tuple]]:
    """Where a plane begins in its frame; the frame's length; the columns' start and steps in it; what wraps around."""
    ndim = window.ndim
    cells = dense_strides(window.in_size, tuple(range(ndim)))
    taps = [step * dilate for step, dilate in zip(cells, window.dilate)]
    before = sum(step * pad for step, pad in zip(cells, window.pad))
    reach = sum(step * (ksize - 1) for step, ksize in zip(taps, window.ksize)) + math.prod(window.out_size) - before
    wrapped = []
    for axis in range(1, ndim):
        for tap in range(window.ksize[axis]):
            if shift := tap * window.dilate[axis] - window.pad[axis]:
                index: list[int | slice] = [slice(None)] * (2 * ndim)
                index[axis], index[ndim + axis] = tap, slice(-shift) if shift < 0 else slice(-shift, None)
                wrapped.append((..., *index))
    lead = max(before, 0)
    return lead, lead + max(reach, math.prod(window.in_size)), lead - before, (*taps, *cells), wrapped


def _by_sample(image: Array, groups: int) -> Array:
    """(batch, groups, channels of a group, cells). Of a C-contiguous image, or a band of its rows, this is a view."""
    return image.reshape(len(image), groups, image.shape[1] // groups, -1)


class NumPyConvolution(ColumnConvolution):
    def im2col(self, x: Array, columns: Array, window: Window) -> None:
        if _keeps_rows(window) and columns.size and columns.strides[-1] == columns.itemsize:
            return _shifted_planes(x, columns, window)
        shape, inside = _frame(x.shape[:2], window)
        framed = x
        # as_strided cannot describe bfloat16, so half precision is widened here.
        dtype = accumulator(columns.dtype)
        if shape != x.shape or x.dtype != dtype or _has_channels_last(columns) != (x.strides[1] == x.itemsize):
            framed = _zeros_for(columns, shape, dtype)
            framed[inside] = x
        columns[...] = _windows(framed, columns.shape, window)

    def col2im(self, columns: Array, x: Array, window: Window) -> None:
        shape, inside = _frame(x.shape[:2], window)
        framed = _zeros_for(columns, shape, accumulator(columns.dtype))
        windows = _windows(framed, columns.shape, window)
        for tap in numpy.ndindex(window.ksize):
            cells = windows[:, :, :, *tap]
            cells += columns[:, :, :, *tap]
        x[...] = framed[inside]

    def column_budget(self, W_size: int) -> int:
        # Every piece reads all of W, which must stay a small part of its work.
        return max(_CACHED, 4 * W_size)

    def product_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return accumulator(dtype)

    def prefers_channels_last(self, image: Array, channels: int, window: Window) -> bool:
        # NumPy copies one run at a time, so longer runs win; a window of one cell cannot repay a transposition.
        if image.strides[1] == image.itemsize:
            return channels >= 4
        return max(window.ksize, default=1) > 1 and channels >= max(window.out_size[-1], 4)

    def _goes_by_sample(self, x: Array, W_shape: Shape, spec: ConvolutionSpec) -> bool:
        """Whether to make one product for each sample, which reads and writes images with no transposition."""
        window = spec.window
        fits = x.flags.c_contiguous and x.dtype == accumulator(x.dtype) and x.size > 0 and 0 not in W_shape
        is_large = math.prod(window.out_size) >= max(_WINDOWS_TO_A_PRODUCT, W_shape[0] // spec.groups)
        return fits and is_large and (_keeps_rows(window) or not self.prefers_channels_last(x, W_shape[1], window))

    def _sample_columns(self, x: Array, window: Window, groups: int) -> Array:
        """(batch, groups, a column's length, windows)."""
        if is_pointwise(window):
            return _by_sample(x, groups)
        columns = host_empty((len(x), groups, x.shape[1] // groups, *window.ksize, *window.out_size), x.dtype)
        self.im2col(x, columns, window)
        return columns.reshape(len(x), groups, -1, math.prod(window.out_size))

    def convolution_forward(self, x: Array, W: Array, spec: ConvolutionSpec) -> Array:
        if not self._goes_by_sample(x, W.shape, spec):
            return super().convolution_forward(x, W, spec)
        groups, y = spec.groups, host_empty((len(x), len(W), *spec.window.out_size), x.dtype)
        filters = converted(W, x.dtype).reshape(groups, len(W) // groups, -1)
        touch_blas_buffers()
        for piece in self._pieces(len(x), W.shape, spec):
            columns = self._sample_columns(x[piece.x], piece.window, groups)
            numpy.matmul(filters, columns, out=_by_sample(y[piece.y], groups))
        return y

    def convolution_backward_filter(self, x: Array, gy: Array, spec: ConvolutionSpec, W_dtype: numpy.dtype) -> Array:
        groups, shape = spec.groups, (gy.shape[1], x.shape[1] // spec.groups, *spec.window.ksize)
        if not (gy.flags.c_contiguous and self._goes_by_sample(x, shape, spec)):
            return super().convolution_backward_filter(x, gy, spec, W_dtype)
        total = numpy.zeros((groups, math.prod(shape[1:]), shape[0] // groups), x.dtype)
        for piece in self._pieces(len(x), shape, spec):
            columns = self._sample_columns(x[piece.x], piece.window, groups)
            # BLAS is quicker when the transposed operand is the smaller one.
            products = columns @ _by_sample(gy[piece.y], groups).swapaxes(2, 3)
            total += products.sum(0) if len(products) > 1 else products[0]
        return total.swapaxes(1, 2).astype(W_dtype, "C").reshape(shape)
