"""Recurrent networks on NumPy and on generated kernels, with the functions and shapes of `backends.cudnn`'s.

A layer is one product for all its inputs, and then one small product and one formula for each step. The states are
updated in place, each step touching only the sequences that it holds, so unequal lengths need no other care in either
direction. The states may have more rows than any step; those pass through.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends._arrays import add, cast, copy, copy_into, copy_many, matmul, reduce, zeros
from dynchain.backends._cells import CELLS, Cell
from dynchain.backends._layout import empty
from dynchain.backends._specs import RNNSpec
from dynchain.backends.cuda._runtime import on_gpu
from dynchain.utils._dtypes import Array, Shape, accumulator


class _Pass(NamedTuple):
    """What one direction of one layer leaves for backward. `gradient`, the slots', is set by `rnn_backward_data`."""

    x: Array
    input_weights: Array
    state_weights: Array
    kept: list[Array]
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


def _states(like: Array, given: Sequence[Array], shape: Shape, dtypes: Sequence[numpy.dtype]) -> list[Array]:
    return [
        zeros(like, shape, dtype) if state is None else copy_into(empty(like, shape, dtype), state)
        for state, dtype in zip(given, dtypes)
    ]


def _join_parameters(cell: Cell, ws: Sequence[Array], bs: Sequence[Array], x: Array) -> tuple[Array, Array, Array]:
    """The input's matrices as one, the state's as one, and each slot's total bias."""
    gates, (hidden, in_size) = len(cell.input_order), ws[0].shape
    of_input, of_state = (empty(x, (gates, hidden, width), x.dtype) for width in (in_size, hidden))
    biases = (zeros if cell.shift else empty)(x, (2, cell.slots, hidden), accumulator(x.dtype))
    copy_many(
        [*of_input, *of_state, *biases[0, :gates], *biases[1, cell.shift :]],
        [p for group in (ws, bs) for p in (*[group[j] for j in cell.input_order], *group[gates:])],
    )
    rows = gates * hidden
    return of_input.reshape(rows, in_size), of_state.reshape(rows, hidden), add(biases[0], biases[1]).reshape(-1)


def _forward_pass(
    cell: Cell, x: Array, states: list[Array], ws: Sequence[Array], bs: Sequence[Array], y: Array, steps: list[slice]
) -> _Pass:
    input_weights, state_weights, bias = _join_parameters(cell, ws, bs, x)
    width = len(input_weights)
    sums = empty(x, (len(x), len(bias)), bias.dtype)
    matmul(x, input_weights.T, bias[:width], out=sums[:, :width])
    if cell.shift:
        copy_into(sums[:, width:], bias[width:])
    slots, recurrent = _columns(sums, cell.slots), sums[:, len(bias) - width :]
    old_h = empty(x, y.shape, x.dtype)
    kept = [*slots, old_h, *[empty(x, y.shape, sums.dtype) for _ in range(cell.kept - cell.slots - 1)]]
    transposed = state_weights.T
    for rows in steps:
        if len(states[0]) == (count := rows.stop - rows.start):
            active = states
        else:
            active = [state[:count] for state in states]
        matmul(active[0], transposed, out=recurrent[rows], accumulate=True)
        here = [array[rows] for array in kept]
        cell.forward(*here[: cell.slots], *active, out=(y[rows], *active, *here))
    return _Pass(x, input_weights, state_weights, kept)


def _backward_pass(cell: Cell, saved: _Pass, gy: Array, gstates: list[Array], steps: list[slice]) -> _Pass:
    hidden = gy.shape[1]
    gradient = empty(gy, (len(gy), cell.slots * hidden), saved.x.dtype)
    slots, recurrent = _columns(gradient, cell.slots), gradient[:, cell.shift * hidden :]
    for rows in steps:
        if len(gstates[0]) == (count := rows.stop - rows.start):
            active = gstates
        else:
            active = [state[:count] for state in gstates]
        out = (*[slot[rows] for slot in slots], *active[not cell.carries_h :])
        cell.backward(gy[rows], *active, *[array[rows] for array in saved.kept], out=out)
        matmul(recurrent[rows], saved.state_weights, out=active[0], accumulate=cell.carries_h)
    return saved._replace(gradient=gradient)


