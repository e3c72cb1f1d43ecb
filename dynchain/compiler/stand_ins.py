"""The arguments and the carried state that a step is given while it is recorded."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.trace import Watch
from dynchain.compiler.trees import array_of, containers_in, flatten, has_creator, rebuilt, repeats_in, tensors_in
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.variable import Variable, wrap
from dynchain.utils._dtypes import Array


class _Earlier(FunctionNode):
    """Stands for the graph that lies behind an input."""

    _wanted = (0,)

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        self._watch.end(NotReplayable("it runs backward through a graph from before the step"))


def items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def holds(container: Any, items: list[Any]) -> bool:
    return len(now := items_of(container)) == len(items) and all(map(operator.is_, now, items))


class StandIns:
    """`descriptions` have the Tensors of `leaves`, for which `arrays` are to stand."""

    def __init__(
        self, descriptions: list[Any], leaves: list[Any], arrays: Sequence[Array], uses_gradients: bool
    ) -> None:
        self._descriptions, self._arrays, self.repeats = descriptions, arrays, repeats_in(leaves)
        self._tensors = [tensor for description in descriptions for tensor in tensors_in(description)]
        for tensor in self._tensors:
            if tensor.device not in (None, runtime.device_id()):
                raise NotReplayable(
                    f"an argument is on GPU {tensor.device}, and {runtime.device_id()} is the current one"
                )
            if uses_gradients and tensor.flags and tensor.flags.has_gradient:
                raise NotReplayable("an argument or a stored Variable already has a gradient")

    def build(self, holes: list[Any], watch: Watch) -> list[Any]:
        self.leaves: list[Any] = []
        self._creators: dict[int, FunctionNode] = {}
        for i, (tensor, leaf) in enumerate(zip(self._tensors, self._arrays)):
            if self.repeats and self.repeats[i] < i:  # One object stays one.
                leaf = self.leaves[self.repeats[i]]
            elif tensor.flags is not None:
                leaf = Variable(leaf, name=tensor.flags.name, requires_grad=tensor.flags.requires_grad)
                if tensor.flags.has_creator:
                    self._creators[i] = _Earlier(watch)
                    self._creators[i]._connect([wrap(None)], (leaf,), (), (), True)
            self.leaves.append(leaf)
        leaves, filling = iter(self.leaves), iter(holes)
        values = [rebuilt(description, leaves, filling) for description in self._descriptions]
        self.containers = [(each, items_of(each)) for value in values for each in containers_in(value)]
        return values

    def ids(self) -> set[int]:
        """Of all that `build` has made, and the arrays."""
        return set(map(id, [*self.leaves, *self._arrays, *[each for each, _ in self.containers]]))

    def require_unchanged(self, outputs: list[Any]) -> list[tuple[int, Callable[[Variable], None]]]:
        """Gives the numbers of the inputs whose graphs the step has cut, each with the method that did it."""
        leaving = set(map(id, containers_in(outputs)))
        for container, items in self.containers:
            if not holds(container, items):
                raise NotReplayable(
                    "it changes an argument's items, or a stored list's; return or store a new one instead"
                )
            if id(container) in leaving:
                raise NotReplayable("it returns or stores a list or a dict that it was given")
        for i, (leaf, tensor) in enumerate(zip(self.leaves, self._tensors)):
            if (flags := tensor.flags) is not None and (not self.repeats or self.repeats[i] == i):
                after = getattr(flatten(leaf, []), "flags", None)
                if array_of(leaf) is not self._arrays[i] or after is None or after[::3] != flags[::3]:
                    raise NotReplayable("it changes an argument's array or attributes; return the new value instead")
        cut = [(i, node) for i, node in self._creators.items() if not has_creator(self.leaves[i])]
        return [(i, Variable.unchain_backward if node.inputs is None else Variable.unchain) for i, node in cut]
