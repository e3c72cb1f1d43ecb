"""How `vmap` runs an operation once for all examples. One that is neither here nor in `_rewrites` is looped.

A rule gets the node, which has just run on one example; a copy of it from before that; that example's outputs; and
the operands. It returns the outputs with the examples along a first axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import cudnn
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import equal, where
from dynchain.backends.ops.convolution import ROUTES, reason_to_avoid_cudnn
from dynchain.core.function_node import FunctionNode
from dynchain.core.operation import Cast, Identity
from dynchain.core.variable import Variable
from dynchain.func._operand import Operand
from dynchain.functions._detached import Detached, Range
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions.activation._softmax import _Softmax
from dynchain.functions.array._along_axis import TakeAlong
from dynchain.functions.array._axes import moveaxis, swapaxes
from dynchain.functions.array._broadcast import _BroadcastTo, _SumTo, broadcast_to, sum_to
from dynchain.functions.array._join import Join, Split
from dynchain.functions.array._resize import Resample
from dynchain.functions.array._slice import Slice
from dynchain.functions.array._sort import SortedPositions
from dynchain.functions.array._take import AddAt, FlatIndices, Take, _OneHot
from dynchain.functions.array._views import Reshape, Transpose, cast, reshape, transpose
from dynchain.functions.connection._convolution import _SOURCES, _Product
from dynchain.functions.connection._rotary import Rotate
from dynchain.functions.loss._softmax_cross_entropy import _SoftmaxCrossEntropy
from dynchain.functions.math._cumulative import _CumSum, _Prod, _Recurrence
from dynchain.functions.math._decompositions import Decomposition
from dynchain.functions.math._extremes import _Peak, _Position
from dynchain.functions.math._fft import Fourier
from dynchain.functions.math._linalg import Solve, _OfMatrices
from dynchain.functions.math._matmul import _MatMul, matmul
from dynchain.functions.math._reduction import _Extreme, _Sum
from dynchain.functions.noise._dropout import _Dropout
from dynchain.functions.pooling._engine import Pooling, Winners
from dynchain.utils._checks import Described
from dynchain.utils._dtypes import Array

Outputs = Sequence[Variable]
Examples = tuple[Array, ...]
_ALL = slice(None)


class Rule(NamedTuple):
    batch: Callable[..., Outputs]
    keeps_backward: bool = False
    """The node's own backward is used on stand-ins, so it must read nothing but shapes and what was retained.
    Otherwise an input that takes a gradient is spread over the examples, and `_recorded` differentiates."""


def draws(node: FunctionNode) -> bool:
    """Whether the node makes new random numbers."""
    if isinstance(node, OnArrays):
        return node.name in ("uniform", "normal") or node.name.startswith("draw_")
    return isinstance(node, _Dropout) and node.seed is None and node._saved is None


def _unfolded(wholes: Outputs, examples: Examples, count: int) -> Outputs:
    return [reshape(whole, (count, *y.shape)) for whole, y in zip(wholes, examples)]


def _on_leading_axis(node: Any, twin: Any, examples: Examples, *xs: Operand) -> Outputs:
    """For a node that works along its `axis` or `axes`, or on the last ones."""
    if hasattr(node, "axes"):
        twin.axes = tuple([axis + 1 for axis in node.axes])
    if hasattr(node, "axis"):
        twin.axis = node.axis + (node.axis >= 0)
    return twin.apply([x.spread() for x in xs])


def _on_longer_batch(node: Any, twin: Any, examples: Examples, *xs: Operand) -> Outputs:
    return _unfolded(twin.apply([x.folded() for x in xs]), examples, xs[0].count)


def _elementwise(node: Any, twin: Any, examples: Examples, *xs: Operand) -> Outputs:
    if isinstance(node, Elementwise) and twin._route is cudnn:  # cuDNN's gradients do not broadcast.
        twin = Elementwise._derivative_node(node, node._formula)
    return twin.apply([x.aligned(examples[0].ndim) for x in xs])


def _rotate(node: Rotate, twin: Rotate, examples: Examples, x: Operand, *tables: Operand) -> Outputs:
    return twin.apply([x.spread(), *[table.aligned(len(x.shape)) for table in tables]])


def _flat_indices(node: FlatIndices, twin: Any, examples: Examples, *indices: Operand) -> Outputs:
    aligned = [index.aligned(examples[0].ndim) for index in indices]
    first = [Range(node.name, 0, node.lengths[0])(aligned[0])] * (len(node.lengths) - len(indices))
    return twin.apply(first + aligned)


def _position(node: _Position, twin: _Position, examples: Examples, x: Operand) -> Outputs:
    if node.axis is not None:
        return _on_leading_axis(node, twin, examples, x)
    twin.axis = 1
    return [twin(reshape(x.x, (x.count, -1)))]


def _cross_entropy(node: Any, twin: Any, examples: Examples, x: Operand, t: Operand, *weights: Operand) -> Outputs:
    return _unfolded(twin.apply([x.folded(), t.folded(), *[each.x for each in weights]]), examples, x.count)


def _sum_to(node: _SumTo, twin: Any, examples: Examples, x: Operand) -> Outputs:
    kept = (x.count, *[1] * (len(x.shape) - len(node.shape)), *node.shape)
    return _unfolded([sum_to(x.x, kept)], examples, x.count)


def _behind_examples(places: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(_ALL, *place) for place in places]


def _join(node: Join, twin: Join, examples: Examples, *xs: Operand) -> Outputs:
    places = _behind_examples(node.places)
    return Join(node.name, (xs[0].count, *node.shape), places, None, node.fill).apply([x.spread() for x in xs])


def _matmul(node: _MatMul, twin: Any, examples: Examples, a: Operand, b: Operand) -> Outputs:
    left, right = (x.aligned(examples[0].ndim) for x in (a, b))
    if a.shape[-2 if node.transa else -1] == 1:  # Outer products, as in each example's gradient of a layer.
        pair = (
            swapaxes(x, -1, -2) if is_swapped else x for x, is_swapped in ((left, node.transa), (right, node.transb))
        )
        return [next(pair) * next(pair)]
    # With a shared matrix on the right, all examples are rows of one product.
    if left.ndim == 2:
        return [
            swapaxes(matmul(right if node.transb else swapaxes(right, -1, -2), left, False, not node.transa), -1, -2)
        ]
    if right.ndim == 2 and node.transa:
        return [matmul(swapaxes(left, -1, -2), right, False, node.transb)]
    return [matmul(left, right, node.transa, node.transb)]


@formula
def _row_among_all(row_from_one: Any, example: Any, length: Any) -> Any:
    return where(equal(row_from_one, 0), -1, example * length + row_from_one - 1)


def _rows_among_all(node: Take, indices: Operand, length: int) -> Variable:
    """Each example's indices into the examples' rows laid end to end, with -1 for one that is ignored."""
    rows = Take(node.name, ignore=node.ignore, wrap=node.wrap)(Range(node.name, 1, length + 1)(indices.x), indices.x)
    example = reshape(Range(node.name, 0, indices.count)(rows), (indices.count, *[1] * len(indices.shape)))
    return Detached(_row_among_all, length, dtype=numpy.int64)(rows, cast(example, numpy.int64))


def _take(node: Take, twin: Take, examples: Examples, x: Operand, indices: Operand) -> Outputs:
    axis, count = node.axis, x.count
    if not indices.is_mapped:
        twin.axis += 1
        return [twin(x.x, indices.x)]
    if type(node) is Take and not x.is_mapped:
        return [moveaxis(twin(x.x, indices.x), axis, 0)]
    table = x.shape if type(node) is Take else examples[0].shape
    rows, whole = _rows_among_all(node, indices, table[axis]), moveaxis(x.spread(), 0, axis)
    before, after = table[:axis], table[axis + 1 :]
    if type(node) is Take:
        y = Take(node.name, axis, ignore=-1)(reshape(whole, (*before, count * table[axis], *after)), rows)
    else:
        y = AddAt(node.name, count * table[axis], axis, ignore=-1)(whole, rows)
        y = reshape(y, (*before, count, table[axis], *after))
    return [moveaxis(y, axis, 0)]


class _Convolution(_Product):
    """One of the three products of a convolution, which chooses its route for the shapes that it gets."""

    def __init__(self, like: _Product, groups: int) -> None:
        self.name, self.makes, self.spec = like.name, like.makes, like.spec._replace(groups=groups)
        self.W_dtype, self.lowers_W = like.W_dtype, like.lowers_W

    def compute(self, first: Array, second: Array, b: Array = None) -> Array:
        window, groups = self.spec.window, self.spec.groups
        shape = (second.shape[1], first.shape[1] // groups, *window.ksize) if self.makes == "W" else second.shape
        refusal = reason_to_avoid_cudnn(first, shape, self.spec) if groups > 1 else None
        filters = Described(shape, first.dtype if self.lowers_W else self.W_dtype)
        self._route = ROUTES.choose(first, filters, self.spec, refuse_cudnn=refusal)
        return super().compute(first, second)


def _convolution(
    node: _Product, twin: Any, examples: Examples, first: Operand, second: Operand, *b: Operand
) -> Outputs:
    """Under shared filters the examples are one batch. With filters of their own, they are groups of channels."""
    count, shape = first.count, examples[0].shape

    def as_groups(x: Operand, role: str) -> Variable:
        if role == "W":
            return x.folded()
        return reshape(swapaxes(x.spread(), 0, 1), (x.shape[0], count * x.shape[1], *x.shape[2:]))

    if node.makes != "W" and not second.is_mapped:
        y = reshape(_Convolution(node, node.spec.groups)(first.folded(), second.x), (count, *shape))
    else:
        y = _Convolution(node, count * node.spec.groups)(*map(as_groups, (first, second), _SOURCES[node.makes]))
        is_filters = node.makes == "W"
        y = reshape(y, (count, *shape)) if is_filters else swapaxes(reshape(y, (shape[0], count, *shape[1:])), 0, 1)
    for bias in b:
        y = y + cast(reshape(bias.x, (*bias.x.shape[:-1], 1, shape[1], *[1] * (len(shape) - 2))), y.dtype)
    return [y]


_RULES: dict[type, Rule] = {
    Elementwise: Rule(_elementwise, True),
    Cast: Rule(_elementwise, True),
    Identity: Rule(lambda node, twin, examples, *xs: [x.spread() for x in xs], True),
    Reshape: Rule(lambda node, twin, examples, x: _unfolded([x.x], examples, x.count), True),
    Transpose: Rule(lambda node, twin, examples, x: [transpose(x.x, (0, *[i + 1 for i in node.axes]))], True),
    _BroadcastTo: Rule(
        lambda node, twin, examples, x: [broadcast_to(x.aligned(len(node.shape)), (x.count, *node.shape))], True
    ),
    _SumTo: Rule(_sum_to, True),
    Slice: Rule(lambda node, twin, examples, x: [Slice(node.name, (_ALL, *node.place))(x.x)], True),
    Split: Rule(lambda node, twin, examples, x: Split(node.name, _behind_examples(node.places)).apply([x.x]), True),
    Join: Rule(_join, True),
    Take: Rule(_take, True),
    _MatMul: Rule(_matmul, True),
    _Product: Rule(_convolution, True),
    **dict.fromkeys((_Sum, _Extreme, _Softmax, Fourier, Solve, Decomposition), Rule(_on_leading_axis, True)),
    **dict.fromkeys((_Prod, _CumSum, _Recurrence, _Peak, _OneHot, _Dropout), Rule(_on_leading_axis)),
    **dict.fromkeys((TakeAlong, SortedPositions, _OfMatrices), Rule(_on_leading_axis)),
    **dict.fromkeys((Pooling, Winners, Resample), Rule(_on_longer_batch)),
    Rotate: Rule(_rotate),
    FlatIndices: Rule(_flat_indices),
    _Position: Rule(_position),
    _SoftmaxCrossEntropy: Rule(_cross_entropy),
}

# Where a rule holds. A node that is applied again keeps the mask or the winners of the one example that it saw.
_LIMITS: dict[type, Callable[..., bool]] = {
    Pooling: lambda node, xs: node.saved is None,
    _Dropout: lambda node, xs: draws(node),
    _SoftmaxCrossEntropy: lambda node, xs: not any(x.is_mapped for x in xs[2:]),
}


def rule_for(node: FunctionNode, operands: list[Operand]) -> Rule | None:
    kind = next((kind for kind in type(node).__mro__ if kind in _RULES), None)
    if kind is None or (kind in _LIMITS and not _LIMITS[kind](node, operands)):
        return None
    return _RULES[kind]
