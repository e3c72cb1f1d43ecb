"""Lets a product add itself to a gradient from earlier calls, which then stays where it is from call to call."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Map, Matmul, Program
from dynchain.backends.ir.views import Storage
from dynchain.compiler.analysis.placement import Users


def totals(program: Program, homes: Mapping[int, int]) -> Program:
    """`homes` has, for some outputs by number, the address of an input that they may be written over."""
    users, outputs = Users(program), [view.buffer for view in program.outputs]
    for number, address in homes.items():
        result = outputs[number]
        if not result.is_temporary or outputs.count(result) > 1 or len(users.of[result]) != 1:
            continue
        (at,) = users.of[result]
        if not _adds_whole_arrays(add := users[at]):
            continue
        total, term = sorted([view.buffer for view in add.reads], key=lambda buffer: buffer.is_temporary)
        if (total.storage, total.address, users.of[total]) != (Storage.FIXED, address, {at}):
            continue
        if not term.is_temporary or term in outputs or len(users.of[term]) != 2:
            continue
        product: Any = users[first := min(users.of[term])]
        if type(product) is not Matmul or product.accumulates:
            continue
        if product.result.buffer is term and product.result.is_whole and product.result.dtype == add.writes[0].dtype:
            users[at] = None
            users[first] = dataclasses.replace(product, result=product.result.on(total), accumulates=True)
            users.rename(result, total)
    return users.program()


def _adds_whole_arrays(each: Any) -> bool:
    if type(each) is not Map or len(each.reads) != 2 or len(each.operands) != 2:
        return False
    are_alike = all(view.is_whole and view[2:] == each.writes[0][2:] for view in each.reads + each.writes)
    return are_alike and each.formula.results == (scalar.add(*each.formula.operands),)
