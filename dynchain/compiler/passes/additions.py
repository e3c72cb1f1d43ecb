"""Lets a product do an addition that `fuse` has left with a launch of its own.

`products` cannot tell that: a sum with a formula's result mostly joins that formula's kernel, or its reader's.
"""

from typing import Any

from dynchain.backends.array_ops import add
from dynchain.backends.ir.program import Group, Instruction, Map, Program
from dynchain.backends.ir.views import new_view
from dynchain.compiler.analysis.order import Writes
from dynchain.compiler.analysis.placement import Users
from dynchain.compiler.passes.products import add_in_product, is_addition, product_behind
from dynchain.compiler.passes.thin_products import sum_of_products
from dynchain.compiler.passes.tile import keep_in_registers
from dynchain.utils._dtypes import float16


def additions(program: Program) -> Program:
    if not any(map(_only_adds, program.instructions)):
        return program
    program = _products_last(keep_in_registers(program))
    users, writes = Users(program), Writes(program.instructions)
    for at, each in enumerate(program.instructions):
        if not _is_one_sum(each) or len(each.reads) > 2 or min(users.of[users[at].writes[0].buffer]) < at:
            continue
        for term, total in (users[at].reads, users[at].reads[::-1]):
            earlier = users.of[total.buffer] - {at}
            if not total.buffer.is_temporary or total.buffer in users.outputs or max(earlier, default=at) >= at:
                continue
            if (source := product_behind(users, term, at)) is None or source in earlier:
                continue
            # The product may have to wait until the others have done with the array that it adds to.
            if not (waits := max(earlier) > source) or _may_wait(users, writes, source, at):
                add_in_product(users, source, at, total.buffer)
                if waits:
                    users[at], users[source] = users[source], None
                break
    return users.program()


def _only_adds(each: Any) -> bool:
    return type(each) is Group and each.tiling is None and all(map(is_addition, each.members))


def _is_one_sum(each: Any) -> bool:
    """Whether it stores a temporary, and nothing else, that has each of some whole buffers as a term once."""
    if not _only_adds(each) or len(each.reads) != len(each.members) + 1 or each.writes != each.members[-1].writes:
        return False
    (result,), inner = each.writes, [member.writes[0] for member in each.members]
    are_alike = all(view[2:] == result[2:] for view in (*each.reads, *inner))
    return are_alike and result.buffer.is_temporary and all(view.is_whole for view in each.reads + each.writes)


def _may_wait(users: Users, writes: Writes, source: int, until: int) -> bool:
    """Whether nothing changes the product's operands meanwhile. `writes` knows foreign work, but not the edits."""
    operands = users[source].reads
    is_changed = any(source < at <= until for view in operands for at, _ in users.writes_to(view.buffer))
    return not is_changed and all(writes.is_unchanged(view, source, until) for view in operands)


def _products_last(program: Program) -> Program:
    """Parts a product from a sum of many terms. The others may then be added in the kernel that makes one of them."""
    users, writes, instructions = Users(program), Writes(program.instructions), list[Instruction]()
    each: Any
    for at, each in enumerate(program.instructions):
        terms = each.reads if _is_one_sum(each) and len(each.reads) > 2 else ()
        if terms and terms[0].dtype == float16:  # In another order, a partial sum could overflow.
            terms = tuple([term for term in terms if term in each.members[-1].reads])
        sources = {source: term for term in terms if (source := product_behind(users, term, at)) is not None}
        if sources and _may_wait(users, writes, last := max(sources), at):
            (result,), others = each.writes, tuple([term for term in each.reads if term != sources[last]])
            rest = new_view(*result[2:])
            first = Map(sum_of_products(0, len(others)), others, (rest,), each.line)
            second = Map(add, (rest, sources[last]), (result,), each.line)
            instructions += [Group(result.shape, (member,)) for member in (first, second)]
        else:
            instructions.append(each)
    return program.with_instructions(instructions)
