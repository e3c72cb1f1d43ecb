"""Multi-head attention."""

import itertools
import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import where
from dynchain.configuration import config
from dynchain.core.chain import Chain
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.functions._detached import Detached, Range
from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._join import split_axis
from dynchain.functions.array._views import reshape
from dynchain.functions.connection._attention import (
    for_each_sample,
    is_decoding,
    scaled_dot_product_attention,
)
from dynchain.functions.connection._heads import merge_heads, split_heads
from dynchain.functions.connection._linear import linear
from dynchain.functions.connection._rotary import rotary_tables, rotate
from dynchain.links.connection._key_value_cache import KeyValueCache
from dynchain.links.connection._linear import Linear
from dynchain.utils._checks import as_integer, invalid

_NAME = "MultiHeadAttention"


def _count(name: str, value: Any, default: Any = None) -> Any:
    if value is None:
        return default
    if (value := as_integer(_NAME, name, value)) < 1:
        raise ValueError(f"{_NAME}: {name} must be at least 1, got {value}")
    return value


@formula
def _is_padding(position: Any, length: Any) -> Any:
    return position >= length


@formula
def _finite_where_padding(x: Any, is_padding: Any) -> Any:
    return where(is_padding & ~(abs(x) < math.inf), 0, x)


def _with_finite_padding(query: Input, key: Input, value: Input, lengths: Input) -> tuple[Input, Input, Input]:
    """A projection's gradient is a sum over all positions, where NaN counts even with a factor of 0."""
    keys = as_variable(key)
    ends = reshape(for_each_sample(_NAME, "lengths", lengths, keys, keys.shape[:1], None), (-1, 1, 1))
    is_padding = Detached(_is_padding, dtype=bool)(reshape(Range(_NAME, 0, keys.shape[1])(keys), (-1, 1)), ends)
    clean_key = Elementwise(_finite_where_padding, integers=True)(key, is_padding)
    clean_value = clean_key if value is key else Elementwise(_finite_where_padding, integers=True)(value, is_padding)
    return clean_key if query is key else query, clean_key, clean_value


