"""The memory that the recordings of one function share. Only one of them runs at a time."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from dynchain.backends import faults
from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.intake import Numbers
from dynchain.compiler.stopgaps import Stopgaps
from dynchain.utils._dtypes import Array

_ALIGNMENT, _SMALLEST_BLOCK = 512, 1 << 20


def nobody() -> None:
    """Stands for a dead reference."""


class Memory:
    """An arena for temporaries, and blocks for the arrays whose addresses cannot change."""

    def __init__(self, lock: Any) -> None:
        self.lock, self.numbers = lock, Numbers()
        faults.flags(runtime.device_id())  # These must not be first made in a graph's memory.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        """The recordings that have to `release` the arena when a larger one is needed."""
        self.homes = weakref.WeakValueDictionary[Any, Array]()
        """For the arrays that are rebound again and again."""
        self.stopgaps = Stopgaps()
        self._backward: Memory | None = None
        self.lender: Any = None
        """The recording whose gradients lie in the arena."""
        self.occupant: Callable[[], Any] = nobody
        """A reference to the call whose backward needs what lies in the blocks."""
        self._arena: Array = None
        self.arena_span = 0, 0
        self._blocks: list[weakref.ref[_Block]] = []

    def arena(self, size: int) -> Array:
        if self._arena is None or size > self._arena.nbytes:
            self.drop_arena()
            self._arena = runtime.empty(size, numpy.uint8)
            self.arena_span = (start := runtime.pointer(self._arena)), start + size
        return self._arena

    @property
    def arena_bytes(self) -> int:
        return self.arena_span[1] - self.arena_span[0]

    def drop_arena(self) -> None:
        for user in self.users:
            user.release()
        self._arena, self.arena_span = None, (0, 0)

    def for_backward(self) -> "Memory":
        self._backward = self._backward or Memory(self.lock)
        return self._backward

    def vacate(self) -> None:
        """Before anything else is written to the blocks."""
        if (call := self.occupant()) is not None:
            call.move_out()
        self.occupant = nobody


class _Block:
    def __init__(self, size: int) -> None:
        self.array = runtime.empty(size, numpy.uint8)
        self.start, self.size = runtime.pointer(self.array), size


class _Lease:
    """Lives for as long as some array uses the memory."""

    def __init__(self, block: _Block) -> None:
        self.block = block


class Placement:
    """Gives one recording's arrays their addresses in the shared blocks. It serves as `graphs.PrivateMemory` does."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._blocks = [block for each in memory._blocks if (block := each()) is not None]
        memory._blocks = list(map(weakref.ref, self._blocks))
        self._is_first = not self._blocks
        self._free = [(block.start, block.size, block) for block in self._blocks]
        self._returned: list[tuple[int, int, _Block]] = []
        self._leases: dict[int, tuple[int, weakref.ref[_Lease]]] = {}

    def _place(self, size: int) -> tuple[int, _Lease]:
        self._take_back()
        room = size + -size % _ALIGNMENT
        if not (fitting := [each for each in self._free if each[1] >= room]):
            # With some room to spare, larger shapes to come will mostly fit the same blocks.
            block = _Block(max(room if self._is_first else 1 << (room - 1).bit_length(), _SMALLEST_BLOCK))
            self._blocks.append(block)
            self._memory._blocks.append(weakref.ref(block))
            self._free += (fitting := [(block.start, block.size, block)])
        start, length, block = chosen = min(fitting, key=lambda each: each[1])
        self._free.remove(chosen)
        self._free += [(start + room, length - room, block)] * (length > room)
        lease, returned = _Lease(block), self._returned
        self._leases[start] = size, weakref.ref(lease, lambda _: returned.append((start, room, block)))
        return start, lease

    def _take_back(self) -> None:
        while self._returned:
            start, length, block = self._returned.pop()
            for neighbour in [
                x for x in self._free if x[2] is block and (x[0] == start + length or x[0] + x[1] == start)
            ]:
                self._free.remove(neighbour)
                start, length = min(start, neighbour[0]), length + neighbour[1]
            self._free.append((start, length, block))

    def empty(self, size: int) -> Array:
        """Bytes that the recording takes for an array from before it."""
        with graphs.placing(self._place):
            return runtime.empty(size, numpy.uint8)

    @contextlib.contextmanager
    def allocating(self, note: Callable[[int, int, Any], None]) -> Iterator[None]:
        def place(size: int) -> tuple[int, _Lease]:
            address, lease = self._place(size)
            note(address, size, lease)
            return address, lease

        with graphs.placing(place):
            yield

    def in_use(self) -> list[tuple[int, int]]:
        """The address and the size of each allocation that an array still uses."""
        return sorted((start, size) for start, (size, lease) in self._leases.items() if lease() is not None)

    def keep_only(self, addresses: Sequence[int]) -> int:
        self._blocks = [x for x in self._blocks if any(0 <= at - x.start < x.size for at in addresses)]
        self._leases = {start: each for start, each in self._leases.items() if each[1]() is not None}
        self._free, self._returned[:] = [], []
        return sum(block.size for block in self._blocks)
