"""The fully connected layer on non-empty arrays."""

from typing import Any

import numpy

from dynchain.backends.array_ops import COPY, dense, matmul, reshape
from dynchain.backends.cuda.codegen import reduction
from dynchain.backends.cuda.codegen.elementwise import convert
from dynchain.backends.cuda.ops.products import Products
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import is_eager
from dynchain.backends.layout import axis_order
from dynchain.utils._dtypes import Array, Shape, accumulator


class Layer:
    """The three products in `dtype`, for x of `x_shape`, which counts as `rows`, and a result of `y_shape`.

    `given` has the dtypes of x, W and b. That of x may differ from `dtype` only in an eager step, and only if x and W
    are contiguous.
    """

    def __init__(self, x_shape: Shape, rows: Shape, y_shape: Shape, dtype: numpy.dtype, given: tuple) -> None:
        (batch, size), outputs = rows, y_shape[-1]
        self._y_shape, self.dtype, self._x_rows, self._y_rows = y_shape, dtype, rows, (batch, outputs)
        self.gradients = (x_shape, given[0]), ((outputs, size), given[1])
        """The shape and dtype of those of x and W."""
        is_roundable = given[2] is None or given[2] in (dtype, accumulator(dtype))
        self._products: Any = Products(batch, size, outputs, dtype, given) if is_roundable else None

    def forward(self, x: Array, W: Array, b: Array) -> tuple[Array, Any]:
        """y, and what backward needs: W in `dtype`, or the addresses of x and W in it, with what keeps them."""
        dtype, pointer, is_contiguous = self.dtype, runtime.pointer, runtime.is_contiguous
        if self._products and is_contiguous(x) and is_contiguous(W) and is_eager():
            y, b = runtime.empty(self._y_shape, dtype), b if b is None or is_contiguous(b) else dense(b)
            return y, (*self._products.forward(pointer(x), pointer(W), 0 if b is None else pointer(b), pointer(y)), W)
        if W.dtype != dtype:
            W = convert(COPY, W, dtype, None)
        y = runtime.empty(self._y_shape, dtype)
        matmul(_as_matrix(x, self._x_rows), W.T, b, out=_as_matrix(y, self._y_rows))
        return y, W

    def factors(self, x: Array, saved: Any) -> tuple[Array, Array]:
        """x and W in `dtype`, as arrays. An x that forward rounded is not read."""
        if type(saved) is not tuple:
            return x, saved
        (x_shape, x_dtype), (W_shape, _) = self.gradients
        W = runtime.array_at(saved[1], W_shape, self.dtype, saved)
        return x if x_dtype == self.dtype else runtime.array_at(saved[0], x_shape, self.dtype, saved), W

    def backward(self, x: Array, saved: Any, gy: Array, wanted: Shape, b_dtype: Any) -> tuple[Array, Array, Array]:
        """The gradients of x, W and b, of those whose numbers are `wanted`."""
        pointer, empty, (of_x, of_W) = runtime.pointer, runtime.empty, self.gradients
        if not (is_direct := type(saved) is tuple and runtime.is_contiguous(gy) and is_eager()):
            gy, (x, W) = _as_matrix(gy, self._y_rows), self.factors(x, saved)
        gx = gW = gb = None
        if 2 in wanted:  # First, while gy is still in the cache.
            gb = empty(self._y_rows[1:], b_dtype)
            terms = gy if is_direct or axis_order(gy) is not None else dense(gy)
            reduction.reduce(terms, "sum", tuple(range(gy.ndim - 1)), b_dtype, 1, gb)
        if 0 in wanted:
            gx = empty(*of_x)
            if is_direct:
                self._products.of_x.run(pointer(gy), saved[1], pointer(gx))
            else:
                matmul(gy, W, out=_as_matrix(gx, self._x_rows))
        if 1 in wanted:
            gW = empty(*of_W)
            if is_direct:
                self._products.of_W.run(pointer(gy), saved[0], pointer(gW))
            else:
                matmul(gy.T, _as_matrix(x, self._x_rows), out=gW)
        return gx, gW, gb


def _as_matrix(x: Array, shape: Shape) -> Array:
    return x if x.ndim == 2 else reshape(x, shape)
