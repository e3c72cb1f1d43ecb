"""Convolution on NumPy arrays."""

import numpy
from numpy.lib.stride_tricks import as_strided

from dynchain.backends._columns import ColumnConvolution, grouped
from dynchain.backends._layout import channels_last, empty
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

# Columns of this many elements are still in the cache when they are multiplied.
_CACHED = 1 << 19


def _frame(x: Array, window: Window) -> tuple[Shape, tuple]:
    """The shape of an image that holds x and every window, and where x lies in it."""
    shape, inside = list(x.shape[:2]), [slice(None)] * 2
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
    first = grouped(framed[(..., *[slice(max(-pad, 0), None) for pad in window.pad])], shape[1])
    steps = first.strides[3:]
    taps, cells = ([step * n for step, n in zip(steps, by)] for by in (window.dilate, window.stride))
    return as_strided(first, shape, (*first.strides[:3], *taps, *cells))


class NumPyConvolution(ColumnConvolution):
    def im2col(self, x: Array, columns: Array, window: Window) -> None:
        shape, inside = _frame(x, window)
        framed = x
        # as_strided cannot describe bfloat16, so half precision is widened here.
        dtype = accumulator(columns.dtype)
        if shape != x.shape or x.dtype != dtype or _has_channels_last(columns) != (x.strides[1] == x.itemsize):
            framed = _zeros_for(columns, shape, dtype)
            framed[inside] = x
        columns[...] = _windows(framed, columns.shape, window)

    def col2im(self, columns: Array, x: Array, window: Window) -> None:
        shape, inside = _frame(x, window)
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
