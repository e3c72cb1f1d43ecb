"""Ways to write out a standardization along some axes."""

import math

import dynchain.functions as F


def mean(x, axes):
    return F.mean(x, axes, keepdims=True)


def _broadcast(x, axes):
    count = math.prod(x.shape[axis] for axis in axes)
    d = x - F.broadcast_to(F.sum(x, axes, keepdims=True) / count, x.shape)
    return d / F.sqrt(F.broadcast_to(F.sum(F.square(d), axes, keepdims=True) / count, x.shape) + 1e-5)


SPELLINGS = {
    "rsqrt": lambda x, axes: (d := x - mean(x, axes)) * F.rsqrt(mean(d * d, axes) + 1e-5),
    "sqrt": lambda x, axes: (d := x - mean(x, axes)) / F.sqrt(mean(d**2, axes) + 1e-5),
    "repeated": lambda x, axes: (x - mean(x, axes)) * (mean(F.square(mean(x, axes) - x), axes) + 1e-5) ** -0.5,
    "broadcast": _broadcast,
    "var": lambda x, axes: (x - mean(x, axes)) * F.rsqrt(F.var(x, axes, keepdims=True) + 1e-5),
}
