"""Gives a compiled step the float32 sums behind half-precision gradients that the program has read."""

import contextlib
import weakref
from collections.abc import Iterator

from dynchain.core import gradient_sum
from dynchain.core.thread_state import state
from dynchain.core.variable import wrap


@contextlib.contextmanager
def unrounded_gradients() -> Iterator[None]:
    """Gradients that were rounded by being read are their float32 sums again, for code that takes them as they are."""
    swapped, readers = [], state.rounded_by_reading
    while readers:
        key, reference = readers.popitem()
        if (owner := reference()) is not None and (held := owner._grad_var) is not None and id(held.array) == key:
            owner._grad_var = total = wrap(gradient_sum.unrounded(held.array))
            if held._outdated_by is not None:
                total._outdated_by = held._outdated_by
            swapped.append((owner, held, total))
    try:
        yield
    finally:
        for owner, held, total in swapped:
            if owner._grad_var is total:  # The caller may yet write to the array that it read.
                owner._grad_var, readers[id(held.array)] = held, weakref.ref(owner)
