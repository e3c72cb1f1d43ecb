"""Lets a product add itself to a gradient from earlier calls, which then stays where it is from call to call."""

from collections.abc import Mapping

from dynchain.backends.ir.program import Program
from dynchain.backends.ir.views import Storage
from dynchain.compiler.analysis.placement import Users
from dynchain.compiler.passes.products import add_in_product, adds_whole_arrays, product_behind


def totals(program: Program, spent: Mapping[int, int]) -> Program:
    """`spent` has, for some outputs by number, the address of an input that they may be written over."""
    users, outputs = Users(program), [view.buffer for view in program.outputs]
    for number, address in spent.items():
        result = outputs[number]
        if not result.is_temporary or outputs.count(result) > 1 or len(users.of[result]) != 1:
            continue
        (at,) = users.of[result]
        if not adds_whole_arrays(add := users[at]):
            continue
        earlier, term = sorted(add.reads, key=lambda view: view.buffer.is_temporary)
        total = earlier.buffer
        is_spent = (total.storage, total.address, users.of[total]) == (Storage.FIXED, address, {at})
        if is_spent and (source := product_behind(users, term, at)) is not None:
            add_in_product(users, source, at, total)
    return users.program()
