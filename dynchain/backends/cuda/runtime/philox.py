"""Random numbers on a GPU. Each device has a Philox seed and counter in its own memory, so a replayed graph draws the
same stream as eager code."""

import math
import threading

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.utils._dtypes import Array, Shape, float32


class _Generators:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.seed: int | None = None
        self.generation = 0
        self.on_device: dict[int, Array] = {}
        self.restored: dict[int, tuple[int, int]] = {}


_generators = _Generators()


def current_seed() -> tuple[int, int]:
    """How often the generators have been set, and their seed: CuPy's generator supplies one if none was given."""
    with _generators.lock:
        if _generators.seed is None:
            _generators.seed = runtime.draw_seed()
        return _generators.generation, _generators.seed


def _start(device_id: int) -> numpy.ndarray:
    return numpy.array(_generators.restored.get(device_id) or (current_seed()[1] ^ device_id << 54, 0), numpy.int64)


def set_state(seed: int | None, positions: dict[int, tuple[int, int]]) -> None:
    """Restart from `seed`; `positions` has the (seed, counter) of devices that are to continue a saved stream."""
    with _generators.lock:
        _generators.seed, _generators.restored = seed, positions
        _generators.generation += 1
        for device_id, generator in _generators.on_device.items():
            with runtime.using_device(device_id):
                generator[...] = runtime.xp.asarray(_start(device_id))  # In place: captured graphs hold the address.


def get_state() -> tuple[int | None, dict[int, tuple[int, int]]]:
    with _generators.lock:
        used = {device_id: tuple(generator.tolist()) for device_id, generator in _generators.on_device.items()}
        return _generators.seed, _generators.restored | used


def next_key() -> Array:
    """The (seed, counter) that names a new draw, as an int64 array on the current device."""
    device_id = runtime.device_id()
    if (generator := _generators.on_device.get(device_id)) is None:
        with _generators.lock:
            generator = _generators.on_device.setdefault(device_id, runtime.xp.asarray(_start(device_id)))
    key = runtime.empty(2, numpy.int64)
    load("arrays/random.cu", T=float32).draw_key(1, 1, generator, key)
    return key


def draw(shape: Shape, dtype: numpy.dtype, normal: bool) -> Array:
    """Standard normal values, or uniform ones in (0, 1)."""
    y = runtime.empty(shape, dtype)
    size = math.prod(shape)
    threads = blocks(size, 2 if dtype.itemsize == 8 else 4)
    load("arrays/random.cu", T=dtype).fill_random(blocks(threads), THREADS, next_key(), y, size, normal)
    return y
