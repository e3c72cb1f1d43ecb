"""Random initializers. Each draws from `rng`, or from NumPy's global state if that is None."""

import math
from typing import Any

import numpy

from dynchain.backends.devices import copyto
from dynchain.initializers import _gaussian
from dynchain.initializers._base import Initializer, check_dtype, fill_from_host, get_fans
from dynchain.utils._checks import require_choice
from dynchain.utils._dtypes import Array, Shape


class _Random(Initializer):
    def __init__(self, scale: float = 1.0, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(dtype)
        self.scale = scale
        self.rng = rng

    def __call__(self, array: Array) -> None:
        fill_from_host(self, array, self._draw(array.shape))

    def _draw(self, shape: Shape) -> numpy.ndarray:
        raise NotImplementedError

    def _sample(self, distribution: str, *arguments: Any, size: Shape) -> numpy.ndarray:
        drawn = getattr(self.rng or numpy.random, distribution)(*arguments, size=size)
        if isinstance(drawn, numpy.ndarray):
            return drawn
        on_host = numpy.empty(size, drawn.dtype)  # `rng` is one of CuPy's.
        copyto(on_host, drawn)
        return on_host

    def _uniform(self, shape: Shape, gain: int = 1, fan: int = 1) -> numpy.ndarray:
        bound = self._spread(gain, fan)
        return self._sample("uniform", -bound, bound, size=shape)

    def _spread(self, gain: int, fan: int) -> float:
        return self.scale * math.sqrt(gain / max(fan, 1))  # An empty weight has a fan of 0.


class _Gaussian(_Random):
    def __call__(self, array: Array) -> None:
        deviation = self._deviation(array.shape)
        if self.rng is not None:
            fill_from_host(self, array, self._sample("normal", 0.0, deviation, size=array.shape))
        elif type(array) is numpy.ndarray and array.flags.carray:
            check_dtype(self, array)
            _gaussian.fill(array.reshape(-1), deviation)
        else:
            _gaussian.fill(values := numpy.empty(array.size, array.dtype), deviation)
            fill_from_host(self, array, values.reshape(array.shape))

    def _deviation(self, shape: Shape) -> float:
        return self._spread(1, 1)


class Normal(_Gaussian):
    """Normal values with mean 0 and standard deviation `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)


class TruncatedNormal(_Random):
    """Normal values with mean 0 and standard deviation `scale`, cut off at `lower` and `upper` times `scale`.

    The deviation is that before the cut. With the default bounds, the values' own is 0.88 of it.
    """

    def __init__(
        self, scale: float = 0.05, dtype: Any = None, *, lower: float = -2.0, upper: float = 2.0, rng: Any = None
    ) -> None:
        super().__init__(scale, dtype, rng=rng)
        if not lower < upper or _share_between(lower, upper) < 1e-3:
            raise ValueError(f"TruncatedNormal: the bounds must keep 0.1% of the draws, got {lower!r} and {upper!r}")
        self.lower, self.upper = lower, upper

    def _draw(self, shape: Shape) -> numpy.ndarray:
        values = self._sample("normal", 0.0, 1.0, size=(math.prod(shape),))
        again = numpy.flatnonzero((values < self.lower) | (values > self.upper))
        while again.size:
            values[again] = drawn = self._sample("normal", 0.0, 1.0, size=again.shape)
            again = again[(drawn < self.lower) | (drawn > self.upper)]
        return values.reshape(shape) * self.scale


def _share_between(lower: float, upper: float) -> float:
    return (math.erf(upper / math.sqrt(2)) - math.erf(lower / math.sqrt(2))) / 2


class LeCunNormal(_Gaussian):
    """Normal values with standard deviation `scale * sqrt(1 / fan_in)`, for a weight (out, in, *kernel)."""

    def _deviation(self, shape: Shape) -> float:
        return self._spread(1, get_fans(shape)[0])


class GlorotNormal(_Gaussian):
    """Normal values with standard deviation `scale * sqrt(2 / (fan_in + fan_out))`, for (out, in, *kernel)."""

    def _deviation(self, shape: Shape) -> float:
        return self._spread(2, sum(get_fans(shape)))


class HeNormal(_Gaussian):
    """Normal values with standard deviation `scale * sqrt(2 / fan)`; `fan_option` is 'fan_in' or 'fan_out'."""

    def __init__(self, scale: float = 1.0, dtype: Any = None, fan_option: str = "fan_in", *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)
        self.fan_option = fan_option

    def _deviation(self, shape: Shape) -> float:
        require_choice("HeNormal", "fan_option", self.fan_option, ("fan_in", "fan_out"))
        fan_in, fan_out = get_fans(shape)
        return self._spread(2, fan_in if self.fan_option == "fan_in" else fan_out)


class Uniform(_Random):
    """Uniform values between `-scale` and `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def _draw(self, shape: Shape) -> numpy.ndarray:
        return self._uniform(shape)


class LeCunUniform(_Random):
    """Uniform values within `scale * sqrt(3 / fan_in)` of 0, for a weight (out, in, *kernel)."""

    def _draw(self, shape: Shape) -> numpy.ndarray:
        return self._uniform(shape, 3, get_fans(shape)[0])


class GlorotUniform(_Random):
    """Uniform values within `scale * sqrt(6 / (fan_in + fan_out))` of 0, for a weight (out, in, *kernel)."""

    def _draw(self, shape: Shape) -> numpy.ndarray:
        return self._uniform(shape, 6, sum(get_fans(shape)))


class HeUniform(_Random):
    """Uniform values within `scale * sqrt(6 / fan_in)` of 0, for a weight (out, in, *kernel)."""

    def _draw(self, shape: Shape) -> numpy.ndarray:
        return self._uniform(shape, 6, get_fans(shape)[0])


class Orthogonal(_Random):
    """`scale` times a random orthogonal matrix, with the weight seen as (out, everything else).

    Mode 'projection' demands out <= in, 'embedding' out >= in, and 'basis' both; 'auto' takes any shape.
    """

    def __init__(self, scale: float = 1.1, dtype: Any = None, mode: str = "auto", *, rng: Any = None) -> None:
        require_choice("Orthogonal", "mode", mode, ("auto", "projection", "embedding", "basis"))
        super().__init__(scale, dtype, rng=rng)
        self.mode = mode

    def _draw(self, shape: Shape) -> numpy.ndarray:
        if not shape:
            integers = "integers" if isinstance(self.rng, numpy.random.Generator) else "randint"
            return self.scale * (2 * self._sample(integers, 2, size=()) - 1)
        if 0 in shape:
            raise ValueError(f"Orthogonal: the array must not be empty, got shape {shape}")
        rows, columns = shape[0], math.prod(shape[1:])
        wide = rows < columns
        if rows != columns and self.mode not in ("auto", "projection" if wide else "embedding"):
            raise ValueError(f"Orthogonal: shape {shape} maps {columns} values to {rows}, which is no {self.mode}")
        gaussian = self._sample("normal", size=(rows, columns))
        q, r = numpy.linalg.qr(gaussian.T if wide else gaussian)
        q *= numpy.copysign(self.scale, numpy.diag(r))  # Removes QR's bias in the signs.
        return (q.T if wide else q).reshape(shape)
