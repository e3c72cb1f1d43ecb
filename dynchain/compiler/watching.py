"""An eager call that is watched, and what it shows of whether the step can be recorded."""

import contextlib
import gc
import sys
from collections.abc import Callable
from typing import Any

from dynchain.backends.ir.recorder import scope
from dynchain.compiler import bystanders
from dynchain.compiler.ambient import READS_REPORTS, has_the_observation
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.rules import reach_of_rules
from dynchain.compiler.guards.trace import Trace, Watch
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.compiler.guards.witness import Witness
from dynchain.compiler.recording import Call, Step
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import containers_in
from dynchain.core.thread_state import state


class Watched:
    """The call is to run under `tape.running()`. After `longest` operations it is no longer watched."""

    def __init__(self, step: Step, call: Call, longest: int) -> None:
        self._step, self._roots, self.has_arrays = step, step.roots_of(call), bool(call.leaves)
        self._trace = Trace()
        self._watch = Watch(self._trace)
        self.tape = tape = Tape(self._watch)
        tape.limit, tape.at_limit = longest, _leaving_off(sys.gettrace(), gc.isenabled())
        tape.refusal = READS_REPORTS if has_the_observation(containers_in(call.given)) else None
        self.witness: Witness | None = None
        if step.trace.functions and bystanders.are_at_work():
            with contextlib.suppress(NotReplayable):
                if (reach := Reach(self._roots, Vocabulary(step.trace), step.moving)).handed_on:
                    self.witness = Witness(reach, call.holes, step.trace)

    def objection(self) -> str | None:
        reason = objection(self.tape, self._watch, self._trace, self._roots, self._step.moving)
        return reason if reason or self.witness is None else self.witness.objection()

    def teach_the_step(self) -> None:
        """Its lines, beside those of earlier calls."""
        trace, roots = self._trace, self._roots
        (both := Trace()).update(trace)
        both.update(self._step.trace)
        try:
            if self._step.trace.functions:
                reach_of_rules(Reach(roots, Vocabulary(both), self._step.moving), both)
        except NotReplayable:  # Earlier calls' functions may be gone.
            both = trace
        self._step.trace = both


def _leaving_off(tracer: Any, collects: bool) -> Callable[[], None]:
    def leave_off() -> None:
        sys.settrace(tracer)
        state.tape, scope.in_compiled_step, scope.prepares_a_graph = None, False, False
        if collects:
            gc.enable()

    return leave_off


def objection(
    tape: Tape, watch: Watch, trace: Trace, roots: Any, moving: Any = (), on_host: bool = False
) -> str | None:
    """What a watched call has shown that no recording could stand for."""
    words, on_the_host = Vocabulary(trace), tape.host_operation or watch.host_draw
    if reason := tape.refusal or (tape.ran_backward and tape.extension) or (not on_host and on_the_host):
        return reason
    if tape.used_numpy and words.reads_values_at:  # On a GPU, the capture itself would tell.
        return f"it reads an array's values at {words.reads_values_at}, which has to wait for the GPU"
    try:
        reach_of_rules(Reach(roots, words, moving, on_host), trace, on_host)
    except NotReplayable as refusal:
        return watch.effect or str(refusal)
    return None
