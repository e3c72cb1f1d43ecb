"""The places where a value could change, each of which can be read, tested by generated code, and put back."""

import collections
import gc
import marshal
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

MISSING = object()
Place = tuple[int, Any]
shape_of, strides_of = operator.attrgetter("shape"), operator.attrgetter("strides")


class Attributes:
    """An object's attributes as items, where there is no `__dict__` to index."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._base: Any = next(base for base in (threading.local, type, object) if issubclass(type(owner), base))

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # An empty closure cell raises ValueError.
            return MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self.owner, name)


class Members:
    """What a class itself defines."""

    def __init__(self, owner: type) -> None:
        self.owner, self.members = owner, vars(owner)

    def __getitem__(self, name: str) -> Any:
        return self.members[name]

    def __setitem__(self, name: str, value: Any) -> None:
        type.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        type.__delattr__(self.owner, name)


class Items:
    """The items of a subclass of `base`, past any methods of its own."""

    def __init__(self, owner: Any, base: Any) -> None:
        self.owner, self._base = owner, base

    def __getitem__(self, key: Any) -> Any:
        is_mapping = issubclass(self._base, dict)
        return dict.get(self.owner, key, MISSING) if is_mapping else self._base.__getitem__(self.owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.owner, key, value)

    def __delitem__(self, key: Any) -> None:
        self._base.__delitem__(self.owner, key)


def read(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return MISSING


class Slot(NamedTuple):
    """`container[key]`, which held `value` when the walk passed. It was reached through the slot numbered `parent`."""

    container: Any
    key: Any
    value: Any
    path: str
    parent: int = -1
    is_read: bool = True
    """False if the step's code only ever assigns to this name."""

    @property
    def place(self) -> Place:
        """The same for this slot in every walk."""
        container = self.container
        owner = container.owner if type(container) in (Attributes, Members, Items) else container
        return id(owner), self.key if type(self.key) in (str, int) else id(self.key)

    @property
    def is_gradient(self) -> bool:
        return type(self.key) is str and self.key == "_grad_var"

    def current(self) -> Any:
        return read(self.container, self.key)

    def assign(self, value: Any) -> None:
        if value is MISSING:
            del self.container[self.key]
        else:
            self.container[self.key] = value


class Fact(NamedTuple):
    """`measure(subject)` was `value` when the walk passed. `restore()` makes it so again."""

    measure: Callable[[Any], Any]
    subject: Any
    value: Any
    path: str
    parent: int = -1
    restore: Callable[[], Any] | None = None
    tables: Sequence[Any] = ()
    """If given, the dicts on whose entries alone the measure depends."""

    def holds(self) -> bool:
        return bool(self.measure(self.subject) == self.value)


def fact(measure: Any, subject: Any, path: str, parent: int = -1, restore: Callable[[], Any] | None = None) -> Fact:
    return Fact(measure, subject, measure(subject), path, parent, restore)


def plain_contents(container: Any) -> bytes | None:
    """Of many numbers or strings, in a fraction of the time that comparing each takes. 1, 1.0 and True differ."""
    try:
        return marshal.dumps(container, 2)  # Later versions depend on the items' reference counts.
    except ValueError:
        return None


def buffer_contents(buffer: Any) -> tuple[Any, ...]:
    if isinstance(buffer, numpy.ndarray):
        return buffer.shape, buffer.dtype, numpy.ndarray.tobytes(buffer)
    return (bytes(buffer),)


def cache_entries(function: Any) -> list[tuple[Any, Any]]:
    """The keys and results that an `lru_cache` holds. It shows them to the cycle collector alone."""
    found, information = gc.get_referents(function), function.cache_info()
    if information.maxsize is None:
        (table,) = [x for x in found if type(x) is dict and x is not vars(function)]
        return list(table.items())
    triples = zip(found[1::3], found[2::3], found[3::3])
    entries = [(key, result) for key, result, kind in triples if getattr(kind, "__name__", "") == "_lru_list_elem"]
    if len(entries := entries[: information.currsize]) != information.currsize:
        raise ValueError("its cache has an unknown form")
    return entries


def refill(container: Any, base: Any, saved: Any) -> None:
    """Give a container, whose built-in class is `base`, the contents that it had."""
    base.clear(container)
    if issubclass(base, dict):
        for key, value in saved:
            base.__setitem__(container, key, value)
    else:
        (base.extend if base in (list, collections.deque) else base.update)(container, saved)
