"""Batch normalization over every axis but one. Parameters and statistics are vectors of any float dtype."""

import functools
from typing import Any

import numpy

from dynchain.backends.array_ops import cast, copy_into, overflow_as_nan
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, load
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._availability import planning_declines
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import calls
from dynchain.backends.cudnn._tensors import (
    ALIGNMENT,
    CACHED_PLANS,
    Layout,
    address,
    around_axis,
    one_and_zero,
    order_of,
    prepared,
    queried_size,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.utils._dtypes import Array, Shape, accumulator, float16

_MAX_TRAINING_BATCH = 880_801
_MAX_INFERENCE_BATCH = 65_535
_UNFUSED = libcudnn.CUDNN_BATCHNORM_OPS_BN


def _as_image(shape: Shape, order: Shape | None, channel_axis: int) -> tuple[Shape, bool]:
    """The 4-d shape that describes the same memory, and whether its channels are last."""
    outer, channels, inner = around_axis(shape, order, channel_axis)
    if inner > 1 or outer == 1:
        return (outer, channels, inner, 1), False
    batch = shape[order[0] if order else 0]
    return (batch, channels, outer // batch, 1), outer > batch


class _Plan:
    """Descriptors, the mode and the workspace sizes."""

    def __init__(self, shape: Shape, strides: Shape, dtype: numpy.dtype, channel_axis: int, device: int) -> None:
        order = order_of(shape, strides, dtype.itemsize)
        self.layout = Layout(shape, dtype, order)
        image, last = _as_image(shape, order, channel_axis)
        self.channels, self.wide = image[1], accumulator(dtype)
        self.row = (self.channels + -self.channels % ALIGNMENT) * self.wide.itemsize
        """The two saved statistics share one block, and take this many bytes each."""
        outer, _, inner = around_axis(shape, order, channel_axis)
        self.repair = (load("layers/channel_repair.cu", T=dtype).repair, outer, inner) if dtype != float16 else None
        """float16's squares always fit float32."""
        self.one, self.zero = one_and_zero(dtype)
        self.tensor = tensor = tensor_descriptor(image, dtype, last)
        self.vectors = vectors = tensor_descriptor((1, self.channels, 1, 1), self.wide)
        handle, mode = get_handle(), libcudnn.CUDNN_BATCHNORM_SPATIAL
        if last and dtype.itemsize == 2:  # The plain mode reaches 2% of this one's bandwidth here.
            persistent, query = (
                libcudnn.CUDNN_BATCHNORM_SPATIAL_PERSISTENT,
                calls.GetBatchNormalizationTrainingExReserveSpaceSize,
            )
            if queried_size(query, handle, persistent, _UNFUSED, None, tensor) == 0:
                mode = persistent
        self.mode = mode
        self.forward_size = queried_size(
            calls.GetBatchNormalizationForwardTrainingExWorkspaceSize,
            handle, mode, _UNFUSED, tensor, None, tensor, vectors, None,
        )  # fmt: skip
        self.backward_size = queried_size(
            calls.GetBatchNormalizationBackwardExWorkspaceSize,
            handle, mode, _UNFUSED, tensor, None, tensor, None, tensor, vectors, None,
        )  # fmt: skip

    def vector(self, x: Array) -> Array:
        """A parameter or a statistic as cuDNN wants it: dense, and float32 beside half-precision data."""
        if x is None or (x.dtype is self.wide and x._c_contiguous and not x.data.ptr % ALIGNMENT):
            return x
        return prepared(cast(x, self.wide))


_plan = functools.lru_cache(CACHED_PLANS)(_Plan)


def batch_normalization_declines(x: Array, gamma: Array, channel_axis: int = 1, train: bool = True) -> str | None:
    """Why cuDNN cannot normalize x with the batch's statistics (`train`) or with fixed ones, or None."""
    if gamma.ndim != 1:
        return f"gamma has {gamma.ndim} axes, not one"
    problem = x.shape, x.strides, x.dtype, channel_axis
    return rules_decline(*problem, train) or planning_declines(_plan, *problem, runtime.device_id())


@functools.lru_cache(CACHED_PLANS)
def rules_decline(shape: Shape, strides: Shape, dtype: numpy.dtype, channel_axis: int, train: bool) -> str | None:
    if reason := tensor_declines(dtype, shape):
        return reason
    (batch, _, area, _), _ = _as_image(shape, order_of(shape, strides, dtype.itemsize), channel_axis)
    if batch > (limit := _MAX_TRAINING_BATCH if train else _MAX_INFERENCE_BATCH):
        return f"the batch of {batch} is over cuDNN's limit of {limit}"
    if train and batch * area == 1:
        return "there is one value per channel"
    return None


def batch_normalization_forward_training_ex(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array | None,
    running_var: Array | None,
    eps: float,
    decay: float,
    channel_axis: int = 1,
) -> tuple[Array, _Plan, Any]:
    """Normalize x by its own statistics. Returns y in the layout of x, and the two things that backward needs.

    The running statistics, unless both are None, are updated in place to `decay * old + (1 - decay) * new`, with the
    unbiased variance.
    """
    plan = _plan(x.shape, x.strides, x.dtype, channel_axis, runtime.device_id())
    x, y, statistics = plan.layout.of(x), plan.layout.empty(), runtime.allocate(2 * plan.row)
    gamma, beta = plan.vector(gamma), plan.vector(beta)
    new_mean, new_var = plan.vector(running_mean), plan.vector(running_var)
    mean, workspace = statistics.ptr, scratch(plan.forward_size)
    inv_std = mean + plan.row
    libcudnn.batchNormalizationForwardTraining(
        get_handle(), plan.mode, _UNFUSED, plan.one, plan.zero,
        plan.tensor, x.data.ptr, None, None, plan.tensor, y.data.ptr,
        plan.vectors, gamma.data.ptr, beta.data.ptr, 1.0 - float(decay), address(new_mean), address(new_var),
        eps, mean, inv_std, None, workspace.ptr, plan.forward_size, None, 0,
    )  # fmt: skip
    if plan.repair:
        kernel, outer, inner = plan.repair
        kernel(plan.channels, THREADS, x, gamma, beta, y, mean, inv_std, new_var, outer, inner, eps)
    if new_mean is not running_mean:
        copy_into(running_mean, new_mean)
    if new_var is not running_var:
        copy_into(running_var, new_var)
    return y, plan, statistics


def batch_normalization_backward(
    x: Array, gamma: Array, gy: Array, plan: _Plan, statistics: Any, eps: float, channel_axis: int = 1
) -> tuple[Array, Array, Array]:
    """The gradients of x, in its layout, and of gamma and beta, in gamma's dtype."""
    layout, dtype = plan.layout, gamma.dtype
    x, gy, gx, gamma = layout.of(x), layout.of(gy), layout.empty(), plan.vector(gamma)
    ggamma, gbeta = runtime.empty((plan.channels,), plan.wide), runtime.empty((plan.channels,), plan.wide)
    mean, workspace = statistics.ptr, scratch(plan.backward_size)
    libcudnn.batchNormalizationBackward(
        get_handle(), plan.mode, _UNFUSED, plan.one, plan.zero, plan.one, plan.zero,
        plan.tensor, x.data.ptr, None, None, plan.tensor, gy.data.ptr, None, None, plan.tensor, gx.data.ptr,
        plan.vectors, gamma.data.ptr, None, ggamma.data.ptr, gbeta.data.ptr,
        eps, mean, mean + plan.row, None, workspace.ptr, plan.backward_size, None, 0,
    )  # fmt: skip
    return (gx, ggamma, gbeta) if dtype == plan.wide else (gx, cast(ggamma, dtype), cast(gbeta, dtype))


def batch_normalization_forward_inference(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, eps: float, channel_axis: int = 1
) -> Array:
    """Normalize x by the given mean and variance. The result has the layout of x."""
    plan = _plan(x.shape, x.strides, x.dtype, channel_axis, runtime.device_id())
    x, y = plan.layout.of(x), plan.layout.empty()
    if var.itemsize == 2:  # This is its cast. Given infinity, cuDNN gives beta.
        var = overflow_as_nan(var, dtype=plan.wide)
    gamma, beta, mean, var = map(plan.vector, (gamma, beta, mean, var))
    libcudnn.batchNormalizationForwardInference(
        get_handle(), libcudnn.CUDNN_BATCHNORM_SPATIAL, plan.one, plan.zero,
        plan.tensor, x.data.ptr, plan.tensor, y.data.ptr,
        plan.vectors, gamma.data.ptr, beta.data.ptr, mean.data.ptr, var.data.ptr, eps,
    )  # fmt: skip
    return y
