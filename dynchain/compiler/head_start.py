"""A first call waits for one kernel after another. Spare cores meanwhile build those that most steps come to need."""

import functools

import numpy

from dynchain.backends.cuda.codegen import interpreter
from dynchain.backends.cuda.ops import scatter
from dynchain.backends.cuda.runtime import binaries, blas
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, load
from dynchain.utils._dtypes import as_dtype, float32

_ENOUGH_CORES = 8


def usual_kernels() -> list[Kernel]:
    """For formulas, an embedding and noise, and those for float32 activations."""
    rows, noise = scatter.kernels(float32, float32, 1), load("arrays/random.cu", T=float32)
    of_any_step = interpreter.kernel(), rows.take_rows, rows.add_rows_atomically, noise.draw_key, noise.fill_random
    return [*of_any_step, *kernels_for(float32)]


def kernels_for(activations: numpy.dtype) -> list[Kernel]:
    """For a bias's gradient, dropout and a cross entropy."""
    loss = load("layers/softmax.cu", T=activations, VEC=1, Label=numpy.dtype("int32"))
    return [
        load("arrays/reduce.cu", T=activations, Out=float32, A=float32, Op="Sum", VEC=1).reduce_columns,
        load("layers/dropout.cu", T=activations, ALIGNED=True).dropout,
        *(loss.cross_entropy_rows, loss.cross_entropy_mean, loss.cross_entropy_backward),
    ]


def begin(autocast: numpy.dtype | None = None) -> None:
    """It is called again when the step turns out to use `autocast`."""
    if binaries.CORES >= _ENOUGH_CORES:
        _begin_on(runtime.device_id(), autocast)


@functools.cache
def _begin_on(device_id: int, autocast: numpy.dtype | None) -> None:
    for kernel in usual_kernels() if autocast is None else kernels_for(as_dtype(autocast)):
        kernel.start_building()
    blas.unavailable_reason()  # This loads it, in time that would be spent waiting.
