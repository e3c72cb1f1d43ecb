"""Methods that `numpy.ndarray` has lost.

Above all, `float(a)` and `int(a)` took one element of any rank until NumPy 2.4, and ChainerRL's agents depend on that.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy

_IMMUTABLE_TYPE = 1 << 8
# In CPython's type object, this many pointer-sized fields lie between the object header and `tp_flags`.
_FIELDS_BEFORE_FLAGS = 19


def _lenient(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def conversion(array: Any) -> Any:
        return convert(numpy.asarray(array).reshape(()) if array.ndim and array.size == 1 else array)

    return conversion


def supply_removed_methods() -> None:
    """Change `numpy.ndarray` itself: the built-in conversions ask nothing else. It is immutable again afterwards."""
    if sys.implementation.name != "cpython":
        return
    offset = object.__basicsize__ + _FIELDS_BEFORE_FLAGS * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(id(numpy.ndarray) + offset)
    if flags.value != numpy.ndarray.__flags__:
        return  # This Python lays types out differently, so nothing may be written.
    methods = {name: _lenient(getattr(numpy.ndarray, name)) for name in ("__float__", "__int__")}
    methods["tostring"] = numpy.ndarray.tobytes
    immutable = flags.value & _IMMUTABLE_TYPE
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        for name, method in methods.items():
            setattr(numpy.ndarray, name, method)
    finally:
        flags.value |= immutable
