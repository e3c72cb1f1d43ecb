"""Batch and group normalization by generated kernels, in one to three launches a pass, with repeatable bits.

Saved statistics are float64.
"""

import functools
import math
from typing import Any, NamedTuple

from dynchain.backends.array_ops import copy_into, dense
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
)
from dynchain.backends.cuda.runtime.workspace import cells
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import inverse_deviation, rsqrt
from dynchain.backends.specs import spelled_out
from dynchain.backends.specs.channels import MAX_GROUP, ChannelAxis, ChannelView, channel_view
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
    folds: bool
    fields: Any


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
    return _Tiling(module, (samples * tiles, parts), samples * channels, parts * span > _MAX_GATHERED, fields)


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


def _sum_and_apply(kernel: Kernel, fold: Kernel, tiling: _Tiling, arrays: tuple[Any, ...], *numbers: Any) -> None:
    _, grid, statistics, folds, fields = tiling
    partials, stages = None, [(_SUM_AND_APPLY, 1)]
    if (parts := grid[1]) > 1:
        partials = cells(4 * parts * statistics, accumulator(arrays[0].dtype), True)  # Moments are the larger.
        stages = [(_SUM, parts), (_APPLY, 1 if folds else parts)]
    pointer = runtime.pointer
    addresses = scope.recorder is None and [0 if x is None else pointer(x) for x in (partials, *arrays)]
    for stage in stages:
        if folds and stage[0] == _APPLY:
            _fold(fold, partials, statistics, parts)
        if addresses:
            kernel.launch(*grid, THREADS, (fields, *stage, *addresses, *numbers))
        else:
            kernel(grid, THREADS, fields, *stage, partials, *arrays, *numbers)


def _fold(fold: Kernel, sums: Array, length: int, parts: int, *targets: Array) -> None:
    fold(blocks(length, _FOLD_SPAN), THREADS, sums, length, parts, _FOLD_SPAN, *targets)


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
    aligned = not runtime.pointer(x) & 15
    tiling = _tiling(view.sizes, groups, aligned, is_eager(), runtime.device_id(), dtype, gamma.dtype, running_dtype)
    module, y = tiling.module, runtime.empty(x.shape, dtype, None, view.strides)
    if decay is None:
        args = x, gamma, beta, y, None, None, *running, eps, 0
        module.forward(tiling.grid, THREADS, tiling.fields, _APPLY_FIXED, 0, None, *args)
        return y, None, None
    mean, inv_std = cells(tiling.statistics, float64), cells(tiling.statistics, float64)
    _sum_and_apply(
        module.forward, module.fold_moments, tiling, (x, gamma, beta, y, mean, inv_std, *running), eps, decay
    )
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
    dtype, shape, kind, aligned = x.dtype, gamma.shape, gamma.dtype, not (runtime.pointer(x) | runtime.pointer(gy)) & 15
    tiling = _tiling(view.sizes, groups, aligned, is_eager(), runtime.device_id(), dtype, kind, kind)
    module, gx = tiling.module, runtime.empty(x.shape, dtype, None, view.strides)
    ggamma, gbeta = runtime.empty(shape, kind), runtime.empty(shape, kind)
    samples, _, channels, _ = view.sizes
    of_samples = cells(2 * tiling.statistics, accumulator(dtype)) if samples > 1 else None
    arrays = x, gy, gamma, mean, inv_std, gx, ggamma, gbeta, of_samples
    _sum_and_apply(module.backward, module.fold_sums, tiling, arrays, fixed)
    if samples > 1:
        _fold(module.fold_samples, of_samples, channels, samples, ggamma, gbeta)
    return gx, ggamma, gbeta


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
    """y, the mean and 1 / sqrt(variance + eps). The running statistics, if given, are updated in place."""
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
    mean: Array,
    inv_std: Array,
    eps: float,
    channel_axis: ChannelAxis = 1,
) -> tuple[Array, ...]:
    """The gradients of x, gamma and beta."""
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
