"""The recordings of one function, and the decision for each call: to replay, to record, or to run its Python."""

import collections
import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dynchain.backends.cuda.runtime import overflow
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import deferred, head_start, ranks
from dynchain.compiler.guards.checks import may_move
from dynchain.compiler.guards.refusals import NotReplayable, Spoilt, Unforeseen
from dynchain.compiler.guards.slots import Slot
from dynchain.compiler.guards.witness import Witness
from dynchain.compiler.holdings import Holdings
from dynchain.compiler.memory import Memory
from dynchain.compiler.recording import Call, Step, record
from dynchain.compiler.replay import Fit, Replay
from dynchain.compiler.signatures import Sightings, Surroundings, shortcut
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import NUMBER_TYPES, contents_of, flatten
from dynchain.compiler.user_code import signals_deferred
from dynchain.compiler.watching import Watched
from dynchain.configuration import config
from dynchain.core.thread_state import state

MAX_SIGNATURES, _MAX_RECORDINGS = 1024, 8
_WATCHED_AT_ONCE = 4
"""So many kinds of call are watched, and tuned, when first seen. Later ones have to recur first."""
_MANY_VALUES, MANY_SHAPES = 12, 128
"""After so many new kinds of call in a row, none is expected to recur."""
_BETWEEN_LOOKS = 31
"""Calls that are then not looked at. A program that starts over is still caught among its first `MANY_SHAPES`."""
_CREDIT = 6
"""The recordings that one kind of call may have made, and that have not yet paid for themselves."""
_FIRST_WAIT, _LONGEST_WAIT = 64, 1 << 16
ON_THE_CPU, TOO_SMALL = "it runs on the CPU", "it is too small to gain from a graph"
_RANKS_DIFFER = "the ranks do not all run it the same way, and NCCL needs all or none to replay"


class How(enum.Enum):
    WATCH = enum.auto()
    WARM = enum.auto()
    """With the kernels of a graph, so that nothing is made for the first time while it is recorded."""
    PLAIN = enum.auto()
    UNDIVIDED = enum.auto()
    """As if nothing were compiled, and so not in parts either."""


class Miss(NamedTuple):
    """A call whose Python has to run. If it `complains`, the user should hear the `reason`."""

    how: How
    reason: str | None = None
    complains: bool = False
    signature: Any = None


class _Signature:
    """What is known about the calls that have one description of arguments and settings."""

    def __init__(self, place: tuple[Any, ...], needs_watching: bool, is_one_of_many: bool) -> None:
        self.place, self.needs_watching, self.is_one_of_many = place, needs_watching, is_one_of_many
        self.replays: list[Replay] = []
        self.shortcut: Callable[[Any, Any], Any] | None = None
        self.failures = self.surprises = self.wait = 0
        self.patience, self.credit, self.paid = _FIRST_WAIT, float(_CREDIT), 0
        self.refusal = Miss(How.PLAIN)
        self.has_shown_new_state = False

    @property
    def replayed(self) -> int:
        """The calls that its present recordings have stood for."""
        return sum(each.count for each in self.replays)


@contextlib.contextmanager
def as_in_a_graph(tunes: bool = False, shapes_vary: bool = False) -> Iterator[None]:
    before = scope.in_compiled_step, scope.prepares_a_graph, scope.shapes_vary
    scope.in_compiled_step, scope.prepares_a_graph, scope.shapes_vary = True, tunes, shapes_vary
    try:
        yield
    finally:
        scope.in_compiled_step, scope.prepares_a_graph, scope.shapes_vary = before


