"""A replay asks each rule for its numbers anew, so what a user's rule reads for them needs no guard. But a recording
asks more often than an eager call does, so that code must change nothing."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from dynchain.compiler.guards.checks import changed_slots, require_facts, undo
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Place
from dynchain.compiler.guards.trace import Trace
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.optimizers import FormulaRule


def reach_of_rules(reach: Reach, trace: Trace, on_host: bool = False) -> Reach | None:
    """What the user's code among the step's rules can change, if there is any."""
    if not trace.of_rules.functions:
        return None
    rules = [(type(x).__name__, x) for x in reach.seen.values() if issubclass(type(x), FormulaRule)]
    return Reach(rules, Vocabulary(trace.of_rules), on_host=on_host)


def require_unchanged_by_rules(reach: Reach, besides: Container[Place] = ()) -> None:
    for _, slot, _ in changed_slots(reach):
        if slot.place not in besides:
            raise NotReplayable(f"a rule changes {slot.path} on the host")
    require_facts(reach)


@contextmanager
def left_unchanged(reach: Reach | None) -> Iterator[None]:
    try:
        yield
        if reach is not None:
            require_unchanged_by_rules(reach)
    finally:
        if reach is not None:
            undo(reach)
