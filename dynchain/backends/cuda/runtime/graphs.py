"""Stream capture into CUDA graphs, and the memory that arrays get meanwhile."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p
from typing import Any, Self

from dynchain.backends.cuda.runtime import driver, reserved, seams
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel
from dynchain.backends.ir.views import EVERYWHERE, Span
from dynchain.utils._dtypes import Array, Shape

_SMALL_BYTES = 1 << 20


def is_spoilt_capture(error: BaseException) -> bool:
    """Whether it is what a capture meets after a forbidden call, which may have been another thread's."""
    text = str(error).lower().replace("_", "")
    return "captureinvalidated" in text or "capture has been spoilt" in text


@contextlib.contextmanager
def placing(place: Callable[[int], tuple[int, Any]]) -> Iterator[None]:
    """This thread's new arrays lie where `place(size)` says. It gives an address, and an object for the array to hold.

    `place` itself gets its memory as usual.
    """
    cuda, device_id = runtime.xp.cuda, runtime.device_id()
    usual = cuda.get_allocator()

    def allocate(size: int) -> Any:
        if not size:
            return usual(size)
        with cuda.using_allocator(usual):
            address, owner = place(size)
        return cuda.MemoryPointer(cuda.UnownedMemory(address, size, owner, device_id), 0)

    with cuda.using_allocator(allocate):
        yield


def ordinary_work() -> Callable[[], Any]:
    """Gives a context manager that returns, from within a later capture, to the present stream and allocator."""
    stream, cuda = runtime.stream(), runtime.xp.cuda
    allocator = cuda.get_allocator()

    @contextlib.contextmanager
    def ordinary() -> Iterator[None]:
        with stream, cuda.using_allocator(allocator):
            yield

    return ordinary


def view(base: Array, offset: int, shape: Shape, dtype: Any, strides: Shape | None = None) -> Array:
    """An array on the memory of `base`, whose first element lies `offset` bytes after that one's."""
    return runtime.xp.ndarray(shape, dtype, base.data + offset, strides)


def allocation_of(array: Array) -> Span:
    """Where the arrays that may overlap it lie. Only a pool's memory tells."""
    memory = array.data.mem
    return (memory.ptr, memory.ptr + memory.size) if type(memory).__name__ == "PooledMemory" else EVERYWHERE


class _Lease:
    """Lives for as long as some array uses the memory."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory


class _PooledBlocks:
    """Real memory, with the methods of `reserved.ReservedBlocks`."""

    def __init__(self) -> None:
        cuda = runtime.xp.cuda
        blocks: list[Any] = []

        def allocate(size: int) -> Any:
            # Held, because a pool that runs short frees its idle blocks.
            blocks.append(cuda.MemoryPointer(cuda.Memory(size), 0))
            return blocks[-1]

        self._blocks, self._pool = blocks, cuda.MemoryPool(allocate)
        self.malloc = self._pool.malloc

    def keep_only(self, addresses: Sequence[int]) -> int:
        self._blocks[:] = [x for x in self._blocks if any(0 <= at - x.ptr < x.mem.size for at in addresses)]
        self._pool.free_all_blocks()
        return sum(block.mem.size for block in self._blocks)


class PrivateMemory:
    """Addresses for the arrays of a step that is being recorded.

    Most are given back afterwards. Foreign work keeps its own, and in the ordinary pool a later array would get those.
    """

    def __init__(self) -> None:
        # Two, because a small array that has to stay would otherwise keep a large block with it.
        large = reserved.ReservedBlocks if reserved.is_supported(runtime.device_id()) else _PooledBlocks
        self._pools: list[Any] = [_PooledBlocks(), large()]

    @contextlib.contextmanager
    def allocating(self, note: Callable[[int, int, Any], None]) -> Iterator[None]:
        """`note` gets each allocation's address and size, and an object that lives while it is in use."""
        cuda, device_id = runtime.xp.cuda, runtime.device_id()

        def allocate(size: int) -> Any:
            lease = _Lease(self._pools[size > _SMALL_BYTES].malloc(size))
            if not size:
                return lease.memory
            note(lease.memory.ptr, size, lease)
            return cuda.MemoryPointer(cuda.UnownedMemory(lease.memory.ptr, size, lease, device_id), 0)

        runtime.stream().synchronize()
        runtime.xp.get_default_memory_pool().free_all_blocks()  # The warm-up's temporaries would double the peak.
        with cuda.using_allocator(allocate):
            yield

    def keep_only(self, addresses: Sequence[int]) -> int:
        """Free the blocks that have none of `addresses`, and give the size of the others."""
        return sum(pool.keep_only(addresses) for pool in self._pools)