class Versions:
    """`is_worthwhile(tape)` judges a watched call. One of over `longest` operations is no longer watched."""

    def __init__(
        self,
        step: Step,
        agreement: ranks.Agreement | None = None,
        is_worthwhile: Callable[[Tape], bool] = lambda tape: True,
        longest: int = -1,
        memory: Memory | None = None,
    ) -> None:
        self.step, self._agreement, self._is_worthwhile, self._longest = step, agreement, is_worthwhile, longest
        self.lock = threading.RLock()
        self.signatures: collections.OrderedDict[Any, _Signature] = collections.OrderedDict()
        self.sightings, self.holdings = Sightings(), Holdings(step, self.signatures, follows=memory is None)
        self.before_launch: Callable[[Replay], None] | None = None
        self._memories: dict[tuple[int, int], Memory] = {}
        self._given_memory = memory
        self._surroundings = Surroundings()
        self._usual: list[_Signature] = []
        self._floats: dict[int, float] = {}
        """Among an earlier call's arguments. Each shape would otherwise be recorded before one is seen to change."""
        self._moved_once: set[Any] = set()
        self._witness: tuple[_Signature, Witness] | None = None
        """Of the last watched call. There is only one, since it holds that call's arrays."""
        self._met = self._refused = self._recorded = 0
        self.resting, self._rest, self._patience = 0, Miss(How.PLAIN), _FIRST_WAIT
        """For so many more calls, nothing is tried at all."""

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result in a plain tuple, or a `Miss` with nothing done."""
        if self.resting:
            self.resting -= 1
            return self._rest
        with self.lock:
            for signature in self._usual:
                found = signature.shortcut(args, kwargs)  # type: ignore[misc]
                if found is not None and signature.place == self._surroundings.place():
                    for replay in signature.replays[:1]:
                        is_plain = replay.is_plain and not self.before_launch
                        if is_plain and (outcome := replay.run_plainly(found[0], found[2])):
                            signature.paid += 1
                            return outcome
                    if (outcome := self._replay(signature, *found)) is not None:
                        return outcome
                    break
            return self._dispatch(_taken_apart(args, kwargs))

    def _replay(self, signature: _Signature, leaves: list[Any], holes: list[Any], containers: list[int]) -> Any:
        for replay in signature.replays:
            if (fit := replay.fit(leaves, holes, containers)) is None:
                continue
            if type(fit) is str:
                return Miss(How.PLAIN, fit, True)
            if replay.graph is not None and (reason := replay.graph.objection()):
                return Miss(How.PLAIN, reason)
            if replay.tape.communicators and (miss := self._ask_ranks(signature, replay)):
                return miss
            if replay is not signature.replays[0]:
                signature.replays.remove(replay)
                signature.replays.insert(0, replay)
            return self._launch(signature, replay, fit, holes)  # type: ignore[arg-type]
        return None

    def _launch(self, signature: _Signature, replay: Replay, fit: Fit, holes: list[Any]) -> Any:
        if self.before_launch is not None:
            self.before_launch(replay)
        if (outcome := replay.launch(*fit, holes)) is None:
            signature.replays.remove(replay)
            return Miss(How.WATCH, signature=signature)
        signature.paid += 1
        return outcome

    def _ask_ranks(self, signature: _Signature, replay: Replay) -> Miss | None:
        agreement = self._agreement
        if agreement is None or agreement.has_failed or state.before_sum is not None:
            return Miss(How.PLAIN, _RANKS_DIFFER, True)
        if replay.tape.advance() is None:
            signature.replays.remove(replay)
            return Miss(How.WATCH, signature=signature)
        replay.tape.take_back()
        if agreement.vote(replay.tape.communicators[0], replay.collective_id):
            return None
        if agreement.others_were_ready:  # Next time, all can capture together.
            signature.replays.remove(replay)
        return Miss(How.WARM)

    def _dispatch(self, call: Call) -> Any:
        floats = {i: x for i, x in enumerate(call.holes) if isinstance(x, float)}
        self.step.changing.update([i for i, x in floats.items() if self._floats.get(i, x) != x])
        key, self._floats = self._surroundings.key(call, self.step.firm), floats
        if (signature := self.signatures.get(key)) is None:
            if type(signature := self._meet(key, call)) is Miss:
                return signature
        else:
            self.signatures.move_to_end(key)
            self.sightings.note_known()
        containers = call.container_ids() if signature.replays else []
        outcome = self._replay(signature, call.leaves, call.holes, containers)
        if outcome is None and self.holdings.follow(signature.replays):
            outcome = self._replay(signature, call.leaves, call.holes, containers)
        if outcome is not None:
            if signature.paid > 2 and signature not in self._usual:
                signature.shortcut = signature.shortcut or shortcut(call)
                self._usual = [signature, *self._usual[:2]]
            return outcome
        if signature.wait:
            signature.wait -= 1
            return signature.refusal
        if self.sightings.all_shapes > _MANY_VALUES and signature.replayed < _FIRST_WAIT:
            signature.is_one_of_many = True  # It was only by chance among the first.
        if signature.replays and (miss := self._learn_from_change(signature, call)):
            return miss
        if signature.needs_watching:
            return Miss(How.WATCH, signature=signature)
        return self._record_and_launch(signature, call, key)

    @signals_deferred()
    def _record_and_launch(self, signature: _Signature, call: Call, key: Any) -> Any:
        if (miss := self._record(signature, call)) is not None:
            return miss
        if self._surroundings.key(call, self.step.firm) != key:  # Some argument has turned out to be no data.
            self.signatures[self._surroundings.key(call, self.step.firm)] = self.signatures.pop(key)
        replay = signature.replays[0]
        if type(fit := replay.fit(call.leaves, call.holes, call.container_ids())) is tuple:
            return self._launch(signature, replay, fit, call.holes)
        return Miss(How.PLAIN, fit or "what it reads changed while it was recorded", bool(fit))  # type: ignore[arg-type]

    def _meet(self, key: Any, call: Call) -> Any:
        """A new signature, or a Miss."""
        sightings = self.sightings
        sighting, is_early = sightings.note(key, call, self.step.firm), self._met < _WATCHED_AT_ONCE
        if sightings.new_shapes >= MANY_SHAPES:
            self._start_resting(Miss(How.PLAIN, self.advice()), _BETWEEN_LOOKS)
            return self._rest._replace(complains=True)
        if sightings.new_values > 2 and not is_early:
            reason = "an argument or a setting that is no GPU array keeps changing"
            if sightings.new_values >= MANY_SHAPES:
                self._start_resting(Miss(How.PLAIN, reason), _BETWEEN_LOOKS)
            return Miss(How.PLAIN, reason, sightings.new_values >= _MANY_VALUES)
        may_run_plainly = self.step.differentiable and not self.step.is_limited and not config.cudnn_deterministic
        if may_run_plainly and sightings.new_shapes >= _MANY_VALUES:  # Warming is slower, and may never pay.
            return Miss(How.UNDIVIDED)
        if not (is_early or (sighting.is_warm and (sightings.recurrence > 0.5 or sighting.count > 8))):
            sighting.is_warm = True
            return Miss(How.WARM)
        self._met += 1
        for other in self.holdings.of_other_models(call, _CREDIT):
            del self.signatures[other]
            self._usual, self._met = [], self._met - 1
        is_one_of_many = self.step.is_one_of_many or not is_early
        signature = self.signatures[key] = _Signature(key[-1], is_early or not self._recorded, is_one_of_many)
        if len(self.signatures) > MAX_SIGNATURES:
            self.signatures.popitem(last=False)
        return signature

    def advice(self) -> str | None:
        if self.sightings.new_shapes < _MANY_VALUES:
            return None
        latest = self.sightings.latest
        return f"its arguments are new in each call, lately with {latest}; pad them to a few sizes (buckets)"

    def _learn_from_change(self, signature: _Signature, call: Call) -> Miss | None:
        """Something that the last recording took for constant is not."""
        step, replay, is_only_rebound = self.step, signature.replays[0], True
        failures = replay.guards.failures()
        holes = [i for i, contents in replay.guarded_holes if contents_of(call.holes[i]) != contents]
        learnt: set[Any] = {i for i in holes if i not in step.changing}
        for slot in failures:
            now = slot.current() if type(slot) is Slot else None
            if type(slot) is Slot and type(now) in NUMBER_TYPES and type(now) is type(slot.value) and slot.is_read:
                learnt.add(slot.place)
            if not (type(slot) is Slot and may_move(slot, slot.value) and may_move(slot, now) and not slot.is_gradient):
                is_only_rebound = False
                continue
            # Weights that were loaded anew, once in a long while, should not be copied in at every call.
            (step.moving if replay.count < _FIRST_WAIT or slot.place in self._moved_once else self._moved_once).add(
                slot.place
            )
            is_only_rebound &= flatten(now, []) == flatten(slot.value, [])
        step.changing |= learnt
        if failures and is_only_rebound and not holes:
            signature.replays.remove(replay)
        self.holdings.drop_holders(replay.guards.arrays_behind([x for x in failures if type(x) is Slot]))
        signature.credit, signature.paid = min(signature.credit + signature.paid / 16, _CREDIT), 0
        if signature.credit < 1:
            signature.credit = 1
            changed = failures[0].path if failures else "an argument" if holes else "what it reads"
            return self._refuse(signature, f"{changed} keeps changing")
        if not (signature.has_shown_new_state or (failures and is_only_rebound and not holes)):
            signature.needs_watching = True
        return None

    def _memory(self, place: tuple[Any, ...]) -> Memory:
        if self._given_memory is None and place[:2] not in self._memories:
            self._memories[place[:2]] = Memory(self.lock)
        return self._given_memory or self._memories[place[:2]]

    def call_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self.step
        for memory in self._memories.values() if step.is_limited else ():
            memory.drop_arena()
        if step.memory_limit is not None:
            return deferred.run(step.run, step.memory_limit, args, kwargs)
        return step.run(*args, **kwargs)

    def _overflowing(self, tape: Tape | None = None) -> contextlib.AbstractContextManager[None]:
        def on_spill() -> None:
            self.step.has_overflowed = True
            if tape is not None and tape.ran_backward:  # The loss would keep the card full for as long as it is held.
                deferred.sever(tape)

        if self._agreement is None or self.step.memory_limit is not None:  # A part cannot be made to fit.
            return contextlib.nullcontext()
        return overflow.onto_the_host(on_spill)

    def prepare(self, args: tuple[Any, ...]) -> None:
        """Record calls like the one that has just been watched, without making one."""
        call = _taken_apart(args, {})
        signature = self.signatures.get(self._surroundings.key(call, self.step.firm))
        if signature is not None and not (signature.needs_watching or signature.wait or signature.replays):
            with signals_deferred():
                self._record(signature, call)

    def _record(self, signature: _Signature, call: Call) -> Miss | None:
        agreement, sums = self._agreement, list[Any]()

        def may_build(tape: Tape) -> None:
            if communicators := list({id(each): each for each in tape.communicators}.values()):
                if agreement is None or state.before_sum is not None or len(communicators) > 1:
                    raise NotReplayable("it sums over ranks, which only a whole step with one communicator may do")
                if agreement.has_failed or agreement.voted or not agreement.vote(communicators[0], ranks.CAPTURE):
                    raise Spoilt(_RANKS_DIFFER)
                sums[:] = communicators

        signature.has_shown_new_state, replay = False, None
        witness = self._witness[1] if self._witness and self._witness[0] is signature else None
        self._witness = None
        try:
            with as_in_a_graph(True, signature.is_one_of_many):
                replay = record(self.step, call, self._memory(signature.place), may_build, witness, signature.surprises)
        except (Unforeseen, Spoilt) as reason:
            signature.surprises += 1
            if str(reason) == _RANKS_DIFFER and agreement is not None:
                return self._refuse(signature, _RANKS_DIFFER) if agreement.has_failed else Miss(How.WARM)
            return self._fail(signature, str(reason)) if signature.surprises > _CREDIT else self._watch_again(signature)
        except NotReplayable as reason:
            return self._fail(signature, str(reason))
        finally:
            if sums and agreement is not None:
                agreement.graphs += 1
                if not agreement.vote(sums[0], ranks.EAGER if replay is None else agreement.graphs):
                    replay = None
        if replay is None:
            return Miss(How.WARM)
        replay.collective_id = agreement.graphs if agreement else 0
        signature.replays = [replay, *signature.replays[: _MAX_RECORDINGS - 1]]
        signature.failures = signature.surprises = self._refused = 0
        signature.credit -= 1
        self._recorded += 1
        self.step.shares_memory |= len(self.signatures) > 1 and self._recorded > 1
        return None

    def _watch_again(self, signature: _Signature) -> Miss:
        signature.needs_watching = True
        return Miss(How.WATCH, signature=signature)

    def _fail(self, signature: _Signature, reason: str) -> Miss:
        """Once may be a first use, such as a cache being filled."""
        signature.failures += 1
        return self._refuse(signature, reason) if signature.failures > 1 else self._watch_again(signature)

    def _refuse(self, signature: _Signature, reason: str) -> Miss:
        """It is tried again after a while, in case it has settled."""
        signature.needs_watching, signature.refusal = True, Miss(How.PLAIN, reason, True)
        signature.wait, signature.patience = signature.patience, min(2 * signature.patience, _LONGEST_WAIT)
        self._refused += 1
        if self._refused > 2 and not self._recorded:
            self._start_resting(signature.refusal)
        return signature.refusal

    def _start_resting(self, miss: Miss, calls: int | None = None) -> None:
        self._rest, self.resting = miss, calls or self._patience
        self._patience = self._patience if calls else min(2 * self._patience, _LONGEST_WAIT)

    def rest(self, reason: str, calls: int | None = None) -> None:
        self._start_resting(Miss(How.PLAIN, reason), calls)

    def why_it_rests(self) -> str | None:
        return self._rest.reason if self.resting else None

    def run(self, miss: Miss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the Python of a call that is to be watched, or warmed up."""
        if miss.how is How.WARM:
            with self._overflowing(), as_in_a_graph(shapes_vary=self._met > 0):
                return self.call_python(args, kwargs)
        watched = Watched(self.step, _taken_apart(args, kwargs), self._longest)
        tape = watched.tape
        if watched.has_arrays:
            head_start.begin()
            tape.at_autocast = head_start.begin
        with self._overflowing(tape), as_in_a_graph(True, miss.signature.is_one_of_many), tape.running():
            result = self.call_python(args, kwargs)
        with self.lock:
            if not (tape.used_gpu or watched.has_arrays):
                self.rest(ON_THE_CPU)
            elif 0 <= self._longest <= tape.operations:
                self.rest("it is too long to record")
            elif not (self._is_worthwhile(tape) or self._recorded):
                self.rest(TOO_SMALL)
            elif reason := watched.objection():
                self._fail(miss.signature, reason)
            else:
                watched.teach_the_step()
                self._witness = None if watched.witness is None else (miss.signature, watched.witness)
                miss.signature.needs_watching, miss.signature.has_shown_new_state = False, True
        return result


def _taken_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    leaves: list[Any] = []
    holes: list[Any] = []
    return Call(flatten((args, kwargs), leaves, holes), leaves, holes, (args, kwargs))
