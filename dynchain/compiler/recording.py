"""Runs a step's Python once with no effect at all, to get its program, its guards and its outputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime import overflow, reserved
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.graphs import is_spoilt_capture
from dynchain.backends.cuda.runtime.intake import Numbers, deliver
from dynchain.backends.ir.program import Program
from dynchain.backends.ir.views import Buffer, Storage, View
from dynchain.compiler import ambient, bystanders, lending, results
from dynchain.compiler.changing import Arithmetic, Converted, HostArgument
from dynchain.compiler.cupy_work import CupyWork
from dynchain.compiler.executable import Executable, MemoryLimitError
from dynchain.compiler.guards.checks import Guards, changed_slots, may_move, undo
from dynchain.compiler.guards.identities import require_recognisable
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.reads import Reads
from dynchain.compiler.guards.refusals import Again, NotReplayable, NotUndone, Spoilt, Unforeseen
from dynchain.compiler.guards.rules import left_unchanged, reach_of_rules, refusing_changes
from dynchain.compiler.guards.slots import Place, Slot
from dynchain.compiler.guards.trace import GRADIENTS, Trace, Watch
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.compiler.guards.witness import Witness
from dynchain.compiler.host_math import lifted
from dynchain.compiler.inputs import Inputs, private_bytes
from dynchain.compiler.memory import Memory, Placement
from dynchain.compiler.outputs import Outputs
from dynchain.compiler.positions import Positions
from dynchain.compiler.replay import Replay
from dynchain.compiler.severed import Severed
from dynchain.compiler.sharing import HostArrays, Sharing, watching_shared
from dynchain.compiler.stand_ins import StandIns
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import (
    NUMBER_TYPES,
    PLAIN_TYPES,
    array_of,
    can_be_guarded,
    containers_in,
    contents_of,
    flatten,
    has_creator,
    objects_in,
    same,
)
from dynchain.compiler.user_code import collector_paused, user_line
from dynchain.configuration import config, global_config
from dynchain.core.variable import Variable

_MAX_PASSES, _MOST_WAITS = 200, 3
LOOKS_INTO_A_GRAPH = "it may look into a graph from before the step"


class Call(NamedTuple):
    """The arguments, which were `given` as `(args, kwargs)`, taken apart by `flatten`."""

    description: Any
    leaves: list[Any]
    holes: list[Any]
    given: Any

    def container_ids(self) -> list[int]:
        return list(map(id, containers_in(self.given)))


@dataclasses.dataclass
class Step:
    """A function, and what its calls so far have taught. A number among the arguments has its index for a place."""

    run: Callable[..., Any]
    roots: Sequence[tuple[str, Any]]
    """Where the guards start."""
    differentiable: Any = None
    """What gives results their graph, if they may have one: it makes a `parts.Part`."""
    may_sever: bool = True
    """Whether results may lose their graph if the step has run backward itself."""
    trace: Trace = dataclasses.field(default_factory=Trace)
    moving: set[Place] = dataclasses.field(default_factory=set)
    """The places whose arrays are inputs, since they are rebound."""
    changing: set[Any] = dataclasses.field(default_factory=set)
    """Those whose numbers are data."""
    firm: set[Any] = dataclasses.field(default_factory=set)
    """Those whose numbers or NumPy arrays cannot be."""
    kernel_sites: set[Any] = dataclasses.field(default_factory=set)
    """Where its code calls one of CuPy's `ElementwiseKernel`s."""
    shares_memory: bool = False
    memory_limit: int | None = None
    has_overflowed: bool = False
    """Whether an eager call has not fitted the card. The free memory is then the limit."""
    is_one_of_many: bool = False
    """Whether it is the backward of a part that has many shapes."""

    @property
    def is_limited(self) -> bool:
        return self.memory_limit is not None or self.has_overflowed

    def roots_of(self, call: Call) -> list[tuple[str, Any]]:
        settings = [(f"config.{name}", x) for each in (global_config, config) for name, x in vars(each).items()]
        given = [("an argument", value) for value in objects_in(call.description)]
        return [*self.roots, *given, *[each for each in settings if type(each[1]) not in PLAIN_TYPES]]


