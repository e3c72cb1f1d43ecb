"""Nested tuples, lists and dicts, taken apart into their GPU arrays and a hashable description of the rest."""

import collections
import enum
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.core.parameter import Parameter
from dynchain.core.variable import Variable
from dynchain.utils._dtypes import Array

_NUMPY_SCALARS = {kind for kind in numpy.sctypeDict.values() if kind not in (numpy.void, numpy.object_)}
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), numpy.generic, numpy.dtype, enum.Enum)
PLAIN_TYPES = frozenset([*PLAIN[:9], *_NUMPY_SCALARS, *[type(numpy.dtype(kind)) for kind in _NUMPY_SCALARS]])
"""Values of exactly these classes never change, and hold nothing."""
NUMBER_TYPES = frozenset([int, float, numpy.float32, numpy.float64, numpy.int32, numpy.int64])
_MAX_GUARDED_ARGUMENT = 1 << 16
OWN_ATTRIBUTES = frozenset(["_data", "_requires_grad", *[name for name in vars(Variable) if name[0] == "_"]])
"""A Variable with any other has been given it by the user, and is an object like any other."""
_ARRAY_MODULES = ("numpy", "cupy", Variable.__module__)
_gpu_array_types: set[type] = set()


class Constant:
    """A leaf that is no GPU array. Plain values compare by value, and other objects by identity."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def fingerprint(value: Any) -> Any:
    """Equal for two values only if no step can tell them apart: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        is_inexact = issubclass(kind, (float, complex, numpy.generic, range))
        return kind, repr(value) if is_inexact and value == value else value  # `in` tells one NaN from another.
    if kind is tuple:
        return kind, *map(fingerprint, value)
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step))
    if kind is types.MethodType:
        return id(value.__self__), id(value.__func__)
    return id(value)


def can_be_guarded(hole: Any) -> bool:
    """A larger NumPy array among the arguments can only be data."""
    return getattr(hole, "nbytes", 0) <= _MAX_GUARDED_ARGUMENT


def contents_of(hole: Any) -> Any:
    """Of a number or a NumPy array among the arguments."""
    return (hole.tobytes(), hole.strides) if type(hole) is numpy.ndarray else fingerprint(hole)


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and fingerprint(a) == fingerprint(b))


class Flags(NamedTuple):
    requires_grad: bool
    has_creator: bool
    has_gradient: bool
    name: str | None


