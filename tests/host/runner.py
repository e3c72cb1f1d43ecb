"""Runs dynchain's generated-kernel route with no GPU.

Each kernel that an operation launches is compiled by NVRTC for sm_90, and the same source is built by g++ with
sanitizers and run on NumPy's memory. Start Python with libasan preloaded to have every access checked as well.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import re
import subprocess
import threading
import types
from pathlib import Path
from unittest import mock

import numpy

from dynchain.backends import faults
from dynchain.backends.cuda.codegen import epilogue
from dynchain.backends.cuda.runtime import binaries, blas, graphs, hopper, kernel, overflow, philox, scaled_blas
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.workspace import Cells
from dynchain.compiler import trials, user_code
from dynchain.configuration import using_config
from tests.host import nvrtc

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dynchain-tests"
# Without the last flag, statics of the same name in different kernels would be one object.
KERNEL_FLAGS = ["-O0", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-gnu-unique"]
# Reading the system's libraries would be half of each build. Kernels find them through the library of threads instead.
KERNEL_FLAGS += ["-nostdlib"]
THREADS_FLAGS = ["-O2", "-fsanitize=unreachable", "-Wl,--no-as-needed"]
SANITIZERS = ["-fsanitize=alignment,bounds,signed-integer-overflow,integer-divide-by-zero", "-fno-sanitize-recover=all"]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    # The sanitizer cannot follow coroutines' stacks.
    SANITIZERS += ["-fsanitize=address", "--param=asan-stack=0", "--param=asan-instrumentation-with-call-threshold=0"]


class KernelError(AssertionError):
    pass


_assembled = set()
_MOST_STATIC_BYTES = 47 << 10


def _accepted(source, *options):
    if (log := nvrtc.errors(source, [*binaries.OPTIONS, *options, "--minimal"])) is not None:
        raise KernelError(f"NVRTC refused the kernel:\n{log}")


def compile_with_nvrtc(source):
    """Going on from PTX to machine code triples the time, and checks only assembly and the size of shared memory."""
    if "cp.async" in source:
        return _accepted(source, binaries.HOPPER_ALONE)
    ptx = nvrtc.ptx(source, [*binaries.OPTIONS, "--Ofast-compile=max", "-arch=compute_90", "--minimal"])
    pieces = re.findall(r"// begin inline asm(.*?)// end inline asm", ptx, re.DOTALL)
    assembly = {re.sub(r"(%[a-z]+)\d+", r"\1", each) for each in pieces}
    shared_bytes = sum(map(int, re.findall(r"\.shared .*\[(\d+)\];", ptx)))
    if "\n.target sm_90" not in ptx or not assembly <= _assembled or shared_bytes > _MOST_STATIC_BYTES:
        _accepted(source, "--Ofast-compile=max", "-arch=sm_90")
        _assembled.update(assembly)


def _library(text, flags, check=lambda: None, mode=ctypes.RTLD_LOCAL):
    path = CACHE / f"{hashlib.sha256(f'{flags}{text}'.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        check()
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-pipe", *flags, "-x", "c++", "-", "-o", partial]
        built = subprocess.run(command, input=text, capture_output=True, text=True, env=nvrtc.without_sanitizer())
        if built.returncode:
            raise KernelError(f"g++ refused the kernel:\n{built.stderr[:4000]}")
        partial.rename(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _threads():
    library = _library((HERE / "threads.cpp").read_text(), THREADS_FLAGS, mode=ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_bool
    return library


def _packed_arguments(table):
    """What the driver would copy, given cuLaunchKernel's `extra`."""
    first, arguments, second, size, end = (ctypes.c_size_t * 5).from_address(table)
    assert (first, second, end) == (1, 2, 0)
    return ctypes.string_at(arguments, ctypes.c_size_t.from_address(size).value)


