"""Gives attention that was written out to kernels that never store the scores: cuDNN's, or our own."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

from dynchain.backends import cudnn
from dynchain.backends.array_ops import COPY, multiply
from dynchain.backends.cuda.ops.attention import OwnAttention, is_usual_scale
from dynchain.backends.cudnn._attention import AttentionCalls
from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Instruction, Map, Program, Reduce
from dynchain.backends.ir.scalar import where
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import dense_view
from dynchain.compiler.analysis.attention import (
    HIDING,
    NEEDED,
    NOT_HALF,
    Attention,
    Backward,
    NoMatch,
    Search,
    because,
    is_product,
    transposed,
)
from dynchain.compiler.analysis.softmax import is_plain
from dynchain.compiler.passes.simplify import drop_dead, simplify
from dynchain.utils._dtypes import Shape, float32, is_bfloat16, is_floating

_LOWEST = -60000
Edits = dict[int, list[Instruction]]
"""What is to stand at some of the program's positions."""


@formula
def _lifted(bias: Any, peak: Any, hiding: Any) -> Any:
    # What a row has in common would swallow its saved logarithm, and a tile of -inf would give cuDNN NaN.
    return where(bias - peak <= hiding, _LOWEST, bias - peak)


@formula
def _unless_blind(x: Any, peak: Any, hiding: Any) -> Any:
    return where(peak <= hiding, 0, x)


@formula
def _divided(x: Any, divisor: Any) -> Any:
    return x / divisor


def attention(program: Program, refuse: Callable[[Any, Any, str], None] = lambda *products_and_reason: None) -> Program:
    """`refuse` is told of each one that stays as it is: its two products, and why."""
    search, edits = Search(program), dict[_Rewrite, Edits]()
    for first, last, peaks in search.candidates():
        try:
            rewrite = _Rewrite(search, search.ending_at(last, peaks))
            with because("its bias does not line up with its heads, or an operand is written to meanwhile"):
                edits[rewrite] = rewrite.edits()
        except NoMatch as error:
            refuse(search.instructions[first], search.instructions[last], str(error))
    while edits:
        replaced: Edits = collections.defaultdict(list)
        for at, instructions in (item for each in edits.values() for item in each.items()):
            replaced[at] += instructions
        lists = [replaced.get(at, [each]) for at, each in enumerate(program.instructions)]
        rewritten = drop_dead(program.with_instructions(each for instructions in lists for each in instructions))
        # Scores that are still computed, because the step looks at the weights, say, would be computed twice.
        written = {view.buffer for each in rewritten.instructions for view in each.writes}
        if not (remaining := [rewrite for rewrite in edits if rewrite.scores.result.buffer in written]):
            return simplify(rewritten)
        for rewrite in remaining:
            try:
                edits[rewrite] = rewrite.edits_that_train_the_bias()
            except NoMatch:
                refuse(rewrite.scores, rewrite.mixing, NEEDED)
                del edits[rewrite]
    return program