class MultiHeadAttention(Chain):
    """`n_heads` of `F.scaled_dot_product_attention` side by side, between two linear layers.

    `qkv` projects `size` to queries, keys and values, in that order along the rows of its W; `out` mixes the heads.
    Keys and values have `n_key_heads`, which divides `n_heads`. `head_size` defaults to `size // n_heads`. `window` is
    the function's. With `rotary_base` or `rotary_frequencies`, queries and keys pass through `F.rotary_embedding`.
    """

    def __init__(
        self,
        size: int,
        n_heads: int,
        dropout_ratio: float = 0.0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        n_key_heads: int | None = None,
        head_size: int | None = None,
        window: int | None = None,
        rotary_base: float | None = None,
        rotary_frequencies: Any = None,
    ) -> None:
        super().__init__()
        size, n_heads = as_integer(_NAME, "size", size), as_integer(_NAME, "n_heads", n_heads)
        if n_heads < 1 or (head_size is None and size % n_heads):
            raise ValueError(f"{_NAME}: n_heads must divide the size {size}, got {n_heads}")
        if not 0 <= dropout_ratio < 1:
            raise ValueError(f"{_NAME}: dropout_ratio must be in [0, 1), got {dropout_ratio!r}")
        self.size, self.n_heads, self.dropout_ratio = size, n_heads, dropout_ratio
        self.n_key_heads, self.window = _count("n_key_heads", n_key_heads, n_heads), _count("window", window)
        self.head_size = _count("head_size", head_size, size // n_heads)
        if n_heads % self.n_key_heads:
            raise ValueError(f"{_NAME}: n_key_heads must divide the {n_heads} heads, got {n_key_heads}")
        rotary = {"base": rotary_base, "frequencies": rotary_frequencies}
        self._rotary = {name: value for name, value in rotary.items() if value is not None}
        if self._rotary and self.head_size % 2:
            raise ValueError(f"{_NAME}: rotary positions need an even head size, got {self.head_size}")
        with self.init_scope():
            self.qkv = Linear(size, (n_heads + 2 * self.n_key_heads) * self.head_size, nobias, initialW, initial_bias)
            self.out = Linear(n_heads * self.head_size, size, nobias, initialW, initial_bias)

    def forward(
        self,
        query: Input,
        key: Input = None,
        value: Input = None,
        mask: Input = None,
        causal: bool | str = False,
        *,
        lengths: Input = None,
        positions: Input = None,
        cache: KeyValueCache | None = None,
    ) -> Variable:
        """Attend from `query` (batch, queries, size) to `key` and `value` (batch, keys, size), giving query's shape.

        `key` defaults to `query`, and `value` to `key`. `mask` is (queries, keys), (batch, queries, keys) or
        (batch, heads, queries, keys), where any length may be 1; it, `causal` and `lengths` mean what they do in the
        function. Rotary `positions`, (queries,) or (batch, queries), count up from 0, or from the end of the cache.

        A `cache` gets this call's keys and values, or each sample's first `lengths`, after those that it holds. The
        queries are at the same positions, and attend causally to the whole cache, whose capacity a mask then spans.
        """
        key = query if key is None else key
        value = key if value is None else value
        for x in (query,) if query is key is value else (query, key, value):
            if x.ndim != 3 or x.shape[::2] != (query.shape[0], self.size):
                raise invalid(_NAME, f"inputs of shape (batch, length, {self.size})", query=query, key=key, value=value)
        if (self._rotary or cache is not None) and not query.shape == key.shape == value.shape:
            raise invalid(_NAME, "a key for each query, with rotary positions or a cache", query=query, key=key)
        if positions is not None and not self._rotary:
            raise ValueError(f"{_NAME}: positions are given, but neither rotary_base nor rotary_frequencies")
        if not (cache is None or isinstance(cache, KeyValueCache)):
            raise TypeError(f"{_NAME}: cache must be a KeyValueCache, got {type(cache).__name__}")
        if mask is not None and mask.ndim == 3:
            mask = reshape(mask, (mask.shape[0], 1, *mask.shape[1:]))
        if lengths is not None and cache is None:
            query, key, value = _with_finite_padding(query, key, value, lengths)
        q, k, v = self._project(query, key, value)
        if cache is not None:
            cache.prepare(k)
        if self._rotary and positions is None:
            positions = Range(_NAME, 0, q.shape[2])(q)
            if cache is not None:
                positions = Detached(array_ops.add, dtype=numpy.int64)(cache.lengths[:, None], positions)
        tables = rotary_tables(k, positions, **self._rotary) if self._rotary else ()
        is_plain = mask is None and lengths is None and not (self.dropout_ratio and config.train)
        if cache is not None and is_plain and is_decoding(q, k, v):
            y = cache.attend(q, k, v, self.window, tables)
        else:
            q, k = (rotate(x, tables) for x in (q, k)) if tables else (q, k)
            y = self._attend(q, k, v, mask, causal, lengths, cache)
        return self.out(merge_heads(y), 2)

    def _attend(
        self, q: Variable, k: Variable, v: Variable, mask: Input, causal: bool | str, lengths: Input, cache: Any
    ) -> Variable:
        (batch, _, length, _), offset = q.shape, None
        if cache is not None:
            counts = None if lengths is None else for_each_sample(_NAME, "lengths", lengths, k, (batch,), length)
            (k, v), offset, lengths = cache.append(k, v, counts), cache.lengths, None
        y = scaled_dot_product_attention(
            q, k, v, mask, self.dropout_ratio, causal, window=self.window, lengths=lengths, offset=offset
        )
        if cache is not None:
            cache.advance(length if counts is None else counts)
        return y

    def _project(self, query: Input, key: Input, value: Input) -> list[Variable]:
        """q, k and v as (batch, heads, length, head size), by one product for each distinct input."""
        heads = self.n_heads, self.n_key_heads, self.n_key_heads
        if query is key is value:
            products = [(self.qkv(query, 2), heads)]
        else:
            inputs, shares = ((query, key), (heads[:1], heads[1:])) if key is value else ((query, key, value), None)
            rows = [self.head_size * n for n in itertools.accumulate(heads[: len(inputs) - 1])]
            biases = [None] * len(inputs) if self.qkv.b is None else split_axis(self.qkv.b, rows, 0)
            ys = [linear(x, W, b, 2) for x, W, b in zip(inputs, split_axis(self.qkv.W, rows, 0), biases)]
            products = list(zip(ys, shares or [(n,) for n in heads]))  # type: ignore[arg-type]
        return [x for y, counts in products for x in split_heads(y, counts, self.head_size)]
