"""Spells out products that have a very short side. Those are all traffic, and as formulas they fuse."""

import functools
import math
from typing import Any

from dynchain.backends.array_ops import COPY, multiply
from dynchain.backends.cuda.codegen import small_product
from dynchain.backends.formulas import Formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.program import Instruction, Map, Matmul, Program, Reduce
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import dense_view
from dynchain.utils._dtypes import accumulator

_SHORT = 4
_NARROW, _SMALL_VOLUME, _FEW = 12, 1 << 21, 6
"""In a product so small that its time is latency, such as a classifier's last, a longer side counts as short."""


def thin_products(program: Program, has_epilogues: bool = False) -> Program:
    products = [each for each in program.instructions if type(each) is Matmul]
    narrow = [each for each in products if _is_narrow(each) and not (has_epilogues and small_product.suits(each))]
    # Many are the steps of a recurrence, and gain more from being joined.
    chosen = {each for each in products if min(_sides(each)) <= _SHORT}.union(narrow * (len(narrow) <= _FEW))
    return program.with_instructions(
        new for each in program.instructions for new in (spelled_out(each) if each in chosen else [each])
    )


def _sides(product: Matmul) -> tuple[int, ...]:
    return *product.result.shape[-2:], product.a.shape[-1]


def _is_narrow(product: Matmul) -> bool:
    sides = _sides(product)
    is_small = len(product.result.shape) == 2 and math.prod(sides) <= _SMALL_VOLUME
    return is_small and _SHORT < min(sides) <= _NARROW and max(sides) > 4 * _NARROW


@functools.cache
def sum_of_products(pairs: int, others: int) -> Formula:
    operands = tuple([scalar.operand(f"x{i}") for i in range(2 * pairs + others)])
    terms = [operands[2 * i] * operands[2 * i + 1] for i in range(pairs)] + [*operands[2 * pairs :]]
    return Formula(
        "product" if pairs else "add" if others > 1 else "copy", operands, (functools.reduce(scalar.add, terms),)
    )


def spelled_out(product: Any) -> list[Instruction]:
    """In the space (batch, rows, columns, inner)."""
    *batch, rows, columns = product.result.shape
    shape, line = (math.prod(batch), rows, columns, product.a.shape[-1]), product.line

    def spread(view: View, *axes: int) -> View:
        steps = dict(zip((0, *axes)[-len(view.shape) :], view.strides))
        return view_of(view.buffer, view.offset, shape, tuple([steps.get(axis, 0) for axis in range(4)]), view.dtype)

    a, b, result = spread(product.a, 1, 3), spread(product.b, 3, 2), spread(product.result, 1, 2).narrowed(3, 0, 1)
    added = [spread(product.bias, 2).narrowed(3, 0, 1)] if product.bias else []
    added += [result] * product.accumulates
    if shape[3] <= _SHORT or shape[3] == min(shape[1:]):
        pairs = [view.narrowed(3, i, i + 1) for i in range(shape[3]) for view in (a, b)]
        return [Map(sum_of_products(shape[3], len(added)), (*pairs, *added), (result,), line)]

    short, wide = 1 if rows < columns else 2, accumulator(a.dtype)
    large = b if short == 1 else a
    order = tuple(sorted(range(4), key=lambda axis: -(large.strides[axis] or math.inf)))
    instructions: list[Instruction] = []
    for i in range(shape[short]):
        x, y, part, *others = (view.narrowed(short, i, i + 1) for view in (a, b, result, *added))
        terms = dense_view(x.shape, wide, order)
        total = dense_view(part.shape, wide, order)
        finishing = sum_of_products(0, 1 + len(others)) if others else COPY
        instructions += [
            Map(multiply, (x, y), (terms,), line),
            Reduce("sum", terms, total._replace(shape=x.shape), 1, line),
            Map(finishing, (total, *others), (part,), line),
        ]
    return instructions
