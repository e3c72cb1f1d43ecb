"""What the normalizations share: their mathematics in differentiable operations, and their argument checks."""

from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import get_device_from_array, is_array
from dynchain.backends.ir import scalar
from dynchain.core.operation import Arrays
from dynchain.core.variable import Input, Variable
from dynchain.functions._elementwise import unary
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math._reduction import mean
from dynchain.utils._checks import as_real, checked, invalid, not_an_array, require_floating
from dynchain.utils._dtypes import Array, Shape, accumulator

inverse_deviation = unary("inverse_deviation", scalar.inverse_deviation, "`rsqrt`, but NaN for an infinite variance.")


def widened(x: Input) -> Variable:
    """`x` in the dtype that its statistics are computed in."""
    return cast(x, accumulator(x.dtype))


def centred(x: Variable, axes: Shape) -> Variable:
    """`x` less its mean. The second subtraction takes out the first mean's rounding error."""
    x = x - mean(x, axes, keepdims=True)
    return x - mean(x, axes, keepdims=True)


def unit_scaled(x: Variable, axes: Shape, eps: float) -> Variable:
    """`x` over its root mean square."""
    return x * inverse_deviation(mean(x * x, axes, keepdims=True) + eps)


def along(parameter: Input, x: Variable, kept: Shape) -> Variable:
    """A parameter that runs along the axes `kept` of `x`, ready to be combined with it."""
    return reshape(cast(parameter, x.dtype), [n if axis in kept else 1 for axis, n in enumerate(x.shape)])


def affine(x: Variable, gamma: Input, beta: Input, kept: Shape) -> Variable:
    """`x * gamma + beta`, for parameters along the axes `kept`, either of which may be None."""
    x = x if gamma is None else x * along(gamma, x, kept)
    return x if beta is None else x + along(beta, x, kept)


def zero_gradients(inputs: Arrays) -> Arrays:
    """The gradients from an empty output."""
    return [array_ops.zeros(x, x.shape, x.dtype) for x in inputs]


def check_parameters(operation: str, x: Any, shape: Shape, **parameters: Any) -> None:
    """All are floating-point; and the parameters, None aside, have `shape` and one dtype, which need not be x's."""
    dtype = None
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        try:
            fits = parameter.shape == shape
        except AttributeError:
            raise not_an_array(parameter) from None
        if not fits:
            raise invalid(operation, f"{name} of shape {shape}", x=x, **{name: parameter})
        if dtype is None:
            dtype = parameter.dtype
        elif parameter.dtype != dtype:
            raise invalid(operation, f"{' and '.join(parameters)} of one dtype", **parameters)
    if x.dtype.kind != "f" or (dtype is not None and dtype.kind != "f"):
        require_floating(operation, x=x, **parameters)


def checked_eps(operation: str, eps: float) -> float:
    if not eps >= 0:
        raise ValueError(f"{operation}: eps must not be negative, got {eps!r}")
    return as_real(eps)


def running_arrays(operation: str, x: Array, **statistics: Any) -> list[Array]:
    """The arrays of a pair of running statistics, checked to be on x's device, or two Nones."""
    arrays = [value.array if isinstance(value, Variable) else value for value in statistics.values()]
    if arrays[0] is None and arrays[1] is None:
        return arrays
    for name, array in zip(statistics, arrays):
        if not is_array(array):
            raise TypeError(
                f"{operation}: {' and '.join(statistics)} must be arrays, or both None; {name} is {array!r}"
            )
        if isinstance(array, numpy.ndarray) != isinstance(x, numpy.ndarray) or (
            not isinstance(x, numpy.ndarray) and array.data.device_id != x.data.device_id
        ):
            devices = f"{get_device_from_array(x)} and {get_device_from_array(array)}"
            raise TypeError(f"{operation}: x and {name} must be on one device, got {devices}")
    return arrays


def scale_and_shift(operation: str, x: Input, shape: Shape, gamma: Input, beta: Input, dtype: Any = None) -> Any:
    """`gamma` and `beta`, with ones and zeros in place of None. Those follow the other, or have `shape` and `dtype`."""
    if (given := beta if gamma is None else gamma) is not None:
        shape, dtype = checked(given).shape, given.dtype
    pairs = (gamma, 1), (beta, 0)
    return [full_like(operation, x, shape, fill, dtype or x.dtype) if p is None else p for p, fill in pairs]