def record(
    step: Step, call: Call, memory: Memory, may_build: Callable[[Tape], None], witness: Witness | None, waits: int
) -> Replay:
    """Raises `NotReplayable`. Either way, nothing has happened. `may_build` may raise that too.

    `waits` is how often this has lately been put off by an `Unforeseen`.
    """
    moving, work, emptied = set(step.moving), CupyWork(step.kernel_sites), list[Slot]()
    hold, is_holding = contextlib.ExitStack(), False

    def before_building(tape: Tape) -> None:
        nonlocal is_holding
        is_holding = False
        hold.close()
        may_build(tape)

    try:
        for number in range(_MAX_PASSES):
            if not is_holding:
                is_holding = True
                hold.enter_context(bystanders.held())
            if witness is not None and not number:
                witness.compare(call.holes)
            try:
                reach = Reach(step.roots_of(call), words := Vocabulary(step.trace), moving)
                of_rules = reach_of_rules(reach, step.trace)
            except NotReplayable as refusal:
                step.trace = Trace()  # It may have lines that no longer run.
                raise Unforeseen(*refusal.args) from None
            witness = witness if witness is not None and witness.covers(step.trace) else None
            if reach.handed_on and bystanders.are_at_work() and _needs_another(witness, step, reach, waits):
                raise Unforeseen("what it reads on the host keeps changing")
            if bystanders.exist():
                reach.keep_loose_values()
            attempt = _Pass(step, call, memory, reach, witness)
            try:
                return attempt.record(words, of_rules, work, emptied, before_building)
            except Again as again:
                moving |= again.moving
                step.moving |= {place for place in again.moving - attempt.aliases if place[1] != "_grad_var"}
            except (Converted, Exception, NotReplayable) as error:
                if type(error) is NotUndone or (isinstance(error, MemoryLimitError) and step.memory_limit is not None):
                    raise
                if not attempt.learn_from(error):
                    raise attempt.refusal(error) from None
        raise NotReplayable("it could not be recorded the same way twice")
    finally:
        with hold:
            for slot in emptied:
                slot.assign(None)
        reserved.give_memory_to_survivors()


def _laid_out_alike(array: numpy.ndarray) -> numpy.ndarray:
    twin = array.copy(order="K")
    if any(n > 1 and a != b for n, a, b in zip(array.shape, array.strides, twin.strides)):
        raise NotReplayable("it computes on the host with an argument that is a NumPy view with gaps or repeats")
    return twin


def _needs_another(witness: Witness | None, step: Step, reach: Reach, waits: int) -> bool:
    """States that take turns must be recorded in the end, unless it is the objects at risk that keep changing."""
    if witness is None:
        return waits < _MOST_WAITS
    step.changing |= witness.differences & witness.numbers.keys()
    others = witness.differences - (step.changing - step.firm)
    return any(waits < _MOST_WAITS or (type(origin) is tuple and origin[0] in reach.handed_on) for origin in others)