def _compile(source):
    threads = _threads()
    names = [each["name"] for each in kernel._SIGNATURE.finditer(source)]
    text = (HERE / "shim.h").read_text() + source
    for name in ("tile_product", "hopper"):
        header = kernel._read(f"{name}.cuh")
        text = text.replace(header, header + (HERE / f"{name}.h").read_text())
    text += "".join(f"\nEXPORT({name})" for name in names)
    library = _library(text, [*KERNEL_FLAGS, *SANITIZERS], lambda: compile_with_nvrtc(source))
    cooperative = bool(re.search("__syncthreads|__shfl|__syncwarp", source))

    def launcher(name):
        layout_of = getattr(library, f"{name}_layout")
        layout_of.restype = ctypes.POINTER(ctypes.c_int)
        count, offsets, end = layout_of()[0], [], 0
        for size, alignment in zip(layout_of()[1 : 1 + count], layout_of()[1 + count : 1 + 2 * count]):
            offsets.append(end + -end % alignment)
            end = offsets[-1] + size

        def run(grid, block, packed):
            arguments = numpy.frombuffer(packed, numpy.uint8).copy()
            addresses = (ctypes.c_void_p * count)(*[arguments.ctypes.data + offset for offset in offsets])
            dims = [(ctypes.c_uint * 3)(*shape) for shape in (grid, block)]
            if not threads.run_grid(getattr(library, f"{name}_call"), addresses, *dims, cooperative):
                raise KernelError(f"the threads of {name} wait for each other forever")

        def launch(*values):
            grid, block, packed = values[:3], values[3:6], _packed_arguments(values[-1])
            assert len(packed) == end, f"the arguments of {name} do not fit its parameters"
            assert grid[0] < 2**31 and max(grid[1:]) < 2**16, f"{name}: no GPU takes the grid {grid}"
            assert 0 < math.prod(block) <= 1024 and end <= 4096
            run_or_defer(run, grid, block, packed)

        return launch

    return launcher


def _poisoned(shape, dtype, memory=None, strides=None):
    """An array whose floats are NaN, so that a cell which no kernel writes shows."""
    array = numpy.ndarray(shape, dtype, strides=strides)
    if _placers and _placers[-1] and array.size:
        with _placing(None):
            address, owner = _placers[-2](array.nbytes)
        array = _array_at(address, array.shape, array.dtype, owner, strides)
    elif _private and array.size:
        # The memory outlives the array, as a pool's does.
        kept, note = _private[-1]
        kept.append(raw := (ctypes.c_char * array.nbytes).from_buffer(array.ravel("K").view(numpy.uint8)))
        array = numpy.ndarray(shape, dtype, raw, strides=strides)
        note(array.ctypes.data, array.nbytes, array)
    if array.nbytes < 1 << 20 or not _capturing:
        array.ravel("K").view(numpy.uint8)[...] = 0xFF
    return array


def _bare_memory(size):
    cells = _poisoned(size, numpy.uint8)
    return types.SimpleNamespace(ptr=cells.ctypes.data, cells=cells)


def _array_at(address, shape, dtype, owner, strides=None):
    size, before = math.prod(shape) * dtype.itemsize, 0
    if strides is not None:
        size = sum((n - 1) * abs(step) for n, step in zip(shape, strides)) + dtype.itemsize
        before = sum((1 - n) * step for n, step in zip(shape, strides) if step < 0)
    raw = (ctypes.c_char * size).from_address(address - before)
    raw.owner = owner
    return numpy.ndarray(shape, dtype, raw, before, strides)


_placers, _capturing, _private = [], [], []


def run_or_defer(work, *arguments):
    """As a launch would: under capture it becomes part of the graph."""
    _capturing[-1].append(functools.partial(work, *arguments)) if _capturing else work(*arguments)


@contextlib.contextmanager
def _placing(place):
    _placers.append(place)
    try:
        yield
    finally:
        _placers.pop()


