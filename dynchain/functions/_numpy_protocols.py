"""How NumPy's and CuPy's functions reach dynchain's when they are given Variables.

A function that dynchain has records the graph. Any other runs on the arrays, unless that would lose a gradient.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy

from dynchain._imports import after_import
from dynchain.backends.devices import is_array
from dynchain.core import conversions
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable
from dynchain.functions._numpy_functions import FUNCTIONS, REDUCTIONS, SCANS, UFUNCS, WITHOUT_GRADIENT, Function
from dynchain.functions.array._views import cast
from dynchain.utils._dtypes import is_floating

_OPERATORS = {"add", "subtract", "multiply", "divide", "true_divide", "floor_divide", "remainder", "power", "matmul"}
_BINARY_OP = dis.opmap["BINARY_OP"]
_OPERANDS = {
    **dict.fromkeys(("append", "dot", "inner", "linalg.solve", "outer", "tensordot"), (0, 1)),
    "average": (0, 2),
    "clip": (0, 1, 2),
    "where": (0, 1, 2),
}
"""Where a function may be given a list of numbers in place of an array."""
_FILL = {"copyto", "full_like", "place", "put", "put_along_axis", "putmask"}
"""These put their later arguments' values into their first, or into an array like it."""
_signature = functools.cache(inspect.signature)


def _variables_in(values: Any) -> list[Variable]:
    found = []
    for value in values:
        if isinstance(value, Variable):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _variables_in(value)
    return found


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Variable):
        return value.array
    return type(value)(map(_unwrapped, value)) if type(value) in (list, tuple) else value


def _has_fractions(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_fractions, result))
    if is_array(result) or isinstance(result, numpy.generic):
        return is_floating(result.dtype) or result.dtype.kind == "c"
    return isinstance(result, float | complex)


