"""Scaled dot-product attention: a kernel for decoding, cuDNN's fused kernel, and otherwise a composition."""

import functools
import math
from typing import Any

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.backends.ops import attention, decoding
from dynchain.configuration import config, using_config
from dynchain.core.autocast import can_lower
from dynchain.core.function_node import Indexes
from dynchain.core.operation import Arrays, FusedOperation
from dynchain.core.thread_state import state
from dynchain.core.variable import Input, Variable, as_array, as_variable
from dynchain.functions._detached import Detached, Range
from dynchain.functions._on_arrays import OnArrays
from dynchain.functions.array._take import Take, indices_beside
from dynchain.functions.array._views import cast, reshape
from dynchain.functions.connection._attention_blocks import LONG, composed_attention, mix, weights_of
from dynchain.functions.connection._attention_masks import (
    Band,
    bias_and_blind,
    from_array,
    unless_blind,
    without_padding,
)
from dynchain.utils._checks import (
    as_integer,
    as_real,
    checked,
    invalid,
    require_choice,
    require_floating,
    require_same_dtype,
)
from dynchain.utils._dtypes import Array, Shape, float32, is_bfloat16, is_floating

_NAME = "scaled_dot_product_attention"
_EVERY_KEY = Band()


class _FusedAttention(FusedOperation):
    """A fourth input is a bias, which then holds the band too, or else the lengths, which are at least 1."""

    name = _NAME

    def __init__(self, route: Any, options: attention.Options) -> None:
        self._route, self.options = route, options

    def compute(self, q: Array, k: Array, v: Array, limit: Array = None) -> Array:
        self._input_indexes_to_retain = (0, 1, 2) if limit is None else (0, 1, 2, 3)
        self._call = attention.FusedCall(q, k, limit, self.options)
        self._output_indexes_to_retain = (0,)
        return self._call.forward(q, k, v)

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        q, k, v = inputs[:3]
        return (*self._call.backward(q, k, v, outputs[0], gys[0]), None)

    def composed(self, q: Variable, k: Variable, v: Variable, limit: Variable | None = None) -> Variable:
        scale, causal, ratio, window, is_padded = self.options
        if limit is None or is_padded:
            lead = k.shape[-2] - q.shape[-2] if causal == "end" else 0 if causal else None
            limit = Band(lead, window, lengths=limit).bias(q, k)
        weights = weights_of(q, k, limit, scale)
        if ratio:
            weights = weights * from_array(q, self._call.dropout_factors, k.array, v.array)
        return mix(weights, v)


def _with_fixed_scale(q: Variable, scale: float) -> tuple[Variable, float]:
    """A kernel's scale is part of a graph. So one that is data goes into q, but for a factor that might overflow it."""
    if not hasattr(scale, "stands_for_a_number"):
        return q, scale
    fixed = 1.0
    while abs(scale) > fixed:
        fixed *= 16
    return q * (scale / fixed), fixed


def _on_cudnn(
    q: Variable, k: Variable, v: Variable, mask: Input, band: Band, scale: float, ratio: float
) -> Variable | None:
    """With the band in cuDNN's own terms if it has them, and otherwise as a bias."""
    q, scale = _with_fixed_scale(q, scale)
    (lead, window, offset, lengths, _), arrays = band, (q.array, k.array, v.array)
    queries, keys, is_padded = q.shape[-2], k.shape[-2], lengths is not None
    is_plain = not (lead or window or offset is not None)
    is_band = lead in (0, keys - queries) and not (ratio or is_padded or band.may_blind(queries, keys))
    if mask is None and (is_plain or is_band):
        options = attention.Options(scale, "end" if lead else lead == 0, ratio, window, is_padded)
        if route := attention.fused_route(*arrays, None, options):
            # Padding is zero by now, so a sample with no keys gives zeros if it sees its first.
            limits = [] if lengths is None else [Detached(attention.at_least_one, dtype=numpy.int32)(lengths)]
            return _FusedAttention(route, options).apply((q, k, v, *limits))[0]
        if is_plain:
            return None
    refusal = None
    if mask is None and queries * keys > LONG:
        refusal = "cuDNN would need a mask of every query and key"
    elif isinstance(mask, Variable) and mask.requires_grad and is_floating(mask.dtype):
        refusal = "the mask takes a gradient"
    leading = [x.shape[:-2] for x in (mask, offset, lengths) if x is not None]
    shape = (*numpy.broadcast_shapes((1,) * (q.ndim - 2), *leading), queries, keys)
    options = attention.Options(scale, lead == 0 and offset is None, ratio)
    if not (route := attention.fused_route(*arrays, shape, options, refusal)):
        return None
    bias, blind = bias_and_blind(mask, band, q, k)
    return unless_blind(_FusedAttention(route, options)(q, k, v, _in_four_axes(bias)), blind)


