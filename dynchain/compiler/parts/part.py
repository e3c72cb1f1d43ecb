"""A recording whose results can be differentiated. Its backward is a compiled function of their gradients."""

import functools
from collections.abc import Container, Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import Span
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.homes import Moves
from dynchain.compiler.inputs import span
from dynchain.compiler.parts import nodes
from dynchain.compiler.parts.pieces import Function
from dynchain.compiler.parts.saved import Layout, Saved
from dynchain.compiler.parts.template import Template, behind
from dynchain.compiler.recording import Step
from dynchain.compiler.replay import Replay
from dynchain.compiler.trees import has_creator
from dynchain.compiler.versions import How, Versions
from dynchain.configuration import config
from dynchain.core.backprop import grad
from dynchain.core.clock import clock
from dynchain.core.function_node import Gradients
from dynchain.core.thread_state import is_observed
from dynchain.core.variable import Variable, wrap
from dynchain.utils._dtypes import Array

_UNFOLDINGS = 16


class Part:
    """Made while `replay` is recorded, from the `variables` that come out of it, and the `stand_ins` that went in."""

    def __init__(
        self, replay: Replay, variables: list[Variable], stand_ins: Sequence[Any], *known: Container[int]
    ) -> None:
        if replay.tape.communicators:
            raise NotReplayable("it sums over ranks, which only a whole step may do")
        self._replay, self._memory = replay, replay.memory
        self._numbers = [i for i, x in enumerate(variables) if has_creator(x)]
        others = [x for x in variables if not has_creator(x)]
        self.template = template = Template([variables[i] for i in self._numbers], stand_ins, others, *known)
        self._results = list(map(span, replay.outputs.blocks))
        self.gpu: int | None = next(iter(template.functions))._gpu
        self.depth = max(function.rank for function in template.functions)
        self.serials = self.depth + 1
        """How many a call reserves, for the nodes that may take its place."""
        self.unfoldings = 0
        dtypes = [x.dtype for x in template.weights]
        groups = [[i for i, each in enumerate(dtypes) if each == dtype] for dtype in dict.fromkeys(dtypes)]
        self._packings = [nodes.Packing(numbers, template.weights) for numbers in groups]
        self.wanted = tuple(range(len(template.inputs) + len(groups)))
        self._tokens: list[Any] = []
        self._time = -1
        self.lineage = functools.cache(self._lineage)
        nodes.install()

    def finish(self) -> None:
        self._layout = Layout(self._replay, self._results)
        roots = [(f"a {type(node).__name__}", node) for node in self.template.users.nodes]
        step = Step(self._gradients, roots, shares_memory=True, is_one_of_many=scope.shapes_vary)
        self._backward = Versions(step, memory=self._memory.for_backward())
        self._backward.before_launch = self._before_launch

    def objection(self) -> str | None:
        if self.unfoldings > _UNFOLDINGS and 2 * self.unfoldings > self._replay.count:
            return "its results are mostly differentiated twice, or one by one, which is quicker without a graph"
        return None

    def pinned_spans(self) -> list[Span]:
        return self.template.pinned_spans()

    def move(self, moves: Moves) -> None:
        self.template.move(moves)
        self._backward.holdings.move(moves)

    def connect(self, variables: list[Variable], leaves: list[Any], arrays: list[Array], blocks: list[Array]) -> None:
        if self._time != clock.now or any(token._creator_node is None for token in self._tokens):
            self._time, self._tokens = clock.now, [nodes.Weights(each, self.gpu).output() for each in self._packings]
        inputs = [leaves[i].node for i in self.template.input_numbers] + self._tokens
        nodes.Replayed(self, Saved(self._layout, arrays, blocks), inputs, [variables[i] for i in self._numbers])

    def _lineage(self, number: int) -> tuple[frozenset[Any], list[int], list[int]]:
        """What lies behind one output: the recorded functions, the outputs that those make, and the inputs."""
        template = self.template
        functions, _ = behind([template.outputs[number].node])
        used = {node for function in functions for node in function.inputs}
        outputs = [j for j, y in enumerate(template.outputs) if y.node._creator_node in functions]
        return frozenset(functions), outputs, [i for i, x in enumerate(template.inputs) if x.node in used]

    def backward(self, saved: Saved, gys: tuple[Any, ...]) -> Any:
        """`_gradients(*gys)` for the call that has `saved`, replayed if it can be."""
        with self._memory.lock:
            self._move_in(saved)
            self._saved: Any = saved
            try:
                outcome = None if is_observed() or scope.in_compiled_step else self._backward.attempt(gys, {})
                if type(outcome) is tuple:
                    return outcome[0]
                saved.protect()
                if outcome is None or outcome.how is How.PLAIN:
                    return self._gradients(*gys)
                result = self._backward.run(outcome, gys, {})
                if not self.template.users.nodes:
                    self._backward.prepare(gys)
                return result
            finally:
                self._saved = None

    def _move_in(self, saved: Saved) -> None:
        saved.move_in()
        self.template.users.take_numbers()

    def _before_launch(self, replay: Replay) -> None:
        if replay.writes_to(self._layout.ranges):
            self._saved.protect()

    def _own(self, gradient: Variable | None) -> Array | None:
        if (array := None if gradient is None else gradient.array) is None:
            return None
        is_lent = self._layout.ranges.meet(*span(array)) or self._layout.homes.is_own(array)
        return array_ops.copy(array) if is_lent else array

    def _gradients(self, *gys: Any) -> Any:
        """The gradients of a call's inputs and then of the packings, and which of each packing's weights have one."""
        template, count = self.template, len(self.template.inputs)
        ys = [y for y, gy in zip(template.outputs, gys) if gy is not None]
        seeds = [wrap(gy, False) for gy in gys if gy is not None]
        with template.used():
            found = grad(ys, [*template.inputs, *template.weights], seeds)
        gradients, reached = list(map(self._own, found[:count])), []
        for packing in self._packings:
            given = [found[count + i] for i in packing.numbers]
            reached.append(tuple([i for i, each in enumerate(given) if each is not None]))
            gradients.append(_packed(packing, given) if reached[-1] else None)
        return gradients, tuple(reached)

    def evaluate(self, saved: Saved, function: Function, sources: Sequence[Variable], arrays: Sequence[Array]) -> Any:
        """The arrays of `function`'s results for one call, whose graph ends at `sources`."""
        with self._memory.lock:
            self._move_in(saved)
            saved.protect()
            with self.template.used([x.node for x in sources]):
                return list(map(self._own, function(list(map(wrap, arrays)))))


def _packed(packing: nodes.Packing, gradients: Gradients) -> Array:
    flat = runtime.empty(packing.size, packing.dtype)
    if config.debug:  # It looks for NaN in the gaps too.
        array_ops.fill(flat, 0)
    ends = [*packing.starts[1:], packing.size]
    for start, end, shape, gradient in zip(packing.starts, ends, packing.shapes, gradients):
        if gradient is None:
            array_ops.fill(flat[start:end], 0)
        else:
            array_ops.copy_into(flat[start : start + gradient.size].reshape(shape), gradient.array)
    return flat
