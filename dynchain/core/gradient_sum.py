"""Half-precision gradients of several backward passes, which are summed in float32 and rounded when they are read."""

import weakref
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import get_device_from_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.configuration import config
from dynchain.core.thread_state import state
from dynchain.utils._dtypes import Array, float32

_unrounded: dict[int, Array] = {}
"""By the id of a rounded array, the sum behind it. So reading the gradient after each pass loses nothing."""


@formula
def _unless_changed(held: Any, as_read: Any, exact: Any) -> Any:
    return where(equal(held, as_read), exact, held)


@formula
def _scaled_sum(held: Any, gradient: Any, factor: Any) -> Any:
    return held * factor + gradient


def unrounded(held: Array) -> Array:
    """The sum behind a rounded gradient, with whatever has been written to that since. Any other array as it is."""
    if state.tape is not None or (exact := _unrounded.get(id(held))) is None:
        return held
    with get_device_from_array(held).create_context(), numpy.errstate(over="ignore", invalid="ignore"):
        return _unless_changed(held, array_ops.cast(exact, held.dtype), exact, dtype=float32)


def added(held: Array, gradient: Array, factor: float) -> Array:
    """`held * factor + gradient`, in float32."""
    with get_device_from_array(held).create_context(), numpy.errstate(over="ignore", invalid="ignore"):
        if factor == 1:
            return array_ops.add(unrounded(held), gradient, dtype=float32)
        return _scaled_sum(unrounded(held), gradient, factor, dtype=float32)


def rounded(total: Array, dtype: numpy.dtype, is_borrowed: bool, reader: Any) -> Array:
    """`reader` is the Variable whose `grad` was asked for, or None for an update, after which few sums go on."""
    with get_device_from_array(total).create_context(), numpy.errstate(over="ignore"):
        result = array_ops.cast(total, dtype)
        # A replayed update leaves no sum behind, so where bits must repeat an eager one does not either.
        if state.tape is not None or (reader is None and (is_borrowed or config.cudnn_deterministic)):
            return result
        _unrounded[id(result)] = array_ops.copy(total) if is_borrowed else total
    weakref.finalize(result, _unrounded.pop, id(result))
    if reader is not None:
        state.rounded_by_reading[id(result)] = weakref.ref(reader)
        weakref.finalize(result, state.rounded_by_reading.pop, id(result), None)
    return result
