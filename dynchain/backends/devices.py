"""Devices, and moving arrays between them."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import numpy

from dynchain.backends import faults
from dynchain.backends.cuda.runtime.cupy_calls import check_cuda_available, runtime, unavailable_reason
from dynchain.backends.ir.recorder import scope
from dynchain.utils._dtypes import Array

_HOST_TYPES = (numpy.ndarray, numpy.generic)
_NO_CHANGE = contextlib.nullcontext()


class MissingCuPy:
    """Stands in for CuPy, so that programs can name it on a machine that has none. Using it gives the reason."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_cuda_available()

    def __getattr__(self, name: str) -> Any:
        if name == "ndarray":
            return MissingCuPy
        raise AttributeError(f"cupy.{name}: no GPU is available: {unavailable_reason()}")


def is_cupy_array(value: Any) -> bool:
    """Safe for any object, and does not import CuPy."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_array(value: Any) -> bool:
    return isinstance(value, numpy.ndarray) or is_cupy_array(value)


def get_array_types() -> tuple[type, ...]:
    """The classes of arrays that a Variable can hold."""
    return (numpy.ndarray, MissingCuPy if unavailable_reason() else runtime.xp.ndarray)


def is_arrays_compatible(arrays: Any) -> bool:
    """Whether `arrays`, None aside, are all NumPy's or all CuPy's."""
    return len({isinstance(array, _HOST_TYPES) for array in arrays if array is not None}) <= 1


class Device:
    """Where arrays live."""

    name: str
    xp: Any
    supported_array_types: tuple[type, ...]

    def __enter__(self) -> None:
        raise RuntimeError("A device is not a context manager; write `with dynchain.using_device(device):`")

    def __exit__(self, *exception: object) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def create_context(self) -> Any:
        """A context manager in which this device is the current one."""
        return contextlib.nullcontext()

    def use(self) -> None:
        """Make this device the current one in this thread."""

    def send(self, arrays: Any) -> Any:
        """An array, or a list or tuple of arrays, on this device. None passes through."""
        if isinstance(arrays, (list, tuple)):
            # An array that appears twice is still one array afterwards.
            moved = {id(array): array for array in arrays}
            moved = {key: self.send(array) for key, array in moved.items()}
            return type(arrays)([moved[id(array)] for array in arrays])
        return None if arrays is None else self.send_array(arrays)

    def send_array(self, array: Array) -> Array:
        """`array` on this device; itself if it is there already."""
        raise NotImplementedError

    def is_array_supported(self, array: Array) -> bool:
        """Whether `array` lives on this device."""
        raise NotImplementedError


def _require_array(array: Any) -> None:
    if not is_cupy_array(array):
        raise TypeError(f"Only NumPy and CuPy arrays can be sent to a device, got {type(array).__name__}")


class _NumPy:
    """`numpy` as a class's attribute, in a way that shows when a compiled step takes it."""

    def __get__(self, device: Any, owner: Any = None) -> Any:
        return numpy


class CpuDevice(Device):
    """The CPU, with NumPy's arrays."""

    name = "@numpy"
    xp = _NumPy()
    supported_array_types = (numpy.ndarray,)

    def __repr__(self) -> str:
        return "<CpuDevice (numpy)>"

    @staticmethod
    def from_array(array: Array) -> CpuDevice | None:
        return CPU if isinstance(array, numpy.ndarray) else None

    def send_array(self, array: Array) -> numpy.ndarray:
        if isinstance(array, (*_HOST_TYPES, int, float)):
            return numpy.asanyarray(array)
        _require_array(array)
        with array.device:
            result = array.get()
        faults.raise_pending()
        return result

    def is_array_supported(self, array: Array) -> bool:
        return isinstance(array, numpy.ndarray)


CPU = CpuDevice()


def _staged_if_pinned(array: numpy.ndarray) -> numpy.ndarray:
    """CuPy stages ordinary memory itself. Pinned memory it reads only later, when its owner may have refilled it."""
    if scope.recorder is not None or not runtime.xp.cuda.pinned_memory.is_memory_pinned(array.ctypes.data):
        return array
    from cupyx import empty_pinned

    staged = empty_pinned(array.shape, array.dtype, "F" if array.flags.fnc else "C")
    staged[...] = array
    return staged