class _Rewrite:
    """Works in four axes: batch, heads, and a matrix's two. The products have the first two as one."""

    def __init__(self, search: Search, found: Attention) -> None:
        self.search, self.found, self._trains_bias = search, found, False
        self.scores, self.mixing = search.instructions[found.scores], search.instructions[found.mixing]
        self.line, (count, *self.sides) = self.mixing.line, self.scores.result.shape
        self.last = found.backward.first if found.backward else found.mixing
        shapes = [step.writes[0].shape for step, _ in found.chain.steps if len(step.reads) > 1]
        shapes += [x.shape for view in self.scores.reads for _, x in search.writes.to(view.buffer) if len(x.shape) == 4]
        self.finest = max([*[x[:-2] for x in shapes if math.prod(x[:-2]) == count], (count, 1)], key=len)
        """The leading axes as the step has them, of which the batch may be several."""
        self.lead = count // self.finest[-1], self.finest[-1]

    def edits_that_train_the_bias(self) -> Edits:
        """With the scores' gradient stored, in case that is all that they were needed for."""
        if self._trains_bias or not (self.found.backward and self.found.chain.adds):
            raise NoMatch
        self._trains_bias = True
        return self.edits()

    def edits(self) -> Edits:
        found, edits, before = self.found, Edits(), list[Instruction]()
        operands = self.scores.a, transposed(self.scores.b), self.mixing.b
        if not all(self.search.writes.is_unchanged(view, found.scores, found.mixing) for view in operands[:2]):
            raise NoMatch
        if found.chain.factors and not is_bfloat16(found.dtype):
            raise NoMatch("its scale is data, with which the queries could overflow float16")
        halves, self._factors = zip(*map(self._in_half, operands, (True, True, False)))
        q, k, v = (self._readable(view, before) for view in halves)
        bias, peak = self._bias(edits, before)
        calls = self._calls(self._as_scored(q, peak, before), k, v, bias)
        y = calls.forward(before)
        edits[found.mixing] = [*before, self._copy(y, self.mixing.result)]
        return edits | self._edits_of_backward(found.backward, calls, peak) if found.backward else edits

    def _edits_of_backward(self, backward: Backward, calls: Any, peak: View | None) -> Edits:
        (first, gy, gradients, holders), instructions = backward, list[Instruction]()
        edits: Edits = {first: [self.search.instructions[first]]}
        gy = self._in_half(gy)[0]
        stored = {"of_bias": dense_view((*self.lead, *self.sides), gy.dtype)} if self._trains_bias else {}
        gq, *others = calls.backward(self._readable(gy, instructions), instructions, **stored)
        for gradient, product, factor in zip(
            (self._as_scored(gq, peak, instructions), *others), gradients, self._factors
        ):
            if product is not None:
                result = self.search.instructions[product[0]].result
                edits[product[0]] = [self._copy(gradient, transposed(result) if product[1] else result, 1 / factor)]
        for gs, holder in itertools.product(stored.values(), holders):
            at, writer = self.search.source(holder, Map)
            target = gs._replace(buffer=holder.buffer, dtype=holder.dtype)
            edits.setdefault(at, [writer]).append(Map(COPY, (gs,), (target,), self.line))
        edits[first][:0] = instructions
        return edits

    def _as_scored(self, q: View, peak: View | None, instructions: list[Instruction]) -> View:
        """The queries, or their gradient, with what the chain does to whole rows of the scores."""
        for factor, divides in self.found.chain.factors:
            q = self._map(_divided if divides else multiply, (q, factor.broadcast_to(q.shape)), q.dtype, instructions)
        if self.found.chain.hiding > -math.inf:  # A query that sees no key has equal scores, and no gradient.
            operands = q, self._stretched(peak, q.shape), self.found.chain.hiding / 2
            q = self._map(_unless_blind, operands, q.dtype, instructions)
        return q

    def _calls(self, q: View, k: View, v: View, bias: View | None) -> AttentionCalls | OwnAttention:
        """The faster kind that takes it."""
        scale, dropout, reasons = self.found.chain.scale * math.prod(self._factors), self.found.dropout, []
        if not is_usual_scale(scale):
            raise NoMatch("its scale is too large or too small")
        is_training = self.found.backward is not None
        options: list[AttentionCalls | OwnAttention] = [own := OwnAttention(q, k, v, bias, scale, dropout)]
        if reason := self._not_for_cudnn():
            reasons.append(reason)
        else:
            options.insert(own.is_faster(is_training), AttentionCalls(q, k, v, bias, scale))
        for calls in options:
            if not (reason := calls.declines(is_training)):
                return calls
            reasons.append(reason)
        raise NoMatch(", and ".join(reasons))

    def _not_for_cudnn(self) -> str | None:
        if self.found.dropout:
            return "cuDNN would drop other weights than an eager call"
        if self.found.chain.masks:
            return "cuDNN can only add a mask, which would not hide NaN as `where` does"
        if self._trains_bias:
            return "cuDNN does not train the bias"
        return cudnn.unavailable_reason() if self.mixing.may_go_to_cudnn else "use_cudnn is not 'auto'"

    def _split(self, view: View) -> View:
        strides = view.strides[0] * self.lead[1], *view.strides
        return view_of(view.buffer, view.offset, (*self.lead, *view.shape[1:]), strides, view.dtype)

    def _copy(self, source: View, target: View, factor: float = 1) -> Map:
        function, operands = (COPY, (source,)) if factor == 1 else (multiply, (source, factor))
        return Map(function, operands, (self._split(target),), self.line)

    def _in_half(self, view: View, may_be_scaled: bool = False) -> tuple[View, float]:
        """What an operand was widened from, in four axes; and by what it has been multiplied since."""
        view, factor = self._split(view), 1.0
        while view.dtype != self.found.dtype:
            if len(writes := self.search.writes.to(view.buffer)) != 1 or not view.buffer.is_temporary:
                raise NoMatch(NOT_HALF)
            step = self.search.instructions[at := writes[0][0]]
            if (
                type(step) is not Map
                or len(step.reads) != 1
                or [_refined(x, view.shape) for x in step.writes] != [view]
            ):
                raise NoMatch(NOT_HALF)
            view = _refined(step.reads[0], view.shape)
            if may_be_scaled and is_product(step):
                factor *= math.prod([x for x in step.operands if type(x) is not View])
            elif not step.is_copy:
                raise NoMatch(NOT_HALF)
            if not is_floating(view.dtype) or not self.search.writes.is_unchanged(view, at, self.last):
                raise NoMatch
        return view, factor

    def _map(self, function: Any, operands: tuple[Any, ...], dtype: Any, instructions: list[Instruction]) -> View:
        instructions.append(Map(function, operands, (result := dense_view(operands[0].shape, dtype),), self.line))
        return result

    def _is_narrow(self, view: View) -> bool:
        """Whether it has no digits that the kernels' bias would lose."""
        writers = [self.search.instructions[at] for at, _ in self.search.writes.to(view.buffer)]
        if view.buffer.is_temporary and len(writers) == 1 and type(writers[0]) is Map and writers[0].is_copy:
            return all(x.dtype == self.found.dtype or self._is_narrow(x) for x in writers[0].reads)
        return view.dtype == self.found.dtype or view.dtype == bool or view.size == 1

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
        options = [view]
        if is_plain(view) and (copy := self._copy_behind(view)) and copy.writes[0] == view:
            options.insert(0, copy.reads[0])
        for each in options:
            if each.has_aligned_rows:
                return each
        return self._map(COPY, (view,), view.dtype, instructions)

    def _stretched(self, view: Any, shape: Shape) -> View:
        return view._replace(shape=shape)

    def _bias(self, edits: Edits, instructions: list[Instruction]) -> tuple[View | None, View | None]:
        """What the chain makes of scores of 0, less each row's maximum; and that maximum."""
        chain, full = self.found.chain, (*self.finest, *self.sides)
        others = [view for step, scores in chain.steps for view in step.reads if view != scores]
        if not (chain.adds or chain.masks):
            return None, None
        if self.scores.a.dtype != self.found.dtype and not all(map(self._is_narrow, others)):
            raise NoMatch("its scores and its bias are in float32")
        heads = len(self.finest) - 1
        varying = {heads + 1, heads + 2}.union(*[_refined(view, full).axes for view in others])
        if min(varying) < heads:  # The kernels can repeat some samples' biases in turn, but a formula cannot.
            varying.update(range(0 if chain.hiding > -math.inf else min(varying), heads))
        shape = tuple([n if axis in varying else 1 for axis, n in enumerate(full)])
        bias: Any = 0.0
        for step, scores in chain.steps:
            operands = [
                bias if x == scores else x if type(x) is not View else self._stretched(_refined(x, full), shape)
                for x in step.operands
            ]
            beside = Map(step.formula, tuple(operands), (bias := dense_view(shape, float32),), step.line)
            edits[self.search.source(step.writes[0], Map)[0]] = [beside, step]
        shape = math.prod(shape[:heads]), *shape[heads:]
        bias = dense_view(shape, float32).on(bias.buffer)
        peak = self._stretched(dense_view((*shape[:3], 1), float32), shape)
        instructions.append(Reduce("max", bias, peak, 1, self.line))
        hiding = _LOWEST if chain.adds else HIDING / 2  # A mask hides any score, however large.
        return self._map(_lifted, (bias, peak, hiding), self.found.dtype, instructions), peak


def _refined(view: View, shape: Shape) -> View:
    """The view, with its axes split to give that shape."""
    if math.prod(view.shape) != math.prod(shape):
        raise NoMatch
    strides, left = [], [(n, step) for n, step in zip(view.shape, view.strides) if n > 1]
    for n in reversed(shape):
        length, step = left.pop() if n > 1 and left else (1, 0)
        if length % n:
            raise NoMatch
        strides.append(step)
        left += [(length // n, step * n)] * (length > n)
    return view._replace(shape=shape, strides=tuple(strides[::-1]))
