"""The launches that move a replayed step's arguments, numbers and results in and out of its graph."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, addressing, by_value, load
from dynchain.utils._dtypes import Array

_FEW_COPIES, _MANY_COPIES, _NUMBERS, _BYTES_PER_BLOCK = 4, 64, 32, THREADS * 64


class Numbers:
    """Scalars in device memory, which a graph can read anew at each launch."""

    CAPACITY = 16384

    def __init__(self) -> None:
        self.narrow, self.wide = (runtime.empty(self.CAPACITY, dtype) for dtype in (numpy.float32, numpy.float64))

    def views(self, start: int, count: int, dtype: numpy.dtype) -> tuple[Array, ...]:
        cells = self.wide if dtype == numpy.float64 else self.narrow
        return tuple(cells[i, ...] for i in range(start, start + count))


def _job(
    own: Sequence[Array], room: int, inward: bool, numbers: Numbers, first: int, known: int
) -> tuple[Any, int, bytes]:
    """The kernel, its grid and its argument."""
    pointer, grid = runtime.pointer, 0
    cells = [len(own), known, inward, pointer(numbers.narrow) + 4 * first, pointer(numbers.wide) + 8 * first]
    for array in own:
        cells += grid, array.nbytes, pointer(array)
        grid += -(-array.nbytes // _BYTES_PER_BLOCK)
    return (
        load("arrays/transfer.cu", COPIES=room, NUMBERS=_NUMBERS).transfer,
        grid + 1,
        by_value(cells, 5 + 4 * room + _NUMBERS),
    )


class Intake:
    """Fills dense `buffers` from the addresses that it is called with, and sets the first `count` of `numbers`.

    It is called at each replay, so all else is prepared.
    """

    def __init__(self, buffers: Sequence[Array], numbers: Numbers, count: int) -> None:
        room = _FEW_COPIES if len(buffers) <= _FEW_COPIES else _MANY_COPIES
        self._launches: list[Any] = []
        for part in range(max(-(-len(buffers) // room), -(-count // _NUMBERS))):
            arrays, values = slice(part * room, (part + 1) * room), slice(part * _NUMBERS, (part + 1) * _NUMBERS)
            copies, known = len(buffers[arrays]), len(range(count)[values])
            kernel, grid, job = _job(buffers[arrays], room, True, numbers, values.start, known)
            changing = struct.Struct(f"{copies}q{8 * (room - copies)}x{known}d{8 * (_NUMBERS - known)}x")
            self._launches.append((arrays, values, kernel, grid, job[: -changing.size], changing.pack))

    def __call__(self, sources: Sequence[int], numbers: Sequence[float]) -> None:
        for arrays, values, kernel, grid, fixed, pack in self._launches:
            kernel.launch(grid, 1, THREADS, (fixed + pack(*sources[arrays], *numbers[values]),))

    def inside(self, graph: Any) -> Callable[[Sequence[int], Sequence[float]], Callable[[], None]] | None:
        """What is called in its place, and gives the launch of `graph` with the intake as a first node. That spares the
        card a wait of some microseconds between the two. None unless it is one kernel.
        """
        if len(self._launches) != 1:
            return None
        ((_, _, kernel, grid, fixed, pack),) = self._launches
        prepared = graph.opened_by(kernel, grid, len(fixed) + pack.__self__.size)
        return lambda sources, numbers: prepared(fixed + pack(*sources, *numbers))


class Copier:
    """Copies runs of bytes that have these `sizes`, between addresses that differ from call to call."""

    def __init__(self, sizes: Sequence[int]) -> None:
        room = _FEW_COPIES if len(sizes) <= _FEW_COPIES else _MANY_COPIES
        self._kernel = load("arrays/transfer.cu", COPIES=room, NUMBERS=_NUMBERS).transfer
        self._launches = []
        for start in range(0, len(sizes), room):
            count, grid = len(sizes[start : start + room]), 0
            cells = [count, 0, True, 0, 0]
            for size in sizes[start : start + room]:
                cells += grid, size, 0
                grid += -(-size // _BYTES_PER_BLOCK)
            layout = struct.Struct(f"{len(cells)}q{24 * (room - count)}x{count}q{8 * (room - count + _NUMBERS)}x")
            self._launches.append((slice(start, start + room), cells, grid + 1, layout.pack))

    def __call__(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        for part, fixed, grid, pack in self._launches:
            cells = fixed.copy()  # Another thread may be here too.
            cells[7::3] = targets[part]
            self._kernel(grid, THREADS, pack(*cells, *sources[part]))


def deliver(results: Sequence[Array], numbers: Numbers, first: int) -> None:
    """Copy dense arrays to the addresses that `numbers` hold from `first` on. A float64 holds any address exactly."""
    room = _FEW_COPIES if len(results) <= _FEW_COPIES else _MANY_COPIES
    for start in range(0, len(results), room):
        kernel, grid, job = _job(results[start : start + room], room, False, numbers, first + start, 0)
        kernel(grid, THREADS, addressing(job, results[start : start + room]))
