"""Array work that every operation needs, on either device. On a GPU it runs dynchain's own kernels, which keep
channels-last, know bfloat16, and cost the host less than CuPy's."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends.buffers import FEWEST_POOLED, host_empty, pooled_like, touch_blas_buffers
from dynchain.backends.cuda.codegen import reduction
from dynchain.backends.cuda.codegen.elementwise import convert, evaluate_arrays, evaluate_at
from dynchain.backends.cuda.runtime import blas
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import is_eager
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import equal, not_equal, unless_overflowed
from dynchain.backends.layout import array_module, axis_order, empty, lies_in
from dynchain.utils._dtypes import Array, Shape, accumulator, float32, is_floating

_QUICK_TO_FETCH = 32 << 20  # Sooner than the kernels that compare are built.
_broadcast_shapes = functools.lru_cache(4096)(numpy.broadcast_shapes)
_UFUNCS: dict[str, Any] = {"sum": numpy.add, "prod": numpy.multiply, "max": numpy.maximum, "min": numpy.minimum}


@formula
def _copy(x: Any) -> Any:
    return x


COPY = _copy


@formula
def _assign(target: Any, value: Any) -> Any:
    return value


@formula
def _differs(a: Any, b: Any) -> Any:
    return not_equal(a, b) & (equal(a, a) | equal(b, b))


@formula
def is_counted(label: Any, ignored: Any) -> Any:
    return not_equal(label, ignored)


overflow_as_nan = formula(unless_overflowed)


@formula
def add(a: Any, b: Any) -> Any:
    return a + b


@formula
def multiply(a: Any, b: Any) -> Any:
    return a * b


def added(a: Array, b: Array) -> Array:
    """`a + b`, for one shape and one floating-point dtype."""
    if not isinstance(a, runtime.host_types):
        return evaluate_arrays(add, (a, b))[0]
    return a + b if a.itemsize > 2 and a.ndim and a.size < FEWEST_POOLED else add(a, b)


def add_into(total: Array, x: Array) -> None:
    """`total += x`, for one shape and one floating-point dtype."""
    if not isinstance(total, runtime.host_types):
        evaluate_arrays(add, (total, x, total))
    elif total.itemsize > 2:
        numpy.add(total, x, out=total)
    else:
        add(total, x, out=total)


def copy_into(target: Array, source: Array) -> Array:
    """Write `source`, broadcast and cast, into `target`, and return that."""
    if isinstance(target, runtime.host_types):
        target[...] = source
    else:
        evaluate_arrays(_copy, (source, target))
    return target


def copy_many(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    """Copy, and cast, each source into its target. Contiguous pairs take one launch between them."""
    pairs = list(zip(targets, sources, strict=True))
    if pairs and on_gpu(targets[0]):
        _assign.update_many(pairs, (), (0,))
        return
    for target, source in pairs:
        target[...] = source


def cast(x: Array, dtype: numpy.dtype) -> Array:
    """`x` in `dtype` and in its own layout; `x` itself if it has that dtype."""
    if x.dtype == dtype:
        return x
    if isinstance(x, runtime.host_types):
        return x.astype(dtype)
    return convert(_copy, x, dtype, None) if runtime.is_contiguous(x) else _copy.evaluate((x,), (), dtype)[0]


def copy(x: Array) -> Array:
    """A dense copy, in the same layout."""
    if on_gpu(x):
        return _copy(x)
    return x.copy("K") if (target := pooled_like(x)) is None else copy_into(target, x)


def dense(x: Array, order: Shape | None = None) -> Array:
    """`x` with no gaps and its axes in `order` (C order by default); `x` itself if it is so already."""
    if order is None:
        if x.flags.c_contiguous if isinstance(x, runtime.host_types) else runtime.is_contiguous(x):
            return x
    elif lies_in(order, x.shape, x.strides, x.itemsize):
        return x
    return rearranged(x, x.dtype, order)


def converted(x: Array, dtype: numpy.dtype, order: Shape | None = None) -> Array:
    """`x` in `dtype` and dense in `order`, by one copy at most."""
    return dense(x, order) if x.dtype == dtype else rearranged(x, dtype, order)


def rearranged(x: Array, dtype: numpy.dtype, order: Shape | None) -> Array:
    """A new array in `dtype`, dense in `order`."""
    if isinstance(x, runtime.host_types):
        return copy_into(empty(x, x.shape, dtype, order), x)
    return convert(_copy, x, dtype, order)


def differ(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape hold different values, NaN being equal to NaN. This waits for the device."""
    if hasattr(a, "get") and a.nbytes <= _QUICK_TO_FETCH and a.flags.c_contiguous and b.flags.c_contiguous:
        return a.get().tobytes() != b.get().tobytes()
    return bool(a.size and reduce(_differs(a, b, dtype=float32), "max", tuple(range(a.ndim))))


