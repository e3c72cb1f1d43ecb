"""Pooling by generated kernels, and the repair of cuDNN's max pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.cuda.ops import pooling_strips
from dynchain.backends.cuda.runtime.kernel import (
    THREADS,
    blocks,
    by_value,
    c_type,
    generated,
    load,
    serves_many_shapes,
    vector_width,
)
from dynchain.backends.layout import empty
from dynchain.backends.specs.layers import PoolingState
from dynchain.backends.specs.planes import outer_and_inner, plane_order, winner_dtype
from dynchain.utils._dtypes import Array, Shape
from dynchain.utils._geometry import Window

KernelSource = tuple[str, str, str, str]
"""`(in_params, out_params, operation, name)`, as for an ElementwiseKernel."""

_MOST_UNROLLED_CELLS = 64
_PLANES_TO_A_THREAD = 4
_WINDOWS_TO_A_REPAIRING_THREAD = 8


def _specialised(source: KernelSource, constants: dict[str, int], definitions: str) -> tuple[Any, list[str]]:
    """The kernel of `source` with `constants` built in, and the names of the numbers that it still takes."""
    in_params, out_params, operation, name = source
    arrays, numbers = [], []
    for qualifier, parameters in (("const ", in_params), ("", out_params)):
        for *raw, kind, parameter in map(str.split, parameters.split(",")):
            if raw:
                arrays.append(f"{qualifier}{kind}* __restrict__ {parameter}")
            elif parameter not in constants:
                numbers.append(parameter)
    text = f"""{definitions}
#include "pooling.cuh"
KERNEL {name}({", ".join([*arrays, "I threads", *[f"I {number}" for number in numbers]])}) {{
    {" ".join(f"constexpr I {constant} = {value};" for constant, value in constants.items())}
    const I i = thread_index();
    if (i >= threads) return;
    {operation}
}}"""
    return getattr(generated(text), name), numbers


@functools.lru_cache(1024)
def _plan(
    source: KernelSource,
    backward: bool,
    window: Window,
    mode: str,
    dtype: numpy.dtype,
    outer: int,
    inner: int,
    width: int,
) -> Callable[..., None]:
    """A function that launches `source` on its arrays. `width` is their `vector_width` along `inner`."""
    # A lone window has no stride, and with this one its cells look for no other.
    strides = [k if count == 1 else s for count, k, s in zip(window.out_size, window.ksize, window.stride)]
    cells = math.prod(window.ksize)
    unrolled = cells <= _MOST_UNROLLED_CELLS and 0 not in window.in_size + window.out_size
    lanes = width if width > 1 else _PLANES_TO_A_THREAD if unrolled else 1
    tile = [s if unrolled and s <= 3 else 1 for s in strides]
    tiles = [blocks(size + p, t) - p // t for size, p, t in zip(window.in_size, window.pad, tile)]
    groups = outer * inner // lanes if width > 1 else blocks(outer, lanes) * inner
    threads = groups * math.prod(tiles if backward else window.out_size)

    def per_axis(**values: Any) -> dict[str, int]:
        return {f"{name}_{axis}": value for name, each in values.items() for axis, value in enumerate(each)}

    constants = ({"inner": 1} if inner == 1 else {}) | (per_axis(tile=tile) if backward else {})
    shape = per_axis(ksize=window.ksize, stride=strides)
    numbers = {"outer": outer, "inner": inner, **shape}
    numbers |= per_axis(**{"in": window.in_size}, out=window.out_size, pad=window.pad, tiles=tiles)
    reach = [size + 2 * p + k + s for size, p, k, s in zip(window.in_size, window.pad, window.ksize, strides)]
    is_small = (outer + lanes) * inner * math.prod(
        map(max, window.in_size, window.out_size)
    ) + threads < 2**31 - THREADS
    is_long_sum = not unrolled and mode.startswith(("sum", "average"))
    definitions = f"""
using T = {c_type(dtype)};
using J = {c_type(winner_dtype(window.ksize))};
using I = {"int" if is_small and max(cells, *reach) < 2**30 else "Index"};
using A = {"double" if is_long_sum else "Acc<T>"};
constexpr int LANES = {lanes};
constexpr bool PACKED = {int(width > 1)}, UNROLLED = {int(unrolled)};
#define MODE {mode.upper()}"""
    kernel, names = _specialised(source, constants | shape if unrolled else constants, definitions)
    grid, arguments = blocks(threads), (threads, *[numbers[name] for name in names])
    return lambda *arrays: kernel(grid, THREADS, *arrays, *arguments)


