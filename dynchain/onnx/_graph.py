"""An ONNX graph for one batch size, as converters build it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy

from dynchain.onnx._steps import Value


@dataclasses.dataclass(eq=False)
class Node:
    """An ONNX operator; or a 'constant' with its `array`; or an 'input'. `label` is the operation that it is for."""

    kind: str
    label: str
    inputs: list[Tensor | None] = dataclasses.field(default_factory=list)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    outputs: int = 1
    array: Any = None
    name: str | None = None


class Tensor(NamedTuple):
    node: Node
    output: int = 0


class Graph:
    """`g.Add(a, b)` applies the ONNX operator of that name, with keywords as its attributes.

    An operand is a `Tensor`, a traced `Value`, a NumPy array, a list of integers, or None to leave it out.
    """

    def __init__(self) -> None:
        self.tensors: dict[Value, Tensor] = {}
        self.label = "the model"

    def tensor(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if not isinstance(x, Value):
            array = numpy.asarray(x, None if hasattr(x, "dtype") else numpy.int64)
            return Tensor(Node("constant", self.label, array=array))
        if x not in self.tensors:
            kind = "input" if x.array is None else "constant"
            self.tensors[x] = Tensor(Node(kind, self.label, array=x.array, name=x.name))
        return self.tensors[x]

    def _apply(self, kind: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        node = Node(kind, self.label, [None if x is None else self.tensor(x) for x in operands], attributes, outputs)
        return Tensor(node) if outputs == 1 else [Tensor(node, i) for i in range(outputs)]

    def __getattr__(self, kind: str) -> Any:
        return functools.partial(self._apply, kind)

    def cast(self, x: Any, dtype: Any, source: Any = None) -> Any:
        """`x`, which is a `Value` or has the dtype `source`, in `dtype`."""
        return x if (x.dtype if source is None else source) == dtype else self.Cast(x, to=numpy.dtype(dtype))

    def reshape(self, x: Any, shape: Any) -> Tensor:
        return self.Reshape(x, list(shape), allowzero=1)
