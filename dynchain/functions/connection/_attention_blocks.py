"""Attention composed of products and a softmax. Long inputs go a block of queries at a time, and keep no weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config, force_backprop_mode, no_backprop_mode, using_config
from dynchain.core.backprop import grad
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Identity, Operation
from dynchain.core.thread_state import state
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions.activation._softmax import softmax
from dynchain.functions.array._join import concat, split_axis
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.connection._attention_masks import Band, bias_and_blind, unless_blind
from dynchain.functions.math._matmul import matmul
from dynchain.functions.noise._dropout import _Dropout, dropout
from dynchain.utils._dtypes import Array, Shape, accumulator

LONG = 512 * 512
"""Above this many pairs of a query and a key, the weights are not kept."""
_ROWS = 128
_SCORES_ON_GPU = 1 << 24  # Blocks with fewer would spend their time being launched.


def _by_heads(a: Variable, b: Variable, transb: bool = False) -> Variable:
    """`a @ b`. Heads of `a` that share one of `b` become rows of one matrix, so `b` is not repeated."""
    if a.ndim < 4 or not 0 < b.shape[-3] < a.shape[-3]:
        return matmul(a, b, transb=transb)
    *batch, heads, rows, columns = a.shape
    y = matmul(reshape(a, (*batch, b.shape[-3], heads // b.shape[-3] * rows, columns)), b, transb=transb)
    return reshape(y, (*y.shape[:-3], heads, rows, y.shape[-1]))


def weights_of(q: Variable, k: Variable, bias: Variable | None, scale: float) -> Variable:
    """How much each query takes of each value, in at least float32: scores overflow half precision easily."""
    wide = accumulator(q.dtype)
    scores = _by_heads(cast(q, wide) * scale, cast(k, wide), transb=True)
    return softmax(scores if bias is None else scores + bias, -1)


def mix(weights: Variable, v: Variable) -> Variable:
    return cast(_by_heads(weights, cast(v, weights.dtype)), v.dtype)


def _whole(band: Band, scale: float, drop: Any, q: Variable, k: Variable, v: Variable, mask: Input = None) -> Variable:
    bias, blind = bias_and_blind(mask, band, q, k)
    if bias is not None and scope.fusing and (mask is None or mask.dtype in (bool, q.dtype)):
        bias = cast(cast(bias, q.dtype), bias.dtype)  # This shows the compiler that q's precision holds it.
    weights = weights_of(q, k, bias, scale)
    return unless_blind(mix(drop(weights) if drop else weights, v), blind)


class _RepeatedDropout:
    """Drops the same elements in each call, and keeps no mask."""

    def __init__(self, ratio: float) -> None:
        self.ratio = ratio
        self._first: Any = None

    def __call__(self, x: Variable) -> Variable:
        if on_gpu(x.array):
            self._first = _Dropout(self.ratio, None) if self._first is None else self._first.again()
            return self._first(x)
        if self._first is None:
            self._first = numpy.random.randint(2**32, size=4, dtype=numpy.uint32)
        is_kept = numpy.random.default_rng(self._first).random(x.shape, numpy.float32) >= self.ratio
        return x * (is_kept * x.dtype.type(1 / (1 - self.ratio)))


class _Recomputed(Operation):
    """`_Recomputed(func)(*inputs, y)` is `y`, which was `func(*inputs)`. Backward calls `func` again.

    `forget` would also rewind the global generators, under any thread that is drawing from them.
    """

    name = "attention_block"
    _lowered_by_autocast = ()

    def __init__(self, func: Callable[..., Variable]) -> None:
        self.func = func

    def compute(self, *arrays: Array) -> Array:
        self.retain_inputs(range(len(arrays) - 1))
        return arrays[-1]

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        keep_graph, retained = config.enable_backprop, self.get_retained_inputs()
        with force_backprop_mode(), using_config("autocast", None):
            copies = [Identity()(x) if i in target_input_indexes else x for i, x in enumerate(retained)]
            wanted = [i for i in target_input_indexes if i < len(copies)]
            found = grad(
                [self.func(*copies)], [copies[i] for i in wanted], grad_outputs, enable_double_backprop=keep_graph
            )
        return [*found, *[None] * (len(target_input_indexes) - len(wanted))]


def _block_rows(q: Variable, scores: Shape) -> int:
    """On the CPU it does not follow the batch size, so that an exported graph is the same for all."""
    *batch, queries, keys = scores
    if queries * keys <= LONG:
        return queries
    return max(_ROWS, _SCORES_ON_GPU // max(math.prod(batch) * keys, 1) // _ROWS * _ROWS) if on_gpu(q.array) else _ROWS


def composed_attention(
    q: Variable, k: Variable, v: Variable, mask: Input, band: Band, scale: float, ratio: float, scores: Shape
) -> Variable:
    (queries, keys), rows = scores[-2:], _block_rows(q, scores)
    drop: Any = functools.partial(dropout, ratio=ratio) if ratio else None
    if rows >= queries:
        return _whole(band, scale, drop, q, k, v, mask)

    dtype, starts = q.dtype, range(0, queries, rows)
    q, k, v = (cast(x, accumulator(dtype)) for x in (q, k, v))  # The blocks' gradients are summed in this.
    masks = [] if mask is None else [reshape(as_variable(mask), (1,) * (q.ndim - mask.ndim) + mask.shape)]
    recomputes = config.enable_backprop and not (state.tangent_levels or state.interceptor)
    blocks = []
    for start, some in zip(starts, split_axis(q, list(starts[1:]), q.ndim - 2)):
        narrowed, seen = band.block(start, start + some.shape[-2], keys)
        inputs = [some, k[..., seen, :], v[..., seen, :]]
        for x in masks:
            spans = zip((slice(start, start + rows), seen), x.shape[-2:])
            inputs.append(x[(..., *[span if n > 1 else slice(None) for span, n in spans])])
        if not recomputes:
            blocks.append(_whole(narrowed, scale, drop, *inputs))
            continue
        func = functools.partial(_whole, narrowed, scale, _RepeatedDropout(ratio) if ratio else None)
        with no_backprop_mode():
            y = func(*inputs)
        blocks.append(_Recomputed(func)(*inputs, y.array))
    return cast(concat(blocks, q.ndim - 2), dtype)
