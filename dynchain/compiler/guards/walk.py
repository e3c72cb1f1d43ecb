"""What a walk over a step's values has found so far, and the places that it has yet to visit."""

import collections
import functools
import gc
import operator
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.compiler.guards import purity
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import MISSING, Fact, Members, Place, Slot, fact, read
from dynchain.compiler.guards.stamps import change_counters
from dynchain.compiler.guards.vocabulary import Vocabulary
from dynchain.compiler.trees import PLAIN_TYPES, has_creator, is_movable
from dynchain.core.variable import Variable

MAX_PLACES, MAX_HOST_BYTES = 200_000, 1 << 20
"""Every replay would have to test them all."""

CONTAINERS = (collections.OrderedDict, dict, list, collections.deque, set)
_layout_of = operator.attrgetter("shape", "dtype")
_DROPPED = "dropped while a step was recorded"


def dropped(array: Any) -> Variable:
    return Variable(array, name=_DROPPED)


class Walk:
    """It stops at the places in `moving`, if they hold arrays: those are `inputs`, as arguments are.

    With `on_host`, NumPy's arrays are taken for a GPU's.
    """

    def __init__(self, words: Vocabulary, moving: Container[Place], on_host: bool) -> None:
        self.words, self._moving, self._on_host = words, moving, on_host

    def start(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.slots: list[Slot] = []
        self.facts: list[Fact] = []
        self.inputs: list[Slot] = []
        self.unguarded: list[Slot] = []
        """The optimizers' own books, which a replay keeps as an eager call does."""
        self.gpu_arrays: list[Slot] = []
        self.loose: dict[int, weakref.ref[Variable]] = {}
        """By the numbers of their slots: gradients, and Variables with a graph. Most steps drop these unread, and
        should not have to make new ones beside them."""
        self.loose_values: dict[int, Any] = {}
        """The arrays of some of those, which another thread may yet read."""
        self.once_only: set[int] = set()
        """The ids of the code objects that run only to fill a cache."""
        self.read_only: set[Place] = set()
        """Those that the step has no way to assign to. If one changes, another thread has done it."""
        self.containers_read: set[int] = set()
        """The ids of the containers that it has no way to change."""
        self.handed_on: dict[int, Fact] = {}
        """By their ids, the other containers and the host arrays, each with the fact that puts it back."""
        self._named: dict[Place, bool] = {}
        """Whether the step may assign to each by its name."""
        self._looking: dict[int, Any] = {}
        """By their slots' numbers, the containers that the step only looks into from there."""
        self._handled: set[int] = set()
        self.sets_rates = False
        """Whether the step may assign to a hyperparameter."""
        self.seen: dict[int, Any] = {}
        self.outside_slots: set[int] = set()
        """The ids of what was met in a place that cannot be assigned to, such as a tuple."""
        self.variables: list[Slot] = []
        """Those that are no Parameters."""
        self.integers: set[int] = set()
        """Any of them could be an argument's id."""
        self._host_bytes, self.line = 0, ""
        self.pending = collections.deque((value, path, -1) for path, value in roots)

    def refuse(self, module: str | None, path: str) -> None:
        raise NotReplayable(purity.complaint(module, path + self.line))

    def _measure_for(self, value: Any, name: str) -> Callable[[Any], Any] | None:
        """If the step takes only the size of a data set, or a few items of a dict, the rest does not matter."""
        if name in self.words.keys_of and type(value) is not dict:
            return None
        is_host_array = isinstance(value, numpy.ndarray) and not (self._on_host or on_gpu(value))
        measure: Any = _layout_of if is_host_array else len if type(value) in CONTAINERS else None
        return measure if measure and self.words.only_measures(name) else None

    def watch(
        self, container: Any, keys: Iterable[Any], form: str, path: str, parent: int, name: str | None = None
    ) -> None:
        """With a `name`, only traced code can get at the values, and only by that name, or if it is '', by the keys."""
        for key in keys:
            # The `repr` of an object, such as a Parameter, may be long or wait for the GPU.
            label = form.format(path[-200:], key if type(key) in PLAIN_TYPES else ...)
            slot = Slot(container, key, value := read(container, key), label, parent)
            if name is not None:
                self._note_name(slot, name or key)
            if type(value) in PLAIN_TYPES:
                self._note_plain(value)
                self.slots.append(slot)
            elif (slot.place in self._moving or type(value) is tuple) and self._is_input(slot):
                self.inputs.append(slot)
            elif name is not None and (measure := self._measure_for(value, name or key)):
                self.facts.append(fact(measure, value, f"the size of {label}", len(self.slots)))
                self.slots.append(slot)
                items = sorted(self.words.keys_of.get(name or key, ()))
                self.watch(value, items, "{}[{!r}]", label, len(self.slots) - 1)
            elif type(value) is Variable and self._is_loose(slot):
                self.loose[len(self.slots)] = weakref.ref(value)
                self.slots.append(slot._replace(value=MISSING))
            else:
                self.pending.append((value, label, len(self.slots)))
                self.slots.append(slot)
        if len(self.slots) > MAX_PLACES:
            raise NotReplayable(f"it reaches more than {MAX_PLACES} values, such as those in {path}")

    def _note_name(self, slot: Slot, name: str) -> None:
        """Before the slot is added."""
        place = slot.place
        self._named[place] = self._named.get(place) or self.words.may_rebind(name)
        if type(slot.value) in CONTAINERS and self.words.only_looks_into(name) and place not in self._moving:
            self._looking[len(self.slots)] = slot.value

    def note_visit(self, value: Any, parent: int) -> None:
        if self._looking.get(parent) is not value:
            self._handled.add(id(value))

    def leave_to_other_threads(self) -> None:
        """Once the walk is over: what the step has no way to change is not put back after a recording."""
        # A dict may also be an object's attributes, or a module's globals.
        met = [(x.container, x.parent) for x in self.slots + self.inputs] + [(x.subject, x.parent) for x in self.facts]
        namespaces = {id(container) for container, parent in met if self._looking.get(parent) is not container}
        self.leave_alone({id(x) for x in self._looking.values()} - self._handled - namespaces)
        self.read_only |= {x for x, may_change in self._named.items() if not (may_change or x[0] in self._handled)}

    def leave_alone(self, containers: set[int]) -> None:
        self.containers_read |= containers
        restorers = {id(self.handed_on.pop(key).restore) for key in containers & self.handed_on.keys()}
        self.facts = [
            x._replace(restore=None) if id(x.subject) in containers or id(x.restore) in restorers else x
            for x in self.facts
        ]

    def add_contents(self, contents: Fact) -> None:
        self.facts.append(self.handed_on.setdefault(id(contents.subject), contents))

    def keep_loose_values(self) -> None:
        """Not gradients, which are missing for a while in an eager call too."""
        variables = {i: each() for i, each in self.loose.items() if not self.slots[i].is_gradient}
        self.loose_values = {i: x.array for i, x in variables.items() if x is not None}

    def _is_loose(self, slot: Slot) -> bool:
        is_passing = slot.is_gradient or has_creator(slot.value)
        return slot.value._name is _DROPPED or (is_passing and is_movable(slot.value, self._on_host))

    def _is_input(self, slot: Slot) -> bool:
        is_wanted = slot.place in self._moving or any(type(x) is Variable and has_creator(x) for x in slot.value)
        return is_wanted and is_movable(slot.value, self._on_host)

    def visit_items(self, items: Iterable[Any], path: str, parent: int) -> None:
        for i, item in enumerate(items):
            if type(item) not in PLAIN_TYPES:
                self.pending.append((item, f"{path}[{i}]", parent))
            else:
                self._note_plain(item)

    def _note_plain(self, value: Any) -> None:
        if type(value) is str:
            self.words.note_string(value)
        elif type(value) is int:
            self.integers.add(value)

    def watch_named(self, owner: Any, path: str, parent: int) -> None:
        """The attributes that the step names, of an object whose others only a library reads."""
        names, attributes = self.words.of_anything, getattr(owner, "__dict__", {})
        found = attributes.keys() & (names.loaded | names.stored)
        self.watch(attributes, sorted(name for name in found if name[0] != "_"), "{}.{}", path, parent)

    def add_host_bytes(self, count: int, path: str) -> None:
        self._host_bytes += count
        if self._host_bytes > MAX_HOST_BYTES:
            raise NotReplayable(f"it reaches {path}, which is too much host data to check at each call")

    def allow_no_new_names(self, namespaces: list[Any], allowed: frozenset[str], path: str, parent: int) -> None:
        """For those to which a library adds the `allowed` names as it goes. Most calls need only count them."""
        checked = -1

        def has_none(namespaces: list[Any]) -> bool:
            nonlocal checked
            if (count := sum(map(len, namespaces))) != checked and not all(map(allowed.issuperset, namespaces)):
                return False
            checked = count if len(namespaces) > 1 else -1  # One alone may lose a name as it gains another.
            return True

        def restore() -> None:
            for each in namespaces:
                _remove_others(each, allowed, each)

        self.facts.append(Fact(has_none, namespaces, True, f"the attributes of {path}", parent, restore, namespaces))

    def pin_members(self, kinds: list[type], path: str) -> None:
        """A library's class may be patched, and which of its methods ran is not traced. The cycle collector lists
        all their members several times faster than iteration does."""
        saved = [(Members(kind), dict(vars(kind))) for kind in kinds]

        def restore() -> None:
            for members, before in saved:
                _remove_others(members.members, before, members)
                for name in [name for name, x in before.items() if read(members, name) is not x]:
                    members[name] = before[name]

        namespaces = gc.get_referents(*map(vars, kinds))
        counters, expected, checked = change_counters(namespaces), gc.get_referents(*namespaces), None

        def are_unchanged(namespaces: list[Any]) -> bool:
            nonlocal checked
            if (counts := counters and counters()) is None or counts != checked:
                if gc.get_referents(*namespaces) != expected:
                    return False
                checked = counts
            return True

        self.facts.append(Fact(are_unchanged, namespaces, True, path, -1, restore, namespaces))

    def count_entries(self, namespace: Any, path: str, parent: int, container: Any = None) -> None:
        """A new attribute may hide a class's, or answer `hasattr`."""
        restore = functools.partial(_remove_others, namespace, set(namespace), container or namespace)
        self.facts.append(fact(len, namespace, f"the attributes of {path}", parent, restore))

    def pin_names(self, namespace: Any, path: str, parent: int, container: Any = None) -> None:
        """The count alone would miss a name that comes as another goes."""
        self.count_entries(namespace, path, parent, container)
        self.facts.append(fact(namespace.keys().__ge__, frozenset(namespace), f"the attributes of {path}", parent))


def _remove_others(namespace: Any, names: Iterable[str], container: Any) -> None:
    for name in namespace.keys() - names:
        del container[name]
