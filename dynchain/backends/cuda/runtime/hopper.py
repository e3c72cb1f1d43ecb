"""What kernels with Hopper's own instructions need, and CuPy does not offer: tensor maps."""

import ctypes

from dynchain.backends.cuda.runtime import driver
from dynchain.backends.cuda.runtime.cupy_calls import runtime

BOX = 64
_SIXTEEN_BITS, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 1, 3, 2


def is_present() -> bool:
    return runtime.compute_capability() == 90


def tensor_map(address: int, width: int, height: int, step: int) -> bytes:
    """For square boxes of a matrix of 16-bit cells whose rows are `step` apart. Beyond its edges they read as 0."""
    room = ctypes.create_string_buffer(192)
    start, long, short = ctypes.addressof(room) + 63 & -64, ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    geometry = long(width, height), long(2 * step), short(BOX, BOX), short(1, 1)
    target, source = ctypes.c_void_p(start), ctypes.c_void_p(address)
    encode = driver.library().cuTensorMapEncodeTiled
    if status := encode(target, _SIXTEEN_BITS, 2, source, *geometry, 0, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, 0):
        raise RuntimeError(f"the CUDA driver gave error {status} for the tensor map of a {height} x {width} matrix")
    return ctypes.string_at(start, 128)
