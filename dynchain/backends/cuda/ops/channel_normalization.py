"""Batch and group normalization by generated kernels, in one to three launches a pass, with repeatable bits.

Saved statistics are float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import copy_into, dense, rearranged
from dynchain.backends.cuda.codegen.reduction import MAX_NARROW_ACCESSES, NARROW
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    HOST_BOUND_BYTES,
    THREADS,
    Kernel,
    Module,
    blocks,
    by_value,
    ceil_power_of_two,
    is_eager,
    load,
    prefers_few_forms,
)
from dynchain.backends.cuda.runtime.workspace import cells, scratch
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import inverse_deviation, rsqrt
from dynchain.backends.layout import lies_in
from dynchain.backends.specs import spelled_out
from dynchain.backends.specs.channels import MAX_GROUP, ChannelAxis, ChannelView, channel_view, view_of_channels
from dynchain.utils._dtypes import Array, Shape, accumulator, float64, is_half

_SUM_AND_APPLY, _SUM, _APPLY, _APPLY_FIXED = range(4)
_RESIDENT_BLOCKS = 2  # On each multiprocessor, as the kernels' launch bounds promise.
_MIN_ACCESSES = 4  # To a thread: fewer do not pay for a block's sums.
_MAX_ACCESSES_IN_ONE_LAUNCH = 8
_MAX_GATHERED = 8 * THREADS  # Partial sums that every block can add up faster than `fold` launches.
_FOLD_SPAN = 8


class _Tiling(NamedTuple):
    """A block takes `tile_channels` channels, in `span` places (a power of two). The accesses to a channel's cells are
    dealt out to `lanes` threads in each of `parts` blocks; `fields` tells a thread how many it gets, and how far apart.
    """

    module: Module
    grid: tuple[int, int]
    statistics: int
    fields: Any
    stages: tuple[tuple[int, int] | None, ...]
    """Each launch's stage and number of parts, with None for `fold`."""
    partials: int
    """The numbers that the launches leave for each other."""


