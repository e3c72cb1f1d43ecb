"""The graph that a part's Python built while it was recorded. It serves for every call, whose values are moved in."""

import contextlib
import copy
import operator
import types
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.backends.ir.views import EVERYWHERE, Span
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.homes import Moves
from dynchain.compiler.inputs import span
from dynchain.compiler.parts.node_state import NodeState, held_by
from dynchain.core.function_node import FunctionNode
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.core.variable import Variable
from dynchain.core.variable_node import VariableNode
from dynchain.utils._dtypes import Array

SHARED = (type, types.ModuleType, weakref.ref, VariableNode, Link, Parameter)
"""What these hold is no call's own."""


def _with_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """With each GPU array changed, in tuples too."""
    if type(value) is not tuple:
        return change(value) if is_array(value) and on_gpu(value) else value
    items = tuple([_with_arrays(item, change) for item in value])
    return value if all(map(operator.is_, items, value)) else items


def behind(
    starts: Iterable[VariableNode], stops: Collection[VariableNode] = (), cut: Collection[FunctionNode] = ()
) -> tuple[dict[FunctionNode, None], dict[VariableNode, None]]:
    """The functions through which gradients flow from `starts`, and the leaves and `stops` at which they arrive."""
    functions: dict[FunctionNode, None] = {}
    ends: dict[VariableNode, None] = {}
    pending: list[Any] = [node._creator_node for node in starts]
    while pending:
        if (function := pending.pop()) not in functions and function not in cut:
            functions[function] = None
            for node in [function.inputs[i] for i in function._wanted]:
                if node._creator_node is None or node in stops:
                    ends[node] = None
                else:
                    pending.append(node._creator_node)
    return functions, ends


@contextlib.contextmanager
def as_leaves(nodes: Sequence[VariableNode]) -> Iterator[None]:
    creators = [node._creator_node for node in nodes]
    for node in nodes:
        node._creator_node = None
    try:
        yield
    finally:
        for node, creator in zip(nodes, creators):
            node._creator_node = creator


class Template:
    """`outputs` have a graph that ends at some `stand_ins`, and at `weights`: Variables from before the step.

    `known` is for `NodeState`.
    """

    def __init__(
        self, outputs: list[Variable], stand_ins: Sequence[Any], others: Sequence[Variable], *known: Container[int]
    ) -> None:
        self.outputs = outputs
        for x in stand_ins:
            if type(x) is Variable and x._node is not None:
                x._node._creator_node = None
        self.functions, ends = behind([y.node for y in outputs])
        leaves = {id(x): x for node in ends if (x := node._variable()) is not None}
        if any(id(x) in leaves for x in others):
            raise NotReplayable("it returns or stores a leaf that it made, which backward would give a gradient")
        numbers = {id(x): i for i, x in reversed(list(enumerate(stand_ins))) if id(x) in leaves}
        self.input_numbers = sorted(numbers.values())
        self.inputs = [stand_ins[i] for i in self.input_numbers]
        self.weights = [x for x in leaves.values() if id(x) not in numbers]
        self.users = NodeState(self.functions, *known)

    def _attributes(self) -> Iterator[tuple[dict[str, Any], str]]:
        owners = {id(x): x for x in (*self.functions, *self.users.nodes)}.values()
        return ((vars(owner), name) for owner in owners for name in vars(owner))

    def move(self, moves: Moves) -> None:
        """Have the nodes retain the new homes of arrays from before the step."""
        for attributes, name in self._attributes():
            attributes[name] = _with_arrays(attributes[name], moves.array)
        for node in {node for function in self.functions for node in function.inputs}:
            if node.data is not None and node._variable() is None:
                node.data = moves.array(node.data)

    def pinned_spans(self) -> list[Span]:
        """Of the arrays that the nodes hold where `move` does not look."""
        if any(each.label == "forget" for each in self.functions):  # Its backward reads the weights anew.
            return [EVERYWHERE]
        return self.spans_within([_with_arrays(held[name], lambda x: None) for held, name in self._attributes()])

    def spans_within(self, values: Iterable[Any]) -> list[Span]:
        """Of the GPU arrays that these attributes of its nodes hold, however deeply."""
        pending = list(values)
        seen, spans = {id(x): x for x in (*self.functions, *self.users.nodes, *self.weights)}, []
        while pending:
            if id(value := pending.pop()) not in seen and not isinstance(value, SHARED):
                seen[id(value)] = value
                if is_array(value):
                    spans += [span(value)] if on_gpu(value) else []
                elif type(value).__name__ == "MemoryPointer":  # CuPy's, where only kernels see the numbers.
                    spans.append((value.ptr, value.ptr + 1))
                else:
                    pending += held_by(value)
        return spans

    @contextlib.contextmanager
    def used(self, stops: Sequence[VariableNode] = ()) -> Iterator[None]:
        """Backward may run inside this block, and leaves no mark. It ends at `stops`."""
        states = [(vars(each), dict(vars(each))) for each in self.functions]
        # A backward may use up a list that forward has filled.
        for attributes in [vars(each) for each in self.functions if each._is_built_in]:
            attributes.update({name: copy.copy(x) for name, x in attributes.items() if type(x) in (list, dict, set)})
        try:
            with as_leaves(stops), self.users.kept():
                yield
        finally:
            for attributes, before in states:
                attributes.clear()
                attributes.update(before)
