"""Routes that are one of cuDNN's entry points plus something else. Each is looked up when called, so patches see it."""

from typing import Any

from dynchain.backends import cuda, cudnn
from dynchain.backends.cuda import _softmax as kernels
from dynchain.backends.cudnn._dropout import Reserve
from dynchain.utils._dtypes import Array

cross_entropy_backward = kernels.cross_entropy_backward


def cross_entropy_forward(
    x: Array, t: Array, weights: Array, ignore: int, divisor: int | None, dtype: Any
) -> tuple[Array, tuple]:
    return kernels.cross_entropy_forward(cudnn.softmax_forward(x, 1, True), t, weights, ignore, divisor, dtype, True)


def dropout_forward(x: Array, ratio: float, seed: None) -> tuple[Array, Reserve]:
    return cuda.get_cudnn_dropout_states().forward(x, ratio)


def dropout_backward(gy: Array, ratio: float, reserve: Reserve) -> Array:
    return cuda.get_cudnn_dropout_states().backward(gy, ratio, reserve)
