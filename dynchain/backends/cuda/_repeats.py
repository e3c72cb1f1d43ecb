"""Replays a piece of eager GPU work once it recurs on the very same memory.

A training loop tends to get the same addresses from the pool at each step. Launching a graph costs the host a fraction
of what the few calls of a linear or convolution layer do, or the hundreds of a recurrent one.
"""

import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynchain.backends.cuda import _tuning, _workspace
from dynchain.backends.cuda._kernel import ceil_power_of_two
from dynchain.backends.cuda._runtime import runtime
from dynchain.configuration import config
from dynchain.utils._dtypes import Array

_MAX_GRAPHS, _MAX_SIGHTED, _MAX_TEMPORARY_BYTES = 1024, 8192, 16 << 20
_BUFFER_ID, _KERNEL_NODE = 7, 0  # CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_GRAPH_NODE_TYPE_KERNEL
_description = operator.attrgetter("shape", "strides", "dtype")


class _Replay(NamedTuple):
    launch: _tuning.Launch
    buffers: list[int] | None
    """None for a graph of kernels alone, which know nothing but addresses."""
    kept: Any


class _Unaffordable(Exception):
    """Ends a capture. It is no MemoryError, which a convolution would answer by taking a slower algorithm for good."""


class _Seen(threading.local):
    def __init__(self) -> None:
        self.graphs: dict[tuple, _Replay | None] = {}
        self.sightings: dict[tuple, int] = {}
        self.patience = 8  # A capture costs about what so many replays save.
        self.blocks: dict[tuple[int, int], Any] = {}
        """Memory for temporaries, by device and their order in a graph. Graphs run one by one, so they share it."""
        self.answer = ctypes.c_uint64()


_seen = _Seen()


def run(key: tuple, addresses: Sequence[int], work: Callable[..., Any], *arguments: Any) -> None:
    """`work(*arguments)`, which queues GPU work on the memory at `addresses`. `key` tells all that it depends on."""
    # Graphs share the thread's workspace, which is only sound on the default stream. A compiled step has its own.
    if not (runtime.stream().ptr or _tuning.scope.in_compiled_step):
        graphs, key = _seen.graphs, (runtime.device_id(), key)
        replay: Any = graphs.get(key, False)
        if replay is False and _has_recurred(key):
            replay = graphs[key] = _capture(lambda: work(*arguments), addresses)
        if replay:
            if replay.buffers is None or replay.buffers == _buffers(addresses):
                replay.launch()
                return
            del graphs[key]
    work(*arguments)


def on_arrays(work: Callable[..., Any], options: tuple, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    """`run` for `work(*options, *inputs, *outputs)`. Any array may be None.

    The work, and the outputs' layouts, depend only on `options`, the inputs' descriptions and the libraries' settings.
    """
    pointer, described = runtime.pointer, [x is not None and _description(x) for x in inputs]
    addresses = [0 if x is None else pointer(x) for x in inputs + outputs]
    key = work, options, config.allow_tf32, config.autotune, config.cudnn_deterministic, *described, *addresses
    run(key, addresses, work, *options, *inputs, *outputs)


def _has_recurred(key: tuple) -> bool:
    seen = _seen
    if len(seen.sightings) >= _MAX_SIGHTED:
        seen.sightings.clear()
    if (count := seen.sightings.pop(key, 0) + 1) < seen.patience:
        seen.sightings[key] = count
        return False
    if len(seen.graphs) >= _MAX_GRAPHS:  # Addresses recur for a while and then move on, so capturing seldom pays.
        seen.graphs.clear()
        seen.patience *= 4
    return True


@functools.cache
def _driver() -> Any:
    driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuPointerGetAttribute.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64
    driver.cuGraphGetNodes.argtypes = (ctypes.c_void_p,) * 3
    driver.cuGraphNodeGetType.argtypes = (ctypes.c_void_p,) * 2
    return driver


def _has_only_kernels(graph: Any) -> bool:
    driver, count, kind = _driver(), ctypes.c_size_t(), ctypes.c_int()
    if driver.cuGraphGetNodes(graph.graph, None, ctypes.byref(count)):
        return False
    nodes = (ctypes.c_void_p * count.value)()
    return not driver.cuGraphGetNodes(graph.graph, nodes, ctypes.byref(count)) and all(
        not driver.cuGraphNodeGetType(node, ctypes.byref(kind)) and kind.value == _KERNEL_NODE for node in nodes
    )


def _buffers(addresses: Sequence[int]) -> list[int]:
    """The driver's number for each address's allocation, or 0.

    A graph's copies and fills are bound to allocations, and one that was freed can come back at the same address.
    """
    query, answer = _driver().cuPointerGetAttribute, _seen.answer
    target = ctypes.addressof(answer)
    return [0 if query(target, _BUFFER_ID, address) else answer.value for address in addresses if address]


def _capture(work: Callable[[], Any], addresses: Sequence[int]) -> _Replay | None:
    cuda, temporaries, blocks = runtime.xp.cuda, list[Any](), _seen.blocks

    def keeping(size: int) -> Any:
        place, size = (runtime.device_id(), len(temporaries)), ceil_power_of_two(size)
        if place not in blocks or blocks[place].mem.size < size:
            others = [block.mem.size for other, block in blocks.items() if other != place and other[0] == place[0]]
            if size + sum(others) > _MAX_TEMPORARY_BYTES:
                raise _Unaffordable
            try:
                blocks[place] = runtime.xp.get_default_memory_pool().malloc(size)
            except MemoryError:
                raise _Unaffordable from None
        temporaries.append(blocks[place])
        return blocks[place]

    try:
        if 0 in (buffers := _buffers(addresses)):
            return None
        with _workspace.shared_with_a_graph() as workspace, cuda.using_allocator(keeping):
            graph = _tuning.captured(work)
        return _Replay(graph.launch, None if _has_only_kernels(graph) else buffers, (workspace, temporaries))
    except (_Unaffordable, OSError, RuntimeError):
        return None
