"""Builds and launches kernels. Each source is assembled once, and compiled once for each device."""

import functools
import re
import struct
import threading
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy

from dynchain.backends.cuda._runtime import runtime
from dynchain.utils._dtypes import Array

THREADS = 256
"""The block size of kernels that have no reason for another."""

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "Index",
    "uint64": "unsigned long long",
    "float16": "half",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
}
# How a Python number becomes a parameter of each C type. CuPy passes an int as long long, and a float as double.
_NUMBERS: dict[str, Callable[[Any], Any]] = {
    text: numpy.dtype(name).type for name, text in _C_TYPES.items() if "float16" not in name
} | {"Index": int, "double": float}


def c_type(dtype: numpy.dtype) -> str:
    if dtype.name not in _C_TYPES:
        raise TypeError(f"dynchain's GPU kernels do not support dtype {dtype}")
    return _C_TYPES[dtype.name]


def blocks(threads: int, per_block: int = THREADS) -> int:
    return -(-threads // per_block)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def vector_width(length: int, *arrays: Array) -> int:
    """Elements to one access: 16 bytes of the first array if rows of `length` stay aligned in all, otherwise 1."""
    width = 16 // arrays[0].dtype.itemsize
    addresses = 0
    for array in arrays:
        addresses |= runtime.pointer(array)
    return 1 if length % width or addresses % 16 else width


def by_value(values: Sequence[int], fields: int = 0) -> numpy.ndarray:
    """The kernel argument for a struct of `Index` fields or addresses, filled up with zeros to `fields` of them."""
    cells = bytearray(8 * max(len(values), fields))
    struct.pack_into(f"{len(values)}q", cells, 0, *values)
    return numpy.ndarray(1, f"V{len(cells)}", cells)


@functools.cache
def _read(name: str) -> str:
    text = resources.files("dynchain.backends.cuda").joinpath("kernels", name).read_text()
    return _resolve_includes(text)


def _resolve_includes(source: str) -> str:
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), source, flags=re.MULTILINE)


class Module:
    """CUDA source whose `KERNEL`s are attributes: `module.name(grid, block, *arguments)` launches one.

    `grid` and `block` are ints or tuples; an empty grid launches nothing. A pointer takes an array, an address or
    None; a number is converted to its parameter's type; a struct takes `by_value(...)`.
    """

    def __init__(self, source: str) -> None:
        self.source = _read("prelude.cuh") + _resolve_includes(source)
        self._compiled: Any = None

    def __getattr__(self, name: str) -> "Kernel":
        signature = re.search(rf"^KERNEL (?:__launch_bounds__\(.*?\) )?{name}\(([^)]*)\)", self.source, re.MULTILINE)
        if signature is None:
            raise AttributeError(f"the source has no kernel named {name}")
        kernel = self.__dict__[name] = Kernel(self, name, [self._converter(p) for p in signature[1].split(",")])
        return kernel

    def _converter(self, parameter: str) -> Callable[[Any], Any] | None:
        if "*" in parameter:
            return None
        declared = " ".join(word for word in parameter.split()[:-1] if word != "const")
        while declared not in _NUMBERS:
            if inner := re.fullmatch(r"Acc<(\w+)>", declared):
                return self._converter(f"{self._alias(inner[1])} _") or numpy.float32
            if (alias := self._alias(declared)) == declared:
                return None
            declared = alias
        return _NUMBERS[declared]

    def _alias(self, name: str) -> str:
        match = re.search(rf"^using {re.escape(name)} = (.+);$", self.source, re.MULTILINE)
        return match[1] if match and name != "Index" else name

    def function(self, name: str) -> Any:
        if self._compiled is None:
            self._compiled = runtime.compile(self.source)
        return self._compiled(name)


class _Launches(threading.local):
    log: list[tuple[Any, ...]] | None = None
    """While a step is recorded: the floating-point numbers given to each kernel, which a graph would freeze."""


launches = _Launches()


class Kernel:
    """One kernel of a `Module`."""

    def __init__(self, module: Module, name: str, converters: list[Callable[[Any], Any] | None]) -> None:
        self._module, self._name, self._count = module, name, len(converters)
        self._numbers = [(position, convert) for position, convert in enumerate(converters) if convert]
        self._functions: dict[int, Any] = {}

    def __call__(self, grid: int | tuple[int, ...], block: int | tuple[int, ...], *args: Any) -> None:
        if not grid or (isinstance(grid, tuple) and 0 in grid):
            return
        if len(args) != self._count:
            raise TypeError(f"the kernel {self._name} takes {self._count} arguments, got {len(args)}")
        device = runtime.device_id()
        function = self._functions.get(device) or self._functions.setdefault(device, self._module.function(self._name))
        if self._numbers:
            converted = list(args)
            for position, convert in self._numbers:
                converted[position] = convert(args[position])
            args = tuple(converted)
            if launches.log is not None and (
                floats := [repr(x) for x in args if isinstance(x, (float, numpy.floating))]
            ):
                launches.log.append((self._name, *floats))
        function(grid if isinstance(grid, tuple) else (grid,), block if isinstance(block, tuple) else (block,), args)

    def bound(self, grid: int, block: int, *args: Any) -> Callable[[], None]:
        """A launch on the current device with nothing left to work out. The arguments are passed as they are."""
        return functools.partial(self._module.function(self._name), (grid,), (block,), args)


@functools.lru_cache(2048)
def generated(source: str) -> Module:
    return Module(source)


@functools.lru_cache(2048, typed=True)
def load(filename: str, **parameters: Any) -> Module:
    """The kernels of `kernels/<filename>`, with parameters: dtypes, names of structs, and int or bool constants."""
    lines = []
    for name, value in parameters.items():
        if isinstance(value, int):
            lines.append(f"constexpr {type(value).__name__} {name} = {int(value)};\n")
        elif isinstance(value, str):
            lines.append(f"struct {value};\nusing {name} = {value};\n")
        else:
            lines.append(f"using {name} = {c_type(value)};\n")
    return Module("".join(lines) + _read(filename))
