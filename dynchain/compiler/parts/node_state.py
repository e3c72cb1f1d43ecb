"""What users' nodes in a recorded graph hold. One node serves every call, and its backward is Python that really runs.

What the recorded call made is put back after each backward, as if each call had made its own. What is older is shared,
as it is in eager code.
"""

import collections
import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.compiler.changing import Changing, value_of
from dynchain.compiler.guards import purity
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import MISSING, Attributes, Slot, refill
from dynchain.compiler.guards.walk import CONTAINERS
from dynchain.compiler.trees import PLAIN_TYPES
from dynchain.core.function_node import FunctionNode
from dynchain.core.variable import Variable
from dynchain.core.variable_node import VariableNode

_ENDS = (type, types.ModuleType, types.CodeType, weakref.ref, VariableNode)
_OF_LIBRARIES = ("dynchain.backends", "numpy", "cupy", "ml_dtypes")
_FIXED = (tuple, frozenset, slice, object, types.MethodType, types.BuiltinFunctionType, Changing)
_WITH_ATTRIBUTES = (types.FunctionType, types.SimpleNamespace, functools.partial)


def held_by(value: Any) -> list[Any]:
    """A function's globals aside."""
    kind = type(value)
    scopes = (value.__globals__, value.__builtins__) if kind is types.FunctionType else ()
    return [x for x in gc.get_referents(value) if not any(x is scope for scope in scopes)]


def _within(values: Iterable[Any], older: Container[int]) -> list[Any]:
    """The objects, and all that they hold however deeply, but for `older` ones, GPU arrays and what is in Variables."""
    pending, found = list(values), dict[int, Any]()
    while pending:
        kind = type(value := pending.pop())
        if kind in PLAIN_TYPES or id(value) in found or id(value) in older or issubclass(kind, _ENDS):
            continue
        if kind is Changing or issubclass(kind, Variable) or (issubclass(kind, numpy.ndarray) and not on_gpu(value)):
            found[id(value)] = value
        elif not (purity.module_of(kind) or "").startswith(_OF_LIBRARIES):
            found[id(value)] = value
            pending += [vars(value)] if kind.__dictoffset__ else []
            pending += held_by(value)
    return list(found.values())


def _restorer(value: Any) -> Callable[[], Any] | None:
    """An object's attributes are a dict of their own."""
    kind: Any = type(value)
    base: Any = next((base for base in CONTAINERS if issubclass(kind, base)), None)
    if base is not None:
        return functools.partial(refill, value, base, list(base.items(value) if issubclass(base, dict) else value))
    if kind is types.CellType and (held := Attributes(value)["cell_contents"]) is not MISSING:
        return functools.partial(Slot(Attributes(value), "cell_contents", held, "").assign, held)
    if issubclass(kind, numpy.ndarray) and value.flags.writeable:
        return functools.partial(numpy.copyto, value, value.copy())
    return None


def _can_be_restored(kind: type) -> bool:
    known = (*_FIXED, *_WITH_ATTRIBUTES, *CONTAINERS, collections.defaultdict, types.CellType, numpy.ndarray)
    return all(x in known or (purity.is_written_in_python(x) and not vars(x).get("__slots__")) for x in kind.__mro__)


class NodeState:
    """`older` has the ids of the objects from before the call, and `passed` those of the lists, dicts and Variables
    that it takes or gives, which each replay makes anew."""

    def __init__(self, functions: Iterable[FunctionNode], older: Container[int], passed: Container[int]) -> None:
        functions = list(functions)
        self.nodes = [getattr(each, "_function", each) for each in functions if not each._is_built_in]
        self._numbers = [(vars(x), name, n) for x in self.nodes for name, n in vars(x).items() if type(n) is Changing]
        self.take_numbers()
        self._held = _within(self.nodes, older)
        for value in self._held:
            if not _can_be_restored(type(value)):
                raise NotReplayable(f"a node holds a {type(value).__name__}, which its backward could use up")
            if id(value) in passed:
                raise NotReplayable(f"a node holds a {type(value).__name__} that is passed in or out")
        for value in self._held + _within([each for each in functions if each.label == "forget"], older):
            if type(value) is Changing:
                value._arithmetic.refuse(value._origins)

    def take_numbers(self) -> None:
        """Give the nodes the values of their changing numbers, in the call whose backward is to run."""
        for attributes, name, number in self._numbers:
            attributes[name] = value_of(number)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        restorers = list(filter(None, map(_restorer, self._held)))
        try:
            yield
        finally:
            for restore in restorers:
                restore()
