"""Weighted sums of a few positions along one axis, on a GPU."""

import math

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops.scatter import constant
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load, serves_many_shapes, vector_width
from dynchain.utils._dtypes import Array, accumulator


def resample(x: Array, axis: int, sources: numpy.ndarray, weights: numpy.ndarray, dtype: numpy.dtype) -> Array:
    x, (length, taps), inner = array_ops.dense(x), sources.shape, math.prod(x.shape[axis + 1 :])
    y = runtime.empty((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtype)
    vec = 1 if serves_many_shapes() else vector_width(inner, x, y)
    tables = constant(sources), constant(weights.astype(accumulator(x.dtype)))
    module = load("arrays/resample.cu", T=x.dtype, Out=dtype, VEC=vec, WIDE=y.size >= 2**31)
    module.resample(blocks(y.size // vec), THREADS, x, y, *tables, y.size // vec, x.shape[axis], length, inner, taps)
    return y
