"""NVIDIA's cuDNN frontend, tied to the libraries that the rest of dynchain uses."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._library import shared_library


@functools.cache
def frontend() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # It opens the CUDA runtime by bare name, which finds no wheel's copy. CuPy links its own in, and loads none.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", load_nvidia_dynamic_lib("cudart").abs_path or "")
    library = shared_library()
    module = importlib.import_module("cudnn")
    # It prefers any cuDNN on LD_LIBRARY_PATH, which would then be given another library's handles.
    module._pybind_module._set_dlhandle_cudnn(library._handle)
    return module


def frontend_handle() -> Any:
    """`get_handle()` as the frontend takes it: bare up to 1.27, and wrapped from 1.28 on."""
    wrapper = vars(frontend()).get("Handle")
    return get_handle() if wrapper is None else wrapper(get_handle(), runtime.device_id(), runtime.stream().ptr)


def executor(graph: Any) -> Callable[[dict[int, int], int], None]:
    """`graph.execute` of a built graph, given the tensors' addresses by uid, and that of the workspace.

    That method describes each tensor in Python, for twice as long as cuDNN then takes. Only Python engines need it.
    """
    index = None if graph.selected_engine else graph._materialize_backend_plan(graph._plan_index).cpp_index
    if index is None:
        return lambda addresses, workspace: graph.execute(addresses, workspace, handle=frontend_handle())
    return lambda addresses, workspace: graph._lowered_graph._execute_plan_at_index(
        addresses, workspace, index, get_handle()
    )
