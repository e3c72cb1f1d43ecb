"""Small helpers for the authors of functions and extensions."""

import contextlib
import math
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy

from dynchain.utils._checks import invalid
from dynchain.utils._dtypes import Array, Shape, accumulator, is_half


def force_array(x: Any, dtype: Any = None) -> Array:
    """`x` as an array, of `dtype` if one is given. A scalar, which NumPy returns for 0-d operands, gets shape ()."""
    if isinstance(x, numpy.generic) or numpy.isscalar(x):
        return numpy.array(x, dtype)
    return x if dtype is None else x.astype(dtype, copy=False)


def force_type(dtype: Any, value: Any) -> Any:
    """A scalar or an array, converted to `dtype`."""
    return numpy.dtype(dtype).type(value) if numpy.isscalar(value) else value.astype(dtype, copy=False)


def size_of_shape(shape: Shape) -> int:
    """The number of elements in an array of `shape`."""
    return math.prod(map(int, shape))


def sum_to(x: Array, shape: Shape) -> Array:
    """Sum an array over the axes along which `shape` would be broadcast to reach `x.shape`."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    if len(padded) != x.ndim or any(small not in (1, large) for small, large in zip(padded, x.shape)):
        raise invalid("sum_to", "a shape that broadcasts to x's", x=x, shape=shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    if is_half(x.dtype):
        return x.sum(axes, accumulator(x.dtype), keepdims=True).astype(x.dtype).reshape(shape)
    return x.sum(axes, keepdims=True).reshape(shape)


@contextlib.contextmanager
def tempdir(**kwargs: Any) -> Iterator[str]:
    """Context manager that gives the path of a new directory, and removes it. Takes `mkdtemp`'s keywords."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=kwargs.pop("ignore_errors", False), **kwargs) as path:
        yield path


def experimental(api_name: str) -> None:
    """Warn that `api_name` may change, unless `dynchain.disable_experimental_feature_warning` is true."""
    if not vars(sys.modules["dynchain"]).get("disable_experimental_feature_warning"):
        warnings.warn(f"{api_name} is experimental, and its interface may change.", FutureWarning, stacklevel=2)


def nondeterministic(f_name: str) -> None:
    """Warn, under `config.warn_nondeterministic`, that `f_name` may give other bits in another run."""
    from dynchain.configuration import config  # It imports this package.

    if config.warn_nondeterministic:
        warnings.warn(f"{f_name} is not deterministic, and config.warn_nondeterministic is set.", stacklevel=2)
