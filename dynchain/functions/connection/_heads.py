"""Between (batch, length, heads * size) and attention's (batch, heads, length, size)."""

import functools
import itertools

from dynchain.backends import array_ops
from dynchain.backends.layout import HEADS_INSIDE
from dynchain.backends.ops import scatter
from dynchain.core.function_node import Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.variable import Variable
from dynchain.functions.array._join import Places, Split
from dynchain.functions.array._views import reshape, transpose
from dynchain.utils._dtypes import Array, Shape


def _as_heads(x: Array, shape: Shape) -> Array:
    return array_ops.reshape(x, (shape[0], shape[2], shape[1], shape[3])).transpose(HEADS_INSIDE)


def _as_rows(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return array_ops.reshape(x.transpose(HEADS_INSIDE), (batch, length, heads * size))


@functools.cache
def _places(counts: Shape) -> Places:
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return tuple([(slice(None), slice(start, stop), ...) for start, stop in bounds])


class _SplitHeads(FusedOperation):
    name = "split_heads"
    _lowered_by_autocast = ()
    _input_indexes_to_retain = (0,)

    def __init__(self, shape: Shape, places: Places) -> None:
        self.shape, self.places = shape, places

    def compute(self, x: Array) -> Arrays:
        return tuple(map(_as_heads(x, self.shape).__getitem__, self.places))

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        if len(gys) == 1:
            return (_as_rows(gys[0]),)
        places, given = zip(*[(place, gy) for place, gy in zip(self.places, gys) if gy is not None])
        fill = None if len(given) == len(gys) else 0
        return (_as_rows(scatter.joined(self.shape, HEADS_INSIDE, places, given, fill)),)

    def composed(self, x: Variable) -> tuple[Variable, ...]:
        heads = transpose(reshape(x, (*x.shape[:2], *self.shape[1::2])), HEADS_INSIDE)
        return Split(self.name, self.places).apply((heads,))


class _MergeHeads(FusedOperation):
    name = "merge_heads"
    _lowered_by_autocast = ()
    _input_indexes_to_retain = (0,)

    def compute(self, x: Array) -> Array:
        return _as_rows(x)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        return (_as_heads(gys[0], inputs[0].shape),)

    def composed(self, x: Variable) -> Variable:
        batch, heads, length, size = x.shape
        return reshape(transpose(x, HEADS_INSIDE), (batch, length, heads * size))


def split_heads(x: Variable, counts: Shape, size: int) -> tuple[Variable, ...]:
    """Views with so many heads each."""
    return _SplitHeads((len(x), sum(counts), x.shape[1], size), _places(counts)).apply((x,))


def merge_heads(x: Variable) -> Variable:
    return _MergeHeads().apply((x,))[0]
