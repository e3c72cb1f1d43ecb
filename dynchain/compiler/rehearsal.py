"""What `strict` can tell without a GPU: all that the guards would refuse, with NumPy's arrays taken for a GPU's."""

import contextlib
from typing import Any

from dynchain.compiler.ambient import keeping_settings
from dynchain.compiler.guards.checks import changed_slots, changing, require_facts
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.rules import reach_of_rules, require_unchanged_by_rules
from dynchain.compiler.guards.trace import Trace, Watch
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.compiler.recording import LOOKS_INTO_A_GRAPH, Call, Step
from dynchain.compiler.stand_ins import items_of
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import containers_in, flatten, has_creator, is_movable, objects_in
from dynchain.compiler.watching import objection
from dynchain.core.variable import Variable

_ONLY_ON_THE_CPU = ("it looks on the host for an overflow", "it communicates through the host")


class Rehearsal:
    """Watches calls until one is clean, or two in a row are not. Then `reason` is final."""

    def __init__(self, step: Step) -> None:
        self._step, self._trace, self._failures = step, None, 0
        self.reason: str | None = None
        self.is_over = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roots = self._step.roots_of(Call(flatten((args, kwargs), [], []), [], [], (args, kwargs)))
        connected = [x for _, x in roots if type(x) is Variable and has_creator(x)]  # On a GPU, they have stand-ins.
        roots = [(path, x) for path, x in roots if not any(x is each for each in connected)]
        (before, of_rules), problem = self._reaches(roots), None
        given = [(each, list(map(id, items_of(each))), items_of(each)) for each in containers_in((args, kwargs))]
        watch = Watch(trace := Trace(), notes_counts=before is not None and before.words.may_read_counts)
        tape = Tape(watch)
        tape.given = set(map(id, connected))
        try:
            with keeping_settings(restores=False), tape.running():
                result = self._step.run(*args, **kwargs)
            if any(list(map(id, items_of(each))) != ids for each, ids, _ in given):
                raise NotReplayable("it changes an argument's items; return a new one instead")
            if before is not None:
                _require_unchanged(before)
                _require_no_new_objects(result, before)
                if of_rules is not None:
                    require_unchanged_by_rules(of_rules, {slot.place for slot in before.slots + before.unguarded})
            if connected and Vocabulary(trace).walks_graphs:
                raise NotReplayable(LOOKS_INTO_A_GRAPH)
        except NotReplayable as refusal:
            problem = str(refusal)
        if (tape.refusal or "").startswith(_ONLY_ON_THE_CPU):
            tape.refusal = None
        problem = objection(tape, watch, trace, roots, on_host=True) or problem or watch.effect
        self._trace, self._failures = trace, self._failures + 1 if problem else 0  # type: ignore[assignment]
        self.reason = problem if self._failures > 1 else None
        self.is_over = bool(self.reason) or (
            before is not None and not problem and trace.habits.keys() <= before.words.habits.keys()
        )
        return result

    def _reaches(self, roots: Any) -> tuple[Reach | None, Reach | None]:
        """The step's and its rules', by the lines of the last call."""
        if self._trace is not None:
            with contextlib.suppress(NotReplayable):
                reach = Reach(roots, Vocabulary(self._trace), on_host=True)
                return reach, reach_of_rules(reach, self._trace, on_host=True)
        return None, None


def _require_no_new_objects(result: Any, reach: Reach) -> None:
    for each in objects_in(flatten(result, [], whole=reach.seen)):
        if not (id(each) in reach.seen or is_movable(each, True) or type(each) is slice or hasattr(each, "_make")):
            raise NotReplayable(f"it returns a {type(each).__name__}, which is new in each call")


def _require_unchanged(reach: Reach) -> None:
    replaced = set[int]()
    changed = {number: now for number, _, now in changed_slots(reach)}
    for number, slot in enumerate(reach.slots):
        matters = number in changed and slot.parent not in replaced and slot.is_read and number not in reach.loose
        # A gradient that an update has outdated is not movable, but a replay can store it.
        if matters and not (slot.is_gradient or is_movable(slot.value, True) or is_movable(changed[number], True)):
            raise changing(reach, slot)
        if number in changed or slot.parent in replaced:
            replaced.add(number)
    require_facts(reach, replaced)
