"""Which keys a query sees: a band that follows from positions, a mask of the caller's, and both as a bias."""

import math
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import where
from dynchain.core.variable import Input, Variable
from dynchain.functions._detached import Detached, Range
from dynchain.functions._elementwise import Elementwise
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions.array._views import cast, reshape
from dynchain.utils._dtypes import accumulator, is_floating

_NAME = "attention_mask"


@formula
def _bias_of(mask: Any) -> Any:
    return where(mask, 0, -math.inf)


@formula
def _hide_from(key: Any, end: Any) -> Any:
    return where(key < end, 0, -math.inf)


@formula
def _hide_later(key: Any, query: Any) -> Any:
    return where(key > query, -math.inf, 0)


@formula
def _hide_outside(key: Any, query: Any, window: Any) -> Any:
    return where((key > query) | (query - key >= window), -math.inf, 0)


@formula
def _lifted(bias: Any, peak: Any) -> Any:
    # Softmax ignores what a row has in common, and a huge common offset would swallow the scores.
    sees = ~(peak <= -math.inf)
    return where(sees, bias - where(sees & (abs(peak) > 1024), peak, 0), 0)


@formula
def _is_blind(peak: Any) -> Any:
    return peak <= -math.inf


@formula
def _unless_blind(y: Any, blind: Any) -> Any:
    return where(blind, 0, y)


class Band(NamedTuple):
    """The keys that positions alone allow. `offset` and `lengths` are int64, and broadcast against the scores."""

    lead: int | None = None
    """Query i is at position `lead + offset + i`, and sees nothing later. None if the order does not matter."""
    window: int | None = None
    offset: Variable | None = None
    lengths: Variable | None = None
    first_key: int = 0

    def simplified(self, queries: int, keys: int) -> "Band":
        """Without the limits that hide nothing."""
        if self.lead is None or self.offset is not None or (self.window and self.window < self.lead + queries):
            return self
        return Band(None if self.lead >= keys - 1 else self.lead, lengths=self.lengths)

    def may_blind(self, queries: int, keys: int) -> bool:
        """Whether the order or the window may leave a query with no key."""
        if self.lead is None:
            return False
        first = self.lead - self.first_key
        return self.offset is not None or first < 0 or bool(self.window and first + queries - self.window >= keys)

    def block(self, start: int, stop: int, keys: int) -> tuple["Band", slice]:
        """The band of those queries alone, and the keys that it is then for."""
        if self.lead is None:
            return self, slice(0, keys)
        low, high = 0, keys
        if self.offset is None:
            high = min(max(self.lead + stop, 0), keys)
            low = min(max(self.lead + start - self.window + 1, 0), high) if self.window else 0
        return self._replace(lead=self.lead + start, first_key=low), slice(low, high)

    def bias(self, q: Variable, k: Variable) -> Variable | None:
        """-inf for each key that is hidden, and 0 for the others."""
        if self.lead is None and self.lengths is None:
            return None
        dtype, key = accumulator(q.dtype), Range(_NAME, self.first_key, self.first_key + k.shape[-2])(k)
        padding = None if self.lengths is None else Detached(_hide_from, dtype=dtype)(key, self.lengths)
        if self.lead is None:
            return padding
        query = reshape(Range(_NAME, self.lead, self.lead + q.shape[-2])(q), (q.shape[-2], 1))
        if self.offset is not None:
            query = Detached(array_ops.add, dtype=numpy.int64)(query, self.offset)
        rule = (_hide_outside, self.window) if self.window else (_hide_later,)
        bias = Detached(*rule, dtype=dtype)(key, query)
        return bias if padding is None else bias + padding


def from_array(x: Input, routine: Any, *arguments: Any, **options: Any) -> Variable:
    return OnArrays(_NAME, lambda array: routine(array, *arguments, **options))(x)


def _as_bias(mask: Input, q: Variable) -> Variable:
    dtype = accumulator(q.dtype)
    return _with_rank(cast(mask, dtype) if is_floating(mask.dtype) else Detached(_bias_of, dtype=dtype)(mask), q.ndim)


def _with_rank(x: Variable, ndim: int) -> Variable:
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def _peak(bias: Variable, *axes: int) -> Variable:
    return from_array(bias, array_ops.reduce, "max", axes, True)


def unless_blind(y: Variable, blind: Variable | None) -> Variable:
    return y if blind is None else Elementwise(_unless_blind, integers=True)(y, blind)


def _zeroed(x: Variable, peak: Variable) -> Variable:
    """`x` with zeros in the rows that take no part, where the highest bias, `peak` (..., rows, 1), is -inf.

    Such padding may hold NaN, which a weight of 0 would pass on.
    """
    if shared := [i for i in range(x.ndim - 2) if x.shape[i] < peak.shape[i]]:
        peak = _peak(peak, *shared)
    return unless_blind(x, Detached(_is_blind, dtype=bool)(peak))


def without_padding(mask: Input, q: Variable, k: Variable, v: Variable) -> tuple[Variable, Variable, Variable]:
    bias = _as_bias(mask, q)
    if bias.shape[-2] > 1:
        q, bias = _zeroed(q, _peak(bias, bias.ndim - 1)), _peak(bias, bias.ndim - 2)
    by_key = reshape(bias, (*bias.shape[:-2], bias.shape[-1], 1))
    return q, _zeroed(k, by_key), _zeroed(v, by_key)


def bias_and_blind(mask: Input, band: Band, q: Variable, k: Variable) -> tuple[Variable | None, Variable | None]:
    """What to add to the scores, and which queries may see no key. Either is None if there is no need for it.

    The bias lets those see every key, so that nothing is NaN; their results are to be zeroed.
    """
    if not k.shape[-2] or not q.shape[-2]:
        return None, None
    bias = band.bias(q, k)
    if mask is not None:
        bias = _as_bias(mask, q) if bias is None else _as_bias(mask, q) + bias
    elif bias is None or (band.lengths is None and not band.may_blind(q.shape[-2], k.shape[-2])):
        return bias, None
    bias = _with_rank(bias, q.ndim)
    peak = _peak(bias, bias.ndim - 1)
    return Elementwise(_lifted)(bias, peak), Detached(_is_blind, dtype=bool)(peak)
