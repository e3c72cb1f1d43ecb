"""Convolution and its two gradients. Each makes one of x, W and y from the other two."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from dynchain.backends.array_ops import converted, copy_into
from dynchain.backends.cuda.ops.convolution.folding import (
    folded_filters,
    folded_image,
    folded_spec,
    unfolded_filters,
)
from dynchain.backends.cuda.ops.convolution.general import KernelConvolution
from dynchain.backends.cuda.runtime import tuning
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._availability import described_failure, refusal
from dynchain.backends.cudnn._convolution_methods import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    FORWARD,
    Problem,
    shapes_of,
)
from dynchain.backends.cudnn._engines import Engine
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import CuDNNError, calls
from dynchain.backends.cudnn._patches import flattened, patches_of, pointwise_spec
from dynchain.backends.cudnn._tensors import CACHED_PLANS, Layout, tensor_declines
from dynchain.backends.ir.program import Launcher, Matmul
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import channels_last, image_order, lies_in
from dynchain.backends.specs.columns import is_pointwise
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.configuration import config
from dynchain.utils._checks import as_integer
from dynchain.utils._dtypes import Array, Shape

_TUNED_ENGINES = 12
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


class _Plan:
    """The method for one problem. Some engines only claim to be repeatable, so `deterministic` uses none."""

    def __init__(
        self, problem: Problem, deterministic: bool, tune: bool, transforms: bool, limit: int, *place: int
    ) -> None:
        self._problem, self._deterministic, self._limit = problem, deterministic, limit
        self._job = problem, transforms, limit
        shapes = shapes_of(problem.batch, problem.W_shape, problem.spec)
        order = channels_last(len(problem.W_shape)) if problem.last else None
        self._layouts = [Layout(shapes[operand], problem.dtype, order) for operand in problem.direction.operands]
        self._engines = [] if deterministic else problem.engines(transforms)
        self._untimed = tune and bool(self._engines)
        self.method: Any = self._first_within(limit) or min(
            self._methods(), key=operator.attrgetter("workspace_size"), default=None
        )
        if self.method is None:
            message = f"cuDNN has no {'repeatable ' * deterministic}algorithm for {problem}"
            raise CuDNNError(libcudnn.CUDNN_STATUS_NOT_SUPPORTED, message)

    def _methods(self) -> Iterator[Any]:
        yield from filter(None, (Engine.built(get_handle(), engine) for engine in self._engines))
        yield from self._problem.algorithms(self._deterministic)

    def _first_within(self, limit: int) -> Any:
        return next((method for method in self._methods() if method.workspace_size <= limit), None)

    def _time(self, *addresses: int) -> None:
        def prepare(candidate: int) -> tuning.Launch | None:
            engine = Engine.built(get_handle(), self._engines[candidate])
            if engine is None or engine.workspace_size > self._limit:
                return None
            workspace = scratch(engine.workspace_size)
            return lambda: calls.BackendExecute(get_handle(), *engine.arguments(workspace.ptr, *addresses))

        count = min(len(self._engines), _TUNED_ENGINES)
        winner = tuning.fastest(("cuDNN", libcudnn.getVersion(), self._job), count, prepare, CuDNNError)
        if winner is not None:
            self._engines.insert(0, self._engines.pop(winner))
            self.method = self._first_within(self._limit) or self.method
        self._untimed = False

    def can_write(self, out: Array) -> bool:
        order = self._layouts[2].order
        return order is None or lies_in(order, out.shape, out.strides, out.itemsize)

    def _launcher(self, entry: Any) -> Launcher:
        method = self.method

        def launch(a: int, b: int, out: int, workspace: int = 0) -> None:
            entry(get_handle(), *method.arguments(workspace, a, b, out))

        return Launcher(launch, method.workspace_size)

    def _operations(self) -> int:
        problem = self._problem
        return 2 * problem.batch * math.prod(problem.W_shape + problem.spec.window.out_size)

    def run(self, entry: Any, a: Array, b: Array, out: Array = None) -> Array:
        first, second, result = self._layouts
        a, b, out = first.of(a), second.of(b), result.empty() if out is None else out
        if scope.recorder is not None:
            launcher, name = self._launcher(entry), f"convolution{self._problem.direction.name}"
            traits = {"operations": self._operations(), "is_repeatable": self._problem.direction is FORWARD}
            scope.recorder.call(name, lambda views: launcher, (a, b), (out,), **traits)
            if config.use_cudnn == "auto":
                scope.recorder.amend(as_matmul=_as_matmul(self._problem))
        else:
            self.run_at(entry, a.data.ptr, b.data.ptr, out.data.ptr)
        return out

    def run_at(self, entry: Any, *addresses: int) -> None:
        """`run` on aligned arrays that lie as planned, where no step is being recorded."""
        if self._untimed:
            self._time(*addresses)
        while True:
            try:
                workspace = scratch(self.method.workspace_size)
                break
            except MemoryError:
                if (smaller := self._first_within(self.method.workspace_size - 1)) is None:
                    raise
                self.method = smaller
        entry(get_handle(), *self.method.arguments(workspace.ptr, *addresses))


def _as_matmul(problem: Problem) -> Callable[[View, View, View], Matmul] | None:
    """With channels last, a 1x1 filter is a matrix that each pixel's row is multiplied by."""
    (filters, channels, *_), spec, is_forward = problem.W_shape, problem.spec, problem.direction is FORWARD
    if problem.direction is BACKWARD_FILTER or not (problem.last and spec.groups == 1 and is_pointwise(spec.window)):
        return None

    def matrix(view: View, width: int) -> View:
        return view_of(view.buffer, view.offset, (view.size // width, width), (width, 1), view.dtype)

    def product(first: View, second: View, out: View) -> Matmul:
        if not is_forward:
            return Matmul(matrix(second, filters), matrix(first, channels), matrix(out, channels))
        W = view_of(second.buffer, second.offset, (channels, filters), (1, channels), second.dtype)
        return Matmul(matrix(first, channels), W, matrix(out, filters))

    return product


class _Unplanned:
    """Stands in where cuDNN has no method. A gradient is planned when it is due, too late to decline forward."""

    def __init__(self, problem: Problem, error: CuDNNError) -> None:
        self._problem, self._reason = problem, f"cuDNN could not plan it ({described_failure(error)})"

    def can_write(self, out: Array) -> bool:
        return True

    def run(self, entry: Any, a: Array, b: Array, out: Array = None) -> Array:
        refusal.reason, problem, kernels = self._reason, self._problem, KernelConvolution()
        if problem.direction is FORWARD:
            result = kernels.convolution_forward(a, b, problem.spec)
        elif problem.direction is BACKWARD_DATA:
            result = kernels.convolution_backward_data(a, b, problem.spec)
        else:
            result = kernels.convolution_backward_filter(a, b, problem.spec, problem.dtype)
        return result if out is None else copy_into(out, result)


@functools.lru_cache(CACHED_PLANS)
def _cached_plan(name: str, *key: Any) -> _Plan | _Unplanned:
    problem = Problem(_DIRECTIONS[name], *key[:5])
    try:
        return _Plan(problem, *key[5:])
    except CuDNNError as error:
        return _Unplanned(problem, error)


_DIRECTIONS = {direction.name: direction for direction in (FORWARD, BACKWARD_DATA, BACKWARD_FILTER)}


def is_run_channels_last(data: Array) -> bool:
    """Tensor cores read channels-last, and cuDNN's float64 kernels only C order."""
    return data.itemsize == 2 or (data.itemsize == 4 and not data._c_contiguous and image_order(data) is not None)


def _plan(name: str, data: Array, W_shape: Shape, spec: ConvolutionSpec) -> _Plan | _Unplanned:
    return plan_for(name, data.shape[0], W_shape, data.dtype, is_run_channels_last(data), spec)


def plan_for(
    name: str, batch: int, W_shape: Shape, dtype: numpy.dtype, last: bool, spec: ConvolutionSpec
) -> _Plan | _Unplanned:
    """Under the present settings. Threads may not share an engine."""
    tunes, transforms = tuning.is_wanted(), dtype.itemsize > 2 and config.autotune
    return _cached_plan(
        name, batch, W_shape, dtype, last, spec,
        config.cudnn_deterministic, tunes, transforms, _max_workspace_size, runtime.device_id(), threading.get_ident(),
    )  # fmt: skip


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
    return tensor_declines(dtype, *shapes_of(batch, W_shape, spec).values())


def convolution_forward(x: Array, W: Array, spec: ConvolutionSpec, out: Array = None) -> Array:
    """y, without a bias. It is channels-last if x `is_run_channels_last`; so must a new array given as `out` be."""
    if spec.tensor_core and (pointwise := pointwise_spec(x, spec)):
        x, W, spec = patches_of(x, spec.window), flattened(W), pointwise
    elif spec.tensor_core and (folded := folded_spec(x, spec)):
        x, W, spec = folded_image(x, spec.window), folded_filters(W), folded
    return _plan("Forward", x, W.shape, spec).run(libcudnn.convolutionForward, x, W, out)


def convolution_backward_data(W: Array, gy: Array, spec: ConvolutionSpec, out: Array = None) -> Array:
    """The gradient of x, laid out by the same rule from gy."""
    return _plan("BackwardData", gy, W.shape, spec).run(libcudnn.convolutionBackwardData_v3, W, gy, out)


def convolution_backward_filter(
    x: Array, gy: Array, spec: ConvolutionSpec, W_dtype: Any = None, out: Array = None
) -> Array:
    """The gradient of W, C-contiguous as any `out` must be, and by default in the dtype of x."""
    if spec.tensor_core and (pointwise := pointwise_spec(x, spec)):
        flat = None if out is None else flattened(out)
        gW = convolution_backward_filter(patches_of(x, spec.window), gy, pointwise, W_dtype, flat)
        return gW.reshape(len(gW), x.shape[1], *spec.window.ksize) if out is None else out
    channels, ksize, folded = x.shape[1], spec.window.ksize, None
    if spec.tensor_core and (folded := folded_spec(x, spec)):
        x, spec = folded_image(x, spec.window), folded
    plan = _plan("BackwardFilter", x, (gy.shape[1], x.shape[1] // spec.groups, *spec.window.ksize), spec)
    is_direct = out is not None and out.dtype == x.dtype and not folded and plan.can_write(out)
    gW = plan.run(libcudnn.convolutionBackwardFilter_v3, x, gy, out if is_direct else None)
    gW = unfolded_filters(gW, channels, ksize) if folded else gW
    if out is None:
        return converted(gW, gW.dtype if W_dtype is None else W_dtype)
    return out if is_direct else copy_into(out, gW)
