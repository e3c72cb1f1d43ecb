"""A Variable's place in the graph."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from dynchain.core.ordering import distrust_serials
from dynchain.core.thread_state import state
from dynchain.utils._dtypes import Array, Shape

if TYPE_CHECKING:
    from dynchain.core.function_node import FunctionNode
    from dynchain.core.variable import Variable

raised_ranks: weakref.WeakSet[VariableNode] = weakref.WeakSet()
"""Nodes whose rank went up when they were given a creator. Functions that had used them by then rank too low."""
_blank = object.__new__


class VariableNode:
    """The graph refers to nodes and not to Variables, so an array that no operation retained is freed with its
    Variable, and no reference cycle forms."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_creator_node",
        "_last_seen",
        "_rank",
        "_requires_grad",
        "_variable",
        "data",
    )
    name: str | None = None
    data: Array
    """The array, if an operation retained it, and otherwise None."""

    def __init__(self, variable: Variable, name: str | None = None, **kwargs: Any) -> None:
        self.data = None
        self._variable = weakref.ref(variable)
        self._creator_node: FunctionNode | None = None
        self._rank = 0
        self._requires_grad = variable._requires_grad
        array = variable._data[0]
        self._last_seen = (None, None) if array is None else (array.shape, array.dtype)
        if name is not None:
            self.name = name

    def _shape_and_dtype(self) -> tuple[Any, Any]:
        variable = self._variable()
        array = None if variable is None else variable._data[0]
        return self._last_seen if array is None else (array.shape, array.dtype)

    @property
    def shape(self) -> Shape:
        return self._shape_and_dtype()[0]

    @property
    def dtype(self) -> Any:
        return self._shape_and_dtype()[1]

    @property
    def label(self) -> str:
        """The shape and dtype as text."""
        return f"{self.shape}, {self.dtype}" if self.shape else str(self.dtype)

    @property
    def rank(self) -> int:
        """The length of the longest path back to a leaf."""
        return self._rank

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @property
    def creator_node(self) -> FunctionNode | None:
        """The node that computed this one; None at a leaf."""
        return self._creator_node

    @creator_node.setter
    def creator_node(self, node: FunctionNode | None) -> None:
        self._creator_node = node
        if node is not None:
            distrust_serials()
            if self._rank <= node.rank:
                raised_ranks.add(self)
            self._rank = node.rank + 1

    @property
    def creator(self) -> Any:
        """`creator_node`, or the `Function` that it wraps."""
        return getattr(self._creator_node, "_function", self._creator_node)

    @creator.setter
    def creator(self, function: Any) -> None:
        self.creator_node = function if hasattr(function, "apply") or function is None else function.node

    def set_creator(self, creator: Any) -> None:
        self.creator = creator

    def set_creator_node(self, creator_node: FunctionNode) -> None:
        self.creator_node = creator_node

    @property
    def grad_var(self) -> Variable | None:
        """The Variable's gradient, while the Variable lives."""
        variable = self._variable()
        return None if variable is None else variable.grad_var

    @property
    def grad(self) -> Array:
        variable = self._variable()
        return None if variable is None else variable.grad

    def get_variable_or_none(self) -> Variable | None:
        return self._variable()

    def get_variable(self) -> Variable:
        """The Variable, or if it is gone a new one at this node, holding the retained array."""
        variable = self._variable()
        return self._holding(self.data) if variable is None else variable

    def _holding(self, array: Array) -> Variable:
        """A Variable at this node whose array is `array`."""
        variable = self._variable()
        if variable is None or variable._data[0] is not array:
            from dynchain.core.variable import wrap

            variable = wrap(array, self._requires_grad)
            variable._node = self
        return variable

    def unchain(self) -> None:
        """Make this node a leaf."""
        # Ranks set the order in which gradients are summed, which must not depend on a history that was cut off.
        self._creator_node, self._rank = None, 0
        for level in state.tangent_levels:
            level.tangents.pop(self, None)

    def retain_data(self) -> None:
        """Keep the Variable's array alive in `data`."""
        variable = self._variable()
        if variable is None:
            raise RuntimeError("retain_data: the Variable has already been released")
        self.data = variable.array


def output_node(variable: Variable, creator: FunctionNode | None, rank: int) -> VariableNode:
    """The node of a new Variable. It takes half as long as the constructor. `FunctionNode._connect` has it inline."""
    node = _blank(VariableNode)
    node._variable, node._creator_node, node._rank, node.data = weakref.ref(variable), creator, rank, None
    node._requires_grad, array = variable._requires_grad, variable._data[0]
    node._last_seen = (None, None) if array is None else (array.shape, array.dtype)
    return node
