"""What losses that add up one term for each element have in common."""

import math
from typing import Any

from dynchain.core._variable import Input, Variable
from dynchain.functions.array._views import cast
from dynchain.functions.math._reduction import average, sum
from dynchain.utils._checks import require_floating, require_same_dtype, require_same_shape
from dynchain.utils._dtypes import accumulator


def require_alike(operation: str, **inputs: Input) -> None:
    """The inputs must share a floating-point dtype and a shape."""
    require_floating(operation, **inputs)
    require_same_dtype(operation, **inputs)
    require_same_shape(operation, **inputs)


def widened(*inputs: Input) -> list[Variable]:
    """Half precision as float32, since a term or its gradient can leave the range where the loss does not."""
    return [cast(x, accumulator(x.dtype)) for x in inputs]


def reduced(terms: Variable, reduce: str, dtype: Any) -> Variable:
    """The 'sum' or 'mean' of all `terms`, or for 'no' themselves, in `dtype`."""
    return cast(terms if reduce == "no" else sum(terms) if reduce == "sum" else average(terms), dtype)


def per_example(terms: Variable, dtype: Any) -> Variable:
    """The sum of all `terms` over the length of their first axis, in `dtype`."""
    return cast(sum(terms) * (1 / len(terms) if len(terms) else math.nan), dtype)
