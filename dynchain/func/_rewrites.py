"""Operations that `vmap` takes as their definitions in simpler ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends.array_ops import is_counted, kept_shape
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import maximum
from dynchain.configuration import config, force_backprop_mode
from dynchain.core.backprop import grad
from dynchain.core.function_node import FunctionNode
from dynchain.core.operation import Cast, FusedOperation, Identity, _Adjoint, _FusedGradient
from dynchain.core.variable import Variable, as_array, wrap
from dynchain.func._stand_in import StandIn
from dynchain.functions._detached import Detached
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._broadcast import _BroadcastTo, _SumTo, broadcast_to, sum_to
from dynchain.functions.array._join import Join
from dynchain.functions.array._slice import Slice
from dynchain.functions.array._take import AddAt, Take
from dynchain.functions.array._views import Reshape, Transpose, cast, reshape, transpose
from dynchain.functions.connection._embed_id import _embedding_row, _EmbedID
from dynchain.functions.connection._linear import Linear
from dynchain.functions.loss._softmax_cross_entropy import _SoftmaxCrossEntropy
from dynchain.functions.math._reduction import _Sum, sum
from dynchain.functions.normalization._batch import _FixedBatchNormalization
from dynchain.functions.normalization._by_norm import _Normalize
from dynchain.functions.normalization._per_sample import _GroupNormalization, _RowNormalization
from dynchain.functions.rnn._lstm import _LSTM
from dynchain.utils._dtypes import accumulator

Outputs = tuple[Variable, ...]
_COMPOSED = (Linear, _RowNormalization, _GroupNormalization, _FixedBatchNormalization, _Normalize, _LSTM)
"""Their definitions have no side effect, and read nothing that a forward saved."""


def _as_tuple(outputs: Any) -> Outputs:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _embedding(node: _EmbedID, W: Variable, x: Variable) -> Variable:
    rows = Detached(_embedding_row, node.ignored, len(W) - 1, dtype=numpy.int64)(x)
    return Take(node.name, ignore=-1, wrap=False)(W, rows)


@formula
def _per_label(total: Any, labels: Any) -> Any:
    return total / maximum(labels, 1)


def _mean_loss(node: Any, x: Variable, t: Variable, *weights: Variable) -> Variable:
    each, wide = node.again(), accumulator(x.dtype)
    each.reduce = "no"
    total = sum(each(cast(x, wide), t, *weights))
    if node.normalize:
        mean = Elementwise(_per_label)(total, sum(Detached(is_counted, node.ignore_label, dtype=wide)(t)))
    else:
        mean = total / max(len(x), 1)
    return cast(mean, x.dtype if config.autocast is None else wide)


def applies(node: FunctionNode) -> bool:
    if isinstance(node, _SoftmaxCrossEntropy):
        return node.reduce == "mean"
    return isinstance(node, (*_COMPOSED, _EmbedID))


def rewritten(node: Any, inputs: list[Variable]) -> Outputs:
    if isinstance(node, _SoftmaxCrossEntropy):
        return (_mean_loss(node, *inputs),)
    return _as_tuple(_embedding(node, *inputs) if isinstance(node, _EmbedID) else node.composed(*inputs))


def _spread_sum(node: _Sum, gy: Variable) -> Variable:
    scaled = gy if node.scale == 1 or not math.prod(node.x_shape) else gy * node.scale
    return broadcast_to(reshape(scaled, kept_shape(node.x_shape, node.axes)), node.x_shape)


def _options(node: Take) -> dict[str, Any]:
    return {"ignore": node.ignore, "wrap": node.wrap}


_ADJOINTS: dict[type, Callable[..., Variable]] = {
    Cast: lambda node, gy: cast(gy, node.x_dtype),
    Reshape: lambda node, gy: reshape(gy, node.x_shape),
    Transpose: lambda node, gy: transpose(gy, numpy.argsort(node.axes).tolist()),
    _BroadcastTo: lambda node, gy: sum_to(gy, node.x_shape),
    _SumTo: lambda node, gy: broadcast_to(gy, node.x_shape),
    _Sum: _spread_sum,
    Slice: lambda node, gy: Join(node.name, node.x_shape, [node.place], None, 0)(gy),
    Take: lambda node, gy, at: AddAt(node.name, node.x_shape[node.axis], node.axis, **_options(node))(gy, at),
    AddAt: lambda node, gy, at: Take(node.name, node.axis, **_options(node))(gy, at),
    _EmbedID: lambda node, gy, _: AddAt(node.name, node.x_shape[0], ignore=-1, wrap=False)(gy, node._rows),
}


def _fused_gradient(node: _FusedGradient, inputs: list[Variable]) -> Outputs:
    original, keeps_graph = node._original, config.enable_backprop

    def of_the_wanted_alone(wanted: Any, xs: Any, outputs: Any, gys: Any) -> Any:
        with force_backprop_mode():
            copies = Identity().apply(xs)
            pairs = [pair for pair in zip(_as_tuple(original.composed(*copies)), gys) if pair[1] is not None]
        ys, gys = zip(*pairs)
        return dict(zip(wanted, grad(ys, [copies[i] for i in wanted], gys, enable_double_backprop=keeps_graph)))

    has_own = type(original).composed_gradient is not FusedOperation.composed_gradient
    gradients = node._gradients(original.composed_gradient if has_own else of_the_wanted_alone, inputs)
    return tuple([wrap(None) if each is None else each for each in gradients])


def of_derivative(node: FunctionNode, inputs: list[Variable]) -> Outputs | None:
    """A gradient that is one routine on arrays, if any of those is a stand-in, as ordinary operations."""
    if type(node) is _Adjoint and (rule := _ADJOINTS.get(type(node._original))):
        operands = *inputs, *node._original._indices
        if any(isinstance(as_array(x), StandIn) for x in operands):
            return (rule(node._original, *operands),)
    elif type(node) is _FusedGradient and any(isinstance(as_array(x), StandIn) for x in inputs):
        return _fused_gradient(node, inputs)
    return None
