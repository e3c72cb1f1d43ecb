"""Elementwise activations."""

import functools

import numpy

from dynchain.backends._layout import dense_order, empty
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import calls
from dynchain.backends.cudnn._tensors import (
    CACHED_PLANS,
    Descriptor,
    memory_order,
    one_and_zero,
    prepared,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.utils._dtypes import Array, Shape

_MODES = {
    "relu": libcudnn.CUDNN_ACTIVATION_RELU,
    "sigmoid": libcudnn.CUDNN_ACTIVATION_SIGMOID,
    "tanh": libcudnn.CUDNN_ACTIVATION_TANH,
    "clipped_relu": libcudnn.CUDNN_ACTIVATION_CLIPPED_RELU,
}


@functools.lru_cache(CACHED_PLANS)
def _plan(size: int, dtype: numpy.dtype, mode: str, coef: float) -> tuple[int, ...]:
    activation = Descriptor("Activation")
    calls.SetActivationDescriptor(activation, _MODES[mode], libcudnn.CUDNN_PROPAGATE_NAN, coef)
    return activation, tensor_descriptor((1, 1, 1, size), dtype), *one_and_zero(dtype)


def activation_declines(x: Array) -> str | None:
    """Why cuDNN cannot apply an activation to x, or None."""
    return _declines(x.shape, x.strides, x.dtype)


@functools.lru_cache(CACHED_PLANS)
def _declines(shape: Shape, strides: Shape, dtype: numpy.dtype) -> str | None:
    return "x is not dense" if dense_order(shape, strides, dtype.itemsize) is None else tensor_declines(dtype, shape)


def activation_forward(x: Array, mode: str, coef: float = 0.0) -> Array:
    """'relu', 'sigmoid', 'tanh', or 'clipped_relu' with the ceiling `coef`, in the layout of x."""
    order = memory_order(x)
    activation, tensor, one, zero = _plan(x.size, x.dtype, mode, coef)
    x, y = prepared(x, order), empty(x, x.shape, x.dtype, order)
    libcudnn.activationForward(get_handle(), activation, one, tensor, x.data.ptr, zero, tensor, y.data.ptr)
    return y


def activation_backward(x: Array | None, y: Array, gy: Array, mode: str, coef: float = 0.0) -> Array:
    """The gradient of x, in the layout of y. y tells all that is needed, so x may be None."""
    order = memory_order(y)
    if mode == "clipped_relu":  # cuDNN passes the gradient at the ceiling itself.
        coef = float(numpy.nextafter(y.dtype.type(coef), y.dtype.type(0)))
    activation, tensor, one, zero = _plan(y.size, y.dtype, mode, coef)
    y, gy, gx = prepared(y, order), prepared(gy, order), empty(y, y.shape, y.dtype, order)
    source = y if x is None else prepared(x, order)
    libcudnn.activationBackward(
        get_handle(), activation, one, tensor, y.data.ptr, tensor, gy.data.ptr, tensor, source.data.ptr,
        zero, tensor, gx.data.ptr,
    )  # fmt: skip
    return gx
