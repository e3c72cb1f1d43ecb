"""The discrete Fourier transform of (real, imag) pairs in float32 or float64, on either device.

A GPU runs dynchain's own kernel. A graph could not keep cuFFT's plans alive, which CuPy drops as it sees fit.
"""

import functools
import math
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops.selection import count_up
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, ceil_power_of_two, load
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import cos, floor_divide, minimum, sin
from dynchain.utils._dtypes import Array

Pair = tuple[Array, Array]
_BLOCK_BYTES, _FEWEST_NEIGHBOURS = 8192, 8
"""Of each part, for a block that makes all the passes; and the lines that it takes of an axis that is not the last."""


def transform(z: Pair, axis: int, sign: int, scale: float) -> Pair:
    """`y[k] = scale * sum(z[j] * exp(sign * 2 * pi * i * j * k / n))` along an axis of length n, at least 1."""
    if on_gpu(z[0]):
        radices = _radices(z[0].shape[axis])
        return _in_passes(z, axis, sign, scale, radices) if radices else _by_convolution(z, axis, sign, scale)
    joined = numpy.empty(z[0].shape, numpy.result_type(z[0], numpy.complex64))
    joined.real, joined.imag = z
    y = numpy.fft.fft(joined, axis=axis) if sign < 0 else numpy.fft.ifft(joined, axis=axis, norm="forward")
    return y.real * scale, y.imag * scale


def _radices(length: int) -> list[int]:
    """Small factors of `length`; none if it has a large one."""
    factors = []
    for radix in (8, 4, 2, 3, 5, 7):
        while length % radix == 0:
            factors.append(radix)
            length //= radix
    return [] if length > 1 else factors or [1]


@functools.cache
def _roots(radix: int, sign: int) -> bytes:
    roots = numpy.exp(sign * 2j * math.pi * numpy.arange(radix) / radix)
    parts = numpy.concatenate([roots.real, roots.imag])
    return numpy.where(abs(parts) < 1e-15, 0, parts).tobytes()


def _in_passes(z: Pair, axis: int, sign: int, scale: float, radices: list[int]) -> Pair:
    z = array_ops.dense(z[0]), array_ops.dense(z[1])
    shape, dtype, done = z[0].shape, z[0].dtype, 1
    length, inner, cells = shape[axis], math.prod(shape[axis + 1 :]), _BLOCK_BYTES // dtype.itemsize
    if len(radices) > 1 and cells // length >= (_FEWEST_NEIGHBOURS if inner > 1 else 2):
        y, lines = (runtime.empty(shape, dtype), runtime.empty(shape, dtype)), z[0].size // length
        # An odd number of rows is turned into columns with no conflict of banks.
        width = min(cells // length, THREADS)
        width = width - 1 | 1 if inner == 1 else width - width % _FEWEST_NEIGHBOURS
        geometry: Any = lines, length, inner, width, int("".join(map(str, reversed(radices))))
        load("algebra/fourier_in_a_block.cu", T=dtype, CELLS=cells).fourier_in_a_block(
            blocks(lines, width), THREADS, *z, *y, *geometry, sign, scale
        )
        return y
    for radix in radices:
        y, threads = (runtime.empty(shape, dtype), runtime.empty(shape, dtype)), z[0].size // radix
        geometry = threads, length, inner, done
        load("algebra/fourier.cu", T=dtype, RADIX=radix).fourier_pass(
            blocks(threads), THREADS, *z, *y, *geometry, sign * 2 * math.pi, scale, _roots(radix, sign)
        )
        z, done, scale = y, done * radix, 1.0
    return z


@formula
def _square_of_distance(position: Any, size: Any, modulus: Any) -> Any:
    square = minimum(position, size - position) ** 2
    return square - floor_divide(square, modulus) * modulus


@formula
def _on_circle(steps: Any, angle: Any) -> Any:
    return cos(steps * angle), sin(steps * angle)


@formula
def _product(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a * c - b * d, a * d + b * c


def _by_convolution(z: Pair, axis: int, sign: int, scale: float) -> Pair:
    """Bluestein's method: as 2 j k = j**2 + k**2 - (k - j)**2, the transform is a convolution with a chirp."""
    shape, dtype = z[0].shape, z[0].dtype
    n = shape[axis]
    size = ceil_power_of_two(2 * n - 1)
    radices, head = _radices(size), (*[slice(None)] * axis, slice(n))
    squares = _square_of_distance(count_up(0, size, numpy.dtype("int64")), size, 2 * n)
    squares = squares.reshape(size, *[1] * (len(shape) - axis - 1))
    chirp = _on_circle(squares[:n], sign * math.pi / n, dtype=dtype)
    response = _in_passes(_on_circle(squares, -sign * math.pi / n, dtype=dtype), 0, -1, 1 / size, radices)
    real, imag = (array_ops.zeros(z[0], (*shape[:axis], size, *shape[axis + 1 :]), dtype) for _ in z)
    _product(*z, *chirp, out=(real[head], imag[head]))
    spectrum = _product(*_in_passes((real, imag), axis, -1, scale, radices), *response)
    real, imag = _in_passes(spectrum, axis, 1, 1.0, radices)
    return _product(real[head], imag[head], *chirp)