def _launch(
    source: KernelSource, backward: bool, window: Window, mode: str, order: Shape | None, *arrays: Array
) -> None:
    present = [array for array in arrays if array is not None]
    outer, inner = outer_and_inner(present[0].shape, order)
    may_use_strips = not (order or serves_many_shapes()) and vector_width(16, *present) > 1
    strips = may_use_strips and pooling_strips.plan(backward, window, mode, present[0].dtype, outer)
    if strips:
        strips(*arrays) if backward else strips(arrays[0], *arrays[2:])
        return
    width = vector_width(inner, *present) if order else 1
    _plan(source, backward, window, mode, present[0].dtype, outer, inner, width)(*arrays)


class KernelPooling:
    """The generated-kernel route. Its methods are those of the NumPy route, backends/cpu/pooling.py.

    `generators` has the classes PoolingNDKernelForward and PoolingNDKernelBackward, which write the source.
    """

    def __init__(self, generators: Any) -> None:
        self._generators = generators

    def pooling_forward(
        self, x: Array, window: Window, mode: str, keep: bool = True
    ) -> tuple[Array, PoolingState | None]:
        order, shape = plane_order(x), x.shape[:2] + window.out_size
        y = empty(x, shape, x.dtype, order)
        winners = empty(x, shape, winner_dtype(window.ksize), order) if keep and mode == "max" else None
        source = self._generators.PoolingNDKernelForward.generate(window.ndim)
        _launch(source, False, window, mode, order, x if order else array_ops.dense(x), None, y, winners)
        return y, PoolingState(order, winners) if keep else None

    def pooling_backward(self, x: Array, y: Array, saved: PoolingState, gy: Array, window: Window, mode: str) -> Array:
        order, winners = saved
        gx = empty(gy, gy.shape[:2] + window.in_size, gy.dtype, order)
        source = self._generators.PoolingNDKernelBackward.generate(window.ndim)
        _launch(source, True, window, mode, order, array_ops.dense(gy, order), winners, gx)
        return gx

    def pooling_pick(self, x: Array, saved: PoolingState, values: Array, window: Window) -> Array:
        """After cuDNN's forward pass, which saves no winners, the same kernel finds them in x."""
        order, winners = saved
        y = empty(values, values.shape[:2] + window.out_size, values.dtype, order)
        mode, x = ("pick_at_max", array_ops.dense(x, order)) if winners is None else ("pick_at_winners", None)
        source = self._generators.PoolingNDKernelForward.generate(window.ndim)
        _launch(source, False, window, mode, order, x, array_ops.dense(values, order), y, winners)
        return y

    def checked_winners(self, operation: str, values: Array, winners: Array, window: Window) -> tuple[Array, Array]:
        order = plane_order(values)
        values, winners = array_ops.dense(values, order), array_ops.dense(winners, order)
        checked = [empty(values, values.shape, dtype, order) for dtype in (values.dtype, winner_dtype(window.ksize))]
        module = load("layers/pooling_winners.cu", T=values.dtype, Given=winners.dtype, J=checked[1].dtype)
        limits = values.size, math.prod(window.ksize), faults.mailbox(operation, "index")
        module.check_winners(blocks(values.size), THREADS, values, winners, *checked, *limits)
        return checked[0], checked[1]


@functools.lru_cache(1024)
def _repair_plan(shape: Shape, dtype: numpy.dtype, order: Shape | None, window: Window) -> tuple[Any, int, Array]:
    outer, inner = outer_and_inner(shape, order)
    axes = list(zip(window.in_size, window.out_size, window.ksize, window.stride, window.pad))
    axes = [(1, 1, 1, 1, 0)] * (3 - window.ndim) + axes
    windows = outer * inner * math.prod(window.out_size)
    module = load("layers/pooling_repair.cu", T=dtype, WINDOWS=_WINDOWS_TO_A_REPAIRING_THREAD)
    geometry = by_value([windows, inner, *[value for axis in axes for value in axis]])
    return module, blocks(windows, THREADS * _WINDOWS_TO_A_REPAIRING_THREAD), geometry


def repair_maxima(x: Array, y: Array, window: Window, order: Shape | None) -> None:
    """Put right, in cuDNN's y, the windows whose maximum is -inf. Arrays are dense in `order`."""
    module, grid, geometry = _repair_plan(x.shape, x.dtype, order, window)
    module.repair_maxima(grid, THREADS, x, y, geometry)


def repair_gradient(x: Array, y: Array, gy: Array, gx: Array, window: Window, order: Shape | None) -> None:
    """Put right, in cuDNN's gx, the cells of the windows whose maximum is NaN or -inf."""
    module, grid, geometry = _repair_plan(x.shape, x.dtype, order, window)
    module.repair_gradient(grid, THREADS, x, y, gy, gx, geometry)