@contextlib.contextmanager
def _ordinary():
    stacks = _placers, _capturing, _private
    before = [stack.copy() for stack in stacks]
    for stack in stacks:
        stack.clear()
    try:
        yield
    finally:
        for stack, entries in zip(stacks, before):
            stack[:] = entries


def _view(base, offset, shape, dtype, strides=None):
    return _array_at(base.ctypes.data + offset, shape, numpy.dtype(dtype), base, strides)


class _PrivateMemory:
    def __init__(self):
        self._blocks = []

    @contextlib.contextmanager
    def allocating(self, note):
        _private.append((self._blocks, note))
        try:
            yield
        finally:
            _private.pop()

    def keep_only(self, addresses):
        addresses = set(addresses)
        self._blocks = [raw for raw in self._blocks if ctypes.addressof(raw) in addresses]
        return sum(map(len, self._blocks))


class _Capture:
    """Keeps kernel launches and matrix products to run later, as a CUDA graph does. NumPy's own work is not kept.

    Lanes run in adverse orders: at one launch the last lane goes first whenever its marks allow, and at the next last.
    """

    def __init__(self, lanes=1):
        self._lanes, self.graph = [[] for _ in range(lanes)], self

    def __enter__(self):
        _capturing.append(self._lanes[0])
        return self

    def __exit__(self, *error):
        _capturing.pop()

    def has_work(self):
        return bool(self._lanes[0])

    def take(self):
        work, self._lanes[0][:] = self._lanes[0][:], []
        return (work, None) if work else None

    def insert(self, piece):
        _capturing[-1] += piece

    def on(self, lane, after):
        _capturing[-1] = self._lanes[lane]
        _capturing[-1] += after
        return contextlib.nullcontext()

    def mark(self, lane):
        return lane, len(self._lanes[lane])

    def opened_by(self, first, grid, size):
        def prepared(argument):
            assert len(argument) == size
            return lambda: (first.launch(grid, 1, kernel.THREADS, (argument,)), self.launch())

        return prepared

    def launch(self):
        done = [0] * len(self._lanes)
        self._lanes_in_turn = getattr(self, "_lanes_in_turn", list(enumerate(self._lanes)))[::-1]
        while ready := [
            (lane, work[done[lane]])
            for lane, work in self._lanes_in_turn
            if done[lane] < len(work) and (callable(mark := work[done[lane]]) or done[mark[0]] >= mark[1])
        ]:
            lane, work = ready[0]
            done[lane] += 1
            if callable(work):
                work()
        assert done == list(map(len, self._lanes))


class _Product:
    """Stands for cuBLASLt's plan."""

    candidates, workspace_size = 1, 0

    def __init__(self, thread, device_id, matrices, *settings):
        assert all(blas.matrix_layout(shape, strides, dtype.itemsize) for shape, strides, dtype in matrices)
        self._matrices = matrices

    def tune(self, accumulate):
        pass

    def launch(self, *arguments):
        run_or_defer(self._multiply, *arguments[:5])

    run = launch

    @numpy.errstate(all="ignore")
    def _multiply(self, *arguments):
        a, b, y = (
            _array_at(at, shape, dtype, None, strides) for at, (shape, strides, dtype) in zip(arguments, self._matrices)
        )
        wide = numpy.promote_types(y.dtype if y.dtype.kind == "f" else "f", "f")
        bias = _array_at(arguments[3], y.shape[-1:], y.dtype, None).astype(wide) if arguments[3] else 0
        y[...] = a.astype(wide) @ b.astype(wide) + bias + (y.astype(wide) if arguments[4] else 0)


class _ScaledProduct(_Product):
    def __init__(self, thread, device_id, matrices, tune):
        super().__init__(thread, device_id, matrices)

    def use_scales(self, *addresses):
        self._scales = addresses

    def launch(self, *arguments):
        run_or_defer(self._scaled, self._scales, *arguments[:3])

    def _scaled(self, scales, *addresses):
        a, b, y = (
            _array_at(at, shape, dtype, None, strides) for at, (shape, strides, dtype) in zip(addresses, self._matrices)
        )
        a_scale, b_scale = (_array_at(at, (), numpy.dtype("f"), None) for at in scales)
        y[...] = a.astype("f") @ b.astype("f") * a_scale * b_scale


