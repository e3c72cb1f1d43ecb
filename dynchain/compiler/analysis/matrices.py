"""Other ways to write the same instruction, so that the order in which a user gave the axes does not matter."""

import dataclasses
import math
from typing import TypeVar

from dynchain.backends.ir.program import Map, Matmul, Reduce
from dynchain.backends.ir.views import View
from dynchain.backends.layout import dense_strides
from dynchain.compiler.analysis.axes import Axis, moving_to

Step = TypeVar("Step", Map, Reduce)


def is_plain(view: View) -> bool:
    """Whether it is a whole temporary in C order, so that a reshape makes no difference."""
    wanted = dense_strides(view.shape, tuple(range(len(view.shape))))
    in_order = all(n == 1 or step == other for n, step, other in zip(view.shape, view.strides, wanted))
    return view.buffer.is_temporary and view.is_whole and in_order


def in_memory_order(each: Step) -> Step:
    """With its axes in the order in which what it writes, or what it reduces, lies."""
    leader = each.source if isinstance(each, Reduce) else each.writes[0]
    if is_plain(leader):
        return each
    order = sorted(range(len(leader.shape)), key=lambda axis: -(leader.strides[axis] or math.inf))
    return each.with_views(moving_to([Axis(axis, leader.shape[axis]) for axis in order]))


def transposed(view: View) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:-2], *shape[:-3:-1]), strides=(*strides[:-2], *strides[:-3:-1]))


def stacked(product: Matmul) -> Matmul:
    """A product of two matrices as a stack of one."""
    if len(product.result.shape) > 2:
        return product
    return product.with_views(lambda view: view.broadcast_to((1, *view.shape)))


def both_ways(product: Matmul) -> tuple[Matmul, Matmul]:
    """`a @ b`, and `b.T @ a.T` into the result's transpose. A bias is not turned."""
    a, b, result = map(transposed, (product.b, product.a, product.result))
    return product, dataclasses.replace(product, a=a, b=b, result=result)