class GpuDevice(Device):
    """One GPU, with CuPy's arrays. `device` is a `cupy.cuda.Device`."""

    def __init__(self, device: Any) -> None:
        if not isinstance(device, runtime.xp.cuda.Device):
            raise TypeError(f"GpuDevice takes a cupy.cuda.Device, got {device!r}")
        self.device = device
        self.name = f"@cupy:{device.id}"
        self.xp = runtime.xp
        self.supported_array_types = (runtime.xp.ndarray,)

    def __repr__(self) -> str:
        return f"<GpuDevice (cupy):{self.device.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    @staticmethod
    def from_device_id(device_id: int) -> GpuDevice:
        check_cuda_available()
        count = runtime.xp.cuda.runtime.getDeviceCount()
        if not isinstance(device_id, (int, numpy.integer)) or not 0 <= device_id < count:
            raise ValueError(f"There is no GPU {device_id!r}: this machine's are numbered 0 to {count - 1}")
        return GpuDevice(runtime.xp.cuda.Device(int(device_id)))

    @staticmethod
    def from_array(array: Array) -> GpuDevice | None:
        return GpuDevice(array.device) if is_cupy_array(array) else None

    def create_context(self) -> Any:
        return self.xp.cuda.Device(self.device.id)

    def use(self) -> None:
        self.device.use()

    def send_array(self, array: Array) -> Array:
        if not isinstance(array, (*_HOST_TYPES, int, float)):
            _require_array(array)
            if array.device.id == self.device.id:
                return array
        with self.create_context():
            return self.xp.array(_staged_if_pinned(array) if isinstance(array, numpy.ndarray) else array)

    def is_array_supported(self, array: Array) -> bool:
        return is_cupy_array(array) and array.device.id == self.device.id


class DummyDeviceType:
    """Stands for the CPU where Chainer's older functions return a CUDA device."""

    id = -1

    def __int__(self) -> int:
        return -1

    def __enter__(self) -> DummyDeviceType:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DummyDeviceType)

    def __hash__(self) -> int:
        return -1

    def use(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


DummyDevice = DummyDeviceType()


def get_device(device_spec: Any) -> Device:
    """The device that `device_spec` names, which may also be a CuPy or dynchain device.

    The CPU is 'cpu', '@numpy' or -1. GPU 1 is 'cuda:1', '@cupy:1' or 1, and 'cuda' is the current GPU.
    """
    if isinstance(device_spec, Device):
        return device_spec
    if isinstance(device_spec, str):
        if number := re.fullmatch(r"(?:@cupy:|cuda:)(\d+)|(-?\d+)", device_spec):
            return get_device(int(number[1] or number[2]))
        if device_spec in ("cpu", "@numpy"):
            return CPU
        if device_spec == "cuda":
            return get_device(runtime.device_id())
        if device_spec.startswith(("native", "@intel64")):
            raise ValueError(f"Device {device_spec!r} is ChainerX's or iDeep's, which dynchain leaves out; use 'cpu'")
    elif isinstance(device_spec, (int, numpy.integer, DummyDeviceType)) and not isinstance(device_spec, bool):
        return CPU if int(device_spec) < 0 else GpuDevice.from_device_id(int(device_spec))
    elif "cupy" in sys.modules and isinstance(device_spec, sys.modules["cupy"].cuda.Device):
        return GpuDevice(device_spec)
    raise ValueError(
        f"Invalid device specifier {device_spec!r}: "
        "use 'cpu', 'cuda' or 'cuda:N'; -1 or a GPU's number; or '@numpy' or '@cupy:N'"
    )


def using_device(device_spec: Any) -> Any:
    """Context manager that makes a device the current one, and gives it to `as`."""
    device = get_device(device_spec)

    @contextlib.contextmanager
    def current() -> Any:
        with device.create_context():
            yield device

    return current()


def get_device_from_array(*arrays: Array) -> Device:
    """The device of the first CuPy array among `arrays`, or else the CPU."""
    for array in arrays:
        if type(array) is not numpy.ndarray and is_cupy_array(array):
            return GpuDevice(array.device)
    return CPU


def on_device_of(array: Array) -> Any:
    """Context manager in which the device of `array` is the current one. It costs little if that is so already."""
    if type(array) is numpy.ndarray or not is_cupy_array(array) or array.data.device_id == runtime.device_id():
        return _NO_CHANGE
    return runtime.using_device(array.data.device_id)


def get_array_module(*args: Any) -> Any:
    """`cupy` if any array or Variable among `args` is on a GPU, otherwise `numpy`."""
    return runtime.xp if any(is_cupy_array(getattr(x, "array", x)) for x in args) else numpy


def copyto(dst: Array, src: Array) -> None:
    """Copy the elements of `src` into `dst`, across devices if need be."""
    if not is_array(dst):
        raise TypeError(f"copyto: dst must be a NumPy or CuPy array, got {type(dst).__name__}")
    device = get_device_from_array(dst)
    with device.create_context():
        device.xp.copyto(dst, device.send_array(src))
