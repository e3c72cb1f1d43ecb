"""CuPy's elementwise arithmetic on floats, recorded as formulas so that it fuses. The rest stays foreign work."""

import functools
import math
import sys
import threading
from typing import Any

import numpy

from dynchain.backends.array_ops import COPY
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.formulas import Formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import Buffer, View, view_of
from dynchain.utils._dtypes import Array, is_floating

_ALL_MEMORY = Buffer(0)
_a, _b, _c = map(scalar.operand, "abc")
_OF_ONE = "negative", "absolute", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "floor", "rint"
_OF_TWO = "add", "subtract", "multiply", "power", "maximum", "minimum"
_COMPARISONS = {"less": _a < _b, "less_equal": _a <= _b, "greater": _a > _b, "greater_equal": _a >= _b}
_COMPARISONS |= {"equal": scalar.equal(_a, _b), "not_equal": scalar.not_equal(_a, _b)}
_EXPRESSIONS = {name: getattr(scalar, name)(_a) for name in _OF_ONE} | {"square": _a * _a, "true_divide": _a / _b}
_EXPRESSIONS |= {name: getattr(scalar, name)(_a, _b) for name in _OF_TWO} | {"where": scalar.where(_a, _b, _c)}
_EXPRESSIONS |= {"reciprocal": 1 / _a}
_FORMULAS = {"copy": COPY} | {
    name: Formula(name, tuple([x for x in (_a, _b, _c) if x in scalar.ordered((result,))]), (result,))
    for name, result in (_EXPRESSIONS | _COMPARISONS).items()
}


Site = tuple[str, int, int]
"""The file, line and instruction of a call."""


class Override(threading.local):
    """For `cupy.ndarray.__cupy_override_elementwise_kernel__`, which CuPy looks for before each elementwise kernel.

    CuPy does not pass on an `ElementwiseKernel`'s `size`, `block_size` and `stream`. So `active.work` is told where one
    is called, and the step is recorded again with the hook hidden there.
    """

    _is_inside = False

    def __init__(self, active: Any) -> None:
        self._active = active

    def __get__(self, array: Any, owner: Any = None) -> Any:
        if scope.fusing is None or self._is_inside or self._active.work is None:
            raise AttributeError
        caller = sys._getframe(1)
        if not self._active.work.may_fuse_at(site := (caller.f_code.co_filename, caller.f_lineno, caller.f_lasti)):
            raise AttributeError
        return functools.partial(self._call, site)

    def _call(self, site: Site, kernel: Any, /, *args: Any, **options: Any) -> Any:
        self._is_inside = True
        try:
            if not isinstance(kernel, runtime.xp.ufunc):
                return self._active.work.leave_to_cupy(site, lambda: kernel(*args, **options))
            name = kernel.name.removeprefix("cupy_")
            is_known = name in _FORMULAS and options.keys() <= {"out", "dtype"}
            result = recorded(kernel, name, *args, **options) if is_known else None
            return kernel(*args, **options) if result is None else result
        finally:
            self._is_inside = False


def recorded(ufunc: Any, name: str, *args: Any, out: Any = None, dtype: Any = None) -> Array:
    """The result of that call of `ufunc`, or None if there is no formula that gives just that."""
    formula = _FORMULAS[name]
    if len(args) - len(formula.operands) not in (0, out is None):
        return None
    operands, out = args[: len(formula.operands)], (*args, out)[len(formula.operands)]
    arrays = [x for x in operands if type(x) not in (int, float)]
    if not arrays or not all(_is_usual(x) for x in (*arrays, *[out] * (out is not None))):
        return None
    if (dtypes := _dtypes(ufunc, name, operands, arrays, out)) is None or (dtype is not None and dtype != dtypes[1]):
        return None
    try:
        shape = numpy.broadcast_shapes(*[x.shape for x in arrays], () if out is None else out.shape)
    except ValueError:
        return None
    if out is None:
        out = runtime.empty(shape, dtypes[1])
    elif (out.shape, out.dtype) != (shape, dtypes[1]) or not _may_write(out, arrays):
        return None
    with numpy.errstate(over="ignore"):
        operands = tuple([float(dtypes[0].type(x)) if type(x) in (int, float) else x for x in operands])
    if name == "power" and type(operands[1]) is float and operands[1] == 2:
        formula, operands = _FORMULAS["square"], operands[:1]
    scope.fusing.map(formula, operands, (out,))  # type: ignore[union-attr]
    return out


def _is_usual(x: Any) -> bool:
    if type(x) is not runtime.xp.ndarray or not x.size or not (is_floating(x.dtype) or x.dtype == bool):
        return False
    is_here = getattr(x.data, "device_id", runtime.device_id()) == runtime.device_id()
    return is_here and not math.gcd(runtime.pointer(x), *x.strides) % x.itemsize


def _dtypes(ufunc: Any, name: str, operands: tuple[Any, ...], arrays: list[Array], out: Array) -> Any:
    """That to which numbers are rounded, and the result's. Empty arrays show what CuPy makes of them."""
    if name == "copy":
        dtype = arrays[0].dtype if out is None else out.dtype
        return (dtype, dtype) if is_floating(dtype) or arrays[0].dtype == bool else None
    result = ufunc(*[x if type(x) in (int, float) else runtime.empty(0, x.dtype) for x in operands]).dtype
    if name in _COMPARISONS:
        return (arrays[0].dtype, result) if all(x.dtype.kind == "f" for x in arrays) else None
    if name == "where":
        is_usual = operands[0] is arrays[0] and arrays[0].dtype == bool
    else:
        is_usual = any(is_floating(x.dtype) for x in arrays)
    return (result, result) if is_usual and is_floating(result) else None


def _may_write(out: Array, arrays: list[Array]) -> bool:
    """CuPy first copies an operand that its result overlaps."""

    def placed(x: Array) -> View:
        strides = tuple([step // x.itemsize for step in x.strides])
        return view_of(_ALL_MEMORY, runtime.pointer(x), x.shape, strides, x.dtype).broadcast_to(out.shape)

    target = placed(out)
    return target.size == out.size and all(x == target or not x.overlaps(target) for x in map(placed, arrays))
