"""Argument checks for built-in operations. Each error names the operation and the offending value."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy

from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape, float32, is_floating

_Function = TypeVar("_Function", bound=Callable[..., Any])


class InvalidType(Exception):
    """An input has the wrong shape or dtype."""

    def __init__(self, expect: str, actual: str, msg_prefix: str = "") -> None:
        super().__init__(expect, actual, msg_prefix)
        self.expect, self.actual, self.msg_prefix = expect, actual, msg_prefix

    def __str__(self) -> str:
        lead = f"{self.msg_prefix}\n" if self.msg_prefix else ""
        return f"{lead}Expect: {self.expect}\nActual: {self.actual}"


class Described(NamedTuple):
    """Stands for an array in checks whose outcome is cached."""

    shape: Shape
    dtype: numpy.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _describe(value: Any) -> str:
    return f"{value.dtype} {value.shape}" if hasattr(value, "shape") and hasattr(value, "dtype") else repr(value)


def invalid(operation: str, expected: str, **got: Any) -> InvalidType:
    """The error to raise when arrays or Variables do not fit: `raise invalid("linear", "W of 2 axes", W=W)`."""
    actual = ", ".join(f"{name} is {_describe(value)}" for name, value in got.items())
    return InvalidType(expected, actual, f"Invalid input to {operation}")


def delegating(function: _Function) -> _Function:
    """Decorator for a function that leaves checks to others. Their `InvalidType` then names it too."""

    @functools.wraps(function)
    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except InvalidType as error:
            if not error.msg_prefix.endswith(f" {function.__name__}"):
                error.msg_prefix += f", in {function.__name__}"
            raise

    return named  # type: ignore[return-value]


def require_floating(operation: str, **arrays: Array) -> None:
    """Like the other checks here, this takes arrays or Variables, and passes over None."""
    for name, array in arrays.items():
        if array is not None and not is_floating(array.dtype):
            raise invalid(operation, f"{name} of a floating-point dtype", **{name: array})


def require_integer(operation: str, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array is not None and array.dtype.kind != "i":
            raise invalid(operation, f"{name} of a signed integer dtype", **{name: array})


def require_ndim(operation: str, ndim: int, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array is not None and array.ndim != ndim:
            raise invalid(operation, f"{name} of {ndim} {'axis' if ndim == 1 else 'axes'}", **{name: array})


def autocast_joins(dtypes: Set[Any]) -> bool:
    """Whether these are the two dtypes that `autocast` lets an operation mix."""
    return config.autocast is not None and dtypes == {config.autocast, float32}


def require_same_dtype(operation: str, **arrays: Array) -> None:
    dtypes = {array.dtype for array in arrays.values() if array is not None}
    if len(dtypes) > 1 and not autocast_joins(dtypes):
        raise invalid(operation, f"{' and '.join(arrays)} of one dtype", **arrays)


def require_same_shape(operation: str, **arrays: Array) -> None:
    if len({array.shape for array in arrays.values() if array is not None}) > 1:
        raise invalid(operation, f"{' and '.join(arrays)} of one shape", **arrays)


def as_integer(operation: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} must be an integer, got {value!r}") from None


def as_integers(operation: str, name: str, values: Collection[Any]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        return tuple([as_integer(operation, name, value) for value in values])


def normalize_axis(operation: str, axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    if type(axis) is not int:
        axis = as_integer(operation, "axis", axis)
    if not -ndim <= axis < ndim:
        raise invalid(operation, f"an axis of an array with {ndim} axes", axis=axis)
    return axis % ndim


def normalize_axes(operation: str, axis: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """One axis, several, or None for all, as a sorted tuple counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    axes = sorted(normalize_axis(operation, a, ndim) for a in (axis if isinstance(axis, Iterable) else (axis,)))
    if len(set(axes)) != len(axes):
        raise ValueError(f"{operation}: axis names one axis twice: {axis!r}")
    return tuple(axes)


def require_choice(operation: str, name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{operation}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
