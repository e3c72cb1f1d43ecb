"""A copy of a part's recorded graph for one call. It is the graph that an eager call would have made."""

import copy
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.inputs import Ranges, span
from dynchain.compiler.parts.template import SHARED, Template
from dynchain.core.function_node import FunctionNode
from dynchain.core.variable import wrap
from dynchain.core.variable_node import VariableNode, raised_ranks
from dynchain.utils._dtypes import Array

Relocate = Callable[[Array], Any]


def _may_be_copied(value: Any) -> bool:
    """Not what frees a library's handle when it goes."""
    kind = type(value)
    return kind.__module__.startswith("dynchain.") and hasattr(value, "__dict__") and not hasattr(kind, "__del__")


def _relocated(value: Any, relocate: Relocate, done: dict[int, Any]) -> Any:
    """`value` with other GPU arrays. What holds none is not copied. `done` keeps shared objects shared."""
    if id(value) in done or isinstance(value, SHARED):
        return done.get(id(value), value)
    done[id(value)] = twin = value
    if is_array(value):
        twin = relocate(value) if on_gpu(value) else value
    elif isinstance(value, tuple | list):
        if any(map(operator.is_not, value, items := [_relocated(x, relocate, done) for x in value])):
            twin = getattr(value, "_make", type(value))(items)
    elif _may_be_copied(value):
        attributes = {name: _relocated(x, relocate, done) for name, x in vars(value).items()}
        if any(map(operator.is_not, vars(value).values(), attributes.values())):
            vars(twin := copy.copy(value)).update(attributes)
    done[id(value)] = twin
    return twin


def _attributes(function: FunctionNode, relocate: Relocate, done: dict[int, Any]) -> dict[str, Any]:
    """A backward may use up a list that forward has filled, so each twin has its own."""
    values = {name: _relocated(x, relocate, done) for name, x in vars(function).items()}
    return {name: copy.copy(x) if type(x) in (list, dict, set) else x for name, x in values.items()}


def require_possible(template: Template, memory: Ranges) -> None:
    """`memory` is the recording's, which the next call writes over."""
    for function in template.functions:
        moved = _attributes(function, lambda array: None if memory.meet(*span(array)) else array, {})
        left = template.spans_within(moved.values())
        if not function._is_built_in or function.label == "forget" or any(itertools.starmap(memory.meet, left)):
            raise NotReplayable(f"under cudnn_deterministic, {function.label} cannot be differentiated in a part")


def put_in_place(
    call: Any, functions: Sequence[FunctionNode], nodes: dict[VariableNode, Any], relocate: Relocate
) -> None:
    """Replace the node `call` with twins of the recorded `functions`, which are in the order in which they were made.

    `nodes` has the call's own for some recorded ones, and `relocate` gives the call's own for a recorded array.
    """

    def twin_of(node: VariableNode) -> VariableNode:
        if node not in nodes and node._creator_node is not None:
            nodes[node] = twin = wrap(None, node._requires_grad).node
            twin._last_seen, twin.name = (node.shape, node.dtype), node.name
            made.add(twin)
        own = nodes.get(node, node)
        if own is not node and node.data is not None:
            own.data = _relocated(node.data, relocate, done)
        return own

    made: set[VariableNode] = set()
    done: dict[int, Any] = {}
    for serial, function in enumerate(functions, call._serial):
        twin = copy.copy(function)
        vars(twin).update(_attributes(function, relocate, done))
        twin.inputs = tuple(map(twin_of, function.inputs))
        twin.rank = max([call._base, *[node._rank for node in twin.inputs]])
        twin._serial, twin._recorded_at = serial, call._recorded_at
        outputs = [None if (node := output()) is None else twin_of(node) for output in function.outputs]
        twin.outputs = tuple([dead if node is None else weakref.ref(node) for node, dead in zip(outputs, twin.outputs)])
        for node in filter(None, outputs):
            if node._creator_node is call and node._rank <= twin.rank:
                raised_ranks.add(node)
            if node._creator_node is call or node in made:
                node._creator_node, node._rank = twin, twin.rank + 1
