"""Recurrent networks on NumPy and on generated kernels, with the functions and shapes of `backends.cudnn`'s.

A layer is one product for all its inputs, and then one small product and one formula for each step, or where it suits
one kernel for all the steps. The states are updated in place, each step touching only the sequences that it holds, so
unequal lengths need no other care in either direction. The states may have more rows than any step; those pass through.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends.array_ops import add, cast, copy, copy_into, copy_many, dense, matmul, reduce, zeros
from dynchain.backends.cpu import recurrent_steps as on_cpu
from dynchain.backends.cuda.ops import recurrent_step as fused
from dynchain.backends.cuda.ops.recurrent_step import Operand
from dynchain.backends.cuda.runtime.blas import aligned_length
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.cuda.runtime.kernel import prefers_general_kernels
from dynchain.backends.layout import empty
from dynchain.backends.specs.cells import CELLS, Cell
from dynchain.backends.specs.layers import RNNSpec
from dynchain.utils._dtypes import Array, Shape, accumulator


class _Pass(NamedTuple):
    """What one direction of one layer leaves for backward. `gradient`, the slots', is set by `rnn_backward_data`."""

    x: Array
    input_weights: Array
    state_weights: Array
    old_h: Array
    kept: Any
    gradient: Array = None


class Saved(NamedTuple):
    passes: list[_Pass]
    batch: int
    dtype: numpy.dtype
    parameter_dtype: numpy.dtype


@functools.lru_cache(256)
def step_rows(batch_sizes: Shape) -> list[Any]:
    """The slice of packed rows for each step."""
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(batch_sizes)])]


def _columns(array: Array, count: int) -> list[Array]:
    width = array.shape[-1] // count
    return [array[..., k * width : (k + 1) * width] for k in range(count)]


def _row_length(hidden: int, like: Array) -> int:
    """h and the state's weights get columns of zeros up to this length, for the sake of each step's product."""
    return aligned_length(hidden, like.dtype) if on_gpu(like) else hidden


def _states(
    like: Array, given: Sequence[Array], shape: Shape, dtypes: Sequence[numpy.dtype], h_length: int
) -> list[Array]:
    states = []
    for state, dtype, length in zip(given, dtypes, (h_length, shape[-1])):
        states.append((zeros if state is None or length > shape[-1] else empty)(like, (*shape[:-1], length), dtype))
        if state is not None:
            copy_into(states[-1][..., : shape[-1]], state)
    return states


def _finished(states: list[Array], hidden: int, dtype: numpy.dtype) -> tuple[Array, Array]:
    """h and c without padding, the latter perhaps None."""
    return (*[dense(cast(state[..., :hidden], dtype)) for state in states], None)[:2]  # type: ignore[return-value]


def _join_parameters(cell: Cell, ws: Sequence[Array], bs: Sequence[Array], x: Array) -> tuple[Array, Array, Array]:
    """The input's matrices as one, the state's as one, and each slot's total bias."""
    gates, (hidden, in_size) = len(cell.input_order), ws[0].shape
    length = _row_length(hidden, x)
    of_input = empty(x, (gates, hidden, in_size), x.dtype)
    of_state = (zeros if length > hidden else empty)(x, (gates, hidden, length), x.dtype)
    biases = (zeros if cell.shift else empty)(x, (2, cell.slots, hidden), accumulator(x.dtype))
    copy_many(
        [*of_input, *of_state[..., :hidden], *biases[0, :gates], *biases[1, cell.shift :]],
        [p for group in (ws, bs) for p in (*[group[j] for j in cell.input_order], *group[gates:])],
    )
    rows = gates * hidden
    return of_input.reshape(rows, in_size), of_state.reshape(rows, length), add(biases[0], biases[1]).reshape(-1)


def _is_one_launch(batch: int, weights: Array, multiplied: Array) -> bool:
    return (
        fused.suits(batch, weights.size, multiplied) and fused.is_aligned(multiplied) and not prefers_general_kernels()
    )


def takes_one_launch(x: Array, spec: RNNSpec, batch: int) -> bool:
    """For all the steps of a layer's forward pass."""
    return fused.suits(batch, spec.gates * spec.hidden_size * _row_length(spec.hidden_size, x), x)


