"""Hooks that rescale gradients by their norms. On a GPU the norms stay there, so nothing waits."""

from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.batching import Batch, Launch, device_number, totals
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import get_device_from_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import sqrt, unless_overflowed, where
from dynchain.backends.layout import empty_like
from dynchain.core.parameter import Parameter
from dynchain.functions._operands import as_number
from dynchain.optimizers._parameters import gather_trained
from dynchain.utils._dtypes import Array, accumulator, float32, float64

_SHRINK = 2.0**-88
"""After this factor, the squares of 2^40 float32 values of any size have a float32 sum."""


@formula
def _squares(x: Any, unscale: Any) -> Any:
    return (x * unscale) ** 2, (x * unscale * _SHRINK) ** 2


@formula
def _sum_that_fits(plain: Any, shrunk: Any) -> Any:
    return where(plain < numpy.inf, plain, shrunk * _SHRINK**-2)


def _unless_flushed(factor: Any, least: Any) -> Any:
    """NaN for a factor that would be taken for zero, and so drop the gradient."""
    return where((factor > 0) & (factor < least), numpy.nan, factor)


def _factor_range(grads: Sequence[Array], squared_norm: Array) -> tuple[numpy.dtype, float]:
    """The dtype of a factor for `grads`, and its least value. A GPU is slow in float64, and has no subnormals."""
    if on_gpu(squared_norm) and all(grad.dtype != float64 for grad in grads):
        return float32, 2.0**-126
    return squared_norm.dtype, 0.0


@formula
def _clipping_factor(squared_norm: Any, threshold: Any, least: Any) -> Any:
    norm = sqrt(squared_norm)
    return where(norm <= threshold, 1, _unless_flushed(threshold / unless_overflowed(norm), least)), norm


@formula
def _lars_rate(param_square: Any, grad_square: Any, threshold: Any, decay: Any, eps: Any, least: Any) -> Any:
    norm = sqrt(param_square)
    rate = norm / (eps + sqrt(unless_overflowed(grad_square)) + decay * norm)
    return where(norm > threshold, _unless_flushed(rate, least), 1)


@formula
def _lars(grad: Any, param: Any, decay: Any, rate: Any) -> Any:
    return (grad + decay * param) * rate


def _squared_norm(arrays: Sequence[Array], loss_scales: Sequence[float | None]) -> Array:
    unscales = [1 / (scale or 1) for scale in loss_scales]
    with numpy.errstate(invalid="ignore", over="ignore"):
        if any(map(on_gpu, arrays)):
            sums = totals(_squares, arrays, unscales)
            with get_device_from_array(*sums).create_context():
                return _sum_that_fits(*sums, dtype=float64)
        flat = (array_ops.cast(array, accumulator(array.dtype)).ravel("K") for array in arrays)
        squares = sum(float(x @ x) * unscale**2 for x, unscale in zip(flat, unscales))
        squared_norm = numpy.asarray(squares, numpy.result_type(*{accumulator(array.dtype) for array in arrays}))
    if squared_norm == numpy.inf and squared_norm.dtype != float64:  # As when gradients explode.
        return _squared_norm([array.astype(float64) for array in arrays], loss_scales)
    return squared_norm


class GradientClipping:
    """Scales the update's gradients down by one factor, so that their joint L2 norm is at most `threshold`."""

    name = "GradientClipping"
    timing = "pre"
    _norm: Array = None

    def __init__(self, threshold: float) -> None:
        if threshold < 0:
            raise ValueError(f"GradientClipping: threshold must not be negative, got {threshold!r}")
        self.threshold = threshold

    @property
    def norm(self) -> Array:
        """The joint norm before the last clipping, as a 0-d array on the gradients' device; None before the first."""
        if self._norm is None:
            return None
        with get_device_from_array(self._norm).create_context():
            return array_ops.copy(self._norm)

    def __call__(self, opt: Any) -> None:
        params = [param for param in gather_trained(opt) if param._grad_var is not None]
        if not params:
            return
        grads = [param.grad for param in params]
        self._clip(grads, _squared_norm(grads, [param._loss_scale for param in params]))

    def _clip(self, grads: Sequence[Array], squared_norm: Array) -> None:
        with get_device_from_array(squared_norm).create_context(), numpy.errstate(divide="ignore", invalid="ignore"):
            dtype, least = _factor_range(grads, squared_norm)
            # It is written in place, so that a compiled step has nothing to hand back.
            if self._norm is None or device_number(self._norm) != device_number(squared_norm):
                self._norm = empty_like(squared_norm, dtype)
            factor = empty_like(squared_norm, dtype)
            _clipping_factor(squared_norm, as_number(self.threshold, float64), least, out=(factor, self._norm))
        if not on_gpu(factor) and factor == 1:
            return
        batch = Batch()
        queues: dict[int, list[Any]] = {}
        for grad in grads:
            if (device := device_number(grad)) not in queues:
                scalars = (get_device_from_array(grad).send(factor),)
                queues[device] = batch.queue(Launch(array_ops.multiply, scalars, (0,), device))
            batch.claim(grad)
            queues[device].append((grad,))
        batch.run()


class GradientLARS:
    """Layer-wise adaptive rate scaling: adds weight decay to each gradient, then scales it by
    `|param| / (eps + |grad| + weight_decay * |param|)`, unless `|param|` is at most `threshold`."""

    name = "GradientLARS"
    call_for_each_param = True
    timing = "pre"

    def __init__(self, threshold: float = 0.01, weight_decay: float = 0.0, eps: float = 1e-09) -> None:
        self.threshold = threshold
        self.weight_decay = weight_decay
        self.eps = eps

    def __call__(self, rule: Any, param: Parameter) -> None:
        array, grad, scale = param.array, param.grad, param._loss_scale
        if array is None or grad is None:
            return
        with param.device.create_context(), numpy.errstate(divide="ignore", invalid="ignore"):
            squares = _squared_norm([array], [None]), _squared_norm([grad], [scale])
            dtype, least = _factor_range([grad], squares[1])
            rate = _lars_rate(*squares, self.threshold, self.weight_decay, self.eps, least, dtype=dtype)
            _lars(grad, array, self.weight_decay * (scale or 1), rate, out=grad)
