"""Questions about dtypes. bfloat16 has kind 'V', so `dtype.kind == 'f'` is never the test for a float."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy

from dynchain.utils._optional import require


class _EitherArray(numpy.ndarray):
    """For the type checker alone: NumPy's array, with what dynchain uses of CuPy's."""

    data: Any
    device: Any
    _c_contiguous: bool
    get: Callable[..., numpy.ndarray]
    set: Callable[..., None]
    __getitem__: Any
    __setitem__: Any


Array: TypeAlias = _EitherArray | Any
"""A NumPy or a CuPy array. What is done with one is checked; what is given for one cannot be, as CuPy has no stubs."""
Shape: TypeAlias = tuple[int, ...]

float16 = numpy.dtype("float16")
float32 = numpy.dtype("float32")
float64 = numpy.dtype("float64")


class _Mixed16:
    """The value of `config.dtype` that means float16, with float32 where precision matters."""

    dtype = float16

    def __repr__(self) -> str:
        return "dtype('mixed16')"

    def __reduce__(self) -> str:
        return "mixed16"


mixed16 = _Mixed16()


def as_dtype(dtype: Any) -> numpy.dtype:
    """`numpy.dtype(dtype)`, which also knows the name 'bfloat16'."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return numpy.dtype(require("ml_dtypes", "bf16", "bfloat16").bfloat16)
    return numpy.dtype(dtype)


@functools.cache
def is_bfloat16(dtype: numpy.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


@functools.cache
def is_floating(dtype: numpy.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


@functools.cache
def is_half(dtype: numpy.dtype) -> bool:
    """Whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_floating(dtype)


@functools.cache
def accumulator(dtype: numpy.dtype) -> numpy.dtype:
    """The dtype that sums and statistics of `dtype` values are computed in."""
    return float32 if is_half(dtype) else dtype
