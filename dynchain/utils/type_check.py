"""Shape and dtype checks for the `check_type_forward` of users' functions.

A check first runs in light mode, on the arrays themselves, where `x.ndim == 2` is a plain bool. Only when that fails
does it run again on expressions, which can say what was expected and what was found.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from dynchain.utils._checks import InvalidType
from dynchain.utils._dtypes import Array, Shape
from dynchain.utils._expression import Comparison, Constant, Expr, Variable, evaluate, show

__all__ = [
    "Constant", "Expr", "InvalidType", "LightTypeInfoTuple", "TypeInfo", "TypeInfoTuple", "Variable", "argname",
    "check_node", "eval", "expect", "expect_broadcast_shapes", "get_function_check_context", "get_light_types",
    "get_types", "in_light_mode", "light_mode", "make_variable", "prod", "same_types",
]  # fmt: skip


class _LightMode(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


light_mode = _LightMode()
"""Context manager under which `make_variable` and `prod` give plain values."""


def in_light_mode() -> bool:
    """Whether this thread is checking plain values."""
    return light_mode.depth > 0


class TypeInfo:
    """The `shape`, `dtype`, `ndim` and `size` of an array."""

    def __init__(self, shape: Shape, dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TypeInfoTuple(tuple):
    """One expression for the `TypeInfo` of each input."""

    name = "in_types"

    def size(self) -> Variable:
        """The number of inputs, as an expression."""
        return Variable(len(self), f"{self.name}.size")


class LightTypeInfoTuple(tuple):
    """The inputs themselves, standing in for a `TypeInfoTuple` in light mode."""

    def size(self) -> int:
        """The number of inputs."""
        return len(self)


def get_types(data: Sequence[Array], name: str, accept_none: bool, *, shapes: Any = None) -> TypeInfoTuple:
    """Expressions `name[0]`, `name[1]`, ... for arrays. With `accept_none`, a None has shape () and dtype None."""
    infos = []
    for index, array in enumerate(data):
        if array is None and not accept_none:
            raise InvalidType(f"{name}[{index}] is an array", f"{name}[{index}] is None")
        shape = None if shapes is None else shapes[index]
        info = TypeInfo((), None) if array is None else TypeInfo(array.shape if shape is None else shape, array.dtype)
        infos.append(Variable(info, f"{name}[{index}]"))
    types = TypeInfoTuple(infos)
    types.name = name
    return types


def get_light_types(data: Sequence[Array], *, shapes: Any = None) -> LightTypeInfoTuple:
    """The light-mode counterpart of `get_types`."""
    return LightTypeInfoTuple(data if shapes is None else map(evaluate, get_types(data, "", True, shapes=shapes)))


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except InvalidType as error:
        prefix = f"Invalid operation is performed in: {label} (Forward)\n{error.msg_prefix}"
        raise InvalidType(error.expect, error.actual, prefix.rstrip()) from None


def get_function_check_context(f: Any) -> contextlib.AbstractContextManager[None]:
    """Context manager that adds the label of the function `f` to an InvalidType."""
    return _naming(f.label)


def check_node(label: str, check: Callable[[Any], None], arrays: tuple) -> None:
    """Run a node's `check(in_types)` on its input arrays. An InvalidType names `label`."""
    light_mode.depth += 1
    try:
        return check(LightTypeInfoTuple(arrays))
    except Exception:  # Light mode reads `shape[1]` before `ndim == 2` is tested, so any error may be a wrong type.
        pass
    finally:
        light_mode.depth -= 1
    with _naming(label):
        check(get_types(arrays, "in_types", True))


def expect(*bool_exprs: Any) -> None:
    """Raise InvalidType for the first of the conditions that is false."""
    for condition in bool_exprs:
        if condition is True:
            continue
        if isinstance(condition, Comparison):
            condition.expect()
        elif not evaluate(condition):
            raise InvalidType(str(condition) if isinstance(condition, Expr) else "a true condition", "it is false")


def eval(exp: Any) -> Any:
    """The value of an expression, for use in `if` and `range`. A plain value is returned as it is."""
    return evaluate(exp)


def make_variable(value: Any, name: str) -> Any:
    """`value` as an expression that messages call `name`; in light mode, `value` itself."""
    return value if light_mode.depth else Variable(value, name)


def argname(in_types: Any, names: Sequence[str]) -> None:
    """Expect one input for each of `names`, and call the inputs so in messages."""
    if len(in_types) != len(names):
        raise InvalidType(f"{len(names)} argument(s)", f"{len(in_types)} argument(s)", "Invalid number of arguments")
    for in_type, name in zip(in_types, names):
        if isinstance(in_type, Variable):
            in_type.name = name


_argname = argname


def prod(xs: Any) -> Any:
    """The product of a shape or another sequence."""
    return make_variable(math.prod, "prod")(xs)


def expect_broadcast_shapes(*shape_types: Any) -> None:
    """Raise InvalidType unless the shapes can be broadcast together."""
    shapes = evaluate(shape_types)
    try:
        numpy.broadcast_shapes(*shapes)
    except ValueError:
        names = ", ".join(map(show, shape_types))
        raise InvalidType(f"shapes that broadcast together: {names}", ", ".join(map(show, shapes))) from None


def same_types(*arrays: Array) -> bool:
    """Whether the arrays are all NumPy's or all CuPy's."""
    on_host = all(isinstance(array, numpy.ndarray | numpy.generic) for array in arrays)
    return on_host or all(hasattr(type(array), "__cuda_array_interface__") for array in arrays)
