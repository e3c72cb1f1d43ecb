"""CUDA graphs, each with memory of its own, and the launch that moves data in and out of one."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from dynchain.backends.cuda._kernel import THREADS, load
from dynchain.backends.cuda._runtime import runtime
from dynchain.backends.cuda._side_stream import side_stream
from dynchain.utils._dtypes import Array

_COPIES, _NUMBERS, _BYTES_PER_BLOCK = 32, 32, THREADS * 64
_COPY_TABLE, _NUMBER_TABLE = (numpy.dtype((numpy.void, size)) for size in (32 * _COPIES, 8 * _NUMBERS))


@contextlib.contextmanager
def watching_allocations(allocate: Any = None) -> Iterator[Callable[[Array], bool]]:
    """Gives a function that tells whether an array's memory was allocated by this thread inside the block."""
    cuda, addresses = runtime.xp.cuda, set()
    allocate = allocate or cuda.get_allocator()

    def noting(size: int) -> Any:
        memory = allocate(size)
        addresses.add(memory.mem.ptr)
        return memory

    with cuda.using_allocator(noting):
        yield lambda array: array.data.mem.ptr in addresses


class Graph:
    """GPU work that is recorded once and launched many times.

    Its temporaries come from a private pool: in the ordinary one, a later array would get an address that the graph
    still writes to.
    """

    def __init__(self) -> None:
        cuda = runtime.xp.cuda
        blocks: list[Any] = []

        def allocate(size: int) -> Any:
            # Held for good, because a pool that runs short frees its idle blocks, and the graph still uses those.
            blocks.append(cuda.MemoryPointer(cuda.Memory(size), 0))
            return blocks[-1]

        self._pool = cuda.MemoryPool(allocate)
        self._stream, self._side = cuda.Stream(non_blocking=True), cuda.Stream(non_blocking=True)
        self._graph: Any = None

    @property
    def bytes_held(self) -> int:
        return self._pool.total_bytes()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[Array], bool]]:
        """Record the block's GPU work in place of the earlier one, and run none of it. Gives `watching_allocations`."""
        runtime.xp.cuda.get_current_stream().synchronize()
        runtime.xp.get_default_memory_pool().free_all_blocks()  # The warm-up's temporaries would double the peak.
        self._graph = None
        with self._stream, watching_allocations(self._pool.malloc) as is_new:
            self._stream.begin_capture()
            side_stream.stream = self._side
            try:
                yield is_new
            except BaseException:
                for step in (side_stream.join, self._stream.end_capture):
                    with contextlib.suppress(RuntimeError):  # Ending a broken capture fails, but does end it.
                        step()
                raise
            finally:
                side_stream.stream = None
            self._graph = self._stream.end_capture()

    def launch(self) -> None:
        self._graph.launch(runtime.xp.cuda.get_current_stream())


class Numbers:
    """Scalars in device memory, which a graph can read anew at each launch."""

    CAPACITY = 4096

    def __init__(self) -> None:
        self.narrow, self.wide = (runtime.empty(self.CAPACITY, dtype) for dtype in (numpy.float32, numpy.float64))

    def views(self, start: int, count: int, dtype: numpy.dtype) -> tuple[Array, ...]:
        cells = self.wide if dtype == numpy.float64 else self.narrow
        return tuple(cells[i, ...] for i in range(start, start + count))


def transfer(
    targets: Sequence[Array], sources: Sequence[Array], numbers: Numbers, values: Sequence[float] = (), first: int = 0
) -> None:
    """Copy between dense arrays of equal layouts, and set `numbers` from position `first` on."""
    kernel, pointer = load("transfer.cu", COPIES=_COPIES, NUMBERS=_NUMBERS).transfer, runtime.pointer
    narrow, wide = pointer(numbers.narrow) + 4 * first, pointer(numbers.wide) + 8 * first
    while targets or values:
        cells: list[int] = []
        grid = 0
        for target, source in zip(targets[:_COPIES], sources):
            cells += grid, pointer(source), pointer(target), target.nbytes
            grid += -(-target.nbytes // _BYTES_PER_BLOCK)
        now = values[:_NUMBERS]
        copies = numpy.frombuffer(struct.pack(f"{len(cells)}q", *cells).ljust(_COPY_TABLE.itemsize), _COPY_TABLE)
        known = numpy.frombuffer(struct.pack(f"{len(now)}d", *now).ljust(_NUMBER_TABLE.itemsize), _NUMBER_TABLE)
        kernel(grid + 1, THREADS, len(cells) // 4, copies, len(now), known, narrow, wide)
        targets, sources, values = targets[_COPIES:], sources[_COPIES:], values[_NUMBERS:]
        narrow, wide = narrow + 4 * _NUMBERS, wide + 8 * _NUMBERS
