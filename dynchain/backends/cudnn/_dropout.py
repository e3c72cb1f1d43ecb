"""Dropout, and the generator state that it shares with the RNNs."""

import functools
import threading
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.philox import current_seed
from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import calls
from dynchain.backends.cudnn._tensors import (
    CACHED_PLANS,
    Descriptor,
    memory_order,
    prepared,
    queried_size,
    tensor_declines,
    tensor_descriptor,
)
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import empty
from dynchain.utils._dtypes import Array, Shape, is_bfloat16


class Reserve(NamedTuple):
    """A mask in cuDNN's own format, and the layout of the array that it was drawn for."""

    mask: Array
    order: Shape | None


@functools.lru_cache(CACHED_PLANS)
def _plan(size: int, dtype: numpy.dtype) -> tuple[Descriptor, int]:
    tensor = tensor_descriptor((size, 1, 1, 1), dtype)
    return tensor, queried_size(calls.DropoutGetReserveSpaceSize, tensor)


class DropoutStates:
    """cuDNN's random generators on the current device. Drawing advances `states`, an array of bytes."""

    def __init__(self) -> None:
        self.states = runtime.empty(queried_size(calls.DropoutGetStatesSize, get_handle()), numpy.uint8)
        self.seeded_with: tuple[int, int] | None = None
        self.descriptor = functools.lru_cache(64)(functools.partial(_share_states, self.states))

    def reseed(self, generation: int, seed: int) -> None:
        """Start the generators afresh. That happens in place, because a captured graph may hold their address."""
        calls.SetDropoutDescriptor(
            Descriptor("Dropout"), get_handle(), 0.5, self.states.data.ptr, self.states.size, int(seed) % 2**64
        )
        self.seeded_with = (generation, seed)

    def forward(self, x: Array, ratio: float) -> tuple[Array, Reserve]:
        """Zero each element with probability `ratio`, and scale the rest by 1 / (1 - ratio). Returns y and the mask."""
        reserve = Reserve(runtime.empty(_plan(x.size, x.dtype)[1], numpy.uint8), memory_order(x))
        return self._apply(libcudnn.dropoutForward, x, ratio, reserve), reserve

    def backward(self, gy: Array, ratio: float, reserve: Reserve) -> Array:
        """Apply the mask and the scale of an earlier `forward` to gy."""
        return self._apply(libcudnn.dropoutBackward, gy, ratio, reserve)

    def _apply(self, entry: Any, x: Array, ratio: float, reserve: Reserve) -> Array:
        (mask, order), (tensor, size) = reserve, _plan(x.size, x.dtype)
        x, y = prepared(x, order), empty(x, x.shape, x.dtype, order)
        entry(get_handle(), self.descriptor(ratio), tensor, x.data.ptr, tensor, y.data.ptr, mask.data.ptr, size)
        return y


def _share_states(states: Array, ratio: float) -> Descriptor:
    dropout = Descriptor("Dropout")
    calls.RestoreDropoutDescriptor(dropout, get_handle(), ratio, states.data.ptr, states.size, 0)
    return dropout


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, DropoutStates] = {}
        self.restored: dict[int, tuple[tuple[int, int], Array]] = {}
        """Saved states that wait for their first use, each with the seeding that it belongs to."""


_per_thread = _PerThread()


def get_cudnn_dropout_states() -> DropoutStates:
    """The generators of this thread and the current device, started afresh after each `dynchain.seed`."""
    device, seed = runtime.device_id(), current_seed()
    states = _per_thread.by_device.get(device)
    if states is None or states.seeded_with != seed:
        with scope.aside():  # A graph that started them afresh would draw the same mask in every replay.
            if states is None:
                states = _per_thread.by_device[device] = DropoutStates()
            states.reseed(*seed)
            seeding, saved = _per_thread.restored.pop(device, (None, None))
            if saved is not None and seeding == seed and saved.shape == states.states.shape:
                states.states.set(saved)
    return states


def saved_dropout_states() -> dict[int, Array]:
    """This thread's generators in host memory, by device, if they have drawn since the last seeding."""
    if not (_per_thread.by_device or _per_thread.restored):
        return {}
    seed = current_seed()
    waiting = {device: saved for device, (seeding, saved) in _per_thread.restored.items() if seeding == seed}
    return waiting | {d: each.states.get() for d, each in _per_thread.by_device.items() if each.seeded_with == seed}


def restore_dropout_states(saved: dict[int, Array]) -> None:
    """Call after restoring the seed."""
    _per_thread.restored = {device: (current_seed(), states) for device, states in saved.items()}


def dropout_declines(x: Array) -> str | None:
    """Why cuDNN cannot apply dropout to x, or None."""
    return "cuDNN's dropout has no bfloat16" if is_bfloat16(x.dtype) else tensor_declines(x.dtype, x.shape)
