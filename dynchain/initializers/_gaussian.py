"""NumPy's legacy normal draws on several cores. For a large model they are much of the start.

Each attempt at a pair of them takes four words of the generator, and some attempts fail. So the words can be dealt out
in stretches, which is quick, although nobody knows beforehand how many values a stretch holds.
"""

import collections
import concurrent.futures
import contextlib
import os
import threading
from typing import Any

import numpy

_FEWEST_ATTEMPTS, _MOST_ATTEMPTS, _THREADS = 1 << 15, 1 << 18, 4
_YIELD = 1.6  # A little over the mean number of values to an attempt.


def normal(scale: float, size: int, dtype: Any = float) -> numpy.ndarray:
    """`numpy.random.normal(0, scale, size).astype(dtype)`, to the bit, leaving the generator in the same state."""
    words = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    attempts = min(max(int(size / _YIELD) // (3 * _THREADS), _FEWEST_ATTEMPTS), _MOST_ATTEMPTS)
    count = int(size / (_YIELD * attempts))
    if count < 4 or (os.cpu_count() or 1) < 4 or type(words) is not numpy.random.MT19937:
        return numpy.random.normal(0.0, scale, size).astype(dtype, copy=False)
    values, own = numpy.empty(size, dtype), threading.local()

    def stretch(start: Any) -> numpy.ndarray:
        generator = own.generator = getattr(own, "generator", None) or numpy.random.RandomState(0)
        generator.set_state(start)
        squares = numpy.square(generator.uniform(-1, 1, 2 * attempts))
        radii = squares[::2] + squares[1::2]
        generator.set_state(start)
        return generator.normal(0.0, scale, 2 * numpy.count_nonzero((radii < 1) & (radii > 0))).astype(
            dtype, copy=False
        )

    filled = numpy.random.get_state(legacy=False)["has_gauss"]  # The second of an earlier pair.
    values[:filled] = numpy.random.normal(0.0, scale, filled)
    # A pool refuses work once the main thread has ended. The lock keeps other threads from drawing the same words.
    with contextlib.suppress(RuntimeError), words.lock, concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        dealer, stretches = numpy.random.MT19937(0), collections.deque[Any]()
        dealer.state = words.state
        for _ in range(count):
            drawing = pool.submit(stretch, dealer.state)
            dealer.random_raw(4 * attempts, output=False)
            stretches.append((drawing, dealer.state))
        while stretches:
            drawing, end = stretches.popleft()
            if len(drawn := drawing.result()) > size - filled:
                break
            values[filled : filled + len(drawn)] = drawn
            filled += len(drawn)
            words.state = end
    values[filled:] = numpy.random.normal(0.0, scale, size - filled)
    return values
