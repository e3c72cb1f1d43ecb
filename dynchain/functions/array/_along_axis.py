"""Reading and writing at one index for each element, along an axis."""

import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import is_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ops import scatter, selection
from dynchain.core.operation import LinearOperation
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._axes import flatten
from dynchain.functions.array._broadcast import broadcast_to
from dynchain.functions.array._take import Take, WithoutGradient, indices_beside
from dynchain.utils._checks import as_real, axis_of, invalid, require_integer, require_same_dtype
from dynchain.utils._dtypes import Array, Shape, is_floating


class TakeAlong(LinearOperation):
    """`TakeAlong(name, axis)(x, indices)`. The indices have the result's shape, and `x` broadcasts on other axes."""

    def __init__(self, name: str, axis: int) -> None:
        self.name, self.axis = name, axis

    def compute(self, x: Array, indices: Array) -> Array:
        flat = selection.flatten_along(indices, x.shape, self.axis, self.name)
        return scatter.take_rows(array_ops.reshape(x, (x.size,)), flat, self.name)

    def compute_adjoint(self, gy: Array, indices: Array) -> Array:
        flat = selection.flatten_along(indices, self.x_shape, self.axis, self.name)
        return scatter.add_rows(gy, flat, math.prod(self.x_shape), self.name).reshape(self.x_shape)


def _fitted(name: str, x: Input, indices: Input, axis: int | None) -> tuple[Input, Variable, int]:
    """`x`, flattened if there is no axis; the indices, broadcast against it; and the axis."""
    require_integer(name, indices=indices)
    x, axis = (flatten(x), 0) if axis is None else (x, axis_of(name, axis, x))
    pairs = list(zip(x.shape, indices.shape))
    if x.ndim != indices.ndim or any(i != axis and m != n and 1 not in (m, n) for i, (m, n) in enumerate(pairs)):
        expected = f"x and indices of equally many axes, which broadcast except along axis {axis}"
        raise invalid(name, expected, x=x, indices=indices)
    shape = [m if i != axis and n == 1 else n for i, (m, n) in enumerate(pairs)]
    return x, broadcast_to(indices_beside(x, as_array(indices)), shape), axis


def take_along_axis(x: Input, indices: Input, axis: int | None = -1) -> Variable:
    """The elements of `x` at `indices` along `axis`: for a matrix and axis 1, `y[i, j] = x[i, indices[i, j]]`.

    Both have equally many axes, and the others broadcast. Negative indices count from the end. With `axis=None`,
    `x` is flattened.
    """
    x, indices, axis = _fitted("take_along_axis", x, indices, axis)
    return TakeAlong("take_along_axis", axis)(x, indices)


class _LastWriter(WithoutGradient):
    """For each cell of an array of `shape`, the position of the last index that names it, or -1."""

    name = "put_along_axis"

    def __init__(self, shape: Shape, axis: int) -> None:
        self.shape, self.axis = shape, axis

    def compute(self, indices: Array) -> Array:
        flat = selection.flatten_along(indices, self.shape, self.axis, self.name)
        return selection.last_naming(flat, math.prod(self.shape)).reshape(self.shape)


@formula
def _put_along_axis(x: Any, values: Any, writer: Any) -> Any:
    return where(equal(writer, -1), x, values)


def put_along_axis(x: Input, indices: Input, values: Input, axis: int | None = -1) -> Variable:
    """A copy of `x` with `values` where `take_along_axis` would read. Of repeated indices, the last one counts.

    `values` is a number, or has the dtype of `x` and broadcasts to the shape that would be read.
    """
    name = "put_along_axis"
    target, indices, axis = _fitted(name, x, indices, axis)
    if isinstance(values, int | float | numpy.generic):
        number = as_real(values) if is_floating(x.dtype) else x.dtype.type(values).item()
        if not is_floating(x.dtype) and number != values:
            raise invalid(name, "values that x's dtype holds", x=x, values=values)
        values = full_like(name, x, (), number, x.dtype)
    elif not is_array(as_array(values)):
        raise TypeError(f"{name}: values must be a number, an array or a Variable, got {type(values).__name__}")
    require_same_dtype(name, x=x, values=values)
    if values.ndim > indices.ndim or any(m not in (1, n) for m, n in zip(values.shape[::-1], indices.shape[::-1])):
        raise invalid(name, f"values that broadcast to {indices.shape}", values=values)
    writers = _LastWriter(target.shape, axis)(indices)
    written = Take(name, ignore=-1, wrap=False)(flatten(broadcast_to(values, indices.shape)), writers)
    return Elementwise(_put_along_axis, integers=True)(target, written, writers).reshape(x.shape)
