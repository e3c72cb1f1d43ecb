"""The results of a compiled step that has run backward itself. Their graph is gone, but can still be unchained."""

import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from dynchain.backends.ir.views import Span
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.variable import Variable, wrap
from dynchain.core.variable_node import VariableNode, output_node


class _Gone(FunctionNode):
    """Stands where an eager call's result would have its graph, so that backward fails and is not silently empty."""

    _wanted, inputs, _hides_a_graph = (0,), (wrap(None).node,), True
    earlier: Sequence[VariableNode] = ()
    """The other results that lay behind it."""

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        raise RuntimeError("The results of a compiled step that runs backward itself have no graph; use their arrays")

    def _unchain_behind(self, output: VariableNode) -> Sequence[VariableNode]:
        self.unchain()
        return self.earlier


def _nearest(start: FunctionNode, sought: Container[FunctionNode]) -> Iterator[FunctionNode]:
    pending, seen = [start], {None, start}
    while pending:
        for function in [node._creator_node for node in pending.pop().inputs or ()]:
            if function not in seen:
                seen.add(function)
                if function in sought:
                    yield function
                else:
                    pending.append(function)


class Severed:
    """What a replay's results get in place of the graph that these have, by their numbers among the results."""

    def __init__(self, results: Mapping[int, Variable]) -> None:
        made: dict[Any, list[int]] = {}
        for i, y in results.items():
            if (creator := y.node._creator_node) is not None:
                made.setdefault(creator, []).append(i)
        self._creators = [
            (numbers, [i for each in _nearest(creator, made) for i in made[each]]) for creator, numbers in made.items()
        ]
        """For each, the numbers of its results, and of the nearest ones behind it."""

    def finish(self) -> None:
        pass

    def objection(self) -> None:
        pass

    def pinned_spans(self) -> list[Span]:
        return []

    def move(self, moves: Any) -> None:
        pass

    def connect(self, variables: Sequence[Any], *call: Any) -> None:
        unlinked = []
        for numbers, earlier in self._creators:
            gone = _Gone()
            gone.outputs = ()
            for i in numbers:
                y = variables[i]
                y._node = node = output_node(y, gone, 1)
                gone.outputs += (weakref.ref(node),)
                if y._name is not None:
                    node.name = y._name
            if earlier:
                unlinked.append((gone, earlier))
        for gone, earlier in unlinked:
            gone.earlier = [variables[i]._node for i in earlier]
