"""The fully connected layer."""

import functools
import math
from collections.abc import Iterable
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops import linear as on_cuda
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import is_eager
from dynchain.backends.ops import float8
from dynchain.configuration import config
from dynchain.core.autocast import can_lower
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.thread_state import arrays_suffice, is_observed, state
from dynchain.core.variable import Input, Variable, as_array
from dynchain.functions.array._broadcast import sum_to
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.math._matmul import matmul
from dynchain.utils._checks import Described, invalid, require_floating, require_ndim, require_same_dtype
from dynchain.utils._dtypes import Array, Shape, accumulator, float32


@functools.lru_cache(4096, typed=True)
def _checked_shapes(batch_axes: int, autocast: Any, described: tuple, x_dtype: Any) -> tuple[Shape, Shape, Any]:
    """The shape of x as rows, the result's, and the layer for a GPU, if cuBLASLt can do it as it is.

    `autocast` is here because it changes which dtypes may be mixed. `described` has x as the product reads it.
    """
    name, (x, W, b) = Linear.name, (each and Described(*each) for each in described)
    require_floating(name, x=x, W=W)
    require_ndim(name, 2, W=W)
    batch, (outputs, size) = x.shape[:batch_axes], W.shape
    if x.ndim <= batch_axes or math.prod(x.shape[batch_axes:]) != size:
        raise invalid(name, f"x with {size} elements, as W has columns, after its {batch_axes} batch axes", x=x, W=W)
    require_same_dtype(name, x=x, b=b)
    if b and b.shape != (outputs,):
        raise invalid(name, "b with one element for each row of W", W=W, b=b)
    is_usual = 0 not in x.shape + W.shape and W.dtype in (x.dtype, accumulator(x.dtype))
    rows, shape = (math.prod(batch), size), (*batch, outputs)
    given = x_dtype, W.dtype, b and b.dtype
    return rows, shape, on_cuda.Layer(x.shape, rows, shape, x.dtype, given) if is_usual else None


class Linear(FusedOperation):
    name = "linear"
    _lowered_by_autocast = (0,)  # W and b stay, so that their gradients come out in float32 with no cast.

    _layer: Any = None
    _rounds_x = False
    """Whether x stays float32 too, and the layer rounds it along with W. Only the rounded values are then kept."""

    def __init__(self, n_batch_axes: int) -> None:
        self.n_batch_axes = n_batch_axes

    def _under_autocast(self, inputs: Any) -> Iterable[Input]:
        x, W = as_array(inputs[0]), as_array(inputs[1])
        if float32 != getattr(x, "dtype", None):
            return inputs
        self._rounds_x = (
            isinstance(inputs[1], Variable)
            and type(x) is type(W)
            and on_gpu(x)
            and W.dtype == float32
            and x.size * W.size > 0
            and runtime.is_contiguous(x)
            and runtime.is_contiguous(W)
            and is_eager()
            and not (config.autocast_float8 or is_observed())
            and can_lower(x, config.autocast)
        )
        return inputs if self._rounds_x else super()._under_autocast(inputs)

    def compute(self, x: Array, W: Array, b: Array = None) -> Array:
        autocast, rounds_x, of_b = config.autocast, self._rounds_x, None if b is None else (b.shape, b.dtype)
        described = (x.shape, autocast if rounds_x else x.dtype), (W.shape, W.dtype), of_b
        self._rows, shape, layer = _checked_shapes(self.n_batch_axes, autocast, described, x.dtype)
        self._input_indexes_to_retain = (0, 1, 2)[rounds_x : 2 if b is None else 3]
        self._layer = layer = None if isinstance(x, runtime.host_types) else layer
        if config.autocast_float8 and autocast is not None:
            if (reason := float8.declines(x, W, self._rows[0])) is None:
                self._layer = layer = float8.Layer(self._rows, shape, self._wanted)
            if state.tape is not None:
                state.tape.float8[reason] += 1
        if layer is not None:
            y, self._W = layer.forward(x, W, b)
            return y
        self._W = array_ops.cast(W, x.dtype)
        y = array_ops.matmul(x if x.ndim == 2 else array_ops.reshape(x, self._rows), self._W.T, b)
        return y if len(shape) == 2 else y.reshape(shape)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        if self._layer is not None:
            return self._layer.backward(inputs[0], self._W, gys[0], wanted, inputs[-1].dtype)
        x, W, (gy,) = inputs[0], inputs[1], gys
        shape = x.shape
        if len(shape) > 2:
            x, gy = array_ops.reshape(x, self._rows), array_ops.reshape(gy, (self._rows[0], len(W)))
        gx = array_ops.matmul(gy, self._W) if 0 in wanted else None
        gW = array_ops.matmul(gy.T, x, dtype=W.dtype) if 1 in wanted else None
        gb = array_ops.reduce(gy, "sum", (0,), dtype=inputs[2].dtype) if 2 in wanted else None
        return gx if gx is None or len(shape) == 2 else gx.reshape(shape), gW, gb

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if self._input_indexes_to_retain[0] and not arrays_suffice():  # The rounded x can stand in for x.
            widened = array_ops.cast(self._layer.factors(None, self._W)[0], float32)
            self._input_indexes_to_retain = (0, *self._input_indexes_to_retain)
            self._retained_inputs = (widened, *self._retained_inputs)
        is_mixed = self._rounds_x or len({x.dtype for x in self._retained_inputs}) > 1
        if is_mixed or not config.enable_backprop or is_observed():
            return FusedOperation.backward(self, target_input_indexes, grad_outputs)
        # Products differentiate into products. Through `composed`, each higher derivative would repeat forward.
        x, W = self.get_retained_inputs()[:2]
        gy = reshape(grad_outputs[0], (self._rows[0], len(W)))
        rules = (
            lambda: reshape(matmul(gy, W), x.shape),
            lambda: matmul(gy, reshape(x, self._rows), transa=True),
            lambda: sum_to(gy, (len(W),)),
        )
        return [rules[i]() for i in target_input_indexes]

    _backward_on_arrays = FusedOperation._backward_on_arrays  # `backward` differs only when it is differentiated.

    def composed(self, x: Variable, W: Variable, b: Variable | None = None) -> Variable:
        x = cast(x, self._layer.dtype) if self._rounds_x else x
        y = matmul(reshape(x, (*x.shape[: self.n_batch_axes], W.shape[1])), cast(W, x.dtype), transb=True)
        return y if b is None else y + cast(b, x.dtype)


def linear(x: Input, W: Input, b: Input = None, n_batch_axes: int = 1) -> Variable:
    """`x @ W.T + b`, with the axes of `x` after the first `n_batch_axes` flattened.

    `W` is (out, in) and `b` is (out,). The result is (*batch, out), in the dtype of `x`.
    """
    if n_batch_axes < 1:
        raise ValueError(f"linear: n_batch_axes must be at least 1, got {n_batch_axes}")
    return Linear(n_batch_axes).apply((x, W) if b is None else (x, W, b))[0]
