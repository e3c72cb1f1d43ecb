"""Runs a program on NumPy, in memory that starts out as NaN. It shares no code with the kernels."""

import numpy

from dynchain.backends.ir import numpy_code
from dynchain.backends.ir.program import Batch, Call, Foreign, FusedMatmul, Gather, Group, Map, Matmul, Reduce, Scatter
from dynchain.backends.ir.views import Buffer, Storage

_COMBINE = {"sum": numpy.add, "prod": numpy.multiply, "max": numpy.maximum, "min": numpy.minimum}


def poisoned(size):
    return numpy.full(size, 0xFF, numpy.uint8)


class Machine:
    """`fixed` has the first bytes of each fixed buffer. With an `arena`, temporaries lie where that says."""

    def __init__(self, fixed, arena=None):
        self.memory = {buffer: content.copy() for buffer, content in fixed.items()}
        if arena is not None:
            whole = poisoned(arena.size)
            self.memory |= {buffer: whole[at : at + buffer.size] for buffer, at in arena.offsets.items()}

    def array(self, view):
        if view.buffer not in self.memory:
            size = view.span[1] if view.buffer.storage is Storage.POSITIONS else view.buffer.size
            self.memory[view.buffer] = poisoned(size)
        strides = [step * view.dtype.itemsize for step in view.strides]
        return numpy.ndarray(view.shape, view.dtype, self.memory[view.buffer], view.offset, strides)

    def load(self, view):
        if view.buffer.storage is Storage.POSITIONS:
            places = numpy.tensordot(view.strides, numpy.indices(view.shape), 1) + view.offset // view.dtype.itemsize
            return places.astype(view.dtype)
        return self.array(view).copy()

    @numpy.errstate(all="ignore")
    def run(self, instruction):
        if type(instruction) is Foreign:
            instruction.graph(self)
        elif type(instruction) is Call:
            instruction.prepare(None).launch(*map(self.array, instruction.inputs + instruction.outputs))
        elif type(instruction) is Matmul:
            y, bias = self.array(instruction.result), instruction.bias
            product = self.load(instruction.a).astype(float) @ self.load(instruction.b).astype(float)
            y[...] = product + (self.load(bias) if bias else 0) + (y if instruction.accumulates else 0)
        elif type(instruction) is FusedMatmul:
            if instruction.prologue:
                self.run(instruction.prologue)
            product, tiles = instruction.product, Buffer(instruction.product.result.nbytes)
            self.run(product.with_views(lambda view: view, lambda view: view.on(tiles)))
            self.run(instruction.group.with_views(lambda view: view.on(tiles) if view in instruction.pieces else view))
        else:
            groups = instruction.groups if type(instruction) is Batch else [instruction]
            # As in a kernel, nothing that is stored can be seen except through the very view that it was stored by.
            stores = [self._results(each.members if type(each) is Group else [each]) for each in groups]
            for view, value in (store for each in stores for store in each.items()):
                if view.buffer.is_in_memory:
                    self.array(view)[...] = value

    def _results(self, members):
        values = {}
        for member in members:
            operands = [values[view] if view in values else self.load(view) for view in member.reads]
            compute = {Map: _map, Reduce: _reduce, Gather: _gather, Scatter: _scatter}[type(member)]
            for view, value in zip(member.writes, compute(member, *operands), strict=True):
                values[view] = numpy.broadcast_to(value, view.shape).astype(view.dtype)
        return values


def _map(member, *arrays):
    given = iter(arrays)
    operands = [next(given) if x in member.reads else x for x in member.operands]
    values = dict(zip(member.formula.operands, operands))
    if not arrays:  # A fill.
        return [values[result] for result in member.formula.results]
    results = tuple(numpy.empty(view.shape, view.dtype) for view in member.writes)
    return numpy_code.evaluate(member.formula, tuple(operands), None, results)


def _reduce(member, x):
    total = _COMBINE[member.name].reduce(x.astype(float), tuple(member.axes), keepdims=True) * member.scale
    if member.parts > 1:  # The first part has everything.
        rest = total if member.name in ("max", "min") else numpy.full_like(total, member.name == "prod")
        total = numpy.stack([total, *[rest] * (member.parts - 1)])
    return [total]


def _rows(member, index):
    return numpy.where(index < 0, index + member.rows.count, index) if member.rows.wrap else index


def _gather(member, index, table):
    is_ignored = index == member.rows.ignored
    return [numpy.where(is_ignored, 0, numpy.take_along_axis(table, _rows(member, index * ~is_ignored)[None], 0)[0])]


def _scatter(member, value, index, table):
    """`table` is broadcast along the index's axes, so the sums are made in one copy of it."""
    moving = [slice(None) if step else slice(1) for step in member.cell.strides]
    table, places = table[:, *moving].copy(), numpy.indices(value.shape)
    places = [place * bool(step) for place, step in zip(places, member.cell.strides)]
    is_ignored = index == member.rows.ignored
    numpy.add.at(table, (_rows(member, index * ~is_ignored), *places), numpy.where(is_ignored, 0, value))
    return [table]
