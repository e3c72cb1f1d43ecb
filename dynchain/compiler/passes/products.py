"""Makes fewer and larger matrix products, and lets them do the additions that follow.

Operands that have to lie side by side are copied there, and `layout` then drops whichever copies it can.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from dynchain.backends.array_ops import COPY
from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Call, Instruction, Map, Matmul, Program, instruction
from dynchain.backends.ir.views import Buffer, View, new_view, view_of
from dynchain.compiler.analysis.costs import LAUNCH
from dynchain.compiler.analysis.order import Graph, Writes
from dynchain.compiler.analysis.placement import Users
from dynchain.compiler.passes.layout import layout
from dynchain.utils._dtypes import accumulator, float16

_FILLS_THE_CARD = 1e11
"""Operations. A product with more gains nothing from company."""
_MOST_BYTES = 128 << 20


def products(program: Program, saves_memory: bool = False) -> Program:
    """A joined sum, such as a weight's gradient from many uses, holds the operands of all its terms at once."""
    return _accumulate(layout(_share_operands(program if saves_memory else layout(_join_sums(program)))))


def _is_plain(each: Any) -> bool:
    """A product of two matrices that fills a temporary."""
    if type(each) is not Matmul or each.accumulates or not len(each.a.shape) == len(each.b.shape) == 2:
        return False
    return each.result.buffer.is_temporary and each.result.is_whole and each.operations < _FILLS_THE_CARD


def _by_position(each: Any) -> bool:
    """Whether it is a Map whose views are whole temporaries in one layout, so that shapes play no part."""
    if type(each) is not Map or len(each.reads) < len(each.operands):
        return False
    views = each.reads + each.writes
    return all(view.buffer.is_temporary and view.is_whole and view.strides == views[0].strides for view in views)


def is_addition(each: Any) -> bool:
    is_binary = type(each) is Map and len(each.reads) == len(each.operands) == 2
    return is_binary and each.formula.results == (scalar.add(*each.formula.operands),)


def adds_whole_arrays(each: Any) -> bool:
    """Whether it adds two whole buffers, which have the layout and the dtype of its result."""
    return is_addition(each) and all(x.is_whole and x[2:] == each.writes[0][2:] for x in each.reads + each.writes)


def is_sum(each: Any) -> bool:
    """Whether it does so with temporaries alone."""
    return adds_whole_arrays(each) and all(view.buffer.is_temporary for view in each.reads + each.writes)


def _sole_source(users: Users, view: View, reader: int) -> int | None:
    """The position of the instruction that makes `view` for `reader` alone."""
    others = users.of[view.buffer] - {reader}
    if (
        len(others) != 1
        or view.buffer in users.outputs
        or [x.buffer for x in users[reader].reads].count(view.buffer) > 1
    ):
        return None
    (at,) = others
    return at if at < reader and [x.buffer for x in users[at].writes] == [view.buffer] else None


def _side_by_side(views: Sequence[View], axis: int) -> View | None:
    """The view that has `views` one after another along `axis`, if they lie so."""
    first = views[0]
    starts = itertools.accumulate([view.shape[axis] for view in views], initial=0)
    shape = (*first.shape[:axis], sum(view.shape[axis] for view in views), *first.shape[axis + 1 :])
    whole = view_of(first.buffer, first.offset, shape, first.strides, first.dtype)
    parts = [whole.narrowed(axis, *span) for span in itertools.pairwise(starts)]
    return whole if parts == list(views) and first.strides[axis] and not _folds(whole) else None


def _folds(view: View) -> bool:
    """Whether rows run into each other."""
    (inner, length), (outer, _) = (sorted(zip(view.strides, view.shape)) * 2)[:2]
    return len(view.shape) == 2 and inner > 0 and inner * length > outer


