"""Finds attention that was written out: two products around a softmax of scaled and masked scores, and its gradient."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Call, Instruction, Map, Matmul, Program, Reduce
from dynchain.backends.ir.views import Buffer, View
from dynchain.backends.specs.spelled_out import LONGEST_SOFTMAX, Dropout, dropout_in
from dynchain.compiler.analysis.chain import Chain
from dynchain.compiler.analysis.matrices import both_ways, is_plain, stacked, transposed
from dynchain.compiler.analysis.order import readers
from dynchain.compiler.analysis.origins import NoMatch, Origins, because, require
from dynchain.compiler.analysis.softmax import Softmax
from dynchain.utils._dtypes import float16, is_bfloat16, is_floating, is_half

NOT_HALF = "it is not in half precision"
NEEDED = "its scores or weights are needed for something else, or their gradient is not the usual one"
_MOST_STEPS = 96
"""Between the two products."""
_MOST_PIECES = 4


class Candidate(NamedTuple):
    """A product; a later one's position, and that one with the weights on the left; and what lies between."""

    first: Matmul
    last: int
    mixing: Matmul
    between: list[Instruction]
    normalized: list[View]


class Backward(NamedTuple):
    """The position of the product of gy and v; and the products that give the gradients of q, k and v, if any do.

    Each of those comes with where it puts that. The `holders` have the gradient of the softmax's input.
    """

    first: int
    gy: View
    gradients: tuple[tuple[int, View] | None, ...]
    holders: list[View]


class Attention(NamedTuple):
    first: int
    last: int
    scores: Matmul
    mixing: Matmul
    """The products at those two positions, as stacks with a row for each query."""
    dtype: numpy.dtype
    """Of the result, which float32 products may only pass on to a cast."""
    chain: Chain
    softmax: Softmax
    backward: Backward | None


