"""Shortens the waits between the nodes of a captured graph."""

import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_uint, c_void_p

from dynchain.backends.cuda.runtime import driver
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.driver import FILL_NODE, KERNEL_NODE, check
from dynchain.backends.cuda.runtime.kernel import THREADS, Kernel, bind_thread, blocks, load, waiting_kernels

_WHOLE_WORD = {1: 0x01010101, 2: 0x00010001, 4: 1}
_PROGRAMMATIC = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: from that port, and of that type.


class _Fill(ctypes.Structure):
    _fields_ = (
        *[("address", c_size_t), ("pitch", c_size_t), ("value", c_uint), ("itemsize", c_uint)],
        *[("width", c_size_t), ("height", c_size_t)],
    )


class _Launch(ctypes.Structure):
    _fields_ = ("function", c_size_t), ("sizes", c_uint * 7), ("arguments", c_void_p), ("unused", c_void_p * 3)


@functools.cache
def filler() -> Kernel:
    """Kept for good, since graphs do not keep it loaded."""
    return load("arrays/fill.cu").fill


def tighten(graph: int) -> None:
    for node in driver.nodes_of(graph):
        if driver.kind_of(node) == FILL_NODE:
            _replace_fill(c_void_p(graph), node)
    _let_all_start_early(graph, driver.nodes_of(graph))


class Opening:
    """A kernel with one struct of `size` bytes, put before all else in `graph`. Each launch may give another."""

    def __init__(self, graph: int, kernel: Kernel, grid: int, size: int) -> None:
        library, self._node, self._kernel = driver.library(), c_void_p(), kernel
        roots = [node for node in driver.nodes_of(graph) if _neighbours(node, False) == []]
        self._argument = ctypes.create_string_buffer(size)
        self._arguments = (c_void_p * 1)(ctypes.addressof(self._argument))
        sizes = grid, 1, 1, THREADS, 1, 1, 0
        self._launch = byref(_Launch(kernel.address(), sizes, ctypes.addressof(self._arguments)))
        check(library.cuGraphAddKernelNode_v2(byref(self._node), c_void_p(graph), None, c_size_t(0), self._launch))
        for node in roots:
            check(library.cuGraphAddDependencies(c_void_p(graph), byref(self._node), byref(node), c_size_t(1)))
        _let_all_start_early(graph, roots)
        self._set = library.cuGraphExecKernelNodeSetParams_v2

    def give(self, executable: c_void_p, argument: bytes) -> None:
        """Launches that are already queued keep theirs."""
        bind_thread()
        self._argument.raw = argument
        check(self._set(executable, self._node, self._launch))


def _let_all_start_early(graph: int, nodes: list[c_void_p]) -> None:
    if runtime.compute_capability() >= 90 and hasattr(driver.library(), "cuGraphAddDependencies_v2"):  # CUDA 12.3.
        for node in nodes:
            _let_start_early(c_void_p(graph), node)


def _neighbours(node: c_void_p, later: bool) -> list[c_void_p] | None:
    """None if some edge is not of the plain kind."""
    library, count = driver.library(), c_size_t()
    find = library.cuGraphNodeGetDependentNodes if later else library.cuGraphNodeGetDependencies
    if find(node, None, byref(count)):
        return None
    nodes = (c_void_p * count.value)()
    return None if count.value and find(node, nodes, byref(count)) else list(map(c_void_p, nodes))


def _replace_fill(graph: c_void_p, node: c_void_p) -> None:
    """Libraries clear a few counters before many of their kernels. A memset there costs as much as five launches."""
    library, fill = driver.library(), _Fill()
    check(library.cuGraphMemsetNodeGetParams(node, byref(fill)))
    earlier, later = _neighbours(node, False), _neighbours(node, True)
    if fill.height != 1 or earlier is None or later is None:
        return
    size, pattern = fill.width * fill.itemsize, fill.value % 256**fill.itemsize * _WHOLE_WORD[fill.itemsize]
    values = [c_int64(value) for value in (fill.address, size, pattern)]
    arguments = (c_void_p * 3)(*map(ctypes.addressof, values))
    sizes = blocks(size + fill.address % 16, 16 * THREADS), 1, 1, THREADS, 1, 1, 0
    launch, new = _Launch(filler().address(), sizes, ctypes.addressof(arguments)), c_void_p()
    after = (c_void_p * len(earlier))(*earlier)
    check(library.cuGraphAddKernelNode_v2(byref(new), graph, after, c_size_t(len(earlier)), byref(launch)))
    check(library.cuGraphDestroyNode(node))
    for each in later:
        check(library.cuGraphAddDependencies(graph, byref(new), byref(each), c_size_t(1)))


def _let_start_early(graph: c_void_p, node: c_void_p) -> None:
    """A kernel whose first act is to wait for those before it may be launched while they still run."""
    library, launch = driver.library(), _Launch()
    if driver.kind_of(node) != KERNEL_NODE or library.cuGraphKernelNodeGetParams_v2(node, byref(launch)):
        return
    earlier = _neighbours(node, False) if launch.function in waiting_kernels else None
    for each in earlier if earlier and all(driver.kind_of(x) == KERNEL_NODE for x in earlier) else ():
        edge = graph, byref(each), byref(node)
        check(library.cuGraphRemoveDependencies(*edge, c_size_t(1)))
        check(library.cuGraphAddDependencies_v2(*edge, _PROGRAMMATIC, c_size_t(1)))
