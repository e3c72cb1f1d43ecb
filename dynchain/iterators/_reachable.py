"""Finding the objects that a dataset uses, wherever it keeps them."""

import collections
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy

from dynchain.core.link import Link
from dynchain.core.variable import Variable
from dynchain.dataset._interfaces import Iterator
from dynchain.utils._origins import is_users_code

_PLAIN = (str, bytes, int, float, types.NoneType, range, numpy.ndarray, numpy.generic)
_NOT_ENTERED = (*_PLAIN, types.ModuleType, Link, Variable, Iterator)
_SHORT, _LONGEST = 64, 10_000


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _used_by(function: types.FunctionType) -> Iterable[Any]:
    yield function.__defaults__
    yield function.__kwdefaults__
    yield from function.__closure__ or ()
    if is_users_code(function.__module__):
        names = _names(function.__code__)
        for value in map(function.__globals__.get, names):
            is_own_module = isinstance(value, types.ModuleType) and is_users_code(value.__name__)
            yield from map(vars(value).get, names) if is_own_module else (value,)


def _is_example(value: Any) -> bool:
    fields = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else None
    return isinstance(value, _PLAIN) if fields is None else all(isinstance(x, (*_PLAIN, list)) for x in fields)


def _items(container: Any) -> Iterable[Any]:
    items = container.values() if isinstance(container, dict) else container
    return () if len(items) > _SHORT and _is_example(next(iter(items))) else itertools.islice(items, _LONGEST)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _NOT_ENTERED):
        return ()
    if type(value) in (dict, list, tuple):
        return _items(value)
    if isinstance(value, types.FunctionType):
        return _used_by(value)
    if isinstance(value, types.CellType):
        try:
            return (value.cell_contents,)
        except ValueError:  # The variable has no value yet.
            return ()
    if isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
        return getattr(value, "__self__", None), getattr(value, "__func__", None)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        return (*vars(value).values(), *value.__bases__) if is_users_code(value.__module__) else ()
    if type(value).__module__.partition(".")[0] in ("logging", "threading", "multiprocessing", "unittest"):
        return ()  # These lead to the whole process.
    state = object.__getstate__(value)  # The attributes, or a pair of them and the slots.
    groups = state if isinstance(state, tuple) else (state,)
    items = _items(value) if isinstance(value, dict | list | tuple) else ()
    return type(value), *items, *(attribute for group in groups for attribute in (group or {}).values())


def reachable(dataset: Any, kinds: Any) -> list[Any]:
    """The instances of `kinds` in `dataset`'s attributes, its functions' closures and the globals that they name.

    The order is the same in every run of a program.
    """
    seen, pending = {id(dataset): dataset}, collections.deque([dataset])
    while pending:
        try:
            parts = list(_parts(pending.popleft()))
        except Exception:  # Such as a proxy whose object has gone.
            continue
        for part in parts:
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)
    return [value for value in seen.values() if isinstance(value, kinds)]
