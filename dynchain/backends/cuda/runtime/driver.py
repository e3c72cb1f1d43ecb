"""The few calls of the CUDA driver that CuPy has no binding for: looking into graphs, and splicing them."""

import ctypes
import functools
import operator
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

KERNEL_NODE, _COPY_NODE, FILL_NODE = range(3)
_RELAXED, _SPOILT = 2, 901
_CAPTURING, _SET_DEPENDENCIES, _DEVICE_MEMORY = 1, 1, 2
# Cells of CUDA_KERNEL_NODE_PARAMS and of CUDA_MEMCPY3D, eight bytes each.
_FUNCTION, _ARGUMENTS, _SOURCE_KIND, _TARGET_KIND = 0, 5, 4, 15
_PLAIN_KERNELS = (b"cupy_", b"_ZN3cub")
"""CuPy's own, which are given the very address of each array that they touch."""


@functools.cache
def library() -> Any:
    return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status == _SPOILT:
        raise RuntimeError("the capture has been spoilt by a call that cannot be captured")
    if status:
        raise RuntimeError(f"the CUDA driver gave error {status} for a graph")


@functools.cache
def _pause() -> Any:
    """Sleeps for a millisecond, and keeps the GIL."""
    if sys.platform == "win32":
        return functools.partial(ctypes.PyDLL("kernel32").Sleep, 1)
    return functools.partial(ctypes.PyDLL(None).usleep, 1000)


def _alone(*calls: Any) -> list[int]:
    """The driver crashes if another thread synchronises the device just while a capture begins or ends. So whoever is
    in the driver gets time to leave, and as no bytecode runs between these calls, no Python thread can enter it."""
    pause = [_pause()] * (len(sys._current_frames()) > 1)
    return list(map(operator.call, [*pause, *calls]))[len(pause) :]


def _beginning(stream: int) -> Any:
    return functools.partial(library().cuStreamBeginCapture_v2, c_void_p(stream), _RELAXED)


def begin_capture(stream: int) -> None:
    check(*_alone(_beginning(stream)))


def end_capture(stream: int, begins_anew: bool = False) -> int:
    """Gives the graph, which the caller has to destroy. Ending a spoilt capture fails, but does end it."""
    graph = c_void_p()
    ending = functools.partial(library().cuStreamEndCapture, c_void_p(stream), byref(graph))
    for status in _alone(ending, *[_beginning(stream)] * begins_anew):
        check(status)
    return graph.value or 0


def capture_state(stream: int) -> tuple[int, c_void_p, c_size_t]:
    """The graph that is being built, and the nodes that the next one will follow, with their number."""
    status, graph, latest, count = c_int(), c_void_p(), c_void_p(), c_size_t()
    check(
        library().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(status), None, *map(byref, (graph, latest, count)))
    )
    if status.value != _CAPTURING or graph.value is None:
        raise RuntimeError("the capture has been spoilt by a call that cannot be captured")
    return graph.value, latest, count


def append_child(stream: int, child: int) -> None:
    """Make a copy of the graph `child` the next work of a stream that is being captured."""
    (graph, latest, count), node = capture_state(stream), c_void_p()
    check(library().cuGraphAddChildGraphNode(byref(node), c_void_p(graph), latest, count, c_void_p(child)))
    check(library().cuStreamUpdateCaptureDependencies(c_void_p(stream), byref(node), c_size_t(1), _SET_DEPENDENCIES))


def copy_of(graph: int) -> int:
    """The caller has to destroy it."""
    copy = c_void_p()
    check(library().cuGraphClone(byref(copy), c_void_p(graph)))
    return copy.value or 0


def nodes_of(graph: int) -> list[c_void_p]:
    count = c_size_t()
    check(library().cuGraphGetNodes(c_void_p(graph), None, byref(count)))
    if not count.value:
        return []
    nodes = (c_void_p * count.value)()
    check(library().cuGraphGetNodes(c_void_p(graph), nodes, byref(count)))
    return list(map(c_void_p, nodes))


def kind_of(node: c_void_p) -> int:
    kind = c_int()
    check(library().cuGraphNodeGetType(node, byref(kind)))
    return kind.value


def addresses_in(graph: int) -> list[int] | None:
    """Sorted numbers that include every address through which a graph reaches memory, or None if that is unsure."""
    driver, found = library(), []
    for node in nodes_of(graph):
        kind, cells = kind_of(node), (ctypes.c_uint64 * 32)()
        if kind == KERNEL_NODE:
            if (arguments := _arguments(node)) is None:
                return None
            found += arguments
        elif kind == FILL_NODE and not driver.cuGraphMemsetNodeGetParams(node, cells):
            found += cells
        elif kind == _COPY_NODE and not driver.cuGraphMemcpyNodeGetParams(node, cells):
            if {cells[_SOURCE_KIND] & 0xFF, cells[_TARGET_KIND] & 0xFF} != {_DEVICE_MEMORY}:
                return None  # It may be a table of addresses.
            found += cells
        else:
            return None
    return sorted(found)


def _arguments(node: c_void_p) -> list[int] | None:
    driver, cells, name = library(), (ctypes.c_uint64 * 16)(), c_char_p()
    if not hasattr(driver, "cuFuncGetParamInfo") or driver.cuGraphKernelNodeGetParams_v2(node, cells):  # CUDA 12.4.
        return None
    function, offset, size = c_void_p(cells[_FUNCTION]), c_size_t(), c_size_t()
    if not cells[_ARGUMENTS] or driver.cuFuncGetName(byref(name), function):
        return None
    if not (name.value or b"").startswith(_PLAIN_KERNELS):
        return None
    found: list[int] = []
    number = 0
    while not driver.cuFuncGetParamInfo(function, c_size_t(number), byref(offset), byref(size)):
        argument = ctypes.c_uint64.from_address(cells[_ARGUMENTS] + 8 * number).value
        found += (ctypes.c_uint64 * (size.value // 8)).from_address(argument)
        number += 1
    if not (name.value or b"").startswith(_PLAIN_KERNELS[0]):  # CUB may be given a range by its end.
        found += [address - 1 for address in found]
    return found if number else None
