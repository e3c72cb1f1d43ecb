"""Addresses with next to no memory behind them, for arrays that are only being recorded.

No work runs during a recording, so its large arrays can all be the same few pages. The addresses have to be mapped to
something, since the driver checks those of a captured copy or fill.
"""

import collections
import contextlib
import functools
import gc
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any

from dynchain.backends.cuda.runtime import driver
from dynchain.backends.cuda.runtime.cupy_calls import runtime

_SMALL_PAGE, _LARGE_PAGE = 2 << 20, 32 << 20
_ON_A_DEVICE, _PINNED, _READ_AND_WRITE, _SUPPORTS_RESERVING, _OUT_OF_MEMORY = 1, 1, 3, 102, 2


@functools.cache
def is_supported(device_id: int) -> bool:
    answer = c_int()
    return not driver.library().cuDeviceGetAttribute(byref(answer), _SUPPORTS_RESERVING, device_id) and answer.value > 0


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(driver.library(), name)(*arguments):
        raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"{name} gave the CUDA error {status}")


class _Pages:
    """Physical memory."""

    everywhere: "weakref.WeakSet[_Pages]" = weakref.WeakSet()

    def __init__(self, size: int, device_id: int) -> None:
        self.size, self.handle = size, c_uint64()
        properties = (c_int * 8)(_PINNED, 0, _ON_A_DEVICE, device_id)
        _call("cuMemCreate", byref(self.handle), c_size_t(size), properties, c_uint64(0))
        weakref.finalize(self, driver.library().cuMemRelease, self.handle).atexit = False
        self.everywhere.add(self)


def bytes_in_use() -> int:
    """The memory behind all reserved addresses, which CuPy's pools do not count."""
    return sum(pages.size for pages in _Pages.everywhere)


class _Range:
    def __init__(self, size: int, pages: _Pages, device_id: int) -> None:
        start = c_uint64()
        _call("cuMemAddressReserve", byref(start), c_size_t(size), c_size_t(0), c_uint64(0), c_uint64(0))
        self.ptr, self.size, self._device_id = start.value, size, device_id
        self._mapped: list[tuple[c_uint64, c_size_t]] = []
        weakref.finalize(self, _release, start, c_size_t(size), self._mapped).atexit = False
        self._map(pages)
        self.has_own_memory = False

    def get_own_memory(self) -> None:
        if not self.has_own_memory:
            self._map(_Pages(self.size, self._device_id))
            self.has_own_memory = True

    def _map(self, pages: _Pages) -> None:
        """Put `pages` behind it, as often as they fit."""
        _unmap(self._mapped)
        self._pages = pages
        for address in range(self.ptr, self.ptr + self.size, pages.size):
            piece = c_uint64(address), c_size_t(pages.size)
            _call("cuMemMap", *piece, c_size_t(0), pages.handle, c_uint64(0))
            self._mapped.append(piece)
        access = (c_int * 3)(_ON_A_DEVICE, self._device_id, _READ_AND_WRITE)
        _call("cuMemSetAccess", c_uint64(self.ptr), c_size_t(self.size), access, c_size_t(1))


def _unmap(pieces: list[tuple[c_uint64, c_size_t]]) -> None:
    while pieces:
        driver.library().cuMemUnmap(*pieces.pop())


def _release(start: c_uint64, size: c_size_t, pieces: list[tuple[c_uint64, c_size_t]]) -> None:
    _unmap(pieces)
    driver.library().cuMemAddressFree(start, size)


class _Loan:
    everywhere: "weakref.WeakSet[_Loan]" = weakref.WeakSet()

    def __init__(self, block: _Range, idle: list[_Range]) -> None:
        self.ptr, self.block, self._idle = block.ptr, block, idle
        self.everywhere.add(self)

    def __del__(self) -> None:
        self._idle.append(self.block)


def give_memory_to_survivors() -> None:
    """After recordings that were abandoned. A library may have cached scratch space that it got during one."""
    if not all(loan.block.has_own_memory for loan in list(_Loan.everywhere)):
        gc.collect()
        for loan in list(_Loan.everywhere):
            loan.block.get_own_memory()


class ReservedBlocks:
    """`malloc(size).ptr` is in use for as long as that object lives."""

    def __init__(self) -> None:
        self._device_id = runtime.device_id()
        self._shared: dict[int, _Pages] = {}
        self._idle: dict[int, list[_Range]] = collections.defaultdict(list)
        self._all: list[_Range] = []

    def malloc(self, size: int) -> _Loan:
        page = _LARGE_PAGE if size > 2 * _LARGE_PAGE else _SMALL_PAGE
        idle = self._idle[size := size + -size % page]
        if not idle:
            if page not in self._shared:
                self._shared[page] = _Pages(page, self._device_id)
            idle.append(_Range(size, self._shared[page], self._device_id))
            self._all += idle
        return _Loan(idle.pop(), idle)

    def keep_only(self, addresses: Sequence[int]) -> int:
        """Give memory of their own to the blocks that have one of `addresses`, and drop the rest. Gives the bytes."""
        self._all = [block for block in self._all if any(0 <= at - block.ptr < block.size for at in addresses)]
        for idle in self._idle.values():
            idle.clear()
        self._shared.clear()
        for block in self._all:
            block.get_own_memory()
        if self._all:  # Unmapping does not wait for the graph that uses them.
            weakref.finalize(self, _retire, self._device_id, self._all).atexit = False
        return sum(block.size for block in self._all)


open_captures: set[object] = set()
"""Those of every thread. To wait for the device would spoil them, and a finalizer can run inside any."""
_retired: list[tuple[int, list[_Range]]] = []


def _retire(device_id: int, blocks: list[_Range]) -> None:
    _retired.append((device_id, blocks))
    release_retired()


def release_retired() -> None:
    with contextlib.suppress(IndexError):
        while not open_captures:
            device_id, blocks = _retired.pop()
            with contextlib.suppress(RuntimeError):
                runtime.using_device(device_id).synchronize()
            blocks.clear()
