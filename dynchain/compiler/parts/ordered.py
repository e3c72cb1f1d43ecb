"""Parts under `cudnn_deterministic`, whose gradients have the bits of an eager backward.

There, backward takes a call's functions one after the other (`core/ordering.py`). So a part is handed the sums so far
of its outputs, inputs and weights, and goes on adding to them. For anything but a plain backward, a copy of the
recorded graph takes the call's place.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.recorder import scope
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.inputs import Ranges
from dynchain.compiler.parts import nodes, twins
from dynchain.compiler.parts.part import Part
from dynchain.compiler.parts.saved import Saved
from dynchain.compiler.replay import Replay
from dynchain.configuration import config
from dynchain.core import backward_pass
from dynchain.core.backward_pass import Table, differentiating, pop_gradient, walk
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.ordered_sum import OrderedSum, as_ordered_sum
from dynchain.core.ordering import serials_suit
from dynchain.core.thread_state import is_observed
from dynchain.core.variable import Variable, wrap
from dynchain.core.variable_node import VariableNode
from dynchain.utils._dtypes import Array

Sum = tuple[Array, str] | None
"""An `OrderedSum` as a compiled function takes and gives it. Its count is text, since a number might be data."""
_folded: weakref.WeakSet["Ordered"] = weakref.WeakSet()


def _flat(gradient: Any) -> Sum:
    if gradient is None:
        return None
    total = as_ordered_sum(gradient)
    return total.array, str(total.terms)


def _restored(total: Any, dtype: Any) -> OrderedSum:
    return OrderedSum(dtype, total[0], int(total[1]))


class OrderedPart(Part):
    def __init__(
        self, replay: Replay, variables: list[Variable], stand_ins: Sequence[Any], *known: Container[int]
    ) -> None:
        super().__init__(replay, variables, stand_ins, *known)
        template = self.template
        self.functions = sorted(template.functions, key=operator.attrgetter("_serial"))
        self.ends = [x.node for x in (*template.inputs, *template.weights)]
        self.dtypes, self.device = [node.dtype for node in self.ends], runtime.device_id()
        self.wanted, self.serials = tuple(range(len(self.ends))), len(self.functions)
        if not serials_suit([y.node for y in template.outputs]):
            raise NotReplayable("it gives a Variable its creator by hand, and cudnn_deterministic is set")
        assert replay.placement is not None
        twins.require_possible(template, Ranges([(start, start + size) for start, size in replay.placement.in_use()]))
        if _prepare not in backward_pass.preparations:
            backward_pass.preparations.append(_prepare)

    def connect(self, variables: list[Variable], leaves: list[Any], arrays: list[Array], blocks: list[Array]) -> None:
        inputs = [leaves[i].node for i in self.template.input_numbers] + self.ends[len(self.template.inputs) :]
        node = Ordered(self, Saved(self._layout, arrays, blocks), inputs, [variables[i] for i in self._numbers])
        if len(set(inputs)) < len(inputs):  # Two Variables at one node, which the recording sums apart.
            node.unfold()

    def _gradients(self, *sums: Any) -> list[tuple[int, Sum]]:
        """From the sums of the outputs and then of the ends: those of the ends that get terms, with their numbers."""
        outputs = [y.node for y in self.template.outputs]
        given = {node: total for node, total in zip(outputs + self.ends, sums) if total is not None}
        table: Table = {node: _restored(total, node.dtype) for node, total in given.items()}
        with self.template.used(self.ends), differentiating(False):
            walk([node for node in outputs if node in given], table, lambda node: pop_gradient(table, node))
        numbers = {node: i for i, node in enumerate(self.ends)}
        found: list[tuple[Any, Any]] = [(node, _flat(total)) for node, total in table.items() if node in numbers]
        return [
            (numbers[node], (self._own(wrap(array)), terms))
            for node, (array, terms) in found
            if node not in given or given[node][0] is not array
        ]

    def relocation(self, saved: Saved) -> Callable[[Array], Array]:
        with self._memory.lock, runtime.using_device(self.device), scope.aside():  # Another step may be being recorded.
            return saved.relocation()


class Ordered(nodes.Replayed):
    """One call of an `OrderedPart`. Its inputs stand for that one's `ends`."""

    def __init__(self, part: Any, saved: Any, inputs: list[VariableNode], outputs: list[Variable]) -> None:
        super().__init__(part, saved, inputs, outputs)
        self.rank = self._base  # Whoever asks when a weight's gradient is complete must allow for unfolding.
        _folded.add(self)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        raise RuntimeError("under cudnn_deterministic, a compiled part is differentiated only by `backward` and `grad`")

    def _add_to_sums(self, table: Table, take: Callable[[VariableNode], Any]) -> Indexes:
        sums: list[Sum] = []
        for output in self.outputs:
            if (node := output()) is None or node._creator_node is not self:
                sums.append(None)
            else:
                sums.append(_flat(table.pop(node) if node in table else take(node)))
        if not any(sums):
            return ()
        part, inputs = self._part, self.inputs
        sums += map(_flat, map(table.get, inputs))
        with runtime.using_device(part.device):
            changed = part.backward(self._saved, tuple(sums))
        for i, total in changed:
            table[inputs[i]] = _restored(total, part.dtypes[i])
        return tuple([i for i, _ in changed])

    def unfold(self) -> None:
        part = self._part
        outputs = {y.node: output() for y, output in zip(part.template.outputs, self.outputs)}
        known = {recorded: node for recorded, node in outputs.items() if node is not None}
        known |= zip(part.ends, self.inputs)
        functions = [each for each in part.functions if each not in self._saved.cut]
        twins.put_in_place(self, functions, known, part.relocation(self._saved))
        part.unfoldings += 1
        self._drop_application()

    def _drop_application(self) -> None:
        super()._drop_application()
        _folded.discard(self)


def _prepare(starts: Sequence[VariableNode], sought: Collection[VariableNode], is_plain: bool) -> None:
    """Before backward: unfold the calls that it would not simply run through, in the order of their serials."""
    if not _folded:
        return
    if not (config.cudnn_deterministic and serials_suit(starts)):
        functions = nodes.functions_behind(starts, ())
    elif sought or is_observed():
        functions = nodes.functions_behind(starts, sought)
    else:  # A start's own gradient is added after the terms that come from later starts.
        functions = {node._creator_node for node in starts} if len(starts) > 1 else set()
    for function in functions:
        if type(function) is Ordered:
            function.unfold()


def new_part(replay: Replay, *arguments: Any) -> Part:
    return (OrderedPart if replay.executable.keeps_bits else Part)(replay, *arguments)
