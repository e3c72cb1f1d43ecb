"""NumPy's legacy normal draws on several cores. For a large model they are much of the start.

Each attempt at a pair of them takes four words of the generator, and some attempts fail. So the words can be dealt out
in stretches, which is quick, although nobody knows beforehand how many values a stretch holds.
"""

import contextlib
import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy

_FEWEST_ATTEMPTS, _MOST_ATTEMPTS, _THREADS = 1 << 15, 1 << 17, 8
_YIELD = 1.6  # A little over the mean number of values to an attempt.
_own = threading.local()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "dynchain draw")


def normal(scale: float, size: int, dtype: Any = float) -> numpy.ndarray:
    """`numpy.random.normal(0, scale, size).astype(dtype)`, to the bit, leaving the generator in the same state."""
    words = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    attempts = min(max(int(size / _YIELD) // (3 * _THREADS), _FEWEST_ATTEMPTS), _MOST_ATTEMPTS)
    count = int(size / (_YIELD * attempts))
    if count < 4 or (os.cpu_count() or 1) < 4 or type(words) is not numpy.random.MT19937:
        return numpy.random.normal(0.0, scale, size).astype(dtype, copy=False)
    values, stretches, errors = numpy.empty(size, dtype), list[Any](), numpy.geterr()

    def stretch(words: Any, start: Future[int], stop: Future[int]) -> None:
        try:
            generator = _own.generator = getattr(_own, "generator", None) or numpy.random.RandomState(0)
            generator.set_state(words)
            count = _yield_of(generator, attempts)
            first = start.result()
        except BaseException as error:
            stop.set_exception(error)
            raise
        stop.set_result(first + count)
        generator.set_state(words)
        part = values[first : first + count]
        with numpy.errstate(**errors):  # Each thread has its own.
            part[:] = generator.normal(0.0, scale, part.size)

    filled = numpy.random.get_state(legacy=False)["has_gauss"]  # The second of an earlier pair.
    values[:filled] = numpy.random.normal(0.0, scale, filled)
    # A pool refuses work once the main thread has ended. The lock keeps other threads from drawing the same words.
    with contextlib.suppress(RuntimeError), words.lock:
        pool, dealer, start = _pool(os.getpid()), numpy.random.MT19937(0), Future[int]()
        dealer.state = state = words.state
        start.set_result(filled)
        for _ in range(count):
            drawing = pool.submit(stretch, state, start, start := Future[int]())
            dealer.random_raw(4 * attempts, output=False)
            stretches.append((drawing, start, state := dealer.state))
        for drawing, stop, state in stretches:
            drawing.result()
            if stop.result() <= size:
                filled, words.state = stop.result(), state
    wait([drawing for drawing, _, _ in stretches])
    values[filled:] = numpy.random.normal(0.0, scale, size - filled)
    return values


def _yield_of(generator: numpy.random.RandomState, attempts: int) -> int:
    squares = generator.uniform(-1, 1, 2 * attempts)
    squares *= squares
    radii = squares[::2] + squares[1::2]
    return 2 * int(numpy.count_nonzero(radii < 1) - numpy.count_nonzero(radii == 0))
