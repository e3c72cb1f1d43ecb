"""One version of a step, ready to stand for the calls that fit it."""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from dynchain.backends import cudnn
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.graphs import is_spoilt_capture
from dynchain.backends.cuda.runtime.intake import Intake
from dynchain.backends.ir.views import EVERYWHERE, Span
from dynchain.compiler.changing import Arithmetic, Changing, value_of
from dynchain.compiler.cupy_work import Supply
from dynchain.compiler.executable import Executable
from dynchain.compiler.guards.checks import Guards
from dynchain.compiler.guards.slots import Slot
from dynchain.compiler.homes import Homes, Moves
from dynchain.compiler.inputs import Inputs, Ranges, span
from dynchain.compiler.lending import borrowed
from dynchain.compiler.marks import Marker
from dynchain.compiler.memory import Memory, Placement
from dynchain.compiler.outputs import Outputs
from dynchain.compiler.severed import Severed
from dynchain.compiler.sharing import CHANGES_A_SHARED_CONTAINER, HostArrays, Sharing
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import contents_of, repeats_in
from dynchain.core.clock import clock
from dynchain.core.reporter import current_reporter_or_none
from dynchain.core.variable import Variable, wrap
from dynchain.utils._dtypes import Array

Fit = tuple[list[Any], list[Array], list[int]]
"""All of a call's inputs, the arguments first: their leaves, their arrays, and those ones' addresses."""
_LAUNCHES_APART, _SHORT_PROGRAM = 8, 512
"""After so many, a graph of up to so many instructions is worth a copy with the intake in it."""


