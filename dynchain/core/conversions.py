"""A program may turn a Variable into an array or a number. A library that does so for it loses a gradient unasked."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

import numpy

from dynchain.utils._checks import as_real
from dynchain.utils._dtypes import float32, is_bfloat16, is_floating, is_half
from dynchain.utils._origins import is_users_code

differentiable: set[str] = set()
"""The names of NumPy's functions that record the graph. `dynchain.functions` fills it in."""

WITHOUT_GRADIENT = {
    *("array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "asnumpy", "copyto", "from_dlpack"),
    *("empty_like", "full_like", "ones_like", "zeros_like", "around", "round", "rint", "heaviside", "histogram"),
    *("allclose", "argsort", "array_equal", "count_nonzero", "isclose", "nonzero", "save", "savez", "unique"),
    *("__new__", "asarray_chkfinite", "asmatrix", "require", "savetxt", "savez_compressed", "ndim", "shape", "size"),
    *("argmax", "argmin", "nanargmax", "nanargmin", "argpartition", "argwhere", "flatnonzero", "all", "any", "isin"),
    *("digitize", "searchsorted", "histogram2d", "histogramdd", "histogram_bin_edges", "array_equiv", "array2string"),
    *("iscomplex", "iscomplexobj", "isreal", "isrealobj", "isneginf", "isposinf", "array_repr", "array_str"),
}
"""Functions whose results are meant to be arrays, or have a gradient of zero."""


_WITH_LOST_GRADIENT = {
    *("median", "nanmedian", "percentile", "quantile", "nansum", "nanmean", "nanprod", "nanmax", "nanmin", "nanstd"),
    *("nanvar", "ptp", "cov", "corrcoef", "kron", "cross", "convolve", "correlate", "trapezoid", "polyval", "block"),
    *("multi_dot", "pinv", "slogdet", "fft", "ifft", "rfft", "reduce", "accumulate"),
}
"""NumPy's arithmetic that dynchain lacks."""

_ADD_OBJECTS = ("sum", "prod")
"""Of a list of scalars, these need only the operators, which record the graph."""
_LONGEST_HALF_SUM = 4
"""NumPy rounds each partial sum of objects, and of bfloat16, and so a longer one would drift."""
_ACCUMULATE = (*_ADD_OBJECTS, "average", "cumprod", "cumsum", "mean", "nanmean", "nansum", "std", "var")


def _library_function(caller: FrameType, *libraries: str) -> tuple[str, str, FrameType | None]:
    """Which of `libraries` is converting, if any, the function of it that was called, and the frame that called it."""
    frame: FrameType | None = caller
    library = name = ""
    while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith(libraries):
        if ".testing" in module:
            return "", "", None
        library, name, frame = module.partition(".")[0], frame.f_code.co_name, frame.f_back
    return library, name, frame


@functools.lru_cache(256)
def _callee(code: CodeType, offset: int) -> str:
    """The last name of what is called at `offset`, 'operator' or 'assignment'. Compiled functions have no frames."""
    *before, current = (step for step in dis.get_instructions(code) if step.offset <= offset)
    if current.opname == "BINARY_OP" and current.argrepr != "[]":
        return "operator"
    if current.opname in ("STORE_SUBSCR", "STORE_SLICE"):
        return "assignment"
    if "CALL" not in current.opname or (whole := current.positions) is None:
        return ""
    for step in reversed(before):  # The callee starts where the call does, and its arguments later.
        is_name = step.opname.startswith("LOAD_") and isinstance(step.argval, str)
        if is_name and (part := step.positions) and (part.lineno, part.col_offset) == (whole.lineno, whole.col_offset):
            return step.argval
    return ""


def _lost(what: str) -> TypeError:
    return TypeError(
        f"{what} would convert a Variable to an array, and lose its graph. Write it with dynchain.functions, "
        "join a list with F.stack, or pass variable.array if no gradient is wanted"
    )


def _computes_with_values(name: str, dtype: Any) -> bool:
    """Of what `_callee` gives."""
    if name in ("assignment", "put"):
        return dtype is None or is_floating(numpy.dtype(dtype))
    return isinstance(ufunc := vars(numpy).get(name), numpy.ufunc) and any(each[-1] == "d" for each in ufunc.types)


def _count(terms: Any) -> int:
    return sum(map(_count, terms)) if isinstance(terms, list | tuple) else 1


def for_numpy(variable: Any, dtype: Any) -> numpy.ndarray | None:
    """NumPy converts the Variables in a list, in an array's methods and in many functions, without asking them.

    That is an error if a gradient would be lost, unless this can give NumPy something that keeps it. Other libraries,
    such as Matplotlib, read their arguments through NumPy, and so are refused only its arithmetic.
    """
    caller = sys._getframe(2)
    if not variable._passes_gradients():
        is_coarse = isinstance(array := variable.array, numpy.ndarray) and is_bfloat16(array.dtype)
        return array.astype(float32) if is_coarse and _library_function(caller, "numpy.")[1] in _ACCUMULATE else None
    library, name, outside = _library_function(caller, "numpy.", "scipy.")
    if library == "numpy" and name in _ADD_OBJECTS and not variable.ndim and caller.f_locals.get("dtype") is None:
        if is_half(variable.dtype) and _count(caller.f_locals.get("obj")) > _LONGEST_HALF_SUM:
            problem = f"numpy's {name} of a list would round to {variable.dtype} after each Variable"
            raise TypeError(f"{problem}. Use F.stack(list).{name}()")
        (holder := numpy.empty(1, object))[0] = variable
        return holder.reshape(())
    if outside is None:
        return None
    callee = _callee(outside.f_code, outside.f_lasti)
    name = name or callee
    if library == "scipy" or name == "operator" or name in differentiable or name in _WITH_LOST_GRADIENT:
        raise _lost(f"{library or 'numpy'}'s {name}")
    is_unasked = name not in WITHOUT_GRADIENT and (library or _computes_with_values(name, dtype))
    if is_unasked and is_users_code(outside.f_globals.get("__name__")):
        raise _lost(f"numpy's {callee or name}")
    return None


class NoMask:
    """Variable's `_mask`. Where `numpy.ma` asks for that, it takes the list `_data` for the Variable's array."""

    def __get__(self, variable: Any, kind: type) -> Any:
        if variable is None:
            return self
        _, name, outside = _library_function(caller := sys._getframe(1), "numpy.ma")
        is_read = caller.f_code.co_name == "getmask" and name not in ("__new__", "array", "asanyarray", "asarray")
        if name and is_read and outside is not None and is_users_code(outside.f_globals.get("__name__")):
            raise _lost("numpy.ma")
        raise AttributeError(f"{kind.__name__!r} object has no attribute '_mask'")


def refuse_inside_cupy() -> None:
    library, name, _ = _library_function(sys._getframe(2), "cupy.")
    if library and name not in WITHOUT_GRADIENT:
        raise _lost(f"cupy.{name}")


def refuse_inside_an_operation() -> None:
    """Such as a Parameter given for the slope of `leaky_relu`."""
    frame: Any = sys._getframe(2)
    if frame.f_code is as_real.__code__:
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").startswith(("dynchain.functions.", "dynchain.links.")):
        raise TypeError(f"{frame.f_code.co_name}: got a Variable where it takes a number, which can have no gradient")