def _forward_pass(
    cell: Cell, x: Array, states: list[Array], ws: Sequence[Array], bs: Sequence[Array], y: Array, steps: list[slice]
) -> _Pass:
    input_weights, state_weights, bias = _join_parameters(cell, ws, bs, x)
    width = len(input_weights)
    if not on_gpu(x):
        by_slot = empty(x, (cell.slots, *y.shape), x.dtype)
        gates, bias = len(cell.input_order), bias.reshape(cell.slots, 1, y.shape[1])
        by_gate = input_weights.reshape(gates, y.shape[1], x.shape[1])
        matmul(x, by_gate.swapaxes(1, 2), bias[:gates], out=by_slot[:gates])
        by_slot[gates:] = bias[gates:]
        kept = on_cpu.forward(cell, by_slot, state_weights, states, y, steps)
        return _Pass(x, input_weights, state_weights, kept[cell.slots], kept)
    sums = empty(x, (len(x), len(bias)), bias.dtype)
    matmul(x, input_weights.T, bias[:width], out=sums[:, :width])
    if cell.shift:
        copy_into(sums[:, width:], bias[width:])
    old_h = empty(x, y.shape, x.dtype)
    slots, recurrent = _columns(sums, cell.slots), sums[:, len(bias) - width :]
    kept = [*slots, old_h, *[empty(x, y.shape, sums.dtype) for _ in range(cell.kept - cell.slots - 1)]]
    transposed, states = state_weights.T, [states[0], states[0][:, : y.shape[1]], *states[1:]]
    if _is_one_launch(len(states[0]), state_weights, states[0]):
        packed, own = [Operand(x, True) for x in (y, *kept)], [Operand(state, False) for state in states[1:]]
        both_h = copy_into(empty(x, (2, *states[0].shape), x.dtype), states[0])
        fused.forward(
            cell, state_weights, both_h, [*packed[1 : 1 + cell.slots], *own, packed[0], *own, *packed[1:]], steps
        )
        steps = []
    for rows in steps:
        count = rows.stop - rows.start
        padded_h, *active = states if len(states[0]) == count else [state[:count] for state in states]
        matmul(padded_h, transposed, out=recurrent[rows], accumulate=True)
        here = [array[rows] for array in kept]
        cell.forward(*here[: cell.slots], *active, out=(y[rows], *active, *here))
    return _Pass(x, input_weights, state_weights, old_h, kept)


def _backward_pass(cell: Cell, saved: _Pass, gy: Array, gstates: list[Array], steps: list[slice]) -> _Pass:
    hidden = gy.shape[1]
    gradient = empty(gy, (len(gy), cell.slots * hidden), saved.x.dtype)
    if not on_gpu(gy):
        on_cpu.backward(cell, saved.kept, saved.state_weights, gstates, cast(gy, gradient.dtype), gradient, steps)
        return saved._replace(gradient=gradient)
    slots, recurrent = _columns(gradient, cell.slots), gradient[:, cell.shift * hidden :]
    gstates = [gstates[0], gstates[0][:, :hidden], *gstates[1:]]
    if _is_one_launch(len(gstates[0]), saved.state_weights, recurrent):
        gy, own = gy if gy.strides[1] == gy.itemsize else dense(gy), [Operand(state, False) for state in gstates[1:]]
        packed = [Operand(x, True) for x in (*saved.kept, *slots)]
        operands = [Operand(gy, True), *own, *packed, *own[not cell.carries_h :]]
        fused.backward(cell, dense(saved.state_weights[:, :hidden].T), recurrent, operands, steps)
        steps = []
    for rows in steps:
        count = rows.stop - rows.start
        padded_gh, *active = gstates if len(gstates[0]) == count else [state[:count] for state in gstates]
        out = (*[slot[rows] for slot in slots], *active[not cell.carries_h :])
        cell.backward(gy[rows], *active, *[array[rows] for array in saved.kept], out=out)
        matmul(recurrent[rows], saved.state_weights, out=padded_gh, accumulate=cell.carries_h)
    return saved._replace(gradient=gradient)


