"""Basic indexing: integers, slices, None and the ellipsis."""

from __future__ import annotations

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.layout import channels_last
from dynchain.core.operation import LinearOperation
from dynchain.core.variable import Input, Variable
from dynchain.utils._dtypes import Array, Shape


def kept_order(x: Array) -> Shape | None:
    """The axis order for an array made from `x`: channels-last if `x` is, or is a slice of such an array."""
    if x.ndim > 2 and x.strides[1] == x.itemsize and x.shape[1] > 1 and not x.flags.c_contiguous:
        return channels_last(x.ndim)
    return None


class Slice(LinearOperation):
    """The view `x[place]`."""

    _lowered_by_autocast = ()

    def __init__(self, name: str, place: tuple[Any, ...]) -> None:
        # With an ellipsis, NumPy gives a view even of a single element.
        self.name = name
        self.place = self._place = place if ... in place else (*place, ...)

    def compute(self, x: Array) -> Array:
        self.order = kept_order(x)
        try:
            y = x[self.place]
        except (IndexError, TypeError, ValueError, OverflowError):
            self._raise_as_numpy(x.shape)
            raise
        # One such as `x[:, None]` only reshapes, so that its gradient needs no copy.
        is_whole = y.size == x.size and not any(part.step for part in self.place if type(part) is slice)
        self._place = None if is_whole else self.place
        return y

    def _raise_as_numpy(self, shape: Shape) -> None:
        """CuPy words these errors otherwise."""
        try:
            numpy.broadcast_to(0, shape)[self.place]
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise type(error)(f"{self.name}: {error}; x has shape {shape}") from None

    def compute_adjoint(self, gy: Array) -> Array:
        if self._place is None:
            return array_ops.reshape(gy, self.x_shape)
        gx = array_ops.zeros(gy, self.x_shape, self.x_dtype, self.order)
        array_ops.copy_into(gx[self.place], gy)
        return gx


class SliceAtData(LinearOperation):
    """A slice whose position a compiled step takes for data."""

    name = "get_item"
    _lowered_by_autocast = ()

    def __init__(self, moving: Any) -> None:
        self._moving = moving

    def compute(self, x: Array) -> Array:
        return self._moving.read(x)

    def compute_adjoint(self, gy: Array) -> Array:
        return self._moving.write(array_ops.zeros(gy, self.x_shape, self.x_dtype), gy)


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The index that applies `part` to `axis`."""
    return (*[slice(None)] * axis, part, ...)


def slice_axis(name: str, x: Input, axis: int, start: int | None, stop: int | None, step: int = 1) -> Variable:
    return Slice(name, along(axis, slice(start, stop, step)))(x)
