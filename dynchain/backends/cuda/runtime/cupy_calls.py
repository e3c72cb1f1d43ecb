"""The few things that GPU code asks of CuPy, which is imported on first use."""

import functools
import math
import operator
import os
from pathlib import Path
from typing import Any

import numpy

from dynchain.utils._dtypes import Array

_MOST_DYNAMIC_SHARED_BYTES = 8  # A CUfunction_attribute.


@functools.cache
def unavailable_reason() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        import cupy
    except Exception as error:  # A broken CuPy install raises more than ImportError.
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if missing else f"did not import ({' '.join(str(error).split())})"
        return f"CuPy {problem}; install dynchain's 'cuda12' or 'cuda13' extra"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"CuPy finds no usable NVIDIA driver or GPU ({error})"
    if not count:
        return "CuPy finds no GPU"
    if (sm := max(compute_capabilities())) < 75 and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        return f"CUDA 13 cannot compile for this GPU, an sm_{sm}; install dynchain's 'cuda12' extra instead of 'cuda13'"
    return None


@functools.cache
def compute_capabilities() -> list[int]:
    """Of each GPU: 75 for 7.5. CuPy's `Device.compute_capability` would start a context on each."""
    from cupy.cuda import runtime as cuda

    digits = 75, 76  # cudaDevAttrComputeCapabilityMajor and Minor, which CuPy does not export.
    versions = [[cuda.deviceGetAttribute(digit, number) for digit in digits] for number in range(cuda.getDeviceCount())]
    return [10 * major + minor for major, minor in versions]


def check_cuda_available() -> None:
    """Raise a RuntimeError with the reason if no GPU can be used."""
    if reason := unavailable_reason():
        raise RuntimeError(f"No GPU is available: {reason}")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dynchain")


class Runtime:
    """Allocation, addresses and launches. Kernel code reaches CuPy only through here, which lets the tests run
    the same kernels on host memory."""

    host_types: Any = (numpy.ndarray, numpy.generic)

    @functools.cached_property
    def xp(self) -> Any:
        check_cuda_available()
        import cupy

        return cupy

    @functools.cached_property
    def device_id(self) -> Any:
        """`device_id()` is the current device's number."""
        return self.xp.cuda.runtime.getDevice

    def using_device(self, device_id: int) -> Any:
        return self.xp.cuda.Device(device_id)

    def bind_thread(self) -> None:
        """Give a new thread the current device's context, without which the driver refuses its launches."""
        self.xp.cuda.runtime.setDevice(self.device_id())

    # The next ones are called thousands of times in a step, so each is the shortest way there is.
    @functools.cached_property
    def stream(self) -> Any:
        """`stream()` is CuPy's current stream."""
        return self.xp.cuda.get_current_stream

    @functools.cached_property
    def empty(self) -> Any:
        """`empty(shape, dtype)`, or `empty(shape, dtype, None, strides)` for another dense layout."""
        kind = self.xp.ndarray
        blank = kind.__base__.__new__

        def empty(shape: Any, dtype: Any, memory: None = None, strides: Any = None) -> Array:
            array = blank(kind)  # The constructor spends a third as long again on passing its arguments on.
            array._init(shape, dtype, memory, strides, None)
            return array

        return empty if hasattr(kind, "_init") else kind

    @functools.cached_property
    def allocate(self) -> Any:
        """`allocate(size)` is bare memory, at `.ptr`, which costs a quarter of what an array does."""
        return self.xp.cuda.alloc

    def array_at(self, address: int, shape: Any, dtype: numpy.dtype, owner: Any) -> Array:
        """A C-contiguous array on memory that `owner` keeps."""
        cuda = self.xp.cuda
        memory = cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, self.device_id())
        return self.xp.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    pointer: Any = operator.attrgetter("data.ptr")
    is_contiguous: Any = operator.attrgetter("_c_contiguous")

    def load(self, code: bytes, name: str) -> Any:
        """A kernel, on the current device."""
        module = self.xp.cuda.Module()
        module.load(code)
        return module.get_function(name)

    def launcher(self, function: Any) -> Any:
        """It takes the rest of cuLaunchKernel's arguments."""
        launch: Any = functools.partial(self.xp.cuda.driver.launchKernel, function.ptr)
        launch.function = function  # Its code is unloaded with it.
        return launch

    def launcher_of_struct(self, function: Any, shared_bytes: int, is_cooperative: bool) -> Any:
        """As `launcher`, for a kernel that has one parameter and dynamic shared memory."""
        driver = self.xp.cuda.driver
        driver.funcSetAttribute(function.ptr, _MOST_DYNAMIC_SHARED_BYTES, shared_bytes)

        def launch(*arguments: int) -> None:
            # Only the driver knows where an over-aligned parameter goes. The table's second cell points to it.
            *sizes, _, stream, _, table = arguments
            if is_cooperative:
                driver.launchCooperativeKernel(function.ptr, *sizes, shared_bytes, stream, table + 8)
            else:
                driver.launchKernel(function.ptr, *sizes, shared_bytes, stream, table + 8, 0)

        launch.function = function  # type: ignore[attr-defined]
        return launch

    def shared_with_host(self, size: int) -> numpy.ndarray:
        """Zeroed int64 cells that kernels can write and the host can read without a copy."""
        cells = numpy.frombuffer(self.xp.cuda.alloc_pinned_memory(8 * size), numpy.int64, size)
        cells[:] = 0
        return cells

    def draw_seed(self) -> int:
        return int(self.xp.random.rand().item() * 2**53)

    def multiprocessors(self) -> int:
        return _attributes(self.device_id())["MultiProcessorCount"]

    def cooperating_blocks(self) -> int:
        """How many blocks of any size can run at once, and so wait for each other."""
        return self.multiprocessors()

    def shared_bytes(self) -> int:
        """The most that a block can have."""
        return _attributes(self.device_id())["MaxSharedMemoryPerBlockOptin"]

    def compute_capability(self) -> int:
        return compute_capabilities()[self.device_id()]


runtime = Runtime()


@functools.cache
def _attributes(device_id: int) -> dict[str, int]:
    return runtime.xp.cuda.Device(device_id).attributes


def on_gpu(array: Array) -> bool:
    """Whether an array, known to be NumPy's or CuPy's, is CuPy's."""
    return not isinstance(array, runtime.host_types)