def reshape(x: Array, shape: Shape) -> Array:
    """`x.reshape(shape)`, with any copy made by dynchain's kernel."""
    if isinstance(x, runtime.host_types) or runtime.is_contiguous(x):
        return x.reshape(shape)
    return (x if _can_view(x.shape, x.strides, shape) else dense(x)).reshape(shape)


@functools.lru_cache(4096)
def _can_view(shape: Shape, strides: Shape, target: Shape) -> bool:
    """Whether `target` keeps a boundary between axes wherever the memory has a gap or a turn."""
    axes = [(n, step) for n, step in zip(shape, strides) if n != 1]
    sizes = itertools.accumulate((n for n, _ in axes), operator.mul)
    gaps = {size for size, (_, outer), (n, step) in zip(sizes, axes, axes[1:]) if outer != n * step}
    return -1 not in target and gaps <= set(itertools.accumulate(target, operator.mul))


def fill(target: Array, value: Any) -> Array:
    if on_gpu(target):
        return _assign(target, value, out=target)
    target.fill(value)
    return target


def full(like: Array, shape: Shape, value: float, dtype: Any, order: Shape | None = None) -> Array:
    """An array of `value` on the device of `like`."""
    return fill(empty(like, shape, dtype, order), value)


def zeros(like: Array, shape: Shape, dtype: Any, order: Shape | None = None) -> Array:
    return full(like, shape, 0, dtype, order)


def arange(like: Array, count: int, dtype: Any) -> Array:
    """0, 1, ... on the device of `like`."""
    if scope.fusing is None or not (count and on_gpu(like)):
        return array_module(like).arange(count, dtype=dtype)
    y = empty(like, (count,), dtype)
    scope.fusing.map(COPY, (scope.fusing.positions(y),), (y,))
    return y


def reduce(x: Array, kind: str, axes: Shape, keepdims: bool = False, dtype: Any = None, scale: float = 1) -> Array:
    """The 'sum', 'prod', 'max' or 'min' over `axes` (sorted, not negative), times `scale`.

    Half precision is combined and scaled in float32, and only then rounded to `dtype`, which defaults to x's.
    """
    dtype = x.dtype if dtype is None else dtype
    if not on_gpu(x):
        combined = accumulator(dtype if is_floating(dtype) else x.dtype)
        if x.size > 4096 and kind == "sum" and is_floating(dtype) and math.prod([x.shape[i] for i in axes]) > 4096:
            combined = numpy.dtype(float)  # NumPy adds along an outer axis one by one, which drifts.
        if x.size > 4096 and kind == "sum" and axes == (0,) and _suits_blas(x, combined) and is_floating(dtype):
            y = numpy.ones((1,) * keepdims + (len(x),), combined) @ x  # Several times quicker than NumPy's sum.
        else:
            y = _UFUNCS[kind].reduce(x, axes, dtype if dtype.kind in "iu" else combined, keepdims=keepdims)
        return numpy.asarray(y if scale == 1 else y * scale, dtype)
    shape = kept_shape(x.shape, axes) if keepdims else None
    if x.size:
        return _reduce_on_gpu(x, kind, axes, dtype, scale, shape)
    shape = shape or tuple(n for i, n in enumerate(x.shape) if i not in axes)
    return full(x, shape, (kind == "prod") * scale, dtype)


def _suits_blas(x: Array, dtype: numpy.dtype) -> bool:
    return x.ndim == 2 and x.dtype == dtype and x.flags.c_contiguous


