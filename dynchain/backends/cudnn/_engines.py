"""cuDNN's backend API, for graphs of one operation. It offers many more kernels than the classic calls do."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from dynchain.backends.cudnn._library import CuDNNError, calls

# Without the prefix CUDNN_, and checked against the headers.
CONSTANTS = {
    "BACKEND_CONVOLUTION_DESCRIPTOR": 1,
    "BACKEND_ENGINE_DESCRIPTOR": 2,
    "BACKEND_ENGINECFG_DESCRIPTOR": 3,
    "BACKEND_ENGINEHEUR_DESCRIPTOR": 4,
    "BACKEND_EXECUTION_PLAN_DESCRIPTOR": 5,
    "BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR": 10,
    "BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR": 11,
    "BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR": 12,
    "BACKEND_OPERATIONGRAPH_DESCRIPTOR": 15,
    "BACKEND_VARIANT_PACK_DESCRIPTOR": 16,
    "BACKEND_TENSOR_DESCRIPTOR": 17,
    "TYPE_HANDLE": 0,
    "TYPE_DATA_TYPE": 1,
    "TYPE_INT64": 3,
    "TYPE_FLOAT": 4,
    "TYPE_DOUBLE": 5,
    "TYPE_VOID_PTR": 6,
    "TYPE_CONVOLUTION_MODE": 7,
    "TYPE_HEUR_MODE": 8,
    "TYPE_NUMERICAL_NOTE": 11,
    "TYPE_BACKEND_DESCRIPTOR": 15,
    "TYPE_BEHAVIOR_NOTE": 19,
    "HEUR_MODE_A": 3,
    "NUMERICAL_NOTE_TENSOR_CORE": 0,
    "NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": 1,
    "NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION": 2,
    "NUMERICAL_NOTE_FFT": 3,
    "NUMERICAL_NOTE_WINOGRAD": 5,
    "BEHAVIOR_NOTE_RUNTIME_COMPILATION": 0,
}
# Each group's attributes are numbered in a row.
for _prefix, _first, _names in (
    ("CONVOLUTION", 100, "COMP_TYPE CONV_MODE DILATIONS FILTER_STRIDES POST_PADDINGS PRE_PADDINGS SPATIAL_DIMS"),
    ("ENGINEHEUR", 200, "MODE OPERATION_GRAPH RESULTS"),
    ("ENGINECFG", 300, "ENGINE"),
    ("EXECUTION_PLAN", 400, "HANDLE ENGINE_CONFIG WORKSPACE_SIZE"),
    ("OPERATION_CONVOLUTION_FORWARD", 700, "ALPHA BETA CONV_DESC W X Y"),
    ("OPERATION_CONVOLUTION_BWD_DATA", 706, "ALPHA BETA CONV_DESC W DX DY"),
    ("OPERATION_CONVOLUTION_BWD_FILTER", 712, "ALPHA BETA CONV_DESC DW X DY"),
    ("OPERATIONGRAPH", 800, "HANDLE OPS"),
    ("TENSOR", 900, "BYTE_ALIGNMENT DATA_TYPE DIMENSIONS STRIDES VECTOR_COUNT VECTORIZED_DIMENSION UNIQUE_ID"),
    ("VARIANT_PACK", 1000, "UNIQUE_IDS DATA_POINTERS INTERMEDIATES WORKSPACE"),
    ("ENGINE", 1303, "NUMERICAL_NOTE LAYOUT_INFO BEHAVIOR_NOTE"),
):
    CONSTANTS |= {f"ATTR_{_prefix}_{name}": number for number, name in enumerate(_names.split(), _first)}

_C_TYPES: dict[str, Any] = {
    "INT64": ctypes.c_int64,
    "FLOAT": ctypes.c_float,
    "DOUBLE": ctypes.c_double,
    **dict.fromkeys(("HANDLE", "VOID_PTR", "BACKEND_DESCRIPTOR"), ctypes.c_size_t),
}
"""The other types are enums."""
_MAX_ENGINES, _MAX_NOTES = 64, 32

Attribute = tuple[str, Any]
"""A type's name, and one value or a sequence of them."""


class Node(int):
    """The address of a backend descriptor, which is destroyed with this object."""

    _destroy: Any
    _attributes: dict[str, Attribute]

    def __new__(cls, kind: str) -> Node:
        address = ctypes.c_size_t()
        calls.BackendCreateDescriptor(CONSTANTS[f"BACKEND_{kind}_DESCRIPTOR"], ctypes.byref(address))
        self = super().__new__(cls, address.value)
        self._destroy = calls.BackendDestroyDescriptor
        return self

    def __del__(self) -> None:
        self._destroy(self)

    def get(self, attribute: str, kind: str, room: Sequence[int]) -> list[Any]:
        """An attribute's values, written over `room`."""
        values, count = _array(kind, room), ctypes.c_int64()
        name, code = CONSTANTS[f"ATTR_{attribute}"], CONSTANTS[f"TYPE_{kind}"]
        calls.BackendGetAttribute(self, name, code, len(room), ctypes.byref(count), values)
        return values[: count.value]


