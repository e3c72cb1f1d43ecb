"""A convolution or deconvolution layer's whole forward and backward: rounding W, the products, and the bias."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops, cudnn
from dynchain.backends.cuda.codegen import reduction
from dynchain.backends.cuda.codegen.elementwise import evaluate_at
from dynchain.backends.cuda.ops.convolution import eager
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.memo import QuickKey
from dynchain.backends.cudnn import _convolution, libcudnn
from dynchain.backends.cudnn._convolution import is_run_channels_last, plan_for
from dynchain.backends.cudnn._convolution_methods import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, Direction, shapes_of
from dynchain.backends.cudnn._tensors import CACHED_PLANS, Layout
from dynchain.backends.layout import axis_order, channels_last, dense_strides, inverse, lies_in
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._checks import Described
from dynchain.utils._dtypes import Array, Shape, float32


@functools.lru_cache(CACHED_PLANS)
def _maker(shape: Shape, dtype: Any, last: bool) -> Any:
    return Layout(shape, dtype, channels_last(len(shape)) if last else None).empty


def empty_filters(W: Array, dtype: Any) -> Array:
    """Room for W in half precision, in the layout that tensor cores read."""
    return _maker(W.shape, dtype, True)()


def forward(spec: ConvolutionSpec, transposed: bool, x: Array, W: Array, b: Array, low_W: Array) -> Array:
    """The layer's result. `low_W`, unless None, is filled with W and used in its place."""
    y = _maker(spec.result_shape(transposed, len(x), W.shape), x.dtype, is_run_channels_last(x))()
    _product(spec, transposed, x, W if low_W is None else array_ops.copy_into(low_W, W), y)
    if b is not None:
        array_ops.add_bias(y, b)
    return y


def _product(spec: ConvolutionSpec, transposed: bool, data: Array, W: Array, out: Array) -> None:
    cudnn.convolution_backward_data(W, data, spec, out) if transposed else cudnn.convolution_forward(data, W, spec, out)


def backward(spec: ConvolutionSpec, transposed: bool, x: Array, W: Array, gy: Array, wanted: tuple) -> tuple:
    """The gradients of x, W and b. `wanted` has the shape and dtype of each, or None."""
    of_x, of_W, of_b = wanted
    gx = of_x and _maker(*of_x, is_run_channels_last(gy))()
    gW, gb = of_W and runtime.empty(*of_W), of_b and runtime.empty(*of_b)
    if gx is not None:
        _product(spec, not transposed, gy, W, gx)
    if gW is not None:
        cudnn.convolution_backward_filter(*((gy, x) if transposed else (x, gy)), spec, gW.dtype, gW)
    if gb is not None:
        axes = (0, *range(2, gy.ndim))
        reduction.reduce(array_ops.dense(gy) if axis_order(gy) is None else gy, "sum", axes, gb.dtype, 1, gb)
    return gx, gW, gb


class _Product(NamedTuple):
    """A direction, with the names of its entry points in `cudnn` and `libcudnn`, either of which may be patched."""

    direction: Direction
    on_arrays: str
    on_addresses: str


_Y = _Product(FORWARD, "convolution_forward", "convolutionForward")
_X = _Product(BACKWARD_DATA, "convolution_backward_data", "convolutionBackwardData_v3")
_W = _Product(BACKWARD_FILTER, "convolution_backward_filter", "convolutionBackwardFilter_v3")


class _Lowered(eager.Layer):
    """The same layer for an eager step under `autocast`. It goes by address, so rounded filters are no arrays."""

    def __init__(
        self, spec: ConvolutionSpec, transposed: bool, x_shape: Shape, W_shape: Shape, dtype: numpy.dtype
    ) -> None:
        super().__init__(x_shape, spec.result_shape(transposed, x_shape[0], W_shape), W_shape, dtype)
        self._transposed, self._problem = transposed, (x_shape[0], W_shape, dtype, True, spec)
        wide = W_shape, dense_strides(W_shape, tuple(range(len(W_shape))), 4), float32
        low = W_shape, dense_strides(W_shape, self._order, dtype.itemsize), dtype
        self._rounding, self._widening = QuickKey((wide, low)), QuickKey((low, wide))
        self._bytes = math.prod(W_shape) * dtype.itemsize

    def forward(self, x: Array, W: Array, b: Array) -> tuple[Array, Any]:
        y, low, pointer = runtime.empty(*self._like_y), runtime.allocate(self._bytes), runtime.pointer
        evaluate_at(array_ops.COPY, self._rounding, (pointer(W), low.ptr))
        if self._transposed:
            self._run(_X, low.ptr, pointer(x), pointer(y))
        else:
            self._run(_Y, pointer(x), low.ptr, pointer(y))
        if b is not None:
            array_ops.add_bias(y, b)
        return y, low

    def backward(self, x: Array, low: Any, gy: Array, wanted: Shape) -> list[Array]:
        pointer, gradients = runtime.pointer, []
        if 0 in wanted:
            gradients.append(gx := runtime.empty(*self._like_x))
            if self._transposed:
                self._run(_Y, pointer(gy), low.ptr, pointer(gx))
            else:
                self._run(_X, low.ptr, pointer(gy), pointer(gx))
        if 1 in wanted:
            gW, rounded = runtime.empty(self._W_shape, float32), runtime.allocate(self._bytes)
            first, second = (gy, x) if self._transposed else (x, gy)
            self._run(_W, pointer(first), pointer(second), rounded.ptr)
            evaluate_at(array_ops.COPY, self._widening, (rounded.ptr, pointer(gW)))
            gradients.append(gW)
        return gradients

    def _run(self, product: _Product, a: int, b: int, out: int) -> None:
        direction, on_arrays, on_addresses = product
        plan, entry = plan_for(direction.name, *self._problem), getattr(cudnn, on_arrays)
        if entry is getattr(_convolution, on_arrays) and isinstance(plan, _convolution._Plan):
            plan.run_at(getattr(libcudnn, on_addresses), a, b, out)
            return
        batch, W_shape, dtype, _, spec = self._problem
        shapes = map(shapes_of(batch, W_shape, spec).__getitem__, direction.operands)
        first, second, result = (
            runtime.array_at(at, tuple([shape[i] for i in self._order]), dtype, None).transpose(inverse(self._order))
            for at, shape in zip((a, b, out), shapes)
        )
        entry(first, second, spec, out=result)


@functools.lru_cache(CACHED_PLANS)
def lowered_layer(
    spec: ConvolutionSpec, transposed: bool, x: Described, strides: Shape, W_shape: Shape
) -> _Lowered | None:
    """For x in half precision and W in float32, if x lies as that layer needs it."""
    has_few_channels = W_shape[1] * spec.groups % 8 != 0  # Such a convolution may be restated as another.
    if has_few_channels or not lies_in(channels_last(x.ndim), x.shape, strides, x.dtype.itemsize):
        return None
    return _Lowered(spec, transposed, x.shape, W_shape, x.dtype)
