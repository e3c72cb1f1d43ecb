"""Convolution and its two gradients. Each makes one of x, W and y from the other two."""

import contextlib
import functools
import operator
from typing import Any, NamedTuple

import numpy

from dynchain.backends._columns import converted
from dynchain.backends._layout import channels_last, empty, image_order
from dynchain.backends._specs import ConvolutionSpec
from dynchain.backends.cuda._runtime import runtime
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._handle import get_handle, is_capturing
from dynchain.backends.cudnn._library import CuDNNError, calls
from dynchain.backends.cudnn._tensors import (
    CACHED_PLANS,
    Descriptor,
    data_type,
    integers,
    math_type,
    one_and_zero,
    prepared,
    queried_size,
    scratch,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.configuration import config
from dynchain.utils._checks import as_integer
from dynchain.utils._dtypes import Array, Shape, accumulator

_max_workspace_size = 2**31


def get_max_workspace_size() -> int:
    """The bytes of scratch memory that a convolution may use, unless no algorithm makes do with them."""
    return _max_workspace_size


def set_max_workspace_size(size: int) -> None:
    """Limit a convolution's scratch memory to `size` bytes."""
    global _max_workspace_size
    if (size := as_integer("set_max_workspace_size", "size", size)) < 0:
        raise ValueError(f"set_max_workspace_size: size must not be negative, got {size}")
    _max_workspace_size = size


class _Direction(NamedTuple):
    name: str
    operands: str
    """The two inputs, then the output."""
    repeatable: tuple[int, ...]
    """The algorithms that give the same bits on every run, in order of preference."""
    others: tuple[int, ...]
    """The remaining ones that sum plain products. FFT and Winograd lose digits, and smear an infinity or a NaN
    over outputs that do not depend on it, so only `autotune` tries them."""


_DIRECTIONS = {
    direction.name: direction
    for direction in (
        _Direction(
            "Forward",
            "xWy",
            (
                libcudnn.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
                libcudnn.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
            ),
            (libcudnn.CUDNN_CONVOLUTION_FWD_ALGO_GEMM,),
        ),
        _Direction(
            "BackwardData",
            "Wyx",
            (libcudnn.CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,),
            (libcudnn.CUDNN_CONVOLUTION_BWD_DATA_ALGO_0,),
        ),
        _Direction(
            "BackwardFilter",
            "xyW",
            (libcudnn.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,),
            (libcudnn.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3, libcudnn.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0),
        ),
    )
}


def _shapes(batch: int, W_shape: Shape, spec: ConvolutionSpec) -> dict[str, Shape]:
    x_shape = (batch, W_shape[1] * spec.groups, *spec.window.in_size)
    return {"x": x_shape, "W": W_shape, "y": (batch, W_shape[0], *spec.window.out_size)}


def _lifted(values: Shape, rank: int, fill: int) -> Shape:
    """cuDNN has no 1-d convolution, so that gains a height of 1."""
    return (*values[:-1], fill, values[-1]) if rank == 1 else values


def _describe(name: str, shape: Shape, dtype: numpy.dtype, last: bool) -> Descriptor:
    shape = _lifted(shape, len(shape) - 2, 1)
    if name != "W":
        return tensor_descriptor(shape, dtype, last)
    filters = Descriptor("Filter")
    layout = libcudnn.CUDNN_TENSOR_NHWC if last else libcudnn.CUDNN_TENSOR_NCHW
    calls.SetFilterNdDescriptor(filters, data_type(dtype), layout, len(shape), integers(shape))
    return filters


def _describe_convolution(spec: ConvolutionSpec, dtype: numpy.dtype) -> Descriptor:
    window, convolution = spec.window, Descriptor("Convolution")
    geometry = [_lifted(v, window.ndim, fill) for v, fill in ((window.pad, 0), (window.stride, 1), (window.dilate, 1))]
    mode, compute = libcudnn.CUDNN_CROSS_CORRELATION, data_type(accumulator(dtype))
    calls.SetConvolutionNdDescriptor(convolution, len(geometry[0]), *map(integers, geometry), mode, compute)
    calls.SetConvolutionGroupCount(convolution, spec.groups)
    calls.SetConvolutionMathType(convolution, math_type(spec.tensor_core))
    return convolution


class _Plan:
    """Descriptors, and the usable algorithms with their workspace sizes, best first."""

    def __init__(
        self,
        name: str,
        batch: int,
        W_shape: Shape,
        dtype: numpy.dtype,
        last: bool,
        spec: ConvolutionSpec,
        deterministic: bool,
        autotune: bool,
        limit: int,
        device: int,
    ) -> None:
        direction, shapes = _DIRECTIONS[name], _shapes(batch, W_shape, spec)
        self.name, self.shape, self.dtype = name, shapes[direction.operands[2]], dtype
        self.order = channels_last(len(W_shape)) if last else None
        self.one, self.zero = one_and_zero(dtype)
        first, second, output = (_describe(operand, shapes[operand], dtype, last) for operand in direction.operands)
        self.descriptors = (first, second, _describe_convolution(spec, dtype), output)
        self.untimed = autotune and not deterministic

        candidates = direction.repeatable
        if not deterministic:
            plain = direction.repeatable + direction.others
            ranked = getattr(libcudnn, f"getConvolution{name}Algorithm")(get_handle(), *self.descriptors)
            transforms_allowed = autotune and dtype.itemsize > 2
            candidates = tuple(dict.fromkeys([a for a in ranked if transforms_allowed or a in plain] + list(plain)))
        usable = self._with_workspace_sizes(candidates)
        if not usable:
            kind = "repeatable " if deterministic else ""
            message = f"cuDNN has no {kind}algorithm for Convolution{name} of {dtype} {shapes} with {spec}"
            raise CuDNNError(libcudnn.CUDNN_STATUS_NOT_SUPPORTED, message)
        self.algorithms = [pair for pair in usable if pair[1] <= limit] or [min(usable, key=operator.itemgetter(1))]

    def _with_workspace_sizes(self, candidates: tuple[int, ...]) -> list[tuple[int, int]]:
        query, usable = getattr(calls, f"GetConvolution{self.name}WorkspaceSize"), []
        for algorithm in candidates:
            try:
                usable.append((algorithm, queried_size(query, get_handle(), *self.descriptors, algorithm)))
            except CuDNNError as error:
                if not libcudnn.CUDNN_STATUS_BAD_PARAM <= error.status < libcudnn.CUDNN_STATUS_INTERNAL_ERROR:
                    raise
        return usable

    def _launch(self, entry: Any, a: Array, b: Array, out: Array, algorithm: int, size: int) -> None:
        first, second, convolution, output = self.descriptors
        workspace = scratch(size)
        entry(
            get_handle(), self.one, first, a.data.ptr, second, b.data.ptr, convolution, algorithm,
            workspace.ptr, size, self.zero, output, out.data.ptr,
        )  # fmt: skip

    def _time(self, a: Array, b: Array, out: Array) -> None:
        cuda, call, times = runtime.xp.cuda, getattr(calls, f"Convolution{self.name}"), {}
        for choice in self.algorithms:
            with contextlib.suppress(MemoryError, CuDNNError):
                start, stop = cuda.Event(), cuda.Event()
                self._launch(call, a, b, out, *choice)  # The first launch loads the kernel.
                start.record()
                for _ in range(3):
                    self._launch(call, a, b, out, *choice)
                stop.record()
                stop.synchronize()
                times[choice] = cuda.get_elapsed_time(start, stop)
        self.algorithms = sorted(times, key=times.__getitem__) or self.algorithms
        self.untimed = False

    def run(self, entry: Any, a: Array, b: Array) -> Array:
        a, b = prepared(a, self.order), prepared(b, self.order)
        out = empty(a, self.shape, self.dtype, self.order)
        if self.untimed and not is_capturing():
            self._time(a, b, out)
        while True:
            algorithm, size = self.algorithms[0]
            try:
                self._launch(entry, a, b, out, algorithm, size)
                return out
            except MemoryError:
                if not (smaller := [pair for pair in self.algorithms if pair[1] < size]):
                    raise
                self.algorithms = smaller


_cached_plan = functools.lru_cache(CACHED_PLANS)(_Plan)


def _plan(name: str, data: Array, W_shape: Shape, spec: ConvolutionSpec) -> _Plan:
    dtype = data.dtype
    # Tensor cores read channels-last, and cuDNN's float64 kernels only C order.
    last = dtype.itemsize == 2 or (dtype.itemsize == 4 and image_order(data) is not None)
    settings = (config.cudnn_deterministic, config.autotune, _max_workspace_size, runtime.device_id())
    return _cached_plan(name, data.shape[0], W_shape, dtype, last, spec, *settings)


def convolution_declines(data: Array, W: Array, spec: ConvolutionSpec, cover_all: bool = False) -> str | None:
    """Why cuDNN cannot run this convolution and both its gradients, or None. `data` is x, or y for a deconvolution."""
    if cover_all:
        return "cuDNN's convolution has no cover_all"
    if data.dtype != W.dtype:
        return f"x is {data.dtype} and W is {W.dtype}"
    return _geometry_declines(data.shape[0], W.shape, W.dtype, spec)


@functools.lru_cache(CACHED_PLANS)
def _geometry_declines(batch: int, W_shape: Shape, dtype: numpy.dtype, spec: ConvolutionSpec) -> str | None:
    window = spec.window
    if not 1 <= window.ndim <= 3:
        return f"cuDNN convolves 1 to 3 spatial axes, not {window.ndim}"
    if window.out_size != window.whole_out_size:
        return "cuDNN's convolution has no cover_all"
    return tensor_declines(dtype, *_shapes(batch, W_shape, spec).values())


def convolution_forward(x: Array, W: Array, spec: ConvolutionSpec) -> Array:
    """y, without a bias. It is channels-last in half precision, and where a float32 x is."""
    return _plan("Forward", x, W.shape, spec).run(libcudnn.convolutionForward, x, W)


def convolution_backward_data(W: Array, gy: Array, spec: ConvolutionSpec) -> Array:
    """The gradient of x. It is channels-last in half precision, and where a float32 gy is."""
    return _plan("BackwardData", gy, W.shape, spec).run(libcudnn.convolutionBackwardData_v3, W, gy)


def convolution_backward_filter(x: Array, gy: Array, spec: ConvolutionSpec, W_dtype: Any = None) -> Array:
    """The gradient of W, C-contiguous and by default in the dtype of x."""
    plan = _plan("BackwardFilter", x, (gy.shape[1], x.shape[1] // spec.groups, *spec.window.ksize), spec)
    gW = plan.run(libcudnn.convolutionBackwardFilter_v3, x, gy)
    return converted(gW, gW.dtype if W_dtype is None else W_dtype)
