"""The array work around cuDNN's fused attention."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from dynchain.backends import array_ops, cudnn
from dynchain.backends.cuda.runtime.philox import next_key
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import maximum, where
from dynchain.backends.layout import array_module, empty
from dynchain.backends.ops.routes import Routes
from dynchain.utils._dtypes import Array, Shape, float32

_ROUTES = Routes(None, None, "attention_declines")


@formula
def at_least_one(length: Any) -> Any:
    return maximum(length, 1)


@formula
def _finite_bias(bias: Any) -> Any:
    # A tile of scores that are all -inf gives a running softmax NaN. This is as good, and float16 holds it.
    return maximum(bias, -60000)


@formula
def _dropout_factor(weight: Any, factor: Any) -> Any:
    return where(weight > 0, factor, 0)


class Options(NamedTuple):
    """As `backends/cudnn/_attention.py` describes them."""

    scale: float
    causal: bool | str
    ratio: float
    window: int | None = None
    is_padded: bool = False


def fused_route(q: Array, k: Array, v: Array, bias: Shape | None, options: Options, refusal: str | None = None) -> Any:
    """cuDNN if it is wanted and takes these arguments, or else None."""
    described = None if bias is None else SimpleNamespace(shape=bias, dtype=q.dtype)
    scale, causal, ratio, *band = options
    return _ROUTES.choose(q, k, v, described, causal, ratio, scale, *band, refuse_cudnn=refusal)


class FusedCall:
    """What one forward pass on cuDNN shares with its gradients.

    `limit` is the int32 lengths if `options.is_padded`, and otherwise None or a float32 bias. Either may broadcast.
    """

    def __init__(self, q: Array, k: Array, limit: Array, options: Options) -> None:
        self._bias = lengths = None
        if options.is_padded:
            shape = len(q), 1, 1, 1
            of_keys = array_ops.copy_into(empty(q, shape, limit.dtype), limit)
            lengths = array_ops.full(q, shape, q.shape[2], limit.dtype), of_keys
        elif limit is not None:
            self._bias = _finite_bias(limit, out=empty(q, (*limit.shape[:-2], q.shape[-2], k.shape[-2]), q.dtype))
        self._ratio, key = options.ratio, next_key() if options.ratio else None
        self._options = *options[:3], key, options.window, lengths
        self._statistics: Array = None

    def forward(self, q: Array, k: Array, v: Array) -> Array:
        y, self._statistics = cudnn.attention_forward(q, k, v, self._bias, *self._options)
        return y

    def backward(self, q: Array, k: Array, v: Array, y: Array, gy: Array) -> Sequence[Array]:
        return cudnn.attention_backward(q, k, v, self._bias, y, self._statistics, gy, *self._options)

    def dropout_factors(self, q: Array, k: Array, v: Array) -> Array:
        """What dropout multiplied each weight by, (batch, heads, queries, keys).

        cuDNN never shows its mask. But with equal scores and values that are rows of the identity matrix, the same draw
        gives a result that is zero just where a weight was dropped.
        """
        keys, size = v.shape[2:]
        zeros: list[Array] = [None if x is None else array_ops.zeros(x, x.shape, x.dtype) for x in (q, k, self._bias)]
        q, k, bias = zeros
        factors, probe = empty(q, (*q.shape[:3], keys), float32), empty(v, v.shape, v.dtype)
        for start in range(0, keys, size):
            array_ops.copy_into(probe, array_module(v).eye(keys, size, -start, float32))
            weights, _ = cudnn.attention_forward(q, k, probe, bias, *self._options)
            _dropout_factor(weights[..., : keys - start], 1 / (1 - self._ratio), out=factors[..., start : start + size])
        return factors
