"""Softmax and log-softmax along any axis."""

import functools

import numpy

from dynchain.backends._layout import empty
from dynchain.backends.cuda._softmax import repair_softmax
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._tensors import (
    CACHED_PLANS,
    around_axis,
    memory_order,
    one_and_zero,
    prepared,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.utils._dtypes import Array, Shape


@functools.lru_cache(CACHED_PLANS)
def _plan(shape: Shape, dtype: numpy.dtype, order: Shape | None, axis: int, log: bool) -> tuple[int, ...]:
    outer, classes, inner = around_axis(shape, order, axis)
    algorithm = libcudnn.CUDNN_SOFTMAX_LOG if log else libcudnn.CUDNN_SOFTMAX_ACCURATE
    mode = libcudnn.CUDNN_SOFTMAX_MODE_INSTANCE if inner == 1 else libcudnn.CUDNN_SOFTMAX_MODE_CHANNEL
    return algorithm, mode, tensor_descriptor((outer, classes, inner, 1), dtype), *one_and_zero(dtype)


def softmax_declines(x: Array, axis: int = 1) -> str | None:
    """Why cuDNN cannot take the softmax of x, or None."""
    return tensor_declines(x.dtype, x.shape) if x.shape else "x has no axis"


def softmax_forward(x: Array, axis: int, log: bool) -> Array:
    """The softmax of x along `axis`, or its logarithm, in the layout of x."""
    order = memory_order(x)
    algorithm, mode, tensor, one, zero = _plan(x.shape, x.dtype, order, axis, log)
    x, y = prepared(x, order), empty(x, x.shape, x.dtype, order)
    libcudnn.softmaxForward(get_handle(), algorithm, mode, one, tensor, x.data.ptr, zero, tensor, y.data.ptr)
    repair_softmax(x, y, order, axis, log)
    return y


def softmax_backward(y: Array, gy: Array, axis: int, log: bool) -> Array:
    """The gradient of x, given the result y of `softmax_forward`, in the layout of y."""
    order = memory_order(y)
    algorithm, mode, tensor, one, zero = _plan(y.shape, y.dtype, order, axis, log)
    y, gy, gx = prepared(y, order), prepared(gy, order), empty(y, y.shape, y.dtype, order)
    libcudnn.softmaxBackward(
        get_handle(), algorithm, mode, one, tensor, y.data.ptr, tensor, gy.data.ptr, zero, tensor, gx.data.ptr
    )
    return gx