def rnn_forward_training(
    x: Array, hx: Array | None, cx: Array | None, ws: Sequence[Array], bs: Sequence[Array], spec: RNNSpec
) -> tuple[Array, Array, Array | None, Saved]:
    cell, steps, dtype, wide = CELLS[spec.mode], step_rows(spec.batch_sizes), x.dtype, accumulator(x.dtype)
    # In half precision only the operands of a GPU's products stay narrow.
    x = x if on_gpu(x) else cast(x, wide)
    batch = next((state.shape[1] for state in (hx, cx) if state is not None), max(spec.batch_sizes, default=0))
    shape = spec.layers * spec.directions, batch, spec.hidden_size
    states = _states(x, (hx, cx)[: cell.states], shape, (x.dtype, wide))
    passes: list[_Pass] = []
    for _ in range(spec.layers):
        y = empty(x, (len(x), spec.directions * spec.hidden_size), x.dtype)
        for part, order in zip(_columns(y, spec.directions), (steps, steps[::-1])):
            at = len(passes)
            own = slice(at * 2 * spec.gates, (at + 1) * 2 * spec.gates)
            passes.append(_forward_pass(cell, x, [state[at] for state in states], ws[own], bs[own], part, order))
        x = y
    parameter_dtype = dtype if all(p.dtype == dtype for p in (*ws, *bs)) else wide
    hy, cy = (*[cast(state, dtype) for state in states], None)[:2]
    return cast(x, dtype), hy, cy, Saved(passes, batch, dtype, parameter_dtype)


def rnn_backward_data(
    saved: Saved, gy: Array | None, ghy: Array | None, gcy: Array | None, spec: RNNSpec
) -> tuple[Array, Array, Array | None, Saved]:
    cell, steps, passes = CELLS[spec.mode], step_rows(spec.batch_sizes), list(saved.passes)
    x, wide = passes[0].x, accumulator(saved.dtype)
    gstates = _states(x, (ghy, gcy)[: cell.states], (len(passes), saved.batch, spec.hidden_size), (wide, wide))
    if gy is None:
        gy = zeros(x, (len(x), spec.directions * spec.hidden_size), x.dtype)
    for first in reversed(range(0, len(passes), spec.directions)):
        gx = empty(x, passes[first].x.shape, wide)
        for at, part, order in zip(itertools.count(first), _columns(gy, spec.directions), (steps[::-1], steps)):
            passes[at] = done = _backward_pass(cell, passes[at], part, [state[at] for state in gstates], order)
            matmul(done.gradient[:, : len(done.input_weights)], done.input_weights, out=gx, accumulate=at > first)
        gy = gx
    ghx, gcx = (*[cast(state, saved.dtype) for state in gstates], None)[:2]
    return cast(gy, saved.dtype), ghx, gcx, saved._replace(passes=passes)


def rnn_backward_weights(saved: Saved, spec: RNNSpec) -> tuple[list[Array], list[Array]]:
    cell, gates, hidden, dtype = CELLS[spec.mode], spec.gates, spec.hidden_size, saved.parameter_dtype
    slot_of = [cell.input_order.index(j) for j in range(gates)]
    gws, gbs = [], []
    for x, _, _, kept, gradient in saved.passes:
        of_input = matmul(gradient[:, : gates * hidden].T, x, dtype=dtype).reshape(gates, hidden, x.shape[1])
        of_state = matmul(gradient[:, cell.shift * hidden :].T, kept[cell.slots], dtype=dtype)
        gws += [*[of_input[k] for k in slot_of], *of_state.reshape(gates, hidden, hidden)]
        totals = reduce(gradient, "sum", (0,), dtype=dtype).reshape(cell.slots, hidden)
        # Gradients may not share memory, and one copy here spares backward a copy for each.
        gbs += [*[totals[k] for k in slot_of], *copy(totals[cell.shift :])]
    return gws, gbs
