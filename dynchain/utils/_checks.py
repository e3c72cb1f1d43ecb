"""Argument checks for built-in operations. Each error names the operation and the offending value."""

import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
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


_LARGEST_FLOAT16 = 65504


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


def _named_values(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """An argument, and its items as deep as those of a recurrent stack's weights."""
    yield name, value
    if depth and isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _named_values(f"{name}[{i}]", item, depth - 1)


def not_an_array(value: Any, subject: str = "an input") -> Exception:
    """The error for a list, a number or None in place of an array, which names the user's call and its argument.

    Raise it from `except AttributeError` around the first look at an input: a `try` takes no time, unlike a check.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dynchain."):
        call, function = inspect.getargvalues(frame), frame.f_code.co_name
        is_a_wrapper = frame.f_globals is globals() or frame.f_globals["__name__"].startswith("dynchain.compiler.")
        if function.isidentifier() and not function.startswith("_") and not is_a_wrapper:
            names = filter(None, (*call.args, call.varargs))
            named = (each for name in names for each in _named_values(name, call.locals.get(name)))
            subject = next((f"{function}: {name}" for name, given in named if given is value), subject)
        frame = frame.f_back
    if hasattr(value, "is_initialized"):
        return ValueError(f"{subject} has no array; is a parameter uninitialised?")
    got = "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"
    return TypeError(f"{subject} must be a Variable, or a NumPy or CuPy array, got {got}")


def checked(x: Array) -> Array:
    """`x`, which must be an array or a Variable that has one."""
    try:
        x.dtype  # noqa: B018
    except AttributeError:
        raise not_an_array(x) from None
    return x


def _is_described(x: Any) -> bool:
    return hasattr(x, "dtype") and hasattr(x, "shape")


def _first_without_an_array(arrays: dict[str, Any]) -> Exception:
    return not_an_array(next(x for x in arrays.values() if not (x is None or _is_described(x))))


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
    try:
        for name, array in arrays.items():
            if array is not None and not is_floating(array.dtype):
                raise invalid(operation, f"{name} of a floating-point dtype", **{name: array})
    except AttributeError:
        raise _first_without_an_array(arrays) from None


def require_integer(operation: str, **arrays: Array) -> None:
    try:
        for name, array in arrays.items():
            if array is not None and array.dtype.kind != "i":
                raise invalid(operation, f"{name} of a signed integer dtype", **{name: array})
    except AttributeError:
        raise _first_without_an_array(arrays) from None


def require_ndim(operation: str, ndim: int, **arrays: Array) -> None:
    try:
        for name, array in arrays.items():
            if array is not None and array.ndim != ndim:
                raise invalid(operation, f"{name} of {ndim} {'axis' if ndim == 1 else 'axes'}", **{name: array})
    except AttributeError:
        raise _first_without_an_array(arrays) from None


def autocast_joins(dtypes: Set[Any]) -> bool:
    """Whether these are the two dtypes that `autocast` lets an operation mix."""
    return config.autocast is not None and dtypes == {config.autocast, float32}


def require_same_dtype(operation: str, **arrays: Array) -> None:
    try:
        dtypes = {array.dtype for array in arrays.values() if array is not None}
    except AttributeError:
        raise _first_without_an_array(arrays) from None
    if len(dtypes) > 1 and not autocast_joins(dtypes):
        raise invalid(operation, f"{' and '.join(arrays)} of one dtype", **arrays)


def require_same_shape(operation: str, **arrays: Array) -> None:
    try:
        shapes = {array.shape for array in arrays.values() if array is not None}
    except AttributeError:
        raise _first_without_an_array(arrays) from None
    if len(shapes) > 1:
        raise invalid(operation, f"{' and '.join(arrays)} of one shape", **arrays)


def as_real(number: Any, rounded_to: numpy.dtype | None = None) -> float:
    """`float(number)`, for a setting of a formula. One that a compiled step takes for data stays so."""
    if hasattr(number, "stands_for_a_number"):
        return number if number.__class__ is float and rounded_to is None else number._mapped(as_real, rounded_to)
    if rounded_to is None:
        return float(number)
    if type(number) is float and abs(number) <= _LARGEST_FLOAT16:  # `errstate` takes as long as a launch.
        return float(rounded_to.type(number))
    with numpy.errstate(over="ignore"):
        return float(rounded_to.type(number))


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


def axis_of(operation: str, axis: Any, x: Array) -> int:
    """`normalize_axis` for an input that nothing has looked at yet."""
    try:
        ndim = x.ndim
    except AttributeError:
        raise not_an_array(x) from None
    return axis % ndim if type(axis) is int and -ndim <= axis < ndim else normalize_axis(operation, axis, ndim)


def axes_of(operation: str, axis: int | Sequence[int] | None, x: Array) -> tuple[int, ...]:
    """`normalize_axes` for an input that nothing has looked at yet."""
    try:
        ndim = x.ndim
    except AttributeError:
        raise not_an_array(x) from None
    if axis is None:
        return tuple(range(ndim))
    return (normalize_axis(operation, axis, ndim),) if type(axis) is int else normalize_axes(operation, axis, ndim)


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