class Replay:
    """`recording.record` fills it in, and calls `finish`."""

    guards: Guards
    outputs: Outputs
    stored: list[Slot]
    """Those that a call gives new values, lent gradients aside."""
    passes_on: Sequence[Variable] = ()
    """The owners of the gradients that it is given, and returns or stores."""
    cuts: list[tuple[int, Callable[[Variable], None]]]
    repeats: tuple[int, ...]
    sharing: Sharing
    host_arrays: HostArrays
    first_number: int
    compares_identities: bool
    graph: Any = None
    """What connects the results to a graph, if they have one."""
    collective_id: int = 0
    large: Sequence[int] = ()
    """The numbers of the results' blocks that the graph does not deliver by a copy."""
    written: list[Span]
    """Of the memory from before it."""
    _writes_there: bool | None = None
    _joined: Any = None
    _apart = 0
    """Launches so far of the intake before the graph."""

    def __init__(
        self,
        executable: Executable,
        tape: Tape,
        inputs: Inputs,
        arithmetic: Arithmetic,
        memory: Memory,
        supplies: list[Supply],
        placement: Placement | None,
    ) -> None:
        self.executable, self.tape, self.inputs, self.arithmetic = executable, tape, inputs, arithmetic
        self.memory, self._supplies, self.placement = memory, supplies, placement
        self.guarded_holes: list[tuple[int, Any]] = []
        self.pinned_holes: list[tuple[int, Any]] = []
        """Those that have to be the very same objects."""
        self.number_holes: list[int] = []
        self._gradients: list[Any] = []
        self.count = 0

    def note_gradients(self, slots: Sequence[Slot], books: Sequence[Slot]) -> None:
        """While the step's changes still stand."""
        self._owners = [(slot.container.owner, slot.container.owner._loss_scale) for slot in slots]
        self._owner_ids = {id(owner) for owner, _ in self._owners}
        kept = [x.container.owner for x in (*self.guards.inputs, *self.stored) if x.is_gradient]
        self._rescaled = [(owner, owner._loss_scale) for owner in kept if id(owner) not in self._owner_ids]
        self._rescaled += [each for each in self._owners if type(each[1]) is Changing]
        owners = [*[owner for owner, _ in self._owners], *kept]
        self._read_with_a_scale = [
            x for x in owners if x._grad_var is not None and x._grad_var._last_read[0] == clock.now
        ]
        """What is assigned to their gradients next keeps that scale."""
        updated: dict[int, list[dict[str, Any]]] = {}
        for slot in books:
            if slot.key == "_last_update" and (mark := slot.current()) is not slot.value:
                updated.setdefault(mark[1], []).append(slot.container)
        self._markers = [Marker(*each) for each in updated.items()]

    def finish(self) -> None:
        buffers = [each.buffer for each in self.inputs.copies]
        self._intake = Intake(buffers, self.memory.numbers, self.first_number + len(self.arithmetic.on_device))
        written = set(map(id, self.inputs.written))
        self._written = [(i, runtime.pointer(x.buffer)) for i, x in enumerate(self.inputs.copies) if id(x) in written]
        self._has_numbers = bool(self.arithmetic.values or self.arithmetic.on_device or self.arithmetic._steps)
        self._rebound = {id(slot.container) for slot in self.stored if type(slot.container) is list}
        if self.executable.arena is not None:
            self.memory.users.add(self)
        self._lend_gradients()
        self.homes = Homes(self)
        if self.graph is not None:
            self.graph.finish()
        self.is_plain = self._has_no_special_needs()

    def _has_no_special_needs(self) -> bool:
        """Whether `run_plainly` does all that `fit` and `launch` would."""
        guards, tape = self.guards, self.tape
        to_fit = self.guarded_holes, self.compares_identities, guards.identities, self._has_numbers, self.homes.copied
        to_launch = self.placement, self._supplies, self.large, self._written, tape.used_cudnn_dropout
        return (
            guards.are_all_fixed
            and self.inputs.is_direct
            and (self.graph is None or type(self.graph) is Severed)
            and not any((*to_fit, *to_launch, tape.bookkeeping, tape.communicators, self.executable.stopgap))
            and not (self._rebound or self.host_arrays.need_checking)
        )

    def release(self) -> None:
        """Gradients that it has lent keep the old arena, which nothing writes to any more."""
        self.executable.release()
        self._gradients, self._joined, self._apart = [], None, 0

    def pinned_spans(self) -> list[Span]:
        """The memory whose arrays `move` could not replace. Ranks have to capture their sums together."""
        if self.tape.communicators or self.guards.identifies_values:
            return [EVERYWHERE]
        handed_out = map(span, self.outputs.older + self.executable.kept_as_they_are())
        return [*self.executable.foreign, *handed_out, *(self.graph.pinned_spans() if self.graph else ())]

    def move(self, moves: Moves) -> None:
        self.executable.move(moves)
        starts = [moves.address(low) for low, _ in self.written]
        self.written = [(start, start + high - low) for start, (low, high) in zip(starts, self.written)]
        self.inputs.note_writes(self.written, self.guards.gpu_arrays)
        if self.graph is not None:
            self.graph.move(moves)
        self._start_afresh()

    def _start_afresh(self) -> None:
        """With another graph in the same arena, so the gradients that it has lent are still to be recalled."""
        self._joined, self._apart, self.is_plain = None, 0, self._has_no_special_needs()

    def writes_to(self, ranges: Ranges) -> bool:
        """The answer is kept, so `ranges` must always be the same."""
        if self._writes_there is None:
            self._writes_there = any(ranges.meet(*each) for each in self.written)
        return self._writes_there

    def _lend_gradients(self) -> None:
        self._gradients = [(x, borrowed(g), scale) for (x, scale), g in zip(self._owners, self.executable.outputs())]

    def run_plainly(self, leaves: list[Any], containers: list[int]) -> tuple[Any] | None:
        """`fit` and `launch` in two thirds of the time, for one that `is_plain`. None leaves the call to those two."""
        guards, tape, executable, pointer = self.guards, self.tape, self.executable, runtime.pointer
        arrays, addresses = [], []
        for x in leaves:
            if id(x) in guards.held:
                return None
            arrays.append(array := x._data[0] if type(x) is Variable else x)
            addresses.append(pointer(array))
        is_ready = self.memory.lender is self and executable.emitted.launch is not None
        is_ready &= self.sharing.is_absent(containers)
        if not (is_ready and tuple(addresses) in self.inputs.harmless and guards.fixed_ones_hold()):
            return None
        blocks = self.outputs.allocate()
        if (values := tape.advance()) is None:
            return None
        try:
            for block in blocks:
                values.append(pointer(block))
            launch = self._take_in(addresses, values)
        except BaseException:
            tape.take_back()
            raise
        self.count += 1
        launch()
        return (self._hand_out(blocks, leaves, arrays),)

    def _take_in(self, addresses: list[int], values: list[Any]) -> Callable[..., None]:
        """Gives what then launches the graph."""
        executable = self.executable
        if self._joined is not None and not executable.times_next_launch:
            return self._joined(addresses, values)
        self._intake(addresses, values)
        self._apart += 1
        if self._apart == _LAUNCHES_APART and self._gains_by_joining():
            with contextlib.suppress(RuntimeError):  # Some foreign work cannot be copied.
                self._joined = self._intake.inside(executable.emitted.graph)
        return executable.launch

    def _gains_by_joining(self) -> bool:
        is_one_graph = not (self.large or self.tape.bookkeeping or self.tape.communicators)
        return is_one_graph and len(self.executable.emitted.program.instructions) <= _SHORT_PROGRAM

    def fit(self, leaves: list[Any], holes: list[Any], containers: list[int]) -> Fit | str | None:
        """None if it does not stand for this call; a reason if no recording would."""
        for i, contents in self.guarded_holes:
            if contents_of(holes[i]) != contents:
                return None
        if self.pinned_holes and any(holes[i] is not value for i, value in self.pinned_holes):
            return None
        guards, lender = self.guards, self.memory.lender
        for owner in self.passes_on:
            owner.grad_var  # noqa: B018  (copies out a lent one)
        if (found := guards.check()) is None:
            return None
        if lender is not self and lender is not None and lender.recall(self._owner_ids):
            return self.fit(leaves, holes, containers)
        if not self.sharing.stored_into.isdisjoint(containers := containers + found[2]):
            return CHANGES_A_SHARED_CONTAINER
        if not (self.sharing.was_watched(containers) and self.host_arrays.were_watched(holes)):
            return None
        if found[0]:
            leaves = leaves + found[0]
            if repeats_in(leaves) != self.repeats:
                return None
        if not guards.held.keys().isdisjoint(map(id, leaves)):
            return None
        if self.compares_identities and any(x is slot.current() for slot in guards.replaced_unread for x in leaves):
            return None
        if self._has_numbers and not self.arithmetic.evaluate([holes[i] for i in self.number_holes] + found[1]):
            return None
        arrays = [x._data[0] if type(x) is Variable else x for x in leaves]
        if guards.identities and not guards.identities.isdisjoint(map(id, leaves + arrays)):
            return "it compares identities, and is given an array that it also reaches in another way"
        if self._rebound and any(type(x) is Variable and id(x._data) in self._rebound for x in leaves):
            return "it rebinds a Variable's array, and is given a shallow copy of that Variable"
        if self.homes.copied and not self.homes.fit(arrays):
            return None
        if (conflict := self.inputs.conflict(pointers := list(map(runtime.pointer, arrays)))) is not None:
            return conflict or None
        return leaves, arrays, pointers

    def recall(self, replaced: set[int]) -> bool:
        """Copy out the gradients that it has lent, but for the Variables with these ids. Tells if there were any."""
        lent = [x for x, g, _ in self._gradients if id(x) not in replaced and g is not None and x._grad_var is g]
        for owner in lent:
            owner.grad_var  # noqa: B018
        return bool(lent)

    def launch(
        self, leaves: list[Any], arrays: list[Array], pointers: list[int], holes: list[Any]
    ) -> tuple[Any] | None:
        """The step's result in a tuple, or None with nothing done if the graph can no longer be used."""
        tape, memory, inputs, executable = self.tape, self.memory, self.inputs, self.executable
        if (homes := self.homes).copied:
            homes.stop_copying_steady_arrays()
        if executable.stopgap and executable.stopgap.is_over():
            executable.end_stopgap()
            self._start_afresh()
        if executable.emitted.launch is None:
            for owner, _ in self._owners if not any(x.is_gradient for x in self.guards.inputs) else ():
                owner._grad_var = None  # It is about to be replaced, and may be all that holds another arena.
            try:
                executable.emitted.place()
            except Exception as error:
                if is_spoilt_capture(error):
                    return None
                raise
            self._lend_gradients()
        blocks = self.outputs.allocate()
        if (values := tape.advance()) is None:
            return None
        try:
            if self.placement is not None and memory.occupant() is not None:
                self._vacate()
            if self._supplies:
                arrays = arrays + [each.make(holes) for each in self._supplies]
                pointers = list(map(runtime.pointer, arrays))
            sources, addresses = inputs.sources(arrays, pointers)
            places = list(map(runtime.pointer, blocks))
            if targets := tuple([places[i] for i in self.large]):
                places = [place for i, place in enumerate(places) if i not in self.large]
            values += places
            if self._written:
                values += self._targets(addresses)
            if self._has_numbers:
                values += map(value_of, self.arithmetic.on_device)
            if tape.used_cudnn_dropout:
                cudnn.get_cudnn_dropout_states()  # Starts the states afresh after a `seed`.
            if homes.copied:
                homes.copy_in(homes.given)
            launch = self._take_in(addresses, values)
        except BaseException:
            tape.take_back()
            raise
        launch = functools.partial(launch, targets) if targets else launch
        self.count += 1
        memory.lender = self
        skipped: Container[int] = ()
        if tape.bookkeeping:
            skipped = tape.run_between_bookkeeping(launch)
        else:
            launch()
        if homes.copied:
            homes.copy_back()
        if self._written:
            inputs.scatter_back(arrays, sources)
        result, homes.given = self._hand_out(blocks, leaves, arrays, skipped), homes.arrays
        return (result,)

    def _vacate(self) -> None:
        for slot in self.guards.replaced_unread:  # The last call's graph may end here, and then need not be saved.
            slot.assign(wrap(slot.current().array))
        self.memory.vacate()

    def _targets(self, addresses: list[int]) -> list[int]:
        """Where the inputs that may have been written are copied back to. A lent gradient's memory is about to be
        reused, so that goes nowhere."""
        low, high = self.memory.arena_span
        return [own if low <= addresses[i] < high else addresses[i] for i, own in self._written]

    def _hand_out(
        self, blocks: list[Array], leaves: list[Any], arrays: list[Array], skipped: Container[int] = ()
    ) -> Any:
        (result, reports, stored), variables = self.outputs.rebuild(blocks, leaves, arrays)
        for marker in self._markers:
            clock.tick() if marker.author in skipped else marker.mark()
        for i, cut in self.cuts:
            cut(leaves[i])
        if self.graph is not None:
            self.graph.connect(variables, leaves, arrays, blocks)
        for owner, gradient, loss_scale in self._gradients:
            if owner._grad_var is not gradient or owner._loss_scale is not loss_scale:  # Or its guards are retested.
                owner._grad_var, owner._loss_scale = gradient, loss_scale
        for slot, value in zip(self.stored, stored):
            slot.container[slot.key] = value
        for owner, loss_scale in self._rescaled:
            owner._loss_scale = value_of(loss_scale)
        for owner in self._read_with_a_scale:
            owner._note_scaled_read()
        if reports and (reporter := current_reporter_or_none()):
            reporter.observation.update(reports)
        return result