def _in_four_axes(x: Any) -> Variable:
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)


def is_decoding(q: Variable, k: Variable, v: Variable) -> bool:
    """A few queries, of which no derivative can be asked, take a kernel that reads only the keys that they see."""
    is_differentiated = config.enable_backprop and (q.requires_grad or k.requires_grad or v.requires_grad)
    is_plain = not (is_differentiated or state.tangent_levels or state.interceptor)
    return is_plain and decoding.takes(q.array, k.array, v.array)


def _decoded(q: Variable, k: Variable, v: Variable, band: Band, scale: float) -> Variable | None:
    if not is_decoding(q, k, v) or (config.use_cudnn == "always" and band.offset is None):
        return None
    q, scale = _with_fixed_scale(q, scale)
    limits = {name: x for name in ("offset", "lengths") if (x := getattr(band, name)) is not None}

    def attend(q: Array, k: Array, v: Array, *arrays: Array) -> Array:
        return decoding.attend(q, k, v, scale, band.lead, band.window, **dict(zip(limits, arrays)))

    return OnArrays("decoding_attention", attend)(q, k, v, *limits.values())


@functools.lru_cache(1024)
def _scores_shape(q: Shape, k: Shape, v: Shape) -> Shape | None:
    """(*batch, queries, keys), or None if the three do not fit."""
    if min(len(q), len(k), len(v)) < 2 or not len(q) == len(k) == len(v) or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    shared = [(*x[:-3], 1) if len(q) > 3 and 0 < x[-3] < q[-3] and q[-3] % x[-3] == 0 else x[:-2] for x in (k, v)]
    try:
        return (*numpy.broadcast_shapes(q[:-2], *shared), q[-2], k[-2])
    except ValueError:
        return None


def _checked_scores(q: Variable, k: Variable, v: Variable, mask: Input, ratio: float) -> Shape:
    require_floating(_NAME, q=q)
    require_same_dtype(_NAME, q=q, k=k, v=v)
    if (scores := _scores_shape(q.shape, k.shape, v.shape)) is None:
        expected = "q (..., queries, size), k (..., keys, size) and v (..., keys, any size), whose heads divide q's"
        raise invalid(_NAME, expected, q=q, k=k, v=v)
    if mask is not None:
        if checked(mask).dtype.kind != "b" and not is_floating(mask.dtype):
            raise invalid(_NAME, "a boolean or floating-point mask", mask=mask)
        if mask.ndim > len(scores) or any(n not in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1])):
            raise invalid(_NAME, f"a mask that broadcasts to {scores}", mask=mask)
    if not 0 <= ratio < 1:
        raise ValueError(f"{_NAME}: dropout_ratio must be in [0, 1), got {ratio!r}")
    return scores


def for_each_sample(operation: str, name: str, given: Any, x: Variable, batch: Shape, most: int | None) -> Variable:
    """`given` as int64 of shape () or `batch`, on the device of `x`. With `most`, they are lengths up to that."""
    array = numpy.asarray(given) if isinstance(given, int | numpy.integer | list | tuple) else as_array(given)
    if not is_array(array) or array.dtype.kind not in "iu" or array.shape not in ((), batch):
        raise invalid(operation, f"{name} as integers of shape {batch}", **{name: array})
    array = indices_beside(x, array)
    if most is not None:  # Looking each up in a table of them checks its range, with no wait on a GPU.
        array = Take(operation, wrap=False, what="length")(Range(operation, 0, most + 1)(x), array)
    return cast(array, numpy.int64)


