"""Writing a graph as an ONNX file."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from dynchain._version import __version__
from dynchain.onnx._batch import nodes_behind
from dynchain.onnx._graph import Node, Tensor
from dynchain.onnx._steps import ExportError
from dynchain.utils._files import replacing

OPSET, _IR_VERSION = 18, 8
_LARGEST_INLINE = 1 << 30
"""Weights of more bytes go to a second file, since Protocol Buffers hold under 2 GiB."""
_LARGEST_SHARED = 1 << 24


class Port(NamedTuple):
    """An input or an output. A length that is not fixed is a string."""

    name: str
    dtype: numpy.dtype
    shape: Sequence[int | str]


def _meaning(node: Node, inputs: list[str]) -> Any:
    """Equal for nodes that compute the same."""
    if node.kind != "constant":
        return node.kind, node.name, tuple(inputs), repr(node.attributes), node.outputs
    array = node.array
    return node.name or (array.dtype, array.shape, array.tobytes() if array.nbytes <= _LARGEST_SHARED else id(array))


def _add_nodes(onnx: Any, graph: Any, outputs: dict[str, Tensor], taken: set[str]) -> None:
    names: dict[Node, list[str]] = {}
    written: dict[Any, list[str]] = {}
    for node in nodes_behind(list(outputs.values())):
        inputs = ["" if x is None else names[x.node][x.output] for x in node.inputs]
        if (meaning := _meaning(node, inputs)) not in written:
            name = node.name or f"{node.label}.{node.kind}.{len(written)}"
            name += ".stored" * (node.kind == "constant" and name in taken)
            written[meaning] = [name, *[f"{name}.{i}" for i in range(1, node.outputs)]]
            if node.kind == "constant":
                graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(node.array, name))
            elif node.kind != "input":
                attributes = {
                    key: onnx.helper.np_dtype_to_tensor_dtype(value) if isinstance(value, numpy.dtype) else value
                    for key, value in node.attributes.items()
                }
                graph.node.append(onnx.helper.make_node(node.kind, inputs, written[meaning], name, **attributes))
        names[node] = written[meaning]
    for name, y in outputs.items():
        graph.node.append(onnx.helper.make_node("Identity", [names[y.node][y.output]], [name]))


def write(onnx: Any, filename: Any, title: str, inputs: list[Port], ports: list[Port], outputs: list[Tensor]) -> None:
    """`ports` describe `outputs`. The file appears only if ONNX's checker accepts it."""
    helper = onnx.helper
    described = [
        [helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for x in side]
        for side in (inputs, ports)
    ]
    model = helper.make_model(
        helper.make_graph([], title, *described),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="dynchain",
        producer_version=__version__,
    )
    _add_nodes(onnx, model.graph, {y.name: x for y, x in zip(ports, outputs)}, {x.name for x in inputs + ports})
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_INLINE
    with replacing(filename) as path:
        if is_large:
            for tensor in model.graph.initializer:
                if len(tensor.raw_data) >= 1024:  # Shape inference reads the small ones.
                    onnx.external_data_helper.set_external_data(tensor, f"{os.path.basename(path)}.data")
        onnx.save_model(model, path, "protobuf")
        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ExportError("the model", f"ONNX's checker refuses it: {error}") from None
