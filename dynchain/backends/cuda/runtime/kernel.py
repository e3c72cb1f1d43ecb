"""Builds and launches kernels. Each source is assembled once, and each kernel compiled once for each device."""

import ctypes
import functools
import re
import struct
import threading
import weakref
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import binaries
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Launcher
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config
from dynchain.utils._dtypes import Array

THREADS = 256
"""The block size of kernels that have no reason for another."""
HOST_BOUND_BYTES = 64 << 20
"""A card reads and writes this much in about the time that the host takes over one call of cuDNN."""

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
# The dtype of a number that is passed as each C type. Its `char` is also the code that `struct` knows it by.
_NUMBERS = {text: numpy.dtype(name) for name, text in _C_TYPES.items() if "float16" not in name}
_POINTER = "P"
_SIGNATURE = re.compile(
    r"^KERNEL (?P<head>(?:__launch_bounds__\(.*?\) )?(?P<name>\w+)\((?P<parameters>[^)]*)\) \{)", re.M
)
_MAX_ARGUMENT_BYTES = 4096
_WORTH_BUILDING = 0.02  # Seconds. A build takes longer, but on another thread.
_MAY_LOAD_EARLY = re.compile(r"__restrict__|__ldg")  # The compiler may move such loads above a wait.
WAIT = "wait_for_the_kernel_before();"

waiting_kernels = weakref.WeakValueDictionary[int, "Kernel"]()
"""By their addresses, those that touch no memory before the kernel before them has ended, however early they start."""


@functools.cache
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


def by_value(values: Sequence[int], fields: int = 0) -> bytes:
    """The kernel argument for a struct of `Index` fields or addresses, filled up with zeros to `fields` of them."""
    return struct.pack(f"{len(values)}q", *values).ljust(8 * fields, b"\0")


class _Addressing(bytes):
    reads: Sequence[Array]
    writes: Sequence[Array]


def addressing(argument: bytes, reads: Sequence[Array] = (), writes: Sequence[Array] = ()) -> bytes:
    """A struct argument, with the arrays whose addresses it holds. A recorded step moves those, so it must be told."""
    if scope.recorder is None:
        return argument
    declared = _Addressing(argument)
    declared.reads, declared.writes = reads, writes
    return declared


@functools.cache
def _read(name: str) -> str:
    path = f"include/{name}" if name.endswith(".cuh") else name
    text = resources.files("dynchain.backends.cuda").joinpath("kernels", path).read_text()
    return _resolve_includes(text)


def _resolve_includes(source: str) -> str:
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), source, flags=re.MULTILINE)


class Module:
    """CUDA source whose `KERNEL`s are attributes: `module.name(grid, block, *arguments)` launches one.

    `grid` is an int or a pair, and an empty one launches nothing. A pointer takes an array, an address or
    None; a number is converted to its parameter's type; a struct takes `by_value(...)`, inside `addressing` if it
    holds arrays' addresses. A kernel may write only through pointers that are not `const`. Kernels that have
    `shared_bytes` take one struct, and are for Hopper alone unless they are cooperative. The blocks of a cooperative
    one all run at once. Each kernel begins with `WAIT`, unless the source has that itself, before any use of memory.
    """

    def __init__(self, source: str, shared_bytes: int = 0, is_cooperative: bool = False) -> None:
        self.shared_bytes, self.is_cooperative = shared_bytes, is_cooperative
        self.source = _read("prelude.cuh") + (own := _resolve_includes(source))
        self.is_repeatable = "atomic" not in own
        self.waits = not (is_cooperative or _MAY_LOAD_EARLY.search(self.source))
        self._opening = WAIT * (self.waits and WAIT not in own)
        self._started: dict[tuple[str, str], binaries.Binary] = {}

    def __getattr__(self, name: str) -> "Kernel":
        signature = next((each for each in _SIGNATURE.finditer(self.source) if each["name"] == name), None)
        if signature is None:
            raise AttributeError(f"the source has no kernel named {name}")
        parameters = signature["parameters"].split(",")
        is_const = ["const" in parameter.partition("*")[0].split() for parameter in parameters]
        kernel = self.__dict__[name] = Kernel(self, name, list(map(self._code, parameters)), is_const)
        return kernel

    def _code(self, parameter: str) -> str | None:
        """How `struct` packs a parameter; None for a struct."""
        if "*" in parameter:
            return _POINTER
        declared = " ".join(word for word in parameter.split()[:-1] if word != "const")
        while declared not in _NUMBERS:
            if inner := re.fullmatch(r"Acc<(\w+)>", declared):
                return self._code(f"{self._alias(inner[1])} _") or "f"
            if (alias := self._alias(declared)) == declared:
                return None
            declared = alias
        return _NUMBERS[declared].char

    def _alias(self, name: str) -> str:
        match = re.search(rf"^using {re.escape(name)} = (.+);$", self.source, re.MULTILINE)
        return match[1] if match and name != "Index" else name

    def source_of(self, name: str) -> str:
        """The source with the other kernels made templates, which are never built. Few programs use them all."""
        unused = "template <int UNUSED> __global__ void "
        return _SIGNATURE.sub(lambda x: x[0] + self._opening if x["name"] == name else unused + x["head"], self.source)

    def _target(self) -> str:
        is_for_hopper = self.shared_bytes and not self.is_cooperative
        return binaries.HOPPER_ALONE if is_for_hopper else binaries.target(runtime.device_id())

    def start_building(self, name: str) -> None:
        if (key := (name, self._target())) not in self._started:
            self._started[key] = binary = binaries.Binary(self.source_of(name), key[1])
            binary.start()

    def is_building(self, name: str) -> bool:
        return any(key[0] == name and binary.is_under_way() for key, binary in list(self._started.items()))

    def launcher(self, name: str) -> Any:
        binary = self._started.get((name, self._target())) or binaries.Binary(self.source_of(name), self._target())
        function = runtime.load(binary.code(), name)
        if self.shared_bytes:
            return runtime.launcher_of_struct(function, self.shared_bytes, self.is_cooperative)
        return runtime.launcher(function)


