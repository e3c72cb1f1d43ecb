"""Gives attention that was written out to kernels that never store the scores: cuDNN's, or our own."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

from dynchain.backends import cudnn
from dynchain.backends.array_ops import COPY, multiply
from dynchain.backends.cuda.ops.attention import Choice, OwnAttention, is_usual_scale
from dynchain.backends.cuda.runtime.hopper import BOX
from dynchain.backends.cudnn._attention import AttentionCalls
from dynchain.backends.formulas import formula
from dynchain.backends.ir.program import Instruction, Map, Program, Reduce
from dynchain.backends.ir.scalar import equal, maximum, where
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import dense_view
from dynchain.compiler.analysis.attention import NEEDED, NOT_HALF, Attention, Backward, Search
from dynchain.compiler.analysis.chain import HIDING
from dynchain.compiler.analysis.matrices import is_plain, transposed
from dynchain.compiler.analysis.origins import NoMatch, because, is_product
from dynchain.compiler.passes.simplify import drop_dead, simplify
from dynchain.utils._dtypes import Shape, float16, float32, is_bfloat16, is_floating

_LOWEST, _TINY = -60000, 2**-14
_MOST_UNEVEN = 8
"""The ratio of a lone head's lengths, beyond which a few blocks would go a long way while the card stood idle."""
Edits = dict[int, list[Instruction]]
"""What is to stand at some of the program's positions."""


@formula
def _lifted(bias: Any, peak: Any, hiding: Any) -> Any:
    # What a row has in common would swallow its saved logarithm, and a tile of -inf would give cuDNN NaN.
    return where(bias - peak <= hiding, _LOWEST, bias - peak)


@formula
def _lifted_unless_filled(bias: Any, peak: Any, hiding: Any, fill: Any) -> Any:
    return where((bias <= fill) | (bias - peak <= hiding), _LOWEST, bias - peak)


@formula
def _marked(bias: Any, mask: Any, shows: Any) -> Any:
    """Positive where the fill is not far enough below the row's largest bias to count as hidden."""
    return where(equal(mask, shows), bias, where(bias <= HIDING / 2, _LOWEST, maximum(abs(bias), _TINY)))


@formula
def _unless_blind(x: Any, peak: Any, hiding: Any) -> Any:
    return where(peak <= hiding, 0, x)


@formula
def _divided(x: Any, divisor: Any) -> Any:
    return x / divisor


