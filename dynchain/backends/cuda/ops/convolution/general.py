"""Convolution by generated kernels: im2col around matrix products, and a direct sum for depthwise filters."""

import functools
import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops.convolution import depthwise
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    Module,
    blocks,
    by_value,
    c_type,
    ceil_power_of_two,
    generated,
)
from dynchain.backends.layout import empty, image_order, is_channels_last
from dynchain.backends.specs.columns import ColumnConvolution, converted
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.utils._dtypes import Array, Shape, accumulator
from dynchain.utils._geometry import Window

_COLUMN_BUDGET = 1 << 26
# The depthwise filter gradient keeps a sum for each tap and channel of a thread in registers.
_MAX_SUMS, _WIDEST_SUMS = 100, 4
_MAX_DEPTHWISE_TAPS = 64

_HEADER = """using T = {image};
using Column = {columns};
using I = {index};
constexpr int NDIM = {ndim}, TAPS = {taps}, VEC = {width};
__device__ constexpr int ksize(int axis) {{ return {ksize}; }}
__device__ constexpr int known_stride(int axis) {{ return {stride}; }}
#include "{filename}"
"""


class _Plan(NamedTuple):
    module: Module
    width: int
    structs: tuple[bytes, ...]
    """The Geometry, then each array's Strides."""


