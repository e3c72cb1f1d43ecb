"""The generators that dynchain draws from: NumPy's global one on the CPU, and Philox on a GPU."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import philox
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, unavailable_reason
from dynchain.backends.cudnn._dropout import restore_dropout_states, saved_dropout_states
from dynchain.utils._checks import as_integer
from dynchain.utils._dtypes import Array, Shape


def seed(n: int) -> None:
    """Seed NumPy's global generator and dynchain's GPU generators; CuPy's too, if it has been imported."""
    n = as_integer("seed", "n", n)
    if not 0 <= n < 2**32:
        raise ValueError(f"seed: n must be in [0, 2**32), got {n}")
    numpy.random.seed(n)
    philox.set_state(n, {})
    if "cupy" in sys.modules and unavailable_reason() is None:
        sys.modules["cupy"].random.seed(n)


def get_random_state() -> dict[str, numpy.ndarray]:
    """Every generator's state as arrays. `gpu_positions` has a row (device, seed, counter) for each GPU drawn on."""
    _, keys, position, has_gauss, gauss = numpy.random.get_state()
    gpu_seed, positions = philox.get_state()
    rows = [(device_id, *position) for device_id, position in sorted(positions.items())]
    dropout = saved_dropout_states()
    return {
        "cudnn_devices": numpy.array(list(dropout), numpy.int64),
        "cudnn_states": numpy.array(list(dropout.values()), numpy.uint8),
        "numpy_keys": numpy.array(keys),
        "numpy_position": numpy.array([position, has_gauss], numpy.int64),
        "numpy_gauss": numpy.array(gauss),
        "gpu_seed": numpy.array(-1 if gpu_seed is None else gpu_seed, numpy.int64),
        "gpu_positions": numpy.array(rows, numpy.int64).reshape(-1, 3),
    }


# The dtype and the shape of each array, with None for any length.
_STATE = {
    "cudnn_devices": ("int64", (None,)),
    "numpy_keys": ("uint32", (624,)),
    "numpy_position": ("int64", (2,)),
    "numpy_gauss": ("float64", ()),
    "gpu_seed": ("int64", ()),
    "gpu_positions": ("int64", (None, 3)),
}


def _check_state(state: Mapping[str, Any]) -> None:
    devices = numpy.size(state.get("cudnn_devices", ()))
    expected = _STATE | {"cudnn_states": ("uint8", (devices, None) if devices else (0,))}
    for name, (dtype, shape) in expected.items():
        if name not in state and name.startswith("cudnn"):
            continue
        array = numpy.asarray(state.get(name))
        if (
            array.dtype != dtype
            or array.ndim != len(shape)
            or any(n not in (m, None) for n, m in zip(shape, array.shape))
        ):
            raise ValueError(f"the random state's {name} must be {dtype} {shape}, got {array.dtype} {array.shape}")
    if not 0 <= state["numpy_position"][0] <= 624:  # NumPy would read beyond its keys.
        raise ValueError(f"the random state's numpy_position must be in [0, 624], got {state['numpy_position'][0]}")


def set_random_state(state: Mapping[str, Any]) -> None:
    """Continue from what `get_random_state` returned."""
    _check_state(state)
    position, has_gauss = map(int, state["numpy_position"])
    numpy.random.set_state(("MT19937", state["numpy_keys"], position, has_gauss, float(state["numpy_gauss"])))
    positions = {device_id: (key, counter) for device_id, key, counter in state["gpu_positions"].tolist()}
    gpu_seed = int(state["gpu_seed"])
    philox.set_state(None if gpu_seed < 0 else gpu_seed, positions)
    restore_dropout_states(dict(zip(map(int, state.get("cudnn_devices", ())), state.get("cudnn_states", ()))))


def uniform(like: Array, shape: Shape, dtype: numpy.dtype) -> Array:
    """Values uniform between 0 and 1, on the device of `like`. Rounding to `dtype` can give either end."""
    return philox.draw(shape, dtype, False) if on_gpu(like) else numpy.asarray(numpy.random.random(shape), dtype)


def normal(like: Array, shape: Shape, dtype: numpy.dtype) -> Array:
    """Standard normal values on the device of `like`."""
    if on_gpu(like):
        return philox.draw(shape, dtype, True)
    return numpy.asarray(numpy.random.standard_normal(shape), dtype)
