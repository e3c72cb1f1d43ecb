"""Indices out of range. The CPU raises at once. A kernel cannot, and waiting for it would stall the GPU: it writes NaN
and leaves word in host memory, and the error is raised when dynchain next waits for the device."""

import numpy

from dynchain.backends.cuda._runtime import runtime
from dynchain.utils._dtypes import Array


class IndexOutOfRange(IndexError, ValueError):
    """A label or an id lies outside its range."""


_mailboxes: dict[tuple[str, str], numpy.ndarray] = {}


def _error(operation: str, what: str, value: int, limit: int) -> IndexOutOfRange:
    return IndexOutOfRange(f"{operation}: {what} {value} is outside the range [0, {limit})")


def check_indices(
    operation: str, what: str, indices: Array, limit: int, lowest: int = 0, ignore: int | None = None
) -> None:
    """On the CPU: raise if any of `indices`, `ignore` aside, is outside [lowest, limit)."""
    if indices.size and (indices.min() < lowest or indices.max() >= limit):
        outside = indices[((indices < lowest) | (indices >= limit)) & (indices != ignore)]
        if outside.size:
            raise _error(operation, what, int(outside[0]), limit)


def mailbox(operation: str, what: str) -> int:
    """The address that a kernel of `operation` passes to `report_index`."""
    if (cells := _mailboxes.get((operation, what))) is None:
        cells = _mailboxes.setdefault((operation, what), runtime.shared_with_host(3))
    return cells.__array_interface__["data"][0]


def raise_pending() -> None:
    """Raise, once, for what finished kernels have reported."""
    reported = [(key, cells) for key, cells in list(_mailboxes.items()) if cells[0]]
    for _, cells in reported:
        cells[0] = 0
    for key, cells in reported:
        raise _error(*key, int(cells[1]), int(cells[2]))
