"""Guards take equal numbers, strings and tuples for the same, and a recording is given copies of the containers among
its arguments. `is` could tell, unless one of its operands is something else. That is looked up as its line starts."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.compiler.changing import Changing, HostArgument
from dynchain.compiler.guards.branches import attribute
from dynchain.compiler.guards.bytecode import Operand
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Fact, Slot
from dynchain.compiler.trees import PLAIN_TYPES, Constant, Hole, array_of
from dynchain.configuration import config, global_config
from dynchain.core.link import Link
from dynchain.core.variable import Variable

_BY_VALUE = PLAIN_TYPES - {type(None), bool, type(...)} | {tuple, slice, types.MethodType}


def _has_equals(value: Any) -> bool:
    kind = type(value)
    is_copied = issubclass(kind, tuple | list | dict) or (kind is numpy.ndarray and not on_gpu(value))
    return is_copied or kind in _BY_VALUE or kind in (Changing, HostArgument)


def _attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    member = inspect.getattr_static(kind, name, None)
    if member is Link.xp or member is Variable.xp:
        return numpy  # Or another module.
    if member is Variable.array:
        return array_of(owner)
    return vars(owner)[name] if issubclass(kind, type) else attribute(owner, name)


def _item(container: Any, key: Any) -> Any:
    if type(container) not in (tuple, list, dict):
        raise TypeError
    return container[key]


def _is_unique(operand: Operand, frame: types.FrameType) -> bool:
    try:
        scopes = [frame.f_locals] if operand.is_local else [frame.f_globals, frame.f_builtins]
        value = next(scope[operand.name] for scope in scopes if operand.name in scope)
        if operand.is_called:
            return value is type
        for name in operand.path:
            value = _attribute(value, name) if type(name) is str else _item(value, *name)
    except (StopIteration, LookupError, AttributeError, TypeError):
        return False
    return not _has_equals(value)


def may_tell_equals_apart(comparisons: Iterable[tuple[Operand, ...]], frame: types.FrameType) -> bool:
    return not all(any(_is_unique(each, frame) for each in operands) for operands in comparisons)


def pinned(items: Callable[[], Iterable[Any]], path: str, parent: int, restore: Any = None) -> Fact:
    """That `items()` goes on giving these very objects."""
    held = list(items())
    return Fact(lambda items: all(map(operator.is_, items(), held)), items, True, path, parent, restore)


def facts_of(slots: list[Slot]) -> list[Fact]:
    """For a step that may tell equal values apart."""
    facts = [pinned(lambda: [*vars(global_config).values(), *vars(config).values()], "config", -1)]
    for number, slot in enumerate(slots):
        if slot.is_read and type(slot.value) in _BY_VALUE:
            restore = functools.partial(slot.assign, slot.value)
            facts.append(pinned(functools.partial(lambda slot: [slot.current()], slot), slot.path, number, restore))
    return facts


def require_recognisable(descriptions: Iterable[Any], line: str) -> None:
    """Of the arguments and the carried state, a replay sees only the numbers and the GPU arrays themselves."""
    for each in descriptions:
        is_host_array = type(each) is Hole and each.shape is not None
        if type(each) is tuple or is_host_array or (type(each) is Constant and type(each.value) in _BY_VALUE):
            raise NotReplayable(f"it may compare a string, a container or a NumPy array by identity {line}; use ==")
