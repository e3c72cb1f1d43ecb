"""Reading and adding at indices, on either device.

Indices are arrays of any integer dtype and shape, on the data's device. `operation` and `what` name them in errors.
An index equal to `ignore` stands for a row of zeros. With `wrap`, negative indices count from the end. Any other index
out of range raises at once on the CPU; on a GPU it gives NaN, and the error is deferred as `_faults` describes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cpu import scatter as on_cpu
from dynchain.backends.cuda.ops import join
from dynchain.backends.cuda.ops import scatter as on_cuda
from dynchain.backends.layout import channels_last, empty, inverse, is_channels_last
from dynchain.backends.ops.routes import Routes
from dynchain.utils._dtypes import Array, Shape

ROUTES = Routes(on_cpu, on_cuda)
_JOINING = Routes(on_cpu, join)


def take_rows(
    x: Array,
    indices: Array,
    operation: str,
    what: str = "index",
    *,
    ignore: int | None = None,
    wrap: bool = False,
    axis: int = 0,
) -> Array:
    """The rows `x[indices]`, of shape `indices.shape + x.shape[1:]`; or the same along a later `axis`."""
    if indices.ndim == 1 and is_channels_last(x):
        order = channels_last(x.ndim)
        y = take_rows(x.transpose(order), indices, operation, what, ignore=ignore, wrap=wrap, axis=order.index(axis))
        return y.transpose(inverse(order))
    return ROUTES.choose(x).take(x, indices, axis, (operation, what), ignore, wrap)


def add_rows(
    rows: Array,
    indices: Array,
    n_rows: int,
    operation: str,
    what: str = "index",
    *,
    ignore: int | None = None,
    wrap: bool = False,
    axis: int = 0,
    dtype: Any = None,
) -> Array:
    """The transpose of `take_rows`: `n_rows` rows of zeros, with each `rows[i]` added to row `indices[i]`.

    Half precision is summed in float32 and then rounded to `dtype`, by default its own. The bits are repeatable under
    `config.cudnn_deterministic`. On a GPU, an index out of range makes row 0 NaN.
    """
    if indices.ndim == 1 and is_channels_last(rows):
        order = channels_last(rows.ndim)
        rows, axis = rows.transpose(order), order.index(axis)
        y = add_rows(rows, indices, n_rows, operation, what, ignore=ignore, wrap=wrap, axis=axis, dtype=dtype)
        return y.transpose(inverse(order))
    before, after = rows.shape[:axis], rows.shape[axis + indices.ndim :]
    rows = array_ops.dense(rows).reshape(math.prod(before), indices.size, math.prod(after))
    dtype = rows.dtype if dtype is None else numpy.dtype(dtype)
    y = ROUTES.choose(rows).add(rows, indices, n_rows, dtype, (operation, what), ignore, wrap)
    return y.reshape((*before, n_rows, *after))


def flat_indices(indices: Sequence[Array], lengths: Shape, operation: str, what: str = "index") -> Array:
    """One index into axes of `lengths` merged, from an index for each. They broadcast, and may be negative.

    The first may be None, for 0, 1, 2, ... along the others' only axis.
    """
    return ROUTES.choose(indices[-1]).flat_indices(indices, lengths, (operation, what))


def joined(shape: Shape, order: Shape | None, places: Sequence[Any], pieces: Sequence[Array], fill: Any) -> Array:
    """An array with each piece at its basic index, and `fill` unless None in the other cells. None may overlap.

    On a GPU, pieces share launches.
    """
    y = empty(pieces[0], shape, pieces[0].dtype, order)
    _JOINING.choose(y).put_pieces(y if fill is None else array_ops.fill(y, fill), places, pieces)
    return y


def constant(like: Array, values: numpy.ndarray) -> Array:
    """A NumPy array that depends on shapes and settings only, on the device of `like`. Graph capture can record it."""
    return ROUTES.choose(like).constant(values)
