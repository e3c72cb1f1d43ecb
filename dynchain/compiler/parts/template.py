"""The graph that a part's Python built while it was recorded. It serves for every call, whose values are moved in."""

import contextlib
import copy
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.parts.node_state import NodeState
from dynchain.core.function_node import FunctionNode
from dynchain.core.variable import Variable
from dynchain.core.variable_node import VariableNode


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

    @contextlib.contextmanager
    def used(self, stops: Iterable[VariableNode] = (), cut: Iterable[FunctionNode] = ()) -> Iterator[None]:
        """Backward may run inside this block, and leaves no mark. It ends at `stops`, and before what is `cut`."""
        loose = [*stops, *[node for each in cut for output in each.outputs if (node := output()) is not None]]
        creators = [(node, node._creator_node) for node in loose]
        states = [(vars(each), dict(vars(each))) for each in self.functions]
        # A backward may use up a list that forward has filled.
        for attributes in [vars(each) for each in self.functions if each._is_built_in]:
            attributes.update({name: copy.copy(x) for name, x in attributes.items() if type(x) in (list, dict, set)})
        for node in loose:
            node._creator_node = None
        try:
            with self.users.kept():
                yield
        finally:
            for node, creator in creators:
                node._creator_node = creator
            for attributes, before in states:
                attributes.clear()
                attributes.update(before)
