"""Indexing."""

from typing import Any

import numpy

from dynchain.backends import _arrays
from dynchain.core._operation import LinearOperation
from dynchain.core._variable import Input, Variable
from dynchain.utils._dtypes import Array


class _Slice(LinearOperation):
    name = "get_item"

    def __init__(self, slices: tuple[Any, ...]) -> None:
        # With an ellipsis, NumPy gives a view even of a single element.
        self.slices = slices if any(part is ... for part in slices) else (*slices, ...)

    def compute(self, x: Array) -> Array:
        return x[self.slices]

    def compute_adjoint(self, gy: Array) -> Array:
        gx = _arrays.zeros(gy, self.x_shape, self.x_dtype)
        _arrays.copy_into(gx[self.slices], gy)
        return gx


def get_item(x: Input, slices: Any) -> Variable:
    """`x[slices]`, with NumPy's basic indexing."""
    slices = slices if isinstance(slices, tuple) else (slices,)
    if not all(part is None or part is ... or isinstance(part, int | numpy.integer | slice) for part in slices):
        raise IndexError(f"get_item: unsupported index {slices!r}")
    return _Slice(slices)(x)
