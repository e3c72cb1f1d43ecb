"""Undoing loops over the batch. Recurrent stacks take and give a list of sequences, whose length no file can follow.

Where the pieces of one array are all treated alike and then joined, the same is done to that array as a whole.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from dynchain.functions._elementwise import Elementwise
from dynchain.functions.array._join import Join, Split
from dynchain.functions.array._slice import Slice, along
from dynchain.functions.array._take import Take
from dynchain.functions.array._views import Reshape, Transpose
from dynchain.functions.connection._embed_id import _EmbedID
from dynchain.functions.connection._linear import Linear
from dynchain.functions.math._reduction import _Extreme, _Sum
from dynchain.functions.rnn._packing import _Interleave
from dynchain.onnx._steps import Step, Value
from dynchain.utils._dtypes import Shape

_DEEPEST = 16
"""The most operations that a loop's body may chain."""


def places_of(node: Join | Split) -> list[tuple[Any, ...]]:
    """The node's places, each as a tuple that has an ellipsis."""
    places = [place if isinstance(place, tuple) else (place,) for place in node.places]
    return [place if ... in place else (*place, ...) for place in places]


def cut_axis(places: Sequence[tuple[Any, ...]]) -> int:
    """The first axis that the places of a `Join` or a `Split` do not take whole."""
    return next(axis for axis, part in enumerate(places[0]) if part != slice(None))


def _apply(node: Any, shape: Shape, *inputs: Value, dtype: Any = None) -> Value:
    return Step(node.name, node, inputs, [(shape, dtype or inputs[0].dtype)]).outputs[0]


def _reshape(x: Value, shape: Shape) -> Value:
    return _apply(Reshape(shape), shape, x)


def _move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else _apply(Transpose(tuple(order)), tuple(x.shape[i] for i in order), x)


def _uncut(source: Value, places: list[tuple[Any, ...]]) -> Value | None:
    """`source` with a new first axis over `places`, if those cut all of one axis into equal pieces, in order."""
    count, axis = len(places), cut_axis(places)
    if axis >= source.ndim:
        return None
    length = source.shape[axis]
    if places == [along(axis, i) for i in range(length)]:
        return _move_axis(source, axis, 0)
    size = length // count
    if size * count == length and places == [along(axis, slice(i * size, (i + 1) * size)) for i in range(count)]:
        return _move_axis(_reshape(source, (*source.shape[:axis], count, size, *source.shape[axis + 1 :])), axis, 0)
    return None


def _lifted(node: Any, y: Value, count: int) -> tuple[Any, Any] | None:
    """The node that does the same under a new first axis, and the settings that every piece's node must share."""
    if isinstance(node, Slice):
        return Slice(node.name, (slice(None), *node.place)), node.place
    if isinstance(node, Reshape):
        return Reshape((count, *y.shape)), None
    if isinstance(node, Linear):
        return Linear(node.n_batch_axes + 1), node.n_batch_axes
    if isinstance(node, _Sum | _Extreme):
        lifted = node.again()
        lifted.axes = tuple(axis + 1 for axis in node.axes)
        return lifted, (node.name, node.axes)
    if isinstance(node, Elementwise):
        return node, (node._formula, node._numbers)
    return (node, node.ignored) if isinstance(node, _EmbedID) else None


def _stacked(pieces: Sequence[Value], depth: int = 0) -> Value | None:
    """A value that equals `stack(pieces)`, computed in a number of steps that does not depend on theirs."""
    first, steps = pieces[0], [piece.step for piece in pieces if piece.step is not None]
    if len(steps) < len(pieces) or depth > _DEEPEST:
        return None
    node, inputs = steps[0].node, steps[0].inputs
    if any(x.shape != first.shape for x in pieces) or len({(type(s.node), len(s.inputs)) for s in steps}) > 1:
        return None
    columns = list(zip(*[step.inputs for step in steps]))
    if isinstance(node, Slice | Split) and len(set(columns[0])) == 1:
        if isinstance(node, Slice):
            return _uncut(inputs[0], [step.node.place for step in steps])
        return _uncut(inputs[0], places_of(node)) if list(pieces) == steps[0].outputs else None
    lifted = [_lifted(step.node, first, len(pieces)) for step in steps]
    if len(steps[0].outputs) > 1 or lifted[0] is None or any(each and each[1] != lifted[0][1] for each in lifted):
        return None
    wholes = []
    for i, column in enumerate(columns):
        varies = len(set(column)) > 1
        if isinstance(node, Elementwise):
            fits = not varies or column[0].ndim == first.ndim
        else:
            fits = varies == (i == isinstance(node, _EmbedID))  # Parameters are shared, and the data is not.
        if not fits or (whole := _stacked(column, depth + 1) if varies else column[0]) is None:
            return None
        wholes.append(whole)
    if wholes == list(inputs):
        return None
    return _apply(lifted[0][0], (len(pieces), *first.shape), *wholes, dtype=first.dtype)


def _as_interleaving(node: Take, x: Value, indices: Value) -> Value | None:
    """`transpose_sequence` picks rows by a table, which for sequences of one length is a transposition."""
    table = getattr(indices.step and indices.step.node, "values", None)
    if node.name != "transpose_sequence" or table is None or len(table) < 2 or len(table) % table[1]:
        return None
    runs, length = len(table) // int(table[1]), int(table[1])
    if not numpy.array_equal(table, numpy.arange(len(table)).reshape(runs, length).T.ravel()):
        return None
    return _apply(_Interleave(runs, length), x.shape, x)


def without_loop(step: Step) -> list[Value]:
    """The step's outputs; or for a join or a reordering of the results of a loop, an equal value that needs no loop."""
    node, pieces = step.node, step.inputs
    if isinstance(node, Take):
        return [_as_interleaving(node, *pieces) or step.outputs[0]]
    if (
        not isinstance(node, Join)
        or len(pieces) < 2
        or len(pieces) * math.prod(pieces[0].shape) != math.prod(node.shape)
    ):
        return step.outputs
    if (whole := _stacked(pieces)) is None:
        return step.outputs
    return [_reshape(_move_axis(whole, 0, cut_axis(places_of(node))), node.shape)]
