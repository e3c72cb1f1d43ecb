"""Finds attention that was written out: two products around a softmax of scaled and masked scores, and its gradient."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Map, Matmul, Program, Reduce
from dynchain.backends.ir.scalar import Expr
from dynchain.backends.ir.views import View
from dynchain.backends.specs.spelled_out import Dropout, dropout_in
from dynchain.compiler.analysis.order import Writes, readers
from dynchain.compiler.analysis.softmax import Softmax, is_plain
from dynchain.utils._dtypes import is_bfloat16, is_floating, is_half

HIDING = -9984
"""A score up to this, which is -1e4 in bfloat16, gets no weight beside an ordinary one."""
NOT_HALF = "it is not in half precision"
NEEDED = "its scores or weights are needed for something else, or their gradient is not the usual one"
_MOST_STEPS = 96
"""Between the two products."""


class NoMatch(Exception):
    """Its argument, if it has one, tells the user why."""


def _require(condition: Any, *reason: str) -> None:
    if not condition:
        raise NoMatch(*reason)


@contextlib.contextmanager
def because(reason: str) -> Iterator[None]:
    try:
        yield
    except NoMatch as error:
        raise NoMatch(*(error.args or (reason,))) from None


class Chain:
    """Maps that take scores s to `scale * s + bias`, or to at most `hiding` wherever one of the `masks` says so.

    Each of the `steps` comes with the view by which it reads the scores. A mask is a view, and the value that shows.
    The `factors` are the part of the scale that is data: each is one cell, with whether it divides.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[Map, View]] = []
        self.scale, self.adds, self.hiding = 1.0, False, -math.inf
        self.factors: list[tuple[View, bool]] = []
        self.masks: set[tuple[View, bool]] = set()

    def is_undone_by(self, adjoint: "Chain") -> bool:
        has_factors = collections.Counter(adjoint.factors) == collections.Counter(self.factors)
        return has_factors and math.isclose(adjoint.scale, self.scale) and adjoint.masks == self.masks


class Backward(NamedTuple):
    """The position of the product of gy and v; and the products that give the gradients of q, k and v, if any do.

    Each of those comes with whether it gives the transpose. The `holders` have the gradient of the softmax's input.
    """

    first: int
    gy: View
    gradients: tuple[tuple[int, bool] | None, ...]
    holders: list[View]


class Attention(NamedTuple):
    scores: int
    mixing: int
    """The positions of the two products."""
    dtype: numpy.dtype
    """Of the result, which float32 products may only pass on to a cast."""
    chain: Chain
    dropout: Dropout | None
    backward: Backward | None


def is_product(each: Map) -> bool:
    """Whether it multiplies its two operands."""
    return len(each.operands) == 2 and each.formula.results == (scalar.multiply(*each.formula.operands),)


def transposed(view: View) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:-2], *shape[:-3:-1]), strides=(*strides[:-2], *strides[:-3:-1]))