class Tensor(NamedTuple):
    """A GPU array, or with `flags`, a Variable that holds one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: int | None
    flags: Flags | None


class Hole(NamedTuple):
    """A number or a NumPy array among the arguments. Its value may differ between calls that share a recording."""

    kind: type
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    is_fortran: bool = False
    """CuPy keeps that order."""


def array_of(leaf: Any) -> Array:
    return list.__getitem__(leaf._data, 0) if isinstance(leaf, Variable) else leaf


def has_creator(variable: Variable) -> bool:
    """One that was frozen after it was computed still has its graph. One computed from constants has none to keep."""
    creator = None if variable._node is None else variable._node._creator_node
    return creator is not None and (variable._requires_grad or bool(creator._wanted))


def repeats_in(leaves: list[Any]) -> tuple[int, ...]:
    """Where each leaf first occurs; () if all are different objects."""
    identities = list(map(id, leaves))
    return () if len(set(identities)) == len(leaves) else tuple(map(identities.index, identities))


def _is_ordinary(variable: Variable) -> bool:
    return OWN_ATTRIBUTES.issuperset(variable.__dict__) and variable.__dict__.get("_outdated_by") is None


def _parts(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return value
    if kind is dict or kind is collections.OrderedDict:
        return value.values() if PLAIN_TYPES.issuperset(map(type, value)) else None
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make") and not getattr(value, "__dict__", None)
    return value if is_named_tuple and str(kind.__new__.__module__).startswith("namedtuple_") else None


def is_movable(value: Any, on_host: bool = False) -> bool:
    """Whether it is GPU arrays, or with `on_host` any arrays, with nothing but plain values beside them."""
    pending, count = [value], 0
    while pending and count < 1 << 16:
        each = pending.pop()
        array = array_of(each) if type(each) is Variable and _is_ordinary(each) else each
        if is_array(array) and (on_host or on_gpu(array)):
            count += 1
        elif (parts := _parts(each)) is not None and len(pending) < 1 << 16:
            pending += parts
        elif type(each) not in PLAIN_TYPES:
            return False
    return count > 0 and not pending


def flatten(value: Any, leaves: list[Any], holes: list[Any] | None = None, whole: Container[int] = ()) -> Any:
    """The description of `value`. Its GPU arrays and their Variables, Parameters aside, are added to `leaves`.

    Numbers and NumPy's arrays go to `holes`, if that is given. The objects whose ids are in `whole` stay as they are.
    """
    kind = type(value)
    if whole and id(value) in whole:
        return Constant(value)
    if kind in _gpu_array_types:
        leaves.append(value)
        return tuple.__new__(Tensor, (value.shape, value.strides, value.dtype, value.data.device_id, None))
    if kind in PLAIN_TYPES:
        if holes is None or kind not in NUMBER_TYPES:
            return Constant(value)
        holes.append(value)
        return tuple.__new__(Hole, (kind, None, None, False))
    if kind is not Variable and (parts := _parts(value)) is not None:
        keys = tuple(map(Constant, value)) if issubclass(kind, dict) else None
        return (kind, keys, *[flatten(item, leaves, holes, whole) for item in parts])
    array: Any = array_of(value) if kind is Variable and _is_ordinary(value) else value
    is_no_subclass = getattr(kind, "__module__", None) in _ARRAY_MODULES
    if not (type(array) in _gpu_array_types or (is_no_subclass and is_array(array))):
        return Constant(value)
    if not on_gpu(array):
        if holes is None or array is not value or value.dtype.hasobject:
            return Constant(value)
        holes.append(value)
        return Hole(kind, value.shape, value.dtype, value.flags.fnc)
    leaves.append(value)
    flags = None
    if array is not value:
        flags = Flags(value._requires_grad, has_creator(value), value._grad_var is not None, value._name)
    if not isinstance(array, numpy.ndarray):
        _gpu_array_types.add(type(array))
    device = None if isinstance(array, numpy.ndarray) else array.data.device_id
    return tuple.__new__(Tensor, (array.shape, array.strides, array.dtype, device, flags))


def rebuilt(description: Any, leaves: Iterator[Any], holes: Iterator[Any] | None = None) -> Any:
    """What `description` describes, around these leaves."""
    if type(description) is Tensor:
        return next(leaves)
    if type(description) is Hole:
        return next(holes)  # type: ignore[arg-type]
    if type(description) is Constant:
        return description.value
    kind, keys, *parts = description
    items = [rebuilt(part, leaves, holes) for part in parts]
    if keys is not None:
        return kind(zip([key.value for key in keys], items))
    return kind(items) if kind in (tuple, list) else kind._make(items)


def leaves_of(description: Any) -> Iterator[Tensor | Hole | Constant]:
    if type(description) is tuple:
        for part in description[2:]:
            yield from leaves_of(part)
    else:
        yield description


def tensors_in(description: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(description) if type(leaf) is Tensor]


def objects_in(description: Any) -> list[Any]:
    """The leaves that are neither arrays nor plain values, and the classes of named tuples."""
    if type(description) is Constant:
        return [] if type(description.value) in PLAIN_TYPES else [description.value]
    if type(description) is not tuple:
        return []
    own = [description[0]] if hasattr(description[0], "_make") else []
    return own + [value for part in description[2:] for value in objects_in(part)]


def containers_in(value: Any) -> Iterator[Any]:
    """The lists and dicts that `flatten` takes apart."""
    if (parts := _parts(value)) is not None:
        yield from [value] * (not isinstance(value, tuple))
        for part in parts:
            yield from containers_in(part)


def is_parameter(value: Any) -> bool:
    return issubclass(type(value), Parameter)
