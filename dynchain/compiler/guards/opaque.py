"""How to account for objects whose contents no attribute shows: containers, buffers, caches, and others made in C."""

import array
import collections
import functools
import gc
import numbers
import operator
import re
import struct
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from dynchain.compiler.guards import identities, purity, slots
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import Attributes, Fact, Items, fact
from dynchain.compiler.guards.trace import FILLS
from dynchain.compiler.guards.walk import CONTAINERS, Walk
from dynchain.compiler.trees import PLAIN, PLAIN_TYPES
from dynchain.core.function_node import FunctionNode
from dynchain.core.variable_node import VariableNode

_MANY = 64

_BUFFERS = (numpy.ndarray, bytearray, array.array, memoryview)
_HOLDERS_IN_C = ("void", "record", "broadcast")
_NO_DATA = (type(None), type, types.FunctionType, FunctionNode, VariableNode)
"""What libraries refer to weakly for their own ends."""
_CACHE = type(functools.lru_cache(len))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    **dict.fromkeys((types.MethodDescriptorType, types.WrapperDescriptorType), ()),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
"""Classes written in C that hold nothing but these."""
_STATELESS = (
    *(
        object,
        types.SimpleNamespace,
        threading.local,
        tuple,
        frozenset,
        re.Pattern,
        struct.Struct,
        types.CodeType,
    ),
    *(
        types.GenericAlias,
        types.UnionType,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        type(NotImplemented),
    ),
    *(type(vars(collections.namedtuple("Pair", "first"))["first"]), collections.defaultdict, *CONTAINERS, *_PARTS),
)
SEALED = (
    *(
        "dynchain.backends.",
        "dynchain.utils.",
        "dynchain.initializers.",
        "dynchain.compiler.",
        "dynchain.configuration",
    ),
    *("dynchain.core.variable_node", "dynchain.optimizers._history", "dynchain.distributed._nccl"),
    *("typing", "pytest", "_pytest"),
)
"""Instances of these modules' classes hold nothing that a step could change, or that anybody changes for it.
`visit` has two exceptions."""


def visit(walk: Walk, value: Any, path: str, parent: int) -> bool:
    """Account for what its bases in C hold. True if that is all there is to it."""
    kind: Any = type(value)
    module = purity.module_of(kind) or ""
    if module.startswith(SEALED):
        if module.startswith("dynchain.compiler.compiled"):
            walk.pending.append((value._function, path, parent))
            walk.watch_named(value, path, parent)
        elif module.startswith("dynchain.initializers.") and FILLS not in walk.words.habits:
            walk.watch_named(value, path, parent)
        elif module.startswith("dynchain.initializers."):  # One that draws stops a replay when it is called.
            walk.watch(vars(value), [name for name in vars(value) if name != "rng"], "{}.{}", path, parent)
            walk.count_entries(vars(value), path, parent)
        return True
    if module.startswith("mpi4py") and _is_private_to_a_library(walk, parent):
        return True
    if kind is types.BuiltinFunctionType or kind.__name__ == "cython_function_or_method":
        owner = getattr(value, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType):
            walk.words.taken.add(value.__name__)
            walk.pending.append((owner, path, parent))
            walk.visit_items([owner] if type(owner) is str else [], path, parent)
        elif not purity.is_pure(value.__module__, value.__name__):
            walk.refuse(value.__module__, path)
        return True
    if isinstance(value, Iterator):
        raise NotReplayable(f"it reaches the iterator {path}; pass batches as arguments")
    if kind is functools.cached_property:  # Its lock is no concern of the step's.
        walk.pending.append((value.func, path, parent))
    elif kind is _CACHE:
        _visit_cache(walk, value, path, parent)
    elif issubclass(kind, weakref.ref):
        if not isinstance(value(), _NO_DATA):
            raise NotReplayable(f"it reaches the weak reference {path}, whose object a recording would keep alive")
        walk.facts.append(fact(lambda reference: id(reference()), value, path, parent))
        walk.pending.append((value(), path, parent))
    elif kind is operator.itemgetter:
        walk.visit_items(gc.get_referents(value), path, parent)
    elif kind is types.CellType:
        walk.watch(Attributes(value), ("cell_contents",), "{}", path, parent)
    elif kind is types.MappingProxyType:
        walk.pending.append((gc.get_referents(value)[0], path, parent))
    elif issubclass(kind, _BUFFERS):
        _visit_buffer(walk, value, path, parent)
        return not purity.is_written_in_python(kind)
    elif module.startswith(("numpy", "cupy", "ml_dtypes")):
        if not purity.is_pure(module, kind.__name__) or kind.__name__ in _HOLDERS_IN_C:
            walk.refuse(module, path)
        if (name := getattr(value, "__name__", None)) and not purity.is_pure(module, name):
            walk.refuse(module, path)
        # A polynomial or a sparse matrix has attributes as any object does. CuPy's other classes are kernels.
        return not (module.startswith(("numpy", "cupyx.scipy")) and purity.is_written_in_python(kind))
    else:
        _visit_bases(walk, value, path, parent)
        return False
    return True


