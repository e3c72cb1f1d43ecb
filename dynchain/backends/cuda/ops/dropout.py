"""Dropout as a generated kernel, which keeps no mask."""

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import THREADS, blocks, load
from dynchain.backends.cuda.runtime.philox import next_key
from dynchain.backends.ir.recorder import scope
from dynchain.backends.layout import axis_order, empty
from dynchain.backends.specs import spelled_out
from dynchain.utils._dtypes import Array


def dropout_forward(x: Array, ratio: float, seed: int | None) -> tuple[Array, tuple]:
    # A seed names one mask, whatever the layout and the device.
    saved = (next_key(), 0, axis_order(x)) if seed is None else (None, seed, None)
    return dropout_backward(x, ratio, saved), saved


def dropout_backward(x: Array, ratio: float, saved: tuple) -> Array:
    key, seed, order = saved
    x = array_ops.dense(x, order)
    y = empty(x, x.shape, x.dtype, order)
    if scope.fusing is not None and key is not None and x.size:
        spelled_out.dropout(x, y, key, ratio)
        return y
    kernel = load("layers/dropout.cu", T=x.dtype, ALIGNED=not runtime.pointer(x) & 15).dropout
    threads = blocks(x.size, 8 if x.itemsize == 2 else 4)
    kernel(blocks(threads), THREADS, x, y, x.size, key, seed, int(ratio * 2**32), 1 / (1 - ratio))
    return y