class _Joined:
    """One array for `views` along `axis`. `pairs` has each with its part of that, unless they lie so already."""

    def __init__(self, views: Sequence[View], axis: int, may_be_there: bool = True) -> None:
        self.pairs: list[tuple[View, View]] = []
        if not (may_be_there and (whole := _side_by_side(views, axis))):
            first, starts = views[0], list(itertools.accumulate([view.shape[axis] for view in views], initial=0))
            shape = (*first.shape[:axis], starts[-1], *first.shape[axis + 1 :])
            by_columns = len(shape) == 2 and first.strides[0] == 1 and first.strides[1] > 1
            whole = new_view(
                shape, (1,) if len(shape) == 1 else (1, shape[0]) if by_columns else (shape[1], 1), first.dtype
            )
            self.pairs = [(view, whole.narrowed(axis, *span)) for view, span in zip(views, itertools.pairwise(starts))]
        self.whole: View = whole

    @property
    def is_aligned(self) -> bool:
        """The fast kernels need that."""
        unit = self.whole.dtype.itemsize
        return not any(n % 16 for n in (self.whole.start, max(self.whole.strides) * unit)) or len(self.whole.shape) == 1

    def cost(self, users: Users, leaving: Sequence[int]) -> int:
        """Of the copies that will remain."""
        seen: set[Buffer] = set()
        copied = 0
        for view, part in self.pairs:
            is_free = view.buffer not in seen and view.buffer not in users.outputs
            copied += 0 if is_free and users.moved(view, part, leaving) is not None else 2 * view.nbytes
            seen.add(view.buffer)
        return copied + LAUNCH * bool(copied)

    def gathering(self, line: str) -> list[Instruction]:
        return [Map(COPY, (view,), (part,), line) for view, part in self.pairs]


def _kind(product: Matmul) -> tuple[Any, ...]:
    by_rows = [view.strides[1] == 1 for view in (product.a, product.b, product.result)]
    return product.settings, product.a.dtype, product.result.dtype, *by_rows


def _join_sums(program: Program) -> Program:
    """`a1 @ b1 + a2 @ b2` is one product along a longer inner axis: a weight's gradients over time steps, say."""
    users, writes = Users(program), Writes(program.instructions)
    inserted: dict[int, list[Instruction]] = {}
    visited: set[int] = set()
    outputs = set(users.outputs)
    for root in reversed(range(len(program.instructions))):
        if root in visited or not is_sum(users.instructions[root]):
            continue
        sums, terms = _terms(users, root)
        visited.update(sums)
        alike = collections.defaultdict(list)
        for term in terms:
            product: Any = users[term[1][0]] if term[1] else None
            if (
                _is_plain(product)
                and not product.bias
                and term[0].dtype in (product.result.dtype, accumulator(product.result.dtype))
                and all(writes.is_unchanged(x, term[1][0], root) for x in product.reads)
            ):
                alike[_kind(product), product.result.shape].append(term)
        joining = sorted(max([[], *alike.values()], key=lambda each: len(each)), key=lambda term: term[1][0])
        if len(joining) > 1 and (joined := _one_product(users, [chain[0] for _, chain in joining])):
            (*copies, product), (total, chain), add = joined, joining[-1], users[root]
            rest = [view for view, chain in terms if not any(chain is own for _, own in joining)]
            casts = [users[at] for at in chain[1:]]
            if product.result.dtype == float16:  # Joined terms may overflow it where no sum of an eager call does.
                widens = bool(casts or rest)
            else:  # bfloat16 has the range, so only where the wide sum is stored in any case.
                widens = bool(casts) and not rest and add.writes[0].buffer in outputs
            if widens:
                total, casts = new_view(total.shape, total.strides, accumulator(total.dtype)), []
                result = product.result._replace(buffer=total.buffer, dtype=total.dtype)
                product = dataclasses.replace(product, result=result)
            inserted[root] = [*copies, product, *casts, *_adding(add, total, rest)]
            for at in (*sums, *[at for _, chain in joining for at in chain]):
                users[at] = None
            # What the new instructions read must not seem to have one reader fewer.
            for view in (view for each in inserted[root] for view in each.reads):
                users.outputs.add(view.buffer)
    return program.with_instructions(
        each for at, kept in enumerate(users.instructions) for each in inserted.get(at, [kept])
    )


