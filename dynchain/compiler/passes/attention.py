"""Gives attention that was written out to kernels that never store the scores: cuDNN's, or our own."""

import collections
import math
from collections.abc import Callable
from typing import Any

from dynchain.backends import cudnn
from dynchain.backends.array_ops import COPY
from dynchain.backends.cuda.ops.attention import OwnAttention, is_usual_scale
from dynchain.backends.cudnn._attention import AttentionCalls
from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Instruction, Map, Program, Reduce
from dynchain.backends.ir.scalar import where
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import dense_view
from dynchain.compiler.analysis.attention import HIDING, NEEDED, Attention, NoMatch, Search, because, transposed
from dynchain.compiler.analysis.softmax import is_plain
from dynchain.compiler.passes.simplify import drop_dead, simplify
from dynchain.utils._dtypes import Shape, float32

_LOWEST = -60000


@formula
def _lifted(bias: Any, peak: Any, hiding: Any) -> Any:
    # What a row has in common would swallow its saved logarithm, and a tile of -inf would give cuDNN NaN.
    return where(bias - peak <= hiding, _LOWEST, bias - peak)


@formula
def _unless_blind(x: Any, peak: Any) -> Any:
    return where(peak <= HIDING / 2, 0, x)


def attention(program: Program, refuse: Callable[[Any, Any, str], None] = lambda *products_and_reason: None) -> Program:
    """`refuse` is told of each one that stays as it is: its two products, and why."""
    search, edits, products = Search(program), {}, {}
    for first, last, peaks in search.candidates():
        pair = search.instructions[first], search.instructions[last]
        try:
            found = search.ending_at(last, peaks)
            scores = search.instructions[found.scores].result.buffer
            with because("its bias has another shape, or an operand is written to meanwhile"):
                edits[scores], products[scores] = _Rewrite(search, found).edits(), pair
        except NoMatch as error:
            refuse(*pair, str(error))
    while edits:
        replaced: dict[int, list[Instruction]] = collections.defaultdict(list)
        for at, instructions in (item for each in edits.values() for item in each.items()):
            replaced[at] += instructions
        lists = [replaced.get(at, [each]) for at, each in enumerate(program.instructions)]
        rewritten = drop_dead(program.with_instructions(each for instructions in lists for each in instructions))
        # Scores that are still computed, because the step looks at the weights, say, would be computed twice.
        if not (remaining := edits.keys() & {view.buffer for each in rewritten.instructions for view in each.writes}):
            return simplify(rewritten)
        for scores in remaining:
            refuse(*products[scores], NEEDED)
        edits = {scores: each for scores, each in edits.items() if scores not in remaining}
    return program


