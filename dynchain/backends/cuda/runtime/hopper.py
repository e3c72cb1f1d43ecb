"""What kernels with Hopper's own instructions need, and CuPy does not offer: launches and tensor maps."""

import ctypes
from typing import Any

from dynchain.backends.cuda.runtime import driver
from dynchain.backends.cuda.runtime.cupy_calls import runtime

BOX = 64
_SIXTEEN_BITS, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, _MOST_DYNAMIC_SHARED_BYTES = 1, 3, 2, 8


def is_present() -> bool:
    return runtime.compute_capability() == 90


def launcher(function: Any, shared_bytes: int) -> Any:
    """As `Runtime.launcher`, for a kernel that has one parameter."""
    cuda = runtime.xp.cuda
    cuda.driver.funcSetAttribute(function.ptr, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launch(*arguments: int) -> None:
        # Only the driver knows where an over-aligned parameter goes. The table's second cell points to it.
        *sizes, _, stream, _, table = arguments
        cuda.driver.launchKernel(function.ptr, *sizes, shared_bytes, stream, table + 8, 0)

    launch.function = function  # type: ignore[attr-defined]
    return launch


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