def _band(q: Variable, scores: Shape, causal: bool | str, window: Any, lengths: Any, offset: Any) -> Band:
    if causal is False and window is lengths is offset is None:
        return _EVERY_KEY
    require_choice(_NAME, "causal", causal, (False, True, "start"))
    if window is not None and (window := as_integer(_NAME, "window", window)) < 1:
        raise ValueError(f"{_NAME}: window must be at least 1, got {window}")

    def per_sample(name: str, given: Any, most: int | None = None) -> Variable:
        x = for_each_sample(_NAME, name, given, q, scores[:-2][:1], most)
        return reshape(x, x.shape + (1,) * (len(scores) - x.ndim))

    queries, keys = scores[-2:]
    lengths = None if lengths is None else per_sample("lengths", lengths, keys)
    lead: int | None
    if isinstance(offset, int | numpy.integer):
        lead, offset = as_integer(_NAME, "offset", offset), None
    elif offset is not None:
        lead, offset = 0, per_sample("offset", offset)
    else:
        lead = 0 if causal == "start" else keys - queries if causal or window else None
    return Band(lead, window, offset, lengths).simplified(queries, keys)


def scaled_dot_product_attention(
    q: Input,
    k: Input,
    v: Input,
    mask: Input = None,
    dropout_ratio: float = 0.0,
    causal: bool | str = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    lengths: Input = None,
    offset: Input = None,
) -> Variable:
    """`softmax(scale * q @ k.T + mask) @ v`, for each sample and head, in memory that is linear in the lengths.

    q is (batch, heads, queries, size), k is (batch, key heads, keys, size), and v is like k with a size of its own.
    Each key head serves `heads // key heads` neighbouring heads, and the leading axes broadcast. `scale` defaults to
    `size ** -0.5`. Weights are dropped only in training. A query sees the keys that all of these allow:

    - `mask` broadcasts to (batch, heads, queries, keys). It is added if it is floating-point, and is True where a
      query may attend if it is boolean.
    - `causal` hides the keys after a query, with the last query at the last key; with 'start', the first is at the
      first. `offset`, an integer or one for each sample, puts the first query at that key, and implies `causal`.
    - `window` leaves a query's own position and the `window - 1` before it, and implies `causal`.
    - `lengths`, integers (batch,), hides each sample's keys from that position on. It moves no query.

    A query that sees nothing gives zeros. A key that `lengths` hides, or that the mask hides from all, may hold NaN.
    """
    q, k, v = as_variable(q), as_variable(k), as_variable(v)
    if (half := config.autocast) is not None:
        q, k, v = [cast(x, half) if x.dtype == float32 and can_lower(x, half) else x for x in (q, k, v)]
        if isinstance(mask, Variable) and mask.requires_grad and mask.dtype == float32 and is_bfloat16(q.dtype):
            mask = cast(mask, q.dtype)  # As cuDNN's are. A compiled step can then do without the scores.
        with using_config("autocast", None):  # The composition chooses its own precision.
            return scaled_dot_product_attention(
                q, k, v, mask, dropout_ratio, causal, scale, window=window, lengths=lengths, offset=offset
            )
    scores = _checked_scores(q, k, v, mask, dropout_ratio)
    band = _band(q, scores, causal, window, lengths, offset)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else as_real(scale)
    ratio = dropout_ratio if config.train else 0.0
    if not math.prod(scores):
        mask, band = None, _EVERY_KEY
    if mask is None and not ratio and (y := _decoded(q, k, v, band, scale)) is not None:
        return y
    if mask is not None:
        q, k, v = without_padding(mask, q, k, v)
    if band.lengths is not None:
        q, k, v = without_padding(Band(lengths=band.lengths).bias(q, k), q, k, v)
    if on_gpu(q.array) and (y := _on_cudnn(q, k, v, mask, band, scale, ratio)) is not None:
        return y
    return composed_attention(q, k, v, mask, band, scale, ratio, scores)