def _visit_bases(walk: Walk, value: Any, path: str, parent: int) -> None:
    kind: Any = type(value)
    for base in kind.__mro__:
        module, is_known = purity.module_of(base), base in _STATELESS or issubclass(base, PLAIN)
        if not (is_known or purity.is_written_in_python(base) or module == "typing"):
            walk.refuse(module, f"{path} (a {module}.{base.__name__})")
        walk.pending += [(getattr(value, part, None), path, parent) for part in _PARTS.get(base, ())]
    if issubclass(kind, collections.defaultdict):
        walk.watch(Attributes(value), ["default_factory"], "{}.{}", path, parent)
    if issubclass(kind, (types.MethodDescriptorType, types.WrapperDescriptorType)):
        walk.pending.append((value.__objclass__, path, parent))
    elif issubclass(kind, (tuple, frozenset)):
        walk.visit_items((tuple if issubclass(kind, tuple) else frozenset).__iter__(value), path, parent)
    elif base := next((base for base in CONTAINERS if issubclass(kind, base)), None):
        _visit_container(walk, value, base, path, parent)


def _is_private_to_a_library(walk: Walk, parent: int) -> bool:
    return parent >= 0 and "_pickling" in (container := walk.slots[parent].container) and type(container) is dict


def _visit_cache(walk: Walk, function: Any, path: str, parent: int) -> None:
    if purity.is_trusted(getattr(function, "__module__", None)):
        return
    walk.watch_named(function, path, parent)
    held = slots.cache_entries(function)
    pairs = {(id(key), id(result)) for key, result in held}

    def has_them_all(cache: Any) -> bool:
        return pairs.issubset([(id(key), id(result)) for key, result in slots.cache_entries(cache)])

    walk.facts.append(fact(has_them_all, function, f"the cache of {path}", parent))
    walk.seen[id(held)] = held
    walk.pending.append((function.__wrapped__, path, parent))
    walk.visit_items([result for _, result in held], f"the cache of {path}", parent)
    if code := getattr(function.__wrapped__, "__code__", None):
        walk.once_only.add(id(code))


def _visit_buffer(walk: Walk, buffer: Any, path: str, parent: int) -> None:
    is_numpys = isinstance(buffer, numpy.ndarray | memoryview)  # A view's cells may be of any format and shape.
    view: Any = numpy.asarray(buffer) if is_numpys else memoryview(buffer)
    walk.add_host_bytes(view.nbytes, path)
    if is_numpys and view.dtype.hasobject:
        walk.refuse(None, f"{path} (an array of objects)")
    saved = view.copy() if is_numpys else buffer[:]
    restore = functools.partial((view if is_numpys else buffer).__setitem__, ... if is_numpys else slice(None), saved)
    walk.add_contents(fact(slots.buffer_contents, buffer, path, parent, restore))


def _visit_container(walk: Walk, value: Any, base: Any, path: str, parent: int) -> None:
    is_exact, is_mapping = type(value) is base, issubclass(base, dict)
    saved = list(base.items(value) if is_mapping else base.__iter__(value))
    restore = functools.partial(slots.refill, value, base, saved)
    entries = [x for pair in saved for x in pair] if is_mapping else saved
    is_plain = len(saved) > _MANY and type(value) in (list, dict) and PLAIN_TYPES.issuperset(map(type, entries))
    if walk.words.identifies_values:
        is_plain = False
        if is_mapping or base is set:
            walk.facts.append(identities.pinned(functools.partial(base.__iter__, value), path, parent, restore))
    if is_plain and (contents := slots.plain_contents(value)) is not None:
        walk.add_host_bytes(len(contents), path)
        walk.add_contents(Fact(slots.plain_contents, value, contents, path, parent, restore))
        walk.integers.update([x for x in entries if type(x) is int])
        return
    measure: Callable[[Any], Any] = tuple if is_mapping or base is set else len
    if measure is tuple and any(isinstance(x, numbers.Number) for x in base.__iter__(value)):
        measure = _with_types
    if not is_exact:
        measure = functools.partial(_measured_as, measure, base)
    walk.add_contents(fact(measure, value, path, parent, restore))
    keys = [key for key, _ in saved] if is_mapping else saved if base is set else range(len(saved))
    walk.visit_items(keys if is_mapping or base is set else (), f"the members of {path}", parent)
    if base is not set:
        walk.watch(value if is_exact else Items(value, base), keys, "{}[{!r}]", path, parent)


def _with_types(keys: Any) -> tuple[Any, ...]:
    """1, 1.0 and True are equal."""
    return *keys, *map(type, keys)


def _measured_as(measure: Callable[[Any], Any], base: Any, container: Any) -> Any:
    return measure(list(base.__iter__(container)))