def _reduce_on_gpu(x: Array, kind: str, axes: Shape, dtype: numpy.dtype, scale: float, shape: Shape | None) -> Array:
    x = x if runtime.is_contiguous(x) or axis_order(x) is not None else dense(x)
    return reduction.reduce(x, kind, axes, dtype, scale, None, shape)


@functools.lru_cache(4096)
def kept_shape(shape: Shape, axes: Shape) -> Shape:
    """`shape` with length 1 along `axes`."""
    return tuple([1 if i in axes else n for i, n in enumerate(shape)])


@functools.lru_cache(4096)
def _broadcast_axes(source: Shape, target: Shape) -> Shape:
    lead = len(target) - len(source)
    return tuple([i for i, n in enumerate(target) if i < lead or source[i - lead] != n])


def broadcast_to(x: Array, shape: Shape) -> Array:
    """A view of `x`, which is known to broadcast to `shape`."""
    if on_gpu(x) or type(x) is not numpy.ndarray or x.dtype.kind != "f" or not (x.size and x.flags.c_contiguous):
        return array_module(x).broadcast_to(x, shape)
    # This is several times quicker than NumPy's function.
    view = numpy.ndarray(shape, x.dtype, x, 0, _broadcast_strides(x.shape, x.strides, len(shape)))
    view.setflags(write=False)
    return view


@functools.lru_cache(4096)
def _broadcast_strides(shape: Shape, strides: Shape, ndim: int) -> Shape:
    return (0,) * (ndim - len(shape)) + tuple([0 if n == 1 else step for n, step in zip(shape, strides)])


def sum_to(x: Array, shape: Shape, dtype: Any = None) -> Array:
    """Undo broadcasting from `shape`, by summing."""
    axes = _broadcast_axes(tuple(shape), x.shape)
    if not axes:
        return x if dtype is None else cast(x, dtype)
    if on_gpu(x) and x.size:
        return _reduce_on_gpu(x, "sum", axes, x.dtype if dtype is None else dtype, 1, tuple(shape))
    y = reduce(x, "sum", axes, dtype=dtype)
    return y if y.ndim == len(shape) else y.reshape(shape)


def add_bias(y: Array, b: Array) -> None:
    """Add one number to each channel of y, in place."""
    ones = (1,) * (y.ndim - 2)
    if on_gpu(y) and y.size and not scope.in_compiled_step:  # By address, as a view costs half a launch.
        of_y, of_b, at = (y.shape, y.strides, y.dtype), (b.shape + ones, b.strides + ones, b.dtype), runtime.pointer(y)
        evaluate_at(add, (of_y, of_b, of_y), (at, runtime.pointer(b), at))
        return
    b = b.reshape(b.shape + ones)
    if on_gpu(y):
        add(y, b, out=y)
    else:
        numpy.add(y, b, out=y, casting="unsafe")


def matmul(
    a: Array, b: Array, bias: Array | None = None, dtype: Any = None, out: Array = None, accumulate: bool = False
) -> Array:
    """`a @ b + bias` for floating-point matrices, or stacks of them, of one dtype; transposed views are not copied.

    The result has `dtype`, by default the operands'. `out`, with unit stride along rows, takes the result, or has
    it added if `accumulate` is set.
    """
    dtype = out.dtype if out is not None else a.dtype if dtype is None else dtype
    if on_gpu(a) and a.size and b.size:
        batch = a.shape[:-2] if b.ndim == 2 else _broadcast_shapes(a.shape[:-2], b.shape[:-2])
        direct = dtype if dtype in (a.dtype, accumulator(a.dtype)) else a.dtype
        y = empty(a, (*batch, a.shape[-2], b.shape[-1]), direct) if out is None else out
        if _matmul_on_cublas(a, b, bias, y, accumulate):
            return cast(y, dtype)
    wide = accumulator(a.dtype)
    a, b = cast(a, wide), cast(b, wide)
    if type(a) is numpy.ndarray:
        touch_blas_buffers()
    if a.shape[-1] == 1 == b.shape[-2] and not on_gpu(a):
        y = numpy.multiply(a, b, order="C")  # NumPy's matmul does an outer product without BLAS, many times slower.
    elif type(out) is numpy.ndarray and out.dtype == wide and not (accumulate or on_gpu(a)):
        y, out = numpy.matmul(a, b, out=out), None
    elif type(a) is numpy.ndarray and a.ndim == 2 == b.ndim and len(a) * b.shape[1] >= FEWEST_POOLED:
        y = numpy.matmul(a, b, out=host_empty((len(a), b.shape[1]), wide))
    else:
        y = array_module(a).matmul(a, b)
    if bias is not None:
        add(y, bias, out=y) if on_gpu(y) else numpy.add(y, cast(bias, wide), out=y)
    if out is None:
        return cast(y, dtype)
    return add(out, y, out=out) if accumulate else copy_into(out, y)