def _terms(users: Users, root: int) -> tuple[list[int], list[tuple[View, list[int]]]]:
    """The additions under `root`, and their terms, each with the positions of its sole source and any cast of that."""
    sums, terms, pending = [], [], [root]
    while pending:
        sums.append(at := pending.pop())
        for view in users[at].reads:
            source = _sole_source(users, view, at)
            if source is not None and is_sum(users[source]) and _has_settled_operands(users, source):
                pending.append(source)
                continue
            chain = [] if source is None else [source]
            cast: Any = chain and users[chain[0]]
            if _by_position(cast) and cast.is_copy and cast.reads[0].dtype.itemsize < view.dtype.itemsize:
                inner = _sole_source(users, cast.reads[0], chain[0])
                chain = [] if inner is None else [inner, *chain]
            terms.append((view, chain))
    return sums, terms


def _has_settled_operands(users: Users, at: int) -> bool:
    return all(position < at for view in users[at].reads for position, _ in users.writes_to(view.buffer))


def _one_product(users: Users, positions: list[int]) -> list[Any] | None:
    parts: list[Any] = [users[at] for at in positions]
    a, b, last = _Joined([each.a for each in parts], 1), _Joined([each.b for each in parts], 0), parts[-1]
    saved = (len(parts) - 1) * (2 * last.result.nbytes + LAUNCH)
    held = a.whole.nbytes + b.whole.nbytes
    if not (a.is_aligned and b.is_aligned) or held > min(4 * saved, _MOST_BYTES):
        return None
    if a.cost(users, positions) + b.cost(users, positions) >= saved:
        return None
    return [*a.gathering(last.line), *b.gathering(last.line), dataclasses.replace(last, a=a.whole, b=b.whole)]


def _adding(add: Any, first: View, others: list[View]) -> list[Instruction]:
    """Instructions that leave the sum where `add` did. On the way it has the dtype of `first`."""
    (result,) = add.writes
    total, instructions = result.on(first.buffer)._replace(dtype=first.dtype), list[Instruction]()
    for view in others:
        instructions.append(
            Map(add.formula, (total, result.on(view.buffer)), (total := total.on(Buffer(total.nbytes)),), add.line)
        )
    return (
        [*instructions, Map(COPY, (total,), (result,), add.line)]
        if not others
        else [
            *instructions[:-1],
            instructions[-1].with_views(lambda view: view, lambda view: result),
        ]
    )


@instruction
class _Bundle(Instruction):
    """Products that have been brought together, and are yet to be joined."""

    parts: tuple[Matmul, ...]

    def __post_init__(self) -> None:
        self._set(
            reads=tuple([x for part in self.parts for x in part.reads]), writes=tuple([x.result for x in self.parts])
        )


def _share_operands(program: Program) -> Program:
    """Independent products with one operand in common, such as those of q, k and v, become one."""
    users, writes = Users(program), Writes(program.instructions)
    graph = Graph(program.instructions, program.outputs)
    position = {each: at for at, each in enumerate(program.instructions)}
    sharing: dict[Any, list[int]] = collections.defaultdict(list)
    each: Any
    for at, each in enumerate(program.instructions):
        if _is_plain(each) and len(writes.to(each.result.buffer)) == 1:
            versions = [(view, writes.latest(view, at)[0]) for view in each.reads]
            sharing[1, _kind(each), versions[0], each.bias is None].append(at)
            sharing[0, _kind(each), *versions[1:]].append(at)
    joined: dict[Instruction, tuple[list[Instruction], dict[Buffer, View]]] = {}
    for (axis, *_), nodes in sorted(sharing.items(), key=lambda item: -len(item[1])):
        nodes = [node for node in nodes if graph.find(node) == node and type(graph.nodes[node]) is Matmul]
        while len(nodes) > 1:
            first, *others = sorted(nodes, key=graph.position.__getitem__)
            nodes = []
            for node in others:
                bundle: Any = graph.nodes[first]
                parts: Any = (*getattr(bundle, "parts", [bundle]), graph.nodes[node])
                earlier, later = sorted((first, node), key=graph.position.__getitem__)
                plan = "" if graph.are_neighbours(earlier, later) else graph.plan_merge(earlier, later)
                if isinstance(plan, str) or not _pays(users, parts, axis, [position[part] for part in parts]):
                    nodes.append(node)
                else:
                    graph.merge(earlier, later, merged := _Bundle(parts), plan)
                    first, joined[merged] = earlier, _shared(users, parts, axis)
            if len(nodes) == len(others) > 8:  # A recurrence, in which each depends on the one before.
                break
    instructions = graph.instructions()
    homes = {buffer: view for each in instructions if each in joined for buffer, view in joined[each][1].items()}

    def at_home(view: View) -> View:
        home = homes.get(view.buffer)
        return view if home is None else View(home.buffer, home.offset + view.offset, *view[2:])

    expanded = [new for each in instructions for new in (joined[each][0] if each in joined else [each])]
    return program.with_instructions(expanded).with_views(at_home)


