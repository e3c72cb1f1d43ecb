"""Convolution and deconvolution over any number of axes.

A convolution ties three arrays together: x, W and y. Any two make the third, linearly in each, so the three operations
differentiate into each other. Deconvolution is the one that makes x.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops, cudnn
from dynchain.backends.cuda.ops.convolution import eager
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cudnn import _convolution_layer as on_cudnn
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ops.convolution import (
    ROUTES,
    can_use_tensor_cores,
    lowered_filters,
    reason_to_avoid_cudnn,
    suits_eager_layers,
)
from dynchain.backends.specs.layers import ConvolutionSpec
from dynchain.configuration import config
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Operation
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, wrap
from dynchain.functions.array._broadcast import broadcast_to
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.connection._windows import window_onto, window_over
from dynchain.functions.math._reduction import sum as sum_over
from dynchain.utils._checks import (
    Described,
    InvalidType,
    as_integer,
    checked,
    invalid,
    require_floating,
    require_ndim,
    require_same_dtype,
)
from dynchain.utils._dtypes import Array, Shape, float32

_SOURCES = {"y": ("x", "W"), "x": ("y", "W"), "W": ("x", "y")}
"""For each array, the two that it is made from, in the order of a node's inputs."""
_RETAINED = ((), (0,)), ((1,), (1, 0))
"""By whether the first factor takes a gradient, and the second: each one's gradient needs the other."""


class _Product(Operation):
    """Makes one of x, W and y from the other two, and adds a bias if it gets a third input."""

    makes: str
    spec: ConvolutionSpec
    W_dtype: numpy.dtype
    lowers_W = False
    """Under `autocast` W stays float32 in the graph, so that its gradient needs no node of its own to be widened."""
    _lowered_by_autocast: Any = ()
    _lowered_W: Array = None
    _plan: _Plan
    """Only a layer has one."""

    def compute(self, first: Array, second: Array, b: Array = None) -> Array:
        self._retain()
        result = self._make(self.makes, first, second)
        if b is not None:
            array_ops.add_bias(result, b)
        return result

    def _retain(self) -> None:
        self._input_indexes_to_retain = _RETAINED[0 in self._wanted][1 in self._wanted]

    def _make(self, role: str, first: Array, second: Array) -> Array:
        if role == "W":
            return self._route.convolution_backward_filter(first, second, self.spec, self.W_dtype)
        W = lowered_filters(second, first.dtype) if self.lowers_W and second is not self._lowered_W else second
        if role == "y":
            return self._route.convolution_forward(first, W, self.spec)
        return self._route.convolution_backward_data(W, first, self.spec)

    def _relative(self, role: str, name: str) -> _Product:
        node = _Product()
        node.makes, node.name, node.spec, node._route = role, name, self.spec, self._route
        node.W_dtype, node.lowers_W = self.W_dtype, self.lowers_W
        return node

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        (gy,), roles, on_arrays = grad_outputs, _SOURCES[self.makes], arrays_suffice()
        retained = self._retained_inputs if on_arrays else self.get_retained_inputs()
        known = dict(zip(map(roles.__getitem__, self._input_indexes_to_retain), retained))
        known[self.makes] = gy._data[0] if on_arrays else gy
        if on_arrays and self._lowered_W is not None:
            known["W"] = self._lowered_W
        gradients = []
        for i in target_input_indexes:
            if i == 2:
                if on_arrays:
                    gradients.append(wrap(self._bias_gradient(gy._data[0])))
                else:
                    gradients.append(sum_over(cast(gy, self._plan.described[2].dtype), (0, *range(2, gy.ndim))))
                continue
            role = roles[i]
            first, second = _SOURCES[role]
            if on_arrays:
                gradients.append(wrap(self._make(role, known[first], known[second])))
            else:
                gradients.append(self._relative(role, f"{self.name}_grad")(known[first], known[second]))
        if target_input_indexes[0] == 0:
            self._lowered_W = None  # Another backward is rare, and can round W again.
        return gradients

    def _bias_gradient(self, gy: Array) -> Array:
        return array_ops.reduce(gy, "sum", (0, *range(2, gy.ndim)), dtype=self._plan.described[2].dtype)

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        pairs = (tangents[0], inputs[1]), (inputs[0], tangents[1])
        terms = [self._relative(self.makes, self.name)(a, b) for a, b in pairs if a is not None and b is not None]
        if len(tangents) == 3 and tangents[2] is not None:
            (y,), tb = outputs, tangents[2]
            terms.append(broadcast_to(reshape(cast(tb, y.dtype), tb.shape + (1,) * (y.ndim - 2)), y.shape))
        return [functools.reduce(Variable.__add__, terms)]


