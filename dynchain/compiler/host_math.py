"""Functions of numbers that are written in C, such as `math.exp`, made to take changing numbers while a step is
recorded. Each replay then calls the function itself, on the host."""

import builtins
import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from dynchain.compiler.changing import Changing, apply
from dynchain.compiler.guards.bytecode import only_called
from dynchain.compiler.guards.reach import Reach
from dynchain.compiler.guards.slots import Attributes, Slot
from dynchain.compiler.guards.trace import ORIGINALS
from dynchain.compiler.trees import NUMBER_TYPES

_OF_NUMPY = "abs ceil clip cos exp expm1 floor log log10 log1p log2 maximum minimum power sin sqrt tanh"


class _Lifted:
    """With any other arguments, and on other threads, it does what the function does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, args))
        if kwargs or Changing not in kinds or not kinds <= {Changing, type(None), *NUMBER_TYPES}:
            return self.__wrapped__(*args, **kwargs)
        return apply(self.__wrapped__, args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


_FUNCTIONS = [x for name, x in vars(math).items() if callable(x) and name[0] != "_"]
_LIFTED = {id(x): _Lifted(x) for x in _FUNCTIONS + [getattr(numpy, name) for name in _OF_NUMPY.split()]}


@functools.cache
def _converting(identity: int, code: types.CodeType, classes: tuple[type, ...]) -> types.CodeType:
    """`float` and `int` cannot be replaced for everybody, who may use them as classes. So this copy of the code calls
    them by other names, which no source can spell. Equal code objects are told apart by `identity`."""
    renamed = {each.__name__: f"{each.__name__}()" for each in classes if only_called(code, each.__name__)}
    constants = [_converting(id(x), x, classes) if type(x) is types.CodeType else x for x in code.co_consts]
    if not renamed and all(a is b for a, b in zip(constants, code.co_consts)):
        return code
    vars(builtins).update({f"{each.__name__}()": _Lifted(each) for each in classes})
    copy = code.replace(co_names=tuple([renamed.get(x, x) for x in code.co_names]), co_consts=tuple(constants))
    ORIGINALS[id(copy)] = code
    return copy


def _replacement(slot: Slot, reach: Reach) -> Any:
    function: Any = slot.container.owner if type(slot.container) is Attributes and slot.key == "__code__" else None
    if getattr(function, "__builtins__", None) is vars(builtins):
        classes = [x for x in (float, int) if x.__name__ not in function.__globals__]
        return _converting(id(slot.value), slot.value, tuple(classes))
    is_lifted = id(slot.value) not in reach.outside_slots and slot.is_read
    return _LIFTED.get(id(slot.value), slot.value) if is_lifted else slot.value


def unlifted(value: Any) -> Any:
    """What was in its place before `lifted`."""
    return value.__wrapped__ if type(value) is _Lifted else ORIGINALS.get(id(value), value)


@contextlib.contextmanager
def lifted(reach: Reach) -> Iterator[None]:
    """In the places that the step reads them from. One that it also has in hand otherwise stays, for `is` to agree."""
    changes = [(slot, value) for slot in reach.slots if (value := _replacement(slot, reach)) is not slot.value]
    for slot, value in changes:
        slot.assign(value)
    try:
        yield
    finally:
        for slot, value in changes:
            if slot.current() is value:
                slot.assign(slot.value)