def product(a: Array, b: Array, transa: bool, transb: bool) -> Array:
    """`matmul`, with the last two axes of either operand swapped first."""
    if on_gpu(a) and a.ndim == 2 == b.ndim and a.size and b.size and is_eager():
        (rows, inner), columns, dtype = a.shape[::-1] if transa else a.shape, b.shape[not transb], a.dtype
        if runtime.is_contiguous(a) and runtime.is_contiguous(b) and b.dtype == dtype:
            matrices = blas.packed_matrices(rows, inner, columns, transa, transb, dtype, dtype)
            y, pointer = runtime.empty((rows, columns), dtype), runtime.pointer
            if blas.multiply(matrices, pointer(a), pointer(b), pointer(y)):
                return y
            del y
    return matmul(a.swapaxes(-1, -2) if transa else a, b.swapaxes(-1, -2) if transb else b)


def _matmul_on_cublas(a: Array, b: Array, bias: Array | None, y: Array, accumulate: bool) -> bool:
    if y.ndim > 3:
        if not y.flags.c_contiguous:
            return False
        a, b, y = _stacked(a, y.shape[:-2]), _stacked(b, y.shape[:-2]), y.reshape(-1, *y.shape[-2:])
    a = a if blas.matrix_layout(a.shape, a.strides, a.itemsize) else dense(a)
    b = b if blas.matrix_layout(b.shape, b.strides, b.itemsize) else dense(b)
    if y.ndim == 2 and not accumulate and (sizes := blas.padded_sizes(a, b)):
        rows, inner, columns = sizes
        bias = None if bias is None else _padded(bias[None], 1, columns)[0]
        whole = y if y.shape == (rows, columns) else empty(y, (rows, columns), y.dtype)
        done = _matmul_on_cublas(_padded(a, rows, inner), _padded(b, inner, columns), bias, whole, False)
        if done and whole is not y:
            copy_into(y, whole[: y.shape[0], : y.shape[1]])
        return done
    if bias is None:
        return blas.matmul(a, b, y, None, accumulate)
    if blas.matmul(a, b, y, dense(cast(bias, y.dtype)), accumulate):
        return True
    if done := blas.matmul(a, b, y, None, accumulate):
        add(y, bias, out=y)
    return done


def _padded(x: Array, rows: int, columns: int) -> Array:
    """The matrix with zeros added up to that size, still stored by rows or by columns."""
    if x.shape == (rows, columns):
        return x
    padded = empty(x, (rows, columns), x.dtype, (1, 0) if x.strides[0] < x.strides[1] else None)
    copy_into(padded[: x.shape[0], : x.shape[1]], x)
    for margin in (padded[x.shape[0] :], padded[:, x.shape[1] :]):
        if margin.size:
            fill(margin, 0)
    return padded


def _stacked(x: Array, batch: Shape) -> Array:
    """`x` broadcast to `batch`, with one batch axis."""
    if math.prod(x.shape[:-2]) == 1:
        return x.reshape(x.shape[-2:])
    if x.strides[-2] < x.strides[-1]:
        return _stacked(x.swapaxes(-1, -2), batch).swapaxes(-1, -2)
    x = x if x.shape[:-2] == batch else array_module(x).broadcast_to(x, batch + x.shape[-2:])
    return dense(x).reshape(-1, *x.shape[-2:])
