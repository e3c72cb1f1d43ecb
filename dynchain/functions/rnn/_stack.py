"""A whole stack of recurrent layers on packed sequences, as one node."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.backends import array_ops, cudnn, seeding
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import where
from dynchain.backends.layout import empty
from dynchain.backends.ops import recurrent
from dynchain.backends.ops.routes import Routes
from dynchain.backends.specs.cells import CELLS
from dynchain.backends.specs.layers import RNNSpec
from dynchain.backends.specs.tensor_core import should_use_cudnn_tensor_core
from dynchain.configuration import config
from dynchain.core.forward_mode import jvp
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.variable import Input, Variable
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._join import Split, concat, split_axis, stack
from dynchain.functions.array._views import cast
from dynchain.functions.connection._linear import linear
from dynchain.utils._checks import as_integer, as_real, autocast_joins, checked, invalid, require_floating
from dynchain.utils._dtypes import Array, Shape, accumulator, float32, is_half

ROUTES = Routes(recurrent, recurrent, "rnn_declines")
_STATE_NAMES = ("hx", "cx")
_spec = functools.lru_cache(256)(RNNSpec)


@formula
def _survives(draw: Any, ratio: Any) -> Any:
    return draw >= ratio


@formula
def _drop(x: Any, survives: Any, scale: Any) -> Any:
    return where(survives, x * scale, 0)


@functools.lru_cache(256)
def _parameter_shapes(gates: int, layers: int, directions: int, in_size: int, hidden: int) -> list[Shape]:
    widths = [in_size] * directions + [directions * hidden] * (directions * (layers - 1))
    matrices: list[Shape] = [(hidden, n) for width in widths for n in [width] * gates + [hidden] * gates]
    return matrices + [(hidden,)] * len(matrices)


def _joined(parts: Arrays) -> Array:
    """The states of successive layers as one array."""
    if len(parts) == 1:
        return parts[0]
    whole = empty(parts[0], (len(parts), *parts[0].shape), parts[0].dtype)
    array_ops.copy_many(list(whole), parts)
    return whole.reshape(len(parts) * len(parts[0]), *parts[0].shape[1:])


def _in_dtype(dtype: numpy.dtype, *arrays: Array) -> tuple[Array, ...]:
    return tuple([None if x is None else array_ops.cast(x, dtype) for x in arrays])


def _in_dtypes_of(inputs: Arrays, gradients: list[Array]) -> list[Array]:
    """The gradients, of which the last ones may be missing, cast in one launch."""
    casts = {i: g for i, (x, g) in enumerate(zip(inputs, gradients)) if g is not None and g.dtype != x.dtype}
    for i, gradient in casts.items():
        gradients[i] = empty(gradient, gradient.shape, inputs[i].dtype)
    array_ops.copy_many([gradients[i] for i in casts], list(casts.values()))
    return gradients


def _why_not_cudnn(x: Array, spec: RNNSpec, batch: int) -> str | None:
    """Without `autocast` or TF32, which Chainer lacks, 'auto' means cuDNN as it does there."""
    if batch > 0 and spec.batch_sizes[:1] != (batch,):
        return "a sequence is empty"
    is_lowered = config.autocast is not None if is_half(x.dtype) else config.allow_tf32
    if is_lowered and config.use_cudnn == "auto" and recurrent.takes_one_launch(x, spec, batch):
        return "dynchain's own kernel takes all steps of a small batch in one launch"
    return None


class _Stack(FusedOperation):
    """From x, the states that are given, all matrices and all biases, to y and the last states.

    The masks between layers come from dynchain's generators, since cuDNN's own could not be saved and restored. So with
    dropout a route runs one layer at a time, and without it all at once.
    """

    def __init__(self, name: str, spec: RNNSpec, ratio: float, given: Sequence[bool]) -> None:
        self.name, self._spec, self._ratio, self._given = name, spec, ratio, given
        self._scale = 1 / (1 - ratio)
        self._lowered_by_autocast = range(1 + sum(given))  # The routes cast the parameters as they join them.

    def _unpack(self, inputs: Sequence[Any]) -> tuple[Any, list[Any], Sequence[Any], Sequence[Any]]:
        start, present = 1 + sum(self._given), iter(inputs[1:3])
        middle = (start + len(inputs)) // 2
        states = [next(present) if given else None for given in self._given]
        return inputs[0], states, inputs[start:middle], inputs[middle:]

    def _check(self, x: Array, states: Arrays, ws: Arrays, bs: Arrays) -> int:
        """Returns how many sequences there are."""
        spec, name = self._spec, self.name
        require_floating(name, xs=x)
        shapes = _parameter_shapes(spec.gates, spec.layers, spec.directions, x.shape[1], spec.hidden_size)
        parameters, dtype = (*ws, *bs), x.dtype
        if [p.shape for p in parameters] != shapes or {p.dtype for p in parameters} != {dtype}:
            for i, (p, shape) in enumerate(zip(parameters, shapes)):
                is_bias = i >= len(ws)
                label = "{}[{}][{}]".format("bs" if is_bias else "ws", *divmod(i % len(ws), 2 * spec.gates))
                require_floating(name, **{label: p})
                if p.shape != shape:
                    raise invalid(name, f"{label} of shape {shape}, for inputs of size {x.shape[1]}", **{label: p})
                if is_bias and p.dtype != dtype and not autocast_joins({p.dtype, dtype}):
                    raise invalid(name, f"{label} of the inputs' dtype, {dtype}", **{label: p})
        present = {label: state for label, state in zip(_STATE_NAMES, states) if state is not None}
        batch = max([*spec.batch_sizes[:1], *[s.shape[1] for s in present.values() if s.ndim == 3]], default=0)
        shape = spec.layers * spec.directions, batch, spec.hidden_size
        for label, state in present.items():
            if state.shape != shape or state.dtype != dtype:
                raise invalid(name, f"{label} of shape {shape} and the inputs' dtype, {dtype}", **present)
        return batch

    def _share(self, values: Sequence[Any] | Array | None, part: int) -> Any:
        """Of something that has entries for every layer, those of one call of the route."""
        if values is None or self._calls == 1:
            return values
        count = len(values) // self._calls
        return values[part * count : (part + 1) * count]

    def compute(self, *arrays: Array) -> tuple[Array, ...]:
        x, states, ws, bs = self._unpack(arrays)
        self._batch = self._check(x, states, ws, bs)
        self._input_indexes_to_retain = range(len(arrays))
        self._calls = self._spec.layers if self._ratio else 1
        whole, tensor_core = self._spec, should_use_cudnn_tensor_core(x.dtype)
        spec = self._call_spec = _spec(whole.mode, whole.layers // self._calls, *whole[2:-1], tensor_core)
        route = self._route = ROUTES.choose(x, spec, refuse_cudnn=_why_not_cudnn(x, spec, self._batch))
        forward = route.rnn_forward_inference if route is cudnn and not config.train else route.rnn_forward_training
        # cuDNN rounds the gates' sums to its data type, which only `autocast` asks for. TF32 keeps the tensor cores.
        dtype = x.dtype
        self._dtype = accumulator(dtype) if route is cudnn and config.autocast is None else dtype
        x, hx, cx = _in_dtype(self._dtype, x, *states, None)[:3]
        self._masks, self._saved, last = [], [], []
        for part in range(self._calls):
            if part:
                draw = seeding.uniform(x, x.shape, float32)
                self._masks.append(_survives(draw, self._ratio, dtype=numpy.dtype(bool)))
                x = _drop(x, self._masks[-1], self._scale)
            x, hy, cy, *saved = forward(x, *[self._share(each, part) for each in (hx, cx, ws, bs)], spec)
            self._saved += saved
            last.append((hy, cy)[: len(states)])
        return _in_dtype(dtype, x, *map(_joined, zip(*last)))

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        if not self._saved:
            raise RuntimeError(
                f"{self.name}: cuDNN keeps nothing for backward while config.train is False. Run forward with "
                "config.train set to True, or with config.use_cudnn set to 'never'"
            )
        gy, ghy, gcy = _in_dtype(self._dtype, *gys, None)[:3]
        route, spec = self._route, self._call_spec
        first: list[Arrays] = []
        gws: list[Array] = []
        gbs: list[Array] = []
        for part in reversed(range(self._calls)):
            shares = self._share(ghy, part), self._share(gcy, part)
            options = {} if route is cudnn or part or wanted[0] == 0 else {"wants_gx": False}
            gy, *gstates, saved = route.rnn_backward_data(self._saved[part], gy, *shares, spec, **options)
            first.insert(0, gstates)
            if wanted[-1] > sum(self._given):
                gws[:0], gbs[:0] = route.rnn_backward_weights(saved, spec)
            if part:
                gy = _drop(gy, self._masks[part - 1], self._scale)
        gstates = list(itertools.compress(zip(*first), self._given))
        gradients = [gy, *[_joined(parts) if i in wanted else None for i, parts in enumerate(gstates, 1)], *gws, *gbs]
        return _in_dtypes_of(inputs, gradients)

    def composed(self, *inputs: Variable) -> tuple[Variable, ...]:
        spec, dtype, wide = self._spec, inputs[0].dtype, accumulator(inputs[0].dtype)
        x, states, ws, bs = self._unpack([cast(each, wide) for each in inputs])
        with x.device.create_context():
            zero = array_ops.zeros(x.array, (self._batch, spec.hidden_size), wide)
        last: list[Sequence[Input]] = []
        for layer in range(spec.layers):
            if layer and self._masks:
                x = Elementwise(_drop, self._scale, integers=True)(x, self._masks[layer - 1])
            ys = []
            for direction in range(spec.directions):
                at = len(last)
                own = slice(at * 2 * spec.gates, (at + 1) * 2 * spec.gates)
                start = [zero if state is None else state[at] for state in states]
                y, end = _composed_pass(spec, x, start, ws[own], bs[own], direction == 1)
                ys.append(y)
                last.append(end)
            x = concat(ys, 1)
        return tuple(cast(y, dtype) for y in (x, *map(stack, zip(*last))))

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return jvp(self.composed, inputs, tangents)[1]


def _composed_pass(
    spec: RNNSpec, x: Variable, states: Sequence[Input], ws: Sequence[Variable], bs: Sequence[Variable], reverse: bool
) -> tuple[Variable, Sequence[Input]]:
    """One direction of one layer: its packed output, and its last states."""
    cell, gates = CELLS[spec.mode], spec.gates
    if not spec.batch_sizes:
        return linear(x, ws[0]), states
    from_x = linear(x, concat([ws[j] for j in cell.input_order], 0), concat([bs[j] for j in cell.input_order], 0))
    state_weights, state_bias = concat(ws[gates:], 0), concat(bs[gates:], 0)
    order = -1 if reverse else 1
    ys = []
    for step in split_steps(from_x, spec.batch_sizes)[::order]:
        count, shift = len(step), cell.shift
        active = [state if len(state) == count else state[:count] for state in states]
        of_x, of_h = (split_axis(each, gates, 1) for each in (step, linear(active[0], state_weights, state_bias)))
        slots = [*of_x[:shift], *[a + b for a, b in zip(of_x[shift:], of_h)], *of_h[gates - shift :]]
        updated = Elementwise(cell.step).apply((*slots, *active))
        ys.append(updated[0])
        states = [new if len(old) == count else concat((new, old[count:]), 0) for new, old in zip(updated, states)]
    return concat(ys[::order], 0), states


def split_steps(packed: Input, sizes: Shape) -> tuple[Variable, ...]:
    """The rows of `packed` in runs of these sizes."""
    return Split("split_axis", [(rows, ...) for rows in recurrent.step_rows(sizes)]).apply((packed,))


def run_stack(
    mode: str,
    directions: int,
    n_layers: int,
    dropout_ratio: float,
    states: Sequence[Input],
    ws: Sequence[Sequence[Input]],
    bs: Sequence[Sequence[Input]],
    x: Input,
    batch_sizes: Shape,
) -> tuple[Variable, ...]:
    """The packed output and the last states. `x` holds the rows of step 0, then those of step 1, and so on."""
    name = operation_name(mode, directions)
    layers = as_integer(name, "n_layers", n_layers)
    if layers < 1:
        raise ValueError(f"{name}: n_layers must be at least 1, got {layers}")
    if not 0 <= dropout_ratio < 1:
        raise ValueError(f"{name}: dropout_ratio must be in [0, 1), got {dropout_ratio}")
    count = 2 * len(CELLS[mode].input_order)
    for label, groups in (("ws", ws), ("bs", bs)):
        if (lengths := [len(group) for group in groups]) != [count] * (layers * directions):
            raise ValueError(
                f"{name}: {label} must hold {layers * directions} lists, one for each layer and direction, of "
                f"{count} entries each; got lists of lengths {lengths}"
            )
    if checked(ws[0][0]).ndim != 2:
        raise invalid(name, "ws[0][0] of 2 axes", **{"ws[0][0]": ws[0][0]})
    spec = _spec(mode, layers, directions, len(ws[0][0]), 0.0, batch_sizes)
    node = _Stack(name, spec, as_real(dropout_ratio) if config.train else 0, [state is not None for state in states])
    return node.apply((x, *[state for state in states if state is not None], *itertools.chain(*ws, *bs)))


def operation_name(mode: str, directions: int) -> str:
    return f"n_step_{'bi' * (directions - 1)}{mode if mode in ('gru', 'lstm') else 'rnn'}"
