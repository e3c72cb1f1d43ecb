"""The matrix products of a layer in an eager step. They go by address, as an array costs the host half a launch."""

import itertools
from typing import Any

import numpy

from dynchain.backends.array_ops import matmul
from dynchain.backends.cuda.runtime import blas
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.utils._dtypes import Shape

_VECTOR, _ALIGNED_CELLS = 4, 128


class _Product:
    """`y = a @ b + bias` of dense matrices. a and b may be stored transposed."""

    def __init__(self, sizes: Shape, transa: bool, transb: bool, source: numpy.dtype, target: numpy.dtype) -> None:
        rows, inner, columns = sizes
        self._matrices = blas.packed_matrices(rows, inner, columns, transa, transb, source, target)
        self._stored = ((rows, inner), transa, source), ((inner, columns), transb, source), (sizes[::2], False, target)

    def run(self, a: int, b: int, y: int, bias: int = 0) -> None:
        if not blas.multiply(self._matrices, a, b, y, bias):
            left, right, out = (
                runtime.array_at(at, shape[::-1], dtype, None).T if turned else runtime.array_at(at, shape, dtype, None)
                for at, (shape, turned, dtype) in zip((a, b, y), self._stored)
            )
            row = runtime.array_at(bias, out.shape[1:], out.dtype, None) if bias else None
            matmul(left, right, row, out=out)


class Products:
    """`y = x @ W.T + b` in `dtype`, for x (batch, size) and W (outputs, size).

    `given` has the dtypes of x, W and b, or None for no b. Each is `dtype`, or float32 that is to be rounded to it.
    `of_x.run(gy, W, gx)` and `of_W.run(gy, x, gW)` write gradients in the given dtypes.
    """

    def __init__(self, batch: int, size: int, outputs: int, dtype: numpy.dtype, given: tuple[Any, Any, Any]) -> None:
        self._of_y = _Product((batch, size, outputs), False, True, dtype, dtype)
        self.of_x = _Product((batch, outputs, size), False, False, dtype, given[0])
        self.of_W = _Product((outputs, batch, size), True, False, dtype, given[1])
        counts = zip((batch * size, outputs * size, outputs), given)
        self._sizes = sizes = [0 if own is None or own == dtype else count for count, own in counts]
        *starts, total = itertools.accumulate([count + -count % _ALIGNED_CELLS for count in sizes])
        self._bytes, self._offsets = total * dtype.itemsize, [start * dtype.itemsize for start in starts]
        if total:
            self._kernel = load("layers/round_together.cu", T=dtype, VEC=_VECTOR).round_together
            self._grid, self._geometry = blocks(total // _VECTOR), (*sizes, *starts)

    def forward(self, x: int, W: int, b: int, y: int) -> tuple[int, int, Any]:
        """Write y. Gives the addresses of x and W in `dtype`, and the memory of those that were rounded."""
        memory = None
        if self._bytes:
            memory, (rounds_x, rounds_W, rounds_b) = runtime.allocate(self._bytes), self._sizes
            start, (to_W, to_b) = memory.ptr, self._offsets
            self._kernel.launch(self._grid, 1, THREADS, (x, W, b, start, *self._geometry))
            x, W, b = start if rounds_x else x, start + to_W if rounds_W else W, start + to_b if rounds_b else b
        self._of_y.run(x, W, y, b)
        return x, W, memory
