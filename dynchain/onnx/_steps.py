"""What a trace is made of: values, known by shape and dtype, and the steps that compute them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy

from dynchain.utils._dtypes import Shape

T = TypeVar("T")


class ExportError(RuntimeError):
    """The model does something that an ONNX file cannot hold."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(operation, reason)
        self.operation = operation

    def __str__(self) -> str:
        return "Cannot export {} to ONNX: {}".format(*self.args)


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a constant, or an output of `step`. `array` is there if the value does not depend on the inputs."""

    shape: Shape
    dtype: numpy.dtype
    step: Step | None = None
    array: numpy.ndarray | None = None
    name: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Step:
    """An applied node. `label` is the operation that the user called, of which the node may be a part."""

    def __init__(self, label: str, node: Any, inputs: Sequence[Value], outputs: Iterable[tuple[Shape, Any]]) -> None:
        self.label, self.node, self.inputs = label, node, inputs
        self.outputs = [Value(shape, dtype, self) for shape, dtype in outputs]


def in_order(roots: Sequence[T], sources: Callable[[T], Sequence[T]]) -> list[T]:
    """Everything that `roots` need, each after its sources. Unrolled loops are too deep for recursion."""
    done: dict[T, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            done[item] = None
        elif item not in done:
            pending += [(item, True), *[(source, False) for source in reversed(sources(item))]]
    return list(done)