class Search(Origins):
    def __init__(self, program: Program) -> None:
        super().__init__(program.instructions)
        self.readers = readers(program.instructions)
        self._outputs = {view.buffer for view in program.outputs}
        self._row_sizes: dict[int, set[int]] = {}
        """For the size of each array that may be scores, those to which one is reduced."""
        for each in program.instructions:
            if view := self._normalized_by(each):
                self._row_sizes.setdefault(view.size, set()).add(each.writes[0].size)

    def candidates(self) -> Iterator[Candidate]:
        """Two products with what may be a softmax between them."""
        taken = dict[Buffer, set[Dropout | None]]()  # Backward's products come from the same maximum.
        for at, each in enumerate(self.instructions if self._row_sizes else ()):
            for mixing in both_ways(stacked(each)) if type(each) is Matmul else ():
                source = self._copied_from(mixing.a)
                size = source.buffer.size // source.dtype.itemsize  # The weights may be a part of the softmax.
                if len(mixing.a.shape) != 3 or mixing.a.shape[2] < 2 or size not in self._row_sizes:
                    continue
                between = [self.instructions[i] for i in self._behind(mixing.a, size)]
                normalizers = [x for x in between if (view := self._normalized_by(x)) and view.size == size]
                normalized = [x.reads[0] for x in [x for x in normalizers if x.name == "max"] or normalizers]
                products = [x for x in between if type(x) is Matmul]
                if not (normalized and products and any(map(_exponentiates, between))):
                    continue
                firsts = [x for x in products if x.result.size == size] or products
                # `F.forget` may drop the same weights out a second time.
                dropouts, key = {dropout_in(x) for x in between if type(x) is Map}, normalized[-1].buffer
                if key not in taken or (len(firsts) == 1 and not dropouts <= taken[key]):
                    taken.setdefault(key, set()).update(dropouts)
                    if not self._is_of_a_classifier(found := Candidate(firsts[-1], at, mixing, between, normalized)):
                        yield found

    def _normalized_by(self, each: Instruction) -> View | None:
        """What it takes a maximum of, or a sum of exponentials, or a softmax that was too long to be spelled out."""
        if type(each) is Reduce:
            is_total = each.name == "sum" and _exponentiates(self.writer(each.source)[1])
            return each.source if is_total or each.name == "max" else None
        return each.inputs[0] if type(each) is Call and each.name == "softmax_forward" else None

    def _is_of_a_classifier(self, found: Candidate) -> bool:
        """Whether the second product is only the first one's backward, after a loss."""
        operands = [self._copied_from(view).buffer for view in (found.first.a, found.first.b, found.mixing.b)]
        if len(found.first.result.shape) > 2 or operands[2] not in operands[:2]:
            return False
        return not any(softmax.is_in(found.mixing.a) for softmax in self._softmaxes(found))

    def _copied_from(self, view: View) -> View:
        """Padding does not count."""
        writers = [self.instructions[at] for at, _ in self.writes.to(view.buffer)[: _MOST_PIECES + 1]]
        is_copy = view.buffer.is_temporary and all(type(each) is Map and each.is_copy for each in writers)
        sources = [source for each in writers for source in each.reads]
        return self._copied_from(sources[0]) if is_copy and len(sources) == 1 else view

    def _behind(self, view: View, size: int) -> list[int]:
        """The positions of the formulas and reductions that lead to a view, and of what those start from."""
        found, pending = set[int](), collections.deque([view])
        while pending and len(found) < _MOST_STEPS:  # The nearest first, since a bias may have a long history.
            buffer = pending.popleft().buffer
            for at, written in self.writes.to(buffer)[-_MOST_PIECES:] if buffer.is_temporary else ():
                each = self.instructions[at]
                if at not in found and (type(each) in (Map, Reduce) or self._normalized_by(each)):
                    pending += [x for x in each.reads if x.size in (size, written.size, *self._row_sizes[size])]
                found.add(at)
        return sorted(found)

    def _product(self, at: int) -> Matmul:
        product = self.instructions[at]
        require(not product.bias, "a product has a bias")
        require(not product.accumulates)
        product = stacked(product)
        require({len(view.shape) for view in product.reads} == {3} and product.a.dtype == product.result.dtype)
        require(self.writer(product.result)[1] and is_plain(product.result))
        return product

    def _uncast(self, view: View) -> View:
        with contextlib.suppress(NoMatch):
            found = self.step(view)[1]
            require(view.dtype != float16 or all(x.dtype == float16 for x in found.reads))  # That cast may overflow.
            if found.is_copy and found.reads and is_floating(found.reads[0].dtype) and is_plain(found.reads[0]):
                return self._uncast(found.reads[0])
        return view

    def attention(self, found: Candidate) -> Attention:
        last, mixing = found.last, found.mixing
        require(is_half(half := self._precision(mixing.result)), NOT_HALF)
        is_whole = found.first.result.size == found.normalized[0].size == mixing.a.size
        require(is_whole, "its scores or weights are padded, sliced or concatenated")
        with because("a product's result is only a part of an array"):
            self._product(last)
        with because(_why_no_softmax(found.between)):
            softmax = self._softmax(found)
        with because("its scores are more than scaled, given a bias and masked"):
            first, chain = self._chain_to(softmax.scores, last)
            scores = both_ways(self._product(first))[softmax.is_turned]
            require((scores.result.shape, scores.result.dtype) == (mixing.a.shape, mixing.a.dtype))
        require(not (chain.fills_may_count and softmax.is_masked), "the weights that it zeroes may count in the sum")
        with because(NEEDED):
            attention = Attention(first, last, scores, mixing, half, chain, softmax, None)
            return attention._replace(backward=self._backward(attention))

    def _precision(self, view: View) -> numpy.dtype:
        """In float16, the scores' gradient would lose the range that float32 products give it."""
        uses = [self.instructions[at] for at in self._reading(view)]
        is_cast = len(uses) == 1 and type(uses[0]) is Map and uses[0].is_copy and not is_half(view.dtype)
        is_hidden = view.buffer.is_temporary and view.buffer not in self._outputs
        return narrow if is_cast and is_hidden and is_bfloat16(narrow := uses[0].writes[0].dtype) else view.dtype

    def _softmaxes(self, found: Candidate) -> Iterator[Softmax]:
        """Those that the weights may be."""
        for view in found.normalized:
            if view.buffer.is_temporary and view.is_whole:
                for is_turned in (False, True):
                    yield Softmax(self, self._uncast(view), found.mixing.a.shape[1:], is_turned)

    def _softmax(self, found: Candidate) -> Softmax:
        for softmax in self._softmaxes(found):
            if softmax.is_in(found.mixing.a):
                return softmax
        for softmax in self._softmaxes(found):
            with contextlib.suppress(NoMatch):
                chain = self._chain_to(softmax.scores, found.last)[1]
                require(len(chain.masks) == 1)  # Of several, each would hide other keys.
                softmax.know_mask(*min(chain.masks), chain.hiding, found.last)
                if softmax.is_in(found.mixing.a):
                    return softmax
        raise NoMatch

    def _chain_to(self, x: View, last: int) -> tuple[int, Chain]:
        chain, steps = Chain(self, is_forward=True), []
        while type(self.writer(x)[1]) is Map:
            at, step = self.step(x)
            x = chain.scores_among(step.reads, x.size)
            steps.append((at, step, x))
        require(type(self.writer(x)[1]) is Matmul)
        for at, step, scores in reversed(steps):
            chain.extend(step, scores)
            needed = chain.needs + list(step.reads) * bool(chain.gate)
            require(all(self.writes.is_unchanged(view, at, last) for view in needed))
        chain.finish(last)
        return self.writer(x)[0], chain

    def _reading(self, view: View) -> list[int]:
        return sorted(set(self.readers.get(view.buffer, ())))

    def _products_with(self, view: View) -> Iterator[tuple[int, Matmul]]:
        """Those that read its buffer, each in both of the ways to write it."""
        for at in self._reading(view):
            if type(each := self.instructions[at]) is Matmul:
                yield from ((at, product) for product in both_ways(stacked(each)))

    def _backward(self, forward: Attention) -> Backward | None:
        _, at, scores, mixing, _, chain, softmax, _ = forward
        starts = {i: each for i, each in self._products_with(mixing.b) if i > at and each.b == transposed(mixing.b)}
        results = {i: each.result for i, each in starts.items()}
        if not starts or (found := softmax.gradient(results, self._reading)) is None:
            return None
        start, holders = found
        self._product(start)
        require((gy := starts[start].a).shape == mixing.result.shape)
        for gs in (end for holder in reversed(holders) for end in self._ends_of_adjoints(holder, [], chain)):
            gs = scores.result._replace(buffer=gs.buffer, dtype=gs.dtype)
            of_scores = self._multiplying(gs, transposed(scores.b)), self._multiplying(transposed(gs), scores.a)
            if any(of_scores):
                break
        else:
            raise NoMatch
        gradients = *of_scores, self._multiplying(transposed(mixing.a), gy)
        positions = [start, *[each[0] for each in gradients if each]]
        unchanging = [scores.a, scores.b, mixing.b, *chain.needs]
        require(all(self.writes.is_unchanged(view, at, max(positions)) for view in unchanging))
        require(at < min(positions) and self.writes.is_unchanged(gy, min(positions), max(positions)))
        return Backward(min(positions), gy, gradients, holders)

    def _ends_of_adjoints(self, gs: View, steps: list[tuple[Map, View]], chain: Chain) -> Iterator[View]:
        """Where the chain's adjoint leads from `gs`, to which `steps` have led. A trained bias's gradient forks off."""
        adjoint = Chain(self, is_forward=False)
        with contextlib.suppress(NoMatch):
            require(type(self.writer(gs)[1]) is Map)
            for step, read in steps:
                adjoint.extend(step, read)
            if chain.is_undone_by(adjoint):
                yield gs
            for each in map(self.instructions.__getitem__, self._reading(gs)):
                with contextlib.suppress(NoMatch):
                    require(type(each) is Map)
                    step = self.step(each.writes[0])[1]
                    require((read := adjoint.scores_among(step.reads, gs.size)).buffer is gs.buffer)
                    yield from self._ends_of_adjoints(step.writes[0], [*steps, (step, read)], chain)

    def _multiplying(self, a: View, b: View) -> tuple[int, View] | None:
        for at, each in self._products_with(a):
            if (each.a, each.b) == (a, b):
                self._product(at)
                return at, each.result
        return None


def _why_no_softmax(between: list[Instruction]) -> str:
    names = {each.name for each in between}
    if "softmax_forward" in names:
        return f"its softmax has over {LONGEST_SOFTMAX} keys"
    if "max" not in names:
        return "its softmax subtracts no maximum"
    if "sum" not in names:
        return "its weights are not divided by their sum before the second product"
    return (
        "its weights are more than a softmax along the keys, zeros for NaN or where `F.where` has masked the scores,"
        " and a dropout that has no seed or mask given, and whose rows are queries"
    )


def _exponentiates(each: Instruction | None) -> bool:
    if type(each) is Call:
        return each.name == "softmax_forward"
    return type(each) is Map and any(node.op is scalar.exp for node in scalar.ordered(each.formula.results))
