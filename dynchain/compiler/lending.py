"""Gradients are as large as the model, and seldom looked at, so a replay lends them and a read copies them out.

That would part a gradient from any other name for its memory, such as a result that the caller then clips.
"""

import collections
from collections.abc import Sequence
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.compiler.guards.slots import Slot
from dynchain.compiler.inputs import Inputs, Ranges, span
from dynchain.compiler.trees import array_of
from dynchain.core.variable import Variable, wrap
from dynchain.utils._dtypes import Array


def borrowed(gradient: Array | None) -> Variable | None:
    if gradient is None:
        return None
    variable = wrap(gradient)
    variable._is_borrowed = True
    return variable


def _ranges(leaves: Sequence[Any]) -> Ranges:
    gradients = [x._grad_var for x in leaves if type(x) is Variable and x._grad_var is not None]
    return Ranges([span(array_of(x)) for x in (*leaves, *gradients)])


def cannot_be_lent(written: Sequence[Slot], others: Sequence[Any]) -> list[Slot]:
    """The slots whose gradients share memory with each other or with `others`."""
    left = [(slot, array) for slot in written if (array := array_of(slot.current())) is not None and array.size]
    starts, seen = collections.Counter([runtime.pointer(array) for _, array in left]), _ranges(others)
    return [slot for slot, array in left if starts[runtime.pointer(array)] > 1 or seen.meet(*span(array))]


def to_be_recalled(given: Sequence[tuple[Slot, Any]], leaving: Sequence[Any]) -> list[Variable]:
    """The owners of the gradients that a step is given and passes on. A lent one would soon be overwritten."""
    seen = _ranges(leaving)
    return [slot.container.owner for slot, x in given if seen.meet(*span(array_of(x)))]


def spent_copies(lent: Sequence[Slot], given: Sequence[tuple[Slot, Any]], inputs: Inputs) -> list[Array | None]:
    """For each of the `lent`, the graph's copy of the gradient that it replaces, unless that is shared or copied back.

    A new gradient that lies there is in place for the next call.
    """
    written = set(map(id, inputs.written))
    own = [inputs.stand_ins[x.first] for x in inputs.copies if len(x.members) == 1 and id(x) not in written]
    by_id = {id(x): x for x in own}
    earlier = {slot.place: by_id.get(id(array_of(x))) for slot, x in given}
    return [earlier.get(slot.place) for slot in lent]