class _Pass:
    def __init__(self, step: Step, call: Call, memory: Memory, reach: Reach, witness: Witness | None) -> None:
        self._step, self._call, self._memory, self._reach, self._witness = step, call, memory, reach, witness
        self._has_begun = self._has_ended = False
        self._watch = watch = Watch(step.trace, True, frozenset(reach.once_only), reach.words.may_read_counts)
        self._arithmetic = Arithmetic(lambda: watch.is_in_a_rule)
        self._tape = Tape(watch, memory.numbers)
        self._reads = Reads(reach)
        self._as_data: set[Any] = set()
        self.aliases: set[Place] = set()

    def learn_from(self, error: BaseException) -> bool:
        """Whether another pass may succeed, with fewer values taken for data."""
        error = self._watch.error or error
        suspects = self._as_data if isinstance(error, Exception) and not is_spoilt_capture(error) else set()
        firm = self._as_data & (self._arithmetic.converted or suspects)
        self._step.firm |= firm
        return bool(firm)

    def refusal(self, error: BaseException) -> NotReplayable:
        if isinstance(error, Unforeseen):  # It may be the code that handles an error.
            error = self._watch.error or error
        if isinstance(error, NotReplayable):
            return type(error)(*error.args)
        if isinstance(error, Converted):
            return NotReplayable("it needs the value of a number that keeps changing")
        problem = " ".join(f"{type(error).__name__}: {error}".split())
        kind = Spoilt if is_spoilt_capture(error) else NotReplayable
        return kind(f"{user_line(error)} cannot run in a CUDA graph ({problem:.300})")

    def record(
        self,
        words: Vocabulary,
        of_rules: Reach | None,
        work: CupyWork,
        emptied: list[Slot],
        may_build: Callable[[Tape], None],
    ) -> Replay:
        step, reach, memory, tape = self._step, self._reach, self._memory, self._tape
        leaves, descriptions = list(self._call.leaves), [self._call.description]
        descriptions += [flatten(slot.value, leaves) for slot in reach.inputs]
        self._find_aliases(leaves, words)
        if words.identifies_values:
            _, _, args, kwargs = self._call.description
            require_recognisable([*args[2:], *kwargs[2:], *descriptions[1:]], words.identifies_values)
        if words.walks_graphs and any(type(x) is Variable and has_creator(x) for x in leaves):
            raise NotReplayable(LOOKS_INTO_A_GRAPH)
        if ambient.has_the_observation([x.value for x in reach.slots if not same(x.key, "observation")]):
            raise NotReplayable(ambient.READS_REPORTS)
        if step.shares_memory:
            memory.vacate()
        placement = Placement(memory) if step.shares_memory else None
        arrays = [*map(array_of, leaves), *work.prepare()]
        inputs = Inputs(arrays, placement.empty if placement else private_bytes, config.cudnn_deterministic)
        stand_ins = StandIns(descriptions, leaves, inputs.stand_ins, GRADIENTS in words.habits)
        del arrays
        executable = Executable(config.cudnn_deterministic, placement, memory.arena)
        replay = Replay(executable, tape, inputs, self._arithmetic, memory, work.supplies, placement)
        replay.compares_identities = words.compares_identities
        self._positions = Positions(self._arithmetic, executable.foreign)
        if of_rules is not None:
            tape.at_update = refusing_changes(of_rules, self._watch, tape.refuse)
        with self._arithmetic.recording():
            with left_unchanged(of_rules):
                try:
                    with collector_paused(), executable.recording(step.is_limited) as is_new:
                        self._run(replay, stand_ins, work, is_new)
                finally:  # What Python still holds has to be written out, so it should hold nothing.
                    tape.take_back()
                    tape.at_update = None
                    self._spare_what_others_did(stand_ins)
                    try:
                        emptied += undo(reach)
                    except Exception as error:
                        raise NotUndone("compile: what recording the step changed could not be put back") from error
                updates_fit = tape.updates_fit()
            if not updates_fit:
                raise NotReplayable("it changes a hyperparameter after an update")
            replay.guards.finish()
            may_build(tape)
            if tape.communicators:  # A larger arena would have one rank capture its sums anew, and alone.
                executable.arena = None
            as_data = functools.partial(self._with_numbers_as_data, replay)
            limit, besides = step.memory_limit, sum(each.buffer.nbytes for each in inputs.copies)
            if limit is None and step.has_overflowed:
                limit = overflow.largest_block() + besides + memory.arena_bytes
            stopgaps = None if tape.communicators else memory.stopgaps
            executable.build(as_data, limit, besides, step.memory_limit is not None, stopgaps)
        if self._arithmetic.converted:
            raise Converted
        replay.finish()
        return replay

    def _find_aliases(self, leaves: list[Any], words: Vocabulary) -> None:
        """A stored array that is an argument too has to be an input, for both to have one stand-in."""
        reach, given = self._reach, set(map(id, leaves))
        for number, slot in enumerate(reach.slots):
            value = reach.loose[number]() if number in reach.loose and words.compares_identities else slot.value
            if id(value) in given and may_move(slot, value):
                self.aliases.add(slot.place)
        if self.aliases:
            raise Again(self.aliases)
        for slot in reach.inputs:
            if any(id(each) in reach.seen for each in containers_in(slot.value)):
                raise NotReplayable(f"it reaches {slot.path}, which is replaced from call to call, by two ways")

    def _with_numbers_as_data(self, replay: Replay, program: Program) -> Program:
        self._positions.require_copies_to_pass(program)
        return self._arithmetic.as_data(program, functools.partial(self._cell, replay))

    def _cell(self, replay: Replay, number: int, dtype: numpy.dtype) -> View:
        if (index := replay.first_number + number) >= Numbers.CAPACITY:
            raise ValueError("it has too many changing numbers")
        (cell,) = self._memory.numbers.views(index, 1, dtype)
        return View(Buffer(dtype.itemsize, Storage.FIXED, runtime.pointer(cell)), 0, (), (), dtype)

    def _changing(self) -> set[Any]:
        """Kernels that keep their bits take numbers as arguments, and a replay reads hyperparameters as they stand."""
        is_fixed = config.cudnn_deterministic or self._reach.sets_rates or self._reach.sees_stand_ins
        return set() if is_fixed else self._step.changing - self._step.firm

    def _may_be_data(self, value: Any) -> bool:
        return type(value) in NUMBER_TYPES and not self._reach.words.identifies_values

    def _holes(self, replay: Replay) -> list[Any]:
        step, holes, changing = self._step, list[Any](), self._changing()
        for i, value in enumerate(self._call.holes):
            is_number = type(value) in NUMBER_TYPES
            is_data = i in changing and self._may_be_data(value) if is_number else not self._reach.sees_stand_ins
            if i in step.firm or not is_data:
                if not can_be_guarded(value):
                    raise NotReplayable("it computes on the host with an argument that is a large NumPy array")
                replay.guarded_holes.append((i, contents_of(value)))
                replay.pinned_holes += [(i, value)] if self._reach.words.identifies_values else []
                holes.append(value if is_number else _laid_out_alike(value))
            else:
                self._as_data.add(i)
                replay.number_holes += [i] * is_number
                holes.append(
                    self._arithmetic.source(value, i) if is_number else HostArgument(self._arithmetic, value, i, i)
                )
        return holes

    def _numbers(self) -> dict[int, Any]:
        """Put stand-ins in the slots whose numbers are data."""
        places = self._changing()
        numbers, taken = {}, dict[Place, Any]()
        for number, slot in enumerate(self._reach.slots) if places else ():
            if self._may_be_data(slot.value) and slot.is_read and slot.place in places:
                if slot.place not in taken:
                    slot.assign(taken.setdefault(slot.place, self._arithmetic.source(slot.value, slot.place)))
                numbers[number] = taken[slot.place]
        self._as_data.update(taken)
        return numbers

    def _spare_what_others_did(self, stand_ins: StandIns) -> None:
        """A step that was broken off may be between a change of its own and what takes that back."""
        witness = self._witness
        if not self._has_begun:
            self._reach.leave_alone(set(self._reach.handed_on))
        elif witness is not None and self._has_ended:
            is_alike = witness.differences <= self._as_data and self._arithmetic.goes_alike_for(witness.numbers)
            if is_alike:
                witness.spare(self._reach, stand_ins.ids())

    def _run(self, replay: Replay, stand_ins: StandIns, work: CupyWork, is_new: Callable[[Any], bool]) -> None:
        reach, tape, watch, inputs = self._reach, self._tape, self._watch, replay.inputs
        holes = self._holes(replay)
        replay.host_arrays = HostArrays(self._call.holes, holes, reach)
        as_given = [(i, contents_of(holes[i])) for i, _ in replay.guarded_holes]
        numbers = self._numbers()
        (args, kwargs), *carried = stand_ins.build(holes, watch)
        containers = list(containers_in((self._call.given, *[slot.value for slot in reach.inputs])))
        tape.given = set(map(id, stand_ins.leaves))
        for slot, value in zip(reach.inputs, carried):
            slot.assign(value)
        supplied, self._has_begun = inputs.stand_ins[len(stand_ins.leaves) :], True
        with (
            self._reads as reads,
            ambient.collecting_reports() as reports,
            ambient.keeping_settings(),
            ambient.keeping_thread_state(),
        ):
            with (
                lifted(reach) if self._arithmetic.values else contextlib.nullcontext(),
                watching_shared(containers, replay.host_arrays.to_watch(holes), stand_ins, reach, watch),
                self._positions.recording(),
                work.recording(supplied, self._call.holes, watch),
                tape.running(),
            ):
                result = self._step.run(*args, **kwargs)
            if stop := watch.stop or watch.error or (Converted() if self._arithmetic.converted else None):
                raise stop  # The step has caught it.
            if watch.met_a_type_error and self._as_data:
                raise TypeError("a stand-in may have been refused where its value would not")
            self._has_ended = True
            stored = [value for _, _, value in changed_slots(reach)] + [slot.current() for slot in reach.inputs]
            flatten([result, reports, stored], passed_on := list[Any](), whole=reach.seen)
            reads.note_passed_on(passed_on)
            self._positions.require_not_among(map(array_of, passed_on))
        ambient.require_known_weights(reports, stand_ins.leaves)
        replay.guards = guards = Guards(reach, reads.used, numbers, carried)
        replay.cuts = stand_ins.require_unchanged([result, reports, [slot.current() for slot in guards.written]])
        replay.repeats, replay.sharing = stand_ins.repeats, Sharing(containers, reach, guards)
        if any(contents_of(holes[i]) != contents for i, contents in as_given):
            raise NotReplayable("it changes an argument on the host")
        if tape.ran_backward and tape.extension:
            raise NotReplayable(tape.extension)
        if not all(id(counter) in reach.seen for counter in tape.counters):
            raise NotReplayable("it uses an optimizer that no guard can reach; pass it as an argument")
        given = [(slot, x) for slot, x in zip(reach.inputs, carried) if slot.is_gradient and x is not None]
        lent = self._sort_gradients(replay, [result, reports], stand_ins, given)
        self._note_outputs(replay, [result, reports], stand_ins, lent, is_new)
        if replay.placement is None:  # Or other recordings' inputs lie in the same memory.
            replay.executable.allow_keeping_in(lending.spent_copies(lent, given, inputs))

    def _sort_gradients(
        self, replay: Replay, values: list[Any], stand_ins: StandIns, given: list[tuple[Slot, Any]]
    ) -> list[Slot]:
        """Gives the slots of those that are lent. The others are stored, as any value is."""
        guards, leaving = replay.guards, list[Any]()
        gradients = [slot for slot in guards.written if slot.is_gradient]
        left = [x for slot in gradients if (x := slot.current()) is not None]
        if self._tape.gave_gradients_a_graph and any(map(has_creator, left)):
            raise NotReplayable("it leaves gradients that have a graph")
        replay.stored = [slot for slot in guards.written if not slot.is_gradient]
        flatten([values, [slot.current() for slot in replay.stored]], leaving, whole=self._reach.seen)
        shared = lending.cannot_be_lent(gradients, [*leaving, *stand_ins.leaves, *[x.value for x in guards.gpu_arrays]])
        replay.stored += shared
        replay.passes_on = lending.to_be_recalled(given, leaving + [slot.current() for slot in shared])
        places = {slot.place for slot in shared}
        return [slot for slot in gradients if slot.place not in places]

    def _note_outputs(
        self, replay: Replay, values: list[Any], stand_ins: StandIns, lent: list[Slot], is_new: Callable[[Any], bool]
    ) -> None:
        step, reach, tape, guards, inputs = self._step, self._reach, self._tape, replay.guards, replay.inputs
        gradients = [slot for slot in guards.written if slot.is_gradient]
        values.append([slot.current() for slot in replay.stored])
        lasting = reach.seen.keys() | guards.held.keys() | {id(slot.value) for slot in guards.gpu_arrays}
        has_learnt = bool(tape.updates or tape.counters or any(slot.current() is not None for slot in gradients))
        replay.outputs = outputs = Outputs(values, stand_ins.leaves, inputs, lasting, is_new, not tape.ran_backward)
        with_graph = {i: x for i, x in enumerate(outputs.variables) if has_creator(x)}
        if with_graph and not (has_learnt or outputs.hands_out_gradients):
            if step.differentiable is None:
                raise NotReplayable("its results have a graph; call backward inside the step, or return arrays")
            if replay.placement is None:
                step.shares_memory = True
                raise Again
            older = lasting | {slot.place[0] for slot in reach.slots}
            given = [*stand_ins.leaves, *[each for each, _ in stand_ins.containers]]
            passed = set(map(id, [*given, *containers_in(values), *outputs.variables]))
            replay.passes_on = [slot.container.owner for slot in guards.inputs if slot.is_gradient]  # To its backward.
            replay.graph = step.differentiable(replay, outputs.variables, stand_ins.leaves, older, passed)
        elif with_graph:
            if not tape.ran_backward:
                raise NotReplayable("it sets gradients or updates, and leaves its results for a later backward")
            if not step.may_sever:
                raise NotReplayable("it runs backward, and has results with a graph")
            replay.graph = Severed(with_graph)
        replay.executable.keep([array_of(slot.current()) for slot in lent])
        replay.note_gradients(lent, reach.unguarded)
        replay.written = replay.executable.written()
        inputs.note_writes(replay.written, guards.gpu_arrays)
        # A part's results stay where its backward reads them, and ranks cannot capture their sums alone.
        if (replay.graph is None or type(replay.graph) is Severed) and not tape.communicators:
            replay.large = [i for i, block in enumerate(outputs.blocks) if block.nbytes >= results.LARGE_BYTES]
            replay.executable.return_to_targets([outputs.blocks[i] for i in replay.large])
        delivered = [block for i, block in enumerate(outputs.blocks) if i not in replay.large]
        delivered += [each.buffer for each in inputs.written]
        replay.first_number = len(tape.values) + len(delivered)
        if replay.first_number > Numbers.CAPACITY:
            raise NotReplayable(f"it has {len(delivered)} results")
        deliver(delivered, self._memory.numbers, len(tape.values))
        outputs.variables, outputs.blocks = [], []
