"""What must be unchanged for a recording to stand for a new call, and what the step itself changes."""

import contextlib
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from dynchain.compiler.changing import Changing
from dynchain.compiler.guards.fixed import Fixed
from dynchain.compiler.guards.matching import Source
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.refusals import Again, NotReplayable
from dynchain.compiler.guards.slots import MISSING, Fact, Place, Slot, fact
from dynchain.compiler.guards.trace import COUNTS
from dynchain.compiler.guards.walk import dropped
from dynchain.compiler.trees import OWN_ATTRIBUTES, flatten, is_movable, objects_in, same
from dynchain.core.variable import Variable
from dynchain.optimizers._history import Counting

_loss_scale = operator.attrgetter("_loss_scale")


def may_move(slot: Slot, value: Any) -> bool:
    """Whether the slot could be an input, given that it holds `value`."""
    return slot.is_read and not (type(slot.key) is str and slot.key == "_data") and is_movable(value)


def changed_slots(reach: Reach) -> Iterator[tuple[int, Slot, Any]]:
    """The number of each slot that holds another value now, the slot, and that value."""
    for number, slot in enumerate(reach.slots):
        before, now = slot.value, slot.current()
        if number in reach.loose:
            before = reach.loose[number]()
            if before is None or before is not now:
                yield number, slot, now
        elif not same(before, now):
            yield number, slot, now


def changing(reach: Reach, slot: Slot) -> NotReplayable:
    """A replay advances the counts of updates itself, so one of those is in the way only because the step reads it."""
    counting = [x for x in reach.seen.values() if issubclass(type(x), Counting)]
    if same(slot.key, "t") and "t" not in reach.words.stored and any(vars(x) is slot.container for x in counting):
        where = f" at {line}," if (line := reach.words.habits.get(COUNTS)) else ""
        what = f"{slot.path}, or a rate that follows from it such as Adam's lr,"
        return NotReplayable(f"it reads {what}{where} and each update advances that count")
    return NotReplayable(f"it changes {slot.path} on the host")


def require_facts(reach: Reach, replaced: Container[int] = ()) -> None:
    for each in reach.facts:
        if each.parent not in replaced and not each.holds():
            raise NotReplayable(f"it changes {each.path} on the host")


def undo(reach: Reach) -> list[Slot]:
    """Put back all that the walk saw. A Variable that the step dropped unread is gone: another takes its place,
    which the same lines will drop again. Gives the slots of the gradients among those."""
    _restore_facts(reach)
    emptied = []
    for number, slot, now in list(changed_slots(reach)):
        is_anothers = slot.place[0] in reach.containers_read or (slot.place in reach.read_only and now is not MISSING)
        if is_anothers and type(now) is not Changing:
            continue
        if number not in reach.loose:
            slot.assign(slot.value)
        elif (before := reach.loose[number]()) is not None:
            slot.assign(before)
        else:
            slot.assign(dropped(reach.loose_values.get(number)))
            emptied += [slot] * slot.is_gradient
    for slot in (*reach.inputs, *reach.unguarded):
        if slot.current() is not slot.value:
            slot.assign(slot.value)
    _restore_facts(reach)  # One attribute may have come for another.
    return emptied


def _restore_facts(reach: Reach) -> None:
    for each in reach.facts:
        if each.restore is not None and not each.holds():
            each.restore()


