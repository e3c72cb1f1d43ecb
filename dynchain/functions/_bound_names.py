"""What a function's outer names held, so that it reads the same when a loop has moved on."""

import contextlib
import dis
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.core.link import Link
from dynchain.core.variable import Variable
from dynchain.utils._origins import is_users_code

_UNBOUND, _ALL_ITEMS = object(), object()
_PLAIN = (int, float, str, types.NoneType, numpy.generic, Link, types.FunctionType, functools.partial)
_DEPTH, _LONGEST, _MOST = 3, 256, 4096
"""How far containers are searched, the length above which one is taken for data, and the most entries to note."""


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` reads, and the outer names that it assigns. Its inner functions count as part of it."""
    instructions = list(dis.get_instructions(code))
    read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            read, assigned = read | _names(inner)[0], assigned | _names(inner)[1]
    return frozenset(read), frozenset(assigned)


def _get(place: Any, name: Any) -> Any:
    if isinstance(place, dict):
        return place.get(name, _UNBOUND)
    if name is _ALL_ITEMS:
        return tuple(place)
    try:
        return place.cell_contents
    except ValueError:
        return _UNBOUND


def _set(place: Any, name: Any, value: Any) -> None:
    if isinstance(place, dict):
        place.pop(name) if value is _UNBOUND else place.update({name: value})
    elif name is _ALL_ITEMS:
        place[:] = value
    elif value is _UNBOUND:
        del place.cell_contents
    else:
        place.cell_contents = value


def _holds(place: Any, name: Any, value: Any) -> bool:
    now = _get(place, name)
    return len(now) == len(value) and all(map(operator.is_, now, value)) if name is _ALL_ITEMS else now is value


def _has_graph(value: Any) -> bool:
    return isinstance(value, Variable) and value._node is not None and value._node._creator_node is not None


def _container(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value
    is_entered = is_users_code(type(value).__module__) or type(value).__name__.endswith("Namespace")
    attributes = getattr(value, "__dict__", None) if is_entered else None
    return attributes if isinstance(attributes, dict) else None


class BoundNames:
    """The closure cells and globals that `func` only reads, those of its module's functions that they hold, and the
    settings in the dicts, lists and objects that they hold."""

    def __init__(self, func: Any) -> None:
        self._values: list[tuple[Any, Any, Any]] = []
        self._entries: list[tuple[Any, Any, Any]] = []
        self._entered: dict[int, bool] = {}
        holders: list[Any] = []
        while isinstance(func, functools.partial | types.MethodType):
            holders += [*func.args, *func.keywords.values()] if isinstance(func, functools.partial) else [func.__self__]
            func = func.func if isinstance(func, functools.partial) else func.__func__
        pending = [func] if isinstance(func, types.FunctionType) else []
        for function in pending:
            holders += function.__defaults__ or ()
            read, assigned = _names(function.__code__)
            places: list[tuple[str, Any]] = [(name, function.__globals__) for name in read]
            for name, place in [*places, *zip(function.__code__.co_freevars, function.__closure__ or ())]:
                if name in assigned or (value := _get(place, name)) is _UNBOUND:
                    continue
                self._values.append((place, name, value))
                is_nearby = isinstance(value, types.FunctionType) and value.__globals__ is func.__globals__
                if is_nearby and value not in pending:
                    pending.append(value)
        for holder in [func, *holders, *[value for _, _, value in self._values]]:
            self.note_contents(holder)

    def note_contents(self, holder: Any, depth: int = 0) -> bool:
        """Says whether `holder` may be kept. One that leads to a graph may not, or graphs would keep older ones."""
        if isinstance(holder, Variable):
            return not _has_graph(holder)
        if (depth and isinstance(holder, _PLAIN)) or is_array(holder):
            return True
        if id(holder) in self._entered:
            return self._entered[id(holder)]
        place = _container(holder)
        if place is None or depth == _DEPTH or len(place) > _LONGEST or len(self._entries) > _MOST:
            return False
        self._entered[id(holder)] = False
        items = list(place.items() if isinstance(place, dict) else enumerate(place))
        kept = [(place, key, value) for key, value in items if self.note_contents(value, depth + 1)]
        is_plain = self._entered[id(holder)] = len(kept) == len(items)
        if isinstance(place, list) and is_plain:
            self._entries.append((place, _ALL_ITEMS, tuple(place)))
        elif isinstance(place, dict) and not (depth and any(_has_graph(value) for _, value in items)):
            self._entries += kept
        return is_plain

    def end_first_run(self) -> None:
        """What `func` has changed itself, such as a count of its calls, goes on changing."""
        self._values += [entry for entry in self._entries if _holds(*entry)]
        self._entries = []

    @contextlib.contextmanager
    def replay(self) -> Iterator[None]:
        """Inside this block, the names have those values again."""
        changed = [(*entry, _get(*entry[:2])) for entry in self._values if not _holds(*entry)]
        for place, name, first, _ in changed:
            _set(place, name, first)
        try:
            yield
        finally:
            for place, name, _, now in changed:
                if not _holds(place, name, now):
                    _set(place, name, now)
