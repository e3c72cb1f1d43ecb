"""Memory layout. Shapes are always NCHW; channels-last lives in an array's strides."""

import functools
from typing import Any

import numpy

from dynchain.backends.buffers import host_empty
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.ir.views import View, new_view
from dynchain.utils._dtypes import Array, Shape

HEADS_INSIDE = 0, 2, 1, 3
"""The axis order of attention's results. Merging the heads afterwards is then a reshape and no copy."""


def array_module(array: Array) -> Any:
    """`numpy` or `cupy`, whichever owns `array`."""
    return runtime.xp if on_gpu(array) else numpy


@functools.cache
def channels_last(ndim: int) -> Shape:
    """The axis order of a channels-last array."""
    return (0, *range(2, ndim), 1)


def axis_order(array: Array) -> Shape | None:
    """The axes from slowest to fastest in memory, or None if the array has gaps, overlaps or reversed axes."""
    return dense_order(array.shape, array.strides, array.dtype.itemsize)


@functools.lru_cache(4096)
def dense_order(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    """`axis_order` of a description. Where axes of length 1 leave a choice: C order, then channels-last."""
    ndim = len(shape)
    by_stride = tuple(sorted(range(ndim), key=lambda axis: -strides[axis]))
    for order in (tuple(range(ndim)), channels_last(ndim) if ndim > 2 else by_stride, by_stride):
        if 0 in shape or lies_in(order, shape, strides, itemsize):
            return order
    return None


@functools.lru_cache(4096)
def dense_strides(shape: Shape, order: Shape, itemsize: int = 1) -> Shape:
    """The strides of a dense array whose axes lie in memory in `order`."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def dense_view(shape: Shape, dtype: numpy.dtype, order: Shape | None = None) -> View:
    """The whole of a new temporary in a program, by default in C order."""
    return new_view(shape, dense_strides(shape, order or tuple(range(len(shape)))), dtype)


def is_channels_last(array: Array) -> bool:
    """Whether `array` is dense with axis 1 fastest, and not also C-contiguous."""
    return array.ndim > 2 and axis_order(array) == channels_last(array.ndim)


def image_order(array: Array) -> Shape | None:
    """Channels-last if `array` is so, or else C order, which is written None."""
    return _image_order(array.shape, array.strides, array.itemsize)


@functools.lru_cache(4096)
def _image_order(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    order = dense_order(shape, strides, itemsize)
    return order if len(shape) > 2 and order == channels_last(len(shape)) else None


@functools.cache
def inverse(order: Shape) -> Shape:
    """The permutation that undoes `order`; () if `order` changes nothing."""
    return () if order == tuple(sorted(order)) else tuple(order.index(axis) for axis in range(len(order)))


def empty(like: Array, shape: Shape, dtype: Any, order: Shape | None = None) -> Array:
    """An uninitialised dense array on the device of `like`, with its axes in `order` (C order by default)."""
    if not isinstance(like, runtime.host_types):
        if order is None or 0 in shape:
            return runtime.empty(shape, dtype)
        return runtime.empty(shape, dtype, None, _byte_strides(tuple(shape), order, dtype))
    if order is None or not (undo := inverse(order)):
        return host_empty(shape, dtype)
    return host_empty(tuple([shape[axis] for axis in order]), dtype).transpose(undo)


@functools.lru_cache(4096)
def _byte_strides(shape: Shape, order: Shape, dtype: Any) -> Shape:
    return dense_strides(shape, order, numpy.dtype(dtype).itemsize)


@functools.lru_cache(4096)
def lies_in(order: Shape, shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether an array of this description is dense with its axes in `order`."""
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape, order, itemsize)))


def empty_like(array: Array, dtype: Any = None) -> Array:
    """An uninitialised array of the same shape, and the same layout if that is dense."""
    return empty(array, array.shape, dtype or array.dtype, None if array.flags.c_contiguous else axis_order(array))
