"""The walk over everything that a step can reach, which lists the places where a value could change."""

import collections
import functools
import io
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from dynchain.backends._device import Device, is_array
from dynchain.backends._expression import Program
from dynchain.backends.cuda._runtime import on_gpu
from dynchain.compiler._trees import PLAIN, SMALL_HOST_BYTES, flatten
from dynchain.compiler._user_code import UserCode, is_library
from dynchain.configuration import GlobalConfig, LocalConfig
from dynchain.core._link import Link
from dynchain.core._parameter import Parameter
from dynchain.core._reporter import Reporter
from dynchain.core._variable import Variable
from dynchain.optimizers import Hyperparameter, Optimizer, UpdateRule

DEPTH = 8
"""Steps through closures, attributes and items. The count starts again at each link and optimizer."""
WIDTH = 4096
"""Of a longer list or dict, only the length is guarded."""

_OPAQUE = (*PLAIN, io.IOBase, Device, Program, Reporter, GlobalConfig, LocalConfig)
_GENERATORS = (numpy.random.RandomState, numpy.random.Generator, random.Random)
MISSING = object()


class Attributes:
    """An object's attributes as items, for objects that have no `__dict__` to index."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # An empty closure cell raises ValueError.
            return MISSING

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


class Slot(NamedTuple):
    """`container[key]`, which held `value` when the walk passed. It was reached through the slot numbered `parent`."""

    container: Any
    key: Any
    value: Any
    path: str
    parent: int


class Reach:
    """The slots, the containers' lengths, and the mutable host data that a step's code can get at."""

    def __init__(self, roots: Iterable[tuple[str, Any]], code: UserCode) -> None:
        self.slots: list[Slot] = []
        self.lengths: list[Slot] = []
        self.contents: list[Slot] = []
        """Sets, small NumPy arrays and random generators, each with `contents_of` it as the value."""
        self.variables: dict[int, Any] = {}
        """The description of each Variable that is no Parameter, by id."""
        self.iterator: str | None = None
        self._code = code
        self._seen: dict[int, Any] = {}
        # Breadth first, so that each object is met at its least depth.
        self._pending = collections.deque((value, path, -1, 0) for path, value in roots)
        for scope, names in code.global_names.values():
            self._watch(scope, [name for name in sorted(names) if name in scope], "{1}", "", -1, 0)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _watch(self, container: Any, keys: Iterable[Any], form: str, path: str, parent: int, depth: int) -> None:
        for key in keys:
            slot = Slot(container, key, container[key], form.format(path, key), parent)
            self._pending.append((slot.value, slot.path, len(self.slots), depth + 1))
            self.slots.append(slot)

    def _visit(self, value: Any, path: str, parent: int, depth: int) -> None:
        if isinstance(value, _OPAQUE) or value is MISSING or depth > DEPTH or id(value) in self._seen:
            return
        if isinstance(value, Variable) and not isinstance(value, Parameter):
            self.variables[id(value)] = flatten(value, [])
            self._visit_variable(value, path, parent)  # Not marked as seen: the step may replace this path to it alone.
            return
        if isinstance(value, tuple):
            self._pending.extend((item, f"{path}[{i}]", parent, depth + 1) for i, item in enumerate(value[:WIDTH]))
            return
        self._seen[id(value)] = value
        if isinstance(value, Parameter):
            self._visit_variable(value, path, parent)
            self._watch(Attributes(value), ("update_rule",), "{}.{}", path, parent, 0)
        elif isinstance(value, (set, bytearray, *_GENERATORS)) or is_array(value):
            if not is_array(value) or (not on_gpu(value) and value.nbytes <= SMALL_HOST_BYTES):
                self.contents.append(Slot(value, None, contents_of(value), path, parent))
        elif isinstance(value, (dict, list, collections.deque)):
            self.lengths.append(Slot(value, None, len(value), path, parent))
            keys = value if isinstance(value, dict) else range(len(value))
            self._watch(value, keys if len(value) <= WIDTH else (), "{}[{!r}]", path, parent, depth)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, path, parent, depth)
        elif isinstance(value, types.MethodType):
            self._pending.extend((part, path, parent, depth) for part in (value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            self._pending.extend((part, path, parent, depth) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, Iterator):
            self.iterator = path
        else:
            self._visit_object(value, path, parent, 0 if isinstance(value, (Link, Optimizer)) else depth)

    def _visit_variable(self, variable: Variable, path: str, parent: int) -> None:
        self._watch(vars(variable), ("_data",), "{}.array", path, parent, DEPTH)
        self._watch(variable._data, (0,), "{}.array", path, parent, 0)
        self._watch(Attributes(variable), ("_grad_var",), "{}.grad", path, parent, DEPTH)

    def _visit_function(self, function: types.FunctionType, path: str, parent: int, depth: int) -> None:
        code = function.__code__
        # A decorator's wrapper may be a library's, and still lead to the user's function.
        if code in self._code.functions or is_library(function.__globals__.get("__name__")):
            for name, cell in zip(code.co_freevars, function.__closure__ or ()):
                self._watch(Attributes(cell), ("cell_contents",), "{}", name, parent, depth)
        if code in self._code.functions:
            self._watch(Attributes(function), ("__defaults__", "__kwdefaults__"), "{}.{}", path, parent, depth)
            self._watch(vars(function), self._named(vars(function)), "{}.{}", path, parent, depth)

    def _named(self, attributes: Iterable[str]) -> list[str]:
        """Those of `attributes` that the step's code may read. A counter that it never names is no reason to stop."""
        code = self._code
        return [name for name in attributes if name in code.attribute_names or code.reads_any_attribute]

    def _visit_object(self, value: Any, path: str, parent: int, depth: int) -> None:
        if isinstance(value, (type, types.ModuleType)):
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                names = [*self._named(vars(value)), *[name for name in ("__call__", "forward") if name in vars(value)]]
                self._watch(
                    vars(value),
                    [name for name in names if name == "__call__" or name[:2] != "__"],
                    "{}.{}",
                    path,
                    parent,
                    depth,
                )
                self._pending.extend((base, path, parent, depth) for base in getattr(value, "__bases__", ()))
            return
        kind = type(value)
        self._pending.append((kind, kind.__name__, parent, depth))
        if hasattr(kind, "_compiled_function"):
            self._pending.append((value._compiled_function, path, parent, depth))
            return
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        self._watch(Attributes(value), [n for n in self._named(slots) if n[:2] != "__"], "{}.{}", path, parent, depth)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict:
            self.lengths.append(Slot(attributes, None, len(attributes), path, parent))
            self._watch(attributes, self._guarded_names(value, attributes), "{}.{}", path, parent, depth)

    def _guarded_names(self, value: Any, attributes: dict[str, Any]) -> list[str]:
        named = self._code.attribute_names
        # A replay reads hyperparameters anew and advances `t` itself, so they matter only if the step names them.
        if isinstance(value, Hyperparameter):
            return [name for name in attributes if name == "_parent" or name in named]
        if isinstance(value, (Optimizer, UpdateRule)):
            return [name for name in attributes if name not in ("t", "epoch", "_prepared_for") or name in named]
        # dynchain's code is not traced, so it may read anything of its own objects, the training loop's aside.
        packages = [base.__module__.split(".")[:2] for base in type(value).__mro__]
        is_ours = any(
            parts[0] == "dynchain" and parts[-1] not in ("training", "dataset", "datasets") for parts in packages
        )
        return list(attributes) if is_ours else self._named(attributes)


def contents_of(value: Any) -> Any:
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, numpy.random.Generator):
        return pickle.dumps(value.bit_generator.state)
    if isinstance(value, numpy.random.RandomState):
        return pickle.dumps(value.get_state())
    return (
        value.getstate()
        if isinstance(value, random.Random)
        else bytes(value if type(value) is bytearray else value.tobytes())
    )
