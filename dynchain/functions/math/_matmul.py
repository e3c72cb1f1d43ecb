"""Matrix products."""

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import BilinearOperation
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, wrap
from dynchain.functions.array._broadcast import sum_to
from dynchain.functions.array._views import cast, reshape
from dynchain.utils._checks import autocast_joins, checked, delegating, invalid, require_floating
from dynchain.utils._dtypes import Array, float32


class _MatMul(BilinearOperation):
    name = "matmul"
    _lowered_by_autocast = (0, 1)

    def __init__(self, transa: bool, transb: bool) -> None:
        self.transa, self.transb = transa, transb

    def compute(self, a: Array, b: Array) -> Array:
        self.shapes = a.shape, b.shape
        return array_ops.product(a, b, self.transa, self.transb)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if arrays_suffice():
            return self._backward_on_arrays(target_input_indexes, grad_outputs)
        (a, b), gradients = self.factors(), []
        for i in target_input_indexes:
            left, right, transa, transb = self._gradient_as_product(i, a, b, grad_outputs[0])
            gradients.append(sum_to(_MatMul(transa, transb)(left, right), self.shapes[i]))
        return gradients

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        (a, b), gy, gradients = self.factors(True), grad_outputs[0]._data[0], []
        for i in indexes:
            gx = array_ops.product(*self._gradient_as_product(i, a, b, gy))
            gradients.append(wrap(array_ops.sum_to(gx, self.shapes[i])))
        return gradients

    def _gradient_as_product(self, index: int, a: Any, b: Any, gy: Any) -> tuple[Any, Any, bool, bool]:
        """Two factors, and whether each is transposed."""
        if index == 0:
            return (b, gy, self.transb, True) if self.transa else (gy, b, False, not self.transb)
        return (gy, a, True, self.transa) if self.transb else (a, gy, not self.transa, False)


def common_dtype(a: numpy.dtype, b: numpy.dtype) -> numpy.dtype:
    """The narrowest floating-point dtype that holds the values of two others."""
    return a if a == b or a.itemsize > b.itemsize else b if b.itemsize > a.itemsize else float32


def matmul(a: Input, b: Input, transa: bool = False, transb: bool = False) -> Variable:
    """`a @ b` as NumPy defines it: (..., m, k) by (..., k, n), with broadcast batch axes and vectors allowed.

    `transa` and `transb` swap the last two axes of that operand first.
    """
    require_floating("matmul", a=a, b=b)
    a_shape, b_shape = a.shape, b.shape
    is_paired = len(a_shape) == len(b_shape) > 1 and a_shape[:-2] == b_shape[:-2] and a.dtype == b.dtype
    if is_paired and a_shape[-2 if transa else -1] == b_shape[-1 if transb else -2]:
        return _MatMul(transa, transb).apply((a, b))[0]
    if a.dtype != b.dtype and not autocast_joins({a.dtype, b.dtype}):
        wider = common_dtype(a.dtype, b.dtype)
        a, b = cast(a, wider), cast(b, wider)
    if a.ndim == 0 or b.ndim == 0:
        if a.ndim or b.ndim:
            raise invalid("matmul", "a and b of at least one axis", a=a, b=b)
        return reshape(a, ()) * b
    transa, transb = transa and a.ndim > 1, transb and b.ndim > 1
    inner_a, inner_b = a.shape[-2 if transa else -1], b.shape[-1 if transb or b.ndim == 1 else -2]
    if inner_a != inner_b or any(m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1])):
        expected = f"equal inner lengths and batch axes that broadcast (transa={transa}, transb={transb})"
        raise invalid("matmul", expected, a=a, b=b)
    if a.ndim > 1 and b.ndim > 1:
        if b.ndim > 2 or a.ndim == 2 or transa or not a.size:
            return _MatMul(transa, transb)(a, b)
        # One tall product beats a batch of short ones, and spares b's gradient a sum over the batch.
        y = _MatMul(False, transb)(reshape(a, (-1, inner_a)), b)
        return reshape(y, (*a.shape[:-1], y.shape[1]))
    y = _MatMul(transa, transb)(
        reshape(a, (1, inner_a)) if a.ndim == 1 else a, reshape(b, (inner_b, 1)) if b.ndim == 1 else b
    )
    *batch, rows, columns = y.shape
    return reshape(y, [*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])


@delegating
def batch_matmul(a: Input, b: Input, transa: bool = False, transb: bool = False) -> Variable:
    """The product of each pair of matrices: (N, m, k) by (N, k, n). An operand (N, k) counts as (N, k, 1)."""
    if checked(a).ndim not in (2, 3) or checked(b).ndim not in (2, 3):
        raise invalid("batch_matmul", "a and b of 2 or 3 axes", a=a, b=b)
    return matmul(reshape(a, (*a.shape, 1)[:3]), reshape(b, (*b.shape, 1)[:3]), transa, transb)