def rnn_forward_training(
    x: Array, hx: Array | None, cx: Array | None, ws: Sequence[Array], bs: Sequence[Array], spec: RNNSpec
) -> tuple[Array, Array, Array | None, Saved]:
    cell, steps, dtype, wide = CELLS[spec.mode], step_rows(spec.batch_sizes), x.dtype, accumulator(x.dtype)
    # In half precision only the operands of a GPU's products stay narrow.
    x = x if on_gpu(x) else cast(x, wide)
    batch = next((state.shape[1] for state in (hx, cx) if state is not None), max(spec.batch_sizes, default=0))
    shape = spec.layers * spec.directions, batch, spec.hidden_size
    length = _row_length(spec.hidden_size, x)
    if prefers_general_kernels() and takes_one_launch(x, spec, batch):
        fused.start_building(cell, spec.hidden_size, length, x.dtype)
    states = _states(x, (hx, cx)[: cell.states], shape, (x.dtype, wide), length)
    passes: list[_Pass] = []
    for _ in range(spec.layers):
        y = empty(x, (len(x), spec.directions * spec.hidden_size), x.dtype)
        for part, order in zip(_columns(y, spec.directions), (steps, steps[::-1])):
            at = len(passes)
            own = slice(at * 2 * spec.gates, (at + 1) * 2 * spec.gates)
            passes.append(_forward_pass(cell, x, [state[at] for state in states], ws[own], bs[own], part, order))
        x = y
    parameter_dtype = dtype if all(p.dtype == dtype for p in (*ws, *bs)) else wide
    hy, cy = _finished(states, spec.hidden_size, dtype)
    return cast(x, dtype), hy, cy, Saved(passes, batch, dtype, parameter_dtype)


def rnn_backward_data(
    saved: Saved, gy: Array | None, ghy: Array | None, gcy: Array | None, spec: RNNSpec, wants_gx: bool = True
) -> tuple[Array, Array, Array | None, Saved]:
    cell, steps, passes = CELLS[spec.mode], step_rows(spec.batch_sizes), list(saved.passes)
    x, wide = passes[0].x, accumulator(saved.dtype)
    shape, length = (len(passes), saved.batch, spec.hidden_size), passes[0].state_weights.shape[1]
    gstates = _states(x, (ghy, gcy)[: cell.states], shape, (wide, wide), length)
    if gy is None:
        gy = zeros(x, (len(x), spec.directions * spec.hidden_size), x.dtype)
    for first in reversed(range(0, len(passes), spec.directions)):
        gx = empty(x, passes[first].x.shape, wide) if first or wants_gx else None
        for at, part, order in zip(itertools.count(first), _columns(gy, spec.directions), (steps[::-1], steps)):
            passes[at] = done = _backward_pass(cell, passes[at], part, [state[at] for state in gstates], order)
            if gx is not None:
                matmul(done.gradient[:, : len(done.input_weights)], done.input_weights, out=gx, accumulate=at > first)
        gy = gx
    ghx, gcx = _finished(gstates, spec.hidden_size, saved.dtype)
    return None if gy is None else cast(gy, saved.dtype), ghx, gcx, saved._replace(passes=passes)


def rnn_backward_weights(saved: Saved, spec: RNNSpec) -> tuple[list[Array], list[Array]]:
    cell, gates, hidden, dtype = CELLS[spec.mode], spec.gates, spec.hidden_size, saved.parameter_dtype
    slot_of = [cell.input_order.index(j) for j in range(gates)]
    gws, gbs = [], []
    for x, _, _, old_h, _, gradient in saved.passes:
        of_input = matmul(gradient[:, : gates * hidden].T, x, dtype=dtype).reshape(gates, hidden, x.shape[1])
        of_state = matmul(gradient[:, cell.shift * hidden :].T, old_h, dtype=dtype)
        gws += [*[of_input[k] for k in slot_of], *of_state.reshape(gates, hidden, hidden)]
        totals = reduce(gradient, "sum", (0,), dtype=dtype).reshape(cell.slots, hidden)
        # Gradients may not share memory, and one copy here spares backward a copy for each.
        gbs += [*[totals[k] for k in slot_of], *copy(totals[cell.shift :])]
    return gws, gbs
