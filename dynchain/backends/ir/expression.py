"""What the NumPy and CUDA generators are given: named operands, result expressions, and the dtype rules."""

from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends.ir.scalar import Expr, multiply
from dynchain.utils._dtypes import accumulator, is_floating

Dtypes = tuple[numpy.dtype | None, ...]
"""The dtype of each operand; None stands for a Python number."""


class ScalarFunction:
    """Scalar results as expressions of operands. Compared by identity, so that it is a cheap cache key."""

    is_a_step = False
    """Whether its quotients and roots only size a small change, so that their last two bits do not matter."""

    def __init__(self, name: str, operands: tuple[Expr, ...], results: tuple[Expr, ...]) -> None:
        self.name, self.operands, self.results = name, operands, results
        self.all_results = tuple(range(len(results)))


def result_dtype(dtypes: Dtypes) -> numpy.dtype:
    """The first floating-point array's dtype, or else the first array's."""
    arrays = [dtype for dtype in dtypes if dtype is not None]
    return next(filter(is_floating, arrays), arrays[0])


def compute_dtype(dtypes: Dtypes, results: Sequence[numpy.dtype]) -> numpy.dtype:
    """The widest floating-point dtype in play, at least float32. Integer and boolean operands keep their own."""
    present: list[Any] = [dtype for dtype in (*dtypes, *results) if dtype is not None]
    floats = [accumulator(dtype) for dtype in present if is_floating(dtype)]
    return max(floats, key=lambda dtype: dtype.itemsize) if floats else numpy.result_type(*present)


def is_exact_product(result: Expr, operands: tuple[Expr, ...], dtypes: Dtypes, dtype: numpy.dtype) -> bool:
    """Whether `result` multiplies two 16-bit floats into a float32, which has room for all the digits."""
    if result.op is not multiply or dtype != numpy.float32 or not all(x.is_operand for x in result.args):
        return False
    factors = [dtypes[operands.index(x)] for x in result.args]
    return all(own is not None and is_floating(own) and own.itemsize == 2 for own in factors)


def only_selects(result: Expr, operands: tuple[Expr, ...], dtypes: Dtypes, dtype: numpy.dtype) -> bool:
    """Whether `result` needs no rounding to be a value of `dtype`."""
    if result.op is not None:
        first = result.op.chooses_from
        return first is not None and all(only_selects(x, operands, dtypes, dtype) for x in result.args[first:])
    if not result.is_operand:
        return result.value == 0
    own = dtypes[operands.index(result)]
    return own is not None and (own == dtype or accumulator(own) == dtype)
