"""The fully connected layer."""

import math
from collections.abc import Callable

from dynchain.backends import _arrays
from dynchain.backends.cuda import _linear as on_cuda
from dynchain.backends.cuda._runtime import on_gpu
from dynchain.configuration import config
from dynchain.core._function_node import Indexes
from dynchain.core._operation import Arrays, FusedOperation
from dynchain.core._variable import Input, Variable
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math._matmul import matmul
from dynchain.utils._checks import invalid, require_floating, require_ndim, require_same_dtype
from dynchain.utils._dtypes import Array, accumulator, float32


class Linear(FusedOperation):
    name = "linear"
    _splits_backward = True
    lowered_by_autocast = (0,)  # W and b stay, so that their gradients come out in float32 with no cast.

    def __init__(self, n_batch_axes: int) -> None:
        self.n_batch_axes = n_batch_axes

    def compute(self, x: Array, W: Array, b: Array = None) -> Array:
        batch, size = x.shape[: self.n_batch_axes], math.prod(x.shape[self.n_batch_axes :])
        fits = x.ndim > self.n_batch_axes and W.ndim == 2 and W.shape[1] == size
        takes = x.dtype is config.autocast and W.dtype == float32 and (b is None or b.dtype == float32)
        takes = takes or (x.dtype.kind == W.dtype.kind == "f" and (b is None or b.dtype == x.dtype))
        if not (fits and takes and (b is None or b.shape == W.shape[:1])):
            self._check(x, W, b, size)
        self._input_indexes_to_retain = (0, 1) if b is None else (0, 1, 2)
        rows = x if x.ndim == 2 else _arrays.reshape(x, (math.prod(batch), size))
        self._is_usual = on_gpu(x) and x.size > 0 and W.size > 0 and W.dtype in (x.dtype, accumulator(x.dtype))
        if self._is_usual:
            y, self._W, self._b = on_cuda.forward(rows, W, b)
        else:
            self._W = _arrays.cast(W, x.dtype)
            y = _arrays.matmul(rows, self._W.T, b)
        return y if len(batch) == 1 else y.reshape(*batch, W.shape[0])

    def recipe(self) -> Callable[[], Array] | None:
        """A function that gives the result's values again, if no update can have changed them by then."""
        x, W, *b = self._retained_inputs
        if not self._is_usual or self._W is W or (b and b[0] is self._b) or self.inputs[0]._creator_node is None:
            return None
        return lambda: _arrays.matmul(_arrays.reshape(x, (-1, W.shape[1])), self._W.T, self._b)

    def _check(self, x: Array, W: Array, b: Array, size: int) -> None:
        require_floating(self.name, x=x, W=W)
        require_ndim(self.name, 2, W=W)
        if x.ndim <= self.n_batch_axes or W.shape[1] != size:
            expected = f"x with {W.shape[1]} elements, as W has columns, after its {self.n_batch_axes} batch axes"
            raise invalid(self.name, expected, x=x, W=W)
        require_same_dtype(self.name, x=x, b=b)
        if b is not None and b.shape != W.shape[:1]:
            raise invalid(self.name, "b with one element for each row of W", W=W, b=b)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        x, W, (gy,) = inputs[0], inputs[1], gys
        shape = x.shape
        if x.ndim > 2:
            count = math.prod(shape[: self.n_batch_axes])
            x, gy = _arrays.reshape(x, (count, W.shape[1])), _arrays.reshape(gy, (count, W.shape[0]))
        if self._is_usual:
            dtypes = [inputs[i].dtype if i in wanted else None for i in range(3)]
            gx, gW, gb = on_cuda.backward(x, self._W, gy, dtypes)
        else:
            gx = _arrays.matmul(gy, self._W) if 0 in wanted else None
            gW = _arrays.matmul(gy.T, x, dtype=W.dtype) if 1 in wanted else None
            gb = _arrays.reduce(gy, "sum", (0,), dtype=inputs[2].dtype) if 2 in wanted else None
        return gx if gx is None or len(shape) == 2 else gx.reshape(shape), gW, gb

    def composed(self, x: Variable, W: Variable, b: Variable | None = None) -> Variable:
        y = matmul(reshape(x, (*x.shape[: self.n_batch_axes], W.shape[1])), cast(W, x.dtype), transb=True)
        return y if b is None else y + cast(b, x.dtype)


def linear(x: Input, W: Input, b: Input = None, n_batch_axes: int = 1) -> Variable:
    """`x @ W.T + b`, with the axes of `x` after the first `n_batch_axes` flattened.

    `W` is (out, in) and `b` is (out,). The result is (*batch, out), in the dtype of `x`.
    """
    if n_batch_axes < 1:
        raise ValueError(f"linear: n_batch_axes must be at least 1, got {n_batch_axes}")
    return Linear(n_batch_axes).apply((x, W) if b is None else (x, W, b))[0]