class Guards:
    """Made right after a recorded call, from the state before it.

    A slot that the call left alone must keep its value. One that it gave new arrays is `written` by a replay too.
    `numbers` are the slots that held stand-ins for their numbers, and `stand_ins` those of `reach.inputs`.
    """

    def __init__(self, reach: Reach, used: Container[int], numbers: dict[int, Any], stand_ins: Sequence[Any]) -> None:
        self.inputs, self.numbers = reach.inputs, list({id(x): reach.slots[i] for i, x in numbers.items()}.values())
        self.written = [slot for slot, value in zip(reach.inputs, stand_ins) if slot.current() is not value]
        self.fixed: list[Slot] = []
        self.replaced_unread: list[Slot] = []
        changed = {number: now for number, _, now in changed_slots(reach)}
        replaced: set[int] = set()
        moving = []
        for number, slot in enumerate(reach.slots):
            before = reach.loose[number]() if number in reach.loose else slot.value
            is_plain = number in reach.loose or (type(before) is Variable and OWN_ATTRIBUTES.issuperset(vars(before)))
            is_unread = not slot.is_read or (is_plain and id(before) not in used)
            if slot.parent in replaced:
                replaced.add(number)
            elif number in numbers:
                if changed[number] is not numbers[number]:
                    raise changing(reach, slot)
            elif number not in changed:
                if number not in reach.loose:
                    self.fixed.append(slot)
                elif not (is_unread and slot.is_gradient):
                    moving.append(slot.place)
            elif (
                slot.place in reach.read_only
                or slot.place[0] in reach.containers_read
                or changed[number] is MISSING
                or (slot.value is MISSING and number not in reach.loose)
            ):
                raise changing(reach, slot)
            elif is_unread:
                replaced.add(number)
                self.written.append(slot)
                self.replaced_unread += [slot._replace(value=None)] * (slot.is_read and not slot.is_gradient)
            elif may_move(slot, before):
                moving.append(slot.place)
            elif may_move(slot, changed[number]) and not objects_in(flatten(before, [])):
                self.fixed.append(slot)
                self.written.append(slot)
            else:
                raise changing(reach, slot)
        if moving:
            raise Again(moving)
        require_facts(reach, replaced)
        self._facts: list[Fact] = [each._replace(restore=None) for each in reach.facts if each.parent not in replaced]
        self.gpu_arrays = [slot for slot in reach.gpu_arrays if slot.parent not in replaced]
        self._ancestry = [slot.parent for slot in reach.slots], [slot.place for slot in reach.slots]
        self._known = [x.value for x in reach.variables + reach.gpu_arrays if x.parent not in replaced]
        self.identities = {*map(id, self._known), *reach.integers} if reach.words.compares_identities else set()
        """Of the arguments that the step could have recognised, had it not been given stand-ins."""
        self.identifies_values = bool(reach.words.identifies_values)
        self._unfixed: Container[Place] = ()
        self._note_held()
        self.written = [slot._replace(value=None) for slot in self.written]
        self._counts = [slot for slot in reach.unguarded if slot.key == "t"]
        self._notes = [slot._replace(value=None) for slot in reach.unguarded if slot.key == "_prepared_for"]
        self._alive = reach.seen
        """So that no other object gets the id of one that a guard knows by that."""

    def _note_held(self) -> None:
        self.held = {
            id(x.value): x for x in self.fixed if may_move(x, x.value) and not isinstance(x.value, list | dict)
        }
        """By their ids, the arrays and Variables that the graph reads where they are."""

    def finish(self) -> None:
        """Once the state is as it was before the call."""
        source = Source()
        self.descriptions = []
        for slot in self.inputs:
            self.descriptions.append(flatten(slot.value, examples := list[Any]()))
            source.match(source.read(slot), self.descriptions[-1], iter(examples))
            if slot.is_gradient:
                self._facts.append(fact(_loss_scale, slot.container.owner, slot.path))
        self.inputs = [slot._replace(value=None) for slot in self.inputs]
        for slot in self.numbers:
            source.holes.append(x := source.local(source.read(slot)))
            source.require(f"type({x}) is {source.name(type(slot.value))}")
        for slot in self.replaced_unread:  # Code can tell None from a Variable without reading it.
            source.require_plain_variable(source.local(source.read(slot)))
        self._test: Callable[[], Any] = source.test("")
        self.are_all_fixed = not source.lines
        self._test_fixed_ones()

    def _test_fixed_ones(self) -> None:
        restless = [slot.container for slot in (*self._counts, *self.written, *self.numbers)]
        slots = {x.place: x for x in self.fixed if x.place not in self._unfixed}
        self.fixed_ones_hold = Fixed([*slots.values(), *self._facts], restless).hold

    def slots_of(self, arrays: Sequence[Any]) -> list[list[Slot]]:
        """For each of these `gpu_arrays`, the slots that hold it; none if the step has a way to it besides those."""
        slots, places = {x.place: x for x in self.fixed}, self._ancestry[1]
        ways: dict[int, list[Any]] = {id(x): [] for x in arrays}
        for each in self.gpu_arrays:
            slot = slots.get(places[each.parent]) if each.parent >= 0 else None
            ways[id(each.value)].append(slot._replace(value=None) if slot and slot.value is each.value else None)
        return [found if all(found) else [] for found in ways.values()]

    def rebind(self, pairs: Sequence[tuple[Any, Any]], unfixed: Container[Place]) -> None:
        """The second array of each pair takes the first one's part. The `unfixed` places are no longer tested."""
        new = {id(old): x for old, x in pairs}

        def renewed(slot: Slot) -> Slot:
            return slot._replace(value=new[id(slot.value)]) if id(slot.value) in new else slot

        self.fixed = [renewed(slot) if slot.is_read else slot for slot in self.fixed]
        self.gpu_arrays, self._known = list(map(renewed, self.gpu_arrays)), [new.get(id(x), x) for x in self._known]
        self._facts = [x._replace(subject=new[id(x.subject)]) if id(x.subject) in new else x for x in self._facts]
        self.identities = self.identities and self.identities - new.keys() | set(map(id, new.values()))
        for slot in self._notes:  # They would keep the old arrays.
            if id(slot.current()) in new:
                slot.assign(None)
        self._unfixed = unfixed
        self._note_held()
        self._test_fixed_ones()

    def check(self) -> tuple[list[Any], list[Any], list[int]] | None:
        """The inputs' leaves, the numbers and the ids of the inputs' containers; None if it does not stand."""
        try:
            return self._test() if self.fixed_ones_hold() else None
        except Exception:  # Something has been deleted.
            return None

    def failures(self) -> list[Slot | Fact]:
        """What has changed."""
        found: list[Slot | Fact] = [
            slot for slot in self.fixed if not (same(slot.value, slot.current()) or slot.place in self._unfixed)
        ]
        found += [
            x for x, description in zip(self.inputs, self.descriptions) if flatten(x.current(), []) != description
        ]
        for each in self._facts:
            with contextlib.suppress(Exception):
                if each.holds():
                    continue
            found.append(each)
        return found

    def arrays_behind(self, slots: Iterable[Slot]) -> list[Any]:
        """The GPU arrays that it holds, and that the step reached through those slots."""
        wanted, behind = {slot.place for slot in slots}, set[int]()
        for number, (parent, place) in enumerate(zip(*self._ancestry)):
            if parent in behind or place in wanted:
                behind.add(number)
        return [slot.value for slot in self.gpu_arrays if slot.parent in behind]

    def __len__(self) -> int:
        return len(self.fixed) + len(self._facts) + len(self.inputs) + len(self.numbers)
