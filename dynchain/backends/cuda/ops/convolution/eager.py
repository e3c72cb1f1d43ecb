"""Whole 1x1 and depthwise layers for eager steps under `autocast`, planned once for each shape.

x is channels-last and aligned, in half precision. W is contiguous, in float32. `forward` gives y, and what `backward`
needs; that takes a gy laid out like y, and lists the gradients of x (0) and W (1) that are `wanted`.
"""

import functools
import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen import reduction
from dynchain.backends.cuda.codegen.elementwise import evaluate_at
from dynchain.backends.cuda.ops.convolution import depthwise
from dynchain.backends.cuda.ops.convolution.general import has_direct_kernels
from dynchain.backends.cuda.ops.join import copies
from dynchain.backends.cuda.ops.products import Products
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import HOST_BOUND_BYTES
from dynchain.backends.cuda.runtime.memo import QuickKey
from dynchain.backends.layout import channels_last, dense_strides, lies_in
from dynchain.backends.specs.columns import is_pointwise
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._checks import Described
from dynchain.utils._dtypes import Array, Shape, float32


class Layer:
    refusal: str
    """Why cuDNN is passed over where there is a choice."""

    def __init__(self, x_shape: Shape, y_shape: Shape, W_shape: Shape, dtype: numpy.dtype) -> None:
        self._order, self._W_shape = channels_last(len(x_shape)), W_shape
        self._like_x = x_shape, dtype, None, dense_strides(x_shape, self._order, dtype.itemsize)
        self._like_y = y_shape, dtype, None, dense_strides(y_shape, self._order, dtype.itemsize)

    def like_y(self, gy: Array) -> Array:
        if gy.strides != self._like_y[3]:
            gy = array_ops.dense(gy, self._order)
        return array_ops.rearranged(gy, gy.dtype, self._order) if runtime.pointer(gy) % 16 else gy


class _Pointwise(Layer):
    """A linear layer on each pixel's channels."""

    refusal = "calling cuDNN takes longer than this 1x1 convolution"

    def __init__(self, x_shape: Shape, y_shape: Shape, W_shape: Shape, dtype: numpy.dtype, b_dtype: Any) -> None:
        super().__init__(x_shape, y_shape, W_shape, dtype)
        outputs, size = W_shape[:2]
        self._products = Products(math.prod(x_shape) // size, size, outputs, dtype, (dtype, float32, b_dtype))

    def forward(self, x: Array, W: Array, b: Array) -> tuple[Array, Any]:
        y, pointer, b = runtime.empty(*self._like_y), runtime.pointer, None if b is None else array_ops.dense(b)
        return y, self._products.forward(pointer(x), pointer(W), 0 if b is None else pointer(b), pointer(y))

    def backward(self, x: Array, saved: Any, gy: Array, wanted: Shape) -> list[Array]:
        pointer, gradients = runtime.pointer, []
        if 0 in wanted:
            gradients.append(gx := runtime.empty(*self._like_x))
            self._products.of_x.run(pointer(gy), saved[1], pointer(gx))
        if 1 in wanted:
            gradients.append(gW := runtime.empty(self._W_shape, float32))
            self._products.of_W.run(pointer(gy), pointer(x), pointer(gW))
        return gradients


class _Depthwise(Layer):
    """One launch rounds the filters and puts their channels last, both as they are and mirrored for backward."""

    refusal = depthwise.REFUSAL

    def __init__(self, x_shape: Shape, y_shape: Shape, W_shape: Shape, dtype: numpy.dtype, window: Any) -> None:
        super().__init__(x_shape, y_shape, W_shape, dtype)
        channels, taps = shape = W_shape[0], math.prod(window.ksize)
        rounded = shape, (2, 2 * channels), dtype
        self._filters = QuickKey(((shape, (4 * taps, 4), float32), (shape, (4 * taps, -4), float32), rounded, rounded))
        self._last_tap, self._bytes = 4 * (taps - 1), -(-channels * taps // 8) * 16
        layouts = self._like_x[::3], self._like_y[::3]
        self._of_y, self._of_x, self._of_W = (
            depthwise.aligned_plan(makes, window, layouts[::step], dtype) for makes, step in zip("yxW", (1, -1, 1))
        )

    def forward(self, x: Array, W: Array, b: Array) -> tuple[Array, Any]:
        y, memory, pointer = runtime.empty(*self._like_y), runtime.allocate(2 * self._bytes), runtime.pointer
        source, filters = pointer(W), memory.ptr
        evaluate_at(copies(2), self._filters, (source, source + self._last_tap, filters, filters + self._bytes))
        self._of_y.launch(pointer(x), filters, pointer(y))
        if b is not None:
            array_ops.add_bias(y, b)
        return y, memory

    def backward(self, x: Array, memory: Any, gy: Array, wanted: Shape) -> list[Array]:
        pointer, gradients = runtime.pointer, []
        if 0 in wanted:
            gradients.append(gx := runtime.empty(*self._like_x))
            self._of_x.launch(pointer(gy), memory.ptr + self._bytes, pointer(gx))
        if 1 in wanted:
            count = self._of_W.grid[1]
            gW = runtime.empty((count, *self._W_shape) if count > 1 else self._W_shape, float32)
            self._of_W.launch(pointer(x), pointer(gy), pointer(gW))
            gradients.append(reduction.reduce(gW, "sum", (0,), float32, 1) if count > 1 else gW)
        return gradients


@functools.lru_cache(2048)
def layer_for(
    spec: ConvolutionSpec, x: Described, strides: Shape, W_shape: Shape, b_dtype: Any, device: int
) -> _Pointwise | _Depthwise | None:
    shape, dtype = x
    y_shape, window = spec.result_shape(False, shape[0], W_shape), spec.window
    if len(shape) < 3 or 0 in shape + y_shape or not lies_in(channels_last(len(shape)), shape, strides, 2):
        return None
    if has_direct_kernels(W_shape[0], shape[1], spec):
        suits = depthwise.suits(window) and math.prod(window.in_size) > 1 < math.prod(window.out_size)
        return _Depthwise(shape, y_shape, W_shape, dtype, window) if suits else None
    is_product = spec.groups == 1 and is_pointwise(window) and (b_dtype is None or b_dtype in (dtype, float32))
    is_quick = not (shape[1] | y_shape[1]) % 8 and 2 * (math.prod(shape) + math.prod(y_shape)) <= HOST_BOUND_BYTES
    return _Pointwise(shape, y_shape, W_shape, dtype, b_dtype) if is_product and is_quick else None
