"""Guards that are tested in bulk give the answer that each gives by itself."""

import operator
import random
from unittest import mock

import pytest

from dynchain.compiler.guards import fixed
from dynchain.compiler.guards.slots import MISSING, Members, Slot, fact


class Owner:
    pass


class Other:
    pass


@pytest.fixture(params=[True, False], ids=["stamps", "no_stamps"], autouse=True)
def stamps(request):
    with mock.patch.object(fixed, "has_stamps", fixed.has_stamps if request.param else lambda: False):
        yield


def assign(owner, value):
    owner.a = value


CHANGES = {
    "attribute": lambda owner: assign(owner, 2),
    "equal_value": lambda owner: assign(owner, True),
    "new_attribute": lambda owner: setattr(owner, "b", 1),
    "deletion": lambda owner: delattr(owner, "a"),
    "class": lambda owner: setattr(owner, "__class__", Other),
    "item": lambda owner: operator.setitem(vars(owner), "a", 2),
    "update": lambda owner: vars(owner).update(a=2),
    "union": lambda owner: operator.ior(vars(owner), {"a": 2}),
    "init": lambda owner: vars(owner).__init__(a=2),
    "setdefault": lambda owner: vars(owner).setdefault("b"),
    "pop": lambda owner: vars(owner).pop("a"),
    "popitem": lambda owner: vars(owner).popitem(),
    "clear": lambda owner: vars(owner).clear(),
    "global": lambda owner: exec("global a; a = 2; del __builtins__", vars(owner)),
}


@pytest.mark.parametrize("shares_keys", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_each_way_to_change_an_object_is_seen(change, shares_keys):
    owner = Owner()
    if not shares_keys:
        owner.__dict__ = {}
    for _ in range(200):  # The interpreter then stores it by a shorter way.
        assign(owner, 1)
        table = vars(owner)
    guards = fixed.Fixed([Slot(table, "a", 1, ""), fact(len, table, ""), fact(type, owner, "")])
    assert guards.hold() and guards.hold()
    CHANGES[change](owner)
    assert not guards.hold() and not guards.hold()


def test_a_member_may_move_between_two_sets():
    first, second = {1, 2}, {3}
    guards = fixed.Fixed([fact(tuple, first, ""), fact(tuple, second, "")])
    assert guards.hold()
    first.remove(2), second.add(2)
    assert not guards.hold()


def test_none_may_move_between_two_sets():
    first, second = {None}, {7}
    guards = fixed.Fixed([fact(tuple, first, ""), fact(tuple, second, "")])
    assert guards.hold()
    second.add(first.pop())
    assert not guards.hold()


def test_the_answer_stays_right_as_dicts_turn_out_to_be_restless():
    draw, kind = random.Random(0), type("Kind", (), {"a": 0})
    tables = [{"a": 0, "count": 0} for _ in range(6)]
    each = [Slot(table, key, value, "") for table in tables for key, value in (("a", 0), ("b", MISSING))]
    each += [Slot(Members(kind), "a", 0, ""), fact(tables[5].keys().__ge__, frozenset(["count"]), "")]
    guards, changed = fixed.Fixed(each), []
    for step in range(2000):
        tables[step // 400]["count"] += 1
        if changed and draw.random() < 0.5:
            changed.pop()()
        elif not changed and draw.random() < 0.1:
            table = draw.choice(tables)
            change, undo = draw.choice(
                [
                    (lambda t=table: t.update(a=False), lambda t=table: t.update(a=0)),
                    (lambda t=table: t.update(b=0), lambda t=table: t.pop("b")),
                    (lambda: setattr(kind, "a", 1), lambda: setattr(kind, "a", 0)),
                    (lambda: tables[5].pop("count"), lambda: tables[5].update(count=0)),
                ]
            )
            change(), changed.append(undo)
        assert guards.hold() == (not changed)


def test_nothing_is_tested_again_until_it_changes():
    table, measure = {"a": 0}, mock.Mock(return_value=1)
    guards = fixed.Fixed([fact(measure, table, "")._replace(tables=[table])])
    for i in range(10):
        table.update([("a", 1)] * (i == 5))
        assert guards.hold()
    assert measure.call_count == (3 if fixed.has_stamps() else 11)