def _array(kind: str, values: Sequence[Any]) -> Any:
    return (_C_TYPES.get(kind, ctypes.c_int) * len(values))(*values)


def described(kind: str, prefix: str | None = None, **attributes: Attribute) -> Node:
    """A finalized descriptor. Its attributes' names start with `prefix`, by default its kind."""
    node = Node(kind)
    node._attributes = attributes  # Keeps the descriptors among them alive.
    for name, (value_kind, value) in attributes.items():
        values = _array(value_kind, value if isinstance(value, (tuple, list)) else [value])
        attribute, code = CONSTANTS[f"ATTR_{prefix or kind}_{name}"], CONSTANTS[f"TYPE_{value_kind}"]
        calls.BackendSetAttribute(node, attribute, code, len(values), values)
    calls.BackendFinalize(node)
    return node


def ranked_engines(graph: Node) -> list[Node]:
    """The configurations that cuDNN's heuristic offers for an operation graph, the most promising first."""
    heuristic = described(
        "ENGINEHEUR", OPERATION_GRAPH=("BACKEND_DESCRIPTOR", graph), MODE=("HEUR_MODE", CONSTANTS["HEUR_MODE_A"])
    )
    count = ctypes.c_int64()
    attribute = CONSTANTS["ATTR_ENGINEHEUR_RESULTS"], CONSTANTS["TYPE_BACKEND_DESCRIPTOR"]
    calls.BackendGetAttribute(heuristic, *attribute, 0, ctypes.byref(count), None)
    engines = [Node("ENGINECFG") for _ in range(min(count.value, _MAX_ENGINES))]
    for engine in engines:
        engine._attributes = {"": ("", heuristic)}
    return engines[: len(heuristic.get("ENGINEHEUR_RESULTS", "BACKEND_DESCRIPTOR", engines))] if engines else []


def is_free_of(configuration: Node, numerical_notes: Sequence[str]) -> bool:
    """Whether the engine has none of these notes, and is already compiled, as building one can take seconds."""
    engine = Node("ENGINE")
    configuration.get("ENGINECFG_ENGINE", "BACKEND_DESCRIPTOR", [engine])
    notes = engine.get("ENGINE_NUMERICAL_NOTE", "NUMERICAL_NOTE", [0] * _MAX_NOTES)
    if any(CONSTANTS[f"NUMERICAL_NOTE_{name}"] in notes for name in numerical_notes):
        return False
    behaviour = engine.get("ENGINE_BEHAVIOR_NOTE", "BEHAVIOR_NOTE", [0] * _MAX_NOTES)
    return CONSTANTS["BEHAVIOR_NOTE_RUNTIME_COMPILATION"] not in behaviour


@functools.lru_cache(4096)
def _execution(plan: Node, workspace: int, *tensors: int) -> tuple[Node, Node]:
    """The plan and its variant pack. A training loop gets the same few addresses from the pool again and again.

    cuDNN ties a pack to the operation that it first serves: after a float64 one, a half-precision result comes out
    multiplied by 0. So plans share none.
    """
    return plan, described(
        "VARIANT_PACK",
        UNIQUE_IDS=("INT64", list(range(1, len(tensors) + 1))),
        DATA_POINTERS=("VOID_PTR", tensors),
        WORKSPACE=("VOID_PTR", workspace),
    )


class Engine:
    """An execution plan, for tensors whose ids count from 1."""

    def __init__(self, handle: int, configuration: Node) -> None:
        self._plan = described(
            "EXECUTION_PLAN", HANDLE=("HANDLE", handle), ENGINE_CONFIG=("BACKEND_DESCRIPTOR", configuration)
        )
        (self.workspace_size,) = self._plan.get("EXECUTION_PLAN_WORKSPACE_SIZE", "INT64", [0])
        self.arguments = functools.partial(_execution, self._plan)
        """From the workspace's and the tensors' addresses, those of `cudnnBackendExecute` after the handle."""

    @classmethod
    def built(cls, handle: int, configuration: Node) -> Engine | None:
        """None if cuDNN, on a closer look, does not support what its heuristic offered."""
        try:
            return cls(handle, configuration)
        except CuDNNError:
            return None
