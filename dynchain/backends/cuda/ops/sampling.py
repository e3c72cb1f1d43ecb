"""The random draws that need rejection sampling, from Philox. Arrays are float64; a bad parameter gives NaN."""

import numpy

from dynchain.backends.array_ops import dense
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, Kernel, blocks, load
from dynchain.backends.cuda.runtime.philox import next_key
from dynchain.utils._dtypes import Array, Shape


def _draw(kernel: Kernel, parameters: Array) -> Array:
    y = runtime.empty(parameters.shape, parameters.dtype)
    kernel(blocks(y.size), THREADS, next_key(), dense(parameters), y, y.size)
    return y


def log_gamma(k: Array) -> Array:
    """The logarithm of a standard gamma draw for each shape in `k`. For a small shape the draw itself underflows."""
    return _draw(load("arrays/sampling.cu").draw_log_gamma, k)


def poisson(lam: Array) -> Array:
    return _draw(load("arrays/sampling.cu").draw_poisson, lam)


def integers(shape: Shape, low: int, high: int, dtype: numpy.dtype) -> Array:
    """Uniform in [low, high)."""
    y, kernel = runtime.empty(shape, dtype), load("arrays/integers.cu", T=dtype).draw_integers
    kernel(blocks(y.size), THREADS, next_key(), y, y.size, low % 2**64, (high - low) % 2**64)
    return y
