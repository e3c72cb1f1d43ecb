"""Parts of a temporary that are slices of it with steps of 1, and indices that are computed from positions."""

from collections.abc import Container
from typing import NamedTuple

import numpy

from dynchain.backends.ir.views import POSITIONS, View, view_of
from dynchain.backends.layout import dense_view

INDEX = numpy.dtype("int32")
LONGEST = 2**31
"""In bytes. Beyond it, an `INDEX` might not reach all of an array."""


class Box(NamedTuple):
    """A part of `whole` that starts at `corner`, and is shorter along the axes `cut`."""

    whole: View
    corner: list[int]
    cut: list[int]

    def positions(self, axis: int) -> View:
        shape = self.whole.shape
        return View(POSITIONS, 0, shape, tuple([int(other == axis) for other in range(len(shape))]), INDEX)

    def new(self, axes: Container[int], dtype: numpy.dtype) -> View:
        """A temporary that moves along these axes, in the whole's order."""
        shape, strides = self.whole.shape, self.whole.strides
        lengths = tuple([n if axis in axes else 1 for axis, n in enumerate(shape)])
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        return dense_view(lengths, dtype, order)._replace(shape=shape)


def box_of(part: View, strides: tuple[int, ...] | None = None) -> Box | None:
    """`part` in its buffer, taken as a dense array with these strides. By default they are the part's own."""
    strides, buffer, unit = strides or part.strides, part.buffer, part.dtype.itemsize
    if not buffer.is_temporary or buffer.size >= LONGEST or len(strides) != len(part.shape):
        return None
    if any(n > 1 and (own != step or step <= 0) for n, own, step in zip(part.shape, part.strides, strides)):
        return None
    shape, corner, size, rest = [1] * len(strides), [0] * len(strides), buffer.size, part.offset
    for axis in sorted(range(len(strides)), key=lambda axis: -strides[axis]):
        if (step := strides[axis] * unit) > 0:
            if size % step:
                return None
            shape[axis], size, (corner[axis], rest) = size // step, step, divmod(rest, step)
    if size != unit or rest or any(at + n > whole for at, n, whole in zip(corner, part.shape, shape)):
        return None
    cut = [axis for axis, n in enumerate(shape) if n > part.shape[axis]]
    return Box(view_of(buffer, 0, tuple(shape), strides, part.dtype), corner, cut)
