"""Normalizations whose statistics belong to one sample: layer, RMS, group and instance."""

import math

from dynchain.backends.cpu import row_normalization as rows_on_cpu
from dynchain.backends.cuda.ops import row_normalization as rows_on_cuda
from dynchain.backends.layout import empty_like
from dynchain.backends.ops.routes import Routes
from dynchain.backends.specs.channels import MAX_GROUP
from dynchain.core.function_node import Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.variable import Input, Variable
from dynchain.functions._on_arrays import full_like
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.normalization._batch import OWN_ROUTES as CHANNEL_ROUTES
from dynchain.functions.normalization._statistics import (
    affine,
    centred,
    check_parameters,
    checked_eps,
    scale_and_shift,
    unit_scaled,
    widened,
    zero_gradients,
)
from dynchain.utils._checks import as_integer, checked, invalid
from dynchain.utils._dtypes import Array, accumulator

ROW_ROUTES = Routes(rows_on_cpu, rows_on_cuda)


class _RowNormalization(FusedOperation):
    """Over the last axis. The inputs are x, then gamma and beta as far as they are given."""

    _lowered_by_autocast = ()

    def __init__(self, name: str, eps: float, centred: bool) -> None:
        self.name, self.eps, self.centred = name, checked_eps(name, eps), centred

    def compute(self, x: Array, gamma: Array = None, beta: Array = None) -> Array:
        if not x.ndim:
            raise invalid(self.name, "x of at least one axis", x=x)
        check_parameters(self.name, x, x.shape[-1:], gamma=gamma, beta=beta)
        if gamma is not None and gamma.dtype != x.dtype and gamma.dtype != accumulator(x.dtype):
            raise invalid(self.name, "gamma of x's dtype, or float32 beside half-precision x", x=x, gamma=gamma)
        self._input_indexes_to_retain = (0,) if gamma is None else (0, 1) if beta is None else (0, 1, 2)
        self._route = ROW_ROUTES.choose(x)
        if not x.size:
            return empty_like(x)
        y, self.statistics = self._route.row_normalization_forward(x, gamma, beta, self.eps, self.centred)
        return y

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        x, gamma = inputs[0], inputs[1] if len(inputs) > 1 else None
        if not x.size:
            return zero_gradients(inputs)
        saved = self.statistics, self.centred, inputs[1].dtype if any(wanted) else None
        return self._route.row_normalization_backward(x, gamma, gys[0], *saved)

    def composed(self, x: Variable, gamma: Variable | None = None, beta: Variable | None = None) -> Variable:
        last = (x.ndim - 1,)
        normalized = unit_scaled(centred(widened(x), last) if self.centred else widened(x), last, self.eps)
        return cast(affine(normalized, gamma, beta, last), x.dtype)


class _GroupNormalization(FusedOperation):
    _lowered_by_autocast = ()

    def __init__(self, name: str, groups: int, eps: float) -> None:
        self.name, self.groups, self.eps = name, groups, checked_eps(name, eps)

    def compute(self, x: Array, gamma: Array, beta: Array) -> Array:
        check_parameters(self.name, x, x.shape[1:2], gamma=gamma, beta=beta)
        self._input_indexes_to_retain = (0, 1, 2)
        self._route = CHANNEL_ROUTES.choose(x)
        if not x.size:
            return empty_like(x)
        y, self.mean, self.inv_std = self._route.group_normalization_forward(x, gamma, beta, self.groups, self.eps)
        return y

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        x, gamma, _ = inputs
        if not x.size:
            return zero_gradients(inputs)
        return self._route.group_normalization_backward(x, gamma, gys[0], self.mean, self.inv_std, self.groups)

    def composed(self, x: Variable, gamma: Variable, beta: Variable) -> Variable:
        rows = reshape(widened(x), (x.shape[0], self.groups, math.prod(x.shape[1:]) // self.groups))
        normalized = _RowNormalization(self.name, self.eps, True)(rows)
        return cast(affine(reshape(normalized, x.shape), gamma, beta, (1,)), x.dtype)


def layer_normalization(x: Input, gamma: Input = None, beta: Input = None, eps: float = 1e-5) -> Variable:
    """`(x - mean) / sqrt(var + eps) * gamma + beta`, with the mean and the biased variance over the last axis.

    `x` is (..., size); `gamma` and `beta` are (size,) or None, and may be float32 beside half-precision `x`.
    """
    if gamma is None or beta is None:
        gamma, beta = scale_and_shift("layer_normalization", x, x.shape[-1:], gamma, beta)
    return _RowNormalization("layer_normalization", eps, True).apply((x, gamma, beta))[0]


def rms_normalization(x: Input, gamma: Input = None, eps: float = 1e-6) -> Variable:
    """`x / sqrt(mean(x * x) + eps) * gamma`, with the mean over the last axis.

    `x` is (..., size); `gamma` is (size,) or None, and may be float32 beside half-precision `x`.
    """
    if gamma is None:
        gamma = full_like("rms_normalization", x, x.shape[-1:], 1, x.dtype)
    return _RowNormalization("rms_normalization", eps, False).apply((x, gamma))[0]


def group_normalization(x: Input, groups: int, gamma: Input = None, beta: Input = None, eps: float = 1e-5) -> Variable:
    """Standardize each of `groups` runs of channels in each sample, then scale by `gamma` and shift by `beta`.

    `x` is (batch, channels, ...), and `gamma` and `beta` are (channels,) or None. The result has the dtype of `x`.
    """
    name = "group_normalization"
    groups = as_integer(name, "groups", groups)
    if checked(x).ndim < 2:
        raise invalid(name, "x of shape (batch, channels, ...)", x=x)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"{name}: groups must be a positive divisor of the {x.shape[1]} channels, got {groups}")
    if gamma is None or beta is None:
        gamma, beta = scale_and_shift(name, x, x.shape[1:2], gamma, beta)
    node = _GroupNormalization(name, groups, eps)
    if x.shape[1] <= groups * MAX_GROUP:
        return node.apply((x, gamma, beta))[0]
    check_parameters(name, x, x.shape[1:2], gamma=gamma, beta=beta)
    return node.composed(x, gamma, beta)


def instance_normalization(x: Input, gamma: Input = None, beta: Input = None, eps: float = 1e-5) -> Variable:
    """Standardize each channel of each sample, then scale by `gamma` and shift by `beta` where those are given.

    `x` is (batch, channels, ...) with at least one spatial axis, and `gamma` and `beta` are (channels,).
    """
    name = "instance_normalization"
    if checked(x).ndim < 3:
        raise invalid(name, "x of shape (batch, channels, ...) with at least one spatial axis", x=x)
    gamma, beta = scale_and_shift(name, x, x.shape[1:2], gamma, beta)
    return _GroupNormalization(name, max(x.shape[1], 1), eps).apply((x, gamma, beta))[0]