def _on_arrays(name: str, original: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`original` of the arrays. That is an error if its result could have had a gradient."""
    sources, out = (args[1:], args[:1]) if name in _FILL else (args, kwargs.get("out"))
    is_watched = (name in _FILL or name not in conversions.WITHOUT_GRADIENT) and any(
        variable._passes_gradients() for variable in _variables_in([sources, *kwargs.values()])
    )
    if not (is_watched and _has_fractions(_unwrapped(out))):
        result = original(*_unwrapped(tuple(args)), **{key: _unwrapped(value) for key, value in kwargs.items()})
        if not (is_watched and _has_fractions(result)):
            return result
    options = f" with {', '.join(kwargs)}" if kwargs and (name in FUNCTIONS or name in UFUNCS) else ""
    raise TypeError(
        f"{name}{options} has no gradient in dynchain, so its result would leave the graph. "
        "Write it with dynchain.functions, or pass variable.array if no gradient is wanted"
    )


def _beside(variable: Variable, value: Any) -> Any:
    """An operand in the form that dynchain's functions take."""
    if type(value) is numpy.ndarray and not value.ndim:
        return value[()]  # It may have been a NumPy number, which goes with a GPU's Variable too.
    if type(value) in (list, tuple) and not _variables_in(value):
        return variable.device.send(numpy.asarray(value))
    return value


def _fits(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call_function(name: str, original: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if value is not None or key != "out"}
    if not args and "a" in kwargs:  # The first argument of Variable's methods has another name.
        args = (kwargs.pop("a"),)
    variables = _variables_in([args, *kwargs.values()])
    if state.interceptor and name in WITHOUT_GRADIENT:
        return WITHOUT_GRADIENT[name](*args, **kwargs)
    function = FUNCTIONS.get(name)
    is_mask_alone = name == "where" and not _variables_in(args[1:]) and not state.interceptor
    if function is None or "out" in kwargs or is_mask_alone or not _fits(function, args, kwargs):
        return _on_arrays(name, original, args, kwargs)
    if not (state.interceptor or any(is_floating(variable.dtype) for variable in variables)):
        return _on_arrays(name, original, args, kwargs)
    if name in _OPERANDS:
        args = [_beside(variables[0], x) if i in _OPERANDS[name] else x for i, x in enumerate(args)]
        kwargs |= {key: _beside(variables[0], kwargs[key]) for key in kwargs.keys() & {"weights", "values"}}
    return function(*args, **kwargs)


def _call_ufunc(name: str, original: Function, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = UFUNCS.get(name) or (WITHOUT_GRADIENT.get(name) if state.interceptor else None)
    if function is None or kwargs.keys() - {"dtype"}:
        return _on_arrays(name, original, inputs, kwargs)
    variable = inputs[0] if isinstance(inputs[0], Variable) else inputs[-1]
    if (
        name not in _OPERATORS
        and not state.interceptor
        and not any(is_floating(x.dtype) for x in _variables_in(inputs))
    ):
        return _on_arrays(name, original, inputs, kwargs)
    inputs = [x if type(x) is Variable else _beside(variable, x) for x in inputs]
    if kwargs.get("dtype") is not None:
        inputs = [cast(x, kwargs["dtype"]) if isinstance(x, Variable) else x for x in inputs]
    return function(*inputs)


def _is_in_place_operator(name: str, inputs: Sequence[Any], out: Any) -> bool:
    """Whether this is `array += variable`, which binds the name to a new Variable. Only the caller's code can tell."""
    caller = sys._getframe(2)
    return name in _OPERATORS and out is inputs[0] and caller.f_code.co_code[caller.f_lasti] == _BINARY_OP


def _array_ufunc(self: Variable, ufunc: numpy.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__
    if (
        name in _OPERATORS
        and not kwargs
        and method == "__call__"
        and type(inputs[0]) is numpy.ndarray
        and inputs[0].ndim
    ):
        return UFUNCS[name](*inputs)  # `array + variable`, which is common enough for a short way.
    if method == "__call__":
        if kwargs and _is_in_place_operator(name, inputs, kwargs.get("out", (None,))[0]):
            kwargs = {}
        return _call_ufunc(name, ufunc, inputs, kwargs)
    if method == "reduce" and name in REDUCTIONS and "out" not in kwargs and _fits(REDUCTIONS[name], inputs, kwargs):
        return REDUCTIONS[name](*inputs, **{"axis": 0, **kwargs})
    if method == "accumulate" and name in SCANS and kwargs.keys() <= {"axis"}:
        return SCANS[name](*inputs, kwargs.get("axis", 0))
    if method == "outer" and name in UFUNCS and not kwargs:
        a, b = (_beside(self, x) for x in inputs)
        return UFUNCS[name](a[(..., *[None] * numpy.ndim(b))] if numpy.ndim(a) else a, b)
    if method == "at":  # It writes to its first input, and returns nothing.
        return _on_arrays(f"{name}.at", lambda *xs, out: ufunc.at(*xs), inputs, {"out": inputs[0]})
    return _on_arrays(f"{name}.{method}", getattr(ufunc, method), inputs, kwargs)


class _ForNumpyAlone:
    """NumPy asks the class for `__array_ufunc__`. CuPy's operators ask the object, and on None leave the work to it."""

    def __get__(self, variable: Variable | None, kind: type) -> Any:
        return _array_ufunc if variable is None else None


def _array_function(self: Variable, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = f"{func.__module__}.{func.__name__}".removeprefix("numpy.")
    return _call_function(name, func, args, kwargs)


def _cupy_kernel(self: Variable, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """What CuPy calls in place of a ufunc or an ElementwiseKernel."""
    name, inputs = kernel.name.removeprefix("cupy_").removeprefix("cupyx_scipy_special_"), args[: kernel.nin]
    if len(args) > kernel.nin:
        if _is_in_place_operator(name, inputs, args[-1]):
            return _call_ufunc(name, kernel, inputs, {})
        outputs = args[kernel.nin :]
        return _on_arrays(
            name, lambda *xs, out, **options: kernel(*xs, *out, **options), inputs, kwargs | {"out": outputs}
        )
    return _call_ufunc(name, kernel, inputs, kwargs)


def _taking_variables(name: str, original: Function) -> Function:
    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        for x in args:
            if isinstance(x, Variable) or (type(x) in (list, tuple) and any(isinstance(y, Variable) for y in x)):
                return _call_function(name, original, args, kwargs)
        return original(*args, **kwargs)

    return function


def _extend_cupy(cupy: ModuleType) -> None:
    """CuPy's functions, unlike its ufuncs, have no protocol for other types. Those that dynchain has get a wrapper."""
    for name in (*FUNCTIONS, "argmax", "argmin", "any", "all"):
        module: Any = cupy.linalg if name.startswith("linalg.") else cupy
        original = getattr(module, attribute := name.removeprefix("linalg."), None)
        if original is not None and not isinstance(original, cupy.ufunc):
            setattr(module, attribute, _taking_variables(name, original))


def install() -> None:
    members: dict[str, Callable[..., Any] | _ForNumpyAlone | conversions.NoMask] = {
        "__array_ufunc__": _ForNumpyAlone(),
        "__array_function__": _array_function,
        "__cupy_override_elementwise_kernel__": _cupy_kernel,
        "_mask": conversions.NoMask(),
        "dot": FUNCTIONS["dot"],
    }
    for name, member in members.items():
        setattr(Variable, name, member)
    # Libraries such as Matplotlib read their arguments through those that are left out.
    names = [name.removeprefix("linalg.") for name in (*FUNCTIONS, *UFUNCS)]
    conversions.differentiable.update(name for name in names if not name.startswith(("atleast_", "broadcast_", "copy")))
    after_import("cupy".__eq__, _extend_cupy)