class _Rewrite:
    """Works in four axes: batch, heads, and a matrix's two. The products have the first two as one."""

    def __init__(self, search: Search, found: Attention) -> None:
        self.search, self.found = search, found
        self.scores, self.mixing = search.instructions[found.scores], search.instructions[found.mixing]
        self.line, (count, *self.sides) = self.mixing.line, self.scores.result.shape
        self.last = found.backward.first if found.backward else found.mixing
        shapes = [step.writes[0].shape for step, _ in found.chain.steps if len(step.reads) > 1]
        shapes += [copy.writes[0].shape for copy in map(self._copy_behind, self.scores.reads) if copy]
        self.lead = next(
            (shape[:2] for shape in shapes if len(shape) == 4 and math.prod(shape[:2]) == count), (count, 1)
        )

    def edits(self) -> dict[int, list[Instruction]]:
        """What is to stand at some of the program's positions."""
        found, before = self.found, list[Instruction]()
        operands = self.scores.a, transposed(self.scores.b), self.mixing.b
        if not all(self.search.writes.is_unchanged(view, found.scores, found.mixing) for view in operands[:2]):
            raise NoMatch
        q, k, v = (self._readable(view, before) for view in operands)
        bias, peak = self._bias(before)
        if found.chain.masks:  # A query that sees no key has equal scores, and no gradient.
            q = self._map(_unless_blind, (q, self._stretched(peak, q.shape)), q.dtype, before)
        calls = self._calls(q, k, v, bias)
        y = calls.forward(before)
        edits = {found.mixing: [*before, self._copy(y, self.mixing.result)]}
        if found.backward:
            first, gy, gradients = found.backward
            instructions = list[Instruction]()
            gq, *others = calls.backward(self._readable(gy, instructions), instructions)
            if found.chain.masks:
                gq = self._map(_unless_blind, (gq, self._stretched(peak, gq.shape)), gq.dtype, instructions)
            edits[first] = [self.search.instructions[first]]
            for gradient, product in zip((gq, *others), gradients):
                if product is not None:
                    result = self.search.instructions[product[0]].result
                    edits[product[0]] = [self._copy(gradient, transposed(result) if product[1] else result)]
            edits[first][:0] = instructions
        return edits

    def _calls(self, q: View, k: View, v: View, bias: View | None) -> AttentionCalls | OwnAttention:
        """The faster kind that takes it."""
        scale, dropout, reasons = self.found.chain.scale, self.found.dropout, []
        if not is_usual_scale(scale):
            raise NoMatch("its scale is too large or too small")
        is_training = self.found.backward is not None
        options: list[AttentionCalls | OwnAttention] = [own := OwnAttention(q, k, v, bias, scale, dropout)]
        if dropout:
            reasons.append("cuDNN would drop other weights than an eager call")
        elif reason := cudnn.unavailable_reason() if self.mixing.may_go_to_cudnn else "use_cudnn is not 'auto'":
            reasons.append(reason)
        else:
            options.insert(own.is_faster(is_training), AttentionCalls(q, k, v, bias, scale))
        for calls in options:
            if not (reason := calls.declines(is_training)):
                return calls
            reasons.append(reason)
        raise NoMatch(", and ".join(reasons))

    def _split(self, view: View) -> View:
        strides = view.strides[0] * self.lead[1], *view.strides
        return view_of(view.buffer, view.offset, (*self.lead, *view.shape[1:]), strides, view.dtype)

    def _copy(self, source: View, target: View) -> Map:
        return Map(COPY, (source,), (self._split(target),), self.line)

    def _map(self, function: Any, operands: tuple[Any, ...], dtype: Any, instructions: list[Instruction]) -> View:
        instructions.append(Map(function, operands, (result := dense_view(operands[0].shape, dtype),), self.line))
        return result

    def _copy_behind(self, view: View) -> Any:
        """The copy that stacked some matrices for a product, if its source stays as it is."""
        try:
            at, copy = self.search.source(view, Map)
        except NoMatch:
            return None
        is_same = copy.is_copy and [x.dtype for x in copy.reads] == [view.dtype]
        return copy if is_same and self.search.writes.is_unchanged(copy.reads[0], at, self.last) else None

    def _readable(self, view: View, instructions: list[Instruction]) -> View:
        """The view, or what it was copied from, or else a copy: whichever has rows as cuDNN needs them."""
        options = [view := self._split(view)]
        if is_plain(view) and (copy := self._copy_behind(view)) and copy.writes[0] == view:
            options.insert(0, copy.reads[0])
        for each in options:
            if each.has_aligned_rows:
                return each
        return self._map(COPY, (view,), view.dtype, instructions)

    def _stretched(self, view: Any, shape: Shape) -> View:
        return view._replace(shape=shape)

    def _bias(self, instructions: list[Instruction]) -> tuple[View | None, View | None]:
        """What the chain makes of scores of 0, less each row's maximum; and that maximum."""
        chain, full = self.found.chain, (*self.lead, *self.sides)
        if not (chain.adds or chain.masks):
            return None, None

        def in_four_axes(view: View) -> View:
            if view.shape not in (full, self.scores.result.shape):
                raise NoMatch
            return view if view.shape == full else self._split(view)

        others = [(step, view) for step, scores in chain.steps for view in step.reads if view != scores]
        for step, view in others:
            if not self.search.writes.is_unchanged(view, self.search.source(step.writes[0], Map)[0], self.found.mixing):
                raise NoMatch
        varying = {2, 3}.union(*[in_four_axes(view).axes for _, view in others])
        shape = tuple([n if axis in varying else 1 for axis, n in enumerate(full)])
        bias: Any = 0.0
        for step, scores in chain.steps:
            operands = [
                bias if x == scores else x if type(x) is not View else self._stretched(in_four_axes(x), shape)
                for x in step.operands
            ]
            instructions.append(Map(step.formula, tuple(operands), (bias := dense_view(shape, float32),), step.line))
        peak = self._stretched(dense_view((*shape[:3], 1), float32), shape)
        instructions.append(Reduce("max", bias, peak, 1, self.line))
        hiding = HIDING / 2 if chain.masks else _LOWEST  # A mask hides any score, however large.
        return self._map(_lifted, (bias, peak, hiding), self.scores.a.dtype, instructions), peak
