"""Telling kinds of call apart, and those that recur from those that do not."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler.changing import is_integer
from dynchain.compiler.guards.fixed import Fixed
from dynchain.compiler.guards.matching import Source
from dynchain.compiler.guards.slots import Slot, fact
from dynchain.compiler.recording import Call
from dynchain.compiler.trees import Constant, can_be_guarded, contents_of, fingerprint, repeats_in
from dynchain.configuration import config, global_config
from dynchain.core.reporter import current_reporter_or_none

_MAX_SIGHTINGS = 4096


class Surroundings:
    """What a call depends on besides its arguments and what it reaches."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._settings: frozenset[Any] = frozenset()
        self._observers: dict[int, str] = {}
        self._names: frozenset[Any] = frozenset()

    def settings(self) -> tuple[Any, ...]:
        own = config.__dict__
        values = [*global_config.__dict__, *global_config.__dict__.values(), *own.values()]
        if len(values) != len(self._values) or any(map(operator.is_not, values, self._values)):
            # A frozenset remembers its hash.
            self._values, self._settings = values, frozenset(enumerate(map(fingerprint, values)))
        return self._settings, *own

    def place(self) -> tuple[Any, ...]:
        """The device, the stream, and all that a step can tell of the reporter, which an Evaluator makes anew."""
        names: Any = None
        if (reporter := current_reporter_or_none()) is not None:
            if (observers := reporter._observer_names) != self._observers:
                self._observers, self._names = dict(observers), frozenset(observers.items())
            names = (self._names,) if reporter._counts_labels else self._names
        return runtime.device_id(), runtime.stream().ptr, names

    def key(self, call: Call, firm: set[Any]) -> tuple[Any, ...]:
        holes = [x for i, x in enumerate(call.holes) if i in firm and can_be_guarded(x)]
        return call.description, repeats_in(call.leaves), *map(contents_of, holes), self.settings(), self.place()


def shortcut(call: Call) -> Callable[[Any, Any], Any]:
    """From `args` and `kwargs` to what `Source.test` gives, if they and the settings are as now, and else to None."""
    source, examples = Source(), iter(call.leaves)
    source.match("args", call.description[2], examples)
    source.match("kwargs", call.description[3], examples)
    if repeats := repeats_in(call.leaves):
        source.require(f"{source.name(repeats_in)}([{', '.join(source.leaves)}]) == {repeats}")
    elif len(source.leaves) > 1:
        source.require(f"len({{{', '.join(f'id({x})' for x in source.leaves)}}}) == {len(source.leaves)}")
    own = source.local(f"{source.name(config)}.__dict__")
    source.require(f"len({own}) == {len(vars(config))}")
    for name, value in vars(config).items():
        source.require(f"{own}.get({name!r}, args) is {source.name(value)}")
    shared = vars(global_config)
    settings = Fixed([fact(tuple, shared, ""), *[Slot(shared, name, value, "") for name, value in shared.items()]])
    source.require(f"{source.name(settings.hold)}()")
    return source.test("args, kwargs")


def _outline(description: Any, shapes: list[Any], objects: list[Any]) -> None:
    """Add the leaves' shapes, each container's after its length, and the leaves that are objects."""
    shapes.append(len(description))
    for part in description[2:]:
        if (kind := type(part)) is tuple:
            _outline(part, shapes, objects)
        elif kind is not Constant:
            shapes.append(part.shape)
        else:
            shapes.append(None)
            objects.append(part.value)


class Sighting:
    def __init__(self, objects: list[Any]) -> None:
        self.count, self.is_warm = 0, False
        self._objects: list[Callable[[], Any]] = []
        for each in objects:
            with contextlib.suppress(TypeError):
                self._objects.append(weakref.ref(each))

    def stands(self) -> bool:
        """An object that has died may have left its id to another."""
        return all(each() is not None for each in self._objects)


class Sightings:
    """The kinds of call that have been seen, and not recorded. It keeps none of their arguments alive."""

    def __init__(self) -> None:
        self._seen: collections.OrderedDict[int, Sighting] = collections.OrderedDict()
        self._shapes: collections.deque[list[Any]] = collections.deque(maxlen=8)
        self.recurrence = 1.0
        """The share of recent calls whose kind had been seen before."""
        self.new_shapes = self.new_values = 0
        """How many calls in a row were new by their shapes, and by anything else."""
        self.all_shapes = 0

    def note_known(self) -> None:
        self.recurrence += (1 - self.recurrence) / 8
        self.new_shapes = self.new_values = 0

    def note(self, key: Any, call: Call, firm: set[Any]) -> Sighting:
        """An integer that is no data counts as a shape, which it mostly decides."""
        if (sighting := self._seen.get(code := hash(key))) is not None and sighting.stands():
            self.note_known()
        else:
            _outline(call.description, shapes := list[Any](), objects := list[Any]())
            shapes += [str(x) for i, x in enumerate(call.holes) if i in firm and is_integer(x)]
            sighting = self._seen[code] = Sighting(objects)
            if len(self._seen) > _MAX_SIGHTINGS:
                self._seen.popitem(last=False)
            self.recurrence *= 7 / 8
            self._note_novelty(shapes)
        sighting.count += 1
        return sighting

    def _note_novelty(self, shapes: list[Any]) -> None:
        if shapes in self._shapes:
            self.new_values += 1
        else:
            self.new_shapes += 1
            self.all_shapes += 1
            self._shapes.append(shapes)

    @property
    def latest(self) -> str:
        """What was new in the last call that had new shapes."""
        before, now = ([x for x in each if type(x) is not int] for each in [[], [], *self._shapes][-2:])
        new = [shape for i, shape in enumerate(now) if shape and before[i : i + 1] != [shape]]
        if not new:
            return f"a structure of {len(now)} values"
        return f"the {'size' if type(new[0]) is str else 'shape'} {new[0]}"