def attention(program: Program, refuse: Callable[[Any, Any, str], None] = lambda *products_and_reason: None) -> Program:
    """`refuse` is told of each one that stays as it is: its two products, and why."""
    search, edits = Search(program), dict[_Rewrite, Edits]()
    for candidate in search.candidates():
        try:
            rewrite = _Rewrite(search, search.attention(candidate))
            with because("its bias does not line up with its heads, or an operand is written to meanwhile"):
                edits[rewrite] = rewrite.edits()
        except NoMatch as error:
            refuse(candidate.first, search.instructions[candidate.last], str(error))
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
        self.scores, self.mixing = found.scores, found.mixing
        self.line, (count, *self.sides) = self.mixing.line, self.scores.result.shape
        self.last = found.backward.first if found.backward else found.last
        shapes = [step.writes[0].shape for step, _ in found.chain.steps if len(step.reads) > 1]
        shapes += [x.shape for view in self.scores.reads for _, x in search.writes.to(view.buffer) if len(x.shape) == 4]
        self.finest = max([*[x[:-2] for x in shapes if math.prod(x[:-2]) == count], (count, 1)], key=len)
        """The leading axes as the step has them, of which the batch may be several."""
        self.lead = count // self.finest[-1], self.finest[-1]
        self._choice = _choice(found)

    def edits_that_train_the_bias(self) -> Edits:
        """With the scores' gradient stored, in case that is all that they were needed for."""
        if self._trains_bias or not (self.found.backward and self.found.chain.adds):
            raise NoMatch
        self._trains_bias = True
        return self.edits()

    def edits(self) -> Edits:
        found, edits, before = self.found, Edits(), list[Instruction]()
        operands = self.scores.a, transposed(self.scores.b), self.mixing.b
        if not all(self.search.writes.is_unchanged(view, found.first, found.last) for view in operands[:2]):
            raise NoMatch
        is_lone = len(self.search.instructions[found.first].result.shape) == 2
        if is_lone and max(self.sides) > _MOST_UNEVEN * max(min(self.sides), BOX):
            raise NoMatch("it has one head, and lengths too unequal to fill the card")
        if found.chain.factors and not is_bfloat16(found.dtype):
            raise NoMatch("its scale is data, with which the queries could overflow float16")
        halves, self._factors = zip(*map(self._in_half, operands, (True, True, False)))
        q, k, v = (self._readable(view, before) for view in halves)
        bias, peak = self._bias(edits, before)
        calls = self._calls(self._as_scored(q, peak, before), k, v, bias)
        y = calls.forward(before)
        edits[found.last] = [*before, self._copy(y, self.mixing.result)]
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
                edits[product[0]] = [self._copy(gradient, product[1], 1 / factor)]
        for gs, holder in itertools.product(stored.values(), holders):
            at, writer = self.search.writer(holder)
            target = self._split(self.scores.result._replace(buffer=holder.buffer, dtype=holder.dtype))
            edits.setdefault(at, [writer]).append(Map(COPY, (gs,), (target,), self.line))
        edits[first][:0] = instructions
        return edits

    def _as_scored(self, q: View, peak: View | None, instructions: list[Instruction]) -> View:
        """The queries, or their gradient, with what the chain does to whole rows of the scores."""
        for factor, divides in self.found.chain.factors:
            q = self._map(_divided if divides else multiply, (q, factor.broadcast_to(q.shape)), q.dtype, instructions)
        if self.found.chain.gate:
            q = self._map(multiply, (q, self._stretched(peak, q.shape)), q.dtype, instructions)
        elif self._has_equal_scores_when_blind():  # A query that sees no key has equal scores, and no gradient.
            operands = q, self._stretched(peak, q.shape), self.found.chain.hiding / 2
            q = self._map(_unless_blind, operands, q.dtype, instructions)
        return q

    def _has_equal_scores_when_blind(self) -> bool:
        chain = self.found.chain
        return chain.hiding > -math.inf and not (chain.fills_may_count or self.found.softmax.is_masked)

    def _calls(self, q: View, k: View, v: View, bias: View | None) -> AttentionCalls | OwnAttention:
        """The faster kind that takes it."""
        scale, dropout, reasons = self.found.chain.scale * math.prod(self._factors), self.found.softmax.dropout, []
        if not is_usual_scale(scale):
            raise NoMatch("its scale is too large or too small")
        is_training = self.found.backward is not None
        own = OwnAttention(q, k, v, bias, scale, dropout, choice=self._choice)
        options: list[AttentionCalls | OwnAttention] = [own]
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
        if self.found.softmax.dropout:
            return "cuDNN would drop other weights than an eager call"
        if self.found.chain.masks or self._choice:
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
        at, copy = self.search.writer(view)
        is_same = type(copy) is Map and copy.is_copy and [x.dtype for x in copy.reads] == [view.dtype]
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
        """What the chain makes of scores of 0, less each row's maximum; and that maximum, or the gate's."""
        chain, dtype = self.found.chain, self.found.dtype
        if not (chain.adds or chain.masks):
            return None, None
        shape = self._shape_of_bias()

        def beside(view: View) -> View:
            return self._stretched(self._beside_scores(view), shape)

        bias: Any = 0.0
        for step, scores in chain.steps:
            operands = [bias if x == scores else beside(x) if type(x) is View else x for x in step.operands]
            at, writer = self.search.writer(step.writes[0])
            kind = float16 if self._choice and step.writes[0].dtype == float16 else float32  # It must overflow alike.
            edits[at] = [Map(step.formula, tuple(operands), (bias := dense_view(shape, kind),), step.line), writer]
        peak = self._row_maxima(bias := _in_four_axes(bias), instructions)
        hiding = _LOWEST if chain.adds and not chain.gate else HIDING / 2  # A mask hides any score, however large.
        if chain.masks and self._choice:
            fill = chain.hiding / 2 if self.found.softmax.is_masked else -math.inf
            bias = self._map(_lifted_unless_filled, (bias, peak, hiding, fill), dtype, instructions)
        else:
            bias = self._map(_lifted, (bias, peak, hiding), dtype, instructions)
        for mask, shows in chain.masks if chain.fills_may_count else ():
            operands = [dense_view(shape, dtype).on(bias.buffer), beside(mask), int(shows)]
            bias = _in_four_axes(self._map(_marked, tuple(operands), dtype, instructions))
        if chain.gate:
            gate = self._map(COPY, (beside(chain.gate),), float32, instructions)
            peak = self._row_maxima(_in_four_axes(gate), instructions)
        return bias, peak

    def _shape_of_bias(self) -> Shape:
        chain, heads = self.found.chain, len(self.finest) - 1
        others = [view for step, scores in chain.steps for view in step.reads if view != scores]
        if self.scores.a.dtype != self.found.dtype and not all(map(self._is_narrow, others)):
            raise NoMatch("its scores and its bias are in float32")
        varying = {heads + 1, heads + 2}.union(*[self._beside_scores(view).axes for view in others])
        if min(varying) < heads:  # The kernels can repeat some samples' biases in turn, but a formula cannot.
            varying.update(range(0 if chain.gate or self._has_equal_scores_when_blind() else min(varying), heads))
        return tuple([n if axis in varying else 1 for axis, n in enumerate((*self.finest, *self.sides))])

    def _row_maxima(self, view: View, instructions: list[Instruction]) -> View:
        peak = self._stretched(dense_view((*view.shape[:3], 1), float32), view.shape)
        instructions.append(Reduce("max", view, peak, 1, self.line))
        return peak

    def _beside_scores(self, view: View) -> View:
        """One of the chain's operands, with the finest axes and a row for each query."""
        if self.found.softmax.is_turned:
            return transposed(_refined(view, (*self.finest, *self.sides[::-1])))
        return _refined(view, (*self.finest, *self.sides))


def _choice(found: Attention) -> Choice | None:
    """None if a bias that hides can stand for the masks."""
    chain, softmax = found.chain, found.softmax
    is_needed = -math.inf in chain.fills or chain.fills_may_count or softmax.is_masked or softmax.zeroes_nan
    return Choice(softmax.zeroes_blind, softmax.zeroes_nan) if is_needed else None


def _in_four_axes(whole: View) -> View:
    return dense_view((math.prod(whole.shape[:-3]), *whole.shape[-3:]), whole.dtype).on(whole.buffer)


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
