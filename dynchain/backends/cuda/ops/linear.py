"""The fully connected layer on non-empty arrays."""

from typing import Any

import numpy

from dynchain.backends.array_ops import COPY, converted, dense, matmul, reshape
from dynchain.backends.cuda.codegen import reduction
from dynchain.backends.cuda.codegen.elementwise import convert
from dynchain.backends.cuda.runtime import blas
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import axis_order
from dynchain.utils._dtypes import Array, Shape


class Layer:
    """The three products for x of `x_shape`, which counts as `rows`, and a result of `y_shape`.

    Eager steps hand contiguous arrays to cuBLASLt by address. Views of them would cost as much as the launches.
    """

    def __init__(self, x_shape: Shape, rows: Shape, y_shape: Shape, dtype: numpy.dtype, W_dtype: numpy.dtype) -> None:
        (batch, size), outputs = rows, y_shape[-1]
        self._x_shape, self._y_shape, self._dtype, self._W_dtype = x_shape, y_shape, dtype, W_dtype
        self._x_rows, self._y_rows, self._W_shape = rows, (batch, outputs), (outputs, size)
        self._for_y = blas.packed_matrices(batch, size, outputs, False, True, dtype, dtype)
        self._for_gx = blas.packed_matrices(batch, outputs, size, False, False, dtype, dtype)
        self._for_gW = blas.packed_matrices(outputs, batch, size, True, False, dtype, W_dtype)

    def forward(self, x: Array, W: Array, b: Array) -> tuple[Array, Array]:
        """y, and W in the dtype of x."""
        dtype, pointer, is_contiguous = self._dtype, runtime.pointer, runtime.is_contiguous
        if self._W_dtype != dtype:
            W = convert(COPY, W, dtype, None)
        y = runtime.empty(self._y_shape, dtype)
        if is_contiguous(x) and is_contiguous(W) and not scope.in_compiled_step:
            b = None if b is None else converted(b, dtype)
            if blas.multiply(self._for_y, pointer(x), pointer(W), pointer(y), 0 if b is None else pointer(b)):
                return y, W
        matmul(_as_matrix(x, self._x_rows), W.T, b, out=_as_matrix(y, self._y_rows))
        return y, W

    def backward(self, x: Array, W: Array, gy: Array, wanted: Shape, b_dtype: Any) -> tuple[Array, Array, Array]:
        """The gradients of x, W and b, of those whose numbers are `wanted`. `W` is the one that forward returned."""
        pointer, is_contiguous, is_eager = runtime.pointer, runtime.is_contiguous, not scope.in_compiled_step
        if not (is_eager and is_contiguous(gy)):
            gy = _as_matrix(gy, self._y_rows)
        is_direct = is_eager and is_contiguous(gy)
        gx = gW = gb = None
        if 2 in wanted:  # First, while gy is still in the cache.
            gb = runtime.empty(self._y_rows[1:], b_dtype)
            terms = gy if is_direct or axis_order(gy) is not None else dense(gy)
            reduction.reduce(terms, "sum", tuple(range(gy.ndim - 1)), b_dtype, 1, gb)
        if 0 in wanted:
            gx = runtime.empty(self._x_shape, self._dtype)
            if not (
                is_direct and is_contiguous(W) and blas.multiply(self._for_gx, pointer(gy), pointer(W), pointer(gx))
            ):
                matmul(_as_matrix(gy, self._y_rows), W, out=_as_matrix(gx, self._x_rows))
        if 1 in wanted:
            gW = runtime.empty(self._W_shape, self._W_dtype)
            if not (
                is_direct and is_contiguous(x) and blas.multiply(self._for_gW, pointer(gy), pointer(x), pointer(gW))
            ):
                matmul(_as_matrix(gy, self._y_rows).T, _as_matrix(x, self._x_rows), out=gW)
        return gx, gW, gb

    def add_gradient(self, index: int, factor: Array, gy: Array, total: Array) -> bool:
        """Eagerly, add the gradient of x (0) or W (1) to `total`; `factor` is the other. False if it takes copies."""
        if not (runtime.is_contiguous(gy) and runtime.is_contiguous(factor)):
            return False
        pointer, matrices = runtime.pointer, self._for_gW if index else self._for_gx
        return blas.multiply(matrices, pointer(gy), pointer(factor), pointer(total), 0, True)


def _as_matrix(x: Array, shape: Shape) -> Array:
    return x if x.ndim == 2 else reshape(x, shape)