def _strides(group_size: int, kind: str, shape: Shape, strides: Shape, dtype: numpy.dtype) -> list[int]:
    """The fields of window.cuh's Strides, for an 'image', depthwise 'filters' or 'columns'."""
    steps = [step // dtype.itemsize if n > 1 else 0 for n, step in zip(shape, strides)]
    missing = [0] * (len(shape) - 2)
    if kind == "image":
        return [steps[0], steps[1] * group_size, steps[1], *missing, *steps[2:]]
    return [0, 0, steps[0], *steps[2:], *missing] if kind == "filters" else steps


def _by_axis(values: Shape) -> str:
    return "".join(f"axis == {axis} ? {value} : " for axis, value in enumerate(values)) + "1"


@functools.lru_cache(2048)
def _cached_plan(filename: str, window: Window, group_size: int, widest: int, arrays: tuple[Any, ...]) -> _Plan:
    (_, (batch, channels, *_), _, dtype), (*_, column_dtype) = arrays[0], arrays[-1]
    strides = [_strides(group_size, *array) for array in arrays]
    last, width = strides[0][2] == 1, 16 // dtype.itemsize
    steps = [step for each in strides for step in each[:2] + each[3:]]
    width = math.gcd(width, group_size, *steps) if all(each[2] == 1 for each in strides) else 1
    while width > max(widest, 1):
        width //= 2
    extents = [sum(n * abs(step) for n, step in zip(shape, steps)) // kind.itemsize for _, shape, steps, kind in arrays]
    extents += [math.prod(shape) for _, shape, _, _ in arrays]
    extents += [size + out * s + abs(p) + k * d for size, out, k, s, p, d in zip(*window)]
    source = _HEADER.format(
        image=c_type(dtype),
        columns=c_type(column_dtype),
        index="int" if max(extents) < 2**31 - THREADS else "Index",
        ndim=window.ndim,
        taps=math.prod(window.ksize),
        width=width,
        ksize=_by_axis(window.ksize),
        stride=_by_axis(window.stride) if filename == "layers/depthwise.cu" else 0,  # Its divisions would set the pace.
        filename=filename,
    )
    axes = (*window.in_size, *window.out_size, *window.stride, *window.pad, *window.dilate)
    geometry = by_value([batch, channels, group_size, last, *axes])
    return _Plan(generated(source), width, (geometry, *map(by_value, strides)))


def _plan(filename: str, window: Window, group_size: int, *arrays: tuple[str, Array], widest: int = 16) -> _Plan:
    """The kernels and structs for arrays of the given kinds. The first is an image, whose layout the threads follow."""
    if any(runtime.pointer(array) % 16 for _, array in arrays):
        widest = 1
    described = tuple([(kind, array.shape, array.strides, array.dtype) for kind, array in arrays])
    return _cached_plan(filename, window, group_size, widest, described)


def has_direct_kernels(filters: int, channels: int, spec: ConvolutionSpec) -> bool:
    """Whether the convolution is depthwise, with a window that suits the tiled kernels or else `depthwise.cu`."""
    taps = math.prod(spec.window.ksize)
    suits = taps <= _MAX_DEPTHWISE_TAPS or depthwise.suits(spec.window)
    return filters == channels == spec.groups > 1 and taps > 1 and suits


def _is_depthwise(image: Array, filters: int, channels: int, spec: ConvolutionSpec) -> bool:
    return has_direct_kernels(filters, channels, spec) and image.size * math.prod(spec.window.in_size) > 0


def _depthwise(kernel: str, x: Array, W: Array, y: Array, window: Window, threads: int) -> None:
    W = converted(W, x.dtype, (*range(1, W.ndim), 0) if is_channels_last(x) else None)
    plan = _plan("layers/depthwise.cu", window, x.shape[1], ("image", x), ("filters", W), ("image", y))
    getattr(plan.module, kernel)(blocks(threads // plan.width), THREADS, x, W, y, *plan.structs)


def _filter_sums(x: Array, gy: Array, window: Window) -> Array:
    channels = x.shape[1]
    widest = min(_MAX_SUMS // math.prod(window.ksize), _WIDEST_SUMS)
    plan = _plan("layers/depthwise.cu", window, channels, ("image", x), ("image", gy), widest=widest)
    vectors, windows = channels // plan.width, gy.size // channels
    width = math.gcd(vectors, 32) if vectors % 4 == 0 else min(ceil_power_of_two(vectors), 32)
    width = width if is_channels_last(x) else 1
    tiles = blocks(vectors, width)
    count = min(blocks(6 * runtime.multiprocessors(), tiles), blocks(windows, 16 * THREADS // width))
    parts = runtime.empty((count, channels, 1, *window.ksize), accumulator(x.dtype))
    plan.module.depthwise_backward_filter((tiles, count), THREADS, x, gy, parts, windows, width, *plan.structs)
    return parts


class KernelConvolution(ColumnConvolution):
    def im2col(self, x: Array, columns: Array, window: Window) -> None:
        plan = _plan("layers/im2col.cu", window, columns.shape[2], ("image", x), ("columns", columns))
        threads = columns.size // math.prod(window.ksize) // plan.width
        plan.module.im2col(blocks(threads), THREADS, x, columns, *plan.structs)

    def col2im(self, columns: Array, x: Array, window: Window) -> None:
        plan = _plan("layers/im2col.cu", window, columns.shape[2], ("image", x), ("columns", columns))
        plan.module.col2im(blocks(x.size // plan.width), THREADS, x, columns, *plan.structs)

    def column_budget(self, W_size: int) -> int:
        return _COLUMN_BUDGET

    def product_dtype(self, dtype: numpy.dtype) -> numpy.dtype:
        return dtype

    def prefers_channels_last(self, image: Array, channels: int, window: Window) -> bool:
        return is_channels_last(image)

    def convolution_forward(self, x: Array, W: Array, spec: ConvolutionSpec) -> Array:
        if not _is_depthwise(x, W.shape[0], x.shape[1], spec):
            return super().convolution_forward(x, W, spec)
        if depthwise.suits(spec.window):
            return depthwise.forward(x, W, spec.window)
        y = empty(x, (*x.shape[:2], *spec.window.out_size), x.dtype, image_order(x))
        _depthwise("depthwise_forward", x, W, y, spec.window, y.size)
        return y

    def convolution_backward_data(self, W: Array, gy: Array, spec: ConvolutionSpec) -> Array:
        if not _is_depthwise(gy, W.shape[0], W.shape[1] * spec.groups, spec):
            return super().convolution_backward_data(W, gy, spec)
        if depthwise.suits(spec.window):
            return depthwise.backward_data(W, gy, spec.window)
        gx = empty(gy, (*gy.shape[:2], *spec.window.in_size), gy.dtype, image_order(gy))
        _depthwise("depthwise_backward_data", gx, W, gy, spec.window, gx.size)
        return gx

    def convolution_backward_filter(self, x: Array, gy: Array, spec: ConvolutionSpec, W_dtype: numpy.dtype) -> Array:
        window, channels = spec.window, x.shape[1]
        if not (gy.size and _is_depthwise(x, gy.shape[1], channels, spec)):
            return super().convolution_backward_filter(x, gy, spec, W_dtype)
        parts = (depthwise.filter_sums if depthwise.suits(window) else _filter_sums)(x, gy, window)
        if len(parts) == 1:
            return array_ops.cast(parts[0], W_dtype)
        return array_ops.reduce(parts, "sum", (0,), dtype=W_dtype)
