"""A Variable's gradient so far, under `cudnn_deterministic`."""

from typing import Any, Self

from dynchain.backends import array_ops
from dynchain.backends.devices import on_device_of
from dynchain.backends.layout import empty
from dynchain.core.patched_gradient import HALF_PRECISION_SUMS
from dynchain.utils._dtypes import Array, float32, is_half

_NOT_ITS_OWN = object()


class OrderedSum:
    """Each term is added as it comes. So `array` and `terms` say all about it, and a replay can go on from those."""

    __slots__ = ("_dtype", "_order", "array", "terms")

    def __init__(self, dtype: Any, array: Array = None, terms: int = 0) -> None:
        self._dtype, self.array, self.terms = dtype, array, terms
        """The terms count only in half precision, and until the sum moves to float32."""
        self._order: Any = _NOT_ITS_OWN
        """That of the array's axes, if it was made here for slices' gradients to be added in place."""

    def _count_a_term(self) -> Any:
        """Gives the dtype of the sum with that term."""
        if not is_half(self._dtype):
            return self._dtype
        if self.terms > HALF_PRECISION_SUMS:
            return float32
        self.terms += 1
        return self._dtype

    def plus(self, term: Array) -> Self:
        dtype, self._order = self._count_a_term(), _NOT_ITS_OWN
        with on_device_of(term):
            is_alike = self.array.dtype == term.dtype == dtype
            self.array = array_ops.added(self.array, term) if is_alike else array_ops.add(self.array, term, dtype=dtype)
        return self

    def plus_slice(self, node: Any, term: Array) -> Self:
        """`term` is the gradient of the output of `node`, which has a `_place`."""
        dtype, earlier = self._count_a_term(), self.array
        with on_device_of(term):
            if self._order != node.order or earlier.dtype != dtype:
                self.array, self._order = empty(term, node.x_shape, dtype, node.order), node.order
                array_ops.fill(self.array, 0) if earlier is None else array_ops.copy_into(self.array, earlier)
            part = self.array[node._place]
            array_ops.copy_into(part, term) if earlier is None else array_ops.add(part, term, out=part)
        return self

    def total(self) -> Array:
        if self.array.dtype == self._dtype:
            return self.array
        with on_device_of(self.array):
            return array_ops.cast(self.array, self._dtype)


def as_ordered_sum(gradient: Any) -> OrderedSum:
    """Of such a sum, or of a Variable, which is its first term."""
    if type(gradient) is OrderedSum:
        return gradient
    array = gradient._data[0]
    return OrderedSum(array.dtype, array, int(is_half(array.dtype)))