@functools.lru_cache(4096)
def _tiling(sizes: Shape, groups: int | None, aligned: bool, is_eager: bool, device: int, *dtypes: Any) -> _Tiling:
    """`dtypes` are those of x, of gamma and of the running statistics."""
    samples, outer, channels, inner = sizes
    last, group, itemsize = inner == 1, 1 if groups is None else channels // groups, dtypes[0].itemsize
    vector = math.gcd(16 // itemsize if aligned else 1, channels if last else inner)
    if last and math.lcm(vector, group) > MAX_GROUP:
        vector = math.gcd(vector, group)
    plane = 1 if last else inner // vector
    rows, unit = outer * plane, math.lcm(vector, group) if last else group
    own = vector if last else 1
    # Channels with few cells go many to a block.
    span = own * max(THREADS // ceil_power_of_two(blocks(rows, _MIN_ACCESSES)), 1)
    if last:
        span = max(span, _contiguous_channels(channels, itemsize, math.prod(sizes) * itemsize))
    span = max(min(span, THREADS, ceil_power_of_two(channels)), ceil_power_of_two(unit))
    narrow = min(span, max(NARROW * own, ceil_power_of_two(unit)))
    waits_for_host = is_eager and last and 2 * math.prod(sizes) * itemsize <= HOST_BOUND_BYTES
    if is_one_launch := waits_for_host and vector > 1 and rows <= MAX_NARROW_ACCESSES * THREADS * own // narrow:
        span = narrow if rows > _MAX_ACCESSES_IN_ONE_LAUNCH * THREADS * own // span else span
    lanes, tile_channels = THREADS * own // span, span - span % unit
    tiles = blocks(channels, tile_channels)
    parts = 1 if is_one_launch else _parts(samples * tiles, blocks(rows, lanes))
    step_in_outer, step_in_plane = divmod(parts * lanes, plane)
    step = step_in_outer * channels * inner + step_in_plane * vector
    fields = by_value([*sizes, group, span, tile_channels, tiles, *divmod(rows, parts * lanes), step, step_in_plane])
    module = load("layers/channel_normalization.cu", **dict(zip("TPS", dtypes)), VEC=vector, LAST=last)
    grid, statistics = (samples * tiles, parts), samples * channels
    if parts == 1:
        return _Tiling(module, grid, statistics, fields, ((_SUM_AND_APPLY, 1),), 0)
    rest = (None, (_APPLY, 1)) if parts * span > _MAX_GATHERED else ((_APPLY, parts),)
    return _Tiling(module, grid, statistics, fields, ((_SUM, parts), *rest), 4 * parts * statistics)  # As Moments.


def _contiguous_channels(channels: int, itemsize: int, total_bytes: int) -> int:
    """Narrow tiles leave fewer partial sums, which suits an array in the cache; main memory wants long runs."""
    span = (32 if total_bytes <= 4 << 20 else 128 if total_bytes <= 32 << 20 else 512) // itemsize
    while span * itemsize > 64 and blocks(channels, span) * span > 1.25 * channels:
        span //= 2
    return span


def _parts(tiles: int, accesses: int) -> int:
    if accesses <= _MAX_ACCESSES_IN_ONE_LAUNCH:
        return 1
    places = _RESIDENT_BLOCKS * runtime.multiprocessors()
    # One wave of blocks where the tiles nearly divide it; otherwise several, so that the last one matters less.
    waves = 1 if 8 * tiles <= places else 3
    return max(min(waves * places // tiles, accesses // _MIN_ACCESSES), 1)


def _in_view(array: Array, view: ChannelView) -> Array:
    return array if array.strides == view.strides else dense(array, view.order)


def _on_arrays(kernel: Kernel, columns: int, rows: int, block: int, args: tuple) -> None:
    """`Kernel.launch`, for arrays in place of addresses."""
    kernel((columns, rows), block, *args)


def _partials(tiling: _Tiling, dtype: numpy.dtype) -> Any:
    return cells(tiling.partials, accumulator(dtype), True) if tiling.partials else None


def _sum_and_apply(launch: Callable[..., None], kernel: Kernel, fold: Kernel, tiling: _Tiling, args: tuple) -> None:
    """`args` are the kernel's, from its partial sums on."""
    _, (tiles, parts), statistics, fields, stages, _ = tiling
    for stage in stages:
        if stage is None:
            _fold(launch, fold, args[0], statistics, parts)
        else:
            launch(kernel, tiles, parts, THREADS, (fields,) + stage + args)


def _fold(launch: Callable[..., None], fold: Kernel, sums: Any, length: int, parts: int, *targets: Array) -> None:
    launch(fold, blocks(length, _FOLD_SPAN), 1, THREADS, (sums, length, parts, _FOLD_SPAN, *targets))


def _forward(
    view: ChannelView,
    groups: int | None,
    x: Array,
    gamma: Array,
    beta: Array,
    eps: float,
    running: tuple[Array, Array] = (None, None),
    decay: float | None = 0,
) -> tuple[Array, Array, Array]:
    """With `decay` None, x is normalized by the running statistics, and none are returned."""
    x, gamma, beta = _in_view(x, view), dense(gamma), dense(beta)
    if scope.fusing is not None:
        return spelled_out.channel_normalization_forward(view, groups, x, gamma, beta, eps, running, decay)
    dtype, running_dtype = x.dtype, (gamma if running[0] is None else running[0]).dtype
    aligned = not (runtime.pointer(x) & 15 or prefers_few_forms())
    tiling = _tiling(view.sizes, groups, aligned, is_eager(), runtime.device_id(), dtype, gamma.dtype, running_dtype)
    module, y = tiling.module, runtime.empty(x.shape, dtype, None, view.strides)
    if decay is None:
        args: tuple = x, gamma, beta, y, None, None, *running, eps, 0
        module.forward(tiling.grid, THREADS, tiling.fields, _APPLY_FIXED, 0, None, *args)
        return y, None, None
    mean, inv_std = cells(tiling.statistics, float64), cells(tiling.statistics, float64)
    args = _partials(tiling, dtype), x, gamma, beta, y, mean, inv_std, *running, eps, decay
    _sum_and_apply(_on_arrays, module.forward, module.fold_moments, tiling, args)
    return y, mean, inv_std


def _backward(
    view: ChannelView,
    groups: int | None,
    x: Array,
    gamma: Array,
    gy: Array,
    mean: Any,
    inv_std: Array,
    fixed: bool = False,
) -> tuple[Array, ...]:
    x, gy, gamma = _in_view(x, view), _in_view(gy, view), dense(gamma)
    if hasattr(mean, "rest"):  # Forward was recorded, even if this is not.
        return spelled_out.channel_normalization_backward(view, groups, x, gamma, gy, mean, inv_std)
    dtype, shape, kind = x.dtype, gamma.shape, gamma.dtype
    aligned = not ((runtime.pointer(x) | runtime.pointer(gy)) & 15 or prefers_few_forms())
    tiling = _tiling(view.sizes, groups, aligned, is_eager(), runtime.device_id(), dtype, kind, kind)
    module, gx = tiling.module, runtime.empty(x.shape, dtype, None, view.strides)
    ggamma, gbeta = runtime.empty(shape, kind), runtime.empty(shape, kind)
    samples, _, channels, _ = view.sizes
    of_samples = cells(2 * tiling.statistics, accumulator(dtype)) if samples > 1 else None
    args = _partials(tiling, dtype), x, gy, gamma, mean, inv_std, gx, ggamma, gbeta, of_samples, fixed
    _sum_and_apply(_on_arrays, module.backward, module.fold_sums, tiling, args)
    if samples > 1:
        _fold(_on_arrays, module.fold_samples, of_samples, channels, samples, ggamma, gbeta)
    return gx, ggamma, gbeta


class _EagerLayer:
    """Batch normalization for an eager step, by address. x is aligned and lies in its view; vectors are contiguous."""

    def __init__(self, shape: Shape, dtype: numpy.dtype, view: ChannelView, tiling: _Tiling) -> None:
        self._like_x, self._view = (shape, dtype, None, view.strides), view
        self._row, self._scratch = 8 * tiling.statistics, tiling.partials * accumulator(dtype).itemsize
        module = tiling.module
        self._forward = Kernel.launch, module.forward, module.fold_moments, tiling
        self._backward = Kernel.launch, module.backward, module.fold_sums, tiling

    def forward(self, x: Array, vectors: tuple[Array, ...], eps: float, decay: float) -> tuple[Array, Any, Any]:
        """`vectors` are gamma, beta and the running statistics. Gives y, the layer, and the statistics' memory."""
        y, statistics, pointer = runtime.empty(*self._like_x), runtime.allocate(2 * self._row), runtime.pointer
        (gamma, beta, old_mean, old_var), mean, room = map(pointer, vectors), statistics.ptr, scratch(self._scratch)
        args = room.ptr, pointer(x), gamma, beta, pointer(y), mean, mean + self._row, old_mean, old_var, eps, decay
        _sum_and_apply(*self._forward, args)
        return y, self, statistics

    def backward(self, x: Array, gamma: Array, gy: Array, statistics: Any) -> tuple[Array, ...]:
        empty, pointer, shape, kind = runtime.empty, runtime.pointer, gamma.shape, gamma.dtype
        if pointer(gy := _in_view(gy, self._view)) & 15:
            gy = rearranged(gy, gy.dtype, self._view.order)
        gradients = empty(*self._like_x), empty(shape, kind), empty(shape, kind)
        mean, room = statistics.ptr, scratch(self._scratch)
        args = room.ptr, pointer(x), pointer(gy), pointer(gamma), mean, mean + self._row, *map(pointer, gradients), 0, 0
        _sum_and_apply(*self._backward, args)
        return gradients


@functools.lru_cache(4096)
def _eager_layer(
    shape: Shape, strides: Shape, channel_axis: ChannelAxis, device: int, *dtypes: numpy.dtype
) -> _EagerLayer | None:
    view = view_of_channels(shape, strides, itemsize := dtypes[0].itemsize, channel_axis, False)
    if not lies_in(view.order, shape, strides, itemsize):
        return None
    return _EagerLayer(shape, dtypes[0], view, _tiling(view.sizes, None, True, True, device, *dtypes))


def batch_normalization_forward_training(
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array,
    running_var: Array,
    eps: float,
    decay: float,
    channel_axis: ChannelAxis = 1,
) -> tuple[Array, Array, Array]:
    """y, and the two things that backward needs. The running statistics, if given, are updated in place."""
    vectors = gamma, beta, running_mean, running_var
    if running_mean is not None and is_eager() and all(map(runtime.is_contiguous, vectors)):
        signature = x.shape, x.strides, channel_axis, runtime.device_id(), x.dtype, gamma.dtype, running_mean.dtype
        if not runtime.pointer(x) & 15 and (layer := _eager_layer(*signature)):
            return layer.forward(x, vectors, eps, decay)
    running = (None, None) if running_mean is None else (dense(running_mean), dense(running_var))
    view = channel_view(x, channel_axis, False)
    results = _forward(view, None, x, gamma, beta, eps, running, decay)
    if running[0] is not running_mean:
        copy_into(running_mean, running[0])
    if running[1] is not running_var:
        copy_into(running_var, running[1])
    return results


def batch_normalization_backward(
    x: Array,
    gamma: Array,
    gy: Array,
    mean: Any,
    inv_std: Any,
    eps: float,
    channel_axis: ChannelAxis = 1,
) -> tuple[Array, ...]:
    """The gradients of x, gamma and beta. After an eager forward, `mean` and `inv_std` are its layer and memory."""
    if type(mean) is _EagerLayer:
        return mean.backward(x, gamma, gy, inv_std)
    return _backward(channel_view(x, channel_axis, False), None, x, gamma, gy, mean, inv_std)


def batch_normalization_forward_inference(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, eps: float, channel_axis: ChannelAxis = 1
) -> Array:
    view = channel_view(x, channel_axis, False)
    return _forward(view, None, x, gamma, beta, eps, (dense(mean), dense(var)), None)[0]


@formula
def _saved_statistics(mean: Any, var: Any, eps: Any) -> Any:
    return mean, rsqrt(var + eps)


@formula
def _saved_half_statistics(mean: Any, var: Any, eps: Any) -> Any:
    return mean, inverse_deviation(var + eps)


def batch_normalization_backward_inference(
    x: Array, gamma: Array, gy: Array, mean: Array, var: Array, eps: float, channel_axis: ChannelAxis = 1
) -> tuple[Array, ...]:
    """As `batch_normalization_backward`, under fixed statistics."""
    saved = _saved_half_statistics if is_half(var.dtype) else _saved_statistics
    mean, inv_std = saved(dense(mean), dense(var), eps, dtype=float64)
    return _backward(channel_view(x, channel_axis, False), None, x, gamma, gy, mean, inv_std, True)


def group_normalization_forward(
    x: Array, gamma: Array, beta: Array, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """y, the mean and 1 / sqrt(variance + eps), for groups of up to `MAX_GROUP` channels."""
    return _forward(channel_view(x, 1, True), groups, x, gamma, beta, eps)


def group_normalization_backward(
    x: Array, gamma: Array, gy: Array, mean: Array, inv_std: Array, groups: int
) -> tuple[Array, ...]:
    """The gradients of x, gamma and beta."""
    return _backward(channel_view(x, 1, True), groups, x, gamma, gy, mean, inv_std)
