"""Names that programs of Chainer's time use, and that NumPy, CuPy and Python have since removed."""

import collections
import collections.abc
import fractions
import functools
import inspect
import math
import sys
import time
from types import ModuleType
from typing import Any

import numpy

from dynchain import _imports
from dynchain.compat._removed_methods import supply_removed_methods
from dynchain.compat._removed_modules import RemovedModuleFinder

_BUILTINS = {"bool": bool, "complex": complex, "float": float, "int": int, "object": object, "str": str}
_RENAMED = {
    "alltrue": "all", "sometrue": "any", "product": "prod", "cumproduct": "cumprod", "round_": "round",
    "row_stack": "vstack", "trapz": "trapezoid", "mat": "asmatrix", "bool8": "bool_", "float_": "float64",
    "complex_": "complex128", "longfloat": "longdouble", "string_": "bytes_", "unicode_": "str_", "unicode": "str_",
    "int0": "intp", "uint0": "uintp", "Inf": "inf", "Infinity": "inf", "infty": "inf", "PINF": "inf", "NaN": "nan",
    "NAN": "nan",
}  # fmt: skip
_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")


def _supply(module: ModuleType, names: dict[str, Any]) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)


def _supply_array_names(xp: Any) -> None:
    def asfarray(a: Any, dtype: Any = float) -> Any:
        return xp.asarray(a, dtype if numpy.issubdtype(dtype, numpy.inexact) else float)

    def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
        return xp.isin(ar1, ar2, assume_unique, invert).ravel()

    _supply(xp, _BUILTINS)
    _supply(xp, {old: vars(xp)[new] for old, new in _RENAMED.items() if new in vars(xp)})
    _supply(xp, {"NINF": -math.inf, "PZERO": 0.0, "NZERO": -0.0, "math": math})
    _supply(xp, {"asfarray": asfarray, "asscalar": lambda a: a.item(), "in1d": in1d})


@functools.cache
def supply_removed_names() -> None:
    """Put the names back. One that still exists is left alone."""
    _imports.after_import({"numpy", "cupy"}.__contains__, _supply_array_names)
    _supply(numpy, {name: getattr(numpy.exceptions, name) for name in numpy.exceptions.__all__})
    _supply(collections, {name: getattr(collections.abc, name) for name in vars(collections.abc)["__all__"]})
    _supply(inspect, {"getargspec": lambda func: _ArgSpec(*inspect.getfullargspec(func)[:4])})
    _supply(fractions, {"gcd": math.gcd})
    _supply(time, {"clock": time.process_time})
    sys.meta_path.append(RemovedModuleFinder())
    supply_removed_methods()
