"""How the arrays that a step returns, reports and stores get out of its graph, and into the same objects again."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.devices import is_array
from dynchain.backends.layout import axis_order
from dynchain.compiler.changing import Changing, HostArgument, require_values, value_of
from dynchain.compiler.guards.matching import Source
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.inputs import VECTOR_BYTES, Inputs, gathered, is_scattered, overlapping, span
from dynchain.compiler.trees import NUMBER_TYPES, array_of, containers_in, flatten, objects_in
from dynchain.core.variable import Variable, wrap
from dynchain.utils._dtypes import Array


class Outputs:
    """Made while the step is still being recorded, from the `values` that came out of it.

    `stand_ins` were its inputs' leaves. `lasting` has the ids of the objects from before it, which come out as they
    are. With `keeps_gaps`, even an array with wide gaps is copied out with all that lies between its elements.
    So it is if the inputs keep their bits, and then it keeps its alignment too.
    """

    def __init__(
        self,
        values: Sequence[Any],
        stand_ins: Sequence[Any],
        inputs: Inputs,
        lasting: Container[int],
        is_new: Callable[[Array], bool],
        keeps_gaps: bool,
    ) -> None:
        leaves: list[Any] = []
        description = flatten(list(values), leaves, whole=lasting)
        for value in objects_in(description):
            if type(value) is HostArgument:
                value._refuse()
            if type(value) is slice:
                require_values(ends := (value.start, value.stop, value.step))
                if all(x is None or type(x) in NUMBER_TYPES for x in ends):
                    continue
            if id(value) not in lasting and type(value) is not Changing and not hasattr(value, "_make"):
                is_there = isinstance(value, Variable) and value.array is not None and on_gpu(value.array)
                why = "a replay could not make anew" if is_there else "is not on the GPU"
                raise NotReplayable(f"it returns or stores a {type(value).__name__}, which {why}")
        made = [id(each) for each in containers_in(list(values)) if id(each) not in lasting]
        if len(set(made)) < len(made):
            raise NotReplayable("it returns or stores one list or dict twice")

        self.older = [x for x in objects_in(description) if is_array(x) and on_gpu(x)]
        """The arrays from before the step that come out of it, or of which views do."""
        self._source = source = Source()
        self._lasting = lasting
        self._names = {id(leaf): f"inputs[{i}]" for i, leaf in enumerate(stand_ins)}
        holders = {id(x): x for x in (*stand_ins, *leaves) if type(x) is Variable and x._grad_var is not None}
        gradients = [x._grad_var for x in holders.values()]
        means = [x for x in leaves if type(x) is Variable and x._label_count is not None and id(x) not in self._names]
        counts = [x._label_count for x in means]
        own = list({id(x): x for x in leaves + gradients + counts if id(x) not in self._names}.values())
        self.hands_out_gradients = bool(holders)
        self.variables = [x for x in own if type(x) is Variable]
        """The new ones, each once. The recording must drop these, unless it keeps their graph."""
        self.blocks: list[Array] = []
        """The dense arrays to copy out."""
        self._makers: list[str] = []
        arrays = self._name_arrays([array_of(leaf) for leaf in own], inputs, is_new, keeps_gaps)
        for leaf in own:
            self._names[id(leaf)] = name = arrays[id(array_of(leaf))]
            if type(leaf) is Variable:
                self._names[id(leaf)] = name = source.local(f"{source.name(wrap)}({name}, {leaf._requires_grad})")
                source.lines += [f"{name}._name = {leaf._name!r}"] * (leaf._name is not None)
        self._join_twins(stand_ins)

        def constant(value: Any) -> str:
            return f"{source.name(value_of)}({source.name(value)})" if type(value) is Changing else source.name(value)

        for x, gradient in zip(holders.values(), gradients):
            source.lines.append(f"{self._names[id(x)]}._grad_var = {self._names[id(gradient)]}")
            source.lines.append(f"{self._names[id(x)]}._loss_scale = {constant(x._loss_scale)}")
        source.lines += [f"{self._names[id(x)]}._label_count = {self._names[id(x._label_count)]}" for x in means]
        built = source.built(description, iter([self._names[id(leaf)] for leaf in leaves]), constant)
        variables = ", ".join([self._names[id(x)] for x in self.variables])
        self.rebuild = source.function("blocks, inputs, arrays", f"{built}, [{variables}]")
        """From new blocks, and the inputs' leaves and arrays: the values, and the `variables` in them."""
        self.allocate = _allocator(self.blocks)
        del self._source, self._names, self._lasting

    def _join_twins(self, stand_ins: Sequence[Any]) -> None:
        """A Variable and its `copy.copy` have one cell, so that each sees an array that the other is given."""
        firsts = {id(x._data): x for x in stand_ins if type(x) is Variable}
        for x in self.variables:
            if type(x._data) is not list:
                raise NotReplayable("it returns or stores a shallow copy of a Variable that it holds")
            if (first := firsts.setdefault(id(x._data), x)) is not x:
                self._source.lines.append(f"{self._names[id(x)]}._data = {self._names[id(first)]}._data")

    def _name_arrays(
        self, arrays: list[Array], inputs: Inputs, is_new: Callable[[Array], bool], keeps_gaps: bool
    ) -> dict[int, str]:
        source, copied = self._source, []
        names = {id(x): f"arrays[{i}]" for i, x in enumerate(inputs.stand_ins)}

        def view(base: str, offset: int, x: Array) -> str:
            layout = ", ".join(map(source.name, (x.shape, x.dtype, x.strides)))
            return source.local(f"{source.name(graphs.view)}({base}, {offset}, {layout})")

        for x in {id(x): x for x in arrays if id(x) not in names}.values():
            if not x.size:
                names[id(x)] = source.local(f"{source.name(runtime.empty)}({x.shape}, {source.name(x.dtype)})")
            elif (copy := inputs.holder_of(x)) is not None and inputs.is_in_place(copy):
                start = runtime.pointer(inputs.stand_ins[copy.first])
                names[id(x)] = view(f"arrays[{copy.first}]", runtime.pointer(x) - start, x)
            elif copy is not None:
                raise NotReplayable("it returns or stores a view of an argument that has wide gaps; pass a copy")
            elif is_new(x):
                copied.append(x)
            else:
                self.older.append(x)
                names[id(x)] = source.name(x) if id(x) in self._lasting else source.local(f"{source.name(x)}.view()")
        spans = list(map(span, copied))
        for run in overlapping(spans):
            first, block = copied[run[0]], f"blocks[{len(self.blocks)}]"
            unit = VECTOR_BYTES if inputs.keeps_bits else max(copied[i].dtype.itemsize for i in run)
            may_gather = is_scattered(first) and not (keeps_gaps or inputs.keeps_bits)
            is_shifted = inputs.keeps_bits and runtime.pointer(first) % unit
            if len(run) == 1 and not is_shifted and (axis_order(first) is not None or may_gather):
                names[id(first)] = block
                self.blocks.append(gathered(first))
                continue
            low, high = spans[run[0]][0], max(spans[i][1] for i in run)
            low -= low % unit
            self.blocks.append(graphs.view(first, low - runtime.pointer(first), (high - low,), numpy.uint8))
            names |= {id(copied[i]): view(block, runtime.pointer(copied[i]) - low, copied[i]) for i in run}
        return names


def _allocator(blocks: Sequence[Array]) -> Callable[[], list[Array]]:
    source = Source()
    layouts = [(x.shape, x.dtype, *(() if x.flags.c_contiguous else (None, x.strides))) for x in blocks]
    calls = [f"{source.name(functools.partial(runtime.empty, *layout))}()" for layout in layouts]
    return source.function("", f"[{', '.join(calls)}]")
