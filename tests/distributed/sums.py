"""What stands for NCCL where kernels run on the CPU."""

import functools
import itertools
import types

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Launcher
from dynchain.backends.ir.recorder import scope
from dynchain.distributed._nccl import Nccl
from tests.host.runner import run_or_defer


class SumsByMpi:
    """A sum fails unless it is eager on all ranks, or on all from graphs that were made together."""

    __module__ = "dynchain.distributed._nccl"

    def __init__(self, comm):
        self.mpi, self.graphs = comm.mpi_comm.Dup(), itertools.count()

    def start_sum(self, array):
        shape, dtype = array.shape, array.dtype

        def add(address, graph):
            assert len(set(self.mpi.allgather(graph))) == 1
            total = runtime.array_at(address, shape, dtype, None)
            total[...] = self.mpi.allreduce(total)

        def prepare(views):
            return Launcher(functools.partial(run_or_defer, functools.partial(add, graph=next(self.graphs))))

        if scope.recorder is None:
            add(runtime.pointer(array), None)
        else:
            scope.recorder.call("allreduce", prepare, (), (array,), communicates=True)
        return lambda: None


class NcclByMpi(Nccl):
    """The real class, over a library that does what NCCL's manual says of each call. A dtype is its own code."""

    __module__ = "dynchain.distributed._nccl"

    def __init__(self, comm):
        self._communicator, self._rank, self._turn = _Library(comm.mpi_comm.Dup()), comm.rank, runtime.empty(1, "uint8")
        self._name = "by MPI"
        self._nccl = types.SimpleNamespace(NCCL_SUM="sum", groupStart=lambda: None, groupEnd=lambda: None)

    def _kind(self, array):
        return array.dtype

    def _run(self, launch, arrays):
        launch(0, *map(runtime.pointer, arrays))
        return lambda: None


class _Library:
    def __init__(self, mpi):
        self.mpi = mpi

    def _exchange(self, call, source, sent, target, received, dtype, combine):
        """`received` elements at `target` get what `combine` makes of all ranks' `sent` elements at `source`."""

        def work():
            calls, arrays = zip(
                *self.mpi.allgather((call, numpy.array(runtime.array_at(source, (sent,), dtype, None))))
            )
            assert len(set(calls)) == 1, calls
            if received:
                runtime.array_at(target, (received,), dtype, None)[...] = combine(arrays)

        run_or_defer(work)

    def allReduce(self, source, target, count, dtype, op, stream):
        self._exchange(("allReduce", count), source, count, target, count, dtype, sum)

    def reduceScatter(self, source, target, count, dtype, op, stream):
        own, call = slice(self.mpi.rank * count, (self.mpi.rank + 1) * count), ("reduceScatter", count)
        self._exchange(call, source, count * self.mpi.size, target, count, dtype, lambda arrays: sum(arrays)[own])

    def allGather(self, source, target, count, dtype, stream):
        self._exchange(("allGather", count), source, count, target, count * self.mpi.size, dtype, numpy.concatenate)

    def reduce(self, source, target, count, dtype, op, root, stream):
        self._exchange(("reduce", count, root), source, count, target, count * (root == self.mpi.rank), dtype, sum)

    def broadcast(self, source, target, count, dtype, root, stream):
        self._exchange(("broadcast", count, root), source, count, target, count, dtype, lambda arrays: arrays[root])
