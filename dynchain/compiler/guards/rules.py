"""A replay asks each rule for its numbers anew, so what a user's rule reads for them needs no guard. But a recording
asks more often than an eager call does, so that code must change nothing. And a replay asks before the step, so the
step must not have changed what it reads."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

from dynchain.compiler.changing import Changing
from dynchain.compiler.guards.checks import changed_slots, require_facts, undo
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Place
from dynchain.compiler.guards.trace import Trace, Watch
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.compiler.host_math import unlifted
from dynchain.compiler.trees import is_movable, same
from dynchain.configuration import config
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


def refusing_changes(reach: Reach, watch: Watch, refuse: Callable[[str], None]) -> Callable[[], None]:
    """Gives a check, for each update, that what the rules read on the host is as it is now, counts aside."""
    settings, checked_at = dict(vars(config)) if "config" in reach.words.taken else None, -1

    def changed() -> str | None:
        for number, slot, now in changed_slots(reach):
            is_array = number in reach.loose or is_movable(slot.value) or is_movable(now)
            is_a_stand_in = type(now) is Changing or unlifted(now) is slot.value
            if not (is_array or is_a_stand_in or (type(slot.key) is str and slot.key in ("t", "_data"))):
                return slot.path
        own = vars(config)
        if settings is not None and not (own.keys() == settings.keys() and all(same(own[x], settings[x]) for x in own)):
            return "config"
        return next((each.path for each in reach.facts if not each.holds()), None)

    def check() -> None:
        nonlocal checked_at
        if checked_at != (checked_at := watch.lines_run) and (path := changed()):
            refuse(f"it changes {path}, which a rule reads, and then updates")

    return check


@contextmanager
def left_unchanged(reach: Reach | None) -> Iterator[None]:
    try:
        yield
        if reach is not None:
            require_unchanged_by_rules(reach)
    finally:
        if reach is not None:
            undo(reach)