class _Launches(threading.local):
    @functools.cached_property
    def buffer(self) -> tuple[Any, int]:
        """Room for a launch's size and arguments, and the address of the table that shows both to the driver."""
        runtime.bind_thread()
        room = ctypes.create_string_buffer(8 + _MAX_ARGUMENT_BYTES)
        size = ctypes.addressof(room)
        self._table = (ctypes.c_size_t * 5)(1, size + 8, 2, size, 0)  # CU_LAUNCH_PARAM_BUFFER_POINTER, _SIZE, _END
        return memoryview(room).cast("B"), ctypes.addressof(self._table)


_launches = _Launches()


def bind_thread() -> None:
    """Launches do this themselves. Other calls of the driver may crash in a thread that has made none."""
    _launches.buffer  # noqa: B018


class _Prepared(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, tuple[Any, Any, int]] = {}
        """A kernel's launcher, the function that packs its arguments into this thread's room, and that room's table."""


class Kernel:
    """One kernel of a `Module`. It packs its arguments itself, in a third of the time that CuPy takes."""

    def __init__(self, module: Module, name: str, codes: list[str | None], is_const: list[bool]) -> None:
        self._module, self._name, self._codes, self._is_const = module, name, codes, is_const
        self._pointers = [i for i, code in enumerate(codes) if code == _POINTER]
        self._built: dict[int, Any] = {}
        self._prepared = _Prepared()
        self._loss = 0.0

    def __call__(self, grid: Any, block: int, *args: Any) -> None:
        columns, rows = grid if type(grid) is tuple else (grid, 1)
        if not (columns and rows):
            return
        if scope.recorder is not None and self._record(scope.recorder, grid, block, args):
            return
        values, pointer = [*args], runtime.pointer
        for i in self._pointers:
            if type(array := values[i]) is not int:
                values[i] = 0 if array is None else pointer(array)
        self.launch(columns, rows, block, values)

    def launch(self, columns: int, rows: int, block: int, values: Sequence[Any]) -> None:
        """The call, with addresses for arrays, where the grid is not empty and no step is being recorded."""
        launch, pack, table = self._prepared.by_device.get(runtime.device_id()) or self._prepare(values)
        try:
            pack(*values)
        except struct.error:  # Such as 2.0 for an integer.
            pack(*self._converted(values))
        launch(columns, rows, 1, block, 1, 1, 0, runtime.stream().ptr, 0, table)

    def _record(self, recorder: Any, grid: Any, block: int, args: tuple[Any, ...]) -> bool:
        """False if it is given a bare address. It then has to be captured as foreign work."""
        values, effects = [*args], list[Array]()
        # Each array with its argument's number, and in a struct the numbers of the cells that hold its address.
        reads: list[tuple[Array, int, Any]] = []
        writes: list[tuple[Array, int, Any]] = []
        for i, x in enumerate(args):
            if isinstance(x, (int, bytes)) and self._codes[i] in (None, _POINTER):
                numbers = [x] if isinstance(x, int) else memoryview(x)[: len(x) // 8 * 8].cast("q")
                effects += [recorder.effects[number] for number in recorder.effects.keys() & numbers]
                is_bare = isinstance(x, int) and x and x not in recorder.effects
                if is_bare or (type(x) is bytes and any(recorder.temporary_at(n) for n in numbers if n > 0xFFFF)):
                    return False
            if type(x) is _Addressing:
                values[i], cells = bytes(x), numpy.frombuffer(x, numpy.int64)
                for found, arrays in ((reads, x.reads), (writes, x.writes)):
                    found += [(a, i, numpy.flatnonzero(cells == runtime.pointer(a))) for a in arrays if a.size]
            elif self._codes[i] == _POINTER and x is not None and type(x) is not int:
                values[i] = runtime.pointer(x)
                (reads if self._is_const[i] else writes).extend([(x, i, None)] * bool(x.size))
        places = [place for _, *place in reads + writes]

        def launch(*addresses: int) -> None:
            moved = [*values]
            for address, (i, at) in zip(addresses, places):
                if at is None:
                    moved[i] = address
                else:
                    cells = numpy.frombuffer(moved[i], numpy.int64).copy()
                    cells[at] = address
                    moved[i] = cells.tobytes()
            self(grid, block, *moved)

        def prepare(views: Any) -> Launcher:
            return Launcher(launch, 0, self)

        self.start_building()
        arrays = [entry[0] for entry in reads], [entry[0] for entry in writes] + effects
        recorder.call(self._name, prepare, *arrays, is_repeatable=self._module.is_repeatable)
        return True

    def is_built(self) -> bool:
        return runtime.device_id() in self._built

    def start_building(self) -> None:
        """On another thread."""
        if not self.is_built():
            self._module.start_building(self._name)

    def is_ready_after(self, loss: float) -> bool:
        """Whether it can be had at once. If not, the caller loses so many seconds, and enough of those start it."""
        self._loss += loss
        if self.is_built() or self._loss < _WORTH_BUILDING:
            return self.is_built()
        self.start_building()
        return not self._module.is_building(self._name)

    def build(self) -> None:
        """Compile it now."""
        if not self.is_built():
            launch = self._built.setdefault(runtime.device_id(), self._module.launcher(self._name))
            if self._module.waits and hasattr(launch, "function"):
                waiting_kernels[launch.function.ptr] = self

    def address(self) -> int:
        """Its CUfunction on the current device."""
        self.build()
        return self._built[runtime.device_id()].function.ptr

    def _prepare(self, args: Sequence[Any]) -> tuple[Any, Any, int]:
        """The first call tells the structs' sizes. They are aligned to 8 bytes, and numbers as in C."""
        if len(args) != len(self._codes):
            raise TypeError(f"the kernel {self._name} takes {len(self._codes)} arguments, got {len(args)}")
        layout = struct.Struct("Q" + "".join(code or f"0q{len(x)}s" for code, x in zip(self._codes, args)))
        if is_first_call() and not self.is_built():  # Its gradients are among its siblings.
            for name in {each["name"] for each in _SIGNATURE.finditer(self._module.source)} - {self._name}:
                getattr(self._module, name).start_building()
        self.build()
        (room, table), device = _launches.buffer, runtime.device_id()
        prepared = self._built[device], functools.partial(layout.pack_into, room, 0, layout.size - 8), table
        return self._prepared.by_device.setdefault(device, prepared)

    def _converted(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._codes, values, strict=True)
        return [x if code in (None, _POINTER) else numpy.dtype(code).type(x) for code, x in pairs]


def is_eager() -> bool:
    """Whether work may be planned to spare the host. Under `cudnn_deterministic` it must round as a replay does."""
    return not (scope.in_compiled_step or config.cudnn_deterministic)


def routes_as_a_graph() -> bool:
    """Under `cudnn_deterministic`, code among parts takes their routes, since another call of it may be replayed."""
    return scope.in_compiled_step or (scope.has_parts and config.cudnn_deterministic)


def is_first_call() -> bool:
    """Whether a compiled step is running eagerly, and the kernels of its gradients may soon be needed too."""
    return scope.prepares_a_graph and scope.recorder is None


def prefers_general_kernels() -> bool:
    """A first call waits for each kernel that is built, and its graph will have others. So few should serve it."""
    return is_first_call() and not config.cudnn_deterministic


def prefers_few_forms() -> bool:
    """The same where sizes choose the kernel. Then it holds for the eager calls of later shapes too."""
    return (scope.prepares_a_graph or scope.shapes_vary) and scope.recorder is None and not config.cudnn_deterministic


def serves_many_shapes() -> bool:
    """Whether a late shape should share its kernel. A resumed run meets other shapes first, so bits forbid that."""
    return scope.shapes_vary and not config.cudnn_deterministic


@functools.lru_cache(2048)
def generated(source: str, shared_bytes: int = 0, is_cooperative: bool = False) -> Module:
    return Module(source, shared_bytes, is_cooperative)


@functools.lru_cache(2048, typed=True)
def load(filename: str, definitions: str = "", **parameters: Any) -> Module:
    """The kernels of `kernels/<filename>`, with parameters: dtypes, names of structs, and int or bool constants.

    `definitions` is further source that the file needs.
    """
    lines = []
    for name, value in parameters.items():
        if isinstance(value, int):
            lines.append(f"constexpr {type(value).__name__} {name} = {int(value)};\n")
        elif isinstance(value, str):
            lines.append(f"struct {value};\nusing {name} = {value};\n")
        else:
            lines.append(f"using {name} = {c_type(value)};\n")
    return Module("".join(lines) + definitions + _read(filename))
