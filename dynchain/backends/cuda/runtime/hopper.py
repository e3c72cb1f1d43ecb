"""What kernels with Hopper's own instructions need, and CuPy does not offer: tensor maps."""

import ctypes
from collections.abc import Sequence

from dynchain.backends.cuda.runtime import driver
from dynchain.backends.cuda.runtime.cupy_calls import runtime

BOX = 64
_SIXTEEN_BITS, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 1, 3, 2


def is_present() -> bool:
    return runtime.compute_capability() == 90


def tensor_map(address: int, sizes: Sequence[int], steps: Sequence[int]) -> bytes:
    """For square boxes of an array of 16-bit cells. Beyond its edges they read as 0.

    The axes come from the dense one outwards, and `steps` are those of the others.
    """
    room, rank = ctypes.create_string_buffer(192), len(sizes)
    start, long, short = ctypes.addressof(room) + 63 & -64, ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    box = short(BOX, BOX, *[1] * (rank - 2))
    geometry = long(*sizes), long(*[2 * step or 16 for step in steps]), box, short(*[1] * rank)
    target, source = ctypes.c_void_p(start), ctypes.c_void_p(address)
    encode = driver.library().cuTensorMapEncodeTiled
    if status := encode(target, _SIXTEEN_BITS, rank, source, *geometry, 0, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, 0):
        raise RuntimeError(f"the CUDA driver gave error {status} for the tensor map of an array {tuple(sizes)[::-1]}")
    return ctypes.string_at(start, 128)
