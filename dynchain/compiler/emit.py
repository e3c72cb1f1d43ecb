"""Turns an optimised program into kernels, memory and one CUDA graph."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.codegen.fused import generate
from dynchain.backends.cuda.runtime import blas, graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, generated, load
from dynchain.backends.ir.program import (
    Batch,
    Call,
    Foreign,
    FusedMatmul,
    Group,
    Instruction,
    Launcher,
    Matmul,
    Program,
)
from dynchain.backends.ir.views import Buffer, View
from dynchain.compiler.passes.memory import plan_memory
from dynchain.compiler.passes.streams import LANES, Place, plan_lanes
from dynchain.utils._dtypes import Array

Address = Callable[[View], int]
Generated = Group | Batch | FusedMatmul


class _Prepared(NamedTuple):
    """`bind(address, workspace)` gives the function that launches an instruction, once memory has been placed."""

    bind: Callable[[Address, Buffer | None], Callable[[], Any]]
    workspace: int = 0
    kernel: Any = None


class Emitted:
    """A program with its memory and its graph. `launch()` runs it on the current stream.

    `allocate(size)` gives the memory, which programs that never run at once may share.
    """

    def __init__(self, program: Program, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or (lambda size: runtime.empty(size, numpy.uint8))
        self.plan(program)
        self.place()

    def plan(self, program: Program) -> None:
        """Take this program, for which `place` has yet to be called."""
        prepared = _prepare_all(program.instructions)
        workspaces = [Buffer(each.workspace) if each.workspace else None for each in prepared]
        arena = plan_memory(program, workspaces)
        self._places = plan_lanes(program, arena.waits, LANES)
        self.program, self._prepared, self._workspaces, self._arena = program, prepared, workspaces, arena

    def place(self) -> None:
        """Get memory, and make the graph for it."""
        self.memory: Array = self._allocate(self._arena.size)
        self._launches = self._bound(self.address)
        self.graph = self._capture(self._launches, self._places)
        self.launch: Any = self.graph.launch

    def with_buffers_at(self, addresses: Mapping[Buffer, int]) -> Callable[[], None]:
        """What launches another graph of the program, in which these temporaries lie outside the arena."""
        launches = self._bound(lambda x: addresses[x.buffer] + x.offset if x.buffer in addresses else self.address(x))
        graph = self._capture(launches, self._places)
        return lambda kept=launches: graph.launch()  # type: ignore[misc]  # Those own the tables that batches read.

    def _bound(self, address: Address) -> list[Callable[[], Any]]:
        return [each.bind(address, space) for each, space in zip(self._prepared, self._workspaces)]

    def release(self) -> None:
        """Let go of both, until `place` is called again."""
        self.memory = self.graph = self.launch = None
        self._launches = []

    def address(self, view: View) -> int:
        buffer = view.buffer
        start = runtime.pointer(self.memory) + self._arena.offsets[buffer] if buffer.is_temporary else buffer.address
        return start + view.offset

    def _capture(
        self, launches: Sequence[Any], places: Sequence[Place], between: Callable[[int], None] = lambda at: None
    ) -> Any:
        """`between(at)` is called after each instruction, and with -1 before the first."""
        awaited, marks = {at for place in places for at in place.after}, dict[int, Any]()
        with graphs.Capture(LANES + 1) as capture:
            between(-1)
            for at, (each, launch, (lane, after)) in enumerate(zip(self.program.instructions, launches, places)):
                with capture.on(lane, [marks[i] for i in after]):
                    capture.insert(each.graph) if type(each) is Foreign else launch()
                    between(at)
                if at in awaited:
                    marks[at] = capture.mark(lane)
        return capture.graph

    def launch_timed(self) -> list[float]:
        """Run it with one kernel at a time, and give each instruction's seconds."""
        count, note_time = len(self._launches), load("arrays/trials.cu").note_time
        times = runtime.empty(count + 2, numpy.int64)

        def between(at: int) -> None:
            for cell in range(at + 1, at + 2 + (at == count - 1)):  # The last interval is that of nothing at all.
                note_time(1, 1, times[cell:])

        note_time.build()
        self._capture(self._launches, [Place(0, ())] * count, between).launch()
        *intervals, idle = numpy.diff(times.tolist()) * 1e-9
        return [max(interval - idle, 0.0) for interval in intervals]


def workspace_of(instruction: Instruction) -> int:
    return _called(instruction).workspace


def kernel_of(instruction: Generated) -> Kernel:
    return _generated(instruction).kernel


def bound_to(instructions: Sequence[Instruction], address: Address) -> list[Callable[[], Any]]:
    """Their launches, outside any graph. `address` is asked for workspaces too."""
    return [
        each.bind(address, Buffer(each.workspace) if each.workspace else None) for each in _prepare_all(instructions)
    ]


def _prepare_all(instructions: Sequence[Instruction]) -> list[_Prepared]:
    """Kernels are compiled on other threads, while this one has the libraries make their plans and times those."""
    prepared: dict[Instruction, _Prepared] = {}
    for each in sorted(instructions, key=lambda each: not isinstance(each, Generated)):
        prepared[each] = _generated(each) if isinstance(each, Generated) else _called(each)
        if kernel := prepared[each].kernel:
            kernel.start_building()
    for kernel in filter(None, [each.kernel for each in prepared.values()]):
        kernel.build()
    return [prepared[each] for each in instructions]


def _generated(instruction: Generated) -> _Prepared:
    if isinstance(instruction, FusedMatmul):
        parts = [instruction.template.generate(instruction)]
    else:
        groups = instruction.groups if isinstance(instruction, Batch) else (instruction,)
        parts = [generate(group, group.tiling, len(groups) > 1) for group in groups]
    first, grid = parts[0], sum(part.grid for part in parts)
    kernel = getattr(generated(first.source, first.shared_bytes), first.name)

    def bind(address: Address, workspace: Buffer | None) -> Callable[[], Any]:
        jobs = b"".join([part.job(address) for part in parts])
        if len(parts) == 1:
            return functools.partial(kernel, grid, first.threads, jobs)
        places = [numpy.stack([numpy.full(part.grid, i), numpy.arange(part.grid)], 1) for i, part in enumerate(parts)]
        tables = numpy.frombuffer(jobs, numpy.int64), numpy.concatenate(places).astype(numpy.int32)
        return functools.partial(kernel, grid, first.threads, *map(runtime.xp.array, tables))

    return _Prepared(bind, 0, kernel)


def _called(instruction: Instruction) -> _Prepared:
    if isinstance(instruction, Matmul):
        launcher = blas.launcher(instruction)
        views = tuple(filter(None, (instruction.a, instruction.b, instruction.bias, instruction.result)))
    elif isinstance(instruction, Call):
        launcher = instruction.prepare(views := instruction.inputs + instruction.outputs)
    else:
        launcher, views = Launcher(lambda: None), ()

    def bind(address: Address, workspace: Buffer | None) -> Callable[[], Any]:
        scratch = [View(workspace, 0, (), (), numpy.dtype("u1"))] if workspace else []
        return functools.partial(launcher.launch, *map(address, itertools.chain(views, scratch)))

    return _Prepared(bind, launcher.workspace, launcher.kernel)