def _tensor_map(address, sizes, steps):
    assert not any(number % 16 for number in (address, *[2 * step for step in steps]))
    assert all(step > 0 for size, step in zip(sizes[1:], steps) if size > 1)
    return kernel.by_value([address, *sizes, *steps], 16)


def _all_large_ones(choices, program):
    """Small products are left to the tests of their own kernel, whose tensor cores are slow to emulate."""
    return [each.together[0].template is epilogue for each in choices]


_generators = philox._Generators()
_mailboxes = {}
_HOST_DEVICE = 100  # No real GPU has this number, so launchers built here never meet one's.


@contextlib.contextmanager
def kernels_on_host():
    """Within this block, NumPy arrays take the generated-kernel route."""
    replaced = {
        "host_types": (),
        "xp": numpy,
        "device_id": lambda: _HOST_DEVICE,
        "using_device": lambda device_id: contextlib.nullcontext(),
        "stream": lambda: types.SimpleNamespace(ptr=0, synchronize=lambda: None),
        "bind_thread": lambda: None,
        "empty": _poisoned,
        "allocate": _bare_memory,
        "array_at": _array_at,
        "is_contiguous": lambda array: array.flags.c_contiguous,
        "pointer": lambda array: array.data.ptr if type(array) is Cells else array.ctypes.data,
        "shared_with_host": lambda size: numpy.zeros(size, numpy.int64),
        "draw_seed": lambda: 1,
        "multiprocessors": lambda: 2,
        "cooperating_blocks": lambda: 1,
        "shared_bytes": lambda: 99 << 10,
        "compute_capability": lambda: 90,
    }
    with (
        mock.patch.dict(vars(runtime), replaced),
        mock.patch.object(kernel.Module, "launcher", lambda self, name: _cached(self.source)(name)),
        mock.patch.object(kernel.Module, "start_building", lambda self, name: None),
        mock.patch.multiple(blas, _plan=_Product, _library=object, unavailable_reason=lambda: None),
        mock.patch.object(scaled_blas, "_plan", _ScaledProduct),
        mock.patch.multiple(graphs, Capture=_Capture, PrivateMemory=_PrivateMemory, placing=_placing, view=_view),
        mock.patch.object(graphs, "ordinary_work", lambda: _ordinary),
        mock.patch.object(overflow, "onto_the_host", lambda on_spill: contextlib.nullcontext()),
        mock.patch.object(hopper, "tensor_map", _tensor_map),
        mock.patch.object(trials, "faster_together", _all_large_ones),
        mock.patch.object(philox, "_generators", _generators),
        mock.patch.multiple(faults, _mailboxes=_mailboxes, _devices=set(), _wait_for_devices=lambda: None),
        mock.patch.object(user_code, "_LIBRARIES", {*user_code._LIBRARIES, __name__, nvrtc.__name__}),
        using_config("use_cudnn", "never"),
    ):
        yield


@contextlib.contextmanager
def noting_builds():
    """`kernels_on_host`, but with nothing built at first, and nothing run. Gives the set of the kernels asked for."""
    started, built = set(), set()

    def build(each, *launch):
        started.add(each)
        built.add(each)

    methods = {"start_building": lambda each: started.add(each), "is_built": lambda each: each in built}
    with (
        kernels_on_host(),
        mock.patch.multiple(kernel.Kernel, build=build, launch=build, **methods),
        mock.patch.object(_Product, "_multiply", lambda *arguments: None),
    ):
        yield started


_compiled, _compiling = functools.cache(_compile), {}


def _cached(source):
    """One library has all the kernels of a source, which several threads may ask for at once."""
    with _compiling.setdefault(source, threading.Lock()):
        return _compiled(source)
