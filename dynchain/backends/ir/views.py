"""Memory as a program sees it: allocations, and strided views of them."""

import enum
import functools
import math
from typing import NamedTuple

import numpy

from dynchain.utils._dtypes import Shape

Span = tuple[int, int]
EVERYWHERE = 0, 1 << 64


class Storage(enum.Enum):
    TEMPORARY = "t"
    """Made and used by the step alone. The compiler places it, or does without it."""
    FIXED = "p"
    """At an address that others know: from before the step, or within reach of work that was not recorded."""
    REGISTERS = "r"
    """Private to one kernel."""
    POSITIONS = "i"
    """No memory: each element reads as its own offset."""


class Buffer:
    """One allocation. Compared by identity. One that is a `chunk` of a large array must not be held beside the rest."""

    __slots__ = ("address", "allocation", "chunk", "size", "storage")

    def __init__(self, size: int, storage: Storage = Storage.TEMPORARY, address: int = 0, chunk: int = -1) -> None:
        self.size, self.storage, self.address, self.chunk = size, storage, address, chunk
        self.allocation = EVERYWHERE
        """Of a fixed one: the addresses at which an array that overlaps it may start."""

    @property
    def is_temporary(self) -> bool:
        return self.storage is Storage.TEMPORARY

    @property
    def is_in_memory(self) -> bool:
        return self.storage is Storage.TEMPORARY or self.storage is Storage.FIXED


CACHE_BYTES = 32 << 20
"""What a card's cache can be counted on to hold."""
_CHUNK_BYTES, _MOST_CHUNKS = 16 << 20, 8
POSITIONS = Buffer(0, Storage.POSITIONS)


class View(NamedTuple):
    """`offset` is in bytes and `strides` are in elements. An axis of length 1 has stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: numpy.dtype

    @property
    def size(self) -> int:
        """How many elements it has, not counting broadcast ones again."""
        return _extent(self.shape, self.strides)[0]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        _, low, high, _ = _extent(self.shape, self.strides)
        return self.offset + low * self.dtype.itemsize, self.offset + (high + 1) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it has each element of its span once, broadcasting aside."""
        return _extent(self.shape, self.strides)[3]

    @property
    def is_whole(self) -> bool:
        return self.offset == 0 and self.nbytes == self.buffer.size and self.is_dense

    @property
    def start(self) -> int:
        """A number that is aligned as its address will be, up to 256 bytes."""
        return self.offset + (self.buffer.address if self.buffer.storage is Storage.FIXED else 0)

    @property
    def has_aligned_rows(self) -> bool:
        steps = tuple([step * self.dtype.itemsize for step in self.strides])
        return not self.start % 16 and rows_are_aligned(self.shape, steps, self.dtype.itemsize)

    @property
    def axes(self) -> frozenset[int]:
        """Those along which it moves."""
        return _moving(self.strides)

    def on(self, buffer: Buffer) -> "View":
        return View(buffer, *self[1:])

    def broadcast_to(self, shape: Shape) -> "View":
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.dtype)

    def narrowed(self, axis: int, start: int, stop: int) -> "View":
        offset = self.offset + start * self.strides[axis] * self.dtype.itemsize
        return view_of(self.buffer, offset, _with(self.shape, axis, stop - start), self.strides, self.dtype)

    def overlaps(self, other: "View") -> bool:
        """True when in doubt."""
        if self.buffer is not other.buffer:
            return False
        if self.offset == other.offset:
            return True
        return _overlap(self[2:], other.offset - self.offset, other[2:])


def view_of(buffer: Buffer, offset: int, shape: Shape, strides: Shape, dtype: numpy.dtype) -> View:
    return View(buffer, offset, shape, tuple([step if n > 1 else 0 for n, step in zip(shape, strides)]), dtype)


def new_view(shape: Shape, strides: Shape, dtype: numpy.dtype) -> View:
    """The whole of a new temporary. The strides are dense, or 0."""
    return view_of(Buffer(_extent(shape, strides)[0] * dtype.itemsize), 0, shape, strides, dtype)


@functools.lru_cache(1024)
def rows_are_aligned(shape: Shape, steps: Shape, itemsize: int) -> bool:
    """Whether the last axis is dense, and the others go forward by multiples of 16 bytes. `steps` are in bytes."""
    return steps[-1] == itemsize and all(n == 1 or (step > 0 and not step % 16) for n, step in zip(shape, steps[:-1]))


def row_chunks(rows: int, size: int) -> list[slice]:
    """The parts in which an array of `size` bytes is taken under a memory limit. Each starts at an aligned address."""
    count = min(size // _CHUNK_BYTES, _MOST_CHUNKS)
    length = -(-rows // (16 * count)) * 16 if count > 1 else max(rows, 1)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


def _with(values: Shape, at: int, value: int) -> Shape:
    return (*values[:at], value, *values[at + 1 :])


@functools.lru_cache(4096)
def _moving(strides: Shape) -> frozenset[int]:
    return frozenset([axis for axis, step in enumerate(strides) if step])


@functools.lru_cache(8192)
def _extent(shape: Shape, strides: Shape) -> tuple[int, int, int, bool]:
    """The number of elements, the lowest and the highest offset, and whether they lie densely."""
    axes = sorted((step, n) for n, step in zip(shape, strides) if step and n > 1)
    reaches = [step * (n - 1) for step, n in axes]
    is_dense = all(step == math.prod(n for _, n in axes[:i]) for i, (step, _) in enumerate(axes))
    return math.prod(n for _, n in axes), sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches), is_dense


@functools.lru_cache(1 << 14)
def _overlap(layout: tuple[Shape, Shape, numpy.dtype], distance: int, other: tuple[Shape, Shape, numpy.dtype]) -> bool:
    a, b = View(POSITIONS, 0, *layout), View(POSITIONS, distance, *other)
    (low, high), (other_low, other_high) = a.span, b.span
    if high <= other_low or other_high <= low:
        return False
    periods = {abs(step) * view.dtype.itemsize for view in (a, b) for step in view.strides if step}
    return not any(_take_turns(a, b, period) for period in periods)


def _take_turns(a: View, b: View, period: int) -> bool:
    """Whether the two keep to different parts of every `period` bytes, as two columns of a matrix do."""

    def within_period(view: View) -> tuple[int, int]:
        steps = tuple([step if step * view.dtype.itemsize % period else 0 for step in view.strides])
        return view._replace(strides=steps).span

    (low, high), (other_low, other_high) = within_period(a), within_period(b)
    ahead = (other_low - low) % period
    return high - low <= ahead and ahead + other_high - other_low <= period