def _checked_spec(kind: Any, name: str, options: tuple, x: Any, W: Any, b: Any) -> ConvolutionSpec:
    stride, pad, dilate, groups, extent = options
    require_floating(name, x=x, W=W, b=b)
    if kind.two_dimensional:
        require_ndim(name, 4, x=x, W=W)
        require_same_dtype(name, x=x, b=b)
    if x.ndim != W.ndim or x.ndim < 2:
        raise invalid(name, "x and W of the same number of axes, at least 2", x=x, W=W)
    if (groups := as_integer(name, "groups", groups)) < 1:
        raise ValueError(f"{name}: groups must be at least 1, got {groups}")
    takes, gives = (W.shape[1] * groups, W.shape[0])[:: 1 if kind.makes == "y" else -1]
    if x.shape[1] != takes:
        raise invalid(name, f"x of {takes} channels, to match W", x=x, W=W, groups=groups)
    if W.shape[0] % groups:
        raise _InvalidValue(*invalid(name, "groups that divide the first axis of W", W=W, groups=groups).args)
    if b and b.shape != (gives,):
        raise invalid(name, f"b of shape ({gives},), one element for each output channel", W=W, b=b)
    window = window_over if kind.makes == "y" else window_onto
    return ConvolutionSpec(window(name, x.shape[2:], W.shape[2:], stride, pad, dilate, extent), groups)


class _InvalidValue(InvalidType, ValueError):
    """A wrong shape for which Chainer programs expect a ValueError."""


class _Plan:
    """What follows from a layer's options, and from each input's shape and dtype, which are `fields`.

    `autocast` also changes which dtypes may be mixed. The eager layers are for `gpu`, and for an x of `strides`.
    """

    def __init__(
        self, kind: Any, name: str, options: tuple, autocast: Any, gpu: int | None, strides: Shape, *fields: Any
    ) -> None:
        x, W, b = Described(*fields[:2]), Described(*fields[2:4]), Described(*fields[4:]) if fields[4:] else None
        self.described: Any = x, W, b
        self.spec = _checked_spec(kind, name, options, x, W, b)
        self.on_tensor_cores = self.spec._replace(tensor_core=True)
        self.lowers_W = autocast is not None and x.dtype == autocast and W.dtype == float32
        self.filters = Described(W.shape, autocast) if self.lowers_W else W
        self._transposed, self._strides = kind.makes == "x", strides

    @functools.cached_property
    def own_layer(self) -> Any:
        x, W, b = self.described
        problem = self.spec, x, self._strides, W.shape, b and b.dtype, runtime.device_id()
        return None if self._transposed else eager.layer_for(*problem)

    @functools.cached_property
    def cudnn_layers(self) -> list[Any]:
        """Without tensor cores, and with them."""
        (x, W, _), specs = self.described, (self.spec, self.on_tensor_cores)
        return [on_cudnn.lowered_layer(spec, self._transposed, x, self._strides, W.shape) for spec in specs]


_plan = functools.lru_cache(4096)(_Plan)


class _Layer(_Product):
    """A product as the user calls it, which checks its inputs and chooses the route."""

    _lowered_by_autocast = (0,)
    two_dimensional = False
    """Chainer's 2-d functions take only 2-d images, and only a bias of their dtype."""
    cover_all = False
    options: tuple
    """stride, pad, dilate, groups, and `cover_all` or `outsize`, as they were given."""
    _layer: Any = None

    def compute(self, x: Array, W: Array, b: Array = None) -> Array:
        autocast, W_dtype = config.autocast, W.dtype
        key = type(self), self.name, self.options, autocast, self._gpu, x.strides, x.shape, x.dtype, W.shape, W_dtype
        signature: tuple = key if b is None else (*key, b.shape, b.dtype)
        try:
            plan = _plan(*signature)
        except TypeError:  # A list or an array among the options cannot be a key.
            plan = None
        self._plan = plan = plan or _Plan(*signature)
        spec, lowers_W = plan.spec, plan.lowers_W
        self.spec, self.W_dtype, self.lowers_W = spec, W_dtype, lowers_W
        self._retain()
        by_address = lowers_W and suits_eager_layers(x, W)
        if by_address and config.use_cudnn != "always" and (layer := plan.own_layer):
            self._route = ROUTES.choose(x, refuse_cudnn=layer.refusal)
            self._layer, (y, self._saved) = layer, layer.forward(x, W, b)
            return y
        refusal = reason_to_avoid_cudnn(x, W.shape, spec) if spec.groups > 1 else None
        self._route = ROUTES.choose(x, plan.filters, spec, self.cover_all, refuse_cudnn=refusal)
        if self._route is not cudnn:
            self._lowered_W = lowered_filters(W, autocast) if lowers_W else None
            return _Product.compute(self, x, W if self._lowered_W is None else self._lowered_W, b)
        if can_use_tensor_cores(x):
            self._tensor_core_adjust_algo()
        if by_address and (layer := plan.cudnn_layers[self.spec.tensor_core]):
            self._layer, (y, self._saved) = layer, layer.forward(x, W, b)
            return y
        self._lowered_W = on_cudnn.empty_filters(W, autocast) if lowers_W else None
        return on_cudnn.forward(self.spec, self.makes == "x", x, W, b, self._lowered_W)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if self._route is not cudnn or not arrays_suffice():
            return super().backward(target_input_indexes, grad_outputs)
        arrays: list[Any] = [None, None]
        wanted: list[Any] = [None, None, None]
        for i, array in zip(self._input_indexes_to_retain, self._retained_inputs):
            arrays[i] = array
        for i in target_input_indexes:
            wanted[i] = self._plan.described[i]
        x, W = arrays
        if self.lowers_W and wanted[0]:
            W = lowered_filters(W, wanted[0][1]) if self._lowered_W is None else self._lowered_W
            self._lowered_W = None  # Another backward is rare, and can round W again.
        gy = grad_outputs[0]._data[0]
        gradients = on_cudnn.backward(self.spec, self.makes == "x", x, W, gy, tuple(wanted))
        return [wrap(gradients[i]) for i in target_input_indexes]

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if (layer := self._layer) is None or scope.in_compiled_step:
            return self.backward(indexes, grad_outputs)
        x, gy = self._retained_inputs[-1] if 1 in indexes else None, layer.like_y(grad_outputs[0]._data[0])
        gradients = [*map(wrap, layer.backward(x, self._saved, gy, indexes))]
        if 2 in indexes:
            gradients.append(wrap(self._bias_gradient(gy)))
        return gradients

    def _tensor_core_adjust_algo(self) -> None:
        """Put this call, and its gradients, in cuDNN's tensor-core math mode."""
        self.spec = self._plan.on_tensor_cores

    def on(self, x: Input, W: Input, b: Input) -> Variable:
        return self.apply((x, W) if b is None else (x, W, b))[0]