class Graph:
    """Owns the driver's `graph`."""

    def __init__(self, graph: int) -> None:
        self.graph = graph
        weakref.finalize(self, runtime.xp.cuda.runtime.graphDestroy, graph).atexit = False

    @functools.cached_property
    def _launch(self) -> functools.partial[None]:
        calls = runtime.xp.cuda.runtime
        executable = calls.graphInstantiate(self.graph)
        weakref.finalize(self, calls.graphExecDestroy, executable).atexit = False
        return functools.partial(calls.graphLaunch, executable)

    def instantiate(self) -> None:
        """Ahead of the first launch, which then cannot fail for want of memory."""
        self._launch  # noqa: B018

    def launch(self) -> None:
        self._launch(runtime.stream().ptr)

    def opened_by(self, kernel: Kernel, grid: int, size: int) -> Callable[[bytes], Callable[[], None]]:
        """A copy that runs `kernel` first. The function takes that one's struct, and gives what launches the copy."""
        copy = Graph(driver.copy_of(self.graph))
        give, launch = seams.Opening(copy.graph, kernel, grid, size).give, copy.launch
        executable = c_void_p(copy._launch.args[0])

        def prepared(argument: bytes) -> Callable[[], None]:
            give(executable, argument)
            return launch

        return prepared


class Capture:
    """Inside its block, this thread's GPU work goes into a graph and does not run. `graph` has it afterwards.

    Work can be put on further `lanes`, which run beside the first. The last lane has priority.
    """

    def __init__(self, lanes: int = 1) -> None:
        stream = runtime.xp.cuda.Stream
        self._streams = [stream(non_blocking=True, priority=-(0 < i == lanes - 1)) for i in range(lanes)]
        self._used: set[int] = set()
        self.graph: Any = None

    def __enter__(self) -> Self:
        runtime.stream().synchronize()  # A thread that waits for the device has to be out of the driver soon.
        try:
            reserved.open_captures.add(self)
            driver.begin_capture(self._streams[0].__enter__().ptr)
            self._start = self.mark(0) if len(self._streams) > 1 else None
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        main = self._streams[0]
        try:
            # Ending a broken capture fails, but does end it.
            with contextlib.suppress(*[RuntimeError] * (kind is not None)):
                try:
                    for lane in self._used - {0}:
                        main.wait_event(self.mark(lane))
                finally:
                    self.graph = Graph(driver.end_capture(main.ptr))
                if kind is None and len(self._streams) > 1:
                    seams.tighten(self.graph.graph)
                    self.graph.instantiate()
        finally:
            main.__exit__(kind, *error)
            reserved.open_captures.discard(self)
            reserved.release_retired()

    def has_work(self) -> bool:
        return bool(driver.nodes_of(driver.capture_state(self._streams[0].ptr)[0]))

    def take(self) -> Any:
        """The graph of what has been captured so far, and its `addresses_in`; or None. The capture goes on afresh."""
        if not self.has_work():
            return None
        graph = Graph(driver.end_capture(self._streams[0].ptr, begins_anew=True))
        return graph, driver.addresses_in(graph.graph)

    def insert(self, piece: Any) -> None:
        """Add a graph that `take` gave, as the current stream's next work."""
        driver.append_child(runtime.stream().ptr, piece.graph)

    def on(self, lane: int, after: Sequence[Any]) -> Any:
        """A context manager, in which work goes to `lane` and follows the marks `after`."""
        stream = self._streams[lane]
        for mark in [self._start] * (lane not in self._used and lane > 0) + [*after]:
            stream.wait_event(mark)
        self._used.add(lane)
        return stream

    def mark(self, lane: int) -> Any:
        """Stands for all work on `lane` so far."""
        return self._streams[lane].record(runtime.xp.cuda.Event(disable_timing=True))
