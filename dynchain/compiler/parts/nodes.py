"""A replayed call in the graph: one node, and one more through which all calls' gradients reach the weights."""

import functools
import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from dynchain.compiler.parts.pieces import Piece
from dynchain.compiler.parts.template import behind
from dynchain.configuration import config
from dynchain.core import backward_pass
from dynchain.core.clock import clock
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.ordering import reserve_serials
from dynchain.core.packed_gradients import PackedGradients
from dynchain.core.variable import Variable, wrap
from dynchain.core.variable_node import VariableNode

_ALIGNMENT = 64
_partly_cut: weakref.WeakSet["Replayed"] = weakref.WeakSet()


class Packing:
    """Where the gradients of some weights of one dtype lie in a flat array. `numbers` are theirs among all weights."""

    def __init__(self, numbers: list[int], weights: Sequence[Variable]) -> None:
        self.numbers, self.weights = numbers, [weights[i] for i in numbers]
        self.dtype, self.shapes = self.weights[0].dtype, [x.shape for x in self.weights]
        *self.starts, self.size = itertools.accumulate([x.size + -x.size % _ALIGNMENT for x in self.weights], initial=0)


class Weights(FunctionNode):
    """Its output stands for all of a packing's weights. Summing calls' gradients for that takes one launch each."""

    label = "compiled weights"
    _is_built_in = True

    def __init__(self, packing: Packing, gpu: int | None) -> None:
        self._packing, self._gpu, self._wanted = packing, gpu, tuple(range(len(packing.weights)))
        self.reached: set[int] = set()

    def output(self) -> VariableNode:
        self._connect(self._packing.weights, (token := wrap(None),), (), (), True)
        token.node._last_seen = (self._packing.size,), self._packing.dtype
        return token.node

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        flat, packing, reached, self.reached = grad_outputs[0]._data[0], self._packing, self.reached, set()
        gradient = functools.partial(backward_pass.packed_gradient, PackedGradients(flat))
        size, starts, shapes = flat.itemsize, packing.starts, packing.shapes
        return [gradient(starts[i] * size, shapes[i]) if i in reached else None for i in target_input_indexes]


class _Output(VariableNode):
    __slots__ = ()

    def unchain(self) -> None:
        self.creator_node = None
        super().unchain()

    @property
    def creator_node(self) -> FunctionNode | None:
        return self._creator_node

    @creator_node.setter
    def creator_node(self, node: FunctionNode | None) -> None:
        if isinstance(self._creator_node, Replayed):
            self._creator_node.unfold()
        VariableNode.creator_node.fset(self, node)  # type: ignore[attr-defined]


class Replayed(FunctionNode):
    """One call of a part. Its inputs are those of the call that gradients reach, then the outputs of `Weights`."""

    label = "compiled"
    _is_built_in = True

    def __init__(self, part: Any, saved: Any, inputs: list[VariableNode], outputs: list[Variable]) -> None:
        self._part, self._saved, self._gpu, self._wanted = part, saved, part.gpu, part.wanted
        self.inputs, self._recorded_at = tuple(inputs), clock.now
        self._base = max([node._rank for node in inputs], default=0)
        self.rank = rank = self._base + part.depth  # Which leaves room for the pieces.
        self._serial = reserve_serials(part.serials)
        references = []
        for y in outputs:
            y._node = node = _Output(y, y._name)
            node._creator_node, node._rank = self, rank + 1
            references.append(weakref.ref(node))
        self.outputs = tuple(references)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if config.enable_backprop:
            raise RuntimeError("a compiled part can be differentiated twice only by `backward` and `grad`")
        gys = tuple([None if gy is None else gy._data[0] for gy in grad_outputs])
        gradients, reached = self._part.backward(self._saved, gys)
        for i, numbers in enumerate(reached, len(self.inputs) - len(reached)):
            if i in target_input_indexes:
                self.inputs[i]._creator_node.reached.update(numbers)
        return [None if gradients[i] is None else wrap(gradients[i]) for i in target_input_indexes]

    def _unchain_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        nodes = [output() for output in self.outputs]
        functions, covered, inputs = self._part.lineage(nodes.index(node))
        earlier, self._saved.cut = [self.inputs[i] for i in inputs], self._saved.cut | functions
        for j in covered:
            if (each := nodes[j]) is not None and each._creator_node is self:
                each._creator_node, each._rank = None, 0
        if any(each is not None and each._creator_node is self for each in nodes):
            _partly_cut.add(self)
        else:
            self._drop_application()
        return earlier

    def unchain(self) -> None:
        for output in self.outputs or ():
            if (node := output()) is not None and node._creator_node is self:
                node._creator_node, node._rank = None, 0
        self._drop_application()

    def _drop_application(self) -> None:
        super()._drop_application()
        self._saved = None
        _partly_cut.discard(self)

    def unfold(self) -> None:
        """Put in this node's place a piece for each recorded function that makes outputs."""
        part, template, saved = self._part, self._part.template, self._saved
        live = {
            y.node: (y, node) for y, output in zip(template.outputs, self.outputs) if (node := output()) is not None
        }
        ends = live | {x.node: (x, node) for x, node in zip(template.inputs, self.inputs)}
        ends |= {x.node: (x, x.node) for x in template.weights}
        siblings = [(output, y.node._creator_node) for y, output in zip(template.outputs, self.outputs)]
        made: dict[FunctionNode, dict[VariableNode, Variable]] = {}
        for recorded, (y, node) in live.items():
            if node._creator_node is self:
                made.setdefault(recorded._creator_node, {})[node] = y
        for maker, outputs in made.items():
            ys = list(outputs.values())
            functions, found = behind([ys[0].node], live, saved.cut)
            sources = [ends[each] for each in found if each in ends]
            piece = Piece(part, saved, lambda values, ys=ys: ys, [x for x, _ in sources])  # type: ignore[misc]
            piece.covers, piece.siblings = frozenset(functions), siblings
            inputs = [real for _, real in sources]
            piece.join(inputs, inputs, list(outputs), self._base + maker.rank, self._recorded_at)
            piece._serial = self._serial + maker.rank
        part.unfoldings += len(live) > 0
        self._drop_application()


def functions_behind(starts: Sequence[VariableNode], sought: Collection[VariableNode]) -> set[Any]:
    """But for those whose rank is too low to lead to any of `sought`."""
    lowest, pending = min([node._rank for node in sought], default=0), [node._creator_node for node in starts]
    seen: set[FunctionNode] = set()
    while pending:
        function = pending.pop()
        if function is not None and function not in seen and function.rank >= lowest and function.inputs:
            seen.add(function)
            pending += [node._creator_node for node in function.inputs]
    return seen


def _prepare(starts: Sequence[VariableNode], sought: Collection[VariableNode], is_plain: bool) -> None:
    """Before backward: unfold the calls whose inner structure it would show."""
    folded = {*_partly_cut, *[node._creator_node for node in sought]}
    for start in starts if not sought else ():
        if isinstance(creator := start._creator_node, Replayed):  # Backward starts from its siblings' gradients too.
            others = [node._variable() for output in creator.outputs if (node := output()) and node not in starts]
            folded.update([creator] if any(y is not None and y._grad_var is not None for y in others) else [])
    if not is_plain:
        folded |= functions_behind(starts, sought)
    for function in folded:
        if isinstance(function, Replayed) and function.inputs is not None:
            function.unfold()


def install() -> None:
    if _prepare not in backward_pass.preparations:
        backward_pass.preparations.append(_prepare)