class ConvolutionND(_Layer):
    name = "convolution_nd"
    makes = "y"

    def __init__(
        self, stride: Any = 1, pad: Any = 0, cover_all: bool = False, dilate: Any = 1, groups: int = 1
    ) -> None:
        self.options, self.cover_all = (stride, pad, dilate, groups, cover_all), cover_all


class DeconvolutionND(_Layer):
    name = "deconvolution_nd"
    makes = "x"

    def __init__(self, stride: Any = 1, pad: Any = 0, outsize: Any = None, dilate: Any = 1, groups: int = 1) -> None:
        self.options = stride, pad, dilate, groups, outsize


class Deconvolution2DFunction(DeconvolutionND):
    name = "deconvolution_2d"
    two_dimensional = True


def _with_rank(node: _Layer, ndim: int, x: Input, W: Input, b: Input) -> Variable:
    node.name = node.name.replace("_nd", f"_{ndim}d")
    if checked(x).ndim != ndim + 2:
        raise _InvalidValue(*invalid(node.name, f"x of {ndim + 2} axes", x=x).args)
    return node.on(x, W, b)


def convolution_nd(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """Cross-correlate x (batch, in_channels, *size) with W (out_channels, in_channels / groups, *ksize), and add b.

    `stride`, `pad` and `dilate` are integers, or have one for each spatial axis. The result is (batch, out_channels,
    *outsize) in the dtype of x, with `outsize = (size + 2 * pad - (ksize - 1) * dilate - 1) / stride + 1` rounded down,
    or up under `cover_all`. Each of the `groups` of filters sees its own share of the input channels.
    """
    return ConvolutionND(stride, pad, cover_all, dilate, groups).on(x, W, b)


def convolution_1d(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_nd` of x (batch, in_channels, length)."""
    return _with_rank(ConvolutionND(stride, pad, cover_all, dilate, groups), 1, x, W, b)


def convolution_3d(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_nd` of x (batch, in_channels, depth, height, width)."""
    return _with_rank(ConvolutionND(stride, pad, cover_all, dilate, groups), 3, x, W, b)


def deconvolution_nd(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """Deconvolve x (batch, in_channels, *size) with W (in_channels, out_channels / groups, *ksize), and add b.

    The result is (batch, out_channels, *outsize) in the dtype of x. `outsize` defaults to
    `stride * (size - 1) + (ksize - 1) * dilate + 1 - 2 * pad`, and may differ from that by less than `stride`.
    """
    return DeconvolutionND(stride, pad, outsize, dilate, groups).on(x, W, b)


def deconvolution_1d(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of x (batch, in_channels, length)."""
    return _with_rank(DeconvolutionND(stride, pad, outsize, dilate, groups), 1, x, W, b)


def deconvolution_2d(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    *,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of x (batch, in_channels, height, width)."""
    return Deconvolution2DFunction(stride, pad, outsize, dilate, groups).on(x, W, b)


def deconvolution_3d(
    x: Input,
    W: Input,
    b: Input = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    dilate: Any = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of x (batch, in_channels, depth, height, width)."""
    return _with_rank(DeconvolutionND(stride, pad, outsize, dilate, groups), 3, x, W, b)