def _arranged(parts: Sequence[Any], axis: int) -> tuple[list[Any], _Joined, _Joined]:
    """The parts in the order in which their own operands lie, those joined, and their results joined."""
    own = [each.b if axis else each.a for each in parts]
    if len({view.buffer for view in own}) == 1:
        own, parts = zip(*sorted(zip(own, parts), key=lambda pair: pair[0].offset))  # type: ignore[assignment]
    return list(parts), _Joined(own, axis), _Joined([each.result for each in parts], axis, False)


def _pays(users: Users, parts: Sequence[Any], axis: int, positions: list[int]) -> bool:
    parts, operand, result = _arranged(parts, axis)
    if not (operand.is_aligned and result.is_aligned) or operand.whole.nbytes + result.whole.nbytes > _MOST_BYTES:
        return False
    saved = (len(parts) - 1) * ((parts[0].a if axis else parts[0].b).nbytes + LAUNCH)
    if len(parts) > 4:  # Enough has been seen of them, and looking at all again would take quadratic time.
        return saved > operand.whole.nbytes + result.whole.nbytes or _pays(users, parts[-3:], axis, positions)
    return operand.cost(users, positions) + (0 if _is_stacked(result) else result.cost(users, positions)) < saved


def _is_stacked(result: _Joined) -> bool:
    """Whether each part is as dense as it was, so that nobody can tell that it has moved."""
    return all(view.strides == part.strides and part.offset % 16 == 0 for view, part in result.pairs)


def _shared(users: Users, parts: Sequence[Any], axis: int) -> tuple[list[Instruction], dict[Buffer, View]]:
    """The instructions, and where the results that need no copy now lie."""
    parts, operand, result = _arranged(parts, axis)
    first = parts[0]
    product = dataclasses.replace(first, result=result.whole, **{"b" if axis else "a": operand.whole})
    instructions = operand.gathering(first.line)
    if axis and first.bias:
        bias = _Joined([each.bias for each in parts], 0, False)
        instructions, product = instructions + bias.gathering(first.line), dataclasses.replace(product, bias=bias.whole)
    if _is_stacked(result):
        return [*instructions, product], {view.buffer: part for view, part in result.pairs}
    return [*instructions, product, *[Map(COPY, (part,), (view,), first.line) for view, part in result.pairs]], {}


def product_behind(users: Users, term: View, at: int) -> int | None:
    """The position of a product that makes `term` for the sum at `at` alone, and so could do that addition."""
    if not term.buffer.is_temporary or (source := _sole_source(users, term, at)) is None:
        return None
    product = users[source]
    is_fit = type(product) is Matmul and not product.accumulates and product.result.is_whole
    return source if is_fit and product.writes[0].dtype == term.dtype else None


def add_in_product(users: Users, source: int, at: int, total: Buffer) -> None:
    """The product at `source` adds itself to `total`, which takes the place of the result of the sum at `at`."""
    product: Any = users[source]
    result, users[at] = users[at].writes[0].buffer, None
    users[source] = dataclasses.replace(product, result=product.result.on(total), accumulates=True)
    users.rename(result, total)


def _accumulate(program: Program) -> Program:
    """A product that is only added to a result from a library adds itself to that."""
    users = Users(program)
    for at in range(len(program.instructions)):
        if not is_sum(add := users[at]):
            continue
        number = max((0, 1), key=lambda i: _sole_source(users, add.reads[i], at) or -1)
        total, result = add.reads[1 - number].buffer, add.writes[0].buffer
        if (later := product_behind(users, add.reads[number], at)) is None or total in users.outputs:
            continue
        earlier = users.of[total] - {at}
        if not earlier or max(earlier) >= later or len(users.writes_to(result)) > 1:
            continue
        if all(isinstance(users[i], (Matmul, Call)) for i, _ in users.writes_to(total)):
            add_in_product(users, later, at, total)
    return users.program()
