from dynchain.functions.math._arithmetic import absolute, add
from dynchain.functions.math._combinations import (
    batch_l2_norm_squared,
    bias,
    identity,
    linear_interpolate,
    scale,
    squared_difference,
)
from dynchain.functions.math._cumulative import cumprod, cumsum, prod
from dynchain.functions.math._elementary import exp, log, rsqrt, sqrt, square
from dynchain.functions.math._extremes import argmax, argmin, clip, logsumexp, maximum, minimum
from dynchain.functions.math._matmul import batch_matmul, matmul
from dynchain.functions.math._reduction import average, max, mean, min, sum

__all__ = [
    "absolute",
    "add",
    "argmax",
    "argmin",
    "average",
    "batch_l2_norm_squared",
    "batch_matmul",
    "bias",
    "clip",
    "cumprod",
    "cumsum",
    "exp",
    "identity",
    "linear_interpolate",
    "log",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "prod",
    "rsqrt",
    "scale",
    "sqrt",
    "square",
    "squared_difference",
    "sum",
]
