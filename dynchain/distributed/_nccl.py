"""Sums and gathers of GPU arrays through NCCL. They never involve the host, so a CUDA graph can capture them."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Launcher
from dynchain.backends.ir.recorder import scope
from dynchain.distributed._departures import nccl_calls
from dynchain.utils._dtypes import Array

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64")

# Destroying a communicator waits until no CUDA graph uses it, which would hang the exit. So these are never freed.
_used_in_graphs: set[int] = set()


class Nccl:
    """One rank's end of a NCCL communicator on the current GPU. All ranks of `objects` must make it together."""

    def __init__(self, objects: Any, host: str) -> None:
        from cupy.cuda import nccl

        if not nccl.available:
            raise ImportError(
                "The 'pure_nccl' communicator needs NCCL: install nvidia-nccl-cu12 or nvidia-nccl-cu13 to match CuPy, "
                "or use the 'naive' communicator"
            )
        self._nccl, self._device = nccl, runtime.xp.cuda.Device()
        cards = objects.allgather(f"{self._device.pci_bus_id} of {host}")
        if shared := [card for card in cards if cards.count(card) > 1]:
            raise RuntimeError(
                f"NCCL needs a GPU for each rank, and several ranks use {shared[0]}. Put each model on the GPU "
                "comm.intra_rank, or share a GPU through the 'naive' communicator"
            )
        identity = objects.bcast(nccl.get_unique_id() if objects.rank == 0 else None)
        self._communicator = nccl.NcclCommunicator(objects.size, identity, objects.rank)
        self._rank, self._name = objects.rank, repr(identity)
        nccl_calls[self._name] = 0
        self._stream = runtime.xp.cuda.Stream(non_blocking=True, priority=-1)
        self._turn = runtime.empty(1, "uint8")
        """Every recorded call claims to write this, so that all ranks keep them in one order."""

    def start_sum(self, array: Array) -> Callable[[], None]:
        """Sum a contiguous array in place on a side stream. The result makes the current stream wait for that."""
        size, kind = array.size, self._kind(array)

        def launch(stream: int, address: int) -> None:
            self._communicator.allReduce(address, address, size, kind, self._nccl.NCCL_SUM, stream)

        return self._start("allreduce", launch, array)

    def start_scatter(self, whole: Array, part: Array, bounds: Sequence[int]) -> Callable[[], None]:
        """Begin to give each rank's `part` the sum of `whole[bounds[rank] : bounds[rank + 1]]`."""
        kind, width, communicator, add = self._kind(whole), whole.itemsize, self._communicator, self._nccl.NCCL_SUM

        def launch(stream: int, whole: int, part: int) -> None:
            if isinstance(bounds, range):
                communicator.reduceScatter(whole, part, bounds.step, kind, add, stream)
                return
            with self._by_root(bounds, whole, part, width) as parts:
                for root, count, in_whole, own in parts:
                    communicator.reduce(in_whole, own, count, kind, add, root, stream)

        return self._start("reduce_scatter", launch, whole, part)

    def start_gather(self, part: Array, whole: Array, bounds: Sequence[int]) -> Callable[[], None]:
        """Begin to fill `whole[bounds[rank] : bounds[rank + 1]]` with each rank's `part`."""
        kind, width, communicator = self._kind(whole), whole.itemsize, self._communicator

        def launch(stream: int, part: int, whole: int) -> None:
            if isinstance(bounds, range):
                communicator.allGather(part, whole, bounds.step, kind, stream)
                return
            with self._by_root(bounds, whole, part, width) as parts:
                for root, count, in_whole, own in parts:
                    communicator.broadcast(own, in_whole, count, kind, root, stream)

        return self._start("allgather", launch, part, whole)

    @contextlib.contextmanager
    def _by_root(self, bounds: Sequence[int], whole: int, part: int, width: int) -> Iterator[list[tuple[int, ...]]]:
        """NCCL scatters and gathers only equal parts, so others take a group of calls, one for each rank that has any.

        Gives each one's root, count, address in the whole, and address of the part, which only the root uses.
        """
        parts: list[tuple[int, ...]] = []
        for root, (start, stop) in enumerate(itertools.pairwise(bounds)):
            at = whole + start * width
            parts += [(root, stop - start, at, part if root == self._rank else at)] * (start < stop)
        self._nccl.groupStart()
        try:
            yield parts
        finally:
            self._nccl.groupEnd()

    def _kind(self, array: Array) -> int:
        if array.device.id != self._device.id:
            raise ValueError(f"This rank uses NCCL on GPU {self._device.id}, got an array on GPU {array.device.id}")
        return getattr(self._nccl, f"NCCL_{array.dtype.name.upper()}")

    def _start(self, name: str, launch: Callable[..., None], *arrays: Array) -> Callable[[], None]:
        """`launch` takes a stream and the arrays' addresses, and writes to the last."""
        if scope.recorder is None:
            nccl_calls[self._name] += 1
            return self._run(launch, arrays)
        if id(self._communicator) not in _used_in_graphs:
            _used_in_graphs.add(id(self._communicator))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))
        if all(array.size for array in arrays):
            launcher = Launcher(lambda *addresses: launch(runtime.stream().ptr, *addresses[:-1]))
            scope.recorder.call(name, lambda views: launcher, arrays[:-1], (arrays[-1], self._turn), communicates=True)
        return lambda: None

    def _run(self, launch: Callable[..., None], arrays: Sequence[Array]) -> Callable[[], None]:
        cuda = runtime.xp.cuda
        with cuda.Device(self._device.id):
            stream = cuda.get_current_stream()
            self._stream.wait_event(stream.record(cuda.Event(disable_timing=True)))
            launch(self._stream.ptr, *map(runtime.pointer, arrays))
            done = self._stream.record(cuda.Event(disable_timing=True))

        def finish() -> None:
            with arrays[0].device:  # This also keeps the arrays out of the memory pool until now.
                stream.wait_event(done)

        return finish

    def close(self) -> None:
        self._device.synchronize()
        if id(self._communicator) not in _used_in_graphs:
            self._communicator.destroy()
