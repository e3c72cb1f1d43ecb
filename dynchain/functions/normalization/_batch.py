"""Batch normalization, by the batch's statistics or by fixed ones."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cpu import channel_normalization as on_cpu
from dynchain.backends.cuda.ops import channel_normalization as on_cuda
from dynchain.backends.cuda.runtime.kernel import HOST_BOUND_BYTES
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import rsqrt
from dynchain.backends.layout import empty_like
from dynchain.backends.ops.routes import Routes
from dynchain.backends.specs.channels import ChannelAxis
from dynchain.configuration import config
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.variable import Input, Variable
from dynchain.functions.array._views import cast
from dynchain.functions.math import _elementary
from dynchain.functions.normalization._statistics import (
    affine,
    along,
    centred,
    check_parameters,
    checked_eps,
    inverse_deviation,
    running_arrays,
    scale_and_shift,
    unit_scaled,
    widened,
    zero_gradients,
)
from dynchain.utils._checks import as_real, invalid, normalize_axes
from dynchain.utils._dtypes import Array, Shape, accumulator, float32, is_floating, is_half

ROUTES = Routes(on_cpu, on_cuda, "batch_normalization_declines")
OWN_ROUTES = Routes(on_cpu, on_cuda)

Axis = int | Sequence[int] | None


class BatchAxes(NamedTuple):
    """The axes that statistics are taken over, the others, and the shape that parameters have along those."""

    reduced: Shape
    kept: Shape
    channel_axis: ChannelAxis
    parameter_shape: Shape


def batch_axes(operation: str, x: Any, gamma_ndim: int, axis: Axis = None) -> BatchAxes:
    """Without `axis`, the parameters run along the axes that follow the first."""
    if axis is None and x.ndim <= gamma_ndim:
        raise invalid(operation, f"x with a batch axis before gamma's {gamma_ndim}", x=x)
    return _batch_axes(operation, x.shape, gamma_ndim, tuple(axis) if isinstance(axis, list) else axis)


@functools.lru_cache(4096, typed=True)
def _batch_axes(operation: str, shape: Shape, gamma_ndim: int, axis: Axis) -> BatchAxes:
    ndim = len(shape)
    reduced = (0, *range(gamma_ndim + 1, ndim)) if axis is None else normalize_axes(operation, axis, ndim)
    kept = tuple(a for a in range(ndim) if a not in reduced)
    return BatchAxes(reduced, kept, kept[0] if len(kept) == 1 else kept, tuple(shape[a] for a in kept))


def _are_plain(x: Array, shape: Shape, gamma: Array, beta: Array, mean: Any, var: Any) -> bool:
    """Whether the arguments are of the usual kind, which passes every check, and is much quicker to tell."""
    return (
        type(x) is type(mean) is type(var)
        and shape == gamma.shape == beta.shape == mean.shape == var.shape
        and float32 is gamma.dtype is beta.dtype is mean.dtype is var.dtype
        and is_floating(x.dtype)
        and (isinstance(x, numpy.ndarray) or x.data.device_id == mean.data.device_id == var.data.device_id)
    )


def _reason_to_avoid_cudnn(x: Array) -> str | None:
    may_choose = config.autocast is not None and config.use_cudnn == "auto"
    is_small = x.itemsize == 2 and 2 * x.nbytes <= HOST_BOUND_BYTES
    return "calling cuDNN takes longer than this batch normalization" if may_choose and is_small else None


class _BatchNormalization(FusedOperation):
    name = "batch_normalization"
    _lowered_by_autocast = ()

    def __init__(self, eps: float, running_mean: Any, running_var: Any, decay: float, axis: Axis) -> None:
        self.eps, self.decay, self.axis = checked_eps(self.name, eps), as_real(decay), axis
        self.running_mean, self.running_var = running_mean, running_var

    def compute(self, x: Array, gamma: Array, beta: Array) -> Array:
        axes = self.axes = batch_axes(self.name, x, gamma.ndim, self.axis)
        mean, var = self.running_mean, self.running_var
        if not _are_plain(x, axes.parameter_shape, gamma, beta, mean, var):
            check_parameters(self.name, x, axes.parameter_shape, gamma=gamma, beta=beta)
            mean, var = running_arrays(self.name, x, running_mean=mean, running_var=var)
            check_parameters(self.name, x, axes.parameter_shape, running_mean=mean, running_var=var)
        self._input_indexes_to_retain = (0, 1, 2)
        self._route = ROUTES.choose(x, gamma, axes.channel_axis, True, refuse_cudnn=_reason_to_avoid_cudnn(x))
        if not x.size:
            return empty_like(x)
        if x.size == gamma.size:
            warnings.warn(
                f"{self.name}: x of shape {x.shape} has one value for each channel, so the result is beta whatever x "
                "is. Use a larger batch, or fixed statistics (config.train = False).",
                stacklevel=5,
            )
        if config.in_recomputing:
            mean = var = None
        y, *self._statistics = self._route.batch_normalization_forward_training(
            x, gamma, beta, mean, var, self.eps, self.decay, axes.channel_axis
        )
        return y

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        x, gamma, _ = inputs
        if not x.size:
            return zero_gradients(inputs)
        saved = *self._statistics, self.eps, self.axes.channel_axis
        return self._route.batch_normalization_backward(x, gamma, gys[0], *saved)

    def composed(self, x: Variable, gamma: Variable, beta: Variable) -> Variable:
        normalized = unit_scaled(centred(widened(x), self.axes.reduced), self.axes.reduced, self.eps)
        return cast(affine(normalized, gamma, beta, self.axes.kept), x.dtype)


@formula
def _statistics_gradients(ggamma: Any, gbeta: Any, gamma: Any, var: Any, eps: Any) -> Any:
    return -gbeta * gamma * rsqrt(var + eps), -0.5 * ggamma * gamma / (var + eps)


class _FixedBatchNormalization(FusedOperation):
    name = "fixed_batch_normalization"
    _lowered_by_autocast = ()

    def __init__(self, eps: float, axis: Axis) -> None:
        self.eps, self.axis = checked_eps(self.name, eps), axis

    def compute(self, x: Array, gamma: Array, beta: Array, mean: Array, var: Array) -> Array:
        axes = self.axes = batch_axes(self.name, x, gamma.ndim, self.axis)
        check_parameters(self.name, x, axes.parameter_shape, gamma=gamma, beta=beta, mean=mean, var=var)
        self._input_indexes_to_retain = (0, 1, 2, 3, 4)
        self._route = ROUTES.choose(x, gamma, axes.channel_axis, False)
        if not x.size:
            return empty_like(x)
        return self._route.batch_normalization_forward_inference(x, gamma, beta, mean, var, self.eps, axes.channel_axis)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        self._route = OWN_ROUTES.choose(self._retained_inputs[0])  # cuDNN has no such backward.
        return super().backward(target_input_indexes, grad_outputs)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        x, gamma, _, mean, var = inputs
        if not x.size:
            return zero_gradients(inputs)
        of_statistics = 3 in wanted or 4 in wanted
        if of_statistics:
            gamma = array_ops.cast(gamma, accumulator(gamma.dtype))
        gx, ggamma, gbeta = self._route.batch_normalization_backward_inference(
            x, gamma, gys[0], mean, var, self.eps, self.axes.channel_axis
        )
        if not of_statistics:
            return gx, ggamma, gbeta
        gmean, gvar = _statistics_gradients(ggamma, gbeta, gamma, var, self.eps, dtype=var.dtype)
        return gx, array_ops.cast(ggamma, var.dtype), array_ops.cast(gbeta, var.dtype), gmean, gvar

    def composed(self, x: Variable, gamma: Variable, beta: Variable, mean: Variable, var: Variable) -> Variable:
        wide, kept = widened(x), self.axes.kept
        inverse = inverse_deviation if is_half(var.dtype) else _elementary.rsqrt
        normalized = (wide - along(mean, wide, kept)) * inverse(along(var, wide, kept) + self.eps)
        return cast(affine(normalized, gamma, beta, kept), x.dtype)


def batch_normalization(
    x: Input,
    gamma: Input,
    beta: Input,
    *,
    eps: float = 2e-5,
    running_mean: Input = None,
    running_var: Input = None,
    decay: float = 0.9,
    axis: Axis = None,
) -> Variable:
    """`(x - mean) / sqrt(var + eps) * gamma + beta`, with the mean and the biased variance of `x` over `axis`.

    `gamma` and `beta` have the shape of the other axes. By default those follow the first axis: (C,) for (N, C, H, W).
    The result has the dtype of `x`, which the parameters need not share. `running_mean` and `running_var` become
    `decay * old + (1 - decay) * new` in place, with the unbiased variance; an empty batch leaves them as they are.
    None for `gamma` or `beta` leaves out the scale or the shift.
    """
    if gamma is None or beta is None:
        like = running_mean if hasattr(running_mean, "shape") else None
        shape = batch_axes("batch_normalization", x, 1, axis).parameter_shape if like is None else like.shape
        gamma, beta = scale_and_shift("batch_normalization", x, shape, gamma, beta, getattr(like, "dtype", None))
    return _BatchNormalization(eps, running_mean, running_var, decay, axis).apply((x, gamma, beta))[0]


def fixed_batch_normalization(
    x: Input, gamma: Input, beta: Input, mean: Input, var: Input, eps: float = 2e-5, axis: Axis = None
) -> Variable:
    """`batch_normalization` with a given `mean` and `var`, which have the shape and dtype of `gamma`.

    An infinite variance gives the limit, `beta`. In half precision, where it stands for an overflow, it gives NaN.
    """
    if gamma is None or beta is None:
        gamma, beta = scale_and_shift("fixed_batch_normalization", x, mean.shape, gamma, beta, mean.dtype)
    return _FixedBatchNormalization(eps, axis).apply((x, gamma, beta, mean, var))[0]