class Search:
    def __init__(self, program: Program) -> None:
        self.instructions: Any = program.instructions
        self.writes, self.readers = Writes(program.instructions), readers(program.instructions)
        self._outputs = {view.buffer for view in program.outputs}

    def candidates(self) -> Iterator[tuple[int, int, list[View]]]:
        """Two stacked products with a maximum between them, and what each such maximum is taken of."""
        taken = dict[View, set[Dropout | None]]()  # Backward's products come from the same maximum.
        for at, each in enumerate(self.instructions):
            if type(each) is not Matmul or len(each.a.shape) != 3 or each.a.shape[2] < 2:
                continue
            behind = [(i, self.instructions[i]) for i in self._behind(each.a)]
            peaks = [x.source for _, x in behind if type(x) is Reduce and x.name == "max"]
            peaks = [x for x in peaks if x.size == each.a.size]
            firsts = [i for i, x in behind if type(x) is Matmul and x.result.shape == each.a.shape]
            if not (peaks and firsts):
                continue
            # `F.forget` may drop the same weights out a second time.
            dropouts = {dropout_in(x) for _, x in behind if type(x) is Map}
            if peaks[-1] not in taken or (len(firsts) == 1 and not dropouts <= taken[peaks[-1]]):
                taken.setdefault(peaks[-1], set()).update(dropouts)
                yield firsts[-1], at, peaks

    def _behind(self, view: View) -> list[int]:
        """The positions of the formulas and reductions that lead to a view, and of what those start from."""
        found, pending = set[int](), collections.deque([view])
        sizes = view.size, view.size // view.shape[2]
        while pending and len(found) < _MOST_STEPS:  # The nearest first, since a bias may have a long history.
            buffer = pending.popleft().buffer
            for at, _ in self.writes.to(buffer)[-1:] if buffer.is_temporary else ():
                if at not in found and type(each := self.instructions[at]) in (Map, Reduce):
                    pending += [x for x in each.reads if x.size in sizes]
                found.add(at)
        return sorted(found)

    def source(self, view: View, kind: type) -> tuple[int, Any]:
        """The one instruction that writes to a temporary."""
        writes = self.writes.to(view.buffer)
        _require(len(writes) == 1 and type(self.instructions[writes[0][0]]) is kind)
        _require(is_plain(writes[0][1]))
        return writes[0][0], self.instructions[writes[0][0]]

    def _product(self, at: int) -> Matmul:
        product = self.instructions[at]
        _require(type(product) is Matmul and not product.bias and not product.accumulates)
        _require({len(view.shape) for view in product.reads} == {3} and product.a.dtype == product.result.dtype)
        self.source(product.result, Matmul)
        return product

    def _uncast(self, view: View) -> View:
        with contextlib.suppress(NoMatch):
            found = self.source(view, Map)[1]
            if found.is_copy and found.reads and is_floating(found.reads[0].dtype) and is_plain(found.reads[0]):
                return self._uncast(found.reads[0])
        return view

    def ending_at(self, at: int, peaks: list[View]) -> Attention:
        mixing = self.instructions[at]
        _require(is_half(half := self._precision(mixing.result)), NOT_HALF)
        with because("its weights are more than a softmax along the keys and a dropout with no seed or mask given"):
            x, softmax = self._softmax_behind(self._product(at).a, peaks)
        with because("its scores are more than scaled, and then masked or given a bias"):
            first, chain = self._chain_to(x, at)
        with because(NEEDED):
            return Attention(first, at, half, chain, softmax.dropout, self._backward(first, at, softmax, chain))

    def _precision(self, view: View) -> numpy.dtype:
        """In float16, the scores' gradient would lose the range that float32 products give it."""
        uses = [self.instructions[at] for at in self._reading(view)]
        is_cast = len(uses) == 1 and type(uses[0]) is Map and uses[0].is_copy and not is_half(view.dtype)
        is_hidden = view.buffer.is_temporary and view.buffer not in self._outputs
        return narrow if is_cast and is_hidden and is_bfloat16(narrow := uses[0].writes[0].dtype) else view.dtype

    def _softmax_behind(self, weights: View, peaks: list[View]) -> tuple[View, Softmax]:
        for x in map(self._uncast, filter(is_plain, peaks)):
            if (softmax := Softmax(self.instructions, self.writes, x, weights.shape[2])).is_in(weights):
                return x, softmax
        raise NoMatch

    def _chain_to(self, x: View, last: int) -> tuple[int, Chain]:
        chain, steps, mixing = Chain(), [], self.instructions[last]
        while len(writes := self.writes.to(x.buffer)) == 1 and type(self.instructions[writes[0][0]]) is Map:
            step = self.source(x, Map)[1]
            x = self._scores_among(step.reads, x.size)
            steps.append((step, x))
        first = self.source(x, Matmul)[0]
        _require(self._product(first).result.shape == mixing.a.shape and x.dtype == mixing.a.dtype)
        for step, scores in reversed(steps):
            self._extend(chain, step, scores, True)
            at = self.source(step.writes[0], Map)[0]
            _require(all(self.writes.is_unchanged(view, at, last) for view, _ in (*chain.factors, *chain.masks)))
        _require(0 < chain.scale < math.inf)
        _require(not chain.adds or chain.hiding == -math.inf, "a bias might be as low as its mask, which is finite")
        return first, chain

    def _scores_among(self, views: tuple[View, ...], size: int) -> View:
        full = [view for view in views if view.size == size and is_plain(view) and is_floating(view.dtype)]
        full = [view for view in full if self._constant(view) is None]
        _require(len(full) == 1)
        return full[0]

    def _constant(self, operand: Any) -> float | None:
        if type(operand) is not View:
            return float(operand)
        writes = self.writes.to(operand.buffer)
        if operand.buffer.is_temporary and len(writes) == 1 and writes[0][1].is_whole:
            found = self.instructions[writes[0][0]]
            if type(found) is Map and (found.is_copy or is_product(found)) and is_floating(operand.dtype):
                factors: Any = list(map(self._constant, found.operands))
                with numpy.errstate(over="ignore"):
                    return None if None in factors else float(operand.dtype.type(math.prod(factors)))
        return None

    def _extend(self, chain: Chain, step: Map, scores: View, is_forward: bool) -> None:
        _require(len(step.writes) == 1 and is_floating(step.writes[0].dtype) and is_plain(step.writes[0]))
        values = dict(zip(step.formula.operands, step.operands))

        def has_scores(expr: Expr) -> bool:
            return any(values.get(node) == scores for node in scalar.ordered((expr,)))

        def constant(expr: Expr) -> float:
            value = None if expr.op else self._constant(values.get(expr, expr.value))
            _require(value is not None)
            return value  # type: ignore[return-value]

        def visit(expr: Expr) -> None:
            if expr.op is None:
                return
            (inner, *others), name = [i for i, arg in enumerate(expr.args) if has_scores(arg)], expr.op.name
            _require(not others)
            visit(expr.args[inner])
            if name == "multiply" or (name == "divide" and inner == 0):
                _require(not (is_forward and chain.masks))
                given = values.get(expr.args[1 - inner])
                if type(given) is View and given.size == 1 and self._constant(given) is None:
                    chain.factors.append((given._replace(shape=(), strides=()), name == "divide"))
                else:
                    _require(factor := constant(expr.args[1 - inner]))
                    chain.scale *= factor if name == "multiply" else 1 / factor
            elif is_forward and (name == "add" or (name == "subtract" and inner == 0)):
                chain.adds = True
            else:
                _require(inner and name == ("select" if is_forward else "keep"))
                if is_forward:
                    _require((hiding := constant(expr.args[3 - inner])) <= HIDING)
                    chain.hiding = max(chain.hiding, hiding)
                condition, shows = expr.args[0], inner == 1
                if condition.op is scalar.logical_not:
                    condition, shows = condition.args[0], not shows
                _require(type(values.get(condition)) is View)
                chain.masks.add((values[condition], shows))

        _require(has_scores(step.formula.results[0]))
        visit(step.formula.results[0])
        chain.steps.append((step, scores))

    def _reading(self, view: View) -> list[int]:
        return sorted(set(self.readers.get(view.buffer, ())))

    def _backward(self, first: int, at: int, softmax: Softmax, chain: Chain) -> Backward | None:
        scores, mixing = self.instructions[first], self.instructions[at]
        others = [(i, self.instructions[i]) for i in self._reading(mixing.b) if i > at]
        starts = {i for i, each in others if type(each) is Matmul and each.b == transposed(mixing.b)}
        if not starts or (found := softmax.gradient(starts, self._reading)) is None:
            return None
        start, holders = found
        _require((gy := self._product(start).a).shape == mixing.result.shape)
        for gs in (end for holder in reversed(holders) for end in self._ends_of_adjoints(holder, [], chain)):
            gs = mixing.a._replace(buffer=gs.buffer, dtype=gs.dtype)
            of_scores = self._multiplying(gs, transposed(scores.b)), self._multiplying(transposed(gs), scores.a)
            if any(of_scores):
                break
        else:
            raise NoMatch
        gradients = *of_scores, self._multiplying(transposed(mixing.a), gy)
        positions = [start, *[each[0] for each in gradients if each]]
        unchanging = [scores.a, scores.b, mixing.b, *[view for view, _ in (*chain.masks, *chain.factors)]]
        _require(all(self.writes.is_unchanged(view, at, max(positions)) for view in unchanging))
        _require(at < min(positions) and self.writes.is_unchanged(gy, min(positions), max(positions)))
        return Backward(min(positions), gy, gradients, holders)

    def _ends_of_adjoints(self, gs: View, steps: list[tuple[Map, View]], chain: Chain) -> Iterator[View]:
        """Where the chain's adjoint leads from `gs`, to which `steps` have led. A trained bias's gradient forks off."""
        adjoint = Chain()
        with contextlib.suppress(NoMatch):
            self.source(gs, Map)
            for step, read in steps:
                self._extend(adjoint, step, read, False)
            if chain.is_undone_by(adjoint):
                yield gs
            for step in map(self.instructions.__getitem__, self._reading(gs)):
                with contextlib.suppress(NoMatch):
                    _require(
                        type(step) is Map and (read := self._scores_among(step.reads, gs.size)).buffer is gs.buffer
                    )
                    yield from self._ends_of_adjoints(step.writes[0], [*steps, (step, read)], chain)

    def _multiplying(self, a: View, b: View) -> tuple[int, bool] | None:
        for at in self._reading(a):
            for is_transposed, pair in enumerate([(a, b), (transposed(b), transposed(a))]):
                if type(each := self.instructions[at]) is Matmul and (each.a, each.b) == pair:
                    self._product(at)
                    return at, bool(is_transposed)
        return None
