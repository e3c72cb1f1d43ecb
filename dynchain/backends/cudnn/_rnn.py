"""Recurrent networks on packed sequences.

With S = layers * directions and B = spec.batch_sizes[0]: x is (sum(batch_sizes), in_size), y is (sum(batch_sizes),
directions * hidden_size), and the states h and c are (S, B, hidden_size). A state given as None is zero; only an LSTM
has c. `ws` and `bs` are flat lists, Chainer's `ws[s][j]` being `ws[s * 2 * spec.gates + j]`.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from dynchain.backends.array_ops import copy_into, copy_many, zeros
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.intake import Copier
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._availability import planning_declines
from dynchain.backends.cudnn._dropout import DropoutStates, get_cudnn_dropout_states
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import calls
from dynchain.backends.cudnn._tensors import (
    CACHED_PLANS,
    Descriptor,
    address,
    data_type,
    integers,
    math_type,
    prepared,
    queried_size,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.backends.ir.recorder import scope
from dynchain.backends.specs.layers import RNNSpec
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape, accumulator

_CELLS = {
    "relu": libcudnn.CUDNN_RNN_RELU,
    "tanh": libcudnn.CUDNN_RNN_TANH,
    "gru": libcudnn.CUDNN_GRU,
    "lstm": libcudnn.CUDNN_LSTM,
}
_MAX_STEPS = 65_535


class _Network:
    """What does not depend on the sequences: the descriptor, and where each parameter lies in the flat buffer."""

    def __init__(
        self, spec: RNNSpec, in_size: int, dtype: numpy.dtype, states: DropoutStates | None, device: int
    ) -> None:
        self.dtype, self.states = dtype, states
        if states is None:
            self.dropout = Descriptor("Dropout")
            calls.SetDropoutDescriptor(self.dropout, get_handle(), 0.0, None, 0, 0)
        else:
            self.dropout = states.descriptor(spec.dropout)
        self.rnn = Descriptor("RNN")
        directions = libcudnn.CUDNN_BIDIRECTIONAL if spec.directions == 2 else libcudnn.CUDNN_UNIDIRECTIONAL
        calls.SetRNNDescriptor_v8(
            self.rnn, libcudnn.CUDNN_RNN_ALGO_STANDARD, _CELLS[spec.mode], libcudnn.CUDNN_RNN_DOUBLE_BIAS,
            directions, libcudnn.CUDNN_LINEAR_INPUT,
            data_type(dtype), data_type(accumulator(dtype)), math_type(spec.tensor_core),
            in_size, spec.hidden_size, spec.hidden_size, spec.layers,
            self.dropout, libcudnn.CUDNN_RNN_PADDED_IO_DISABLED,
        )  # fmt: skip
        self.bytes = queried_size(calls.GetRNNWeightSpaceSize, get_handle(), self.rnn)
        self.size = -(-self.bytes // dtype.itemsize)
        self.places = self._locate_parameters(spec, in_size)
        self._copier = Copier([math.prod(shape) * dtype.itemsize for shape, _ in self.places])

    def _locate_parameters(self, spec: RNNSpec, in_size: int) -> list[tuple[Shape, int]]:
        """The shape and byte offset of every matrix, and then of every bias."""
        flat, hidden = scratch(self.bytes), spec.hidden_size
        w_tensor, b_tensor = Descriptor("Tensor"), Descriptor("Tensor")
        w, b = ctypes.c_size_t(), ctypes.c_size_t()
        matrices: list[tuple[Shape, int]] = []
        biases: list[tuple[Shape, int]] = []
        for stack in range(spec.layers * spec.directions):
            width = in_size if stack < spec.directions else spec.directions * hidden
            for index in range(2 * spec.gates):
                calls.GetRNNWeightParams(
                    get_handle(), self.rnn, stack, self.bytes, flat.ptr, index,
                    w_tensor, ctypes.byref(w), b_tensor, ctypes.byref(b),
                )  # fmt: skip
                matrices.append(((hidden, width if index < spec.gates else hidden), w.value - flat.ptr))
                biases.append(((hidden,), b.value - flat.ptr))
        return matrices + biases

    def views(self, flat: Array) -> list[Array]:
        view, dtype, start = runtime.xp.ndarray, self.dtype, flat.data
        return [view(shape, dtype, start + offset) for shape, offset in self.places]

    def pack(self, ws: Sequence[Array], bs: Sequence[Array]) -> Array:
        sources = [*ws, *bs]
        if (shapes := [p.shape for p in sources]) != (expected := [shape for shape, _ in self.places]):
            raise ValueError(f"the RNN's weights and biases must have the shapes {expected}, got {shapes}")
        flat = runtime.empty(self.size, self.dtype)
        are_runs = all(map(runtime.is_contiguous, sources)) and {p.dtype for p in sources} == {self.dtype}
        if are_runs and not scope.in_compiled_step:  # Views would cost more than the launch.
            start = runtime.pointer(flat)
            self._copier([start + offset for _, offset in self.places], [*map(runtime.pointer, sources)])
        else:
            copy_many(self.views(flat), sources)
        return flat


_network = functools.lru_cache(64)(_Network)


class _Plan:
    """A network with the descriptors and buffer sizes of one pattern of sequence lengths."""

    def __init__(
        self, spec: RNNSpec, in_size: int, dtype: numpy.dtype, training: bool, states: DropoutStates | None, device: int
    ) -> None:
        self.network = _network(spec._replace(batch_sizes=()), in_size, dtype, states, device)
        steps, batch = len(spec.batch_sizes), spec.batch_sizes[0]
        self.y_shape = (sum(spec.batch_sizes), spec.directions * spec.hidden_size)
        self.state_shape = (spec.layers * spec.directions, batch, spec.hidden_size)
        self.has_cell = spec.mode == "lstm"
        self.state = tensor_descriptor(self.state_shape, dtype)
        lengths = integers((steps - numpy.searchsorted(spec.batch_sizes[::-1], range(batch), "right")).tolist())
        self.x, self.y = Descriptor("RNNData"), Descriptor("RNNData")
        layout = libcudnn.CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED
        for data, width in ((self.x, in_size), (self.y, self.y_shape[1])):
            calls.SetRNNDataDescriptor(data, data_type(dtype), layout, steps, batch, width, lengths, None)
        mode = libcudnn.CUDNN_FWD_MODE_TRAINING if training else libcudnn.CUDNN_FWD_MODE_INFERENCE
        work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        calls.GetRNNTempSpaceSizes(get_handle(), self.network.rnn, mode, self.x, *map(ctypes.byref, (work, reserve)))
        self.work_size, self.reserve_size = work.value, reserve.value if training else 0

    def new_states(self) -> tuple[Array, Array | None]:
        shape, dtype = self.state_shape, self.network.dtype
        return runtime.empty(shape, dtype), runtime.empty(shape, dtype) if self.has_cell else None


_plan = functools.lru_cache(CACHED_PLANS)(_Plan)


class Saved(NamedTuple):
    """What one pass leaves for the next."""

    plan: _Plan
    x: Array
    hx: Array
    cx: Array
    y: Array
    weights: Array
    reserve: Array


def _optional(array: Array | None) -> Array | None:
    return None if array is None else prepared(array)


def rnn_declines(x: Array, spec: RNNSpec) -> str | None:
    """Why cuDNN cannot run the network on the packed x, or None."""
    dtype = accumulator(x.dtype) if config.autocast is None else x.dtype  # What x will be given in.
    problem = spec, x.shape[1], dtype, config.train, None, runtime.device_id()
    return rules_decline(x, spec) or planning_declines(_plan, *problem)


def rules_decline(x: Array, spec: RNNSpec) -> str | None:
    if not spec.batch_sizes or spec.batch_sizes[-1] < 1:
        return "a step is empty"
    if len(spec.batch_sizes) > _MAX_STEPS:
        return f"{len(spec.batch_sizes)} steps are over cuDNN's limit of {_MAX_STEPS}"
    gates = (x.shape[0], spec.directions * spec.gates * spec.hidden_size)
    return tensor_declines(x.dtype, x.shape, gates)


def _forward(
    x: Array, hx: Array, cx: Array, ws: Sequence[Array], bs: Sequence[Array], spec: RNNSpec, training: bool
) -> tuple[Array, Array, Array, Saved]:
    states = get_cudnn_dropout_states() if training and spec.dropout and spec.layers > 1 else None
    plan = _plan(spec, x.shape[1], x.dtype, training, states, runtime.device_id())
    network = plan.network
    x, hx, cx, weights = prepared(x), _optional(hx), _optional(cx), network.pack(ws, bs)
    y, (hy, cy) = runtime.empty(plan.y_shape, x.dtype), plan.new_states()
    workspace = scratch(plan.work_size)
    reserve = runtime.empty(plan.reserve_size, numpy.uint8) if training else None
    # cuDNN 9 takes the sequence lengths from the descriptors, so their copy on the device is left out.
    (libcudnn.RNNForwardTraining if training else libcudnn.RNNForwardInference)(
        get_handle(), network.rnn, None, plan.x, x.data.ptr, plan.y, y.data.ptr,
        plan.state, address(hx), hy.data.ptr, plan.state, address(cx), address(cy),
        network.bytes, weights.data.ptr, plan.work_size, workspace.ptr, plan.reserve_size, address(reserve),
    )  # fmt: skip
    return y, hy, cy, Saved(plan, x, hx, cx, y, weights, reserve)


def rnn_forward_training(
    x: Array, hx: Array | None, cx: Array | None, ws: Sequence[Array], bs: Sequence[Array], spec: RNNSpec
) -> tuple[Array, Array, Array | None, Saved]:
    """Returns y, the last states hy and cy, and `saved` for `rnn_backward_data`, which holds the inputs it needs."""
    return _forward(x, hx, cx, ws, bs, spec, True)


def rnn_forward_inference(
    x: Array, hx: Array | None, cx: Array | None, ws: Sequence[Array], bs: Sequence[Array], spec: RNNSpec
) -> tuple[Array, Array, Array | None]:
    """Returns y, hy and cy, with no dropout and nothing kept for a backward pass."""
    return _forward(x, hx, cx, ws, bs, spec, False)[:3]


def rnn_backward_data(
    saved: Saved, gy: Array | None, ghy: Array | None, gcy: Array | None, spec: RNNSpec
) -> tuple[Array, Array, Array | None, Saved]:
    """Returns gx, ghx, gcx and the `saved` for `rnn_backward_weights`. A gradient given as None is zero.

    The `saved` that was passed stays as it is, and can serve another backward pass.
    """
    plan, x, hx, cx, y, weights, original = saved
    network = plan.network
    gy, ghy, gcy = zeros(y, y.shape, y.dtype) if gy is None else prepared(gy), _optional(ghy), _optional(gcy)
    gx, (ghx, gcx) = runtime.empty(x.shape, x.dtype), plan.new_states()
    workspace, reserve = scratch(plan.work_size), runtime.empty(plan.reserve_size, numpy.uint8)
    copy_into(reserve, original)  # cuDNN overwrites it.
    libcudnn.RNNBackwardData(
        get_handle(), network.rnn, None, plan.y, y.data.ptr, gy.data.ptr, plan.x, gx.data.ptr,
        plan.state, address(hx), address(ghy), ghx.data.ptr, plan.state, address(cx), address(gcy), address(gcx),
        network.bytes, weights.data.ptr, plan.work_size, workspace.ptr, plan.reserve_size, reserve.data.ptr,
    )  # fmt: skip
    return gx, ghx, gcx, saved._replace(reserve=reserve)


def rnn_backward_weights(saved: Saved, spec: RNNSpec) -> tuple[list[Array], list[Array]]:
    """The gradients of `ws` and `bs`, as C-contiguous views of one buffer. `saved` is from `rnn_backward_data`."""
    plan, x, hx, _, y, weights, reserve = saved
    network = plan.network
    gradient, workspace = zeros(x, weights.shape, weights.dtype), scratch(plan.work_size)
    libcudnn.RNNBackwardWeights(
        get_handle(), network.rnn, libcudnn.CUDNN_WGRAD_MODE_ADD, None,
        plan.x, x.data.ptr, plan.state, address(hx), plan.y, y.data.ptr,
        network.bytes, gradient.data.ptr, plan.work_size, workspace.ptr, plan.reserve_size, reserve.data.ptr,
    )  # fmt: skip
    views = network.views(gradient)
    return views[: len(views) // 2], views[len(views) // 2 :]
