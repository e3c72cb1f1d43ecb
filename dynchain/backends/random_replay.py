"""Drawing the same random numbers a second time, without waiting for a GPU."""

import contextlib
from collections.abc import Iterator

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import philox
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cudnn import _dropout as cudnn_dropout
from dynchain.utils._dtypes import Array


def _philox() -> Array:
    """The current GPU's seed and counter, in the array that its draws advance."""
    generators = philox._generators.on_device
    if runtime.device_id() not in generators:
        first = philox.next_key()
        array_ops.copy_into(generators[runtime.device_id()], first)
    return generators[runtime.device_id()]


def _has_cudnn_generators() -> bool:
    return runtime.device_id() in cudnn_dropout._per_thread.by_device


def _cudnn_states() -> Array:
    return cudnn_dropout.get_cudnn_dropout_states().states


class RandomMark:
    """The present position of NumPy's global generator and, with `gpu`, of dynchain's on the current GPU."""

    def __init__(self, gpu: bool) -> None:
        self._numpy = numpy.random.get_state()
        self._device_id = runtime.device_id() if gpu else None
        if gpu:
            self._philox, self._seed = array_ops.copy(_philox()), philox.current_seed()
            self._cudnn = array_ops.copy(_cudnn_states()) if _has_cudnn_generators() else None

    def _restore(self) -> None:
        numpy.random.set_state(self._numpy)
        if self._device_id is None:
            return
        array_ops.copy_into(_philox(), self._philox)
        if self._cudnn is not None:
            array_ops.copy_into(_cudnn_states(), self._cudnn)
        elif _has_cudnn_generators():  # They were made after the mark, and so began from its seed.
            cudnn_dropout.get_cudnn_dropout_states().reseed(*self._seed)

    @contextlib.contextmanager
    def replay(self) -> Iterator[None]:
        """Inside this block, draws repeat those after the mark. Afterwards they go on as if it had not run."""
        on_gpu = self._device_id is not None
        with runtime.using_device(self._device_id) if self._device_id is not None else contextlib.nullcontext():
            present = RandomMark(on_gpu)
            self._restore()
            try:
                yield
            finally:
                present._restore()
