"""Nodes that differentiate a part's recorded graph eagerly, to any order.

A replayed call is one node. That does for a plain backward, but hides how its outputs depend on each other. Whenever
this would show, the node is replaced by a piece for each function that makes outputs, which ends at earlier outputs.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynchain.compiler.parts.template import as_leaves
from dynchain.configuration import config, force_backprop_mode, no_backprop_mode
from dynchain.core.backprop import grad
from dynchain.core.clock import clock
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.ordering import numbering
from dynchain.core.variable import Variable, wrap
from dynchain.core.variable_node import VariableNode

Nodes = Sequence[VariableNode]
Flags = Sequence[tuple[Variable, bool]]
"""Variables of the recorded graph, each with the `requires_grad` of the call's own."""
Function = Callable[[Sequence[Variable]], Sequence[Any]]
"""From further Variables to some in the recorded graph, or derived from it."""


class Piece(FunctionNode):
    """`function`, for the call that has `saved`. Its first inputs stand for the recorded graph's `sources`."""

    label = "compiled"
    _is_built_in = True
    covers: frozenset[FunctionNode] = frozenset()
    """The recorded functions that lie between its outputs and its sources."""
    siblings: Sequence[tuple[weakref.ref[VariableNode], FunctionNode]] = ()
    """The call's outputs, each with the recorded function that made it."""
    _passed: Sequence[Variable] = ()
    """Of a derivative: the first sources, which are outputs of the call. It is computed through them, and its own
    gradient ends at them, as an eager one would reach a retained output."""

    def __init__(self, part: Any, saved: Any, function: Function, sources: Sequence[Variable]) -> None:
        self._part, self._saved, self._values, self._sources, self._gpu = part, saved, function, sources, part.gpu

    def join(self, inputs: Nodes, reached: Nodes, outputs: Nodes, rank: int, time: int) -> None:
        """Gradients flow to the `reached` inputs as they did in forward, even if those have been frozen since."""
        self.inputs, self.outputs = tuple(inputs), tuple(map(weakref.ref, outputs))
        self.rank, self._recorded_at, self._serial = rank, time, next(numbering.serials)
        flowing = set(reached)
        self._wanted = tuple([i for i, node in enumerate(inputs) if node._requires_grad or node in flowing])
        for node in outputs:
            node._creator_node, node._rank = self, rank + 1

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        given = [gy for gy in grad_outputs if gy is not None]
        arrays = (*self._retained_inputs, *[gy.array for gy in given])
        is_given, stops = [x is not None for x in grad_outputs], self._sources[len(self._passed) :]
        cut = [node for each in self._saved.cut for output in each.outputs if (node := output()) is not None]
        ends = [x.node for x in self._passed] + cut  # As of now: a later cut leaves this derivative's values alone.
        made = self._own_outputs()
        flags = [(x, node._requires_grad) for node, x in (*zip(self.inputs, self._sources), *made.items())]
        derivative = _derivative(self._values, self._sources, ends, flags, target_input_indexes, is_given)
        with no_backprop_mode():
            results = self._part.evaluate(self._saved, derivative, stops, arrays)
        gradients = [None if array is None else wrap(array) for array in results]
        if config.enable_backprop and (present := [i for i, x in enumerate(gradients) if x is not None]):
            piece = Piece(self._part, self._saved, _picking(derivative, present), [*made.values(), *self._sources])
            piece._passed = [*made.values(), *self._passed]
            inputs = [*made, *self.inputs, *[gy.node for gy in given]]
            outputs = [x.node for x in gradients if x is not None]
            piece.join(
                inputs, [self.inputs[i] for i in self._wanted], outputs, max(node._rank for node in inputs), clock.now
            )
            piece._retained_inputs = arrays
        return gradients

    def _own_outputs(self) -> dict[VariableNode, Variable]:
        """The call's outputs that its functions make and retain, each with the recorded one."""
        return {
            node: y
            for (output, maker), y in zip(self.siblings, self._part.template.outputs)
            if maker in self.covers and y.node.data is not None and (node := output()) and node not in self.inputs
        }

    def _unchain_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        self._saved.cut |= self.covers
        siblings = [each for output, maker in self.siblings if maker in self.covers and (each := output()) is not None]
        return [*super()._unchain_behind(node), *siblings]

    def _drop_application(self) -> None:
        super()._drop_application()
        self._saved = None


def _picking(function: Function, numbers: list[int]) -> Function:
    def picked(values: Sequence[Variable]) -> Sequence[Any]:
        results = function(values)
        return [results[i] for i in numbers]

    return picked


@contextlib.contextmanager
def _requiring(flags: Flags) -> Iterator[None]:
    """A derivative is computed anew for each higher one, and must find frozen what was frozen the first time."""
    changed = {id(x): x for x, flag in flags if x._requires_grad != flag}.values()

    def flip() -> None:
        for x in changed:
            x._requires_grad = x.node._requires_grad = not x._requires_grad

    flip()
    try:
        yield
    finally:
        flip()


def _derivative(
    function: Function, sources: Sequence[Variable], ends: Nodes, flags: Flags, wanted: Indexes, given: list[bool]
) -> Function:
    """It takes what `function` does, and then the gradients of those of its results that are `given`."""

    def gradients(values: Sequence[Variable]) -> Sequence[Any]:
        own, gys = values[: -sum(given)], values[-sum(given) :]
        with force_backprop_mode():
            results = [y for y, is_given in zip(function(own), given) if is_given]
        pairs, targets = [pair for pair in zip(results, gys) if pair[0] is not None], [*sources, *own]
        ys, seeds = [y for y, _ in pairs], [gy for _, gy in pairs]
        with as_leaves(ends), _requiring(flags):
            return grad(ys, [targets[i] for i in wanted], seeds, enable_double_backprop=config.enable_backprop)

    return gradients
