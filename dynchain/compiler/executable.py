"""One step's GPU work: recorded as a program, optimised, and emitted as a graph."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import graphs, hopper, seams, tuning
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Program
from dynchain.backends.ir.recorder import Recorder, scope
from dynchain.backends.ir.views import EVERYWHERE, Buffer, Span, Storage, View
from dynchain.compiler import pipeline, trials
from dynchain.compiler.emit import Emitted
from dynchain.compiler.limit import fitted
from dynchain.compiler.results import Results, Targets
from dynchain.compiler.stopgaps import Stopgaps
from dynchain.compiler.user_code import collector_paused, user_line
from dynchain.utils._dtypes import Array

_LEEWAY = 1.02
"""A first call's program is not quite that of the later ones."""


class UnfusedWarning(UserWarning):
    """The compiler failed on a step, which is replayed launch by launch."""


class MemoryLimitError(MemoryError):
    """A step cannot be made to fit its `memory_limit`. `least` is a limit that it can."""

    def __init__(self, limit: int, least: int) -> None:
        super().__init__(limit, least)
        self.limit, self.least = limit, least

    def __str__(self) -> str:
        return f"compile: memory_limit is {self.limit} bytes, and the least that the step can do with is {self.least}"


class Executable:
    """Use `recording`, then `build`, and from then on `launch`.

    If it `keeps_bits`, every launch stays the one that an eager call makes, and only memory and lanes are planned.
    `memory` stands in for a `PrivateMemory`, and `arena` is the `allocate` of `Emitted`.
    """

    def __init__(self, keeps_bits: bool, memory: Any = None, arena: Callable[[int], Array] | None = None) -> None:
        self.keeps_bits, self.arena = keeps_bits, arena
        self._memory = memory or graphs.PrivateMemory()
        self.foreign: list[Span] = []
        """The addresses that undescribed work has been given."""
        self._kept: list[Any] = []
        self._spent: dict[int, Array] = {}
        self._returned: list[View] = []
        self._results: Results | None = None
        self.obstacles: pipeline.Obstacles = {}
        self.seconds: list[float] | None = None
        """Of each instruction, once a launch has been timed."""
        self.times_next_launch = False
        self.stopgap: Any = None
        self.excess: MemoryLimitError | None = None

    @contextlib.contextmanager
    def recording(self, saves_memory: bool = False) -> Iterator[Callable[[Array], bool]]:
        """The block's GPU work is noted, and none is run. Gives a function that tells the block's own arrays."""
        capture, device_id, ordinary = graphs.Capture(), runtime.device_id(), graphs.ordinary_work()

        def take_captured() -> Any:
            if runtime.device_id() != device_id:
                raise RuntimeError(f"it works on GPU {runtime.device_id()} as well as {device_id}")
            if (captured := capture.take()) is not None:
                self.foreign += [EVERYWHERE] if captured[1] is None else [(at, at + 1) for at in captured[1]]
            return captured

        @contextlib.contextmanager
        def aside() -> Iterator[None]:
            before, scope.recorder, scope.fusing = (scope.recorder, scope.fusing), None, None
            try:
                with ordinary():
                    yield
            finally:
                scope.recorder, scope.fusing = before

        recorder = self._recorder = Recorder(runtime.pointer, user_line, take_captured, capture.has_work)
        with self._memory.allocating(recorder.note_allocation), capture:
            scope.recorder, scope.fusing = recorder, None if self.keeps_bits else recorder
            scope.saves_memory, scope.aside = saves_memory and not self.keeps_bits, aside
            was_in_a_step, scope.in_compiled_step = scope.in_compiled_step, True
            try:
                yield self._is_new
            finally:
                scope.recorder, scope.fusing, scope.in_compiled_step = None, None, was_in_a_step
                scope.saves_memory, scope.aside = False, contextlib.nullcontext
            recorder.note_captured_work()

    def _is_new(self, array: Array) -> bool:
        return not array.size or self._recorder.temporary_at(runtime.pointer(array)) is not None

    def keep(self, arrays: Sequence[Array | None]) -> None:
        """While recording: these are to be read after each launch. `build` gives the arrays that stand for them."""
        for array in arrays:
            is_made = array is not None and array.size and self._is_new(array)
            self._kept.append(self._recorder.view(array_ops.dense(array)) if is_made else array)

    def allow_keeping_in(self, spent: Sequence[Array | None]) -> None:
        """For each array given to `keep`: None, or an input that nothing needs after a launch."""
        of_outputs = [x for kept, x in zip(self._kept, spent, strict=True) if type(kept) is View]
        self._spent = {number: x for number, x in enumerate(of_outputs) if x is not None}

    def return_to_targets(self, arrays: Sequence[Array]) -> None:
        """While recording: each launch is to leave these dense arrays at the addresses that it is given."""
        self._returned = list(map(self._recorder.view, arrays))

    def written(self) -> list[Span]:
        """While recording: addresses that include all that the work so far may write to arrays from before it."""
        self._recorder.note_captured_work()
        views = [view for each in self._recorder._instructions for view in each.writes if not view.buffer.is_temporary]
        return [(x.buffer.address + x.span[0], x.buffer.address + x.span[1]) for x in views] + self.foreign

    def build(
        self,
        rewrite: Callable[[Program], Program] = lambda program: program,
        limit: int | None = None,
        besides: int = 0,
        insists: bool = True,
        stopgaps: Stopgaps | None = None,
    ) -> list[Array | None]:
        """Whatever arrays of the recording Python still holds by now are written, where they are, by every launch.

        Its memory and `besides` bytes stay within `limit`. If they cannot, that is raised, or else left in `excess`.
        """
        for kernel in (seams.filler(), tuning.pause()):
            kernel.start_building()
        recorder = self._recorder
        if recorder.still_held():
            # What the recording made is young. A full collection takes longer with each recording that is kept.
            gc.collect(1 if scope.shapes_vary else 2)
        outputs = [view for view in self._kept if type(view) is View] + self._returned
        program, pinned = recorder.finish(outputs, graphs.allocation_of)
        self._pinned_bytes, self._arrays = self._memory.keep_only(pinned), recorder.kept
        self.recorded = program = rewrite(program)
        try:
            # A trial needs memory and kernels of its own, which a limit and shapes that vary cannot spare.
            judge = trials.faster_together if hopper.is_present() and limit is None and not scope.shapes_vary else None
            spent = {number: runtime.pointer(x) for number, x in self._spent.items() if not scope.shapes_vary}
            passes = () if self.keeps_bits else pipeline.passes(self.obstacles, judge=judge, spent=spent)
            with collector_paused():  # It would walk the whole model, again and again.
                optimised = pipeline.run(program, passes)
            if limit is not None:
                besides += recorder.pinned_bytes()
                optimised, size = fitted(program, optimised, limit - besides, self.keeps_bits)
                if size + besides > limit:
                    self.excess = MemoryLimitError(limit, math.ceil((size + besides) * _LEEWAY))
                    if insists:
                        raise self.excess
            self._emit(optimised, stopgaps if limit is None and scope.shapes_vary else None)
        except Exception as error:
            if self.excess is not None and isinstance(error, MemoryError):
                raise self.excess from None
            if graphs.is_spoilt_capture(error) or limit is not None:
                raise
            warnings.warn(f"a compiled step runs unfused, after {error!r:.500}", UnfusedWarning, stacklevel=6)
            self.emitted = Emitted(pipeline.run(program, pipeline.UNFUSED), self.arena)
        self._find_results()
        del self._recorder
        return self.outputs()

    def _find_results(self) -> None:
        if self._returned:
            self._results = Results(self.emitted, self.emitted.program.outputs[-len(self._returned) :])

    def _emit(self, program: Program, stopgaps: Stopgaps | None) -> None:
        if stopgaps is not None and (stopgap := stopgaps.find(self.recorded, program)):
            with contextlib.suppress(MemoryError):
                self.emitted, self.stopgap = Emitted(stopgap.program, self.arena), stopgap
        if self.stopgap is None:
            self.emitted = Emitted(program, self.arena)

    def end_stopgap(self) -> None:
        """`emitted.place` then makes a graph of the proper kernels."""
        stopgap, self.stopgap = self.stopgap, None
        try:
            self.emitted.plan(stopgap.proper)
        except Exception as error:
            warnings.warn(f"a compiled step runs partly unfused, after {error!r:.500}", UnfusedWarning, stacklevel=7)
        self.release()
        self._find_results()
        self.seconds = None

    def outputs(self) -> list[Array | None]:
        """The arrays for those given to `keep`, in the memory that the graph has now."""
        outputs, owner = iter(self.emitted.program.outputs), (self.emitted.memory, self._memory, self._spent)
        return [
            runtime.array_at(self.emitted.address(next(outputs)), x.shape, x.dtype, owner) if type(x) is View else x
            for x in self._kept
        ]

    @property
    def bytes_held(self) -> int:
        return self._pinned_bytes + getattr(self.emitted.memory, "nbytes", 0)

    def release(self) -> None:
        """Let go of the arena, until `emitted.place` is called."""
        self.emitted.release()
        if self._results is not None:
            self._results.forget()

    def _fixed_buffers(self) -> set[Buffer]:
        programs = [self.emitted.program, *([self.stopgap.proper] if self.stopgap else [])]
        views = [view for program in programs for view in program.outputs]
        views += [view for program in programs for each in program.instructions for view in each.reads + each.writes]
        return {view.buffer for view in views if view.buffer.storage is Storage.FIXED}

    def fixed_spans(self) -> list[Span]:
        return [(x.address, x.address + x.size) for x in self._fixed_buffers()]

    def kept_as_they_are(self) -> list[Array]:
        return [x for x in self._kept if x is not None and type(x) is not View]

    def move(self, moves: Any) -> None:
        """Some arrays from before the step lie elsewhere now. `emitted.place` then makes a graph for those."""
        self.release()
        for buffer in self._fixed_buffers():
            buffer.address = moves.address(buffer.address)
        self._arrays = list(map(moves.array, self._arrays))

    def launch(self, targets: Targets = ()) -> None:
        if self.times_next_launch:
            self.times_next_launch, self.seconds = False, self.emitted.launch_timed()
            if self._results is not None:
                self._results.copy_out(targets)
        elif self._results is None:
            self.emitted.launch()
        else:
            self._results.launch(targets)
