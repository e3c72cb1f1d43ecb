"""NumPy's legacy normal draws on several cores. For a large model they are much of the start.

Each attempt at a pair of them takes four words of the generator, and some attempts fail. So the words can be dealt out
in stretches, which is quick, although nobody knows beforehand how many values a stretch holds.
"""

import contextlib
import ctypes
import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy

_FEWEST_ATTEMPTS, _MOST_ATTEMPTS, _THREADS = 1 << 15, 1 << 17, 8
_YIELD = 1.6  # A little over the mean number of values to an attempt.
_BLOCK = 624
"""The generator's words come in blocks of so many. In memory, its place in the block follows them."""
_WITH_THE_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
"""To hand it to the drawing threads and back at each block would cost more than the block."""
_own = threading.local()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads."""
    return ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "dynchain draw")


def fill(values: numpy.ndarray, scale: float) -> None:
    """`values[:] = numpy.random.normal(0, scale, len(values))`, to the bit, leaving the generator in the same state."""
    words, size = numpy.random.get_bit_generator(), len(values)  # type: ignore[attr-defined]
    attempts = min(max(int(size / _YIELD) // (3 * _THREADS), _FEWEST_ATTEMPTS), _MOST_ATTEMPTS)
    count = int(size / (_YIELD * attempts))
    if count < 4 or (os.cpu_count() or 1) < 4 or type(words) is not numpy.random.MT19937 or not _can_skip():
        values[:] = numpy.random.normal(0.0, scale, size)
        return
    stretches, errors = list[Any](), numpy.geterr()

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
            _skip(dealer, 4 * attempts)
            stretches.append((drawing, start, state := dealer.state))
        for drawing, stop, state in stretches:
            drawing.result()
            if stop.result() <= size:
                filled, words.state = stop.result(), state
    wait([drawing for drawing, _, _ in stretches])
    values[filled:] = numpy.random.normal(0.0, scale, size - filled)


def _skip(generator: numpy.random.MT19937, count: int) -> None:
    """`generator.random_raw(count)`, but faster: only one word of each block is drawn."""
    interface = generator.ctypes
    draw, state = ctypes.cast(interface.next_uint32, _WITH_THE_GIL), interface.state
    place = ctypes.c_int.from_address(interface.state_address + 4 * _BLOCK)
    blocks, last = divmod(place.value + count - 1, _BLOCK)
    for _ in range(blocks):
        place.value = _BLOCK
        draw(state)
    place.value = last + 1


@functools.cache
def _can_skip() -> bool:
    """NumPy promises the stream of words, and not how they lie in memory."""
    generator = numpy.random.MT19937(0)
    generator.random_raw(7)
    state = generator.state["state"]
    expected = state["key"].tobytes() + bytes(ctypes.c_int(state["pos"]))
    return ctypes.string_at(generator.ctypes.state_address, len(expected)) == expected


def _yield_of(generator: numpy.random.RandomState, attempts: int) -> int:
    squares = generator.uniform(-1, 1, 2 * attempts)
    squares *= squares
    radii = squares[::2] + squares[1::2]
    return 2 * int(numpy.count_nonzero(radii < 1) - numpy.count_nonzero(radii == 0))
